"""An object or a prefix in object storage, with the part of `Path`'s interface that readers use."""

import io
import os
from collections.abc import Buffer, Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import xxhash
lazy import pyarrow.fs as arrow_fs

lazy from ooc_boost.fileio.remote.connections import resolve_url, translate_request_errors

_BUFFER_BYTES = 1 << 18


@dataclass(unsafe_hash=True)
class RemotePath:
    """The first read fixes the object's `size` and `version`. A new instance sees later changes."""

    url: str
    # While reads run ahead: returns the prefetched bytes at an offset, up to a size, or else None.
    read_prefetched: Callable[[RemotePath, int, int], Buffer | None] | None = field(
        default=None, compare=False, repr=False
    )

    def __post_init__(self) -> None:
        self.url = self.url.rstrip("/")

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, relative_path: str) -> RemotePath:
        return RemotePath(f"{self.url}/{relative_path}")

    @property
    def parts(self) -> tuple[str, ...]:
        """The scheme with the bucket, and then each component of the key."""
        scheme, _, remainder = self.url.partition("://")
        authority, *components = remainder.split("/")
        return f"{scheme}://{authority}", *components

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parents(self) -> list[RemotePath]:
        """From the nearest prefix to the bucket."""
        return [RemotePath("/".join(self.parts[:count])) for count in range(len(self.parts) - 1, 0, -1)]

    def read_info(self) -> Any:
        """Return Arrow's `FileInfo`, whose type says whether this is an object, a prefix or absent."""
        file_system, path = resolve_url(self.url)
        with translate_request_errors("read", self.url):
            return file_system.get_file_info(path)

    def list_objects(self, *, recursive: bool = True) -> list[str]:
        """Return the keys of the objects below this prefix, relative to it."""
        file_system, path = resolve_url(self.url)
        with translate_request_errors("list", self.url):
            infos = file_system.get_file_info(arrow_fs.FileSelector(path, recursive=recursive))
        return [info.path.removeprefix(path).lstrip("/") for info in infos if info.is_file]

    @cached_property
    def _handle(self) -> Any:
        file_system, path = resolve_url(self.url)
        with translate_request_errors("read", self.url):
            return file_system.open_input_file(path)

    @cached_property
    def size(self) -> int:
        return int(self._handle.size())

    @cached_property
    def version(self) -> int:
        """A digest of the entity tag, or without one the modification time, whose resolution may be 1 s."""
        with translate_request_errors("read", self.url):
            metadata = {name.lower(): value for name, value in self._handle.metadata().items()}
        if tag := metadata.get("etag"):
            return xxhash.xxh3_64_intdigest(tag) >> 8
        return int(self.read_info().mtime_ns or 0)

    def fetch_range(self, offset: int, size: int) -> bytes:
        """Request `size` bytes at `offset`. The result is shorter at the end of the object."""
        if (size := min(size, self.size - offset)) <= 0:
            return b""
        with translate_request_errors("read", self.url):
            data: bytes = self._handle.read_at(size, offset)
        return data

    def read_range(self, offset: int, size: int) -> Buffer:
        """Like `fetch_range`, but from the prefetched bytes as far as they have the range."""
        parts: list[Buffer] = []
        stop = min(offset + size, self.size)
        read_prefetched = self.read_prefetched
        while read_prefetched and offset < stop and (part := read_prefetched(self, offset, stop - offset)):
            parts.append(part)
            offset += memoryview(part).nbytes
        if offset < stop:
            parts.append(self.fetch_range(offset, stop - offset))
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(RemoteFile(self), _BUFFER_BYTES)

    def upload(self, source: Path) -> None:
        """Replace the object with the file `source`. The old content stays until the upload is complete."""
        file_system, path = resolve_url(self.url)
        with translate_request_errors("write", self.url):
            arrow_fs.copy_files(
                str(source),
                path,
                source_filesystem=arrow_fs.LocalFileSystem(),
                destination_filesystem=file_system,
                use_threads=False,
            )


class RemoteFile(io.RawIOBase):
    """An unbuffered, seekable reader of an object."""

    def __init__(self, path: RemotePath) -> None:
        self._path = path
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._path.size}
        self._offset = origins[whence] + offset
        return self._offset

    def read(self, size: int = -1) -> Any:
        """Return a buffer, which Arrow takes without a copy."""
        data = self._path.read_range(self._offset, self._path.size if size < 0 else size)
        self._offset += memoryview(data).nbytes
        return data

    def readall(self) -> bytes:
        return bytes(self.read())

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)
