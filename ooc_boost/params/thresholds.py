"""Sizes at which the code switches to a spill or fallback path. Tests lower them to reach those paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class Thresholds:
    # These two set the block boundaries, so they change the store and the trees.
    block_entries: int = 1 << 21
    block_dictionary_bytes: int = 16 << 20

    # These change no result.
    batch_rows: int = 65_536
    batch_entries: int = 1 << 21
    conversion_tile_values: int = 1 << 16  # converted in one step, within the CPU cache
    text_chunk_bytes: int = 2 << 20
    parquet_batch_bytes: int = _NO_LIMIT
    parquet_reader_bytes: int = _NO_LIMIT  # of the column readers that are open at the same time
    parquet_page_scan_bytes: int = 4 << 20  # the page headers of a larger column chunk are read
    group_run_size: int = 1 << 16  # query ids in each sorted run
    validation_page_rows: int = 1 << 15
    spool_bytes: int = _NO_LIMIT  # of scored rows that `eval` keeps in memory
    category_count_bytes: int = _NO_LIMIT  # of each thread that counts categories
    max_unpooled_percent: int = _NO_LIMIT  # of the root's hessian. A larger node keeps its histogram.
    min_listed_cells: int = 1 << 20  # Fewer sparse cells in a level are not worth the passes that lists add.
    optional_training_bytes: int = _NO_LIMIT  # allocated beyond the minimum of each component


_current = Thresholds()


def get_thresholds() -> Thresholds:
    return _current


@contextmanager
def override_thresholds(**values: int) -> Iterator[None]:
    """Replace thresholds in all threads of the process until the context exits."""
    global _current
    previous = _current
    _current = replace(previous, **values)
    try:
        yield
    finally:
        _current = previous
