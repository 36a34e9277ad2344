"""`Model.transform` lets XGBoost, treelite and shap score any row."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse

import ooc_boost
from ooc_boost import OocBoostWarning

pytestmark = pytest.mark.filterwarnings("ignore::ooc_boost.OocBoostWarning")


def create_frame(seed, city_count, step_seconds, row_count=1500):
    random = np.random.default_rng(seed)
    cities = random.integers(0, city_count, row_count)
    seconds = random.integers(0, 20_000 // step_seconds, row_count) * step_seconds
    x = random.normal(size=row_count)
    frame = pd.DataFrame(
        {
            "x": np.where(random.random(row_count) < 0.1, np.nan, x),
            "city": [None if city == 0 else f"Zürich {city}" for city in cities],
            "moment": pd.Timestamp("2025-01-01") + pd.to_timedelta(seconds, "s"),
        }
    )
    return frame.assign(y=x + np.sin(cities) + np.sin(seconds / 900))


def predict_with_xgboost(model, matrix):
    model.save("model.json")
    return xgboost.Booster(model_file="model.json").inplace_predict(matrix)


@pytest.fixture(scope="module")
def model():
    return ooc_boost.train(create_frame(0, 30, 600), label="y", rounds=15, max_categories=20, threads=1)


@pytest.fixture(scope="module")
def frame():
    """Has rare and unseen categories, infinity, and timestamps that round across a threshold."""
    frame = create_frame(1, 40, 1)
    frame.loc[:1, "x"] = np.inf, -np.inf
    return frame


def test_xgboost_predicts_the_same(model, frame):
    matrix = model.transform(frame)
    assert (matrix.dtype, matrix.shape) == (np.float32, (len(frame), 3))
    np.testing.assert_allclose(predict_with_xgboost(model, matrix), model.predict(frame), atol=1e-5)
    booster = xgboost.Booster(model_file="model.json")
    rows = xgboost.DMatrix(matrix, feature_names=booster.feature_names, feature_types=booster.feature_types)
    np.testing.assert_array_equal(booster.predict(rows, pred_leaf=True), model.predict(frame, leaves=True))
    # Plain rounding of the timestamps gives other predictions.
    matrix[:, 2] = (frame["moment"] - pd.Timestamp(0)).dt.total_seconds()
    assert np.abs(booster.inplace_predict(matrix) - model.predict(frame)).max() > 1e-3


def test_treelite_predicts_the_same(model, frame):
    import treelite

    model.save("model.json")
    actual = treelite.gtil.predict(treelite.frontend.load_xgboost_model("model.json"), model.transform(frame))
    np.testing.assert_allclose(actual.ravel(), model.predict(frame), atol=1e-5)


def test_shap_gives_the_same_contributions(model, frame):
    import shap

    model.save("model.json")
    explainer = shap.TreeExplainer(xgboost.Booster(model_file="model.json"))
    actual = explainer.shap_values(model.transform(frame[:200]))
    np.testing.assert_allclose(actual, model.predict(frame[:200], contribs=True)[:, :-1], atol=1e-4)


def test_every_kind_of_input_gives_the_same_matrix(model, frame):
    frame.to_parquet("rows.parquet")
    store = ooc_boost.ingest("rows.parquet", "store", label="y", threads=1)
    for data in ("rows.parquet", store, frame.to_dict("records")):
        np.testing.assert_array_equal(model.transform(data), model.transform(frame))
    assert model.transform(frame[:0]).shape == (0, 3)


def test_a_model_of_selected_features_keeps_all_columns(frame):
    store = ooc_boost.ingest(create_frame(0, 30, 600), "store", label="y", threads=1)
    model = ooc_boost.train(ooc_boost.Store(store.path, features=("moment", "city")), rounds=5, threads=1)
    rows = frame[["city", "moment"]]
    np.testing.assert_allclose(
        predict_with_xgboost(model, model.transform(rows)), model.predict(rows), atol=1e-5
    )
    np.testing.assert_array_equal(model.predict(rows.to_dict("records")), model.predict(rows))


def test_thresholds_that_float32_merges_give_a_warning():
    frame = pd.DataFrame({"id": 2**30 + np.arange(200) % 8, "y": np.arange(200) % 8})
    model = ooc_boost.train(frame, label="y", rounds=3, threads=1)
    with pytest.warns(OocBoostWarning, match="equal in float32: 'id' in 150 rows"):
        model.transform(frame)


@pytest.mark.parametrize("first_id", [0, 2**40])
def test_sparse_rows_stay_sparse(first_id):
    ids = np.random.default_rng(0).integers(0, 6, 300).tolist()
    Path("rows.libsvm").write_text(
        "".join(f"{index} {first_id + index}:{row % 3}\n" for row, index in enumerate(ids))
    )
    model = ooc_boost.train("rows.libsvm", store="store", objective="reg:squarederror", rounds=5, threads=1)
    matrix = model.transform("rows.libsvm")
    assert sparse.issparse(matrix)
    np.testing.assert_allclose(predict_with_xgboost(model, matrix), model.predict("rows.libsvm"), atol=1e-5)
