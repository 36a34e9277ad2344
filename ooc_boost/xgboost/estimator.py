"""The base class of XGBoost's scikit-learn estimators."""

import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator
except ModuleNotFoundError as error:
    raise ImportError("The estimators need scikit-learn: pip install 'ooc-boost[sklearn]'") from error
from sklearn.exceptions import NotFittedError

from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.model.feature_importance import compute_importance_fractions
from ooc_boost.xgboost.booster import Booster, MetricFunction, ModelSource, ObjectiveFunction
from ooc_boost.xgboost.callback import EvalsLog
from ooc_boost.xgboost.matrices import BorrowedDMatrix, DMatrix
from ooc_boost.xgboost.training import train

_DEFAULT_ROUNDS = 100
_BOOSTER_PARAMETERS = """
    base_score booster colsample_bylevel colsample_bynode colsample_bytree device eval_metric gamma
    grow_policy interaction_constraints learning_rate max_bin max_cat_threshold max_cat_to_onehot
    max_delta_step max_depth max_leaves min_child_weight monotone_constraints multi_strategy n_jobs
    num_parallel_tree objective random_state reg_alpha reg_lambda sampling_method scale_pos_weight subsample
    tree_method validate_parameters verbosity
""".split()  # noqa: SIM905
_ESTIMATOR_DEFAULTS = {
    "callbacks": None,
    "early_stopping_rounds": None,
    "enable_categorical": True,
    "feature_types": None,
    "feature_weights": None,
    "importance_type": None,
    "missing": np.nan,
    "n_estimators": None,
}
_DEFAULTS = dict.fromkeys(_BOOSTER_PARAMETERS) | _ESTIMATOR_DEFAULTS
_KIND_ATTRIBUTE = "scikit_learn"  # JSON with the "_estimator_type" of the estimator that saved the model


