"""Adding a finished tree's predictions to the margins of a binned page's rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.kernels.intrinsics import prefetch, with_columns
from ooc_boost.kernels.jit import Array, inline, int64, kernel, uint64
from ooc_boost.kernels.search import find_upper_bound
from ooc_boost.model.tree import Tree
from ooc_boost.pipeline.page_file import Page
from ooc_boost.trees.frontier import AppliedSplits
from ooc_boost.trees.hist.partitioning import (
    PartitionTable,
    build_partition_tables,
    find_next_node,
    partition_page,
    start_partition,
)
from ooc_boost.trees.split_gain import NODE, SPLIT

_PREFETCH_BYTES = uint64(2048)
_NodeQuad = tuple[int, int, int, int]


@kernel
def _find_split_bins(splits: Array, cut_starts: Array, cut_values: Array) -> None:
    """Set the `bin` of each numeric split from its `threshold`, which is a cut or lies below all cuts."""
    for index in range(len(splits)):
        split = splits[index]
        start, stop = cut_starts[split.feature], cut_starts[split.feature + 1]
        split.bin = max(int64(find_upper_bound(cut_values, start, stop, split.threshold)) - start - 1, 0)


@kernel
def _fill_depths(left: Array, depths: Array) -> None:
    for node in range(len(left)):
        if left[node] >= 0:
            depths[left[node]] = depths[left[node] + 1] = depths[node] + 1


@inline
def _descend_rows(
    buffer: Array, entries: Array, bitsets: Array, offset: int, row_bytes: int, nodes: _NodeQuad
) -> _NodeQuad:
    """Return the next nodes of four consecutive rows, of which the first is at byte `offset` of its group."""
    return (
        find_next_node(buffer, offset, entries, bitsets, nodes[0]),
        find_next_node(buffer, offset + row_bytes, entries, bitsets, nodes[1]),
        find_next_node(buffer, offset + uint64(2) * row_bytes, entries, bitsets, nodes[2]),
        find_next_node(buffer, offset + uint64(3) * row_bytes, entries, bitsets, nodes[3]),
    )


@kernel
def _add_dense_tree(
    page: Page, row_bytes: int, tree: tuple[PartitionTable, int, Array], page_entries: Array, margin: Array
) -> None:
    """Add a tree without sparse features to `margin`. `tree` has its table, its depth and its values.

    Eight rows descend together with their nodes in registers, which hides the latency of their loads.
    """
    table, depth, values = tree
    start_partition(page, table, table.bitsets[:0], page_entries)
    buffer, entries, bitsets = page.buffer, with_columns(page_entries, 4), table.bitsets
    stride = uint64(row_bytes)
    root = uint64(0)
    tail_start = uint64(len(margin) & ~7)
    for row in range(root, tail_start, uint64(8)):
        prefetch(buffer, row * stride + _PREFETCH_BYTES)
        first = second = (root, root, root, root)
        for _ in range(depth):
            first = _descend_rows(buffer, entries, bitsets, row * stride, stride, first)
            second = _descend_rows(buffer, entries, bitsets, (row + uint64(4)) * stride, stride, second)
        for index, leaf in enumerate(first + second):
            margin[row + uint64(index)] += values[leaf]
    for row in range(tail_start, uint64(len(margin))):
        node = root
        for _ in range(depth):
            node = find_next_node(buffer, row * stride, entries, bitsets, node)
        margin[row] += values[node]


@kernel
def _select_level(table: PartitionTable, depths: Array, depth: int, level: PartitionTable) -> None:
    """Fill `level` with the splits of `table` at `depth`. Other nodes map to themselves."""
    for index in range(len(table.sparse_features)):
        group, start_code, _ = table.sparse_features[index]
        level.sparse_features[index] = group, start_code, start_code
    for node in range(len(depths)):
        is_active = depths[node] == depth
        for column in range(3):
            level.entries[node, column] = table.entries[node, column] * is_active
        level.entries[node, 3] = table.entries[node, 3] if is_active else node
        index = table.sparse_splits[node, 0] if is_active else -1
        level.sparse_splits[node, 0] = index
        level.sparse_splits[node, 1] = table.sparse_splits[node, 1]
        if index >= 0:
            level.sparse_features[index, 2] = table.sparse_features[index, 2]


@dataclass(frozen=True)
class BinnedTree:
    """All splits of a tree in one partition table. The tree must have been grown on the same bins."""

    table: PartitionTable
    node_depths: Array
    depth: int
    values: Array
    row_bytes: int

    @classmethod
    def from_tree(cls, tree: Tree, bins: BinMapper) -> Self:
        parents = tree.splits
        nodes = np.zeros(len(parents), NODE)
        nodes["id"] = parents
        splits = np.zeros(len(parents), SPLIT)
        splits["feature"] = bins.ids.searchsorted(tree.feature_id[parents])
        splits["threshold"] = tree.threshold[parents]
        splits["default_left"] = tree.default_left[parents]
        _find_split_bins(splits, bins.cuts.starts, bins.cuts.values)
        right_categories = np.zeros(
            (len(parents), max(map(len, tree.categories.values()), default=0)), np.int32
        )
        for index, codes in zip(
            parents.searchsorted(list(tree.categories)), tree.categories.values(), strict=True
        ):
            splits["n_right_categories"][index] = len(codes)
            right_categories[index, : len(codes)] = codes
        applied = AppliedSplits(
            nodes, splits, right_categories, tree.left[parents], np.array([len(tree.left)])
        )
        [table] = build_partition_tables(applied, bins.layout)
        depths = np.zeros(len(tree.left), np.int32)
        _fill_depths(np.array(tree.left), depths)
        return cls(table, depths, int(depths.max()), np.array(tree.value), bins.layout.width)

    @property
    def n_bytes(self) -> int:
        return sum(array.nbytes for array in (*self.table, self.node_depths, self.values))

    def add_margins(self, page: Page, margin: Array) -> None:
        """Add the leaf value of each row of `page` to float32[rows] `margin`."""
        table = self.table
        page_entries = np.empty_like(table.entries)
        if len(table.sparse_features) == 0:
            _add_dense_tree(page, self.row_bytes, (table, self.depth, self.values), page_entries, margin)
            return
        nodes: Array = np.zeros(len(margin), np.uint16 if len(self.values) <= 1 << 16 else np.uint32)
        # A sparse split moves rows in two steps, between which no deeper split may apply.
        level = PartitionTable(
            np.empty_like(table.entries),
            table.bitsets,
            np.empty_like(table.sparse_features),
            np.empty_like(table.sparse_splits),
        )
        for depth in range(self.depth):
            _select_level(table, self.node_depths, depth, level)
            partition_page(page, self.row_bytes, level, nodes, page_entries)
        margin += self.values.take(nodes)
