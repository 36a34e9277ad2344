"""CSV and TSV files. Each worker parses one chunk of whole records with Arrow."""

import threading
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.data.batch import Strings
from ooc_boost.data.schema import TextFormat
from ooc_boost.data.vocabulary import UNKNOWN, Vocabulary
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.sources import arrow
from ooc_boost.sources.cells.categories import CategoryRules, encode_category_cells
from ooc_boost.sources.cells.errors import CellError
from ooc_boost.sources.cells.inference import (
    TextColumn,
    cast_to_float,
    convert_column,
    describe_format,
    find_cell,
    get_explicit_decimal,
    infer_kind,
)
from ooc_boost.sources.cells.missing import get_text_marks, get_value_marks, replace_marks_with_null
from ooc_boost.sources.csv.file import CsvFile, ParsedChunk
from ooc_boost.sources.csv.formats import (
    FEW_VALUES,
    InvalidCell,
    InvalidCellsError,
    ScanResult,
    describe_invalid_cells,
    get_default_format,
    scan_columns,
)
from ooc_boost.sources.csv.layout import is_value
from ooc_boost.sources.input_files import InputFile
from ooc_boost.sources.parts import ConvertedRows, RowError
from ooc_boost.sources.report import Event, EventCounts, format_flags
from ooc_boost.sources.source import FileRange, ReadTask, ScanContext, ScanOptions
from ooc_boost.sources.table.converter import SourceColumns
from ooc_boost.sources.table.nesting import Leaf
from ooc_boost.sources.table.schema_inference import drop_index_columns, get_target_names
from ooc_boost.sources.table.source import TableSource
from ooc_boost.sources.text import Chunk, count_lines, estimate_decoder_bytes, estimate_text_size, plan_chunks

_BYTES_PER_TEXT_BYTE = 16  # the text, Arrow's cells and columns, and the batch, where cells are "1,"
_ARROW_TYPES = {
    "category": pa.string(),
    "number": pa.float64(),
    "duration": pa.float64(),
    "date": pa.timestamp("us"),
    "timestamp": pa.timestamp("us"),
    "time": pa.time64("us"),
}
_AMBIGUOUS_NA = (
    "can be a code like the column's others, or a missing value. Pass --na-values '' to read it as a name, "
    "or --na-values NA to read it as missing."
)


@dataclass
class _FileState:
    """How one file's columns are read. Workers add the formats of columns that Arrow fails to convert."""

    input_file: InputFile
    file: CsvFile
    kinds: dict[str, str]
    decimal: str = "."  # for Arrow
    formats: dict[str, TextColumn] = field(default_factory=dict)
    text_columns: set[str] = field(default_factory=set)  # not categories, but read as text and converted here
    format_messages: EventCounts = field(default_factory=Counter)
    whole_floats: dict[str, bool] = field(default_factory=dict)  # by categorical column
    lock: threading.Lock = field(default_factory=threading.Lock)


