import tracemalloc

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from ooc_boost.data.batch import MarginBatch
from ooc_boost.metrics import curves, estimate_metric_memory, evaluate_metrics, parse_metric, score_range
from ooc_boost.metrics.score_histogram import ScoreHistogram
from ooc_boost.params import TrainParams
from tests.objectives.scans import make_objective_rows, make_scan, run_on_ranks, split_batches

N_ROWS = 100_000
AREAS = [parse_metric(name, TrainParams()) for name in ("auc", "aucpr")]

# Each turns a standard normal signal into scores in about the same order.
SCORES = {
    "smooth": lambda signal: signal,
    "probabilities": lambda signal: 1 / (1 + np.exp(-8 * signal)),
    "constant": lambda signal: 0 * signal,
    "few values": lambda signal: np.round(signal * 8) / 1000 + 0.5,
    "neighbouring floats": lambda signal: 1 + (signal + 6) * 1e-6,
    "crowded, with outliers": lambda signal: np.where(abs(signal) > 3, signal * 1e30, 7 + signal * 1e-4),
    "clusters": lambda signal: 2.0 ** np.floor(signal * 20) * (1 + signal * 20 % 1 * 1e-5),
    "infinite": lambda signal: np.where(abs(signal) > 1, signal * np.inf, signal),
}


def make_scored_rows(kind, weights="none", n_rows=N_ROWS):
    rng = np.random.default_rng(3)
    signal = rng.normal(size=n_rows)
    label = signal + rng.normal(size=n_rows) > 1
    weight = {
        "none": None,
        "skewed": np.exp(6 * rng.normal(size=n_rows)),
        "narrow": np.where(abs(signal - 0.5) < 2e-3, 1e20, 1e-20),
        "tiny positives": np.where(label, 1e-30, 1.0),
    }[weights]
    weight = None if weight is None else weight.astype(np.float32)
    return MarginBatch(SCORES[kind](signal)[None].astype(np.float32), label.astype(np.float32), weight)


def evaluate_areas(scan):
    return evaluate_metrics(AREAS, scan, lambda margin: margin)


def evaluate_by_sorting(rows, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(score_range, "MAX_SORTED_ROWS", 10**9)
        return evaluate_areas(make_scan([rows]))


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        *((kind, weights) for kind in SCORES for weights in ("none", "skewed")),
        ("smooth", "narrow"),
        ("smooth", "tiny positives"),
    ],
)
def test_the_error_is_within_its_bound(kind, weights, monkeypatch):
    rows = make_scored_rows(kind, weights)
    actual = evaluate_areas(make_scan(split_batches(rows, 7), 2))
    weight = None if rows.weight is None else rows.weight.astype(float)
    exact = roc_auc_score(rows.label, np.nan_to_num(rows.margin[0]).astype(float), sample_weight=weight)
    assert actual["auc"] == pytest.approx(exact, abs=1e-5)
    assert actual == pytest.approx(evaluate_by_sorting(rows, monkeypatch), abs=1e-5)


def test_refinement_resolves_the_order_within_bins(monkeypatch):
    """In each of 2,000 clusters the positives are one ulp higher, within one bin of the first histogram."""
    rng = np.random.default_rng(0)
    label = rng.integers(0, 2, N_ROWS)
    bits = 0x3F000000 + 4096 * rng.integers(0, 2000, N_ROWS) + label
    rows = MarginBatch(bits.astype(np.int32).view(np.float32)[None], label.astype(np.float32))
    exact = evaluate_by_sorting(rows, monkeypatch)
    assert evaluate_areas(make_scan(split_batches(rows, 3))) == pytest.approx(exact, abs=1e-5)
    monkeypatch.setattr(curves, "MAX_ERROR", 1.0)
    assert abs(evaluate_areas(make_scan(split_batches(rows, 3)))["auc"] - exact["auc"]) > 1e-4


@pytest.mark.parametrize("curve", [curves.compute_roc_area, curves.compute_precision_recall_area])
def test_no_order_within_bins_exceeds_their_error_bounds(curve):
    rng = np.random.default_rng(0)
    for _ in range(200):
        label = np.append([0, 1], rng.random(10) < rng.random())[rng.permutation(12)]
        weights = np.stack([label, 1 - label]) * rng.lognormal(size=12)
        tied, error_bounds = curve(*weights.reshape(2, 3, 4).sum(axis=2))
        assert abs(curve(*weights)[0] - tied) <= error_bounds.sum() + 1e-12


