import json
from dataclasses import replace

import numpy as np
import pytest
import xgboost

from ooc_boost.data.batch import MarginBatch
from ooc_boost.errors import InputError
from ooc_boost.objectives import CustomObjective, make_objective
from ooc_boost.params.groups import OBJECTIVES, TrainParams
from tests.objectives.scans import (
    N_CLASSES,
    make_objective_rows,
    make_scan,
    make_xgboost_params,
    move_scale_pos_weight_to_rows,
    split_batches,
    to_dmatrix,
)
from tests.reference import gradients as reference

CASES = [
    *((name, {}) for name in OBJECTIVES),
    ("binary:logistic", {"scale_pos_weight": 7.0}),
    ("reg:squarederror", {"scale_pos_weight": 0.5}),
    ("count:poisson", {"max_delta_step": 0.2}),
    ("reg:tweedie", {"tweedie_variance_power": 1.2}),
    ("reg:quantileerror", {"quantile_alpha": 0.9}),
    ("reg:pseudohubererror", {"huber_slope": 3.0}),
    ("rank:ndcg", {"lambdarank_num_pair_per_sample": 3}),
    ("rank:map", {"lambdarank_num_pair_per_sample": 3}),
]
REFITTED = ("reg:absoluteerror", "reg:quantileerror")


def collect_gradients(objective, rows, n_batches=1):
    batches = list(split_batches(rows, n_batches))
    objective.prepare(make_scan(replace(batch, margin=np.zeros_like(batch.margin)) for batch in batches))
    outputs = [np.full((2, *batch.margin.shape), np.nan, np.float32) for batch in batches]
    for batch, output in zip(batches, outputs, strict=True):
        objective.compute_gradients(batch, *output)
    return np.concatenate(outputs, axis=2)


def assert_equals_reference(name, params, rows, atol=2e-6):
    expected = reference.compute_gradients(
        name, params, rows.margin, rows.label, rows.weight, rows.group_starts
    )
    actual = collect_gradients(make_objective(name, params, N_CLASSES), rows)
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=atol * (1 if rows.weight is None else 30))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_gradients_equal_the_reference(name, settings, weighted):
    rows = make_objective_rows(name, 400 if name.startswith("rank:") else 2500, weighted)
    assert_equals_reference(name, TrainParams(**settings), rows)


@pytest.mark.parametrize("name", [*REFITTED, "rank:ndcg", "rank:pairwise", "rank:map"])
@pytest.mark.parametrize("scale", [0, 1])
def test_ties(name, scale):
    rows = make_objective_rows(name, 300)
    assert_equals_reference(name, TrainParams(), replace(rows, margin=np.round(scale * rows.margin)))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("name", "settings"), [case for case in CASES if case[0] not in REFITTED])
def test_xgboosts_leaves_have_our_gradient_and_hessian_sums(name, settings, weighted):
    rows = make_objective_rows(name, weighted=weighted)
    grad, hess = collect_gradients(make_objective(name, TrainParams(**settings), N_CLASSES), rows)
    rows, settings = move_scale_pos_weight_to_rows(name, settings, rows)
    matrix = to_dmatrix(rows, np.random.default_rng(1).integers(0, 6, (len(rows.label), 2)))
    params = make_xgboost_params(name, **settings, max_depth=8, min_child_weight=0, eta=1, reg_lambda=1)
    booster = xgboost.train(params | {"max_delta_step": 0}, matrix, 1)
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    leaf_indices = booster.predict(matrix, pred_leaf=True).reshape(-1, len(trees)).T.astype(int)
    for tree, row_leaves, tree_grad, tree_hess in zip(trees, leaf_indices, grad, hess, strict=True):
        leaves = np.unique(row_leaves)
        assert len(leaves) > 10
        value, cover = (np.array(tree[key])[leaves] for key in ("split_conditions", "sum_hessian"))
        grad_sums, hess_sums = (np.bincount(row_leaves, terms)[leaves] for terms in (tree_grad, tree_hess))
        np.testing.assert_allclose(grad_sums, -value * (cover + 1), rtol=1e-5, atol=2e-4)
        np.testing.assert_allclose(hess_sums, cover, rtol=1e-5)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_row_gets_the_same_bits_in_any_batch(name):
    rows = make_objective_rows(name, weighted=True)
    objective = make_objective(name, TrainParams(), N_CLASSES)
    np.testing.assert_array_equal(collect_gradients(objective, rows), collect_gradients(objective, rows, 700))


