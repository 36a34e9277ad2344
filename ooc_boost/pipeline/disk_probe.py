"""Measuring the read throughput of directories, bypassing the OS page cache."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from ooc_boost.errors import StoreError
from ooc_boost.fileio.container import allocate_aligned_buffer, open_direct, translate_write_errors
from ooc_boost.fileio.raw_io import drop_cached_range, write_at
from ooc_boost.params.values import Shard
from ooc_boost.pipeline.devices import Volume, inspect_volume
from ooc_boost.pipeline.page_file import RateLimiter
from ooc_boost.runtime.memory import MIB, Budget
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.writer import require_disk_space

LARGEST_READ = 2 * MIB  # about one feature group of a page
_CHUNK_BYTES = 8 * MIB
_FREE_SPACE_DIVISOR = 4
_MAX_BYTES_IN_RAM = 16 * MIB
_MAX_WRITE_SECONDS = 4.0
_SHORT_PROBE_BYTES = 128 * MIB
_SHORT_TRIAL_SECONDS = 0.4
_DEFAULT_READS_IN_FLIGHT = 4
_MAX_READS_IN_FLIGHT = 8


class Probe:
    """An open file whose first `size` bytes are read past the OS page cache."""

    def __init__(self, file: BinaryIO, size: int, volume: Volume, read_limit: int | None) -> None:
        """The probe owns `file`."""
        self.volume = volume
        self.size = size
        self.read_limit = read_limit
        self._file = file
        self._offset = 0
        self._lock = threading.Lock()
        with contextlib.ExitStack() as stack:
            stack.enter_context(file)
            direct = open_direct(file)
            self.is_direct = direct is not None
            self._descriptor = file.fileno() if direct is None else direct
            if direct is None:
                drop_cached_range(file, 0, size)
            else:
                stack.callback(os.close, direct)
            self._resources = stack.pop_all()

    @classmethod
    def create(cls, volume: Volume, size: int, read_limit: int | None, n_sharing: int = 1) -> Self:
        """Write at most `size` random bytes to an unnamed file, so that a killed process leaves nothing.

        `n_sharing` is the number of probes on the same file system.
        """
        require_disk_space([(volume.directory, _CHUNK_BYTES * _FREE_SPACE_DIVISOR * n_sharing)], "Measuring")
        size = min(size, volume.free_bytes // _FREE_SPACE_DIVISOR // n_sharing)
        with contextlib.ExitStack() as stack, translate_write_errors(volume.directory):
            file = stack.enter_context(tempfile.TemporaryFile(dir=volume.directory, buffering=0))
            size = _fill_file(file, min(size, _MAX_BYTES_IN_RAM) if volume.in_ram else size)
            stack.pop_all()
        return cls(file, size, volume, read_limit)

    def close(self) -> None:
        self._resources.close()

    def read_next(self, out: memoryview) -> None:
        """Fill `out` from where the previous read ended, which minimizes hits in the drive's cache."""
        with self._lock:
            offset = self._offset if self._offset + len(out) <= self.size else 0
            self._offset = offset + len(out)
        try:
            os.preadv(self._descriptor, [out], offset)
            if not self.is_direct:
                drop_cached_range(self._file, offset, len(out))
        except OSError as error:
            raise StoreError(f"Cannot read from {self.volume.directory}: {error.strerror}.") from None


def _fill_file(file: BinaryIO, size: int) -> int:
    """Write incompressible, unique chunks until `size` or a deadline. Return the bytes written."""
    words = np.random.default_rng(0).integers(0, 2**64, _CHUNK_BYTES // 8, np.uint64)
    deadline = time.monotonic() + _MAX_WRITE_SECONDS
    filled = 0
    while filled == 0 or (filled + _CHUNK_BYTES <= size and time.monotonic() < deadline):
        words *= np.uint64(0x9E3779B97F4A7C15)
        write_at(file.fileno(), words.view(np.uint8), filled)
        filled += _CHUNK_BYTES
        if filled % (4 * _CHUNK_BYTES) == 0:
            os.fsync(file.fileno())  # Otherwise the deadline would measure only the page cache.
    os.fsync(file.fileno())
    drop_cached_range(file, 0, 0)
    return filled


@dataclass(frozen=True)
class ReadLoad:
    probe: Probe
    reads_in_flight: int


def measure_read_rates(loads: Sequence[ReadLoad], read_size: int, seconds: float) -> list[float]:
    """Read from all `loads` concurrently for `seconds`, and return the bytes per second of each."""
    load_indices = [index for index, load in enumerate(loads) for _ in range(load.reads_in_flight)]
    buffers = [allocate_aligned_buffer(read_size) for _ in load_indices]
    for buffer in buffers:
        buffer.fill(0)  # Page faults must not count as disk time.
    stop = threading.Event()
    limiters = [RateLimiter(load.probe.read_limit, stop) for load in loads]
    finish_times: list[list[float]] = [[] for _ in loads]
    reserved_until: dict[int, float] = {}

    def run_reader(_: int, reader_index: int) -> None:
        load_index = load_indices[reader_index]
        try:
            # Under a rate limit, skip reads that could start only after `end`.
            while not stop.is_set() and (
                load_index not in reserved_until or max(reserved_until[load_index], time.monotonic()) < end
            ):
                reserved_until[load_index] = earliest_finish = limiters[load_index].reserve_bytes(read_size)
                loads[load_index].probe.read_next(buffers[reader_index].data)
                limiters[load_index].wait_until(earliest_finish)
                finish_times[load_index].append(time.monotonic())
        except BaseException:
            stop.set()
            raise

    with ThreadPool(len(load_indices)) as workers:
        started = time.monotonic()
        end = started + seconds
        workers.parallel_for(run_reader, len(load_indices))
    return [len(times) * read_size / (max(times) - started) for times in finish_times]


def measure_shard_rates(
    shards: Sequence[Shard], budget: Budget, files: Sequence[Path | None] | None = None
) -> list[float]:
    """Return the bytes per second of each of `shards` while all are read, from one short trial.

    A shard whose entry in `files` is a large file is measured on it, and needs no write access.
    """
    counts = [
        min(shard.reads_in_flight or _DEFAULT_READS_IN_FLIGHT, _MAX_READS_IN_FLIGHT) for shard in shards
    ]
    budget.require(sum(counts) * LARGEST_READ + 2 * _CHUNK_BYTES, "measure these directories")
    with contextlib.ExitStack() as stack:
        loads = []
        for shard, path, count in zip(shards, files or [None] * len(shards), counts, strict=True):
            volume = inspect_volume(shard.path)
            probe = _open_existing_probe(path, volume, shard.read_limit) if path else None
            probe = probe or Probe.create(volume, _SHORT_PROBE_BYTES, shard.read_limit, len(shards))
            loads.append(ReadLoad(stack.enter_context(contextlib.closing(probe)), count))
        return measure_read_rates(loads, LARGEST_READ, _SHORT_TRIAL_SECONDS)


def _open_existing_probe(path: Path, volume: Volume, read_limit: int | None) -> Probe | None:
    """Return None if `path` is not a readable file that is large enough to measure."""
    with contextlib.suppress(OSError):
        if path.is_file() and (size := path.stat().st_size) >= _CHUNK_BYTES:
            return Probe(path.open("rb", buffering=0), size, volume, read_limit)
    return None


def combine_rates(shards: Sequence[Shard], rates: Sequence[float]) -> float:
    """Return the bytes per second of a pass over `shards`, which ends when the last has read its part."""
    total_weight = sum(shard.weight for shard in shards)
    return min(rate * total_weight / shard.weight for rate, shard in zip(rates, shards, strict=True))
