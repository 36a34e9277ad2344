"""Partitioning the rows of a binned page: moving each from its node to one of that node's children."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ooc_boost.binning.bin_mapper import CODE_SHIFT, ROW_MASK
from ooc_boost.binning.bundling import NO_BUNDLE, BinLayout
from ooc_boost.kernels.intrinsics import count_trailing_zeros, load32, prefetch, view_as, with_columns
from ooc_boost.kernels.jit import Array, inline, inline_view, int64, kernel, subroutine, uint32, uint64
from ooc_boost.kernels.search import find_upper_bound
from ooc_boost.pipeline.page_file import Page
from ooc_boost.trees.frontier import AppliedSplits
from ooc_boost.trees.hist.histogram_batch import CHUNK_ROWS
from ooc_boost.trees.hist.node_masks import MASK_ROWS, compute_node_mask

# The columns of PartitionTable.entries. A row's code is the word at CODE_OFFSET, masked by CODE_MASK. The row
# moves to node BASE_NODE + the bit for that code in the bitset that starts at word BITSET_OFFSET.
_CODE_OFFSET, _CODE_MASK, _BITSET_OFFSET, _BASE_NODE = range(4)
# The columns of PartitionTable.sparse_features.
_GROUP, _START_CODE, _STOP_CODE = range(3)
_GROUP_SHIFT = uint64(8)
_PREFETCH_BYTES = uint64(2048)
_PROBE_ROWS = 64
_MAX_MASKED_FRACTION = 1 / 8  # If more rows move, a sequential read of all is faster than cache misses.


class PartitionTable(NamedTuple):
    """The splits of one level of one tree. A node that does not split maps to itself."""

    entries: Array  # uint32[nodes, 4]; _CODE_OFFSET is group << 8 | the bundle's byte offset in a row
    bitsets: Array  # uint32; word 0 is zero
    sparse_features: Array  # int64[sparse features with a split, 3]
    sparse_splits: Array  # int32[nodes, 2]: a row of `sparse_features` or -1, and the bitset's offset


EMPTY_PARTITION_TABLE = PartitionTable(
    np.empty((0, 4), np.uint32),
    np.empty(0, np.uint32),
    np.empty((0, 3), np.int64),
    np.empty((0, 2), np.int32),
)


@kernel
def _fill_partition_table(
    table: PartitionTable,
    node_ids: Array,
    left_ids: Array,
    splits: Array,
    right_categories: Array,
    layout: tuple[Array, Array],
    bin_goes_right: Array,
) -> int:
    """Fill a zeroed `table` from `splits`, which are ordered by feature. Return the sparse feature count.

    `layout` has the feature and bundle records of the BinLayout. `bin_goes_right` is bool[bins] scratch.
    """
    features, bundles = layout
    for node in range(len(table.entries)):
        table.entries[node, _BASE_NODE] = node
        table.sparse_splits[node, 0] = -1
    bitset_offset = 1
    n_sparse = 0
    for index in range(len(splits)):
        split = splits[index]
        node = node_ids[index]
        feature = features[split.feature]
        entry = table.entries[node]
        for bin_index in range(feature.n_bins):
            bin_goes_right[bin_index] = split.n_right_categories == 0 and bin_index >= split.bin
        for code in right_categories[index, : split.n_right_categories]:
            bin_goes_right[code] = True
        if feature.bundle == NO_BUNDLE:
            # Rows with an entry are moved first. `entries` then moves the others to the default child.
            entry[_BASE_NODE] = left_ids[index] + (not split.default_left)
            n_codes = feature.n_bins
            base = 0
            n_sparse += index == 0 or splits[index - 1].feature != split.feature
            table.sparse_features[n_sparse - 1, _GROUP] = feature.group
            table.sparse_features[n_sparse - 1, _START_CODE] = feature.base
            table.sparse_features[n_sparse - 1, _STOP_CODE] = feature.base + feature.n_bins
            table.sparse_splits[node, 0] = n_sparse - 1
            table.sparse_splits[node, 1] = bitset_offset
        else:
            bundle = bundles[feature.bundle]
            entry[_CODE_OFFSET] = feature.group << 8 | bundle.offset
            entry[_CODE_MASK] = (1 << 8 * bundle.n_bytes) - 1
            entry[_BITSET_OFFSET] = bitset_offset
            entry[_BASE_NODE] = left_ids[index]
            n_codes = bundle.n_codes
            base = int64(feature.base)
        for code in range(n_codes):
            bin_index = (code // feature.stride % feature.radix if feature.radix else code) - base
            is_present = 0 <= bin_index < feature.n_bins
            goes_right = bin_goes_right[bin_index] if is_present else not split.default_left
            # For a sparse feature, a set bit means the non-default child.
            bit = goes_right ^ (feature.bundle == NO_BUNDLE and not split.default_left)
            table.bitsets[bitset_offset + (code >> 5)] |= bit << (code & 31)
        bitset_offset += (n_codes + 31) >> 5
    return n_sparse


def build_partition_tables(applied: AppliedSplits, layout: BinLayout) -> list[PartitionTable]:
    """Return a table for each tree of the round; an empty one if the tree has no split in this level."""
    tables = []
    order = np.lexsort((applied.splits["feature"], applied.nodes["tree"]))
    tree_offsets = np.searchsorted(applied.nodes["tree"], np.arange(len(applied.n_nodes) + 1)).tolist()
    for tree, n_nodes in enumerate(applied.n_nodes.tolist()):
        indices = order[tree_offsets[tree] : tree_offsets[tree + 1]]
        if len(indices) == 0:
            tables.append(EMPTY_PARTITION_TABLE)
            continue
        splits = applied.splits[indices]
        n_codes = layout.count_codes(splits["feature"])
        table = PartitionTable(
            np.zeros((n_nodes, 4), np.uint32),
            np.zeros(1 + len(indices) + int(n_codes.sum()) // 32, np.uint32),
            np.empty((len(indices), 3), np.int64),
            np.empty((n_nodes, 2), np.int32),
        )
        n_sparse = _fill_partition_table(
            table,
            applied.nodes["id"][indices],
            applied.left_ids[indices],
            splits,
            applied.right_categories[indices],
            (layout.features, layout.bundles),
            np.empty(n_codes.max(), np.bool_),
        )
        tables.append(table._replace(sparse_features=table.sparse_features[:n_sparse]))
    return tables


@inline
def _find_lower_bound(pairs: Array, code: int) -> int:
    """Return the index of the first pair whose code is at least `code`."""
    return int64(find_upper_bound(pairs, int64(0), len(pairs), (code << int64(CODE_SHIFT)) - 1))


@inline_view
def get_sparse_pairs(page: Page, group: int) -> Array:
    """Return the entries of a sparse group: uint32 code << 16 | row, ordered by code."""
    pairs: Array = view_as(page.buffer[page.spans[group, 0] :][: page.spans[group, 1]], np.uint32)
    return pairs


@subroutine
def start_partition(page: Page, table: PartitionTable, nodes: Array, page_entries: Array) -> None:
    """Update `nodes` for the rows that a sparse feature sends to a non-default child.

    Also fill `page_entries`, uint32[nodes, 4], with `table.entries` at the byte offsets of this page.
    """
    for index in range(len(table.sparse_features)):
        pairs = get_sparse_pairs(page, table.sparse_features[index, _GROUP])
        start_code, stop_code = (
            table.sparse_features[index, _START_CODE],
            table.sparse_features[index, _STOP_CODE],
        )
        for pair in pairs[_find_lower_bound(pairs, start_code) : _find_lower_bound(pairs, stop_code)]:
            row = pair & ROW_MASK
            node = nodes[row]
            if table.sparse_splits[node, 0] == index:
                bin_index = int64(pair >> CODE_SHIFT) - start_code
                default = int64(table.entries[node, _BASE_NODE])
                if table.bitsets[table.sparse_splits[node, 1] + (bin_index >> 5)] >> (bin_index & 31) & 1:
                    nodes[row] = default + 1 if default & 1 else default - 1  # Left children have odd ids.
    for node in range(len(table.entries)):
        location = uint64(table.entries[node, _CODE_OFFSET])
        for column in range(4):
            page_entries[node, column] = table.entries[node, column]
        group_offset = page.spans[location >> _GROUP_SHIFT, 0]
        page_entries[node, _CODE_OFFSET] = group_offset + int64(location & uint64(255))


@inline
def find_first_ids(table: PartitionTable) -> tuple[int, int]:
    """Return the lowest node id with a split in `table`, and the lowest id of a child."""
    first_parent = first_child = len(table.entries)
    for node in range(len(table.entries)):
        child = int64(table.entries[node, _BASE_NODE])
        if child != node:
            first_parent = min(first_parent, node)
            first_child = min(first_child, (child - 1) | 1)  # Left children have odd ids.
    return first_parent, first_child


@inline
def _find_child(buffer: Array, offset: int, entries: Array, bitsets: Array, node: int) -> int:
    """Return the next node of a row at `node`, whose code is at `offset`."""
    code = uint64(load32(buffer, offset) & entries[node, _CODE_MASK])
    word = bitsets[entries[node, _BITSET_OFFSET] + (code >> uint64(5))]
    return uint64(entries[node, _BASE_NODE] + (word >> uint32(code & uint64(31)) & uint64(1)))


@inline
def find_next_node(buffer: Array, row_offset: int, entries: Array, bitsets: Array, node: int) -> int:
    """Return the next node of a row at `node`, which is at byte `row_offset` of each dense group."""
    return _find_child(buffer, row_offset + entries[node, _CODE_OFFSET], entries, bitsets, node)


@subroutine
def partition_rows(
    page: Page, row_bytes: int, page_entries: Array, bitsets: Array, nodes: Array, start: int
) -> None:
    """Update `nodes[start:]` to the rows' children, with the `page_entries` from `start_partition`."""
    buffer = page.buffer
    entries = with_columns(page_entries, 4)
    row_offset = uint64(start * row_bytes)
    for row in range(uint64(start), uint64(len(nodes))):
        node = uint64(nodes[row])
        offset = row_offset + entries[node, _CODE_OFFSET]
        prefetch(buffer, offset + _PREFETCH_BYTES)
        nodes[row] = _find_child(buffer, offset, entries, bitsets, node)
        row_offset += uint64(row_bytes)


