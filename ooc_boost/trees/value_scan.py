"""Shared by the methods that scan values instead of bins: batches of nodes, and partitioning by value."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ooc_boost.kernels.jit import Array, inline, kernel, uint64
from ooc_boost.store.block import Stripe
from ooc_boost.trees.frontier import AppliedSplits, Frontier

NO_SLOT = (1 << 30) - 1


class NodeRange(NamedTuple):
    """Consecutive frontier nodes of one tree. A node's slot is its offset in the range."""

    tree: int
    start: int
    stop: int
    node_slots: Array  # uint32, by node id; NO_SLOT for nodes that are not searched


def iter_node_batches(frontier: Frontier, max_nodes: int, max_trees: int) -> Iterator[list[NodeRange]]:
    """Yield the node ranges that share a pass. Ranges without a splittable node are omitted."""
    tree_offsets = np.searchsorted(frontier.nodes["tree"], np.arange(len(frontier.n_nodes) + 1)).tolist()
    batch: list[NodeRange] = []
    n_free_slots = max_nodes
    for tree, n_nodes in enumerate(frontier.n_nodes.tolist()):
        for start in range(tree_offsets[tree], tree_offsets[tree + 1], max_nodes):
            nodes = frontier.nodes[start : min(start + max_nodes, tree_offsets[tree + 1])]
            is_splittable = nodes["is_splittable"]
            if not is_splittable.any():
                continue
            if len(nodes) > n_free_slots or len(batch) == max_trees:
                yield batch
                batch = []
                n_free_slots = max_nodes
            node_slots = np.full(n_nodes, NO_SLOT, np.uint32)
            node_slots[nodes["id"][is_splittable]] = np.flatnonzero(is_splittable)
            batch.append(NodeRange(tree, start, start + len(nodes), node_slots))
            n_free_slots -= len(nodes)
    if batch:
        yield batch


class ValuePartitionTable(NamedTuple):
    """One level of one tree.

    Rows are partitioned by their values first, and the remaining ones by default.
    """

    features: Array  # int32, by node id; -1 for nodes that do not split
    split_indices: Array  # int32, by node id
    default_children: Array  # uint32, by node id; a node that does not split maps to itself
    splits: Array  # SPLIT[splits]
    right_categories: Array  # int32[splits, max_right_categories]


def build_value_partition_tables(applied: AppliedSplits) -> dict[int, ValuePartitionTable]:
    """Return a table for each tree that has a split."""
    tables = {}
    for tree in np.unique(applied.nodes["tree"]).tolist():
        selected = applied.select_splits(applied.nodes["tree"] == tree)
        n_nodes = int(applied.n_nodes[tree])
        node_ids = selected.nodes["id"]
        features, split_indices = np.full((2, n_nodes), -1, np.int32)
        features[node_ids] = selected.splits["feature"]
        split_indices[node_ids] = np.arange(len(node_ids))
        default_children = np.arange(n_nodes, dtype=np.uint32)
        default_children[node_ids] = selected.left_ids + ~selected.splits["default_left"]
        tables[tree] = ValuePartitionTable(
            features, split_indices, default_children, selected.splits, selected.right_categories
        )
    return tables


@inline
def partition_row(table: ValuePartitionTable, feature: int, value: float, nodes: Array, row: int) -> None:
    """Set `nodes[row]` to the child for `value`, if the row's node splits on `feature`."""
    node = nodes[row]
    if table.features[node] == feature:
        split_index = uint64(table.split_indices[node])
        split = table.splits[split_index]
        goes_right = (split.n_right_categories == 0) & (value >= split.threshold)
        for index in range(split.n_right_categories):
            goes_right |= table.right_categories[split_index, index] == value
        left = table.default_children[node] - (not split.default_left)
        nodes[row] = left + goes_right


@kernel
def partition_by_stripe(
    table: ValuePartitionTable, stripe: Stripe, features: Array, first_row: int, nodes: Array
) -> None:
    """Update `nodes`, which starts at `first_row` of the block, for the rows that have an entry.

    `features` has each column's feature index. Columns with a negative one are skipped.
    """
    for column, feature in enumerate(features):
        if feature >= 0:
            for run in range(uint64(stripe.run_starts[column]), uint64(stripe.run_starts[column + 1])):
                for entry in range(uint64(stripe.entry_starts[run]), uint64(stripe.entry_starts[run + 1])):
                    row = uint64(stripe.rows[entry] - first_row)
                    if row < uint64(len(nodes)):
                        partition_row(table, feature, stripe.values[run], nodes, row)


@kernel
def partition_by_default(default_children: Array, nodes: Array, out: Array) -> None:
    """Copy `nodes` to `out`, moving the rows that are still at a split node to its default child."""
    for row in range(uint64(len(nodes))):
        out[row] = default_children[nodes[row]]
