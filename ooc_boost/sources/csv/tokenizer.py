"""Record and cell boundaries, from one state machine whose quoting rules are those of Arrow's parser.

Arrow reads the values. Escape characters and padding are removed first, so it only sees RFC 4180.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ooc_boost.kernels.jit import Array, inline, kernel
from ooc_boost.sources import arrow
from ooc_boost.sources.text import find_last_line_end

# The state after a byte. Each value is the bit offset of that state's successor in a transition word.
(
    _RECORD_END,
    _DELIMITER,
    _PADDING,  # spaces at the start of a cell
    _UNQUOTED,
    _QUOTED,
    _QUOTED_LINE_END,
    _ESCAPE,
    _CLOSED,  # after a closing quote, or the first of a doubled one
    _CLOSED_PADDING,
    _MALFORMED,  # text directly after a closing quote
) = range(0, 60, 6)
_LF, _CR = b"\n\r"
_STATE_MASK = np.uint64(63)
_TILE_BYTES = np.uint64(32)
_NO_STATES = np.empty(0, np.uint8)

type Text = bytes | bytearray


@dataclass(frozen=True)
class Dialect:
    delimiter: str  # A space stands for any run of spaces and tabs.
    quote: str | None = '"'
    escape: str | None = None  # within quotes
    skips_spaces: bool = False  # between a delimiter and an opening quote

    @property
    def standard(self) -> Dialect:
        """The dialect of the text that `normalize_text` returns."""
        return replace(self, escape=None, skips_spaces=False)

    def has_quotes(self, text: Text) -> bool:
        return self.quote is not None and self.quote.encode() in text


@cache
def _build_transitions(dialect: Dialect) -> Array:
    """Return uint64[256]: for each byte, the successors of all states."""
    is_aligned = dialect.delimiter == " "

    def get_successor(state: int, character: str) -> int:
        if state == _ESCAPE:
            return _QUOTED
        if state in (_QUOTED, _QUOTED_LINE_END):
            if character == dialect.quote:
                return _CLOSED
            return (
                _ESCAPE
                if character == dialect.escape
                else _QUOTED_LINE_END
                if character in "\r\n"
                else _QUOTED
            )
        is_cell_start = state in (_RECORD_END, _DELIMITER, _PADDING)
        if character in "\r\n":
            return _RECORD_END
        if character == dialect.delimiter or (is_aligned and character == "\t"):
            return _PADDING if is_aligned and is_cell_start else _DELIMITER
        may_open = is_cell_start and (state != _PADDING or dialect.skips_spaces or is_aligned)
        if character == dialect.quote and (may_open or state == _CLOSED):
            return _QUOTED
        if state in (_CLOSED, _CLOSED_PADDING):
            return _CLOSED_PADDING if character in " \t" else _MALFORMED
        return _PADDING if is_cell_start and character in " \t" else _UNQUOTED

    def build_word(character: str) -> int:
        return sum(get_successor(state, character) << state for state in range(0, 60, 6))

    transitions = np.full(256, build_word("\x80"), np.uint64)
    for character in filter(None, [*"\r\n \t", dialect.delimiter, dialect.quote, dialect.escape]):
        transitions[ord(character)] = build_word(character)
    return transitions


@inline
def _advance(word: np.uint64, byte: np.uint8, transitions: Array) -> np.uint64:
    """Return the next state in the low six bits.

    Masking the shift count is free, unlike masking the result.
    """
    return np.uint64(transitions[byte] >> (word & _STATE_MASK))


@kernel
def _run_state_machine(text: Array, transitions: Array, states: Array) -> tuple[int, np.uint64]:
    """Return the end of the last record, and a bit for each state reached.

    Fills `states` unless it is empty.
    """
    word = reached = np.uint64(0)
    size = np.uint64(len(text))
    start = np.uint64(0)
    # Whole tiles only record whether a record ends in them. The last such tile is scanned again for the
    # offset.
    last_start, last_word = start, word
    while start + _TILE_BYTES <= size and len(states) == 0:
        first_word, tile_reached = word, np.uint64(0)
        for offset in range(_TILE_BYTES):
            word = _advance(word, text[start + offset], transitions)
            tile_reached |= np.uint64(1) << (word & _STATE_MASK)
        if tile_reached & np.uint64(1):
            last_start, last_word = start, first_word
        reached |= tile_reached
        start += _TILE_BYTES
    word = last_word
    end = 0
    for index in range(last_start, size):
        word = _advance(word, text[index], transitions)
        state = word & _STATE_MASK
        reached |= np.uint64(1) << state
        end = int(np.int64(index)) + 1 if state == 0 else end
        if len(states):
            states[index] = state
    return end, reached


def _to_byte_array(text: Text, size: int = -1) -> Array:
    data = np.frombuffer(text, np.uint8, size)
    data.flags.writeable = False  # one compiled signature
    return data


def _compute_states(text: Text, dialect: Dialect) -> Array:
    states = np.empty(len(text), np.uint8)
    _run_state_machine(_to_byte_array(text), _build_transitions(dialect), states)
    return states


def find_last_record_end(text: bytearray, dialect: Dialect, end: int | None = None) -> int:
    """Return the length of the whole records in `text[:end]`. `end` is the end of a line."""
    end = find_last_line_end(text) if end is None else end
    if not dialect.has_quotes(text):
        return end
    return _run_state_machine(_to_byte_array(text, end), _build_transitions(dialect), _NO_STATES)[0]


def needs_quote_check(text: Text, dialect: Dialect) -> bool:
    """Return whether `Records` could find a malformed, merged or unclosed record.

    This is several times as fast.
    """
    if not dialect.has_quotes(text):
        return False
    end, reached = _run_state_machine(_to_byte_array(text), _build_transitions(dialect), _NO_STATES)
    may_be_merged = _is_often_unquoted(dialect) and reached >> _QUOTED_LINE_END & 1
    return bool(end < len(text) or reached >> _MALFORMED & 1 or may_be_merged)


def _is_often_unquoted(dialect: Dialect) -> bool:
    """Programs that write commas or semicolons quote their cells. With other delimiters, many do not."""
    return dialect.delimiter not in ",; "


def normalize_text(text: bytearray, dialect: Dialect) -> bytearray:
    """Return the same records and lines in `dialect.standard`."""
    is_aligned = dialect.delimiter == " "
    if not is_aligned and (dialect == dialect.standard or not dialect.has_quotes(text)):
        return text
    states, data = _compute_states(text, dialect), np.frombuffer(text, np.uint8).copy()
    is_kept = states != _PADDING if is_aligned or dialect.skips_spaces else np.ones(len(data), np.bool_)
    if dialect.escape and dialect.quote:
        escapes = np.flatnonzero(states[:-1] == _ESCAPE)
        is_kept[escapes[data[escapes + 1] == ord(dialect.escape)]] = False
        data[escapes[data[escapes + 1] == ord(dialect.quote)]] = ord(dialect.quote)
    data, states = data[is_kept], states[is_kept]
    if is_aligned:
        data[states == _DELIMITER] = ord(" ")
        data = data[~((states == _DELIMITER) & (np.roll(states, -1) == _RECORD_END))]
    return bytearray(data)


class Records:
    """The records of `text`, which is in a standard dialect. An unterminated rest is left out."""

    def __init__(self, text: Text, dialect: Dialect) -> None:
        self.text, self._dialect = text, dialect
        self._data = data = _to_byte_array(text)
        self._states = states = _compute_states(text, dialect)
        self._is_line_end = (data == _LF) | ((data == _CR) & np.append(data[1:] != _LF, True)[: len(data)])
        self.ends: Array = np.flatnonzero(self._is_line_end & (states == _RECORD_END)) + 1
        self.starts: Array = np.append(0, self.ends)[:-1]
        self.cell_counts = self._count(states == _DELIMITER) + 1
        is_in_quotes = (states >= _QUOTED) & (states <= _ESCAPE)
        is_content = (states == _UNQUOTED) | (states == _MALFORMED)
        is_content[1:] |= is_in_quotes[1:] & (states[:-1] >= _QUOTED)
        self.is_empty: Array = self._count(is_content) == 0  # no cell has a value
        self.is_blank: Array = self._count((states != _RECORD_END) & (states != _PADDING)) == 0
        self.is_comment: Array = data[self.starts] == ord("#")

    def __len__(self) -> int:
        return len(self.ends)

    def _count(self, is_counted: Array) -> Array:
        if len(self.ends) == 0:
            return np.zeros(0, np.int32)
        return np.add.reduceat(is_counted[: self.ends[-1]], self.starts, dtype=np.int32)

    def get_record(self, index: int) -> Text:
        return self.text[self.starts[index] : self.ends[index]]

    def select(self, is_selected: Array) -> bytearray:
        """Return the text of the selected records."""
        is_kept = np.repeat(is_selected, self.ends - self.starts)
        return bytearray(self._data[: len(is_kept)][is_kept])

    def find_malformed(self) -> int | None:
        """Return the index of the first record with text directly after a closing quote."""
        offsets = np.flatnonzero(self._states == _MALFORMED)
        return int(self.ends.searchsorted(offsets[0], "right")) if len(offsets) else None

    def find_merged(self, cell_count: int) -> int | None:
        """Return the first record of several lines that would each be a row, if quotes were ordinary text."""
        if not _is_often_unquoted(self._dialect) or cell_count < 2:
            return None
        line_ends = np.flatnonzero(self._is_line_end)
        delimiters = np.flatnonzero(self._data == ord(self._dialect.delimiter))
        is_row = np.diff(delimiters.searchsorted(line_ends), prepend=0) == cell_count - 1
        records = self.ends.searchsorted(line_ends, "right")
        line_counts, row_counts = np.bincount(records), np.bincount(records, is_row)
        merged = np.flatnonzero((line_counts > 1) & (row_counts == line_counts))
        return int(merged[0]) if len(merged) else None

    def split_cells(self, start: int, stop: int) -> Any:
        """Return a binary array of all cells in the records from `start` to `stop`."""
        span = slice(self.starts[start], self.ends[stop - 1])
        data, states = self._data[span].copy(), self._states[span]
        # With one cell on each line, records of any width are one column to Arrow.
        data[(states == _DELIMITER) | ((states == _RECORD_END) & self._is_line_end[span])] = _LF
        table = pa.csv.read_csv(
            pa.BufferReader(pa.py_buffer(np.append(np.uint8(_LF), data))),
            pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=["cell"]),
            get_parse_options(self._dialect, skips_blank_lines=False),
            pa.csv.ConvertOptions(column_types={"cell": pa.binary()}),
            arrow.POOL,
        )
        return arrow.to_single_batch(table).column(0)[1:]

    def get_rows(self, start: int, stop: int) -> list[list[bytes]]:
        """Return the cells of each record from `start` to `stop`."""
        if not self._dialect.has_quotes(
            self.text
        ):  # Calling Arrow would take longer than a small file's rows.
            records = (bytes(self.get_record(index)).rstrip(b"\r\n") for index in range(start, stop))
            return [record.split(self._dialect.delimiter.encode()) for record in records]
        cells = iter(self.split_cells(start, stop).to_pylist() if stop > start else ())
        return [[next(cells) for _ in range(count)] for count in self.cell_counts[start:stop].tolist()]


def get_parse_options(dialect: Dialect, *, skips_blank_lines: bool) -> Any:
    return pa.csv.ParseOptions(
        delimiter=dialect.delimiter,
        quote_char=dialect.quote or False,
        newlines_in_values=True,
        ignore_empty_lines=skips_blank_lines,
    )
