"""A synced store has the rows of a fresh ingest, and changes as little as possible to get them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost.errors import CorruptionError, InputError, StoreError
from ooc_boost.ingestion import writing
from ooc_boost.store.reader import StoreReader
from tests.store import plain_reader
from tests.store.samples import SAMPLES
from tests.store.support import (
    corrupt_block,
    load_manifest,
    make_small_table,
    read_stored_rows,
    snapshot_files,
    train_trees,
    write_parquet,
)

OPTIONS = {"label": "y", "block_rows": 64}


def write_day(day, n_rows=100, seed=None):
    table = make_small_table(n_rows, day if seed is None else seed)
    return write_parquet(f"data/{day}.parquet", table)


def make_window(n_days=12, **settings):
    for day in range(n_days):
        write_day(day)
    return sync(**OPTIONS, **settings)


def sync(data="data", **settings):
    return ooc_boost.ingest(data, "store", sync=True, **settings)


def advance_window(first_day, n_days=12):
    Path(f"data/{first_day}.parquet").unlink()
    write_day(first_day + n_days)
    return sync()


def read_block_files():
    return {path: data for path, data in snapshot_files("store").items() if path.name.startswith("blocks-")}


def assert_like_fresh_ingest(**settings):
    ooc_boost.ingest("data", "fresh", overwrite=True, **(settings or OPTIONS))
    assert read_stored_rows("store") == read_stored_rows("fresh")
    synced, fresh = load_manifest(), load_manifest("fresh")
    assert synced.sources == fresh.sources
    assert vars(synced.labels) == vars(fresh.labels) | {"total": pytest.approx(fresh.labels.total)}
    assert ooc_boost.Store("store").verify()


@pytest.mark.parametrize("sample", SAMPLES)
def test_random_changes_to_every_kind_of_data(sample):
    rng = np.random.default_rng(0)
    data, options, rows = sample(rng)
    bounds = [0, *sorted(rng.choice(np.arange(1, 700), 24, replace=False).tolist()), 700]
    Path("data").mkdir()

    def write_part(index):
        start, stop = bounds[index : index + 2]
        if data.endswith("parquet"):
            write_parquet(f"data/{index}.parquet", pq.read_table(data).slice(start, stop - start))
        else:
            Path(f"data/{index}.libsvm").write_text("\n".join(Path(data).read_text().split("\n")[start:stop]))

    for index in range(25):
        write_part(index)
    sync(**options, block_rows=32, shard=["a", "b=2"])
    present = set(range(25))
    for _ in range(8):
        for index in rng.choice(25, 3, replace=False).tolist():
            if index in present:
                next(Path("data").glob(f"{index}.*")).unlink()
            else:
                write_part(index)
            present ^= {index}
        assert sync(allow_shrink=True).verify()
        expected = [row for index in sorted(present) for row in rows[bounds[index] : bounds[index + 1]]]
        assert read_stored_rows("store") == expected
    assert plain_reader.read_rows("store") == expected


def test_a_day_rewrites_no_other_block_and_is_reported(cli):
    make_window()
    full_names = {file.name for file in load_manifest().files if not file.open_block}
    old_files = {path: data for path, data in read_block_files().items() if path.name in full_names}
    Path("data/0.parquet").unlink()
    write_day(12)
    result = cli("ingest", "data", "--store", "store", "--sync")
    assert "Dropping 100 rows of 1 removed file:" in result.err
    assert "0.parquet (100 rows)" in result.err
    assert "Adding 1 new file" in result.err
    assert read_block_files().items() > old_files.items()
    with StoreReader(Path("store")) as store:
        # The rest of the block that day 0 ended in, and the open block with the new day.
        names = [store.get_block(index).reader.path.name for index in range(store.n_blocks)]
        assert sum(name not in full_names for name in names) == 1 + 3
    assert "100 rows were added and 100 dropped" in cli("inspect", "store").out
    assert_like_fresh_ingest()
    snapshot = snapshot_files("store")
    assert "up to date" in cli("ingest", "data", "--store", "store", "--sync").err
    assert snapshot_files("store") == snapshot


def test_changed_and_new_files_take_their_index_in_the_listing():
    make_window()
    write_day(5, n_rows=150, seed=99)
    write_parquet("data/7b.parquet", make_small_table(30, seed=98))
    sync()
    assert_like_fresh_ingest()
    assert train_trees("store", tree_method="exact") == train_trees("fresh", tree_method="exact")


def test_touched_and_renamed_files_keep_their_blocks_and_pages():
    train_trees(make_window())
    data_id, files = load_manifest().data_id, read_block_files()
    os.utime("data/3.parquet", ns=(1, 1))
    Path("data").rename("moved")
    sync("moved")
    assert (load_manifest().data_id, read_block_files()) == (data_id, files)
    assert len(ooc_boost.Store("store").describe()["pages"]) == 1
    Path("moved").rename("data")
    Path("data/0.parquet").rename("data/20.parquet")
    sync()
    assert_like_fresh_ingest()


def test_a_changed_sidecar_of_the_same_size_is_noticed():
    Path("data").mkdir()
    for index in range(2):
        Path(f"data/{index}.libsvm").write_text(f"0 1:{index}\n1 1:5\n")
        Path(f"data/{index}.libsvm.weight").write_text("1\n2\n")
    sync()
    Path("data/1.libsvm.weight").write_text("3\n4\n")
    os.utime("data/1.libsvm.weight", ns=(1, 1))
    sync()
    assert [row["weight"] for row in read_stored_rows("store")] == [1, 2, 3, 4]


@pytest.mark.parametrize("first_labels", [[-50.0, 50.0], [0.0, 0.5]])
@pytest.mark.parametrize("n_labels", [3, 1500])
def test_label_statistics_forget_dropped_rows(first_labels, n_labels):
    write_parquet("data/0.parquet", pa.table({"x": [1, 2], "y": first_labels}))
    write_parquet("data/1.parquet", pa.table({"x": range(1500), "y": np.arange(1500) % n_labels - 1.0}))
    sync(label="y")
    Path("data/0.parquet").unlink()
    sync()
    assert_like_fresh_ingest(label="y")


def test_a_dropped_class_leaves_the_model():
    for day in range(10):
        labels = ["a", "b", "old" if day == 0 else "a"] * 10
        write_parquet(f"data/{day}.parquet", pa.table({"x": range(30), "y": labels}))
    sync(**OPTIONS)
    Path("data/0.parquet").unlink()
    assert list(ooc_boost.train(sync(), rounds=1).ensemble.classes) == ["a", "b"]
    assert_like_fresh_ingest()


def test_a_query_id_that_recurs_is_refused_but_may_be_replaced():
    def write_queries(name, queries):
        write_parquet(f"data/{name}.parquet", pa.table({"x": [1.0, 2.0], "q": queries, "y": [0, 1]}))

    for index in range(4):
        write_queries(index, [index, index])
    sync(label="y", group="q")
    snapshot = snapshot_files("store")
    write_queries(4, [0, 0])
    with pytest.raises(InputError, match=r"4\.parquet, row 1: this query id comes back"):
        sync()
    assert snapshot_files("store") == snapshot
    Path("data/0.parquet").unlink()
    sync()
    assert_like_fresh_ingest(label="y", group="q")


def test_a_rolling_window_keeps_its_size_and_balance():
    make_window(shard=["a", "b=3"])
    initial_bytes = ooc_boost.Store("store").describe()["bytes"]
    for day in range(30):
        advance_window(day)
        paths = [path for shard in "ab" for path in Path(shard).rglob("blocks-*")]
        assert sum(path.stat().st_size for path in paths) < 2 * initial_bytes
        assert len(paths) < 45
    first, second = (shard["blocks"] for shard in sync(rebin=True).describe()["shards"])
    assert 2 <= second / first <= 4.5
    assert_like_fresh_ingest()


def test_rebin_leaves_no_dropped_block():
    make_window()
    advance_window(0)
    assert load_manifest().n_retained_blocks > 0
    sync(rebin=True)
    manifest = load_manifest()
    assert manifest.reference is None
    assert not any(None in (file.blocks or ()) for file in manifest.files)
    assert {path.name for path in read_block_files()} == {file.name for file in manifest.files}
    assert_like_fresh_ingest()


def test_append_and_reshard_after_a_sync(cli):
    make_window()
    advance_window(0)
    assert cli("reshard", "store", "--shard", "store", "--shard", "b").status == 0
    assert_like_fresh_ingest()
    write_day(13)
    ooc_boost.ingest("data", "store", append=True)
    assert load_manifest().reference is None
    assert_like_fresh_ingest()
    advance_window(1, 13)
    assert_like_fresh_ingest()


def remove_days(days):
    for day in days:
        Path(f"data/{day}.parquet").unlink()


def replace_all_days():
    remove_days(range(12))
    write_day(50, n_rows=5000)


def truncate_all_days():
    for day in range(12):
        write_parquet(f"data/{day}.parquet", make_small_table().slice(0, 0))


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda: shutil.rmtree("data"), {"allow_shrink": True}, "No file or directory"),
        (lambda: remove_days(range(12)), {"allow_shrink": True}, "holds no data files"),
        (replace_all_days, {"allow_shrink": True}, "would drop all its rows"),
        (truncate_all_days, {"allow_shrink": True}, "would empty the store"),
        (lambda: remove_days(range(7)), {}, "To drop 700 of its 1,200 rows, pass allow_shrink=True"),
        (lambda: Path("data/link").symlink_to("unmounted"), {}, "Cannot read"),
        (lambda: None, {"append": True}, "not both"),
        (lambda: None, {"label": "size"}, "another"),
    ],
)
def test_refusals_change_nothing(change, settings, message):
    make_window()
    snapshot = snapshot_files("store")
    change()
    with pytest.raises(InputError, match=message):
        sync(**settings)
    assert snapshot_files("store") == snapshot


def test_an_empty_directory_may_be_an_unmounted_volume():
    write_parquet("data/volume/2024/1.parquet", make_small_table(100, seed=77))
    make_window()
    Path("data/volume/2024").rename("elsewhere")
    with pytest.raises(InputError, match="volume, which is empty now"):
        sync()
    Path("data/volume").rmdir()
    assert sync().n_rows == 1200


def test_an_empty_hive_partition_is_dropped():
    paths = [write_parquet(f"data/part={day}/1.parquet", make_small_table(100, day)) for day in range(4)]
    sync(**OPTIONS)
    Path(paths[0]).unlink()
    assert sync().n_rows == 300


def test_rows_from_memory_cannot_be_synced():
    make_window()
    with pytest.raises(InputError, match="in memory"):
        sync(make_small_table())
    ooc_boost.ingest(make_small_table(), "store", append=True)
    with pytest.raises(InputError, match="came from memory"):
        sync()


def test_an_open_store_is_not_changed():
    make_window()
    with StoreReader(Path("store")), pytest.raises(StoreError, match="Another process is using"):
        advance_window(0)
    assert load_manifest().reference is None


def test_an_interrupted_sync_resumes(monkeypatch, cli):
    make_window()
    rows = read_stored_rows("store")
    Path("data/0.parquet").unlink()
    write_day(5, n_rows=600)
    encode_block = writing.encode_block
    calls = []

    def encode_until_interrupted(*arguments):
        calls.append(1)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return encode_block(*arguments)

    monkeypatch.setattr(writing, "encode_block", encode_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        sync(checkpoint_seconds=0, threads=1)
    assert read_stored_rows("store") == rows
    assert "Resuming from block" in cli("ingest", "data", "--store", "store", "--sync").err
    assert_like_fresh_ingest()


def test_a_corrupt_retained_block_is_reported_and_rebin_removes_it():
    make_window()
    store = advance_window(0)
    corrupt_block(load_manifest().n_blocks, record=2)
    assert not store.verify()
    with pytest.raises(CorruptionError):
        train_trees(store)
    assert sync(rebin=True).verify()


def test_training_on_the_files_names_sync_and_then_uses_the_store(cli):
    make_window()
    Path("data/0.parquet").unlink()
    command = "train", "data", "--store=store", "--label=y", "--block-rows=64", "--rounds=1", "--model=m.json"
    result = cli(*command)
    assert (result.status, "ooc-boost ingest --sync" in result.err) == (2, True)
    sync()
    assert "Using the store" in cli(*command).err


def test_a_checkpoint_from_before_the_sync_is_not_resumed(monkeypatch):
    monkeypatch.setattr("ooc_boost.boosting.checkpoint.Checkpoint.remove", lambda _: None)
    ooc_boost.train(make_window(), model="m.json", rounds=2, checkpoint_seconds=0)
    reports = []
    with pytest.warns(UserWarning, match="checkpoint"):
        ooc_boost.train(advance_window(0), model="m.json", rounds=3, callbacks=[reports.append])
    assert [report.round for report in reports] == [1, 2, 3]
