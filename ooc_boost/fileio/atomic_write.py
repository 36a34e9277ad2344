"""Atomic file replacement: readers see the old content or the new, also after a power failure."""

import contextlib
import errno
import glob
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from ooc_boost.errors import InputError, OutputBusyError
from ooc_boost.fileio.locations import Location
from ooc_boost.fileio.locks import LOCK_SUFFIX, FileLock, is_linked_at, lock_descriptor
from ooc_boost.fileio.paths import get_status, is_symlink
from ooc_boost.fileio.permissions import UNRESTRICTED, Permissions, create_file
from ooc_boost.fileio.scratch_directory import create_scratch_directory

_reserved_outputs: ContextVar[frozenset[Path]] = ContextVar("reserved_outputs", default=frozenset())


def sync_directory(directory: Path) -> None:
    """Make the directory's entries durable, if its permissions and its file system allow that."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.EOPNOTSUPP, errno.EACCES):
            raise


def resolve_output(path: Path) -> Path:
    """Return the file that writing to `path` changes: the target, if `path` is a symbolic link."""
    return path.resolve() if is_symlink(path) else path


@contextlib.contextmanager
def reserve_output(path: Location) -> Iterator[None]:
    """Lock a local `path` against other writers inside the context. The holder may call `open_output`."""
    if not isinstance(path, Path):
        yield
        return
    target = path.resolve()
    lock = FileLock(target.with_name(f".{target.name}{LOCK_SUFFIX}"))
    try:
        is_acquired = lock.acquire(exclusive=True)
    except OSError as error:
        error.filename = str(path)
        raise
    if not is_acquired:
        raise OutputBusyError(
            f"{path} is in use: another run is writing it. Wait for that run, or choose another name."
        )
    try:
        with _reserved_outputs.set(_reserved_outputs.get() | {target}):
            yield
    finally:
        lock.remove()


@contextlib.contextmanager
def open_output(
    path: Location, *, durable: bool = True, permissions: Permissions = UNRESTRICTED
) -> Iterator[BinaryIO]:
    """`open_atomic` for a user-specified path: it follows a symbolic link and allows only one writer.

    An object is written to a temporary file, and uploaded if the block ends without an error.
    """
    if not isinstance(path, Path):
        with tempfile.TemporaryFile(dir=create_scratch_directory()) as temporary_file:
            yield temporary_file
            temporary_file.flush()
            path.upload(Path(f"/dev/fd/{temporary_file.fileno()}"))
        return
    _get_replaced_status(path)
    is_reserved = path.resolve() in _reserved_outputs.get()
    with (
        contextlib.nullcontext() if is_reserved else reserve_output(path),
        open_atomic(resolve_output(path), durable=durable, permissions=permissions) as file,
    ):
        yield file


@contextlib.contextmanager
def open_atomic(
    path: Path, *, durable: bool = True, permissions: Permissions = UNRESTRICTED
) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path`, and keeps its mode, if the block ends without an error."""
    replaced = _get_replaced_status(path)
    remove_temporary_files(path)
    while True:
        temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
        try:
            with create_file(temporary_path, permissions, replaced=replaced) as file:
                # The lock tells `remove_temporary_files` that this writer is running.
                lock_descriptor(file.fileno(), exclusive=True, wait=True)
                if not is_linked_at(file.fileno(), temporary_path):
                    continue  # Another writer removed it before it was locked.
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                temporary_path.replace(path)
            if durable:
                sync_directory(path.parent)
            return
        except OSError as error:
            if error.filename is None or str(error.filename) == str(temporary_path):
                error.filename = str(path)
            raise
        finally:
            with contextlib.suppress(OSError):
                temporary_path.unlink()


def _get_replaced_status(path: Path) -> os.stat_result | None:
    if (status := get_status(path)) is not None and not stat.S_ISREG(status.st_mode):
        raise InputError(f"Cannot write {path}: it is a directory, a pipe or a device. Name a file.")
    return status


def remove_temporary_files(path: Path) -> None:
    """Remove the temporary files of `path` whose lock is free, which proves that the writer has exited."""
    for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.draft"):
        with contextlib.suppress(OSError), contextlib.closing(FileLock(temporary_path)) as lock:
            if lock.acquire(exclusive=True, create=False) and lock.is_enforced:
                lock.remove()
