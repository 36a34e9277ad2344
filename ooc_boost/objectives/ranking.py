"""LambdaMART: each of a group's top rows is paired with every row ranked below it."""

from typing import Any

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.data.query_groups import (
    MAX_GROUP_ROWS,
    MAX_RELEVANCE,
    Queries,
    get_discounts,
    get_group_weights,
    iter_queries,
)
from ooc_boost.kernels.jit import Array, inline, kernel
from ooc_boost.kernels.vector_math import LN2, ONE, ZERO, exp, log
from ooc_boost.objectives.base import MIN_HESSIAN, Objective, require_positive_weight
from ooc_boost.params import TrainParams
from ooc_boost.runtime.scan import Scan

# The rows of a group's work table, whose columns are ranks.
_SCORE, _GAIN, _GRAD, _HESS, _MAGNITUDE, _PAIR_GRAD, _PAIR_HESS, _DISCOUNT, _N_WORK_ROWS = range(9)
_UNIFORM, _NDCG, _MAP = range(3)  # the weightings of pairs
_VECTOR_WIDTH = 16  # Loops over pairs are padded to a multiple of this, which avoids a slow scalar remainder.


class Pairwise(Objective):
    """The pairwise logistic loss, with equal weights for all pairs."""

    name = "rank:pairwise"
    param_names = ("lambdarank_num_pair_per_sample",)
    work_bytes_per_row = 68
    _pair_weighting = _UNIFORM
    _metric_family = "ndcg"

    def __init__(self, params: TrainParams) -> None:
        super().__init__(params)
        self.default_metric = f"{self._metric_family}@{params.lambdarank_num_pair_per_sample}"
        self._truncation_level = min(params.lambdarank_num_pair_per_sample, MAX_GROUP_ROWS)
        self._mean_weight: float | None = None

    def prepare(self, scan: Scan) -> None:
        def compute_terms(rows: MarginBatch) -> tuple[float, float]:
            _, weight = get_group_weights(rows)
            return weight.sum(), len(weight)

        total, n_groups = scan.sum_terms(2, compute_terms)
        self._mean_weight = require_positive_weight(total) / n_groups

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        if rows.weight is not None and self._mean_weight is None:
            raise RuntimeError("Weighted ranking needs prepare() before gradients().")
        for queries in iter_queries(rows):
            gains, scales = self._compute_gains(queries)
            _compute_lambda_gradients(
                queries.score,
                gains,
                queries.sort_descending(queries.score),
                queries.starts,
                get_discounts(),
                self._pair_weighting,
                self._truncation_level,
                scales,
                queries.weight / (self._mean_weight or 1.0),
                np.zeros((_N_WORK_ROWS, np.diff(queries.starts).max() + _VECTOR_WIDTH), np.float32),
                grad[0, queries.rows],
                hess[0, queries.rows],
            )

    def fit_base_score(self, scan: Scan) -> tuple[float, ...]:
        return (0.0,)

    def _compute_gains(self, queries: Queries) -> tuple[Array, Array]:
        """Return each row's gain, which orders a pair, and each group's scale factor for its pairs."""
        return queries.label, np.ones(len(queries.weight))


class Ndcg(Pairwise):
    """The pairwise logistic loss, with each pair weighted by the NDCG change of swapping it."""

    name = "rank:ndcg"
    _pair_weighting = _NDCG
    label_range = (0.0, float(MAX_RELEVANCE))
    label_range_message = (
        f"Labels must be relevance grades from 0 to {MAX_RELEVANCE}; rank:pairwise takes any."
    )

    def _compute_gains(self, queries: Queries) -> tuple[Array, Array]:
        gains = queries.compute_gains()
        ideal_dcg = queries.compute_dcg(gains, queries.sort_descending(gains), self._truncation_level)
        return gains, np.divide(1, ideal_dcg, out=ideal_dcg, where=ideal_dcg > 0)


class AveragePrecision(Pairwise):
    """The pairwise logistic loss, with each pair weighted by the average precision change of swapping it."""

    name = "rank:map"
    _pair_weighting = _MAP
    _metric_family = "map"

    def _compute_gains(self, queries: Queries) -> tuple[Array, Array]:
        gains = (queries.label > 0).astype(np.float32)
        return gains, 1 / np.maximum(np.add.reduceat(gains, queries.starts[:-1], dtype=float), 1)


