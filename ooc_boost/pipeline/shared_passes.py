"""Passes that several independent computations share, so that each page is read once for all of them."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ooc_boost.kernels.jit import Array
from ooc_boost.pipeline.page_file import Page
from ooc_boost.pipeline.page_loader import PageCallback, PageLoader


class _TaskCancelled(BaseException):
    """Unwinds a task after another task or a pass has failed."""


@dataclass(frozen=True)
class _PassRequest:
    loader: PageLoader
    callback: PageCallback
    segments: Sequence[int] | None


class _Task:
    """A coroutine on a separate thread. It runs only while the scheduler waits in `resume`."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.request: _PassRequest | None = None  # the pass that it is suspended for
        self._function = function
        self._error: BaseException | None = None
        self._is_cancelled = False
        self._resumed = threading.Semaphore(0)
        self._suspended = threading.Semaphore(0)
        self.thread = threading.Thread(
            target=self._run, name="ooc-task", daemon=True, context=contextvars.copy_context()
        )

    def _run(self) -> None:
        try:
            self._wait_until_resumed()
            self._function()
        except BaseException as error:
            self._error = error
        finally:
            self._suspended.release()

    def _wait_until_resumed(self) -> None:
        self._resumed.acquire()
        if self._is_cancelled:
            raise _TaskCancelled

    def suspend(self, request: _PassRequest) -> None:
        """Called by the task: return once the scheduler has made the pass `request`."""
        self.request = request
        self._suspended.release()
        self._wait_until_resumed()

    def resume(self) -> None:
        """Run the task until it requests a pass or ends. Its error is raised here."""
        self.request = None
        self._resumed.release()
        self._suspended.acquire()
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        """End the task at its next request for a pass, and wait for its thread."""
        self._is_cancelled = True
        self._resumed.release()
        if self.thread.is_alive():
            self.thread.join()


class PassScheduler:
    """Runs functions as coroutines, and merges their requests for a pass over the same pages into one pass.

    One function runs at a time, in a fixed order. They can therefore share a thread pool, and their MPI
    collectives match on all ranks.
    """

    def __init__(self) -> None:
        self._loaders: list[PageLoader] = []
        self._tasks_by_thread: dict[threading.Thread, _Task] = {}

    def share_loader(self, loader: PageLoader) -> SharedPages:
        """Return the stand-in for `loader` that the functions use. Earlier loaders are served first."""
        self._loaders.append(loader)
        return SharedPages(loader, self)

    @property
    def is_streaming(self) -> bool:
        """Whether a pass over any loader reads or decodes pages, which is the cost that sharing saves."""
        return any(loader.is_streaming for loader in self._loaders)

    @property
    def current_task(self) -> _Task | None:
        """The task of the calling thread, or None outside `run_interleaved`."""
        return self._tasks_by_thread.get(threading.current_thread())

    def run_interleaved(self, functions: Sequence[Callable[[], None]]) -> None:
        """Run all `functions` to their end. The first error cancels the others, and is raised here."""
        tasks = list(map(_Task, functions))
        self._tasks_by_thread = {task.thread: task for task in tasks}
        try:
            for task in tasks:
                task.thread.start()
            runnable = tasks
            while runnable:
                for task in runnable:
                    task.resume()
                runnable = self._serve_requests(tasks)
        finally:
            for task in tasks:
                task.cancel()
            self._tasks_by_thread = {}

    def _serve_requests(self, tasks: Sequence[_Task]) -> list[_Task]:
        """Make one pass over the first loader that has requests, and return the tasks that it served."""
        for loader in self._loaders:
            requests = {
                task: task.request for task in tasks if task.request and task.request.loader is loader
            }
            if requests:
                _run_merged_pass(loader, list(requests.values()))
                return list(requests)
        return []


def _run_merged_pass(loader: PageLoader, requests: Sequence[_PassRequest]) -> None:
    def run_callbacks(worker: int, page_index: int, page: Page) -> None:
        for request in requests:
            request.callback(worker, page_index, page)

    segments = None
    if all(request.segments is not None for request in requests):
        segments = sorted({segment for request in requests for segment in request.segments or ()})
    loader.for_each_page(run_callbacks, segments)


class SharedPages:
    """A `PageLoader` whose passes wait for the scheduler if a task makes them, and otherwise run at once."""

    def __init__(self, loader: PageLoader, scheduler: PassScheduler) -> None:
        self._loader = loader
        self._scheduler = scheduler
        self.is_streaming = loader.is_streaming
        self.count_pass = loader.count_pass

    @property
    def segment_bytes(self) -> Array:
        return self._loader.segment_bytes

    @property
    def resident_pages(self) -> Sequence[Page] | None:
        """None in a task: it must be suspended at the same passes on every rank, whatever a rank pins."""
        return None if self._scheduler.current_task else self._loader.resident_pages

    def for_each_page(self, callback: PageCallback, segments: Sequence[int] | None = None, /) -> None:
        if task := self._scheduler.current_task:
            task.suspend(_PassRequest(self._loader, callback, segments))
        else:
            self._loader.for_each_page(callback, segments)
