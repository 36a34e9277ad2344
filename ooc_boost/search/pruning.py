"""Successive halving, by the loss that each trial is predicted to have at the last round.

At an early round, the trial with the highest eta nearly always leads, and it is rarely the best in the end.
So trials are compared at equal progress, which is roughly eta times rounds: a trial is predicted to follow
the curve of a reference trial as far as its eta takes it, with about the gap that it has to that curve now.
"""

import math
from collections.abc import Sequence

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.params import TrainParams
from ooc_boost.search.trial import Trial, find_best_trial

_RUNG_COUNT = 3
_MIN_RUNG_ROUNDS = 2  # A curve needs two points to have a slope.
_RESIDUAL_FRACTION = 0.7  # of the remaining error, that a tree with an eta of 1 is assumed to remove
_TREND_WEIGHT = 0.3  # The gap to the reference keeps this part of its trend over the logarithm of rounds.
_SLOPE_START_FRACTION = 0.75  # The slope at the end of a curve is measured from this part of it on.


def list_rungs(round_count: int) -> list[int]:
    """Return the rounds after which trials are pruned: an eighth, a quarter and half of `round_count`."""
    rungs = {max(round_count >> shift, _MIN_RUNG_ROUNDS) for shift in range(1, _RUNG_COUNT + 1)}
    return sorted(rung for rung in rungs if rung < round_count)


def select_pruned_trials(
    generation: Sequence[Trial], earlier_trials: Sequence[Trial], rung: int, params: TrainParams
) -> dict[int, float]:
    """Return the predicted loss of the trials of `generation` that end after `rung` rounds, by number.

    Only the first `rung` rounds of `generation` count, so a resumed study makes the same choice.
    """
    candidates = [trial for trial in generation if len(trial.history) >= rung]
    if len(candidates) < 2:
        return {}
    reference = find_best_trial([trial for trial in earlier_trials if trial.state == "complete"])
    if reference is not None and len(reference.history) >= _MIN_RUNG_ROUNDS:
        reference_losses = reference.losses
    else:
        reference = max(candidates, key=lambda trial: _compute_step(trial, params))
        reference_losses = reference.losses[:rung]
    curve = np.minimum.accumulate(reference_losses)
    reference_step = _compute_step(reference, params)

    def predict_loss(trial: Trial) -> float:
        losses = np.minimum.accumulate(trial.losses[:rung])
        if not np.isfinite([curve[0], losses[0]]).all():
            return float(losses[-1])
        speed = _compute_step(trial, params) / reference_step
        start = int(_SLOPE_START_FRACTION * rung)
        earlier_gap, gap = (losses[count - 1] - _interpolate(curve, speed * count) for count in (start, rung))
        gap_change = (gap - earlier_gap) * math.log(params.rounds / rung) / math.log(rung / start)
        return float(_interpolate(curve, speed * params.rounds) + gap + _TREND_WEIGHT * gap_change)

    ranked = sorted((predict_loss(trial), trial.number) for trial in candidates)
    # The first trial always finishes: its curve is the first reference that needs no extrapolation.
    return {number: loss for loss, number in ranked[math.ceil(len(ranked) / 2) :] if number}


def _compute_step(trial: Trial, params: TrainParams) -> float:
    """Return the progress of one round: the negative logarithm of the part of the error that remains."""
    eta = trial.params.get("eta", params.eta)
    return -math.log1p(-_RESIDUAL_FRACTION * min(max(eta, 1e-9), 1.0))


def _interpolate(curve: Array, round_count: float) -> float:
    """Return the value of the non-increasing `curve` after `round_count` rounds, which may be outside it."""
    length = len(curve)
    if round_count < 1:
        return float(curve[0] + (curve[0] - curve[1]) * (1 - round_count))
    if round_count <= length:
        return float(np.interp(round_count, np.arange(1, length + 1), curve))
    # Beyond its end, the curve approaches a limit as 1 / rounds.
    start = int(_SLOPE_START_FRACTION * length)
    remaining_gain = (curve[start - 1] - curve[-1]) / (length / start - 1)
    return float(curve[-1] - remaining_gain * (1 - length / round_count))
