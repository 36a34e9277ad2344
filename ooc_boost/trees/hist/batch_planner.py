"""The division of a level's histograms into batches that fit in the work area."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ooc_boost.binning.bundling import BinLayout
from ooc_boost.kernels.jit import Array
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.trees.hist.histogram_batch import (
    GROUP_INDEX,
    MAX_QUEUE_ROWS,
    QUEUE_PADDING_BYTES,
    START,
    STOP,
    HistogramBatch,
)
from ooc_boost.trees.hist.histograms import MAX_CACHED_CELLS, MAX_SLOTS, QUEUE_BUFFER_BYTES, HistogramPlan
from ooc_boost.trees.hist.sparse_sums import MAX_LIST_WORDS, estimate_list_words
from ooc_boost.trees.hist.thread_histograms import MAX_QUEUES

_MIN_CACHED_SLOTS = 64
_MAX_LISTS = 1 << 16
_NO_LIST_HEADS = np.empty(0, np.int64)


@dataclass(frozen=True)
class HistogramBatchPlan:
    """A batch, and its location in the level's schedule."""

    batch: HistogramBatch
    slots: slice
    group_indices: list[int]


@dataclass(frozen=True)
class LevelSize:
    """The work of the histograms that a level builds."""

    n_slots: int
    n_trees: int  # that have a slot
    row_fraction: float  # the slots' rows relative to those of the pages, as estimated from their hessians
    use_int64: bool
    is_in_memory: bool  # If so, more passes whose batches fit the CPU cache are faster than fewer.
    n_pages: int
    segment_bytes: Array | None  # of each feature group in all pages; None forbids lists


