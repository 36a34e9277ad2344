"""Losses whose prediction is e^margin: Poisson, gamma and Tweedie."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.errors import InputError
from ooc_boost.kernels.binding import bind_kernel
from ooc_boost.kernels.jit import Array, inline, kernel
from ooc_boost.kernels.vector_math import ONE, exp
from ooc_boost.objectives.base import (
    FLOAT32_MAX,
    Objective,
    apply_weights,
    compute_mean_label,
    require_positive_weight,
    round_to_float32,
    sum_weighted,
)
from ooc_boost.params import TrainParams
from ooc_boost.runtime.scan import Scan

_MEAN_IF_ALL_ZERO = 1e-6


class LogLink(Objective):
    """A Tweedie deviance with the log link. `variance_power` is 1 for Poisson and 2 for gamma.

    The gradient is `expected - observed`, with expected = p^(2 - power) and observed = y p^(1 - power). The
    hessian is their mean with the weight power / 3 on `observed`. A leaf weight then agrees with the optimal
    one, log(observed / expected), to second order, and is bounded where the Newton step diverges.
    """

    label_range = (0.0, FLOAT32_MAX)
    label_range_message = "Labels must not be negative."
    variance_power: float

    def fit_base_score(self, scan: Scan) -> tuple[float, ...]:
        (mean,) = round_to_float32([compute_mean_label(scan)])
        return round_to_float32([mean or _MEAN_IF_ALL_ZERO])

    def fit_intercept(self, scan: Scan) -> Array:
        """Return log(sum of observed / sum of expected), the intercept at which the gradients sum to zero."""
        mean_exponent = np.float32(2 - self.variance_power)
        label_exponent = np.float32(1 - self.variance_power)

        def compute_terms(rows: MarginBatch) -> tuple[float, float]:
            observed = np.multiply(rows.label, self.transform(label_exponent * rows.margin[0]), dtype=float)
            expected = self.transform(mean_exponent * rows.margin[0])
            return sum_weighted(observed, rows.weight), sum_weighted(expected, rows.weight)

        observed, expected = scan.sum_terms(2, compute_terms)
        return np.array(
            [math.log(observed / require_positive_weight(expected) or _MEAN_IF_ALL_ZERO)], np.float32
        )

    def transform(self, margin: Array) -> Array:
        prediction = np.empty(margin.shape, np.float32)
        _compute_exponential(margin.ravel(), prediction.ravel())
        return prediction

    def bind_transform(self, margin: Array, response: Array) -> Callable[[], object]:
        return bind_kernel(_compute_exponential, margin.ravel(), response.ravel())

    def _apply_link(self, score: float) -> float:
        if score <= 0:
            raise InputError(f"base_score cannot be {score:g}: {self.name} needs a value above 0.")
        return math.log(score)


class Poisson(LogLink):
    name = "count:poisson"
    default_metric = "poisson-nloglik"
    variance_power = 1.0
    param_names = ("max_delta_step",)  # The model format has it as this objective's parameter.

    def __init__(self, params: TrainParams) -> None:
        super().__init__(replace(params, max_delta_step=params.max_delta_step or 0.0))

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        _compute_poisson_gradients(rows.margin[0], rows.label, grad[0], hess[0])
        apply_weights(rows.weight, grad, hess)


class Gamma(LogLink):
    name = "reg:gamma"
    default_metric = "gamma-deviance"
    variance_power = 2.0
    label_range = (float(np.finfo(np.float32).tiny), FLOAT32_MAX)
    label_range_message = "Labels must be above 0; reg:tweedie also takes zeros."

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        _compute_gamma_gradients(rows.margin[0], rows.label, grad[0], hess[0])
        apply_weights(rows.weight, grad, hess)


class Tweedie(LogLink):
    name = "reg:tweedie"
    param_names = ("tweedie_variance_power",)
    default_max_cat_to_onehot = 32  # Partitions of few categories overfit on rare, heavy-tailed amounts.

    def __init__(self, params: TrainParams) -> None:
        super().__init__(params)
        self.variance_power = params.tweedie_variance_power
        self.default_metric = f"tweedie-nloglik@{params.tweedie_variance_power:.7g}"

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        _compute_tweedie_gradients(
            rows.margin[0], rows.label, np.float32(self.params.tweedie_variance_power), grad[0], hess[0]
        )
        apply_weights(rows.weight, grad, hess)


@kernel
def _compute_exponential(margin: Array, prediction: Array) -> None:
    """Write e^margin to `prediction`. Both are float32[n]."""
    for row in range(len(margin)):
        prediction[row] = exp(margin[row])


@inline
def _compute_derivatives(expected: Any, observed: Any, power: Any) -> tuple[Any, Any]:
    """Return the gradient and the hessian of one row, as `LogLink` defines them. All values are float32."""
    observed_weight = power / np.float32(3)
    return expected - observed, (ONE - observed_weight) * expected + observed_weight * observed


@kernel
def _compute_poisson_gradients(margin: Array, label: Array, grad: Array, hess: Array) -> None:
    """Write the unweighted derivatives to `grad` and `hess`. All arrays are float32[n_rows]."""
    for row in range(len(label)):
        grad[row], hess[row] = _compute_derivatives(exp(margin[row]), label[row], ONE)


@kernel
def _compute_gamma_gradients(margin: Array, label: Array, grad: Array, hess: Array) -> None:
    """Write the unweighted derivatives to `grad` and `hess`. All arrays are float32[n_rows]."""
    for row in range(len(label)):
        grad[row], hess[row] = _compute_derivatives(ONE, label[row] * exp(-margin[row]), np.float32(2))


@kernel
def _compute_tweedie_gradients(
    margin: Array, label: Array, power: np.float32, grad: Array, hess: Array
) -> None:
    """Write the unweighted derivatives to `grad` and `hess`. All arrays are float32[n_rows]."""
    mean_exponent = np.float32(2) - power
    label_exponent = ONE - power
    for row in range(len(label)):
        expected = exp(mean_exponent * margin[row])
        observed = label[row] * exp(label_exponent * margin[row])
        grad[row], hess[row] = _compute_derivatives(expected, observed, power)
