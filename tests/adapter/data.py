"""Seeded data for the scripts. They train on the first 4,000 rows, and score on the others."""

import numpy as np
import pandas as pd

ROW_COUNT = 12_000


def make_regression():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(ROW_COUNT, 6)).astype(np.float32)
    signal = 1.5 * matrix[:, 0] + np.sin(2 * matrix[:, 1]) + 0.5 * matrix[:, 2] * (matrix[:, 3] > 0)
    return matrix, signal + rng.normal(size=ROW_COUNT)


def make_classes(class_count):
    matrix, values = make_regression()
    return matrix, np.digitize(values, np.quantile(values, np.arange(1, class_count) / class_count) + 0.3)


def make_frame():
    matrix, values = make_regression()
    rng = np.random.default_rng(1)
    cities, sizes = rng.integers(0, 12, ROW_COUNT), rng.choice([40, 10, 25, 7], ROW_COUNT)
    frame = pd.DataFrame(
        {
            "city": pd.Categorical([f"city {code}" for code in cities]),
            "size": pd.Categorical(sizes),
            "x": matrix[:, 0],
            "count": pd.array(np.where(matrix[:, 4] > 1, None, (3 * matrix[:, 1]).astype(int)), "Int64"),
        }
    )
    return frame, values + rng.normal(size=12)[cities] + (sizes == 25)
