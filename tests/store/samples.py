"""Inputs that cover the edge cases of the block format, each with the rows that a store must return."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa

from tests.store.support import write_parquet

_EDGES = [0.0, -0.0, math.inf, -math.inf, 1e-45, -1e-45, 1e-300, 2.0**24 - 1, 3.4e38, -1.5]
_LARGE = [2.0**24, 2.0**24 + 1, 20180130, 20180131, -(2.0**53) + 1, 1e300, -1e300, 0.1, math.inf]
_NAMES = ["", "a", "a\0", "ab", "abcdefg", "abcdefgh", "abcdefghi", "é", "東京", "z" * 300, None]


def _round_as_stored(value):
    is_small = not isinstance(value, str) and abs(value) < 2**24
    return float(np.float32(value)) if is_small else value


def _write_table(features, **targets):
    """Return the file, its input options and the expected rows. `targets` are keyed by role."""
    columns = {**features, **{f"the_{role}": values for role, values in targets.items()}}
    rows = [
        {
            **{
                feature: _round_as_stored(cell)
                for feature, cell in enumerate(cells)
                if cell is not None and cell == cell
            },
            **{role: values[index] for role, values in targets.items()},
        }
        for index, cells in enumerate(zip(*features.values(), strict=True))
    ]
    options = {role: f"the_{role}" for role in targets}
    return write_parquet("table.parquet", pa.table(columns)), options, rows


def _choose(rng, choices, n_rows):
    return [choices[index] for index in rng.integers(0, len(choices), n_rows)]


def write_numbers(rng, n_rows=700):
    features = {
        "normal": rng.normal(size=n_rows).tolist(),
        "edges": _choose(rng, [*_EDGES, None, math.nan], n_rows),
        "large": _choose(rng, _LARGE, n_rows),
        "seconds": (1_700_000_000 + rng.integers(0, 1000, n_rows)).tolist(),
        "large_later": [float(row if row < n_rows // 2 else 2**30 + row) for row in range(n_rows)],
        "constant": [7] * n_rows,
        "empty": [math.nan] * n_rows,
        "last_row_only": [None] * (n_rows - 1) + [1.0],
    }
    return _write_table(
        features,
        label=(rng.normal(size=n_rows) * 1e-8).tolist(),
        weight=rng.random(n_rows, np.float32).tolist(),
        offset=rng.random(n_rows, np.float32).tolist(),
        group=np.cumsum(rng.random(n_rows) < 0.05).tolist(),
    )


def write_categories(rng, n_rows=700):
    features = {
        "odd": _choose(rng, _NAMES, n_rows),
        "between": rng.integers(0, 3, n_rows).tolist(),
        "many": [f"user {index}" for index in rng.integers(0, n_rows // 3, n_rows)],
        "late": [None] * (n_rows - 5) + ["x"] * 5,
    }
    return _write_table(features, label=_choose(rng, ["cat", "dog", "émeu"], n_rows))


def write_mostly_null(rng, n_rows=700):
    features = {
        f"x{feature}": _choose(rng, [None] * 150 + [feature, 0.5, 2.0**30 + 1], n_rows)
        for feature in range(80)
    }
    features["name"] = _choose(rng, [None] * 20 + ["a", "b"], n_rows)
    return _write_table(features, label=rng.integers(0, 2, n_rows).tolist())


def _write_libsvm(rng, ids, n_rows):
    rows, lines = [], []
    for index in range(n_rows):
        # A whole block of rows has no entry.
        present = rng.permutation(len(ids))[: 0 if 250 <= index < 520 else rng.integers(0, 6)]
        entries = dict(
            zip([ids[feature] for feature in present], _choose(rng, _LARGE + _EDGES, 5), strict=False)
        )
        lines.append(
            " ".join([str(index % 3), *(f"{feature}:{value!r}" for feature, value in entries.items())])
        )
        rows.append(
            {"label": index % 3, **{feature: _round_as_stored(value) for feature, value in entries.items()}}
        )
    Path("rows.libsvm").write_text("\n".join(lines))
    return "rows.libsvm", {}, rows


def write_sparse(rng, n_rows=700):
    return _write_libsvm(rng, list(range(200)), n_rows)


def write_hashed(rng, n_rows=700):
    return _write_libsvm(rng, [0, 2**31 - 1, 2**32, 2**63 - 1, *rng.integers(0, 2**62, 300).tolist()], n_rows)


SAMPLES = [write_numbers, write_categories, write_mostly_null, write_sparse, write_hashed]
