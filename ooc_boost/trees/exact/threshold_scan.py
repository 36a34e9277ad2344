"""The kernels of `exact` that try every threshold of a sorted column, and partition rows by one.

Gathering entries is bound by memory latency and scanning by arithmetic, so they are separate loops.
"""

from typing import NamedTuple

import numpy as np

from ooc_boost.kernels.intrinsics import prefetch_to_l2, with_columns
from ooc_boost.kernels.jit import Array, inline, int64, kernel, uint64
from ooc_boost.trees.category_search import search_categorical_feature
from ooc_boost.trees.exact.records import (
    ENTRY_INDEX,
    GATHERED_WORDS,
    decode_gradients,
    gather_entries,
    get_slot,
)
from ooc_boost.trees.split_gain import (
    Record,
    SplitParams,
    can_improve_split,
    get_score_threshold,
    update_best_split,
)
from ooc_boost.trees.value_scan import ValuePartitionTable, partition_row

# One node's state while a column is scanned, padded to a cache line.
SCAN_CURSOR = np.dtype(
    [
        ("g", "i8"),  # the sums of the entries so far
        ("h", "i8"),
        ("last_value", "f8"),
        ("total_g", "f8"),
        ("total_h", "f8"),
        ("min_score", "f8"),
        ("is_started", "i8"),
        ("padding", "i8"),
    ]
)
_OUTER_EPSILON = np.float32(1e-6)  # XGBoost's, for a threshold beyond a node's last value
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class ScanState(NamedTuple):
    """A range of one tree's nodes, with one worker's best splits and scratch for them."""

    nodes: Array  # NODE[slots]
    splits: Array  # SPLIT[slots]
    cursors: Array  # SCAN_CURSOR[slots]
    started_slots: Array  # uint32[slots]: those that have had an entry in the current column
    use_int64: bool
    scan_order: int  # stored in a split's `bin`, to break ties between the segments of a column


class Carry(NamedTuple):
    """Each node's state after the preceding segments of a column."""

    sums: Array  # int64[slots, 2]
    last_values: Array  # float64[slots]; NaN before a node's first entry


class ScannedColumn(NamedTuple):
    """One scan of a column, or of a segment of it."""

    feature: int
    direction: int  # of its monotone constraint
    mask_column: int  # its column in the allowed mask
    is_forward: bool  # ascending with missing values right, or else descending with them left
    is_last_segment: bool


@inline
def _compute_midpoint(low: float, high: float) -> float:
    """Return XGBoost's float32 midpoint, or `high` if that does not separate the two values."""
    middle = (np.float32(low) + np.float32(high)) * np.float32(0.5)
    return np.float64(middle) if low < middle <= high and np.float32(low) < middle else high


@inline
def _compute_outer_threshold(last_value: float, is_forward: bool) -> float:
    """Return XGBoost's threshold for a split with all present values of a node on one side."""
    value = np.float32(last_value)
    gap = abs(value) + _OUTER_EPSILON
    if is_forward:
        return np.float64(value + gap) if value > -np.inf else -_FLOAT32_MAX
    return np.float64(value - gap) if value < np.inf else _FLOAT32_MAX


@inline
def _start_cursor(state: ScanState, slot: int, g: int, h: int, last_value: float, is_allowed: bool) -> None:
    cursor = state.cursors[slot]
    node = state.nodes[slot]
    cursor.g, cursor.h = g, h
    cursor.last_value = last_value
    cursor.is_started = 1
    cursor.total_g, cursor.total_h = node.g * node.g_unit, node.h * node.h_unit
    cursor.min_score = get_score_threshold(node, state.splits[slot].gain) if is_allowed else np.inf


@inline
def _can_improve(params: SplitParams, cursor: Record, g_unit: float, h_unit: float) -> bool:
    g, h = cursor.g * g_unit, cursor.h * h_unit
    return can_improve_split(params, g, h, cursor.total_g - g, cursor.total_h - h, cursor.min_score)


@inline
def _try_threshold(
    params: SplitParams, state: ScanState, slot: int, column: ScannedColumn, threshold: float
) -> None:
    cursor = state.cursors[slot]
    node = state.nodes[slot]
    best = state.splits[slot]
    g, h = (cursor.g, cursor.h) if column.is_forward else (node.g - cursor.g, node.h - cursor.h)
    if update_best_split(params, node, best, column.feature, column.direction, g, h):
        best.threshold = threshold
        best.default_left = not column.is_forward
        best.bin = state.scan_order
        cursor.min_score = get_score_threshold(node, best.gain)


