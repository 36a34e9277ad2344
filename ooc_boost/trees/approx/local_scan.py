"""The kernels of local proposals.

A pair is one feature at one node. Its key is node_index * n_features + feature_index.
"""

from typing import NamedTuple

import numpy as np

from ooc_boost.kernels.intrinsics import atomic_add, with_columns
from ooc_boost.kernels.jit import Array, inline, int64, kernel, uint64
from ooc_boost.kernels.search import find_upper_bound
from ooc_boost.store.block import Stripe
from ooc_boost.trees.category_search import search_categorical_feature
from ooc_boost.trees.split_gain import Record, SplitParams
from ooc_boost.trees.split_search import create_screen, find_zero_bin, screen_boundaries, search_boundaries

# While it is regrouped, an entry of a stripe is one word: column << 40 | run << 16 | row.
_RUN_SHIFT = uint64(16)
_COLUMN_SHIFT = uint64(40)
_RUN_MASK = uint64((1 << 24) - 1)
# One node's state while a column is scanned.
BIN_CURSOR = np.dtype(
    [
        ("g", "i8"),  # the sums that have not been added to the current bin yet
        ("h", "i8"),
        ("start", "i8"),  # the range of the pair's bins
        ("stop", "i8"),
        ("bin", "i8"),
        ("is_started", "i8"),
        ("upper_cut", "f8"),  # of the current bin
        ("last_value", "f8"),
    ]
)


class PairBins(NamedTuple):
    """The concatenated bins of a set of pairs."""

    keys: Array  # int64[pairs], ascending
    starts: Array  # int64[pairs + 1]
    cuts: Array  # float64[bins]; empty if the features are categorical
    sums: Array  # int64[bins, 2]


@kernel
def _group_entries_by_slot(
    stripe: Stripe, features: Array, row_slots: Array, slot_ends: Array, words: Array, out: Stripe
) -> int:
    """Counting-sort the entries by slot, and write them to `out` with a column for each pair.

    Return the number of pairs. `slot_ends` is zeroed int64[slots + 1] scratch, and `words` is uint64[entries]
    scratch. Rows with a higher slot are omitted. The ids of `out` are slot << 32 | column.
    """
    n_slots = uint64(len(slot_ends) - 1)
    for column, feature in enumerate(features):
        first, last = stripe.run_starts[column], stripe.run_starts[column + (feature >= 0)]
        for entry in range(uint64(stripe.entry_starts[first]), uint64(stripe.entry_starts[last])):
            slot_ends[min(uint64(row_slots[stripe.rows[entry]]), n_slots)] += 1
    total = 0
    for index in range(len(slot_ends)):
        count = slot_ends[index]
        slot_ends[index] = total
        total += count
    for column, feature in enumerate(features):
        first, last = stripe.run_starts[column], stripe.run_starts[column + (feature >= 0)]
        run = uint64(first)
        for entry in range(uint64(stripe.entry_starts[first]), uint64(stripe.entry_starts[last])):
            row = stripe.rows[entry]
            slot = min(uint64(row_slots[row]), n_slots)
            offset = uint64(slot_ends[slot])
            words[offset] = uint64(column) << _COLUMN_SHIFT | run << _RUN_SHIFT | row
            slot_ends[slot] = offset + uint64(1)
            run += uint64(entry + uint64(1) == stripe.entry_starts[run + uint64(1)])
    n_pairs = n_runs = start = uint64(0)
    for slot in range(n_slots):
        previous = ~uint64(0)
        for entry in range(start, uint64(slot_ends[slot])):
            word = words[entry]
            if (word ^ previous) >> _COLUMN_SHIFT:
                out.ids[n_pairs] = slot << uint64(32) | word >> _COLUMN_SHIFT
                out.run_starts[n_pairs] = n_runs
                n_pairs += uint64(1)
            # Written unconditionally to avoid a branch. If no run starts here, the next run overwrites it.
            out.values[n_runs] = stripe.values[word >> _RUN_SHIFT & _RUN_MASK]
            out.entry_starts[n_runs] = entry
            out.rows[entry] = word
            n_runs += uint64((word ^ previous) >> _RUN_SHIFT != 0)
            previous = word
        start = uint64(slot_ends[slot])
    out.run_starts[n_pairs] = n_runs
    out.entry_starts[n_runs] = start
    return int64(n_pairs)


def group_by_node(
    stripe: Stripe, features: Array, row_slots: Array, n_slots: int
) -> tuple[Stripe, Array, Array]:
    """Return a stripe with a column for each pair that has an entry, and each pair's slot and feature.

    `row_slots` is uint32[rows]. Columns with a negative entry in `features` are omitted.
    """
    n_entries = len(stripe.rows)
    max_pairs = min(n_entries, n_slots * len(features))
    out = Stripe(
        ids=np.empty(max_pairs, np.uint64),
        kinds=np.zeros(max_pairs, np.uint8),
        run_starts=np.empty(max_pairs + 1, np.int64),
        values=np.empty(n_entries),
        entry_starts=np.empty(n_entries + 1, np.uint32),
        rows=np.empty(n_entries, np.uint16),
    )
    slot_ends = np.zeros(n_slots + 1, np.int64)
    n_pairs = _group_entries_by_slot(
        stripe, features, row_slots, slot_ends, np.empty(n_entries, np.uint64), out
    )
    out = out._replace(
        ids=out.ids[:n_pairs], kinds=out.kinds[:n_pairs], run_starts=out.run_starts[: n_pairs + 1]
    )
    pairs = out.ids.view(np.int64)
    return out, pairs >> 32, features[pairs & 0xFFFF_FFFF]


