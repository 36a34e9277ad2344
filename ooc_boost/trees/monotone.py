"""Restoring monotone constraints on leaf values that were refitted after the tree was grown."""

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.model.tree import Tree


def enforce_monotone_leaves(tree: Tree, values: Array, directions: Array) -> Array:
    """Return `values`, by node, with the leaves on the two sides of each constrained split in order.

    `directions` has 1, -1 or 0 for each node. From the root down, both sides are clipped at a common bound.
    Clipping keeps a subtree's leaves within their range, so it never breaks the order at a split above.
    """
    left = tree.left.tolist()
    leaf_counts = [1] * len(left)
    first_leaves = [0] * len(left)
    splits = tree.splits.tolist()
    for node in reversed(splits):
        leaf_counts[node] = leaf_counts[left[node]] + leaf_counts[left[node] + 1]
    for node in splits:
        first_leaves[left[node]] = first_leaves[node]
        first_leaves[left[node] + 1] = first_leaves[node] + leaf_counts[left[node]]
    leaves = np.flatnonzero(tree.left < 0)
    leaves = leaves[np.argsort(np.array(first_leaves)[leaves])]  # Each subtree's leaves are now consecutive.
    leaf_values = values[leaves]
    weights = tree.cover[leaves].astype(np.float64)
    for node in np.flatnonzero(directions * (tree.left >= 0)).tolist():
        start, middle = first_leaves[node], first_leaves[left[node] + 1]
        lower, upper = slice(start, middle), slice(middle, start + leaf_counts[node])
        if directions[node] < 0:
            lower, upper = upper, lower
        if leaf_values[lower].max() > leaf_values[upper].min():
            bound = _find_bound(leaf_values[lower], weights[lower], leaf_values[upper], weights[upper])
            leaf_values[lower] = np.minimum(leaf_values[lower], bound)
            leaf_values[upper] = np.maximum(leaf_values[upper], bound)
    result = values.copy()
    result[leaves] = leaf_values
    return result


def _find_bound(lower: Array, lower_weights: Array, upper: Array, upper_weights: Array) -> Array:
    """Return the bound whose clipping changes the values least, in weighted absolute difference."""
    values = np.concatenate([lower, upper])
    weights = np.concatenate([lower_weights, upper_weights])
    order = values.argsort(kind="stable")
    # The slope of that difference starts at minus the lower side's weight, and each value adds its weight.
    index = weights[order].cumsum().searchsorted(lower_weights.sum())
    bound: Array = values[order[min(index, len(order) - 1)]]
    return bound
