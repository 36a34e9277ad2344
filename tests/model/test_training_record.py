"""What a model records about its training, and how `inspect` shows it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xgboost

import ooc_boost
from ooc_boost import Model
from ooc_boost.boosting import data_profile
from ooc_boost.errors import InputError
from ooc_boost.model import deserialize_model, serialize_model
from ooc_boost.model.value_format import format_value
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_table

TABLE = make_mixed_table(1200)
INPUTS = {"label": "yes", "ignore": get_ignored_columns("yes")}
pytestmark = pytest.mark.filterwarnings("ignore:XGBoost may predict differently")


def get_record(model):
    return model.summary()["training"]


def raise_in_third_round(report):
    if report.round == 3:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    "settings",
    [
        {"subsample": 0.7, "seed": 3, "block_rows": 300, "categorical": "x4", "missing": float("inf")},
        {"monotone_constraints": "(1,0,-1)", "interaction_constraints": [[0, 1], ["x2", "city"]]},
        {"valid_fraction": 0.3, "early_stopping_rounds": 2, "eta": 1.5, "rounds": 50},
        {"subsample": 0.5, "full_rounds": 2, "eta_schedule": [0.5, 0.1]},
        {"where": "x0 > -1", "feature": ["x1", "x2", "city"], "valid_where": "colour == 'red'"},
    ],
)
def test_the_saved_params_reproduce_the_model(settings):
    pq.write_table(TABLE, "data.parquet")
    model = ooc_boost.train("data.parquet", model="m.json", **{"rounds": 4} | INPUTS | settings)
    params = Model.load("m.json").ensemble.params
    assert params == model.ensemble.params
    assert (params["rounds"], params["objective"], params["max_depth"]) == (
        model.n_rounds,
        "binary:logistic",
        6,
    )
    assert get_comparable_trees(ooc_boost.train(TABLE, **params)) == get_comparable_trees(model)
    assert xgboost.Booster(model_file="m.json").num_boosted_rounds() == model.n_rounds


def test_the_params_of_a_selection_from_a_store():
    store = ooc_boost.ingest(TABLE, "store", block_rows=250, **INPUTS)
    model = ooc_boost.train(store, rounds=2, where="x0 > 0", ignore="x1", label="x4")
    assert get_record(model)["rows"] == np.count_nonzero(TABLE["x0"].to_numpy() > 0)
    again = ooc_boost.train(store, **model.ensemble.params)
    assert serialize_model(again.ensemble) == serialize_model(model.ensemble)


def test_the_params_of_slices_and_continued_models():
    model = ooc_boost.train(TABLE, rounds=4, **INPUTS)
    shorter = ooc_boost.train(TABLE, rounds=2, **INPUTS)
    assert serialize_model(model[:2].ensemble) == serialize_model(shorter.ensemble)
    assert model[1:].ensemble.params == {}
    continued = ooc_boost.train(TABLE[:600], init_model=model, rounds=3, eta=0.1)
    assert (get_record(continued)["initial_rounds"], get_record(continued)["rows"]) == (4, 600)
    again = ooc_boost.train(TABLE[:600], init_model=model, **continued.ensemble.params)
    assert get_comparable_trees(again) == get_comparable_trees(continued)
    assert continued[:3].ensemble.params == {}
    record = get_record(ooc_boost.cv(TABLE, folds=3, rounds=1, **INPUTS).models[0])
    assert record == get_record(model) | {"folds": 3}


@pytest.mark.parametrize("max_hashed_entries", [100, 1 << 22])
def test_the_file_does_not_depend_on_the_layout(monkeypatch, max_hashed_entries):
    monkeypatch.setattr(data_profile, "_MAX_HASHED_ENTRIES", max_hashed_entries)
    monkeypatch.setattr(data_profile, "_WINDOW_ROWS", 20)
    settings = {"rounds": 2, "max_categories": 5}
    ooc_boost.train(TABLE, model="a.json", block_rows=250, threads=1, **settings, **INPUTS)
    pq.write_table(TABLE[:333], "first.parquet")
    pq.write_table(TABLE[333:], "second.parquet")
    ooc_boost.ingest("first.parquet", "store", block_rows=250, codec="lz4", shard=["a", "b"], **INPUTS)
    ooc_boost.ingest("second.parquet", "store", append=True, **INPUTS)
    ooc_boost.train("store", model="b.json", threads=3, memory="1GiB", **settings)
    assert Path("a.json").read_bytes() == Path("b.json").read_bytes()
    assert str(Path.cwd()) not in Path("b.json").read_text()
    assert get_record(ooc_boost.train(TABLE, **settings, **INPUTS)) == get_record(Model.load("a.json"))


def test_the_fingerprint_changes_with_any_cell():
    frame = TABLE[:200].drop_columns(["y", "kind", "query"]).to_pandas()
    frames = [frame, frame[::-1], frame.rename(columns={"x0": "other"})]
    for name, value in {"x0": 0.125, "x1": np.nan, "city": "Oslo", "w": 7, "yes": not frame.yes[77]}.items():
        frames.append(frame.copy())
        frames[-1].loc[77, name] = value
    models = [ooc_boost.train(item, label="yes", weight="w", rounds=0) for item in frames]
    assert len({get_record(model)["fingerprint"] for model in models}) == len(frames)


def test_the_record_of_a_row_subset_covers_only_its_rows():
    store = ooc_boost.ingest(TABLE, "store", block_rows=250, **INPUTS)
    model = ooc_boost.train(store.subset(slice(400, 900)), rounds=3, max_categories=3)
    frame = TABLE[400:900].to_pandas()
    summary = model.summary()
    features = {feature["name"]: feature for feature in summary["importance"]}
    assert (summary["training"]["rows"], summary["training"]["version"]) == (500, ooc_boost.__version__)
    for name, feature in features.items():
        assert feature["missing"] == frame[name].isna().mean()
    known = TABLE.to_pandas().city.value_counts().index[:3]
    assert features["city"]["unmatched"] == (frame.city.notna() & ~frame.city.isin(known)).mean()


def test_only_the_most_frequent_unnamed_features_have_shares(monkeypatch):
    monkeypatch.setattr(data_profile, "_MAX_UNNAMED_FEATURES", 2)
    matrix = np.where(np.arange(100)[:, None] < [10, 90, 30, 60], 1.0, np.nan)
    data = matrix, np.nansum(matrix, axis=1)
    features = ooc_boost.train(data, rounds=3).evaluate(data).features
    shares = {feature.name: feature.training_missing for feature in features}
    assert shares == {"f0": None, "f1": 0.1, "f2": None, "f3": 0.4}


def test_a_checkpoint_is_inspected_and_resumed_with_more_rounds(cli):
    store = ooc_boost.ingest(TABLE, "store", **INPUTS)
    with pytest.raises(KeyboardInterrupt):
        ooc_boost.train(store, model="m.json", rounds=4, eta=0.2, callbacks=[raise_in_third_round])
    fields = cli("inspect", "m.json.checkpoint", "--json").json
    assert (fields["checkpoint"], fields["rounds"], fields["params"]["eta"]) == (True, 2, 0.2)
    text = cli("inspect", "m.json.checkpoint").out
    assert all(part in text for part in ("unfinished", "1,200 rows", "eta=0.2", ooc_boost.__version__))
    Path("cut.checkpoint").write_bytes(Path("m.json.checkpoint").read_bytes()[:-5])
    assert "is damaged" in cli("inspect", "cut.checkpoint").err
    for name in ("m.json", "whole.json"):
        ooc_boost.train(store, model=name, rounds=6, eta=0.2)
    assert Path("m.json").read_bytes() == Path("whole.json").read_bytes()


def test_an_inconsistent_record_is_refused():
    document = json.loads(serialize_model(ooc_boost.train(TABLE, rounds=1, **INPUTS).ensemble))
    attributes = document["learner"]["attributes"]
    attributes["ooc_boost"] = attributes["ooc_boost"].replace('"rows": 1200', '"rows": 5')
    with pytest.raises(InputError, match="training counts are inconsistent"):
        deserialize_model(json.dumps(document).encode())


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
def test_thresholds_on_dates_are_printed_as_dates(tree_method):
    instants = pd.Series(pd.date_range("2025-02-01 06:30", periods=20))
    label = np.arange(20) >= 9
    model = ooc_boost.train(
        pd.DataFrame({"day": instants.dt.date, "y": label}), label="y", rounds=1, tree_method=tree_method
    )
    assert "day < 2025-02-10 " in model.tree(0)
    model = ooc_boost.train(pd.DataFrame({"at": instants, "y": label}), label="y", rounds=1)
    assert "at >= 2025-02-10 06:30:00 " in model.tree(0)


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (-1.0, "date", "1969-12-31"),
        (1e12, "date", "1000000000000"),
        (1.5, "timestamp", "1970-01-01 00:00:01.500000"),
        (float("inf"), "timestamp", "inf"),
        (3660.0, "time", "01:01:00"),
        (float(np.float32(0.1)), "number", "0.1"),
    ],
)
def test_format_value(value, kind, expected):
    assert format_value(value, kind) == expected
