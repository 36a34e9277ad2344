"""Numbers as spreadsheets format them: 1,234.5, 1 234,5, $5, 5%, (5) and 5-."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.data.schema import TextFormat
from ooc_boost.kernels.jit import Array
from ooc_boost.sources import arrow
from ooc_boost.sources.cells.errors import AmbiguousCellError, CellError

BOOLEAN = r"(?i)true|false"
_SPACE = r"[ \x{a0}\x{202f}\x{2009}]"
_MINUS = r"\-\x{2212}\x{2013}"
_CURRENCY = r"\p{Sc}|[A-Z]{1,2}\$|USD|EUR|GBP|CHF"
_GROUP_MARK = r"['\x{2019} \x{a0}\x{202f}\x{2009}]"
_NUMBER = (
    rf"(?P<sign>[+({_MINUS}]?){_SPACE}*(?P<prefix>{_CURRENCY}|){_SPACE}*(?P<inner_sign>[({_MINUS}]?)"
    rf"(?P<digits>[.,]?\d(?:(?:[\d.,]|{_GROUP_MARK})*[\d.,])?|(?i:inf|infinity|nan))"
    rf"(?P<exponent>(?:[eE][-+]?\d+)?)(?P<inner_end>\)?){_SPACE}*(?P<suffix>%|{_CURRENCY}|)(?P<end>[-)]?)"
)
# A superset of the numbers, without dates and times.
MAYBE_NUMBER = re.compile(r"(?is)(?!.*\d[-/:]\d)[^a-df-z]*|.*(?:\$|usd|eur|gbp|chf|inf|nan|true|false).*")
_ACCOUNTING_ZERO = rf"^(?:({_CURRENCY}){_SPACE}*-|-{_SPACE}*({_CURRENCY}))$"
# Also matches invalid numbers that are too similar to valid ones to be categories: 1,2,3, <5, '007, $11M.
NUMBER_LIKE = (
    rf"[+({_MINUS}'=\"<>~]*(?:{_CURRENCY})?{_SPACE}*[{_MINUS}]?"
    rf"(?:\d(?:[\d,_]|{_GROUP_MARK})*(?:\.\d*)?|\d{{1,3}}(?:\.\d{{3}})+(?:,\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?"
    rf"{_SPACE}*(?:%|{_CURRENCY})?[-)\"]?"
    rf"|-?(?:{_CURRENCY}){_SPACE}*\d[\d.,]*{_SPACE}*(?i:[kmbt]|bn|mn|[bm]illion)"
    rf"|-?\d[\d.,]*{_SPACE}*(?i:[kmb]|bn|mio\.?){_SPACE}*(?:{_CURRENCY})|-?\d+\.\d+[kKMB]"
)
_OTHER_MARK = {".": ",", ",": "."}
_POINT_CURRENCIES = ("$", "£", "USD", "GBP")  # Before the digits, they imply a decimal point.


def get_digit_pattern(decimal: str) -> str:
    """Return the pattern of an unsigned number with this decimal mark. India's groups of two are valid."""
    mark, separator = f"[{decimal}]", f"(?:[{_OTHER_MARK[decimal]}]|{_GROUP_MARK})"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{separator}\d{{3}})+"
    whole += r"|[1-9]\d?(?:,\d\d)+,\d{3}" if decimal == "." else ""
    return rf"(?:{whole})(?:{mark}\d*)?|{mark}\d+|(?i:inf|infinity|nan)"


