"""One CSV file: its rows in chunks of text, and those as Arrow columns."""

import codecs
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.sources import arrow
from ooc_boost.sources.cells.missing import get_value_marks
from ooc_boost.sources.cells.numbers import NumberCells
from ooc_boost.sources.csv import tokenizer
from ooc_boost.sources.csv.footer import TAIL_LINES, Footer, estimate_number, find_footer, is_ordinary_row
from ooc_boost.sources.csv.layout import NOT_UTF8, decode_rows, is_value, read_layout
from ooc_boost.sources.csv.tokenizer import Records
from ooc_boost.sources.input_files import InputFile
from ooc_boost.sources.parts import RowError
from ooc_boost.sources.report import Event, EventCounts
from ooc_boost.sources.source import ScanOptions
from ooc_boost.sources.text import MAX_LINE_BYTES, Chunk, TextFile, count_lines

SAMPLE_BYTES = 1 << 20
_MAX_TAIL_BYTES = 1 << 18
_OPEN_QUOTE = (
    "a quote opens here and never closes. If quotes are ordinary text in this file, pass --quote none."
)


@dataclass(frozen=True)
class ParsedChunk:
    batch: Any  # A column that Arrow cannot convert makes all of them strings.
    text: bytearray  # the rows alone, in the standard dialect
    counts: EventCounts


