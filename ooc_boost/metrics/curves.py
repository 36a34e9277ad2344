"""Areas under the ROC and precision-recall curves, with a guaranteed error bound.

A small data set is sorted. A large one is counted into a histogram of scores. Only the order within a bin is
then unknown, and its best and worst orders bound the error. Bins are refined until the sum of their bounds is
below MAX_ERROR.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.kernels.jit import Array
from ooc_boost.metrics.base import Metric
from ooc_boost.metrics.class_scores import ClassScores
from ooc_boost.metrics.score_histogram import SLOT_BYTES, ScoreHistogram, ScoreHistogramBuilder
from ooc_boost.metrics.score_range import N_RANGES, ScoreRangeScan
from ooc_boost.runtime.accumulator_pool import count_copies
from ooc_boost.runtime.scan import Scan
from ooc_boost.runtime.thread_pool import ThreadPool

MAX_ERROR = 1e-5

_MAX_RESCANNED_CLASSES = 16  # A scan computes all classes, so more are stored by class first.
_SLOT_BUDGET = 2**17
_MAX_SLOTS = _SLOT_BUDGET + 2 * N_RANGES
_MAX_KEPT_BINS = 2**17
_WORK_BYTES_PER_BIN = 128
_ROUNDING_ALLOWANCE = 5e-7  # Fixed-point weights lose less than this on 2^38 rows.

# Maps the positive and negative weight of each bin, highest scores first, to the area if the rows of each
# bin tie, and for each bin the maximum change of that area under another order within the bin.
Curve = Callable[[Array, Array], tuple[float, Array]]


@dataclass(frozen=True, kw_only=True)
class AreaMetric(Metric):
    """The area under a curve."""

    curve: Curve
    is_class_weighted: bool  # whether the mean over classes is weighted by class weight


def compute_roc_area(positive: Array, negative: Array) -> tuple[float, Array]:
    """The `Curve` of the receiver operating characteristic."""
    cumulative_positive = np.cumsum(positive)
    normalized_negative = negative / (cumulative_positive[-1] * negative.sum())
    half_positive = positive / 2
    area = ((cumulative_positive - half_positive) * normalized_negative).sum()
    return area, half_positive * normalized_negative


def compute_precision_recall_area(positive: Array, negative: Array) -> tuple[float, Array]:
    """The `Curve` of precision against recall."""
    true_positives, false_positives = (
        np.append(0.0, np.cumsum(weights)[:-1]) for weights in (positive, negative)
    )

    def integrate_precision(preceding_negatives: Array, tied_negatives: Array | float) -> Array:
        """Integrate precision over each bin's positives, with `tied_negatives` interleaved uniformly."""
        preceding_weight = true_positives + preceding_negatives
        bin_weight = positive + tied_negatives
        precision = np.where(bin_weight > 0, positive / bin_weight, 0.0)
        log_ratio = np.where(preceding_weight > 0, np.log1p(bin_weight / preceding_weight), 0.0)
        areas: Array = (
            precision
            * (positive + (true_positives - precision * preceding_weight) * log_ratio)
            / positive.sum()
        )
        return areas

    with np.errstate(divide="ignore", invalid="ignore"):
        tied_areas = integrate_precision(false_positives, negative)
        best_areas = integrate_precision(false_positives, 0.0)
        worst_areas = integrate_precision(false_positives + negative, 0.0)
        return tied_areas.sum(), np.maximum(abs(best_areas - tied_areas), abs(tied_areas - worst_areas))


def compute_areas(metrics: Sequence[AreaMetric], scan: Scan, scratch_directory: Path) -> list[float]:
    """Return the value of each metric over a scan of predictions. Multiclass areas are one-vs-rest."""
    curves = [metric.curve for metric in metrics]
    class_areas = []
    class_weights = []
    with closing(_iter_range_scans(scan, scratch_directory)) as range_scans:
        for range_scan in range_scans:
            if not range_scan.is_rankable:
                return [math.nan] * len(metrics)
            class_areas.append(_compute_binary_areas(curves, range_scan))
            class_weights.append(range_scan.class_weights[0])
    if len(class_areas) == 1:
        return [float(value) for value in class_areas[0]]
    return [
        float(np.average(values, weights=class_weights if metric.is_class_weighted else None))
        for metric, values in zip(metrics, np.transpose(class_areas), strict=True)
    ]


