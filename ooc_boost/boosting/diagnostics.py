"""Conditions in the training data under which a model learns less than the user expects."""

from collections.abc import Sequence

import numpy as np

from ooc_boost.boosting.objective_config import MAX_EXACT_INTEGER, ObjectiveConfig
from ooc_boost.model import Tree

_MIN_MEAN_HUBER_HESSIAN = 0.01  # It is about the slope divided by a typical residual.
_MIN_LABEL_STEPS = 100  # float32 values between the lowest label and the highest


def describe_label_rounding(config: ObjectiveConfig) -> str | None:
    """Return a warning if float32 has too few values in the range of the regression labels."""
    low = config.labels.low
    high = config.labels.high
    if config.classes is not None or low is None or high is None:
        return None
    magnitude = max(abs(low), abs(high))
    step = float(np.spacing(np.float32(magnitude / 2))) * 2  # The largest float32 has no spacing.
    if high - low >= _MIN_LABEL_STEPS * step or (high == low and magnitude < MAX_EXACT_INTEGER):
        return None
    return (
        f"The labels run from {low!r} to {high!r}, where float32 values are {step:g} apart, so training "
        "cannot tell most of them apart. Subtract a constant from the labels, such as their mean."
    )


def describe_small_weights(config: ObjectiveConfig, trees: Sequence[Tree], mean_weight: float) -> str | None:
    """Return a warning if the row weights are why none of one round's `trees` has a split."""
    params = config.params
    if mean_weight >= 1 or any(len(tree.left) > 1 for tree in trees):
        return None
    hessian_sum = max(float(tree.cover[0]) for tree in trees)
    if hessian_sum >= max(2 * params.min_child_weight, params.reg_lambda):
        return None
    return (
        f"No tree can split, because the row weights are too small: they average {mean_weight:.3g}, and the "
        f"hessians sum to {hessian_sum:.3g}, against --min-child-weight {params.min_child_weight:g} and "
        f"--reg-lambda {params.reg_lambda:g}. Multiply the weights by {1 / mean_weight:.3g}."
    )


def describe_small_slope(config: ObjectiveConfig, trees: Sequence[Tree], total_weight: float) -> str | None:
    """Return a warning if nearly all residuals lie where the pseudo-Huber loss has almost no curvature."""
    if config.name != "reg:pseudohubererror" or config.custom is not None:
        return None
    mean_hessian = max(float(tree.cover[0]) for tree in trees) / total_weight
    slope = config.params.huber_slope
    if mean_hessian >= _MIN_MEAN_HUBER_HESSIAN * config.params.subsample:
        return None
    return (
        f"The residuals are far larger than --huber-slope {slope:g}: hessians average {mean_hessian:.2g}, "
        "so the trees may learn almost nothing. Set it near the size of a typical residual."
    )
