"""Per-row losses. Each takes predictions, float32[n_outputs, n_rows], and labels, float32[n_rows]."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.kernels.jit import Array, kernel

Loss = Callable[[Array, Array], Array]

_MIN_PREDICTION = np.float32(1e-16)
_GAMMA_EPSILON = 1e-6


def make_loss_reducer(loss: Loss) -> Callable[[MarginBatch], tuple[float, float]]:
    """Return the `MeanMetric.compute_sums` function for `loss`."""

    def compute_sums(rows: MarginBatch) -> tuple[float, float]:
        losses = loss(rows.margin, rows.label)
        if rows.weight is None:
            return losses.sum(dtype=float), len(losses)
        return np.multiply(losses, rows.weight, dtype=float).sum(), rows.weight.sum(dtype=float)

    return compute_sums


def compute_squared_error(prediction: Array, label: Array) -> Array:
    residual = _compute_residual(prediction, label)
    residual *= residual
    return residual


def compute_squared_log_error(prediction: Array, label: Array) -> Array:
    return compute_squared_error(np.log1p(prediction, dtype=float), np.log1p(label, dtype=float))


def compute_absolute_error(prediction: Array, label: Array) -> Array:
    return abs(_compute_residual(prediction, label))


def compute_relative_error(prediction: Array, label: Array) -> Array:
    return abs(_compute_residual(prediction, label) / label)


def compute_pseudo_huber_loss(slope: float, prediction: Array, label: Array) -> Array:
    squared = compute_squared_error(prediction, label)
    # slope^2 (sqrt(1 + squared / slope^2) - 1), rearranged to avoid cancellation for small residuals.
    return squared / (np.sqrt(1 + squared / slope**2) + 1)


def compute_pinball_loss(levels: Mapping[int, float], prediction: Array, label: Array) -> Array:
    """Return the mean loss of the outputs in `levels`, which maps an output's index to its level."""
    total = np.zeros(len(label))
    for output, level in levels.items():
        residual = _compute_residual(prediction[output:], label)
        total += np.maximum((1 - level) * residual, -level * residual)
    return total / len(levels)


def compute_log_loss(prediction: Array, label: Array) -> Array:
    return -label * _compute_clamped_log(prediction[0]) - (1 - label) * _compute_clamped_log(
        1 - prediction[0]
    )


def compute_binary_error(threshold: float, prediction: Array, label: Array) -> Array:
    return abs((prediction[0] > np.float32(threshold)) - label)


def compute_multiclass_log_loss(prediction: Array, label: Array) -> Array:
    return -_compute_clamped_log(prediction[label.astype(np.intp), np.arange(len(label))])


def compute_multiclass_error(prediction: Array, label: Array) -> Array:
    return prediction.argmax(axis=0) != label


def compute_poisson_loss(prediction: Array, label: Array) -> Array:
    mean = np.maximum(prediction[0], _MIN_PREDICTION, dtype=float)
    log_factorials = np.empty(len(label))
    _fill_log_factorials(label, log_factorials)
    return log_factorials + mean - label * np.log(mean)


def compute_poisson_deviance(prediction: Array, label: Array) -> Array:
    mean = np.maximum(prediction[0], _MIN_PREDICTION, dtype=float)
    return 2 * (label * np.log(np.where(label > 0, label / mean, 1)) - label + mean)


def compute_gamma_deviance(prediction: Array, label: Array) -> Array:
    ratio = np.add(label, _GAMMA_EPSILON, dtype=float) / np.add(prediction[0], _GAMMA_EPSILON, dtype=float)
    return 2 * (ratio - 1 - np.log(ratio))


def compute_gamma_loss(prediction: Array, label: Array) -> Array:
    mean = np.maximum(prediction[0], _GAMMA_EPSILON, dtype=float)
    return label / mean + np.log(mean)


def compute_tweedie_loss(power: float, prediction: Array, label: Array) -> Array:
    mean = prediction[0].astype(float)
    if power == 1:  # The limit, without an infinite term that is independent of the prediction.
        return mean - label * np.log(mean)
    return mean ** (1 - power) * (mean / (2 - power) - label / (1 - power))


def _compute_residual(prediction: Array, label: Array) -> Array:
    return np.subtract(prediction[0], label, dtype=float)


def _compute_clamped_log(values: Array) -> Array:
    return np.log(np.maximum(values, _MIN_PREDICTION))


@kernel
def _fill_log_factorials(counts: Array, log_factorials: Array) -> None:
    """Write log(count!) for each of `counts` to `log_factorials`."""
    for row, count in enumerate(counts):
        log_factorials[row] = 0.0 if count == 0 or count == 1 else math.lgamma(count + 1.0)
