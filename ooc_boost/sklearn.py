"""scikit-learn estimators. Their parameters are those of `ooc_boost.train`, named as in XGBoost's."""

from collections.abc import Sequence
from dataclasses import make_dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
except ModuleNotFoundError as error:
    raise ImportError("The estimators need scikit-learn: pip install 'ooc-boost[sklearn]'") from error
from sklearn.utils import (
    _safe_indexing,
    check_array,
    check_consistent_length,
    check_random_state,
    column_or_1d,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from ooc_boost.api import Model, Rows, train
from ooc_boost.api.context import PathArgument
from ooc_boost.api.outputs import ScorePrinter
from ooc_boost.api.queries import expand_query_weights, resolve_query_ids
from ooc_boost.boosting.objective_config import MAX_EXACT_INTEGER
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.model.ensemble import Label
from ooc_boost.model.feature_importance import compute_importance_fractions
from ooc_boost.params import InputOptions, Resources, TrainParams
from ooc_boost.params.groups import iter_declarations
from ooc_boost.params.objective_tasks import CLASSIFICATION_TASKS, get_task
from ooc_boost.sources.memory.arrays import infer_label_kind

__all__ = ["OOCBoostClassifier", "OOCBoostRanker", "OOCBoostRegressor"]

_ESTIMATOR_NAMES = {
    "rounds": "n_estimators",
    "eta": "learning_rate",
    "seed": "random_state",
    "threads": "n_jobs",
}
_SUPPORTED_SETTINGS = {
    *vars(TrainParams()).keys() - {"num_class"},
    *("absent", "missing", "categorical", "memory", "threads", "scratch"),
}
# These are validated as in `train`, and do not change the model.
_XGBOOST_KEYS = ("booster", "device", "enable_categorical", "validate_parameters", "verbosity")
_ESTIMATOR_DEFAULTS = {"callbacks": None, "importance_type": "total_gain"}
# scikit-learn finds the parameters in the signature of __init__.
_Parameters: Any = make_dataclass(
    "_Parameters",
    [
        (_ESTIMATOR_NAMES.get(name, name), Any, default)
        for group in (TrainParams, InputOptions, Resources)
        for name, default, _ in iter_declarations(group)
        if name in _SUPPORTED_SETTINGS
    ]
    + [
        (name, Any, default) for name, default in (dict.fromkeys(_XGBOOST_KEYS) | _ESTIMATOR_DEFAULTS).items()
    ],
    bases=(BaseEstimator,),
    repr=False,
    eq=False,
    kw_only=True,
)


type _Values = Sequence[Any] | None  # an entry for each validation set


class _BoostingEstimator(_Parameters):  # type: ignore[misc]
    model_: Model
    _fitted_on_table: bool
    _tasks: tuple[str, ...]  # of the models that it can load and continue

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    @property
    def feature_importances_(self) -> Array:
        """Each feature's fraction of `importance_type`, which is a measure of `Model.importance`."""
        check_is_fitted(self)
        return compute_importance_fractions(self.model_.ensemble, self.importance_type or "total_gain")

    @property
    def best_iteration(self) -> int:
        """The index of the last round that was kept, which after early stopping is the best."""
        check_is_fitted(self)
        return self.model_.best_iteration

    @property
    def best_score(self) -> float:
        """The last metric on the last validation set, at `best_iteration`."""
        check_is_fitted(self)
        if not (scores := self.model_.scores):
            raise AttributeError("best_score needs a model that was fitted with eval_set or valid_fraction.")
        return next(reversed(scores.values()))

    def evals_result(self) -> dict[str, dict[str, list[float]]]:
        """Each learning curve by data set and metric, such as ["validation_0"]["rmse"]."""
        check_is_fitted(self)
        curves: dict[str, dict[str, list[float]]] = {}
        for name, curve in self.model_.history.items():
            set_name, _, metric_name = name.partition("-")
            curves.setdefault(set_name, {})[metric_name] = list(curve)
        return curves

    def save_model(self, path: PathArgument, *, overwrite: bool = False) -> None:
        """Save `model_`, as `Model.save` does. The estimator's parameters are not saved."""
        check_is_fitted(self)
        self.model_.save(path, overwrite=overwrite)

    def load_model(self, path: PathArgument | Model) -> Self:
        """Become fitted, with a model that ooc_boost or XGBoost saved."""
        self.model_ = self._resolve_model(path)
        self.n_features_in_ = self.model_.n_features
        self._fitted_on_table = self.model_.feature_names is not None
        if hasattr(self, "feature_names_in_"):
            delattr(self, "feature_names_in_")
        if self._fitted_on_table:
            self.feature_names_in_ = np.array(self.model_.feature_names, object)
        return self

    def apply(self, X: Any, iteration_range: tuple[int, int] | None = None) -> Array:
        """The leaf that each row reaches in each tree."""
        return self._predict(X, None, leaves=True, iteration_range=iteration_range)

    def _resolve_model(self, source: Any) -> Model:
        """Return the model of `source`, which is a fitted estimator, a `Model` or a path."""
        if isinstance(source, _BoostingEstimator):
            check_is_fitted(source)
            source = source.model_
        model = source if isinstance(source, Model) else Model.load(source, memory=self.memory)
        if get_task(model.objective) not in self._tasks:
            raise InputError(
                f"{type(self).__name__} cannot use a model with the objective {model.objective}."
            )
        return model

    def _validate_features(self, X: Any, *, reset: bool) -> Any:
        """A data frame is not converted, so that its column names and categories are kept."""
        is_table = hasattr(X, "__arrow_c_stream__") and getattr(X, "ndim", 2) == 2
        if is_table and (reset or self._fitted_on_table):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
        if reset:
            self._fitted_on_table = is_table
        return X

    def _encode_target(self, y: Any, *, reset: bool) -> Array:
        return np.asarray(check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"))

    def _create_rows(self, X: Any, y: Any, qid: Any = None, *, reset: bool = False) -> Rows:
        X = self._validate_features(X, reset=reset)
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        label = self._encode_target(column_or_1d(y, warn=True), reset=reset)
        check_consistent_length(X, label)
        return Rows(X, label, group=qid)

    def _create_validation_sets(
        self, eval_set: _Values, weights: _Values, offsets: _Values, query_ids: _Values = None
    ) -> dict[str, Rows]:
        pairs = list(eval_set or ())
        lists = {"sample_weight_eval_set": weights, "base_margin_eval_set": offsets, "eval_qid": query_ids}
        for name, values in lists.items():
            if values is not None and len(values) != len(pairs):
                raise InputError(f"eval_set has {len(pairs)} entries, and {name} has {len(values)}.")
        sets = {}
        for index, pair in enumerate(pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InputError(f"Each entry of eval_set must be (X, y), and entry {index} is not.")
            weight, offset, qid = (None if values is None else values[index] for values in lists.values())
            rows = self._create_rows(pair[0], pair[1], qid)
            sets[f"validation_{index}"] = replace(
                rows, weight=expand_query_weights(weight, qid), offset=offset
            )
        return sets

    def _fit(
        self,
        rows: Rows,
        weight: Any,
        valid: dict[str, Rows],
        verbose: bool | int,
        initial_model: Model | None,
        default_objective: str,
        **extra: Any,
    ) -> Self:
        if weight is not None:
            rows = replace(rows, weight=_check_sample_weight(weight, rows.label, ensure_non_negative=True))
            if rows.group is None and not rows.weight.all():
                # scikit-learn requires that rows of weight 0 have no effect, but they would still yield cuts.
                nonzero_rows = np.flatnonzero(rows.weight)
                rows = Rows(
                    *(
                        value if value is None else _safe_indexing(value, nonzero_rows)
                        for value in vars(rows).values()
                    )
                )
        settings = {
            name: value for name, value in self.get_params().items() if name not in _ESTIMATOR_DEFAULTS
        }
        settings["objective"] = self.objective or (None if initial_model else default_objective)
        if self.random_state is not None and not isinstance(self.random_state, Integral):
            settings["random_state"] = check_random_state(self.random_state).randint(2**31)
        callbacks = [*(self.callbacks or ()), *([ScorePrinter(int(verbose))] if verbose else ())]
        self.model_ = train(
            rows, valid=valid, init_model=initial_model, callbacks=callbacks, **settings | extra
        )
        return self

    def _predict(self, X: Any, offset: Any, **flags: Any) -> Array:
        check_is_fitted(self)
        resources = {
            name: value for name in ("n_jobs", "memory") if (value := getattr(self, name)) is not None
        }
        return self.model_.predict(
            Rows(self._validate_features(X, reset=False), offset=offset), **flags, **resources
        )


class OOCBoostRegressor(RegressorMixin, _BoostingEstimator):  # type: ignore[misc]
    """Boosted trees for regression, by default with squared error. `model_` is the fitted `Model`."""

    _tasks = ("regression", "binary")

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        base_margin: Any = None,
        eval_set: _Values = None,
        sample_weight_eval_set: _Values = None,
        base_margin_eval_set: _Values = None,
        verbose: bool | int = False,
        xgb_model: Any = None,
    ) -> Self:
        """`verbose` prints the scores every so many rounds. `xgb_model` is a model to add rounds to."""
        initial_model = None if xgb_model is None else self._resolve_model(xgb_model)
        rows = replace(self._create_rows(X, y, reset=True), offset=base_margin)
        valid = self._create_validation_sets(eval_set, sample_weight_eval_set, base_margin_eval_set)
        return self._fit(rows, sample_weight, valid, verbose, initial_model, "reg:squarederror")

    def predict(
        self, X: Any, *, base_margin: Any = None, iteration_range: tuple[int, int] | None = None
    ) -> Array:
        return self._predict(X, base_margin, iteration_range=iteration_range)


class OOCBoostClassifier(ClassifierMixin, _BoostingEstimator):  # type: ignore[misc]
    """Boosted trees for two or more classes. `model_` is the fitted `Model`."""

    _tasks = CLASSIFICATION_TASKS
    classes_: Array

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        base_margin: Any = None,
        eval_set: _Values = None,
        sample_weight_eval_set: _Values = None,
        base_margin_eval_set: _Values = None,
        verbose: bool | int = False,
        xgb_model: Any = None,
    ) -> Self:
        """`verbose` prints the scores every so many rounds. `xgb_model` is a model to add rounds to."""
        initial_model = None if xgb_model is None else self._resolve_model(xgb_model)
        rows = replace(self._create_rows(X, y, reset=True), offset=base_margin)
        if initial_model is not None:  # Its classes apply, even if y lacks some of them.
            self.classes_ = np.array(initial_model.classes)
            rows = replace(rows, label=self._encode_target(column_or_1d(y), reset=False))
            initial_model = _replace_classes(initial_model, np.arange(len(self.classes_)))
        if len(self.classes_) < 2:
            raise InputError("A classifier needs two classes or more, and y has only one class.")
        if self.objective and get_task(self.objective) not in CLASSIFICATION_TASKS:
            raise InputError(f"{self.objective} is not a classifier's objective. Leave it out.")
        valid = self._create_validation_sets(eval_set, sample_weight_eval_set, base_margin_eval_set)
        objective = "binary:logistic" if len(self.classes_) == 2 else "multi:softprob"
        self._fit(rows, sample_weight, valid, verbose, initial_model, objective, num_class=len(self.classes_))
        # The model was trained on class indices. Store the original labels, for use after saving.
        self.model_ = _replace_classes(self.model_, self.classes_)
        return self

    def load_model(self, path: PathArgument | Model) -> Self:
        super().load_model(path)
        self.classes_ = np.array(self.model_.classes)
        return self

    def _encode_target(self, y: Any, *, reset: bool) -> Array:
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        if reset:
            self.classes_ = np.unique(y)
        elif len(unknown := np.setdiff1d(y, self.classes_)):
            raise InputError(
                f"The data has the label {unknown.tolist()[0]!r}, which is not among the classes."
            )
        return np.asarray(self.classes_.searchsorted(y))

    def predict_proba(
        self, X: Any, *, base_margin: Any = None, iteration_range: tuple[int, int] | None = None
    ) -> Array:
        probability = self._predict(X, base_margin, iteration_range=iteration_range).astype(np.float64)
        if probability.ndim == 1:
            return np.column_stack([1 - probability, probability])
        return np.asarray(probability / probability.sum(axis=1, keepdims=True))

    def predict(
        self, X: Any, *, base_margin: Any = None, iteration_range: tuple[int, int] | None = None
    ) -> Array:
        probability = self.predict_proba(X, base_margin=base_margin, iteration_range=iteration_range)
        return np.asarray(self.classes_[probability.argmax(axis=1)])


def _replace_classes(model: Model, classes: Array) -> Model:
    """Return `model` with the labels `classes`."""
    kind = infer_label_kind(classes)
    if kind == "number" and max(abs(int(label)) for label in classes) >= MAX_EXACT_INTEGER:
        kind = "text"  # A model's numeric labels are float64, in which these could merge.
    convert_label: Any = {"number": float, "boolean": bool, "text": str}[kind]
    labels: tuple[Label, ...] = tuple(map(convert_label, classes))
    schema = replace(model.ensemble.schema, label_kind=kind)
    return Model(replace(model.ensemble, schema=schema, classes=labels), permissions=model.permissions)


class OOCBoostRanker(_BoostingEstimator):
    """Boosted trees for ranking, by default with rank:ndcg. The rows of a query must be consecutive."""

    _tasks = ("ranking",)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        qid: Any = None,
        group: Any = None,
        base_margin: Any = None,
        eval_set: _Values = None,
        eval_qid: _Values = None,
        eval_group: _Values = None,
        sample_weight_eval_set: _Values = None,
        base_margin_eval_set: _Values = None,
        verbose: bool | int = False,
        xgb_model: Any = None,
    ) -> Self:
        """Give each row's query as `qid`, or each query's size as `group`.

        `eval_set` holds (X, y, qid), or (X, y) with `eval_qid` or `eval_group`. Weights are given for each
        query, or for each row, of which a query's first counts.
        """
        if (qid is None) == (group is None):
            raise InputError("A ranker needs either qid, the query of each row, or group, the size of each.")
        if eval_group is not None:
            eval_qid = [resolve_query_ids(eval_qid, sizes) for sizes in eval_group]
        elif eval_qid is None and eval_set:
            if any(not isinstance(entry, tuple | list) or len(entry) != 3 for entry in eval_set):
                raise InputError(
                    "Without eval_qid or eval_group, each entry of eval_set must be (X, y, qid)."
                )
            eval_qid = [entry[2] for entry in eval_set]
            eval_set = [entry[:2] for entry in eval_set]
        initial_model = None if xgb_model is None else self._resolve_model(xgb_model)
        query_ids = resolve_query_ids(qid, group)
        rows = replace(self._create_rows(X, y, query_ids, reset=True), offset=base_margin)
        valid = self._create_validation_sets(eval_set, sample_weight_eval_set, base_margin_eval_set, eval_qid)
        weight = expand_query_weights(sample_weight, query_ids)
        return self._fit(rows, weight, valid, verbose, initial_model, "rank:ndcg")

    def predict(
        self, X: Any, *, base_margin: Any = None, iteration_range: tuple[int, int] | None = None
    ) -> Array:
        return self._predict(X, base_margin, iteration_range=iteration_range)

    def score(self, X: Any, y: Any, qid: Any) -> float:
        """The mean NDCG of the queries."""
        check_is_fitted(self)
        return self.model_.evaluate(self._create_rows(X, y, qid), eval_metric="ndcg").metrics["ndcg"]
