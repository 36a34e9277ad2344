"""SHAP values against a brute-force reference, XGBoost and the margins."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

import ooc_boost
from ooc_boost import Model, Rows
from ooc_boost import xgboost as adapter
from ooc_boost.data.batch import Batch, Targets
from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError, MemoryLimitError
from ooc_boost.explanation import explainer as explainer_module
from ooc_boost.explanation.explainer import Explainer
from ooc_boost.model import Tree
from ooc_boost.scoring.scorer import Scorer
from tests.model import forests
from tests.reference.shapley import compute_shapley_values


def predict_contributions(model, data, **settings):
    return model.predict(data, contribs=True, **settings)


def make_data(row_count=300, column_count=6):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(row_count, column_count)).astype(np.float32)
    signal = matrix[:, 0] * matrix[:, 1] + np.sin(2 * matrix[:, 2]) + matrix[:, 3:].sum(axis=1) / 3
    matrix[rng.random(matrix.shape) < 0.15] = np.nan
    return matrix, signal


def load_booster(model):
    model.save("model.json")
    return xgboost.Booster({"nthread": 1}, model_file="model.json")


@pytest.mark.parametrize(
    ("choices", "category_counts"),
    [
        (forests.ORDINARY, None),
        (forests.EXTREME, None),
        (forests.LARGE, None),
        (forests.ORDINARY, {1: 6, 3: 3000}),
    ],
)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_values_equal_brute_force(choices, category_counts, is_sparse):
    rng = np.random.default_rng(1)
    trees = [
        forests.make_random_tree(rng, range(5), depth, choices, category_counts) for depth in (0, 1, 3, 7)
    ]
    ensemble = forests.make_random_ensemble(rng, trees=trees, schema=Schema())
    values = forests.make_random_values(rng, 19, 5, choices)
    for feature, count in (category_counts or {}).items():
        values[3:, feature] = rng.integers(-1, count + 1, 16)
        values[:3, feature] = np.nan
    rows = forests.to_dense(values)
    batch = Batch(forests.to_sparse(rows) if is_sparse else rows, Targets())
    actual = Explainer(Scorer(ensemble), trees).compute_contributions(batch)
    expected = np.array([compute_shapley_values(trees, row) for row in values])
    np.testing.assert_allclose(actual.values[:, 0], expected[:, :-1], atol=1e-6)
    np.testing.assert_allclose(actual.bias[:, 0], expected[:, -1] + 0.25, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "make_labels"),
    [
        ({"objective": "reg:squarederror", "num_parallel_tree": 3, "subsample": 0.7}, lambda y: y),
        ({"objective": "reg:absoluteerror"}, lambda y: y),
        ({"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}, lambda y: y),
        ({"objective": "binary:logistic"}, lambda y: y > 0),
        ({"objective": "multi:softprob"}, lambda y: np.digitize(y, [-0.5, 0.5])),
        ({"objective": "count:poisson"}, lambda y: np.floor(abs(y))),
        ({"objective": "reg:gamma"}, lambda y: abs(y) + 0.1),
        ({"objective": "rank:ndcg"}, lambda y: np.digitize(y, [0, 1])),
        ({"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 100, "min_child_weight": 0}, lambda y: y),
    ],
)
def test_values_equal_xgboost_and_sum_to_the_margin(settings, make_labels):
    matrix, signal = make_data()
    group = np.arange(len(matrix)) // 10 if "rank" in settings.get("objective", "") else None
    model = ooc_boost.train(Rows(matrix, make_labels(signal), group=group), rounds=4, threads=1, **settings)
    actual = predict_contributions(model, matrix)
    expected = load_booster(model).predict(xgboost.DMatrix(matrix), pred_contribs=True)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(actual.sum(axis=-1), model.predict(matrix, margin=True), atol=1e-5)


def test_categories_of_an_xgboost_model():
    matrix, signal = make_data()
    codes = np.random.default_rng(1).integers(-1, 12, len(matrix))
    frame = pd.DataFrame(matrix).add_prefix("x")
    frame["city"] = pd.Categorical.from_codes(codes, list("abcdefghijkl"))
    data = xgboost.DMatrix(frame, signal + np.sin(2 * codes), enable_categorical=True)
    booster = xgboost.train({"nthread": 1, "max_cat_to_onehot": 1}, data, 5)
    booster.save_model("model.json")
    actual = predict_contributions(Model.load("model.json"), frame.astype({"city": "str"}))
    np.testing.assert_allclose(actual, booster.predict(data, pred_contribs=True), atol=1e-5)
    assert abs(actual[:, -2]).mean() > 0.1


def test_an_offset_replaces_the_base_score_in_the_bias():
    matrix, signal = make_data()
    rows = Rows(matrix, signal, offset=np.linspace(-1, 1, len(matrix)))
    model = ooc_boost.train(rows, rounds=3, threads=1)
    expected = load_booster(model).predict(
        xgboost.DMatrix(matrix, base_margin=rows.offset), pred_contribs=True
    )
    np.testing.assert_allclose(predict_contributions(model, rows), expected, atol=1e-5)


def test_a_path_with_hundreds_of_features():
    """A chain whose last leaf needs all features: by symmetry they share its value equally."""
    depth, ratio = 300, 0.999
    node_count = 2 * depth + 1
    left, feature_ids = np.full(node_count, -1, np.int32), np.zeros(node_count, np.uint64)
    left[:-1:2], feature_ids[:-1:2] = np.arange(1, node_count, 2), np.arange(depth)
    cover, value = np.ones(node_count), np.zeros(node_count, np.float32)
    cover[::2] = ratio ** np.arange(depth + 1)
    cover[1::2] = -np.diff(cover[::2])
    value[-1] = 1
    zeros = np.zeros(node_count)
    tree = Tree(0, left, feature_ids, zeros, zeros > 0, value, zeros, cover.astype(np.float32))
    ensemble = forests.make_random_ensemble(
        np.random.default_rng(0), trees=[tree], schema=Schema(), n_features=depth
    )
    actual = predict_contributions(Model(ensemble), np.array([[1.0] * depth, [-1.0] * depth]))
    np.testing.assert_allclose(actual[0, :-1], (1 - ratio**depth) / depth, atol=1e-6)
    np.testing.assert_allclose(actual[1, :-1], -(ratio**depth) / depth, atol=1e-6)


def test_nodes_without_cover_still_sum_to_the_margin():
    rng = np.random.default_rng(2)
    ensemble = forests.make_random_ensemble(rng, schema=Schema())
    ensemble.trees = [replace(tree, cover=tree.cover * (tree.cover > 3)) for tree in ensemble.trees]
    model, matrix = Model(ensemble), forests.make_random_values(rng, 50, 5)
    actual = predict_contributions(model, matrix)
    np.testing.assert_allclose(actual.sum(axis=1), model.predict(matrix, margin=True), atol=1e-6)


def test_values_do_not_depend_on_threads_memory_or_batches(thresholds, monkeypatch):
    monkeypatch.setattr(explainer_module, "_SEGMENT_BYTES", 5000)
    rng = np.random.default_rng(3)
    model = Model(forests.make_random_ensemble(rng, "multi:softprob", schema=Schema()))
    matrix = forests.make_random_values(rng, 3000, 5)
    expected = predict_contributions(model, matrix, threads=1)
    np.testing.assert_allclose(expected.sum(axis=2), model.predict(matrix, margin=True), atol=1e-5)
    expected_summary = model.summarize_contribs(matrix, sample=40, threads=1)
    np.testing.assert_array_equal(predict_contributions(model, matrix[777:778]), expected[777:778])
    thresholds(batch_rows=101)
    np.testing.assert_array_equal(predict_contributions(model, matrix, threads=3, memory="100MiB"), expected)
    summary = model.summarize_contribs(matrix, sample=40, threads=3, memory="100MiB")
    assert summary.importance() == expected_summary.importance()
    np.testing.assert_array_equal(summary.sample_rows, expected_summary.sample_rows)
    np.testing.assert_array_equal(
        summary.to_shap().values, expected[summary.sample_rows, :, :-1].swapaxes(1, 2)
    )
    with pytest.raises(MemoryLimitError, match="too small to explain"):
        predict_contributions(Model(model.ensemble), matrix, memory="8MiB")


def test_no_rows_and_no_trees():
    model = Model(forests.make_random_ensemble(np.random.default_rng(0), schema=Schema()))
    assert predict_contributions(model, np.empty((0, 5))).shape == (0, 6)
    assert predict_contributions(model[:0], np.ones((1, 5))).tolist() == [[0, 0, 0, 0, 0, 0.25]]


@pytest.mark.parametrize("class_count", [2, 3])
def test_sparse_input_gives_sparse_output(class_count):
    matrix = scipy.sparse.random_array((200, 3000), density=0.05, format="csr", rng=0, dtype=np.float32)
    objective = "multi:softprob" if class_count > 2 else "binary:logistic"
    model = ooc_boost.train(
        Rows(matrix, np.arange(200) % class_count), objective=objective, rounds=2, threads=1
    )
    actual = predict_contributions(model, matrix)
    matrices = actual if class_count > 2 else [actual]
    assert all(item.nnz < 200 * 200 for item in matrices)
    expected = load_booster(model).predict(xgboost.DMatrix(matrix), pred_contribs=True, strict_shape=True)
    np.testing.assert_allclose(np.stack([item.toarray() for item in matrices], axis=1), expected, atol=1e-5)


@pytest.mark.parametrize("params", [{}, {"objective": "multi:softmax", "num_class": 3}])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_adapter_equals_xgboost(params, is_sparse):
    matrix, signal = make_data()
    matrix = scipy.sparse.csr_matrix(np.nan_to_num(matrix)) if is_sparse else matrix
    booster = adapter.train(params | {"nthread": 1}, adapter.DMatrix(matrix, np.digitize(signal, [-1, 1])), 3)
    reference = xgboost.Booster({"nthread": 1}, model_file=booster.save_raw())
    margins = np.random.default_rng(0).normal(size=(300, params.get("num_class", 1)))
    for fields, options in [
        ({}, {}),
        ({"base_margin": margins}, {"iteration_range": (0, 2), "strict_shape": True}),
    ]:
        actual = booster.predict(adapter.DMatrix(matrix, **fields), pred_contribs=True, **options)
        expected = reference.predict(xgboost.DMatrix(matrix, **fields), pred_contribs=True, **options)
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    with pytest.raises(InputError, match="only one of"):
        booster.predict(adapter.DMatrix(matrix), pred_contribs=True, pred_leaf=True)
