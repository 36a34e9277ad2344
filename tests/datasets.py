"""Small seeded data sets that cover every kind of feature bundle and feature group."""

import numpy as np
import pyarrow as pa


def make_mixed_matrix(n_rows, seed=0):
    """Return a matrix and a target.

    The columns are continuous, partly missing, discrete, one-hot, very sparse, and large integers.
    """
    rng = np.random.default_rng(seed)

    def with_missing_values(values, present_fraction):
        return np.where(rng.random(values.shape) < present_fraction, values, np.nan)

    one_hot = np.where(np.arange(6) == rng.integers(0, 7, (n_rows, 1)), 1.0, np.nan)
    matrix = np.column_stack(
        [
            rng.normal(size=(n_rows, 2)).astype(np.float32),
            with_missing_values(rng.exponential(size=(n_rows, 2)).astype(np.float32), 0.7),
            rng.integers(0, 3, (n_rows, 3)),
            with_missing_values(rng.integers(-2, 3, (n_rows, 2)), 0.5),
            one_hot,
            with_missing_values(rng.integers(1, 9, (n_rows, 4)), 0.02),
            20180100 + rng.integers(0, 12, n_rows),
        ]
    )
    filled = np.nan_to_num(matrix - (np.arange(matrix.shape[1]) == matrix.shape[1] - 1) * 20180105, nan=-1)
    signal = np.tanh(filled) @ rng.normal(size=matrix.shape[1]) + filled[:, 0] * filled[:, 4]
    return matrix, signal - signal.mean() + rng.normal(size=n_rows)


def make_mixed_table(n_rows, seed=0):
    """Return `make_mixed_matrix` plus two categorical columns, a weight, a query id and several labels."""
    matrix, signal = make_mixed_matrix(n_rows, seed)
    rng = np.random.default_rng(seed + 1)
    city = np.minimum(rng.zipf(1.3, n_rows), 40)
    colour = rng.integers(0, 3, n_rows)
    signal = signal + 2 * np.sin(city * 2.0) + colour
    features = {f"x{feature_index}": column for feature_index, column in enumerate(matrix.T)}
    features["city"] = pa.array(np.char.add("city ", city.astype(str)), mask=rng.random(n_rows) < 0.1)
    features["colour"] = np.array(["red", "green", "blue"])[colour]
    extras = {
        "y": signal,
        "yes": signal > 1,
        "kind": np.digitize(signal, [-1, 1, 3]),
        "w": rng.uniform(0.2, 3, n_rows).astype(np.float32),
        "query": np.cumsum(rng.random(n_rows) < 0.05),
    }
    return pa.table({**features, **extras})


def get_ignored_columns(*used):
    """Return the columns of `make_mixed_table` that are neither features nor in `used`."""
    return [name for name in ("y", "yes", "kind", "w", "query") if name not in used]


def get_comparable_trees(model):
    """Return a model's base score and trees in a form that == can compare."""
    ensemble = getattr(model, "ensemble", model)
    columns = "left", "feature_id", "threshold", "default_left", "value", "gain", "cover"
    return ensemble.base_score, [
        (
            [getattr(tree, name).tobytes() for name in columns],
            {node: list(codes) for node, codes in tree.categories.items()},
        )
        for tree in ensemble.trees
    ]
