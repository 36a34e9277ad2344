"""XGBoost's `train`, and the order in which it calls callbacks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ooc_boost.errors import InputError
from ooc_boost.runtime.messages import convert_errors
from ooc_boost.xgboost.booster import Booster, MetricFunction, ModelSource, ObjectiveFunction
from ooc_boost.xgboost.callback import EarlyStopping, EvalsLog, EvaluationMonitor, TrainingCallback
from ooc_boost.xgboost.matrices import DMatrix
from ooc_boost.xgboost.parameters import Params

type Scores = Mapping[str, Mapping[str, Any]]  # by data set and metric


@convert_errors
def train(
    params: Params,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    *,
    evals: Iterable[tuple[DMatrix, str]] | None = None,
    obj: ObjectiveFunction | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: EvalsLog | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: ModelSource | None = None,
    callbacks: Sequence[TrainingCallback] | None = None,
    custom_metric: MetricFunction | None = None,
) -> Booster:
    """Return a Booster with `num_boost_round` more rounds than `xgb_model`, or fewer after a stop.

    Early stopping keeps all rounds, and sets `best_iteration`. `custom_metric` gets margins if there is an
    `obj`, and otherwise predictions.
    """
    eval_pairs = list(evals or ())
    matrices = {name: matrix for matrix, name in eval_pairs}
    if len(matrices) < len(eval_pairs):
        raise InputError("Two entries of evals have the same name.")
    if unlabelled := [name for name, matrix in matrices.items() if not getattr(matrix, "has_labels", True)]:
        raise InputError(f"The DMatrix {unlabelled[0]!r} in evals has no label.")
    if early_stopping_rounds and not matrices:
        raise InputError("Early stopping needs a data set to monitor. Pass evals or eval_set.")
    booster = Booster(params, list(matrices.values()), xgb_model)
    # Those of `xgb_model` would make an estimator, and `Model.load`, drop the new rounds.
    booster.set_attr(best_iteration=None, best_score=None)
    booster.planned_round_count = max(1, num_boost_round)

    def run_round(model: Booster, epoch: int) -> Scores:
        model.update(dtrain, epoch, obj)
        return {
            name: model.compute_scores(matrix, custom_metric, obj is not None)
            for name, matrix in matrices.items()
        }

    all_callbacks = collect_callbacks(callbacks, verbose_eval, early_stopping_rounds, maximize)
    try:
        booster.open_session(dtrain, has_supplied_gradients=obj is not None)
        result, evals_log = run_callbacks(booster, all_callbacks, num_boost_round, run_round)
    finally:
        booster.reset()
    if evals_result is not None:
        evals_result.update(evals_log)
    return result.reset()


def collect_callbacks(
    callbacks: Sequence[TrainingCallback] | None,
    verbose_eval: bool | int | None,
    early_stopping_rounds: int | None,
    maximize: bool | None,
    *,
    show_stdv: bool = False,
) -> list[TrainingCallback]:
    """Return `callbacks`, followed by those that the other arguments stand for."""
    result = list(callbacks or ())
    for callback in result:
        if not hasattr(callback, "after_iteration"):
            raise TypeError(f"A callback must be a TrainingCallback, not {type(callback).__name__}.")
    if verbose_eval:
        result.append(EvaluationMonitor(period=int(verbose_eval), show_stdv=show_stdv))
    if early_stopping_rounds:
        result.append(EarlyStopping(rounds=early_stopping_rounds, maximize=maximize))
    return result


def run_callbacks[Model](
    model: Model,
    callbacks: Sequence[TrainingCallback],
    round_count: int,
    run_round: Callable[[Model, int], Scores],
) -> tuple[Model, EvalsLog]:
    """Call `run_round(model, epoch)` between the callbacks. Return the model that they leave, and the log."""
    evals_log: EvalsLog = {}
    for callback in callbacks:
        model = _require_model(callback.before_training(model), "before_training")
    for epoch in range(round_count):
        if any(callback.before_iteration(model, epoch, evals_log) for callback in callbacks):
            break
        for set_name, scores in run_round(model, epoch).items():
            for metric_name, score in scores.items():
                evals_log.setdefault(set_name, {}).setdefault(metric_name, []).append(score)
        if any(callback.after_iteration(model, epoch, evals_log) for callback in callbacks):
            break
    for callback in callbacks:
        model = _require_model(callback.after_training(model), "after_training")
    return model, evals_log


def _require_model(model: Any, method_name: str) -> Any:
    if model is None:
        raise TypeError(f"{method_name} of a callback must return the model.")
    return model
