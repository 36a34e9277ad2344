"""The communicator of the processes that `mpiexec` started, and their termination when one fails.

Each collective starts with an exchange of headers, which hold every rank's opcode. A rank that has failed
joins the next header exchange, so that the others receive its error instead of blocking forever.
"""

import json
import os
import platform
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import numpy as np

from ooc_boost.errors import InputError, OocBoostError
from ooc_boost.kernels.jit import Array
from ooc_boost.runtime.communicator import Communicator, RestartError
from ooc_boost.runtime.memory import count_usable_cores
from ooc_boost.runtime.messages import describe_error
from ooc_boost.runtime.progress import print_to_stderr

# Time that a failed rank waits for the other ranks to enter a collective before it calls MPI_Abort.
ABORT_TIMEOUT_SECONDS = 5.0
_SPIN_SECONDS = 2e-4
_MAX_POLL_INTERVAL_SECONDS = 1e-3
_OUTPUT_FLUSH_SECONDS = 0.2  # for the launcher to forward what was printed
_MAX_REDUCE_ITEMS = 1 << 19  # MPI allocates a buffer as large as the array that it reduces.
_LAUNCHER_SIZE_VARIABLES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"
_INTERRUPTED_STATUS = 130


class _Opcode(IntEnum):
    ALLREDUCE_SUM = 0
    ALLREDUCE_MAX = 1
    ALLGATHER = 2
    RESTART = 3
    CLOSE = 4
    FAIL = 5


class RankError(OocBoostError):
    """Another rank has failed."""


def _import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except ImportError, RuntimeError:  # The second is for a missing MPI library.
        raise InputError(
            "--mpi needs mpi4py and an MPI library. Install them with `pip install 'ooc-boost[mpi]' mpich`, "
            "or leave out mpich and load your cluster's own MPI."
        ) from None
    return MPI


def get_rank() -> int:
    """Return the rank of this process in MPI_COMM_WORLD."""
    return int(_import_mpi().COMM_WORLD.rank)