@inline
def _start_cursor(cursor: Record, bins: PairBins, key: int) -> None:
    """Point `cursor` at the bins of pair `key`. The range is empty if `bins` lacks that pair."""
    pair = find_upper_bound(bins.keys, int64(0), len(bins.keys) - 1, key - 1)
    cursor.start = cursor.bin = bins.starts[pair]
    cursor.stop = bins.starts[pair + (bins.keys[pair] == key)]
    cursor.upper_cut = -np.inf
    cursor.is_started = 1


@inline
def _flush_cursor(cursor: Record, sums: Array) -> None:
    if cursor.bin < cursor.stop:
        atomic_add(sums, uint64(2 * cursor.bin), cursor.g)
        atomic_add(sums, uint64(2 * cursor.bin + 1), cursor.h)
    cursor.g = cursor.h = 0


@inline
def _advance_cursor(cursor: Record, bins: PairBins, value: float) -> None:
    """Move `cursor` to the bin of `value`, which is a category code if there are no cuts."""
    if len(bins.cuts) == 0:
        cursor.bin = min(cursor.start + int64(value), cursor.stop)
        return
    while cursor.bin + 1 < cursor.stop and bins.cuts[cursor.bin + 1] <= value:
        cursor.bin += 1
    cursor.upper_cut = bins.cuts[cursor.bin + 1] if cursor.bin + 1 < cursor.stop else np.inf


@kernel
def add_stripe(
    stripe: Stripe,
    features: Array,
    row_slots: Array,
    gradients: Array,
    key_layout: tuple[int, int],
    bins: PairBins,
    scratch: tuple[Array, Array],
) -> None:
    """Add `gradients`, int64[rows, 2], atomically to `bins.sums`, for the pairs that `bins` has.

    `key_layout` has the node index of slot 0, and the number of features. `scratch` has zeroed
    BIN_CURSOR[slots] and int64[slots]. Higher slots and negative `features` are skipped.
    """
    first_node, n_features = key_layout
    cursors, started_slots = scratch
    gradients = with_columns(gradients, 2)
    for column, feature in enumerate(features):
        first, last = stripe.run_starts[column], stripe.run_starts[column + (feature >= 0)]
        run = uint64(first)
        n_started = 0
        for entry in range(uint64(stripe.entry_starts[first]), uint64(stripe.entry_starts[last])):
            row = stripe.rows[entry]
            value = stripe.values[run]
            run += uint64(entry + uint64(1) == stripe.entry_starts[run + uint64(1)])
            slot = row_slots[row]
            if slot >= len(cursors):
                continue
            cursor = cursors[slot]
            if not cursor.is_started:
                _start_cursor(cursor, bins, (first_node + slot) * n_features + feature)
                started_slots[n_started] = slot
                n_started += 1
                _advance_cursor(cursor, bins, value)
            elif value >= cursor.upper_cut and value != cursor.last_value:
                _flush_cursor(cursor, bins.sums)
                _advance_cursor(cursor, bins, value)
            cursor.g, cursor.h = cursor.g + gradients[row, 0], cursor.h + gradients[row, 1]
            cursor.last_value = value
        for started_slot in started_slots[:n_started]:
            _flush_cursor(cursors[started_slot], bins.sums)
            cursors[started_slot].is_started = 0


@kernel
def search_pairs(
    params: SplitParams,
    bins: PairBins,
    pair_range: tuple[int, int],
    features: tuple[Array, Array],
    nodes: Array,
    best: tuple[Array, Array],
    scratch: tuple[Array, Array],
) -> None:
    """Update `best`, one worker's splits and right categories by node index, from a range of pairs.

    `features` has every feature's vocabulary size and monotone direction. A split at bin 0 gets the minimum
    value as its threshold, which the caller replaces.
    """
    vocabulary_sizes, directions = features
    splits, right_categories = best
    float_scratch, int_scratch = scratch
    for pair in range(*pair_range):
        node_index, feature = divmod(bins.keys[pair], len(directions))
        node = nodes[node_index]
        split = splits[node_index]
        sums = bins.sums[bins.starts[pair] : bins.starts[pair + 1]]
        cuts = bins.cuts[bins.starts[pair] :]
        vocabulary_size = vocabulary_sizes[feature]
        if vocabulary_size:
            codes = right_categories[node_index]
            search_categorical_feature(
                params, node, split, codes, feature, sums, vocabulary_size, float_scratch, int_scratch
            )
        elif screen_boundaries(create_screen(params, node), node, split.gain, sums, float_scratch):
            zero_bin = find_zero_bin(params, cuts, len(sums))
            direction = directions[feature]
            search_boundaries(params, node, split, feature, direction, len(sums), zero_bin, float_scratch)
        if split.feature == feature:
            split.threshold = 0.0 if vocabulary_size else cuts[split.bin]
