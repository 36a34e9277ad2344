"""With a bin for every value, and any range of gradients, we learn what XGBoost's `hist` does."""

import numpy as np
import pytest
import xgboost

import ooc_boost
from ooc_boost import Rows


def make_low_cardinality_data(row_count):
    rng = np.random.default_rng(0)
    matrix = rng.integers(0, [2, 5, 9, 30, 60, 200], (row_count, 6)).astype(np.float32)
    signal = (
        np.sin(matrix) @ rng.normal(size=6) + matrix[:, 0] * matrix[:, 2] / 4 + rng.normal(size=row_count)
    )
    is_missing = rng.random(matrix.shape) < [0, 0.1, 0, 0.3, 0.6, 0]
    matrix[is_missing] = np.nan
    return matrix, signal + is_missing[:, 3], rng.uniform(0.1, 4, row_count).astype(np.float32)


def predict_with_xgboost(matrix, label, weight, rounds, **settings):
    data = xgboost.DMatrix(matrix, label, weight=weight)
    return xgboost.train({"tree_method": "hist", "nthread": 1, **settings}, data, rounds).predict(data)


@pytest.mark.parametrize("row_count", [5_000, 80_000], ids=["int64", "int16"])
@pytest.mark.parametrize("objective", ["reg:squarederror", "binary:logistic"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weighted": True},
        {"reg_lambda": 40},
        {"reg_alpha": 8},
        {"gamma": 15},
        {"min_child_weight": 60},
        {"max_delta_step": 0.7},
    ],
    ids=lambda settings: "-".join(settings) or "defaults",
)
def test_one_round_agrees(row_count, objective, settings):
    matrix, signal, weight = make_low_cardinality_data(row_count)
    label = signal > 1 if objective == "binary:logistic" else signal + 3
    settings = {"objective": objective, "eta": 1, "max_depth": 5, **settings}
    weight = weight if settings.pop("weighted", False) else None
    actual = ooc_boost.train(Rows(matrix, label, weight=weight), rounds=1, **settings).predict(matrix)
    expected = predict_with_xgboost(matrix, label, weight, 1, **settings)
    assert len(np.unique(expected)) > 4
    assert np.isclose(actual, expected, rtol=1e-3, atol=0).mean() >= 0.99


def compute_rmse(predictions, label):
    return np.sqrt(np.mean((predictions - label) ** 2))


@pytest.mark.parametrize("case", ["one huge label", "half the labels huge", "half the weights huge"])
def test_integer_sums_lose_nothing_beside_huge_gradients(case):
    actual, expected = np.mean([compute_errors_on_unflagged_rows(case, seed) for seed in range(2)], axis=0)
    assert actual <= 1.1 * expected


def compute_errors_on_unflagged_rows(case, seed, row_count=70_000):
    rng = np.random.default_rng(seed)
    matrix = rng.random((row_count, 4)).astype(np.float32)
    # Smooth, since the error at a step would only tell how near to it a cut happens to fall.
    label = np.sin(5 * matrix[:, 0]) + matrix[:, 1] * matrix[:, 2] + 2 * matrix[:, 3] ** 2
    flagged = np.arange(row_count) == 77 if case == "one huge label" else rng.random(row_count) < 0.5
    weight = None
    if case == "half the weights huge":
        label = np.where(flagged, 5, label)
        weight = np.where(flagged, 1e6, 1)
    else:
        label = np.where(flagged, 1e9 if case == "one huge label" else 1e9 * (label + 5), label)
    matrix = np.column_stack([matrix, flagged]).astype(np.float32)
    settings = {"base_score": 0, "max_depth": 6, "eta": 0.3}
    actual = ooc_boost.train(Rows(matrix, label, weight=weight), rounds=20, **settings).predict(matrix)
    expected = predict_with_xgboost(matrix, label, weight, 20, **settings)
    return compute_rmse(actual[~flagged], label[~flagged]), compute_rmse(expected[~flagged], label[~flagged])


@pytest.mark.parametrize("row_count", [5_000, 80_000], ids=["int64", "int16"])
def test_tiny_labels_fit_as_well(row_count):
    matrix, label, _ = make_low_cardinality_data(row_count)
    usual, tiny = (
        compute_rmse(ooc_boost.train((matrix, label * factor), rounds=20).predict(matrix) / factor, label)
        for factor in (1, 1e-8)
    )
    assert tiny == pytest.approx(usual, rel=0.01)
    assert usual < label.std() * 0.7


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "multi:softprob", "num_class": 6},
        {"objective": "count:poisson"},
        {"objective": "reg:gamma"},
        {"objective": "reg:tweedie", "tweedie_variance_power": 1.2},
    ],
    ids=lambda settings: settings["objective"],
)
def test_several_rounds_agree_with_default_settings(settings):
    matrix, signal, _ = make_low_cardinality_data(3_000)
    if "num_class" in settings:
        label = np.digitize(signal, np.quantile(signal, [0.01, 0.03, 0.1, 0.3, 0.7]))
    else:
        label = np.ceil(np.exp(4 + signal / 2))
    actual = ooc_boost.train((matrix, label), rounds=3, max_depth=3, **settings).predict(matrix)
    expected = predict_with_xgboost(matrix, label, None, 3, max_depth=3, **settings)
    assert np.isclose(actual, expected, rtol=1e-3, atol=0).mean() >= 0.99
