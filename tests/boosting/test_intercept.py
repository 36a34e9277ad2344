"""An intercept is fitted on top of offsets, and the first round's leaves hold it."""

from dataclasses import replace

import numpy as np
import pytest
import xgboost

import ooc_boost
from ooc_boost import Rows
from ooc_boost.objectives import make_objective
from ooc_boost.params.groups import OBJECTIVES, TrainParams
from tests.objectives.scans import N_CLASSES, make_objective_rows, make_scan, run_on_ranks, split_batches
from tests.reference.gradients import compute_gradients

STARTING_FROM_QUANTILES = ("reg:pseudohubererror", "reg:absoluteerror", "reg:quantileerror")


def make_claims(row_count=4000):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(row_count, 2)).astype(np.float32)
    exposure = rng.uniform(0.1, 2, row_count)
    return Rows(features, rng.poisson(0.1 * exposure * np.exp(features[:, 0] / 2)), offset=np.log(exposure))


@pytest.mark.parametrize("shift", [0, -9, 30])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in OBJECTIVES if not name.startswith("rank:")),
        ("binary:logistic", {"scale_pos_weight": 5.0}),
        ("reg:squarederror", {"scale_pos_weight": 5.0}),
        ("reg:tweedie", {"tweedie_variance_power": 1.2}),
    ],
)
def test_the_intercept_balances_the_gradients_on_any_ranks(name, settings, shift):
    rows = make_objective_rows(name, weighted=True)
    params = TrainParams(**settings)
    rows = replace(rows, margin=np.broadcast_to(rows.margin[0] + shift, rows.margin.shape).copy())
    objective = make_objective(name, params, N_CLASSES)
    parts = list(split_batches(rows, 5))
    intercept = objective.fit_intercept(make_scan(parts))
    np.testing.assert_array_equal(run_on_ranks(parts, 3, objective.fit_intercept), [intercept] * 3)
    loss = "reg:quantileerror" if name in STARTING_FROM_QUANTILES else name
    grad, _ = compute_gradients(loss, params, rows.margin + intercept[:, None], rows.label, rows.weight)
    tolerance = 5e-3 if name in STARTING_FROM_QUANTILES else 1e-4
    assert (np.abs(grad.sum(axis=1)) < tolerance * np.abs(grad).sum(axis=1)).all()


@pytest.mark.parametrize("tree_method", ["hist", "approx", "exact"])
def test_predicted_counts_add_up_and_xgboost_agrees(tree_method):
    rows = make_claims()
    settings = {"objective": "count:poisson", "eta": 0.05, "max_depth": 2, "tree_method": tree_method}
    model = ooc_boost.train(rows, rounds=5, valid=rows, model="m.json", **settings)
    predictions = model.predict(rows)
    assert predictions.sum() == pytest.approx(rows.label.sum(), rel=0.02)
    assert list(model.scores.values()) == list(model.evaluate(rows).metrics.values())
    booster = xgboost.Booster(model_file="m.json")
    assert booster.num_boosted_rounds() == 5
    np.testing.assert_allclose(
        booster.inplace_predict(rows.features, base_margin=rows.offset), predictions, 1e-5
    )
    without_offset = model.predict(replace(rows, offset=np.zeros(len(predictions))))
    np.testing.assert_allclose(booster.inplace_predict(rows.features), without_offset, 1e-5)


def test_a_given_base_score_is_the_intercept():
    rows = make_claims()
    for base_score in (1, 0.25):
        model = ooc_boost.train(rows, objective="count:poisson", rounds=2, eta=0, base_score=base_score)
        np.testing.assert_allclose(model.predict(rows), base_score * np.exp(rows.offset), 1e-5)


def test_refitted_leaves_do_not_count_the_intercept_twice():
    rows = make_claims()
    rows = replace(rows, label=1000 + rows.offset + rows.features[:, 0])
    model = ooc_boost.train(rows, objective="reg:absoluteerror", rounds=1)
    assert abs(np.median(model.predict(rows) - rows.label)) < 0.1


def test_continuing_adds_no_second_intercept_and_each_fold_fits_one():
    store = ooc_boost.ingest(make_claims(), "store")
    settings = {"objective": "count:poisson", "eta": 0.05, "max_depth": 2}
    continued = ooc_boost.train(
        store, rounds=2, init_model=ooc_boost.train(store, rounds=1, **settings), **settings
    )
    expected = ooc_boost.train(store, rounds=3, **settings).predict(store)
    np.testing.assert_allclose(continued.predict(store), expected, 1e-4)
    folds = ooc_boost.fold_numbers(store, 3)
    for fold, model in enumerate(ooc_boost.cv(store, folds=3, rounds=1, **settings | {"eta": 0}).models):
        assert model.predict(store)[folds != fold].sum() == pytest.approx(
            make_claims().label[folds != fold].sum(), rel=1e-4
        )
