"""Per-group ranking metrics: NDCG and average precision at a rank cutoff."""

from collections.abc import Callable

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.data.query_groups import MAX_GROUP_ROWS, Queries, iter_queries
from ooc_boost.kernels.jit import Array, kernel

# Returns each group's numerator and denominator. The denominator is zero if no row is relevant.
GroupScore = Callable[[Queries, int], tuple[Array, Array]]


def make_group_reducer(
    score: GroupScore, cutoff: int, default_score: float
) -> Callable[[MarginBatch], tuple[float, float]]:
    """Return the `MeanMetric.compute_sums` function. A group without a relevant row gets `default_score`."""

    def compute_sums(rows: MarginBatch) -> tuple[float, float]:
        total = weight = 0.0
        for queries in iter_queries(rows):
            numerator, denominator = score(queries, min(cutoff, MAX_GROUP_ROWS))
            scores = np.where(denominator > 0, numerator / denominator, default_score)
            total += (scores * queries.weight).sum()
            weight += queries.weight.sum()
        return total, weight

    return compute_sums


def compute_ndcg_terms(queries: Queries, cutoff: int, linear_gain: bool = False) -> tuple[Array, Array]:
    """Return each group's DCG and ideal DCG."""
    gains = queries.label if linear_gain else queries.compute_gains()
    score_order = queries.sort_descending(queries.score)
    ideal_order = queries.sort_descending(gains)
    return queries.compute_dcg(gains, score_order, cutoff), queries.compute_dcg(gains, ideal_order, cutoff)


def compute_average_precision_terms(queries: Queries, cutoff: int) -> tuple[Array, Array]:
    """Return each group's sum of precisions at its relevant rows, and the maximum number of such rows."""
    precisions, n_relevant = np.zeros((2, len(queries.weight)))
    _accumulate_precisions(
        queries.label, queries.sort_descending(queries.score), queries.starts, cutoff, precisions, n_relevant
    )
    return precisions, np.minimum(n_relevant, cutoff)


@kernel
def _accumulate_precisions(
    label: Array, order: Array, starts: Array, cutoff: int, precisions: Array, n_relevant: Array
) -> None:
    """Add to `precisions` and `n_relevant`, both float64[n_groups].

    `order` lists each group's rows by rank.
    """
    for group in range(len(precisions)):
        for rank, row in enumerate(order[starts[group] : starts[group + 1]]):
            n_relevant[group] += label[row] > 0
            if rank < cutoff and label[row] > 0:
                precisions[group] += n_relevant[group] / (rank + 1)
