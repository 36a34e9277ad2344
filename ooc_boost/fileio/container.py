"""The container format of blocks and pages: checksummed records, an index and a footer."""

import contextlib
import errno
import mmap
import os
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from ooc_boost.errors import CorruptionError, StoreError
from ooc_boost.fileio.locations import Location
from ooc_boost.fileio.permissions import UNRESTRICTED, Permissions, create_file
from ooc_boost.fileio.raw_io import drop_cached_range, write_at, write_buffers_at
from ooc_boost.fileio.record import Bytes, get_packed_size
from ooc_boost.kernels.jit import Array

ALIGNMENT = 4096  # of addresses, offsets and sizes in direct I/O
# `item` is the index of a block or page, and `record` the index within it. The writer defines the metadata.
INDEX = np.dtype(
    [
        ("item", "<u8"),
        ("record", "<u4"),
        ("size", "<u4"),
        ("offset", "<u8"),
        ("metadata", "<u8"),
        ("checksum", "<u8"),
    ]
)
_FOOTER = struct.Struct("<QQ8s")  # record count, index checksum, magic
_MAGIC = b"OOCBOOST"
_WRITE_BACK_BYTES = 1 << 20
_INDEX_CHUNK_BYTES = 1 << 20


def align_size(size: int) -> int:
    """Round `size` up to a multiple of `ALIGNMENT`."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def allocate_aligned_buffer(size: int) -> Array:
    """Return uint8[size], zeroed and aligned for direct I/O. Freeing it returns the memory to the OS."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)[:size]


@contextlib.contextmanager
def translate_write_errors(path: Location) -> Iterator[None]:
    """Convert an OSError into a StoreError that names `path`."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write to {path}: {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += (
                " Free some space there, or choose other directories with --shard, --store or --scratch."
            )
        raise StoreError(message) from None


def open_direct(file: BinaryIO) -> int | None:
    """Return a new O_DIRECT descriptor of `file`, or None if the file system does not support that."""
    with contextlib.suppress(AttributeError, OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY | os.O_DIRECT)
        stack.callback(os.close, descriptor)
        os.preadv(descriptor, [allocate_aligned_buffer(ALIGNMENT).data], 0)
        stack.pop_all()
        return descriptor
    return None


class EncodedRecord:
    """The buffers of a record and their checksum, which is computed outside the writer's lock."""

    def __init__(self, buffers: Sequence[Bytes], metadata: int = 0) -> None:
        self.metadata = metadata
        self.size = get_packed_size(buffers)
        self.buffers = buffers
        digest = xxhash.xxh3_64()
        for buffer in buffers:
            digest.update(buffer)
        self.checksum = digest.intdigest()


