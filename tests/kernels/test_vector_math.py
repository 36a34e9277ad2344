import numba
import numpy as np

from ooc_boost.kernels.vector_math import exp, exp2, log, to_order_key


def apply_compiled(function, values, dtype):
    @numba.njit
    def apply(values, results):
        for index in range(len(values)):
            results[index] = function(values[index])

    results = np.empty(len(values), dtype)
    apply(values, results)
    return results


def test_exp_is_accurate_and_saturates():
    x = np.linspace(-87, 87, 400_001, dtype=np.float32)
    np.testing.assert_allclose(apply_compiled(exp, x, np.float32), np.exp(x.astype(float)), rtol=1.3e-7)
    extremes = apply_compiled(exp, np.array([-np.inf, np.inf, np.nan, 0], np.float32), np.float32)
    np.testing.assert_allclose(extremes, np.exp([-87, 87, np.nan, 0]), rtol=1.3e-7)


def test_exp_rounds_every_operation_separately():
    """numpy never fuses a product and a sum, so equal bits show that the compiler did not either."""
    x = np.linspace(-0.34, 0.34, 100_001, dtype=np.float32)
    series = np.float32(1 / 5040)
    for factorial in (720, 120, 24, 6, 2):
        series = series * x + np.float32(1 / factorial)
    np.testing.assert_array_equal(apply_compiled(exp, x, np.float32), series * (x * x) + x + 1)


def test_exp2_is_exact_at_whole_numbers():
    x = np.arange(0, 31.1, 0.125, dtype=np.float32)
    actual = apply_compiled(exp2, x, np.float32)
    np.testing.assert_array_equal(actual[::8], 2.0 ** np.arange(32))
    np.testing.assert_allclose(actual, 2 ** x.astype(float), rtol=2e-7)


def test_log():
    x = np.concatenate([np.geomspace(1e-300, 1e300, 50_001), 1 + np.geomspace(1e-15, 1, 1000)])
    np.testing.assert_allclose(apply_compiled(log, x, float), np.log(x), rtol=1e-12)


def test_keys_sort_as_values_do():
    x = np.array([-np.inf, -3e38, -1, -1e-45, -0.0, 0.0, 1e-45, 1, 3e38, np.inf], np.float32)
    keys = apply_compiled(to_order_key, x, np.int64)
    np.testing.assert_array_equal(np.sign(np.diff(keys)), np.sign(np.diff(x)))
    assert keys[0] >= 0 and keys[-1] < 2**32
