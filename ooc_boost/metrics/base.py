"""The base classes of all metrics."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ooc_boost.data.batch import MarginBatch
from ooc_boost.errors import InputError

SINGLE_OUTPUT_TASKS = ("regression", "binary", "ranking")
ALL_TASKS = (*SINGLE_OUTPUT_TASKS, "multiclass", "multi-quantile")


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A metric's name and direction, and the data that it is defined for."""

    name: str
    maximize: bool = False
    tasks: tuple[str, ...] = SINGLE_OUTPUT_TASKS
    needs_groups: bool = False
    label_range: tuple[float, float] = (-math.inf, math.inf)  # inclusive; applies to single-output models

    def validate_task(self, task: str, has_groups: bool = False) -> None:
        """Raise InputError if this metric is undefined for `task`, or needs query groups that are absent."""
        if task not in self.tasks:
            suggestions = {
                "multiclass": "mlogloss or merror",
                "binary": "logloss or auc",
                "ranking": "ndcg or map",
                "multi-quantile": "quantile",
            }
            suggestion = suggestions.get(task, "rmse or mae")
            raise InputError(f"The metric {self.name} does not fit a {task} model. Try {suggestion}.")
        if self.needs_groups and not (has_groups or task == "ranking"):
            raise InputError(f"The metric {self.name} needs query groups. Name their column with --group.")

    def validate_rows(self, rows: MarginBatch) -> None:
        """Raise InputError if the output count or a label of `rows` is invalid for this metric."""
        if "multi-quantile" in self.tasks:  # Such a metric takes any output count and any label.
            return
        n_outputs = len(rows.margin)
        if n_outputs > 1 or self.tasks == ("multiclass",):
            self.validate_task("multiclass" if n_outputs > 1 else "regression")
        low, high = (0, n_outputs - 1) if n_outputs > 1 else self.label_range
        if low == -math.inf or not len(rows.label):
            return
        for label in (rows.label.min(), rows.label.max()):
            if not low <= label <= high:
                lower_bound = "above 0" if low > 0 else "of at least 0"
                allowed = lower_bound if high == math.inf else f"from {low:g} to {high:g}"
                raise InputError(
                    f"The metric {self.name} needs labels {allowed}, but one is {label:g}. "
                    "Check the labels, or choose another with --eval-metric."
                )


@dataclass(frozen=True, kw_only=True)
class MeanMetric(Metric):
    """A weighted mean over rows or query groups."""

    # Maps a batch of predictions to the sum of its weighted values and the sum of its weights.
    compute_sums: Callable[[MarginBatch], tuple[float, float]]
    finish: Callable[[float], float] = float  # maps the mean to the metric's value
