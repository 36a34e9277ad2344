import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from ooc_boost import cv, ingest, plan, train
from ooc_boost.api.search import tune
from ooc_boost.errors import InputError, OocBoostWarning
from ooc_boost.fileio.container import ContainerReader
from tests.datasets import get_comparable_trees
from tests.selection.tables import create_frame

FRAME = create_frame()
SETTINGS = {"rounds": 3, "max_depth": 4, "max_bin": 2048, "threads": 2}
WHERE = "day >= '2025-02-05' and country != 'FR'"
ROWS = FRAME.query(WHERE).reset_index(drop=True)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return ingest(FRAME, tmp_path_factory.mktemp("data") / "store", label="y", block_rows=200)


def assert_same_model(model, expected):
    assert model.feature_names == expected.feature_names
    assert model.classes == expected.classes
    assert get_comparable_trees(model) == get_comparable_trees(expected)


@pytest.mark.parametrize(
    "method",
    [
        {"tree_method": "hist"},
        {"tree_method": "exact"},
        {"tree_method": "approx"},
        {"tree_method": "approx", "proposal": "local"},
    ],
)
def test_features_and_label_give_the_model_of_a_table_with_only_those(store, method):
    features = ["stock", "x", "country", "customer"]
    model = train(store, where=WHERE, feature=features, label="count", **SETTINGS, **method)
    assert_same_model(model, train(ROWS[[*features, "count"]], label="count", **SETTINGS, **method))
    np.testing.assert_array_equal(model.predict(FRAME[features]), model.predict(store))
    assert model.evaluate(store).metrics == pytest.approx(model.evaluate(FRAME).metrics)


def test_neither_label_is_a_feature_even_when_training_continues(store):
    settings = SETTINGS | {"drop_unlabelled": True}
    with pytest.raises(InputError, match=r"Row \d+, column 'origin': the label is missing"):
        train(store, label="origin")
    model = train(store, label="origin", ignore="row,serial", **settings)
    frame = FRAME.drop(columns=["y", "row", "serial"])
    assert_same_model(model, train(frame, label="origin", **settings))
    expected = train(frame, init_model=model, **settings)
    for data in (store, FRAME):
        assert_same_model(train(data, init_model=model, **settings), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": "x", "feature": ["x", "count"]}, "is the label"),
        ({"label": "count", "feature": "y"}, "ingested as the label"),
        ({"feature": "x", "ignore": "x"}, "No feature is left"),
        ({"ignore": "xx"}, "Did you mean 'x'"),
        ({"where": "count > 99"}, "None of the 1,200 rows"),
        ({"where": " "}, "not empty"),
        ({"valid_where": "count > 99"}, "true for none"),
        ({"valid_where": "member", "valid_fraction": 0.1}, "Give only one"),
        ({"fold_column": "customer", "fold_by": "stratified"}, "Give only one"),
        ({"time_column": "seen", "valid_fraction": 0.2}, "time column 'seen' is missing"),
        ({"time_column": "customer", "valid_fraction": 0.2}, "order may not be that of time"),
        ({"where": "count > 15 and y > 0", "objective": "reg:logistic"}, "Row {}:"),
    ],
)
def test_invalid_settings(store, settings, message):
    first_invalid_row = FRAME.query("count > 15 and y > 1").index[0] + 1
    with pytest.raises(InputError, match=message.format(first_invalid_row)):
        train(store, **settings)


def test_a_subset_of_rows_is_not_filtered_again(store):
    with pytest.raises(InputError, match="subset of rows"):
        train(store.subset(slice(600)), where="member")


def test_a_list_is_selected_whole():
    frame = FRAME[["x", "count", "y"]].assign(pair=[[row, -row] for row in FRAME["row"]])
    store = ingest(frame, "store", label="y")
    assert list(train(store, feature="pair", **SETTINGS).feature_names) == ["pair.0", "pair.1"]
    model = train(store, ignore="pair", **SETTINGS)
    assert list(train(frame, init_model=model, **SETTINGS).feature_names) == ["x", "count"]
    with pytest.raises(InputError, match="whole list 'pair'"):
        train(store, feature="pair.0")


