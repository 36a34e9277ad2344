"""Reading one block: its targets, its directory of columns, and stripes of sorted columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ooc_boost.data.batch import Strings, Targets
from ooc_boost.errors import CorruptionError
from ooc_boost.fileio.byte_shuffle import load_word, unpack_planes, unshuffle_array
from ooc_boost.fileio.container import ContainerReader
from ooc_boost.kernels.jit import Array, inline, int64, kernel, uint64
from ooc_boost.store.sorting import CATEGORY, FLOAT32, FLOAT64, decode_key

# Record indices within a block. Each stripe has two records, and the dictionaries follow the stripes.
TARGETS, DIRECTORY, FIRST_STRIPE = range(3)
BOUNDS_TAG = 1 << 63  # the metadata of the optional last record, which has the bounds of each column
_NO_ROW_PLANES = np.empty((2, 0), np.uint8)


@dataclass(frozen=True)
class BlockDirectory:
    """The columns that have an entry in a block."""

    ids: Array  # uint64, ascending
    kinds: Array  # uint8
    n_entries: Array  # uint32
    n_runs: Array  # uint32: the count of distinct values
    stripe_bounds: Array  # int64[stripes + 1]: stripe s has the columns from bounds[s] to bounds[s + 1]

    @property
    def nbytes(self) -> int:
        arrays = self.ids, self.kinds, self.n_entries, self.n_runs, self.stripe_bounds
        return sum(array.nbytes for array in arrays)


class Stripe(NamedTuple):
    """Sorted columns. A column is a list of runs; a run is a value and the rows that hold it, ascending."""

    ids: Array  # uint64[columns]
    kinds: Array  # uint8[columns]
    run_starts: Array  # int64[columns + 1]
    values: Array  # float64[runs], ascending in each column; for categories, indices into the dictionary
    entry_starts: Array  # uint32[runs + 1]
    rows: Array  # uint16[entries]; empty if read with `with_rows=False`


@inline
def _decode_wide_values(planes: Array, first_run: int, values: Array) -> bool:
    """Fill `values` from the byte planes of their 64-bit key deltas, and return whether they ascend."""
    key = uint64(0)
    previous = -np.inf
    is_ascending = True
    for run in range(len(values)):
        for byte in range(8):
            key += uint64(planes[byte, first_run + run]) << uint64(8 * byte)
        value = decode_key(key, FLOAT64)
        is_ascending &= value >= previous
        values[run] = previous = value
    return is_ascending


@inline
def _decode_values(planes: Array, first_run: int, kind: int, keys: Array, values: Array) -> bool:
    """Do the same for 32-bit deltas. Only the prefix sum is sequential, so it has a loop of its own."""
    n_runs = uint64(len(values))
    for run in range(n_runs):
        keys[run] = load_word(planes, uint64(0), uint64(first_run) + run)
    key = uint64(0)
    for run in range(n_runs):
        key += keys[run]
        keys[run] = key
    for run in range(uint64(0 if kind == CATEGORY else len(values))):
        values[run] = decode_key(keys[run], FLOAT32)
    for run in range(uint64(len(values) if kind == CATEGORY else 0)):
        values[run] = keys[run]
    return bool(key < (n_runs if kind == CATEGORY else uint64(1 << 32)) and values[0] <= values[-1])


@inline
def _decode_lengths(planes: Array, entry_starts: Array) -> int:
    """Fill `entry_starts` from the two byte planes of the run lengths minus one, and return the last."""
    entry = entry_starts[0] = uint64(0)
    for run in range(uint64(planes.shape[1])):
        entry += (planes[0, run] | uint64(planes[1, run]) << uint64(8)) + uint64(1)
        entry_starts[run + uint64(1)] = entry
    return int64(entry)


@inline
def _decode_rows(planes: Array, rows: Array) -> int:
    """Fill `rows` from the two byte planes of their deltas, and return the largest row."""
    total = uint64(0)
    max_row = np.uint16(0)
    for entry in range(uint64(len(rows))):
        total += planes[0, entry] | uint64(planes[1, entry]) << uint64(8)
        rows[entry] = total
    for entry in range(uint64(len(rows))):
        max_row = max(max_row, rows[entry])
    return uint64(max_row)


@kernel
def _decode_stripe(
    stripe: Stripe, counts: tuple[Array, Array], n_rows: int, planes: tuple[Array, ...], keys: Array
) -> bool:
    """Fill `stripe` from `planes`, and return whether they are consistent with `counts` and `n_rows`.

    `counts` has the run and entry count of each column. `planes` has the byte planes of the 32-bit deltas,
    the 64-bit deltas, the run lengths and the rows. `keys` is uint32[n_rows] scratch.
    """
    n_runs, n_entries = counts
    planes32, planes64, length_planes, row_planes = planes
    stripe.run_starts[0] = n64 = total_entries = 0
    for column in range(len(n_runs)):
        stripe.run_starts[column + 1] = stripe.run_starts[column] + n_runs[column]
        n64 += n_runs[column] * (stripe.kinds[column] == FLOAT64)
        total_entries += n_entries[column]
    n32 = stripe.run_starts[-1] - n64
    if (n32, n64, n32 + n64) != (planes32.shape[1], planes64.shape[1], length_planes.shape[1]):
        return False
    if len(stripe.rows) not in (0, total_entries) or _decode_rows(row_planes, stripe.rows) >= uint64(n_rows):
        return False
    is_valid = _decode_lengths(length_planes, stripe.entry_starts) == total_entries
    offset32 = offset64 = 0
    for column in range(len(n_runs)):
        start, stop = stripe.run_starts[column], stripe.run_starts[column + 1]
        is_valid &= stripe.entry_starts[stop] - stripe.entry_starts[start] == n_entries[column]
        if stripe.kinds[column] == FLOAT64:
            is_valid &= _decode_wide_values(planes64, offset64, stripe.values[start:stop])
            offset64 += stop - start
        else:
            is_valid &= _decode_values(
                planes32, offset32, stripe.kinds[column], keys, stripe.values[start:stop]
            )
            offset32 += stop - start
    return is_valid


class Block:
    """The block whose records start at `first_record` in the index of `reader`.

    Records are read on demand. Any that is corrupt or inconsistent raises `CorruptionError`.
    """

    def __init__(self, reader: ContainerReader, first_record: int, n_records: int) -> None:
        self.reader = reader
        self.first_record = first_record
        self.n_records = n_records
        self.entries = reader.index[first_record : first_record + n_records]
        self.block_index = int(self.entries["item"][0])
        self.n_rows = int(self.entries["metadata"][TARGETS])

    def _check(self, condition: object) -> None:
        if not condition:
            raise self.reader.make_corruption_error(self.block_index, "its records are inconsistent")

    def _read_planes(self, record: int, *item_sizes: int) -> list[Array]:
        self._check(record < self.n_records)
        data = self.reader.read(self.first_record + record)
        try:
            return unpack_planes(data, item_sizes)
        except CorruptionError as error:
            raise self.reader.make_corruption_error(self.block_index, error) from None

    def _read_arrays(self, record: int, *dtypes: str) -> list[Array]:
        planes = self._read_planes(record, *(int(dtype[1]) for dtype in dtypes))
        return list(map(unshuffle_array, planes, dtypes, strict=True))

    def _make_strings(self, sizes: Array, data: Array) -> Strings:
        self._check(sizes.sum() == len(data))
        return Strings(np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]), data)

    def read_targets(self) -> Targets:
        label, *optional, name_sizes, name_data = self._read_arrays(
            TARGETS, "f8", "f4", "f4", "u8", "u4", "u1"
        )
        self._check(len(label) == self.n_rows and all(len(column) in (0, self.n_rows) for column in optional))
        self._check(len(name_sizes) == 0 or (label.min() >= 0 and label.max() < len(name_sizes)))
        weight, offset, group = (column if len(column) else None for column in optional)
        label_names = self._make_strings(name_sizes, name_data) if len(name_sizes) else None
        return Targets(label, weight, offset, group, label_names)

    @cached_property
    def directory(self) -> BlockDirectory:
        return self._read_directory()

    def _read_directory(self) -> BlockDirectory:
        id_deltas, kinds, n_entries, n_runs, ends = self._read_arrays(DIRECTORY, "u8", "u1", "u4", "u4", "u4")
        ids = np.cumsum(id_deltas)
        bounds = np.concatenate([[0], ends])
        self._check(len(ids) == len(kinds) == len(n_entries) == len(n_runs) == bounds[-1])
        self._check(np.all(ids[1:] > ids[:-1]) and np.all(np.diff(bounds) >= 0) and np.all(kinds <= CATEGORY))
        self._check(np.all((n_runs > 0) & (n_runs <= n_entries) & (n_entries <= self.n_rows)))
        return BlockDirectory(ids, kinds, n_entries, n_runs, bounds)

    def read_stripe(self, index: int, *, with_rows: bool = True) -> Stripe:
        """Decode the stripe with `index`. Without `with_rows`, its record of rows is not read."""
        directory = self.directory
        columns = slice(*directory.stripe_bounds[index : index + 2].tolist())
        record = FIRST_STRIPE + 2 * index
        planes32, planes64, length_planes = self._read_planes(record, 4, 8, 2)
        row_planes = self._read_planes(record + 1, 2)[0] if with_rows else _NO_ROW_PLANES
        n_runs = length_planes.shape[1]
        n_entries = row_planes.shape[1]
        self._check(n_entries >= n_runs or not with_rows)
        stripe = Stripe(
            ids=directory.ids[columns],
            kinds=directory.kinds[columns],
            run_starts=np.empty(columns.stop - columns.start + 1, np.int64),
            values=np.empty(n_runs),
            entry_starts=np.empty(n_runs + 1, np.uint32),
            rows=np.empty(n_entries, np.uint16),
        )
        counts = directory.n_runs[columns], directory.n_entries[columns]
        planes = planes32, planes64, length_planes, row_planes
        self._check(_decode_stripe(stripe, counts, self.n_rows, planes, np.empty(self.n_rows, np.uint32)))
        return stripe

    def iter_stripes(
        self, feature_ids: Sequence[int] | Array | None = None, *, with_rows: bool = True
    ) -> Iterator[Stripe]:
        """Decode every stripe, or those whose range of ids contains one of the ascending `feature_ids`."""
        ids = self.directory.ids
        bounds = self.directory.stripe_bounds
        indices = np.flatnonzero(bounds[:-1] < bounds[1:])
        if feature_ids is not None:
            starts = np.searchsorted(feature_ids, ids[bounds[indices]])
            stops = np.searchsorted(feature_ids, ids[bounds[indices + 1] - 1], "right")
            indices = indices[starts < stops]
        return (self.read_stripe(index, with_rows=with_rows) for index in indices.tolist())

    @property
    def has_bounds(self) -> bool:
        return int(self.entries["metadata"][-1]) == BOUNDS_TAG

    def read_bounds(self) -> Array:
        """Return float64[columns, 2]: the minimum and maximum of each column. It requires `has_bounds`."""
        (bounds,) = self._read_arrays(self.n_records - 1, "f8")
        self._check(len(bounds) == 2 * len(self.directory.ids) and np.all(bounds[::2] <= bounds[1::2]))
        return bounds.reshape(-1, 2)

    def get_dictionary_record(self, column: int) -> int:
        """Return the index of the record with the category names of `column`, an index into the directory."""
        n_stripes = len(self.directory.stripe_bounds) - 1
        return FIRST_STRIPE + 2 * n_stripes + int(np.count_nonzero(self.directory.kinds[:column] == CATEGORY))

    def read_categories(self, feature_id: int) -> tuple[Strings, Array]:
        """Return the sorted category names of a feature in this block, and the int64 row count of each."""
        directory = self.directory
        column = int(np.searchsorted(directory.ids, np.uint64(feature_id)))
        if column == len(directory.ids) or directory.ids[column] != feature_id:
            return Strings.from_iterable([]), np.empty(0, np.int64)
        self._check(directory.kinds[column] == CATEGORY)
        sizes, data, lengths = self._read_arrays(self.get_dictionary_record(column), "u4", "u1", "u2")
        self._check(len(sizes) == len(lengths) == directory.n_runs[column])
        return self._make_strings(sizes, data), lengths.astype(np.int64) + 1
