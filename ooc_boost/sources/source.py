"""The base class of readers: running tasks in order, counting rows, resuming, and locating errors."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from ooc_boost.data.batch import Batch, check_row_count
from ooc_boost.data.schema import TEXT_VERSION, Column, Schema
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.params import InputOptions, Settings
from ooc_boost.params.values import to_json_value
from ooc_boost.runtime.memory import Budget
from ooc_boost.runtime.progress import Reporter
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.sources.free_text import FreeTextGuard
from ooc_boost.sources.groups import GroupCheck
from ooc_boost.sources.input_files import InputFile, SourceFile
from ooc_boost.sources.listing import check_unchanged, report_changed_objects
from ooc_boost.sources.matching import CategoryMatcher
from ooc_boost.sources.missing_mask import MissingMask, create_missing_mask
from ooc_boost.sources.parts import ROLES, ConvertedRows, RowError
from ooc_boost.sources.report import EventCounts, report_events
lazy from ooc_boost.fileio.remote import read_ahead
lazy from ooc_boost.fileio.remote.read_ahead import Planner

# The schema's own fields hold these options, and the format belongs to a file.
_SCHEMA_OPTIONS = (*ROLES, "categorical", "absent", "format")


@dataclass(frozen=True)
class ScanOptions:
    options: InputOptions
    schema: Schema | None = None  # read under this one; None infers it
    extend: bool = False  # add new columns to `schema`, and let the data lack old ones
    with_targets: bool = True  # False reads no label, weight or group, but still the offset
    keep: tuple[str, ...] = ()  # columns to pass through unchanged
    columns: Collection[int] | None = None  # the only feature ids that need be read
    base: Schema | None = None  # a model's, with whose features an inferred schema starts
    budget: Budget | None = None  # for what opening the source reads

    @property
    def is_training(self) -> bool:
        return self.schema is None or self.extend

    @property
    def earlier_schema(self) -> Schema | None:
        return self.schema or self.base

    @property
    def known_columns(self) -> tuple[Column, ...]:
        """The features whose indices and kinds are fixed already."""
        return (self.earlier_schema and self.earlier_schema.columns) or ()

    @property
    def is_text_version_1(self) -> bool:
        return self.earlier_schema is not None and self.earlier_schema.text_version == 1

    def with_exposure_as_offset(self) -> ScanOptions:
        """Give the `exposure` column the role of the offset."""
        options = self.options
        if options.exposure is None:
            return self
        if options.offset is not None:
            raise InputError("--exposure sets the offset to its logarithm, so give it or --offset, not both.")
        return replace(self, options=replace(options, offset=options.exposure))

    def with_inherited_options(self) -> ScanOptions:
        """Fill in the earlier schema's options. At prediction, only the marks of missing values apply."""
        if (earlier := self.earlier_schema) is None or not (earlier.input_options or earlier.absent_is_zero):
            return self
        saved = Settings.read(
            {**earlier.input_options, "absent": "zero" if earlier.absent_is_zero else None}
        ).inputs
        values: dict[str, Any] = {}
        for name, value in vars(saved).items() if self.is_training else [("na_values", saved.na_values)]:
            given = getattr(self.options, name)
            if name == "na_values":
                values[name] = tuple(dict.fromkeys([*value, *given]))
            elif name not in ("ignore", "exposure") and given == getattr(InputOptions, name):
                values[name] = value
        return replace(self, options=replace(self.options, **values))

    def create_schema(self, **fields: Any) -> Schema:
        """Return a schema for new data, which records the options that say how its files are read."""
        if self.options.missing == 0 and self.options.absent == "zero":
            raise InputError(
                "--absent zero reads missing values as 0, so --missing 0 has no effect. Omit one."
            )
        options = {
            name: to_json_value(value)
            for name, value in vars(self.options).items()
            if name not in _SCHEMA_OPTIONS and value != getattr(InputOptions, name)
        }
        return Schema(
            **fields,
            absent_is_zero=self.options.absent == "zero",
            text_version=self.base.text_version if self.base else TEXT_VERSION,
            text_formats=self.base.text_formats if self.base else {},
            input_options=options,
        )


@dataclass(frozen=True)
class SourceBatch:
    batch: Batch
    file: int  # index in `Source.files`; 0 for data in memory
    first_row: int  # rows of that file delivered before this batch
    bytes_done: int  # of `Source.total_bytes`
    kept: Any = None  # a pyarrow RecordBatch of the `keep` columns
    entry_starts: Array | None = None  # of the batch's features, if a worker has counted them


@dataclass(frozen=True)
class FileRange:
    """A range of consecutive rows of one file."""

    file: int
    bytes_done: int  # within the file
    first_row: int | None = None  # in the file; None if they follow the previous range


ReadTask = tuple[FileRange, Callable[[], ConvertedRows]]


@dataclass(frozen=True)
class ScanContext:
    """The resources for one scan of a source, and the file and row at which it may start."""

    workers: ThreadPool
    memory: int
    scratch: Path
    first_file: int = 0
    first_row: int = 0
    counts_entries: bool = False


