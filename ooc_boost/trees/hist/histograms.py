"""The division of histogram memory between the pool, the work area and the workers."""

from dataclasses import dataclass, replace

import numpy as np

from ooc_boost.binning.bundling import BinLayout
from ooc_boost.pages.row_offsets import PAGE_ROWS
from ooc_boost.runtime.memory import MIB

QUEUE_BUFFER_BYTES = 3 * MIB  # for each worker
MAX_SLOTS = 2048
MAX_CACHED_CELLS = 1 << 20  # limits a batch of several dense groups to 8 MiB of accumulators for each worker
_PREFERRED_SPARSE_CELLS = 1 << 23  # makes a pass's cost for each row small relative to that for its entries
_CELL_BYTES = 16
_SEARCH_BYTES_PER_CELL, _SEARCH_BYTES_PER_BIN = 26, 60


@dataclass(frozen=True)
class HistogramPlan:
    """The sizes of a HistogramPool."""

    n_work_cells: int  # the maximum of slots times cells in one batch
    pool_rows: int  # complete histograms that are kept for subtraction
    n_cells: int  # in a complete histogram
    search_bytes: int  # of each worker's SearchScratch
    n_workers: int
    may_use_int64: bool

    @classmethod
    def from_memory_limit(
        cls, max_bytes: int, layout: BinLayout, max_nodes: int, n_workers: int, may_use_int64: bool
    ) -> HistogramPlan:
        """Return the best plan within `max_bytes` for levels of up to `max_nodes`, or else the
        smallest.
        """
        n_cells = int(layout.histogram_offsets[-1])
        max_group_cells = int(np.diff(layout.histogram_offsets).max(initial=0))
        max_bins = int(layout.features["n_bins"].max(initial=0))
        search_bytes = _SEARCH_BYTES_PER_CELL * max_group_cells + _SEARCH_BYTES_PER_BIN * max_bins
        smallest = cls(max_group_cells, 0, n_cells, search_bytes, n_workers, may_use_int64)
        work_cell_bytes = smallest.bytes_per_work_cell
        free_bytes = max(max_bytes - smallest.fixed_bytes, 0)
        n_parents = max(max_nodes // 2, 1)
        level_cells = n_cells * max(max_nodes, 1)  # Small nodes are built without subtraction.
        preferred_cells = min(level_cells, max(MAX_CACHED_CELLS, max_group_cells * min(n_parents, MAX_SLOTS)))
        if layout.n_feature_groups > layout.n_dense_groups:
            preferred_cells = max(preferred_cells, min(level_cells, _PREFERRED_SPARSE_CELLS))
        # The pool holds every level but the last, provided that a third remains for the work area.
        reserved_bytes = min(preferred_cells * work_cell_bytes, free_bytes // 3)
        pool_bytes = free_bytes - max(max_group_cells * work_cell_bytes, reserved_bytes)
        pool_rows = max(0, min(n_parents, pool_bytes // max(_CELL_BYTES * n_cells, 1)))
        if pool_rows < n_parents:
            preferred_cells *= 2  # Without the parent's histogram, both children are built.
        available_cells = (free_bytes - _CELL_BYTES * n_cells * pool_rows) // work_cell_bytes
        n_work_cells = max(min(preferred_cells, available_cells), max_group_cells)
        return replace(smallest, n_work_cells=n_work_cells, pool_rows=pool_rows)

    @property
    def bytes_per_work_cell(self) -> int:
        """The size of one cell of the work area, with every worker's accumulator for it."""
        return _CELL_BYTES + self.n_workers * (16 if self.may_use_int64 else 8)

    @property
    def fixed_bytes(self) -> int:
        """The size of the workers' queues and scratch."""
        return self.n_workers * (QUEUE_BUFFER_BYTES + 24 * PAGE_ROWS + self.search_bytes)

    @property
    def memory(self) -> int:
        """The total size in bytes."""
        return (
            self.fixed_bytes
            + self.n_work_cells * self.bytes_per_work_cell
            + _CELL_BYTES * self.pool_rows * self.n_cells
        )
