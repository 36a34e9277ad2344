"""Whole lines of LibSVM text to sparse rows."""

import re
from dataclasses import dataclass

import numpy as np

from ooc_boost.data.batch import Sparse
from ooc_boost.kernels.jit import Array, inline, kernel
from ooc_boost.sources.libsvm.numerals import ONE, Position, read_float, read_unsigned
from ooc_boost.sources.parts import RowError
from ooc_boost.sources.values import canonicalize

_NO_ERROR, _BAD_LABEL, _BAD_QID, _BAD_ENTRY, _REPEATED_INDEX = range(5)
_WORD = re.compile(rb"[^ \t\r\n]{0,60}")


@dataclass(frozen=True)
class Parsed:
    features: Sparse
    label: Array  # float64; NaN where a row has none
    qid: Array  # uint64
    qid_signs: Array  # int8: 0 where a row has no qid, and -1 where `qid` is a two's complement

    @property
    def has_qid(self) -> Array:
        return np.asarray(self.qid_signs != 0)


def parse(text: bytearray | Array, drop_zeros: bool) -> Parsed:
    """Parse `text`, whose last byte must end a line."""
    data = np.frombuffer(text, np.uint8)
    n_lines, n_colons = _count_marks(data)
    row_starts = np.zeros(n_lines + 1, np.int64)
    label, qid, signs = np.empty(n_lines), np.zeros(n_lines, np.uint64), np.zeros(n_lines, np.int8)
    ids, values = np.empty(n_colons, np.uint64), np.empty(n_colons)
    seen = np.empty(4 * n_colons, np.uint32)  # touched only by rows with unordered indices
    n_rows, error_code, detail = _parse(data, drop_zeros, row_starts, label, qid, signs, ids, values, seen)
    if error_code == _REPEATED_INDEX:
        raise RowError(n_rows, f"index {ids[detail]} appears twice. Give each index once in a row.")
    if error_code != _NO_ERROR:
        word = _WORD.findall(data[detail : detail + 60].tobytes())[0].decode(errors="replace")
        raise RowError(n_rows, _format_error(error_code, word))
    n_entries = row_starts[n_rows]
    features = Sparse(row_starts[: n_rows + 1], ids[:n_entries], canonicalize(values[:n_entries]))
    return Parsed(features, label[:n_rows], qid[:n_rows], signs[:n_rows])


def _format_error(error_code: int, word: str) -> str:
    if error_code == _BAD_QID:
        return f"{word!r} is not a query id. Write qid: and a whole number."
    if error_code == _BAD_LABEL:
        if re.fullmatch(r"[-+\d.]+(,[-+\d.]+)+", word):
            return f"{word!r} is several labels. Give each row one label, or pass --format csv for a table."
        return f"the label {word!r} is not a number. A LibSVM row reads LABEL INDEX:VALUE ..."
    index, colon, value = word.partition(":")
    if not colon:
        return f"{word!r} is not of the form INDEX:VALUE."
    if not (index.isascii() and index.isdigit() and int(index) < 2**64):
        return f"the index in {word!r} is not a whole number from 0 to 2^64 - 1."
    if not value:
        return f"{word!r} has no value. Leave the entry out if it is missing."
    return f"the value in {word!r} is not a number such as 1.5 or 2e-3."


@kernel
def _count_marks(text: Array) -> tuple[np.int64, np.int64]:
    """Return upper bounds on the row count and the entry count."""
    n_lines = n_colons = np.int64(0)
    for start in range(0, len(text), 1 << 15):
        window = text[start : start + (1 << 15)]
        line_ends = colons = np.uint16(0)  # so that the loop runs in narrow vector lanes
        for offset in range(np.uint64(len(window))):
            line_ends = np.uint16(line_ends + _is_line_end(window[offset]))
            colons = np.uint16(colons + (window[offset] == ord(":")))
        n_lines, n_colons = n_lines + np.int64(line_ends), n_colons + np.int64(colons)
    return n_lines, n_colons


@inline
def _is_line_end(byte: int) -> bool:
    return (byte == ord("\n")) | (byte == ord("\r"))


@inline
def _is_blank(byte: int) -> bool:
    return (byte == ord(" ")) | (byte == ord("\t"))


@inline
def _is_row_end(byte: int) -> bool:
    return _is_line_end(byte) | (byte == ord("#"))


