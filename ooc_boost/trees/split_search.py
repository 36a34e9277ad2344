"""The best split of a numeric feature at one node, from the gradient sums of its bins: int64[bins, 2].

Few features improve on a node's best split, so all boundaries are first screened in a vectorized loop.
Without constraints, children with sums (g, L) and (G - g, R), whose hessians include lambda and add up to T,
score G^2 / T + T * separation, where separation = (g - G L / T)^2 / (L R). Constraints only lower the score.
"""

from typing import NamedTuple

import numpy as np

from ooc_boost.kernels.intrinsics import bits_to_float64, make_view_at, view_as, with_columns
from ooc_boost.kernels.jit import Array, inline, subroutine, uint64
from ooc_boost.trees.split_gain import (
    UNCONSTRAINED,
    Record,
    SplitParams,
    compute_split_gain,
    get_score_threshold,
    update_best_split,
)

_NO_ZERO_BIN = -1
_FLOAT32_MIN = float(np.finfo(np.float32).min)
# The rows of the float scratch: the prefix sums as int64 and as floats, and two rows of separations.
_PREFIX_G, _PREFIX_H, _FLOAT_G, _FLOAT_H, _SEPARATIONS = range(5)
_VECTOR_BINS = 16  # Padding to a multiple of this spares the vectorized loop its scalar remainder.
_TOLERANCE = 1 - 1e-6  # The screen subtracts rounded floats, and must not reject a candidate for that.


class Screen(NamedTuple):
    """The constants of one node's screening, in the units of its integer sums."""

    reg_lambda: float
    total: float  # T
    slope: float  # G / T
    min_child: float  # the lower bound of L and R
    min_product: float  # of L R, which is equivalent
    score_factor: float  # A score times this, minus `slope` squared, is its separation.


@inline
def find_zero_bin(params: SplitParams, cuts: Array, n_bins: int) -> int:
    """Return the bin that absent values belong to if they count as zeros, and otherwise -1."""
    zero_bin = _NO_ZERO_BIN
    while params.absent_is_zero and zero_bin + 1 < n_bins and cuts[zero_bin + 1] <= 0:
        zero_bin += 1
    return zero_bin


def compute_missing_thresholds(min_values: Array) -> Array:
    """Return the thresholds that separate missing values from present ones, which start at `min_values`."""
    return np.where(min_values < _FLOAT32_MIN, -np.inf, _FLOAT32_MIN)


@inline
def create_screen(params: SplitParams, node: Record) -> Screen:
    reg_lambda = params.reg_lambda / node.h_unit
    total = node.h + 2 * reg_lambda
    min_child = reg_lambda + params.min_child_weight / node.h_unit * _TOLERANCE - total * 1e-15
    min_product = min_child * (total - min_child) * _TOLERANCE
    score_factor = node.h_unit / (node.g_unit * node.g_unit * total)
    return Screen(reg_lambda, total, node.g / total, min_child, min_product, score_factor)


@inline
def _get_min_separation(screen: Screen, node: Record, gain: float) -> float:
    """Return a lower bound on the separation of any split with at least this `gain`."""
    return (get_score_threshold(node, gain) * screen.score_factor - screen.slope * screen.slope) * _TOLERANCE


@inline
def _to_float(value: int) -> float:
    """Convert an int64 through the mantissas of two floats, since AVX2 has no instruction for it."""
    high = bits_to_float64(uint64(value) >> uint64(32) ^ uint64(0x4530_0000_8000_0000))
    low = bits_to_float64(uint64(value) & uint64(0xFFFF_FFFF) | uint64(0x4330_0000_0000_0000))
    return float(high - (2.0**84 + 2.0**63 + 2.0**52) + low)


@inline
def _get_separation_terms(screen: Screen, g: float, left: float) -> tuple[float, float]:
    """Return the numerator and the denominator."""
    deviation = g - screen.slope * left
    return deviation * deviation, left * (screen.total - left)


@inline
def may_separate(screen: Screen, node: Record, min_gain: float, bins: Array) -> bool:
    """Return whether any set of `bins` may reach `min_gain`: a quick test for a feature with few rows."""
    bins = with_columns(bins, 2)
    max_g = present_h = 0
    for bin_index in range(uint64(len(bins))):
        max_g += abs(bins[bin_index, 0])
        present_h += bins[bin_index, 1]
    max_child = present_h + screen.reg_lambda
    deviation = max_g + abs(screen.slope) * max_child
    min_numerator = _get_min_separation(screen, node, min_gain) * max(screen.min_product, 0.0)
    return bool((max_child >= screen.min_child) & (deviation * deviation > min_numerator))


@subroutine
def _has_candidate(
    screen: Screen, min_separation: float, extra: tuple[float, float], float_g: Array, float_h: Array
) -> bool:
    extra_g, extra_h = extra
    n_candidates = 0
    for boundary in range(uint64(len(float_g))):
        numerator, product = _get_separation_terms(
            screen, float_g[boundary] + extra_g, float_h[boundary] + extra_h
        )
        n_candidates += (numerator > min_separation * product) & (product >= screen.min_product)
    return n_candidates > 0


@subroutine
def _convert_to_floats(integers: Array, floats: Array) -> None:
    for index in range(uint64(len(floats))):
        floats[index] = _to_float(integers[index])


