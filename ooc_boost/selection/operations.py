"""Comparisons and arithmetic on stored values, which track what their rounding leaves undecided."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT, Strings
from ooc_boost.kernels.jit import Array

type Operator = Callable[[Any, Any], Any]

# Three-valued logic: `and` is the minimum, `or` the maximum, and `not` the difference from TRUE.
FALSE, NULL, TRUE = np.arange(3, dtype=np.uint8)
SIGNIFICANT_DIGITS = 7  # of a float32
_FLOAT64_EXACT_LIMIT = 2.0**53
_LOW_MANTISSA_MASK = (1 << 41) - 1  # of a float64; the other 11 bits hold fractions such as 0.25 and 99.5


class Truth(NamedTuple):
    """The lowest and the highest truth value that each row may have. They differ where it is undecided."""

    low: Any
    high: Any

    @classmethod
    def from_booleans(cls, is_true: Any, is_undecided: Any = np.False_) -> Truth:
        return cls((is_true & ~is_undecided) * TRUE, (is_true | is_undecided) * TRUE)

    def negate(self) -> Truth:
        return Truth(TRUE - self.high, TRUE - self.low)

    def combine(self, other: Truth, function: Operator) -> Truth:
        return Truth(function(self.low, other.low), function(self.high, other.high))


UNDECIDED = Truth(FALSE, TRUE)


@dataclass(frozen=True)
class Numbers:
    """Values of which those below `rounding_limit` in magnitude were rounded to float32. NaN is missing."""

    values: Array  # float64[rows], or float64[1] for a literal
    rounding_limit: float = 0.0


@dataclass(frozen=True)
class Intervals:
    """Bounds on the results that arithmetic on the source's values would have. NaN is missing."""

    low: Array
    high: Array


@dataclass(frozen=True)
class Text:
    codes: Array  # int[rows]: indices into `names`, and -1 for missing
    names: Strings  # sorted

    def map_names(self, by_name: Array, missing: Any) -> Array:
        """Return the entry of `by_name` for each row, and `missing` for rows without a name."""
        return np.append(by_name, missing)[self.codes]


def round_values(values: Array, limit: float) -> Array:
    """Return `values`, with those below `limit` in magnitude rounded to float32."""
    return np.where(np.abs(values) < limit, values.astype(np.float32), values) if limit else values


def _is_identified(numbers: Numbers, limit: float) -> Array:
    """Return whether each value is the one that its rounding under `limit` represents.

    A float32 represents an integer or a decimal of `SIGNIFICANT_DIGITS` digits.
    """
    values = numbers.values
    magnitudes = np.abs(values)
    exponents = SIGNIFICANT_DIGITS - 1 - np.floor(np.log10(magnitudes))
    scales = 10.0 ** np.abs(exponents)
    decimals = np.where(exponents > 0, np.round(values * scales) / scales, np.round(values / scales) * scales)
    is_short = round_values(decimals, numbers.rounding_limit) == values
    is_short |= (values == np.floor(values)) & (magnitudes < FLOAT32_EXACT_LIMIT)
    return np.where(magnitudes < limit, is_short, magnitudes < _FLOAT64_EXACT_LIMIT) | np.isinf(values)


def compare_numbers(function: Operator, left: Numbers | Intervals, right: Numbers | Intervals) -> Truth:
    if isinstance(left, Intervals) or isinstance(right, Intervals):
        left, right = to_intervals(left), to_intervals(right)
        is_inexact = (left.low < left.high) | (right.low < right.high)
        overlaps = (left.low <= right.high) & (right.low <= left.high)
        return Truth.from_booleans(function(left.low, right.low), is_inexact & overlaps)
    # Rounding is monotonic, so it can only turn an inequality into a tie.
    limit = max(left.rounding_limit, right.rounding_limit)
    rounded = round_values(left.values, limit), round_values(right.values, limit)
    is_undecided = rounded[0] == rounded[1]
    if is_undecided.any():
        # A tie with a literal depends on the literal only.
        operands = [side for side in (left, right) if len(side.values) == 1] or [left, right]
        is_undecided &= ~np.logical_and.reduce([_is_identified(side, limit) for side in operands])
    return Truth.from_booleans(function(*rounded), is_undecided)


def match_numbers(numbers: Numbers, literals: Array) -> Truth:
    """Return whether each value is one of the float64 `literals`."""
    rounded = round_values(literals, numbers.rounding_limit)
    is_identified = _is_identified(Numbers(literals), numbers.rounding_limit)
    is_match = np.isin(numbers.values, rounded[is_identified])
    return Truth.from_booleans(is_match, np.isin(numbers.values, rounded[~is_identified]) & ~is_match)