class MpiCommunicator(Communicator):
    """The ranks of MPI_COMM_WORLD. Use `open_communicator`, which propagates errors between them."""

    memory = 24 << 20

    def __init__(self) -> None:
        self._mpi = _import_mpi()
        launched = next((os.environ[name] for name in _LAUNCHER_SIZE_VARIABLES if name in os.environ), "1")
        if self._mpi.COMM_WORLD.size == 1 and launched != "1":
            raise InputError(
                f"{launched} ranks were started, but MPI finds each of them alone. Start them with the "
                "mpiexec of the MPI library that mpi4py loads, or name its type in `srun --mpi=TYPE`."
            )
        self._comm = self._mpi.COMM_WORLD.Dup()
        self.rank = self._comm.rank
        self.size = self._comm.size
        self._is_failure_propagated = False
        # "bytes_summed" counts all reductions of arrays.
        self.traffic = {"exchanges": 0, "bytes_summed": 0, "bytes_gathered": 0, "seconds": 0.0}

    def allreduce_sum(self, array: Array) -> None:
        assert array.dtype == np.int64
        self._allreduce(array, _Opcode.ALLREDUCE_SUM, self._mpi.SUM)

    def allreduce_max(self, array: Array) -> None:
        if self.size > 1:
            self._allreduce(array, _Opcode.ALLREDUCE_MAX, self._mpi.MAX)

    def _allreduce(self, array: Array, opcode: _Opcode, operation: Any) -> None:
        assert array.flags.c_contiguous
        items = array.reshape(-1)
        with self._record_traffic("bytes_summed", array.nbytes):
            sizes = self._begin_collective(opcode, len(items))
            if set(sizes) != {len(items)}:
                raise RuntimeError(f"Size mismatch in {opcode.name}: the ranks have {sizes} items.")
            for start in range(0, len(items), _MAX_REDUCE_ITEMS):
                self._comm.Allreduce(self._mpi.IN_PLACE, items[start : start + _MAX_REDUCE_ITEMS], operation)

    def allgather(self, data: bytes) -> list[bytes]:
        with self._record_traffic("bytes_gathered", len(data)):
            return self._allgather_payloads(data, self._begin_collective(_Opcode.ALLGATHER, len(data)))

    def request_restart(self) -> None:
        while True:
            opcodes, _ = self._exchange_headers(_Opcode.RESTART)
            if set(opcodes) == {_Opcode.RESTART}:
                return

    def count_local_resources(self) -> tuple[int, int]:
        """Return the number of ranks on this host, and this rank's thread count. This is a collective.

        Each core is divided evenly among the ranks whose affinity includes it.
        """
        host = platform.node()
        cores = sorted(os.sched_getaffinity(0))
        affinities = map(json.loads, self.allgather(json.dumps([host, cores]).encode()))
        local_affinities = [rank_cores for rank_host, rank_cores in affinities if rank_host == host]
        ranks_per_core = Counter(core for rank_cores in local_affinities for core in rank_cores)
        n_threads = max(1, int(sum(Fraction(1, ranks_per_core[core]) for core in cores)))
        return len(local_affinities), min(n_threads, count_usable_cores(len(local_affinities)))

    def close(self) -> None:
        """Wait for all ranks, so that none reports success unless all succeed."""
        self._begin_collective(_Opcode.CLOSE, 0)
        self._comm.Free()

    def propagate_error(self, error: BaseException) -> None:
        """Send `error` to the other ranks. Abort all ranks if they enter no collective within the timeout."""
        if self.size == 1 or self._is_failure_propagated:
            return
        if isinstance(error, KeyboardInterrupt):
            # A collective may have been interrupted, so no other can follow. Rank 0 needs time to checkpoint.
            time.sleep(ABORT_TIMEOUT_SECONDS if self.rank else 0)
            message = f"Rank {self.rank} was interrupted." if self.rank else "Interrupted."
            self._abort(message, _INTERRUPTED_STATUS)
        message, status = describe_error(error)
        try:
            self._exchange_headers(_Opcode.FAIL, failure=json.dumps([message, status]).encode())
        except TimeoutError:
            self._abort(f"ooc-boost: error: Rank {self.rank}: {message}", status)

    def _abort(self, message: str, status: int) -> NoReturn:
        print_to_stderr(message)
        time.sleep(_OUTPUT_FLUSH_SECONDS)
        self._mpi.COMM_WORLD.Abort(status)
        os._exit(status)  # Abort may return before the launcher acts.

    @contextmanager
    def _record_traffic(self, counter: str, n_bytes: int) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.traffic["exchanges"] += 1
        self.traffic[counter] += n_bytes
        self.traffic["seconds"] += time.perf_counter() - start_time

    def _begin_collective(self, opcode: _Opcode, size: int) -> list[int]:
        """Check that all ranks have entered the collective `opcode`, and return the `size` of each."""
        opcodes, sizes = self._exchange_headers(opcode, size)
        if _Opcode.RESTART in opcodes:
            raise RestartError(f"Rank {opcodes.index(_Opcode.RESTART)} has found a damaged page.")
        for rank, actual in enumerate(opcodes):
            if actual != opcode:
                raise RuntimeError(
                    f"Collective mismatch: rank {self.rank} called {opcode.name}, "
                    f"rank {rank} called {_Opcode(actual).name}."
                )
        return sizes

    def _exchange_headers(
        self, opcode: _Opcode, size: int = 0, failure: bytes = b""
    ) -> tuple[list[int], list[int]]:
        """Return the opcode and size of every rank. `failure` is the encoded error of this rank.

        If another rank has failed and this one has not, raises the error of the lowest failed rank.
        """
        header = np.array([opcode, size, len(failure)], np.int64)
        headers = np.empty((self.size, 3), np.int64)
        request = self._comm.Iallgather(header, headers)
        start_time = time.monotonic()
        # A blocking wait would spin on a core that another rank may need, and would ignore Ctrl-C.
        while not request.Test():
            elapsed = time.monotonic() - start_time
            if failure and elapsed > ABORT_TIMEOUT_SECONDS:
                raise TimeoutError
            if elapsed > _SPIN_SECONDS:
                time.sleep(min(elapsed / 32, _MAX_POLL_INTERVAL_SECONDS))
        opcodes, sizes, failure_sizes = headers.T.tolist()
        if _Opcode.FAIL in opcodes:
            self._is_failure_propagated = True
            failed_rank = opcodes.index(_Opcode.FAIL)
            message, status = json.loads(self._allgather_payloads(failure, failure_sizes)[failed_rank])
            self._comm.Free()
            if not failure:
                error = RankError(f"Rank {failed_rank}: {message}")
                error.exit_status = status
                raise error
        return opcodes, sizes

    def _allgather_payloads(self, data: bytes, sizes: list[int]) -> list[bytes]:
        buffer = memoryview(bytearray(sum(sizes)))
        self._comm.Allgatherv([data, self._mpi.BYTE], [buffer, sizes, self._mpi.BYTE])
        return [bytes(buffer[start:stop]) for start, stop in pairwise(accumulate(sizes, initial=0))]


@contextmanager
def open_communicator() -> Iterator[MpiCommunicator]:
    """Yield the communicator of all ranks.

    An error on any rank leaves the context as an error on every rank.
    """
    communicator = MpiCommunicator()
    try:
        yield communicator
        communicator.close()
    except BaseException as error:
        communicator.propagate_error(error)
        raise
