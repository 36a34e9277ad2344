"""Category names in text cells: surrounding spaces, and the marks of missing values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.data.batch import Strings
from ooc_boost.data.strings import encode_strings, to_indices
from ooc_boost.data.vocabulary import UNKNOWN, Vocabulary
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.sources import arrow
from ooc_boost.sources.cells.missing import trim_cells

# The bytes that can start or end a whitespace character in UTF-8.
_IS_SPACE_START = np.isin(np.arange(256), [*range(33), 0xC2, 0xE1, 0xE2, 0xE3])
_IS_SPACE_END = (np.arange(256) <= 32) | ((np.arange(256) >= 0x80) & (np.arange(256) <= 0xAF))


@dataclass(frozen=True)
class CategoryRules:
    marks: Vocabulary  # of missing values
    trims: bool
    has_whole_floats: Callable[[], bool]  # whether the file writes integers as 7.0; it may read the file
    known: Vocabulary | None  # the names that a model has for the column


def has_short_codes(cells: Any) -> bool:
    """Return whether the distinct `cells` are like country or state codes, among which NA may be one."""
    cells = trim_cells(cells)
    is_code = arrow.match_pattern(cells, "[A-Z][A-Z0-9]{1,2}")
    is_other = ~arrow.match_pattern(cells, "NA|")
    has_two_letters = (arrow.match_pattern(cells, "[A-Z]{2}") & is_other).any()
    return bool(has_two_letters and is_code[is_other].mean() >= 0.9)


def has_only_whole_floats(cells: Any) -> bool:
    """Return whether the distinct `cells` are integers as pandas writes a column with missing values."""
    return bool(arrow.match_pattern(trim_cells(cells), r"-?\d+\.0|").all())


def encode_category_cells(
    cells: Any, rules: CategoryRules, is_text: Callable[[str, Array], Array | bool]
) -> tuple[Array, Strings]:
    """Return the codes and names of the string array `cells`.

    For each mark of a missing value that occurs, `is_text(mark, rows)` tells in which of `rows` it is a name.
    """
    codes, names = arrow.encode_categories(cells)
    cleaned = names
    may_have_spaces, may_have_whole_floats = _inspect_names(
        names.offsets, names.data, _IS_SPACE_START, _IS_SPACE_END
    )
    if rules.trims and may_have_spaces:
        cleaned = arrow.to_strings(trim_cells(arrow.from_strings(cleaned).view(pa.large_string())))
    if may_have_whole_floats and rules.has_whole_floats():
        cleaned = arrow.strip_zero_decimals(cleaned)
    if rules.known is not None and cleaned is not names:
        is_known = arrow.from_numpy((rules.known.lookup_codes(names) != UNKNOWN).view(np.uint8)).cast(
            pa.bool_()
        )
        cleaned = arrow.to_strings(
            arrow.compute("if_else", is_known, *map(arrow.from_strings, (names, cleaned)))
        )
    marks = np.flatnonzero(rules.marks.lookup_codes(cleaned) != UNKNOWN).tolist()
    for code in marks:
        rows = np.flatnonzero(codes == code)
        codes[rows] = np.where(is_text(cleaned[code].decode(), rows), code, np.nan)
    if cleaned is names and not marks:
        return codes, names
    return encode_strings(cleaned.offsets, cleaned.data, to_indices(codes))


@kernel
def _inspect_names(
    offsets: Array, data: Array, is_space_start: Array, is_space_end: Array
) -> tuple[bool, bool]:
    """Return whether any name may start or end with whitespace, and whether any may end with .0
    once trimmed.
    """
    has_spaces = has_zero_decimal = False
    for index in range(len(offsets) - 1):
        start, stop = offsets[index], offsets[index + 1]
        if start < stop:
            has_spaces |= is_space_start[data[start]] | is_space_end[data[stop - 1]]
            while stop - start > 2 and is_space_end[data[stop - 1]]:
                stop -= 1
            has_zero_decimal |= stop - start > 2 and data[stop - 2] == ord(".") and data[stop - 1] == ord("0")
    return has_spaces, has_zero_decimal
