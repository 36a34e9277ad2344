import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ooc_boost

FORMULA_NAME = r"=$\frac{x$"  # a formula in a spreadsheet, and invalid mathtext


@pytest.fixture
def train_model():
    """Writes data.parquet, and returns a function that trains m.json for the label `y` or `kind`."""
    rng = np.random.default_rng(0)
    x, bias, days, cities = (
        *rng.normal(size=(2, 400)),
        rng.integers(19000, 19400, 400),
        rng.integers(0, 4, 400),
    )
    signal = 2 * x + bias / 2 + days / 200 % 1 + cities % 2
    columns = {
        FORMULA_NAME: pa.array(x, mask=rng.random(400) < 0.1),
        "bias": bias,
        "day": days.astype("datetime64[D]"),
        "city": pa.array(np.array(["Oslo", r"$\bad{$", "Rome", "Lima"])[cities], mask=rng.random(400) < 0.1),
        "constant": np.ones(400),
        "y": signal,
        "kind": np.array(["low", "mid", r"$\high{$"])[np.digitize(signal, [0, 2])],
    }
    pq.write_table(pa.table(columns), "data.parquet")

    def train(label="y", **settings):
        ignored = "kind" if label == "y" else "y"
        return ooc_boost.train(
            "data.parquet", label=label, ignore=ignored, rounds=5, model="m.json", threads=1, **settings
        )

    return train
