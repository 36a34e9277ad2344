"""Dicts and Series give exactly the predictions of the same rows in a table or a CSV file."""

import datetime as dt
import warnings
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ooc_boost
from ooc_boost import OocBoostWarning, Rows
from ooc_boost.errors import InputError
from ooc_boost.model import Predictor
from ooc_boost.scoring import Scorer
from ooc_boost.sources import arrow
from ooc_boost.sources.memory.scalars import convert_category

pytestmark = pytest.mark.filterwarnings("ignore::ooc_boost.OocBoostWarning")
ROW_COUNT = 600
CATEGORICAL = ["shop", "ratio", "member"]


def create_frame(seed, city_count=12):
    random = np.random.default_rng(seed)

    def draw_integers(stop):
        return random.integers(0, stop, ROW_COUNT)

    frame = pd.DataFrame(
        {
            "x": random.normal(size=ROW_COUNT).round(1),
            "count": draw_integers(5),
            "large": 2**30 + draw_integers(9),
            "flag": draw_integers(2) > 0,
            "city": [f"City {index}" for index in draw_integers(city_count)],
            "shop": draw_integers(city_count // 2),
            "ratio": draw_integers(4) / 4,
            "member": draw_integers(2) > 0,
            "day": [dt.date(2024, 1, 1) + dt.timedelta(int(days)) for days in draw_integers(9)],
            "moment": pd.Timestamp("2024-03-01") + pd.to_timedelta(draw_integers(9) * 100_001, "us"),
            "clock": [dt.time(int(hour), 30) for hour in draw_integers(9)],
            "wait": pd.to_timedelta(draw_integers(9) * 1500 - 3000, "ms"),
        }
    )
    effects = [np.sin(3.0 * pd.factorize(frame[name], sort=True)[0]) for name in frame]
    for name in ("x", "city", "day", "moment", "wait"):
        frame.loc[random.random(ROW_COUNT) < 0.1, name] = None
    return frame, np.sum(effects, axis=0)


def train_model(label=None, **settings):
    frame, target = create_frame(0)
    frame = frame.assign(y=target if label is None else label(target), **settings.pop("columns", {}))
    settings = {"rounds": 40, "max_depth": 4, "max_categories": 10, "threads": 1} | settings
    return ooc_boost.train(frame, label="y", categorical=CATEGORICAL, **settings)


@pytest.fixture(scope="module")
def model():
    model = train_model()
    assert len(model.importance()) == model.n_features
    return model


@pytest.fixture(scope="module")
def frame():
    return create_frame(1, city_count=16)[0][:120]


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("flag", ["margin", "leaves", "contribs", None])
def test_records_match_the_table(model, frame, flag):
    flags = {flag: True} if flag else {}
    expected = model.predict(frame, **flags)
    records = frame.to_dict("records")
    assert_equal(model.predict(records, **flags), expected)
    assert_equal(model.predict(pa.Table.from_pandas(frame).to_pylist(), **flags), expected)
    assert_equal(model.predict(records[3], threads=1, **flags), expected[3:4])
    assert_equal(model.predict(frame.iloc[5], **flags), expected[5:6])
    assert_equal(model.predict(frame.to_dict("list"), **flags), expected)


def test_numpy_and_nullable_scalars_match_the_table(model, frame):
    expected = model.predict(frame)
    for columns in ({name: frame[name].to_numpy() for name in frame}, frame.convert_dtypes()):
        records = [{name: columns[name][row] for name in frame} for row in range(len(frame))]
        assert_equal(model.predict(records), expected)


@pytest.mark.parametrize(
    ("objective", "label"),
    [
        ("binary:logistic", lambda target: np.where(target > np.median(target), "yes", "no")),
        ("multi:softprob", lambda target: np.digitize(target, np.quantile(target, [0.3, 0.6]))),
    ],
)
def test_classifiers_match_the_table(frame, objective, label):
    model = train_model(label, objective=objective, rounds=12)
    for flags in ({}, {"labels": True}, {"iteration_range": (2, 5)}):
        assert_equal(model.predict(frame.to_dict("records"), **flags), model.predict(frame, **flags))


def test_text_matches_a_csv_file(model, frame):
    texts = frame.assign(wait=None).map(str, na_action="ignore").astype(object)
    texts.loc[::3, "moment"] = (frame["moment"][::3] + pd.Timedelta(hours=2)).dt.strftime(
        "%Y-%m-%dT%T.%f+02:00"
    )
    texts.loc[::4, "x"] = "NA"
    texts.loc[::5, "city"] = "CITY 3"
    texts.loc[::7, "day"] = "Jan 5, 2024"
    texts.to_csv("rows.csv", index=False)
    assert_equal(model.predict(texts.to_dict("records")), model.predict("rows.csv"))


def test_time_zones_and_decimals(model, frame):
    record = frame.dropna().iloc[0].to_dict()
    moment = record["moment"].tz_localize("UTC").tz_convert("Asia/Tokyo")
    changed = record | {"moment": moment.to_pydatetime(), "x": Decimal(str(record["x"]))}
    assert_equal(model.transform(changed), model.transform(record))
    assert_equal(model.predict(changed, leaves=True), model.predict(record, leaves=True))


@pytest.mark.parametrize(
    "value", [7.0, -0.0, 0.1, 1e-7, 12345678901.5, 1e300, np.float32(0.1), True, Decimal("1.50"), dt.date.min]
)
def test_category_names_match_arrow(value):
    assert convert_category(value) == arrow.encode_categories(pa.array([value]))[1][0]


def test_intervals_match_the_table():
    frame = pd.DataFrame({"bin": pd.cut(np.arange(60) / 4, [-1, 2.5, 8, 20])})
    model = ooc_boost.train(frame.assign(y=np.arange(60)), label="y", rounds=3, threads=1)
    assert_equal(model.predict(frame.to_dict("records")), model.predict(frame))


@pytest.mark.parametrize("role", ["offset", "exposure"])
def test_offsets_match_the_table(frame, role):
    amounts = np.linspace(0.1, 3, ROW_COUNT)
    model = train_model(np.abs, objective="count:poisson", rounds=5, columns={"e": amounts}, **{role: "e"})
    table = frame.assign(e=amounts[: len(frame)])
    records = table.to_dict("records")
    assert_equal(model.predict(records), model.predict(table))
    assert_equal(model.predict(records, contribs=True), model.predict(table, contribs=True))
    assert_equal(
        model.predict(Rows(records, offset=table["count"])), model.predict(Rows(table, offset=table["count"]))
    )
    with pytest.raises(InputError, match=f"Row 2, column 'e': the {role} is missing"):
        model.predict([records[0], records[1] | {"e": None}])
    with pytest.raises(InputError, match=f"no key 'e', which is the {role}"):
        model.predict(frame.iloc[0])


def test_the_missing_value_option_matches_the_table(model, frame):
    records = frame.to_dict("records")
    assert_equal(model.predict(records, missing=1), model.predict(frame, missing=1))
    assert (model.predict(records, missing=1) != model.predict(records)).any()
    masked_model = train_model(missing=2, rounds=10)
    assert_equal(masked_model.predict(records), masked_model.predict(frame))


def test_nested_columns_match_the_table():
    values = np.random.default_rng(0).normal(size=(200, 3)).tolist()
    records = [{"vector": [a, b], "user": {"age": c}, "y": a + b + c} for a, b, c in values]
    records[0] |= {"user": None}
    records[1] |= {"vector": None}
    table = pa.Table.from_pylist(records)
    model = ooc_boost.train(table, label="y", rounds=10, threads=1)
    assert_equal(model.predict(records), model.predict(table))
    assert_equal(model.predict(records[2]), model.predict(table[2:3]))
    with pytest.raises(InputError, match="column 'vector': the list has 3 items, and training had 2"):
        model.predict(records[2] | {"vector": [1, 2, 3]})


def test_features_without_names_take_indices_and_small_arrays():
    matrix = np.random.default_rng(0).normal(size=(300, 3)).round(1)
    matrix[::5, 1] = np.nan
    model = ooc_boost.train((matrix, np.nansum(matrix, axis=1)), rounds=10, threads=1)
    expected = model.predict(matrix)
    assert_equal(np.concatenate([model.predict(rows) for rows in np.split(matrix, 100)]), expected)
    assert_equal(model.predict({0: matrix[0, 0], "f2": matrix[0, 2]}), expected[:1])
    assert_equal(model.predict(pd.Series(matrix[1], ["a", "b", "c"])), expected[1:2])
    with pytest.raises(InputError, match="'age' is not a feature index"):
        model.predict({"age": 1})


def test_keys_are_matched_like_column_names(model, frame):
    record = frame.iloc[0].to_dict()
    respelled = {name.upper(): value for name, value in record.items()} | {"id": object()}
    assert_equal(model.predict(respelled), model.predict(record))
    record["citty"] = record.pop("city")
    with pytest.raises(
        InputError, match=r"Row 1 has no key 'city', which training had\. Did you mean 'citty'"
    ):
        model.predict(record)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", "abc", "'abc' is not a number"),
        ("x", dt.date.min, "must hold numbers"),
        ("count", [1, 2], "must hold numbers"),
        ("count", 10**400, "must hold numbers"),
        ("moment", 1.7e9, "must hold timestamps"),
        ("day", "2024-02-30", "is not a valid date"),
        ("city", ["a"], "must hold categories"),
        ("city", object(), "must hold categories"),
    ],
)
def test_an_invalid_value_names_its_row_and_column(model, frame, name, value, message):
    record = frame.iloc[0].to_dict()
    for function in (model.predict, model.transform):
        with pytest.raises(InputError, match=f"Row 2, column '{name}': .*{message}"):
            function([record, record | {name: value}])


def test_unknown_categories_give_the_warning_of_the_table(model, frame):
    with warnings.catch_warnings(record=True, action="always", category=OocBoostWarning) as caught:
        model.predict(frame)
        model.predict(frame.to_dict("records"))
    from_table, from_records = (str(warning.message) for warning in caught)
    assert from_records == from_table


def test_threads_share_a_model(model, frame):
    records = frame.to_dict("records") * 20
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(model.predict, records))
    assert_equal(np.concatenate(results), np.tile(model.predict(frame), 20))


def test_a_predictor_of_several_segments(model, frame):
    ensemble = model.ensemble
    predictor = Predictor(ensemble.trees[:1], ensemble.vocabularies)
    predictor.append_trees(ensemble.trees[1:])
    scorer, records = Scorer(ensemble, predictor), frame.to_dict("records")
    assert_equal(scorer.predict(records, "leaves"), model.predict(frame, leaves=True))
    assert_equal(scorer.predict(records), model.predict(frame))