@inline
def screen_boundaries(screen: Screen, node: Record, min_gain: float, bins: Array, scratch: Array) -> bool:
    """Return whether a boundary of `bins` may reach `min_gain`. If so, `scratch` has their prefix sums."""
    bins = with_columns(bins, 2)
    n_bins = uint64(len(bins))
    prefix_g, prefix_h = view_as(scratch[_PREFIX_G], np.int64), view_as(scratch[_PREFIX_H], np.int64)
    present_g = present_h = 0
    for boundary in range(n_bins):
        prefix_g[boundary], prefix_h[boundary] = present_g, present_h
        present_g, present_h = present_g + bins[boundary, 0], present_h + bins[boundary, 1]
    if present_h == 0 or present_h + screen.reg_lambda < screen.min_child:
        return False
    prefix_g[n_bins], prefix_h[n_bins] = present_g, present_h
    missing_g, missing_h = node.g - present_g, node.h - present_h
    min_separation = _get_min_separation(screen, node, min_gain)
    if len(bins) == 1:  # as in one-hot data
        numerator, product = _get_separation_terms(screen, float(present_g), present_h + screen.reg_lambda)
        return bool((numerator > min_separation * product) & (product >= screen.min_product))
    n_padded = len(bins)
    if n_padded > _VECTOR_BINS // 2:
        n_padded = (n_padded + _VECTOR_BINS - 1) & -_VECTOR_BINS
        for padding in range(uint64(_VECTOR_BINS)):
            prefix_g[n_bins + padding] = prefix_h[n_bins + padding] = 0  # repeats boundary 0
        prefix_g[n_bins], prefix_h[n_bins] = present_g, present_h
    float_g, float_h = scratch[_FLOAT_G][:n_padded], scratch[_FLOAT_H][:n_padded]
    _convert_to_floats(prefix_g, float_g)
    _convert_to_floats(prefix_h, float_h)
    if _has_candidate(screen, min_separation, (0.0, screen.reg_lambda), float_g, float_h):
        return True
    missing = float(missing_g), missing_h + screen.reg_lambda
    return (missing_g != 0 or missing_h != 0) and _has_candidate(
        screen, min_separation, missing, float_g, float_h
    )


@inline
def _get_boundary(step: int, n_bins: int) -> int:
    return step if step < n_bins else 0 if step == n_bins else 2 * n_bins - step


@subroutine
def search_boundaries(
    params: SplitParams,
    node: Record,
    best: Record,
    feature: int,
    direction: int,
    n_bins: int,
    zero_bin: int,
    scratch: Array,
) -> None:
    """Update `best` with the prefix sums that `screen_boundaries` has left in `scratch`.

    They are tried in XGBoost's order: forward with missing values right, then missing against present values,
    then backward with missing values left. Missing values count as zeros if there is a `zero_bin`.
    """
    prefix_g, prefix_h = view_as(scratch[_PREFIX_G], np.int64), view_as(scratch[_PREFIX_H], np.int64)
    missing_g, missing_h = node.g - prefix_g[n_bins], node.h - prefix_h[n_bins]
    screen = create_screen(params, node)
    # The candidates in their order. Step `n_bins` is boundary 0, and later steps go backward.
    n_steps = 2 * n_bins if (missing_g != 0 or missing_h != 0) and zero_bin == _NO_ZERO_BIN else n_bins
    first_left = (
        n_bins if zero_bin == _NO_ZERO_BIN else zero_bin + 1
    )  # the first step with missing values left
    separations = make_view_at(scratch[_SEPARATIONS], scratch[_SEPARATIONS].ctypes.data, n_steps)
    top_step = 0
    top_separation = -np.inf
    for index in range(1, n_steps):
        boundary = uint64(_get_boundary(index, n_bins))
        g = prefix_g[boundary] + (index >= first_left) * missing_g
        h = prefix_h[boundary] + (index >= first_left) * missing_h
        numerator, product = _get_separation_terms(screen, float(g), h + screen.reg_lambda)
        separations[uint64(index)] = numerator / product if product >= screen.min_product else -np.inf
        if separations[uint64(index)] > top_separation:
            top_step, top_separation = index, separations[uint64(index)]

    # The most separated candidate only raises the threshold, so that ties still go to the earlier one.
    min_separation = _get_min_separation(screen, node, best.gain)
    step = top_step if top_step else n_steps
    is_probe = True
    while step < n_steps:
        boundary = _get_boundary(step, n_bins)
        missing_left = step >= first_left
        g, h = prefix_g[boundary] + missing_left * missing_g, prefix_h[boundary] + missing_left * missing_h
        # A split of missing from present values does not order the values, so no constraint applies.
        constraint = direction if boundary else UNCONSTRAINED
        if is_probe:
            gain = max(best.gain, compute_split_gain(params, node, constraint, g, h))
            min_separation = max(min_separation, min(top_separation, _get_min_separation(screen, node, gain)))
            is_probe = False
            step = 0
        elif update_best_split(params, node, best, feature, constraint, g, h):
            best.bin = boundary
            best.default_left = missing_left
        step += 1
        while step < n_steps and not separations[uint64(step)] >= min_separation:
            step += 1


def allocate_search_scratch(n_workers: int, max_bins: int) -> list[tuple[Array, Array]]:
    """Return each worker's float64[6, bins] and int32[3, bins], with padding."""
    float_scratch = np.empty((n_workers, 6, max_bins + 2 * _VECTOR_BINS))
    int_scratch = np.empty((n_workers, 3, max_bins + 2 * _VECTOR_BINS), np.int32)
    return list(zip(float_scratch, int_scratch, strict=True))
