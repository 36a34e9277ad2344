"""`eta_schedule` gives each new round its own eta."""

import numpy as np
import pytest
import xgboost

import ooc_boost
from tests.datasets import get_comparable_trees, make_mixed_matrix
from tests.trees.test_methods_sameness import raise_in_third_round

SCHEDULE = [0.9, 0.5, 0.25, 0.1]


def test_predictions_equal_those_of_xgboost_with_the_same_etas():
    rng = np.random.default_rng(0)
    matrix = rng.integers(0, 12, (1000, 4)).astype(np.float32)
    label = matrix[:, 0] * np.sin(matrix[:, 1]) + rng.normal(size=1000)
    settings = {"max_depth": 3, "base_score": 0.5}
    model = ooc_boost.train((matrix, label), rounds=6, eta_schedule=SCHEDULE, **settings)
    expected = None
    for eta in [*SCHEDULE, 0.1, 0.1]:
        params = {"nthread": 1, "eta": eta, **settings}
        expected = xgboost.train(params, xgboost.DMatrix(matrix, label), 1, xgb_model=expected)
    np.testing.assert_allclose(model.predict(matrix), expected.inplace_predict(matrix), atol=1e-4)


@pytest.mark.parametrize("objective", ["reg:squarederror", "reg:absoluteerror"])
def test_the_schedule_replaces_eta(objective):
    data = make_mixed_matrix(500)
    expected = ooc_boost.train(data, objective=objective, rounds=2, eta=0.7)
    model = ooc_boost.train(data, objective=objective, rounds=2, eta=0.1, eta_schedule="0.7")
    assert get_comparable_trees(model) == get_comparable_trees(expected)


def test_the_schedule_starts_after_the_initial_model():
    data = make_mixed_matrix(500)
    expected = ooc_boost.train(data, rounds=4, eta_schedule=SCHEDULE)
    first = ooc_boost.train(data, rounds=2, eta_schedule=SCHEDULE)
    continued = ooc_boost.train(data, rounds=2, init_model=first, eta_schedule=SCHEDULE[2:])
    np.testing.assert_allclose(continued.predict(data[0]), expected.predict(data[0]), atol=1e-4)


@pytest.mark.filterwarnings("ignore:XGBoost may predict differently")
def test_resuming_continues_the_schedule(tmp_path):
    data = make_mixed_matrix(500)
    settings = {"rounds": 5, "eta_schedule": SCHEDULE}
    expected = ooc_boost.train(data, **settings)
    settings |= {"model": tmp_path / "model.json"}
    with pytest.raises(KeyboardInterrupt):
        ooc_boost.train(data, callbacks=[raise_in_third_round], **settings)
    reports = []
    resumed = ooc_boost.train(data, callbacks=[reports.append], **settings)
    assert reports[0].round == 3
    assert get_comparable_trees(resumed) == get_comparable_trees(expected)
