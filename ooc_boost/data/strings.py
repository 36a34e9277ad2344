"""Arrays of byte strings: dictionary encoding, selection, concatenation and 64-bit keys."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ooc_boost.data.batch import Strings
from ooc_boost.kernels.intrinsics import load64, store64
from ooc_boost.kernels.jit import Array, inline, kernel

_WORD_BYTES = np.uint64(8)
_ONE = np.uint64(1)
_TEN = np.uint64(10)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WORD_BITS = np.uint64(32)


def encode_strings(offsets: Array, data: Array, items: Array) -> tuple[Array, Strings]:
    """Dictionary-encode the strings at the int32 indices `items`, in which -1 is missing.

    Returns float codes with NaN for missing, and the distinct strings in order of first occurrence.
    """
    max_count = min(len(items), len(offsets) - 1)
    offsets = _to_read_only(offsets.astype(np.int64, copy=False))
    data = _to_read_only(data)
    codes = np.empty(len(items), np.float32 if max_count < 1 << 24 else np.float64)
    item_codes = np.full(len(offsets) - 1, -1, np.int32)
    table = np.zeros(1 << (2 * max_count).bit_length(), np.uint64)
    first_items = np.empty(max_count, np.int64)
    count = _encode_items(offsets, data, items, item_codes, table, codes, first_items)
    return codes, take_strings(Strings(offsets, data), first_items[:count])


def take_strings(strings: Strings, indices: Array) -> Strings:
    """Return a copy of the strings at `indices`."""
    source_offsets = _to_read_only(strings.offsets)
    offsets = np.empty(len(indices) + 1, np.int64)
    data = np.empty(_accumulate_lengths(source_offsets, indices, offsets), np.uint8)
    _copy_strings(source_offsets, _to_read_only(strings.data), indices, data)
    return Strings(offsets, data)


def concatenate_strings(parts: Sequence[Strings]) -> Strings:
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]))
    return Strings(offsets, np.concatenate([part.data[: part.offsets[-1]] for part in parts]))


def concatenate_dictionaries(dictionaries: Sequence[Strings]) -> tuple[Strings, list[int]]:
    """Return the concatenation, which has a repeated object once, and each dictionary's start index."""
    distinct = {id(names): names for names in dictionaries}
    starts = dict(zip(distinct, accumulate(map(len, distinct.values()), initial=0), strict=False))
    return concatenate_strings(list(distinct.values())), [starts[id(names)] for names in dictionaries]


def to_indices(codes: Array) -> Array:
    """Return the float `codes` as int32, with -1 for NaN."""
    return np.where(np.isnan(codes), np.float32(-1), codes).astype(np.int32)


def compute_keys(strings: Strings) -> Array:
    """Return a uint64 for each string: the value of a canonical decimal integer, or else a hash."""
    keys = np.empty(len(strings), np.uint64)
    _fill_keys(_to_read_only(strings.offsets), _to_read_only(strings.data), keys)
    return keys


def _to_read_only(array: Array) -> Array:
    """Give Arrow's buffers and numpy's arrays one type, so that each kernel compiles once."""
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view


@inline
def _load_word(text: Array, offset: np.uint64, end: np.uint64) -> Any:
    """Return up to eight bytes of `text` from `offset`, excluding those from `end` on."""
    if offset + _WORD_BYTES <= np.uint64(len(text)):
        word = np.uint64(load64(text, offset))
    else:
        word = np.uint64(0)
        for index in range(offset, end):
            word |= np.uint64(text[index]) << ((index - offset) * _WORD_BYTES)
    return word << ((_WORD_BYTES - min(end - offset, _WORD_BYTES)) * _WORD_BYTES)


@inline
def _hash(text: Array, start: np.uint64, end: np.uint64) -> np.uint64:
    hashed = (end - start + _ONE) * _HASH_MULTIPLIER
    while start < end:
        hashed = (hashed ^ _load_word(text, start, end)) * _HASH_MULTIPLIER
        hashed = (hashed ^ (hashed >> _HALF_WORD_BITS)) * _HASH_MULTIPLIER
        hashed ^= hashed >> _HALF_WORD_BITS
        start += _WORD_BYTES
    return hashed


