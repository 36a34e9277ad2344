"""A process that holds memory, to limit what a run has available, including the page cache."""

import mmap
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_STEP_BYTES = 2**26


class BallastError(Exception):
    """The ballast did not hold its memory, so the timing is invalid."""


@contextmanager
def limit_available_memory(n_bytes: int | None) -> Iterator[None]:
    """Leave only `n_bytes` of memory available within the block. None means no limit."""
    if n_bytes is None:
        yield
        return
    if psutil.swap_memory().total:
        raise BallastError("--leave needs a machine without swap, or the ballast would be swapped out.")
    command = [sys.executable, __file__, str(n_bytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ballast:
        assert ballast.stdout is not None
        if not ballast.stdout.readline():
            raise BallastError("The ballast process could not take the memory.")
        yield
        if ballast.poll() is not None:
            raise BallastError("It needed more memory than was left, and the ballast was killed.")


def _allocate_ballast(available_bytes: int) -> None:
    # If memory runs out, the kernel should end this process and no other.
    Path("/proc/self/oom_score_adj").write_text("1000")
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    mappings = []
    while (excess_bytes := psutil.virtual_memory().available - available_bytes) >= 2**20:
        mappings.append(mmap.mmap(-1, min(excess_bytes, _STEP_BYTES), flags))
    print("holding", flush=True)
    sys.stdin.read()  # Blocks until the parent closes the pipe or exits.


if __name__ == "__main__":
    _allocate_ballast(int(sys.argv[1]))
