"""Decimal text to numbers, inside kernels. The text must end with a byte that no number contains."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT
from ooc_boost.kernels.intrinsics import count_trailing_zeros, load64
from ooc_boost.kernels.jit import Array, inline, intrinsic

# Offsets are unsigned, which avoids numba's check for negative indices.
Position = np.uint64
ONE = np.uint64(1)
_ZERO = np.uint64(0)
_EIGHT, _TEN = np.uint64(8), np.uint64(10)
_EACH_BYTE = np.uint64(0x0101_0101_0101_0101)
_WHOLE_POWERS = _TEN ** np.arange(9, dtype=np.uint64)
_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(64)])
_EXACT_POWERS = 22
_EXACT_MANTISSA = np.uint64(2**53)
_SAFE_DIGITS = np.uint64(19)
_FULL_MANTISSA = np.uint64(10**18)
_LARGEST_TENTH = np.uint64((2**64 - 1) // 10)


@intrinsic
def _strtod(typing_context: Any, text: Any, offset: Any) -> Any:
    """Call the C library's correctly rounded conversion, independently of the process's locale."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = cgutils.voidptr_t

        def call(name: str, result: Any, *values: Any) -> Any:
            kind = ir.FunctionType(result, [value.type for value in values])
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

        data = context.make_array(text)(context, builder, arguments[0]).data
        name = context.insert_const_string(builder.module, "C")
        locale = call("newlocale", pointer, cgutils.int32_t(0), name, pointer(None))
        value = call("strtod_l", ir.DoubleType(), builder.gep(data, [arguments[1]]), pointer(None), locale)
        call("freelocale", ir.VoidType(), locale)
        return value

    return types.float64(text, offset), generate


@inline
def _read_digit(text: Array, offset: Position) -> np.uint64:
    """Return the digit's value, or 10 or more if the byte is not a digit."""
    return np.uint64(text[offset]) - np.uint64(ord("0"))


@inline
def _append_digits(text: Array, offset: Position, number: np.uint64) -> tuple[np.uint64, Position]:
    while _read_digit(text, offset) < _TEN:
        number = number * _TEN + _read_digit(text, offset)
        offset += ONE
    return number, offset


@inline
def _append_many_digits(text: Array, offset: Position, number: np.uint64) -> tuple[np.uint64, Position]:
    """Append digits eight bytes at a time, which avoids branch mispredictions on the digit count."""
    while offset + _EIGHT <= np.uint64(len(text)):
        word = np.uint64(load64(text, offset)) ^ _EACH_BYTE * np.uint64(ord("0"))
        # Carries only reach bytes after the first that is no digit.
        others = (word | word + _EACH_BYTE * np.uint64(0x80 - 10)) & _EACH_BYTE * np.uint64(0x80)
        count = np.uint64(count_trailing_zeros(others)) >> np.uint64(3)
        if count == _ZERO:
            return number, offset
        word <<= _EIGHT * (_EIGHT - count)
        word = word * np.uint64(10 << 8 | 1) >> _EIGHT & np.uint64(0x00FF_00FF_00FF_00FF)
        word = word * np.uint64(100 << 16 | 1) >> np.uint64(16) & np.uint64(0x0000_FFFF_0000_FFFF)
        number = number * _WHOLE_POWERS[count] + (word * np.uint64(10_000 << 32 | 1) >> np.uint64(32))
        offset += count
        if count < _EIGHT:
            return number, offset
    return _append_digits(text, offset, number)


@inline
def read_unsigned(text: Array, start: Position) -> tuple[np.uint64, Position]:
    """Return the unsigned number at `start` and its end, which is `start` if there is none below 2^64."""
    number, end = _append_many_digits(text, start, _ZERO)
    if end - start > _SAFE_DIGITS:
        number, offset = _ZERO, start
        while offset < end:
            digit = _read_digit(text, offset)
            if number > _LARGEST_TENTH or number * _TEN + digit < digit:
                return _ZERO, start
            number = number * _TEN + digit
            offset += ONE
    return number, end


@inline
def _matches_word(text: Array, offset: Position, word: int) -> bool:
    """Return whether the letters of `word`, packed little-endian, occur at the offset, ignoring case."""
    while word:
        if text[offset] | 0x20 != word & 0xFF:
            return False
        word >>= 8
        offset += ONE
    return True


_NAN, _INF, _INFINITY = (int.from_bytes(word, "little") for word in (b"nan", b"inf", b"infinity"))


@inline
def read_float(text: Array, start: Position, all_bits: bool) -> tuple[float, Position]:
    """Return the number at `start` and its end, which is `start` if there is none.

    Without `all_bits`, only its canonical form is exact: a small value may differ in bits that float32 lacks.
    """
    if _read_digit(text, start) < _TEN and text[start + ONE] <= ord(" "):
        return float(np.int64(_read_digit(text, start))), start + ONE  # all the values of one-hot data
    negative = text[start] == ord("-")
    first = start + np.uint64(negative | (text[start] == ord("+")))
    sign = 1.0 - 2.0 * negative
    mantissa, end = _append_digits(text, first, _ZERO)
    n_digits = end - first
    n_decimals = _ZERO
    if text[end] == ord("."):
        point = end + ONE
        mantissa, end = _append_many_digits(text, point, mantissa)
        n_decimals = end - point
        n_digits += n_decimals
    if n_digits == _ZERO:
        if _matches_word(text, first, _INF):
            return sign * np.inf, first + np.uint64(8 if _matches_word(text, first, _INFINITY) else 3)
        return np.nan, first + np.uint64(3) if _matches_word(text, first, _NAN) else start
    exponent = -np.int64(n_decimals)
    if n_digits > _SAFE_DIGITS:
        mantissa, offset = _ZERO, first
        while offset < end:
            digit = _read_digit(text, offset)
            if digit < _TEN:
                if mantissa < _FULL_MANTISSA:
                    mantissa = mantissa * _TEN + digit
                else:
                    exponent += 1
            offset += ONE
    if text[end] | 0x20 == ord("e"):
        is_negative_exponent = text[end + ONE] == ord("-")
        digits = end + ONE + np.uint64(is_negative_exponent | (text[end + ONE] == ord("+")))
        written, end = _append_digits(text, digits, _ZERO)
        if end == digits:
            return np.nan, start
        if end - digits > np.uint64(9):
            return _strtod(text, start), end
        exponent += -np.int64(written) if is_negative_exponent else np.int64(written)
    if abs(exponent) < len(_POWERS_OF_TEN):
        power = _POWERS_OF_TEN[np.uint64(abs(exponent))]
        value = float(mantissa) / power if exponent < 0 else float(mantissa) * power
        if mantissa <= _EXACT_MANTISSA and abs(exponent) <= _EXACT_POWERS:
            return sign * value, end  # one rounding of two exact numbers
        low, high = value * (1 - 2.0**-49), value * (1 + 2.0**-49)
        if not all_bits and high < FLOAT32_EXACT_LIMIT and np.float32(low) == np.float32(high):
            return sign * value, end
    return _strtod(text, start), end
