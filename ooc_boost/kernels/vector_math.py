"""Elementary functions for kernels, in plain arithmetic.

The C library's versions stop a loop from vectorising, and their last bit depends on the machine. These
use only correctly rounded operations in a fixed order, so every CPU gives the same bits.
"""

from typing import Any

import numpy as np
lazy from numba import types

from ooc_boost.kernels.jit import inline, intrinsic

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
LN2 = 0.6931471805599453

_MIN_EXPONENT, _MAX_EXPONENT = np.float32(-87), np.float32(87)
_ROUNDER = np.float32(1.5 * 2**23)  # Adding this leaves the nearest integer in the low bits.
_LN2_HIGH, _LN2_LOW = np.float32(0.693359375), np.float32(LN2 - 0.693359375)
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


@intrinsic
def _reinterpret(_context: Any, value: Any) -> Any:
    """A float's bits as a signed integer of the same width, or the reverse."""
    floats, integers = (types.float32, types.float64), (types.int32, types.int64)
    result: Any = dict(zip(floats + integers, integers + floats, strict=True))[value]

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(value), generate


@inline
def _compute_scaled_exp(rest: Any, rounded: Any) -> Any:
    """2^n e^rest, where |rest| <= ln(2) / 2 and `rounded` is n + _ROUNDER. The series is Taylor's."""
    series = np.float32(1 / 5040) * rest + np.float32(1 / 720)
    series = series * rest + np.float32(1 / 120)
    series = series * rest + np.float32(1 / 24)
    series = series * rest + np.float32(1 / 6)
    series = series * rest + HALF
    power_of_two = _reinterpret(np.int32((_reinterpret(rounded) + 127) << 23))
    return (series * (rest * rest) + rest + ONE) * power_of_two


@inline
def exp(x: Any) -> Any:
    """e^x in float32. It saturates at e^-87 and e^87, so it and its inverse are normal numbers."""
    x = _MIN_EXPONENT if x < _MIN_EXPONENT else x
    x = _MAX_EXPONENT if x > _MAX_EXPONENT else x
    rounded = x * np.float32(1 / LN2) + _ROUNDER
    integer_part = rounded - _ROUNDER
    return _compute_scaled_exp(x - integer_part * _LN2_HIGH - integer_part * _LN2_LOW, rounded)


@inline
def exp2(x: Any) -> Any:
    """2^x in float32 for |x| <= 126, exact at integers."""
    rounded = x + _ROUNDER
    return _compute_scaled_exp((x - (rounded - _ROUNDER)) * np.float32(LN2), rounded)


@inline
def sigmoid(x: Any) -> Any:
    return ONE / (ONE + exp(-x))


@inline
def log(x: float) -> Any:
    """The natural logarithm of a positive, normal float64, to 12 digits."""
    exponent = (_reinterpret(x) - _SQRT_HALF_BITS) >> 52
    mantissa = _reinterpret(_reinterpret(x) - (exponent << 52))
    ratio = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for odd in range(15, 0, -2):
        series = series * ratio * ratio + 2 / odd
    return exponent * LN2 + series * ratio


@inline
def to_order_key(x: Any) -> Any:
    """Return an integer below 2^32 that sorts as the float32 `x` does. Both zeros get one key."""
    bits = np.int64(_reinterpret(x + ZERO))
    return (bits ^ ((bits >> 31) | 0x80000000)) & 0xFFFFFFFF
