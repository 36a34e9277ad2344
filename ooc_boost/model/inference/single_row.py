"""Traversal of every tree by one row. Trees are interleaved here, as rows are in `traversal`."""

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT
from ooc_boost.kernels.jit import Array, inline, kernel
from ooc_boost.model.inference.category_sets import is_right_category
from ooc_boost.model.inference.layout import (
    DEPTH,
    HAS_SETS,
    LEFT_LANE,
    OUTPUT,
    RIGHT_LANE,
    ROOT,
    FeatureTable,
    Forest,
)
from ooc_boost.model.inference.tiles import compute_key, store_key

TREES_PER_GROUP = 32


@inline
def _advance_trees(forest: Forest, keys: Array, tree_nodes: Array, n_steps: int, has_sets: bool) -> None:
    nodes = forest.nodes
    for _ in range(n_steps):
        changed_bits = np.uint32(0)
        for index in range(len(tree_nodes)):
            node = tree_nodes[index]
            key = keys[nodes.lane[node]]
            child = np.uint32(nodes.child[node] + np.uint32(key > nodes.max_left_key[node]))
            if has_sets:
                child = np.uint32(child + np.uint32(is_right_category(forest.sets, node, key)))
            tree_nodes[index] = child
            changed_bits = np.uint32(changed_bits | (child ^ node))
        if not changed_bits:
            break


@kernel
def predict_row(
    forest: Forest,
    features: FeatureTable,
    values: Array,
    columns: Array,
    keys: Array,
    group_nodes: Array,
    margin: Array,
    leaves: Array,
) -> None:
    """Add to `margin`, float32[n_outputs], and fill `leaves`, int32[n_trees].

    `values[columns[feature]]` is a float64 that need not be canonical. `keys` is scratch space for a tile,
    and `group_nodes` for uint32[TREES_PER_GROUP].
    """
    for feature in range(len(columns)):
        value = values[columns[feature]]
        if abs(value) < FLOAT32_EXACT_LIMIT:
            value = np.float64(np.float32(value))
        left, right = keys[features.table[feature, LEFT_LANE] :], keys[features.table[feature, RIGHT_LANE] :]
        store_key(left, right, 0, np.isnan(value), compute_key(features, feature, value))
    trees = forest.trees
    for first_tree in range(0, len(trees), TREES_PER_GROUP):
        tree_nodes = group_nodes[: min(TREES_PER_GROUP, len(trees) - first_tree)]
        n_steps = has_sets = 0
        for index in range(len(tree_nodes)):
            tree = np.uint64(first_tree + index)
            tree_nodes[index] = trees[tree, ROOT]
            n_steps = max(n_steps, trees[tree, DEPTH])
            has_sets |= trees[tree, HAS_SETS]
        # With a constant argument, each call compiles to its own loop.
        if has_sets:
            _advance_trees(forest, keys, tree_nodes, n_steps, True)
        else:
            _advance_trees(forest, keys, tree_nodes, n_steps, False)
        for index in range(len(tree_nodes)):
            tree = np.uint64(first_tree + index)
            leaves[tree] = tree_nodes[index] - trees[tree, ROOT]
            margin[np.uint64(trees[tree, OUTPUT])] += forest.nodes.value[tree_nodes[index]]
