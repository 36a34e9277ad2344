"""The interface of objectives, and the functions that several of them share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.params import TrainParams
from ooc_boost.params.objective_tasks import REGRESSION_TASKS, LearningTask, get_task
from ooc_boost.runtime.scan import Scan

FLOAT32_MAX = float(np.finfo(np.float32).max)
MIN_HESSIAN = np.float32(1e-16)


class Objective(ABC):
    """A loss function. After `prepare`, its methods may be called concurrently."""

    name: str
    default_metric: str
    n_outputs = 1
    default_max_cat_to_onehot = 4
    label_range = (-FLOAT32_MAX, FLOAT32_MAX)  # inclusive; class indices for classifiers
    label_range_message = "Labels must lie between -3.4e38 and 3.4e38."
    has_bounded_gradients = False  # Without row weights, |g| and h stay below a small constant.
    leaf_quantile: tuple[float, ...] | None = None  # by output: the level that the leaves are refitted to
    has_smoothed_leaves = False  # The refit gives smoothed medians instead of exact quantiles.
    param_names: tuple[str, ...] = ()  # the fields of TrainParams that define the loss
    work_bytes_per_row = 0  # allocated by one call of `compute_gradients`

    def __init__(self, params: TrainParams) -> None:
        self.params = params

    @property
    def task(self) -> LearningTask:
        return get_task(self.name)

    @property
    def saved_params(self) -> dict[str, Any]:
        """The parameters that are saved with the model."""
        return {name: getattr(self.params, name) for name in self.param_names}

    def find_invalid_label(self, labels: Array) -> tuple[int, str] | None:
        """Return the index of the first label outside `label_range` and an error message, or None."""
        is_invalid = (labels < self.label_range[0]) | (labels > self.label_range[1])
        if not is_invalid.any():
            return None
        row = int(is_invalid.argmax())
        return row, f"{self.name} cannot take the label {labels[row]:g}. {self.label_range_message}"

    def prepare(self, scan: Scan) -> None:  # noqa: B027
        """Read all training rows once, before any gradients. Their margins are the offsets, or 0."""

    @abstractmethod
    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        """Write the weighted derivatives at `rows.margin` to two float32[n_outputs, n_rows] arrays."""

    def fit_base_score(self, scan: Scan) -> tuple[float, ...]:
        """Return the prediction before any tree, as the model file stores it. Margins are ignored."""
        return round_to_float32([compute_mean_label(scan)])

    def fit_intercept(self, scan: Scan) -> Array:
        """Return float32[n_outputs], the constants that fit best when added to the offsets in the margins.

        This default is valid for a loss of the residual, and for one that is invariant under adding the same
        offset to all outputs.
        """
        if self.task in REGRESSION_TASKS:
            scan = scan.map(lambda rows: replace(rows, label=rows.label - rows.margin[0]))
        return self.compute_base_margin(self.fit_base_score(scan))

    def get_neutral_base_score(self) -> tuple[float, ...]:
        """Return the base score that corresponds to margins of zero."""
        margin = np.zeros((self.n_outputs, 1), np.float32)
        return round_to_float32((self.transform(margin) if self.n_outputs == 1 else margin)[:, 0].tolist())

    def compute_base_margin(self, base_score: Sequence[float]) -> Array:
        """Return the margins of `base_score` as float32[n_outputs]. A single value applies to all outputs."""
        if len(base_score) not in (1, self.n_outputs):
            raise InputError(
                f"base_score has {len(base_score)} values, but {self.name} takes {self.n_outputs} here."
            )
        if not all(abs(score) <= FLOAT32_MAX for score in base_score):
            raise InputError(f"base_score cannot be {list(base_score)}: it must be finite in float32.")
        return np.full(
            self.n_outputs, [self._apply_link(score) for score in round_to_float32(base_score)], np.float32
        )

    def transform(self, margin: Array) -> Array:
        """Apply the inverse link function.

        The result has the shape of `margin`, and may be `margin` itself.
        """
        return margin

    def bind_transform(self, margin: Array, response: Array) -> Callable[[], object]:
        """Return a function that writes `transform(margin)` to `response`. Both are C-ordered."""
        return lambda: np.copyto(response, self.transform(margin))

    def _apply_link(self, score: float) -> float:
        return score


def apply_weights(weight: Array | None, grad: Array, hess: Array) -> None:
    """Multiply `grad` and `hess` by `weight` in place."""
    if weight is not None:
        grad *= weight
        hess *= weight


def round_to_float32(values: Sequence[float]) -> tuple[float, ...]:
    return tuple(float(np.float32(value)) for value in values)


def sum_weighted(values: Array, weight: Array | None) -> float:
    """Return the float64 sum of `values` times `weight`."""
    return float(
        values.sum(dtype=float) if weight is None else np.multiply(values, weight, dtype=float).sum()
    )


def compute_mean_label(scan: Scan) -> float:
    """Return the weighted mean of the labels over all ranks."""

    def compute_terms(rows: MarginBatch) -> tuple[float, float]:
        weight_sum = len(rows.label) if rows.weight is None else rows.weight.sum(dtype=float)
        return sum_weighted(rows.label, rows.weight), weight_sum

    total, weight = scan.sum_terms(2, compute_terms)
    return total / require_positive_weight(weight)


def require_positive_weight(total_weight: float) -> float:
    """Return `total_weight`, or raise InputError unless it is positive and finite."""
    if not 0 < total_weight < math.inf:
        raise InputError("No training row has a weight above zero. Check the --weight column.")
    return total_weight