def test_segments_and_a_baseline_score_the_selected_rows(store):
    model, baseline = (train(store, feature=name, **SETTINGS) for name in ("x", "origin"))
    expected = model.evaluate(ROWS, by="member", baseline=baseline)
    for data in (store, FRAME):
        result = model.evaluate(data, where=WHERE, by="member", baseline=baseline)
        assert (result.rows, result.metrics) == (len(ROWS), pytest.approx(expected.metrics))


def test_sparse_rows_and_numbered_features():
    matrix = scipy.sparse.random_array((900, 30), density=0.1, rng=0, format="csr")
    labels = matrix @ np.arange(30.0)
    store = ingest((matrix, labels), "store", block_rows=200)
    is_selected = (matrix[:, [3]].toarray()[:, 0] > 0.5) | (labels > 20)
    model = train(store, where="f3 > 0.5 or label > 20", **SETTINGS)
    assert_same_model(model, train((matrix[is_selected], labels[is_selected]), **SETTINGS))
    np.testing.assert_array_equal(
        model.predict(store, where="f3 > 0.5"), model.predict(matrix[matrix[:, [3]].toarray()[:, 0] > 0.5])
    )
    for settings in ({"feature": [28, "f29"]}, {"ignore": list(range(28))}):
        narrow = train(store, **settings, **SETTINGS)
        assert narrow.importance().keys() == {"f28", "f29"}
        np.testing.assert_array_equal(narrow.predict(matrix[:, 28:]), narrow.predict(matrix))


def test_query_groups_lose_only_the_excluded_rows():
    frame = FRAME.assign(query=FRAME["row"] // 7, y=FRAME["count"] % 3)
    settings = SETTINGS | {"label": "y", "group": "query", "block_rows": 200}
    assert_same_model(
        train(frame, where=WHERE, **settings), train(frame.query(WHERE).reset_index(drop=True), **settings)
    )


def write_partitions():
    for day, rows in FRAME.groupby("day"):
        directory = Path(f"data/day={day:%Y-%m-%d}")
        directory.mkdir(parents=True)
        rows.drop(columns="day").to_parquet(directory / "part.parquet", index=False)


def test_source_files_are_ingested_once():
    write_partitions()
    train("data", label="y", **SETTINGS)
    (path,) = Path("ooc-stores").iterdir()
    manifest = (path / "ooc-store.json").read_bytes()
    for settings, names in [
        ({"label": "y", "where": WHERE, "ignore": ["day", "row"]}, {"y", "day", "row"}),
        ({"label": "count", "ignore": "y"}, {"y", "count"}),
        ({"label": "y", "fold_column": "customer", "valid_fraction": 0.2}, {"y", "customer"}),
    ]:
        for store in (None, path):
            assert set(FRAME) - set(train("data", store=store, **settings, **SETTINGS).feature_names) == names
    assert list(Path("ooc-stores").iterdir()) == [path]
    assert (path / "ooc-store.json").read_bytes() == manifest
    assert "y" in train("data", label="count", **SETTINGS).feature_names  # as without an earlier run


def test_a_filter_reads_a_column_that_is_ignored():
    model = train(FRAME, label="y", where=WHERE, ignore=["day", "country"], **SETTINGS)
    assert_same_model(model, train(ROWS, label="y", ignore=["day", "country"], **SETTINGS))
    continued = train(FRAME, init_model=model, where=WHERE, **SETTINGS)
    assert_same_model(continued, train(ROWS, init_model=model, **SETTINGS))


@pytest.mark.parametrize("where", ["day == 'day 7'", "7000 <= row < 8000"])
def test_excluded_blocks_are_not_read(monkeypatch, where):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(30_000, 8))).add_prefix("x")
    frame["day"] = [f"day {row // 1000}" for row in range(len(frame))]
    frame["row"] = range(len(frame))
    store = ingest(frame, "store", label="x0", block_rows=1000)
    sizes = []
    read = ContainerReader.read_unverified

    def read_and_count(reader, index, out):
        sizes.append(int(reader.index["size"][index]) * reader.path.name.startswith("blocks-"))
        return read(reader, index, out)

    monkeypatch.setattr(ContainerReader, "read_unverified", read_and_count)
    train(store, where=where, rounds=1)
    filtered_bytes = sum(sizes)
    sizes.clear()
    train(store, rounds=1)
    assert 0 < filtered_bytes < sum(sizes) / 10


