"""XGBoost's scikit-learn estimators."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ooc_boost.xgboost.estimator import XGBModel  # This comes first, to explain a missing scikit-learn.

# isort: split
from sklearn.base import ClassifierMixin, RegressorMixin

from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.params.objective_tasks import get_task
from ooc_boost.xgboost.booster import ModelSource
from ooc_boost.xgboost.matrices import DMatrix
from ooc_boost.xgboost.prediction import compute_responses

__all__ = ["XGBClassifier", "XGBModel", "XGBRanker", "XGBRegressor"]

_QUERY_COLUMN = "qid"


class XGBRegressor(RegressorMixin, XGBModel):  # type: ignore[misc]
    """Boosted trees for regression."""


class XGBClassifier(ClassifierMixin, XGBModel):  # type: ignore[misc]
    """Boosted trees for the classes 0 to K - 1."""

    _kind = "classifier"
    _default_objective = "binary:logistic"

    @property
    def n_classes_(self) -> int:
        return max(2, self.get_booster().ensemble.n_outputs)

    @property
    def classes_(self) -> Array:
        return np.arange(self.n_classes_)

    def _fit(self, arguments: Mapping[str, Any], *others: Any, **overrides: Any) -> Self:
        if arguments["y"] is not None:
            classes = np.unique(np.asarray(arguments["y"]))
            if classes.tolist() != list(range(len(classes))):
                raise InputError(
                    f"Invalid classes in y: expected 0 to {len(classes) - 1}, got {classes[:10].tolist()}. "
                    "Encode the labels, or use ooc_boost.sklearn.OOCBoostClassifier, which takes any."
                )
            if len(classes) > 2:
                overrides["num_class"] = max(len(classes), self.kwargs.get("num_class") or 0)
                overrides["objective"] = (
                    "multi:softmax" if self.objective == "multi:softmax" else "multi:softprob"
                )
            elif isinstance(self.objective, str) and get_task(self.objective) == "multiclass":
                overrides["num_class"] = self.kwargs.get("num_class") or 2
        return super()._fit(arguments, *others, **overrides)

    def predict_proba(
        self,
        X: Any,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> Array:
        """Return float32[rows, classes]."""
        margins = self._predict(
            X, base_margin, iteration_range, output_margin=True, validate_features=validate_features
        )
        probabilities = compute_responses(self.get_booster().ensemble, margins)
        return probabilities if margins.ndim == 2 else np.column_stack([1 - probabilities, probabilities])

    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> Array:
        """Return the most probable class of each row, or its margins."""
        if output_margin:
            return self._predict(
                X, base_margin, iteration_range, output_margin=True, validate_features=validate_features
            )
        return np.asarray(
            self.predict_proba(X, validate_features, base_margin, iteration_range).argmax(axis=1)
        )


class XGBRanker(XGBModel):
    """Boosted trees for ranking. A column `qid` of a data frame holds the query ids, and is no feature."""

    _kind = "ranker"
    _default_objective = "rank:ndcg"

    def _create_matrix(self, X: Any, y: Any = None, **info: Any) -> DMatrix:
        if hasattr(X, "iloc") and _QUERY_COLUMN in getattr(X, "columns", ()):
            if info.get("qid") is not None or info.get("group") is not None:
                raise InputError("X has a column qid, so leave out the arguments qid and group.")
            info["qid"] = X[_QUERY_COLUMN]
            X = X.drop(columns=_QUERY_COLUMN)
        matrix = super()._create_matrix(X, y, **info)
        if y is not None and matrix.targets.query_ids is None:
            raise InputError("A ranker needs qid or group, and for eval_set eval_qid or eval_group.")
        return matrix

    def _compute_metric(self, function: Callable[..., float], predictions: Array, data: DMatrix) -> float:
        """Return the mean over the queries, with their weights."""
        labels, weights = data.get_label(), data.get_weight()
        bounds = data.get_uint_info("group_ptr")
        scores = [function(labels[start:stop], predictions[start:stop]) for start, stop in pairwise(bounds)]
        if len(weights) > len(scores):
            weights = weights[bounds[:-1]]
        return float(np.average(scores, weights=weights if len(weights) else None))

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        group: Any = None,
        qid: Any = None,
        sample_weight: Any = None,
        base_margin: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        eval_group: Sequence[Any] | None = None,
        eval_qid: Sequence[Any] | None = None,
        verbose: bool | int | None = True,
        xgb_model: ModelSource | XGBModel | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
    ) -> Self:
        """`sample_weight` has a weight for each query."""
        if callable(self.objective):
            raise InputError("XGBRanker takes no custom objective. Pass it to train as obj.")
        return self._fit(
            {"X": X, "y": y, "weight": sample_weight, "base_margin": base_margin, "group": group, "qid": qid},
            eval_set,
            {
                "weight": sample_weight_eval_set,
                "base_margin": base_margin_eval_set,
                "group": eval_group,
                "qid": eval_qid,
            },
            verbose,
            xgb_model,
        )

    def score(self, X: Any, y: Any) -> float:
        """Return the last metric of `eval_metric`. `X` must be a data frame with the column `qid`."""
        metrics = self.eval_metric if isinstance(self.eval_metric, list | tuple) else [self.eval_metric]
        custom_metric = self._adapt_metrics(list(filter(callable, metrics)))
        scores = self.get_booster().compute_scores(self._create_matrix(X, y), custom_metric, False)
        return list(scores.values())[-1]
