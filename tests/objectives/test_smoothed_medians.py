import numpy as np
import pytest

from ooc_boost.objectives.smoothed_medians import compute_smoothed_medians
from ooc_boost.params import TrainParams
from ooc_boost.runtime.communicator import Communicator


def compute_in_batches(group, residual, weight, params, n_batches):
    def for_each_batch(callback):
        for rows in np.array_split(np.arange(len(group)), n_batches):
            callback(0, group[rows], residual[rows], None if weight is None else weight[rows])

    return compute_smoothed_medians(for_each_batch, 1, 4, params, Communicator())


@pytest.mark.parametrize("weight_factor", [None, 1e-9, 1e9])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_result_is_two_regularized_reweighting_steps(scale, weight_factor):
    rng = np.random.default_rng(0)
    group = rng.integers(-1, 3, 2000).astype(np.int32)
    residual = (scale * (group + rng.standard_cauchy(2000))).astype(np.float32)
    weight = weight_factor and (weight_factor * rng.uniform(0, 2, 2000)).astype(np.float32)
    params = TrainParams(reg_lambda=20 * (weight_factor or 1), reg_alpha=30 * scale * (weight_factor or 1))
    actual = compute_in_batches(group, residual, weight, params, 1)
    np.testing.assert_array_equal(compute_in_batches(group, residual, weight, params, 7), actual)

    weight = np.ones(2000) if weight is None else weight.astype(float)
    slope = np.average(abs(residual) ** 0.5, weights=weight * (group >= 0)) ** 2
    expected = [0, 0, 0, np.nan]
    for index in [0, 1, 2] * 2:
        hess = (group == index) * weight * slope / np.hypot(slope, residual - np.float64(expected[index]))
        total = hess @ residual
        expected[index] = (
            np.sign(total) * max(abs(total) - params.reg_alpha, 0) / (hess.sum() + params.reg_lambda)
        )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_zero_residuals_give_zero():
    actual = compute_in_batches(np.arange(4, dtype=np.int32), np.zeros(4, np.float32), None, TrainParams(), 1)
    np.testing.assert_array_equal(actual, 0)
