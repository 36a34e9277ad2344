"""`max_leaves`, `grow_policy` and `max_depth=0`, against a grower that splits one leaf at a time."""

import numpy as np
import pytest
import xgboost

import ooc_boost
from ooc_boost.boosting import memory_plan
from ooc_boost.errors import MemoryLimitError
from ooc_boost.gradients.node_ids import get_node_dtype
from ooc_boost.model.describe import summarize_model
from ooc_boost.params import TrainParams
from tests.datasets import get_comparable_trees, make_mixed_matrix
from tests.trees.checking import (
    SETTINGS,
    format_settings_id,
    make_table_with_categories,
    use_int16_gradients,
)
from tests.trees.test_approx import train_approx_checked
from tests.trees.test_exact import train_exact_checked
from tests.trees.test_hist_reference import train_hist_checked
from tests.trees.test_methods_sameness import raise_in_third_round

SAMPLED = {"subsample": 0.4, "sampling_method": "gradient_based"}
LEAF_WISE = {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 14}


def count_leaves(model):
    return [len(tree.splits) + 1 for tree in model.ensemble.trees]


def get_depth(model):
    return summarize_model(model.ensemble)["max_depth"]


@pytest.mark.parametrize(
    "settings",
    [
        *SETTINGS,
        {"max_leaves": 40, "colsample_bynode": 0.4},
        {"max_leaves": 300, "min_child_weight": 15},
        {"max_leaves": 0, "min_child_weight": 15, "colsample_bynode": 0.6},
        {"grow_policy": "depthwise", "colsample_bynode": 0.6},
        {"grow_policy": "depthwise", "max_leaves": 0, "min_child_weight": 15},
    ],
    ids=format_settings_id,
)
def test_hist_equals_the_reference(monkeypatch, settings):
    if len(settings) % 2:
        use_int16_gradients(monkeypatch)
    matrix, signal = make_mixed_matrix(1500)
    train_hist_checked(monkeypatch, (matrix, signal > 0), matrix, **LEAF_WISE | settings)


@pytest.mark.parametrize("method", ["hist", "global", "local", "exact"])
def test_every_method_with_categories_and_classes(monkeypatch, method):
    table, matrix, category_sizes, settings = make_table_with_categories(
        300, label="kind", objective="multi:softprob"
    )
    settings |= LEAF_WISE | {"max_leaves": 7, "rounds": 1, "colsample_bynode": 0.7}
    if method == "hist":
        model = train_hist_checked(monkeypatch, table, matrix, category_sizes, **settings).model
    elif method == "exact":
        model = train_exact_checked(monkeypatch, table, matrix, category_sizes, **settings)
    else:
        model = train_approx_checked(monkeypatch, method, table, matrix, category_sizes, **settings)
    assert max(count_leaves(model)) == 7 and get_depth(model) > 3
    assert any(tree.categories for tree in model.ensemble.trees)


def test_exact_prunes_the_best_first_tree_by_gamma(monkeypatch):
    matrix, signal = make_mixed_matrix(300)
    model = train_exact_checked(monkeypatch, (matrix, signal > 0), matrix, gamma=5, **LEAF_WISE)
    assert 2 < min(count_leaves(model)) < LEAF_WISE["max_leaves"]


@pytest.mark.parametrize("max_leaves", [9, 13, 22])
def test_equal_gains_go_to_the_oldest_leaf(monkeypatch, max_leaves):
    """The labels are symmetric in every feature, so that many nodes have the same gain."""
    matrix = (np.arange(64)[:, None] >> np.arange(6) & 1).astype(np.float32)
    signs = 2 * matrix - 1
    label = signs[:, 0] * (4 + 2 * signs[:, 1] + signs[:, 2] * (1 + signs[:, 3] / 2) + signs[:, 4] / 4)
    settings = LEAF_WISE | {"max_leaves": max_leaves, "base_score": 0, "reg_lambda": 0, "rounds": 1}
    (tree,) = train_hist_checked(monkeypatch, (matrix, label), matrix, **settings).model.ensemble.trees
    assert len(set(tree.gain[tree.splits])) < len(tree.splits) == max_leaves - 1


@pytest.mark.parametrize("grow_policy", ["depthwise", "lossguide"])
@pytest.mark.parametrize("max_leaves", [1, 2, 3, 25])
def test_predictions_equal_those_of_xgboost(grow_policy, max_leaves):
    rng = np.random.default_rng(0)
    matrix = rng.integers(0, 12, (4000, 6)).astype(np.float32)
    label = np.exp(matrix[:, 0] / 4) * np.sin(matrix[:, 1]) + matrix[:, 2] + rng.normal(size=4000)
    settings = {"grow_policy": grow_policy, "max_leaves": max_leaves, "max_depth": 0, "base_score": 0.5}
    model = ooc_boost.train((matrix, label), rounds=5, **settings)
    expected = xgboost.train({"nthread": 1, **settings}, xgboost.DMatrix(matrix, label), 5)
    assert count_leaves(model) == [max_leaves] * 5
    np.testing.assert_allclose(model.predict(matrix), expected.inplace_predict(matrix), atol=1e-4)


