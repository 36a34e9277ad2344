"""Margins and targets, buffered for the metrics' passes in memory and then in a scratch file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.data.schema import MAX_GROUP_ROWS
from ooc_boost.errors import InputError
from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.kernels.jit import Array
from ooc_boost.params.thresholds import get_thresholds


@dataclass(frozen=True)
class KeyedMargins:
    """Margins and targets of rows that may start or end within a query group."""

    margin: Array
    label: Array
    weight: Array | None
    group: Array | None  # a key for each row
    segment_keys: Array | None = None

    def cut(self, start: int, stop: int | None) -> KeyedMargins:
        margin, label = self.margin[:, start:stop], self.label[start:stop]
        optional = self.weight, self.group, self.segment_keys
        return KeyedMargins(
            margin, label, *(None if column is None else column[start:stop] for column in optional)
        )


@dataclass(frozen=True)
class SpooledRows(MarginBatch):
    segment_keys: Array | None = None


def regroup_into_chunks(parts: Iterable[KeyedMargins], chunk_rows: int) -> Iterator[SpooledRows]:
    """Yield the same rows in chunks of whole query groups, of up to `chunk_rows` rows where possible.

    The boundaries depend on the rows alone, so that floating-point sums do not depend on the input batches.
    """
    pending: list[KeyedMargins] = []
    n_pending = 0
    for part in parts:
        pending.append(part)
        n_pending += len(part.label)
        while n_pending > chunk_rows:
            rows = _concatenate_rows(pending)
            stop = (
                chunk_rows
                if rows.group is None
                else int(_find_group_starts(rows.group[: chunk_rows + 1])[-2])
            )
            if stop == 0:
                raise InputError(
                    f"A query group has more than {MAX_GROUP_ROWS:,} rows, which is the limit. "
                    "Check that --group names the column of query ids."
                )
            yield _to_margin_batch(rows.cut(0, stop))
            pending, n_pending = [rows.cut(stop, None)], n_pending - stop
    if n_pending:
        yield _to_margin_batch(_concatenate_rows(pending))


def _concatenate_rows(parts: list[KeyedMargins]) -> KeyedMargins:
    if len(parts) == 1:
        return parts[0]
    columns = ([getattr(part, field.name) for part in parts] for field in fields(KeyedMargins))
    margin, label, *others = columns
    optional = (None if column[0] is None else np.concatenate(column) for column in others)
    return KeyedMargins(np.concatenate(margin, axis=1), np.concatenate(label), *optional)


def _find_group_starts(keys: Array) -> Array:
    return np.concatenate([[0], np.flatnonzero(keys[1:] != keys[:-1]) + 1, [len(keys)]])


def _to_margin_batch(rows: KeyedMargins) -> SpooledRows:
    weight, keys = (None if column is None else column.copy() for column in (rows.weight, rows.segment_keys))
    starts = None if rows.group is None else _find_group_starts(rows.group)
    return SpooledRows(rows.margin.copy(), rows.label.copy(), weight, starts, keys)


@dataclass(frozen=True)
class _SpilledArray:
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Spool:
    """A single thread appends. After that, concurrent reads are safe."""

    def __init__(self, memory: int, scratch: Path) -> None:
        self._free_bytes = min(memory, get_thresholds().spool_bytes)
        self._file = ScratchFile(scratch)
        self._chunks: list[SpooledRows | dict[str, _SpilledArray]] = []
        self.n_rows = 0

    def __len__(self) -> int:
        return len(self._chunks)

    def append(self, rows: SpooledRows) -> None:
        arrays = {name: array for name, array in vars(rows).items() if array is not None}
        self.n_rows += len(rows.label)
        self._free_bytes -= sum(array.nbytes for array in arrays.values())
        if self._free_bytes >= 0:
            self._chunks.append(rows)
        else:
            self._chunks.append({name: self._write_array(array) for name, array in arrays.items()})

    def __getitem__(self, index: int) -> SpooledRows:
        chunk = self._chunks[index]
        if isinstance(chunk, SpooledRows):
            return chunk
        return SpooledRows(**{name: self._read_array(spilled) for name, spilled in chunk.items()})

    def close(self) -> None:
        self._file.close()

    def _write_array(self, array: Array) -> _SpilledArray:
        return _SpilledArray(self._file.append(array), array.shape, array.dtype)

    def _read_array(self, spilled: _SpilledArray) -> Array:
        array = np.empty(spilled.shape, spilled.dtype)
        self._file.read(spilled.offset, array)
        return array
