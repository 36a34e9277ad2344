"""Conversion of the decoded fields of one tree to a `Tree`, with validation that it is safe to traverse."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.model.thresholds import to_float32
from ooc_boost.model.tree import Tree
from ooc_boost.model.xgboost_format import dialect
from ooc_boost.model.xgboost_format.document import UnsupportedModelError, require, to_integers


def parse_tree(fields: Mapping[str, Any], output: int) -> Tree:
    """Return the tree as stored. The caller restores its original feature ids and exact thresholds."""
    if int(fields["tree_param"]["size_leaf_vector"]) > 1:
        raise UnsupportedModelError(
            "its leaves are vectors. Train it with multi_strategy='one_output_per_tree'."
        )
    columns = [
        *(
            to_integers(fields[key])
            for key in ("left_children", "right_children", "split_indices", "default_left")
        ),
        *(
            to_float32(np.array(fields[key], np.float64))
            for key in ("split_conditions", "base_weights", "loss_changes", "sum_hessian")
        ),
    ]
    shape = (int(fields["tree_param"]["num_nodes"]),)
    require(all(column.shape == shape for column in columns), "a tree's lists differ in length")
    left, right, features, default_left, conditions, weights, gain, cover = columns
    _validate_child_indices(left, right)
    is_leaf = left < 0
    categories = _parse_categories(fields, is_leaf)
    is_numeric = np.ones(len(left), bool)
    is_numeric[list(categories)] = False
    require(not np.isnan(conditions[is_numeric]).any(), "a threshold or a leaf is not a number")
    require((features[~is_leaf] >= 0).all(), "a feature id is negative")
    return Tree(
        output=output,
        left=left.astype(np.int32),
        feature_id=np.where(is_leaf, 0, features).astype(np.uint64),
        threshold=np.where(is_leaf, 0, conditions).astype(np.float64),
        default_left=default_left != 0,
        value=np.where(is_leaf, conditions, weights),
        gain=gain,
        cover=cover,
        categories=categories,
    )


def _validate_child_indices(left: Array, right: Array) -> None:
    require(len(left), "a tree has no nodes")
    splits = np.flatnonzero(left != -1)
    children = left[splits]
    require(((children > splits) & (children < len(left) - 1)).all(), "a child index is out of range")
    require((right[splits] == children + 1).all(), "a right child does not follow its left sibling")
    n_parents = np.bincount(np.concatenate([[0], children, children + 1]), minlength=len(left))
    # Pruning leaves nodes without a parent behind, but never splits.
    require(n_parents.max() == 1 and n_parents[splits].all(), "a tree's nodes do not form a tree")


def _parse_categories(fields: Mapping[str, Any], is_leaf: Array) -> dict[int, Array]:
    split_types = fields.get("split_type", ())
    if not (split_types.any() if isinstance(split_types, np.ndarray) else any(split_types)):
        return {}
    codes, nodes, starts, sizes = (
        to_integers(fields[f"categories{suffix}"]) for suffix in ("", "_nodes", "_segments", "_sizes")
    )
    require(
        len(split_types) == len(is_leaf)
        and np.array_equal(nodes, np.flatnonzero(split_types))
        and ((sizes >= 0) & (sizes <= len(codes))).all()
        and np.array_equal(starts, sizes.cumsum() - sizes)
        and sizes.sum() == len(codes),
        "a tree's category lists do not match its nodes",
    )
    require(((codes >= 0) & (codes < dialect.CATEGORY_CODE_LIMIT)).all(), "a category code is out of range")
    # A stable sort takes linear time on codes that are in order already.
    offsets = np.repeat(nodes * dialect.CATEGORY_CODE_LIMIT, sizes)
    codes = (np.sort(offsets + codes, kind="stable") - offsets).astype(np.int32)
    return {
        node: codes[start : start + size]
        for node, start, size in np.column_stack([nodes, starts, sizes])[~is_leaf[nodes]].tolist()
    }
