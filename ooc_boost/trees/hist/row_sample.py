"""A compact copy of some rows of every page, as binned pages and row state."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ooc_boost.binning.bin_mapper import ROW_MASK
from ooc_boost.binning.bundling import BinLayout
from ooc_boost.fileio.container import align_size, allocate_aligned_buffer
from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.gradients.row_state import ROWS, Fields, PageState, compute_field_layout, create_field_views
from ooc_boost.kernels.intrinsics import copy32, view_as
from ooc_boost.kernels.jit import Array, int64, kernel, uint64
from ooc_boost.pages.row_offsets import PAGE_ROWS
from ooc_boost.pipeline.page_file import OVERREAD_BYTES, Page
from ooc_boost.pipeline.page_loader import PageCallback
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.trees.hist.partitioning import get_sparse_pairs

# Gets the state to fill and the uint32 indices of its rows in their page. Returns the fields that it filled.
type FillState = Callable[[PageState, Array], Sequence[str]]

_CAPACITY_BITS = 5  # A buffer's capacity has this many significant bits, so that similar pages can reuse it.


@kernel
def _copy_sampled_codes(
    page: Page, n_dense: int, row_bytes: int, is_sampled: Array, row_maps: Array, out: Page
) -> tuple[int, int]:
    """Copy the sampled rows of every feature group to `out`. Return the byte count and the row count.

    `row_maps` is uint32[2, rows + 1]. It receives the original index of each sampled row, and the inverse.
    """
    original_rows, sample_rows = row_maps[0], row_maps[1]
    n_sampled = uint64(0)
    for row in range(uint64(len(is_sampled))):
        original_rows[n_sampled] = row
        sample_rows[row] = n_sampled
        n_sampled += uint64(is_sampled[row])
    offset = 0
    for group in range(len(page.spans)):
        if group < n_dense:
            source = page.buffer[page.spans[group, 0] :]
            target = out.buffer[offset:]
            size = int64(n_sampled) * row_bytes
            for index in range(n_sampled):
                copy32(target, index * uint64(row_bytes), source, original_rows[index] * uint64(row_bytes))
        else:
            pairs = get_sparse_pairs(page, group)
            sampled_pairs = view_as(out.buffer[offset : offset + 4 * len(pairs) + 4], np.uint32)
            n_pairs = uint64(0)
            for index in range(uint64(len(pairs))):
                pair = pairs[index]
                sampled_pairs[n_pairs] = pair & ~ROW_MASK | sample_rows[pair & ROW_MASK]
                n_pairs += uint64(is_sampled[pair & ROW_MASK])
            size = 4 * int64(n_pairs)
        out.spans[group, 0] = offset
        out.spans[group, 1] = size
        offset += (size + OVERREAD_BYTES + 63) & ~63
    return offset, int64(n_sampled)


class _BufferPool:
    """Thread-safe. The buffers in use and the released ones take at most `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        self._released: dict[int, list[Array]] = {}  # by capacity
        self._lock = threading.Lock()

    def acquire(self, size: int) -> Array | None:
        """Return a buffer of at least `size` bytes, or None if it does not fit."""
        step = 1 << max(size.bit_length() - _CAPACITY_BITS, 0)
        capacity = align_size(-(-size // step) * step)
        with self._lock:
            for candidate in capacity, capacity + step:
                if buffers := self._released.get(candidate):
                    return buffers.pop()
            for buffers in self._released.values():
                while buffers and self._free_bytes < capacity:
                    self._free_bytes += len(buffers.pop())
            if self._free_bytes < capacity:
                return None
            self._free_bytes -= capacity
        return allocate_aligned_buffer(capacity)

    def release(self, buffer: Array) -> None:
        with self._lock:
            self._released.setdefault(len(buffer), []).append(buffer)


@dataclass(frozen=True)
class _SamplePage:
    """One page's sample. A buffer holds its feature groups, and then its state."""

    spans: Array
    code_bytes: int
    n_rows: int
    size: int
    slot: int  # in the scratch file. Each page has two, for its staged and its committed sample.
    views: tuple[Page, PageState] | None  # None if it is in the scratch file


class RowSample:
    """Implements BinnedPages and PagedState. Pages that do not fit in memory go to a scratch file.

    Pages may be staged while the committed ones are in use.
    """

    def __init__(
        self,
        layout: BinLayout,
        page_row_offsets: Array,
        workers: ThreadPool,
        scratch_directory: Path,
        *,
        max_bytes: int,
        max_page_bytes: int,
        buffer_count: int,
    ) -> None:
        """`max_bytes` includes `buffer_count` buffers of `max_page_bytes`. Worker i reads into buffer i."""
        self._layout = layout
        self._workers = workers
        self._buffers = [allocate_aligned_buffer(max_page_bytes) for _ in range(buffer_count)]
        self._pool = _BufferPool(max_bytes - buffer_count * max_page_bytes)
        self._row_maps = np.empty((workers.n_threads, 2, PAGE_ROWS + 1), np.uint32)
        self._file = ScratchFile(scratch_directory)
        self._max_page_bytes = max_page_bytes
        self._max_rows = int(np.diff(page_row_offsets).max(initial=0))
        self._entries: dict[int, _SamplePage] = {}
        self._staged_entries: dict[int, _SamplePage] = {}
        self.page_row_offsets = page_row_offsets
        self.n_pages = len(page_row_offsets) - 1
        self.spilled_bytes = 0
        self.segment_bytes = np.zeros(layout.n_feature_groups, np.int64)
        self.is_streaming = False
        self.resident_pages: Sequence[Page] | None = None
        self.fields: Fields = {}
        self._file_layout = compute_field_layout(self.fields, self._max_rows)

    @property
    def bytes_moved(self) -> int:
        return self._file.bytes_moved

    def clear(self, fields: Fields) -> None:
        """Discard the sample. The pages that are staged next have the state `fields`."""
        while self._entries:
            self._release_entry(self._entries.popitem()[1])
        self.resident_pages = None
        self.fields = fields
        self._file_layout = compute_field_layout(fields, self._max_rows)

    def _release_entry(self, entry: _SamplePage | None) -> None:
        if entry is None:
            return
        self.segment_bytes -= entry.spans[:, 1]
        if entry.views is not None:
            self._pool.release(entry.views[0].buffer)

    def stage_page(
        self, buffer_index: int, page_index: int, page: Page, is_sampled: Array, fill_state: FillState
    ) -> None:
        """Copy the rows of `page` for which `is_sampled` is set. They replace its sample at `commit`."""
        out = Page(self._buffers[buffer_index], np.empty_like(page.spans))
        row_maps = self._row_maps[buffer_index % len(self._row_maps)]
        code_bytes, n_rows = _copy_sampled_codes(
            page, self._layout.n_dense_groups, self._layout.width, is_sampled, row_maps, out
        )
        size = code_bytes + compute_field_layout(self.fields, n_rows)[1]
        current = self._entries.get(page_index)
        slot = 2 * page_index if current is None else current.slot ^ 1
        entry = _SamplePage(out.spans, code_bytes, n_rows, size, slot, None)
        if (buffer := self._pool.acquire(size)) is not None:
            buffer[:code_bytes] = out.buffer[:code_bytes]
            state = self._create_state(entry, buffer)
            fill_state(state, row_maps[0, :n_rows])
            entry = replace(entry, views=(Page(buffer, out.spans), state))
        elif n_rows:
            state = self._create_state(entry, out.buffer)
            self._write_fields(entry, state, fill_state(state, row_maps[0, :n_rows]))
            self._file.write(self._get_file_offset(entry), out.buffer[:code_bytes])
        self._staged_entries[page_index] = entry

    def commit(self) -> list[int]:
        """Make the staged pages readable, and return their indices. No pass or staging may be running."""
        page_indices = sorted(self._staged_entries)
        for page_index in page_indices:
            self._release_entry(self._entries.get(page_index))
            self._entries[page_index] = self._staged_entries.pop(page_index)
            self.segment_bytes += self._entries[page_index].spans[:, 1]
        entries = [self._entries[page_index] for page_index in range(self.n_pages)]
        self.spilled_bytes = sum(entry.size for entry in entries if entry.views is None)
        self.is_streaming = self.spilled_bytes > 0
        if page_indices:
            pages = [entry.views[0] for entry in entries if entry.views is not None]
            self.resident_pages = None if self.is_streaming else pages
        return page_indices

    def _create_state(self, entry: _SamplePage, buffer: Array) -> PageState:
        byte_ranges = compute_field_layout(self.fields, entry.n_rows)[0]
        fields = {
            name: (dtype, tuple(entry.n_rows if size == ROWS else size for size in shape))
            for name, (dtype, shape) in self.fields.items()
        }
        return create_field_views(fields, byte_ranges, buffer[entry.code_bytes :])

    def _get_file_offset(self, entry: _SamplePage, field_name: str | None = None) -> int:
        """Return the offset of a field, or else of the codes. It does not depend on the sample's size."""
        byte_ranges, state_bytes = self._file_layout
        slot_offset = entry.slot * (state_bytes + self._max_page_bytes)
        return slot_offset + (state_bytes if field_name is None else byte_ranges[field_name][0])

    def _write_fields(self, entry: _SamplePage, state: PageState, names: Sequence[str]) -> None:
        for name in names:
            self._file.write(self._get_file_offset(entry, name), state[name])

    def count_pass(self, groups: Sequence[int] | None, seconds: float) -> None:
        """Do nothing: only passes over all training rows are counted."""

    def for_each_page(
        self, callback: PageCallback, groups: Sequence[int] | None = None, pages: Sequence[int] | None = None
    ) -> None:
        """Call `callback` on every page, or on `pages`. A spilled page is read into the worker's buffer."""
        page_indices = range(self.n_pages) if pages is None else pages

        def visit_page(worker: int, index: int) -> None:
            page_index = page_indices[index]
            entry = self._entries[page_index]
            later_entry = self._entries[
                page_indices[(index + 2 * self._workers.n_threads) % len(page_indices)]
            ]
            if later_entry.views is None:
                self._file.read_ahead(self._get_file_offset(later_entry), later_entry.code_bytes)
            if entry.views is not None:
                callback(worker, page_index, entry.views[0])
            elif entry.n_rows:
                self._file.read(self._get_file_offset(entry), self._buffers[worker][: entry.code_bytes])
                callback(worker, page_index, Page(self._buffers[worker], entry.spans))

        self._workers.parallel_for(visit_page, len(page_indices))

    def load_page_state(self, worker: int, page: int, reads: Sequence[str]) -> PageState:
        """Return a page's state. If it is spilled, only `reads` are valid, until the worker's next call."""
        entry = self._entries[page]
        if entry.views is not None:
            return entry.views[1]
        state = self._create_state(entry, self._buffers[worker])
        later_entry = self._entries[(page + 2 * self._workers.n_threads) % self.n_pages]
        for name in reads:
            if later_entry.views is None:
                self._file.read_ahead(self._get_file_offset(later_entry, name), state[name].nbytes)
            self._file.read(self._get_file_offset(entry, name), state[name])
        return state

    def store_page_state(self, page: int, state: PageState, writes: Sequence[str]) -> None:
        """Write the fields `writes` of a spilled page back to the scratch file."""
        if (entry := self._entries[page]).views is None:
            self._write_fields(entry, state, writes)

    def read_field(self, page: int, name: str) -> Array:
        """Return one field of a page without using a worker's buffer. The caller must not modify it."""
        entry = self._entries[page]
        if entry.views is not None:
            return entry.views[1][name]
        field = self._create_state(entry, np.empty(entry.size, np.uint8))[name]
        self._file.read(self._get_file_offset(entry, name), field)
        return field

    def close(self) -> None:
        self._file.close()
