"""Passes over a page set: some pages are pinned in memory, and the others are streamed through the rings."""

import math
import resource
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from ooc_boost.fileio.container import allocate_aligned_buffer
from ooc_boost.kernels.jit import Array
from ooc_boost.pipeline.page_file import Page, PageFiles, ShardStats
from ooc_boost.pipeline.pinning import Residency, choose_residencies
from ooc_boost.pipeline.ring import ReadPlan, ReadRequest, Ring
from ooc_boost.runtime.thread_pool import ThreadPool

PageCallback = Callable[[int, int, Page], None]  # worker index, page index, page
# If a pass reads less than this fraction of its bytes from disk, the next pass may bypass the rings.
_MAX_UNCACHED_FRACTION = 1 / 64
_SECTOR_BYTES = 512


@dataclass(frozen=True)
class LoaderPlan:
    reads: Sequence[ReadPlan]  # for each shard
    pinned_bytes: int
    direct_io: bool = False
    has_idle_cores: bool = True


def plan_residencies(
    files: PageFiles, page_indices: range, pinned_bytes: int, n_threads: int, scale: float = 1
) -> list[tuple[int, Residency]]:
    """Return (index in `page_indices`, residency) for each page. All shards get the same mix.

    With a `scale` above 1, each page is listed `ceil(scale)` times, to represent the pages of the full data.
    """
    n_copies = math.ceil(scale)
    pages = sorted(range(len(page_indices)), key=lambda page: files.shard_by_page[page_indices[page]])
    pages = [page for page in pages for _ in range(n_copies)]
    decoded_sizes, compressed_sizes = (
        [int(sizes[page_indices[page]] * scale / n_copies) for page in pages]
        for sizes in (files.sizes, files.compressed_sizes)
    )
    decoder_bytes = n_threads * _get_decoder_bytes(files, page_indices)
    residencies = choose_residencies(decoded_sizes, compressed_sizes, pinned_bytes, decoder_bytes)
    return list(zip(pages, residencies, strict=True))


def _get_decoder_bytes(files: PageFiles, page_indices: range) -> int:
    """Return the size of the buffer in which one worker decodes compressed pins: scratch, then a page."""
    return files.scratch_bytes + max((files.sizes[index] for index in page_indices), default=0)