class Source(ABC):
    schema: Schema
    min_memory: int  # bytes that `read_batches` needs
    n_columns = 0  # of data in memory
    is_dense_array = False
    dropped_rows = 0  # unlabelled rows that the last `read_batches` left out
    delivered_rows = 0  # by the last `read_batches`
    matcher: CategoryMatcher | None = None  # If set, `read_batches` gives a model's codes in place of names.
    _BYTES_PER_THREAD = 8 << 20
    _scratch = Path()  # of the last pass

    def __init__(self, input_files: list[InputFile], scan_options: ScanOptions) -> None:
        self._input_files = input_files
        self._scan_options = scan_options
        self._counts: EventCounts = Counter()

    @property
    def files(self) -> list[SourceFile]:
        return [file.fingerprint for file in self._input_files]

    @property
    def table_versions(self) -> dict[str, int]:
        """The version that is read of each Delta table, by its path."""
        tables = (file.table_file.table for file in self._input_files if file.table_file)
        return {table.path: table.version for table in tables}

    @property
    def total_bytes(self) -> int:
        return sum(file.size for file in self._input_files)

    @property
    def estimated_rows(self) -> int | None:
        return None

    @property
    def estimated_entries(self) -> int | None:
        n_rows = self.estimated_rows
        return None if n_rows is None else n_rows * len(self.schema.columns or ())

    def select(self, files: Iterable[SourceFile]) -> Self:
        """Return a copy of this source that reads only `files`, in that order."""
        by_path = {file.fingerprint.path: file for file in self._input_files}
        chosen = copy.copy(self)
        chosen._input_files = [by_path[file.path] for file in files]
        return chosen

    def read_batches(
        self,
        workers: ThreadPool,
        memory: int,
        scratch: Path,
        start: tuple[int, int] = (0, 0),
        *,
        counts_entries: bool = False,
    ) -> Generator[SourceBatch]:
        """Yield the rows in order, in non-empty batches, from delivered row `start[1]` of file `start[0]`."""
        scan_options = self._scan_options
        grouped = scan_options.with_targets and self.schema.group is not None
        # Dropped rows and earlier query ids are known only by reading them.
        seek = (0, 0) if grouped or scan_options.options.drop_unlabelled else start
        guard = FreeTextGuard(self.schema, self._get_inferred_categories() if start == (0, 0) else [])
        memory = max(memory, self.min_memory) - guard.n_bytes - grouped * GroupCheck.N_BYTES
        bytes_before = np.cumsum([0, *(file.size for file in self._input_files)])
        self.dropped_rows = self.delivered_rows = 0
        self._counts = Counter()
        file = n_delivered = 0
        n_threads = max(1, memory // self._BYTES_PER_THREAD)
        with (
            # Allocators keep freed memory for each thread, so limiting the tasks in flight is not enough.
            ThreadPool(n_threads) if n_threads < workers.n_threads else nullcontext(workers) as workers,
            closing(GroupCheck(scratch, self.locate)) as groups,
            report_changed_objects(self._input_files),
            self._read_ahead(ScanContext(workers, memory, scratch, *seek, counts_entries)) as scan_context,
            closing(self._iter_converted_rows(scan_context)) as parts,
        ):
            for file_range, first_read, part in parts:
                if file_range.file != file:
                    file, n_delivered = file_range.file, 0
                if not scan_options.options.drop_unlabelled:
                    n_delivered = first_read
                batch, kept, entry_starts, first_row = part.batch, part.kept, part.entry_starts, n_delivered
                n_delivered += batch.n_rows
                self.dropped_rows += part.n_read - batch.n_rows
                self._counts.update(part.counts)
                if batch.n_rows == 0:
                    continue
                if batch.targets.group is not None:
                    groups.add(batch.targets.group, file, first_row)
                if guard.add(batch):
                    guard.check_sample(self.estimated_rows)
                if (file, n_delivered) <= start:
                    continue
                if (file, first_row) < start:
                    n_skipped, first_row = start[1] - first_row, start[1]
                    batch, entry_starts = batch.slice(n_skipped, batch.n_rows), None
                    kept = None if kept is None else kept.slice(n_skipped)
                bytes_done = int(bytes_before[file]) + file_range.bytes_done
                self.delivered_rows += batch.n_rows
                yield SourceBatch(batch, file, first_row, bytes_done, kept, entry_starts)
            check_unchanged(self._input_files)
            guard.check_sample(0)
            groups.finish()

    @contextmanager
    def _read_ahead(self, scan_context: ScanContext) -> Iterator[ScanContext]:
        """Prefetch the remote files of a scan. Yield `scan_context` with the memory that this leaves."""
        files = self._input_files[scan_context.first_file :]
        with ExitStack() as stack:
            if paths := [file.path for file in files if not isinstance(file.path, Path) and file.size]:
                extra_bytes = max(0, scan_context.memory - self.min_memory) // 4
                size = read_ahead.MIN_READ_AHEAD_BYTES + min(extra_bytes, read_ahead.MAX_READ_AHEAD_BYTES)
                planner = self._create_planner(scan_context)
                stack.enter_context(read_ahead.ReadAhead(paths, planner, size, scan_context.scratch))
                scan_context = replace(scan_context, memory=scan_context.memory - size)
            yield scan_context

    def _create_planner(self, scan_context: ScanContext) -> Planner:
        """Return the function that lists the byte ranges that the scan reads from an object."""
        return read_ahead.plan_sequential_read

    def finish(self, output_rows: int, step: str, reporter: Reporter, prefix: str = "") -> None:
        """Check that `step` output every row of the last `read_batches`, and report the reader's warnings.

        `prefix` names the data set in the messages.
        """
        check_row_count(self.delivered_rows, output_rows, step)
        report_events(self._counts, self.delivered_rows + self.dropped_rows, reporter, prefix)

    def locate(self, file: int, delivered_row: int) -> str:
        """Return a row's location, such as "data.csv, line 7". This may read the file again."""
        return self._format_location(file, self._find_source_row(file, delivered_row))

    def _find_source_row(self, file: int, delivered_row: int) -> int:
        if not self._scan_options.options.drop_unlabelled:
            return delivered_row
        with ThreadPool(1) as workers:
            scan_context = ScanContext(workers, self.min_memory, self._scratch, file)
            with closing(self._iter_converted_rows(scan_context)) as parts:
                for _, first_read, part in parts:
                    if delivered_row < part.batch.n_rows:
                        rows = range(part.n_read) if part.labelled is None else np.flatnonzero(part.labelled)
                        return first_read + int(rows[delivered_row])
                    delivered_row -= part.batch.n_rows
        raise IndexError("The file has no such row.")

    def _iter_converted_rows(
        self, scan_context: ScanContext
    ) -> Generator[tuple[FileRange, int, ConvertedRows]]:
        """Yield each range in order, with the count of earlier rows in its file, and its converted rows."""
        self._scratch = scan_context.scratch
        tasks, max_in_flight = self._create_tasks(scan_context)
        file, n_read = -1, 0
        missing_mask = create_missing_mask(self.schema, self._scan_options.options)
        attempt = partial(_run_read_task, scan_context.counts_entries, missing_mask, self.matcher)
        results: Any = scan_context.workers.map(attempt, _queue_reader_error(tasks), max_in_flight)
        with closing(tasks), closing(results):
            for file_range, part in results:
                if file_range.file != file:
                    file, n_read = file_range.file, file_range.first_row or 0
                elif file_range.first_row is not None:
                    check_row_count(file_range.first_row, n_read, f"Reading {self._input_files[file].path}")
                if isinstance(part, RowError):
                    raise InputError(part.format_at(self._format_location(file, n_read + part.row)))
                yield file_range, n_read, part
                n_read += part.n_read

    def _get_inferred_categories(self) -> list[int]:
        """Return the text columns that neither the user nor an earlier schema declares categorical."""
        scan_options = self._scan_options
        n_known = len(scan_options.known_columns)
        return [
            feature
            for feature in self.schema.categorical_ids
            if feature >= n_known
            and self.schema.get_feature_name(feature) not in scan_options.options.categorical
        ]

    def _estimate_base_memory(self) -> int:
        """Return the bytes that `read_batches` needs besides the reader of the format."""
        guard = FreeTextGuard(self.schema, self._get_inferred_categories())
        is_local = all(file.is_local for file in self._input_files)
        request_bytes = 0 if is_local else read_ahead.MIN_READ_AHEAD_BYTES
        return guard.n_bytes + (self.schema.group is not None) * GroupCheck.N_BYTES + request_bytes

    @abstractmethod
    def _create_tasks(self, scan_context: ScanContext) -> tuple[Generator[ReadTask], int]:
        """Return the tasks from the start of `scan_context` or before it, and the maximum in flight."""

    def _format_location(self, file: int, row: int) -> str:
        return f"{self._input_files[file].path}, row {row + 1}"


def _raise_error(error: Exception) -> ConvertedRows:
    raise error


def _queue_reader_error(tasks: Iterator[ReadTask]) -> Iterator[ReadTask]:
    """Queue a reader's own error behind its tasks, so that the error in the earliest row is reported."""
    try:
        yield from tasks
    except InputError as error:
        yield FileRange(0, 0), partial(_raise_error, error)


def _run_read_task(
    counts_entries: bool, missing_mask: MissingMask | None, matcher: CategoryMatcher | None, task: ReadTask
) -> tuple[FileRange, ConvertedRows | RowError]:
    file_range, run = task
    try:
        part = run()
    except RowError as error:
        return file_range, error
    if missing_mask is not None:
        part = replace(part, batch=missing_mask.apply(part.batch))
    if matcher is not None:
        batch, counts = matcher.match_batch(part.batch)
        part = replace(part, batch=batch, counts=part.counts + counts)
    return file_range, replace(
        part, entry_starts=part.batch.features.get_entry_starts()
    ) if counts_entries else part
