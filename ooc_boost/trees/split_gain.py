"""The regularized second-order objective: a node's weight, its score, and the gain of a split."""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from ooc_boost.kernels.jit import Array, inline, kernel, subroutine

# `g` and `h` are sums of quantized gradients and hessians. Multiplying by the unit gives the real sum.
NODE = np.dtype(
    [
        ("g", "i8"),
        ("h", "i8"),
        ("g_unit", "f8"),
        ("h_unit", "f8"),
        ("min_weight", "f8"),  # the bounds from monotone constraints
        ("max_weight", "f8"),
        ("weight", "f8"),
        ("score", "f8"),
        ("tree", "i4"),
        ("id", "i4"),
        ("parent", "i4"),  # its index in the previous frontier
        ("is_splittable", "?"),  # whether its hessian suffices for two children
    ],
    align=True,
)
# Bins below `bin`, or values below `threshold`, go left. A categorical split has right categories instead.
SPLIT = np.dtype(
    [
        ("gain", "f8"),
        ("threshold", "f8"),
        ("left_g", "i8"),
        ("left_h", "i8"),
        ("feature", "i4"),  # the feature index; -1 if there is no split
        ("bin", "i4"),
        ("n_right_categories", "i4"),
        ("default_left", "?"),
        ("direction", "i1"),  # of the monotone constraint that applies
    ],
    align=True,
)
Record = Any  # one element of a structured array, such as NODE or SPLIT

UNCONSTRAINED = cast(int, np.int8(0))  # int8 like other directions, so `update_best_split` compiles once
_MIN_RELATIVE_GAIN = 1e-13  # A smaller gain, relative to the node's score, is rounding error.


class SplitParams(NamedTuple):
    """The parameters of split search, in a form that kernels accept."""

    reg_lambda: float
    reg_alpha: float
    max_step: float  # infinite if there is no limit
    min_child_weight: float
    min_gain: float
    absent_is_zero: bool
    max_cat_to_onehot: int
    max_right_categories: int


@inline
def _compute_weight(params: SplitParams, node: Record, g: float, h: float) -> float:
    """Return the optimal weight for these sums, within `max_step` and the bounds of `node`."""
    weight = 0.0
    if h > 0 and abs(g) > params.reg_alpha:
        weight = (math.copysign(params.reg_alpha, g) - g) / (h + params.reg_lambda)
    weight = min(max(weight, -params.max_step), params.max_step)
    return float(min(max(weight, node.min_weight), node.max_weight))


@inline
def _compute_score(params: SplitParams, g: float, h: float, weight: float) -> float:
    """Return twice the loss reduction of `weight`."""
    return -(2 * g + (h + params.reg_lambda) * weight) * weight - 2 * params.reg_alpha * abs(weight)


@inline
def get_score_threshold(node: Record, gain: float) -> float:
    """Return a lower bound on the children's total score in any split with at least this `gain`."""
    score = float(node.score + gain)
    return score - abs(score) * 1e-12


@inline
def can_improve_split(
    params: SplitParams, left_g: float, left_h: float, right_g: float, right_h: float, min_score: float
) -> bool:
    """Return False only for candidates that score below `min_score` or violate `min_child_weight`.

    The test needs no division. It ignores the L1 penalty and the weight bounds, which only lower scores.
    """
    left, right = left_h + params.reg_lambda, right_h + params.reg_lambda
    # Callers subtract rounded floats, so a child of exactly the minimum can appear to be below it.
    has_min_weight = min(left_h, right_h) >= params.min_child_weight * (1 - 1e-6)
    return has_min_weight & (left_g * left_g * right + right_g * right_g * left >= min_score * left * right)


