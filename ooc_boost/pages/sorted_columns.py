"""Sorted column pages: every column sorted over all rows, for the `exact` method.

The columns are concatenated into one list of entries. A page has several whole numeric columns, or a range of
one column. Its two segments are the values of the entries, and their rows as uint32.
"""

import itertools
import threading
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ooc_boost.binning.bin_mapper import encode_categories
from ooc_boost.binning.feature_stats import FeatureStats, compute_feature_stats
from ooc_boost.binning.sketcher import estimate_block_read_bytes
from ooc_boost.data.vocabulary import Vocabulary, estimate_vocabulary_bytes
from ooc_boost.fileio.container import allocate_aligned_buffer
from ooc_boost.kernels.jit import Array, kernel, uint64
from ooc_boost.pages.builder import PageBuilder
from ooc_boost.pages.cache import PageSet, PageWriter, open_cached_pages
from ooc_boost.pages.vocabularies import deserialize_vocabularies, serialize_vocabularies, to_cache_key
from ooc_boost.params import values
from ooc_boost.pipeline.page_file import Page, encode_array
from ooc_boost.store.block import Stripe
from ooc_boost.store.columns import find_indices
from ooc_boost.store.derived import PageMetadata
from ooc_boost.store.reader import BlockSource
from ooc_boost.store.sorting import CATEGORY, FLOAT64

SORTED_PAGE_FORMAT = 1  # Increment it whenever the bytes of pages change.
_MAX_PAGE_COLUMNS = 1 << 13
_MIN_PAGE_ENTRIES = 1 << 15
_MAX_PAGE_ENTRIES = 1 << 18
_PREFERRED_PAGE_COUNT = 256
_ENCODING_BYTES_PER_ENTRY = 48
_INDEX_BYTES_PER_COLUMN = 56  # its `FeatureStats`, and its offsets in a `_SortBuffer`
_ARRAY_FIELDS = "ids", "n_bins", "features", "kinds", "varies", "starts", "page_starts"


@dataclass(frozen=True)
class SortedColumnPages:
    """The metadata of the pages. Columns are ordered by kind, so that a page has values of one width."""

    ids: Array  # uint64[features]
    n_bins: Array  # int32[features]: the code count of a categorical feature
    features: Array  # int64[columns]: the feature index of each column
    kinds: Array  # uint8[columns]
    varies: Array  # bool[columns]: whether the column has two different values
    starts: Array  # int64[columns + 1], in entries
    page_starts: Array  # int64[pages + 1], in entries
    vocabularies: dict[int, Vocabulary]

    @classmethod
    def from_metadata(cls, metadata: PageMetadata) -> SortedColumnPages:
        arrays = {name: metadata[name] for name in _ARRAY_FIELDS}
        return cls(**arrays, vocabularies=deserialize_vocabularies(metadata))

    def to_metadata(self) -> PageMetadata:
        arrays = {name: getattr(self, name) for name in _ARRAY_FIELDS}
        return {**arrays, **serialize_vocabularies(self.vocabularies)}

    @property
    def memory(self) -> int:
        array_bytes = sum(int(getattr(self, name).nbytes) for name in _ARRAY_FIELDS)
        return array_bytes + estimate_vocabulary_bytes(self.vocabularies.values())

    def get_page_columns(self) -> tuple[Array, Array]:
        """Return the start and the stop of each page's range of columns."""
        first_columns = np.searchsorted(self.starts, self.page_starts[:-1], "right") - 1
        return first_columns, np.searchsorted(self.starts, self.page_starts[1:])


def get_page_entries(page: Page) -> tuple[Array, Array]:
    """Return views of the float32 or float64 values of `page`, and of its uint32 rows."""
    value_bytes = page.get_segment(0)
    row_bytes = page.get_segment(1)
    dtype = np.float32 if len(value_bytes) == len(row_bytes) else np.float64
    return value_bytes.view(dtype), row_bytes.view(np.uint32)


