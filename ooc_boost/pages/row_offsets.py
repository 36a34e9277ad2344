"""The rows of each page. They depend on the data and the bins, never on threads or memory."""

import math
from collections.abc import Iterator

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.store.reader import BlockSource

PAGE_ROWS = 1 << 16  # Rows are 16-bit offsets in a page.
PAGE_BYTES = 8 << 20
# Small data gets smaller pages, so that all threads have work.
_MIN_PAGE_ROWS = 1 << 14
_PREFERRED_PAGE_COUNT = 64


def get_max_page_rows(n_outputs: int) -> int:
    """Return the row limit of a page, which bounds its row state: each row has state for each output."""
    return min(PAGE_ROWS, 1 << 20 - (n_outputs - 1).bit_length())


def compute_page_row_offsets(
    store: BlockSource, row_bytes: float, entry_bytes: float, page_rows: int, scale: float
) -> Array:
    """Return int64[pages + 1]: the first row of each page. No query group spans two pages.

    A page has at most about `PAGE_BYTES`, at `row_bytes` per row and `entry_bytes` per entry, and about
    `page_rows` rows. `scale` is the size of the full data relative to `store`.
    """
    n_rows = int(store.row_starts[-1])
    if n_rows == 0:
        return np.zeros(1, np.int64)
    max_rows = choose_page_rows(n_rows, page_rows, scale)
    return np.array([0, *split_into_pages(store, 0, n_rows, row_bytes, entry_bytes, max_rows)], np.int64)


def choose_page_rows(n_rows: int, page_rows: int, scale: float = 1.0) -> int:
    """Return the row limit of the pages of `n_rows` rows, which is at most `page_rows`."""
    preferred_rows = max(_MIN_PAGE_ROWS, math.ceil(n_rows * scale / _PREFERRED_PAGE_COUNT))
    if preferred_rows >= page_rows:
        return page_rows
    return math.ceil(n_rows / math.ceil(n_rows / preferred_rows))  # pages of equal size


def split_into_pages(
    store: BlockSource, start: int, stop: int, row_bytes: float, entry_bytes: float, max_rows: int
) -> Iterator[int]:
    """Yield the end of each page of the rows from `start` to `stop`, which must be a query boundary."""
    blocks = store.find_blocks(start, stop)
    row_starts = store.row_starts[blocks.start : blocks.stop + 1]
    block_entries = store.block_entries[blocks.start : blocks.stop]
    block_bytes = np.diff(row_starts) * (row_bytes + 1e-3) + block_entries * entry_bytes
    byte_offsets = np.concatenate([[0], np.cumsum(block_bytes)])
    while start < stop:
        byte_limit = np.interp(start, row_starts, byte_offsets) + PAGE_BYTES
        row_limit = round(np.interp(byte_limit, byte_offsets, row_starts))
        page_stop = max(start + 1, min(start + max_rows, row_limit, stop))
        if store.manifest.labels.grouped and page_stop < stop:
            page_stop = _find_query_boundary(store, start, page_stop)
        yield page_stop
        start = page_stop


def _find_query_boundary(store: BlockSource, start: int, stop: int) -> int:
    """Return the last row up to `stop` that starts a query group, or else the end of the group at `start`."""
    n_rows = int(store.row_starts[-1])
    for last_row in (stop, min(start + PAGE_ROWS, n_rows - 1)):
        keys = store.read_group_keys(start, last_row + 1)
        boundaries = start + 1 + np.flatnonzero(keys[1:] != keys[:-1])
        if len(boundaries):
            return int(boundaries[-1] if last_row == stop else boundaries[0])
    return min(start + PAGE_ROWS, n_rows)
