"""The histograms that are kept for subtraction, and the schedule of those to build in each level.

A node that gets a row of the pool keeps its histogram for its children: the child with the smaller hessian is
built, and subtracting it from the parent's row gives the other. All other histograms are searched in a
worker's cache, and never stored.
"""

import numpy as np

from ooc_boost.binning.bundling import BinLayout
from ooc_boost.fileio.container import allocate_aligned_buffer
from ooc_boost.kernels.jit import Array
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.trees.hist.histograms import HistogramPlan

NO_INDEX = -1
# The columns of a schedule, int64[histograms to build, 5]. All but NODE_INDEX may be NO_INDEX. The sibling's
# histogram is that in PARENT_ROW minus the built one. If it is kept, SIBLING_ROW equals PARENT_ROW.
NODE_INDEX, SIBLING_INDEX, POOL_ROW, PARENT_ROW, SIBLING_ROW = range(5)

# Approximate nanoseconds to store and subtract a cell, and to accumulate a byte of a page.
_DENSE_CELL_COST, _SPARSE_CELL_COST = 4, 20
_DENSE_BYTE_COST, _SPARSE_BYTE_COST = 0.7, 4
_LARGER_CHILD_FRACTION = 0.6


def compute_min_pooled_fraction(layout: BinLayout, segment_bytes: Array, is_in_memory: bool) -> float:
    """Return the fraction of the rows above which subtraction is faster than building a node's larger child.

    `segment_bytes` has the size of each feature group, summed over the pages. Unless those are in memory,
    dense cells count as free, since building more of them could take more passes.
    """
    n_dense = layout.n_dense_groups
    dense_cells, n_cells = layout.histogram_offsets[[n_dense, -1]].tolist()
    cell_cost = _DENSE_CELL_COST * dense_cells * is_in_memory + _SPARSE_CELL_COST * (n_cells - dense_cells)
    row_cost = (
        _DENSE_BYTE_COST * segment_bytes[:n_dense].sum() + _SPARSE_BYTE_COST * segment_bytes[n_dense:].sum()
    )
    fraction = float(cell_cost / max(_LARGER_CHILD_FRACTION * row_cost, 1))
    return min(fraction, get_thresholds().max_unpooled_percent / 100)


class HistogramPool:
    """Assigns the rows of `words`, int64[rows, 2 * cells], to the nodes of one level after another."""

    def __init__(self, plan: HistogramPlan) -> None:
        words = allocate_aligned_buffer(16 * plan.pool_rows * plan.n_cells).view(np.int64)
        self.words = words.reshape(plan.pool_rows, 2 * plan.n_cells)
        self._node_rows = np.empty(0, np.int64)  # the pool row of each node of the last scheduled level

    def schedule_roots(self, is_kept: Array) -> Array:
        """Return the schedule of all roots. `is_kept` tells whose histograms are worth a pool row."""
        schedule = np.full((len(is_kept), 5), NO_INDEX)
        schedule[:, NODE_INDEX] = range(len(is_kept))
        kept = np.flatnonzero(is_kept)[: len(self.words)]
        schedule[kept, POOL_ROW] = range(len(kept))
        self._node_rows = schedule[:, POOL_ROW]
        return schedule

    def schedule_children(self, nodes: Array, is_kept: Array) -> Array:
        """Reassign the pool rows from the last scheduled level to its children, and return their schedule."""
        is_built = nodes["is_splittable"].copy()
        hessians = nodes["h"]
        larger_children = np.arange(0, len(nodes), 2) + (hessians[1::2] >= hessians[::2])
        parent_rows = self._node_rows[nodes["parent"][::2]]
        uses_subtraction = (parent_rows != NO_INDEX) & is_built[larger_children]
        larger_children = larger_children[uses_subtraction]
        smaller_children = larger_children ^ 1
        parent_rows = parent_rows[uses_subtraction]
        is_built[smaller_children] = True
        is_built[larger_children] = False

        schedule = np.full((len(nodes), 5), NO_INDEX)
        schedule[:, NODE_INDEX] = np.arange(len(nodes))
        schedule[smaller_children, SIBLING_INDEX] = larger_children
        schedule[smaller_children, PARENT_ROW] = parent_rows
        self._node_rows = node_rows = np.full(len(nodes), NO_INDEX)
        if is_kept.any():
            node_rows[larger_children] = np.where(is_kept[larger_children], parent_rows, NO_INDEX)
            is_free = np.ones(len(self.words), bool)
            is_free[parent_rows] = False
            free_rows = np.flatnonzero(is_free)
            candidates = np.flatnonzero(is_built & is_kept)
            if len(candidates) > len(free_rows):
                candidates = candidates[np.argsort(-hessians[candidates], kind="stable")[: len(free_rows)]]
            node_rows[candidates] = free_rows[: len(candidates)]
            schedule[:, POOL_ROW] = node_rows
            schedule[smaller_children, SIBLING_ROW] = node_rows[larger_children]
        return np.asarray(schedule[is_built])
