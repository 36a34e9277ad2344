"""Slices of a model, and `iteration_range`."""

import numpy as np
import pytest
import xgboost

import ooc_boost
from ooc_boost.errors import InputError

MATRIX = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
LABELS = np.digitize(MATRIX[:, 0] + MATRIX[:, 1], [-1, 1])
SETTINGS = {"objective": "multi:softprob", "valid": (MATRIX[:100], LABELS[:100]), "threads": 1}


@pytest.fixture(scope="module")
def model():
    return ooc_boost.train((MATRIX, LABELS), rounds=6, **SETTINGS)


def test_slices_and_ranges_predict_as_in_xgboost(model):
    model.save("model.json")
    booster = xgboost.Booster({"nthread": 1}, model_file="model.json")
    for rounds in (slice(2), slice(2, 5), slice(1, 6, 2), 3):
        assert np.allclose(model[rounds].predict(MATRIX), booster[rounds].inplace_predict(MATRIX), atol=1e-6)
    for bounds in ((0, 0), (0, 3), (2, 0), (2, 4), (0, 3)):
        expected = booster.inplace_predict(MATRIX, iteration_range=bounds)
        assert np.allclose(model.predict(MATRIX, iteration_range=bounds), expected, atol=1e-6)
    assert model.predict(MATRIX, leaves=True, iteration_range=(0, 2)).shape == (300, 6)


def test_a_prefix_has_the_scores_of_a_shorter_run(model):
    assert model[:4].scores == ooc_boost.train((MATRIX, LABELS), rounds=4, **SETTINGS).scores
    assert model[1:].scores == {}
    continued = ooc_boost.train((MATRIX, LABELS), rounds=2, init_model=model, **SETTINGS)
    assert continued[:6].scores == pytest.approx(model.scores)
    assert continued[:5].scores == {}


def test_bounds(model):
    assert model[-1].n_rounds == 1
    with pytest.raises(IndexError, match="no round 6"):
        model[6]
    with pytest.raises(InputError, match=r"cannot be \(0, 7\)"):
        model.predict(MATRIX, iteration_range=(0, 7))


def test_best_iteration_is_the_minimum_of_the_curve():
    noisy = MATRIX[:, 0] + np.random.default_rng(1).normal(size=300)
    model = ooc_boost.train((MATRIX, noisy), valid_fraction=0.3, early_stopping_rounds=3, threads=1)
    assert model.best_iteration == np.argmin(model.history["holdout-rmse"])
