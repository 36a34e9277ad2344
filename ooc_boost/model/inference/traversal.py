"""Traversal of every tree by the rows of a tile. `layout` describes the arrays."""

from typing import Any

import numpy as np

from ooc_boost.kernels.jit import Array, inline, subroutine
from ooc_boost.model.inference.category_sets import get_category_bit, has_high_keys, is_right_category
from ooc_boost.model.inference.layout import (
    CATEGORICAL_MAX_LEFT_KEY,
    DEPTH,
    HAS_SETS,
    MAX_KEY,
    N_STEPS,
    N_VECTORIZED,
    OUTPUT,
    ROOT,
    Forest,
    NodeArrays,
)
from ooc_boost.model.inference.vector_sets import apply_set_to_all_rows

# Few trees are so unbalanced that an earlier test for finished rows is faster.
_STEPS_BEFORE_EXIT_TEST = 8


@inline
def _select_child(nodes: NodeArrays, keys: Array, row: int, node: Any) -> Any:
    key = keys[np.uint64(nodes.lane[node]) + np.uint64(row)]
    return np.uint32(nodes.child[node] + np.uint32(key > nodes.max_left_key[node]))


@inline
def _advance_node(forest: Forest, keys: Array, row: int, node: Any, has_bitsets: bool) -> Any:
    child = _select_child(forest.nodes, keys, row, node)
    if has_bitsets:
        key = keys[np.uint64(forest.nodes.lane[node]) + np.uint64(row)]
        child = np.uint32(child + get_category_bit(forest.sets, node, key))
    return child


@inline
def _apply_split_to_all_rows(forest: Forest, node: Any, tile: Array, row_nodes: Array) -> None:
    """Move the rows that are at `node` to its children. This loop is vectorized."""
    nodes = forest.nodes
    keys = tile[nodes.lane[node] :]
    max_left_key = nodes.max_left_key[node]
    child = nodes.child[node]
    if max_left_key == CATEGORICAL_MAX_LEFT_KEY:
        apply_set_to_all_rows(forest.sets, node, child, keys, row_nodes)
    elif max_left_key != MAX_KEY:
        for row in range(len(row_nodes)):
            # Arithmetic, since a conditional store is slow on some processors.
            distance = np.uint32(child - node + np.uint32(keys[row] > max_left_key))
            row_nodes[row] += distance * np.uint32(row_nodes[row] == node)


@inline
def _advance_eight_rows(
    forest: Forest, keys: Array, n_steps: int, row_nodes: Array, has_bitsets: bool
) -> None:
    """Advance eight rows in an interleaved order, which hides the latency of their loads."""
    current = (
        row_nodes[0],
        row_nodes[1],
        row_nodes[2],
        row_nodes[3],
        row_nodes[4],
        row_nodes[5],
        row_nodes[6],
        row_nodes[7],
    )
    for step in range(n_steps):
        previous = current
        current = (
            _advance_node(forest, keys, 0, current[0], has_bitsets),
            _advance_node(forest, keys, 1, current[1], has_bitsets),
            _advance_node(forest, keys, 2, current[2], has_bitsets),
            _advance_node(forest, keys, 3, current[3], has_bitsets),
            _advance_node(forest, keys, 4, current[4], has_bitsets),
            _advance_node(forest, keys, 5, current[5], has_bitsets),
            _advance_node(forest, keys, 6, current[6], has_bitsets),
            _advance_node(forest, keys, 7, current[7], has_bitsets),
        )
        if step >= _STEPS_BEFORE_EXIT_TEST and current == previous:
            break
    (
        row_nodes[0],
        row_nodes[1],
        row_nodes[2],
        row_nodes[3],
        row_nodes[4],
        row_nodes[5],
        row_nodes[6],
        row_nodes[7],
    ) = current


@inline
def _advance_row(nodes: NodeArrays, keys: Array, row: int, n_steps: int, node: Any) -> Any:
    for step in range(n_steps):
        node = _select_child(nodes, keys, row, node)
        if step >= _STEPS_BEFORE_EXIT_TEST and nodes.child[node] == node:
            break
    return node


@inline
def _advance_categorical_rows(forest: Forest, tile: Array, n_steps: int, row_nodes: Array) -> None:
    for _ in range(n_steps):
        moved = False
        for row in range(len(row_nodes)):
            node = row_nodes[row]
            key = tile[np.uint64(forest.nodes.lane[node]) + np.uint64(row)]
            row_nodes[row] = _select_child(forest.nodes, tile, row, node) + is_right_category(
                forest.sets, node, key
            )
            moved |= row_nodes[row] != node
        if not moved:
            break


@subroutine
def traverse_trees(
    forest: Forest, tile: Array, first_row: int, row_nodes: Array, margin: Array, leaves: Array
) -> None:
    """Add to `margin`, or fill `leaves` if it has rows, from `first_row` on.

    `row_nodes` is uint32 scratch space whose length is the row count. From eight rows on, its buffer and
    the lanes of `tile` must extend to a multiple of eight rows.
    """
    nodes = forest.nodes
    trees = forest.trees
    n_rows = len(row_nodes)
    n_interleaved = n_rows - n_rows % 8
    for tree in range(len(trees)):
        root = trees[tree, ROOT]
        n_steps = trees[tree, N_STEPS if n_interleaved else DEPTH]
        for row in range(n_rows):
            row_nodes[row] = root
        for node in range(root, root + trees[tree, N_VECTORIZED] if n_interleaved else root):
            _apply_split_to_all_rows(forest, np.uint32(node), tile, row_nodes)
        if trees[tree, HAS_SETS]:
            stop = trees[tree + 1, ROOT] if tree + 1 < len(trees) else len(nodes.child)
            n_advanced = 0 if not n_steps or has_high_keys(forest.sets, root, stop) else n_interleaved
            for row in range(0, n_advanced, 8):
                _advance_eight_rows(
                    forest, tile[np.uint64(row) :], n_steps, row_nodes[np.uint64(row) :], True
                )
            _advance_categorical_rows(forest, tile[n_advanced:], n_steps, row_nodes[n_advanced:])
        elif n_steps:
            for row in range(0, n_interleaved, 8):
                _advance_eight_rows(
                    forest, tile[np.uint64(row) :], n_steps, row_nodes[np.uint64(row) :], False
                )
            for row in range(n_interleaved, n_rows):
                row_nodes[row] = _advance_row(nodes, tile, row, n_steps, row_nodes[row])
        if len(leaves):
            for row in range(n_rows):
                leaves[first_row + row, tree] = row_nodes[row] - root
        else:
            sums = margin[trees[tree, OUTPUT], first_row:]
            for row in range(n_rows):
                sums[row] += nodes.value[row_nodes[row]]