@kernel
def _encode_items(
    offsets: Array,
    text: Array,
    items: Array,
    item_codes: Array,
    table: Array,
    codes: Array,
    first_items: Array,
) -> np.uint64:
    """Fill `codes` and `first_items`, and return the distinct count.

    `item_codes` caches each string's code. A slot of `table` holds half a hash and a code plus one.
    """
    count = np.uint64(0)
    mask = np.uint64(len(table) - 1)
    for row in range(len(items)):
        if items[row] < 0:
            codes[row] = np.nan
            continue
        item = np.uint64(items[row])
        if item_codes[item] < 0:
            start, end = np.uint64(offsets[item]), np.uint64(offsets[item + _ONE])
            hashed = _hash(text, start, end)
            slot = hashed & mask
            while table[slot] and not (
                table[slot] >> _HALF_WORD_BITS == hashed >> _HALF_WORD_BITS
                and _is_equal(
                    text, start, end, offsets, np.uint64(first_items[np.uint32(table[slot]) - _ONE])
                )
            ):
                slot = (slot + _ONE) & mask
            if not table[slot]:
                first_items[count] = item
                count += _ONE
                table[slot] = (hashed >> _HALF_WORD_BITS << _HALF_WORD_BITS) | count
            item_codes[item] = np.uint32(table[slot]) - _ONE
        codes[row] = item_codes[item]
    return count


@inline
def _is_equal(text: Array, start: np.uint64, end: np.uint64, offsets: Array, item: np.uint64) -> bool:
    other_start, other_end = np.uint64(offsets[item]), np.uint64(offsets[item + _ONE])
    is_equal = bool(other_end - other_start == end - start)
    while is_equal and start < end:
        is_equal = _load_word(text, start, end) == _load_word(text, other_start, other_end)
        start += _WORD_BYTES
        other_start += _WORD_BYTES
    return is_equal


@kernel
def _accumulate_lengths(offsets: Array, indices: Array, out: Array) -> int:
    """Write the offsets of the concatenated strings at `indices` to `out`, and return their total length."""
    out[0] = total = 0
    for item, index in enumerate(indices):
        total += offsets[index + 1] - offsets[index]
        out[item + 1] = total
    return total


@kernel
def _copy_strings(offsets: Array, data: Array, indices: Array, out: Array) -> None:
    """Write the bytes of the strings at `indices` consecutively to `out`."""
    target = np.uint64(0)
    for index in indices:
        start = np.uint64(offsets[index])
        size = np.uint64(offsets[index + 1]) - start
        # Whole words overrun the string by up to 7 bytes, which the next string overwrites.
        if start + size + _WORD_BYTES <= np.uint64(len(data)) and target + size + _WORD_BYTES <= np.uint64(
            len(out)
        ):
            step = np.uint64(0)
            while step < size:
                store64(out, target + step, load64(data, start + step))
                step += _WORD_BYTES
        else:
            for offset in range(size):
                out[target + offset] = data[start + offset]
        target += size


@kernel
def _fill_keys(offsets: Array, text: Array, keys: Array) -> None:
    for item in range(len(keys)):
        start, end = np.uint64(offsets[item]), np.uint64(offsets[item + 1])
        is_negative = (end - start > _ONE) & (text[start] == ord("-"))
        offset = start + np.uint64(is_negative)
        is_number = (offset < end) & ((text[offset] != ord("0")) | (end - start == _ONE))
        number = np.uint64(0)
        while is_number and offset < end:
            digit = np.uint64(text[offset]) - np.uint64(ord("0"))
            is_number = (digit < _TEN) & (number <= (np.uint64(2**64 - 1) - digit) // _TEN)
            number = number * _TEN + digit
            offset += _ONE
        if not is_number:
            keys[item] = _hash(text, start, end)
        else:
            keys[item] = np.uint64(0) - number if is_negative else number
