"""Integer tables that many threads add to, in memory that does not grow with their number."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from queue import LifoQueue

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.runtime.communicator import Communicator

_MAX_POOL_BYTES = 32 << 20


def count_copies(table_bytes: int, n_workers: int) -> int:
    """Return how many copies of a table an `AccumulatorPool` allocates at most."""
    return max(1, min(n_workers, _MAX_POOL_BYTES // max(table_bytes, 1)))


class AccumulatorPool:
    """Copies of one int64 table of zeros, each allocated on first use and held by one thread at a time."""

    def __init__(self, shape: tuple[int, ...], n_workers: int) -> None:
        self._shape = shape
        self._available: LifoQueue[Array | None] = LifoQueue()
        for _ in range(count_copies(8 * prod(shape), n_workers)):
            self._available.put(None)

    @contextmanager
    def borrow(self) -> Iterator[Array]:
        """Yield a copy for exclusive use. Blocks while all copies are in use."""
        table = self._available.get()
        try:
            if table is None:
                table = np.zeros(self._shape, np.int64)
            yield table
        finally:
            self._available.put(table)

    def get_tables(self) -> list[Array]:
        """Return the allocated copies, at least one. None may be borrowed."""
        tables = [table for table in self._available.queue if table is not None]
        return tables or [np.zeros(self._shape, np.int64)]


def reduce_sum(parts: list[Array], communicator: Communicator) -> Array:
    """Return the sum of `parts` over all ranks. It may overwrite `parts[0]`."""
    total = np.ascontiguousarray(parts[0])
    for part in parts[1:]:
        total += part
    communicator.allreduce_sum(total)
    return total


def reduce_max(parts: list[Array], communicator: Communicator) -> Array:
    """Return the elementwise maximum of `parts` over all ranks. It may overwrite `parts[0]`."""
    maximum = np.ascontiguousarray(parts[0])
    for part in parts[1:]:
        np.maximum(maximum, part, out=maximum)
    communicator.allreduce_max(maximum)
    return maximum
