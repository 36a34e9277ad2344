"""The marks of a missing value in text files."""

from collections.abc import Sequence
from typing import Any

from ooc_boost.sources import arrow

_TEXT_MARKS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "NaT", r"\N")
# These can be category names, so they are marks only among numbers, dates and times.
EXTRA_VALUE_MARKS = (
    *("None", "na", "Null", "NAN", "n.a.", "N.A.", "?", "."),
    *("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NULL!", "#NAME?"),
)


def get_text_marks(na_values: Sequence[str]) -> tuple[str, ...]:
    """Return the marks for a column of categories. An empty string in `na_values` turns the defaults off."""
    return tuple(na_values) if "" in na_values else (*_TEXT_MARKS, *na_values)


def get_value_marks(na_values: Sequence[str]) -> tuple[str, ...]:
    """Return the marks for a column of numbers, dates or times."""
    return (*_TEXT_MARKS, *EXTRA_VALUE_MARKS, *na_values)


def trim_cells(cells: Any) -> Any:
    return arrow.compute("utf8_trim_whitespace", cells)


def replace_marks_with_null(cells: Any, marks: Sequence[str]) -> Any:
    """Return `cells` with null in place of each of `marks`."""
    is_mark = arrow.compute("is_in", cells, value_set=arrow.from_texts(marks).cast(cells.type))
    return arrow.mark_null(cells, arrow.to_booleans(is_mark))
