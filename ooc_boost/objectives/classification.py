"""Losses on probabilities: logistic and softmax."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.errors import InputError
from ooc_boost.kernels.binding import bind_kernel
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.kernels.vector_math import ONE, ZERO, exp, sigmoid
from ooc_boost.objectives.base import (
    MIN_HESSIAN,
    Objective,
    apply_weights,
    compute_mean_label,
    require_positive_weight,
    round_to_float32,
    sum_weighted,
)
from ooc_boost.objectives.regression import ClassWeightedObjective
from ooc_boost.params import TrainParams
from ooc_boost.runtime.scan import Scan

_MIN_PROBABILITY = 1e-6
_MAX_NEWTON_ITERATIONS = 60
_INTERCEPT_TOLERANCE = 1e-6
_TILE_ROWS = 1024  # Softmax makes three passes over the classes, so it works on rows that fit the cache.


class Logistic(ClassWeightedObjective):
    """Cross-entropy of the sigmoid of the margin, for labels from 0 to 1."""

    name = "reg:logistic"
    default_metric = "rmse"
    label_range = (0.0, 1.0)
    label_range_message = "Labels must lie between 0 and 1."

    def __init__(self, params: TrainParams) -> None:
        super().__init__(params)
        self.has_bounded_gradients = (
            0.25 <= params.scale_pos_weight <= 4
        )  # Larger ratios count as row weights.

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        _compute_logistic_gradients(rows.margin[0], rows.label, grad[0], hess[0])
        apply_weights(self._compute_row_weights(rows), grad, hess)

    def fit_base_score(self, scan: Scan) -> tuple[float, ...]:
        probability = self._compute_mean_label(scan)
        if self.params.scale_pos_weight != 1:
            # As in XGBoost: one Newton step from margin 0, where g = 1/2 - y and h = 1/4.
            probability = 1 / (1 + math.exp(2 - 4 * probability))
        return round_to_float32([_clip_probability(probability)])

    def fit_intercept(self, scan: Scan) -> Array:
        """Solve mean probability = mean label by Newton's method, with bisection where it would overshoot."""
        scan = self._apply_class_weights(scan)
        mean_label_value = _clip_probability(compute_mean_label(scan))
        mean_offset = compute_mean_label(scan.map(lambda rows: replace(rows, label=rows.margin[0])))
        intercept = self._apply_link(mean_label_value) - mean_offset
        low = -math.inf
        high = math.inf

        def compute_terms(rows: MarginBatch) -> tuple[float, float]:
            probability = self.transform(rows.margin[0] + np.float32(intercept))
            residual = probability - np.float64(mean_label_value)
            derivative = probability * (ONE - probability)
            return sum_weighted(residual, rows.weight), sum_weighted(derivative, rows.weight)

        for iteration in range(_MAX_NEWTON_ITERATIONS):
            residual, derivative = scan.sum_terms(2, compute_terms)
            low, high = (low, intercept) if residual > 0 else (intercept, high)
            max_step = 2.0**iteration
            step = max(-max_step, min(-residual / max(derivative, sys.float_info.min), max_step))
            if min(abs(step), high - low) < _INTERCEPT_TOLERANCE * max(1, abs(intercept)):
                break
            intercept = intercept + step if low < intercept + step < high else (low + high) / 2
        return np.array([intercept], np.float32)

    def transform(self, margin: Array) -> Array:
        probability = np.empty(margin.shape, np.float32)
        _compute_sigmoid(margin.ravel(), probability.ravel())
        return probability

    def bind_transform(self, margin: Array, response: Array) -> Callable[[], object]:
        return bind_kernel(_compute_sigmoid, margin.ravel(), response.ravel())

    def _apply_link(self, score: float) -> float:
        if not 0 < score < 1:
            raise InputError(
                f"base_score cannot be {score:g}: {self.name} needs a probability above 0 and below 1."
            )
        return -math.log(
            ONE / np.float32(_clip_probability(score)) - ONE
        )  # Rounded as XGBoost does on loading.


class BinaryLogistic(Logistic):
    name = "binary:logistic"
    default_metric = "logloss"


