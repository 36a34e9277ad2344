"""`exposure=COLUMN` equals an offset column that holds its logarithm."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.metrics import mean_poisson_deviance

import ooc_boost
from ooc_boost import Rows
from ooc_boost.errors import InputError

SETTINGS = {"rounds": 3, "max_depth": 2, "threads": 1}
_RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": _RNG.normal(size=400).round(2), "years": _RNG.integers(1, 40, 400) / 8})
TABLE["y"] = _RNG.poisson(TABLE["years"] * np.exp(TABLE["x"] / 2))
ROWS = Rows(TABLE[["x"]], TABLE["y"], offset=np.log(TABLE["years"]))


def train_reference(**settings):
    return ooc_boost.train(ROWS, objective="count:poisson", **SETTINGS, **settings)


@pytest.mark.parametrize("form", ["table", "a.csv", "a.parquet"])
def test_the_model_equals_that_of_the_logarithms(form):
    TABLE.to_csv("a.csv", index=False)
    TABLE.to_parquet("a.parquet")
    data = TABLE if form == "table" else form
    settings = {"valid": TABLE, "eval_metric": "poisson-deviance", **SETTINGS}
    ooc_boost.train(data, label="y", exposure="years", model="m.json", **settings)
    model = ooc_boost.Model.load("m.json")
    expected = train_reference().predict(ROWS)
    assert (model.objective, model.feature_names) == ("count:poisson", ["x"])
    np.testing.assert_array_equal(model.predict(data), expected)
    np.testing.assert_array_equal(model.predict(ROWS), expected)
    assert model.scores["valid-poisson-deviance"] == pytest.approx(
        mean_poisson_deviance(TABLE["y"], expected)
    )
    booster = xgboost.Booster(model_file="m.json")
    np.testing.assert_allclose(
        booster.inplace_predict(ROWS.features, base_margin=ROWS.offset), expected, 1e-5
    )
    np.testing.assert_array_equal(
        ooc_boost.train(data, init_model=model, **SETTINGS).predict(data),
        train_reference(init_model=train_reference()).predict(ROWS),
    )


def test_appended_rows_are_converted_too(cli):
    TABLE[:200].to_csv("a.csv", index=False)
    TABLE[200:].to_csv("b.csv", index=False)
    assert cli("ingest", "a.csv", "--store", "store", "--label", "y", "--exposure", "years").status == 0
    assert cli("ingest", "b.csv", "--store", "store", "--append").status == 0
    model = ooc_boost.train("store", **SETTINGS)
    np.testing.assert_array_equal(model.predict("store"), train_reference().predict(ROWS))
    with pytest.raises(InputError, match="no column 'years', which is the exposure"):
        model.predict(TABLE[["x"]])


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
def test_an_invalid_exposure_is_located_unless_its_row_is_dropped(value):
    table = TABLE.astype(float)
    table.loc[5, "years"] = value
    table.to_csv("a.csv", index=False)
    with pytest.raises(InputError, match=r"line 7, column 'years': the exposure is .* above 0"):
        ooc_boost.train("a.csv", label="y", exposure="years")
    table.loc[5, "y"] = np.nan
    assert ooc_boost.ingest(table, "store", label="y", exposure="years", drop_unlabelled=True).n_rows == 399


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (TABLE, {"label": "y", "offset": "x"}, "not both"),
        (TABLE, {"label": "y", "objective": "reg:squarederror"}, "needs a log link"),
        (TABLE, {"label": "y", "objective": "survival:aft"}, "a store holds one label"),
        (ROWS, {}, "not both"),
        ((np.ones((3, 1)), np.ones(3)), {}, "no named columns for 'exposure'"),
    ],
)
def test_conflicting_settings_are_rejected(data, settings, message):
    with pytest.raises(InputError, match=message):
        ooc_boost.train(data, exposure="years", **settings)
