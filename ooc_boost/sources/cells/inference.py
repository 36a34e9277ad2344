"""The one place that decides how a column of text cells is read, and that converts it accordingly.

A column's format is the one under which all its cells are valid. If there are several, the options decide,
then the other columns of the file, then the format of training. Otherwise the column is ambiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.data.schema import TextFormat
from ooc_boost.params import InputOptions
from ooc_boost.sources import arrow
from ooc_boost.sources.cells.dates import DATE_LIKE, MAYBE_DATE, DateCells, get_date_order, parse_with_format
from ooc_boost.sources.cells.errors import CellError
from ooc_boost.sources.cells.missing import (
    EXTRA_VALUE_MARKS,
    get_value_marks,
    replace_marks_with_null,
    trim_cells,
)
from ooc_boost.sources.cells.numbers import BOOLEAN, MAYBE_NUMBER, NUMBER_LIKE, NumberCells

_PROBED_CELLS = 16
_NUMERIC_KINDS = ("number", "boolean", "duration")


@dataclass(frozen=True)
class TextColumn:
    kind: str  # a `Column.kind`, or "boolean"
    format: TextFormat


def get_explicit_decimal(options: InputOptions) -> str | None:
    if options.thousands in (".", ","):
        return "," if options.thousands == "." else "."
    return "," if options.decimal == "," else None


def infer_column(
    cells: Any, kind: str | None, default: TextFormat, options: InputOptions
) -> TextColumn | None:
    """Infer the format of the distinct `cells`, and their kind if `kind` is None. None if all are missing.

    `default` resolves ambiguity. Raises `CellError` for a cell that does not fit the rest of the column.
    """
    trimmed = trim_cells(cells)
    distinct = replace_marks_with_null(trimmed, get_value_marks(options.na_values)).drop_null()
    if len(distinct) == 0:
        return None
    column = _infer_from_values(distinct, kind, default, options)
    if column.kind == "category":
        return column
    if len(distinct) == len(trimmed):
        return column
    marks = trimmed.filter(arrow.compute("is_in", trimmed, value_set=_to_array(EXTRA_VALUE_MARKS, trimmed)))
    return replace(column, format=replace(column.format, na_marks=tuple(sorted({*marks.to_pylist()}))))


def _infer_from_values(
    cells: Any, kind: str | None, default: TextFormat, options: InputOptions
) -> TextColumn:
    date_format = options.date_format or default.date_format
    is_custom = date_format and not get_date_order(date_format) and kind not in (*_NUMERIC_KINDS, "time")
    if date_format and is_custom and not parse_with_format(cells, date_format).null_count:
        has_time = any(directive in date_format for directive in ("%H", "%I", "%T", "%R"))
        return TextColumn(kind or ("timestamp" if has_time else "date"), TextFormat(date_format=date_format))
    explicit_decimal = get_explicit_decimal(options)
    is_plain = kind in (None, *_NUMERIC_KINDS) and cast_to_float(cells) is not None
    if is_plain and "," not in (explicit_decimal, default.decimal):
        has_point = arrow.to_booleans(arrow.compute("match_substring", cells, pattern=".")).any()
        return TextColumn(kind or "number", TextFormat(decimal="." if has_point else None))
    kind = kind or ("number" if is_plain else infer_kind(cells))
    if kind == "category":
        return TextColumn(kind, TextFormat())
    if kind in _NUMERIC_KINDS:
        numbers = NumberCells(cells)
        text_format = numbers.infer_format(explicit_decimal, default.decimal)
        if text_format.unit and default.unit not in ("", text_format.unit):
            text_format = replace(text_format, unit=default.unit)
        numbers.convert(text_format)
        return TextColumn(kind, text_format)
    dates = DateCells(cells, is_time=kind == "time")
    text_format = dates.infer_format(get_date_order(options.date_format), default.date_order)
    dates.convert(text_format)
    return TextColumn(dates.kind, text_format)


def infer_kind(cells: Any) -> str:
    """Return the kind of all the distinct `cells`, or of at least half: the others are then errors."""
    if arrow.match_pattern(cells, BOOLEAN).all():
        return "boolean"
    has_digit = arrow.match_pattern(cells, r"(?s).*\d.*")
    if not has_digit.any():
        return "category"
    # The first cells rule most kinds out, in less time than Arrow takes to compile their patterns.
    first_cells = cells[:_PROBED_CELLS].to_pylist()
    if all(map(MAYBE_NUMBER.fullmatch, first_cells)) and NumberCells(cells).is_number.all():
        return "number"
    if all(map(MAYBE_DATE.search, first_cells)) and DateCells(cells).is_matched.all():
        return "date"
    if ":" in first_cells[0] and DateCells(cells, is_time=True).is_matched.all():
        return "time"
    if 2 * arrow.match_pattern(cells, DATE_LIKE).sum() >= len(cells):
        return "date"
    is_hashed = arrow.match_pattern(cells, r"[0-9a-f]{6,}").all()  # Some hashes are all digits by chance.
    is_numeric = 2 * arrow.match_pattern(cells, NUMBER_LIKE).sum() >= len(cells)
    return "number" if is_numeric and not is_hashed else "category"


def convert_column(cells: Any, column: TextColumn, na_values: Sequence[str]) -> Any:
    """Return an Arrow array of `column.kind`, which is not "category". Raises `CellError`."""
    cells = replace_marks_with_null(trim_cells(cells), get_value_marks(na_values))
    text_format = column.format
    is_plain = column.kind in _NUMERIC_KINDS and text_format.decimal != "," and not text_format.unit
    if is_plain and (values := cast_to_float(cells)) is not None:
        return values
    encoded = cells.dictionary_encode()
    distinct = encoded.dictionary
    if len(distinct) == 0:
        return pa.nulls(len(cells))
    if column.kind in _NUMERIC_KINDS:
        return arrow.from_numpy(NumberCells(distinct).convert(text_format)).take(encoded.indices)
    microseconds = np.zeros(len(distinct), np.int64)
    is_pending = np.ones(len(distinct), np.bool_)
    if text_format.date_format:
        instants = parse_with_format(distinct, text_format.date_format)
        microseconds[:] = arrow.get_value_buffer(instants, np.int64)
        is_pending = ~arrow.get_validity(instants)
    if is_pending.any():
        pending = distinct.take(arrow.from_numpy(np.flatnonzero(is_pending)))
        microseconds[is_pending] = DateCells(pending, is_time=column.kind == "time").convert(text_format)
    data_type = pa.time64("us") if column.kind == "time" else pa.timestamp("us")
    return arrow.from_numpy(microseconds).view(data_type).take(encoded.indices)


def find_cell(cells: Any, error: CellError) -> int:
    """Return the index of the first of `cells` that `error` is about."""
    trimmed = trim_cells(cells)
    return int(
        arrow.to_booleans(
            arrow.compute("is_in", trimmed, value_set=_to_array([error.cell], trimmed))
        ).argmax()
    )


def describe_format(text_format: TextFormat) -> str:
    """Return a phrase for each way in which `text_format` is not plain, or an empty string."""
    unit = "percentages, divided by 100" if text_format.unit == "%" else f"amounts in {text_format.unit}"
    phrases = [
        text_format.unit and unit,
        text_format.decimal == "," and "decimal commas",
        text_format.has_thousands and "thousands separators",
        text_format.date_order and f"{text_format.date_order} dates",
        text_format.date_format and f"dates as {text_format.date_format}",
        text_format.na_marks and f"{' and '.join(map(repr, text_format.na_marks))} for missing values",
    ]
    return ", ".join(phrase for phrase in phrases if isinstance(phrase, str) and phrase)


def cast_to_float(cells: Any) -> Any:
    try:
        cells[:_PROBED_CELLS].cast(pa.float64())  # A failing cast formats an error for each invalid cell.
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _to_array(texts: Sequence[str], like: Any) -> Any:
    return arrow.from_texts(texts).cast(like.type)
