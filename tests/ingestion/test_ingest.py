"""Ingest: its errors, reusing a store, and resuming after an interruption."""

import os
from pathlib import Path

import pyarrow as pa
import pytest

import ooc_boost
from ooc_boost.errors import InputError
from ooc_boost.ingestion import writing
from ooc_boost.store.manifest import JOURNAL
from ooc_boost.store.writer import StoreWriter
from tests.store.support import (
    flip_bit,
    load_manifest,
    make_small_store,
    make_small_table,
    read_stored_rows,
    snapshot_files,
    train_trees,
    write_parquet,
)

TRAIN = "--model", "m.json", "--rounds", 1


def test_a_malformed_line_is_named_and_leaves_nothing(cli):
    Path("rows.libsvm").write_text("1 1:2\n" * 300_000 + "1 4:\n")
    flags = "--shard", "disk", "--checkpoint-seconds", 0
    result = cli("ingest", "rows.libsvm", "--store", "store", *flags)
    assert (result.status, "rows.libsvm, line 300001" in result.err) == (2, True)
    assert not Path("store").exists()
    assert not snapshot_files("disk")


def test_a_missing_label_column_is_named(cli):
    result = cli("train", write_parquet("table.parquet"), "--label", "sizes", *TRAIN)
    assert (result.status, "no column 'sizes'" in result.err, "'size'?" in result.err) == (2, True, True)
    assert not Path("ooc-stores").exists()


def test_labels_of_bytes_that_are_not_text():
    with pytest.raises(InputError, match="not UTF-8"):
        ooc_boost.ingest(pa.table({"x": [1, 2], "y": [b"\xff", b"a"]}), "store", label="y")


def test_a_label_that_the_objective_cannot_take_ends_the_ingest():
    Path("rows.libsvm").write_text("1 1:2\n# remark\n-3 1:2\n")
    with pytest.raises(InputError, match=r"rows\.libsvm, line 3"):
        train_trees("rows.libsvm", store="store", objective="count:poisson")
    assert not Path("store").exists()


def test_a_failed_overwrite_keeps_the_store():
    train_trees(make_small_store())
    before = snapshot_files("store")
    write_parquet("data/2.parquet", make_small_table(3).set_column(3, "y", pa.array([1.0, None, 2.0])))
    with pytest.raises(InputError, match=r"2\.parquet, row 2"):
        make_small_store(overwrite=True, checkpoint_seconds=0)
    assert snapshot_files("store") == before


def test_a_source_that_changes_while_it_is_read(monkeypatch):
    encode = writing.encode_block
    monkeypatch.setattr(
        writing, "encode_block", lambda *arguments: os.utime("data/1.parquet", (1, 1)) or encode(*arguments)
    )
    with pytest.raises(InputError, match="changed while"):
        make_small_store()


def test_odd_paths(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("blob").write_text("1 1:2\n0 1:3\n")
    Path(directory := os.fsdecode(b"caf\xe9 [1]")).mkdir()
    Path(directory, "rows.libsvm").symlink_to("../blob")
    Path(directory, "rows.libsvm.query").write_text("2\n")
    ooc_boost.ingest(directory, "~/store", shard=os.fsdecode(b"\xff"))
    assert len(read_stored_rows("store")) == 2
    assert train_trees("~/store") == train_trees(directory, store="~/store")


def test_a_store_is_replaced_only_when_asked():
    make_small_store()
    before = snapshot_files("store")
    make_small_store()
    with pytest.raises(InputError, match=r"input options.*overwrite=True"):
        make_small_store(ignore="day")
    for other in (write_parquet("other.parquet"), make_small_table()):
        with pytest.raises(InputError, match="holds other data"):
            train_trees(other, label="y", store="store")
    assert snapshot_files("store") == before


@pytest.mark.parametrize("store", [[], ["--store", "store"]])
def test_training_ingests_again_when_the_sources_change(cli, store):
    write_parquet("data/1.parquet")
    command = "train", "data", "--label", "y", *store, *TRAIN
    assert "holds 500 rows" in cli(*command, "--shard", "disk", "--codec", "lz4").err
    assert "Using the store" in cli(*command).err
    write_parquet("data/2.parquet")
    assert "holds 1,000 rows" in cli(*command).err
    write_parquet("data/2.parquet", make_small_table(seed=1))
    assert "the source files have changed" in cli(*command).err
    manifest = load_manifest(next(Path().rglob("ooc-store.json")).parent)
    assert (manifest.codec, Path(manifest.shards[0].path).name) == ("lz4", "disk")
    assert len(list(Path().rglob("blocks-*"))) == 1


def test_training_on_a_store_notices_changed_sources_and_other_options(cli):
    make_small_store(ignore=["day", "city"])
    write_parquet("data/1.parquet", make_small_table(seed=1))
    result = cli("train", "store", "--ignore", "city", "--label", "y", *TRAIN)
    assert (result.status, "1.parquet, changed or went" in result.err) == (0, True)
    for option in (["--weight", "size"], ["--absent", "zero"], ["--block-rows", 9]):
        result = cli("train", "store", *option, *TRAIN)
        assert (result.status, f"made with another {option[0]}" in result.err) == (2, True)


def run_until_interrupt(monkeypatch, ingest, after_block):
    """Run `ingest` until progress is saved past `after_block`, and return the saved block count."""
    save = StoreWriter.save_progress
    saved = []

    def save_and_stop(writer, position):
        save(writer, position)
        if writer.draft.n_blocks > after_block:
            saved.append(writer.draft.n_blocks)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoreWriter, "segment_is_full", True)
        patch.setattr(StoreWriter, "save_progress", save_and_stop)
        ingest()
    return saved[0]


