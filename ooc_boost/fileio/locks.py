"""Advisory locks that are released when their process exits, and that work across NFS clients.

NFS forwards `flock` to the server only for regular files, and an exclusive lock needs the file open for
writing. Some file systems, such as Lustre without its `flock` option, have no locks. There every lock is
granted with `is_enforced` false, and is no proof that another process is dead.
"""

import contextlib
import errno
import fcntl
import os
from pathlib import Path

from ooc_boost.fileio.paths import get_status

LOCK_SUFFIX = ".ooc-lock"
_UNSUPPORTED_ERRNOS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF


def lock_descriptor(descriptor: int, *, exclusive: bool, wait: bool = False) -> bool:
    """Return False if the file system has no locks. Raise BlockingIOError if another holder conflicts."""
    operation = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    if not wait:
        operation |= fcntl.LOCK_NB
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno in _UNSUPPORTED_ERRNOS:
            return False
        raise
    return True


def is_linked_at(descriptor: int, path: Path) -> bool:
    """Return whether `path` still names the open file."""
    return (status := get_status(path)) is not None and os.path.samestat(os.fstat(descriptor), status)


class FileLock:
    """A lock on the empty file `path`. Only an exclusive holder may remove that file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_enforced = False
        self._descriptors = contextlib.ExitStack()

    def acquire(self, *, exclusive: bool, wait: bool = False, create: bool = True) -> bool:
        """Return False if another holder conflicts. A lock whose file is absent is not enforced."""
        try:
            self._lock(exclusive=exclusive, wait=wait, create=create)
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                return False
            raise
        return True

    def _lock(self, *, exclusive: bool, wait: bool, create: bool) -> None:
        while (descriptor := self._open(exclusive=exclusive, create=create)) is not None:
            with contextlib.ExitStack() as attempt:
                attempt.callback(os.close, descriptor)
                is_enforced = lock_descriptor(descriptor, exclusive=exclusive, wait=wait)
                if is_linked_at(descriptor, self.path):  # The previous holder may have removed it.
                    self._descriptors.push(attempt.pop_all())
                    self.is_enforced = is_enforced
                    return

    def _open(self, *, exclusive: bool, create: bool) -> int | None:
        flags = (os.O_RDWR if exclusive else os.O_RDONLY) | os.O_NOFOLLOW
        if create:
            flags |= os.O_CREAT
        try:
            return os.open(self.path, flags, 0o666)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT):
                # Local file systems also lock another user's file that is open for reading only.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    return os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW)
                if not exclusive:
                    return None
            if error.errno == errno.ENOENT and not create:
                return None
            raise

    def remove(self) -> None:
        """Unlink the lock file and release the lock. NFS keeps an unlinked file until it is closed."""
        with contextlib.suppress(OSError):
            self.path.unlink()
        self.close()

    def close(self) -> None:
        self._descriptors.close()


class DirectoryLock(FileLock):
    """Locks a file in `directory`, and the directory itself, which also works where it is read-only."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / LOCK_SUFFIX)

    def _lock(self, *, exclusive: bool, wait: bool, create: bool) -> None:
        while True:
            descriptor = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY)
            self._descriptors.callback(os.close, descriptor)
            lock_descriptor(descriptor, exclusive=exclusive, wait=wait)
            if is_linked_at(descriptor, self.path.parent):
                return super()._lock(exclusive=exclusive, wait=wait, create=create)
            self.close()
