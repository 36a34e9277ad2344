"""The memory layout of trees for branch-free traversal.

Feature values become order-preserving 32-bit *keys*. A *tile* holds the keys of a few rows in column-major
order, and each of its columns is a *lane*. A feature has up to two lanes, which differ only in the key of a
missing value: MIN_KEY for the splits that send it left, and MAX_KEY for those that send it right. Every
numeric step is therefore `node = child + (key > max_left_key)`, and a leaf is its own child.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT
from ooc_boost.errors import InputError
from ooc_boost.kernels.binding import bind_kernel
from ooc_boost.kernels.jit import Array, inline, kernel
from ooc_boost.model.inference.category_sets import (
    CategorySets,
    build_category_sets,
    count_chunks,
    has_high_keys,
)
from ooc_boost.model.thresholds import narrow_thresholds, to_float32
from ooc_boost.model.tree import Tree, find_used_feature_ids

MIN_KEY = 0
MAX_KEY = 2**32 - 1
# The `max_left_key` of a categorical split: of the keys outside its set, only a missing one can go right.
CATEGORICAL_MAX_LEFT_KEY = MAX_KEY - 1

# How a feature's values become keys: by their float32 bits; by their rank among thresholds, some of which
# float32 cannot hold; or as the category's code + 1, with the least key for an unknown one.
NUMBER, RANK, CATEGORY = range(3)

# Columns of `Forest.trees`. The first N_VECTORIZED nodes are applied to all rows at once, with SIMD.
# After that, N_STEPS steps take every row to its leaf. From the root it takes DEPTH steps.
ROOT, DEPTH, N_VECTORIZED, N_STEPS, OUTPUT, HAS_SETS = range(6)
# Columns of `FeatureTable.table`. The last two delimit the feature's range of `FeatureTable.thresholds`.
KIND, LEFT_LANE, RIGHT_LANE, THRESHOLDS_START, THRESHOLDS_STOP = range(5)

_BATCH_NODES = 1 << 16
_TILE_BYTES = 1 << 20
_MAX_TILE_ROWS = 256
_VECTORIZED_SPLITS_PER_STEP = 10  # about as costly as one step of every row
_VECTORIZED_SPLITS_PER_SET_STEP = 28  # the same in a tree with categorical splits
_VECTORIZED_SPLITS_PER_CHUNK = 2


class FeatureTable(NamedTuple):
    """The features that the splits use, and how each is converted to keys."""

    ids: Array  # uint64[n_features], ascending
    table: Array  # int64[n_features, 5]
    thresholds: Array  # float64, ascending for each feature


class NodeArrays(NamedTuple):
    """The nodes of all trees. `value` is float32, and the other arrays are uint32."""

    lane: Array  # the offset in a tile of the lane that the node tests
    max_left_key: Array  # the maximum key that goes left
    child: Array
    value: Array


class Forest(NamedTuple):
    """The arguments of the traversal kernel that describe the trees."""

    nodes: NodeArrays
    trees: Array  # int64[n_trees, 6]
    sets: CategorySets


class _TreeBatch(NamedTuple):
    """Consecutive trees with concatenated node arrays, which amortizes numpy's overhead per call."""

    left: Array
    value: Array
    splits: Array
    # For each split:
    feature: Array  # an index into `FeatureTable.ids`
    threshold: Array
    default_right: Array
    is_categorical: Array


