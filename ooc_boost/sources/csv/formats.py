"""Finding the kind and format of CSV columns, from the first rows that decide them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from ooc_boost.data.schema import TextFormat
from ooc_boost.errors import InputError
from ooc_boost.params import InputOptions
from ooc_boost.sources.cells.categories import has_only_whole_floats, has_short_codes
from ooc_boost.sources.cells.errors import AmbiguousCellError, CellError
from ooc_boost.sources.cells.inference import TextColumn, find_cell, infer_column
from ooc_boost.sources.cells.missing import get_text_marks, replace_marks_with_null, trim_cells
from ooc_boost.sources.csv.file import SAMPLE_BYTES, CsvFile
from ooc_boost.sources.parts import RowError
from ooc_boost.sources.report import format_flags

FEW_VALUES = 4
_MAX_LISTED_CELLS = 100


@dataclass(frozen=True)
class InvalidCell:
    file: CsvFile
    row: int
    column: str
    error: CellError


class InvalidCellsError(InputError):
    """Cells that cannot be read, at most one for each column. The source formats the message."""

    def __init__(self, cell_errors: Iterable[InvalidCell]) -> None:
        super().__init__()
        self.cell_errors = sorted(cell_errors, key=lambda cell_error: cell_error.row)


def describe_invalid_cells(
    cell_errors: Sequence[InvalidCell], format_hint: Callable[[list[str]], str]
) -> str:
    """Return the message for `cell_errors`, to follow the location of the first."""
    lines = [str(cell_errors[0].error)]
    lines += [
        f"Also in column {cell_error.column!r}: {cell_error.error}"
        for cell_error in cell_errors[1:_MAX_LISTED_CELLS]
    ]
    if len(cell_errors) > _MAX_LISTED_CELLS:
        lines.append(f"{len(cell_errors) - _MAX_LISTED_CELLS:,} more columns have such cells.")
    marks = [
        *dict.fromkeys(
            cell_error.error.cell
            for cell_error in cell_errors
            if cell_error.error.may_be_missing and len(cell_error.error.cell) <= 40
        )
    ]
    hints = [f"If that stands for a missing value, pass {format_flags('na-values', marks)}." * bool(marks)]
    if len(cell_errors) > 1 and all(
        cell_error.row == 0 and cell_error.error.may_be_missing for cell_error in cell_errors
    ):
        hints.insert(0, "If this line is a second header row, such as units, delete it.")
    hints.append(format_hint([cell_error.column for cell_error in cell_errors]))
    return ("\n" if len(cell_errors) > 1 else " ").join(filter(None, [*lines, " ".join(filter(None, hints))]))


@dataclass
class ScanResult:
    columns: dict[str, TextColumn] = field(default_factory=dict)  # without those that have no value
    tentative_categories: set[str] = field(default_factory=set)  # inferred as categorical from few values
    short_codes: set[str] = field(default_factory=set)  # in which NA may be a name
    whole_floats: set[str] = field(default_factory=set)  # categories that are all like 7.0


def get_default_format(file: CsvFile, saved: TextFormat | None) -> TextFormat:
    """Return the format that resolves ambiguous cells: that of training, with the file's own decimal mark."""
    marks = file.decimal_marks
    default = saved or TextFormat()
    return replace(default, decimal=next(iter(marks))) if len(marks) == 1 else default


def scan_columns(
    files: Iterable[CsvFile],
    kinds: Mapping[str, str | None],
    defaults: Mapping[str, TextFormat],
    options: InputOptions,
    resolve: Callable[[str], TextFormat] | None = None,
) -> ScanResult:
    """Infer the columns in `kinds`, where None is an unknown kind. Raises `InvalidCellsError`.

    Rows are read until each column has had a value that is not ambiguous. `defaults` are the formats of
    training. `resolve` gives the format that other files show, for a column that stays ambiguous.
    """
    result, pending = ScanResult(), dict(kinds)
    cell_errors: dict[str, InvalidCell] = {}
    samples: dict[str, Any] = {}  # of the ambiguous columns
    for file in files:
        first_row = 0
        chunks = file.read_chunks(SAMPLE_BYTES)
        while (names := [name for name in file.names if name in pending]) and (chunk := next(chunks, None)):
            try:
                batch = file.parse_chunk(chunk.text, dict.fromkeys(names, pa.string())).batch
            except RowError as error:
                raise InputError(
                    error.format_at(f"{file.path}, line {file.find_line(first_row + error.row)}")
                ) from None
            for name, cells in zip(names, batch.columns, strict=True):
                default = get_default_format(file, defaults.get(name))
                # The ambiguous cells are inferred again with the new ones, until a cell rules out one format.
                distinct = (pa.concat_arrays([samples[name], cells]) if name in samples else cells).unique()
                try:
                    if not _infer_into(result, name, distinct, pending[name], default, options):
                        continue
                    cell_errors.pop(name, None)
                except CellError as error:
                    is_ambiguous = isinstance(error, AmbiguousCellError)
                    if not (is_ambiguous and name in cell_errors):
                        cell_errors[name] = InvalidCell(
                            file, first_row + find_cell(cells, error), name, error
                        )
                    if is_ambiguous:
                        samples.setdefault(name, distinct)
                        continue
                del pending[name]
            first_row += batch.num_rows
    for name in samples.keys() & pending.keys():
        default = _get_common_format(result.columns.values())
        try:
            _infer_into(result, name, samples[name], pending[name], default, options)
        except CellError:
            if resolve is None:
                continue
            _infer_into(result, name, samples[name], pending[name], resolve(name), options)
        del cell_errors[name]
    if cell_errors:
        raise InvalidCellsError(cell_errors.values())
    return result


def _infer_into(
    result: ScanResult, name: str, cells: Any, kind: str | None, default: TextFormat, options: InputOptions
) -> bool:
    """Add the column to `result` and return True, unless the distinct `cells` are all missing."""
    column = None if kind == "category" else infer_column(cells, kind, default, options)
    if kind == "category" or (column and column.kind == "category"):
        names = replace_marks_with_null(trim_cells(cells), get_text_marks(options.na_values)).drop_null()
        column = column or (TextColumn("category", TextFormat()) if len(names) else None)
        if column and has_short_codes(names):
            result.short_codes.add(name)
        if column and has_only_whole_floats(names):
            result.whole_floats.add(name)
        if column and kind is None and len(cells) <= FEW_VALUES:
            result.tentative_categories.add(name)
    if column is not None:
        result.columns[name] = column
    return column is not None


def _get_common_format(columns: Iterable[TextColumn]) -> TextFormat:
    """Return the date order that all of `columns` with one agree on."""
    orders = Counter(column.format.date_order for column in columns if column.format.date_order)
    return TextFormat(date_order=next(iter(orders)) if len(orders) == 1 else None)
