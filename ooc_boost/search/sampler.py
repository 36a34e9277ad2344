"""Choosing the settings of a generation of trials, through Optuna's ask-and-tell interface."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.kernels.random import derive_key
from ooc_boost.search.first_trials import list_first_trials
from ooc_boost.search.space import Choices, Range, SearchSpace
from ooc_boost.search.trial import Trial, find_best_trial

_NEIGHBOR_FRACTION = 5 / 8  # of a generation; TPE chooses the other trials
_CHANGE_PROBABILITY = 0.4  # of each setting of a neighbor
_STEP_DEVIATION = 0.15  # as a fraction of a range
_MAX_TPE_DUPLICATES = 8  # Further attempts are uniformly random.
_MAX_DUPLICATES = 256  # The space is then taken to be exhausted.


def sample_generation(
    spec: TrainingSpec, space: SearchSpace, trials: Sequence[Trial], size: int
) -> list[dict[str, Any]]:
    """Return the settings of `size` new trials, or of fewer if `space` has no more that differ.

    The result depends only on the arguments, so a resumed study needs no state of the sampler.
    """
    seed = int(derive_key(spec.params.seed, "search", len(trials))) >> 32
    distributions = {name: _create_distribution(dimension) for name, dimension in space.items()}
    used = [trial.params for trial in trials]
    if (best := find_best_trial(list(trials))) is None:
        proposals = list_first_trials(spec, space)
    else:
        rng = np.random.default_rng(seed)
        count = math.ceil(_NEIGHBOR_FRACTION * size)
        proposals = [_draw_neighbor(space, best.params, rng) for _ in range(count)]

    with _suppress_info_logs():
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=1, seed=seed))
        for trial in trials:
            _tell_trial(study, trial, distributions)
        duplicate_count = 0
        for proposal in chain(proposals, repeat(None)):
            if len(used) == len(trials) + size or duplicate_count == _MAX_DUPLICATES:
                break
            if proposal:
                study.enqueue_trial(proposal)
            asked = study.ask(distributions)
            values = {
                name: dimension.clip(asked.params[name])
                if isinstance(dimension, Range)
                else asked.params[name]
                for name, dimension in space.items()
            }
            if values not in used:
                used.append(values)
                continue
            study.tell(asked, state=TrialState.FAIL)
            duplicate_count += 1
            if duplicate_count == _MAX_TPE_DUPLICATES:
                study.sampler = optuna.samplers.RandomSampler(seed)
    return used[len(trials) :]


@contextmanager
def _suppress_info_logs() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _create_distribution(dimension: Range | Choices) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(dimension.values)
    if dimension.is_integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _tell_trial(study: optuna.Study, trial: Trial, distributions: dict[str, BaseDistribution]) -> None:
    """TPE ranks pruned trials by their rounds, and then by the reported value, which is the prediction."""
    study.enqueue_trial(trial.params)
    asked = study.ask(distributions)
    if trial.state == "complete":
        study.tell(asked, trial.best_loss)
        return
    if trial.predicted_score is not None:
        asked.report(-trial.predicted_score if trial.maximize else trial.predicted_score, len(trial.history))
    study.tell(asked, state=TrialState.PRUNED)


def _draw_neighbor(space: SearchSpace, center: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """Return `center` with some settings changed. Unlike TPE's samples, it can lie on a bound of a range."""
    values = dict(center)
    for _ in range(_MAX_DUPLICATES):
        for name, dimension in space.items():
            if rng.random() >= _CHANGE_PROBABILITY:
                continue
            if isinstance(dimension, Range):
                values[name] = dimension.shift(center[name], rng.normal(0, _STEP_DEVIATION))
            else:
                values[name] = dimension.values[rng.integers(len(dimension.values))]
        if values != center:
            break
    return values
