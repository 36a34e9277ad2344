"""Sorting and merging category dictionaries without creating a Python object per string."""

from collections.abc import Sequence

import numpy as np

from ooc_boost.data.batch import Strings
from ooc_boost.data.strings import concatenate_dictionaries, take_strings
from ooc_boost.kernels.jit import Array, inline, int64, kernel, uint64
from ooc_boost.store.sorting import ROW_BITS, ROW_MASK, allocate_sort_buffers, sort_words

_NO_NAMES = Strings.from_iterable([])
_KEY_BYTES = 4
_ALL_EQUAL = -1


@inline
def compare_strings(a_offsets: Array, a_data: Array, a: int, b_offsets: Array, b_data: Array, b: int) -> int:
    """Return a negative number, zero or a positive number if string `a` is <, == or > string `b`."""
    a_start, b_start = uint64(a_offsets[a]), uint64(b_offsets[b])
    a_size, b_size = a_offsets[a + 1] - a_offsets[a], b_offsets[b + 1] - b_offsets[b]
    for offset in range(uint64(min(a_size, b_size))):
        if a_data[a_start + offset] != b_data[b_start + offset]:
            return int64(a_data[a_start + offset]) - int64(b_data[b_start + offset])
    return int64(a_size - b_size)


@inline
def _load_key(data: Array, start: int, stop: int) -> int:
    """Return the first `_KEY_BYTES` bytes of data[start:stop] as a big-endian integer, padded with zeros."""
    key = uint64(0)
    for offset in range(start, start + _KEY_BYTES):
        key = key << uint64(8) | (uint64(data[uint64(offset)]) if offset < stop else uint64(0))
    return key


@kernel
def _rank_strings(offsets: Array, data: Array, used: Array, work: tuple[Array, ...], ranks: Array) -> int:
    """Write the rank of each string in `used` to `ranks`, and return the number of distinct strings.

    `work` is scratch. Its first array, `order`, receives one index into `used` for each rank.

    This is an MSD radix sort. Strings with an equal prefix form a group, whose end and prefix length are
    stored at its first slot. A group is sorted by its next bytes, and finally by length, which distinguishes
    padding from zero bytes.
    """
    order, ends, depths, words, counts = work
    first = n_distinct = 0
    ends[0] = len(used)
    depths[0] = 0
    while first < len(used):
        group = order[first : ends[first]]
        depth = depths[first]
        if len(group) == 1 or depth == _ALL_EQUAL:
            for item in group:
                ranks[used[item]] = n_distinct
            order[n_distinct] = group[0]
            n_distinct += 1
            first += len(group)
            continue
        has_more_bytes = False
        for item in group:
            has_more_bytes |= offsets[used[item] + 1] - offsets[used[item]] > depth
        for slot, item in enumerate(group):
            start, stop = offsets[used[item]], offsets[used[item] + 1]
            key = _load_key(data, start + depth, stop) if has_more_bytes else uint64(stop - start)
            words[0, slot] = key << ROW_BITS | uint64(item)
        ordered = words[sort_words(words, int64(0), len(group), counts)]
        end = len(group)
        next_depth = depth + _KEY_BYTES if has_more_bytes else _ALL_EQUAL
        for slot in range(len(group) - 1, -1, -1):
            group[slot] = ordered[slot] & ROW_MASK
            ends[first + slot] = first + end
            depths[first + slot] = next_depth
            if ordered[slot] >> ROW_BITS != ordered[max(slot - 1, 0)] >> ROW_BITS:
                end = slot
    return n_distinct


@kernel
def _mark_used(codes: Array, is_used: Array) -> None:
    for code in codes:
        if 0 <= code < len(is_used):
            is_used[uint64(int64(code))] = True


@kernel
def _recode_to_ranks(codes: Array, ranks: Array) -> None:
    for row in range(uint64(len(codes))):
        codes[row] = ranks[uint64(int64(codes[row]))] if 0 <= codes[row] < len(ranks) else np.nan


def unify_dictionaries(dictionaries: Sequence[Strings | None], codes: Sequence[Array]) -> Strings:
    """Return one sorted dictionary of the referenced names, and recode the float arrays `codes` in place.

    `codes` are the parts of one column of a block, so they reference at most 65,536 names.
    """
    parts = [dictionary or _NO_NAMES for dictionary in dictionaries]
    names, starts = concatenate_dictionaries(parts)
    spans = [(start, start + len(part)) for start, part in zip(starts, parts, strict=True)]
    is_used = np.zeros(len(names), np.bool_)
    ranks = np.empty(len(names), np.int32)
    for part_codes, (first, last) in zip(codes, spans, strict=True):
        _mark_used(part_codes, is_used[first:last])
    used = np.flatnonzero(is_used)
    order = np.arange(len(used))
    words, _, counts = allocate_sort_buffers(len(used))
    work = order, *np.empty((2, len(used) + 1), np.int64), words, counts
    n_distinct = _rank_strings(names.offsets, names.data, used, work, ranks)
    for part_codes, (first, last) in zip(codes, spans, strict=True):
        _recode_to_ranks(part_codes, ranks[first:last])
    return take_strings(names, used[order[:n_distinct]])
