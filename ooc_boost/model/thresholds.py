"""Conversion of thresholds between canonical values, which are float64 from 2^24, and XGBoost's float32."""

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT
from ooc_boost.kernels.jit import Array


def to_float32(values: Array) -> Array:
    """Return the nearest float32 values, or infinity on overflow."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def narrow_thresholds(thresholds: Array) -> Array:
    """Return the float32 thresholds that best reproduce the splits of `thresholds` on float32 values.

    Small values are float32 already, so rounding up splits them identically. Large values reach XGBoost
    rounded to nearest, and a value that equals its threshold must still go right.
    """
    nearest = to_float32(thresholds)
    too_low = (nearest < thresholds) & (np.abs(thresholds) < FLOAT32_EXACT_LIMIT)
    nearest[too_low] = np.nextafter(nearest[too_low], np.float32(np.inf))
    return nearest


def widen_thresholds(thresholds: Array) -> Array:
    """Return the float64 thresholds that split canonical values as XGBoost does after rounding them."""
    wide = thresholds.astype(np.float64)
    large = np.isfinite(wide) & (np.abs(wide) >= FLOAT32_EXACT_LIMIT)
    with np.errstate(over="ignore"):
        below = np.nextafter(thresholds[large], np.float32(-np.inf))
    halfway = (wide[large] + np.maximum(below.astype(np.float64), -(2.0**128))) / 2
    wide[large] = np.where(to_float32(halfway) == below, np.nextafter(halfway, np.inf), halfway)
    return wide


def is_changed_by_float32(thresholds: Array) -> Array:
    """Return which `thresholds` are large, inexact in float32, and not the result of `widen_thresholds`."""
    nearest = to_float32(thresholds)
    is_inexact = (
        np.isfinite(thresholds) & (np.abs(thresholds) >= FLOAT32_EXACT_LIMIT) & (nearest != thresholds)
    )
    if is_inexact.any():
        is_inexact[is_inexact] = widen_thresholds(nearest[is_inexact]) != thresholds[is_inexact]
    result: Array = is_inexact
    return result
