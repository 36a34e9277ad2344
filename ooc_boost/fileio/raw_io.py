"""Positional writes that complete partial writes, and control of the OS page cache."""

import os
from collections.abc import Sequence
from typing import BinaryIO

from ooc_boost.kernels.jit import Array

_MAX_BUFFERS_PER_CALL = 1024  # IOV_MAX on Linux and macOS


def write_at(descriptor: int, data: bytes | Array, offset: int) -> None:
    """Write all of `data` (bytes or a 1-D uint8 array) at `offset`."""
    remaining = memoryview(data if isinstance(data, bytes) else data.data)
    while len(remaining):
        written = os.pwrite(descriptor, remaining, offset)
        remaining = remaining[written:]
        offset += written


def write_buffers_at(descriptor: int, buffers: Sequence[bytes | Array], offset: int) -> None:
    """Write `buffers` consecutively, normally in one system call, since each call reacquires the GIL."""
    views = [data if isinstance(data, bytes) else data.data for data in buffers[:_MAX_BUFFERS_PER_CALL]]
    written = os.pwritev(descriptor, views, offset) if views else 0
    for data in buffers:
        if written < len(data):
            write_at(descriptor, data[written:], offset + written)
        offset += len(data)
        written = max(0, written - len(data))


def drop_cached_range(file: BinaryIO, offset: int, size: int) -> None:
    """Advise the OS to evict a byte range from its page cache. A `size` of 0 extends to the end of `file`."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)
