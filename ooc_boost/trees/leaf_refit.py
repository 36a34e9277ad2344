"""Refitting leaves to a quantile of their residuals, for objectives without a useful hessian."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ooc_boost.gradients.row_state import PageState
from ooc_boost.gradients.updater import TrainingRows, get_row_weights
from ooc_boost.kernels.jit import Array
from ooc_boost.model.tree import Tree
from ooc_boost.objectives import compute_grouped_quantiles
from ooc_boost.objectives.base import FLOAT32_MAX
from ooc_boost.objectives.quantiles import ResidualCallback
from ooc_boost.objectives.smoothed_medians import compute_smoothed_medians
from ooc_boost.trees.monotone import enforce_monotone_leaves
from ooc_boost.trees.split_gain import SplitParams


def compute_leaf_weights(
    rows: TrainingRows, model_index: int, leaf_indices: Sequence[Array], leaf_counts: Sequence[int]
) -> list[Array]:
    """Return, for each output of one model, the objective's quantile of the residuals in each leaf.

    A leaf without rows gets NaN. For each output, `leaf_indices` maps the rows' "node" field to indices below
    its entry in `leaf_counts`. All outputs share their scans of the row state.
    """
    model = rows.model_specs[model_index]
    objective = model.objective
    first_tree = model_index * rows.n_outputs
    starts = np.cumsum([0, *leaf_counts])
    group_maps = [
        (indices + start).astype(np.int32) for indices, start in zip(leaf_indices, starts, strict=False)
    ]

    def scan_residuals(callback: ResidualCallback) -> None:
        def visit_page(worker: int, _: int, page_state: PageState) -> None:
            weights = get_row_weights(page_state, model_index)
            for tree, group_map in enumerate(group_maps, first_tree):
                groups = group_map[page_state["node"][tree]]
                if "fold" in page_state:
                    groups[~model.get_training_mask(page_state)] = -1
                margin = rows.updater.get_margin_batch(page_state, slice(tree, tree + 1)).margin[0]
                callback(worker, groups, page_state["label"] - margin, weights)

        rows.for_each_page(visit_page, rows.input_fields)

    scan_arguments = scan_residuals, rows.workers.n_threads, int(starts[-1])
    if objective.has_smoothed_leaves:
        leaf_weights = compute_smoothed_medians(*scan_arguments, objective.params, rows.communicator)
    else:
        assert objective.leaf_quantile is not None
        levels = np.repeat(objective.leaf_quantile, leaf_counts)
        leaf_weights = compute_grouped_quantiles(*scan_arguments, levels, rows.is_weighted, rows.communicator)
    return np.split(leaf_weights, starts[1:-1])


@dataclass(frozen=True)
class LeafRefitter:
    """Sets each leaf to the objective's quantile of its residuals, within the constraints."""

    rows: TrainingRows
    split_params: SplitParams
    directions: Array  # the monotone constraint of each feature
    feature_ids: Array

    def refit_trees(self, trees: Sequence[Tree], id_maps: Sequence[Array], eta: float) -> list[Tree]:
        """Return the refitted trees of a round. `id_maps` map the rows' "node" field to tree nodes."""
        leaves = [np.flatnonzero(tree.left < 0) for tree in trees]
        leaf_indices = list(map(np.searchsorted, leaves, id_maps, strict=True))
        leaf_counts = list(map(len, leaves))
        weights: list[Array] = []
        for model_index, start in enumerate(range(0, len(trees), self.rows.n_outputs)):
            outputs = slice(start, start + self.rows.n_outputs)
            weights += compute_leaf_weights(
                self.rows, model_index, leaf_indices[outputs], leaf_counts[outputs]
            )
        return [self._set_leaves(*items, eta) for items in zip(trees, leaves, weights, strict=True)]

    def _set_leaves(self, tree: Tree, leaves: Array, weights: Array, eta: float) -> Tree:
        weights = np.clip(weights, -self.split_params.max_step, self.split_params.max_step)
        value = tree.value.copy()
        value[leaves] = np.where(np.isnan(weights), value[leaves], eta * weights)
        if self.directions.any():
            directions = self.directions[self.feature_ids.searchsorted(tree.feature_id)]
            # A split of missing from present values does not order the values.
            directions[np.abs(tree.threshold) >= FLOAT32_MAX] = 0
            value = enforce_monotone_leaves(tree, value, directions)
        return replace(tree, value=value)
