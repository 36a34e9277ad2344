"""Dates, timestamps and times of day in ISO and regional formats."""

import re
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.data.schema import TextFormat
from ooc_boost.kernels.jit import Array
from ooc_boost.sources import arrow
from ooc_boost.sources.cells.errors import AmbiguousCellError, CellError

DAY_FIRST, MONTH_FIRST = "day-first", "month-first"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    "(?P<month_name>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_WEEKDAY = "(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR = r"(?P<year>(?:1[6-9]|2[01])\d\d)"
_SECONDS = r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d*)?)?"
_MERIDIEM = r"[ \x{202f}]?(?P<meridiem>[ap]m|)"
_TIME = rf"(?P<hour>\d\d?):(?P<minute>\d\d){_SECONDS}{_MERIDIEM}"
_OPTIONAL_TIME = (
    rf"(?:[T ,]+(?P<hour>\d\d?)(?::(?P<minute>\d\d){_SECONDS})?{_MERIDIEM} ?(?:Z|UTC|GMT)?"
    r"(?:(?P<zone_sign>[-+])(?P<zone_hour>\d\d)(?::?(?P<zone_minute>\d\d))?)?)?"
)
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<first_part>\d\d?)[-/](?P<second_part>\d\d?)[-/](?P<year>\d{4}|\d\d)",
    # Points always separate day.month.year. With a short year, one digit would be more like a version.
    r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
    r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
    rf"{_WEEKDAY}(?P<day>\d\d?)(?:st|nd|rd|th)?[-/. ]*{_MONTH}[-/, ]*(?P<year>\d{{4}}|\d\d)",
    rf"{_WEEKDAY}{_MONTH} (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?P<year>\d{{4}})",
)
_MONTH_DATES = (
    rf"{_YEAR}[-/](?P<month>0[1-9]|1[0-2])",
    rf"(?P<month>0?[1-9]|1[0-2])/{_YEAR}",
    rf"{_MONTH}[- ]{_YEAR}",
)
_DATE_PATTERNS = tuple(
    f"(?i){pattern}" for pattern in (*(date + _OPTIONAL_TIME for date in _DATES), *_MONTH_DATES)
)
MAYBE_DATE = re.compile(rf"(?i)^\d+[-/.] ?\d|{'|'.join(_MONTHS)}")  # a superset
# Also matches invalid dates that are too similar to valid ones to be categories.
DATE_LIKE = (
    r"(?i)(?:\d\d?[-/.]\d\d?[-/.](?:\d\d|\d{4})|\d{4}[-/.]\d\d?[-/.]\d\d?"
    rf"|\d\d?[- ](?:{'|'.join(_MONTHS)})[a-z]*[- ]\d{{2,4}}|(?:{'|'.join(_MONTHS)})[a-z]* \d\d?,? \d{{4}})"
    r"(?:[T ,]+\d.*)?"
)
_FIELDS = (
    *("year", "month", "day", "first_part", "second_part", "hour", "minute", "second", "fraction"),
    *("meridiem", "zone_sign", "zone_hour", "zone_minute"),
)
_ABSENT = -1
_FIRST_SHORT_YEAR = 69  # as in POSIX: 69 is 1969, and 68 is 2068


def get_date_order(date_format: str | None) -> str | None:
    """Return the order that a strptime format such as %d/%m/%Y states for all dates of that form."""
    match = re.match(r"%([dm])[-/]%[dm][-/]%[Yy]", date_format or "")
    return match and (DAY_FIRST if match[1] == "d" else MONTH_FIRST)


def parse_with_format(cells: Any, date_format: str) -> Any:
    """Return timestamps in microseconds, with null where a cell does not have the strptime `date_format`."""
    instants = arrow.compute("strptime", cells, format=date_format, unit="us", error_is_null=True)
    # Arrow turns February 30 into a day in early March, and Python rejects it.
    is_invalid = np.zeros(len(cells), np.bool_)
    for index in np.flatnonzero(arrow.to_floats(arrow.compute("day", instants)) <= 3).tolist():
        try:
            datetime.strptime(cells[index].as_py(), date_format)
        except ValueError:
            is_invalid[index] = True
    return arrow.mark_null(instants, is_invalid)