class PageLoader:
    """Serves the pages `page_indices` of `files` to `workers`, renumbered from 0."""

    def __init__(
        self,
        files: PageFiles,
        page_indices: range,
        plan: LoaderPlan,
        workers: ThreadPool,
        shard_stats: Sequence[ShardStats],
    ) -> None:
        self._files = files
        self._page_indices = page_indices
        self._workers = workers
        self._shard_stats = shard_stats
        self.n_passes = 0
        self.n_scans = 0.0  # like `n_passes`, but a pass over some segments or pages counts as a fraction
        self.compute_seconds = 0.0  # in callbacks, summed over the training threads
        self.resident_pages: Sequence[Page] | None = None  # set once all pages are pinned decoded, and loaded

        files.load_kernels()
        sizes = [files.sizes[index] for index in page_indices]
        residencies = dict(plan_residencies(files, page_indices, plan.pinned_bytes, workers.n_threads))
        self._compressed_pins = {page for page in residencies if residencies[page] is Residency.COMPRESSED}
        self._pinned_buffers = self._allocate_pinned_buffers(
            [page for page in residencies if residencies[page] is not Residency.STREAMED]
        )
        self._loaded_pins: set[int] = set()
        self._decoder_buffers = [
            allocate_aligned_buffer(_get_decoder_bytes(files, page_indices))
            for _ in range(workers.n_threads if self._compressed_pins else 0)
        ]
        self._stats_lock = threading.Lock()
        self._reads_from_disk = len(self._pinned_buffers) < len(sizes)
        # Whether every pass has the cost of reading or decoding some pages.
        self.is_streaming = self._reads_from_disk or bool(self._compressed_pins)
        for page, size in enumerate(sizes):
            if page not in self._pinned_buffers:
                shard_stats[self._get_shard(page)].streamed_bytes += size

        self._next_pass_requests: dict[int, ReadRequest] | None = None
        self._next_pass_pages: Sequence[int] = ()
        self._rings: list[Ring] = []
        slot_bytes = max(sizes) if self._reads_from_disk else 0
        for reader, shard_plan, stats in zip(files.readers, plan.reads, shard_stats, strict=True):
            stats.direct_io = plan.direct_io and reader.bypass_page_cache()
            self._rings.append(Ring(files, shard_plan, slot_bytes, stats))
        # Without an idle core, copying from the operating system's cache is cheapest in the consuming thread.
        self._may_bypass_rings = (
            self._reads_from_disk
            and not plan.has_idle_cores
            and not any(stats.direct_io or stats.read_limit for stats in shard_stats)
            and sum(len(ring.bypass_buffers) for ring in self._rings) >= workers.n_threads
        )
        self._bypasses_rings = False

    @cached_property
    def segment_bytes(self) -> Array:
        """The decoded size of each segment, summed over the pages, which must have equally many."""
        return np.asarray(sum(self._files.spans[index][:, 1] for index in self._page_indices))

    def _get_shard(self, page: int) -> int:
        return self._files.shard_by_page[self._page_indices[page]]

    def _allocate_pinned_buffers(self, pages: Sequence[int]) -> dict[int, Array]:
        files = self._files
        sizes = [
            (files.compressed_sizes if page in self._compressed_pins else files.sizes)[
                self._page_indices[page]
            ]
            for page in pages
        ]
        arena = allocate_aligned_buffer(sum(sizes))
        stops = accumulate(sizes)
        return {page: arena[stop - size : stop] for page, size, stop in zip(pages, sizes, stops, strict=True)}

    def _get_pinned_page(self, worker: int, page: int, segments: Sequence[int] | None) -> Page:
        """Return a loaded pin. A compressed one is decoded into the buffer of `worker`."""
        files = self._files
        index = self._page_indices[page]
        if page not in self._compressed_pins:
            return Page(self._pinned_buffers[page], files.spans[index])
        decoder_buffer = self._decoder_buffers[worker]
        scratch, out = decoder_buffer[: files.scratch_bytes], decoder_buffer[files.scratch_bytes :]
        start_time = time.perf_counter()
        files.decode(index, segments, self._pinned_buffers[page], out, scratch)
        with self._stats_lock:
            self._shard_stats[self._get_shard(page)].decoding += time.perf_counter() - start_time
        return Page(out, files.spans[index])

    def _make_request(self, page: int, segments: Sequence[int] | None, buffer: Array | None) -> ReadRequest:
        if (pinned_buffer := self._pinned_buffers.get(page)) is not None:
            is_compressed = page in self._compressed_pins
            return ReadRequest(
                self._page_indices[page], None, pinned_buffer, is_pinned=True, stays_compressed=is_compressed
            )
        return ReadRequest(self._page_indices[page], segments, buffer, is_pinned=False)

    def _submit_requests(
        self, segments: Sequence[int] | None, pages: Sequence[int], *, with_pinned: bool
    ) -> dict[int, ReadRequest]:
        requests: dict[int, ReadRequest] = {}
        by_shard: dict[int, list[ReadRequest]] = {}
        for page in pages:
            if page not in self._pinned_buffers or (with_pinned and page not in self._loaded_pins):
                requests[page] = self._make_request(page, segments, None)
                by_shard.setdefault(self._get_shard(page), []).append(requests[page])
        for shard, shard_requests in by_shard.items():
            self._rings[shard].submit(shard_requests)
        return requests

    def count_pass(self, segments: Sequence[int] | None, seconds: float, page_fraction: float = 1.0) -> None:
        """Add a pass over `segments` of `page_fraction` of the pages, and its compute time, to the
        counters.
        """
        fraction = page_fraction
        if segments is not None and fraction:
            fraction *= len(segments) / max(len(self._files.spans[self._page_indices[0]]), 1)
        self.n_passes += 1
        self.n_scans += fraction
        self.compute_seconds += seconds

    def _start_pass(
        self, segments: Sequence[int] | None, pages: Sequence[int], next_pages: Sequence[int] | None
    ) -> dict[int, ReadRequest]:
        """Return the requests of this pass by page.

        A page without one is loaded already, or is loaded inline.
        """
        is_prefetched = segments is None and pages == self._next_pass_pages and not self._bypasses_rings
        requests = self._next_pass_requests if is_prefetched else None
        self._next_pass_requests = None
        if requests is None:
            requests = {}
            for ring in self._rings:
                ring.reset()
            if self._rings and not self._bypasses_rings:
                requests = self._submit_requests(segments, pages, with_pinned=True)
        if next_pages is not None and self._reads_from_disk and not self._bypasses_rings:
            self._next_pass_requests = self._submit_requests(None, next_pages, with_pinned=False)
            self._next_pass_pages = next_pages
        return requests

    def for_each_page(
        self,
        callback: PageCallback,
        segments: Sequence[int] | None = None,
        pages: Sequence[int] | None = None,
        next_pages: Sequence[int] | None = None,
    ) -> None:
        """Call `callback` on the workers once for every page, or for each of `pages`, started in order.

        If `segments` is given, only those segments of a page are valid. A page is valid only during the
        call, unless it is pinned decoded. The prefetchers continue with `next_pages`, the `pages` of the
        next call; a pinned page among them must have been loaded. Such calls are parts of a pass, which the
        first page starts.
        """
        n_pages = len(self._page_indices)
        selected = range(n_pages) if pages is None else pages
        self.count_pass(segments, 0.0, len(selected) / max(n_pages, 1))
        if next_pages is not None:
            self.n_passes -= 0 not in selected
        elif segments is None and pages is None:
            next_pages = selected  # A full pass is usually followed by another.
        requests = self._start_pass(segments, selected, next_pages)
        bypass_buffers = [buffers for ring in self._rings for buffers in ring.bypass_buffers]
        initial_counters = self._read_io_counters() if self._may_bypass_rings else None

        def run_callback(worker: int, page: int, loaded: Page) -> None:
            start_time = time.perf_counter()
            callback(worker, page, loaded)
            seconds = time.perf_counter() - start_time
            self.compute_seconds += seconds

        def process_page(worker: int, index: int) -> None:
            page = selected[index]
            request = requests.get(page)
            try:
                if page in self._loaded_pins:
                    run_callback(worker, page, self._get_pinned_page(worker, page, segments))
                    return
                ring = self._rings[self._get_shard(page)]
                if request is None:
                    buffer, scratch = bypass_buffers[worker]
                    request = self._make_request(page, segments, buffer)
                    ring.load_inline(request, scratch)
                loaded = Page(ring.wait_for_page(request), self._files.spans[request.page])
                if request.is_pinned:
                    self._loaded_pins.add(page)
                    loaded = self._get_pinned_page(worker, page, segments)
                run_callback(worker, page, loaded)
            except BaseException as error:
                for ring in self._rings:
                    ring.fail_pending(error)
                raise
            ring.release_buffer(request)

        try:
            self._workers.parallel_for(process_page, len(selected))
        except BaseException:
            self._next_pass_requests = None
            raise
        if initial_counters is not None:
            self._update_ring_bypass(*initial_counters)
        if self.resident_pages is None and len(self._loaded_pins) == n_pages:
            self._close_rings()
            if not self.is_streaming:
                self.resident_pages = [self._get_pinned_page(0, page, None) for page in range(n_pages)]

    def _read_io_counters(self) -> tuple[int, int]:
        """Return the bytes that the process has read from disks, and the bytes of pages that were loaded."""
        n_sectors = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        return _SECTOR_BYTES * n_sectors, sum(stats.bytes_read for stats in self._shard_stats)

    def _update_ring_bypass(self, initial_disk_bytes: int, initial_loaded_bytes: int) -> None:
        disk_bytes, loaded_bytes = self._read_io_counters()
        max_disk_bytes = (loaded_bytes - initial_loaded_bytes) * _MAX_UNCACHED_FRACTION
        self._bypasses_rings = disk_bytes - initial_disk_bytes < max_disk_bytes
        for stats in self._shard_stats:
            stats.is_cached = self._bypasses_rings

    def _close_rings(self) -> None:
        while self._rings:
            self._rings.pop().close()

    def close(self) -> None:
        """Stop the prefetch threads and free all buffers."""
        self._close_rings()
        self._pinned_buffers = {}
        self._loaded_pins = set()
        self._decoder_buffers = []
        self._next_pass_requests = None
        self.resident_pages = None