class BatchPlanner:
    """Plans batches over the groups and bundles that have a feature in `feature_mask`."""

    def __init__(
        self, plan: HistogramPlan, shared_words: Array, layout: BinLayout, feature_mask: Array | None
    ) -> None:
        self._n_work_cells = plan.n_work_cells
        self._shared_words = shared_words
        self._list_capacity = min(len(shared_words), MAX_LIST_WORDS) - 1
        self._row_bytes = layout.width
        features = layout.features if feature_mask is None else layout.features[feature_mask]
        group_indices = np.flatnonzero(np.bincount(features["group"] + 1, minlength=1)[1:])
        bundles = layout.bundles[np.flatnonzero(np.bincount(features["bundle"] + 1, minlength=1)[1:])]
        cell_offsets = bundles["histogram_offset"] - layout.histogram_offsets[bundles["group"]]
        self._bundles = np.stack([bundles["offset"], cell_offsets], axis=1).astype(np.uint64)
        sort_keys = 2 * bundles["group"].astype(np.int64) + (bundles["n_bytes"] == 1)
        bundle_bounds = (np.searchsorted(sort_keys, 2 * group_indices + shift) for shift in range(3))
        cell_bounds = layout.histogram_offsets[group_indices], layout.histogram_offsets[group_indices + 1]
        self._groups = np.stack([group_indices, *cell_bounds, *bundle_bounds], axis=1)
        self._n_dense = int(np.searchsorted(group_indices, layout.n_dense_groups))
        self._groups_by_range: dict[tuple[int, int], Array] = {}

    def plan_batches(self, size: LevelSize) -> Iterator[HistogramBatchPlan]:
        """Yield at least one batch, even without feature groups, since its pass also partitions rows."""
        list_words = self._estimate_list_words(size)
        first = 0
        while True:
            uses_lists = first < len(list_words) and list_words[first] > 0
            if first >= len(self._groups):
                stop, batch_slots = first, size.n_slots
            elif uses_lists:
                stop, batch_slots = self._choose_list_batch_shape(first, size, list_words)
            else:
                stop, batch_slots = self._choose_batch_shape(first, size, list_words)
            for slot in range(0, size.n_slots, batch_slots):
                slots = slice(slot, min(slot + batch_slots, size.n_slots))
                yield self._create_batch(slots, first, stop, size.use_int64, uses_lists)
            first = stop
            if first >= len(self._groups):
                return

    def _estimate_list_words(self, size: LevelSize) -> list[int]:
        """Return the words of each group's lists, or 0 if it is summed. The result is empty if all are."""
        sparse_groups = self._groups[self._n_dense :]
        if size.segment_bytes is None or len(sparse_groups) == 0:
            return []
        cell_counts = size.n_slots * (sparse_groups[:, STOP] - sparse_groups[:, START])
        if cell_counts.sum() <= get_thresholds().min_listed_cells:
            return []
        entry_counts = size.segment_bytes[sparse_groups[:, GROUP_INDEX]] // 4
        words = 1 + estimate_list_words(
            entry_counts, size.n_pages, size.n_slots, size.n_trees, size.use_int64
        )
        is_listed = (entry_counts * size.row_fraction < cell_counts) & (words <= self._list_capacity)
        return [0] * self._n_dense + list((words * is_listed).tolist())

    def _choose_list_batch_shape(self, first: int, size: LevelSize, list_words: list[int]) -> tuple[int, int]:
        """Return the end of the range of groups that starts at `first`, and the slots in each batch of it."""
        batch_slots = min(size.n_slots, MAX_SLOTS)
        max_stop = min(len(list_words), first + _MAX_LISTS // batch_slots)
        free_words = self._list_capacity
        stop = first
        while stop < max_stop and 0 < list_words[stop] <= free_words:
            free_words -= list_words[stop]
            stop += 1
        return stop, batch_slots

    def _choose_batch_shape(self, first: int, size: LevelSize, list_words: list[int]) -> tuple[int, int]:
        """Return the same as `_choose_list_batch_shape`, for groups that are summed."""
        groups = self._groups
        n_slots, n_work_cells = size.n_slots, self._n_work_cells
        start_cell, stop_cell = groups[first, START : STOP + 1].tolist()
        is_dense = first < self._n_dense
        max_cells = min(n_work_cells, MAX_CACHED_CELLS) if is_dense else n_work_cells
        stop = int(groups[:, STOP].searchsorted(start_cell + max_cells // n_slots, "right"))
        stop = next((group for group in range(first, min(stop, len(list_words))) if list_words[group]), stop)
        batch_slots = min(n_slots, n_work_cells // (stop_cell - start_cell), MAX_SLOTS)
        if is_dense:
            stop = min(stop, first + MAX_QUEUES // n_slots)
            if size.is_in_memory:
                cached_slots = max(_MIN_CACHED_SLOTS, MAX_CACHED_CELLS // (stop_cell - start_cell))
                batch_slots = min(batch_slots, cached_slots)
        return max(stop, first + 1), batch_slots

    def _create_batch(
        self, slots: slice, first: int, stop: int, use_int64: bool, uses_lists: bool
    ) -> HistogramBatchPlan:
        if (groups := self._groups_by_range.get((first, stop))) is None:
            groups = self._groups_by_range[first, stop] = self._groups[first:stop].copy()
            groups[:, START : STOP + 1] -= self._groups[first:stop][:1, START, None]
        n_slots = slots.stop - slots.start
        n_dense = max(min(stop, self._n_dense) - first, 0)
        queue_bytes = QUEUE_BUFFER_BYTES // max(n_dense * n_slots, 1) - QUEUE_PADDING_BYTES
        record_bytes = self._row_bytes + (16 if use_int64 else 8)
        batch = HistogramBatch(
            groups=groups,
            n_dense=n_dense,
            bundles=self._bundles,
            row_bytes=self._row_bytes,
            n_cells=int(groups[-1, STOP]) if stop else 0,
            use_int64=use_int64,
            queue_capacity=min(MAX_QUEUE_ROWS, queue_bytes // record_bytes),
            uses_lists=uses_lists,
            shared_words=self._shared_words,
            is_flushed=np.zeros(n_slots, bool),
            list_heads=np.zeros(1 + len(groups) * n_slots, np.int64) if uses_lists else _NO_LIST_HEADS,
        )
        return HistogramBatchPlan(batch, slots, groups[:, GROUP_INDEX].tolist())
