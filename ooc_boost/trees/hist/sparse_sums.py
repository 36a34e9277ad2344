"""Accumulating the entries of sparse feature groups.

A group has up to 65,536 cells, of which a small node touches few. So a batch may list each slot's entries
instead of summing them. A list is a chain of runs in `HistogramBatch.shared_words`. A run is a header, which
is the next run's offset << 32 | its entry count, and the entries.

An entry is the word code << 48 | 1 << 47 | slot << 32 | its two int16 gradients. For int64 gradients, it ends
with the row instead, and is followed by the gradients in a list.
"""

import numpy as np

from ooc_boost.binning.bin_mapper import CODE_SHIFT, ROW_MASK
from ooc_boost.kernels.intrinsics import (
    add_pair,
    atomic_add,
    atomic_exchange,
    load32,
    load64,
    prefetch,
    view_as,
)
from ooc_boost.kernels.jit import Array, inline, int64, subroutine, uint64
from ooc_boost.pipeline.page_file import Page
from ooc_boost.trees.hist.histogram_batch import (
    GROUP_INDEX,
    START,
    HistogramBatch,
    ThreadHistograms,
    flush_accumulator,
    get_queue_index,
    is_near_overflow,
    pack_gradient_pair,
)
from ooc_boost.trees.hist.partitioning import get_sparse_pairs

MAX_LIST_WORDS = 1 << 31
_SLOT_SHIFT, _SELECTED_SHIFT, _CODE_SHIFT = uint64(32), uint64(47), uint64(48)
_CHUNK_ENTRIES = 1 << 14  # selected at once. A chunk adds at most one run to each list.
_PREFETCH_ENTRIES = uint64(24)
_ONE, _TWO = uint64(1), uint64(2)


