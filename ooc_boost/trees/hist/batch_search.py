"""Parallel work on an accumulated batch: each histogram is reduced, subtracted and searched in the cache."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.binning.bundling import MAX_CODES
from ooc_boost.kernels.intrinsics import make_view_at
from ooc_boost.kernels.jit import Array, inline, kernel, uint64
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.trees.frontier import Frontier
from ooc_boost.trees.hist.histogram_batch import GROUP_INDEX, START, STOP, HistogramBatch, ThreadHistograms
from ooc_boost.trees.hist.histogram_pool import (
    NO_INDEX,
    NODE_INDEX,
    PARENT_ROW,
    POOL_ROW,
    SIBLING_INDEX,
    SIBLING_ROW,
    HistogramPool,
)
from ooc_boost.trees.hist.reduction import move_words, reduce_group
from ooc_boost.trees.hist.search import FeatureTables, SearchScratch, find_touched_features, search_group
from ooc_boost.trees.hist.sparse_sums import drain_list
from ooc_boost.trees.split_gain import BestSplits, SplitParams
from ooc_boost.trees.split_search import allocate_search_scratch, compute_missing_thresholds

_MIN_TILE_CELLS, _MAX_TILE_CELLS = 1 << 15, 1 << 20
_TILES_PER_WORKER = 4
_ALLREDUCE_WORDS = 1 << 19  # 4 MiB, which is included in the communicator's memory
_ALL_ALLOWED = np.empty((0, 0), bool)


class _Tile(NamedTuple):
    """One task: half-open ranges of a batch's slots and groups."""

    slots: tuple[int, int]
    groups: tuple[int, int]