@pytest.mark.parametrize("name", OBJECTIVES)
def test_extreme_margins_give_finite_gradients(name):
    rows = make_objective_rows(name, 200)
    rows = replace(rows, margin=rows.margin * 1e4, label=np.minimum(rows.label, 3))
    objective = make_objective(name, TrainParams(), N_CLASSES)
    grad, hess = collect_gradients(objective, rows)
    assert np.isfinite([grad, hess, objective.transform(rows.margin)]).all()
    assert (hess >= 0).all()
    assert not objective.has_bounded_gradients or max(abs(grad).max(), hess.max()) <= 1


def test_groups_up_to_the_limit():
    rows = make_objective_rows("rank:ndcg", 2**16 + 50)
    objective = make_objective("rank:ndcg", TrainParams())
    rows = replace(rows, group_starts=np.array([0, 50, 2**16 + 50]))
    grad, _ = single_batch_gradients = collect_gradients(objective, rows)
    np.testing.assert_array_equal(single_batch_gradients, collect_gradients(objective, rows, 2))
    assert np.count_nonzero(grad) > 60_000
    assert abs(grad.sum(dtype=float)) < 1e-5 * abs(grad).sum()
    with pytest.raises(InputError, match="65,537 rows"):
        collect_gradients(objective, replace(rows, group_starts=np.array([0, 49, 2**16 + 50])))


def test_ranking_needs_groups():
    with pytest.raises(InputError, match="--group"):
        collect_gradients(make_objective("rank:ndcg", TrainParams()), make_objective_rows("reg:squarederror"))


@pytest.mark.parametrize("name", ["binary:logistic", "multi:softprob"])
def test_custom_objective(name):
    def compute_reference_gradients(margin, label, weight):
        assert margin.shape == ((len(label),) if name == "binary:logistic" else (len(label), N_CLASSES))
        actual = reference.compute_gradients(name, TrainParams(), np.atleast_2d(margin.T), label, weight)
        return [values.T.reshape(margin.shape) for values in actual]

    rows = make_objective_rows(name, weighted=True)
    base_objective = make_objective(name, TrainParams(), N_CLASSES)
    custom = CustomObjective(compute_reference_gradients, base_objective)
    np.testing.assert_allclose(
        collect_gradients(custom, rows, 3), collect_gradients(base_objective, rows), rtol=1e-4, atol=1e-5
    )
    np.testing.assert_array_equal(custom.transform(rows.margin), base_objective.transform(rows.margin))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, y, w: m - y, r"must return \(grad, hess\)"),
        (lambda m, y, w: (m - y, 1.0), r"hessian .* shape \(\)"),
        (lambda m, y, w: (m[1:], m), r"gradient .* shape \(2,\)"),
        (lambda m, y, w: (m.astype(str), m), "must return numbers"),
        (lambda m, y, w: (m * np.nan, m), "NaN"),
        (lambda m, y, w: (m, np.full(3, 1e300)), "too large"),
        (lambda m, y, w: (m, -m), "negative hessian"),
        (lambda m, y, w: (np.subtract(m, y, out=m), y), "read-only"),
    ],
)
def test_an_invalid_custom_objective_is_rejected(function, message):
    custom = CustomObjective(function, make_objective("reg:squarederror", TrainParams()))
    with pytest.raises(ValueError, match=message):
        collect_gradients(custom, MarginBatch(np.ones((1, 3), np.float32), np.ones(3, np.float32)))
