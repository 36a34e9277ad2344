"""Unused files of a store are reported or removed, and foreign files are never modified."""

import os
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import ooc_boost
from ooc_boost.errors import InputError, StoreError
from ooc_boost.fileio.atomic_write import open_output
from ooc_boost.runtime.memory import format_size
from tests.store.support import (
    flip_bit,
    load_manifest,
    make_small_store,
    make_small_table,
    snapshot_files,
    train_trees,
    write_parquet,
)

TRAIN = "--model", "m.json", "--rounds", 1


def parse_suggested_command(text, start):
    """Return the arguments of the quoted command in the line that begins with `start`."""
    (line,) = (line for line in text.splitlines() if line.startswith(start))
    return shlex.split(line.split("`")[1])[1:]


def test_other_files_survive_everything():
    train_trees(store := make_small_store(shard=["store", "disk"]))
    directories = [Path("store"), Path("disk"), *Path().glob("*/ooc-*/")]
    names = "notes.txt", "blocks-1.ooc", "pages-old.ooc", ".ooc-store.json.backup"
    foreign_files = [directory / name for directory in directories for name in names]
    foreign_files.append(Path("store", "ooc-" + "0" * 16, "blocks-" + "0" * 16 + ".ooc"))
    for path in foreign_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    write_parquet("data/2.parquet", make_small_table(seed=1))
    ooc_boost.ingest("data", "store", append=True)
    train_trees(make_small_store(overwrite=True))
    store.clean()
    store.delete()
    left = {
        path: data for path, data in snapshot_files("store", "disk").items() if data and path.name != "owner"
    }
    assert left == dict.fromkeys(foreign_files, b"mine")


def test_stores_may_share_directories():
    first = make_small_store("first", shard=["disk", "second"])
    expected = train_trees(first)
    second = make_small_store("second", shard=["disk", "first"])
    train_trees(make_small_store("second", overwrite=True))
    second.delete()
    assert first.verify()
    assert train_trees(first) == expected


def test_delete_leaves_nothing(cli):
    train_trees(make_small_store(shard=["store", "disk"]))
    size = sum(path.stat().st_size for path in Path().glob("*/ooc-*/*-*.ooc"))
    assert cli("clean", "--delete", "store", "--json").json == {"freed_bytes": size}
    assert not Path("store").exists()
    assert not snapshot_files("disk")
    assert cli("clean", "--delete", "data").status == 2
    assert Path("data/1.parquet").exists()


def test_overwriting_frees_the_former_shards():
    train_trees(make_small_store(shard=["a", "b"]))
    make_small_store(shard=["b", "c"], overwrite=True)
    assert not snapshot_files("a")
    listed = {file.name for file in load_manifest().files}
    assert {path.name for path in Path().glob("*/ooc-*/*.ooc")} == listed


def test_a_store_with_a_damaged_manifest_is_replaced_only_when_asked(cli):
    make_small_store(shard=["store", "disk"])
    flip_bit("store/ooc-store.json", 100)
    before, outside = snapshot_files("store", "disk"), snapshot_files("disk")
    ingest = "ingest", "data", "--label", "y", "--store", "store", "--shard", "disk"
    for command in (ingest, (*ingest, "--append"), ("train", *ingest[1:], *TRAIN)):
        result = cli(*command)
        assert (result.status, "is damaged" in result.err) == (1, True)
    cli("clean", "store")
    assert snapshot_files("store", "disk") == before

    result = cli(*ingest, "--overwrite")
    assert {path.name for path in Path("store").iterdir()} == {"ooc-store.json", ".ooc-lock"}
    # Without the manifest, the directory on the other disk cannot be told from that of a moved store.
    assert snapshot_files("disk").items() > outside.items()
    assert f"{min(outside).resolve()} holds" in result.err


def test_a_new_store_leaves_the_shards_of_one_that_was_moved_away():
    expected = train_trees(make_small_store(shard=["disk"]))
    Path("store").rename("kept")
    make_small_store(shard=["disk"]).delete()
    assert train_trees("kept") == expected


@pytest.mark.parametrize("layout", [[], ["--store", "store"], ["--store", "sub/store", "--shard", "."]])
def test_stores_and_outputs_inside_the_source_directory_are_not_data(cli, layout):
    write_parquet("1.parquet")
    command = "train", ".", "--label", "y", "--log", "log.jsonl", *layout, *TRAIN
    assert cli(*command).status == 0
    model = Path("m.json").read_bytes()
    again = cli(*command)
    assert "Using the store" in again.err
    assert Path("m.json").read_bytes() == model


@pytest.mark.parametrize("store", ["data", "data/1.parquet"])
def test_a_source_cannot_be_the_store(store):
    write_parquet("data/1.parquet")
    before = snapshot_files(".")
    with pytest.raises(InputError, match="`store`"):
        make_small_store(store)
    assert snapshot_files(".") == before


def test_only_files_are_replaced():
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="pipe"), open_output(Path("pipe")):
        pass
    assert Path("pipe").is_fifo()


def test_other_default_stores_are_reported_with_a_command_that_removes_them(cli):
    write_parquet("old/1.parquet")
    write_parquet("new/1.parquet")
    assert "other store" not in cli("train", "old", "--label", "y", *TRAIN).err
    (old,) = Path("ooc-stores").iterdir()
    size = sum(path.stat().st_size for path in old.glob("*/*-*.ooc"))
    shutil.rmtree("old")
    result = cli("train", "new", "--label", "y", *TRAIN)
    assert f"{old.name} ({format_size(size)}, stale)" in result.err
    assert cli(*parse_suggested_command(result.err, "./ooc-stores holds")).status == 0
    assert not old.exists()
    assert "other store" not in cli("train", "new", "--label", "y", *TRAIN).err


def test_unused_pages_are_reported_and_only_three_sets_are_kept(cli):
    store = make_small_store("-it's a store")
    train = "train", f"./{store.path}", *TRAIN
    assert "other settings" not in cli(*train).err
    result = cli(*train, "--max-bin", 8)
    assert f"keeps {format_size(store.describe()['pages'][1]['bytes'])} of pages" in result.err
    order = store.describe()["pages"]
    assert store.verify().n_pages == 2
    assert store.describe()["pages"] == order
    for max_bin in (9, 10):
        train_trees(store, max_bin=max_bin)
    assert len(store.describe()["pages"]) == len(list(store.path.glob("*/pages-*"))) == 3
    assert cli(*parse_suggested_command(result.err, "The store")).status == 0
    assert not list(store.path.glob("**/*pages-*"))
    assert store.verify()


def test_pages_whose_directory_was_removed_by_hand_are_removed():
    train_trees(store := make_small_store())
    shutil.rmtree(store.describe()["pages"][0]["folder"])
    train_trees(store, max_bin=8)
    assert len(list(store.path.glob("*/pages-*"))) == 1


def test_a_lack_of_disk_space_is_seen_early(monkeypatch):
    store = make_small_store()
    before = snapshot_files("store")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(StoreError, match=r"Deriving pages needs at least .* which has 10 B free"):
        train_trees(store)
    for index in range(2, 40):
        write_parquet(f"data/{index}.parquet", make_small_table(seed=index))
    with pytest.raises(StoreError, match=r"The rest of the ingest needs at least .* which has 10 B free"):
        make_small_store(overwrite=True)
    assert snapshot_files("store") == before
