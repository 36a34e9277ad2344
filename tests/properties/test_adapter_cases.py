"""For drawn objectives, methods and growth settings, the adapter trains what `train` does."""

import numpy as np
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

import ooc_boost
from ooc_boost import xgboost as xgb
from ooc_boost.params.groups import OBJECTIVES
from tests.datasets import get_comparable_trees
from tests.properties.cases import GROWTH_SETTINGS, METHODS
from tests.properties.tables import build_targets

ROW_COUNT = 210
COLUMN_COUNT = 4


@pytest.mark.filterwarnings("ignore::ooc_boost.OocBoostWarning")
@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(
    objective=st.sampled_from(OBJECTIVES),
    method=st.sampled_from([method for method in METHODS if "full_rounds" not in method]),
    growth=st.sampled_from(GROWTH_SETTINGS),
    seed=st.integers(0, 1000),
)
def test_the_adapter_gives_the_same_trees_and_xgboost_the_same_margins(objective, method, growth, seed):
    features = np.random.default_rng(seed).integers(0, 9, (ROW_COUNT, COLUMN_COUNT)).astype(np.float32)
    targets = build_targets(objective, ROW_COUNT, seed)
    queries = np.arange(ROW_COUNT) // 7 if "qid" in targets else None
    params = {"objective": objective, "max_depth": 3, "seed": seed, **method, **growth}
    round_count = params.pop("rounds", 2)
    if "resample_interval" in params:
        params.pop("num_parallel_tree", None)
    if "feature_weights" in params:
        params["feature_weights"] = list(range(1, COLUMN_COUNT + 1))
    if objective.startswith("multi"):
        params["num_class"] = 3
    if objective == "reg:quantileerror":
        params["quantile_alpha"] = [0.2, 0.8]

    rows = ooc_boost.Rows(features, targets["y"], group=queries)
    model = ooc_boost.train(rows, rounds=round_count, missing=2, model="model.json", **params)
    weights = params.pop("feature_weights", None)  # XGBoost takes them with the data.
    matrix = xgb.DMatrix(features, targets["y"], qid=queries, missing=2, feature_weights=weights)
    booster = xgb.train(params, matrix, round_count)
    assert get_comparable_trees(booster) == get_comparable_trees(model)
    margins = xgboost.Booster(model_file="model.json").inplace_predict(
        features, predict_type="margin", missing=2
    )
    np.testing.assert_allclose(margins, model.predict(features, margin=True), rtol=1e-5, atol=1e-5)
