"""Losses on the residual: squared, pseudo-Huber, absolute and quantile error."""

from dataclasses import replace

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.objectives.base import (
    Objective,
    apply_weights,
    compute_mean_label,
    require_positive_weight,
    round_to_float32,
)
from ooc_boost.objectives.quantiles import ResidualCallback, compute_grouped_quantiles
from ooc_boost.objectives.smoothed_medians import compute_residual_scale
from ooc_boost.params import TrainParams
from ooc_boost.params.objective_tasks import LearningTask
from ooc_boost.runtime.scan import Scan

_SLOPE_PER_LABEL_SCALE = 0.3


class ClassWeightedObjective(Objective):
    """An objective that multiplies the weight of rows with label 1 by `scale_pos_weight`."""

    param_names = ("scale_pos_weight",)
    work_bytes_per_row = 4

    def _compute_row_weights(self, rows: MarginBatch) -> Array | None:
        if self.params.scale_pos_weight == 1:
            return rows.weight
        weight = np.empty(len(rows.label), np.float32)
        _fill_class_weights(rows.label, self.params.scale_pos_weight, weight)
        return weight if rows.weight is None else np.multiply(weight, rows.weight, out=weight)

    def _apply_class_weights(self, scan: Scan) -> Scan:
        return scan.map(lambda rows: replace(rows, weight=self._compute_row_weights(rows)))

    def _compute_mean_label(self, scan: Scan) -> float:
        return compute_mean_label(self._apply_class_weights(scan))


class SquaredError(ClassWeightedObjective):
    name = "reg:squarederror"
    default_metric = "rmse"

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        np.subtract(rows.margin, rows.label, out=grad)
        hess.fill(1)
        apply_weights(self._compute_row_weights(rows), grad, hess)

    def fit_base_score(self, scan: Scan) -> tuple[float, ...]:
        return round_to_float32([self._compute_mean_label(scan)])

    def fit_intercept(self, scan: Scan) -> Array:
        residuals = self._apply_class_weights(scan).map(
            lambda rows: replace(rows, label=rows.label - rows.margin[0])
        )
        return self.compute_base_margin([compute_mean_label(residuals)])


class PseudoHuberError(Objective):
    """The hessian is g / residual, the curvature of a quadratic upper bound, so no step overshoots."""

    name = "reg:pseudohubererror"
    default_metric = "mphe"
    param_names = ("huber_slope",)

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        _compute_pseudo_huber_gradients(rows.margin[0], rows.label, self.params.huber_slope, grad[0], hess[0])
        apply_weights(rows.weight, grad, hess)

    def fit_base_score(self, scan: Scan) -> tuple[float, ...]:
        # XGBoost takes one Newton step from zero, which diverges if the labels are far from zero.
        return _compute_label_quantile(scan, 0.5)


class AbsoluteError(Objective):
    """Splits are chosen for a pseudo-Huber loss, and leaves are refitted to smoothed medians.

    The slope of that loss depends on the labels and offsets only, so a resumed run computes the same one.
    """

    name = "reg:absoluteerror"
    default_metric = "mae"
    leaf_quantile = (0.5,)
    has_smoothed_leaves = True
    slope: float  # set by `prepare`

    def prepare(self, scan: Scan) -> None:
        labels = scan.map(lambda rows: replace(rows, label=rows.label - rows.margin[0]))
        median = np.float32(_compute_label_quantile(labels, 0.5)[0])
        scale, _ = compute_residual_scale(labels.map(lambda rows: replace(rows, label=rows.label - median)))
        self.slope = _SLOPE_PER_LABEL_SCALE * scale or 1.0

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        _compute_pseudo_huber_gradients(rows.margin[0], rows.label, self.slope, grad[0], hess[0])
        apply_weights(rows.weight, grad, hess)

    def fit_base_score(self, scan: Scan) -> tuple[float, ...]:
        return _compute_label_quantile(scan, 0.5)


class QuantileError(Objective):
    """The pinball loss, with one output for each level in `quantile_alpha`."""

    name = "reg:quantileerror"
    default_metric = "quantile"
    param_names = ("quantile_alpha",)

    def __init__(self, params: TrainParams) -> None:
        super().__init__(params)
        self.leaf_quantile = params.quantile_levels
        self.n_outputs = len(params.quantile_levels)

    @property
    def task(self) -> LearningTask:
        return "multi-quantile" if self.n_outputs > 1 else "regression"

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        for output, level in enumerate(self.params.quantile_levels):
            _compute_pinball_gradients(rows.margin[output], rows.label, level, grad[output], hess[output])
        apply_weights(rows.weight, grad, hess)

    def fit_base_score(self, scan: Scan) -> tuple[float, ...]:
        return tuple(_compute_label_quantile(scan, level)[0] for level in self.params.quantile_levels)

    def transform(self, margin: Array) -> Array:
        """Sort each row's outputs, so that the quantiles do not cross."""
        return np.sort(margin, axis=0) if self.n_outputs > 1 else margin


def _compute_label_quantile(scan: Scan, level: float) -> tuple[float, ...]:
    def compute_terms(rows: MarginBatch) -> tuple[float, float]:
        return (0, len(rows.label)) if rows.weight is None else (1, rows.weight.sum(dtype=float))

    def for_each_batch(callback: ResidualCallback) -> None:
        scan.for_each_batch(
            lambda worker, rows: callback(
                worker, np.zeros(len(rows.label), np.int32), rows.label, rows.weight
            )
        )

    n_weighted_batches, weight = scan.sum_terms(2, compute_terms)
    require_positive_weight(weight)
    quantile = compute_grouped_quantiles(
        for_each_batch, scan.n_workers, 1, level, n_weighted_batches > 0, scan.communicator
    )
    return round_to_float32(quantile.tolist())


@kernel
def _fill_class_weights(label: Array, scale_pos_weight: float, weight: Array) -> None:
    """Write `scale_pos_weight` to `weight` where the label is 1, and 1 elsewhere."""
    for row in range(len(label)):
        weight[row] = scale_pos_weight if label[row] == 1 else 1.0


@kernel
def _compute_pseudo_huber_gradients(
    margin: Array, label: Array, slope: float, grad: Array, hess: Array
) -> None:
    """Write the unweighted derivatives to `grad` and `hess`. All arrays are float32[n_rows]."""
    for row in range(len(label)):
        residual = np.float64(margin[row]) - label[row]
        factor = slope / np.sqrt(slope * slope + residual * residual)
        grad[row] = residual * factor
        hess[row] = factor


@kernel
def _compute_pinball_gradients(margin: Array, label: Array, level: float, grad: Array, hess: Array) -> None:
    """Write the unweighted gradient to `grad`, and 1 to `hess`. All arrays are float32[n_rows]."""
    for row in range(len(label)):
        # With 1 - level at a tie, all gradients would be equal when the base score is the largest label.
        grad[row] = -level if margin[row] < label[row] else 1 - level if margin[row] > label[row] else 0.0
        hess[row] = 1
