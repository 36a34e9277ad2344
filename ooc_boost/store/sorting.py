"""Sorting a block's columns by value, into runs of equal values and the rows that hold them."""

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT
from ooc_boost.kernels.intrinsics import (
    bit_length,
    bits_to_float32,
    bits_to_float64,
    count_trailing_zeros,
    float32_to_bits,
    float64_to_bits,
)
from ooc_boost.kernels.jit import Array, inline, int64, kernel, subroutine, uint32, uint64

FLOAT32, FLOAT64, CATEGORY = range(3)  # the kinds of column

_DIGIT_BITS = 11
_INSERTION_LIMIT = 24
ROW_MASK = uint64(0xFFFF)
ROW_BITS = uint64(16)
_HALF_BITS = uint64(32)
_LOW_HALF_MASK = uint64(0xFFFF_FFFF)


def allocate_sort_buffers(n_rows: int) -> tuple[Array, Array, Array]:
    """Return the scratch arrays of `sort_columns`: sort words, 64-bit keys by row, and digit counts."""
    return (
        np.empty((2, n_rows), np.uint64),
        np.empty(n_rows, np.uint64),
        np.empty((2, 1 << _DIGIT_BITS), np.uint32),
    )


@inline
def _to_ordered_key(bits: int, width: int) -> int:
    """Return an unsigned key with the same order as the `width`-bit float whose bits are `bits`."""
    sign = uint64(1) << uint64(width - 1)
    negative = uint64(0) - (uint64(bits) >> uint64(width - 1))
    return (uint64(bits) ^ (negative | sign)) & (sign | (sign - uint64(1)))


@inline
def decode_key(key: int, kind: int) -> float:
    """Return the value of a column of `kind` whose sort key is `key`."""
    if kind == CATEGORY:
        return float(key)
    if kind == FLOAT64:
        return float(bits_to_float64(uint64(key) ^ (uint64(~int64(key) >> 63) | uint64(1 << 63))))
    return float(np.float64(bits_to_float32(uint32(key) ^ (uint32(~np.int32(key) >> 31) | uint32(1 << 31)))))


