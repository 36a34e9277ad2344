"""Random trees and rows, and a slow reference implementation of prediction."""

import numpy as np

from ooc_boost.data.batch import Dense, Sparse, Strings
from ooc_boost.data.schema import Column, Schema
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.model import Ensemble, Tree

ORDINARY = np.linspace(-2, 2, 21).astype(np.float32).astype(np.float64)
EXTREME = np.array([-np.inf, -3e38, -1e-45, -0.0, 0.0, 1e-45, 2.0**24, 3e38, np.inf], np.float32).astype(
    float
)
LARGE = np.array([-1e300, -(2.0**24) - 1, 2.0**24 - 1, 2.0**24, 2.0**24 + 1, 20180130, 20180131, 1e300])


def make_random_tree(
    rng, ids, depth, thresholds=ORDINARY, n_categories=None, output=0, split_probability=0.85
):
    """`n_categories` maps the ids of categorical features to their number of categories."""
    left = []
    depths = [0]
    while len(left) < len(depths):
        level = depths[len(left)]
        splits = level < depth and (level == 0 or rng.random() < split_probability)
        left.append(len(depths) if splits else -1)
        if splits:
            depths += [level + 1] * 2
    left = np.array(left, np.int32)
    is_split = left >= 0
    n_nodes = len(left)
    feature_id = rng.choice(np.array(ids, np.uint64), n_nodes) * is_split
    threshold = np.where(is_split, rng.choice(thresholds, n_nodes), 0.0)
    categories = {}
    for node in np.flatnonzero(is_split).tolist() if n_categories else ():
        if size := n_categories.get(int(feature_id[node])):
            categories[node] = np.unique(rng.integers(size, size=size // 2 + 1)).astype(np.int32)
            threshold[node] = 0
    cover = np.ones(n_nodes, np.float32)
    for node in np.flatnonzero(is_split)[::-1]:
        cover[node] = cover[left[node]] + cover[left[node] + 1]
    value, gain = rng.normal(size=(2, n_nodes)).astype(np.float32) / 8
    default_left = rng.random(n_nodes) < 0.5
    return Tree(
        output, left, feature_id, threshold, default_left, value, abs(gain) * is_split, cover, categories
    )


def make_random_ensemble(rng, objective="reg:squarederror", n_rounds=4, thresholds=ORDINARY, **changes):
    n_outputs = 3 if objective.startswith("multi") else 1
    classes = {"binary": ("no", "yes"), "multi": ("a", "b", "c")}.get(objective.partition(":")[0])
    fields = {
        "schema": Schema(tuple(Column(f"x{index}") for index in range(5)), label="y"),
        "objective": objective,
        "objective_params": {},
        "base_score": (0.25, 0.5, -1.0)[:n_outputs],
        "n_features": 5,
        "classes": classes,
        "trees": [
            make_random_tree(rng, range(5), 4, thresholds, output=index % n_outputs)
            for index in range(n_rounds * n_outputs)
        ],
    }
    return Ensemble(**fields | changes)


def make_vocabulary(*names):
    return Vocabulary(Strings.from_iterable(name.encode() for name in names))


def make_random_values(rng, n_rows, n_columns, choices=ORDINARY):
    values = rng.choice(choices, (n_rows, n_columns))
    values[rng.random(values.shape) < 0.2] = np.nan
    return values


def to_dense(values, ids=None, dictionaries=None):
    return Dense(
        np.array(range(values.shape[1]) if ids is None else ids, np.uint64), values, dictionaries or {}
    )


def to_sparse(rows):
    present = ~np.isnan(rows.values)
    starts = np.concatenate([[0], present.sum(axis=1).cumsum()])
    return Sparse(starts, np.broadcast_to(rows.ids, present.shape)[present], rows.values[present])


def predict_reference_leaves(trees, rows):
    """Categorical columns hold codes."""
    leaves = np.zeros((rows.n_rows, len(trees)), np.int32)
    for row, values in enumerate(rows.values.tolist()):
        by_id = dict(zip(rows.ids.tolist(), values, strict=True))
        for index, tree in enumerate(trees):
            node = 0
            while tree.left[node] >= 0:
                value = by_id.get(int(tree.feature_id[node]), np.nan)
                if np.isnan(value):
                    goes_left = tree.default_left[node]
                elif node in tree.categories:
                    goes_left = value not in tree.categories[node]
                else:
                    goes_left = value < tree.threshold[node]
                node = tree.left[node] + (not goes_left)
            leaves[row, index] = node
    return leaves


def predict_reference_margins(trees, rows, start):
    margin = np.repeat(np.array(start, np.float32)[:, None], rows.n_rows, axis=1)
    for tree, leaves in zip(trees, predict_reference_leaves(trees, rows).T, strict=True):
        margin[tree.output] += tree.value[leaves]
    return margin


def make_categorical_ensemble(rng, names=("b", "zebra", "A", "a b", "c")):
    """Columns x (a number), colour (`names`) and zip (whole numbers as categories)."""
    return make_random_ensemble(
        rng,
        schema=Schema((Column("x"), Column("colour", "category"), Column("zip", "category")), label="y"),
        n_features=3,
        vocabularies={1: make_vocabulary(*names), 2: make_vocabulary("30", "-4", "100")},
        trees=[make_random_tree(rng, range(3), 4, n_categories={1: len(names), 2: 3}) for _ in range(6)],
    )
