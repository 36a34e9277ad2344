"""The category names that a model knows for one feature, and the lookup from names to codes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from ooc_boost.data.batch import Dense, Sparse, Strings
from ooc_boost.kernels.jit import Array, inline, kernel

UNKNOWN = -1


class Vocabulary:
    """A category's code is its index in `names`. Immutable, so threads may share it."""

    def __init__(self, names: Strings) -> None:
        self.names = _normalize_arrays(names)
        self._length = len(names)

    def __len__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.names.tolist() == other.names.tolist()

    def lookup_codes(self, dictionary: Strings) -> Array:
        """Return int32[len(dictionary)]: the code of each name, or `UNKNOWN`."""
        return self._lookup(self._table, _normalize_arrays(dictionary), insert=False)

    @cached_property
    def _table(self) -> Array:
        # The load factor is at most 1/4, so that the probe sequence of an unknown name is short.
        table = np.full(1 << (4 * len(self)).bit_length(), UNKNOWN, np.int32)
        self._lookup(table, self.names, insert=True)
        return table

    def _lookup(self, table: Array, strings: Strings, insert: bool) -> Array:
        codes = np.empty(len(strings), np.int32)
        _probe(table, self.names.offsets, self.names.data, strings.offsets, strings.data, insert, codes)
        return codes


def estimate_vocabulary_bytes(vocabularies: Iterable[Vocabulary]) -> int:
    """Return the memory of the names, offsets and hash tables of `vocabularies`."""
    return sum(len(vocabulary.names.data) + 32 * len(vocabulary) for vocabulary in vocabularies)


def apply_codes(
    features: Dense | Sparse, codes: Mapping[int, Array]
) -> tuple[Dense | Sparse, dict[int, int]]:
    """Replace each dictionary index by its entry in the int32 array `codes[feature_id]`.

    Returns a copy of `features` without those dictionaries, and each feature's count of `UNKNOWN` values.
    """
    dictionaries = {
        feature: names for feature, names in features.dictionaries.items() if feature not in codes
    }
    result = replace(features, values=features.values.copy("F"), dictionaries=dictionaries)
    if isinstance(result, Dense):
        return result, {feature: _recode(result.get_column(feature), codes[feature]) for feature in codes}
    ids = sorted(codes)
    starts = np.cumsum([0, *(len(codes[feature]) for feature in ids)])
    categorical = np.array(ids, np.uint64)
    columns = categorical.searchsorted(result.ids)
    is_recoded = categorical.take(columns, mode="clip") == result.ids
    columns = columns[is_recoded]
    indices = starts[columns] + result.values[is_recoded].astype(np.int64)
    result.values[is_recoded] = values = np.concatenate([codes[feature] for feature in ids])[indices]
    unknown_counts = np.bincount(columns[values == UNKNOWN], minlength=len(ids))
    return result, dict(zip(ids, unknown_counts.tolist(), strict=True))


@kernel
def _recode(column: Array, codes: Array) -> int:
    """Overwrite each valid index in `column` with its entry in `codes`. Return the count of `UNKNOWN`."""
    unknown_count = 0
    for row in range(len(column)):
        if 0 <= column[row] < len(codes):
            code = codes[np.uint64(np.int64(column[row]))]
            column[row] = code
            unknown_count += code == UNKNOWN
    return unknown_count


def _normalize_arrays(strings: Strings) -> Strings:
    """Return `strings` in contiguous, writable arrays, so that the kernel compiles once."""
    return Strings(
        np.require(strings.offsets, np.int64, ["C", "W"]), np.require(strings.data, np.uint8, ["C", "W"])
    )


@inline
def _hash(text: Array) -> int:
    state = np.uint64(0xCBF29CE484222325)
    for byte in text:
        state = (state ^ np.uint64(byte)) * np.uint64(0x100000001B3)
    return int((state * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33))


@inline
def _is_equal(first: Array, second: Array) -> bool:
    if len(first) != len(second):
        return False
    n_equal = 0
    while n_equal < len(first) and first[n_equal] == second[n_equal]:
        n_equal += 1
    return n_equal == len(first)


@kernel
def _probe(
    table: Array,
    name_offsets: Array,
    name_data: Array,
    offsets: Array,
    data: Array,
    insert: bool,
    codes: Array,
) -> None:
    """Write each string's code to `codes`. With `insert`, the strings are the names and fill `table`."""
    mask = len(table) - 1
    for index in range(len(codes)):
        text = data[offsets[index] : offsets[index + 1]]
        slot = np.int64(_hash(text)) & mask
        code = table[slot]
        while code != UNKNOWN and not _is_equal(text, name_data[name_offsets[code] : name_offsets[code + 1]]):
            slot = (slot + 1) & mask
            code = table[slot]
        if insert and code == UNKNOWN:
            table[slot] = index
        codes[index] = code