@inline
def _fill_precision_discounts(work: Array, n_rows: int) -> None:
    """Fill `work[_DISCOUNT]`, so that a swap changes the sum of precisions by a difference of two entries.

    The entry of the pair's upper row needs the correction in `_accumulate_pairs`.
    """
    n_relevant = reciprocal_rank_sum = 0.0
    for rank in range(n_rows):
        n_relevant += work[_GAIN, rank]
        work[_DISCOUNT, rank] = n_relevant / (rank + 1) - reciprocal_rank_sum
        reciprocal_rank_sum += work[_GAIN, rank] / (rank + 1)


@inline
def _accumulate_pairs(work: Array, n_rows: int, rank: int, discount: Array, pair_weighting: int) -> None:
    """Add to `work` the derivatives of the pairs of `rank` with every lower rank."""
    score = work[_SCORE, rank]
    gain = work[_GAIN, rank]
    rank_discount = discount[rank]
    if pair_weighting == _MAP:
        rank_discount += (ONE - gain - gain) / np.float32(rank + 1)
    is_uniform = pair_weighting == _UNIFORM
    all_tied = work[_SCORE, 0] == work[_SCORE, n_rows - 1]
    n_lower = n_rows - rank - 1
    lower = slice(rank + 1, n_rows + -n_lower % _VECTOR_WIDTH)
    scores = work[_SCORE, lower]
    gains = work[_GAIN, lower]
    discounts = discount[lower]
    pair_grad = work[_PAIR_GRAD, lower]
    pair_hess = work[_PAIR_HESS, lower]
    for other in range(len(scores)):
        score_difference = score - scores[other]
        gain_difference = gain - gains[other]
        pair_weight = ONE if is_uniform else abs(gain_difference * (rank_discount - discounts[other]))
        pair_weight /= ONE if all_tied else abs(score_difference) + np.float32(0.01)
        pair_weight = (
            pair_weight if (gain_difference != ZERO) & (np.int32(other) < np.int32(n_lower)) else ZERO
        )
        # The lower bound keeps products from becoming subnormal numbers.
        odds = exp(max(-abs(score_difference), np.float32(-50)))
        keep_probability = ONE / (ONE + odds)
        swap_probability = odds * keep_probability
        pair_grad[other] = (-swap_probability if gain_difference > ZERO else keep_probability) * pair_weight
        pair_hess[other] = max(keep_probability * swap_probability, MIN_HESSIAN) * (pair_weight + pair_weight)
    grads = work[_GRAD, lower]
    hessians = work[_HESS, lower]
    magnitudes = work[_MAGNITUDE, lower]
    for other in range(len(scores)):
        grads[other] -= pair_grad[other]
        hessians[other] += pair_hess[other]
        magnitudes[other] += abs(pair_grad[other])
    grad_sum = hess_sum = 0.0
    for other in range(len(scores) // 8):
        grad_sum += _sum_eight(pair_grad[8 * other :])
        hess_sum += _sum_eight(pair_hess[8 * other :])
    work[_GRAD, rank] += grad_sum
    work[_HESS, rank] += hess_sum


@inline
def _sum_eight(x: Array) -> Any:
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]))


@kernel
def _compute_lambda_gradients(
    score: Array,
    gains: Array,
    order: Array,
    starts: Array,
    discount: Array,
    pair_weighting: int,
    truncation_level: int,
    scales: Array,
    weight: Array,
    work: Array,
    grad: Array,
    hess: Array,
) -> None:
    """Write the weighted derivatives to `grad` and `hess`, both float32[n_rows].

    `order` lists each group's rows by descending score, and `starts` has the group offsets. `scales` and
    `weight` have one value per group. `work` is float32[_N_WORK_ROWS, largest group + _VECTOR_WIDTH] scratch
    space.
    """
    discounts = work[_DISCOUNT] if pair_weighting == _MAP else discount
    for group in range(len(weight)):
        ranked = order[starts[group] : starts[group + 1]]
        for rank, row in enumerate(ranked):
            work[_SCORE, rank], work[_GAIN, rank] = score[row], gains[row]
            work[_GRAD, rank] = work[_HESS, rank] = work[_MAGNITUDE, rank] = 0
        if pair_weighting == _MAP:
            _fill_precision_discounts(work, len(ranked))
        for rank in range(min(truncation_level, len(ranked))):
            _accumulate_pairs(work, len(ranked), rank, discounts, pair_weighting)
        magnitude = 0.0
        for rank in range(len(ranked)):
            magnitude += work[_MAGNITUDE, rank]
        log_argument = 1 + 2 * magnitude * scales[group]
        normalization = log(log_argument) / (log_argument - 1) if log_argument > 1 else 1.0
        factor = normalization / LN2 * scales[group] * weight[group]
        for rank, row in enumerate(ranked):
            grad[row], hess[row] = work[_GRAD, rank] * factor, work[_HESS, rank] * factor
