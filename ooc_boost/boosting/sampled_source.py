"""A bounded sample of a source, from which a run is planned."""

import math
from collections.abc import Generator
from contextlib import closing

from ooc_boost.errors import InputError
from ooc_boost.params import InputOptions
from ooc_boost.sources import Source, SourceBatch
from ooc_boost.sources.parts import ConvertedRows
from ooc_boost.sources.source import FileRange, ReadTask, ScanContext, ScanOptions

SAMPLE_ROWS = 1 << 18
SAMPLE_ENTRIES = 1 << 23
_MAX_FILES = 8


class SampledSource(Source):
    """The first rows of evenly spaced files. After a scan, `scale` is all rows per sampled row."""

    scale = 1.0

    def __init__(self, source: Source) -> None:
        super().__init__([], ScanOptions(InputOptions(), source.schema, with_targets=False))
        self._full_source = source
        self.schema = source.schema
        self.min_memory = source.min_memory
        self.n_columns = source.n_columns

    def _create_tasks(self, context: ScanContext) -> tuple[Generator[ReadTask], int]:
        return (_create_task(source_batch) for source_batch in self._iter_sampled_batches(context)), 1

    def _iter_sampled_batches(self, context: ScanContext) -> Generator[SourceBatch]:
        """Yield the sample, and then set `scale`."""
        source = self._full_source
        files = source.files
        row_count = byte_count = 0
        step = math.ceil(len(files) / _MAX_FILES)
        is_small = source.total_bytes <= SAMPLE_ENTRIES // 8 or len(files) < 2
        parts = [source] if is_small else [source.select([file]) for file in files[::step]]
        is_complete = is_small or step == 1
        for part in parts:
            remaining_fraction = 1 / len(parts)  # of the sample's size limits
            bytes_done = 0
            with closing(
                part.read_batches(context.workers, context.memory, context.scratch)
            ) as source_batches:
                for source_batch in source_batches:
                    if remaining_fraction <= 0:
                        is_complete = False
                        break
                    yield source_batch
                    batch = source_batch.batch
                    bytes_done = source_batch.bytes_done
                    entry_count = batch.features.values.size
                    remaining_fraction -= max(batch.n_rows / SAMPLE_ROWS, entry_count / SAMPLE_ENTRIES)
                    row_count += batch.n_rows
            row_count += part.dropped_rows
            byte_count += bytes_done
        if is_complete or not row_count:
            return
        if source.estimated_rows is None and not byte_count:
            raise InputError(
                "The size of an iterator is unknown, so there is no plan for it. Ingest it first."
            )
        if source.estimated_rows:
            self.scale = max(1.0, source.estimated_rows / row_count)
        else:
            self.scale = max(1.0, source.total_bytes / byte_count)


def _create_task(source_batch: SourceBatch) -> ReadTask:
    return FileRange(0, 0), lambda: ConvertedRows(source_batch.batch)
