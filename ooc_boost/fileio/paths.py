"""Path predicates that raise when the result is unknown.

`Path.exists` and its relatives return False on any OSError, such as ESTALE or EIO. A decision to replace or
remove something must not depend on that.
"""

import errno
import os
import stat
from pathlib import Path

_ABSENT_ERRNOS = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG


def get_status(path: Path, *, follow_symlinks: bool = True) -> os.stat_result | None:
    """Return the status of `path`, or None if no file has that name. Any other failure is raised."""
    try:
        return path.stat(follow_symlinks=follow_symlinks)
    except ValueError:  # an embedded null byte
        return None
    except OSError as error:
        if error.errno in _ABSENT_ERRNOS:
            return None
        raise


def path_exists(path: Path) -> bool:
    return get_status(path) is not None


def is_regular_file(path: Path) -> bool:
    return (status := get_status(path)) is not None and stat.S_ISREG(status.st_mode)


def is_directory(path: Path) -> bool:
    return (status := get_status(path)) is not None and stat.S_ISDIR(status.st_mode)


def is_symlink(path: Path) -> bool:
    return (status := get_status(path, follow_symlinks=False)) is not None and stat.S_ISLNK(status.st_mode)


def find_existing_ancestor(path: Path) -> Path:
    """Return the resolved `path` if it exists, or else its nearest accessible ancestor."""
    resolved = path.resolve()
    return next(candidate for candidate in (resolved, *resolved.parents) if candidate.exists())
