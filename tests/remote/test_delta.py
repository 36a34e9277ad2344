import json

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ooc_boost
from tests.remote.tables import add_deletion_vector, make_table, train_trees
from tests.sources.reading import get_error_message, read

DELETION_VECTORS = {"delta.enableDeletionVectors": "true"}


def train_from_parquet(table):
    pq.write_table(table, "expected.parquet")
    return train_trees("expected.parquet")


@pytest.mark.parametrize("configuration", [None, {"delta.columnMapping.mode": "name"}])
@pytest.mark.parametrize("keys", [[], ["day"], ["day", "city"]])
def test_trees_equal_those_of_the_same_rows_in_parquet(keys, configuration):
    table = make_table(3000)
    table = table.sort_by([(key, "ascending") for key in keys]) if keys else table
    deltalake.write_deltalake("t", table, partition_by=keys or None, configuration=configuration)
    assert train_trees("t") == train_from_parquet(table)


def test_only_the_live_rows_of_a_version_are_read():
    for start in range(0, 12, 4):
        rows = pa.table({"x": range(start, start + 4), "y": [0, 1] * 2})
        deltalake.write_deltalake("t", rows, mode="append")
    deltalake.DeltaTable("t").delete("x >= 9")
    deltalake.write_deltalake(
        "t", pa.table({"x": [20], "z": [1], "y": [1]}), mode="append", schema_mode="merge"
    )
    latest = read("t", label="y")
    assert latest.columns == {"x": [*range(9), 20], "z": [None] * 9 + [1]}
    assert list(latest.source.table_versions.values()) == [4]
    assert read("t@v1", label="y").columns == {"x": list(range(8))}
    assert "version 9" in get_error_message("t@v9", label="y")
    assert "two versions" in get_error_message(["t", "t@v1"], label="y")


def test_partition_values_keep_their_type_and_text():
    values = [" 1", "007", "null", None]
    deltalake.write_deltalake(
        "t", pa.table({"k": values, "n": [1, 2, 3, None], "y": [0] * 4}), partition_by=["k", "n"]
    )
    result = read("t", label="y")
    assert result.kinds == {"k": "category", "n": "number"}
    assert result.columns == {"k": values, "n": [1, 2, 3, None]}


@pytest.mark.parametrize("batch_rows", [77, 65_536])
def test_deletion_vectors_are_applied(tmp_path, thresholds, batch_rows):
    thresholds(batch_rows=batch_rows)
    table = make_table(1000)
    deltalake.write_deltalake("t", table, configuration=DELETION_VECTORS)
    deleted = sorted({0, *range(100, 300), *np.random.default_rng(0).choice(900, 100).tolist()})
    add_deletion_vector(tmp_path / "t", deleted)
    live = table.take(np.setdiff1d(range(1000), deleted))
    assert train_trees("t") == train_from_parquet(live)
    assert read("t", label="y", start=(0, 500)).columns["x0"] == live["x0"].to_pylist()[500:]


def test_a_new_deletion_vector_makes_the_store_stale(tmp_path):
    table = make_table(500)
    deltalake.write_deltalake("t", table, configuration=DELETION_VECTORS)
    for row in 3, 400:
        add_deletion_vector(tmp_path / "t", [row])
        assert train_trees("t") == train_from_parquet(table.take(np.delete(range(500), row)))


def test_predictions_keep_a_partition_key():
    table = make_table(300)
    deltalake.write_deltalake("t", table, partition_by=["day"])
    model = ooc_boost.train("t", label="y", rounds=2)
    model.predict_to_file("t", "scores.parquet", keep=["day"])
    scores = pq.read_table("scores.parquet")
    assert scores["day"].equals(table["day"])
    assert np.array_equal(scores["probability"], model.predict(table))


def test_unreadable_features_are_refused_with_a_hint(tmp_path):
    rows = pa.table({"s": [{"x": 1}], "y": [0]})
    deltalake.write_deltalake("nested", rows, configuration={"delta.columnMapping.mode": "name"})
    assert "struct fields, which is not read. Export it" in get_error_message("nested", label="y")
    deltalake.write_deltalake("t", rows)
    features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
    (tmp_path / f"t/_delta_log/{1:020}.json").write_text(json.dumps({"protocol": protocol}))
    message = get_error_message("t", label="y")
    assert "futureFeature" in message
    assert "Export it" in message


def test_a_table_is_not_mixed_with_files():
    deltalake.write_deltalake("t", make_table(10))
    pq.write_table(make_table(10), "more.parquet")
    assert "cannot be mixed" in get_error_message(["t", "more.parquet"], label="y")


def test_sync_follows_appends_deletions_and_compaction(cli):
    def sync_and_compare(version):
        assert cli("ingest", "t", "--store", "s", "--label", "y", "--sync", "--rebin").status == 0
        assert cli("inspect", "s", "--json").json["table_versions"].popitem()[1] == version
        assert train_trees("s", tree_method="exact") == train_trees("t", tree_method="exact")

    for seed in range(2):
        deltalake.write_deltalake("t", make_table(400, seed).drop_columns("city"), mode="append")
        sync_and_compare(seed)
    deltalake.DeltaTable("t").optimize.compact()
    sync_and_compare(2)
    deltalake.DeltaTable("t").delete("x1 > -0.5")
    sync_and_compare(3)
    assert "Use --sync" in cli("ingest", "t", "--store", "s", "--append").err


def test_sync_notices_a_deletion_vector(tmp_path):
    deltalake.write_deltalake("t", make_table(500), configuration=DELETION_VECTORS)
    ooc_boost.ingest("t", "s", label="y")
    add_deletion_vector(tmp_path / "t", [3, 400])
    assert ooc_boost.ingest("t", "s", sync=True).n_rows == 498


def test_files_of_one_name_keep_their_deletion_vectors(tmp_path):
    deltalake.write_deltalake("t", pa.table({"x": range(4), "y": [0] * 4}), configuration=DELETION_VECTORS)
    root = tmp_path / "t"
    lines = (root / f"_delta_log/{0:020}.json").read_text().splitlines()
    (action,) = (json.loads(line)["add"] for line in lines if '"add"' in line)
    add_deletion_vector(root, [0])
    (root / "a b%").mkdir()
    (root / action["path"]).copy_into(root / "a b%")
    copy = action | {"path": f"a%20b%25/{action['path']}", "modificationTime": action["modificationTime"] + 1}
    (root / f"_delta_log/{2:020}.json").write_text(json.dumps({"add": copy}))
    add_deletion_vector(root, [1, 2])
    assert read("t", label="y").columns == {"x": [1, 2, 3, 0, 3]}
