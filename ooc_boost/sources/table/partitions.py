"""Partition keys as columns: Hive's directories named KEY=VALUE, and the values in a Delta table's log."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.data.schema import TextFormat
from ooc_boost.errors import InputError
from ooc_boost.sources import arrow
from ooc_boost.sources.cells.errors import CellError
from ooc_boost.sources.cells.inference import TextColumn, convert_column, infer_column
from ooc_boost.sources.cells.missing import get_text_marks, replace_marks_with_null, trim_cells
from ooc_boost.sources.input_files import InputFile
from ooc_boost.sources.matching import match_column_names
from ooc_boost.sources.source import ScanOptions
from ooc_boost.sources.table.nesting import Leaf, get_kind
from ooc_boost.sources.table.schema_inference import get_known_names, get_named_columns

_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


class PartitionKeys:
    """The keys below the user's argument, those that differ between files, and those that options name."""

    def __init__(self, files: Sequence[InputFile], scan_options: ScanOptions) -> None:
        self._scan_options = scan_options
        schema = scan_options.earlier_schema
        self._saved_formats = schema.text_formats if schema else {}
        # Writers spell a null key out, so NA is a name there, such as Namibia's.
        marks = get_text_marks(scan_options.options.na_values)
        self._marks = [_NULL_KEY, *(mark for mark in marks if mark != "NA" or scan_options.is_text_version_1)]
        named = get_named_columns(scan_options)
        partitions = [file.partition() for file in files]
        keys = dict.fromkeys(key for partition in partitions for key in partition)
        self._renames = match_column_names(keys, named, "The partition keys") if keys else {}
        selected = {key for file in files for key in file.partition(below_argument=True)}
        self._cells: dict[str, Any] = {}
        self._columns: dict[tuple[str, str], TextColumn] = {}
        for key in keys:
            texts = sorted({partition[key] for partition in partitions if key in partition})
            name = self._renames.get(key, key)
            if key in selected or name in named or len(texts) > 1:
                self._cells[name] = self._to_cells(texts)
        self._leaves = {name: Leaf(name, self._infer_kind(name)) for name in self._cells}

    def add_leaves(self, leaves: dict[str, Leaf]) -> dict[str, Leaf]:
        """Return the flat columns of the files, `leaves`, followed by the keys."""
        return leaves | {name: leaf for name, leaf in self._leaves.items() if name not in leaves}

    def get_keys(self, file: InputFile) -> dict[str, str]:
        texts = {self._renames.get(key, key): text for key, text in file.partition().items()}
        return {name: text for name, text in texts.items() if name in self._cells}

    def repeat_key(self, name: str, text: str, kind: str, row_count: int) -> tuple[Any, Any]:
        """Return `row_count` copies of the key's value as `kind`, and of its text."""
        value = cell = self._to_cells([text])
        if kind != "category":
            try:
                if (name, kind) not in self._columns:
                    self._columns[name, kind] = self._infer(name, kind) or TextColumn(kind, TextFormat())
                value = convert_column(cell, self._columns[name, kind], self._scan_options.options.na_values)
            except CellError as error:
                raise InputError(f"The partition key {name!r}: {error}") from None
        return _repeat_value(value, row_count), _repeat_value(cell, row_count)

    def _to_cells(self, texts: Sequence[str]) -> Any:
        return replace_marks_with_null(trim_cells(arrow.from_texts(texts)), self._marks).cast(pa.string())

    def _infer(self, name: str, kind: str | None) -> TextColumn | None:
        default = replace(self._saved_formats.get(name, TextFormat()), unit="")
        return infer_column(self._cells[name].drop_null().unique(), kind, default, self._scan_options.options)

    def _infer_kind(self, name: str) -> str | None:
        """All values are known, so a key is text unless each has a distinct value of one other kind."""
        cells = self._cells[name].drop_null()
        try:
            column = self._infer(name, None)
        except CellError:
            return "category"
        if column is None or column.kind == "category":
            return "category" if len(cells) else None
        values = convert_column(cells, column, self._scan_options.options.na_values).drop_null()
        has_leading_zeros = column.kind == "number" and arrow.match_pattern(cells, r"0\d.*").any()
        return "category" if has_leading_zeros and len(values.unique()) < len(values) else column.kind


class TablePartitionKeys:
    """The keys of Delta tables, which have the types and the positions of the tables' schemas."""

    def __init__(self, files: Sequence[InputFile], scan_options: ScanOptions) -> None:
        table_files = {file.table_file.table: file.table_file for file in files if file.table_file}
        types = {
            field.name: field.type for file in table_files.values() for field in file.partition_values.schema
        }
        known_names = get_known_names(scan_options)
        names = dict.fromkeys(name for table in table_files for name in table.column_names.values())
        self._renames = match_column_names(names, known_names, "The table")
        self._positions = {self._renames.get(name, name): index for index, name in enumerate(names)}
        self._kinds = {self._renames.get(name, name): get_kind(type_) for name, type_ in types.items()}

    def add_leaves(self, leaves: dict[str, Leaf]) -> dict[str, Leaf]:
        """Return `leaves` and the keys in the order of the schema, without the columns that were dropped."""
        leaves = leaves | {name: Leaf(name, kind) for name, kind in self._kinds.items()}
        items = [item for item in leaves.items() if item[1].root in self._positions]
        return dict(sorted(items, key=lambda item: self._positions[item[1].root]))

    def get_keys(self, file: InputFile) -> dict[str, Any]:
        assert file.table_file is not None
        values = file.table_file.partition_values
        return {self._renames.get(name, name): values[name] for name in values.schema.names}

    def repeat_key(self, name: str, value: Any, kind: str, row_count: int) -> tuple[Any, Any]:
        """Return `row_count` copies of `value`, an array of one item, for conversion and for output."""
        repeated = _repeat_value(value, row_count)
        return repeated, repeated


def _repeat_value(value: Any, row_count: int) -> Any:
    return value.take(arrow.from_numpy(np.zeros(row_count, np.int8)))
