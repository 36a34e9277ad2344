"""SHAP values and query ids in prediction files."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost import Model
from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError, MemoryLimitError
from ooc_boost.scoring.writers import WideParquetWriter
from tests.model import forests


def read_output(path):
    return pd.read_csv(path) if path.endswith(".csv") else pd.read_parquet(path)


@pytest.mark.parametrize("output", ["p.csv", "p.parquet"])
def test_contribs_follow_the_predictions(cli, train_model, output):
    model = train_model()
    for _ in range(2):  # The second run replaces the first one's file.
        assert (
            cli("predict", "m.json", "data.parquet", "--output", output, "--contribs", "--keep=y").status == 0
        )
    frame = read_output(output)
    names = [f"contrib_{name}{'_' * (name == 'bias')}" for name in model.feature_names]
    assert list(frame) == ["y", "prediction", *names, "contrib_bias"]
    expected = model.predict("data.parquet", contribs=True)
    np.testing.assert_array_equal(frame.iloc[:, 2:].to_numpy(np.float32), expected)
    np.testing.assert_allclose(expected.sum(axis=1), frame["prediction"], atol=1e-5)


def test_each_class_has_columns_and_the_top_features_explain_the_predicted_class(train_model):
    model = train_model("kind")
    model.predict_to_file("data.parquet", "p.parquet", contribs=True, top_contribs=9)
    frame = read_output("p.parquet")
    values = model.predict("data.parquet", contribs=True)
    np.testing.assert_array_equal(frame["contrib_city_mid"], values[:, model.classes.index("mid"), 3])
    predicted = values[np.arange(400), list(map(model.classes.index, frame["prediction"])), :-1]
    order = np.argsort(-abs(predicted), axis=1, kind="stable")
    for rank in range(3):
        assert frame[f"top_feature_{rank + 1}"].tolist() == [model.feature_names[i] for i in order[:, rank]]
        np.testing.assert_array_equal(
            frame[f"top_contrib_{rank + 1}"], predicted[np.arange(400), order[:, rank]]
        )
    assert frame["top_feature_5"].isna().all() and "top_feature_6" not in frame


def test_feature_names_stay_text_in_csv(cli, train_model):
    name = train_model().feature_names[0]
    result = cli("predict", "m.json", "data.parquet", "--output=p.csv", "--top-contribs=1")
    assert "apostrophe" in result.err
    assert read_output("p.csv")["top_feature_1"].mode()[0] == f"'{name}"


def test_a_store_gives_the_same_values(train_model):
    model = train_model()
    store = ooc_boost.ingest("data.parquet", store="store", label="y", ignore="kind")
    expected = model.predict("data.parquet", contribs=True)
    np.testing.assert_array_equal(model.predict(store, contribs=True), expected)


def test_a_model_of_selected_features_reports_those(cli):
    rng = np.random.default_rng(0)
    trees = [forests.make_random_tree(rng, [1, 4], 3) for _ in range(3)]
    ensemble = forests.make_random_ensemble(rng, trees=trees)
    matrix = forests.make_random_values(rng, 20, 5)
    pq.write_table(pa.table({"x4": matrix[:, 4], "x1": matrix[:, 1]}), "data.parquet")
    model = Model(replace(ensemble, selected_features=(4, 1)))
    model.save("m.json")
    expected = Model(ensemble).predict(matrix, contribs=True)[:, [4, 1, 5]]
    assert cli("predict", "m.json", "data.parquet", "--output=p.parquet", "--contribs").status == 0
    np.testing.assert_array_equal(
        read_output("p.parquet")[["contrib_x4", "contrib_x1", "contrib_bias"]], expected
    )
    np.testing.assert_array_equal(model.predict("data.parquet", contribs=True), expected)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_wide_model_writes_the_features_that_each_row_has(suffix):
    rng = np.random.default_rng(0)
    ids = [3, 70, 5000, 2**40]
    trees = [forests.make_random_tree(rng, ids, 4) for _ in range(4)]
    model = Model(forests.make_random_ensemble(rng, trees=trees, schema=Schema(), n_features=2**40 + 1))
    Path("data.libsvm").write_text(f"0 3:1 9:1 {2**40}:-1\n0 8:1\n0 70:0.5\n")
    model.predict_to_file("data.libsvm", f"sparse{suffix}", contribs=True)
    model.predict_to_file("data.libsvm", f"dense{suffix}", dense_contribs=True)
    sparse, dense = read_output(f"sparse{suffix}"), read_output(f"dense{suffix}")
    assert list(sparse) == ["prediction", "contribs", "contrib_absent", "contrib_bias"]
    assert list(dense) == ["prediction", *(f"contrib_f{feature}" for feature in ids), "contrib_bias"]
    for index, present_ids in enumerate([[3, 2**40], [], [70]]):
        row = sparse.iloc[index]
        pairs = row["contribs"]
        if suffix == ".csv":
            pairs = [pair.split(":") for pair in pairs.split()] if present_ids else []
        entries = {int(feature): float(value) for feature, value in dict(pairs).items()}
        assert entries == {feature: dense[f"contrib_f{feature}"][index] for feature in present_ids}
        total = sum(entries.values()) + row["contrib_absent"] + row["contrib_bias"]
        assert total == pytest.approx(row["prediction"], abs=1e-6)
    assert model.predict("data.libsvm", contribs=True).nnz == 3 * 5


def test_a_parquet_footer_beyond_the_memory_limit_is_an_error():
    rows = pa.record_batch({"x": np.zeros(1 << 16)})
    with Path("p.parquet").open("wb") as file:
        writer = WideParquetWriter(file, 1 << 20, 100)
        with pytest.raises(MemoryLimitError, match="footer"):
            for _ in range(12):
                writer.write(rows)
        writer.close()


def test_libsvm_predictions_keep_qid_and_label(thresholds):
    thresholds(text_chunk_bytes=16)
    model = Model(forests.make_random_ensemble(np.random.default_rng(0), schema=Schema()))
    Path("a.libsvm").write_text("1 qid:7 0:1\n0 qid:7 1:1\n2 qid:-3 2:1\n3:1\n")
    model.predict_to_file("a.libsvm", "p.parquet", keep=["qid", "label"])
    assert pq.read_table("p.parquet", columns=["qid", "label"]).to_pydict() == {
        "qid": [7, 7, -3, None],
        "label": [1, 0, 2, None],
    }
    Path("b.libsvm").write_text(f"1 qid:{2**64 - 1} 0:1\n")
    model.predict_to_file("b.libsvm", "p.csv", keep="qid")
    assert read_output("p.csv")["qid"].tolist() == [2**64 - 1]
    Path("c.libsvm").write_text("1 0:1 1:1 2:1\n" * 5)
    Path("c.libsvm.query").write_text("2\n3\n")
    model.predict_to_file("c.libsvm", "p.csv", keep="qid")
    assert read_output("p.csv")["qid"].tolist() == [1, 1, 2, 2, 2]
    with pytest.raises(InputError, match="takes qid and label"):
        model.predict_to_file("a.libsvm", "p.csv", keep="id", overwrite=True)