class NumberCells:
    """Trimmed cells without nulls, split into sign, digits and unit."""

    def __init__(self, cells: Any) -> None:
        self._cells = cells
        text = arrow.replace_pattern(cells, "(?i)^true$", "1")
        text = arrow.replace_pattern(text, "(?i)^false$", "0")
        self._fields = arrow.extract_pattern(arrow.replace_pattern(text, _ACCOUNTING_ZERO, r"\1\20"), _NUMBER)
        signs = self._join_fields("sign", "inner_sign", "inner_end", "end")
        self._is_negative = arrow.match_pattern(signs, rf"[{_MINUS}]|\(\)")
        is_signed_once = self._is_negative | arrow.match_pattern(signs, r"\+?")
        self._units = self._join_fields("prefix", "suffix")
        digits = self._fields["digits"]
        # For each decimal mark, the cells that are valid with it.
        self._is_valid = {
            mark: is_signed_once & arrow.match_pattern(digits, get_digit_pattern(mark))
            for mark in _OTHER_MARK
        }
        self._has_mark = {mark: arrow.match_pattern(digits, f".*[{mark}].*") for mark in _OTHER_MARK}
        self.is_number: Array = self._is_valid["."] | self._is_valid[","]

    def find_decimal_marks(self) -> set[str]:
        """Return each decimal mark that is the only valid one for some cell."""
        return {
            mark
            for mark, other in _OTHER_MARK.items()
            if (self._is_valid[mark] & ~self._is_valid[other]).any()
        }

    def infer_format(self, explicit_decimal: str | None, default_decimal: str | None) -> TextFormat:
        """Cells such as 1,234 are valid with both marks. Their currency or the arguments then decide."""
        self._check(self.is_number, "is not a number, in a column of numbers.", may_be_missing=True)
        unit = next(filter(None, self._units.unique().to_pylist()), "")
        marks = self.find_decimal_marks()
        if len(marks) > 1:
            self._check(self._is_valid["."], "has a decimal comma, and other cells have a decimal point.")
        decimal = next(iter(marks), explicit_decimal)
        if decimal is None and self._has_mark[","].any():
            decimal = "." if self._fields["prefix"][0].as_py() in _POINT_CURRENCIES else default_decimal
            if decimal is None:
                raise self._build_ambiguity_error(self._has_mark[","])
        has_marks = (self._has_mark["."] | self._has_mark[","]).any()
        decimal = (decimal or default_decimal or ".") if has_marks else None
        is_grouped = decimal is not None and self._has_mark[_OTHER_MARK[decimal]].any()
        is_grouped |= arrow.match_pattern(self._fields["digits"], f".*{_GROUP_MARK}.*").any()
        return TextFormat(decimal=decimal, has_thousands=bool(is_grouped), unit=unit)

    def convert(self, text_format: TextFormat) -> Array:
        """Return float64 values. Percentages are divided by 100."""
        self._check(self.is_number, "is not a number, in a column of numbers.", may_be_missing=True)
        decimal = text_format.decimal or "."
        is_ambiguous = self._is_valid[","] & self._is_valid["."] & self._has_mark[","]
        if text_format.decimal is None and is_ambiguous.any():
            raise self._build_ambiguity_error(is_ambiguous)
        hint = " If the file has decimal commas, pass --decimal ','." if text_format.decimal is None else ""
        self._check(self._is_valid[decimal], f"is not a number with the decimal mark {decimal!r}.{hint}")
        digits = arrow.replace_pattern(self._fields["digits"], f"[{_OTHER_MARK[decimal]}]|{_GROUP_MARK}", "")
        text = arrow.join_texts(arrow.replace_pattern(digits, ",", "."), self._fields["exponent"])
        values: Array = arrow.to_floats(text.cast(pa.float64())) * np.where(self._is_negative, -1, 1)
        # An amount may omit its currency, but 5 among percentages can be 5% or 500%.
        may_lack_unit = (values == 0) | (text_format.unit != "%")
        is_expected = arrow.match_pattern(self._units, rf"\Q{text_format.unit}\E")
        is_expected |= may_lack_unit & arrow.match_pattern(self._units, "")
        expected = f"is in {text_format.unit!r}" if text_format.unit else "starts with plain numbers"
        self._check(is_expected, f"has another unit than its column, which {expected}.")
        return values / 100 if text_format.unit == "%" else values

    def _join_fields(self, *names: str) -> Any:
        return arrow.join_texts(*(self._fields[name] for name in names))

    def _check(self, is_valid: Array, cause: str, *, may_be_missing: bool = False) -> None:
        if not is_valid.all():
            raise CellError(self._cells[int(is_valid.argmin())].as_py(), cause, may_be_missing=may_be_missing)

    def _build_ambiguity_error(self, is_ambiguous: Array) -> AmbiguousCellError:
        cause = (
            "is ambiguous. If the comma separates thousands, pass --thousands ','; otherwise --decimal ','."
        )
        return AmbiguousCellError(self._cells[int(is_ambiguous.argmax())].as_py(), cause, "number")