@inline
def compute_split_gain(params: SplitParams, node: Record, direction: int, left_g: int, left_h: int) -> float:
    """Return the gain of a candidate, or -inf if it violates `min_child_weight` or `direction`."""
    g, h = left_g * node.g_unit, left_h * node.h_unit
    right_g, right_h = (node.g - left_g) * node.g_unit, (node.h - left_h) * node.h_unit
    if min(h, right_h) < params.min_child_weight or min(h, right_h) <= 0:
        return -math.inf
    left_weight = _compute_weight(params, node, g, h)
    right_weight = _compute_weight(params, node, right_g, right_h)
    if direction * (right_weight - left_weight) < 0:
        return -math.inf
    left_score = _compute_score(params, g, h, left_weight)
    return float(left_score + _compute_score(params, right_g, right_h, right_weight) - node.score)


@subroutine
def update_best_split(
    params: SplitParams, node: Record, best: Record, feature: int, direction: int, left_g: int, left_h: int
) -> bool:
    """Write a candidate to `best` and return True if it is better. The caller then sets where it splits.

    Ties go to the lower feature index, and then to the earlier candidate.
    """
    gain = compute_split_gain(params, node, direction, left_g, left_h)
    if not (gain > best.gain or (gain == best.gain and feature < best.feature)):
        return False
    best.gain = gain
    best.feature = feature
    best.direction = direction
    best.n_right_categories = 0
    best.left_g, best.left_h = left_g, left_h
    return True


@inline
def _evaluate_node(params: SplitParams, node: Record) -> None:
    g, h = node.g * node.g_unit, node.h * node.h_unit
    node.weight = _compute_weight(params, node, g, h)
    node.score = _compute_score(params, g, h, node.weight)
    node.is_splittable = h > 0 and h >= 2 * params.min_child_weight


@kernel
def evaluate_nodes(params: SplitParams, nodes: Array) -> None:
    """Set `weight`, `score` and `is_splittable` of each NODE from its sums."""
    for node_index in range(len(nodes)):
        _evaluate_node(params, nodes[node_index])


@kernel
def create_children(
    params: SplitParams, nodes: Array, splits: Array, parents: Array, n_nodes: Array, children: Array
) -> None:
    """Write two `children` for each node index in `parents`. Their ids come from `n_nodes`, which grows."""
    for pair, parent in enumerate(parents):
        node = nodes[parent]
        split = splits[parent]
        for side in range(2):
            children[2 * pair + side] = node
            child = children[2 * pair + side]
            child.g = node.g - split.left_g if side else split.left_g
            child.h = node.h - split.left_h if side else split.left_h
            child.id = n_nodes[node.tree] + side
            child.parent = parent
            _evaluate_node(params, child)
        n_nodes[node.tree] += 2
        left, right = children[2 * pair], children[2 * pair + 1]
        midpoint = (left.weight + right.weight) / 2
        if split.direction > 0:
            left.max_weight = right.min_weight = midpoint
        elif split.direction < 0:
            left.min_weight = right.max_weight = midpoint


class BestSplits(NamedTuple):
    """Each worker's best split so far at each node of a frontier."""

    splits: Array  # SPLIT[workers, nodes]
    right_categories: Array  # int32[workers, nodes, max_right_categories]

    @classmethod
    def allocate(cls, params: SplitParams, nodes: Array, n_workers: int) -> BestSplits:
        """Return entries without a split, whose gain is the minimum that a split must exceed."""
        splits = np.zeros((n_workers, len(nodes)), SPLIT)
        splits["gain"] = np.maximum(params.min_gain, _MIN_RELATIVE_GAIN * np.abs(nodes["score"]))
        splits["feature"] = -1
        return cls(splits, np.empty((n_workers, len(nodes), params.max_right_categories), np.int32))

    def get_worker_arrays(self, worker: int) -> tuple[Array, Array]:
        return self.splits[worker], self.right_categories[worker]


def reduce_best_splits(best: BestSplits) -> tuple[Array, Array]:
    """Return each node's best split over all workers, and its right categories.

    Ties go to the lower feature index, and then to the lower `bin`.
    """
    splits = best.splits
    workers = np.lexsort((splits["bin"], splits["feature"], -splits["gain"]), axis=0)[0]
    node_indices = np.arange(len(workers))
    return splits[workers, node_indices], best.right_categories[workers, node_indices]