@subroutine
def partition_chunk(
    page: Page, row_bytes: int, splits: tuple[Array, Array, tuple[int, int]], nodes: Array, start: int
) -> None:
    """Update `nodes[start:]` as `partition_rows` does. If few rows move, only they are read.

    `splits` has the page's entries, the bitsets, and the result of `find_first_ids`.
    """
    page_entries, bitsets, (first_parent, first_child) = splits
    entries = with_columns(page_entries, 4)
    moving_count = 0
    for probed_node in nodes[start : start + _PROBE_ROWS]:
        moving_count += entries[probed_node, _BASE_NODE] >= first_child
    if moving_count > _MAX_MASKED_FRACTION * min(_PROBE_ROWS, len(nodes) - start):
        partition_rows(page, row_bytes, page_entries, bitsets, nodes, start)
        return
    for is_prefetching in (True, False):
        for first_row in range(uint64(start), uint64(len(nodes)), uint64(MASK_ROWS)):
            mask = compute_node_mask(nodes, first_row, first_parent)
            while mask:
                row = first_row + uint64(count_trailing_zeros(mask))
                mask &= mask - uint64(1)
                node = uint64(nodes[row])
                # A node without a split ignores the code, so it reads that of row 0, which stays cached.
                code_row = row * (entries[node, _CODE_MASK] & uint64(1))
                offset = code_row * uint64(row_bytes) + entries[node, _CODE_OFFSET]
                if is_prefetching:
                    prefetch(page.buffer, offset)
                else:
                    nodes[row] = _find_child(page.buffer, offset, entries, bitsets, node)


@kernel
def partition_page(
    page: Page, row_bytes: int, table: PartitionTable, nodes: Array, page_entries: Array
) -> None:
    """Update `nodes` for all rows of a page. `page_entries` is uint32[nodes, 4] scratch."""
    if len(table.entries):
        start_partition(page, table, nodes, page_entries)
        splits = page_entries, table.bitsets, find_first_ids(table)
        for start in range(0, len(nodes), CHUNK_ROWS):
            partition_chunk(page, row_bytes, splits, nodes[: start + CHUNK_ROWS], start)


def get_split_groups(tables: Iterable[PartitionTable]) -> set[int]:
    """Return the feature groups that partitioning by `tables` reads."""
    groups: set[int] = set()
    for table in tables:
        groups.update((table.entries[table.entries[:, _CODE_MASK] > 0, _CODE_OFFSET] >> 8).tolist())
        groups.update(table.sparse_features[:, _GROUP].tolist())
    return groups
