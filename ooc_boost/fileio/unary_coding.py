"""Elias-Fano coding of ascending uint32 items: the low halves as they are, and the high halves in unary.

Item `i` sets bit `i + high half` of the 64-bit words that follow the low halves.
"""

import numpy as np

from ooc_boost.errors import CorruptionError
from ooc_boost.kernels.intrinsics import count_set_bits, count_trailing_zeros, load64, view_as
from ooc_boost.kernels.jit import Array, int64, kernel, uint64

_HALF_BITS = uint64(16)
_ONE = uint64(1)


@kernel
def _encode_items(items: Array, low_halves: Array, words: Array) -> None:
    for index in range(uint64(len(items))):
        low_halves[index] = items[index]
        bit = index + (items[index] >> _HALF_BITS)
        words[bit >> uint64(6)] |= _ONE << (bit & uint64(63))


@kernel
def _decode_items(record: Array, items: Array) -> bool:
    """Fill `items`, and return whether `record` has exactly that many."""
    low_halves, word_bytes = view_as(record, np.uint16), record[2 * len(items) :]
    index = uint64(0)
    for offset in range(uint64(0), uint64(len(word_bytes) & -8), uint64(8)):
        word = uint64(load64(word_bytes, offset))
        if int64(index) + count_set_bits(word) > len(items):
            return False
        while word:
            high_half = offset * uint64(8) + uint64(count_trailing_zeros(word)) - index
            items[index] = high_half << _HALF_BITS | low_halves[index]
            word &= word - _ONE
            index += _ONE
    return int64(index) == len(items)


class UnaryPacker:
    """The coding of `items`, whose high halves ascend. `size` is known before the record is built."""

    def __init__(self, items: Array) -> None:
        self._items = items
        self._n_words = (len(items) + (int(items[-1]) >> 16) + 63) // 64 if len(items) else 0
        self.size = 2 * len(items) + 8 * self._n_words

    def build_record(self) -> Array:
        """Return the record as uint8[size]."""
        low_halves, words = np.empty(len(self._items), np.uint16), np.zeros(self._n_words, np.uint64)
        _encode_items(self._items, low_halves, words)
        return np.concatenate([low_halves.view(np.uint8), words.view(np.uint8)])


def decode_unary(record: Array, items: Array) -> None:
    """Fill uint32 `items` from a `UnaryPacker` record."""
    if not _decode_items(record, items):
        raise CorruptionError("a unary-coded record is malformed")
