"""Computing several metrics together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.metrics.base import MeanMetric, Metric
from ooc_boost.metrics.class_scores import CHUNK_BYTES
from ooc_boost.metrics.curves import AreaMetric, compute_areas, estimate_area_memory
from ooc_boost.metrics.custom import CustomMetric
from ooc_boost.params.groups import MAX_BLOCK_ROWS
from ooc_boost.runtime.scan import BatchCallback, Scan

_WORK_BYTES_PER_ROW = 48


def evaluate_metrics(
    metrics: Sequence[Metric], scan: Scan, transform: Callable[[Array], Array], scratch: Path = Path()
) -> dict[str, float]:
    """Return each metric's value by name, in the given order. `transform` maps margins to predictions.

    A value is NaN where it is undefined: if the total weight is zero, or for an area with a class absent. All
    means share one scan. Areas share one scan per class on small data, and two or more on large data. With
    many classes, those scans read a temporary file in the directory `scratch`.
    """
    _validate_unique_names(metrics)
    mean_metrics = [metric for metric in metrics if isinstance(metric, MeanMetric)]
    area_metrics = [metric for metric in metrics if isinstance(metric, AreaMetric)]

    def for_each_batch(callback: BatchCallback) -> None:
        def visit_predictions(worker: int, rows: MarginBatch) -> None:
            if len(rows.label):
                for metric in metrics:
                    metric.validate_rows(rows)
                callback(worker, replace(rows, margin=transform(rows.margin)))

        scan.for_each_batch(visit_predictions)

    def compute_terms(rows: MarginBatch) -> list[float]:
        with np.errstate(all="ignore"):
            return [term for metric in mean_metrics for term in metric.compute_sums(rows)]

    predictions = Scan(for_each_batch, scan.n_workers, scan.communicator)
    results = dict.fromkeys((metric.name for metric in metrics), math.nan)
    if mean_metrics:
        sums = predictions.sum_terms(2 * len(mean_metrics), compute_terms)
        for metric, total, weight in zip(mean_metrics, sums[::2], sums[1::2], strict=True):
            if weight:
                results[metric.name] = float(metric.finish(total / weight))
    if area_metrics:
        results.update(
            zip(
                (metric.name for metric in area_metrics),
                compute_areas(area_metrics, predictions, scratch),
                strict=True,
            )
        )
    return results


def estimate_metric_memory(metrics: Sequence[Metric], n_workers: int, n_outputs: int = 1) -> int:
    """Return the peak bytes that `evaluate_metrics` allocates, for batches of up to MAX_BLOCK_ROWS rows."""
    if not metrics:
        return 0
    worker_bytes = MAX_BLOCK_ROWS * (_WORK_BYTES_PER_ROW + 4 * n_outputs)
    total_bytes = n_workers * worker_bytes
    if any(isinstance(metric, AreaMetric) for metric in metrics):
        total_bytes += estimate_area_memory(n_workers)
        if n_outputs > 1:
            total_bytes += CHUNK_BYTES
    return total_bytes


def _validate_unique_names(metrics: Sequence[Metric]) -> None:
    names = [metric.name for metric in metrics]
    for metric in metrics:
        if isinstance(metric, CustomMetric) and names.count(metric.name) > 1:
            raise InputError(f"Two metrics are called {metric.name}. Give CustomMetric another name.")
