"""One shard's prefetch threads, and the bounded ring of buffers that they fill."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ooc_boost.fileio.container import align_size, allocate_aligned_buffer
from ooc_boost.kernels.jit import Array
from ooc_boost.pipeline.page_file import PageFiles, RateLimiter, ShardStats

_HUGE_PAGE_BYTES = 2 << 20


@dataclass(frozen=True)
class ReadPlan:
    """The configuration of one shard's ring."""

    n_threads: int
    depth: int  # the number of page buffers
    read_limit: int | None = None  # bytes per second
    reads_in_flight: int | None = None  # below `n_threads` if the other threads are there to decompress

    def estimate_ring_bytes(self, slot_bytes: int, scratch_bytes: int) -> int:
        """Return the memory of the ring: its page buffers, and two scratch buffers for each thread."""
        size = self.depth * align_size(slot_bytes) + 2 * self.n_threads * scratch_bytes
        return size if size < _HUGE_PAGE_BYTES else -(-size // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES


@dataclass(eq=False)
class ReadRequest:
    """A page that a pass needs, and the state of its read."""

    page: int
    segments: Sequence[int] | None  # None selects all
    buffer: Array | None  # A pinned page has its own buffer. The ring assigns one to any other page.
    is_pinned: bool
    stays_compressed: bool = False  # whether `buffer` receives the verified records, not the decoded page
    error: BaseException | None = None
    done: bool = False


class Ring:
    """Requests start in order, and only once they have a buffer, so the next one needed cannot starve."""

    def __init__(self, files: PageFiles, plan: ReadPlan, slot_bytes: int, stats: ShardStats) -> None:
        self._files = files
        self._stats = stats
        stats.n_readers = plan.n_threads
        stats.read_limit = plan.read_limit
        self._busy_until = 0.0

        # One mapping of whole huge pages: a direct read into small pages becomes hundreds of I/O segments.
        arena = allocate_aligned_buffer(plan.estimate_ring_bytes(slot_bytes, files.scratch_bytes))
        sizes = [align_size(slot_bytes)] * plan.depth + [files.scratch_bytes] * 2 * plan.n_threads
        buffers = [arena[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]
        self._free_buffers = buffers[: plan.depth]
        scratch_buffers = buffers[plan.depth :]
        scratch_pairs = list(zip(scratch_buffers[::2], scratch_buffers[1::2], strict=True))
        # (page buffer, scratch) pairs for `load_inline`. They may be used only while no request is submitted.
        self.bypass_buffers = list(zip(self._free_buffers, scratch_pairs, strict=False))

        self._pending: deque[ReadRequest] = deque()
        self._started: set[ReadRequest] = set()
        lock = threading.Lock()
        self._can_start = threading.Condition(lock)
        self._finished = threading.Condition(lock)
        self._stop = threading.Event()
        self._limiter = RateLimiter(plan.read_limit, self._stop, plan.reads_in_flight)
        self._threads = [
            threading.Thread(target=self._prefetch, args=(scratch,), name="ooc-prefetch", daemon=True)
            for scratch in scratch_pairs
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, requests: Sequence[ReadRequest]) -> None:
        with self._can_start:
            self._pending.extend(requests)
            self._can_start.notify_all()

    def wait_for_page(self, request: ReadRequest) -> Array:
        """Return the verified buffer of `request` once it is loaded, or raise the error of its read."""
        with self._finished:
            if not request.done:
                start_time = time.perf_counter()
                self._finished.wait_for(lambda: request.done)
                self._stats.ring_empty += time.perf_counter() - start_time
        if request.error is not None:
            raise request.error
        assert request.buffer is not None
        # Verifying here brings the page into the consumer's CPU cache. It also keeps the prefetch threads
        # I/O-bound, so that the scheduler runs them without delay.
        if not request.stays_compressed:
            self._files.verify(request.page, request.segments, request.buffer)
        return request.buffer

    def release_buffer(self, request: ReadRequest) -> None:
        """Return the buffer of a consumed `request` to the ring."""
        with self._can_start:
            self._release_locked(request)

    def _release_locked(self, request: ReadRequest) -> None:
        if request in self._started:
            self._started.remove(request)
            if not request.is_pinned and request.buffer is not None:
                self._free_buffers.append(request.buffer)
                self._can_start.notify()

    def fail_pending(self, error: BaseException) -> None:
        """Fail the requests that have not started with `error`, and wake the threads that wait for them."""
        with self._finished:
            for request in self._pending:
                request.error = error
                request.done = True
            self._pending.clear()
            self._finished.notify_all()

    def reset(self) -> None:
        """Discard all requests. No pass may be running."""
        with self._finished:
            self._pending.clear()
            self._finished.wait_for(lambda: all(request.done for request in self._started))
            for request in list(self._started):
                self._release_locked(request)

    def close(self) -> None:
        with self._can_start:
            self._stop.set()
            self._can_start.notify_all()
        for thread in self._threads:
            thread.join()
        self._free_buffers.clear()
        self.bypass_buffers.clear()

    def _wait_for_request(self) -> ReadRequest | None:
        """Return the next request with a buffer assigned, or None once the ring is closed."""
        with self._can_start:
            while not self._stop.is_set():
                if self._pending and (self._free_buffers or self._pending[0].is_pinned):
                    request = self._pending.popleft()
                    if not request.is_pinned:
                        request.buffer = self._free_buffers.pop()
                    self._started.add(request)
                    return request
                is_full = bool(self._pending)
                start_time = time.perf_counter()
                self._can_start.wait()
                if is_full:
                    self._stats.ring_full += time.perf_counter() - start_time
        return None

    def _prefetch(self, scratch: tuple[Array, Array]) -> None:
        while (request := self._wait_for_request()) is not None:
            self._load(request, scratch)

    def load_inline(self, request: ReadRequest, scratch: tuple[Array, Array]) -> None:
        """Load `request`, which must have a buffer, in the calling thread."""
        seconds = self._load(request, scratch)
        with self._finished:
            self._stats.ring_empty += seconds

    def _load(self, request: ReadRequest, scratch: tuple[Array, Array]) -> float:
        """Complete `request`, with an error if its read fails, and return the seconds taken."""
        assert request.buffer is not None
        n_bytes = 0
        read_seconds = decode_seconds = 0.0
        start_time = time.perf_counter()
        try:
            if request.stays_compressed:
                n_bytes = self._files.read_compressed(request.page, request.buffer, self._limiter)
                read_seconds = time.perf_counter() - start_time
            else:
                n_bytes, read_seconds, decode_seconds = self._files.load(
                    request.page, request.segments, request.buffer, scratch, self._limiter
                )
        except BaseException as error:
            request.error = error
        read_end_time = start_time + read_seconds
        with self._finished:
            self._stats.bytes_read += n_bytes
            self._stats.reading += read_seconds
            self._stats.decoding += decode_seconds
            self._stats.busy += max(0.0, read_end_time - max(start_time, self._busy_until))
            self._busy_until = max(self._busy_until, read_end_time)
            request.done = True
            self._finished.notify_all()
        return read_seconds + decode_seconds
