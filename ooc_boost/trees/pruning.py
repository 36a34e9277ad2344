"""Removing splits from a grown tree."""

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.model.tree import Tree


def prune_by_gain(tree: Tree, is_split: Array, gamma: float) -> Array:
    """Return the mask `is_split` without each split whose gain is below `gamma`, unless one below it remains.

    XGBoost's `exact` method applies `gamma` in this way.
    """
    is_split = is_split.copy()
    for node in np.flatnonzero(is_split & (tree.gain < gamma))[::-1].tolist():
        is_split[node] = is_split[tree.left[node]] or is_split[tree.left[node] + 1]
    return is_split


def prune_tree(tree: Tree, is_split: Array) -> tuple[Tree, Array]:
    """Keep only the splits in the mask `is_split`, which must include the ancestors of each.

    Also return, for each original node, the new id of that node or of the leaf that replaces it.
    """
    left = np.where(is_split, tree.left, -1).tolist()
    replacements = list(range(len(left)))
    for node, child in enumerate(tree.left.tolist()):
        if child >= 0 and left[node] < 0:
            replacements[child] = replacements[child + 1] = replacements[node]
    is_kept = np.equal(replacements, range(len(left)))
    new_ids = np.cumsum(is_kept, dtype=np.int32) - 1

    def compact_split_field(values: Array, leaf_value: int = 0) -> Array:
        return np.asarray(np.where(is_split, values, values.dtype.type(leaf_value))[is_kept])

    pruned = Tree(
        output=tree.output,
        left=compact_split_field(new_ids[left], -1),
        feature_id=compact_split_field(tree.feature_id),
        threshold=compact_split_field(tree.threshold),
        default_left=compact_split_field(tree.default_left),
        value=tree.value[is_kept],
        gain=compact_split_field(tree.gain),
        cover=tree.cover[is_kept],
        categories={int(new_ids[node]): codes for node, codes in tree.categories.items() if is_split[node]},
    )
    return pruned, new_ids[replacements]
