"""The settings of the first generation of trials, from the size of the data and the number of rounds."""

import math
from typing import Any

from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.search.space import Choices, Range, SearchSpace

# The factors on the first trial's settings. For `max_depth`, the difference.
_VARIATIONS: tuple[dict[str, float], ...] = (
    {},
    {"eta": 0.5, "max_depth": 2, "colsample_bynode": 0.8},
    {"eta": 1.6, "reg_lambda": 10},
    {"eta": 1.3, "max_depth": -2, "min_child_weight": 0.2, "reg_lambda": 0.1},
    {"max_depth": 2, "min_child_weight": 5, "max_cat_threshold": 4},
    {"eta": 0.5, "min_child_weight": 0.1, "subsample": 0.8, "colsample_bynode": 0.6},
    {"max_depth": 2, "min_child_weight": 0.1, "reg_lambda": 10, "max_cat_threshold": 0.25},
    {"eta": 0.3, "max_depth": -2, "reg_lambda": 0.1, "subsample": 0.8, "colsample_bynode": 0.6},
)


def list_first_trials(spec: TrainingSpec, space: SearchSpace) -> list[dict[str, Any]]:
    """Return values within `space`. The first trial has all of them, and the others leave some open."""
    estimates = _estimate_settings(spec)
    trials = []
    for variation in _VARIATIONS:
        values = dict(estimates)
        for name, change in variation.items():
            values[name] = max(values[name] + change, 1) if name == "max_depth" else values[name] * change
        if not variation:
            values = vars(spec.params) | values
        trials.append({name: _find_nearest(space[name], values[name]) for name in space if name in values})
    return trials


def _estimate_settings(spec: TrainingSpec) -> dict[str, float]:
    """More rows support deeper trees and longer steps, and more rounds allow shorter steps."""
    row_count = spec.row_count
    return {
        "eta": 2 / math.sqrt(spec.params.rounds) * min(max((row_count / 1e6) ** 0.15, 0.4), 1.0),
        "max_depth": max(row_count.bit_length() - 9, 4),
        "min_child_weight": math.sqrt(row_count) / 20,
        "reg_lambda": math.sqrt(row_count) / 50,
        "subsample": 1.0,
        "colsample_bynode": 1.0,
        "max_cat_threshold": 64,
    }


def _find_nearest(dimension: Range | Choices, value: Any) -> Any:
    if isinstance(dimension, Range):
        return dimension.clip(value or 0)
    if isinstance(value, str):
        return value if value in dimension.values else dimension.values[0]
    return min(dimension.values, key=lambda choice: abs(choice - (value or 0)))
