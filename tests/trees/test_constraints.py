"""Monotone and interaction constraints hold for every objective and tree method."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ooc_boost
from ooc_boost import Rows
from ooc_boost.errors import InputError
from ooc_boost.params.groups import OBJECTIVES

ROW_COUNT, FEATURE_COUNT = 300, 4
METHODS = {
    "hist": {},
    "approx-global": {"tree_method": "approx", "max_bin": 16},
    "approx-local": {"tree_method": "approx", "proposal": "local", "max_bin": 16},
    "exact": {"tree_method": "exact"},
    "gradient-based": {"subsample": 0.6, "sampling_method": "gradient_based"},
}
OTHER_SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "absent": st.just("zero"),
        "gamma": st.just(0.3),
        "reg_alpha": st.just(0.5),
        "max_delta_step": st.just(0.4),
        "quantile_alpha": st.just(0.85),
    },
)
INTERACTION_SETS = st.sampled_from([[[0, 1], [2, 3]], [[0, 1, 2], [2, 3]], [[0, 3]], [[0, 1, 2, 3]]])


def make_rows(objective, seed):
    """Return rows whose labels oscillate in every feature and depend on which values are missing."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(ROW_COUNT, FEATURE_COUNT)).round(1)
    is_missing = rng.random(features.shape) < [0.3, 0, 0.1, 0]
    signal = np.sin(3 * features).sum(axis=1) + features[:, 0] * features[:, 3] + rng.normal(size=ROW_COUNT)
    signal += is_missing @ rng.choice([-4, 4], FEATURE_COUNT)
    features[is_missing] = np.nan
    family = objective.partition(":")[0]
    if "logistic" in objective:
        label = signal > np.median(signal)
    elif family in ("multi", "rank", "count"):
        label = np.digitize(signal, np.quantile(signal, [0.4, 0.7]))
    else:
        label = np.exp(signal / 4) if objective in ("reg:gamma", "reg:tweedie") else 100 * signal
    weight, offset = rng.uniform(0.5, 2, ROW_COUNT), rng.normal(size=ROW_COUNT)
    group = np.arange(ROW_COUNT) // 15 if family == "rank" else None
    return Rows(features, label, weight if seed % 2 else None, group, offset if seed % 3 == 1 else None)


def iter_path_features(tree, node=0, features=frozenset()):
    if tree.left[node] < 0:
        yield features
        return
    for child in (tree.left[node], tree.left[node] + 1):
        yield from iter_path_features(tree, child, features | {int(tree.feature_id[node])})


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("objective", OBJECTIVES)
@settings(
    max_examples=4, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    seed=st.integers(0, 10_000),
    directions=st.tuples(st.sampled_from([1, -1]), *[st.sampled_from([1, 0, -1])] * (FEATURE_COUNT - 1)),
    sets=INTERACTION_SETS,
    other_settings=OTHER_SETTINGS,
)
def test_constraints_hold(objective, method, seed, directions, sets, other_settings):
    rows = make_rows(objective, seed)
    params = {"objective": objective, "rounds": 4, "max_depth": 4, "min_child_weight": 0.01, "threads": 1}
    params |= {"interaction_constraints": sets, "huber_slope": 100, **METHODS[method], **other_settings}
    if objective.startswith("multi:"):
        with pytest.raises(InputError, match=r"cannot hold for multi:.*binary:logistic"):
            ooc_boost.train(rows, monotone_constraints=directions, **params)
        directions = (0,) * FEATURE_COUNT
    model = ooc_boost.train(rows, monotone_constraints=directions, **params)

    paths = {path for tree in model.ensemble.trees for path in iter_path_features(tree)}
    assert any(paths)
    assert all(len(path) < 2 or any(path <= set(allowed) for allowed in sets) for path in paths)
    grid = np.r_[-1e30, -100, np.arange(-4, 4, 0.05), 100, 1e30]
    for feature in np.flatnonzero(directions):
        probes = np.repeat(rows.features[:100], len(grid), axis=0)
        probes[:, feature] = np.tile(grid, 100)
        offset = None if rows.offset is None else np.zeros(len(probes))
        margins = model.predict(Rows(probes, offset=offset), margin=True).reshape(100, len(grid))
        assert (directions[feature] * np.diff(margins) >= 0).all()


@pytest.mark.parametrize("objective", ["reg:absoluteerror", "reg:quantileerror"])
def test_refitted_leaves_still_learn_a_monotone_label_of_any_scale(objective):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2000, 2))
    label = 1e5 * (features[:, 0] + rng.normal(size=2000) / 3)
    unconstrained, constrained = (
        ooc_boost.train(
            (features, label), objective=objective, rounds=20, max_depth=3, monotone_constraints=given
        )
        for given in ((0, 0), (1, 0))
    )
    errors = [np.abs(model.predict(features) - label).mean() for model in (unconstrained, constrained)]
    assert errors[1] < 1.05 * errors[0] < 0.3e5


def test_max_delta_step_limits_refitted_leaves():
    rows = make_rows("reg:absoluteerror", 0)
    model = ooc_boost.train(rows, objective="reg:absoluteerror", rounds=1, eta=0.5, max_delta_step=3)
    assert np.abs(model.ensemble.trees[0].value).max() == 1.5


@pytest.mark.parametrize(
    "constraint",
    [{"monotone_constraints": (1, 0, 0, 0, 1)}, {"interaction_constraints": [[0, 4]]}],
    ids=str,
)
def test_a_constraint_beyond_an_arrays_width_is_rejected(constraint):
    with pytest.raises(InputError, match=r"names the feature 4.*from 0 to 3"):
        ooc_boost.train(make_rows("reg:squarederror", 0), **constraint)


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
def test_a_child_may_weigh_exactly_min_child_weight(tree_method):
    """Each split separates one row, whose hessian is 1."""
    rows = np.eye(100), 1.1 ** np.arange(100)
    model = ooc_boost.train(rows, rounds=1, max_depth=0, reg_lambda=0, tree_method=tree_method)
    assert len(model.ensemble.trees[0].splits) == 99
