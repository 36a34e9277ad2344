"""Transposing the batches of one block into columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ooc_boost.data.batch import Dense, Sparse, Strings
from ooc_boost.kernels.jit import Array, kernel, uint64
from ooc_boost.kernels.search import find_upper_bound
from ooc_boost.store.names import unify_dictionaries

_DIRECT_TABLE_IDS = 1 << 21
_TILE_ROWS = 256


@dataclass(frozen=True)
class Columns:
    """Column c is values[starts[c]:starts[c + 1]], in row order. NaN is missing."""

    ids: Array  # uint64, ascending
    starts: Array  # int64[columns + 1]
    values: Array  # float32 or float64; for categories, indices into the column's dictionary
    rows: Array  # uint16, one for each value; empty if every column has a value for every row
    dictionaries: dict[int, Strings]  # sorted, with no unused name


@kernel
def _search_ids(sorted_ids: Array, ids: Array, indices: Array) -> None:
    """Ascending `ids`, which are the usual case, take an exponential search from the previous result."""
    low = 0
    for offset in range(len(ids)):
        key = ids[offset]
        low *= sorted_ids[low] <= key
        step = 1
        while low + step < len(sorted_ids) and sorted_ids[uint64(low + step)] <= key:
            low += step
            step *= 2
        low = find_upper_bound(sorted_ids, low + 1, min(low + step, len(sorted_ids)), key) - 1
        indices[offset] = low if sorted_ids[low] == key else -1


def find_indices(sorted_ids: Array, ids: Array) -> Array:
    """Return the index of each of `ids` in the ascending `sorted_ids`, or -1. Both are uint64."""
    indices = np.full(len(ids), -1)
    if len(sorted_ids):
        sorted_ids, ids = (np.require(array, np.uint64, ["C", "W"]) for array in (sorted_ids, ids))
        _search_ids(sorted_ids, ids, indices)
    return indices


def to_columns(parts: Sequence[Dense | Sparse]) -> Columns:
    """Concatenate the rows of `parts` by column, with one sorted dictionary per categorical column."""
    dtype = np.result_type(*(part.values.dtype for part in parts))
    dense = [part for part in parts if isinstance(part, Dense)]
    if len(dense) == len(parts):
        columns = _transpose_dense(dense, dtype)
    else:
        columns = _transpose_sparse(
            [part.to_sparse() if isinstance(part, Dense) else part for part in parts], dtype
        )

    dictionaries = [part.dictionaries for part in parts]
    part_starts = np.cumsum([part.n_rows for part in parts[:-1]], dtype=np.int64)
    categorical = np.array(sorted({feature for names in dictionaries for feature in names}), np.uint64)
    for feature, column in zip(categorical, find_indices(columns.ids, categorical), strict=True):
        if column < 0:
            continue
        entries = slice(*columns.starts[column : column + 2])
        bounds = np.searchsorted(columns.rows[entries], part_starts) if len(columns.rows) else part_starts
        codes = np.split(columns.values[entries], bounds)
        columns.dictionaries[int(feature)] = unify_dictionaries(
            [names.get(int(feature)) for names in dictionaries], codes
        )
    return columns


def _transpose_dense(parts: Sequence[Dense], dtype: np.dtype) -> Columns:
    first = parts[0]
    if (
        len(parts) == 1
        and first.values.flags.f_contiguous
        and first.values.flags.writeable
        and not first.dictionaries
    ):
        starts = np.arange(len(first.ids) + 1) * first.n_rows
        return Columns(first.ids, starts, first.values.ravel("F"), np.empty(0, np.uint16), {})
    same_ids = all(np.array_equal(part.ids, parts[0].ids) for part in parts)
    ids = parts[0].ids if same_ids else np.unique(np.concatenate([part.ids for part in parts]))
    bounds = np.cumsum([0, *(part.n_rows for part in parts)])
    matrix = (
        np.empty((len(ids), bounds[-1]), dtype)
        if same_ids
        else np.full((len(ids), bounds[-1]), np.nan, dtype)
    )
    for part, start in zip(parts, bounds, strict=False):
        column_indices = slice(None) if same_ids else np.searchsorted(ids, part.ids)
        # Row-major input is transposed in tiles that fit in the CPU cache.
        step = max(part.n_rows if part.values.strides[0] == part.values.itemsize else _TILE_ROWS, 1)
        for row in range(0, part.n_rows, step):
            tile = part.values[row : row + step]
            matrix[column_indices, start + row : start + row + len(tile)] = tile.T
    starts = np.arange(len(ids) + 1) * bounds[-1]
    return Columns(ids, starts, matrix.reshape(-1), np.empty(0, np.uint16), {})


@kernel
def _count_keys(keys: Array, counts: Array) -> None:
    for entry in range(uint64(len(keys))):
        counts[keys[entry]] += 1


@kernel
def _scatter_entries(
    row_starts: Array,
    keys: Array,
    values: Array,
    first_row: int,
    cursors: Array,
    out: Array,
    out_rows: Array,
) -> None:
    """Write each entry's row to `out_rows` and its value to `out` at `cursors[key]`, and advance that.

    `out` is not written if `values` is empty.
    """
    for row in range(len(row_starts) - 1):
        for entry in range(uint64(row_starts[row]), uint64(row_starts[row + 1])):
            slot = cursors[keys[entry]]
            cursors[keys[entry]] = slot + 1
            out_rows[slot] = first_row + row
            if len(values):
                out[slot] = values[entry]


def _transpose_sparse(parts: Sequence[Sparse], dtype: np.dtype) -> Columns:
    keys = [part.ids for part in parts]
    n_keys = 1 + max(int(part_keys.max(initial=0)) for part_keys in keys)
    large_ids = None
    if n_keys > _DIRECT_TABLE_IDS:
        large_ids = np.concatenate(keys)
        large_ids.sort()
        large_ids = large_ids[np.append(True, large_ids[1:] != large_ids[:-1])]
        keys = [np.searchsorted(large_ids, part_keys).view(np.uint64) for part_keys in keys]
        n_keys = len(large_ids)
    cursors = np.zeros(n_keys, np.uint32)
    for part_keys in keys:
        _count_keys(part_keys, cursors)
    present = np.flatnonzero(cursors)
    starts = np.concatenate([[0], np.cumsum(cursors[present], dtype=np.int64)])
    cursors[present] = starts[:-1]
    values = np.empty(starts[-1], dtype)
    rows = np.empty(starts[-1], np.uint16)
    # One-hot data has a single value, which need not be scattered.
    min_value = min(part.values.min(initial=np.inf) for part in parts)
    is_constant = all(part.values.max(initial=min_value) == min_value for part in parts)
    if is_constant:
        values[:] = min_value
    first_row = 0
    for part, part_keys in zip(parts, keys, strict=True):
        part_values = values[:0] if is_constant else part.values.astype(dtype, copy=False)
        _scatter_entries(part.row_starts, part_keys, part_values, first_row, cursors, values, rows)
        first_row += part.n_rows
    return Columns(present.view(np.uint64) if large_ids is None else large_ids, starts, values, rows, {})
