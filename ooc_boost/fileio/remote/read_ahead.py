"""Ranged requests that run in parallel, ahead of the reads of a sequence of objects.

The reader's plan lists groups of byte ranges in the order of their use. A window of groups is fetched, and
moves on as reads reach later groups. A read outside the window sends a request of its own, so a wrong plan
costs only time.
"""

import copy
import threading
from collections import deque
from collections.abc import Buffer, Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np

from ooc_boost.errors import CorruptionError, InputError
from ooc_boost.fileio.remote.connections import MAX_REQUESTS, map_requests
from ooc_boost.fileio.remote.paths import RemotePath
from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.kernels.jit import Array

REQUEST_BYTES = 2 << 20
MIN_READ_AHEAD_BYTES = 4 * REQUEST_BYTES  # of memory
MAX_READ_AHEAD_BYTES = MAX_REQUESTS * REQUEST_BYTES
_SEGMENT_BYTES = 1 << 15  # of the scratch file, with one checksum
_WINDOW_REQUESTS = 96
_PLANS_IN_FLIGHT = 4

# Returns the groups of an object. The ranges of a group are in use at the same time.
type Planner = Callable[[RemotePath], Sequence[Sequence[range]]]


@dataclass(eq=False)
class _Request:
    path: RemotePath
    byte_range: range
    group_end: int  # the count of all requests up to the end of its group
    slot: int  # in the scratch file
    result: Future[Array] = field(init=False)  # the checksums of its segments, or without scratch the bytes
    is_released: bool = False


