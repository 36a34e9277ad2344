"""Smoothed medians of many groups of streamed residuals, by iteratively reweighted least squares.

They minimize the pseudo-Huber loss at a slope that shrinks with the residuals, so they tend to the medians as
boosting converges. Unlike medians, they are regularized, which keeps small leaves from overfitting.
"""

import math

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.objectives.base import sum_weighted
from ooc_boost.objectives.quantiles import ResidualScan
from ooc_boost.params import TrainParams
from ooc_boost.runtime.accumulator_pool import AccumulatorPool, reduce_sum
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.scan import BatchCallback, Scan

_N_ITERATIONS = 2  # One converges slowly in the first rounds, and the exact minimum overfits in later ones.
_NO_WEIGHTS = np.empty(0, np.float32)


def compute_residual_scale(residuals: Scan) -> tuple[float, float]:
    """Return the squared weighted mean of sqrt(|label|) over `residuals`, and their total weight."""

    def compute_terms(rows: MarginBatch) -> tuple[float, float]:
        weight_sum = len(rows.label) if rows.weight is None else rows.weight.sum(dtype=float)
        return sum_weighted(np.sqrt(np.abs(rows.label)), rows.weight), weight_sum

    total, weight = residuals.sum_terms(2, compute_terms)
    return float(np.float32((total / weight) ** 2)) if weight else 0.0, weight


def compute_smoothed_medians(
    for_each_batch: ResidualScan,
    n_workers: int,
    n_groups: int,
    params: TrainParams,
    communicator: Communicator,
) -> Array:
    """Return float64[n_groups], with NaN for a group without weight.

    `for_each_batch` is as in `compute_grouped_quantiles`. `params` supplies `reg_lambda` and `reg_alpha`.
    """

    def for_each_residual_batch(callback: BatchCallback) -> None:
        def visit_batch(worker: int, group: Array, residual: Array, weight: Array | None) -> None:
            if not (is_included := group >= 0).all():
                residual, weight = residual[is_included], None if weight is None else weight[is_included]
            callback(worker, MarginBatch(np.empty((0, len(residual)), np.float32), residual, weight))

        for_each_batch(visit_batch)

    slope, total_weight = compute_residual_scale(Scan(for_each_residual_batch, n_workers, communicator))
    centers = np.zeros(n_groups)
    if slope == 0:
        return centers
    # Each term is at most its row's weight, so every sum fits in 62 bits.
    weight_scale = math.ldexp(1.0, 61 - math.frexp(total_weight)[1])

    def sum_derivatives() -> Array:
        accumulators = AccumulatorPool((n_groups, 2), n_workers)

        def accumulate_batch(_worker: int, group: Array, residual: Array, weight: Array | None) -> None:
            with accumulators.borrow() as table:
                weight = _NO_WEIGHTS if weight is None else weight
                _accumulate_derivatives(group, residual, weight, centers, slope, weight_scale, table)

        for_each_batch(accumulate_batch)
        return reduce_sum(accumulators.get_tables(), communicator).T / weight_scale

    for _ in range(_N_ITERATIONS):
        sign_sums, hess_sums = sum_derivatives()
        numerators = slope * sign_sums + centers * hess_sums
        numerators -= np.clip(numerators, -params.reg_alpha, params.reg_alpha)
        np.divide(numerators, hess_sums + params.reg_lambda, out=centers, where=hess_sums > 0)
    return np.where(hess_sums > 0, centers, np.nan)


@kernel
def _accumulate_derivatives(
    group: Array,
    residual: Array,
    weight: Array,
    centers: Array,
    slope: float,
    weight_scale: float,
    table: Array,
) -> None:
    """Add each row's smoothed sign and hessian at its group's center to `table`, int64[n_groups, 2].

    An empty `weight` means unit weights.
    """
    for row, group_index in enumerate(group):
        if 0 <= group_index < len(centers):
            difference = residual[row] - centers[group_index]
            row_weight = weight_scale * weight[row] if len(weight) else weight_scale
            factor = row_weight / np.sqrt(slope * slope + difference * difference)
            table[group_index, 0] += np.int64(difference * factor)
            table[group_index, 1] += np.int64(slope * factor)
