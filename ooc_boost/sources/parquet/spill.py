"""Columns of a row group that are written to scratch, and read back one batch of rows at a time."""

import threading
from array import array
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.sources import arrow
from ooc_boost.sources.table.converter import NumberMatrix


class NumberSpill:
    """Whole columns of plain numbers, written some columns at a time and read some rows at a time."""

    def __init__(
        self, file: ScratchFile, names: list[str], dtype: Any, row_count: int, batch_rows: int
    ) -> None:
        self._file = file
        self._names = tuple(names)
        self._dtype = np.dtype(dtype)
        self._row_count = row_count
        self._batch_rows = batch_rows
        self._offsets = np.array([file.allocate(row_count * self._dtype.itemsize) for _ in names], np.int64)
        self._offset_by_name = dict(zip(names, self._offsets.tolist(), strict=True))
        self._rows_written = dict.fromkeys(names, 0)
        self._rows_read = 0
        self._checksum_sums = np.zeros(-(-row_count // batch_rows), np.uint64)  # over each batch's columns
        self._lock = threading.Lock()

    def write(self, name: str, column: Any) -> None:
        """Append to the column `name`. The length of all but its last array is a multiple of `batch_rows`."""
        first_row, width = self._rows_written[name], self._dtype.itemsize
        values = np.ascontiguousarray(arrow.to_floats(column), self._dtype)
        offset = self._offset_by_name[name] + first_row * width
        checksums = self._file.write_segments(offset, values, self._batch_rows * width)
        self._rows_written[name] += len(values)
        with self._lock:
            self._checksum_sums[first_row // self._batch_rows :][: len(checksums)] += checksums

    def read(self) -> NumberMatrix:
        first_row, width = self._rows_read, self._dtype.itemsize
        row_count = min(self._batch_rows, self._row_count - first_row)
        checksum_sum = int(self._checksum_sums[first_row // self._batch_rows])
        segments = self._file.read_segments(
            self._offsets + first_row * width, row_count * width, checksum_sum
        )
        self._rows_read += row_count
        return NumberMatrix(self._names, segments.view(self._dtype))


class BatchSpill:
    """A queue of record batches with one schema. All are written before the first is read."""

    def __init__(self, file: ScratchFile) -> None:
        self._file = file
        self._byte_ranges = array("q")  # the offset and size of each batch
        self._batches_read = 0
        self._schema: Any = None  # None where dictionaries need Arrow's slower, self-describing form

    def write(self, batch: Any) -> None:
        if not self._byte_ranges and not any(map(arrow.contains_dictionary, batch.schema.types)):
            self._schema = batch.schema
        data = _serialize_stream(batch) if self._schema is None else batch.serialize(arrow.POOL)
        self._byte_ranges.extend((self._file.append(np.frombuffer(data, np.uint8)), len(data)))

    def read(self) -> Any:
        offset, size = self._byte_ranges[2 * self._batches_read : 2 * self._batches_read + 2]
        self._batches_read += 1
        data = np.empty(size, np.uint8)
        self._file.read(offset, data)
        if self._schema is None:
            return pa.ipc.open_stream(pa.py_buffer(data), memory_pool=arrow.POOL).read_next_batch()
        return pa.ipc.read_record_batch(pa.py_buffer(data), self._schema)


def _serialize_stream(batch: Any) -> Any:
    sink = pa.BufferOutputStream(arrow.POOL)
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
