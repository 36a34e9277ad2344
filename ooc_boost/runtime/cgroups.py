"""The CPU and memory limits that control groups, version 1 or 2, put on this process."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

_PROCESS_DIRECTORY = Path("/proc/self")
_NO_LIMIT = 1 << 62  # Version 1 shows an absent memory limit as a number above this.
# The limit files, the usage file, and the prefix in memory.stat of counters that include descendants.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ""),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
)


@dataclass(frozen=True)
class CgroupLimits:
    """The tightest limits among the process's groups and their ancestors. Infinite where there is none."""

    cpu_quota: float  # in CPUs
    available_bytes: float


def get_cgroup_limits() -> CgroupLimits:
    """Return limits that are at most a second old, since reading them takes longer than predicting a row."""
    return _read_limits(int(time.monotonic()))


@lru_cache(maxsize=1)
def _read_limits(second: int) -> CgroupLimits:
    return CgroupLimits(
        min(map(_read_cpu_quota, _find_directories("cpu")), default=math.inf),
        min(map(_read_available_bytes, _find_directories("memory")), default=math.inf),
    )


def _read_lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape").splitlines()
    return []


def _read_numbers(*paths: Path) -> list[int]:
    """Return the non-negative integers in `paths`. An absent limit is written as `max` or `-1`."""
    words = (word for path in paths for line in _read_lines(path) for word in line.split())
    return [int(word) for word in words if word.isdecimal()]


def _find_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of the process's group for `controller`, and of its visible ancestors."""
    group_paths: dict[str, Path] = {}  # by controller; version 2 has the empty name
    for line in _read_lines(_PROCESS_DIRECTORY / "cgroup"):
        _, names, group_path = line.split(":", 2)
        group_paths |= dict.fromkeys(names.split(","), Path(group_path))
    for line in _read_lines(_PROCESS_DIRECTORY / "mountinfo"):
        if " - cgroup" not in line:
            continue
        _, _, _, mount_root, mount_point, *_, options = line.split()
        name = "" if " - cgroup2 " in line else controller
        if name in group_paths and (not name or name in options.split(",")):
            # A container's mount may show only its own subtree.
            is_visible = group_paths[name].is_relative_to(mount_root)
            relative = group_paths[name].relative_to(mount_root) if is_visible else Path()
            yield from (mount_point / level for level in (relative, *relative.parents))


def _read_cpu_quota(directory: Path) -> float:
    match _read_numbers(*(directory / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))):
        case [quota, period] if period:
            return quota / period
    return math.inf


def _read_available_bytes(directory: Path) -> float:
    """Return the limit less the usage. The page cache counts as free, since the kernel reclaims it."""
    for limit_names, usage_name, prefix in _MEMORY_FILES:
        limit = min(_read_numbers(*(directory / name for name in limit_names)), default=_NO_LIMIT)
        if limit < _NO_LIMIT:
            counters = dict(line.split()[:2] for line in _read_lines(directory / "memory.stat"))
            cached = sum(int(counters.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
            return max(0, limit - max(0, sum(_read_numbers(directory / usage_name)) - cached))
    return math.inf