def compare_text(function: Operator, left: Text, right: Text | bytes) -> Truth:
    """Compare by bytes, which for UTF-8 is by code points."""
    if isinstance(right, bytes):
        # An absent name ranks between its neighbours.
        rank = (bisect_left(left.names, right) + bisect_right(left.names, right) - 1) / 2
        return Truth.from_booleans(function(np.where(left.codes < 0, np.nan, left.codes), rank))
    names = left.names.tolist(), right.names.tolist()
    ranks = {name: rank for rank, name in enumerate(sorted({*names[0], *names[1]}))}
    left_ranks, right_ranks = (
        side.map_names(np.array([ranks[name] for name in side_names]), np.nan)
        for side, side_names in zip((left, right), names, strict=True)
    )
    return Truth.from_booleans(function(left_ranks, right_ranks))


def match_text(text: Text, literals: Sequence[bytes]) -> Truth:
    """Return whether each row's name is one of `literals`."""
    is_match = np.zeros(len(text.names), bool)
    for literal in literals:
        index = bisect_left(text.names, literal)
        if index < len(is_match) and text.names[index] == literal:
            is_match[index] = True
    return Truth.from_booleans(text.map_names(is_match, False))


def to_intervals(numbers: Numbers | Intervals) -> Intervals:
    """Return the values that round to `numbers`. Integers and short binary fractions count as exact."""
    if isinstance(numbers, Intervals):
        return numbers
    values = numbers.values
    magnitudes = np.abs(values)
    is_exact = (values == np.floor(values)) & (magnitudes < FLOAT32_EXACT_LIMIT)
    is_exact |= (values.view(np.uint64) & _LOW_MANTISSA_MASK == 0) | (magnitudes >= numbers.rounding_limit)
    errors = np.where(is_exact, 0, magnitudes * 2.0**-23)
    return _widen_large_values(Intervals(values - errors, values + errors))


def _widen_large_values(intervals: Intervals) -> Intervals:
    """From 2^53, float64 has rounded the source's integers, and it rounds the results of arithmetic."""
    low, high = (
        np.where(
            np.isfinite(bounds) & (np.abs(bounds) >= _FLOAT64_EXACT_LIMIT),
            np.nextafter(bounds, direction),
            bounds,
        )
        for bounds, direction in ((intervals.low, -np.inf), (intervals.high, np.inf))
    )
    return Intervals(low, high)


def apply_arithmetic(function: Operator, left: Intervals, right: Intervals) -> Intervals:
    """Return bounds on `function` from its corners. They are infinite across a discontinuity."""

    def evaluate_corners(corner_function: Operator) -> Array:
        return np.array(
            [corner_function(a, b) for a in (left.low, left.high) for b in (right.low, right.high)]
        )

    def spans_zero(intervals: Intervals) -> Any:
        return (intervals.low <= 0) & (intervals.high >= 0) & (intervals.low < intervals.high)

    corners = evaluate_corners(function)
    is_nan = np.isnan(corners)
    is_unbounded = is_nan.any(axis=0) & ~is_nan.all(axis=0)
    for intervals in (left, right):
        is_unbounded |= np.isneginf(intervals.low) & np.isposinf(intervals.high)
    if function in (operator.truediv, operator.floordiv, operator.mod):
        is_unbounded |= spans_zero(right)
    if function is operator.mod:
        is_unbounded |= np.ptp(evaluate_corners(operator.floordiv), axis=0) > 0
    if function is operator.pow:
        is_unbounded |= spans_zero(left)
    is_unbounded &= ~np.isnan(left.low) & ~np.isnan(right.low)
    low = np.where(is_unbounded, -np.inf, corners.min(axis=0))
    return _widen_large_values(Intervals(low, np.where(is_unbounded, np.inf, corners.max(axis=0))))


def negate_numbers(numbers: Numbers | Intervals) -> Numbers | Intervals:
    if isinstance(numbers, Numbers):
        return Numbers(-numbers.values, numbers.rounding_limit)
    return Intervals(-numbers.high, -numbers.low)


def compute_magnitudes(numbers: Numbers | Intervals) -> Numbers | Intervals:
    if isinstance(numbers, Numbers):
        return Numbers(np.abs(numbers.values), numbers.rounding_limit)
    low = np.maximum(np.maximum(numbers.low, -numbers.high), 0)
    return Intervals(low, np.maximum(-numbers.low, numbers.high))
