"""Tables behind the Arrow stream interface: pyarrow, pandas, Polars, DuckDB and others."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from ooc_boost.data.schema import Column, Schema
from ooc_boost.errors import InputError
from ooc_boost.sources import arrow
from ooc_boost.sources.matching import match_column_names
from ooc_boost.sources.memory.scalars import is_sequence
from ooc_boost.sources.parts import ConvertedRows
from ooc_boost.sources.source import ScanOptions
from ooc_boost.sources.table.converter import Converter, SourceColumns
from ooc_boost.sources.table.nesting import EMPTY_LIST, Leaf, find_leaves
from ooc_boost.sources.table.schema_inference import (
    check_names,
    drop_index_columns,
    get_known_names,
    get_target_names,
    is_named,
    resolve_column_options,
    resolve_schema,
)
from ooc_boost.sources.values import get_batch_row_count

_ORIGIN = "The table"
_BATCHES_TO_SAMPLE = 8
_TEXT_BYTES_PER_ENTRY = 16  # of a batch's limit on entries


def _get_unread_roles(
    scan_options: ScanOptions, leaves: Collection[str], given: Collection[str]
) -> Collection[str]:
    """Validation rows need no weights, which training may have had apart from its table."""
    schema = scan_options.schema
    return [*given, "weight"] if schema and schema.weight not in leaves and not scan_options.extend else given


def columns_to_table(columns: dict[Any, Any]) -> Any:
    """Return a dict of lists or arrays as a table. NaN is missing among text too, as in pandas."""
    arrays = {}
    for name, values in columns.items():
        if not is_sequence(values):
            raise InputError(
                f"Column {name!r} is of type {type(values).__name__}, but must be a list or an array."
            )
        try:
            arrays[str(name)] = (
                values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
            )
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise InputError(f"Column {name!r} cannot be read as an Arrow column: {error}") from None
    if len(lengths := set(map(len, arrays.values()))) > 1:
        raise InputError(f"The columns differ in length, from {min(lengths)} to {max(lengths)} values.")
    return pa.table(arrays)


class TableStream:
    def __init__(self, table: Any) -> None:
        try:
            self._reader = pa.RecordBatchReader.from_stream(table)
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise InputError(f"The table cannot be read as Arrow columns: {error}") from None
        check_names(self._reader.schema.names, _ORIGIN)
        self._sampled: list[Any] = []
        is_whole = hasattr(table, "__len__") and not hasattr(table, "fetchall")
        self.shape = (len(table) if is_whole else None, len(self._reader.schema))
        self._leaves: dict[str, Leaf] | None = None
        self._names: list[str] = self._reader.schema.names  # in the data set's spelling

    def resolve_options(self, scan_options: ScanOptions) -> ScanOptions:
        return resolve_column_options(scan_options, {*self._names, *self._get_leaves(scan_options)})

    def resolve_schema(self, scan_options: ScanOptions, given: Collection[str]) -> Schema:
        if scan_options.schema and scan_options.schema.columns is None:
            return scan_options.schema
        leaves = self._get_leaves(scan_options)
        return resolve_schema(leaves, scan_options, _ORIGIN, _get_unread_roles(scan_options, leaves, given))

    def iter_slices(
        self, scan_options: ScanOptions, schema: Schema, given: Collection[str], n_entries: int | None
    ) -> Iterator[tuple[int, Callable[[], ConvertedRows]]]:
        """Yield row counts, each with the task that converts them. `n_entries=None` yields one slice."""
        leaves = self._get_leaves(replace(scan_options, schema=schema))
        given = _get_unread_roles(scan_options, leaves, given)
        if schema.columns is None:
            # The model's features have no names, so columns are matched by index.
            targets = get_target_names(scan_options, given).values()
            schema = replace(schema, columns=tuple(Column(name) for name in leaves if name not in targets))
            scan_options = replace(scan_options, columns=None)
        known = resolve_schema(leaves, replace(scan_options, schema=schema), _ORIGIN, given)
        if scan_options.schema is None:
            used_names = {
                *(column.name for column in known.columns or ()),
                *get_target_names(scan_options).values(),
            }
            new = [
                name
                for name in leaves
                if name not in used_names and not is_named(name, scan_options.options.ignore)
            ]
            if new := [name for name in new if leaves[name].kind != EMPTY_LIST]:
                raise InputError(f"A later batch has a column {new[0]!r} that the first batch lacks.")
        elif known != schema:
            raise InputError("A later batch has columns that the first batch lacks.")
        converter = Converter(
            schema, replace(scan_options, schema=schema, extend=scan_options.is_training), leaves, given
        )
        if n_entries is None:
            batch = arrow.to_single_batch(pa.Table.from_batches(self._iter_batches(), self._reader.schema))
            yield batch.num_rows, partial(converter.convert, self._to_columns(batch))
            return
        n_rows = get_batch_row_count(len(leaves), n_entries)
        variable_columns = [
            index
            for index, (name, data_type) in enumerate(
                zip(self._names, self._reader.schema.types, strict=True)
            )
            if name in converter.roots and not pa.types.is_primitive(data_type)
        ]
        for batch in self._iter_batches():
            for first in range(0, batch.num_rows, n_rows):
                rows = batch.slice(first, n_rows)
                copied = [rows.column(index) for index in variable_columns]
                for start, stop in arrow.split_by_bytes(
                    copied, rows.num_rows, n_rows, _TEXT_BYTES_PER_ENTRY * n_entries
                ):
                    yield stop - start, partial(converter.convert, self._to_columns(rows[start:stop]))

    def _to_columns(self, batch: Any) -> SourceColumns:
        is_renamed = self._names != self._reader.schema.names
        return SourceColumns(batch.num_rows, [batch.rename_columns(self._names) if is_renamed else batch])

    def _iter_batches(self) -> Iterator[Any]:
        while self._sampled:
            yield self._sampled.pop(0)
        yield from self._reader

    def _iter_samples(self, column_index: int) -> Iterator[Any]:
        for number in range(_BATCHES_TO_SAMPLE):
            if number == len(self._sampled):
                if (batch := next(self._reader, None)) is None:
                    return
                self._sampled.append(batch)
            column = self._sampled[number].column(column_index)
            yield from (column.slice(start, 256) for start in range(0, len(column), 256))

    def _get_leaves(self, scan_options: ScanOptions) -> dict[str, Leaf]:
        if self._leaves is None:
            self._leaves = {}
            known = get_known_names(scan_options)
            is_by_name = scan_options.schema is None or scan_options.schema.columns is not None
            renames = match_column_names(self._names, known, _ORIGIN) if is_by_name else {}
            self._names = [renames.get(name, name) for name in self._names]
            for column_index, field in enumerate(self._reader.schema):
                renamed = field.with_name(renames[field.name]) if field.name in renames else field
                self._leaves |= find_leaves(renamed, self._iter_samples(column_index), known)
        return drop_index_columns(self._leaves, arrow.get_index_columns(self._reader.schema), scan_options)