def test_a_checkpoint_resumes_only_with_the_same_selection(store):
    def interrupt(report):
        if report.round == 2:
            raise KeyboardInterrupt

    def list_rounds(**changes):
        reports = []
        model = train(store, model="model.json", callbacks=[reports.append], **settings | changes)
        return model, [report.round for report in reports]

    settings = SETTINGS | {"where": WHERE, "valid_where": "member", "rounds": 4, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        train(store, model="model.json", callbacks=[interrupt], **settings)
    for changes in ({"where": "count > 0"}, {"valid_where": "~member"}, {"ignore": "x"}):
        with pytest.warns(OocBoostWarning, match="other data or parameters"):
            assert list_rounds(**changes)[1][0] == 1
    model, rounds = list_rounds()
    assert rounds[0] > 1
    assert_same_model(model, train(store, **settings))


def test_where_does_not_apply_to_validation_data(store):
    model = train(store, where=WHERE, valid=FRAME, label="count", **SETTINGS)
    assert model.scores["valid-rmse"] == pytest.approx(model.evaluate(FRAME).metrics["rmse"])


def test_prediction_filters_data_in_memory(store):
    model = train(store, feature=["x", "count"], **SETTINGS)
    np.testing.assert_array_equal(model.predict(FRAME, where=WHERE), model.predict(ROWS))


def test_a_search_scores_on_valid_where(store):
    settings = {"where": WHERE, "valid_where": "member", "ignore": "customer", "rounds": 3, "threads": 1}
    model = tune(store, trials=2, early_stopping_rounds=2, **settings).model
    assert "customer" not in model.feature_names
    expected = model.evaluate(ROWS.query("member")).metrics["rmse"]
    assert model.scores["holdout-rmse"] == pytest.approx(expected)


def test_plan_counts_the_selected_rows(store):
    write_partitions()
    for data in (store, "data"):
        with warnings.catch_warnings(action="error"):
            result = plan(data, label="y", where=WHERE, valid_where="day > '2025-02-11'", **SETTINGS)
        assert result.rows == len(ROWS)


def test_commands(store, cli):
    write_partitions()
    FRAME.to_csv("data.csv", index=False)
    Path("run.toml").write_text(f'where = "{WHERE}"\nfeature = ["x", "member"]\nrounds = 2\n')
    assert "Selected" in cli("train", store.path, "--config", "run.toml", "--model", "model.json").err
    model = train(ROWS[["x", "member", "y"]], label="y", rounds=2)
    where = f"{WHERE} and y > 0"
    rows = FRAME.query(where)
    for data in (store.path, "data", "data.csv"):
        result = cli("eval", "model.json", data, "--where", where, "--json").json
        assert result["metrics"] == pytest.approx(model.evaluate(rows).metrics, rel=1e-2)
        assert result["rows"] == len(rows)
        keep = [] if data == store.path else ["--keep", "row"]
        assert cli("predict", "model.json", data, "--where", where, "--output", "out.csv", *keep).status == 0
        output = pd.read_csv("out.csv")
        assert len(output) == len(rows)
        assert not keep or output["row"].tolist() == rows["row"].tolist()
    arguments = "cv", store.path, "--config", "run.toml", "--time-column", "day", "--folds", 3
    result = json.loads(cli(*arguments, "--json").out)
    assert result["std"]["rmse"] == pytest.approx(np.std(result["folds"]["rmse"], ddof=1))
    assert f"(std {result['std']['rmse']:.3g}; by fold: " in cli(*arguments).out
    with pytest.raises(InputError, match="Leave out `valid_where`"):
        cv(store, valid_where="member")