class Softmax(Objective):
    """Multiclass cross-entropy, with one output for each class.

    The hessian is |g|, which bounds each leaf weight by 1, even for a rare class.
    """

    default_metric = "mlogloss"
    has_bounded_gradients = True

    def __init__(self, params: TrainParams, name: str, n_classes: int) -> None:
        super().__init__(params)
        if n_classes < 2:
            raise InputError(f"{name} needs at least two classes. Check the labels, or set --num-class.")
        self.name = name
        self.n_outputs = n_classes
        self.label_range = (0.0, n_classes - 1.0)
        self.label_range_message = f"Labels must be among the {n_classes} classes."

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        weight = np.ones(_TILE_ROWS, np.float32) if rows.weight is None else rows.weight
        _compute_softmax(rows.margin, np.empty((2, _TILE_ROWS), np.float32), grad)
        _compute_softmax_gradients(rows.label, weight, grad, hess)

    def fit_base_score(self, scan: Scan) -> tuple[float, ...]:
        def sum_class_weights(rows: MarginBatch) -> list[float]:
            return list(np.bincount(rows.label.astype(np.intp), rows.weight, self.n_outputs))

        weights = scan.sum_terms(self.n_outputs, sum_class_weights)
        total = require_positive_weight(math.fsum(weights))
        margins = [math.log(weight / total + _MIN_PROBABILITY) for weight in weights]
        mean_margin = math.fsum(margins) / self.n_outputs
        return round_to_float32([margin - mean_margin for margin in margins])

    def transform(self, margin: Array) -> Array:
        probability = np.empty(margin.shape, np.float32)
        _compute_softmax(margin, np.empty((2, _TILE_ROWS), np.float32), probability)
        return probability

    def bind_transform(self, margin: Array, response: Array) -> Callable[[], object]:
        return bind_kernel(_compute_softmax, margin, np.empty((2, _TILE_ROWS), np.float32), response)


def _clip_probability(probability: float) -> float:
    return min(max(probability, _MIN_PROBABILITY), 1 - _MIN_PROBABILITY)


@kernel
def _compute_sigmoid(margin: Array, probability: Array) -> None:
    """Write the sigmoid of `margin` to `probability`. Both are float32[n]."""
    for row in range(len(margin)):
        probability[row] = sigmoid(margin[row])


@kernel
def _compute_logistic_gradients(margin: Array, label: Array, grad: Array, hess: Array) -> None:
    """Write the unweighted derivatives to `grad` and `hess`. All arrays are float32[n_rows]."""
    for row in range(len(label)):
        probability = sigmoid(margin[row])
        grad[row] = probability - label[row]
        hess[row] = max(probability * (ONE - probability), MIN_HESSIAN)


@kernel
def _compute_softmax(margin: Array, work: Array, probability: Array) -> None:
    """Write the softmax of `margin` to `probability`, both float32[n_classes, n_rows].

    `work` is float32[2, _TILE_ROWS] scratch space.
    """
    max_margin = work[0]
    total = work[1]
    for start in range(0, margin.shape[1], _TILE_ROWS):
        n_rows = min(_TILE_ROWS, margin.shape[1] - start)
        for row in range(n_rows):
            max_margin[row], total[row] = -np.inf, 0
        for output in range(len(margin)):
            margins = margin[output, start:]
            for row in range(n_rows):
                max_margin[row] = max(max_margin[row], margins[row])
        for output in range(len(margin)):
            margins = margin[output, start:]
            probabilities = probability[output, start:]
            for row in range(n_rows):
                # The lower bound avoids subnormal numbers, which are slow.
                probabilities[row] = exp(max(margins[row] - max_margin[row], np.float32(-80)))
                total[row] += probabilities[row]
        for output in range(len(margin)):
            probabilities = probability[output, start:]
            for row in range(n_rows):
                probabilities[row] /= total[row]


@kernel
def _compute_softmax_gradients(label: Array, weight: Array, grad: Array, hess: Array) -> None:
    """Write the weighted derivatives to `grad` and `hess`, both float32[n_classes, n_rows].

    On entry `grad` holds the probabilities. `weight` has every row's weight, or one tile of ones.
    """
    for start in range(0, len(label), _TILE_ROWS):
        labels = label[start : start + _TILE_ROWS]
        weights = weight[start % len(weight) :]
        for output in range(len(grad)):
            grads = grad[output, start:]
            hessians = hess[output, start:]
            for row in range(len(labels)):
                target = ONE if labels[row] == np.float32(output) else ZERO
                gradient = (grads[row] - target) * weights[row]
                grads[row] = gradient
                hessians[row] = max(abs(gradient), MIN_HESSIAN)
