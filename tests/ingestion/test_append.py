"""An append gives the store that one ingest of all the files would."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost.errors import InputError
from ooc_boost.ingestion import fingerprints
from tests.store.samples import SAMPLES
from tests.store.support import (
    load_manifest,
    make_small_store,
    make_small_table,
    read_stored_rows,
    snapshot_files,
    train_trees,
    write_parquet,
)


def append(data="data", **settings):
    return ooc_boost.ingest(data, "store", append=True, **settings)


def assert_like_one_ingest(**settings):
    ooc_boost.ingest("data", "whole", **settings)
    assert read_stored_rows("store") == read_stored_rows("whole")
    assert train_trees("store") == train_trees("whole")
    for field in ("schema", "sources", "n_blocks", "dropped_rows"):
        assert getattr(load_manifest(), field) == getattr(load_manifest("whole"), field)
    assert load_manifest().labels.counts == load_manifest("whole").labels.counts


@pytest.mark.parametrize("block_entries", [1 << 21, 150])
@pytest.mark.parametrize("sample", SAMPLES)
def test_every_kind_of_data_in_several_appends(thresholds, sample, block_entries):
    thresholds(block_entries=block_entries)
    data, options, rows = sample(np.random.default_rng(0))
    options["block_rows"] = 128
    Path("data").mkdir()
    for index, (start, stop) in enumerate([(0, 100), (100, 101), (101, 256), (256, 300), (300, 700)]):
        if data.endswith("parquet"):
            write_parquet(f"data/{index}.parquet", pq.read_table(data).slice(start, stop - start))
        else:
            Path(f"data/{index}.libsvm").write_text("\n".join(Path(data).read_text().split("\n")[start:stop]))
        append(**options, shard=["a", "b=2"])
    assert read_stored_rows("store") == rows
    ooc_boost.ingest(data, "whole", **options)
    assert load_manifest().data_id == load_manifest("whole").data_id
    assert load_manifest().labels.counts == load_manifest("whole").labels.counts


def test_full_blocks_are_not_rewritten_and_old_pages_go():
    old_trees = train_trees(make_small_store())
    full = {file.name for file in load_manifest().files if not file.open_block}
    kept = {path: data for path, data in snapshot_files("store").items() if path.name in full}
    write_parquet("data/2.parquet", make_small_table(seed=1))
    append()
    assert snapshot_files("store").items() > kept.items() > set()
    assert {path.name for path in Path("store").rglob("*.ooc")} == {
        file.name for file in load_manifest().files
    }
    assert train_trees("store") != old_trees
    assert_like_one_ingest(label="y", block_rows=64)


def test_new_categories_and_columns():
    make_small_store()
    later = make_small_table(seed=1).drop_columns(["day", "city"])
    later = later.add_column(0, "city", pa.array(["Aarhus", "city 3"] * 250))
    later = later.append_column("colour", pa.array(["red", None, "blue", "red"] * 125))
    write_parquet("data/2.parquet", later.append_column("age", pa.array(range(500))))
    assert [column["name"] for column in append().describe()["columns"]] == [
        "size",
        "day",
        "city",
        "colour",
        "age",
    ]
    assert_like_one_ingest(label="y", block_rows=64)


def test_options_may_grow_for_new_columns_only():
    make_small_store(ignore="day")
    for index in (2, 3):
        table = make_small_table(seed=index).append_column(
            "id", pa.array([f"row {row}" for row in range(500)])
        )
        write_parquet(f"data/{index}.parquet", table.append_column("zip", pa.array([100, 200] * 250)))
        if index == 2:
            with pytest.raises(InputError, match=r"'id'.*ignore"):
                append()
            with pytest.raises(InputError, match="another `ignore`"):
                append(ignore=["id", "size"])
        append(**{"ignore": "id", "categorical": "zip"} if index == 2 else {})
    assert_like_one_ingest(label="y", block_rows=64, ignore=["day", "id"], categorical="zip")


def test_a_file_is_never_added_twice(cli):
    make_small_store()
    os.utime("data/1.parquet", (1, 1))
    assert append().n_rows == 500
    before = snapshot_files("store")
    shutil.copy("data/1.parquet", "copy.parquet")
    Path("link.parquet").symlink_to("data/1.parquet")
    for data in ("data", "copy.parquet", "link.parquet"):
        assert (
            "1 of 1 files are in the store already" in cli("ingest", data, "--store", "store", "--append").err
        )
    Path("data").rename("archive")
    append("archive")
    assert snapshot_files("store") == before
    duplicates = [write_parquet(f"{name}.parquet", make_small_table(seed=1)) for name in "ab"]
    assert append(duplicates).n_rows == 1000


def test_files_that_are_only_alike_are_added(monkeypatch):
    monkeypatch.setattr(fingerprints, "_DIGEST_SAMPLES", 1)
    monkeypatch.setattr(fingerprints, "_DIGEST_SAMPLE_BYTES", 6)
    for index in (1, 2):
        Path(f"{index}.libsvm").write_text(f"1 1:1\n0 1:{index}\n1 1:1\n")
        assert append(f"{index}.libsvm").n_rows == 3 * index
    assert len({entry.digest for entry in load_manifest().sources}) == 1


def test_the_same_bytes_in_another_partition_are_added():
    for index in (1, 2):
        write_parquet(f"data/shop={index}/part.parquet")
        assert append(label="y").n_rows == 500 * index
    assert_like_one_ingest(label="y")


@pytest.mark.parametrize(
    ("name", "table", "settings", "cause"),
    [
        ("1", make_small_table(600), {}, "has changed since it was added"),
        ("2", make_small_table().drop_columns("y"), {}, "no column 'y'"),
        ("2", make_small_table().set_column(1, "day", pa.array(["Monday"] * 500)), {}, "'day'"),
        ("2", make_small_table(300).set_column(3, "y", pa.array([1.0] * 299 + [None])), {}, "row 300"),
        ("2", make_small_table(seed=1), {"label": "size"}, "another `label`"),
        ("2", make_small_table(seed=1), {"shard": "disk"}, "reshard"),
        ("2", make_small_table(seed=1), {"codec": "lz4"}, "reshard"),
    ],
)
def test_a_refused_append_changes_nothing(name, table, settings, cause):
    train_trees(make_small_store())
    before = snapshot_files("store")
    with pytest.raises(InputError, match=cause):
        append(write_parquet(f"data/{name}.parquet", table), checkpoint_seconds=0, **settings)
    assert snapshot_files("store") == before


def write_queries(index, queries):
    table = make_small_table(len(queries), index).set_column(3, "y", pa.array(np.arange(len(queries)) % 3))
    write_parquet(f"data/{index}.parquet", table.append_column("query", pa.array(queries)))


@pytest.mark.parametrize("format_query", [int, "query {}".format])
def test_queries_may_span_an_append_but_not_come_back(format_query):
    options = {"label": "y", "group": "query", "block_rows": 64}
    write_queries(1, [format_query(row // 10) for row in range(205)])
    append(**options)
    write_queries(2, [format_query(row // 10) for row in range(205, 400)])
    append()
    assert_like_one_ingest(**options)
    before = snapshot_files("store")
    write_queries(3, [format_query(query) for query in (77, 77, 3, 3)])
    with pytest.raises(InputError, match=r"3\.parquet, row 3: this query id comes back"):
        append()
    assert snapshot_files("store") == before


def test_arrays_are_appended_with_the_targets_that_the_store_has():
    matrix = np.random.default_rng(0).normal(size=(300, 3))
    for rows in np.split(matrix, [100]):
        append(ooc_boost.Rows(rows, rows[:, 0]))
    assert train_trees("store") == train_trees(ooc_boost.Rows(matrix, matrix[:, 0]))
    for extra in ({"offset": matrix[:, 1]}, {"group": np.arange(300) // 10}):
        with pytest.raises(InputError, match="offsets or groups"):
            append(ooc_boost.Rows(matrix, matrix[:, 0], **extra))


def test_training_on_the_sources_does_not_drop_appended_history():
    make_small_store()
    Path("data/1.parquet").unlink()
    write_parquet("data/2.parquet", make_small_table(seed=1))
    append()
    with pytest.raises(InputError, match="holds rows of files that are gone"):
        train_trees("data", store="store", label="y", block_rows=64)
    assert ooc_boost.Store("store").n_rows == 1000
