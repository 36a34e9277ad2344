"""Stores that are moved, copied, read-only or in use by others."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ooc_boost
from ooc_boost.errors import InputError, StoreError
from ooc_boost.pages.builder import PageBuilder
from ooc_boost.runtime.progress import Reporter
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.writer import StoreWriter
from tests.store.support import (
    load_manifest,
    make_small_store,
    make_small_table,
    snapshot_files,
    train_trees,
    write_parquet,
)


def append_to(store):
    write_parquet("data/2.parquet", make_small_table(seed=1))
    return ooc_boost.ingest("data", store, append=True)


@pytest.mark.parametrize(
    ("shards", "moved", "new_path"),
    [([], "old/store", "x/new"), (["old/a", "old/b"], "old", "x/new/store"), (["a"], "old/store", "x/new")],
    ids=["whole", "with its shards", "without its shards"],
)
def test_a_moved_store_trains_and_grows(shards, moved, new_path):
    expected = train_trees(make_small_store("old/store", shard=shards))
    Path("x").mkdir()
    Path(moved).rename("x/new")
    assert train_trees(new_path) == expected
    assert append_to(new_path).n_rows == 1000
    assert ooc_boost.Store(new_path).verify()
    assert not Path(moved).exists()


def test_a_moved_store_is_up_to_date(cli):
    make_small_store(shard=["a"])
    Path("x").mkdir()
    Path("store").rename("x/new")
    result = cli("ingest", "data", "--store", "x/new", "--label", "y", "--block-rows", 64, "--shard", "a")
    assert "up to date" in result.err


def test_a_full_copy_is_independent():
    expected = train_trees(make_small_store("tree/store", shard=["tree/store", "tree/b"]))
    shutil.copytree("tree", "copy")
    original = snapshot_files("tree")
    assert train_trees("copy/store") == expected
    assert append_to("copy/store").n_rows == 1000
    ooc_boost.Store("copy/store").delete()
    assert snapshot_files("tree") == original


@pytest.mark.parametrize("corruption", [None, "no owner file", "damaged original"])
def test_a_copy_changes_nothing_in_the_shards_of_the_original(corruption):
    store = make_small_store(shard=["a", "b"])
    expected = train_trees(store), train_trees(store, max_bin=8)
    store.clean()
    for name in ("copy", "second"):
        shutil.copytree("store", name)
    if corruption == "no owner file":
        for owner_file in Path().glob("[ab]/*/owner"):
            owner_file.unlink()
    elif corruption:
        Path("store/ooc-store.json").write_text("{")
    original = snapshot_files("store", "a", "b")

    assert (train_trees("copy"), train_trees("copy", max_bin=8)) == expected
    with pytest.raises(InputError, match=r"is a copy.*reshard"):
        append_to("copy")
    ooc_boost.Store("copy").delete()
    assert snapshot_files("store", "a", "b") == original

    assert make_small_store("second", shard=["a", "b"], overwrite=True).n_rows == 1000
    assert snapshot_files("store", "a", "b").items() > original.items()


@pytest.mark.parametrize("has_pages", [False, True])
def test_a_read_only_store_is_trained_on_unchanged(monkeypatch, has_pages):
    store = make_small_store(shard=["store", "b"])
    expected = train_trees("store", valid="data")
    if not has_pages:
        store.clean()
    # Permission bits do not apply to root, so they are simulated, and any change shows in the times.
    access = os.access
    read_only = [Path("store").resolve(), Path("b").resolve()]
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode: (
            access(path, mode)
            and not (mode & os.W_OK and any(map(Path(path).resolve().is_relative_to, read_only)))
        ),
    )

    def get_mtimes():
        return {
            path: path.stat().st_mtime_ns
            for directory in read_only
            for path in (directory, *directory.rglob("*"))
        }

    before = get_mtimes()
    assert train_trees("store", valid="data") == expected
    assert store.verify()
    assert store.describe()["rows"] == 500
    assert get_mtimes() == before


def test_trainings_at_once_ingest_once_and_derive_once(monkeypatch):
    write_parquet("data/1.parquet")
    expected = train_trees("data", label="y", store="alone")
    write_pages = PageBuilder.write
    derived = []
    messages = []
    monkeypatch.setattr(PageBuilder, "write", lambda *arguments: derived.append(write_pages(*arguments)))
    monkeypatch.setattr(Reporter, "log_info", lambda _, message: messages.append(message))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: train_trees("data", label="y", store="store"), range(4)))
    assert results == [expected] * 4
    assert len(derived) == sum(message.startswith("The store store holds") for message in messages) == 1


def test_a_training_outlives_the_eviction_of_its_pages():
    store = make_small_store()
    expected = train_trees(store, rounds=3, pin_pages=False)
    (page_file,) = Path("store").glob("*/pages-*")

    def train_others(report):
        for max_bin in (4, 5, 6) if report.round == 1 else ():
            train_trees(store, max_bin=max_bin)
        assert not page_file.exists()

    assert train_trees(store, rounds=3, pin_pages=False, callbacks=[train_others]) == expected


def test_a_writer_locks_out_readers_and_writers(cli):
    make_small_store()
    commands = [["train", "store", "--model", "m.json"], ["verify", "store"], ["clean", "store"]]
    with StoreWriter(Path("store")):
        for command in [*commands, ["ingest", "data", "--store", "store", "--append"]]:
            result = cli(*command)
            assert (result.status, "Another process" in result.err) == (1, True)
    assert cli("verify", "store").status == 0


def test_a_reader_locks_out_writers():
    store = make_small_store()
    before = load_manifest()
    with StoreReader(store.path):
        for attempt in (store.delete, lambda: append_to("store"), lambda: make_small_store(overwrite=True)):
            with pytest.raises(StoreError, match="Another process"):
                attempt()
    assert load_manifest() == before


def test_training_on_sources_waits_for_a_writer(monkeypatch):
    expected = train_trees(make_small_store())
    is_waiting = threading.Event()
    monkeypatch.setattr(Reporter, "log_info", lambda _, message: "Waiting" in message and is_waiting.set())
    with ThreadPoolExecutor(1) as pool:
        with StoreWriter(Path("store")):
            result = pool.submit(train_trees, "data", label="y", block_rows=64, store="store")
            assert is_waiting.wait(30)
        assert result.result() == expected