@inline
def _is_word(text: Array, start: Position, end: Position) -> bool:
    return end != start and (_is_blank(text[end]) or _is_row_end(text[end]))


@inline
def _skip_blanks(text: Array, offset: Position) -> Position:
    while _is_blank(text[offset]):
        offset += ONE
    return offset


@inline
def _find_repeat(ids: Array, first: Position, end: Position, seen: Array) -> int:
    """Return an entry whose id occurs earlier in the row, or -1. `seen` is scratch for a hash table."""
    n_bits = np.uint64(1)
    while (ONE << n_bits) < (end - first) << ONE:
        n_bits += ONE
    for slot in range(ONE << n_bits):
        seen[slot] = end
    for entry in range(first, end):
        probe = (ids[entry] * np.uint64(0x9E3779B97F4A7C15)) >> (np.uint64(64) - n_bits)
        while seen[probe] != end:
            if ids[seen[probe]] == ids[entry]:
                return np.int64(entry)  # type: ignore[return-value]
            probe = (probe + ONE) & ((ONE << n_bits) - ONE)
        seen[probe] = entry
    return -1


@kernel
def _parse(
    text: Array,
    drop_zeros: bool,
    row_starts: Array,
    labels: Array,
    qids: Array,
    qid_signs: Array,
    ids: Array,
    values: Array,
    seen: Array,
) -> tuple[int, int, int | np.int64]:
    """Fill the arrays from `row_starts` on. Return the row count, an error code and the error's offset."""
    n_rows = 0
    offset = n_entries = np.uint64(0)
    while offset < np.uint64(len(text)):
        offset = _skip_blanks(text, offset)
        if _is_row_end(text[offset]):
            while not _is_line_end(text[offset]):
                offset += ONE
            offset += ONE
            continue

        label, end = read_float(text, offset, True)
        if _is_word(text, offset, end):
            offset = _skip_blanks(text, end)
        elif text[end] == ord(":") or _is_at_qid(text, offset):
            label = np.nan
        else:
            return n_rows, _BAD_LABEL, np.int64(offset)
        labels[n_rows] = label

        if _is_at_qid(text, offset):
            negative = text[offset + np.uint64(4)] == ord("-")
            digits = offset + np.uint64(4 + negative)
            qid, end = read_unsigned(text, digits)
            if not _is_word(text, digits, end):
                return n_rows, _BAD_QID, np.int64(offset)
            qids[n_rows] = np.uint64(0) - qid if negative else qid
            qid_signs[n_rows] = -1 if negative else 1
            offset = _skip_blanks(text, end)

        first = n_entries
        unordered = any_absent = False
        previous = np.uint64(0)
        while not _is_row_end(text[offset]):
            index, colon = read_unsigned(text, offset)
            if colon == offset or text[colon] != ord(":"):
                return n_rows, _BAD_ENTRY, np.int64(offset)
            value, end = read_float(text, colon + ONE, False)
            if not _is_word(text, colon + ONE, end):
                return n_rows, _BAD_ENTRY, np.int64(offset)
            unordered |= bool((index <= previous) & (n_entries > first))
            any_absent |= _is_absent(value, drop_zeros)
            ids[n_entries], values[n_entries], previous = index, value, index
            n_entries += ONE
            offset = _skip_blanks(text, end)

        repeat = _find_repeat(ids, first, n_entries, seen) if unordered else -1
        if repeat >= 0:
            return n_rows, _REPEATED_INDEX, repeat
        if any_absent:
            end, n_entries = n_entries, first
            for entry in range(first, end):
                ids[n_entries], values[n_entries] = ids[entry], values[entry]
                n_entries += np.uint64(not _is_absent(values[entry], drop_zeros))
        n_rows += 1
        row_starts[n_rows] = n_entries
    return n_rows, _NO_ERROR, 0


@inline
def _is_at_qid(text: Array, offset: Position) -> bool:
    return bool(
        text[offset] == ord("q")
        and text[offset + ONE] == ord("i")
        and text[offset + np.uint64(2)] == ord("d")
        and text[offset + np.uint64(3)] == ord(":")
    )


@inline
def _is_absent(value: float, drop_zeros: bool) -> bool:
    return bool((value != value) | (drop_zeros & (np.float32(value) == 0)))
