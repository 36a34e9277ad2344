"""Records as a `Source`, for the operations that work on batches."""

from collections import Counter
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ooc_boost.data.batch import Batch, Dense, Targets
from ooc_boost.sources.memory.records import Events, Record, RecordEncoder
from ooc_boost.sources.parts import ConvertedRows, RowError
from ooc_boost.sources.source import FileRange, ReadTask, ScanContext, ScanOptions, Source
from ooc_boost.sources.values import canonicalize, get_batch_row_count

_BYTES_PER_ENTRY = 64  # while a value is a Python object


class RecordSource(Source):
    """Gives the offsets and the features of `encoder`, with category codes in place of names."""

    min_memory = 8 << 20

    def __init__(
        self, data: Any, records: Sequence[Record], encoder: RecordEncoder, scan_options: ScanOptions
    ) -> None:
        super().__init__([], scan_options)
        assert scan_options.schema is not None
        self.schema = scan_options.schema
        self._records = records
        self._encoder = encoder
        self._offsets = encoder.read_offsets(data, records)

    @property
    def estimated_rows(self) -> int:
        return len(self._records)

    def _create_tasks(self, scan_context: ScanContext) -> tuple[Generator[ReadTask], int]:
        size = get_batch_row_count(len(self._encoder.feature_ids), scan_context.memory // _BYTES_PER_ENTRY)
        rows = range(len(self._records))
        return (
            (FileRange(0, 0), partial(self._read_rows, rows[start : start + size])) for start in rows[::size]
        ), 1

    def _read_rows(self, rows: range) -> ConvertedRows:
        events: Events = []
        try:
            values = np.array(
                [self._encoder.encode_record(self._records[row], row, events) for row in rows], float
            )
        except RowError as error:  # `Source` adds the index of the batch's first row.
            raise RowError(error.row - rows.start, error.cause, error.column) from None
        offset = (
            None if self._offsets is None else np.array(self._offsets[rows.start : rows.stop], np.float32)
        )
        features = Dense(np.array(self._encoder.feature_ids, np.uint64), canonicalize(values))
        return ConvertedRows(Batch(features, Targets(offset=offset)), counts=Counter(events))

    def _format_location(self, file: int, row: int) -> str:
        return f"Row {row + 1}"
