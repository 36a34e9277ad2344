"""XGBoost and its tools read our files, and we read XGBoost's."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shap
import treelite
import xgboost

from ooc_boost.data.batch import Strings
from ooc_boost.data.schema import Column, Schema
from ooc_boost.errors import InputError
from ooc_boost.model import Predictor, compute_importance_by_name, deserialize_model, serialize_model
from ooc_boost.params.groups import OBJECTIVES
from ooc_boost.scoring import Scorer
from tests.model.forests import (
    EXTREME,
    ORDINARY,
    make_categorical_ensemble,
    make_random_ensemble,
    make_random_tree,
    make_random_values,
    make_vocabulary,
    predict_reference_leaves,
    predict_reference_margins,
    to_dense,
)


def to_booster(ensemble):
    return xgboost.Booster({"nthread": 1}, model_file=bytearray(serialize_model(ensemble)))


def from_booster(booster):
    return deserialize_model(bytes(booster.save_raw("json")))


def train_xgboost(features, label, n_rounds=3, **params):
    rows = xgboost.DMatrix(features, label, enable_categorical=True, nthread=1)
    return xgboost.train({"nthread": 1, "verbosity": 0, "max_depth": 4, **params}, rows, n_rounds)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_xgboost_predicts_the_same_from_our_file(rng, objective):
    ensemble = make_random_ensemble(rng, objective, thresholds=np.r_[ORDINARY + 1e-11, EXTREME])
    values = make_random_values(rng, 200, 5, np.r_[ORDINARY, EXTREME]).astype(np.float32)
    booster = to_booster(ensemble)
    scorer = Scorer(ensemble)
    margins = scorer.predict(values, "margin")
    np.testing.assert_allclose(booster.inplace_predict(values, predict_type="margin"), margins, atol=1e-6)
    for row in range(10):
        one = booster.inplace_predict(values[row : row + 1], predict_type="margin")
        np.testing.assert_allclose(one[0], margins[row], atol=1e-6)
    if objective != "multi:softmax":
        np.testing.assert_allclose(booster.inplace_predict(values), scorer.predict(values), 1e-5, 1e-6)


def test_xgboost_matches_our_categories_by_name(rng):
    names = ["é", "zé", "A", "a b", "c"]
    ensemble = make_categorical_ensemble(rng, names)
    codes = np.c_[rng.choice(ORDINARY, 300), rng.integers(-1, 5, 300), rng.integers(3, size=300)]
    colour = pd.Categorical.from_codes(codes[:, 1].astype(int), names).reorder_categories(sorted(names))
    frame = pd.DataFrame(
        {
            "x": codes[:, 0],
            "colour": colour,
            "zip": pd.Categorical(np.array([30, -4, 100])[codes[:, 2].astype(int)]),
        }
    )
    codes[codes[:, 1] < 0, 1] = np.nan
    expected = predict_reference_margins(ensemble.trees, to_dense(codes), ensemble.base_score)[0]
    booster = to_booster(ensemble)
    np.testing.assert_allclose(booster.inplace_predict(frame), expected, atol=1e-6)
    np.testing.assert_allclose(booster.inplace_predict(frame[:1]), expected[:1], atol=1e-6)
    np.testing.assert_array_equal(Scorer(ensemble).predict(frame), expected)


def test_xgboost_loads_a_model_without_trees_or_known_categories(rng):
    ensemble = replace(
        make_categorical_ensemble(rng), trees=[], vocabularies={1: make_vocabulary(), 2: make_vocabulary("a")}
    )
    assert to_booster(ensemble).inplace_predict(np.zeros((1, 3))).tolist() == [0.25]


def test_names_that_xgboost_refuses_are_replaced_for_it_alone(rng):
    names = ["a[0]", "a_0_", "a<0]", "é\n", "\\"]
    ensemble = make_random_ensemble(rng, schema=Schema(tuple(map(Column, names))))
    booster = to_booster(ensemble)
    assert booster.feature_names == ["a_0__", "a_0_", "a_0___", "é_", "\\"]
    rows = to_dense(make_random_values(rng, 20, 5))
    leaves = booster.predict(
        xgboost.DMatrix(rows.values, feature_names=booster.feature_names), pred_leaf=True
    )
    np.testing.assert_array_equal(leaves, predict_reference_leaves(ensemble.trees, rows))
    assert [column.name for column in from_booster(booster).schema.columns] == names


def test_xgboost_takes_renumbered_features_in_the_order_of_the_map(rng):
    ids = [5, 2**31, 2**60]
    ensemble = make_random_ensemble(
        rng, schema=Schema(), n_features=2**60 + 1, trees=[make_random_tree(rng, ids, 5)]
    )
    rows = to_dense(make_random_values(rng, 50, 3), ids)
    expected = predict_reference_margins(ensemble.trees, rows, ensemble.base_score)[0]
    np.testing.assert_array_equal(to_booster(ensemble).inplace_predict(rows.values), expected)


def test_exact_thresholds_survive_xgboost_adding_or_dropping_rounds(rng):
    ensemble = make_random_ensemble(rng, thresholds=[20180131.0], schema=Schema())
    rows = xgboost.DMatrix(rng.normal(size=(50, 5)), rng.normal(size=50))
    longer = from_booster(xgboost.train({"nthread": 1}, rows, 2, xgb_model=to_booster(ensemble)))
    assert longer.n_rounds == 6
    assert [tree.threshold[0] for tree in longer.trees[:4]] == [20180131] * 4
    assert [tree.threshold[0] for tree in from_booster(to_booster(ensemble)[:2]).trees] == [20180131] * 2


@pytest.mark.parametrize("objective", ["reg:squarederror", "binary:logistic", "multi:softprob"])
def test_shap_values_sum_to_our_margins_and_treelite_agrees(rng, objective):
    ensemble = make_random_ensemble(rng, objective, thresholds=np.r_[ORDINARY, np.inf, -np.inf])
    values = make_random_values(rng, 50, 5).astype(np.float32)
    margins = Scorer(ensemble).predict(values, "margin")
    explainer = shap.TreeExplainer(to_booster(ensemble))
    shap_values = explainer.shap_values(
        pd.DataFrame(values, columns=[f"x{feature_index}" for feature_index in range(5)])
    )
    np.testing.assert_allclose(shap_values.sum(axis=1) + explainer.expected_value, margins, atol=1e-5)
    model = treelite.frontend.from_xgboost_json(serialize_model(ensemble).decode())
    treelite_margins = treelite.gtil.predict(model, values, pred_margin=True, nthread=1)
    np.testing.assert_allclose(treelite_margins.reshape(margins.shape), margins, atol=1e-5)


def test_treelite_reads_categorical_splits(rng):
    ensemble = make_categorical_ensemble(rng)
    rows = to_dense(make_random_values(rng, 50, 3, np.arange(3.0)))
    model = treelite.frontend.from_xgboost_json(serialize_model(ensemble).decode())
    expected = predict_reference_margins(ensemble.trees, rows, ensemble.base_score)[0]
    np.testing.assert_allclose(
        treelite.gtil.predict(model, rows.values, nthread=1).ravel(), expected, atol=1e-6
    )


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_we_predict_the_same_from_xgboosts_file(rng, objective):
    values = make_random_values(rng, 300, 4)
    label = (values[:, 0] > 0) + (values[:, 1] > 0) * 1.0
    label = label + 1 if objective == "reg:gamma" else label
    label = label > 0 if objective.endswith(("logistic", "map")) else label
    params = {"num_class": 3} if "multi" in objective else {"quantile_alpha": 0.25}
    booster = train_xgboost(values, label, objective=objective, **params)
    ensemble = from_booster(booster)
    output = "label" if objective == "multi:softmax" else "response"
    expected = booster.inplace_predict(values)
    np.testing.assert_allclose(Scorer(ensemble).predict(values, output), expected, 1e-5, 1e-6)
    np.testing.assert_array_equal(to_booster(ensemble).inplace_predict(values), expected)
    assert ensemble.objective_params.get("quantile_alpha") == (0.25 if "quantile" in objective else None)


@pytest.mark.parametrize(
    "params",
    [
        {"tree_method": "exact", "gamma": 3},
        {"num_parallel_tree": 2},
        {"grow_policy": "lossguide", "max_depth": 0},
    ],
)
def test_pruned_parallel_and_deep_trees_keep_their_leaf_numbers(rng, params):
    values = make_random_values(rng, 500, 4)
    booster = train_xgboost(values, rng.normal(size=500), **params)
    rows = xgboost.DMatrix(values)
    ensemble = from_booster(booster)
    expected = booster.predict(rows, pred_leaf=True)
    np.testing.assert_array_equal(Scorer(ensemble).predict(values, "leaves"), expected)
    np.testing.assert_array_equal(to_booster(ensemble).predict(rows, pred_leaf=True), expected)
    for measure in ("weight", "gain", "cover", "total_gain", "total_cover"):
        assert compute_importance_by_name(ensemble, measure) == pytest.approx(
            booster.get_score(importance_type=measure), rel=1e-4
        )


@pytest.mark.parametrize("start", [2**24 - 20, 1_700_000_000, -(2**25) - 20])
def test_large_values_are_split_as_xgboost_splits_them_after_rounding(rng, start):
    values = start + np.arange(600.0)[:, None]
    booster = train_xgboost(values, rng.normal(size=600), max_depth=6, n_rounds=10)
    expected = booster.inplace_predict(values)
    ensemble = from_booster(booster)
    np.testing.assert_array_equal(Scorer(ensemble).predict(values), expected)
    np.testing.assert_array_equal(to_booster(ensemble).inplace_predict(values), expected)


def test_xgboosts_categories_are_matched_by_name(rng):
    frame = pd.DataFrame({"s": rng.choice(list("qwertyu"), 400), "n": rng.choice([10, 2, 33], 400)})
    frame = frame.astype("category").assign(x=rng.normal(size=400))
    booster = train_xgboost(frame, rng.normal(size=400))
    ensemble = from_booster(booster)
    assert ensemble.schema.categorical_ids == [0, 1]
    as_read = frame.astype({"s": str, "n": int})[["x", "n", "s"]]
    np.testing.assert_array_equal(Scorer(ensemble).predict(as_read), booster.inplace_predict(frame))
    np.testing.assert_array_equal(to_booster(ensemble).inplace_predict(frame), booster.inplace_predict(frame))


def test_non_ascii_names_from_an_older_xgboost_are_rejected(rng):
    frame = pd.DataFrame({"town": pd.Categorical(rng.choice(["Genève", "Oslo", "Rome"], 100))})
    document = json.loads(train_xgboost(frame, rng.normal(size=100)).save_raw("json")) | {
        "version": [3, 2, 0]
    }
    with pytest.raises(InputError, match=r"feature 'town'.*XGBoost 3\.4"):
        deserialize_model(json.dumps(document).encode())


def test_categories_without_names_are_read_as_codes(rng):
    values = rng.integers(9, size=(300, 1)).astype(float)
    rows = xgboost.DMatrix(values, rng.normal(size=300), feature_types=["c"], enable_categorical=True)
    booster = xgboost.train({"nthread": 1}, rows, 2)
    ensemble = from_booster(booster)
    np.testing.assert_array_equal(Scorer(ensemble).predict(values), booster.predict(rows))
    with pytest.raises(InputError, match="Give its codes as numbers"):
        Predictor(ensemble.trees, {}).predict_leaves(
            to_dense(values, dictionaries={0: Strings.from_iterable([b"a"])})
        )


def test_a_single_base_score_serves_all_classes(rng):
    document = json.loads(serialize_model(make_random_ensemble(rng, "multi:softprob")))
    document["learner"]["learner_model_param"]["base_score"] = "5E-1"
    assert deserialize_model(json.dumps(document).encode()).base_score == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("params", "n_targets", "reason"),
    [
        ({"booster": "gblinear"}, 1, "its booster is gblinear"),
        ({"booster": "dart", "rate_drop": 0.5}, 1, "its booster is dart"),
        ({"objective": "binary:hinge"}, 1, "its objective is binary:hinge"),
        ({}, 2, "several targets"),
        ({"objective": "reg:absoluteerror"}, 2, "several targets"),
        ({"multi_strategy": "multi_output_tree"}, 2, "several targets"),
        (
            {"multi_strategy": "multi_output_tree", "objective": "multi:softprob", "num_class": 3},
            1,
            "leaves are vectors",
        ),
    ],
)
def test_other_kinds_of_model_are_rejected(rng, params, n_targets, reason):
    booster = train_xgboost(rng.normal(size=(50, 2)), rng.integers(2, size=(50, n_targets)), **params)
    with pytest.raises(InputError, match=f"Cannot use the model.*{reason}"):
        from_booster(booster)