class CsvSource(TableSource):
    def __init__(self, input_files: list[InputFile], scan_options: ScanOptions) -> None:
        super().__init__(input_files, scan_options)
        self._files = {file: CsvFile(file, scan_options) for file in input_files}
        shared: dict[tuple[str, ...], list[str]] = {}
        for file, csv_file in self._files.items():
            renames = self._register_file(file, csv_file.names)
            names = [renames.get(name, name) for name in csv_file.names]
            csv_file.names = shared.setdefault(tuple(names), names)
        self._check_headers()
        leaves = {name: Leaf(name, None) for names in shared for name in names}
        # pandas and R save a frame's index under an empty name, and a trailing delimiter makes one too.
        unnamed = {"Unnamed: 0", *(name for names in shared for name in _get_trailing_unnamed(names))}
        leaves = drop_index_columns(leaves, unnamed, scan_options)
        self._set_schema(leaves)  # refuses wrong names before any row is read
        self._scan = self._scan_training_columns(leaves)
        self._set_schema(
            leaves | {name: Leaf(name, column.kind) for name, column in self._scan.columns.items()}
        )
        formats = {
            name: column.format
            for name, column in self._scan.columns.items()
            if describe_format(column.format)
        }
        self.schema = replace(self.schema, text_formats=self.schema.text_formats | formats)
        self._converter.keep_types = dict.fromkeys(scan_options.keep, pa.string())
        self._marks = Vocabulary(
            Strings.from_iterable(mark.encode() for mark in get_text_marks(scan_options.options.na_values))
        )
        self._decoder_bytes = max(estimate_decoder_bytes(file.path) for file in input_files)
        self.min_memory = (16 << 20) + self._decoder_bytes + self._estimate_base_memory()

    def _check_headers(self) -> None:
        """Raise InputError for a file without a header among files that have one."""
        files = [file for file in self._first_files.values() if self._files[file].names]
        for file in files if len(files) > 1 else ():
            names = self._file_columns[file]
            shared = {
                name for other in files if other is not file for name in names & self._file_columns[other]
            }
            has_values = any(map(is_value, names - shared))
            is_suspect = has_values or (
                file is not files[0] and not any(map(is_value, self._file_columns[files[0]]))
            )
            if is_suspect and not shared - {"Unnamed: 0"}:
                raise InputError(
                    f"{file.path} has no column name in common with the other files: its first line "
                    "starts with "
                    f"{self._files[file].layout.names[0][:60]!r}. Add the header if it lacks one."
                )

    def _scan_training_columns(self, leaves: Collection[str]) -> ScanResult:
        """Infer each new column, and the rules of the categories that are learned from."""
        scan_options = self._scan_options
        if not scan_options.is_training:
            return ScanResult()
        old_count = len(scan_options.known_columns)
        kinds: dict[str, str | None] = {
            column.name: "category" if column.categorical else None
            for index, column in enumerate(self.schema.columns or ())
            if column.categorical or index >= old_count
        }
        for role, name in get_target_names(scan_options).items():
            if role == "group" or (role == "label" and self.schema.label_kind == "text"):
                kinds[name] = "category"
            elif scan_options.schema is None:
                kinds[name] = None if role == "label" else "number"
        kinds = {name: kind for name, kind in kinds.items() if name in leaves}
        return self._scan_files(self._files.values(), kinds)

    def _scan_files(
        self, files: Iterable[CsvFile], kinds: Mapping[str, str | None], *, may_use_others: bool = False
    ) -> ScanResult:
        def resolve(name: str) -> TextFormat:
            return self._scan_files(self._files.values(), {name: kinds[name]}).columns[name].format

        try:
            formats, options = self.schema.text_formats, self._scan_options.options
            return scan_columns(files, kinds, formats, options, resolve if may_use_others else None)
        except InvalidCellsError as error:
            first = error.cell_errors[0]
            row_error = RowError(
                first.row, describe_invalid_cells(error.cell_errors, self._format_hint), first.column
            )
            raise InputError(
                row_error.format_at(f"{first.file.path}, line {first.file.find_line(first.row)}")
            ) from None

    @property
    def estimated_rows(self) -> int:
        if not self._input_files:
            return 0
        file = max(self._input_files, key=lambda file: file.size)
        head, n_bytes = estimate_text_size(file, self._scan_options.options.encoding)
        return count_lines(head) * n_bytes * self.total_bytes // max(len(head) * file.size, 1)

    def _create_tasks(self, scan_context: ScanContext) -> tuple[Generator[ReadTask], int]:
        text_bytes = (scan_context.memory - self._decoder_bytes) // _BYTES_PER_TEXT_BYTE
        max_in_flight, *sizes = plan_chunks(text_bytes, scan_context.workers.n_threads)
        return self._iter_chunk_tasks(scan_context.first_file, *sizes), max_in_flight

    def _iter_chunk_tasks(self, first_file: int, chunk_bytes: int, longest_line: int) -> Generator[ReadTask]:
        for index, input_file in islice(enumerate(self._input_files), first_file, None):
            state = self._open_file(input_file)
            # Columns that a file lacks are allocated in its batches too.
            present_fraction = min(1.0, len(state.file.names) / max(self._converter.n_features, 1))
            for chunk in state.file.read_chunks(
                max(min(1024, chunk_bytes), int(chunk_bytes * present_fraction)), longest_line
            ):
                yield FileRange(index, chunk.bytes_done), partial(self._read, chunk, state)
            self._counts.update(state.file.count_skipped_lines())

    def _open_file(self, input_file: InputFile) -> _FileState:
        """Infer the file's formats at once if Arrow could convert a cell to another value than they give."""
        file, options = self._files[input_file], self._scan_options.options
        kinds = {name: self._converter.kinds[name] for name in file.names if name in self._converter.kinds}
        state = _FileState(input_file, file, kinds)
        saved = self.schema.text_formats.values()
        has_commas = "," in (
            get_explicit_decimal(options),
            *(text_format.decimal for text_format in saved),
            *file.decimal_marks,
        )
        if (
            has_commas
            or options.date_format
            or any(text_format.date_format or text_format.unit for text_format in saved)
        ):
            self._add_formats(state, [name for name, kind in kinds.items() if kind != "category"])
            decimals = {column.format.decimal for column in state.formats.values()}
            state.decimal = "," if "," in decimals else "."
            state.text_columns = {
                name
                for name, column in state.formats.items()
                if column.format.unit
                or column.format.date_format
                or column.format.decimal not in (None, state.decimal)
            }
        return state

    def _add_formats(self, state: _FileState, names: Iterable[str]) -> None:
        with state.lock:
            if kinds := {name: state.kinds[name] for name in names if name not in state.formats}:
                columns = self._scan_files([state.file], kinds, may_use_others=True).columns
                for name, kind in kinds.items():
                    column = columns.get(name, TextColumn(kind, TextFormat()))
                    if description := describe_format(column.format):
                        state.format_messages[Event.MESSAGE, f"Column {name!r} has {description}."] = 1
                    if kind == "number" and column.format.decimal is None:  # For cells below the sample.
                        default = get_default_format(state.file, self.schema.text_formats.get(name))
                        decimal = get_explicit_decimal(self._scan_options.options) or default.decimal
                        column = replace(column, format=replace(column.format, decimal=decimal))
                    state.formats[name] = column

    def _read(self, chunk: Chunk, state: _FileState) -> ConvertedRows:
        file = state.file
        types = {name: _ARROW_TYPES[kind] for name, kind in state.kinds.items()} or {
            file.names[0]: pa.string()
        }
        types |= dict.fromkeys(state.text_columns.copy(), pa.string())
        parsed = file.parse_chunk(chunk.text, types, state.decimal)
        columns = self._convert_cells(parsed, state)
        if keep := self._scan_options.keep:
            names = [name for name in file.names if name in keep] or file.names[:1]
            verbatim = file.parse_rows(parsed.text, dict.fromkeys(names, pa.string()))
            columns = replace(columns, verbatim=[verbatim])
        part = self._convert(columns, state.input_file)
        with state.lock:
            return replace(part, counts=part.counts + parsed.counts + state.format_messages)

    def _convert_cells(self, parsed: ParsedChunk, state: _FileState) -> SourceColumns:
        """Encode the categories, and convert the other columns that Arrow has left as strings."""
        batch = parsed.batch
        strings = {
            name: batch.column(index)
            for index, (name, data_type) in enumerate(
                zip(batch.schema.names, batch.schema.types, strict=True)
            )
            if pa.types.is_string(data_type) and name in state.kinds
        }
        if not strings:
            return SourceColumns(batch.num_rows, [batch])
        values = self._cast_plain_numbers(strings, state)
        self._add_formats(
            state, (name for name in strings if name not in values and state.kinds[name] != "category")
        )
        categories, cell_errors = {}, []
        for name, cells in strings.items():
            try:
                if state.kinds[name] == "category":
                    categories[name] = self._encode_categories(parsed, state, name, cells)
                elif name not in values:
                    state.text_columns.add(name)
                    values[name] = convert_column(
                        cells, self._get_format(state, name, cells), self._scan_options.options.na_values
                    )
            except CellError as error:
                cell_errors.append(InvalidCell(state.file, find_cell(cells, error), name, error))
        if cell_errors:
            cell_errors.sort(key=lambda cell_error: cell_error.row)
            raise RowError(
                cell_errors[0].row,
                describe_invalid_cells(cell_errors, self._format_hint),
                cell_errors[0].column,
            )
        batches = [batch.select([name for name in batch.schema.names if name not in strings])]
        batches += [pa.RecordBatch.from_arrays(list(values.values()), list(values))] if values else []
        return SourceColumns(batch.num_rows, batches, categories=categories)

    def _cast_plain_numbers(self, strings: Mapping[str, Any], state: _FileState) -> dict[str, Any]:
        """Return the columns that are strings only because Arrow failed on another one."""
        values = {}
        for name, cells in strings.items() if state.decimal == "." else ():
            if state.kinds[name] == "number" and name not in state.text_columns:
                numbers = cast_to_float(
                    replace_marks_with_null(cells, get_value_marks(self._scan_options.options.na_values))
                )
                if numbers is not None:
                    values[name] = numbers
        return values

    def _get_format(self, state: _FileState, name: str, cells: Any) -> TextColumn:
        column = state.formats[name]
        if column.format.decimal == "," != state.decimal:
            # Arrow may have read 1.234 in an earlier chunk with a decimal point.
            cell = cells[int(arrow.match_pattern(cells, ".*,.*").argmax())].as_py().strip()
            raise CellError(cell, "has a decimal comma, unlike the top of the file. Pass --decimal ','.")
        return column

    def _encode_categories(
        self, parsed: ParsedChunk, state: _FileState, name: str, cells: Any
    ) -> tuple[Array, Strings]:
        scan_options, file = self._scan_options, state.file
        layout = file.layout
        known = self.matcher.vocabularies.get(name) if self.matcher else None

        def is_text(mark: str, rows: Array) -> Array | bool:
            if not mark or mark in scan_options.options.na_values:
                return False
            if known is not None and known.lookup_codes(Strings.from_iterable([mark.encode()]))[0] == UNKNOWN:
                return False
            if scan_options.is_training and scan_options.is_text_version_1:
                return False
            is_quoted = np.zeros(len(rows), np.bool_)
            if layout.dialect.quote and mark.join([layout.dialect.quote] * 2).encode() in parsed.text:
                column = file.parse_rows(parsed.text, {name: pa.string()}, bare_nulls=(mark,)).column(0)
                is_quoted = (
                    arrow.get_validity(column)[rows] & arrow.match_pattern(cells, rf"\Q{mark}\E")[rows]
                )
            if layout.quotes_text or is_quoted.all():  # Its writer leaves only missing values unquoted.
                return is_quoted
            if mark == "NA" and name in self._scan.short_codes:
                raise CellError(mark, _AMBIGUOUS_NA)
            return is_quoted | (known is not None)

        if name in self._scan.tentative_categories:
            _reject_numbers(cells, name)
        rules = CategoryRules(
            marks=self._marks,
            trims=layout.is_padded or not scan_options.is_text_version_1,
            has_whole_floats=partial(self._has_whole_floats, state, name),
            known=known,
        )
        return encode_category_cells(cells, rules, is_text)

    def _has_whole_floats(self, state: _FileState, name: str) -> bool:
        """pandas writes 7.0 only in those files in which a column of integers has a missing value."""
        if not self._scan_options.is_training:
            return False
        with state.lock:
            if name not in state.whole_floats:
                state.whole_floats[name] = (
                    name in self._scan_files([state.file], {name: "category"}).whole_floats
                )
            return state.whole_floats[name]

    def _format_location(self, file: int, row: int) -> str:
        input_file = self._input_files[file]
        return f"{input_file.path}, line {self._files[input_file].find_line(row)}"


def _get_trailing_unnamed(names: tuple[str, ...]) -> tuple[str, ...]:
    """Spreadsheets save the empty columns of their used range."""
    named_count = max(
        (index + 1 for index, name in enumerate(names) if not name.startswith("Unnamed: ")), default=0
    )
    return names[named_count:]


def _reject_numbers(cells: Any, name: str) -> None:
    distinct = cells.unique()
    if len(distinct) > 4 * FEW_VALUES and infer_kind(distinct) == "number":
        raise RowError(
            int(arrow.match_pattern(cells, r".*\d.*").argmax()),
            "the column starts with text and goes on with numbers. Name the text that stands for a missing "
            f"value with --na-values, or pass {format_flags('categorical', [name])}.",
            name,
        )
