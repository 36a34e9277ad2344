"""Row records, which hold a row's slot and gradients in one cache line, and gathering them in
column order.
"""

import numpy as np

from ooc_boost.kernels.intrinsics import bits_to_float32, float32_to_bits, prefetch_to_l2, with_columns
from ooc_boost.kernels.jit import Array, inline, int64, kernel, uint32, uint64
from ooc_boost.trees.value_scan import NO_SLOT

# A record is uint32 words. The first, its tag, is slot << 2 | two remainder bits. int16 gradients share the
# second word. An int64 gradient was a float32 before it was scaled and rounded, so it is stored exactly as a
# float32 and a remainder of 0 or 1.
INT16_RECORD_WORDS = 2
INT64_RECORD_WORDS = 3
_SLOT_SHIFT = uint64(2)
# The words of a gathered entry. ENTRY_INDEX is its index in the page.
_TAG, ENTRY_INDEX, _G, _H = range(4)
GATHERED_WORDS = 4
# The columns of node totals: a node's sums over a segment of a column, and its last entry there.
_SUM_G, _SUM_H, LAST_ENTRY = range(3)


@kernel
def fill_records(nodes: Array, node_slots: Array, gradients: Array, records: Array) -> bool:
    """Write `records`, uint32[rows, words]. Return whether they represent `gradients` exactly.

    Rows whose gradient and hessian are zero get NO_SLOT.
    """
    lost_bits = 0
    for row in range(uint64(len(nodes))):
        g, h = int64(gradients[row, 0]), int64(gradients[row, 1])
        tag = int64(node_slots[nodes[row]] if g | h else NO_SLOT) << 2
        if gradients.itemsize == 2:
            records[row, 0] = tag
            records[row, 1] = g & 0xFFFF | h << 16
        else:
            remainder_g, remainder_h = g - int64(np.float32(g)), h - int64(np.float32(h))
            records[row, 0] = tag | remainder_g | remainder_h << 1
            records[row, 1], records[row, 2] = float32_to_bits(np.float32(g)), float32_to_bits(np.float32(h))
            lost_bits |= (remainder_g | remainder_h) >> 1
    return lost_bits == 0


@inline
def get_slot(entry: Array) -> int:
    """Return the slot of a gathered entry."""
    return uint64(entry[_TAG]) >> _SLOT_SHIFT


@inline
def decode_gradients(entry: Array, use_int64: bool) -> tuple[int, int]:
    """Return the quantized gradient and hessian of a gathered entry."""
    tag = entry[_TAG]
    g, h = entry[_G], entry[_H]
    if use_int64:
        return int64(bits_to_float32(g)) + (tag & 1), int64(bits_to_float32(h)) + (tag >> 1 & 1)
    return int64(np.int32(g)), int64(np.int32(h))


@inline
def _gather_entries(
    rows: Array, entries: tuple[int, int, int], distance: int, records: Array, out: Array, use_int64: bool
) -> int:
    first, count, step = entries
    last_entry = uint64(len(rows) - 1)
    out = with_columns(out, GATHERED_WORDS)
    n_gathered = uint64(0)
    for index in range(count):
        entry = uint64(first + index * step)
        later_row = rows[min(entry + uint64(distance * step), last_entry)]
        prefetch_to_l2(records, later_row * uint64(records.shape[1]))
        record = records[rows[entry]]
        tag = record[0]
        if use_int64:
            g, h = record[1], record[2]
        else:
            g, h = uint32(np.int16(record[1])), uint32(np.int16(record[1] >> 16))
        out[n_gathered, _TAG] = tag
        out[n_gathered, ENTRY_INDEX] = entry
        out[n_gathered, _G], out[n_gathered, _H] = g, h
        n_gathered += uint64(tag >> _SLOT_SHIFT != NO_SLOT)
    return int64(n_gathered)


@kernel
def gather_entries(
    rows: Array, first: int, count: int, step: int, prefetch_distance: int, records: Array, out: Array
) -> int:
    """Of `count` entries from `first` by `step`, write those whose row has a slot to `out`, and count them.

    `rows` has the row of each entry of a page. `out` is uint32[entries, PICKED_WORDS].
    """
    entries = first, count, step
    if records.shape[1] == INT64_RECORD_WORDS:
        int64_records = with_columns(records, INT64_RECORD_WORDS)
        return _gather_entries(rows, entries, prefetch_distance, int64_records, out, True)
    int16_records = with_columns(records, INT16_RECORD_WORDS)
    return _gather_entries(rows, entries, prefetch_distance, int16_records, out, False)


@kernel
def sum_gradients_by_node(gathered: Array, use_int64: bool, totals: Array) -> None:
    """Add `gathered` to the node `totals`, int64[slots, 3], and record each node's last entry there."""
    gathered = with_columns(gathered, GATHERED_WORDS)
    totals = with_columns(totals, 3)
    for index in range(uint64(len(gathered))):
        entry = gathered[index]
        total = totals[get_slot(entry)]
        g, h = decode_gradients(entry, use_int64)
        total[_SUM_G], total[_SUM_H] = total[_SUM_G] + g, total[_SUM_H] + h
        total[LAST_ENTRY] = entry[ENTRY_INDEX]


@kernel
def sum_gradients_by_category(values: Array, gathered: Array, use_int64: bool, sums: Array) -> None:
    """Add `gathered` to `sums`, int64[slots, codes, 2], whose first code is `values[0]`."""
    for entry in gathered:
        g, h = decode_gradients(entry, use_int64)
        cell = sums[get_slot(entry), uint64(values[entry[ENTRY_INDEX]] - values[0])]
        cell[0], cell[1] = cell[0] + g, cell[1] + h
