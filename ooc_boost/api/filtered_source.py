"""The rows of files or of data in memory for which `where` is true, filtered as they are read."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ooc_boost.data.batch import Batch, Dense, Sparse, Targets
from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError
from ooc_boost.params import InputOptions
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.progress import Reporter
from ooc_boost.selection.columns import BatchColumns, ColumnIndex
from ooc_boost.selection.row_filter import RowFilter
from ooc_boost.selection.syntax import list_names, parse_expression
from ooc_boost.sources import Source, SourceBatch, SourceFile, open_source
from ooc_boost.sources.parts import ConvertedRows, check_targets
from ooc_boost.sources.source import FileRange, ReadTask, ScanContext, ScanOptions
from ooc_boost.sources.values import drop_entries
lazy from ooc_boost.sources.table.nesting import list_parents  # This imports pyarrow.

_BYTES_PER_ENTRY = 32  # of a batch and its filtered copy

type SourceOpener = Callable[[Schema, Collection[int] | None], Source]  # takes a schema and feature ids


class FilteredSource(Source):
    """The rows of `source` that pass `row_filter`, with only its first columns: those of `schema`."""

    def __init__(self, source: Source, row_filter: RowFilter, schema: Schema) -> None:
        super().__init__([], ScanOptions(InputOptions(drop_unlabelled=True), schema, with_targets=False))
        self._source = source
        self._row_filter = row_filter
        self._file_starts: dict[int, int] = {}  # by file index: the rows that `source` delivered before it
        limits = get_thresholds()
        self._task_bytes = (
            row_filter.bytes_per_row * limits.batch_rows + _BYTES_PER_ENTRY * limits.batch_entries
        )
        self.schema = schema
        self.min_memory = source.min_memory + self._task_bytes
        self.n_columns = source.n_columns
        self.is_dense_array = source.is_dense_array

    @property
    def files(self) -> list[SourceFile]:
        return self._source.files

    @property
    def total_bytes(self) -> int:
        return self._source.total_bytes

    def _create_tasks(self, scan_context: ScanContext) -> tuple[Generator[ReadTask], int]:
        extra_count = (scan_context.memory - self.min_memory) // 2 // self._task_bytes
        task_count = 1 + max(0, min(extra_count, scan_context.workers.n_threads))
        return self._iter_tasks(scan_context, scan_context.memory - task_count * self._task_bytes), task_count

    def _iter_tasks(self, scan_context: ScanContext, reader_bytes: int) -> Generator[ReadTask]:
        row_count = 0
        with closing(
            self._source.read_batches(scan_context.workers, reader_bytes, scan_context.scratch)
        ) as batches:
            for batch in batches:
                self._file_starts.setdefault(batch.file, row_count)
                row_count += batch.batch.n_rows
                yield FileRange(0, batch.bytes_done), partial(self._filter_batch, batch)

    def _filter_batch(self, source_batch: SourceBatch) -> ConvertedRows:
        batch = source_batch.batch
        mask = self._row_filter.select_rows(
            BatchColumns(batch),
            lambda row: self._source.locate(source_batch.file, source_batch.first_row + row),
        )
        # Rows are dropped as unlabelled ones are.
        label = batch.targets.label
        targets: Targets = replace(
            batch.targets, label=np.where(mask, 0.0 if label is None else label, np.nan)
        )
        rows = check_targets(Batch(self._drop_columns(batch.features), targets), True, kept=source_batch.kept)
        if label is not None:
            return rows
        return replace(rows, batch=replace(rows.batch, targets=replace(rows.batch.targets, label=None)))

    def _drop_columns(self, features: Dense | Sparse) -> Dense | Sparse:
        """Return `features` without the columns that only the filter reads."""
        if self.schema.columns is None:
            return features
        count = len(self.schema.columns)
        features = replace(
            features, dictionaries={id_: names for id_, names in features.dictionaries.items() if id_ < count}
        )
        if isinstance(features, Sparse):
            return drop_entries(features, features.ids >= count)
        width = np.count_nonzero(features.ids < count)
        return replace(features, ids=features.ids[:width], values=features.values[:, :width])

    def _format_location(self, file: int, row: int) -> str:
        files, starts = list(self._file_starts), list(self._file_starts.values())
        index = bisect_right(starts, row) - 1
        return self._source.locate(files[index], row - starts[index])

    def finish(self, output_rows: int, step: str, reporter: Reporter, prefix: str = "") -> None:
        self._source.finish(self.delivered_rows + self.dropped_rows, step, reporter, prefix)
        super().finish(output_rows, step, reporter, prefix)
        report_filtered_rows(self, reporter)


def report_filtered_rows(source: Source, reporter: Reporter) -> None:
    """Print how many rows the last scan of `source` delivered."""
    total_count = source.delivered_rows + source.dropped_rows
    reporter.log_info(f"Selected {source.delivered_rows:,} of {total_count:,} rows.")


def open_filtered_source(
    data: Any,
    schema: Schema,
    feature_ids: Collection[int] | None,
    open_rows: SourceOpener,
    context: ExecutionContext,
    *,
    with_targets: bool,
) -> Source:
    """Return the rows of `data` that `where` selects, under `schema`. It may name any column of `data`."""
    text = str(context.settings.selection.where)
    visible = schema if with_targets else replace(schema, label=None, weight=None, group=None)
    known = {visible.label, visible.weight, visible.group, visible.offset}
    known.update(column.name for column in schema.columns or ())
    names = [name for name in list_names(parse_expression(text, "--where")) if name not in known]
    extended = schema
    if schema.columns is not None and names:
        inferred = _infer_schema(data, schema, names, context)
        extended = replace(
            schema,
            columns=(*schema.columns, *(column for column in inferred.columns or () if column.name in names)),
            text_formats=inferred.text_formats | schema.text_formats,
        )
    visible = replace(visible, columns=extended.columns, input_options=_remove_options(schema, "ignore"))
    row_filter = RowFilter(text, "--where", ColumnIndex(visible))
    if feature_ids is not None:
        feature_ids = {
            *feature_ids,
            *(column.feature_id for column in row_filter.columns if column.role == "feature"),
        }
    return FilteredSource(open_rows(extended, feature_ids), row_filter, schema)


def _remove_options(schema: Schema, *names: str) -> dict[str, Any]:
    return {name: value for name, value in schema.input_options.items() if name not in names}


def _infer_schema(data: Any, schema: Schema, names: list[str], context: ExecutionContext) -> Schema:
    """Return `schema` with the other columns of `data`, which may include `names`."""
    if isinstance(data, Iterator):
        raise InputError(
            f"--where names {names[0]!r}, which is no feature of the model, and a stream cannot be read "
            "twice to find it. Filter the stream itself, or pass a table or files."
        )

    needed = [*names, *(column.name for column in schema.columns or ())]
    needed_names = {*needed, *(parent for name in needed for parent in list_parents(name))}

    def remove_names(ignored: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name in ignored if name not in needed_names)

    options = _remove_options(schema, "exposure") | {
        "ignore": remove_names(schema.input_options.get("ignore", ()))
    }
    base = replace(schema, label=None, weight=None, group=None, offset=None, input_options=options)
    inputs = context.settings.inputs
    inputs = replace(inputs, label=None, weight=None, group=None, ignore=remove_names(inputs.ignore))
    return open_source(data, inputs, with_targets=False, base=base, budget=context.budget).schema