@pytest.fixture
def encoded(monkeypatch):
    """Has an item for each block that is encoded."""
    encode = writing.encode_block
    calls = []
    monkeypatch.setattr(writing, "encode_block", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


def write_three_files(suffix):
    Path("data").mkdir()
    for index in range(3):
        labels = [float("nan") if row % 50 == 7 and "gaps" in suffix else row % 5 for row in range(192)]
        rows = [(label, 1000 * index + row // 9, row % 11, row) for row, label in enumerate(labels)]
        if suffix.endswith("libsvm"):
            text = "".join("{} qid:{} 1:{} 5:{}\n".format(*row) for row in rows)
        else:
            text = "y,q,a,b\n" + "".join("{},{},name {},{}\n".format(*row) for row in rows)
        if suffix.endswith("parquet"):
            write_parquet(
                f"data/{index}.parquet", pa.table(dict(zip("yqab", zip(*rows, strict=True), strict=True)))
            )
        else:
            Path(f"data/{index}.{suffix}").write_text(text)


@pytest.mark.parametrize("after_block", [0, 2, 4, 7])
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("parquet", {"label": "y"}),
        ("csv", {"label": "y"}),
        ("gaps.csv", {"label": "y", "group": "q", "drop_unlabelled": True}),
        ("libsvm", {}),
    ],
)
def test_an_interrupted_ingest_resumes(monkeypatch, encoded, suffix, options, after_block):
    write_three_files(suffix)

    def ingest(store="store"):
        return ooc_boost.ingest("data", store, block_rows=64, shard=["a", "b=2"], **options)

    n_saved = run_until_interrupt(monkeypatch, ingest, after_block)
    with pytest.raises(InputError, match="has not finished"):
        train_trees("store")
    encoded.clear()
    ingest()
    assert len(encoded) == 9 - n_saved
    shards = [
        [shard["blocks"] for shard in ingest(store).describe()["shards"]] for store in ("store", "whole")
    ]
    assert shards == [[3, 6]] * 2
    resumed, whole = load_manifest(), load_manifest("whole")
    for field in ("data_id", "labels", "sources", "dropped_rows", "n_columns"):
        assert getattr(resumed, field) == getattr(whole, field)


@pytest.mark.parametrize("change", ["source", "option", "file", "journal"])
def test_finished_work_that_no_longer_fits_is_dropped(monkeypatch, change):
    run_until_interrupt(monkeypatch, make_small_store, 3)
    options = {"ignore": "day"} if change == "option" else {}
    if change == "source":
        write_parquet("data/1.parquet", make_small_table(seed=1))
    elif change != "option":
        flip_bit(next(Path("store").rglob("blocks-*" if change == "file" else JOURNAL)), -30)
    assert read_stored_rows(make_small_store(**options).path) == read_stored_rows(
        make_small_store("whole", **options).path
    )
    assert {path.name for path in Path("store").rglob("*.ooc")} == {
        file.name for file in load_manifest().files
    }


def test_an_interrupted_append_leaves_the_store_usable_and_resumes(cli, monkeypatch, encoded):
    expected = train_trees(make_small_store())
    write_parquet("data/2.parquet", make_small_table(seed=1))
    n_saved = run_until_interrupt(monkeypatch, lambda: make_small_store(append=True), 9)
    assert train_trees("store") == expected
    assert "An interrupted command left" in cli("train", "store", *TRAIN).err
    encoded.clear()
    make_small_store(append=True)
    assert len(encoded) == 16 - n_saved
    make_small_store("whole")
    assert load_manifest().data_id == load_manifest("whole").data_id
    assert load_manifest().labels.counts == load_manifest("whole").labels.counts


def test_training_cleans_up_after_a_writer_that_died_with_nothing_saved():
    train_trees(make_small_store())
    before = snapshot_files("store")
    writer = StoreWriter(Path("store"))
    writer.begin(writer.published, "a job")
    writer.add(*writer.allocate_block(), [])
    writer._open_files[0, False].finish()
    writer._lock.close()
    assert len(snapshot_files("store")) == len(before) + 2
    train_trees("store")
    assert snapshot_files("store") == before


def test_progress_is_saved_by_time():
    assert len(load_manifest(make_small_store("often", checkpoint_seconds=0).path).files) > 2
    assert len(load_manifest(make_small_store("rarely").path).files) == 2