def _iter_range_scans(scan: Scan, scratch_directory: Path) -> Generator[ScoreRangeScan]:
    """Yield a `ScoreRangeScan` for each output. The first one determines the output count."""
    yield (first := ScoreRangeScan(scan, 0))
    if first.n_outputs <= _MAX_RESCANNED_CLASSES:
        yield from (ScoreRangeScan(scan, output) for output in range(1, first.n_outputs))
        return
    with closing(ScratchFile(scratch_directory)) as file, ThreadPool(scan.n_workers) as thread_pool:
        scores = ClassScores(scan, first.n_outputs, file, thread_pool)
        for output in range(1, first.n_outputs):
            yield ScoreRangeScan(scores.create_scan(output), 0, scores.get_class_weights(output))


def estimate_area_memory(n_workers: int) -> int:
    """Return the peak bytes that `compute_areas` allocates."""
    table_bytes = SLOT_BYTES * _MAX_SLOTS
    counting_bytes = (count_copies(table_bytes, n_workers) + 4) * table_bytes
    return max(counting_bytes, _WORK_BYTES_PER_BIN * (_MAX_KEPT_BINS + _MAX_SLOTS))


def _compute_binary_areas(curves: Sequence[Curve], range_scan: ScoreRangeScan) -> Array:
    """Return the area under each of `curves` for one output, to within MAX_ERROR."""
    if range_scan.has_all_rows:
        weights = range_scan.gather_sorted_weights()
        return np.array([curve(*weights)[0] for curve in curves])
    weight_scales = np.ldexp(1.0, 62 - np.frexp(range_scan.class_weights)[1])
    histogram = _build_histogram(range_scan.scan, *range_scan.find_occupied_ranges(), weight_scales)
    accepted_values = np.zeros(len(curves))
    accepted_error = _ROUNDING_ALLOWANCE
    while True:
        values, error_bounds = _evaluate_curves(curves, histogram, weight_scales)
        if accepted_error + error_bounds.sum() <= MAX_ERROR or not error_bounds.any():
            accepted_values += values
            return accepted_values
        if len(error_bounds) > _MAX_KEPT_BINS:
            # Stop refining all but the K bins with the largest error bounds. For the ROC curve, the values
            # sqrt(2 * bound) sum to at most 1, so all scans together accept an error below 1 / 4K.
            histogram = histogram.merge_unselected(_select_largest(error_bounds, _MAX_KEPT_BINS // 2))
            accepted_error += error_bounds.sum()
            merged_values, error_bounds = _evaluate_curves(curves, histogram, weight_scales)
            accepted_error -= error_bounds.sum()
            accepted_values += values - merged_values
        refined_bins = _select_largest(error_bounds, N_RANGES)
        # A bin's error bound is inversely proportional to its slot count, so the optimal allocation is
        # proportional to the square root of the bound.
        priorities = np.sqrt(error_bounds[refined_bins])
        refined = _build_histogram(range_scan.scan, histogram.keys[refined_bins], priorities, weight_scales)
        histogram = histogram.replace_bins(refined_bins, refined)


def _evaluate_curves(
    curves: Sequence[Curve], histogram: ScoreHistogram, weight_scales: Array
) -> tuple[Array, Array]:
    """Return the area under each curve, and each bin's maximum error bound, which is 0 for a single score."""
    weights = [column / scale for column, scale in zip(histogram.weights.T, weight_scales, strict=True)]
    values, curve_error_bounds = zip(*(curve(*weights) for curve in curves), strict=True)
    has_several_scores = histogram.keys[:, 0] != histogram.keys[:, 1]
    return np.array(values), np.maximum.reduce(curve_error_bounds) * has_several_scores


def _select_largest(error_bounds: Array, max_count: int) -> Array:
    """Return the ascending indices of up to `max_count` largest nonzero `error_bounds`."""
    return np.sort(np.argsort(-error_bounds, kind="stable")[: min(max_count, np.count_nonzero(error_bounds))])


def _build_histogram(scan: Scan, ranges: Array, priorities: Array, weight_scales: Array) -> ScoreHistogram:
    """Run one scan that divides the slots among `ranges` in proportion to `priorities`, at least two each."""
    bits = np.maximum(np.frexp(priorities * (_SLOT_BUDGET / priorities.sum()))[1] - 1, 1)
    builder = ScoreHistogramBuilder(ranges, bits, (weight_scales[0], weight_scales[1]), scan.n_workers)
    scan.for_each_batch(lambda _worker, rows: builder.add(rows.margin[0], rows.label, rows.weight))
    return builder.finish(scan.communicator)
