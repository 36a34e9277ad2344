"""Numbers in their canonical form, which `ooc_boost.data.batch` defines."""

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT, Sparse
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.params.thresholds import get_thresholds

MAX_COLUMNS = 100_000  # of a table


def get_batch_row_count(n_columns: int, n_entries: int | None = None) -> int:
    limits = get_thresholds()
    n_entries = limits.batch_entries if n_entries is None else min(n_entries, limits.batch_entries)
    return max(1, min(limits.batch_rows, n_entries // max(n_columns, 1)))


def canonicalize(values: Array) -> Array:
    """Return `values` if it is float32, and otherwise a canonical copy with the same layout."""
    if values.dtype == np.float32:
        return values
    if values.dtype.itemsize <= 2:
        return values.astype(np.float32)
    wide = values.astype(np.float64, copy=not (values.flags.forc and values.flags.aligned))
    narrow = np.empty_like(wide, np.float32)
    return (
        narrow if round_to_float32(wide.ravel("K"), narrow.ravel("K")) else restore_large_values(wide, narrow)
    )


def drop_entries(features: Sparse, is_dropped: Array) -> Sparse:
    """Return a copy of `features` without the entries at which the boolean array `is_dropped` is true."""
    row_starts = features.row_starts - np.searchsorted(np.flatnonzero(is_dropped), features.row_starts)
    return Sparse(row_starts, features.ids[~is_dropped], features.values[~is_dropped], features.dictionaries)


def round_to_float32(wide: Array, narrow: Array) -> bool:
    """Round contiguous float64 values to float32, and return whether the result is their canonical form."""
    wide = wide.view()
    wide.flags.writeable = False  # one compiled signature
    return _round_and_count_losses(wide, narrow) == 0


def restore_large_values(wide: Array, narrow: Array) -> Array:
    return np.where(np.abs(wide) < FLOAT32_EXACT_LIMIT, narrow, wide)


@kernel
def _round_and_count_losses(wide: Array, narrow: Array) -> int:
    n_losses = 0
    for index in range(len(wide)):
        value = wide[index]
        rounded = np.float32(value)
        narrow[index] = rounded
        n_losses += (abs(value) >= FLOAT32_EXACT_LIMIT) & (rounded != value)
    return n_losses
