"""Level-wise growth of all trees of a round, with any split finder."""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from ooc_boost.errors import MemoryLimitError
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.model.tree import Tree
from ooc_boost.params import TrainParams
from ooc_boost.params.tree_limits import get_depth_limit
from ooc_boost.trees.constraints import FeatureSelector
from ooc_boost.trees.frontier import AppliedSplits, Frontier, SplitFinder
from ooc_boost.trees.leaf_limit import LeafLimit
from ooc_boost.trees.leaf_refit import LeafRefitter
from ooc_boost.trees.pruning import prune_by_gain, prune_tree
from ooc_boost.trees.split_gain import NODE, SPLIT, SplitParams, create_children, evaluate_nodes


@dataclass(frozen=True)
class Grower:
    """Decides which splits to apply and builds the trees. The finder does all passes over the features."""

    finder: SplitFinder
    rows: TrainingRows
    params: TrainParams
    split_params: SplitParams
    selector: FeatureSelector
    initial_round_count: int = 0  # of the model to continue; `eta_schedule` starts after them
    max_node_count: int | None = None  # that the memory plan allows the growing trees of one round

    def grow(self, round_index: int) -> list[Tree]:
        """Return `num_parallel_tree` consecutive trees for each output of each model."""
        forest_size = self.params.num_parallel_tree
        eta = self._get_eta(round_index) / forest_size
        forests = []
        for member_index in range(forest_size):
            self.rows.updater.is_round_start = member_index == 0
            forests.append(self._grow_trees(round_index * forest_size + member_index, eta))
        return [tree for forest in zip(*forests, strict=True) for tree in forest]

    def _grow_trees(self, draw_index: int, eta: float) -> list[Tree]:
        """Return one tree for each output of each model. `draw_index` keys their random draws."""
        rows = self.rows
        self.selector.start_round(draw_index, rows.n_trees)
        self.finder.start_round(draw_index, self.selector)
        leaf_limit = LeafLimit(self.params, rows.n_trees) if self.params.max_leaves else None
        # The rows' "node" field keeps the ids from before pruning.
        trees, id_maps = self._prune_trees(self._build_trees(*self._grow_levels(leaf_limit), eta), leaf_limit)
        if rows.model_specs[0].objective.leaf_quantile is not None:
            self.finder.flush_pending_partitions()
            refitter = LeafRefitter(
                rows, self.split_params, self.selector.directions, self.finder.feature_ids
            )
            trees = refitter.refit_trees(trees, id_maps, eta)
        if rows.intercepts is not None:
            pairs = zip(trees, rows.intercepts, strict=True)
            trees = [replace(tree, value=tree.value + intercept) for tree, intercept in pairs]
            rows.intercepts = None
        rows.updater.pending_leaf_values = [
            tree.value[id_map] for tree, id_map in zip(trees, id_maps, strict=True)
        ]
        return trees

    def _get_eta(self, round_index: int) -> float:
        schedule = self.params.eta_schedule or (self.params.eta,)
        return schedule[min(round_index - self.initial_round_count, len(schedule) - 1)]

    def _prune_trees(self, trees: list[Tree], leaf_limit: LeafLimit | None) -> tuple[list[Tree], list[Array]]:
        """Return the final trees, and for each the map from grown node ids to final ones."""
        pruned_trees = []
        id_maps = []
        for index, tree in enumerate(trees):
            node_count = len(tree.left)
            is_split = leaf_limit.get_split_mask(index, node_count) if leaf_limit else tree.left >= 0
            if self.finder.prunes_after_growth:
                is_split = prune_by_gain(tree, is_split, self.params.gamma)
            is_unchanged = np.count_nonzero(is_split) == node_count // 2
            pruned_tree, id_map = (
                (tree, np.arange(node_count)) if is_unchanged else prune_tree(tree, is_split)
            )
            pruned_trees.append(pruned_tree)
            id_maps.append(id_map)
        return pruned_trees, id_maps

    def _grow_levels(self, leaf_limit: LeafLimit | None) -> tuple[Array, list[AppliedSplits], Array]:
        """Return the NODEs of all levels, the splits of each level, and each tree's node count."""
        min_gain = 0 if self.finder.prunes_after_growth else self.params.gamma
        nodes = self._create_roots()
        n_nodes = np.ones(self.rows.n_trees, np.int64)
        level_nodes = [nodes]
        level_splits = []
        depth_limit = get_depth_limit(self.params)
        for depth in count() if depth_limit is None else range(depth_limit):
            if not nodes["is_splittable"].any():
                break
            self.selector.start_level(nodes, depth)
            is_last_level = depth + 1 == depth_limit
            frontier = Frontier(nodes, n_nodes, depth, is_last_level, self.split_params, self.selector)
            splits, right_categories = self.finder.find_best_splits(frontier)
            parents = np.flatnonzero((splits["feature"] >= 0) & (splits["gain"] >= min_gain))
            if leaf_limit:
                parents = parents[leaf_limit.select_splits(nodes[parents], splits["gain"][parents])]
            if len(parents) == 0:
                break
            self._require_node_memory(int(n_nodes.sum()) + 2 * len(parents))
            children = np.empty(2 * len(parents), NODE)
            n_nodes = n_nodes.copy()
            create_children(self.split_params, nodes, splits, parents, n_nodes, children)
            applied = AppliedSplits(
                nodes[parents], splits[parents], right_categories[parents], children["id"][::2], n_nodes
            )
            if leaf_limit:
                leaf_limit.add_children(applied.nodes, children)
            self.finder.apply_splits(applied)
            self.selector.record_splits(parents, applied.splits["feature"])
            level_splits.append(applied)
            level_nodes.append(children)
            nodes = children
        return np.concatenate(level_nodes, dtype=NODE), level_splits, n_nodes

    def _require_node_memory(self, node_count: int) -> None:
        if self.max_node_count is not None and node_count > self.max_node_count:
            raise MemoryLimitError(
                f"The trees of one round exceed the {self.max_node_count:,} nodes that the memory limit "
                "allows them. Raise --memory, or limit the trees with --max-depth or --max-leaves."
            )

    def _create_roots(self) -> Array:
        quantizer = self.rows.quantizer
        roots = np.zeros(self.rows.n_trees, NODE)
        roots["g"], roots["h"] = quantizer.sums.T
        roots["g_unit"], roots["h_unit"] = zip(*quantizer.units, strict=True)
        roots["min_weight"], roots["max_weight"] = -np.inf, np.inf
        roots["tree"] = range(len(roots))
        roots["parent"] = -1
        evaluate_nodes(self.split_params, roots)
        return roots

    def _build_trees(
        self, nodes: Array, level_splits: list[AppliedSplits], n_nodes: Array, eta: float
    ) -> list[Tree]:
        tree_offsets = np.concatenate([[0], np.cumsum(n_nodes)])
        nodes = nodes[np.argsort(tree_offsets[nodes["tree"]] + nodes["id"])]
        left = np.full(len(nodes), -1, np.int32)
        splits = np.zeros(len(nodes), SPLIT)
        categories: list[dict[int, Array]] = [{} for _ in n_nodes]
        for applied in level_splits:
            offsets = tree_offsets[applied.nodes["tree"]] + applied.nodes["id"]
            left[offsets] = applied.left_ids
            splits[offsets] = applied.splits
            category_counts = applied.splits["n_right_categories"]
            for index in np.flatnonzero(category_counts):
                node = applied.nodes[index]
                codes = applied.right_categories[index, : category_counts[index]]
                categories[node["tree"]][int(node["id"])] = np.sort(codes)
        feature_id = np.zeros(len(nodes), np.uint64)
        feature_id[left >= 0] = self.finder.feature_ids[splits["feature"][left >= 0]]
        threshold = splits["threshold"].copy()
        default_left = splits["default_left"].copy()
        with np.errstate(over="ignore"):
            value = (eta * nodes["weight"] + 0.0).astype(np.float32)  # + 0.0 normalizes -0.0
            gain = splits["gain"].astype(np.float32)
            cover = (nodes["h"] * nodes["h_unit"]).astype(np.float32)
        return [
            Tree(
                output=index % self.rows.n_outputs,
                left=left[node_range],
                feature_id=feature_id[node_range],
                threshold=threshold[node_range],
                default_left=default_left[node_range],
                value=value[node_range],
                gain=gain[node_range],
                cover=cover[node_range],
                categories=categories[index],
            )
            for index, node_range in enumerate(map(slice, tree_offsets[:-1], tree_offsets[1:], strict=True))
        ]