class ForestLayout:
    """The `forest` and `features` of a sequence of trees, and the dimensions of their tiles."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        ids = find_used_feature_ids(trees)
        table, has_lane = self._classify_features(trees, ids)
        # Lane 0 receives the keys that no split reads.
        self.n_lanes = 1 + int(has_lane.sum())
        self.tile_rows = int(np.clip(_TILE_BYTES // (4 * self.n_lanes), 1, _MAX_TILE_ROWS))
        if self.tile_rows > 8:
            self.tile_rows -= self.tile_rows % 8
        # Lanes that start a power of two apart would compete for the same few cache sets.
        self.lane_length = self.tile_rows + (16 if self.tile_rows % 32 == 0 else 0)
        lanes = has_lane.cumsum().reshape(-1, 2) * has_lane
        table[:, LEFT_LANE : RIGHT_LANE + 1] = lanes * self.lane_length
        self.features = FeatureTable(ids, table, _collect_ranked_thresholds(trees, ids, table))
        self.forest = _build_forest(trees, self.features)

    @staticmethod
    def _classify_features(trees: Sequence[Tree], ids: Array) -> tuple[Array, Array]:
        """Return the feature table with its KIND column set, and bool[n_features, 2]: the lanes in use."""
        has_lane, has_split = np.zeros((2, len(ids), 2), bool)
        table = np.zeros((len(ids), 5), np.int64)
        for batch in _iter_tree_batches(trees, ids):
            has_lane[batch.feature, batch.default_right] = True
            has_split[batch.feature, batch.is_categorical.view(np.uint8)] = True
            is_large = np.abs(batch.threshold) >= FLOAT32_EXACT_LIMIT
            table[batch.feature[is_large & (to_float32(batch.threshold) != batch.threshold)], KIND] = RANK
        if len(mixed := ids[has_split.all(axis=1)]):
            raise InputError(f"The model splits feature {mixed[0]} both as a number and as a category.")
        table[has_split[:, 1], KIND] = CATEGORY
        return table, has_lane


def _iter_tree_batches(trees: Sequence[Tree], ids: Array) -> Iterator[_TreeBatch]:
    first = 0
    n_nodes = 0
    for stop, tree in enumerate(trees, 1):
        n_nodes += len(tree.left)
        if n_nodes >= _BATCH_NODES or stop == len(trees):
            yield _concatenate_trees(trees[first:stop], ids)
            first = stop
            n_nodes = 0


def _concatenate_trees(trees: Sequence[Tree], ids: Array) -> _TreeBatch:
    left, value, feature_id, threshold, default_left = (
        np.concatenate([getattr(tree, name) for tree in trees])
        for name in ("left", "value", "feature_id", "threshold", "default_left")
    )
    is_categorical = np.zeros(len(left), bool)
    root = 0
    for tree in trees:
        if tree.categories:
            is_categorical[root:][list(tree.categories)] = True
        root += len(tree.left)
    splits = np.flatnonzero(left >= 0)
    feature = ids.searchsorted(feature_id[splits])
    default_right = np.logical_not(default_left[splits]).view(np.uint8)
    return _TreeBatch(left, value, splits, feature, threshold[splits], default_right, is_categorical[splits])


def _collect_ranked_thresholds(trees: Sequence[Tree], ids: Array, table: Array) -> Array:
    """Return the distinct thresholds of each RANK feature, concatenated.

    Their offsets are written to `table`.
    """
    is_ranked = table[:, KIND] == RANK
    if not is_ranked.any():
        return np.empty(0)
    batch_pairs = [
        _pack_split_pairs(batch)[is_ranked[batch.feature]] for batch in _iter_tree_batches(trees, ids)
    ]
    pairs = np.unique(np.concatenate(batch_pairs))
    bounds = pairs.real.searchsorted(np.arange(len(ids) + 1))
    table[:, THRESHOLDS_START], table[:, THRESHOLDS_STOP] = bounds[:-1], bounds[1:]
    return pairs.imag.copy()


def _pack_split_pairs(batch: _TreeBatch) -> Array:
    """Return (feature, threshold) as complex numbers, which numpy sorts and searches lexicographically."""
    pairs = batch.feature.astype(np.complex128)
    pairs.imag = batch.threshold
    return pairs


def _compute_max_left_keys(batch: _TreeBatch, features: FeatureTable) -> Array:
    # `order_key` on an array, since only kernels can call that function.
    bits = (narrow_thresholds(batch.threshold) + np.float32(0)).view(np.int32)  # adding 0 turns -0 into 0
    keys: Array = (bits ^ (bits >> 31 | np.int32(-(2**31)))).view(np.uint32) - np.uint32(1)
    if len(features.thresholds):
        kinds, starts, stops = features.table[:, [KIND, THRESHOLDS_START, THRESHOLDS_STOP]].T
        all_pairs = np.repeat(np.arange(len(kinds)), stops - starts).astype(np.complex128)
        all_pairs.imag = features.thresholds
        is_ranked = kinds[batch.feature] == RANK
        keys[is_ranked] = (
            all_pairs.searchsorted(_pack_split_pairs(batch)[is_ranked]) - starts[batch.feature[is_ranked]]
        )
    keys[batch.is_categorical] = CATEGORICAL_MAX_LEFT_KEY
    return keys


def _build_forest(trees: Sequence[Tree], features: FeatureTable) -> Forest:
    table = np.zeros((len(trees), 6), np.int64)
    sizes = np.array([len(tree.left) for tree in trees], np.int64)
    table[:, ROOT] = sizes.cumsum() - sizes
    table[:, OUTPUT] = [tree.output for tree in trees]
    table[:, HAS_SETS] = [bool(tree.categories) for tree in trees]
    lane, max_left_key, child = np.zeros((3, sizes.sum()), np.uint32)
    max_left_key[:] = MAX_KEY
    nodes = NodeArrays(lane, max_left_key, child, np.empty(len(child), np.float32))
    start = 0
    for batch in _iter_tree_batches(trees, features.ids):
        splits = start + batch.splits
        stop = start + len(batch.left)
        lane[splits] = features.table[batch.feature, LEFT_LANE + batch.default_right]
        max_left_key[splits] = _compute_max_left_keys(batch, features)
        child[start:stop] = batch.left
        nodes.value[start:stop] = batch.value
        start = stop
    forest = Forest(nodes, table, build_category_sets(trees))
    if not bind_kernel(_link_trees, forest, np.zeros(sizes.max(initial=0), np.int64))():
        raise InputError("A tree of the model is damaged: its children do not follow their parents.")
    return forest


@inline
def _plan_traversal(forest: Forest, tree: int, heights: Array) -> tuple[int, int]:
    """Return the cheapest number of nodes to vectorize, and the steps that remain. Overwrites `heights`."""
    for node in range(len(heights) - 2, -1, -1):
        heights[node] = max(heights[node], heights[node + 1])
    root = forest.trees[tree, ROOT]
    step_cost = (
        _VECTORIZED_SPLITS_PER_SET_STEP if forest.trees[tree, HAS_SETS] else _VECTORIZED_SPLITS_PER_STEP
    )
    best_node_count = best_split_count = split_count = 0
    for node in range(len(heights) - 1):
        max_left_key = forest.nodes.max_left_key[root + node]
        if max_left_key != CATEGORICAL_MAX_LEFT_KEY:
            split_count += max_left_key != MAX_KEY
        elif has_high_keys(forest.sets, root + node, root + node + 1):
            break  # Searching for high keys is not vectorized.
        else:
            split_count += _VECTORIZED_SPLITS_PER_CHUNK * count_chunks(forest.sets, root + node)
        if split_count - best_split_count < (heights[best_node_count] - heights[node + 1]) * step_cost:
            best_node_count = node + 1
            best_split_count = split_count
    return best_node_count, heights[best_node_count]


@kernel
def _link_trees(forest: Forest, heights: Array) -> bool:
    """Rebase `nodes.child` to forest indices, and fill in DEPTH, N_VECTORIZED and N_STEPS of `trees`.

    `heights` is int64 scratch space for the largest tree. Returns False if a tree is empty or a child index
    is invalid.
    """
    nodes, trees = forest.nodes, forest.trees
    for tree in range(len(trees)):
        root = trees[tree, ROOT]
        n_nodes = (trees[tree + 1, ROOT] if tree + 1 < len(trees) else len(nodes.child)) - root
        if n_nodes == 0:
            return False
        for node in range(n_nodes - 1, -1, -1):
            child = np.int64(np.int32(nodes.child[root + node]))
            if child < 0:
                nodes.child[root + node] = root + node
                heights[node] = 0
            elif node < child < n_nodes - 1:
                nodes.child[root + node] = root + child
                heights[node] = 1 + max(heights[child], heights[child + 1])
            else:
                return False
        trees[tree, DEPTH] = heights[0]
        trees[tree, N_VECTORIZED], trees[tree, N_STEPS] = _plan_traversal(forest, tree, heights[:n_nodes])
    return True
