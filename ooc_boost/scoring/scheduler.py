"""Scheduling a stream of batches on threads, in slices that fit a memory budget."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

from ooc_boost.data.batch import Batch, Dense
from ooc_boost.errors import MemoryLimitError
from ooc_boost.model import Predictor
from ooc_boost.runtime.thread_pool import ThreadPool
lazy from ooc_boost.sources.arrow import split_by_bytes

# Rows times trees in one task. This takes a few milliseconds, so the time under the GIL is negligible.
TRAVERSALS_PER_TASK = 1 << 20
_MIN_SLICE_ROWS = 8
_MIN_TASK_BYTES = 1 << 18
_WHOLE_TILE_ROWS = 256
_COPIES_OF_KEPT = 8  # while kept columns are escaped and formatted


class InputBatch(Protocol):
    """Consecutive rows from a source or a store."""

    @property
    def batch(self) -> Batch: ...
    @property
    def kept(self) -> Any: ...  # a pyarrow RecordBatch, or None
    @property
    def bytes_done(self) -> int: ...


Progress = Callable[[int], None]  # takes the `bytes_done` of each finished batch


@dataclass(frozen=True)
class Workload:
    """The costs of a computation on rows, under the names that `Predictor` has for its own."""

    memory: int  # bytes shared by all threads
    memory_per_thread: int
    n_trees: int  # the time for a row, in tree traversals

    def add(self, other: Predictor | Workload) -> Workload:
        """Return the costs of running both computations on each slice."""
        return Workload(
            self.memory + other.memory,
            self.memory_per_thread + other.memory_per_thread,
            self.n_trees + other.n_trees,
        )


@dataclass(frozen=True)
class Slice[BatchType: InputBatch]:
    source_batch: BatchType
    start: int
    stop: int

    @property
    def batch(self) -> Batch:
        return self.source_batch.batch.slice(self.start, self.stop)

    @property
    def kept(self) -> Any:
        kept = self.source_batch.kept
        return None if kept is None else kept.slice(self.start, self.stop - self.start)


@dataclass(frozen=True)
class BatchScheduler:
    predictor: Predictor | Workload
    workers: ThreadPool
    memory: int  # for the predictor, the rows in flight and their results
    result_bytes_per_row: int

    def __post_init__(self) -> None:
        require_memory(self.memory, self.estimate_min_memory(self.predictor, self.result_bytes_per_row))

    @staticmethod
    def estimate_min_memory(predictor: Predictor | Workload, result_bytes_per_row: int) -> int:
        task_bytes = predictor.memory_per_thread + max(
            _MIN_TASK_BYTES, _MIN_SLICE_ROWS * result_bytes_per_row
        )
        return predictor.memory + 2 * task_bytes

    def map[BatchType: InputBatch, Result](
        self,
        function: Callable[[Slice[BatchType]], Result],
        source_batches: Iterable[BatchType],
        progress: Progress | None = None,
    ) -> Generator[Result]:
        """Yield the result for each slice, in row order."""
        free_bytes = self.memory - self.predictor.memory
        min_bytes = (
            self.estimate_min_memory(self.predictor, self.result_bytes_per_row) - self.predictor.memory
        )
        # Half is reserved for the oldest batch, which stays in memory until its last slice is done.
        n_tasks = min(self.workers.n_threads + 1, free_bytes // min_bytes)
        task_bytes = free_bytes // 2 // n_tasks - self.predictor.memory_per_thread

        def run(part: Slice[BatchType]) -> tuple[Result, int | None]:
            return function(
                part
            ), part.source_batch.bytes_done if part.stop == part.source_batch.batch.n_rows else None

        results: Any = self.workers.map(run, self._iter_slices(source_batches, task_bytes), n_tasks)
        with closing(results):
            for result, bytes_done in results:
                yield result
                if progress and bytes_done is not None:
                    progress(bytes_done)

    def _iter_slices[BatchType: InputBatch](
        self, source_batches: Iterable[BatchType], task_bytes: int
    ) -> Iterator[Slice[BatchType]]:
        for source_batch in source_batches:
            if source_batch.batch.n_rows:
                yield from (
                    Slice(source_batch, start, stop)
                    for start, stop in self._split_batch(source_batch, task_bytes)
                )
            del source_batch

    def _split_batch(self, source_batch: InputBatch, task_bytes: int) -> Iterable[tuple[int, int]]:
        n_rows, size = source_batch.batch.n_rows, self._choose_slice_rows(source_batch, task_bytes)
        if source_batch.kept is None:
            return ((start, min(start + size, n_rows)) for start in range(0, n_rows, size))
        # Long kept values may be concentrated in a few rows.
        return split_by_bytes(source_batch.kept.columns, n_rows, size, task_bytes // _COPIES_OF_KEPT)

    def _choose_slice_rows(self, source_batch: InputBatch, task_bytes: int) -> int:
        features = source_batch.batch.features
        preferred_rows = max(_WHOLE_TILE_ROWS, TRAVERSALS_PER_TASK // max(1, self.predictor.n_trees))
        if isinstance(features, Dense):
            # Each slice looks up whole dictionaries, which should not cost more than its rows do.
            preferred_rows = max(
                preferred_rows, sum(map(len, features.dictionaries.values())) // max(1, len(features.ids))
            )
        n_bytes = (
            features.values.nbytes
            + features.ids.nbytes
            + _COPIES_OF_KEPT * (source_batch.kept.nbytes if source_batch.kept else 0)
        )
        max_rows = task_bytes // (self.result_bytes_per_row + n_bytes // features.n_rows + 1)
        size = max(1, min(preferred_rows, max_rows))
        return size - size % _WHOLE_TILE_ROWS or size


def require_memory(memory: int, min_bytes: int) -> None:
    if memory < min_bytes:
        raise MemoryLimitError(
            f"The memory limit is too small to apply this model. Raise --memory by at least "
            f"{-(-(min_bytes - memory) // 2**20)}MiB."
        )
