"""The first scan for an area under a curve: it retains few rows, or finds the key ranges of many."""

import math
import threading

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.kernels.vector_math import to_order_key
from ooc_boost.metrics.score_histogram import LAST_KEY
from ooc_boost.runtime.accumulator_pool import AccumulatorPool, reduce_sum
from ooc_boost.runtime.scan import Scan

MAX_SORTED_ROWS = 2**15

_RANGE_BITS = 17
N_RANGES = (LAST_KEY >> _RANGE_BITS) + 1


class ScoreRangeScan:
    """Statistics of one output of a scan of predictions.

    With several outputs, its class is the positive one.
    """

    def __init__(self, predictions: Scan, output: int, class_weights: list[float] | None = None) -> None:
        """`class_weights` has the totals of the positive and the negative rows, if they are known."""
        self._output = output
        self._lock = threading.Lock()
        self._row_count = 0
        self._retained_rows: list[Array] = []  # float32[n_rows, 3]: score, label and weight
        self._counts = AccumulatorPool((N_RANGES,), predictions.n_workers)
        self.scan = predictions.map(self._to_one_vs_rest)
        *totals, n_nan, n_rows, n_scores = predictions.sum_terms(5, self._record_batch)
        self.class_weights = class_weights or totals
        self.is_rankable = not n_nan and min(self.class_weights) > 0
        self.has_all_rows = n_rows <= MAX_SORTED_ROWS
        self.n_outputs = round(n_scores / max(n_rows, 1))

    def gather_sorted_weights(self) -> tuple[Array, Array]:
        """Return the positive and negative weight at each distinct score, highest first, over all ranks."""
        data = b"".join(
            self.scan.communicator.allgather(b"".join(rows.tobytes() for rows in self._retained_rows))
        )
        rows = np.frombuffer(data, np.float32).reshape(-1, 3)
        score, label, weight = rows.take(np.argsort(-rows[:, 0]), axis=0).T.astype(float, order="C")
        starts = np.flatnonzero(np.append(True, score[1:] != score[:-1]))
        return _sum_runs_exactly(weight * label, starts), _sum_runs_exactly(weight * (1 - label), starts)

    def find_occupied_ranges(self) -> tuple[Array, Array]:
        """Return the first and last key of each of the N_RANGES ranges that has rows, and its row count."""
        for rows in self._retained_rows:
            self._count_scores(rows[:, 0].copy())
        counts = reduce_sum(self._counts.get_tables(), self.scan.communicator)
        occupied = np.flatnonzero(counts)
        return (occupied[:, None] << _RANGE_BITS) + np.array([0, 2**_RANGE_BITS - 1]), counts[occupied]

    def _to_one_vs_rest(self, rows: MarginBatch) -> MarginBatch:
        if len(rows.margin) == 1:
            return rows
        is_member = (rows.label == self._output).astype(np.float32)
        return MarginBatch(rows.margin[self._output][None], is_member, rows.weight)

    def _record_batch(self, predictions_batch: MarginBatch) -> tuple[float, ...]:
        rows = self._to_one_vs_rest(predictions_batch)
        score = rows.margin[0]
        label = rows.label
        weight = rows.weight
        with self._lock:
            self._row_count += len(label)
            is_retained = self._row_count <= MAX_SORTED_ROWS
        if is_retained:
            self._retained_rows.append(
                np.stack([score, label, np.ones_like(label) if weight is None else weight], 1)
            )
        else:
            self._count_scores(score)
        if weight is None:
            positive = label.sum(dtype=float)
            negative = len(label) - positive
        else:
            positive, negative = (
                np.multiply(weight, fraction, dtype=float).sum() for fraction in (label, 1 - label)
            )
        return positive, negative, math.isnan(score.max()), len(label), predictions_batch.margin.size

    def _count_scores(self, score: Array) -> None:
        with self._counts.borrow() as counts:
            _count_ranges(score, counts)


def _sum_runs_exactly(values: Array, starts: Array) -> Array:
    """Sum the runs that begin at `starts`, in fixed point so that the order within a run does not matter."""
    scale = math.ldexp(1.0, 62 - math.frexp(values.max() * len(values))[1])
    sums: Array = np.add.reduceat((values * scale).astype(np.int64), starts) / scale
    return sums


@kernel
def _count_ranges(score: Array, counts: Array) -> None:
    """Increment `counts`, int64[N_RANGES], at the key range of each score."""
    for value in score:
        counts[np.uint64((LAST_KEY - to_order_key(value)) >> _RANGE_BITS)] += 1
