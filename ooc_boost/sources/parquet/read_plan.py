"""The byte ranges of a remote Parquet file that reading some of its columns needs."""

from collections.abc import Iterable
from itertools import accumulate

from ooc_boost.fileio.remote.read_ahead import REQUEST_BYTES
from ooc_boost.sources.parquet.file import ParquetFile
from ooc_boost.sources.parquet.pages import get_chunk_range

WHOLE_OBJECT_BYTES = 2 * REQUEST_BYTES  # A smaller object is fetched without reading its footer first.
_MIN_FOOTER_BYTES = 1 << 16  # Arrow reads this much from the end.
_MAX_GAP_BYTES = 1 << 18  # A shorter gap costs less to fetch than another request.


def plan_column_reads(file: ParquetFile, file_bytes: int, first_row: int) -> list[list[range]]:
    """Return the ranges of the footer, and of the selected columns of the row groups from `first_row`."""
    footer_bytes = max(_MIN_FOOTER_BYTES, file.metadata.serialized_size + 8)
    groups = [[range(max(0, file_bytes - footer_bytes), file_bytes)]]
    leaves = [leaf for column in file.columns for leaf in column.leaves]
    pending: list[range] = []  # Small row groups share their requests.
    for group, end_row in enumerate(accumulate(file.group_sizes)):
        if end_row > first_row:
            chunks = map(file.metadata.row_group(group).column, leaves)
            pending = _merge_ranges([*pending, *map(get_chunk_range, chunks)])
            if sum(map(len, pending)) >= REQUEST_BYTES // 2:
                groups.append(pending)
                pending = []
    groups.append(pending)
    return [[range(part.start, min(part.stop, file_bytes)) for part in group] for group in groups]


def _merge_ranges(ranges: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for byte_range in sorted(ranges, key=lambda item: item.start):
        if merged and byte_range.start - merged[-1].stop <= _MAX_GAP_BYTES:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, byte_range.stop))
        else:
            merged.append(byte_range)
    return merged
