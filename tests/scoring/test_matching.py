"""Column names and categories at prediction, in other spellings than training had."""

import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ooc_boost
from ooc_boost import OocBoostWarning
from ooc_boost.data.batch import Batch, Dense, Strings, Targets
from ooc_boost.data.schema import TEXT_VERSION, Column, Schema
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.sources.matching import CategoryMatcher, normalize_text

CITIES = ["Lyon", "Z\u00fcrich", "7", "true", "NA", "Oslo", "OSLO"]


def train_on_names(names, **options):
    """Each name predicts its candidate index."""
    table = pa.table({"city": names * 20, "y": list(range(len(names))) * 20})
    with warnings.catch_warnings(action="ignore"):
        return ooc_boost.train(
            table, label="y", rounds=12, eta=1, reg_lambda=0, categorical="city", **options
        )


@pytest.fixture(scope="module")
def model():
    return train_on_names(CITIES)


@pytest.mark.parametrize("form", ["table", "large table", "parquet", "csv", "store"])
def test_other_spellings_give_the_same_predictions(model, form):
    cities = [
        "LYON",
        "Lyon ",
        unicodedata.normalize("NFD", "Z\u00fcrich"),
        "7.0",
        "True",
        "NA",
        "OSLO",
        "Oslo",
    ]
    repeats = 5000 if form == "large table" else 1
    data = pa.table({"City": cities * repeats, "y": [0] * len(cities) * repeats})
    if form == "parquet":
        pq.write_table(data, data := "data.parquet")
    elif form == "csv":
        data.to_pandas().to_csv(data := "data.csv")
    elif form == "store":
        data = ooc_boost.ingest(data.rename_columns(["city", "y"]), "store", label="y")
    with warnings.catch_warnings(action="error"):
        assert model.predict(data).round().tolist() == [0, 0, 1, 2, 3, 4, 6, 5] * repeats


def test_unmatched_and_ambiguous_values_are_reported_by_every_job(model, cli):
    Path("data.csv").write_text("city,y\nLyon,0\nParis,0\noslo,0\nLyon,0\n")
    model.save("m.json")
    Path("train.csv").write_text("city,y\n" + "Lyon,0\nOslo,1\nOSLO,1\n" * 5)
    for argv in (
        ("predict", "m.json", "data.csv", "--output=out.csv"),
        ("eval", "m.json", "data.csv"),
        ("train", "train.csv", "--label=y", "--valid=data.csv", "--model=new.json", "--rounds=1"),
    ):
        result = cli(*argv)
        assert result.status == 0
        assert "none of the model's categories: 'city' in 50.0% of rows" in result.err
        assert "several of the model's categories" in result.err
    with pytest.warns(OocBoostWarning, match="'city' in 100.0% of rows"):
        model.predict(pd.DataFrame({"city": ["Paris"]}))


def test_a_boolean_category_matches_its_spelling_in_csv():
    model = train_on_names([False, True])
    Path("data.csv").write_text("city\nTrue\nFALSE\n1\n")
    assert model.predict("data.csv").round().tolist() == [1, 0, 1]


def test_a_bare_mark_is_missing_unless_the_model_knows_it():
    model = train_on_names(["Lyon", None, "Oslo"])
    Path("data.csv").write_text('city\nNA\n"NA"\nOslo\n')
    assert model.predict("data.csv").round().tolist() == [1, 1, 2]


def test_text_labels_match_in_other_spellings():
    model = ooc_boost.train(pa.table({"x": [0, 1] * 20, "y": ["no", "yes"] * 20}), label="y", rounds=3)
    result = model.evaluate(pa.table({"x": [0, 1], "Y": ["No", " YES"]}), eval_metric="error")
    assert result.metrics == {"error": 0}


def test_the_column_of_a_new_partition_comes_from_the_model_to_continue(cli):
    random = np.random.default_rng(0)
    for day in (6, 7, 8):
        directory = Path(f"days/day=2001-01-0{day}")
        directory.mkdir(parents=True)
        columns = {
            "id": range(50),
            "zip": random.integers(0, 3, 50),
            "x": random.random(50),
            "y": random.random(50),
        }
        frame = pd.DataFrame(columns)
        frame[frame.columns[:: -1 if day == 8 else 1]].to_csv(
            directory / "a.csv", index=False, encoding="utf-32"
        )
    first = (
        "days/day=2001-01-06 days/day=2001-01-07 --label y --ignore id --categorical zip --encoding utf-32"
    )
    assert cli(*f"train {first} --rounds 2 --model m.json".split()).status == 0
    command = "train days/day=2001-01-08 --init-model m.json --rounds 2 --model new.json"
    assert cli(*command.split(), "--dry-run").status == 0
    assert cli(*command.split(), "--json").json["rounds"] == 4
    assert ooc_boost.Model.load("new.json").ensemble.schema == ooc_boost.Model.load("m.json").ensemble.schema
    assert "is a feature of the model" in cli(*command.split(), "--ignore=x").err


_TEXTS = st.text("aAeE01.+- _\u00df\u00e9\uff11\u212a", max_size=5) | st.sampled_from(
    ["true", "FALSE", "1e+1", "10"]
)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(
    st.lists(_TEXTS, min_size=1, max_size=30, unique=True),
    st.lists(_TEXTS, min_size=25, max_size=40, unique=True),
)
def test_the_fast_lookup_follows_the_rule(known, names):
    def find_code(name):
        candidates = [
            code for code, candidate in enumerate(known) if normalize_text(candidate) == normalize_text(name)
        ]
        return known.index(name) if name in known else candidates[0] if len(candidates) == 1 else -1

    schema = Schema((Column("c", "category"),), text_version=TEXT_VERSION)
    matcher = CategoryMatcher(
        schema, {0: Vocabulary(Strings.from_iterable(candidate.encode() for candidate in known))}
    )
    codes = np.arange(len(names), dtype=np.float32)[:, None]
    features = Dense(
        np.zeros(1, np.uint64), codes, {0: Strings.from_iterable(name.encode() for name in names)}
    )
    batch, _ = matcher.match_batch(Batch(features, Targets()))
    assert batch.features.values[:, 0].tolist() == list(map(find_code, names))


def test_escaped_formulas_are_counted_and_optional(model, cli):
    model.save("m.json")
    Path("data.csv").write_text("city,note\nLyon,=1+1\nLyon,-5\nLyon,@a\n")
    command = "predict", "m.json", "data.csv", "--output=out.csv", "--keep=note"
    assert "before 2 cells" in cli(*command).err
    assert pd.read_csv("out.csv")["note"].tolist() == ["'=1+1", "-5", "'@a"]
    assert "apostrophe" not in cli(*command, "--no-escape-formulas").err
    assert pd.read_csv("out.csv")["note"].tolist() == ["=1+1", "-5", "@a"]
