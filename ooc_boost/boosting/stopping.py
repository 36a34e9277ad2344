"""Where a run's phases end: the best round, early stopping, and the switch from a sample to all rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble


@dataclass(frozen=True)
class RunProgress:
    """It follows from the learning curves alone, so a resumed run makes the same decisions.

    All counts include the rounds of the initial model.
    """

    round_count: int
    best_round_count: int  # `round_count` without early stopping
    uses_all_rows: bool  # whether the next round is one of `full_rounds`
    is_finished: bool

    @classmethod
    def from_models(cls, spec: TrainingSpec, models: Sequence[Ensemble]) -> Self:
        params = spec.params
        first_round = spec.initial_round_count
        round_count = models[0].n_rounds if models else first_round
        stopping_rounds = params.early_stopping_rounds or math.inf
        best_counts = _find_best_round_counts(spec, models, round_count)
        # Sampling ends at the last of its rounds, or where early stopping would end the run.
        is_stalled = np.arange(first_round, round_count + 1) - best_counts >= stopping_rounds
        switch_round = max(first_round, spec.final_round_count - params.full_rounds)
        if is_stalled.any():
            switch_round = min(switch_round, first_round + int(is_stalled.argmax()))
        best_count = int(best_counts[-1])
        is_finished = (
            round_count >= min(spec.final_round_count, switch_round + params.full_rounds)
            or round_count - max(best_count, switch_round) >= stopping_rounds
        )
        return cls(
            round_count, best_count, params.full_rounds > 0 and round_count >= switch_round, is_finished
        )


def _find_best_round_counts(spec: TrainingSpec, models: Sequence[Ensemble], round_count: int) -> Array:
    """Return the best round count at the start and after each round, by the last metric on the last set.

    The initial model is a candidate too, and the earlier round wins a tie.
    """
    round_counts = np.arange(spec.initial_round_count, round_count + 1)
    if not spec.params.early_stopping_rounds or not models or not models[0].history:
        return round_counts
    curve = np.mean([next(reversed(model.history.values())) for model in models], axis=0)
    curve = np.append(next(reversed(models[0].initial_scores.values()), np.nan), curve)
    if np.isnan(curve).all():
        name = next(reversed(models[0].history))
        raise InputError(f"Early stopping cannot use {name}: it is undefined on these rows.")
    best_scores = np.fmax.accumulate(curve if spec.metrics[-1].maximize else -curve)
    is_improved = ~np.isnan(best_scores) & (best_scores != np.append(np.nan, best_scores[:-1]))
    return np.asarray(np.maximum.accumulate(np.where(is_improved, round_counts, round_counts[0])))
