"""One pass over the batches of a source, on the worker threads."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from ooc_boost.data.batch import Batch
from ooc_boost.errors import InputError
from ooc_boost.scoring.scheduler import BatchScheduler, Progress
from ooc_boost.sources import SourceBatch


@dataclass(frozen=True)
class BatchScan:
    scheduler: BatchScheduler
    source_batches: Iterable[SourceBatch]
    progress: Progress

    def map[Result](self, function: Callable[[Batch], Result]) -> closing[Generator[Result]]:
        """Return a context manager for the results of `function` on consecutive slices of the rows."""
        return closing(
            self.scheduler.map(lambda part: function(part.batch), self.source_batches, self.progress)
        )

    def select_row(self, row_index: int) -> BatchScan:
        """Return a scan of the row `row_index` only. It does not read the later batches."""
        return replace(self, source_batches=self._iter_row(row_index))

    def _iter_row(self, row_index: int) -> Iterator[SourceBatch]:
        row_count = 0
        for source_batch in self.source_batches:
            if (offset := row_index - row_count) < source_batch.batch.n_rows:
                yield replace(
                    source_batch, batch=source_batch.batch.slice(offset, offset + 1), entry_starts=None
                )
                return
            row_count += source_batch.batch.n_rows
        raise InputError(f"There is no row {row_index}. The data has {row_count:,}, numbered from 0.")