class XGBModel(BaseEstimator):  # type: ignore[misc]
    """A parameter of None has XGBoost's default. Other keywords, such as `memory`, go to the Booster."""

    _kind = "regressor"
    _default_objective = "reg:squarederror"
    objective: Any
    eval_metric: Any
    n_estimators: int | None

    def __init__(self, **params: Any) -> None:
        for name, default in (_DEFAULTS | {"objective": self._default_objective}).items():
            setattr(self, name, params.pop(name, default))
        self.kwargs = params

    @classmethod
    def _get_param_names(cls) -> list[str]:
        """Return XGBoost's parameters, and those that the constructor of a subclass names."""
        return sorted({*_DEFAULTS, *super()._get_param_names()})

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {**super().get_params(deep), **self.kwargs}

    def set_params(self, **params: Any) -> Self:
        names = self._get_param_names()
        for name, value in params.items():
            if name in names:
                setattr(self, name, value)
            else:
                self.kwargs[name] = value
        if self.__sklearn_is_fitted__() and "n_jobs" in params:
            self._Booster.set_param("n_jobs", self.n_jobs or 0)
        return self

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        """List only the parameters that differ from their defaults."""
        defaults = _DEFAULTS | {"objective": self._default_objective}
        params = self.get_params(deep=False).items()
        changed = [f"{name}={value!r}" for name, value in params if repr(value) != repr(defaults.get(name))]
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        tags.input_tags.categorical = bool(self.enable_categorical)
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_Booster")

    def get_booster(self) -> Booster:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} has no model yet. Call fit or load_model.")
        return self._Booster

    def get_num_boosting_rounds(self) -> int:
        return _DEFAULT_ROUNDS if self.n_estimators is None else self.n_estimators

    def get_xgb_params(self) -> dict[str, Any]:
        """Return the parameters of the Booster. A random generator as `random_state` yields a seed."""
        params = {name: getattr(self, name) for name in _BOOSTER_PARAMETERS} | self.kwargs
        if (state := self.random_state) is not None and not isinstance(state, Integral):
            draw = state.integers if isinstance(state, np.random.Generator) else state.randint
            params["random_state"] = int(draw(2**31 - 1))
        return params

    def _create_matrix(self, X: Any, y: Any = None, **info: Any) -> DMatrix:
        return BorrowedDMatrix(
            X,
            y,
            missing=self.missing,
            enable_categorical=self.enable_categorical,
            feature_types=self.feature_types,
            **info,
        )

    def _create_evals(
        self,
        dtrain: DMatrix,
        training_arguments: Mapping[str, Any],
        eval_set: Sequence[tuple[Any, Any]] | None,
        **lists: Sequence[Any] | None,
    ) -> list[tuple[DMatrix, str]]:
        """`lists` has, by argument of `_create_matrix`, a value for each entry of `eval_set`."""
        pairs = list(eval_set or ())
        for name, values in lists.items():
            if values is not None and len(values) != len(pairs):
                raise InputError(f"eval_set has {len(pairs)} entries, and its {name} list has {len(values)}.")
        evals = []
        for index, (X, y) in enumerate(pairs):
            arguments = {"X": X, "y": y} | {
                name: values[index] for name, values in lists.items() if values is not None
            }
            is_training_set = all(value is arguments.get(name) for name, value in training_arguments.items())
            matrix = dtrain if is_training_set else self._create_matrix(**arguments)
            evals.append((matrix, f"validation_{index}"))
        return evals

    def _fit(
        self,
        arguments: Mapping[str, Any],
        eval_set: Sequence[tuple[Any, Any]] | None,
        eval_lists: Mapping[str, Sequence[Any] | None],
        verbose: bool | int | None,
        xgb_model: ModelSource | XGBModel | None,
        **overrides: Any,
    ) -> Self:
        """`arguments` are those of `_create_matrix` for the training data. `overrides` are parameters."""
        if arguments["y"] is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        dtrain = self._create_matrix(**arguments, feature_weights=self.feature_weights)
        params = self.get_xgb_params()
        objective_function = self.objective if callable(self.objective) else None
        if objective_function or self.objective is None:
            params["objective"] = self._default_objective
        metrics = self.eval_metric if isinstance(self.eval_metric, list | tuple) else [self.eval_metric]
        params["eval_metric"] = [metric for metric in metrics if isinstance(metric, str)]
        metric_functions = [metric for metric in metrics if callable(metric)]
        evals_log: EvalsLog = {}
        self._Booster: Booster = train(
            params | overrides,
            dtrain,
            self.get_num_boosting_rounds(),
            evals=self._create_evals(dtrain, arguments, eval_set, **eval_lists),
            obj=objective_function and _adapt_objective(objective_function),
            custom_metric=self._adapt_metrics(metric_functions) if metric_functions else None,
            early_stopping_rounds=self.early_stopping_rounds,
            evals_result=evals_log,
            verbose_eval=verbose,
            xgb_model=xgb_model.get_booster() if isinstance(xgb_model, XGBModel) else xgb_model,
            callbacks=self.callbacks,
        )
        self.evals_result_ = evals_log
        return self

    def _compute_metric(self, function: Callable[..., float], predictions: Array, data: DMatrix) -> float:
        return float(_call_with_labels(function, predictions, data))

    def _adapt_metrics(self, functions: Sequence[Callable[..., float]]) -> MetricFunction:
        return lambda predictions, data: [
            (getattr(function, "__name__", "custom"), self._compute_metric(function, predictions, data))
            for function in functions
        ]

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        verbose: bool | int | None = True,
        xgb_model: ModelSource | XGBModel | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
    ) -> Self:
        return self._fit(
            {"X": X, "y": y, "weight": sample_weight, "base_margin": base_margin},
            eval_set,
            {"weight": sample_weight_eval_set, "base_margin": base_margin_eval_set},
            verbose,
            xgb_model,
        )

    def _predict(
        self, X: Any, base_margin: Any, iteration_range: tuple[int, int] | None, **options: Any
    ) -> Array:
        """Without `iteration_range`, use the rounds up to `best_iteration` if early stopping set it."""
        booster = self.get_booster()
        if iteration_range is None or iteration_range[1] == 0:
            best_iteration = booster.attr("best_iteration")
            iteration_range = (0, 0 if best_iteration is None else int(best_iteration) + 1)
        data = self._create_matrix(X, base_margin=base_margin)
        return booster.predict(data, iteration_range=iteration_range, **options)

    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
    ) -> Array:
        return self._predict(
            X, base_margin, iteration_range, output_margin=output_margin, validate_features=validate_features
        )

    def apply(self, X: Any, iteration_range: tuple[int, int] | None = None) -> Array:
        """Return the leaf that each row reaches in each tree."""
        return self._predict(X, None, iteration_range, pred_leaf=True)

    def evals_result(self) -> EvalsLog:
        if not getattr(self, "evals_result_", None):
            raise InputError("There are no evaluation results, since fit was not given an eval_set.")
        return self.evals_result_

    def save_model(self, fname: str | os.PathLike[str]) -> None:
        booster = self.get_booster().copy()
        booster.set_attr(**{_KIND_ATTRIBUTE: json.dumps({"_estimator_type": self._kind})})
        booster.save_model(fname)

    def load_model(self, fname: ModelSource) -> None:
        booster = Booster({"n_jobs": self.n_jobs, "memory": self.kwargs.get("memory")}, model_file=fname)
        kind = json.loads(booster.attr(_KIND_ATTRIBUTE) or "{}").get("_estimator_type", self._kind)
        if kind != self._kind:
            raise TypeError(f"The model was saved by a {kind}, and {type(self).__name__} is a {self._kind}.")
        booster.set_attr(**{_KIND_ATTRIBUTE: None})
        self._Booster = booster
        self.objective = booster.ensemble.objective

    @property
    def best_iteration(self) -> int:
        return self.get_booster().best_iteration

    @property
    def best_score(self) -> float:
        return self.get_booster().best_score

    @property
    def n_features_in_(self) -> int:
        return self.get_booster().num_features()

    @property
    def feature_names_in_(self) -> Array:
        if (names := self.get_booster().feature_names) is None:
            raise AttributeError("feature_names_in_ is set only by data that has feature names.")
        return np.array(names)

    @property
    def feature_importances_(self) -> Array:
        """Each feature's fraction of `importance_type`, by default the mean gain of a split."""
        ensemble = self.get_booster().ensemble
        return compute_importance_fractions(ensemble, self.importance_type or "gain").astype(np.float32)

    @property
    def intercept_(self) -> Array:
        return np.array(self.get_booster().ensemble.base_score, np.float32)

    @property
    def coef_(self) -> Array:
        raise AttributeError("coef_ is defined for gblinear only, which is not supported.")


def _call_with_labels(function: Callable[..., Any], predictions: Array, data: DMatrix) -> Any:
    """Call `function(y_true, y_pred)`, with `sample_weight` if `data` has weights."""
    if not len(weights := data.get_weight()):
        return function(data.get_label(), predictions)
    try:
        inspect.signature(function).bind(None, None, sample_weight=None)
    except TypeError:
        raise InputError(f"The data has weights, so {function!r} needs a sample_weight parameter.") from None
    return function(data.get_label(), predictions, sample_weight=weights)


def _adapt_objective(function: Callable[..., Any]) -> ObjectiveFunction:
    return lambda margins, data: _call_with_labels(function, margins, data)
