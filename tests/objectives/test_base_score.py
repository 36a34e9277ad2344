import json
from dataclasses import replace

import numpy as np
import pytest
import xgboost

from ooc_boost.errors import InputError
from ooc_boost.objectives import choose_objective, make_objective
from ooc_boost.params.groups import OBJECTIVES, TrainParams
from tests.objectives.scans import (
    N_CLASSES,
    make_objective_rows,
    make_scan,
    make_xgboost_params,
    move_scale_pos_weight_to_rows,
    run_on_ranks,
    split_batches,
    to_dmatrix,
)

STARTING_FROM_QUANTILES = ("reg:pseudohubererror", "reg:absoluteerror", "reg:quantileerror")
CASES = [
    *((name, {}) for name in OBJECTIVES if name not in STARTING_FROM_QUANTILES),
    ("reg:squarederror", {"scale_pos_weight": 3.0}),
]


def make_test_objective(name, **settings):
    return make_objective(name, TrainParams(**settings), N_CLASSES)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_base_score_margin_and_prediction_equal_xgboost(name, settings, weighted):
    rows = make_objective_rows(name, weighted=weighted)
    objective = make_test_objective(name, **settings)
    xgboost_rows, settings = move_scale_pos_weight_to_rows(name, settings, rows)
    matrix = to_dmatrix(xgboost_rows, with_margin=False)
    booster = xgboost.train(
        make_xgboost_params(name.replace("softmax", "softprob"), **settings, eta=0), matrix, 1
    )
    xgboost_base_score = json.loads(
        json.loads(booster.save_config())["learner"]["learner_model_param"]["base_score"]
    )
    np.testing.assert_allclose(
        objective.fit_base_score(make_scan(split_batches(rows, 3))), xgboost_base_score, atol=2e-6
    )
    margin = objective.compute_base_margin(xgboost_base_score)
    np.testing.assert_allclose(margin, booster.predict(matrix, output_margin=True)[0], atol=2e-7)
    predictions = booster.predict(to_dmatrix(rows), strict_shape=True).T
    np.testing.assert_allclose(objective.transform(rows.margin), predictions, rtol=1e-6)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_base_score_is_the_same_in_any_order_and_on_any_ranks(name):
    batches = list(split_batches(make_objective_rows(name, weighted=True), 9))
    objective = make_test_objective(name)
    expected = objective.fit_base_score(make_scan(batches))
    assert objective.fit_base_score(make_scan(batches[::-1], 3)) == expected
    assert run_on_ranks(batches, 3, objective.fit_base_score) == [expected] * 3


def test_scale_pos_weight_starts_the_logistic_loss_one_newton_step_from_zero():
    rows = make_objective_rows("binary:logistic")
    objective = make_test_objective("binary:logistic", scale_pos_weight=7.0)
    weight = np.where(rows.label == 1, 7, 1)
    margin = objective.compute_base_margin(objective.fit_base_score(make_scan([rows])))
    assert margin == pytest.approx(-(weight * (0.5 - rows.label)).sum() / (weight / 4).sum(), rel=1e-5)


@pytest.mark.parametrize("name", STARTING_FROM_QUANTILES)
def test_robust_losses_start_from_the_median(name):
    rows = make_objective_rows("reg:gamma", 1001)
    rows = replace(rows, label=rows.label + 1000)
    assert make_test_objective(name).fit_base_score(make_scan([rows])) == (np.median(rows.label),)


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("name", ["binary:logistic", "count:poisson", "reg:tweedie", "multi:softprob"])
def test_constant_labels_give_a_finite_start(name, label):
    rows = make_objective_rows(name, 10)
    objective = make_test_objective(name)
    score = objective.fit_base_score(make_scan([replace(rows, label=np.full(10, label, np.float32))]))
    prediction = objective.transform(objective.compute_base_margin(score)[:, None])[:, 0]
    expected = np.arange(N_CLASSES) == label if len(prediction) > 1 else label
    np.testing.assert_allclose(prediction, expected, atol=1e-5)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_weights_that_are_all_zero_are_rejected(name):
    scan = make_scan([replace(make_objective_rows(name, 50), weight=np.zeros(50, np.float32))])
    objective = make_test_objective(name)
    with pytest.raises(InputError, match="--weight"):
        objective.prepare(scan)
        objective.fit_base_score(scan)


@pytest.mark.parametrize(
    ("name", "score"),
    [
        ("binary:logistic", [1.0]),
        ("reg:logistic", [-0.1]),
        ("count:poisson", [0.0]),
        ("reg:squarederror", [1e39]),
        ("reg:squarederror", [float("nan")]),
        ("multi:softprob", [0.5, 0.5]),
    ],
)
def test_a_base_score_out_of_range_is_rejected(name, score):
    with pytest.raises(InputError, match="base_score"):
        make_test_objective(name).compute_base_margin(score)


def test_choice_from_the_labels():
    assert choose_objective(True, 2, False) == "rank:ndcg"
    assert choose_objective(False, 2, True) == choose_objective(False, 2, False) == "binary:logistic"
    assert choose_objective(False, 5, True) == "multi:softprob"
    assert choose_objective(False, 5, False) == "reg:squarederror"


def test_saved_settings():
    assert make_test_objective("count:poisson").saved_params == {"max_delta_step": 0.0}
    assert make_test_objective("reg:quantileerror", quantile_alpha=0.1).saved_params == {
        "quantile_alpha": 0.1
    }


def test_invalid_objective_settings_are_rejected():
    with pytest.raises(InputError, match="Did you mean 'reg:gamma'"):
        make_test_objective("reg:gama")
    with pytest.raises(InputError, match="two classes"):
        make_objective("multi:softprob", TrainParams(), 1)
    with pytest.raises(InputError, match="scale_pos_weight"):
        make_test_objective("multi:softprob", scale_pos_weight=2.0)
