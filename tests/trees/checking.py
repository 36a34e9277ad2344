"""Training with any tree method, with every tree compared to the reference grower's."""

from dataclasses import dataclass

import numpy as np

import ooc_boost
from ooc_boost.gradients import quantizer
from ooc_boost.trees.grower import Grower
from tests.datasets import get_ignored_columns, make_mixed_table
from tests.reference.column_sampling import sample_node_features
from tests.reference.trainer import ReferenceGrower, assert_same_tree

SETTINGS = [
    {},
    {"reg_lambda": 0, "min_child_weight": 0, "max_depth": 5},
    {"reg_alpha": 1, "gamma": 4, "max_delta_step": 0.6, "min_child_weight": 5},
    {"absent": "zero"},
    {"subsample": 0.5},
    {"subsample": 0.4, "sampling_method": "gradient_based"},
    {"colsample_bytree": 0.6, "colsample_bylevel": 0.8, "colsample_bynode": 0.7},
    {"monotone_constraints": {0: 1, 2: -1, 4: -1}, "interaction_constraints": [[0, 4, 5], [0, 1, 2, 19]]},
]
MAX_CATEGORIES = 12


@dataclass
class CheckedRun:
    model: ooc_boost.Model
    finder: object
    used_int64: bool  # in the first round


def format_settings_id(settings):
    return "-".join(settings) or "defaults"


def use_int16_gradients(monkeypatch):
    monkeypatch.setattr(quantizer, "MIN_INT16_ROWS", 0)


def make_table_with_categories(n_rows, **settings):
    """Return a table, its matrix with categories as codes, their sizes, and the settings to train with.

    The sizes are each categorical feature's vocabulary size and bin count.
    """
    table = make_mixed_table(n_rows)
    columns = [table[feature].to_numpy() for feature in range(20)]
    category_sizes = {}
    for feature in (20, 21):
        cells = table[feature].to_pylist()
        names, counts = np.unique([cell for cell in cells if cell is not None], return_counts=True)
        vocabulary = sorted(names[np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]].tolist())
        codes = {None: np.nan, **{name: code for code, name in enumerate(vocabulary)}}
        columns.append([codes.get(cell, len(vocabulary)) for cell in cells])
        category_sizes[feature] = len(vocabulary), min(len(names), MAX_CATEGORIES + 1)
    ignored = get_ignored_columns(settings["label"], settings.get("weight"))
    defaults = {"ignore": ignored, "max_categories": MAX_CATEGORIES, "max_cat_threshold": 6}
    return table, np.column_stack(columns), category_sizes, defaults | settings


def read_quantized_gradients(rows, tree_index):
    """Return the current round's int[rows, 2]. The row state must be in memory."""
    return np.concatenate(
        [
            rows.get_quantized_gradients(
                0, page_index, rows.state.load_page_state(0, page_index, []), tree_index
            ).copy()
            for page_index in range(rows.state.n_pages)
        ]
    )


def train_checked(monkeypatch, data, matrix, list_numeric_candidates, category_sizes=None, **settings):
    """Train, and assert that every tree of the model equals the reference's on the same quantized gradients.

    `list_numeric_candidates` takes the grower, the feature, its values at the node, the node and the output.
    """
    grow = Grower.grow
    checked_trees = []
    rounds = []

    def check_tree(grower, round_index, tree_index, tree):
        params = grower.params
        ids = grower.finder.feature_ids.tolist()

        def list_candidates(feature, values, node):
            if feature in (category_sizes or ()):
                return reference.list_category_candidates(values, node, *category_sizes[feature])
            return list_numeric_candidates(grower, feature, values, node, tree.output)

        def sample_features(branches, node_id):
            weights = params.feature_weights and [params.feature_weights[feature] for feature in ids]
            indices = sample_node_features(
                params, len(ids), round_index, tree.output, branches, node_id, weights
            )
            return [ids[index] for index in indices]

        gradients = read_quantized_gradients(grower.rows, tree_index)
        units = grower.rows.quantizer.units[tree_index]
        min_gain = grower.split_params.min_gain
        reference = ReferenceGrower(
            matrix, gradients, units, params, min_gain, list_candidates, sample_features
        )
        eta = params.eta_schedule[: round_index + 1][-1] if params.eta_schedule else params.eta
        assert_same_tree(tree, reference.grow_tree(prune=params.tree_method == "exact"), eta)
        checked_trees.append(tree)

    def grow_and_check(grower, round_index):
        trees = grow(grower, round_index)
        for tree_index, tree in enumerate(trees):
            check_tree(grower, round_index, tree_index, tree)
        rounds.append((grower.finder, grower.rows.quantizer.use_int64))
        return trees

    with monkeypatch.context() as patch:
        patch.setattr(Grower, "grow", grow_and_check)
        model = ooc_boost.train(data, **{"rounds": 2, "max_depth": 4, **settings})
    assert len(checked_trees) == len(model.ensemble.trees) > 0
    return CheckedRun(model, *rounds[0])
