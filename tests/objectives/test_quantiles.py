import tracemalloc

import numpy as np
import pytest

from ooc_boost.data.batch import MarginBatch
from ooc_boost.objectives import compute_grouped_quantiles, estimate_quantile_memory
from tests.objectives.scans import make_scan, run_on_ranks, split_batches

VALUES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "tied": lambda rng, n: rng.integers(-2, 3, n) * rng.choice([-1.0, 1.0], n),
    "crowded": lambda rng, n: 1 + rng.random(n) * 1e-5,
    "wide": lambda rng, n: rng.normal(size=n) * 10.0 ** rng.integers(-44, 37, n),
}


def make_grouped_rows(kind, n_groups, weighted, n_rows=4000):
    """Rows whose label is their group. Groups differ in size, and the last is empty."""
    rng = np.random.default_rng(n_groups)
    group = np.floor(n_groups * rng.random(n_rows) ** 2) - 1
    weight = rng.integers(0, 5, n_rows) * 2.0 ** (group % 120 - 60)
    values = VALUES[kind](rng, n_rows)[None].astype(np.float32)
    return MarginBatch(values, group, weight.astype(np.float32) if weighted else None)


def compute_quantiles(scan, n_groups, level, weighted):
    def for_each_batch(callback):
        scan.for_each_batch(
            lambda worker, rows: callback(worker, rows.label.astype(np.int32), rows.margin[0], rows.weight)
        )

    return compute_grouped_quantiles(
        for_each_batch, scan.n_workers, n_groups, level, weighted, scan.communicator
    )


def compute_reference_quantile(rows, group, level):
    members = rows.label == group
    values = rows.margin[0, members].astype(float)
    if rows.weight is None:
        return np.quantile(values, level, method="weibull") if len(values) else np.nan
    weight = rows.weight[members].astype(float)
    return np.quantile(values, level, weights=weight, method="inverted_cdf") if weight.any() else np.nan


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize(("n_groups", "level"), [(2, 0.5), (9, 0.0), (9, 1.0), (100, 0.125), (700, 0.75)])
def test_quantiles_equal_numpy(kind, n_groups, level, weighted):
    rows = make_grouped_rows(kind, n_groups, weighted)
    expected = [compute_reference_quantile(rows, group, level) for group in range(n_groups)]
    actual = compute_quantiles(make_scan(split_batches(rows, 5), 2), n_groups, level, weighted)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
def test_ranks_agree_with_one_machine(weighted):
    rows = make_grouped_rows("normal", 30, weighted)
    expected = compute_quantiles(make_scan([rows]), 30, 0.3, weighted)
    for actual in run_on_ranks(
        list(split_batches(rows, 7)), 3, lambda scan: compute_quantiles(scan, 30, 0.3, weighted)
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("n_groups", [1, 256, 5000, 100_000])
def test_memory_stays_within_the_stated_bound(n_groups):
    scan = make_scan(split_batches(make_grouped_rows("normal", n_groups, True, 200_000), 100), 4)
    compute_quantiles(scan, 1, 0.5, True)
    tracemalloc.start()
    compute_quantiles(scan, n_groups, 0.5, True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak <= estimate_quantile_memory(n_groups, 4) + 2**18 <= 2**26
