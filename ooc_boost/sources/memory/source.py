"""Data in memory, or from an iterator or an Arrow stream."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ooc_boost.data.batch import Batch, Targets
from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.params import InputOptions
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.runtime.progress import Reporter
from ooc_boost.sources.matching import CategoryMatcher
from ooc_boost.sources.memory import arrays
from ooc_boost.sources.memory.arrays import Rows
from ooc_boost.sources.missing_mask import create_missing_mask
from ooc_boost.sources.parts import ROLES, ConvertedRows, check_targets
from ooc_boost.sources.report import report_events
from ooc_boost.sources.source import FileRange, ReadTask, ScanContext, ScanOptions, Source
from ooc_boost.sources.values import get_batch_row_count
lazy from ooc_boost.sources.memory.arrow_stream import TableStream, columns_to_table

_NO_TARGETS = Targets()
_DEFAULT_OPTIONS = InputOptions()
_BYTES_PER_ENTRY = 32  # at most, while a batch is converted


def to_prediction_batch(
    data: Any,
    schema: Schema,
    matcher: CategoryMatcher | None = None,
    options: InputOptions = _DEFAULT_OPTIONS,
) -> Batch:
    """Return in-memory rows as one batch: the features, and the offset if the schema has one.

    Of `options`, only `missing` applies.
    """
    rows = _as_rows(data)
    if not _is_table(rows.features) and rows.offset is None and schema.offset is None:
        matrix = arrays.as_matrix(rows.features, schema)
        batch = Batch(arrays.to_features(matrix, schema.absent_is_zero), _NO_TARGETS)
    else:
        scan_options = ScanOptions(_DEFAULT_OPTIONS, schema, with_targets=False)
        batch = MemorySource(rows, scan_options, whole=True).read_single_batch()
    if (missing_mask := create_missing_mask(schema, options)) is not None:
        batch = missing_mask.apply(batch)
    if matcher is not None and batch.features.dictionaries:
        batch, counts = matcher.match_batch(batch)
        if counts:
            report_events(counts, batch.n_rows, Reporter(quiet=True))
    return batch


def _is_table(data: Any) -> bool:
    return hasattr(data, "__arrow_c_stream__")


def _as_rows(data: Any) -> Rows:
    if not isinstance(data, Rows):
        data = Rows(*data) if isinstance(data, tuple) and len(data) == 2 else Rows(data)
    rows: Rows = data
    return (
        replace(rows, features=columns_to_table(rows.features)) if isinstance(rows.features, dict) else rows
    )


def _get_given_roles(rows: Rows) -> list[str]:
    return [role for role in ROLES if getattr(rows, role) is not None]


def _is_batch_iterable(data: Any) -> bool:
    if isinstance(data, list):
        first = data[0] if data else None
        first = first[0] if isinstance(first, tuple) and first else first
        return isinstance(first, Rows) or _is_table(first) or getattr(first, "ndim", 0) == 2
    is_batch = isinstance(data, tuple | dict) or hasattr(data, "__array__") or arrays.is_sparse(data)
    return isinstance(data, Iterable) and not is_batch and not _is_table(data)


class MemorySource(Source):
    def __init__(self, data: Any, scan_options: ScanOptions, whole: bool = False) -> None:
        super().__init__([], scan_options)
        self._data = data
        self._whole = whole
        self._streams = _is_batch_iterable(data)
        items = self._iter_items()
        if (first := next(items, None)) is None:
            raise InputError("The iterator gave no batch of rows.")
        self._unread: Iterator[tuple[Rows, Any]] | None = chain([first], items)
        self.schema = self._resolve_schema(*first)
        self._given = _get_given_roles(first[0])
        features = first[1]
        self._n_rows: int | None = None if self._streams else features.shape[0]
        self.n_columns = len(self.schema.columns or ()) or features.shape[1]
        self.is_dense_array = isinstance(features, np.ndarray)
        self._n_stored: int | None = features.nnz if arrays.is_sparse(features) else None
        self._is_single_use = isinstance(data, Iterator) or (not self._streams and self._n_rows is None)
        self.min_memory = (8 << 20) + self._estimate_base_memory()

    @property
    def estimated_rows(self) -> int | None:
        return self._n_rows

    @property
    def estimated_entries(self) -> int | None:
        if self._n_rows is None:
            return None
        return self._n_rows * self.n_columns if self._n_stored is None else self._n_stored

    def locate(self, file: int, delivered_row: int) -> str:
        location = self._format_location(file, delivered_row)
        return f"{location} of those with a label" if self.dropped_rows else location

    def read_single_batch(self) -> Batch:
        ((_, run),) = self._iter_tasks(get_thresholds().batch_entries)
        return run().batch

    def _format_location(self, file: int, row: int) -> str:
        return f"Row {row + 1}"

    def _iter_items(self) -> Iterator[tuple[Rows, Any]]:
        """Yield each input batch, with its features as a matrix or a `TableStream`."""
        for item in self._data if self._streams else [self._data]:
            rows = _as_rows(item)
            if _is_table(rows.features):
                yield rows, TableStream(rows.features)
            else:
                yield rows, arrays.as_matrix(rows.features, self._scan_options.schema)

    def _resolve_schema(self, rows: Rows, features: Any) -> Schema:
        scan_options = self._scan_options
        given = _get_given_roles(rows)
        if "offset" in given and scan_options.options.exposure is not None and scan_options.schema is None:
            raise InputError("Give Rows(offset=...) or --exposure, not both.")
        if _is_table(rows.features):
            scan_options = self._scan_options = features.resolve_options(scan_options)
            schema: Schema = features.resolve_schema(scan_options, given)
        else:
            named = [
                role
                for role in ("exposure", *ROLES, "ignore", "categorical")
                if getattr(scan_options.options, role)
            ]
            if scan_options.keep or (named and scan_options.schema is None):
                raise InputError(
                    f"An array has no named columns for '{[*named, 'keep'][0]}'. "
                    "Pass a table, or Rows(features, label=...)."
                )
            schema = scan_options.schema or scan_options.create_schema()
        if scan_options.schema is None:
            names: dict[str, Any] = {role: getattr(scan_options.options, role) or role for role in given}
            schema = replace(schema, **names)
            if rows.label is not None:
                schema = replace(schema, label_kind=arrays.infer_label_kind(np.asarray(rows.label).ravel()))
        return schema

    def _create_tasks(self, scan_context: ScanContext) -> tuple[Generator[ReadTask], int]:
        n_entries = scan_context.memory // _BYTES_PER_ENTRY
        max_entries = get_thresholds().batch_entries
        max_in_flight = max(2, min(scan_context.workers.n_threads + 1, n_entries // max_entries))
        return self._iter_tasks(min(max_entries, n_entries // max_in_flight)), max_in_flight

    def _iter_tasks(self, n_entries: int) -> Generator[ReadTask]:
        if self._unread is None and self._is_single_use:
            raise InputError("This iterator or stream has been read already. Pass a new one, or a list.")
        items, self._unread = self._unread or self._iter_items(), None
        for rows, features in items:
            given = {role: np.asanyarray(getattr(rows, role)) for role in _get_given_roles(rows)}
            if list(given) != self._given:
                raise InputError(f"Every batch must come with the same targets as the first: {self._given}.")
            if _is_table(rows.features):
                slices = features.iter_slices(
                    self._scan_options, self.schema, list(given), None if self._whole else n_entries
                )
            else:
                slices = self._slice_matrix(features, list(given), n_entries)
            n_rows = features.shape[0]
            columns = {
                role: arrays.as_column(values, role, values.size if n_rows is None else n_rows)
                for role, values in given.items()
                if self._scan_options.with_targets or role == "offset"
            }
            start = 0
            for size, convert in slices:
                targets = {role: column[start : start + size] for role, column in columns.items()}
                yield FileRange(0, 0), partial(self._read, convert, targets)
                start += size
            for role, column in columns.items():
                arrays.as_column(column, role, start)

    def _slice_matrix(
        self, matrix: Any, given: list[str], n_entries: int
    ) -> Iterator[tuple[int, Callable[[], ConvertedRows]]]:
        for role in ("label", "group", "offset") if self._scan_options.with_targets else ("offset",):
            if role not in given and (role == "label" or getattr(self.schema, role)):
                raise InputError(f"The data has no {role}. Pass Rows(features, {role}=...).")
        is_dense = isinstance(matrix, np.ndarray)
        if is_dense and self._n_stored is None and matrix.shape[1] != self.n_columns:
            raise InputError(f"A batch has {matrix.shape[1]} columns, but the first has {self.n_columns}.")
        start, n_rows = 0, matrix.shape[0]
        while True:
            if self._whole:
                size = n_rows
            elif is_dense:
                size = get_batch_row_count(matrix.shape[1], n_entries)
            else:
                stop = np.searchsorted(matrix.indptr, int(matrix.indptr[start]) + n_entries, "right") - 1
                size = max(1, min(get_thresholds().batch_rows, int(stop) - start))
            size = min(size, n_rows - start)
            yield size, partial(self._read_matrix, matrix, start, start + size)
            if (start := start + size) == n_rows:
                return

    def _read_matrix(self, matrix: Any, start: int, stop: int) -> ConvertedRows:
        rows = matrix if stop - start == matrix.shape[0] else matrix[start:stop]
        return ConvertedRows(Batch(arrays.to_features(rows, self.schema.absent_is_zero), _NO_TARGETS))

    def _read(self, convert: Callable[[], ConvertedRows], columns: dict[str, Array]) -> ConvertedRows:
        part = convert()
        targets = part.batch.targets
        for role, column in columns.items():
            column = arrays.as_column(column, role, part.n_read)
            if role == "group":
                is_whole = column.dtype.kind in "iu"
                keys = (
                    column.astype(np.uint64)
                    if is_whole
                    else arrays.compute_group_keys(*arrays.as_codes(column), targets.label)
                )
                targets = replace(targets, group=keys)
            elif role == "label" and self.schema.label_kind == "text":
                codes, names = arrays.as_codes(column)
                targets = replace(targets, label=codes, label_names=names)
            else:
                targets = replace(targets, **{role: arrays.as_numbers(column, role)})  # type: ignore[arg-type]
        return check_targets(
            Batch(part.batch.features, targets), self._scan_options.options.drop_unlabelled, kept=part.kept
        )
