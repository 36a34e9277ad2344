"""Conversion of dense and sparse rows to tiles of keys. Each tile is traversed as soon as it is full."""

from typing import Any, NamedTuple

import numpy as np
lazy from numba import types

from ooc_boost.kernels.jit import Array, inline, intrinsic, kernel
from ooc_boost.kernels.search import find_upper_bound
from ooc_boost.kernels.vector_math import to_order_key
from ooc_boost.model.inference.layout import (
    KIND,
    LEFT_LANE,
    MAX_KEY,
    MIN_KEY,
    NUMBER,
    RANK,
    RIGHT_LANE,
    THRESHOLDS_START,
    THRESHOLDS_STOP,
    FeatureTable,
    Forest,
)
from ooc_boost.model.inference.traversal import traverse_trees

NO_FEATURE = 2**32 - 1
_CODE_LIMIT = 2.0**31


class StridedValues(NamedTuple):
    """A float array by its address, so that one compiled kernel serves every width, order and stride."""

    address: int
    is_double: bool
    n_rows: int
    row_stride: int  # in elements
    column_stride: int


class Tile(NamedTuple):
    """The keys of up to `n_rows` rows, and scratch space for their traversal."""

    keys: Array  # uint32[n_lanes * lane_length]
    n_rows: int
    row_nodes: Array  # uint32[n_rows]: the node that each row has reached


@intrinsic
def _load(_: Any, dtype: Any, address: Any, element_index: Any) -> Any:
    """Load element `element_index` of the array of `dtype` at `address`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[1], context.get_value_type(signature.return_type).as_pointer())
        return builder.load(builder.gep(pointer, [arguments[2]]))

    return dtype.instance_type(dtype, types.int64, types.int64), generate


@inline
def _load_float64(values: StridedValues, element_index: Any) -> Any:
    if values.is_double:
        return _load(np.float64, values.address, element_index)
    return np.float64(_load(np.float32, values.address, element_index))


@inline
def _compute_number_key(value: Any) -> Any:
    nearest = np.float32(value)
    # Rounding down keeps a float64 value on its side of every float32 threshold.
    return np.uint32(to_order_key(nearest) - (nearest > value))


@inline
def compute_key(features: FeatureTable, feature: int, value: float) -> Any:
    kind = features.table[feature, KIND]
    if kind == NUMBER:
        return _compute_number_key(value)
    if kind == RANK:
        start, stop = features.table[feature, THRESHOLDS_START], features.table[feature, THRESHOLDS_STOP]
        return np.uint32(find_upper_bound(features.thresholds, start, stop, value) - start)
    return np.uint32(np.int64(value) + 1 if 0 <= value < _CODE_LIMIT else MIN_KEY)


@inline
def store_key(left: Array, right: Array, row: int, is_missing: bool, key: Any) -> None:
    left[row] = np.uint32(MIN_KEY) if is_missing else key
    right[row] = np.uint32(MAX_KEY) if is_missing else key


@inline
def _store_number_keys(
    left: Array, right: Array, n_rows: int, dtype: Any, values: StridedValues, start: int
) -> None:
    for row in range(n_rows):
        value = _load(dtype, values.address, start + row * values.row_stride)
        store_key(left, right, row, np.isnan(value), _compute_number_key(value))


@kernel
def predict_dense(
    forest: Forest,
    features: FeatureTable,
    tile: Tile,
    values: StridedValues,
    columns: Array,
    code_starts: Array,
    codes: Array,
    margin: Array,
    leaves: Array,
) -> None:
    """Add to `margin`, float32[n_outputs, n_rows], or fill `leaves`, int32[n_rows, n_trees], if it has rows.

    `columns[feature]` is the feature's column of `values`, or -1. `code_starts` has the offsets of each
    feature's range of `codes`, which is empty without a dictionary. Overwrites `tile`.
    """
    for first_row in range(0, values.n_rows, tile.n_rows):
        n_rows = min(tile.n_rows, values.n_rows - first_row)
        for feature in range(len(columns)):
            left = tile.keys[features.table[feature, LEFT_LANE] :]
            right = tile.keys[features.table[feature, RIGHT_LANE] :]
            start = first_row * values.row_stride + columns[feature] * values.column_stride
            dictionary = codes[code_starts[feature] : code_starts[feature + 1]]
            if columns[feature] < 0:
                for row in range(n_rows):
                    store_key(left, right, row, True, np.uint32(0))
            elif features.table[feature, KIND] == NUMBER:
                if values.is_double:
                    _store_number_keys(left, right, n_rows, np.float64, values, start)
                else:
                    _store_number_keys(left, right, n_rows, np.float32, values, start)
            else:
                for row in range(n_rows):
                    value = _load_float64(values, start + row * values.row_stride)
                    is_missing = np.isnan(value)
                    if len(dictionary):
                        value = np.float64(dictionary[int(value)] if 0 <= value < len(dictionary) else -1)
                    store_key(left, right, row, is_missing, compute_key(features, feature, value))
        traverse_trees(forest, tile.keys, first_row, tile.row_nodes[:n_rows], margin, leaves)


@inline
def find_hash_slot(hash_table: Array, ids: Array, feature_id: Any) -> Any:
    """Return the slot of `hash_table` that holds `feature_id`, or the empty slot at which to insert it."""
    mask = np.uint64(len(hash_table) - 1)
    slot = (feature_id * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(36) & mask
    while hash_table[slot] != NO_FEATURE and ids[hash_table[slot]] != feature_id:
        slot = (slot + np.uint64(1)) & mask
    return slot


@kernel
def fill_hash_table(hash_table: Array, ids: Array) -> None:
    """Insert the index of each of `ids` into `hash_table`, whose empty slots hold NO_FEATURE."""
    for feature in range(len(ids)):
        hash_table[find_hash_slot(hash_table, ids, ids[feature])] = feature


@kernel
def predict_sparse(
    forest: Forest,
    features: FeatureTable,
    tile: Tile,
    values: StridedValues,
    row_starts: Array,
    ids: Array,
    hash_table: Array,
    undo_log: Array,
    margin: Array,
    leaves: Array,
) -> None:
    """Like `predict_dense`, for CSR rows. Every key of `tile` is missing on entry and on return.

    `undo_log` is uint64 scratch space for the pairs of key offsets to reset. A tile is traversed early when
    the log cannot hold another row.
    """
    first_row = 0
    while first_row < values.n_rows:
        n_rows = undo_count = 0
        while n_rows < min(tile.n_rows, values.n_rows - first_row):
            start, stop = row_starts[first_row + n_rows], row_starts[first_row + n_rows + 1]
            if n_rows and undo_count + stop - start > len(undo_log):
                break
            for entry in range(np.uint64(start), np.uint64(stop)):
                feature = hash_table[find_hash_slot(hash_table, features.ids, ids[entry])]
                if feature != NO_FEATURE and undo_count < len(undo_log):
                    key = compute_key(features, feature, _load_float64(values, np.int64(entry)))
                    left = np.uint64(features.table[feature, LEFT_LANE] + n_rows)
                    right = np.uint64(features.table[feature, RIGHT_LANE] + n_rows)
                    tile.keys[left] = tile.keys[right] = key
                    undo_log[np.uint64(undo_count)] = left << np.uint64(32) | right
                    undo_count += 1
            n_rows += 1
        traverse_trees(forest, tile.keys, first_row, tile.row_nodes[:n_rows], margin, leaves)
        for offset_pair in undo_log[:undo_count]:
            tile.keys[offset_pair >> np.uint64(32)] = MIN_KEY
            tile.keys[np.uint32(offset_pair)] = MAX_KEY
        first_row += n_rows