def _iter_tiles(batch: HistogramBatch, n_workers: int) -> Iterator[_Tile]:
    n_slots = len(batch.is_flushed)
    tile_cells = (
        n_slots * batch.n_cells // (_TILES_PER_WORKER * n_workers) if n_workers > 1 else _MAX_TILE_CELLS
    )
    tile_cells = min(max(tile_cells, _MIN_TILE_CELLS), _MAX_TILE_CELLS)
    cell_ranges = batch.groups[:, START : STOP + 1].tolist()
    first_group = 0
    for stop_group, (_, stop_cell) in enumerate(cell_ranges, start=1):
        n_cells = stop_cell - cell_ranges[first_group][0]
        if stop_group == len(cell_ranges) or n_cells >= tile_cells // 2:
            tile_slots = max(1, tile_cells // n_cells)
            for slot in range(0, n_slots, tile_slots):
                yield _Tile((slot, min(slot + tile_slots, n_slots)), (first_group, stop_group))
            first_group = stop_group


@inline
def _subtract_words(parent: Array, sums: Array, updates_parent: bool) -> None:
    """Overwrite `parent`, or else `sums`, with their difference."""
    for word in range(uint64(len(sums) * updates_parent)):
        parent[word] -= sums[word]
    for word in range(uint64(len(sums) * (not updates_parent))):
        sums[word] = parent[word] - sums[word]


@kernel
def _search_tile(
    tile: _Tile,
    batch: HistogramBatch,
    all_threads: ThreadHistograms,
    schedule: Array,
    pool_words: Array,
    search: tuple[SplitParams, FeatureTables, Array, Array],
    allowed: Array,
    best: tuple[Array, Array],
    scratch: SearchScratch,
) -> None:
    """Update `best`, one worker's splits and right categories by node index, and the pool from a tile.

    `schedule` has the batch's slots. If it is empty, the tile is only reduced, into `batch.shared_words`.
    `search` ends with the frontier's nodes and the monotone directions. Unless it is empty, `allowed` has a
    row for each node and sibling of the tile, and a column for each rank in it.
    """
    params, tables, nodes, directions = search
    splits, right_categories = best
    first_rank = tables.group_offsets[batch.groups[tile.groups[0], GROUP_INDEX], 1]
    for slot in range(tile.slots[0], tile.slots[1]):
        for group in range(tile.groups[0], tile.groups[1]):
            group_index = batch.groups[group, GROUP_INDEX]
            first_cell, group_rank = tables.group_offsets[group_index]
            n_cells = batch.groups[group, STOP] - batch.groups[group, START]
            shared = batch.shared_words[2 * (slot * batch.n_cells + batch.groups[group, START]) :]
            sums = words = (scratch.sums if len(schedule) else shared)[: 2 * n_cells]
            n_codes = n_touched = -1
            if batch.uses_lists:
                n_codes = drain_list(batch, group, slot, sums, scratch.codes)
                if n_codes < min(n_cells // 4, len(scratch.codes) - 1):
                    n_touched = find_touched_features(tables, group_index, scratch.codes[:n_codes], scratch)
            else:
                reduce_group(batch, all_threads, group, slot, sums, scratch.packed)
                if len(schedule) == 0:
                    continue
                if batch.is_flushed[slot]:
                    move_words(shared, sums)
            if schedule[slot, POOL_ROW] != NO_INDEX:
                kept = pool_words[schedule[slot, POOL_ROW]][2 * first_cell :]
                for word in range(uint64(len(sums))):
                    kept[word] = sums[word]
            for is_sibling in range(1 + (schedule[slot, SIBLING_INDEX] != NO_INDEX)):
                if is_sibling:
                    parent = pool_words[schedule[slot, PARENT_ROW]][2 * first_cell :]
                    _subtract_words(parent, sums, schedule[slot, SIBLING_ROW] != NO_INDEX)
                    words = parent if schedule[slot, SIBLING_ROW] != NO_INDEX else sums
                    n_touched = -1
                node_index = schedule[slot, SIBLING_INDEX if is_sibling else NODE_INDEX]
                mask = scratch.is_touched[:0]
                if len(allowed):
                    mask = allowed[2 * (slot - tile.slots[0]) + is_sibling][group_rank - first_rank :]
                if nodes[node_index].is_splittable:
                    search_group(
                        params,
                        tables,
                        group_index,
                        make_view_at(scratch.digit_sums, words.ctypes.data, n_cells),
                        (n_touched, directions, mask),
                        nodes[node_index],
                        splits[node_index],
                        right_categories[node_index],
                        scratch,
                    )
            for code in scratch.codes[: 0 if n_touched < 0 else n_codes]:
                sums[2 * code] = sums[2 * code + 1] = 0
            for word in range(uint64(len(sums) if n_touched < 0 else 0)):
                sums[word] = 0


def _allocate_scratch(bins: BinMapper, n_workers: int) -> list[SearchScratch]:
    layout = bins.layout
    max_cells = int(np.diff(layout.histogram_offsets).max(initial=0))
    sparse_cells = min(max_cells, MAX_CODES) if layout.has_sparse_groups else 0
    return [
        SearchScratch(
            np.zeros(2 * max_cells, np.int64),
            np.zeros(max_cells, np.int64),
            np.zeros(sparse_cells, bool),
            np.empty(sparse_cells // 4 + 1, np.uint16),
            np.empty(sparse_cells // 4 + 1, np.uint16),
            np.empty((256, 2), np.int64),
            *arrays,
        )
        for arrays in allocate_search_scratch(n_workers, int(layout.features["n_bins"].max(initial=0)))
    ]


class BatchSearcher:
    """Searches accumulated batches for splits, for one set of bins."""

    def __init__(
        self, bins: BinMapper, pool: HistogramPool, workers: ThreadPool, communicator: Communicator
    ) -> None:
        self._cuts = bins.cuts
        self._tables = FeatureTables.from_bins(bins)
        self._pool = pool
        self._workers = workers
        self._communicator = communicator
        self._scratch = _allocate_scratch(bins, workers.n_threads)

    def search_batch(
        self,
        frontier: Frontier,
        schedule: Array,
        batch: HistogramBatch,
        all_threads: ThreadHistograms,
        best: BestSplits,
    ) -> None:
        """Reduce a batch from `all_threads` and over the ranks, and update `best` from its histograms.

        `schedule` has the batch's slots.
        """
        tiles = list(_iter_tiles(batch, self._workers.n_threads))
        search = frontier.split_params, self._tables, frontier.nodes, frontier.selector.directions

        def process_tile(threads: ThreadHistograms, slot_schedule: Array, worker: int, index: int) -> None:
            _search_tile(
                tiles[index],
                batch,
                threads,
                slot_schedule,
                self._pool.words,
                search,
                self._get_allowed_mask(frontier, slot_schedule, batch, tiles[index]),
                best.get_worker_arrays(worker),
                self._scratch[worker],
            )

        if self._communicator.size > 1:
            self._workers.parallel_for(partial(process_tile, all_threads, schedule[:0]), len(tiles))
            words = batch.shared_words[: 2 * len(batch.is_flushed) * batch.n_cells]
            for start in range(0, len(words), _ALLREDUCE_WORDS):
                self._communicator.allreduce_sum(words[start : start + _ALLREDUCE_WORDS])
            batch.is_flushed[:] = True
            all_threads = ThreadHistograms(*(array[:0] for array in all_threads))
        self._workers.parallel_for(partial(process_tile, all_threads, schedule), len(tiles))

    def _get_allowed_mask(
        self, frontier: Frontier, schedule: Array, batch: HistogramBatch, tile: _Tile
    ) -> Array:
        if frontier.selector.allows_all or len(schedule) == 0:
            return _ALL_ALLOWED
        first_group, last_group = batch.groups[[tile.groups[0], tile.groups[1] - 1], GROUP_INDEX]
        ranks = slice(*self._tables.group_offsets[[first_group, last_group + 1], 1])
        node_indices = schedule[slice(*tile.slots), [NODE_INDEX, SIBLING_INDEX]].ravel()
        return frontier.selector.get_allowed_mask(node_indices, self._tables.features_by_group[ranks])

    def set_thresholds(self, splits: Array) -> None:
        """Set the `threshold` of each numeric split from its `bin`."""
        numeric = np.flatnonzero((splits["feature"] >= 0) & (splits["n_right_categories"] == 0))
        bins = splits["bin"][numeric]
        cuts = self._cuts.values[self._cuts.starts[splits["feature"][numeric]] + bins]
        splits["threshold"][numeric] = np.where(bins == 0, compute_missing_thresholds(cuts), cuts)
