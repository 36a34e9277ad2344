"""Temporary files for spilled data: anonymous, created on first write, and checksummed."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from llvmlite import ir
from numba.core import cgutils, types

from ooc_boost.errors import CorruptionError, StoreError
from ooc_boost.fileio.raw_io import write_at
from ooc_boost.kernels.jit import Array, intrinsic, kernel


class ScratchFile:
    """Threads may read and write disjoint byte ranges concurrently.

    `read` returns exactly the range of one earlier `write`. For many small ranges, `write_segments` returns
    the checksums to the caller, which can store their sum in place of one entry per range.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._checksums: dict[int, int] = {}
        self._allocated_bytes = 0
        self.bytes_moved = 0

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def allocate(self, byte_count: int) -> int:
        """Return the offset of a new range of `byte_count` bytes."""
        with self._lock:
            offset = self._allocated_bytes
            self._allocated_bytes += byte_count
        return offset

    def clear(self) -> None:
        """Release all ranges for reuse."""
        self._allocated_bytes = 0
        self._checksums.clear()

    def append(self, array: Array) -> int:
        """Write the contiguous `array` to a new range, and return its offset."""
        offset = self.allocate(array.nbytes)
        self.write(offset, array)
        return offset

    def write(self, offset: int, array: Array) -> None:
        data = _as_bytes(array)
        self._checksums[offset] = xxhash.xxh3_64_intdigest(data.data)
        self._write_bytes(offset, data)

    def read(self, offset: int, out: Array) -> None:
        data = _as_bytes(out).data
        byte_count = os.preadv(self._get_descriptor(), [data], offset)
        self._verify(byte_count == len(data) and xxhash.xxh3_64_intdigest(data) == self._checksums[offset])
        self.bytes_moved += byte_count

    def write_segments(self, offset: int, array: Array, segment_bytes: int) -> Array:
        """Write `array`, and return a uint64 checksum for each `segment_bytes` bytes of it."""
        data = _as_bytes(array)
        self._write_bytes(offset, data)
        checksums = [
            xxhash.xxh3_64_intdigest(data[start : start + segment_bytes].data, offset + start)
            for start in range(0, len(data), segment_bytes)
        ]
        return np.array(checksums, np.uint64)

    def read_segments(self, offsets: Array, segment_bytes: int, checksum_sum: int) -> Array:
        """Return uint8[len(offsets), segment_bytes]. `checksum_sum` is their checksums' sum modulo 2^64."""
        segments = np.empty((len(offsets), segment_bytes), np.uint8)
        self._verify(_read_segments(self._get_descriptor(), offsets, segments) == segments.size)
        actual = sum(map(xxhash.xxh3_64_intdigest, segments, offsets.tolist(), strict=True))
        self._verify(actual % 2**64 == checksum_sum)
        self.bytes_moved += segments.size
        return segments

    def read_ahead(self, offset: int, size: int) -> None:
        if self._file is not None and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)

    def _get_descriptor(self) -> int:
        if self._file is None:
            with self._lock, self._translate_write_errors():
                self._directory.mkdir(parents=True, exist_ok=True)
                self._file = self._file or tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
        return self._file.fileno()

    def _write_bytes(self, offset: int, data: Array) -> None:
        descriptor = self._get_descriptor()
        with self._translate_write_errors():
            write_at(descriptor, data, offset)
        self.bytes_moved += len(data)

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write to {self._directory}: {error.strerror}. Free some space there for a "
                "temporary file, choose another --scratch, or raise --memory."
            ) from None

    def _verify(self, is_valid: bool) -> None:
        if not is_valid:
            raise CorruptionError(
                f"A temporary file in {self._directory} failed its checksum. Check that disk."
            )


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


@intrinsic
def _pread(typing_context: Any, descriptor: Any, out: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target = context.make_array(out)(context, builder, arguments[1])
        values = [arguments[0], target.data, target.nitems, arguments[2]]
        function_type = ir.FunctionType(cgutils.intp_t, [value.type for value in values])
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, "pread"), values)

    return types.intp(types.int32, out, types.int64), generate


@kernel
def _read_segments(descriptor: int, offsets: Array, segments: Array) -> int:
    """Return the bytes read. A wide table takes thousands of reads a batch, so they run without the GIL."""
    byte_count = 0
    for index in range(len(offsets)):
        byte_count += _pread(descriptor, segments[index], offsets[index])
    return byte_count