@kernel
def scan_entries(
    params: SplitParams,
    state: ScanState,
    entries: tuple[Array, Array],
    entry_range: tuple[int, int, int],
    column: ScannedColumn,
    allowed: Array,
    carry: Carry,
) -> None:
    """Update `state.splits` with the boundary before each gathered entry.

    `entries` has the page's values and the gathered entries. `entry_range` is the first of those to scan, the
    count and the step. After the last segment, the split of present from missing values is also tried.
    """
    values, gathered = entries
    first, count, step = entry_range
    gathered = with_columns(gathered, GATHERED_WORDS)
    g_unit, h_unit = state.nodes[0].g_unit, state.nodes[0].h_unit
    n_started = 0
    for carried_slot, last_value in enumerate(carry.last_values):
        if not np.isnan(last_value):
            is_allowed = len(allowed) == 0 or allowed[carried_slot, column.mask_column]
            g, h = carry.sums[carried_slot, 0], carry.sums[carried_slot, 1]
            _start_cursor(state, uint64(carried_slot), g, h, last_value, is_allowed)
            state.started_slots[n_started] = carried_slot
            n_started += 1
    for index in range(count):
        entry = gathered[uint64(first + index * step)]
        slot = get_slot(entry)
        value = np.float64(values[entry[ENTRY_INDEX]])
        cursor = state.cursors[slot]
        if not cursor.is_started:
            _start_cursor(state, slot, 0, 0, value, len(allowed) == 0 or allowed[slot, column.mask_column])
            state.started_slots[n_started] = slot
            n_started += 1
        if (value != cursor.last_value) & _can_improve(params, cursor, g_unit, h_unit):
            threshold = _compute_midpoint(min(value, cursor.last_value), max(value, cursor.last_value))
            _try_threshold(params, state, slot, column, threshold)
        g, h = decode_gradients(entry, state.use_int64)
        cursor.g, cursor.h = cursor.g + g, cursor.h + h
        cursor.last_value = value
    for started_slot in state.started_slots[:n_started]:
        cursor = state.cursors[started_slot]
        cursor.is_started = 0
        last_value = cursor.last_value
        # No threshold is greater than infinity. The backward scan finds that split.
        has_threshold = not (column.is_forward and last_value == np.inf)
        if column.is_last_segment and has_threshold and _can_improve(params, cursor, g_unit, h_unit):
            if params.absent_is_zero:
                threshold = _compute_midpoint(min(last_value, 0.0), max(last_value, 0.0))
            else:
                threshold = _compute_outer_threshold(last_value, column.is_forward)
            _try_threshold(params, state, uint64(started_slot), column, threshold)


@kernel
def scan_columns(
    params: SplitParams,
    state: ScanState,
    page: tuple[Array, Array, Array],
    columns: tuple[Array, Array, Array],
    prefetch_distance: int,
    buffers: tuple[Array, Array],
    empty_carry: Carry,
) -> None:
    """Update `state.splits` from a page of complete columns: its values, rows and column offsets.

    `columns` has the indices of the columns to scan, the allowed mask, and int64[columns, 3]: the feature
    index, the monotone direction, and whether to scan forward too. `buffers` has the row records, and scratch
    for the gathered entries.
    """
    values, rows, offsets = page
    column_indices, allowed, properties = columns
    records, gathered = buffers
    for index in column_indices:
        n_entries = offsets[index + 1] - offsets[index]
        count = gather_entries(
            rows, offsets[index], n_entries, int64(1), prefetch_distance, records, gathered
        )
        n_forward = count * properties[index, 2]
        n_backward = count
        if params.absent_is_zero:
            n_forward = n_backward = 0
            for entry in gathered[:count, ENTRY_INDEX]:
                n_forward += values[entry] < 0
                n_backward += values[entry] > 0
        for is_forward in (True, False):
            entry_range = (0, n_forward, 1) if is_forward else (count - 1, n_backward, -1)
            if entry_range[1]:
                column = ScannedColumn(
                    properties[index, 0], properties[index, 1], index, is_forward, count > 0
                )
                scan_entries(params, state, (values, gathered), entry_range, column, allowed, empty_carry)


@kernel
def search_category_sums(
    params: SplitParams,
    state: ScanState,
    slots: Array,
    right_categories: Array,
    feature: tuple[int, int],
    sums: Array,
    scratch: tuple[Array, Array],
) -> None:
    """Update `state.splits` and `right_categories` at `slots`, from `sums`, int64[slots, codes, 2].

    `feature` is the feature's index and its vocabulary size.
    """
    feature_index, vocabulary_size = feature
    float_scratch, int_scratch = scratch
    for slot in slots:
        best = state.splits[slot]
        search_categorical_feature(
            params,
            state.nodes[slot],
            best,
            right_categories[slot],
            feature_index,
            sums[slot],
            vocabulary_size,
            float_scratch,
            int_scratch,
        )
        if best.feature == feature_index:
            best.threshold = 0


@kernel
def partition_by_column(
    table: ValuePartitionTable,
    feature: int,
    default_range: tuple[float, float],
    values: Array,
    rows: Array,
    prefetch_distance: int,
    nodes: Array,
) -> None:
    """Update `nodes` for the entries outside `default_range`, within which every split chooses its
    default.
    """
    low, high = default_range
    start, last = 0, len(values) - 1
    while start <= last and values[start] < low:
        prefetch_to_l2(nodes, uint64(rows[uint64(min(start + prefetch_distance, last))]))
        partition_row(table, feature, np.float64(values[uint64(start)]), nodes, uint64(rows[uint64(start)]))
        start += 1
    while last >= start and values[last] >= high:
        prefetch_to_l2(nodes, uint64(rows[uint64(max(last - prefetch_distance, 0))]))
        partition_row(table, feature, np.float64(values[uint64(last)]), nodes, uint64(rows[uint64(last)]))
        last -= 1
