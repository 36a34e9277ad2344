"""Notes and rows of totals at the end of a CSV file."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ooc_boost.sources.cells.missing import get_value_marks
from ooc_boost.sources.csv.layout import decode_rows, is_value
from ooc_boost.sources.csv.tokenizer import Records

TAIL_LINES = 32  # The footer and the rows that it is compared with must be among them.
_COMPARED_ROWS = 8
_MAX_SUMMED_COLUMNS = 4
_TOTALS_LABEL = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|totale)( general| général)?\s*:?")

# Takes column indices and a count of records to leave out at the end; returns each column's sum and mean.
type SumColumns = Callable[[list[int], int], list[tuple[float, float]]]


@dataclass(frozen=True)
class Footer:
    record_count: int = 0  # blank lines included
    note_count: int = 0
    has_totals: bool = False
    ambiguous_label: str | None = None  # of a last row that is like totals, but does not hold the sums


def estimate_number(cell: str) -> float:
    """Return the value of a number in any common format, or NaN.

    A mark before three digits may be misread.
    """
    if not is_value(cell):
        return math.nan
    text = re.sub(r"[^\d.,eE+/:-]", "", cell)
    has_decimal_comma = bool(re.search(r",(\d\d?|\d{4,})$|\..*,|^-?0,|\..*\.", text))
    try:
        return float(text.replace(".", "").replace(",", ".") if has_decimal_comma else text.replace(",", ""))
    except ValueError:
        return math.nan


def is_ordinary_row(cells: Sequence[str], width: int) -> bool:
    """Return whether `cells` cannot be a note or a row of totals."""
    return len(cells) == width and all(cells) and not any(map(_TOTALS_LABEL.fullmatch, cells[:3]))


def find_footer(records: Records, width: int, *, is_terminated: bool, sum_columns: SumColumns) -> Footer:
    """`records` are the last of a file with `width` columns. `is_terminated` tells if its last line ends."""
    indices: list[int] = np.flatnonzero(~records.is_empty).tolist()
    end = int(np.flatnonzero(~records.is_blank).max(initial=-1)) + 1
    if not indices or width == 1:
        return Footer(len(records) - end)
    if is_ordinary_row(decode_rows(records.get_rows(indices[-1], indices[-1] + 1))[0], width):
        return Footer(len(records) - end)
    rows = decode_rows(records.get_rows(0, indices[-1] + 1))
    note_count = 0
    while len(indices) > 1 and _is_note(records, rows, indices, width, is_terminated):
        indices.pop()
        note_count += 1
        end = indices[-1] + 1
    previous = [rows[index] for index in indices[-1 - _COMPARED_ROWS : -1] if len(rows[index]) == width]
    last_row = rows[indices[-1]]
    if not previous or len(last_row) > width:
        return Footer(len(records) - end, note_count)
    label = next((cell for cell in last_row[:3] if _TOTALS_LABEL.fullmatch(cell)), None)
    has_totals = _has_totals(
        last_row, previous, label, lambda columns: sum_columns(columns, len(records) - indices[-1])
    )
    if has_totals:
        return Footer(len(records) - indices[-2] - 1, note_count, has_totals=True)
    return Footer(len(records) - end, note_count, ambiguous_label=label if has_totals is None else None)


def _is_note(
    records: Records, rows: list[list[str]], indices: list[int], width: int, is_terminated: bool
) -> bool:
    """Return whether the record at `indices[-1]` is a line of text, and not a sparse or truncated row."""
    index = indices[-1]
    row = rows[index]
    if records.is_comment[index] and len(row) != width:
        return True
    if any(row[1:]) or is_value(row[0]) or row[0] in get_value_marks(()):
        return False
    first_cells = [rows[other][0] for other in indices[:-1] if any(rows[other][1:])]
    follows_gap = bool(records.is_empty[index - 1]) and bool(np.all(np.diff(indices[-4:-1]) == 1))
    is_prose = " " in row[0] and (
        (len(row) < width and is_terminated) or row[0].partition(" ")[0].endswith(":")
    )
    return is_prose or (" " in row[0] and (follows_gap or _has_only_values(first_cells)))


def _has_only_values(cells: Iterable[str]) -> bool:
    present = [cell for cell in cells if cell not in get_value_marks(())]
    return bool(present) and all(map(is_value, present))


def _has_totals(
    row: list[str],
    previous: Sequence[list[str]],
    label: str | None,
    sum_columns: Callable[[list[int]], list[tuple[float, float]]],
) -> bool | None:
    """Return whether `row` holds totals, or None if that is ambiguous."""
    if label is not None:
        cells_above = [other[row.index(label)] for other in previous]
        if _has_only_values(cells_above):
            return True
        if label in cells_above:
            return False
    totals = {
        column: value for column, cell in enumerate(row) if (value := estimate_number(cell)) == value != 0
    }
    magnitudes = {column: np.abs([estimate_number(other[column]) for other in previous]) for column in totals}
    large = [column for column in totals if abs(totals[column]) > np.nanmax([0, *magnitudes[column]])]
    if label is None:
        # Without a label, the row must hold the exact sums of several columns.
        is_candidate = all(is_value(cell) for cell in row if cell) and len(previous) > 2
        if not is_candidate or len(totals) < 2 or 2 * len(large) < len(totals):
            return False
    columns = sorted(totals, key=lambda column: column not in large)[:_MAX_SUMMED_COLUMNS]
    is_sum = [
        any(
            math.isclose(totals[column], actual, rel_tol=1e-3 if label else 1e-6)
            for actual in results[: 2 if label else 1]
        )
        for column, results in zip(columns, sum_columns(columns), strict=True)
    ]
    if label is None:
        return all(is_sum)
    if 2 * sum(is_sum) >= len(is_sum) > 0:
        return True
    return None if len(previous) > 2 and 2 * len(large) >= max(len(totals), 1) else False
