"""XGBoost's `cv`: a Booster for each fold, all advanced a round at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.params.values import parse_size
from ooc_boost.runtime.memory import get_available_memory
from ooc_boost.runtime.messages import convert_errors
from ooc_boost.xgboost.booster import Booster, MetricFunction, ObjectiveFunction, list_scores
from ooc_boost.xgboost.callback import EarlyStopping, TrainingCallback
from ooc_boost.xgboost.matrices import DMatrix
from ooc_boost.xgboost.parameters import Params, update_params
from ooc_boost.xgboost.training import Scores, collect_callbacks, run_callbacks

type Preprocessor = Callable[[DMatrix, DMatrix, dict[str, Any]], tuple[DMatrix, DMatrix, Params]]


@dataclass
class Fold:
    dtrain: DMatrix
    dtest: DMatrix
    bst: Booster


@dataclass
class FoldModels:
    """The `model` that the callbacks of `cv` get. Changes apply to the Booster of every fold."""

    cvfolds: list[Fold]

    def set_attr(self, **attributes: Any) -> None:
        for fold in self.cvfolds:
            fold.bst.set_attr(**attributes)

    def set_param(self, params: Params | str, value: Any = None) -> None:
        for fold in self.cvfolds:
            fold.bst.set_param(params, value)

    def attr(self, key: str) -> str | None:
        return self.cvfolds[0].bst.attr(key)

    def num_boosted_rounds(self) -> int:
        return self.cvfolds[0].bst.num_boosted_rounds()

    @property
    def best_iteration(self) -> int:
        return self.cvfolds[0].bst.best_iteration

    @property
    def best_score(self) -> float:
        return self.cvfolds[0].bst.best_score


@convert_errors
def cv(
    params: Params,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    *,
    nfold: int = 3,
    stratified: bool = False,
    folds: Any = None,
    metrics: str | Sequence[str] = (),
    obj: ObjectiveFunction | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    fpreproc: Preprocessor | None = None,
    as_pandas: bool = True,
    verbose_eval: bool | int | None = None,
    show_stdv: bool = True,
    seed: int = 0,
    callbacks: Sequence[TrainingCallback] | None = None,
    shuffle: bool = True,
    custom_metric: MetricFunction | None = None,
) -> Any:
    """Return the columns SET-METRIC-mean and SET-METRIC-std, with a row for each round up to the best.

    The result is a data frame, or a dict without `as_pandas` or pandas. The folds are XGBoost's for `seed`.
    """
    all_callbacks = collect_callbacks(
        callbacks, verbose_eval, early_stopping_rounds, maximize, show_stdv=show_stdv
    )
    if any(isinstance(callback, EarlyStopping) and callback.save_best for callback in all_callbacks):
        raise InputError("save_best does not apply to cv, which returns no model.")
    splits = _split_rows(dtrain, nfold, folds, seed, stratified=stratified, shuffle=shuffle)
    given = dict(params or {}) | ({"eval_metric": metrics} if metrics else {})
    if not metrics and (names := update_params({"verbosity": 0}, params).get("eval_metric")):
        given["eval_metric"] = names  # A list of pairs may repeat this key.
    total_bytes = parse_size(given["memory"]) if given.get("memory") else get_available_memory() // 2

    def create_fold(training_rows: Array, test_rows: Array) -> Fold:
        train_data, test_data = (dtrain.slice(rows, allow_groups=True) for rows in (training_rows, test_rows))
        fold_params: Params = given
        if fpreproc is not None:
            train_data, test_data, fold_params = fpreproc(train_data, test_data, dict(given))
        booster = Booster(fold_params, [train_data, test_data])
        booster.set_param("memory", total_bytes // len(splits))
        booster.planned_round_count = max(1, num_boost_round)
        return Fold(train_data, test_data, booster)

    custom_names: set[str] = set()

    def call_custom_metric(values: Array, data: DMatrix) -> list[tuple[str, float]]:
        scores = list_scores(custom_metric(values, data)) if custom_metric else []
        custom_names.update(name for name, _ in scores)
        return scores

    def run_round(model: FoldModels, epoch: int) -> Scores:
        scores: dict[str, dict[str, list[float]]] = {"train": {}, "test": {}}
        for fold in model.cvfolds:
            fold.bst.update(fold.dtrain, epoch, obj)
            for set_name, data in (("train", fold.dtrain), ("test", fold.dtest)):
                fold_scores = fold.bst.compute_scores(
                    data, custom_metric and call_custom_metric, obj is not None
                )
                for metric, value in fold_scores.items():
                    scores[set_name].setdefault(metric, []).append(value)
        return {
            set_name: {metric: (np.mean(values), np.std(values)) for metric, values in by_metric.items()}
            for set_name, by_metric in scores.items()
        }

    models = FoldModels([create_fold(*split) for split in splits])
    try:
        _, evals_log = run_callbacks(models, all_callbacks, num_boost_round, run_round)
    finally:
        for fold in models.cvfolds:
            fold.bst.reset()
    # As in XGBoost, the rounds after the best are dropped only if the training stopped.
    is_stopped = models.attr("best_iteration") is not None and _has_stopped(models, all_callbacks)
    row_count = models.best_iteration + 1 if is_stopped else None
    columns = {
        f"{set_name}-{metric}-{statistic}": [pair[index] for pair in curve[:row_count]]
        for is_custom in (False, True)  # XGBoost's order of columns
        for set_name, curves in evals_log.items()
        for metric, curve in curves.items()
        if (metric in custom_names) == is_custom
        for index, statistic in enumerate(("mean", "std"))
    }
    return _to_data_frame(columns) if as_pandas else columns


def _has_stopped(models: FoldModels, callbacks: Sequence[TrainingCallback]) -> bool:
    rounds_since_best = models.num_boosted_rounds() - 1 - models.best_iteration
    return any(isinstance(item, EarlyStopping) and rounds_since_best >= item.rounds for item in callbacks)


def _to_data_frame(columns: dict[str, list[float]]) -> Any:
    try:
        import pandas as pd  # type: ignore[import-untyped,unused-ignore]
    except ImportError:
        return columns
    return pd.DataFrame(columns)


def _split_rows(
    data: DMatrix, fold_count: int, folds: Any, seed: int, *, stratified: bool, shuffle: bool
) -> list[tuple[Array, Array]]:
    """Return the indices of each fold's training rows and test rows."""
    if folds is None and stratified:
        from sklearn.model_selection import StratifiedKFold

        folds = StratifiedKFold(fold_count, shuffle=True, random_state=seed)
    if folds is not None:
        pairs = folds.split(np.arange(data.num_row()), data.get_label()) if hasattr(folds, "split") else folds
        return [(np.asarray(training_rows), np.asarray(test_rows)) for training_rows, test_rows in pairs]
    bounds = data.get_uint_info("group_ptr").astype(np.int64)
    unit_count = len(bounds) - 1 if len(bounds) else data.num_row()  # A query is never divided.
    if not 2 <= fold_count <= unit_count:
        raise InputError(f"nfold cannot be {fold_count}: it must be from 2 to {unit_count}.")
    units = np.random.RandomState(seed).permutation(unit_count) if shuffle else np.arange(unit_count)
    parts = np.array_split(units, fold_count)
    if len(bounds):
        parts = [np.concatenate([np.arange(*bounds[query : query + 2]) for query in part]) for part in parts]
    return [(np.concatenate(parts[:index] + parts[index + 1 :]), part) for index, part in enumerate(parts)]