def _iter_page_starts(column_starts: Array, kinds: Array) -> Iterator[int]:
    n_entries = int(column_starts[-1])
    page_entries = min(max(n_entries // _PREFERRED_PAGE_COUNT, _MIN_PAGE_ENTRIES), _MAX_PAGE_ENTRIES)
    column = 0
    while column < len(kinds):
        start, stop = column_starts[column : column + 2].tolist()
        n_pages = -(-(stop - start) // page_entries)
        yield from (start + (stop - start) * page // n_pages for page in range(n_pages))
        if n_pages > 1 or kinds[column] == CATEGORY:
            column += 1
        else:
            size_limit = bisect_right(column_starts, start + page_entries) - 1
            column = min(size_limit, bisect_right(kinds, kinds[column]), column + _MAX_PAGE_COLUMNS)
    yield n_entries


def _invert_negative_bits(bits: Array) -> Array:
    """Map the int32 bits of floats to integers in the order of the floats. The map is its own inverse."""
    return np.asarray(bits ^ (bits >> 31 & 0x7FFF_FFFF))


@kernel
def _scatter_entries(stripe: Stripe, keys: Array, offsets: Array, first_row: int, out: Array) -> None:
    """Write each column's (key, row) pairs to `out[offsets[column] :]`, unless that offset is negative.

    `keys` has an element for each run, and `out` has shape [entries, 2].
    """
    for column, offset in enumerate(offsets):
        if offset >= 0:
            index = uint64(offset)
            for run in range(uint64(stripe.run_starts[column]), uint64(stripe.run_starts[column + 1])):
                for entry in range(uint64(stripe.entry_starts[run]), uint64(stripe.entry_starts[run + 1])):
                    out[index, 0], out[index, 1] = keys[run], first_row + stripe.rows[entry]
                    index += uint64(1)


class _SortBuffer:
    """Consecutive columns of one kind, in memory. An entry is one number that sorts by value, then by row."""

    def __init__(self, columns: SortedColumnPages, column_range: range, buffer: Array) -> None:
        start, stop = column_range.start, column_range.stop
        self._is_float64 = columns.kinds[start] == FLOAT64
        self._is_categorical = columns.kinds[start] == CATEGORY
        self._ids = columns.ids[columns.features[start:stop]]
        self._vocabularies = columns.vocabularies
        self._starts = columns.starts[start : stop + 1] - columns.starts[start]
        self._cursors = self._starts[:-1].copy()
        self._lock = threading.Lock()
        # `_entries` and `_pairs` are two views of the same memory: numbers, and (key, row) pairs.
        self._pairs: Array
        if self._is_float64:
            self._entries = buffer[: 16 * self._starts[-1]].view(np.complex128)
            self._pairs = self._entries.view(np.float64).reshape(-1, 2)
        else:
            self._entries = buffer[: 8 * self._starts[-1]].view(np.int64)
            # The high half of a little-endian int64 comes second.
            self._pairs = self._entries.view(np.int32).reshape(-1, 2)[:, ::-1]

    def add_block(self, store: BlockSource, block_index: int) -> None:
        """Append the block's entries to the columns. Thread-safe."""
        block = store.get_block(block_index)
        for stripe in block.iter_stripes(self._ids):
            if self._is_categorical:
                encode_categories(block, stripe, self._vocabularies)
            offsets = find_indices(self._ids, stripe.ids)
            is_selected = offsets >= 0
            selected = offsets[is_selected]
            entry_counts = np.diff(stripe.entry_starts[stripe.run_starts])[is_selected]
            with self._lock:
                offsets[is_selected] = self._cursors[selected]
                self._cursors[selected] += entry_counts
            keys = stripe.values
            if not self._is_float64:
                with np.errstate(over="ignore"):
                    keys = _invert_negative_bits(keys.astype("f4").view("i4"))
            _scatter_entries(stripe, keys, offsets, int(store.row_starts[block_index]), self._pairs)

    def sort_columns(self, start: int, stop: int) -> Array:
        """Sort the columns from `start` to `stop`, and return whether each has two different values."""
        bounds = self._starts[start : stop + 1]
        for entry_start, entry_stop in itertools.pairwise(bounds.tolist()):
            self._entries[entry_start:entry_stop].sort()
        return np.asarray(self._pairs[bounds[:-1], 0] != self._pairs[bounds[1:] - 1, 0])

    def copy_segments(self, start: int, stop: int) -> tuple[Array, Array]:
        """Return the values (float64, or the bits of float32) and rows of the entries `start` to `stop`."""
        keys, rows = self._pairs[start:stop].T
        entry_values = keys.copy() if self._is_float64 else _invert_negative_bits(keys).view(np.uint32)
        return entry_values, rows.astype(np.uint32)


def estimate_merge_thread_bytes(
    store: BlockSource, feature_stats: FeatureStats, columns: SortedColumnPages
) -> int:
    """Return the memory of each thread, which reads a block or encodes a page."""
    max_page_entries = int(np.diff(columns.page_starts).max(initial=0))
    return max(estimate_block_read_bytes(store, feature_stats), _ENCODING_BYTES_PER_ENTRY * max_page_entries)


def _write_pages(
    builder: PageBuilder, feature_stats: FeatureStats, columns: SortedColumnPages, writer: PageWriter
) -> None:
    """Read as many columns as fit in memory from all blocks, sort them in place, write them, and repeat."""
    store = builder.store
    codec = values.parse_codec(store.manifest.codec)
    n_entries = int(columns.starts[-1])
    # These arrays have an element for each page. The entry bounds are those of its whole columns.
    first_columns, stop_columns = columns.get_page_columns()
    entry_starts = columns.starts[first_columns]
    entry_stops = columns.starts[stop_columns]
    page_kinds = columns.kinds[first_columns]
    entry_bytes = np.where(page_kinds == FLOAT64, 16, 8)
    n_pages = len(first_columns)

    budget = builder.budget.subtract(columns.memory + _INDEX_BYTES_PER_COLUMN * len(columns.kinds))
    min_buffer_bytes = int(((entry_stops - entry_starts) * entry_bytes).max(initial=0))
    thread_bytes = estimate_merge_thread_bytes(store, feature_stats, columns)
    budget.require(min_buffer_bytes + thread_bytes, "merge the columns of this data")
    workers = builder.workers.limit_threads(
        max(1, (budget.free_bytes - min_buffer_bytes) // (2 * thread_bytes))
    )
    # A buffer of more than a few columns for each thread would only cost page faults.
    max_buffer_bytes = min(max(8 * workers.n_threads * min_buffer_bytes, 1 << 30), 16 * n_entries)
    buffer = allocate_aligned_buffer(
        min(budget.free_bytes - workers.n_threads * thread_bytes, max_buffer_bytes)
    )
    writer.reserve_pages(n_pages, n_entries * (8 if codec.name == "none" else 1))

    def write_range(pages: range) -> None:
        first_column = int(first_columns[pages[0]])
        sort_buffer = _SortBuffer(columns, range(first_column, stop_columns[pages[-1]]), buffer)
        column_ranges = sorted({(int(first_columns[page]), int(stop_columns[page])) for page in pages})

        def sort_range(_: int, index: int) -> None:
            start, stop = column_ranges[index]
            columns.varies[start:stop] = sort_buffer.sort_columns(start - first_column, stop - first_column)

        def write_page(_: int, index: int) -> None:
            page = pages[index]
            start, stop = columns.page_starts[page : page + 2] - columns.starts[first_column]
            entry_values, rows = sort_buffer.copy_segments(start, stop)
            value_record = encode_array(entry_values, codec, ascending=entry_values.itemsize == 4)
            writer.add(page, (value_record, encode_array(rows, codec)))

        workers.parallel_for(lambda _, index: sort_buffer.add_block(store, index), store.n_blocks)
        workers.parallel_for(sort_range, len(column_ranges))
        workers.parallel_for(write_page, len(pages))

    start = 0
    with builder.reporter.track_progress("Merging", n_pages, "page") as advance:
        while start < n_pages:
            size_limit = bisect_right(entry_stops, entry_starts[start] + len(buffer) // entry_bytes[start])
            stop = min(size_limit, bisect_right(page_kinds, page_kinds[start]))
            write_range(range(start, stop))
            advance(stop)
            start = stop


def open_sorted_column_pages(
    builder: PageBuilder,
    max_categories: int,
    base_vocabularies: dict[int, Vocabulary],
    scratch: Path,
    *,
    rebuild: bool,
) -> PageSet:
    """Return the pages, cached or newly built. `base_vocabularies` are those of a model being continued."""

    def build(writer: PageWriter) -> PageMetadata:
        feature_stats = compute_feature_stats(builder.store, builder.workers, builder.budget)
        categories = builder.count_categories(feature_stats, max_categories, base_vocabularies)
        features = np.argsort(feature_stats.kinds, kind="stable")
        kinds = feature_stats.kinds[features]
        starts = np.concatenate([[0], np.cumsum(feature_stats.n_entries[features])])
        columns = SortedColumnPages(
            ids=feature_stats.ids,
            n_bins=categories.n_bins,
            features=features,
            kinds=kinds,
            varies=np.empty(len(kinds), bool),  # filled by `_write_pages`
            starts=starts,
            page_starts=np.fromiter(_iter_page_starts(starts, kinds), np.int64),
            vocabularies=categories.vocabularies,
        )
        _write_pages(builder, feature_stats, columns, writer)
        builder.budget.release()
        return columns.to_metadata()

    key_fields = "merged", SORTED_PAGE_FORMAT, max_categories, to_cache_key(base_vocabularies)
    return open_cached_pages(builder.store, key_fields, scratch, build, rebuild=rebuild)
