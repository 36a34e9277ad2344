"""An external sort of spooled rows by segment, so that each segment's metrics read only its rows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.kernels.jit import Array
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.scoring.segmentation import Segmentation
from ooc_boost.scoring.spool import KeyedMargins, Spool, SpooledRows

_COPIES_OF_RUN = 3  # its chunks, their concatenation and the sorted rows
_SORT_BYTES_PER_ROW = 24


class SegmentRows:
    """Runs of rows that are each sorted stably by segment. All runs but the last are in a scratch file.

    A row is a float32 vector: the margins, the label, and any weight and query group number.
    """

    def __init__(self, memory: int, scratch: Path) -> None:
        """A run takes `memory` bytes to sort, or has one chunk of the spool if that is more."""
        self._memory = min(memory, get_thresholds().spool_bytes)
        self._file = ScratchFile(scratch)
        self._spilled_runs: list[Array] = []  # uint64[segments, 3]: file offset, size and checksum
        self._last_run: list[Array] = []  # by segment
        self._margin_count = self._width = 0
        self._has_weights = self._has_groups = False

    def sort_rows(self, spool: Spool, segmentation: Segmentation) -> None:
        matrices: list[Array] = []
        segments: list[Array] = []
        row_count = group_count = 0
        for chunk_index in range(len(spool)):
            chunk = spool[chunk_index]
            assert chunk.segment_keys is not None
            matrices.append(self._pack_rows(chunk, group_count))
            segments.append(segmentation.assign_rows(chunk.segment_keys))
            group_count += 0 if chunk.group_starts is None else len(chunk.group_starts)
            row_count += len(chunk.label)
            max_rows = self._memory // (4 * self._width * _COPIES_OF_RUN + _SORT_BYTES_PER_ROW)
            is_last = chunk_index == len(spool) - 1
            if is_last or row_count + len(chunk.label) > max_rows:
                run = _split_by_segment(matrices, np.concatenate(segments), len(segmentation.labels))
                matrices, segments, row_count = [], [], 0
                if is_last:
                    self._last_run = run
                else:
                    self._spilled_runs.append(np.array(list(map(self._write_rows, run)), np.uint64))
                del run

    def iter_parts(self, segment_index: int) -> Iterator[KeyedMargins]:
        """Yield the rows of a segment in their original order."""
        for run in self._spilled_runs:
            offset, size, checksum = run[segment_index].tolist()
            if size:
                data = self._file.read_segments(np.array([offset]), size, checksum)
                yield self._unpack_rows(data.view(np.float32).reshape(-1, self._width))
        if len(rows := self._last_run[segment_index]):
            yield self._unpack_rows(rows)

    def close(self) -> None:
        self._file.close()

    def _write_rows(self, rows: Array) -> tuple[int, int, int]:
        if not rows.nbytes:
            return 0, 0, 0
        offset = self._file.allocate(rows.nbytes)
        return offset, rows.nbytes, int(self._file.write_segments(offset, rows, rows.nbytes)[0])

    def _pack_rows(self, chunk: SpooledRows, first_group: int) -> Array:
        columns = [chunk.margin.T, chunk.label]
        if chunk.weight is not None:
            columns.append(chunk.weight)
        if (starts := chunk.group_starts) is not None:
            numbers = np.arange(first_group, first_group + len(starts) - 1).astype(np.uint32)
            columns.append(np.repeat(numbers, np.diff(starts)).view(np.float32))
        matrix = np.ascontiguousarray(np.column_stack(columns))
        self._margin_count, self._width = len(chunk.margin), matrix.shape[1]
        self._has_weights, self._has_groups = chunk.weight is not None, starts is not None
        return matrix

    def _unpack_rows(self, rows: Array) -> KeyedMargins:
        count = self._margin_count
        weight = rows[:, count + 1] if self._has_weights else None
        group = rows[:, -1].view(np.uint32) if self._has_groups else None
        return KeyedMargins(rows[:, :count].T, rows[:, count], weight, group)


def _split_by_segment(matrices: list[Array], segments: Array, segment_count: int) -> list[Array]:
    rows = np.concatenate(matrices).take(segments.argsort(kind="stable"), axis=0)
    return np.split(rows, np.bincount(segments, minlength=segment_count).cumsum()[:-1])
