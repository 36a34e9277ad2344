"""The splits of trees in depth-first order, with the cover ratios that SHAP values are defined by."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array, inline, kernel
from ooc_boost.model import Tree
from ooc_boost.model.inference.category_sets import CategorySets, build_category_sets

# The root is at level 1. Level 0 is a virtual split whose left child is the root, and where all rows go left.
SPLIT = np.dtype(
    [
        ("threshold", np.float64),
        ("feature", np.int32),  # an index into the model's used features
        ("node", np.int32),  # in `CategorySets`
        ("level", np.int32),
        ("previous_level", np.int32),  # of the nearest ancestor that splits the same feature, or 0
        ("previous_fraction", np.float32),  # the product of the cover ratios of all such ancestors
        ("left_ratio", np.float32),  # the left child's cover, divided by that of the split
        ("right_ratio", np.float32),
        ("left_value", np.float32),  # 0 unless the left child is a leaf
        ("right_value", np.float32),
        ("is_right_child", np.bool_),
        ("is_right_of_previous", np.bool_),  # whether it is in the right subtree of `previous_level`
        ("default_left", np.bool_),
        ("is_categorical", np.bool_),
    ],
    align=True,
)
TREE = np.dtype(
    [
        ("root", np.int64),  # in the concatenated nodes
        ("output", np.int64),
        ("first_split", np.int64),
        ("split_count", np.int64),
        ("depth", np.int64),
        ("path_feature_count", np.int64),  # the maximum number of distinct features on a path
        ("first_point", np.int64),
        ("point_count", np.int64),
        ("expected_value", np.float64),  # the mean of the leaves, weighted by cover
        ("max_leaf_magnitude", np.float64),
    ]
)
_PATH_STEP = np.dtype([("split", np.int64), ("feature_count", np.int64), ("cover_fraction", np.float64)])


class SplitLayout(NamedTuple):
    """Consecutive trees, as the kernel reads them."""

    trees: Array  # TREE
    splits: Array  # SPLIT
    sets: CategorySets
    points: Array  # float64[n, 2]: the quadrature points of all trees, and their weights

    @property
    def byte_count(self) -> int:
        return sum(array.nbytes for array in (self.trees, self.splits, *self.sets, self.points))


class _Nodes(NamedTuple):
    """The concatenated node arrays of trees."""

    left: Array
    threshold: Array
    default_left: Array
    value: Array
    cover: Array
    feature: Array
    is_categorical: Array


def build_split_layout(trees: Sequence[Tree], feature_ids: Array) -> SplitLayout:
    """Return the layout of `trees`, which is not empty. `feature_ids` is ascending, and has all they use."""

    def concatenate(name: str, dtype: Any) -> Array:
        return np.concatenate([getattr(tree, name) for tree in trees], dtype=dtype)

    sizes = np.array([len(tree.left) for tree in trees])
    table = np.zeros(len(trees), TREE)
    table["root"] = sizes.cumsum() - sizes
    table["output"] = [tree.output for tree in trees]
    node_feature_ids = concatenate("feature_id", np.uint64)
    nodes = _Nodes(
        concatenate("left", np.int32),
        concatenate("threshold", np.float64),
        concatenate("default_left", np.bool_),
        concatenate("value", np.float32),
        concatenate("cover", np.float32),
        feature_ids.searchsorted(node_feature_ids),
        np.zeros(sizes.sum(), np.bool_),
    )
    for tree, root in zip(trees, table["root"].tolist(), strict=True):
        if tree.categories:
            nodes.is_categorical[root:][list(tree.categories)] = True
    if not np.isin(node_feature_ids[nodes.left >= 0], feature_ids).all():
        raise InputError("The model changed while it was being read. Run the command again.")
    splits = np.zeros(np.count_nonzero(nodes.left >= 0), SPLIT)
    path, stack = np.zeros(len(splits) + 1, _PATH_STEP), np.zeros((len(splits) + 2, 3), np.int64)
    if not _order_splits(nodes, table, splits, np.zeros(len(feature_ids), np.int64), path, stack):
        raise InputError("A tree of the model is damaged: a node has more than one parent.")
    table["point_count"] = list(map(_choose_point_count, table["path_feature_count"].tolist()))
    point_counts = np.unique(table["point_count"])
    table["first_point"] = (point_counts.cumsum() - point_counts)[
        point_counts.searchsorted(table["point_count"])
    ]
    points = np.concatenate(list(map(_compute_quadrature_rule, point_counts.tolist())))
    return SplitLayout(table, splits, build_category_sets(trees), points)


def _choose_point_count(feature_count: int) -> int:
    """Return the size of the quadrature rule for paths with up to `feature_count` distinct features.

    The integrand has the degree `feature_count` - 1, so half as many points are exact. On long paths, the
    error with n points falls as exp(-4 n^2 / `feature_count`), and is below float32's rounding much earlier.
    """
    return max(1, min((feature_count + 1) // 2, math.ceil(2.5 * math.sqrt(feature_count))))


@cache
def _compute_quadrature_rule(point_count: int) -> Array:
    """Return float64[point_count, 2]: the Gauss-Legendre points on [0, 1], and their weights."""
    points, weights = np.polynomial.legendre.leggauss(point_count)
    return np.column_stack([(points + 1) / 2, weights / 2])


@inline
def _compute_cover_ratio(child_cover: float, parent_cover: float) -> float:
    if 0 < parent_cover < np.inf and child_cover >= 0:
        return min(child_cover / parent_cover, 1.0)
    return 0.5


@inline
def _get_ratio(split: Any, is_right: bool) -> Any:
    return split.right_ratio if is_right else split.left_ratio


@inline
def _copy_node(nodes: _Nodes, root: int, node: int, split: Any) -> None:
    left = root + nodes.left[node]
    split.node = node
    split.feature = nodes.feature[node]
    split.threshold = nodes.threshold[node]
    split.default_left = nodes.default_left[node]
    split.is_categorical = nodes.is_categorical[node]
    split.left_ratio = _compute_cover_ratio(nodes.cover[left], nodes.cover[node])
    split.right_ratio = _compute_cover_ratio(nodes.cover[left + 1], nodes.cover[node])
    split.left_value = nodes.value[left] if nodes.left[left] < 0 else 0
    split.right_value = nodes.value[left + 1] if nodes.left[left + 1] < 0 else 0


@inline
def _link_to_ancestors(splits: Array, path: Array, split: Any, previous_level: int) -> None:
    """Complete `split` and its step of `path`, given the steps of its ancestors."""
    level = split.level
    step = path[level]
    step.feature_count = path[level - 1].feature_count + (previous_level == 0)
    step.cover_fraction = 1.0
    if level > 1:
        parent = path[level - 1]
        step.cover_fraction = parent.cover_fraction * _get_ratio(splits[parent.split], split.is_right_child)
    split.previous_level = previous_level
    split.previous_fraction = 1.0
    if previous_level:
        previous = splits[path[previous_level].split]
        split.is_right_of_previous = splits[path[previous_level + 1].split].is_right_child
        split.previous_fraction = previous.previous_fraction * _get_ratio(
            previous, split.is_right_of_previous
        )


@kernel
def _order_splits(
    nodes: _Nodes, trees: Array, splits: Array, last_levels: Array, path: Array, stack: Array
) -> bool:
    """Fill `splits`, and the fields of `trees` that follow from them. Return False if they do not fit.

    The other arrays are zeroed scratch space. `last_levels` has each feature's deepest level on the path.
    """
    split_count = depth = 0
    for tree_index in range(len(trees)):
        tree = trees[tree_index]
        tree.first_split = split_count
        stack[0, 0], stack[0, 1], stack[0, 2] = tree.root, 1, 0
        stack_size = 1
        if nodes.left[tree.root] < 0:
            tree.expected_value = nodes.value[tree.root]
            stack_size = 0
        while stack_size:
            if split_count == len(splits):
                return False
            stack_size -= 1
            node, level = stack[stack_size, 0], stack[stack_size, 1]
            while depth >= level:
                finished = splits[path[depth].split]
                last_levels[finished.feature] = finished.previous_level
                depth -= 1
            depth = level
            path[level].split = split_count
            split = splits[split_count]
            split_count += 1
            split.level = level
            split.is_right_child = stack[stack_size, 2] != 0
            _copy_node(nodes, tree.root, node, split)
            _link_to_ancestors(splits, path, split, last_levels[split.feature])
            last_levels[split.feature] = level
            tree.depth = max(tree.depth, level)
            tree.path_feature_count = max(tree.path_feature_count, path[level].feature_count)
            tree.max_leaf_magnitude = max(
                tree.max_leaf_magnitude, abs(split.left_value), abs(split.right_value)
            )
            tree.expected_value += path[level].cover_fraction * (
                np.float64(split.left_ratio) * split.left_value
                + np.float64(split.right_ratio) * split.right_value
            )
            for side in range(1, -1, -1):
                child = tree.root + nodes.left[node] + side
                if nodes.left[child] >= 0:
                    stack[stack_size, 0], stack[stack_size, 1], stack[stack_size, 2] = child, level + 1, side
                    stack_size += 1
        tree.split_count = split_count - tree.first_split
    return True