def test_the_result_is_independent_of_batches_threads_and_ranks():
    rows = make_scored_rows("clusters", "skewed")
    expected = evaluate_areas(make_scan([rows]))
    assert evaluate_areas(make_scan(list(split_batches(rows, 31))[::-1], 4)) == expected
    assert run_on_ranks(list(split_batches(rows, 6)), 4, evaluate_areas) == [expected] * 4


def test_many_rows_of_several_classes():
    rows = make_objective_rows("multi:softprob", 70_000)
    expected = roc_auc_score(np.eye(4)[rows.label.astype(int)], rows.margin.T, average="weighted")
    assert evaluate_areas(make_scan(split_batches(rows, 2)))["auc"] == pytest.approx(expected, abs=1e-5)


def test_a_score_that_is_nan_gives_nan():
    rows = make_scored_rows("smooth", n_rows=100)
    rows.margin[0, 5] = np.nan
    assert np.isnan(list(evaluate_areas(make_scan([rows])).values())).all()


def make_nested_clusters(n_levels=5, n_clusters=2**13):
    """Return high-weight ties among low-weight rows at every scale, so that each scan adds many bins."""
    rng = np.random.default_rng(0)
    offsets = (np.arange(1, 16) * 16 ** np.arange(n_levels - 1)[:, None]).ravel()
    bits = 0x10000000 + 2**16 * np.arange(n_clusters)[:, None] + np.concatenate([[0, 0], offsets])
    label = rng.integers(0, 2, bits.shape)
    weight = np.full(bits.shape, 1e-3)
    label[:, :2], weight[:, :2] = [0, 1], 1
    columns = (bits.astype(np.int32).view(np.float32), label, weight)
    score, label, weight = (column.astype(np.float32).ravel() for column in columns)
    return MarginBatch(score[None], label, weight)


def test_merged_bins_still_contribute_to_the_area(monkeypatch):
    rows = make_nested_clusters()
    merges = []
    merge_unselected = ScoreHistogram.merge_unselected
    monkeypatch.setattr(
        ScoreHistogram,
        "merge_unselected",
        lambda *arguments: merges.append(1) or merge_unselected(*arguments),
    )
    assert evaluate_areas(make_scan(split_batches(rows, 9))) == pytest.approx(
        evaluate_by_sorting(rows, monkeypatch), abs=1e-7
    )
    assert merges


@pytest.mark.parametrize("n_workers", [1, 4])
@pytest.mark.parametrize(
    "make_rows", [lambda: make_scored_rows("probabilities", "skewed", 2**20), make_nested_clusters]
)
def test_memory_stays_within_the_stated_bound(make_rows, n_workers):
    batches = list(split_batches(make_rows(), 16))
    metrics = [*AREAS, parse_metric("logloss", TrainParams())]
    evaluate_metrics(metrics, make_scan(batches[:2]), np.copy)
    tracemalloc.start()
    evaluate_metrics(metrics, make_scan(batches, n_workers), np.copy)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak <= estimate_metric_memory(metrics, n_workers) <= 2**26


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("row_count", [3000, 70_000])
def test_many_classes_take_a_fixed_number_of_scans_and_agree_on_any_ranks(row_count, weighted, monkeypatch):
    monkeypatch.setattr("ooc_boost.metrics.class_scores.CHUNK_BYTES", 100_000)
    rng = np.random.default_rng(0)
    class_count = 20
    transformed_sizes = []
    label = rng.integers(class_count, size=row_count)
    score = (rng.random((class_count, row_count)) + (np.arange(class_count)[:, None] == label) / 4).astype(
        "f4"
    )
    weight = rng.lognormal(size=row_count).astype(np.float32) if weighted else None
    batches = list(split_batches(MarginBatch(score, label.astype(np.float32), weight), 7))

    def compute_auc(scan):
        def transform(margin):
            transformed_sizes.append(margin.shape[1])
            return margin

        return evaluate_metrics([parse_metric("auc", TrainParams())], scan, transform)["auc"]

    value = compute_auc(make_scan(batches))
    assert sum(transformed_sizes) <= 4 * row_count
    by_class = [
        roc_auc_score(label == index, score[index], sample_weight=weight) for index in range(class_count)
    ]
    assert value == pytest.approx(np.average(by_class, weights=np.bincount(label, weight)), abs=1e-5)
    assert run_on_ranks(batches[::-1], 3, compute_auc) == [value] * 3
