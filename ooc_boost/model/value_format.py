"""Feature values as text, with dates and times in ISO 8601."""

import math
from datetime import datetime, timedelta

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT

SECONDS_PER_DAY = 86_400
_EPOCH = datetime(1970, 1, 1)


def format_value(value: float, kind: str = "number") -> str:
    """Format a value of a column of `kind`. Dates are in days, and timestamps (UTC) and times in seconds.

    A value outside the calendar's range is formatted as a number.
    """
    is_time = kind == "time" and 0 <= value < SECONDS_PER_DAY
    if (kind in ("date", "timestamp") or is_time) and math.isfinite(value):
        try:
            instant = _EPOCH + (timedelta(days=value) if kind == "date" else timedelta(seconds=value))
        except OverflowError:
            pass
        else:
            text = instant.time().isoformat() if is_time else instant.isoformat(" ")
            return text.removesuffix(" 00:00:00") if kind == "date" else text
    is_float32 = abs(value) < FLOAT32_EXACT_LIMIT and float(np.float32(value)) == value
    return str(np.float32(value) if is_float32 else value).removesuffix(".0")
