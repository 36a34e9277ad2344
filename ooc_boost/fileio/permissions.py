"""Creating files that are no more readable than the files they are made from, or that they replace."""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ooc_boost.fileio.locations import Location
from ooc_boost.fileio.paths import get_status


@dataclass(frozen=True)
class Permissions:
    """An upper limit on the mode of a new file. `a & b` allows what both allow."""

    mode_mask: int = 0o777
    group_id: int | None = None  # If set, the group bits are for this group only.

    @classmethod
    def from_status(cls, status: os.stat_result) -> Permissions:
        if not status.st_mode & stat.S_IRGRP:
            return OWNER_ONLY
        return UNRESTRICTED if status.st_mode & stat.S_IROTH else cls(0o770, status.st_gid)

    @classmethod
    def from_paths(cls, paths: Iterable[Location]) -> Permissions:
        """Allow those who can read every one of `paths` that exists. Who can read an object is unknown."""
        permissions = UNRESTRICTED
        for path in (path for path in paths if isinstance(path, Path)):
            try:
                status = get_status(path)
            except OSError:
                return OWNER_ONLY
            if status is not None:
                permissions &= cls.from_status(status)
        return permissions

    def __and__(self, other: Permissions) -> Permissions:
        group_ids = {self.group_id, other.group_id} - {None}
        if OWNER_ONLY in (self, other) or len(group_ids) > 1:
            return OWNER_ONLY
        return other if self.group_id is None else self


UNRESTRICTED = Permissions()
OWNER_ONLY = Permissions(0o700)


def create_file(
    path: Path, permissions: Permissions, *, replaced: os.stat_result | None = None, buffering: int = -1
) -> BinaryIO:
    """Create `path` for reading and writing, with the mode and owner of `replaced` or else the umask's."""
    mode = 0o666
    if replaced is not None:
        mode = replaced.st_mode
        permissions &= Permissions.from_status(replaced)
    mode &= permissions.mode_mask
    file = open(path, "xb+", buffering, opener=lambda name, flags: os.open(name, flags, mode | 0o600))  # noqa: SIM115
    descriptor = file.fileno()
    # Some file systems have no owners or modes, and only root can change the owner.
    if replaced is not None:
        for user_id, group_id in ((-1, replaced.st_gid), (replaced.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.fchown(descriptor, user_id, group_id)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, mode)
    if permissions.group_id not in (None, os.fstat(descriptor).st_gid):
        try:
            os.fchown(descriptor, -1, permissions.group_id)
        except OSError:
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, mode & 0o700)
    return file
