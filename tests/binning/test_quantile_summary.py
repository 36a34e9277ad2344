"""The weighted quantile sketch keeps its rank error under any order of merges and prunes."""

import numpy as np
import pytest

from ooc_boost.binning import quantile_summary
from ooc_boost.binning.quantile_summary import RANK_MAX, RANK_MIN, VALUE, WEIGHT
from ooc_boost.store.block import Stripe

NO_PRUNING = 1 << 20
VALUES = {
    "distinct": lambda rng, n: rng.normal(size=n),
    "duplicates": lambda rng, n: rng.integers(0, 40, n).astype(float),
    "one common value": lambda rng, n: np.where(rng.random(n) < 0.8, 0, rng.normal(size=n)),
    "ascending": lambda rng, n: np.sort(rng.normal(size=n)),
    "infinities": lambda rng, n: (
        np.where(rng.random(n) < 0.1, np.inf, rng.random(n)) * rng.choice([-1, 1], n)
    ),
}
WEIGHTS = {
    "equal": lambda rng, n: np.ones(n),
    "heavy tail": lambda rng, n: rng.pareto(0.7, n),
    "many zeros": lambda rng, n: rng.random(n) * (rng.random(n) < 0.1),
    "rising": lambda rng, n: np.geomspace(1e-6, 1e3, n),
}


def build_summary(values, weights, size):
    distinct, counts = np.unique(values, return_counts=True)
    stripe = Stripe(
        ids=np.zeros(1, np.uint64),
        kinds=np.zeros(1, np.uint8),
        run_starts=np.array([0, len(distinct)]),
        values=distinct,
        entry_starts=np.cumsum([0, *counts]).astype(np.uint32),
        rows=np.argsort(values, kind="stable").astype(np.uint16),
    )
    return quantile_summary.summarize_stripe(stripe, np.zeros(1, np.int64), weights, size)


def assert_rank_error(entries, values, weights, error):
    """The definition of an approximate summary in the paper's appendix."""
    total = weights.sum(dtype=float)
    tolerance = 1e-9 * total
    summary_values = entries[:, VALUE]
    assert (summary_values[0], summary_values[-1]) == (values.min(), values.max())
    assert (summary_values[1:] > summary_values[:-1]).all() and np.isin(summary_values, values).all()
    weight_below = (values < summary_values[:, None]) @ weights.astype(float)
    value_weight = (values == summary_values[:, None]) @ weights.astype(float)
    assert (entries[:, RANK_MIN] <= weight_below + tolerance).all()
    assert (entries[:, RANK_MAX] >= weight_below + value_weight - tolerance).all()
    assert (entries[:, WEIGHT] <= value_weight + tolerance).all()
    assert entries[-1, RANK_MAX] == pytest.approx(total)
    max_weight_below = entries[:, RANK_MAX] - entries[:, WEIGHT]
    min_weight_through = entries[:, RANK_MIN] + entries[:, WEIGHT]
    assert (max_weight_below - entries[:, RANK_MIN] <= error * total + tolerance).all()
    assert (max_weight_below[1:] - min_weight_through[:-1] <= error * total + tolerance).all()


@pytest.mark.parametrize("weights_kind", WEIGHTS)
@pytest.mark.parametrize("values_kind", VALUES)
def test_the_rank_error_is_bounded(values_kind, weights_kind):
    """Merging keeps the larger error, and pruning to a size adds its inverse."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        n_rows = int(rng.integers(30, 2000))
        values = VALUES[values_kind](rng, n_rows)
        weights = WEIGHTS[weights_kind](rng, n_rows).astype("f4")

        def check_summary(summary, rows, error, size, values=values, weights=weights):
            error += 1 / size if size < NO_PRUNING else 0
            assert len(summary.entries) <= size + 1
            assert_rank_error(summary.entries, values[rows], weights[rows], error)
            return summary, rows, error

        sizes = [3, 16, 64, 200, NO_PRUNING]
        parts = []
        for rows in np.split(np.arange(n_rows), np.unique(rng.integers(1, n_rows, rng.integers(1, 14)))):
            size = int(rng.choice(sizes[1:]))
            parts.append(check_summary(build_summary(values[rows], weights[rows], size), rows, 0, size))
        while len(parts) > 1:
            (a, a_rows, a_error), (b, b_rows, b_error) = (parts.pop(rng.integers(len(parts))) for _ in "ab")
            size = int(rng.choice(sizes, p=[0.02, 0.08, 0.3, 0.3, 0.3]))
            rows = np.concatenate([a_rows, b_rows])
            parts.append(check_summary(quantile_summary.merge(a, b, size), rows, max(a_error, b_error), size))


def test_features_are_merged_by_index():
    def build_summaries(*features):
        return quantile_summary.concatenate(
            [
                build_summary(np.array([feature, 9.0]), None, 8)._replace(features=np.array([feature]))
                for feature in features
            ]
        )

    merged = quantile_summary.merge(build_summaries(1, 3), build_summaries(0, 3, 4), 8)
    assert merged.features.tolist() == [0, 1, 3, 4]
    assert merged.entries[:, VALUE].tolist() == [0, 9, 1, 9, 3, 9, 4, 9]
    assert merged.entries[:, WEIGHT].tolist() == [1, 1, 1, 1, 2, 2, 1, 1]
