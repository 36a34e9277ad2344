"""Quantization of gradients to integers, whose sums do not depend on the order of addition.

Gradients are int16 while few rows underflow that precision. Otherwise they are int64, with as many bits as
a 64-bit sum over all rows allows. Rounding is stochastic.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ooc_boost.kernels.intrinsics import float32_to_bits, with_columns
from ooc_boost.kernels.jit import Array, inline, kernel, uint32, uint64
from ooc_boost.kernels.random import draw

# The columns of a tree's int64 counters: the float32 bits of the maximum magnitudes, a row count, and sums.
MAX_G, MAX_H, N_UNDERFLOWS, SUM_G, SUM_H = range(5)
N_COUNTERS = 5

_INT16_BITS = 15
_MAX_UNDERFLOW_FRACTION = 1 / 256
_HEADROOM = 1.25  # factor by which the maximum magnitude may grow before the next round
_MAX_UNUSED_BITS = 3
_HESSIAN_UNDERFLOW_UNITS = 4


@dataclass(frozen=True)
class GradientStats:
    """The maximum magnitudes of one tree's gradients, and the fraction of rows that underflow int16."""

    max_g: float
    max_h: float
    underflow_fraction: float


@dataclass(frozen=True)
class QuantizationScale:
    """Gradient magnitudes are below 2^g_exponent, and hessians below 2^h_exponent.

    Checkpoints store the fields in this order.
    """

    g_exponent: int = 0
    h_exponent: int = 0
    use_int64: bool = False

    def count_bits(self, n_rows: int) -> int:
        """Return the magnitude bits of a quantized value, such that a sum over `n_rows` cannot overflow."""
        return min(62 - n_rows.bit_length(), 50) if self.use_int64 else _INT16_BITS

    def get_units(self, n_rows: int) -> tuple[float, float]:
        """Return the gradient and the hessian that the integer 1 represents."""
        n_bits = self.count_bits(n_rows)
        return 2.0 ** (self.g_exponent - n_bits), 2.0 ** (self.h_exponent - n_bits)

    def get_underflow_limits(self) -> tuple[float, float]:
        """Return the gradient and hessian magnitudes below which a nonzero value underflows int16."""
        return (
            2.0 ** (self.g_exponent - _INT16_BITS),
            _HESSIAN_UNDERFLOW_UNITS * 2.0 ** (self.h_exponent - _INT16_BITS),
        )

    def is_valid_for(self, stats: GradientStats) -> bool:
        """Return whether gradients with `stats` were quantized without overflow or excessive underflow."""
        return self._matches_range(stats) and (
            self.use_int64 or stats.underflow_fraction <= _MAX_UNDERFLOW_FRACTION
        )

    def compute_next_scale(self, stats: GradientStats) -> QuantizationScale:
        """Return the scale for the next pass, with headroom above the maxima in `stats`."""
        use_int64 = self.use_int64
        # The underflow count is relative to the exponents, so it is meaningless if they were wrong.
        if self._matches_range(stats):
            use_int64 = stats.underflow_fraction > _MAX_UNDERFLOW_FRACTION / 2
        return QuantizationScale(
            _compute_exponent(stats.max_g, self.g_exponent),
            _compute_exponent(stats.max_h, self.h_exponent),
            use_int64,
        )

    def _matches_range(self, stats: GradientStats) -> bool:
        return _is_in_range(stats.max_g, self.g_exponent) and _is_in_range(stats.max_h, self.h_exponent)


def _is_in_range(magnitude: float, exponent: int) -> bool:
    lower_limit: float = 2.0 ** (exponent - _MAX_UNUSED_BITS)
    upper_limit: float = 2.0**exponent * (1 - 2.0**-_INT16_BITS)
    return magnitude == 0 or lower_limit <= magnitude <= upper_limit


def _compute_exponent(magnitude: float, default: int) -> int:
    return math.frexp(magnitude * _HEADROOM)[1] if magnitude else default


class QuantizationParams(NamedTuple):
    """The constants with which one tree's gradients are quantized in one pass."""

    units: tuple[float, float]
    max_integer: float
    underflow_limits: tuple[float, float]
    rounding_key: np.uint64


@inline
def _update_range_counters(grad: Array, hess: Array, limit_g: float, limit_h: float, counters: Array) -> None:
    """Magnitudes are compared by their bit patterns, in which NaN is the maximum."""
    magnitude_mask = uint32(0x7FFF_FFFF)
    below_g = uint32(float32_to_bits(limit_g) - uint32(1))
    below_h = uint32(float32_to_bits(limit_h) - uint32(1))
    max_g = max_h = n_underflows = uint32(0)
    for row in range(uint64(len(grad))):
        g = uint32(float32_to_bits(grad[row]) & magnitude_mask)
        h = uint32(float32_to_bits(hess[row]) & magnitude_mask)
        max_g, max_h = max(max_g, g), max(max_h, h)
        # Subtracting 1 wraps zero to the maximum, so zero does not count as an underflow.
        underflows = (uint32(g - uint32(1)) < below_g) | (uint32(h - uint32(1)) < below_h)
        n_underflows = uint32(n_underflows + uint32(underflows))
    counters[MAX_G] = max(counters[MAX_G], max_g)
    counters[MAX_H] = max(counters[MAX_H], max_h)
    counters[N_UNDERFLOWS] += n_underflows


@kernel
def quantize_gradients(
    grad: Array, hess: Array, params: QuantizationParams, first_row: int, out: Array, counters: Array
) -> None:
    """Write float32[rows] `grad` and `hess` to `out`, which is int16 or int64 [rows, 2].

    Also updates `counters`, int64[N_COUNTERS], unless it is empty.
    """
    out = with_columns(out, 2)
    g_factor, h_factor = 1 / params.units[0], 1 / params.units[1]
    limit = params.max_integer
    sum_g = sum_h = 0
    for row in range(uint64(len(grad))):
        bits = draw(params.rounding_key, uint64(first_row) + row)
        g = np.floor(grad[row] * g_factor + np.int32(bits & uint32(0xFFFF)) * 2.0**-16)
        h = np.floor(hess[row] * h_factor + np.int32(bits >> uint32(16)) * 2.0**-16)
        # A value is out of range only under a scale that will be rejected. NaN becomes the limit.
        out[row, 0] = g if abs(g) < limit else limit
        out[row, 1] = h if abs(h) < limit else limit
        sum_g += out[row, 0]
        sum_h += out[row, 1]
    if len(counters):
        _update_range_counters(grad, hess, params.underflow_limits[0], params.underflow_limits[1], counters)
        counters[SUM_G] += sum_g
        counters[SUM_H] += sum_h
