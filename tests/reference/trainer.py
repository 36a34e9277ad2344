"""A naive grower, which tries every candidate of every feature on the raw values of a node's rows."""

import math
from dataclasses import dataclass, field

import numpy as np

FLOAT32_MIN = float(np.finfo(np.float32).min)


@dataclass
class Node:
    rows: np.ndarray
    min_weight: float = -math.inf
    max_weight: float = math.inf
    path: frozenset = frozenset()
    weight: float = 0.0
    branches: tuple = ()  # from the root: 0 for left, 1 for right
    gain: float = 0.0
    feature: int = -1
    threshold: float = 0.0
    right_categories: list = field(default_factory=list)
    default_left: bool = False
    children: tuple = ()


@dataclass
class Candidate:
    goes_left: np.ndarray
    default_left: bool
    threshold: float = 0.0
    right_categories: list = field(default_factory=list)
    is_ordered: bool = True


def list_cut_candidates(values, cuts, absent_is_zero=False):
    """Return the candidates at `cuts`, in the order in which XGBoost's `hist` tries them."""
    is_missing = np.isnan(values)
    if absent_is_zero:
        return [Candidate(np.where(is_missing, 0, values) < cut, bool(cut > 0), cut) for cut in cuts[1:]]
    candidates = [Candidate(values < cut, False, cut) for cut in cuts[1:]]
    if is_missing.any():
        threshold = FLOAT32_MIN if cuts[0] >= FLOAT32_MIN else -math.inf
        candidates.append(Candidate(is_missing, True, threshold, is_ordered=False))
        candidates += [Candidate((values < cut) | is_missing, True, cut) for cut in cuts[:0:-1]]
    return candidates


@dataclass
class ReferenceGrower:
    """`gradients` is quantized, and `units` has the value of the integer 1. Categories are given as codes."""

    matrix: np.ndarray
    gradients: np.ndarray
    units: tuple
    params: object
    min_gain: float
    list_candidates: object  # (feature, values at the node, node) -> list of Candidate
    sample_features: object  # (branches, node id) -> the features in the node's column sample

    def sum_gradients(self, rows):
        g, h = self.gradients[rows].sum(axis=0, dtype=np.int64)
        return int(g) * self.units[0], int(h) * self.units[1]

    def compute_weight_and_score(self, rows, node):
        params = self.params
        g, h = self.sum_gradients(rows)
        thresholded_g = math.copysign(max(abs(g) - params.reg_alpha, 0), g)
        weight = -thresholded_g / (h + params.reg_lambda) if h > 0 else 0.0
        limit = params.max_delta_step or math.inf
        weight = float(np.clip(np.clip(weight, -limit, limit), node.min_weight, node.max_weight))
        score = -(2 * g + (h + params.reg_lambda) * weight) * weight - 2 * params.reg_alpha * abs(weight)
        return weight, score

    def list_category_candidates(self, values, node, vocabulary_size, n_bins):
        params = self.params
        is_missing = np.isnan(values)
        sums = {code: self.sum_gradients(node.rows[values == code]) for code in range(vocabulary_size)}
        weights = {code: -g / (h + params.reg_lambda) for code, (g, h) in sums.items() if h > 0}
        if n_bins < (params.max_cat_to_onehot or 4):
            subsets = [[code] for code in weights]
        else:
            orders = sorted(weights, key=weights.get), sorted(weights, key=lambda code: -weights[code])
            lengths = range(1, min(params.max_cat_threshold, len(weights) + 1))
            subsets = [order[:length] for order in orders for length in lengths]
        return [
            Candidate(
                np.where(is_missing, default_left, ~np.isin(values, subset)),
                default_left,
                right_categories=sorted(subset),
                is_ordered=False,
            )
            for subset in subsets
            for default_left in ([True, False] if is_missing.any() else [True])
        ]

    def grow_tree(self, prune=False):
        """Split one leaf at a time, and return the nodes in breadth-first order."""
        params = self.params
        root = Node(np.flatnonzero(self.gradients.any(axis=1)))
        root.weight = self.compute_weight_and_score(root.rows, root)[0]
        nodes = []
        queue = []  # the leaves that have a split, oldest first
        new_nodes = [root]
        leaf_count = 1
        while True:
            for node in new_nodes:
                if len(node.branches) < (params.max_depth or math.inf):
                    features = self.sample_features(node.branches, len(nodes))
                    self.split_node(node, features, 0 if prune else params.gamma)
                nodes.append(node)
                queue += [node] if node.children else []
            if not queue or leaf_count == params.max_leaves:
                break
            gains = [node.gain for node in queue]
            new_nodes = queue.pop(
                gains.index(max(gains)) if params.grow_policy == "lossguide" else 0
            ).children
            leaf_count += 1
        for node in queue:
            node.children = ()
        for node in reversed(nodes if prune else []):
            if node.gain < self.params.gamma and not any(child.children for child in node.children):
                node.children = ()
        reachable = [root]
        for node in reachable:
            reachable += node.children
        return reachable

    def is_interaction_allowed(self, path):
        sets = self.params.interaction_constraints
        return not sets or len(path) == 1 or any(path <= set(allowed) for allowed in sets)

    def split_node(self, node, features, gamma):
        params = self.params
        directions = dict(params.monotone_constraints)
        score = self.compute_weight_and_score(node.rows, node)[1]
        best = None
        best_gain = max(self.min_gain, 1e-13 * abs(score))
        for feature in sorted(features):
            if not self.is_interaction_allowed(node.path | {feature}):
                continue
            for candidate in self.list_candidates(feature, self.matrix[node.rows, feature], node):
                child_rows = node.rows[candidate.goes_left], node.rows[~candidate.goes_left]
                min_hessian = min(self.sum_gradients(rows)[1] for rows in child_rows)
                if min_hessian < params.min_child_weight or min_hessian <= 0:
                    continue
                left_weight, left_score = self.compute_weight_and_score(child_rows[0], node)
                right_weight, right_score = self.compute_weight_and_score(child_rows[1], node)
                direction = directions.get(feature, 0) if candidate.is_ordered else 0
                gain = left_score + right_score - score
                if direction * (right_weight - left_weight) >= 0 and gain > best_gain:
                    best = feature, candidate, child_rows, (left_weight, right_weight), direction
                    best_gain = gain
        if best is None or best_gain < gamma:
            return
        node.feature, candidate, child_rows, child_weights, direction = best
        node.gain = best_gain
        node.threshold = candidate.threshold
        node.right_categories = candidate.right_categories
        node.default_left = candidate.default_left
        midpoint = (child_weights[0] + child_weights[1]) / 2
        lower, upper = (node.min_weight, midpoint), (midpoint, node.max_weight)
        unchanged = node.min_weight, node.max_weight
        child_bounds = {0: [unchanged, unchanged], 1: [lower, upper], -1: [upper, lower]}[direction]
        node.children = tuple(
            Node(rows, *bounds, node.path | {node.feature}, weight, (*node.branches, side))
            for side, rows, bounds, weight in zip(
                (0, 1), child_rows, child_bounds, child_weights, strict=True
            )
        )


def assert_same_tree(tree, nodes, eta):
    assert [bool(node.children) for node in nodes] == (tree.left >= 0).tolist()
    for node_id, node in enumerate(nodes):
        assert tree.value[node_id] == np.float32(eta * node.weight)
        if node.children:
            fields = tree.feature_id, tree.threshold, tree.default_left, tree.gain
            actual = tuple(values[node_id] for values in fields)
            assert actual == (node.feature, node.threshold, node.default_left, np.float32(node.gain)), node_id
            assert list(tree.categories.get(node_id, [])) == node.right_categories
