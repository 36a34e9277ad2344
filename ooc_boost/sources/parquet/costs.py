"""Upper bounds on the memory that reading a column chunk takes.

The footer gives encoded sizes. A dictionary or DELTA_BYTE_ARRAY can decode to thousands of times as much, and
long values can be concentrated in a few pages, so the bounds for strings come from the pages.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.sources.parquet.pages import PageHeader, PositionalRead, find_longest_entry, read_page_headers

BUFFER_BYTES = 1 << 16  # of each column's input stream
WINDOW_ROWS = 256  # `row_bytes` is the highest mean over this many consecutive rows
WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_TYPICAL_PAGE_BYTES = 1 << 20
_TYPICAL_PAGE_VALUES = 20_000
_BYTES_PER_STRING = 24  # its offset, code and hash table slots
_STRING_COPIES = 2  # in Arrow's array and in the batch's dictionary
_SHORT_DICTIONARY_BYTES = 128  # at most this large, it need not be read for its longest entry


@dataclass(frozen=True)
class ColumnMemory:
    """The memory for one column of a row group, or for several, as `combine_costs` adds them."""

    reader_bytes: int  # while the column's reader is open
    row_bytes: float  # for each row of a batch, as Arrow returns it
    decoded_row_bytes: float  # the same after a dictionary array is decoded
    dictionary_bytes: int = 0  # for each batch, as Arrow copies the whole dictionary into each


def combine_costs(costs: Iterable[ColumnMemory]) -> ColumnMemory:
    totals = zip(*(vars(cost).values() for cost in costs), strict=True)
    return ColumnMemory(*map(sum, totals))


def read_relevant_pages(pread: PositionalRead, chunk: Any) -> list[PageHeader]:
    """Return all page headers where pages may differ greatly in size, and otherwise the first two."""
    headers = read_page_headers(pread, chunk)
    pages = list(islice(headers, 2))
    data_bytes = chunk.total_uncompressed_size - sum(page.size for page in pages if page.is_dictionary)
    is_variable = chunk.physical_type not in WIDTHS
    if is_variable and data_bytes > get_thresholds().parquet_page_scan_bytes + 4 * chunk.num_values:
        pages.extend(headers)
    return pages


def estimate_reader_bytes(chunk: Any, pages: Sequence[PageHeader]) -> int:
    """Arrow holds a page as stored, the same decompressed, and the decoded dictionary."""
    total: int = chunk.total_uncompressed_size
    # A first page of nulls or codes says little about later ones.
    typical = min(_TYPICAL_PAGE_BYTES, total, total * _TYPICAL_PAGE_VALUES // max(chunk.num_values, 1))
    size = max([typical, *(page.size for page in pages)])
    compressed_size = max([typical, *(page.compressed_size for page in pages)])
    dictionary = sum(page.size for page in pages if page.is_dictionary)
    if chunk.physical_type != "BYTE_ARRAY":
        return BUFFER_BYTES + compressed_size + size + dictionary
    # One value can fill a page, and Arrow reallocates the array that receives a very long one.
    return BUFFER_BYTES + compressed_size + 2 * size + max(0, size - (64 << 20)) + dictionary


def estimate_cost(
    pread: PositionalRead,
    chunk: Any,
    row_count: int,
    *,
    width: int,
    is_coded: bool,
    measure: Callable[[], float],
) -> ColumnMemory:
    """`width` is the decoded size of a value, or 0 for strings. `is_coded` chunks give dictionary arrays.

    `measure` decodes the chunk for its `row_bytes`. It is called where the pages give no bound.
    """
    total: int = chunk.total_uncompressed_size
    values_per_row = chunk.num_values / max(row_count, 1)
    if width:
        is_small = total <= 4 * BUFFER_BYTES
        reader_bytes = (
            BUFFER_BYTES + 3 * total
            if is_small
            else estimate_reader_bytes(chunk, read_relevant_pages(pread, chunk))
        )
        return ColumnMemory(reader_bytes, width * values_per_row, width * values_per_row)

    pages = read_relevant_pages(pread, chunk)
    reader_bytes = estimate_reader_bytes(chunk, pages)
    dictionary = next((page for page in pages if page.is_dictionary), None)
    longest_entry = 0 if dictionary is None else _estimate_max_entry_size(pread, chunk, dictionary)
    data_bytes = total - (dictionary.size if dictionary else 0)
    if longest_entry is None or "DELTA_BYTE_ARRAY" in chunk.encodings:
        text_bytes = measure()
    else:
        text_bytes = max(
            longest_entry * values_per_row, _estimate_page_row_bytes(chunk, pages, data_bytes, row_count)
        )
    decoded_row_bytes = _STRING_COPIES * text_bytes + _BYTES_PER_STRING * values_per_row
    if not is_coded:
        return ColumnMemory(reader_bytes, decoded_row_bytes, decoded_row_bytes)
    # Arrow adds the values of pages without dictionary encoding to the dictionary.
    dictionary_bytes = _STRING_COPIES * max(total - data_bytes, total - 2 * chunk.num_values)
    return ColumnMemory(
        reader_bytes + 2 * dictionary_bytes, 4 * values_per_row, decoded_row_bytes, dictionary_bytes
    )


def _estimate_max_entry_size(pread: PositionalRead, chunk: Any, page: PageHeader) -> int | None:
    text_bytes = max(0, page.size - 4 * page.value_count)
    return text_bytes if text_bytes <= _SHORT_DICTIONARY_BYTES else find_longest_entry(pread, chunk, page)


def _estimate_page_row_bytes(
    chunk: Any, pages: Sequence[PageHeader], data_bytes: int, row_count: int
) -> float:
    """Return the highest mean of encoded bytes per row, with each page's bytes spread over its rows."""
    data_pages = [page for page in pages if not page.is_dictionary]
    values = np.cumsum([0, *(page.value_count for page in data_pages)])
    if len(data_pages) < 2 or values[-1] < chunk.num_values or row_count <= WINDOW_ROWS:
        return data_bytes / max(row_count, 1)
    rows = values * (row_count / values[-1])
    sizes = np.cumsum([0, *(page.size for page in data_pages)])
    starts = np.concatenate([rows, rows - WINDOW_ROWS])
    window_bytes = np.interp(starts + WINDOW_ROWS, rows, sizes) - np.interp(starts, rows, sizes)
    return float(window_bytes.max()) / WINDOW_ROWS
