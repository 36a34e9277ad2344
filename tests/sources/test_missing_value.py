"""`missing=VALUE` gives the model and the predictions of the same data with NaN in place of VALUE."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse

import ooc_boost
from ooc_boost.errors import InputError

SETTINGS = {"rounds": 3, "max_depth": 3, "threads": 1}
_RNG = np.random.default_rng(0)
FEATURES = np.where(_RNG.random((300, 3)) < 0.3, np.nan, _RNG.integers(1, 9, (300, 3)))
LABEL = np.nan_to_num(FEATURES, nan=5) @ [1, -2, 3]


def write_data(form, value, stem="a"):
    """Return the data with `value` for each NaN, and its input options."""
    features = np.nan_to_num(FEATURES, nan=value)
    table = pd.DataFrame(features).add_prefix("x").assign(y=LABEL)
    match form:
        case "float32" | "float64":
            return (features.astype(form), LABEL), {}
        case "sparse":
            matrix = sparse.csr_array(np.ones(features.shape))
            matrix.data[:] = features.ravel()
            return (matrix, LABEL), {}
        case "table":
            return table, {"label": "y"}
        case "csv":
            table.to_csv(f"{stem}.csv", index=False)
        case "parquet":
            table.to_parquet(f"{stem}.parquet")
        case "libsvm":
            lines = [f"{y} 0:{a} 1:{b} 2:{c}\n" for (a, b, c), y in zip(features, LABEL, strict=True)]
            Path(f"{stem}.libsvm").write_text("".join(lines))
    return f"{stem}.{form}", {} if form == "libsvm" else {"label": "y"}


@pytest.mark.parametrize("value", [-999, 0, 0.1, 1e30, -np.inf])
@pytest.mark.parametrize("form", ["float32", "float64", "sparse", "table", "csv", "parquet", "libsvm"])
def test_the_value_is_missing_in_training_validation_and_prediction(form, value):
    data, options = write_data(form, value)
    reference = ooc_boost.train((FEATURES, LABEL), valid=(FEATURES, LABEL), **SETTINGS)
    valid, _ = write_data(form, value, "b")
    ooc_boost.train(data, valid=valid, missing=value, model="m.json", **options, **SETTINGS)
    model = ooc_boost.Model.load("m.json")
    assert model.scores == reference.scores
    np.testing.assert_array_equal(model.predict(data), reference.predict(FEATURES))


def test_xgboost_predicts_the_same_given_the_value_and_the_array_is_not_modified():
    features = np.nan_to_num(FEATURES, nan=-999).astype(np.float32)
    model = ooc_boost.train((features, LABEL), missing=-999, model="m.json", **SETTINGS)
    expected = xgboost.Booster(model_file="m.json").inplace_predict(features, missing=-999)
    np.testing.assert_allclose(model.predict(features), expected, atol=1e-5)
    assert not np.isnan(features).any()


@pytest.mark.parametrize("repeat_count", [1, 200])
def test_a_value_given_at_prediction_replaces_the_models(repeat_count):
    model = ooc_boost.train((FEATURES, LABEL), missing=-999, **SETTINGS)
    features = np.tile(FEATURES, (repeat_count, 1))
    np.testing.assert_array_equal(
        model.predict(np.nan_to_num(features, nan=-1), missing=-1), model.predict(features)
    )


def test_category_names_match_and_dates_and_labels_do_not():
    days = np.arange(300) % 2
    table = pd.DataFrame({"code": FEATURES[:, 0], "day": days.astype("datetime64[D]"), "y": LABEL * days})
    settings = {"label": "y", "categorical": "code", **SETTINGS}
    reference = ooc_boost.train(table, **settings)
    model = ooc_boost.train(table.fillna(0), missing=0, **settings)
    assert model.importance() == reference.importance()
    np.testing.assert_array_equal(model.predict(table.fillna(0)), reference.predict(table))


def test_stores_and_continued_models_keep_the_value(cli):
    write_data("csv", -999)
    write_data("parquet", -999)
    assert cli("ingest", "a.csv", "--store", "store", "--label", "y", "--missing", "-999").status == 0
    with pytest.raises(InputError, match="another `missing`"):
        ooc_boost.ingest("a.parquet", "store", append=True, missing=-1)
    store = ooc_boost.ingest("a.parquet", "store", append=True)
    model = ooc_boost.train(store, **SETTINGS)
    reference = ooc_boost.train((np.tile(FEATURES, (2, 1)), np.tile(LABEL, 2)), **SETTINGS)
    np.testing.assert_array_equal(model.predict(FEATURES), reference.predict(FEATURES))
    np.testing.assert_array_equal(
        ooc_boost.train("a.csv", init_model=model, **SETTINGS).predict("a.csv"),
        ooc_boost.train((FEATURES, LABEL), init_model=reference, **SETTINGS).predict(FEATURES),
    )
    with pytest.raises(InputError, match="trained with missing=-999"):
        ooc_boost.train(ooc_boost.ingest("a.csv", "other", label="y"), init_model=model, **SETTINGS)


def test_nan_is_the_default_and_invalid_values_are_rejected():
    assert not ooc_boost.train((FEATURES, LABEL), missing=np.nan, rounds=0).ensemble.schema.input_options
    with pytest.raises(InputError, match="must be a number"):
        ooc_boost.train((FEATURES, LABEL), missing="NA")
    with pytest.raises(InputError, match="has no effect"):
        ooc_boost.train((FEATURES, LABEL), missing=0, absent="zero")
