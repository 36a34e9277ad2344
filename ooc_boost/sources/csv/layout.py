"""Detecting a CSV file's dialect, the lines above its header, and its column names."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.fileio.locations import Location
from ooc_boost.params import InputOptions
from ooc_boost.sources.csv.tokenizer import Dialect, Records, normalize_text
from ooc_boost.sources.table.schema_inference import check_column_count, check_names
from ooc_boost.sources.text import MAX_LINE_BYTES, TextFile, count_lines
from ooc_boost.sources.values import MAX_COLUMNS

NOT_UTF8 = "the text is not UTF-8. Name the file's encoding, as in --encoding cp1252."
_DELIMITERS = ",\t;|"
_HEAD_BYTES = 1 << 16
_HEAD_LINES = 64  # The header must be among them.
_MIN_LINES = 8
_MAX_HEAD_BYTES = 1 << 20  # Once a line is complete, no more is read to reach _MIN_LINES.
_LINE_END = re.compile(rb"\r\n?|\n")
_SEPARATOR_HINT = re.compile(rb'\s*"?sep=([,\t;|])"?[,\t;|]*(?:\r\n?|\n)')  # Excel's
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_VALUE = re.compile(r"[-+(]?[^\w\s]?\s?\d[\d\s.,:/'+eET-]*\W{0,2}")  # a formatted number, date or time


@dataclass(frozen=True)
class CsvLayout:
    dialect: Dialect
    names: list[str]  # empty if the file has no header and no rows
    header: bytes = b""  # in the standard dialect, without its line end
    lines_above: int = 0  # before the first row
    bytes_above: int = 0
    skipped_lines: int = 0  # titles and comments above the header
    is_padded: bool = False  # by a space after each delimiter
    quotes_text: bool = False  # Every name is quoted, so its writer quotes all text.


def is_value(cell: str) -> bool:
    """Return whether `cell` looks like a number, date or time, as opposed to a name."""
    return len(cell) < 64 and bool(_VALUE.fullmatch(cell))


def decode_rows(rows: list[list[bytes]]) -> list[list[str]]:
    return [[cell.decode(errors="replace").strip() for cell in row] for row in rows]


def read_layout(path: Location, options: InputOptions) -> CsvLayout:
    head = _read_head(path, options)
    start = _find_line_end(head, options.skip_lines)
    delimiter = _get_explicit_delimiter(options)
    if hint := _SEPARATOR_HINT.match(head, start):
        delimiter, start = delimiter or hint[1].decode(), hint.end()
    start += len(re.match(rb"(?:[ \t]*(?:\r\n?|\n))*", head[start:])[0])  # type: ignore[index]
    first_line = count_lines(head[:start])
    sample = head[start : start + _find_line_end(head[start:], _HEAD_LINES)]
    dialect = _detect_dialect(sample, head[start:], delimiter, options)
    text = normalize_text(sample, dialect)
    if len(records := Records(text, dialect.standard)) == 0:  # A quoted name spans many lines.
        records = Records(text := normalize_text(head[start:], dialect), dialect.standard)
    if records.is_empty.all():
        if (len(records) and records.ends[-1] == len(text)) or not text:
            return CsvLayout(dialect, [])
        raise InputError(
            f"{path}, line {first_line + 1}: the header never ends. Check the file's quotes and line ends."
        )
    check_column_count(int(records.cell_counts.max()), str(path))
    index = _find_header(records, has_header=not options.no_header)
    location = f"{path}, line {first_line + count_lines(text[: records.starts[index]]) + 1}"
    header = bytes(records.get_record(index)).rstrip(b"\r\n")
    names = _read_names(records, index, options, location)
    check_names(names, str(path))
    lines_above = first_line + count_lines(
        text[: (records.starts if options.no_header else records.ends)[index]]
    )
    quoted_names = rb'\s*(?:"[^"]*"[^"\w]*)+'
    return CsvLayout(
        dialect,
        names,
        header=b"" if options.no_header or all(map(is_value, names)) else header,
        lines_above=lines_above,
        bytes_above=_find_line_end(head, lines_above),
        skipped_lines=int(np.count_nonzero(~records.is_empty[:index])),
        is_padded=_is_padded(head[_find_line_end(head, lines_above - (not options.no_header)) :], dialect),
        quotes_text=not options.no_header and bool(re.fullmatch(quoted_names, header)),
    )


def _read_head(path: Location, options: InputOptions) -> bytearray:
    """Return whole lines from the top of the file."""
    with TextFile(path, options.encoding) as file:
        head = file.read(_HEAD_BYTES)
        file.reject_binary(head)
        while (line_count := count_lines(head) - options.skip_lines) < _MIN_LINES:
            if line_count > 1 and len(head) >= _MAX_HEAD_BYTES:
                break
            if line_count <= 0 and len(head) > _MAX_HEAD_BYTES and b'"' not in head:
                last_line = head[head.rfind(b"\n") + 1 :]
                if (count := max(map(last_line.count, _DELIMITERS.encode()))) > MAX_COLUMNS:
                    check_column_count(count + 1, str(path), is_lower_bound=True)
            if len(head) > MAX_LINE_BYTES:
                if line_count > 0:
                    break
                raise InputError(
                    f"{path}: the header never ends within the limit of {MAX_LINE_BYTES >> 20} MiB for a "
                    "line. Check the file's format and line ends."
                )
            size = len(head)
            if len(head := file.read(min(size, _MAX_HEAD_BYTES), head)) == size:
                return head if head.endswith((b"\n", b"\r")) else head + b"\n"
        if not file.read(1) and not head.endswith((b"\n", b"\r")):
            return head + b"\n"
    return head[: head.rfind(b"\n") + 1 or head.rfind(b"\r") + 1]


def _find_line_end(text: bytearray, line_count: int) -> int:
    """Return the length of the first `line_count` lines."""
    return max((line.end() for line in islice(_LINE_END.finditer(text), line_count)), default=0)


def _get_explicit_delimiter(options: InputOptions) -> str | None:
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(options.delimiter or "", options.delimiter)
    if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n\0'):
        raise InputError(
            f"--delimiter cannot be {delimiter!r}: it must be one ASCII character, tab or space."
        )
    return delimiter or ("\t" if options.format == "tsv" else None)


def _detect_dialect(
    sample: bytearray, head: bytearray, delimiter: str | None, options: InputOptions
) -> Dialect:
    quote = None if options.quote == "none" else options.quote or '"'
    base = Dialect(",", quote, None if options.escape == quote else options.escape)
    dialect = replace(base, delimiter=delimiter or _detect_delimiter(sample, base, options))
    if quote is None or not dialect.has_quotes(head):
        return dialect
    if re.search(re.escape(dialect.delimiter.encode()) + rb" +" + re.escape(quote.encode()), head):
        padded = replace(dialect, skips_spaces=True)
        dialect = padded if _is_padded(sample, dialect) or not _is_consistent(head, dialect) else dialect
    candidates = [dialect]
    if options.escape is None and b"\\" + quote.encode() in head:
        candidates.append(replace(dialect, escape="\\"))
    if options.quote is None and options.escape is None and dialect.delimiter not in ",; ":
        candidates.append(Dialect(dialect.delimiter, None))
    if len(candidates) == 1:
        return dialect
    return next((candidate for candidate in candidates if _is_consistent(head, candidate)), dialect)


def _is_padded(text: bytearray, dialect: Dialect) -> bool:
    line, delimiter = text[: _find_line_end(text, 1)], dialect.delimiter.encode()
    return line.count(delimiter) == line.count(delimiter + b" ") > 0


def _get_width(records: Records) -> tuple[int, float]:
    """Return the most frequent cell count among records with values, and the fraction that have it."""
    has_values = ~records.is_empty & ~records.is_comment
    counts = records.cell_counts[has_values if has_values.sum() > 1 else ~records.is_empty].tolist()
    # Lines of one cell are titles if any two lines agree on more.
    frequencies = Counter(counts)
    width = max(
        frequencies, key=lambda count: (count > 1 < frequencies[count], frequencies[count], count), default=1
    )
    return width, frequencies[width] / max(len(counts), 1)


def _is_consistent(text: bytearray, dialect: Dialect) -> bool:
    """Return whether `dialect` reads `text` as rows of one width, after any titles and before any notes."""
    records = Records(normalize_text(text, dialect), dialect.standard)
    width, _ = _get_width(records)
    counts = records.cell_counts[~records.is_empty & ~records.is_comment]
    rows = np.flatnonzero(counts == width)
    is_even = len(rows) > 0 and rows[-1] - rows[0] == len(rows) - 1
    is_closed = len(records) > 0 and count_lines(records.text[records.ends[-1] :]) < _HEAD_LINES
    is_closed &= len(text) > _HEAD_BYTES // 2 or (len(records) > 0 and records.ends[-1] == len(records.text))
    return (
        bool(is_even and is_closed)
        and records.find_malformed() is None
        and records.find_merged(width) is None
    )


def _detect_delimiter(sample: bytearray, base: Dialect, options: InputOptions) -> str:
    """Return the delimiter that gives most lines the same width.

    Commas lose ties, because names and numbers contain them.
    """
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter.encode() in sample]
    if (
        len(candidates) == 1
        and len({line.count(candidates[0].encode()) for line in sample.splitlines()}) == 1
    ):
        return candidates[0]

    def score(delimiter: str) -> tuple[float, bool, int]:
        width, fraction = _get_width(Records(sample, replace(base, delimiter=delimiter)))
        if fraction < 1 and base.has_quotes(sample):
            width, fraction = max(
                (width, fraction),
                _get_width(Records(sample, Dialect(delimiter, None))),
                key=lambda result: (result[0] > 1) * result[1],
            )
        return fraction * (width > 1), delimiter in "\t;", width

    scores = {delimiter: score(delimiter) for delimiter in candidates}
    best = max(scores, key=scores.__getitem__, default=",")
    if scores.get(best, (0,))[0] < 1 and _is_aligned(sample, base, options, scores.get(best, (0,))[0]):
        return " "
    return best if scores.get(best, (0,))[0] > 0 else ","


def _is_aligned(sample: bytearray, base: Dialect, options: InputOptions, fraction_to_beat: float) -> bool:
    """Return whether spaces separate columns. Values must occur, since one column of text has spaces too."""
    dialect = replace(base, delimiter=" ")
    records = Records(normalize_text(sample, dialect), dialect.standard)
    width, fraction = _get_width(records)
    if not 1 < width <= MAX_COLUMNS or fraction <= fraction_to_beat:
        return False
    indices = np.flatnonzero((records.cell_counts == width) & ~records.is_comment)[:2].tolist()
    has_values = [any(map(is_value, decode_rows(records.get_rows(index, index + 1))[0])) for index in indices]
    has_row_names = base.has_quotes(records.get_record(0)) and records.cell_counts[0] == width - 1  # R's
    return any(has_values) and (fraction == 1 or has_row_names or not (has_values[0] or options.no_header))


def _find_header(records: Records, *, has_header: bool) -> int:
    """Return the index of the first record that is not a title or comment, or 0 if that is ambiguous."""
    indices: list[int] = np.flatnonzero(~records.is_empty).tolist()
    width, _ = _get_width(records)
    first_row = decode_rows(records.get_rows(indices[0], indices[0] + 1))[0]
    is_full = len(first_row) == width and 2 * sum(map(bool, first_row)) > width
    if (is_full and not records.is_comment[indices[0]]) or len(indices) == 1:
        return indices[0]
    rows = decode_rows(records.get_rows(0, indices[-1] + 1))
    has_only_titles = True  # Each record so far is a comment, or has one value in a wider table.
    for candidate_index, index in enumerate(indices):
        row = rows[index]
        value_count = sum(map(bool, row))
        if not has_header:
            if len(row) == width or not (records.is_comment[index] or value_count == 1):
                return index
            continue
        later_rows = [
            rows[later] for later in indices[candidate_index + 1 : candidate_index + 1 + _MIN_LINES]
        ]
        is_names = not any(map(is_value, row)) and len({*row} - {""}) == value_count
        precedes_values = any(is_value(cell) for later in later_rows for cell in later)
        is_wide = len(row) == width or (
            len(row) == width - 1 > 1 and later_rows and any(map(is_value, later_rows[0]))
        )
        if is_wide and 2 * value_count > width - (width <= 2 and not row[0]):
            if not records.is_comment[index]:
                is_header = candidate_index == 0 or (is_names and (precedes_values or has_only_titles))
                if is_header or value_count == width:
                    return index if is_header else indices[0]
                has_only_titles = False
                continue
            # numpy writes the header as the last comment, directly above the values.
            precedes_header = precedes_values and not any(map(is_value, later_rows[0]))
            if not later_rows or not (precedes_header or records.is_comment[indices[candidate_index + 1]]):
                return index
        has_only_titles &= bool(records.is_comment[index]) or value_count == 1
    return indices[0]


def _read_names(records: Records, index: int, options: InputOptions, location: str) -> list[str]:
    if options.no_header:
        return [f"f{column}" for column in range(records.cell_counts[index])]
    try:
        cells = [cell.decode().strip() for cell in records.get_rows(index, index + 1)[0]]
    except UnicodeError:
        raise InputError(f"{location}: {NOT_UTF8}") from None
    is_row = ~records.is_empty & ~records.is_comment
    below = index + 1 + np.flatnonzero(is_row[index + 1 :])[:_MIN_LINES]
    widths = set(records.cell_counts[below].tolist())
    if widths == {len(cells) + 1}:
        rows = [decode_rows(records.get_rows(row, row + 1))[0] for row in below.tolist()]
        if not any(row[-1] for row in rows):
            cells.append("")  # Only the rows end with a delimiter.
        elif len(cells) > 1 and len({row[0] for row in rows}) == len(rows):
            cells.insert(0, "")  # R writes no name for the row names.
    elif widths == {len(cells) - 1} and not cells[-1]:
        cells.pop()
    _check_header(cells, max(widths, default=0), location)
    return [cell or f"Unnamed: {column}" for column, cell in enumerate(cells)]


def _check_header(cells: list[str], row_width: int, location: str) -> None:
    filled = [cell for cell in cells if cell]
    if (len(filled) == 1 and row_width > len(cells)) or 0 < 2 * len(filled) < len(cells):
        raise InputError(
            f"{location}: {filled[0][:60]!r} looks like a title, and the next line not like a header. "
            "Pass --skip-lines with the number of lines above the header, and --no-header if there is none."
        )
    numbers = [cell for cell in filled if _NUMBER.fullmatch(cell)]
    is_counting = len(numbers) > 2 and numbers == [str(n + (numbers[0] == "1")) for n in range(len(numbers))]
    has_repeated_number = len(set(numbers)) < len(numbers)
    if (len(numbers) == len(filled) and not is_counting) or has_repeated_number:
        raise InputError(
            f"{location}: the header holds numbers in place of names. If it is a row of data, pass "
            "--no-header; the columns are then named f0, f1 and so on."
        )