class ReadAhead:
    """A context in which the reads of `paths` are served from the window.

    With `scratch`, the window is in a temporary file there, and `memory` limits the requests in flight.
    Without, the window is in `memory`, and it starts again at any object that a read finds outside it.
    """

    def __init__(self, paths: Sequence[RemotePath], plan: Planner, memory: int, scratch: Path | None) -> None:
        self._paths = paths
        self._indices = {path: index for index, path in enumerate(paths)}
        self._plan = plan
        self._file = None if scratch is None else ScratchFile(scratch)
        self._memory = memory
        thread_count = min(MAX_REQUESTS, max(1, memory // REQUEST_BYTES)) if scratch else MAX_REQUESTS
        self._executor = ThreadPoolExecutor(thread_count, thread_name_prefix="ooc-request")
        self._lock = threading.Lock()
        self._window: deque[_Request] = deque()
        self._window_bytes = 0
        self._requests_by_path: dict[RemotePath, list[_Request]] = {}
        self._free_slots: list[int] = []
        self._new_slots = count()
        self._request_count = 0
        self._read_count = 0  # the `group_end` of the latest group that a read has reached
        self._groups = self._iter_groups(0)

    def __enter__(self) -> Self:
        if self._file is not None:
            self._extend_window()
        for path in self._paths:
            path.read_prefetched = self._read
        return self

    def __exit__(self, *_: object) -> None:
        for path in self._paths:
            path.read_prefetched = None
        self._executor.shutdown(wait=False, cancel_futures=True)
        # A request that is being retried may take a minute to end, and then still writes to the file.
        threading.Thread(target=self._close_when_idle).start()

    def _close_when_idle(self) -> None:
        self._executor.shutdown()
        if self._file is not None:
            self._file.close()

    def _iter_groups(self, first_index: int) -> Iterator[tuple[RemotePath, Sequence[range]]]:
        def plan_object(path: RemotePath) -> Sequence[Sequence[range]]:
            try:
                return self._plan(_detach(path))
            except InputError:  # The reader reports it, after the rows of the objects before.
                return ()

        paths = self._paths[first_index:]
        for path, groups in zip(paths, map_requests(plan_object, paths, _PLANS_IN_FLIGHT), strict=True):
            yield from ((path, group) for group in groups)

    def _has_capacity(self) -> bool:
        is_within_memory = self._file is not None or self._window_bytes < self._memory
        return is_within_memory and self._request_count - self._read_count < _WINDOW_REQUESTS

    def _extend_window(self) -> None:
        while self._has_capacity() and (item := next(self._groups, None)):
            path, group = item
            ranges = [
                whole[start : start + REQUEST_BYTES]
                for whole in group
                for start in range(0, len(whole), REQUEST_BYTES)
            ]
            self._request_count += len(ranges)
            for byte_range in ranges:
                slot = self._free_slots.pop() if self._free_slots else next(self._new_slots)
                request = _Request(path, byte_range, self._request_count, slot)
                request.result = self._executor.submit(self._fetch, request)
                self._window.append(request)
                self._window_bytes += len(byte_range)
                self._requests_by_path.setdefault(path, []).append(request)

    def _release_oldest(self) -> None:
        request = self._window.popleft()
        request.is_released = True
        self._window_bytes -= len(request.byte_range)
        del self._requests_by_path[request.path][0]
        if not self._requests_by_path[request.path]:
            del self._requests_by_path[request.path]
        request.result.cancel()
        request.result.add_done_callback(lambda _, slot=request.slot: self._free_slots.append(slot))  # type: ignore[misc]

    def _fetch(self, request: _Request) -> Array:
        byte_range = request.byte_range
        data = np.frombuffer(request.path.fetch_range(byte_range.start, len(byte_range)), np.uint8)
        if len(data) < len(byte_range):
            raise InputError(f"{request.path} was cut short while it was being read.")
        if self._file is None:
            return data
        if padding := -len(data) % _SEGMENT_BYTES:
            data = np.concatenate([data, np.zeros(padding, np.uint8)])
        return self._file.write_segments(request.slot * REQUEST_BYTES, data, _SEGMENT_BYTES)

    def _find_request(self, path: RemotePath, offset: int) -> _Request | None:
        """Return the request that has `offset`, and move the window to it."""
        with self._lock:
            if self._file is None and path not in self._requests_by_path:
                while self._window:
                    self._release_oldest()
                self._groups = self._iter_groups(self._indices[path])
                self._read_count = self._request_count
                self._extend_window()
            requests = self._requests_by_path.get(path, ())
            request = next((request for request in requests if offset in request.byte_range), None)
            if request is not None and request.group_end > self._read_count:
                # The threads of a scan read out of order, so earlier groups stay for the length of a window.
                last_unused = self._read_count - (_WINDOW_REQUESTS if self._file else 0)
                while self._window[0].group_end <= last_unused:
                    self._release_oldest()
                self._read_count = request.group_end
                self._extend_window()
            return request

    def _read(self, path: RemotePath, offset: int, size: int) -> Buffer | None:
        if (request := self._find_request(path, offset)) is None:
            return None
        start = offset - request.byte_range.start
        stop = min(start + size, len(request.byte_range))
        with suppress(CancelledError):
            result = request.result.result()
            if self._file is None:
                return result[start:stop].data
            first, end = start // _SEGMENT_BYTES, -(-stop // _SEGMENT_BYTES)
            offsets = request.slot * REQUEST_BYTES + np.arange(first, end) * _SEGMENT_BYTES
            try:
                segments = self._file.read_segments(offsets, _SEGMENT_BYTES, int(result[first:end].sum()))
            except CorruptionError:
                if request.is_released:  # Another request has taken its slot.
                    return None
                raise
            skipped_bytes = first * _SEGMENT_BYTES
            return segments.reshape(-1)[start - skipped_bytes : stop - skipped_bytes].data
        return None


def _detach(path: RemotePath) -> RemotePath:
    """Return a copy of `path` whose reads bypass the window."""
    detached = copy.copy(path)
    detached.read_prefetched = None
    return detached


def plan_sequential_read(path: RemotePath) -> list[list[range]]:
    """Return the groups of an object that is read from start to end."""
    whole = range(path.size)
    return [[whole[start : start + REQUEST_BYTES]] for start in whole[::REQUEST_BYTES]]
