"""A communicator whose ranks are threads of the test process."""

import threading
from concurrent.futures import ThreadPoolExecutor

from ooc_boost.runtime.communicator import Communicator


class ThreadCommunicator(Communicator):
    def __init__(self, rank, payloads, barrier):
        self.rank = rank
        self.size = len(payloads)
        self._payloads = payloads
        self._barrier = barrier

    def allgather(self, data):
        self._payloads[self.rank] = data
        self._barrier.wait()
        gathered = list(self._payloads)
        self._barrier.wait()
        return gathered


def run_on_ranks(n_ranks, function):
    """Return `function(communicator)` of each rank."""
    payloads = [b""] * n_ranks
    barrier = threading.Barrier(n_ranks, timeout=60)
    with ThreadPoolExecutor(n_ranks) as pool:
        return list(
            pool.map(function, [ThreadCommunicator(rank, payloads, barrier) for rank in range(n_ranks)])
        )
