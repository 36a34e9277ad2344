"""A Parquet file's rows in batches of bounded decoded size, whatever its row groups.

Small row groups are read whole, several at a time. A large one is read by several groups of columns in step.
Columns whose readers do not fit beside the others are read first, a few at a time, and spilled to scratch.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, repeat
from typing import Any

import numpy as np

from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.sources import arrow
from ooc_boost.sources.parquet.costs import ColumnMemory, combine_costs
from ooc_boost.sources.parquet.file import FOOTER_GROWTH, FileColumn, ParquetFile
from ooc_boost.sources.parquet.spill import BatchSpill, NumberSpill
from ooc_boost.sources.table.converter import NumberMatrix, SourceColumns
from ooc_boost.sources.values import get_batch_row_count

type Load = Callable[[], SourceColumns]
type _Step = Callable[[], list[Any]]  # returns record batches or NumberMatrix objects of the same rows
_STEP_BYTES = 1 << 20
# The remaining memory covers what the allocators retain.
_PAGE_FRACTION, _BATCH_FRACTION = 0.22, 0.38
_ROOMY_THREAD_BYTES = 96 << 20


@dataclass(frozen=True)
class _GroupPlan:
    index: int
    row_count: int
    columns: list[tuple[FileColumn, ColumnMemory]]
    batch_rows: int
    decodes_dictionaries: bool  # because a copy of them does not fit in each batch
    whole_bytes: float  # of the group as one batch, with its dictionaries
    max_reader_bytes: int


class RowReader:
    def __init__(
        self, workers: ThreadPool, memory: int, n_batches: int, n_features: int, scratch: ScratchFile
    ) -> None:
        """`n_batches` may be under conversion at once, into `n_features` columns."""
        self._workers = workers
        self._memory = memory
        self._n_batches = n_batches
        self._n_features = n_features
        self._scratch = scratch

    def iter_loads(self, file: ParquetFile, first_row: int) -> Generator[tuple[int, int, Load]]:
        """Yield row ranges, starting at or before `first_row`, each with the function that loads it."""
        limits = get_thresholds()
        memory = max(self._memory - FOOTER_GROWTH * file.metadata.serialized_size, self._memory // 4)
        batch_bytes = min(_BATCH_FRACTION * memory / (self._n_batches + 1), limits.parquet_batch_bytes)
        page_bytes = min(int(_PAGE_FRACTION * memory), limits.parquet_reader_bytes)
        max_rows = get_batch_row_count(self._n_features)
        run: list[int] = []  # consecutive small groups that make one batch
        run_start = end = 0
        run_bytes = 0.0
        costs: dict[str, ColumnMemory] = {}
        for group, size in enumerate(file.group_sizes):
            start, end = end, end + size
            if end <= first_row or size == 0:
                continue
            plan = self._plan_group(file, group, batch_bytes, costs)
            if run and (end - run_start > max_rows or run_bytes + plan.whole_bytes > batch_bytes):
                yield run_start, start, partial(self._run, partial(_read_whole, file, run))
                run = []
            fits = plan.whole_bytes <= batch_bytes and plan.max_reader_bytes <= page_bytes
            if size <= max_rows and fits:
                if not run:
                    run_start, run_bytes = start, 0.0
                run.append(group)
                run_bytes += plan.whole_bytes
                continue
            if run:
                yield run_start, start, partial(self._run, partial(_read_whole, file, run))
                run = []
            with closing(self._read_large_group(file, plan, page_bytes)) as batches:
                for row in range(start, end, plan.batch_rows):
                    stop = min(row + plan.batch_rows, end)
                    if stop > first_row:
                        yield row, stop, partial(_to_columns, stop - row, next(batches))
                    else:
                        next(batches)
        if run:
            yield run_start, end, partial(self._run, partial(_read_whole, file, run))

    def _plan_group(
        self, file: ParquetFile, group: int, batch_bytes: float, costs: dict[str, ColumnMemory]
    ) -> _GroupPlan:
        """Update `costs`, which holds those of the previous group, and choose the batch size."""
        size = file.group_sizes[group]
        # Thousands of small groups would make the estimates for fixed-width columns slow, and they are alike.
        is_like_previous = bool(costs) and size <= file.group_sizes[group - 1]
        fixed = [] if is_like_previous else [column for column in file.columns if column.has_fixed_width]
        variable = [column for column in file.columns if not column.has_fixed_width]
        # Only dictionary pages of large groups take long enough to decompress to be worth threads.
        tasks = [fixed, *_divide(variable, self._workers.n_threads if size > 4096 else 1)]
        estimate = partial(file.estimate_costs, group)
        results = self._workers.map(estimate, tasks) if len(tasks) > 2 else map(estimate, tasks)
        for columns, estimates in zip(tasks, results, strict=True):
            costs.update(zip((column.name for column in columns), estimates, strict=True))
        total = combine_costs(costs.values())
        converted_row_bytes = 6 * self._n_features + 32
        decodes = total.dictionary_bytes > batch_bytes / 2
        row_bytes = converted_row_bytes + (total.decoded_row_bytes if decodes else total.row_bytes)
        fitting_rows = int((batch_bytes - (0 if decodes else total.dictionary_bytes)) / row_bytes)
        return _GroupPlan(
            index=group,
            row_count=size,
            columns=[(column, costs[column.name]) for column in file.columns],
            batch_rows=max(1, min(get_batch_row_count(self._n_features), fitting_rows)),
            decodes_dictionaries=decodes,
            whole_bytes=size * (converted_row_bytes + total.row_bytes) + total.dictionary_bytes,
            max_reader_bytes=max(cost.reader_bytes for cost in costs.values()),
        )

    def _read_large_group(self, file: ParquetFile, plan: _GroupPlan, memory: int) -> Generator[list[Any]]:
        n_threads = self._workers.n_threads
        columns = sorted(plan.columns, key=lambda item: item[1].reader_bytes)
        open_count = sum(total <= memory for total in accumulate(cost.reader_bytes for _, cost in columns))
        spills = self._spill_columns(file, plan, columns[open_count:], memory) if columns[open_count:] else []
        steps: list[_Step] = [
            partial(_read_next, _open_batches(file, plan, part, plan.batch_rows))
            for part in _divide([column for column, _ in columns[:open_count]], 2 * n_threads)
        ]
        steps += [partial(_read_spills, part) for part in _divide(spills, n_threads)]
        with closing(self._run_in_step(steps, -(-plan.row_count // plan.batch_rows))) as results:
            for parts in results:
                yield list(chain.from_iterable(parts))

    def _spill_columns(
        self, file: ParquetFile, plan: _GroupPlan, columns: list[tuple[FileColumn, ColumnMemory]], memory: int
    ) -> list[BatchSpill | NumberSpill]:
        self._scratch.clear()
        n_threads = self._workers.n_threads
        widest = max(cost.decoded_row_bytes for _, cost in columns)
        max_step_rows = min(get_thresholds().batch_rows, _STEP_BYTES / max(widest, 1))
        step_rows = plan.batch_rows * max(1, int(max_step_rows // plan.batch_rows))
        spills: list[BatchSpill | NumberSpill] = []
        number_spills: dict[str, NumberSpill] = {}
        for dtype in (np.float32, np.float64):
            for names in _divide([column.name for column, _ in columns if column.dtype is dtype], n_threads):
                spills.append(
                    spill := NumberSpill(self._scratch, names, dtype, plan.row_count, plan.batch_rows)
                )
                number_spills |= dict.fromkeys(names, spill)
        for open_columns in _group_by_memory(columns, min(plan.row_count, step_rows), memory):
            steps = [
                partial(_spill_numbers, _open_batches(file, plan, part, step_rows), number_spills)
                for part in _divide([column for column in open_columns if column.dtype], n_threads)
            ]
            for part in _divide([column for column in open_columns if not column.dtype], n_threads):
                spills.append(queue := BatchSpill(self._scratch))
                steps.append(partial(_spill_batches, _open_batches(file, plan, part, step_rows), queue, plan))
            for _ in self._run_in_step(steps, -(-plan.row_count // step_rows)):
                pass
        return spills

    def _run[Result](self, step: Callable[[], Result]) -> Result:
        result = step()
        if self._memory < _ROOMY_THREAD_BYTES * self._workers.n_threads:
            arrow.release_pages()
        return result

    def _run_in_step(self, steps: Sequence[Callable[[], Any]], n_steps: int) -> Generator[list[Any]]:
        """Yield the results of calling each of `steps`, `n_steps` times. A step is never reentered."""
        calls = chain.from_iterable(repeat(steps, n_steps))
        results: Any = self._workers.map(self._run, calls, max_in_flight=len(steps))
        with closing(results):
            for _ in range(n_steps):
                yield [next(results) for _ in steps]


def _divide[Item](items: list[Item], part_count: int) -> list[list[Item]]:
    return [items[first::part_count] for first in range(min(part_count, len(items)))]


def _group_by_memory(
    columns: Iterable[tuple[FileColumn, ColumnMemory]], step_rows: int, memory: int
) -> Iterator[list[FileColumn]]:
    """Yield runs of at least one column whose readers and batches fit in `memory` together."""
    run: list[FileColumn] = []
    run_bytes = 0.0
    for column, cost in columns:
        size = cost.reader_bytes + 1.5 * cost.decoded_row_bytes * step_rows
        if run and run_bytes + size > memory:
            yield run
            run, run_bytes = [], 0.0
        run.append(column)
        run_bytes += size
    yield run


def _open_batches(
    file: ParquetFile, plan: _GroupPlan, columns: list[FileColumn], row_count: int
) -> Iterator[Any]:
    batches = file.read_batches(plan.index, [leaf for column in columns for leaf in column.leaves], row_count)
    return map(arrow.decode_dictionaries, batches) if plan.decodes_dictionaries else batches


def _to_columns(row_count: int, parts: list[Any]) -> SourceColumns:
    matrices = [part for part in parts if isinstance(part, NumberMatrix)]
    return SourceColumns(row_count, [part for part in parts if not isinstance(part, NumberMatrix)], matrices)


def _read_whole(file: ParquetFile, groups: list[int]) -> SourceColumns:
    batch = file.read_groups(groups)
    return SourceColumns(batch.num_rows, [batch])


def _read_next(batches: Iterator[Any]) -> list[Any]:
    return [next(batches)]


def _spill_batches(batches: Iterator[Any], spill: BatchSpill, plan: _GroupPlan) -> None:
    rows = next(batches)
    for start in range(0, rows.num_rows, plan.batch_rows):
        spill.write(rows.slice(start, plan.batch_rows))


def _spill_numbers(batches: Iterator[Any], spills: dict[str, NumberSpill]) -> None:
    batch = next(batches)
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        spills[name].write(name, column)


def _read_spills(spills: list[BatchSpill | NumberSpill]) -> list[Any]:
    return [spill.read() for spill in spills]
