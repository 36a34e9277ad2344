"""Every code path of `hist` gives the reference grower's trees, on the same quantized gradients."""

from dataclasses import replace

import numpy as np
import pytest

import ooc_boost
from ooc_boost.params.thresholds import override_thresholds
from ooc_boost.trees.hist import batch_planner, builder
from ooc_boost.trees.hist.builder import plan_histograms
from tests.datasets import make_mixed_matrix
from tests.reference.trainer import list_cut_candidates
from tests.trees.checking import (
    format_settings_id,
    make_table_with_categories,
    train_checked,
    use_int16_gradients,
)


def train_hist_checked(monkeypatch, data, matrix, category_sizes=None, **settings):
    def list_candidates(grower, feature, values, *_):
        index = grower.finder.feature_ids.tolist().index(feature)
        cuts = grower.finder.bins.cuts.get_feature_cuts(index).astype(float)
        return list_cut_candidates(values, cuts, grower.split_params.absent_is_zero)

    run = train_checked(
        monkeypatch, data, matrix, list_candidates, category_sizes, **{"max_bin": 16, **settings}
    )
    first_round = run.model.ensemble.trees[: run.model.ensemble.n_outputs]
    assert sum(len(tree.left) for tree in first_round) > 7
    return run


@pytest.fixture(params=["int16", "int64"])
def gradient_type(request, monkeypatch):
    """These tests have so few rows that int64 is the default."""
    if request.param == "int16":
        use_int16_gradients(monkeypatch)
    return request.param


@pytest.fixture(autouse=True)
def lower_thresholds():
    """With so few rows, no node would otherwise keep its histogram or list its entries."""
    with override_thresholds(max_unpooled_percent=10, min_listed_cells=0):
        yield


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"reg_lambda": 0, "min_child_weight": 0, "max_depth": 6},
        {"reg_alpha": 3, "gamma": 2, "max_delta_step": 0.6, "min_child_weight": 15},
        {"max_depth": 18, "min_child_weight": 6, "rounds": 1},
        {"absent": "zero"},
        {"max_bin": 400, "max_depth": 3, "rounds": 1},
        {"subsample": 0.5},
        {"subsample": 0.4, "sampling_method": "gradient_based"},
        {"colsample_bytree": 0.6, "colsample_bylevel": 0.8, "colsample_bynode": 0.7},
        {"monotone_constraints": {0: 1, 2: -1, 4: -1}, "interaction_constraints": [[0, 4, 5], [0, 1, 2, 19]]},
    ],
    ids=format_settings_id,
)
def test_numeric_features(monkeypatch, gradient_type, settings):
    matrix, signal = make_mixed_matrix(1500)
    run = train_hist_checked(monkeypatch, (matrix, signal > 0), matrix, **settings)
    assert run.used_int64 == (gradient_type == "int64")


def test_the_data_has_every_kind_of_bundle(monkeypatch):
    matrix, signal = make_mixed_matrix(1500)
    run = train_hist_checked(monkeypatch, (matrix, signal), matrix, max_bin=400, max_depth=3, rounds=1)
    layout = run.finder.bins.layout
    features = layout.features
    assert set(layout.bundles["n_bytes"]) == {1, 2}
    assert (features["radix"] > 0).any() and (features["base"][features["bundle"] >= 0] > 1).any()
    assert layout.n_feature_groups > layout.n_dense_groups


@pytest.mark.parametrize(
    "settings", [{"label": "y", "weight": "w"}, {"label": "kind", "objective": "multi:softprob"}]
)
def test_categories_weights_and_classes(monkeypatch, gradient_type, settings):
    table, matrix, category_sizes, settings = make_table_with_categories(1200, **settings)
    run = train_hist_checked(monkeypatch, table, matrix, category_sizes, **settings)
    assert any(tree.categories for tree in run.model.ensemble.trees)


