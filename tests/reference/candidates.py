"""The split candidates of `exact` and `approx`, computed naively for the reference trainer."""

import numpy as np

from tests.reference.trainer import Candidate

FLOAT32_MAX = float(np.finfo(np.float32).max)


def compute_midpoint(low, high):
    with np.errstate(over="ignore", invalid="ignore"):
        middle = float((np.float32(low) + np.float32(high)) / np.float32(2))
        return middle if low < middle <= high and float(np.float32(low)) < middle else high


def compute_outer_threshold(last_value, sign):
    with np.errstate(over="ignore", invalid="ignore"):
        last_value = np.float32(last_value)
        threshold = float(last_value + sign * (abs(last_value) + np.float32(1e-6)))
    return -sign * FLOAT32_MAX if np.isnan(threshold) else threshold


def list_exact_candidates(values, complete_column, absent_is_zero=False):
    """Return every threshold, in the order in which XGBoost's `exact` tries them."""
    is_missing = np.isnan(values)
    distinct = np.unique(values[~is_missing]).tolist()
    if absent_is_zero:
        ascending = [*(value for value in distinct if value < 0), 0.0]
        descending = [*(value for value in distinct[::-1] if value > 0), 0.0]
        forward = list(map(compute_midpoint, ascending, ascending[1:], strict=False))
        backward = list(map(compute_midpoint, descending[1:], descending, strict=False))
    elif distinct:
        midpoints = list(map(compute_midpoint, distinct, distinct[1:], strict=False))
        forward = [*midpoints, compute_outer_threshold(distinct[-1], 1)]
        backward = [*midpoints[::-1], compute_outer_threshold(distinct[0], -1)]
        if distinct[-1] == np.inf:
            forward.pop()
        is_absent = np.isnan(complete_column)
        if not is_absent.any() or len(np.unique(complete_column[~is_absent])) == 1:
            forward = []
    else:
        return []
    return [
        *(Candidate(values < threshold, False, threshold) for threshold in forward),
        *(Candidate((values < threshold) | is_missing, True, threshold) for threshold in backward),
    ]


def compute_max_bin_fraction(values, weights, cuts):
    """Return the largest fraction of the weight strictly between two cuts, or the last cut and the
    maximum.
    """
    is_interior = ~np.isnan(values) & ~np.isin(values, [*cuts, np.nanmax(values)])
    bin_weights = np.bincount(np.searchsorted(cuts, values[is_interior]), weights[is_interior], minlength=1)
    return bin_weights.max() / weights[~np.isnan(values)].sum()