class CsvFile:
    """A row is a record between the header and the footer that is no comment or repeated header.

    A record without any value is a row only at prediction, where each input row needs an output row.
    """

    def __init__(self, file: InputFile, scan_options: ScanOptions) -> None:
        self.path = file.path
        self._options = scan_options.options
        self.layout = read_layout(file.path, scan_options.options)
        self.names = self.layout.names  # The source replaces them with the data set's spelling.
        self._dialect = self.layout.dialect.standard
        self._keeps_empty_rows = not scan_options.with_targets
        self._checks_quotes = scan_options.options.quote is None
        self._allows_malformed = scan_options.is_text_version_1
        self._footer: Footer | None = None

    def count_skipped_lines(self) -> EventCounts:
        """Call this after `read_chunks` has ended."""
        footer, path, dialect = self._footer or Footer(), str(self.path), self.layout.dialect
        counts = {
            (Event.TITLE_LINE, path): self.layout.skipped_lines,
            (Event.NOTE_LINE, path): footer.note_count,
            (Event.TOTALS_ROW, path): int(footer.has_totals),
            (Event.UNQUOTED_FILE, path): int(dialect.quote is None and self._options.quote is None),
            (Event.ESCAPED_FILE, path): int(dialect.escape is not None and self._options.escape is None),
        }
        return +Counter(counts)

    def read_chunks(self, n_bytes: int, longest_line: int = MAX_LINE_BYTES) -> Iterator[Chunk]:
        """Yield whole records, from the first row to the footer."""
        for chunk, is_final in self._read_to_end(n_bytes, longest_line):
            if is_final and tokenizer.find_last_record_end(
                chunk.text, self.layout.dialect, len(chunk.text)
            ) == len(chunk.text):
                if self._footer is None:
                    self._footer = self._find_footer(chunk)
                chunk = replace(chunk, text=self._drop_last_records(chunk.text, self._footer.record_count))
            if chunk.text:
                yield chunk

    def _read_to_end(self, n_bytes: int, longest_line: int) -> Iterator[tuple[Chunk, bool]]:
        """Yield each chunk and whether it is the final one, which has at least `TAIL_LINES` lines."""
        if not self.names:
            return
        pending: deque[Chunk] = deque()
        cut = partial(tokenizer.find_last_record_end, dialect=self.layout.dialect)
        with TextFile(self.path, self._options.encoding) as file:
            for chunk in file.read_chunks(n_bytes, longest_line, cut, self.layout.bytes_above):
                pending.append(chunk)
                while len(pending) > 1 and _is_long_tail([later.text for later in pending][1:]):
                    yield pending.popleft(), False
        if pending:
            text = pending[0].text if len(pending) == 1 else bytearray().join(chunk.text for chunk in pending)
            yield replace(pending[-1], text=text), True

    def _find_tail(self, text: bytearray) -> int:
        """Return the offset of a record that starts at least `TAIL_LINES` lines before the end."""
        line_end = b"\n" if b"\n" in text[-_MAX_TAIL_BYTES:-1] else b"\r"
        offset = len(text)
        for _ in range(TAIL_LINES + 1):
            offset = max(text.rfind(line_end, 0, offset), 0)
            if len(text) - offset > _MAX_TAIL_BYTES:
                break
        return offset and tokenizer.find_last_record_end(text, self.layout.dialect, offset + 1)

    def _split_tail(self, text: bytearray) -> tuple[int, Records]:
        start = self._find_tail(text)
        return start, Records(tokenizer.normalize_text(text[start:], self.layout.dialect), self._dialect)

    def _drop_last_records(self, text: bytearray, record_count: int) -> bytearray:
        if record_count == 0:
            return text
        start, records = self._split_tail(text)
        # Normalizing keeps the lines, but not their lengths.
        line_count = count_lines(records.text[: records.starts[-record_count]])
        return text[: start + sum(map(len, text[start:].splitlines(keepends=True)[:line_count]))]

    def _find_footer(self, chunk: Chunk) -> Footer:
        last_line = chunk.text[chunk.text.rfind(b"\n", 0, -1) + 1 :]
        if not self._dialect.has_quotes(last_line) and count_lines(last_line) == 1:
            cells = decode_rows([bytes(last_line).split(self._dialect.delimiter.encode())])[0]
            if is_ordinary_row(cells, len(self.names)):
                return Footer()
        _, records = self._split_tail(chunk.text)
        footer = find_footer(
            records, len(self.names), is_terminated=not chunk.is_last, sum_columns=self._sum_columns
        )
        if footer.ambiguous_label is not None:
            raise InputError(
                f"{self.path}: the last row is labelled {footer.ambiguous_label!r}, but does not hold "
                "the sums "
                "of the columns. Delete it if it holds totals, and move it up if it is data."
            )
        return footer

    def _sum_columns(self, columns: list[int], excluded_records: int) -> list[tuple[float, float]]:
        sums, counts = np.zeros((2, len(columns)))
        types = dict.fromkeys((self.names[column] for column in columns), pa.string())
        for chunk, is_final in self._read_to_end(SAMPLE_BYTES, MAX_LINE_BYTES) if columns else ():
            try:
                text = self._drop_last_records(chunk.text, excluded_records * is_final)
                batch = self.parse_chunk(text, types).batch
            except RowError:  # Reading the rows reports it, with its line.
                return [(math.nan, math.nan)] * len(columns)
            for index, cells in enumerate(batch.columns):
                try:
                    values = arrow.to_floats(cells.cast(pa.float64()))
                except pa.ArrowInvalid:
                    values = np.array([estimate_number(cell.strip()) for cell in cells.to_pylist()])
                sums[index] += np.nansum(values)
                counts[index] += np.count_nonzero(~np.isnan(values))
        return list(zip(sums.tolist(), (sums / np.maximum(counts, 1)).tolist(), strict=True))

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks that cells at the top of the file require.

        Empty if no cell has a decimal comma.
        """
        dialect = self.layout.dialect
        with TextFile(self.path, self._options.encoding) as file:
            head = file.read(self.layout.bytes_above + SAMPLE_BYTES // 4)[self.layout.bytes_above :]
        if b"," not in head or (dialect.delimiter == "," and not dialect.has_quotes(head)):
            return set()
        chunk, _ = next(self._read_to_end(SAMPLE_BYTES // 4, MAX_LINE_BYTES), (Chunk(bytearray(), 0), True))
        records = Records(tokenizer.normalize_text(chunk.text, dialect), self._dialect)
        cells = records.split_cells(0, len(records)) if len(records) else pa.nulls(0, pa.binary())
        has_comma = arrow.match_pattern(cells, r"[^a-z]{0,24}\d,\d[^a-z]{0,24}")
        if not has_comma.any():
            return set()
        has_mark = has_comma | arrow.match_pattern(cells, r"[^a-z]{0,24}\d\.\d[^a-z]{0,24}")
        texts = cells.take(arrow.from_numpy(np.flatnonzero(has_mark))).unique().to_pylist()
        return NumberCells(
            arrow.from_texts(text.decode(errors="replace").strip() for text in texts)
        ).find_decimal_marks()

    def parse_chunk(self, text: bytearray, types: Mapping[str, Any], decimal: str = ".") -> ParsedChunk:
        """Read the columns `types` from `text`. Strings are verbatim, and never null."""
        text = tokenizer.normalize_text(text, self.layout.dialect)
        batch = None
        if not tokenizer.needs_quote_check(text, self._dialect):
            with suppress(pa.ArrowInvalid):
                batch = self.parse_rows(text, types, decimal)
        if batch is not None and not self._needs_record_scan(text, batch):
            return ParsedChunk(batch, text, Counter())
        records = Records(text, self._dialect)
        is_row, counts = self._find_rows(records)
        self._check_records(records, is_row)
        if batch is None or batch.num_rows != np.count_nonzero(is_row):
            text = records.select(is_row)
            try:
                batch = self.parse_rows(text, types, decimal)
            except pa.ArrowInvalid:
                _check_encoding(records, is_row)
                batch = self.parse_rows(text, dict.fromkeys(types, pa.string()))
        if batch.num_rows != np.count_nonzero(is_row):
            raise RuntimeError(f"Arrow read {batch.num_rows} rows of {self.path}, expected {is_row.sum()}.")
        return ParsedChunk(batch, text, counts)

    def parse_rows(
        self, text: bytearray, types: Mapping[str, Any], decimal: str = ".", bare_nulls: tuple[str, ...] = ()
    ) -> Any:
        """Read the text of a `ParsedChunk`. Strings in `bare_nulls` are null where they are not quoted."""
        # A leading newline keeps Arrow from taking the first bytes for a byte order mark, or for no file.
        has_prefix = not text or text.startswith(codecs.BOM_UTF8)
        keeps_blank_lines = self._keeps_empty_rows and len(self.names) == 1
        table = pa.csv.read_csv(
            pa.BufferReader(pa.py_buffer(b"\n" + text if has_prefix else text)),
            pa.csv.ReadOptions(use_threads=False, block_size=len(text) + 2, column_names=self.names),
            tokenizer.get_parse_options(self._dialect, skips_blank_lines=not keeps_blank_lines),
            pa.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=list(bare_nulls or get_value_marks(self._options.na_values)),
                strings_can_be_null=bool(bare_nulls),
                quoted_strings_can_be_null=not bare_nulls,
                decimal_point=decimal,
            ),
            arrow.POOL,
        )
        return arrow.to_single_batch(table).slice(int(has_prefix and keeps_blank_lines))

    def _needs_record_scan(self, text: bytearray, batch: Any) -> bool:
        """Return whether `batch` may include an empty row or a repeated header."""
        accepts_header = all(pa.types.is_string(field.type) or is_value(field.name) for field in batch.schema)
        if accepts_header and self.layout.header and self.layout.header in text:
            return True
        is_empty = np.ones(batch.num_rows, np.bool_)
        for index in range(batch.num_columns):
            column = batch.column(index)
            is_empty &= (
                arrow.find_blank_starts(column)
                if pa.types.is_string(column.type)
                else ~arrow.get_validity(column)
            )
            if not is_empty.any():
                return False
        return True

    def _find_rows(self, records: Records) -> tuple[Array, EventCounts]:
        width, header = len(self.names), self.layout.header
        is_comment = records.is_comment & (records.cell_counts != width)
        is_header = np.zeros(len(records), np.bool_)
        if header and width > 1 and header in records.text:
            extra_bytes = records.ends - records.starts - len(header)
            for index in np.flatnonzero(
                (extra_bytes > 0) & (extra_bytes <= len(codecs.BOM_UTF8) + 2)
            ).tolist():
                is_header[index] = (
                    records.get_record(index).removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") == header
                )
        is_empty_row = records.is_empty & (records.cell_counts == width) & (~records.is_blank | (width == 1))
        is_row = ~(is_comment | is_header | records.is_empty) | (is_empty_row & self._keeps_empty_rows)
        events = {
            Event.COMMENT_LINE: is_comment,
            Event.REPEATED_HEADER: is_header,
            Event.SCORED_EMPTY_ROW if self._keeps_empty_rows else Event.SKIPPED_EMPTY_ROW: is_empty_row,
        }
        return is_row, +Counter({(event, str(self.path)): int(mask.sum()) for event, mask in events.items()})

    def _check_records(self, records: Records, is_row: Array) -> None:
        """Raise for the first record that is misquoted or has the wrong number of cells."""
        width = len(self.names)
        candidates: list[tuple[int | None, str]] = []
        if self._checks_quotes:
            cause = (
                "a quoted cell spans several lines that each look like a row. If quotes are ordinary text in "
                """this file, pass --quote none; otherwise --quote '"'."""
            )
            candidates.append((records.find_merged(width), cause))
        if self._checks_quotes and not self._allows_malformed:
            cause = (
                "text follows a closing quote. If a backslash escapes quotes in this file, pass "
                "--escape '\\'; "
                """if quotes are ordinary text, --quote none; to drop the quotes, --quote '"'."""
            )
            candidates.append((records.find_malformed(), cause))
        if len(ragged := np.flatnonzero(is_row & (records.cell_counts != width))):
            cause = (
                f"the row has {records.cell_counts[ragged[0]]} cells between "
                f"{self._dialect.delimiter!r}, and "
                f"the first line has {width}. Check its quotes, --delimiter, and --skip-lines for a title."
            )
            candidates.append((int(ragged[0]), cause))
        if (records.ends[-1] if len(records) else 0) < len(records.text):
            candidates.append((len(records), _OPEN_QUOTE))
        if record_errors := [(index, cause) for index, cause in candidates if index is not None]:
            index, cause = min(record_errors, key=lambda record_error: record_error[0])
            raise RowError(int(np.count_nonzero(is_row[:index])), cause)

    def find_line(self, row: int) -> int:
        line_count = self.layout.lines_above
        for chunk, _ in self._read_to_end(SAMPLE_BYTES, MAX_LINE_BYTES):
            records = Records(tokenizer.normalize_text(chunk.text, self.layout.dialect), self._dialect)
            starts = records.starts[self._find_rows(records)[0]]
            if row < len(starts):
                return line_count + count_lines(records.text[: starts[row]]) + 1
            row -= len(starts)
            line_count += count_lines(records.text[: records.ends[-1] if len(records) else 0])
        return line_count + 1


def _is_long_tail(texts: list[bytearray]) -> bool:
    return sum(map(len, texts)) >= _MAX_TAIL_BYTES or sum(map(count_lines, texts)) > TAIL_LINES


def _check_encoding(records: Records, is_row: Array) -> None:
    try:
        records.text.decode()
    except UnicodeDecodeError as error:
        raise RowError(int(np.count_nonzero(is_row[records.ends <= error.start])), NOT_UTF8) from None
