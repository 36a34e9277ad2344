"""Multiclass predictions stored by class, so that a scan of one class does not recompute the others."""

import math
import threading

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.kernels.jit import Array
from ooc_boost.params.groups import MAX_BLOCK_ROWS
from ooc_boost.runtime.scan import BatchCallback, Scan
from ooc_boost.runtime.thread_pool import ThreadPool

CHUNK_BYTES = 4 << 20
_LABEL_ROW, _WEIGHT_ROW = -2, -1  # the rows of a chunk that follow the classes' scores


class ClassScores:
    """Chunks of float32[classes + 2, rows]. Full ones are in a scratch file, and the last is in memory.

    The order of the rows depends on the threads, so only `get_class_weights` gives repeatable float sums.
    """

    def __init__(
        self, predictions: Scan, class_count: int, file: ScratchFile, thread_pool: ThreadPool
    ) -> None:
        self._communicator = predictions.communicator
        self._file = file
        self._thread_pool = thread_pool
        row_count = min(MAX_BLOCK_ROWS, CHUNK_BYTES // 4 // (class_count + 2))
        self._chunk = np.empty((class_count + 2, row_count), np.float32)
        self._filled_rows = 0
        self._is_weighted = False
        self._lock = threading.Lock()
        # A chunk group is a run of chunks that are read together. It has their file offsets and, for each
        # row of a chunk, the sum of the checksums.
        self._chunks_per_group = MAX_BLOCK_ROWS // row_count
        self._chunk_groups: list[tuple[list[int], Array]] = []
        self._class_weights = predictions.sum_terms(class_count, self._append)

    def get_class_weights(self, class_index: int) -> list[float]:
        """Return the total weight of the class's rows and that of the other rows, over all ranks."""
        weights = self._class_weights
        return [weights[class_index], math.fsum(weights[:class_index] + weights[class_index + 1 :])]

    def create_scan(self, class_index: int) -> Scan:
        """Return a scan of the class's probabilities, with the label 1 for its rows and 0 for the others."""

        def for_each_batch(callback: BatchCallback) -> None:
            def visit_chunk_group(worker: int, group_index: int) -> None:
                score, label = (self._read_chunk_row(group_index, row) for row in (class_index, _LABEL_ROW))
                weight = self._read_chunk_row(group_index, _WEIGHT_ROW) if self._is_weighted else None
                callback(worker, MarginBatch(score[None], (label == class_index).astype(np.float32), weight))

            partial_chunk_count = 1 if self._filled_rows else 0
            self._thread_pool.parallel_for(visit_chunk_group, len(self._chunk_groups) + partial_chunk_count)

        return Scan(for_each_batch, self._thread_pool.n_threads, self._communicator)

    def _append(self, rows: MarginBatch) -> list[float]:
        """Store `rows`, and return the weight of each class in them."""
        with self._lock:
            self._is_weighted = rows.weight is not None
            start = 0
            while start < len(rows.label):
                destination = self._chunk[:, self._filled_rows :][:, : len(rows.label) - start]
                span = slice(start, start + destination.shape[1])
                start = span.stop
                destination[:_LABEL_ROW] = rows.margin[:, span]
                destination[_LABEL_ROW] = rows.label[span]
                destination[_WEIGHT_ROW] = 1 if rows.weight is None else rows.weight[span]
                self._filled_rows += destination.shape[1]
                if self._filled_rows == self._chunk.shape[1]:
                    self._write_chunk()
        return list(np.bincount(rows.label.astype(np.intp), rows.weight, len(rows.margin)))

    def _write_chunk(self) -> None:
        if not self._chunk_groups or len(self._chunk_groups[-1][0]) == self._chunks_per_group:
            self._chunk_groups.append(([], np.zeros(len(self._chunk), np.uint64)))
        offsets, checksum_sums = self._chunk_groups[-1]
        offsets.append(self._file.allocate(self._chunk.nbytes))
        checksum_sums += self._file.write_segments(offsets[-1], self._chunk, self._chunk[0].nbytes)
        self._filled_rows = 0

    def _read_chunk_row(self, group_index: int, chunk_row: int) -> Array:
        """Return row `chunk_row` of the chunks of a group, concatenated.

        The last index is the partial chunk.
        """
        if group_index == len(self._chunk_groups):
            return self._chunk[chunk_row, : self._filled_rows]
        offsets, checksum_sums = self._chunk_groups[group_index]
        row_bytes = self._chunk[0].nbytes
        row_offsets = np.array(offsets) + chunk_row % len(self._chunk) * row_bytes
        return (
            self._file.read_segments(row_offsets, row_bytes, int(checksum_sums[chunk_row]))
            .view(np.float32)
            .ravel()
        )
