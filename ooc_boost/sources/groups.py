"""Streaming validation that each query's rows are contiguous and within the size limit."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from ooc_boost.data.schema import MAX_GROUP_ROWS
from ooc_boost.errors import InputError
from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.kernels.jit import Array
from ooc_boost.params.thresholds import get_thresholds

_START = np.dtype([("key", np.uint64), ("file", np.uint32), ("row", np.int64)])
_SEGMENT_RECORDS = 128  # under one checksum
_SEGMENT_BYTES = _SEGMENT_RECORDS * _START.itemsize
_BUCKET_BITS = 10
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that distinct keys stay distinct


@dataclass(frozen=True)
class _SpilledRun:
    offset: int
    bucket_starts: Array  # the index of each bucket's first record, and the record count
    checksums: Array  # of each segment


class GroupCheck:
    """Records where each query starts: in memory at first, then in sorted runs in a scratch file.

    An id that recurs within a run is detected immediately, and one that recurs in a later run by `finish`.
    """

    N_BYTES = 6 << 20

    def __init__(self, scratch: Path, locate: Callable[[int, int], str]) -> None:
        self._file = ScratchFile(scratch)
        self._locate = locate
        self._last_key: int | None = None
        self._last_size = 0
        self._ascending = True
        self._recent: list[Array] = []
        self._n_recent = self._n_checked = 0
        self._runs: list[_SpilledRun] = []

    def close(self) -> None:
        self._file.close()

    def add(self, keys: Array, file: int, first_row: int) -> None:
        opens = np.concatenate(([int(keys[0]) != self._last_key], keys[1:] != keys[:-1]))
        starts = np.flatnonzero(opens)
        bounds = np.concatenate(([-self._last_size], starts, [len(keys)]))
        sizes = np.diff(bounds)
        if (too_large := sizes > MAX_GROUP_ROWS).any():
            location = self._locate(file, first_row + int(bounds[too_large.argmax()]) + MAX_GROUP_ROWS)
            raise InputError(
                f"{location}: the query has more than {MAX_GROUP_ROWS:,} rows. Check --group, or split it."
            )
        self._ascending &= int(keys[0]) >= (self._last_key or 0) and bool((keys[1:] >= keys[:-1]).all())
        self._last_key, self._last_size = int(keys[-1]), int(sizes[-1])
        records = np.empty(len(starts), _START)
        records["key"], records["file"], records["row"] = (
            keys[starts] * _HASH_MULTIPLIER,
            file,
            first_row + starts,
        )
        self._recent.append(records)
        self._n_recent += len(records)
        if self._n_recent >= get_thresholds().group_run_size:
            self._write_run()
        elif self._n_recent > 2 * self._n_checked:
            self._n_checked = self._n_recent
            self._recent = [self._sort_and_check(self._recent)]

    def finish(self) -> None:
        if self._ascending:
            return
        if not self._runs:
            self._sort_and_check(self._recent)
            return
        self._write_run()
        n_buckets = 1 << _BUCKET_BITS
        step = max(1, n_buckets // (2 * len(self._runs)))
        for low, high in pairwise([*range(0, n_buckets, step), n_buckets]):
            self._sort_and_check([self._read_buckets(run, low, high) for run in self._runs])

    def _write_run(self) -> None:
        records = self._sort_and_check([np.empty(0, _START), *self._recent])
        self._recent, self._n_recent, self._n_checked = [], 0, 0
        buckets = (records["key"] >> np.uint64(64 - _BUCKET_BITS)).astype(np.int64)
        bucket_starts = np.searchsorted(buckets, np.arange((1 << _BUCKET_BITS) + 1))
        padded = np.append(records, np.zeros(-len(records) % _SEGMENT_RECORDS, _START))
        offset = self._file.allocate(padded.nbytes)
        checksums = self._file.write_segments(offset, padded, _SEGMENT_BYTES)
        self._runs.append(_SpilledRun(offset, bucket_starts, checksums))

    def _read_buckets(self, run: _SpilledRun, low: int, high: int) -> Array:
        start, stop = run.bucket_starts[[low, high]]
        segments = np.arange(start // _SEGMENT_RECORDS, -(-stop // _SEGMENT_RECORDS))
        offsets = run.offset + segments * _SEGMENT_BYTES
        data = self._file.read_segments(offsets, _SEGMENT_BYTES, int(run.checksums[segments].sum()))
        return data.reshape(-1).view(_START)[start % _SEGMENT_RECORDS :][: stop - start]

    def _sort_and_check(self, runs: list[Array]) -> Array:
        records = np.concatenate(runs)
        records = records[np.argsort(records["key"], kind="stable")]
        repeats = records[1:][records["key"][1:] == records["key"][:-1]]
        if len(repeats):
            first = repeats[np.lexsort((repeats["row"], repeats["file"]))[0]]
            raise InputError(
                f"{self._locate(int(first['file']), int(first['row']))}: this query id comes back after "
                "other queries. Sort the data so that the rows of each query are together."
            )
        return records
