"""The memory limit: the available memory, the budget for buffers, and its division among components."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

lazy import psutil

from ooc_boost.errors import MemoryLimitError
from ooc_boost.params import Resources
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.runtime.cgroups import get_cgroup_limits

MIB = 1 << 20
# The interpreter, the libraries and the compiler, on a first run that compiles every kernel it needs.
PROCESS_BYTES = 330 * MIB
_COMPILING_BYTES = 70 * MIB  # for kernels that have yet to be compiled or loaded
# A thread's stack, codec contexts and part of the allocator's overhead.
THREAD_BYTES = 3 * MIB
# What optional libraries add to PROCESS_BYTES, by the module whose import shows that they are in use.
_LIBRARY_BYTES = {"ooc_boost.fileio.remote.connections": 32 * MIB, "deltalake": 48 * MIB}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.2f} TiB"


def get_available_memory() -> int:
    """Return the bytes that this process could still allocate, within the limits of its container."""
    return int(min(psutil.virtual_memory().available, get_cgroup_limits().available_bytes))


def count_usable_cores(process_count: int = 1) -> int:
    """Return the default thread count, within the CPU affinity, the CPU quota and OMP_NUM_THREADS.

    `process_count` processes share the quota.
    """
    limits = [os.process_cpu_count() or 1, get_cgroup_limits().cpu_quota / process_count]
    with contextlib.suppress(ValueError):
        # The value may list a count for each level of nesting.
        if (thread_count := int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])) > 0:
            limits.append(thread_count)
    return math.ceil(min(limits))


def _tune_allocator(limit: int) -> None:
    """Set glibc's thresholds: reusing freed memory saves page faults, and releasing it keeps a
    tight `limit`.
    """
    options = {
        _M_MMAP_THRESHOLD: min(limit // 256, 32 * MIB),
        _M_TRIM_THRESHOLD: min(limit // 64, 1024 * MIB),
        _M_ARENA_MAX: 1,
    }
    with contextlib.suppress(AttributeError):
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


@dataclass(frozen=True)
class Budget:
    """A memory limit and the part of it that is reserved. Immutable: each phase derives its own budget."""

    limit: int
    reserved_bytes: int
    n_threads: int
    whole_process: bool = False
    preferred_threads: int = 1
    min_total_bytes: int = 0  # `reserved_bytes` plus what a later phase needs, for the error message
    unused_reserve_bytes: int = 0  # the part of PROCESS_BYTES that the process was measured not to use

    @classmethod
    def from_resources(cls, resources: Resources, *, whole_process: bool, n_processes: int = 1) -> Budget:
        """Return the initial budget. `n_processes` share the available memory if no limit is given.

        A command limits the `whole_process`. A library call limits only what it allocates.
        """
        # A limit on the whole process also covers what the process holds already.
        resident_bytes = psutil.Process().memory_info().rss if whole_process else 0
        limit = resources.memory or (get_available_memory() // n_processes + resident_bytes) // 2
        process_bytes = PROCESS_BYTES if whole_process else 0
        if whole_process:
            _tune_allocator(limit)
        threads = resources.threads
        preferred_threads = threads if threads and threads > 0 else count_usable_cores()
        # Threads without working memory would only add overhead.
        n_threads = max(1, min(preferred_threads, (limit - process_bytes) // (8 * THREAD_BYTES)))
        return cls(
            limit, process_bytes + n_threads * THREAD_BYTES, n_threads, whole_process, preferred_threads
        )

    @property
    def _library_bytes(self) -> int:
        """These libraries are imported when a source needs them, which is after the budget is created."""
        return self.whole_process * sum(size for name, size in _LIBRARY_BYTES.items() if name in sys.modules)

    @property
    def free_bytes(self) -> int:
        return self.limit - self.reserved_bytes - self._library_bytes + self.unused_reserve_bytes

    def require(self, size: int, purpose: str) -> None:
        """Raise `MemoryLimitError`, with the minimum limit, unless `size` bytes are free for `purpose`.

        `unused_reserve_bytes` does not count, so that the minimum is the same on first and later runs.
        """
        if size > self.limit - self.reserved_bytes - self._library_bytes:
            raise MemoryLimitError(
                f"A memory limit of {format_size(self.limit)} is too small to {purpose}. "
                f"The least that works is --memory {-(-self._compute_min_limit(size) // MIB)}MiB."
            )

    def _compute_min_limit(self, size: int) -> int:
        total_bytes = max(self.reserved_bytes + size, self.min_total_bytes) - self.n_threads * THREAD_BYTES
        total_bytes += self._library_bytes
        # A larger limit allows more threads, each of which reserves THREAD_BYTES.
        buffer_bytes = total_bytes - PROCESS_BYTES if self.whole_process else total_bytes
        n_threads = min(self.preferred_threads, buffer_bytes // (7 * THREAD_BYTES) + 1)
        return total_bytes + n_threads * THREAD_BYTES

    def with_future_requirement(self, size: int) -> Budget:
        """Return a budget whose errors name a limit that also fits a later requirement of `size` bytes."""
        return replace(self, min_total_bytes=max(self.min_total_bytes, self.reserved_bytes + size))

    def subtract(self, size: int) -> Budget:
        """Return a budget with `size` more bytes reserved."""
        return replace(self, reserved_bytes=self.reserved_bytes + size)

    def with_measured_usage(self, accounted_bytes: int = 0) -> Budget:
        """Return a budget with `unused_reserve_bytes` measured from the resident size.

        `accounted_bytes` are resident, but are charged to the budget separately.
        """
        self.release()
        if not self.whole_process:
            return self
        resident_bytes = psutil.Process().memory_info().rss - accounted_bytes
        process_bytes = resident_bytes + _COMPILING_BYTES + self.n_threads * THREAD_BYTES
        return replace(self, unused_reserve_bytes=max(0, PROCESS_BYTES + self._library_bytes - process_bytes))

    def release(self) -> None:
        """Return freed memory to the operating system, which the plan of the next phase assumes."""
        if psutil.Process().memory_info().rss > self.limit // 4:
            if "pyarrow" in sys.modules:
                sys.modules["pyarrow"].default_memory_pool().release_unused()
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(0)


@dataclass(frozen=True)
class MemoryRequest:
    """The memory that one component needs, and the memory that it could use."""

    name: str  # the key of its allocation
    min_bytes: int
    preferred_bytes: int = 0
    priority: int = 0  # Lower values are served first.
    max_fraction: float = 1.0  # of the remaining memory, until all other requests have been served


def allocate_memory(requests: Sequence[MemoryRequest], free_bytes: int) -> dict[str, int]:
    """Return the bytes for each request, by name. The sum of `min_bytes` must fit in `free_bytes`."""
    sizes = [request.min_bytes for request in requests]
    remaining_bytes = min(free_bytes - sum(sizes), get_thresholds().optional_training_bytes)
    by_priority = sorted(enumerate(requests), key=lambda item: item[1].priority)
    for applies_fractions in (True, False):
        for index, request in by_priority:
            limit = int(remaining_bytes * request.max_fraction) if applies_fractions else remaining_bytes
            extra_bytes = max(0, min(request.preferred_bytes - sizes[index], limit))
            sizes[index] += extra_bytes
            remaining_bytes -= extra_bytes
    return {request.name: size for request, size in zip(requests, sizes, strict=True)}
