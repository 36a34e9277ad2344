"""A fixed set of threads that run kernels, which release the GIL."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Self


def _run_task[Result, Item](future: Future[Result], function: Callable[[Item], Result], item: Item) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)


class ThreadPool:
    """Runs tasks on `n_threads` threads. With `parent`, it shares that pool's threads and stop signal."""

    def __init__(self, n_threads: int, *, parent: ThreadPool | None = None) -> None:
        self.n_threads = n_threads
        if parent is None:
            self._executor = ThreadPoolExecutor(n_threads, thread_name_prefix="ooc-worker")
            self._interrupted = threading.Event()
        else:
            self._executor = parent._executor
            self._interrupted = parent._interrupted

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def limit_threads(self, n_threads: int) -> Self:
        """Return a pool on the same threads whose `n_threads` is at most the given count."""
        limited = copy.copy(self)
        limited.n_threads = min(n_threads, self.n_threads)
        return limited

    def check_stop(self) -> None:
        """Raise `KeyboardInterrupt` after Ctrl-C.

        Long tasks call this periodically, so that they end early.
        """
        if self._interrupted.is_set():
            raise KeyboardInterrupt

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], max_in_flight: int | None = None
    ) -> Generator[Result]:
        """Yield results in the order of `items`, with at most `max_in_flight` tasks submitted and not yet
        yielded.
        """
        return self.map_with_memory_limit(function, items, max_in_flight or self.n_threads + 1, lambda _: 1)

    def map_with_memory_limit[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        memory: int,
        estimate_bytes: Callable[[Item], int],
    ) -> Generator[Result]:
        """Like `map`, with as many tasks in flight as fit in `memory` by `estimate_bytes`, and at
        least one.
        """
        in_flight: deque[tuple[Future[Result], int]] = deque()
        try:
            for item in items:
                item_bytes = estimate_bytes(item)
                # The future is recorded before the task can start, so that Ctrl-C leaves no task untracked.
                in_flight.append((Future(), item_bytes))
                self._executor.submit(_run_task, in_flight[-1][0], function, item)
                del item
                # Producing the next item takes memory too. Its size is estimated as that of the last item.
                while in_flight and (
                    len(in_flight) > 2 * self.n_threads
                    or sum(size for _, size in in_flight) + item_bytes > memory
                ):
                    yield in_flight.popleft()[0].result()
            while in_flight:
                yield in_flight.popleft()[0].result()
        except KeyboardInterrupt:
            self._interrupted.set()
            raise
        finally:
            wait([future for future, _ in in_flight if not future.cancel()])

    def parallel_for(self, callback: Callable[[int, int], None], n_items: int) -> None:
        """Call `callback(worker, item)` for every item in `range(n_items)`. Items start in order.

        The calling thread is worker 0. The first error stops the other workers and is raised here.
        """
        n_workers = min(self.n_threads, n_items)
        if n_workers <= 1:
            for item in range(n_items):
                callback(0, item)
            return
        items = iter(range(n_items))
        failed = threading.Event()

        def run_worker(worker: int) -> None:
            try:
                while not failed.is_set() and (item := next(items, None)) is not None:
                    callback(worker, item)
            except BaseException:
                failed.set()
                raise

        futures = [self._executor.submit(run_worker, worker) for worker in range(1, n_workers)]
        try:
            run_worker(0)
        finally:
            # A worker that has not started has no items left to process.
            running = [future for future in futures if not future.cancel()]
            errors = [future.exception() for future in running]
        for error in errors:
            if error is not None:
                raise error