@pytest.mark.parametrize("max_leaves", [2, 31, 255])
def test_a_tree_takes_at_most_one_pass_more_than_its_depth(max_leaves):
    matrix, signal = make_mixed_matrix(20_000)
    reports = []
    settings = LEAF_WISE | {"max_leaves": max_leaves, "rounds": 1}
    model = ooc_boost.train((matrix, signal), callbacks=[reports.append], **settings)
    assert count_leaves(model) == [max_leaves]
    assert reports[0].passes <= min(get_depth(model) + 1, 1.5 * get_depth(model))


@pytest.mark.parametrize("max_leaves", [0, 90])
def test_a_very_deep_tree_is_saved_printed_and_predicted(tmp_path, max_leaves):
    """Each split of a one-hot matrix separates one row from the others."""
    matrix = np.eye(100, dtype=np.float32)
    label = 1.1 ** np.arange(100)
    settings = LEAF_WISE | {
        "max_leaves": max_leaves,
        "reg_lambda": 0,
        "min_child_weight": 0,
        "eta": 1,
        "rounds": 1,
    }
    ooc_boost.train((matrix, label), model=tmp_path / "model.json", **settings)
    model = ooc_boost.Model.load(tmp_path / "model.json")
    leaf_count = max_leaves or 100
    assert get_depth(model) == leaf_count - 1
    assert len(model.tree(0).splitlines()) == 2 * leaf_count - 1
    predictions = model.predict(matrix)
    np.testing.assert_allclose(predictions[11:], label[11:], rtol=1e-4)
    booster = xgboost.Booster(model_file=tmp_path / "model.json")
    np.testing.assert_allclose(booster.inplace_predict(matrix), predictions, rtol=1e-6)


@pytest.mark.parametrize("objective", ["reg:squarederror", "reg:absoluteerror"])
def test_rows_of_removed_splits_get_their_final_leaf(objective):
    """Training updates margins by the node ids of rows, and continuation by the finished trees."""
    matrix, signal = make_mixed_matrix(3000)
    settings = LEAF_WISE | {"objective": objective, "rounds": 4, "base_score": 0}
    model = ooc_boost.train((matrix, signal), **settings)
    first = ooc_boost.train((matrix, signal), **settings | {"rounds": 1})
    continued = ooc_boost.train((matrix, signal), init_model=first, **settings | {"rounds": 3})
    np.testing.assert_allclose(continued.predict(matrix), model.predict(matrix), atol=1e-4)


@pytest.mark.parametrize(
    "sampling", [{}, SAMPLED, SAMPLED | {"resample_interval": 2}], ids=format_settings_id
)
@pytest.mark.filterwarnings("ignore:XGBoost may predict differently")
def test_hist_trees_do_not_depend_on_threads_memory_or_resuming(monkeypatch, tmp_path, sampling):
    data = make_mixed_matrix(20_000)
    settings = LEAF_WISE | sampling | {"max_leaves": 40, "rounds": 4, "valid_fraction": 0.2}
    expected = ooc_boost.train(data, threads=1, **settings)
    assert count_leaves(expected) == [40] * 4
    monkeypatch.setattr(
        memory_plan,
        "allocate_memory",
        lambda requests, _: {request.name: request.min_bytes for request in requests},
    )
    settings |= {"model": tmp_path / "model.json"}
    with pytest.raises(KeyboardInterrupt):
        ooc_boost.train(data, threads=3, callbacks=[raise_in_third_round], **settings)
    resumed = ooc_boost.train(data, threads=2, **settings)
    assert get_comparable_trees(resumed) == get_comparable_trees(expected)


def test_a_tree_without_limits_stops_at_its_memory_grant(monkeypatch):
    monkeypatch.setattr(
        memory_plan,
        "allocate_memory",
        lambda requests, _: {request.name: request.min_bytes for request in requests},
    )
    matrix = np.random.default_rng(0).random((20_000, 2), np.float32)
    with pytest.raises(MemoryLimitError, match="nodes that the memory limit allows"):
        ooc_boost.train((matrix, 1000 * matrix.sum(axis=1)), max_depth=0, reg_lambda=0, rounds=1)


def test_lossguide_without_max_leaves_equals_depthwise():
    data = make_mixed_matrix(1000)
    expected = get_comparable_trees(ooc_boost.train(data, rounds=2))
    assert get_comparable_trees(ooc_boost.train(data, rounds=2, grow_policy="lossguide")) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_depth": 15}, np.uint16),
        ({"max_depth": 16}, np.uint32),
        ({"max_depth": 0}, np.uint32),
        ({"max_depth": 0, "max_leaves": 30_000}, np.uint16),
        (LEAF_WISE | {"max_leaves": 256}, np.uint16),
        (LEAF_WISE | {"max_leaves": 30_000}, np.uint32),
    ],
)
def test_node_id_type_has_capacity_for_speculative_nodes(settings, expected):
    assert get_node_dtype(TrainParams(**settings)) == expected
