"""The effects of column sampling and `feature_weights`, observed through the trained trees."""

import numpy as np
import pytest

import ooc_boost
from ooc_boost.errors import InputError
from ooc_boost.model.tree import find_used_feature_ids
from tests.trees.test_hist_reference import train_hist_checked

FEATURE_COUNT = 20
METHODS = {
    "hist": {},
    "approx-global": {"tree_method": "approx"},
    "approx-local": {"tree_method": "approx", "proposal": "local", "max_bin": 16},
    "exact": {"tree_method": "exact"},
}


@pytest.fixture(params=METHODS)
def method(request):
    return METHODS[request.param]


@pytest.fixture
def matrix():
    return np.random.default_rng(0).random((2000, FEATURE_COUNT), np.float32)


def list_level_features(tree):
    """Return the set of split features at each depth."""
    levels = []
    nodes = [0]
    while nodes := [node for node in nodes if tree.left[node] >= 0]:
        levels.append(set(tree.feature_id[nodes].tolist()))
        nodes = [tree.left[node] + side for node in nodes for side in (0, 1)]
    return levels


def train_on_equal_features(matrix, **settings):
    """Return each tree's level features. All features are equally useful, so wide levels use all they may."""
    model = ooc_boost.train((matrix, matrix.sum(axis=1)), rounds=3, max_depth=7, **settings)
    return [list_level_features(tree) for tree in model.ensemble.trees]


def test_each_level_has_one_new_sample(matrix, method):
    trees = train_on_equal_features(matrix, colsample_bylevel=0.2, **method)
    for levels in trees:
        assert max(map(len, levels)) == len(levels[-1]) == 4
        assert len(set.union(*levels)) > 8
    assert trees[0][-1] != trees[1][-1]


def test_levels_sample_from_their_tree_and_nodes_from_their_level(matrix, method):
    fractions = {"colsample_bytree": 0.4, "colsample_bylevel": 0.5, "colsample_bynode": 0.25}
    for levels in train_on_equal_features(matrix, **fractions, **method):
        # Each node has one feature, so a level reaches four only if its nodes draw separately.
        assert max(map(len, levels)) == 4
        assert 4 < len(set.union(*levels)) <= 8


@pytest.mark.parametrize("fraction", [0.25, 0.6])
def test_a_node_has_the_only_useful_feature_at_the_sampling_rate(matrix, method, fraction):
    # In a node of only a few rows, a useless feature can give the same partition as the useful one.
    settings = {"rounds": 50, "max_depth": 4, "eta": 0.001, "reg_lambda": 0, "min_child_weight": 20, **method}
    model = ooc_boost.train((matrix, 100 * matrix[:, 7]), colsample_bynode=fraction, **settings)
    features = np.concatenate([tree.feature_id[tree.splits] for tree in model.ensemble.trees])
    assert len(features) > 500
    # The standard deviation of this proportion is at most 0.022.
    assert np.mean(features == 7) == pytest.approx(fraction, abs=0.07)


@pytest.mark.parametrize("setting", ["colsample_bytree", "colsample_bylevel", "colsample_bynode"])
def test_features_are_drawn_in_proportion_to_their_weights(matrix, setting):
    weights = [0, 1, 3, 6]
    settings = {"rounds": 300, "max_depth": 1, "eta": 0.001, "feature_weights": weights, setting: 0.25}
    model = ooc_boost.train((matrix[:200, :4], matrix[:200, :4].sum(axis=1)), **settings)
    frequencies = np.bincount([int(tree.feature_id[0]) for tree in model.ensemble.trees]) / 300
    assert frequencies[0] == 0
    # The standard deviation of each frequency is at most 0.029.
    np.testing.assert_allclose(frequencies, np.divide(weights, 10), atol=0.08)


def test_weighted_samples_equal_the_reference(monkeypatch):
    """The first column has no values, so that positions differ from feature indices."""
    matrix = np.random.default_rng(0).random((500, 12), np.float32)
    matrix[:, 0] = np.nan
    weights = [50, 0, 0, 0, 0, 0, 1, 2, 4, 8, 0.5, 9]
    fractions = {"colsample_bytree": 0.8, "colsample_bylevel": 0.8, "colsample_bynode": 0.5}
    data = matrix, matrix[:, 1:].sum(axis=1)
    run = train_hist_checked(monkeypatch, data, matrix, feature_weights=weights, **fractions)
    assert run.finder.feature_ids[0] == 1


@pytest.mark.parametrize("weight_count", [FEATURE_COUNT - 1, FEATURE_COUNT + 1])
def test_there_must_be_one_weight_for_each_feature(matrix, weight_count):
    with pytest.raises(InputError, match=f"feature_weights has {weight_count} values, and the data has 20"):
        ooc_boost.train((matrix, matrix[:, 0]), feature_weights=[1] * weight_count)


def test_weights_may_exceed_the_last_feature_of_a_libsvm_file(tmp_path):
    path = tmp_path / "rows.libsvm"
    path.write_text("".join(f"{row} 0:{row} 2:{row}\n" for row in range(20)))
    settings = {"objective": "reg:squarederror", "rounds": 5, "colsample_bytree": 0.5}
    model = ooc_boost.train(path, feature_weights="0,9,1,9", **settings)
    assert find_used_feature_ids(model.ensemble.trees).tolist() == [2]
    with pytest.raises(InputError, match="has 2 values, and the data has 3 features"):
        ooc_boost.train(path, feature_weights="1,1", **settings)