class DateCells:
    """Trimmed cells without nulls, split into the integer fields of a timestamp, or of a time of day."""

    def __init__(self, cells: Any, *, is_time: bool = False) -> None:
        self._cells = cells
        self._noun = "time" if is_time else "date"
        self._fields = {name: np.full(len(cells), _ABSENT, np.int64) for name in _FIELDS}
        self.is_matched = np.zeros(len(cells), np.bool_)
        for pattern in [f"(?i){_TIME}"] if is_time else _DATE_PATTERNS:
            if len(indices := np.flatnonzero(~self.is_matched)):
                self._extract_fields(indices, pattern)

    def _extract_fields(self, indices: Array, pattern: str) -> None:
        texts = arrow.extract_pattern(self._cells.take(arrow.from_numpy(indices)), pattern)
        is_matched = arrow.get_validity(next(iter(texts.values())))
        self.is_matched[indices] = is_matched
        for name, text in texts.items() if is_matched.any() else ():
            values = _convert_field(name, text)
            self._fields[name.removesuffix("_name")][indices] = np.where(np.isnan(values), _ABSENT, values)

    @property
    def kind(self) -> str:
        return "timestamp" if self._noun == "date" and (self._fields["hour"] != _ABSENT).any() else self._noun

    def infer_format(self, explicit_order: str | None, default_order: str | None) -> TextFormat:
        """Cells such as 01/02/2024 are valid in both orders. The arguments then decide."""
        self._check_matched()
        first, second, year = (self._fields[name] for name in ("first_part", "second_part", "year"))
        if not (has_order := first != _ABSENT).any():
            return TextFormat()
        order = DAY_FIRST if (first > 12).any() else MONTH_FIRST if (second > 12).any() else None
        # In 24/10/28, a first part that varies less than the last one is probably the year.
        may_be_year_first = (
            order != MONTH_FIRST
            and 0 < year.min() <= year.max() <= 31
            and len(np.unique(first)) < len(np.unique(year))
        )
        if order := (None if may_be_year_first else order) or explicit_order or default_order:
            return TextFormat(date_order=order)
        raise self._build_ambiguity_error(has_order, may_be_year_first=bool(may_be_year_first))

    def convert(self, text_format: TextFormat) -> Array:
        """Return int64 microseconds since 1970 in UTC, or since midnight."""
        self._check_matched()
        microseconds, is_valid = self._compute_times()
        if self._noun == "date":
            days, is_valid_day = self._compute_days(text_format.date_order)
            microseconds += days * arrow.SECONDS_PER_DAY * 10**6
            is_valid &= is_valid_day
        if not is_valid.all():
            index = int(is_valid.argmin())
            order = f" in {text_format.date_order} order" * bool(self._fields["first_part"][index] != _ABSENT)
            raise CellError(
                self._cells[index].as_py(), f"is not a valid {self._noun}{order}.", may_be_missing=True
            )
        return microseconds

    def _compute_days(self, order: str | None) -> tuple[Array, Array]:
        fields = self._fields
        has_order = fields["first_part"] != _ABSENT
        if order is None and has_order.any():
            raise self._build_ambiguity_error(has_order, may_be_year_first=False)
        day_part, month_part = ("first_part", "second_part")[:: 1 if order == DAY_FIRST else -1]
        month = np.where(has_order, fields[month_part], fields["month"])
        day = np.where(has_order, fields[day_part], np.where(fields["day"] == _ABSENT, 1, fields["day"]))
        year = fields["year"]
        is_short = ~arrow.match_pattern(self._cells, r"\d{4}.*") & (year < 100)
        year = year + is_short * np.where(year < _FIRST_SHORT_YEAR, 2000, 1900)
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
        return days.astype(np.int64), (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)

    def _compute_times(self) -> tuple[Array, Array]:
        fields = {name: np.maximum(values, 0) for name, values in self._fields.items()}
        has_meridiem = self._fields["meridiem"] != _ABSENT
        is_valid = (
            (fields["hour"] < np.where(has_meridiem, 13, 24))
            & (fields["minute"] < 60)
            & (fields["second"] < 60)
        )
        hour = np.where(has_meridiem, fields["hour"] % 12 + 12 * fields["meridiem"], fields["hour"])
        zone_minutes = (60 * fields["zone_hour"] + fields["zone_minute"]) * (1 - 2 * fields["zone_sign"])
        seconds = 60 * (60 * hour + fields["minute"] - zone_minutes) + fields["second"]
        return seconds * 10**6 + fields["fraction"], is_valid

    def _check_matched(self) -> None:
        if not self.is_matched.all():
            hint = " If the column has another format, name it with --date-format." * (self._noun == "date")
            cause = f"is not a {self._noun}, in a column of {self._noun}s.{hint}"
            raise CellError(self._cells[int(self.is_matched.argmin())].as_py(), cause, may_be_missing=True)

    def _build_ambiguity_error(self, has_order: Array, *, may_be_year_first: bool) -> AmbiguousCellError:
        index = int(has_order.argmax())
        cell = self._cells[index].as_py()
        separator = "/" if "/" in cell else "-"
        year = "%y" if self._fields["year"][index] < 100 else "%Y"
        orders = [("%d", "%m", year), ("%m", "%d", year), *[(year, "%m", "%d")] * may_be_year_first]
        flags = " or ".join(f"--date-format '{separator.join(order)}'" for order in orders)
        return AmbiguousCellError(cell, f"is ambiguous in the order of its parts. Pass {flags}.", self.kind)


def _convert_field(name: str, text: Any) -> Array:
    """Return the field's values as floats, with NaN where it is absent."""
    choices = {"month_name": _MONTHS, "meridiem": ("am", "pm"), "zone_sign": ("+", "-")}.get(name)
    if choices is not None:
        prefixes = arrow.compute("ascii_lower", arrow.compute("utf8_slice_codeunits", text, start=0, stop=3))
        indices = arrow.compute("index_in", prefixes, value_set=arrow.from_texts(choices).cast(text.type))
        return arrow.to_floats(indices) + (name == "month_name")
    text = arrow.mark_null(text, arrow.to_floats(arrow.compute("binary_length", text)) == 0)
    if name == "fraction":
        text = arrow.compute("ascii_rpad", text, width=6, padding="0")
    return arrow.to_floats(text.cast(pa.int64()))