def estimate_list_words(
    entry_counts: Array, n_pages: int, n_slots: int, n_trees: int, use_int64: bool
) -> Array:
    """Return an upper bound on the words that each group's lists take, given its entries in all pages."""
    run_counts = np.minimum(n_trees * entry_counts, n_slots * (n_pages + entry_counts // _CHUNK_ENTRIES))
    return np.asarray(n_trees * entry_counts * (3 if use_int64 else 1) + run_counts)


@inline
def _get_slot(entry: int) -> int:
    return uint64(entry) >> _SLOT_SHIFT & uint64(0x7FFF)


@subroutine
def _sum_entries(entries: Array, gradients: Array, batch: HistogramBatch, group: int, sums: Array) -> None:
    n_cells, first_cell = uint64(batch.n_cells), uint64(batch.groups[group, START])
    for index in range(uint64(len(entries))):
        # The cells of many nodes do not fit in the cache.
        later = uint64(load64(entries, (index + _PREFETCH_ENTRIES) * uint64(8)))
        prefetch(
            sums, _get_slot(later) * n_cells + first_cell + (later >> _CODE_SHIFT) << uint64(batch.use_int64)
        )
        entry = uint64(entries[index])
        slot, cell = _get_slot(entry), first_cell + (entry >> _CODE_SHIFT)
        if batch.use_int64:
            add_pair(sums, (slot * n_cells + cell) * _TWO, gradients, (entry & ROW_MASK) * uint64(16))
            continue
        word = sums[slot * n_cells + cell] + pack_gradient_pair(entries, index * _TWO)
        if is_near_overflow(word):
            flush_accumulator(batch, slot, cell, word)
            word = 0
        sums[slot * n_cells + cell] = word


@subroutine
def _list_entries(
    entries: Array, gradients: Array, batch: HistogramBatch, group: int, cursors: Array
) -> None:
    """Add a run to the list of each slot that has one of `entries`. `cursors` is uint32[slots] scratch."""
    words = batch.shared_words
    entry_words = 3 if batch.use_int64 else 1
    n_slots = len(batch.is_flushed)
    for slot in range(n_slots):
        cursors[slot] = 0
    for index in range(uint64(len(entries))):
        cursors[_get_slot(entries[index])] += 1
    n_words = entry_words * len(entries)
    for slot in range(n_slots):
        n_words += cursors[slot] > 0
    offset = 1 + atomic_add(batch.list_heads, uint64(0), n_words)  # Offset 0 ends a list.
    for slot in range(n_slots):
        count = int64(cursors[slot])
        if count:
            head = uint64(1 + get_queue_index(batch, group, slot))
            words[offset] = atomic_exchange(batch.list_heads, head, offset) << 32 | count
            cursors[slot] = offset + 1
            offset += 1 + entry_words * count
    for index in range(uint64(len(entries))):
        entry = entries[index]
        cursor = uint64(cursors[_get_slot(entry)])
        cursors[_get_slot(entry)] += entry_words
        words[cursor] = entry
        if batch.use_int64:
            words[cursor + _ONE] = load64(gradients, (uint64(entry) & ROW_MASK) * uint64(16))
            words[cursor + _TWO] = load64(gradients, (uint64(entry) & ROW_MASK) * uint64(16) + uint64(8))


@subroutine
def add_sparse_groups(
    page: Page,
    nodes: Array,
    node_slots: Array,
    gradients: Array,
    batch: HistogramBatch,
    thread: ThreadHistograms,
) -> None:
    """Sum or list the entries of the rows whose node has a slot, for the sparse groups of `batch`."""
    row_words, entries = thread.scratch[0], thread.scratch[1]
    for row in range(uint64(len(nodes))):
        slot_word = uint64(node_slots[nodes[row]])
        payload = row if batch.use_int64 else uint64(load32(gradients, row * uint64(4)))
        row_words[row] = (
            (slot_word & _ONE) << _SELECTED_SHIFT | slot_word >> CODE_SHIFT << _SLOT_SHIFT | payload
        )
    for group in range(batch.n_dense, len(batch.groups)):
        pairs = get_sparse_pairs(page, batch.groups[group, GROUP_INDEX])
        for start in range(0, len(pairs), _CHUNK_ENTRIES):
            n_selected = uint64(0)
            for index in range(uint64(start), uint64(min(start + _CHUNK_ENTRIES, len(pairs)))):
                pair = pairs[index]
                row_word = uint64(row_words[pair & ROW_MASK])
                entries[n_selected] = pair >> CODE_SHIFT << _CODE_SHIFT | row_word
                n_selected += row_word >> _SELECTED_SHIFT
            if batch.uses_lists:
                _list_entries(
                    entries[:n_selected], gradients, batch, group, view_as(thread.scratch[2], np.uint32)
                )
            else:
                _sum_entries(entries[:n_selected], gradients, batch, group, thread.accumulators)


@subroutine
def drain_list(batch: HistogramBatch, group: int, slot: int, sums: Array, codes: Array) -> int:
    """Add a list to `sums`, the words of its group's cells, and zero it.

    Write each code whose sums were zero to `codes`, and return their count. The count stops at `len(codes) -
    1`.
    """
    words = batch.shared_words
    n_codes = uint64(0)
    last_index = uint64(len(codes) - 1)
    offset = uint64(batch.list_heads[1 + get_queue_index(batch, group, slot)])
    while offset:
        header = uint64(words[offset])
        words[offset] = 0
        next_offset = header >> uint64(32)
        prefetch(words, next_offset)
        prefetch(words, next_offset + uint64(8))
        for _ in range(header & uint64(0xFFFF_FFFF)):
            offset += _ONE
            word = words[offset]
            words[offset] = 0
            code = uint64(word) >> _CODE_SHIFT
            if batch.use_int64:
                g, h = words[offset + _ONE], words[offset + _TWO]
                words[offset + _ONE] = words[offset + _TWO] = 0
                offset += _TWO
            else:
                g, h = int64(np.int16(word)), int64(np.int16(word >> 16))
            codes[min(n_codes, last_index)] = code
            n_codes += uint64(sums[code * _TWO] | sums[code * _TWO + _ONE] == 0)
            sums[code * _TWO] += g
            sums[code * _TWO + _ONE] += h
        offset = next_offset
    return int64(min(n_codes, last_index))
