"""Collective operations between the processes that train one model. The base class is a single process."""

import io
from collections.abc import Iterator, Sequence

import numpy as np

from ooc_boost.errors import InputError, StoreError
from ooc_boost.kernels.jit import Array


class RestartError(StoreError):
    """Another rank has called `Communicator.request_restart`."""


class Communicator:
    """The ranks that train one model together.

    Every rank calls the same collectives in the same order, from one thread. An implementation for several
    ranks overrides `allreduce_sum`, `allgather` and `request_restart`; the other collectives build on those.
    """

    rank = 0
    size = 1
    memory = 0  # bytes that the collectives need

    def allreduce_sum(self, array: Array) -> None:
        """Overwrite the contiguous int64 `array` with its sum over all ranks."""

    def allgather(self, data: bytes) -> list[bytes]:
        """Return the `data` of every rank, in rank order."""
        return [data]

    def request_restart(self) -> None:
        """Wait until all ranks call this.

        A rank that calls another collective gets `RestartError` from it.
        """

    def allreduce_max(self, array: Array) -> None:
        """Overwrite the contiguous `array`, which has no NaN, with its elementwise maximum over all ranks."""
        if self.size > 1:
            for data in self.allgather(array.tobytes()):
                np.maximum(array, np.frombuffer(data, array.dtype).reshape(array.shape), out=array)

    def broadcast(self, data: bytes, root: int = 0) -> bytes:
        """Return the `data` of rank `root`. The `data` of other ranks is ignored."""
        return self.allgather(data if self.rank == root else b"")[root]

    def allgather_int(self, value: int) -> list[int]:
        """Return the `value` of every rank, in rank order."""
        return list(map(int, self.allgather(b"%d" % value)))

    def allreduce_min(self, value: int) -> int:
        """Return the minimum of `value` over all ranks."""
        return min(self.allgather_int(value))

    def iter_rank_arrays(self, arrays: Sequence[Array]) -> Iterator[list[Array]]:
        """Yield the `arrays` of every rank, one broadcast at a time, so that memory does not grow with
        `size`.
        """
        for root in range(self.size):
            if root != self.rank:
                yield _deserialize_arrays(self.broadcast(b"", root))
                continue
            if self.size > 1:
                self.broadcast(_serialize_arrays(arrays), root)
            yield list(arrays)

    def validate_equal(self, digest: str, description: str, hint: str) -> None:
        """Raise `InputError` on every rank unless all ranks have the same `digest` of `description`."""
        digests = self.allgather(digest.encode())
        for rank, rank_digest in enumerate(digests):
            if rank_digest != digests[0]:
                raise InputError(f"Ranks 0 and {rank} have different {description}. {hint}")

    def get_local_range(self, count: int) -> range:
        """Return this rank's part of `range(count)`, divided evenly in rank order.

        This is not a collective.
        """
        return range(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))


def _serialize_arrays(arrays: Sequence[Array]) -> bytes:
    with io.BytesIO() as file:
        for array in arrays:
            np.save(file, array)
        return file.getvalue()


def _deserialize_arrays(data: bytes) -> list[Array]:
    arrays = []
    with io.BytesIO(data) as file:
        while file.tell() < len(data):
            arrays.append(np.load(file))
    return arrays