@pytest.mark.parametrize(("slot_count", "pool_rows"), [(1, 0), (3, 1), (40, 3)])
def test_histograms_that_do_not_fit_are_built_in_batches(monkeypatch, gradient_type, slot_count, pool_rows):
    def create_small_plan(setup, layout, memory, n_threads):
        smallest = plan_histograms(setup, layout, 0, n_threads)
        return replace(
            smallest,
            n_work_cells=slot_count * smallest.n_work_cells,
            pool_rows=pool_rows,
            may_use_int64=True,
        )

    monkeypatch.setattr(builder, "plan_histograms", create_small_plan)
    matrix, signal = make_mixed_matrix(600)
    matrix = np.column_stack([matrix, np.random.default_rng(3).normal(size=(600, 70)).astype(np.float32)])
    signal += 2 * matrix[:, -1] * matrix[:, 50]
    run = train_hist_checked(monkeypatch, (matrix, signal > 0), matrix, max_bin=20, pin_pages=False)
    assert run.finder.bins.layout.n_dense_groups > 1


@pytest.mark.parametrize(
    "settings",
    [{"min_child_weight": 0}, {"absent": "zero", "colsample_bynode": 0.7}, {"objective": "multi:softprob"}],
    ids=format_settings_id,
)
def test_sparse_entries_of_small_nodes_are_listed(monkeypatch, gradient_type, settings):
    batches = []
    create_batch = batch_planner.BatchPlanner._create_batch

    def record_batch(*arguments):
        batches.append((plan := create_batch(*arguments)).batch)
        return plan

    monkeypatch.setattr(batch_planner.BatchPlanner, "_create_batch", record_batch)
    monkeypatch.setattr("ooc_boost.binning.bundling._MIN_DIVIDED_ENTRIES", 0)
    monkeypatch.setattr("ooc_boost.binning.bundling._ROWS_PER_ENTRY_AND_BIT", 1)
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(900, 40)).astype(np.float32)
    matrix[rng.random(matrix.shape) > np.geomspace(0.6, 0.01, 40)] = np.nan
    label = np.digitize(np.nansum(matrix * np.geomspace(1, 9, 40), axis=1), [-1, 1])
    train_hist_checked(monkeypatch, (matrix, label), matrix, max_bin=64, max_depth=5, rounds=1, **settings)
    assert any(batch.uses_lists and len(batch.groups) > 1 for batch in batches)
    assert not all(batch.uses_lists for batch in batches)


def test_rows_are_selected_from_levels_of_any_width():
    """The levels' node ids span one lookup window, several, and more than SIMD handles."""
    matrix = np.random.default_rng(0).integers(0, 2, (12_000, 12)).astype(np.float32)
    label = matrix @ 2.0 ** np.arange(12)
    settings = {"rounds": 1, "eta": 1, "max_depth": 12, "reg_lambda": 0, "base_score": 0}
    np.testing.assert_allclose(ooc_boost.train((matrix, label), **settings).predict(matrix), label, atol=0.01)


def test_packed_sums_are_flushed_before_they_overflow(monkeypatch):
    """Most rows share a bin and have the maximum gradient, in a dense and in a sparse feature group."""
    monkeypatch.setattr("ooc_boost.binning.bundling._ROWS_PER_ENTRY_AND_BIT", 1.2)
    rng = np.random.default_rng(0)
    matrix = (rng.random((400_000, 4)) < [0.02, 0.03, 0.04, 0.05]).astype(np.float32)
    matrix[rng.random(len(matrix)) < 0.3, 3] = np.nan
    label = np.nansum(matrix * [1, -2, 3, -1], axis=1) / 30 + 0.7
    settings = {"base_score": 0, "rounds": 1, "reg_lambda": 0, "threads": 1}
    run = train_hist_checked(monkeypatch, (matrix, label), matrix, **settings)
    layout = run.finder.bins.layout
    assert not run.used_int64 and 0 < layout.n_dense_groups < layout.n_feature_groups