@subroutine
def sort_words(words: Array, side: int, n: int, counts: Array) -> int:
    """Stably sort words[side, :n], and return the side (0 or 1) that holds the result.

    A word is a 32-bit key above a 16-bit row index. Both sides of `words` and `counts` are overwritten.
    """
    source = words[side]
    if n <= _INSERTION_LIMIT:
        for index in range(1, n):
            word = source[index]
            while index > 0 and source[index - 1] >> ROW_BITS > word >> ROW_BITS:
                source[index] = source[index - 1]
                index -= 1
            source[index] = word
        return side
    varying = uint64(0)
    for index in range(uint64(n)):
        varying |= source[index] ^ source[0]
    varying &= ~ROW_MASK
    if varying == 0:
        return side
    # Only the bits that vary are sorted on: integers need one or two passes.
    low_bit = count_trailing_zeros(varying)
    span = bit_length(varying) - low_bit
    n_passes = -(-span // min(_DIGIT_BITS, bit_length(uint64(n))))
    digit_bits = -(-span // n_passes)
    n_digits = uint64(1 << digit_bits)
    mask = n_digits - uint64(1)
    starts, next_counts = counts[0], counts[1]
    next_counts[:n_digits] = 0
    for index in range(uint64(n)):
        next_counts[source[index] >> uint64(low_bit) & mask] += 1
    for pass_index in range(n_passes):
        total = 0
        for digit in range(n_digits):
            count = next_counts[digit]
            starts[digit] = total
            next_counts[digit] = 0
            total += count
        source, target = words[side], words[1 - side]
        shift = uint64(low_bit + pass_index * digit_bits)
        has_next_pass = pass_index + 1 < n_passes
        for index in range(uint64(n)):
            word = source[index]
            slot = starts[word >> shift & mask]
            starts[word >> shift & mask] = slot + 1
            target[slot] = word
            if has_next_pass:
                next_counts[word >> shift + uint64(digit_bits) & mask] += 1
        side = 1 - side
    return side


@inline
def _scan_values(values: Array) -> tuple[bool, bool, bool]:
    """Return whether any value needs float64, whether any is NaN, and whether the values differ."""
    needs_float64 = has_missing = varies = False
    for index in range(uint64(len(values))):
        value = values[index]
        needs_float64 |= (abs(value) >= np.float32(FLOAT32_EXACT_LIMIT)) & (np.float32(value) != value)
        has_missing |= value != value
        varies |= value != values[0]
    return needs_float64, has_missing, varies


@inline
def _make_words(values: Array, rows: Array, kind: int, has_missing: bool, words: Array, keys64: Array) -> int:
    """Write a sort word per non-NaN value to `words`, and return their count.

    A FLOAT64 column also gets its 64-bit keys in `keys64`, by row.
    """
    n = uint64(0)
    if kind == FLOAT32 and len(rows) == 0:
        for row in range(uint64(len(values))):
            key = _to_ordered_key(
                float32_to_bits(np.float32(values[row]) + np.float32(0)), 32
            )  # -0.0 becomes 0.0
            words[row] = key << ROW_BITS | row
        for row in range(uint64(len(values) * has_missing)):
            words[n] = words[row]
            n += uint64(values[row] == values[row])
        return int64(n) if has_missing else len(values)
    for index in range(uint64(len(values))):
        value = values[index] + 0.0
        row = uint64(rows[index]) if len(rows) else index
        if kind == FLOAT32:
            key = _to_ordered_key(float32_to_bits(value), 32)
        elif kind == FLOAT64:
            key = keys64[row] = _to_ordered_key(float64_to_bits(value), 64)
        else:
            key = uint64(value if value >= 0 else 0)
        words[n] = (key & _LOW_HALF_MASK) << ROW_BITS | row
        n += uint64(value == value)
    return int64(n)


@inline
def _encode_runs(words: Array, keys64: Array, deltas: Array, lengths: Array, is_64_bit: bool) -> int:
    """Write the key delta and the length minus one of each run of sorted `words`. Return the run count."""
    n_runs = run_start = last_key = uint64(0)
    for index in range(uint64(len(words))):
        key = keys64[words[index] & ROW_MASK] if is_64_bit else words[index] >> ROW_BITS
        # Branchless: the delta is always written, and is overwritten later unless a run starts here.
        deltas[n_runs] = key - last_key
        is_run_start = (key != last_key) | (index == uint64(0))
        n_runs += uint64(is_run_start)
        run_start = max(run_start, index * uint64(is_run_start))
        lengths[n_runs - uint64(1)] = index - run_start
        last_key = key
    return int64(n_runs)


@kernel
def sort_columns(
    values: Array,
    rows: Array,
    starts: Array,
    directory: Array,
    bounds: Array,
    outputs: tuple[Array, Array, Array, Array],
    buffers: tuple[Array, Array, Array],
) -> tuple[int, int, int]:
    """Sort and delta-encode the columns values[starts[c]:starts[c + 1]], skipping NaN.

    `rows` gives each value's row; if it is empty, a column has one value per row. `directory`, uint32[3,
    columns], must have the CATEGORY kinds set, and receives each column's kind, entry count and run count.
    `bounds`, float64[columns, 2], receives the extremes of each column that has an entry.
    `outputs` receive the runs' 32-bit and 64-bit key deltas, their lengths minus one, and the entries' row
    deltas. Return the counts of 32-bit runs, 64-bit runs and entries.
    """
    deltas32, deltas64, lengths, row_deltas = outputs
    words, keys64, counts = buffers
    n32 = n64 = n_entries = int64(0)
    last_word = uint64(0)
    for column in range(len(starts) - 1):
        first, last = starts[column], starts[column + 1]
        needs_float64, has_missing, varies = _scan_values(values[first:last])
        kind = CATEGORY if directory[0, column] == CATEGORY else FLOAT64 if needs_float64 else FLOAT32
        # A sparse column of one value, as in one-hot data, is a single run whose rows ascend already.
        n_repeats = 0 if varies or len(rows) == 0 else max(last - first - 1, 0)
        entries = slice(first, last - n_repeats)
        n = _make_words(values[entries], rows[entries], kind, has_missing, words[0], keys64)
        side = sort_words(words, int64(0), n, counts)
        if kind == FLOAT64:
            for index in range(n):
                row = words[side, index] & ROW_MASK
                words[side, index] = keys64[row] >> _HALF_BITS << ROW_BITS | row
            side = sort_words(words, side, n, counts)
        ordered = words[side][:n]
        for end in range(2 * (n > 0)):
            end_word = ordered[end * (n - 1)]
            bounds[column, end] = decode_key(
                keys64[end_word & ROW_MASK] if kind == FLOAT64 else end_word >> ROW_BITS, kind
            )
        column_deltas = row_deltas[n_entries:]
        if kind == FLOAT64:
            n_runs = _encode_runs(ordered, keys64, deltas64[n64:], lengths[n32 + n64 :], True)
            n64 += n_runs
        else:
            n_runs = _encode_runs(ordered, keys64, deltas32[n32:], lengths[n32 + n64 :], False)
            n32 += n_runs
        for index in range(uint64(n)):
            word = ordered[index]
            column_deltas[index] = word - last_word
            last_word = word
        if n_repeats:
            column_rows = rows[first:last]
            for index in range(uint64(n_repeats)):
                column_deltas[index + uint64(1)] = column_rows[index + uint64(1)] - column_rows[index]
            n += n_repeats
            last_word = uint64(column_rows[-1])
            lengths[n32 + n64 - 1] = n_repeats
        n_entries += n
        directory[0, column] = kind
        directory[1, column] = n
        directory[2, column] = n_runs
    return n32, n64, n_entries
