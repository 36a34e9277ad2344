"""A thread pool in which the task of one page passes a carry, such as a prefix sum, to that of the next."""

import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from ooc_boost.runtime.thread_pool import ThreadPool


class _SenderFailedError(Exception):
    """A task has failed, so the awaited carry may never be sent."""


class PrefixSumChannel(ThreadPool):
    """Runs on the threads of `workers`. Tasks start in order, so a task may wait for any earlier task."""

    def __init__(self, workers: ThreadPool) -> None:
        super().__init__(workers.n_threads, parent=workers)
        self._condition = threading.Condition()
        self._carries: dict[Hashable, Any] = {}
        self._has_failed = False

    def parallel_for(self, callback: Callable[[int, int], None], n_items: int) -> None:
        items = itertools.count()
        self._carries = {}
        self._has_failed = False

        def run_next_item(worker: int, _: int) -> None:
            # The item is claimed inside `try`, so that not even Ctrl-C can leave another worker blocked.
            try:
                callback(worker, next(items))
            except BaseException as error:
                with self._condition:
                    self._has_failed = True
                    self._condition.notify_all()
                if not isinstance(error, _SenderFailedError):
                    raise

        super().parallel_for(run_next_item, n_items)

    def send(self, key: Hashable, carry: Any) -> None:
        """Make `carry` available to one call of `receive(key)`."""
        with self._condition:
            self._carries[key] = carry
            self._condition.notify_all()

    def receive(self, key: Hashable) -> Any:
        """Wait for the carry with `key`, and return it. The calling task ends if any task has failed."""
        with self._condition:
            self._condition.wait_for(lambda: key in self._carries or self._has_failed)
            if self._has_failed:
                raise _SenderFailedError
            return self._carries.pop(key)