class ContainerWriter:
    """Writes a new container file. `add` is thread-safe."""

    def __init__(
        self,
        path: Path,
        *,
        for_direct_io: bool = False,
        unnamed: bool = False,
        permissions: Permissions = UNRESTRICTED,
    ) -> None:
        """An `unnamed` file is created in the directory of `path`, and is deleted when closed."""
        self.path = path
        self._unnamed = unnamed
        self.size = 0
        self._for_direct_io = for_direct_io
        self._entries: dict[int, bytes] = {}
        self._lock = threading.Lock()
        with translate_write_errors(path.parent):
            self._file: BinaryIO = (
                tempfile.TemporaryFile(dir=path.parent, buffering=0)  # noqa: SIM115
                if unnamed
                else create_file(path, permissions, buffering=0)
            )

    def add(self, item: int, records: Sequence[EncodedRecord]) -> None:
        """Write all records of the block or page `item` contiguously."""
        sizes = [align_size(record.size) if self._for_direct_io else record.size for record in records]
        with self._lock:
            start = self.size
            self.size += sum(sizes)
        entries = []
        with translate_write_errors(self.path):
            offsets = accumulate(sizes, initial=start)
            for record_index, (record, offset) in enumerate(zip(records, offsets, strict=False)):
                entries.append((item, record_index, record.size, offset, record.metadata, record.checksum))
                write_buffers_at(self._file.fileno(), record.buffers, offset)
            if not self._for_direct_io and sum(sizes) >= _WRITE_BACK_BYTES:
                # Starts write-back, so that the final sync has little to wait for. Dirty pages stay cached.
                drop_cached_range(self._file, start, sum(sizes))
        self._entries[item] = np.array(entries, INDEX).tobytes()

    def finish(self, *, durable: bool = True) -> int:
        """Write the index and close. Return the index checksum, which identifies the file's content."""
        index = b"".join(self._entries[item] for item in sorted(self._entries))
        checksum = xxhash.xxh3_64_intdigest(index)
        tail = index + _FOOTER.pack(len(index) // INDEX.itemsize, checksum, _MAGIC)
        with translate_write_errors(self.path), self._file:
            write_at(self._file.fileno(), tail, self.size)
            if durable:
                os.fsync(self._file.fileno())
        self.size += len(tail)
        return checksum

    def finish_for_reading(self, item_name: str) -> ContainerReader:
        """Finish without fsync, and return a reader that stays valid if the file is renamed or unlinked."""
        file = os.fdopen(os.dup(self._file.fileno()), "rb", buffering=0)
        with contextlib.ExitStack() as stack:
            stack.enter_context(file)
            reader = ContainerReader(self.path, self.finish(durable=False), item_name, file)
            stack.pop_all()
        return reader

    def abort(self) -> None:
        """Close and delete the file."""
        self._file.close()
        if not self._unnamed:
            self.path.unlink(missing_ok=True)


class ContainerReader:
    """Reads and verifies records. Reads are thread-safe."""

    def __init__(
        self,
        path: Path,
        checksum: int | None,
        item_name: str,
        file: BinaryIO | None = None,
        *,
        hint: str = "",
    ) -> None:
        """Open `path`, or use `file`. The index must have `checksum`, unless that is None.

        Error messages call an item `item_name`, and end with `hint` if they report corruption.
        """
        self.path = path
        self._item_name = item_name
        self._hint = hint
        self._direct_descriptor: int | None = None
        self.before_read: Callable[[int], None] | None = None  # called with the byte count before each read
        try:
            self._file = file or path.open("rb", buffering=0)
        except OSError as error:
            failure = f"Cannot open {path.name} in shard {path.parent}: {error.strerror}."
            if error.errno == errno.EMFILE:
                raise StoreError(f"{failure} Raise the limit with `ulimit -n`.") from None
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO):
                raise StoreError(failure) from None  # The file may be intact, so it must not be replaced.
            raise CorruptionError(f"{failure} {hint}".rstrip()) from None
        try:
            self.index = self._read_index(checksum)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise self.make_corruption_error(None, f"reading it fails ({error.strerror})") from None
            raise

    def _read_index(self, expected: int | None) -> Array:
        self.size = os.fstat(self._file.fileno()).st_size
        footer = os.pread(self._file.fileno(), _FOOTER.size, max(self.size - _FOOTER.size, 0))
        n_records, checksum, magic = _FOOTER.unpack(footer.rjust(_FOOTER.size))
        start = self.size - _FOOTER.size - n_records * INDEX.itemsize
        if magic != _MAGIC or start < 0:
            raise self.make_corruption_error(None, "it is truncated or its footer is overwritten")
        # A corrupt `n_records` may span gigabytes, so the index is hashed in chunks before it is loaded.
        digest = xxhash.xxh3_64()
        stop = self.size - _FOOTER.size
        for offset in range(start, stop, _INDEX_CHUNK_BYTES):
            digest.update(os.pread(self._file.fileno(), min(_INDEX_CHUNK_BYTES, stop - offset), offset))
        if digest.intdigest() != checksum or expected not in (None, checksum):
            raise self.make_corruption_error(None, "its index fails the checksum")
        self.checksum = checksum
        index = np.frombuffer(os.pread(self._file.fileno(), stop - start, start), INDEX)
        if np.any(index["offset"] > start) or np.any(index["offset"] + index["size"] > start):
            raise self.make_corruption_error(None, "its index points past its records")
        return index

    def iter_items(self) -> Iterator[tuple[int, int, int]]:
        """Yield (item, index of its first record, record count) for each item."""
        bounds = [*np.flatnonzero(self.index["record"] == 0).tolist(), len(self.index)]
        for first, last in pairwise(bounds):
            yield int(self.index["item"][first]), first, last - first

    def make_corruption_error(self, item: int | None, cause: object) -> CorruptionError:
        """Return the error for corruption of `item`, or of the whole file if `item` is None."""
        subject = "File" if item is None else f"{self._item_name.capitalize()} {item} in file"
        location = f"{subject} {self.path.name} of shard {self.path.parent}"
        return CorruptionError(f"{location} is damaged: {cause}. {self._hint}".rstrip())

    def drop_from_page_cache(self) -> None:
        """Evict the file from the OS page cache, so that the next reads access the disk."""
        drop_cached_range(self._file, 0, 0)

    def bypass_page_cache(self) -> bool:
        """Use direct I/O from now on if the file system allows it. Buffers must then be aligned."""
        if self._direct_descriptor is None:
            self._direct_descriptor = open_direct(self._file)
        return self._direct_descriptor is not None

    def read(self, record_index: int, out: Array | None = None) -> Array:
        """Return the verified record `record_index`. If given, `out` is filled, and must be aligned."""
        record = self.read_unverified(record_index, out)
        self.verify(record_index, record)
        return record

    def read_unverified(self, record_index: int, out: Array | None) -> Array:
        """Like `read`, but the caller must call `verify` before using the bytes."""
        item, _, size, offset, _, _ = self.index[record_index].item()
        if self.before_read is not None:
            self.before_read(size)
        descriptor = self._file.fileno()
        read_size = size
        if out is None:
            out = np.empty(size, np.uint8)
        elif self._direct_descriptor is not None:
            descriptor = self._direct_descriptor
            read_size = align_size(size)
        try:
            bytes_read = os.preadv(descriptor, [out[:read_size].data], offset)
        except OSError as error:
            raise self.make_corruption_error(item, f"reading it fails ({error.strerror})") from None
        if bytes_read < size:
            raise self.make_corruption_error(item, "it is truncated")
        return out[:size]

    def verify(self, record_index: int, record: Array) -> None:
        item, *_, checksum = self.index[record_index].item()
        if xxhash.xxh3_64_intdigest(record.data) != checksum:
            raise self.make_corruption_error(item, "it fails its checksum")

    def close(self) -> None:
        if self._direct_descriptor is not None:
            os.close(self._direct_descriptor)
            self._direct_descriptor = None
        self._file.close()
