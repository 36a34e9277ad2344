"""Converting text to numbers: quoted dates, times and durations, and categories that are numbers."""

import re
from datetime import UTC, datetime, time, timedelta

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.selection.operations import Numbers, Text

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DURATION = re.compile(r"(-?\d+(?:\.\d+)?) ?([a-z]+?)s?", re.IGNORECASE)
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86_400),
    **dict.fromkeys(("w", "week"), 604_800),
}
_EXAMPLES = {"timestamp": "'2025-02-10' or '2025-02-10 08:30'", "time": "'08:30'", "duration": "'90 min'"}


def parse_seconds(text: str, kind: str) -> float:
    """Return the timestamp, time or duration `text` as ingest stores it. Raises ValueError."""
    if re.search(r"\.\d{6}0*[1-9]", text):
        raise ValueError(f"{text!r} has nanoseconds, and a store keeps times to the microsecond.")
    try:
        if kind == "duration":
            match = _DURATION.fullmatch(text.strip())
            number, unit = match.groups() if match else ("", "")
            return float(number) * _SECONDS_PER_UNIT[unit.lower()]
        if kind == "time":
            moment = datetime.combine(_EPOCH, time.fromisoformat(text))
        else:  # A year or a month stands for its first day.
            suffix = "-01-01"[len(text) - 4 :] if re.fullmatch(r"\d{4}(-\d\d)?", text) else ""
            moment = datetime.fromisoformat(text + suffix)
    except ValueError, KeyError:
        raise ValueError(f"{text!r} is not a {kind}. Write one as {_EXAMPLES[kind]}.") from None
    whole, fraction = divmod(moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH, timedelta(seconds=1))
    return whole + fraction.microseconds / 10**6


def convert_names(text: Text) -> Numbers:
    """Return the categories of a column that held numbers or booleans. Raises ValueError for other names."""
    names = text.names.tolist()
    values: Array = np.empty(len(names))
    for index, name in enumerate(names):
        try:
            values[index] = name.lower() == b"true" if name.lower() in (b"true", b"false") else float(name)
        except ValueError:
            shown = name[:40].decode(errors="replace")
            raise ValueError(f"it holds text such as {shown!r}. Compare it with quoted text.") from None
    return Numbers(text.map_names(values, np.nan))
