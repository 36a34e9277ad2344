"""The buffers in which a batch is accumulated."""

import numpy as np

from ooc_boost.fileio.container import allocate_aligned_buffer
from ooc_boost.pages.row_offsets import PAGE_ROWS
from ooc_boost.trees.hist.histogram_batch import (
    CHUNK_PADDING_ROWS,
    CHUNK_ROWS,
    HistogramBatch,
    ThreadHistograms,
)
from ooc_boost.trees.hist.histograms import QUEUE_BUFFER_BYTES, HistogramPlan

MAX_QUEUES = 2048  # Each queue then holds at least 28 rows.


class ThreadHistogramSet:
    """The ThreadHistograms of all workers, and the words that they share."""

    def __init__(self, plan: HistogramPlan) -> None:
        n_workers = plan.n_workers
        n_shared_words = 2 * plan.n_work_cells
        n_words = plan.n_work_cells * (2 if plan.may_use_int64 else 1) + 8
        # Lists extend over the accumulators, which their batches do not use.
        self.shared_words = allocate_aligned_buffer(8 * (n_shared_words + n_workers * n_words)).view(np.int64)
        self._all_threads = ThreadHistograms(
            accumulators=self.shared_words[n_shared_words:].reshape(n_workers, n_words),
            queue_buffer=allocate_aligned_buffer(n_workers * QUEUE_BUFFER_BYTES).reshape(n_workers, -1),
            queues=np.zeros((n_workers, MAX_QUEUES, 2), np.uint32),
            chunk=np.empty((n_workers, CHUNK_ROWS + CHUNK_PADDING_ROWS), np.uint32),
            partition_entries=np.empty((n_workers, 512, 4), np.uint32),
            scratch=np.empty((n_workers, 3, PAGE_ROWS), np.int64),
        )
        self.by_worker = self._split_by_worker()
        self.unreduced_batch: HistogramBatch | None = None  # the batch whose sums the buffers hold

    def _split_by_worker(self) -> list[ThreadHistograms]:
        return [ThreadHistograms(*arrays) for arrays in zip(*self._all_threads, strict=True)]

    def get_stacked(self, n_workers: int) -> ThreadHistograms:
        """Return the arrays of the first `n_workers`, with a leading axis for the workers."""
        return ThreadHistograms(*(array[:n_workers] for array in self._all_threads))

    def reserve_nodes(self, n_nodes: int) -> None:
        """Grow the partitioning scratch for a tree of `n_nodes`."""
        n_workers, capacity, _ = self._all_threads.partition_entries.shape
        if n_nodes > capacity:
            entries = np.empty((n_workers, 2 * n_nodes, 4), np.uint32)
            self._all_threads = self._all_threads._replace(partition_entries=entries)
            self.by_worker = self._split_by_worker()

    def discard_unreduced_sums(self) -> None:
        """Zero the sums of a batch that was accumulated but never reduced, if there is one."""
        if (batch := self.unreduced_batch) is None:
            return
        if batch.uses_lists:
            self.shared_words[: 1 + batch.list_heads[0]] = 0
        else:
            n_cells = len(batch.is_flushed) * batch.n_cells
            self.shared_words[: 2 * n_cells] = 0
            self._all_threads.accumulators[:, : n_cells * (2 if batch.use_int64 else 1)] = 0
            self._all_threads.queues[:] = 0
        self.unreduced_batch = None
