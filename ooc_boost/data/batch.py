"""Consecutive rows in memory: what readers produce, and what ingest and prediction consume.

Feature values are canonical: under 2^24 in magnitude they are rounded to float32, and larger ones keep
float64. A values array is float32 unless one of its values needs more. NaN is missing.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ooc_boost.errors import OocBoostError
from ooc_boost.kernels.jit import Array

FLOAT32_EXACT_LIMIT = 2.0**24


def check_row_count(expected: int, actual: int, step: str) -> None:
    """Raise if `step` gave `actual` rows for the `expected` rows of its input."""
    if actual != expected:
        raise OocBoostError(
            f"{step} gave {actual:,} rows for {expected:,} rows of input, so the result was discarded. "
            "This is a bug in ooc_boost."
        )


@dataclass(frozen=True)
class Strings:
    """Distinct byte strings, laid out as in Arrow."""

    offsets: Array  # int64[n + 1], from 0
    data: Array  # uint8

    @classmethod
    def from_iterable(cls, items: Iterable[bytes]) -> Strings:
        items = list(items)
        offsets = np.cumsum([0, *map(len, items)], dtype=np.int64)
        return cls(offsets, np.frombuffer(bytearray().join(items), np.uint8))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def tolist(self) -> list[bytes]:
        return [self[index] for index in range(len(self))]


@dataclass(frozen=True)
class Dense:
    """A matrix of values. A categorical column holds indices into its dictionary."""

    ids: Array  # uint64[n_columns], ascending feature ids
    values: Array  # float32 or float64 [n_rows, n_columns], with any strides; may be read-only
    dictionaries: dict[int, Strings] = field(default_factory=dict)  # by feature id

    @property
    def n_rows(self) -> int:
        return len(self.values)

    def slice(self, start: int, stop: int) -> Dense:
        return Dense(self.ids, self.values[start:stop], self.dictionaries)

    def get_column(self, feature_id: int) -> Array:
        """Return a view of the values of `feature_id`, which is in `ids`."""
        return self.values[:, self.ids.searchsorted(np.uint64(feature_id))]

    def get_entry_starts(self) -> Array:
        """Return int64[n_rows + 1]: the number of non-missing values before each row."""
        n_columns = self.values.shape[1]
        starts: Array = np.arange(self.n_rows + 1) * n_columns
        if self.values.size and np.isnan(self.values.min()):
            starts[1:] -= np.isnan(self.values).sum(axis=1, dtype=np.int32).cumsum()
        return starts

    def to_sparse(self) -> Sparse:
        rows, columns = np.nonzero(self.values == self.values)
        row_starts = np.searchsorted(rows, np.arange(self.n_rows + 1))
        return Sparse(row_starts, self.ids[columns], self.values[rows, columns], self.dictionaries)


@dataclass(frozen=True)
class Sparse:
    """Each row's present entries, in any order, with no NaN and no id twice in a row."""

    row_starts: Array  # int64[n_rows + 1], from 0
    ids: Array  # uint64[n_entries]
    values: Array  # float32 or float64 [n_entries]
    dictionaries: dict[int, Strings] = field(default_factory=dict)  # as in Dense

    @property
    def n_rows(self) -> int:
        return len(self.row_starts) - 1

    def slice(self, start: int, stop: int) -> Sparse:
        entries = slice(self.row_starts[start], self.row_starts[stop])
        row_starts = self.row_starts[start : stop + 1] - entries.start
        return Sparse(row_starts, self.ids[entries], self.values[entries], self.dictionaries)

    def get_column(self, feature_id: int) -> Array:
        """Return a copy of the present values of `feature_id`."""
        column: Array = self.values[self.ids == feature_id]
        return column

    def get_entry_starts(self) -> Array:
        return self.row_starts


@dataclass(frozen=True)
class Targets:
    """The columns that are not features; None where the data has none."""

    label: Array | None = None  # float64[n_rows], finite
    weight: Array | None = None  # float32[n_rows], finite and not negative
    offset: Array | None = None  # float32[n_rows], finite
    group: Array | None = None  # uint64[n_rows]; a query group is a run of equal keys
    label_names: Strings | None = None  # text labels: `label` holds indices into these

    def slice(self, start: int, stop: int) -> Targets:
        columns = self.label, self.weight, self.offset, self.group
        label, weight, offset, group = (None if column is None else column[start:stop] for column in columns)
        return Targets(label, weight, offset, group, self.label_names)


@dataclass(frozen=True)
class Batch:
    """The features and targets of the same rows."""

    features: Dense | Sparse
    targets: Targets

    @property
    def n_rows(self) -> int:
        return self.features.n_rows

    def slice(self, start: int, stop: int) -> Batch:
        return Batch(self.features.slice(start, stop), self.targets.slice(start, stop))


@dataclass(frozen=True)
class MarginBatch:
    """Rows with their margins: the input of objectives and metrics. No query group spans two batches."""

    margin: Array  # float32[n_outputs, n_rows], C order
    label: Array  # float32[n_rows]; for classifiers, the class index
    weight: Array | None = None  # float32[n_rows]; in ranking, a group has the weight of its first row
    group_starts: Array | None = None  # int64[n_groups + 1], from 0
