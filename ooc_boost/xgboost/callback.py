"""XGBoost's callback protocol and its common callbacks."""

import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ooc_boost.errors import InputError
from ooc_boost.fileio.atomic_write import open_output

# By data set and metric, the score of each round. In cv, a score is a pair of mean and standard deviation.
type EvalsLog = dict[str, dict[str, list[Any]]]

_MAXIMIZED_PREFIXES = ("auc", "pre", "map", "ndcg")


class TrainingCallback:
    """The base class of callbacks. `epoch` counts the rounds of one `train` call from 0."""

    EvalsLog = dict[str, dict[str, list[Any]]]

    def before_training(self, model: Any) -> Any:
        return model

    def after_training(self, model: Any) -> Any:
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        """Return True to stop the training."""
        return False

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        """Return True to stop the training."""
        return False


class LearningRateScheduler(TrainingCallback):
    """Sets the eta of each round, from a function of `epoch` or a sequence."""

    def __init__(self, learning_rates: Callable[[int], float] | Sequence[float]) -> None:
        self.learning_rates = learning_rates

    def before_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        rates = self.learning_rates
        model.set_param("learning_rate", rates(epoch) if callable(rates) else rates[epoch])
        return False


class EarlyStopping(TrainingCallback):
    """Stops after `rounds` rounds in which a metric, by default the last, did not improve by `min_delta`.

    It sets `best_iteration` and `best_score` of the model. With `save_best`, later rounds are dropped.
    """

    def __init__(
        self,
        *,
        rounds: int,
        metric_name: str | None = None,
        data_name: str | None = None,
        maximize: bool | None = None,
        save_best: bool | None = False,
        min_delta: float = 0.0,
    ) -> None:
        if min_delta < 0:
            raise InputError(f"min_delta cannot be {min_delta}: it must be at least 0.")
        self.rounds = rounds
        self.metric_name = metric_name
        self.data = data_name
        self.maximize = maximize
        self.save_best = save_best
        self.min_delta = min_delta
        self._initial_round_count = 0
        self._best_epoch = 0
        self._best_score: float | None = None

    def before_training(self, model: Any) -> Any:
        self._initial_round_count = model.num_boosted_rounds()
        self._best_score = None
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        curves = evals_log[_select_name(self.data, list(evals_log), "data set")]
        metric_name = _select_name(self.metric_name, list(curves), "metric")
        score = curves[metric_name][-1]
        score = score[0] if isinstance(score, tuple) else score
        maximize = self.maximize
        if maximize is None:
            maximize = metric_name.startswith(_MAXIMIZED_PREFIXES) and metric_name != "mape"
        best_score = self._best_score
        if best_score is None or (score - best_score if maximize else best_score - score) > self.min_delta:
            self._best_epoch, self._best_score = epoch, score
            model.set_attr(best_iteration=self._initial_round_count + epoch, best_score=score)
        return epoch - self._best_epoch >= self.rounds

    def after_training(self, model: Any) -> Any:
        if not self.save_best or self._best_score is None:
            return model
        best_model = model[: model.best_iteration + 1]
        best_model.set_attr(best_iteration=model.best_iteration, best_score=model.best_score)
        return best_model


def _select_name(name: str | None, names: list[str], noun: str) -> str:
    """Return `name`, or the last of `names` if that is None."""
    if not names:
        raise InputError(f"Early stopping needs a {noun} to monitor. Pass evals or eval_set, with a metric.")
    if name is not None and name not in names:
        raise InputError(f"Early stopping cannot find the {noun} {name!r} among {', '.join(names)}.")
    return name or names[-1]


class EvaluationMonitor(TrainingCallback):
    """Passes `logger` a line with the scores of every `period`-th round, and of the last one."""

    def __init__(
        self,
        rank: int = 0,
        period: int = 1,
        show_stdv: bool = False,
        logger: Callable[[str], None] | None = None,
    ) -> None:
        if period < 1:
            raise InputError(f"period cannot be {period}: it must be at least 1.")
        self.printer_rank = rank
        self.period = period
        self.show_stdv = show_stdv
        self._logger = logger
        self._unprinted_line = ""

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        scores = [
            f"\t{set_name}-{metric_name}:{self._format_score(curve[-1])}"
            for set_name, curves in evals_log.items()
            for metric_name, curve in curves.items()
        ]
        if scores and self.printer_rank == 0:
            self._unprinted_line = f"[{epoch}]{''.join(scores)}\n"
            if epoch % self.period == 0:
                self._flush_line()
        return False

    def after_training(self, model: Any) -> Any:
        self._flush_line()
        return model

    def _format_score(self, score: float | tuple[float, float]) -> str:
        if not isinstance(score, tuple):
            return f"{score:.5f}"
        return f"{score[0]:.5f}+{score[1]:.5f}" if self.show_stdv else f"{score[0]:.5f}"

    def _flush_line(self) -> None:
        line, self._unprinted_line = self._unprinted_line, ""
        if line and self._logger is not None:
            self._logger(line)
        elif line:
            print(line, end="", flush=True)


class TrainingCheckPoint(TrainingCallback):
    """Saves the model as `directory`/`name`_ROUND.ubj, or .pkl, after every `interval`-th round."""

    default_format = "ubj"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        name: str = "model",
        as_pickle: bool = False,
        interval: int = 100,
    ) -> None:
        if interval < 1:
            raise InputError(f"interval cannot be {interval}: it must be at least 1.")
        self._directory = Path(directory)
        self._name = name
        self._as_pickle = as_pickle
        self._interval = interval

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        if epoch and epoch % self._interval == 0:
            stem = f"{self._name}_{model.num_boosted_rounds() - 1}"
            if self._as_pickle:
                with open_output(self._directory / f"{stem}.pkl") as file:
                    pickle.dump(model, file)
            else:
                model.save_model(self._directory / f"{stem}.{self.default_format}")
        return False
