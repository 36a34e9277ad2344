"""Python values as feature values, with the results of a table's conversion.

Text in a column of numbers or dates is read as a CSV cell. The common forms are converted here, and all
others by the code that reads tables, which imports Arrow.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
lazy import pyarrow as pa

from ooc_boost.data.schema import TextFormat
from ooc_boost.sources.cells.errors import CellError
lazy from ooc_boost.sources import arrow
lazy from ooc_boost.sources.cells.inference import TextColumn, convert_column

_SECONDS_PER_DAY = 86_400
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_TIME = r"(?:[01]\d|2[0-3]):\d\d(?::\d\d(?:\.\d+)?)?"
_ISO_TIME = re.compile(_TIME, re.ASCII)
_ISO_TIMESTAMP = re.compile(rf"\d{{4}}-\d\d-\d\d(?:[T ]{_TIME}(?:Z|[-+]\d\d:?\d\d)?)?", re.ASCII)


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, NaT or pandas' NA."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def is_sequence(value: Any) -> bool:
    """Return whether `value` is a list, an array or a column of any library."""
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | dict)


def convert_number(value: Any, kind: str, text_format: TextFormat, na_values: Sequence[str]) -> float:
    """Return `value` in the unit of the `Column.kind` `kind`, or NaN. Raises `ValueError`."""
    if isinstance(value, str) and kind != "duration":
        return _parse_text(value, kind, text_format, na_values)
    if not is_sequence(value) and is_missing(value):
        return math.nan
    if kind == "number":
        if not isinstance(value, np.timedelta64) and isinstance(value, Real | Decimal | np.bool_):
            with suppress(OverflowError):
                return float(value)
    elif (seconds := _convert_to_seconds(value, kind)) is not None:
        return seconds / _SECONDS_PER_DAY if kind == "date" else seconds
    raise ValueError(f"it holds {_describe_value(value)}, but must hold {kind}s as in training.")


def _describe_value(value: Any) -> str:
    return f"the {type(value).__name__} {value!s:.60}"


def _convert_to_seconds(value: Any, kind: str) -> float | None:
    """Return the seconds since 1970 in UTC, since midnight, or of a duration; None for another type."""
    if kind in ("date", "timestamp"):
        if isinstance(value, datetime):
            value -= _EPOCH if value.utcoffset() is None else _UTC_EPOCH
        elif isinstance(value, date):
            value -= _EPOCH.date()
        elif isinstance(value, np.datetime64):
            value = value - np.datetime64(0, "s")
        else:
            return None
    elif kind == "time":
        if not isinstance(value, time):
            return None
        value = datetime.combine(_EPOCH, value, tzinfo=None) - _EPOCH
    # As in `arrow.to_floats`, the whole seconds and the fraction are converted separately.
    if isinstance(value, np.timedelta64):
        whole, fraction = divmod(value, np.timedelta64(1, "s"))
        return int(whole) + float(fraction / np.timedelta64(1, "s"))
    if isinstance(value, timedelta):
        nanoseconds: int = 1000 * value.microseconds + getattr(value, "nanoseconds", 0)
        return value.days * _SECONDS_PER_DAY + value.seconds + nanoseconds / 10**9
    return None


def _parse_text(text: str, kind: str, text_format: TextFormat, na_values: Sequence[str]) -> float:
    if not text or text in na_values:
        return math.nan
    with suppress(ValueError):  # `convert_column` reports an invalid date.
        if kind == "number":
            if text_format.decimal != "," and not text_format.unit and _PLAIN_NUMBER.fullmatch(text):
                return float(text)
        elif not text_format.date_format and (_ISO_TIME if kind == "time" else _ISO_TIMESTAMP).fullmatch(
            text
        ):
            value = (time if kind == "time" else datetime).fromisoformat(text)
            return convert_number(value, kind, text_format, na_values)
    try:
        array = convert_column(arrow.from_texts([text]), TextColumn(kind, text_format), na_values)
    except CellError as error:
        raise ValueError(str(error)) from None
    number = math.nan if array.null_count else float(arrow.to_floats(array)[0])
    return number / _SECONDS_PER_DAY if kind == "date" else number


def convert_category(value: Any) -> bytes | None:
    """Return the category name of `value`, or None if it is missing. Raises `ValueError`."""
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        return value
    if not is_sequence(value) and not isinstance(value, dict):
        if is_missing(value):
            return None
        if isinstance(value, bool | np.bool_):
            return b"true" if value else b"false"
        if isinstance(value, int | np.integer):
            return b"%d" % int(value)
        if isinstance(value, float):
            if value.is_integer() and abs(value) < 2.0**63:
                return b"%d" % int(value)
            if 1e-4 <= abs(value) < 1e10:  # Arrow writes other exponents than Python does.
                return repr(float(value)).encode()
        if type(value).__name__ == "Interval":  # a bin of `pandas.cut`
            return str(value).encode()
        with suppress(pa.ArrowException):
            return arrow.encode_categories(pa.array([value]))[1][0]
    raise ValueError(f"it holds {_describe_value(value)}, but must hold categories as in training.")
