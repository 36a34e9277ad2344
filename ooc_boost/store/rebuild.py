"""Decoding a block into rows, for prediction, appending and recoding."""

import numpy as np

from ooc_boost.data.batch import Batch, Dense, Sparse
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.store.block import Block, Stripe
from ooc_boost.store.columns import find_indices
from ooc_boost.store.sorting import CATEGORY, FLOAT64

BYTES_PER_ENTRY = 44  # the peak memory of `to_batch`
_MIN_DENSE_FRACTION = 0.2


@kernel
def _fill_matrix(stripe: Stripe, output_columns: Array, matrix: Array) -> None:
    """Write the stripe to matrix[columns, rows]. `output_columns` has each column's index there, or -1."""
    for column, output_column in enumerate(output_columns):
        if output_column >= 0:
            for run in range(stripe.run_starts[column], stripe.run_starts[column + 1]):
                for entry in range(stripe.entry_starts[run], stripe.entry_starts[run + 1]):
                    matrix[output_column, stripe.rows[entry]] = stripe.values[run]


@kernel
def _fill_rows(stripe: Stripe, output_columns: Array, cursors: Array, ids: Array, values: Array) -> None:
    """Advance `cursors[row]` for each entry, and write `ids` and `values` there unless `ids` is empty."""
    for column, output_column in enumerate(output_columns):
        if output_column >= 0:
            for run in range(stripe.run_starts[column], stripe.run_starts[column + 1]):
                for entry in range(stripe.entry_starts[run], stripe.entry_starts[run + 1]):
                    row = stripe.rows[entry]
                    if len(ids):
                        ids[cursors[row]] = stripe.ids[column]
                        values[cursors[row]] = stripe.values[run]
                    cursors[row] += 1


def to_batch(block: Block, feature_ids: Array | None = None) -> Batch:
    """Return the block's rows, with every feature or only the ascending `feature_ids`."""
    directory = block.directory
    selected = slice(None) if feature_ids is None else find_indices(feature_ids, directory.ids) >= 0
    ids = directory.ids[selected]
    kinds = directory.kinds[selected]
    n_entries = int(directory.n_entries[selected].sum())
    dtype = np.float64 if np.any(kinds == FLOAT64) else np.float32
    dictionaries = {feature: block.read_categories(feature)[0] for feature in ids[kinds == CATEGORY].tolist()}
    if n_entries >= _MIN_DENSE_FRACTION * len(ids) * block.n_rows:
        matrix = np.full((len(ids), block.n_rows), np.nan, dtype)
        for stripe in block.iter_stripes(ids):
            _fill_matrix(stripe, find_indices(ids, stripe.ids), matrix)
        return Batch(Dense(ids, matrix.T, dictionaries), block.read_targets())

    stripes = [(stripe, find_indices(ids, stripe.ids)) for stripe in block.iter_stripes(ids)]
    row_starts = np.zeros(block.n_rows + 1, np.int64)
    rows = Sparse(row_starts, np.empty(n_entries, np.uint64), np.empty(n_entries, dtype), dictionaries)
    for stripe, output_columns in stripes:
        _fill_rows(stripe, output_columns, rows.row_starts[1:], rows.ids[:0], rows.values)
    cursors = np.cumsum(rows.row_starts, out=rows.row_starts).copy()
    for stripe, output_columns in stripes:
        _fill_rows(stripe, output_columns, cursors, rows.ids, rows.values)
    return Batch(rows, block.read_targets())
