import itertools
import os
import shutil
import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost.api.tuning import reshard
from ooc_boost.store import writer
from ooc_boost.store.reader import StoreReader
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_table

TABLE = make_mixed_table(2450).drop_columns(get_ignored_columns("y"))


def ingest_table(store="here/store", n_rows=2450, **layout):
    pq.write_table(TABLE[:n_rows], "data.parquet")
    ooc_boost.ingest("data.parquet", store, label="y", block_rows=200, **layout)
    Path("data.parquet").unlink()
    return store


def read_content(store):
    """Return the data id and the bytes of every record."""
    with StoreReader(Path(store)) as reader:
        blocks = map(reader.get_block, range(reader.n_blocks))
        return reader.manifest.data_id, [
            block.reader.read(block.first_record + record).tobytes()
            for block in blocks
            for record in range(block.n_records)
        ]


def train_trees(store):
    return get_comparable_trees(ooc_boost.train(store, rounds=2, max_depth=3))


def get_inodes(pattern="blocks-*"):
    return {path: path.stat().st_ino for path in Path("here").rglob(pattern)}


def test_other_shards_hold_the_same_store(cli):
    store = ingest_table(shard=["here/a", "here/b"])
    before, expected = read_content(store), train_trees(store)
    result = cli("reshard", store, "--shard", "here/b", "--shard", "here/c=2", "--json").json
    assert [(Path(shard["path"]).name, shard["n_blocks"]) for shard in result["shards"]] == [
        ("b", 5),
        ("c", 8),
    ]
    assert result["n_moved"] == 8
    assert not list(Path("here/a").iterdir())
    assert read_content(store) == before
    assert train_trees(store) == expected
    assert ooc_boost.Store(store).verify()


def test_a_shard_that_only_gains_keeps_its_files():
    store = ingest_table(shard=["here/a", "here/b"])
    original_inodes = {path: inode for path, inode in get_inodes().items() if path.parts[1] == "b"}
    result = reshard(store, shard=["here/b"])
    assert result.n_moved == result.n_written == 7
    assert original_inodes.items() <= get_inodes().items()


def test_only_read_settings_change(cli):
    store = ingest_table(shard=["here/a", "here/b"])
    train_trees(store)
    before = get_inodes("*.ooc")
    Path("layout.toml").write_text('[[shard]]\npath = "here/a"\nring_depth = 7\n[[shard]]\npath = "here/b"\n')
    assert "No block had to move" in cli("reshard", store, "--config", "layout.toml").out
    assert get_inodes("*.ooc") == before
    with StoreReader(Path(store)) as reader:
        assert [shard.ring_depth for shard in reader.manifest.shards] == [7, None]


@pytest.mark.parametrize("codec", ["none", "lz4", "zstd:5"])
def test_recoding_gives_the_records_of_an_ingest(codec):
    store = ingest_table()
    data_id, expected = read_content(store)[0], train_trees(store)
    assert reshard(store, codec=codec).n_moved == 0
    assert read_content(store) == (data_id, read_content(ingest_table("direct", codec=codec))[1])
    assert train_trees(store) == expected


def test_appending_works_after_resharding():
    store = ingest_table(n_rows=1310)
    reshard(store, shard=["here/a", "here/b=3"])
    pq.write_table(TABLE[1310:], "more.parquet")
    ooc_boost.ingest("more.parquet", store, append=True)
    assert read_content(store)[1] == read_content(ingest_table("direct"))[1]


@pytest.mark.parametrize("shards", [["here/c"], ["here/a", "here/c"], ["here/a", "here/b"]])
def test_a_copy_gets_separate_files_and_leaves_the_original_alone(shards):
    store = ingest_table(shard=["here/a", "here/b"])
    before = read_content(store)
    original_inodes = get_inodes()
    shutil.copytree(store, "here/copy")
    reshard("here/copy", shard=shards)
    assert read_content("here/copy") == before
    ooc_boost.Store("here/copy").delete()
    assert (read_content(store), get_inodes()) == (before, original_inodes)


def run_until_killed(step, **change):
    """Reshard in a process that is killed before disk operation `step`. Return False if it finished."""
    if (child := os.fork()) == 0:
        try:
            steps = itertools.count()

            def wrap_with_kill(call):
                def call_or_kill(*arguments, **keywords):
                    if next(steps) == step:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return call(*arguments, **keywords)

                return call_or_kill

            os.fsync = lambda _: None  # A killed process loses nothing that it wrote.
            for name in ("fsync", "replace", "unlink", "mkdir", "rmdir"):
                setattr(os, name, wrap_with_kill(getattr(os, name)))
            writer.StoreWriter.add = wrap_with_kill(writer.StoreWriter.add)
            reshard("here/store", threads=1, **change)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("change", [{"shard": ["here/b", "here/c=3"]}, {"codec": "lz4"}])
def test_a_kill_at_any_step_leaves_a_whole_store(change, monkeypatch, capsys):
    monkeypatch.setattr(writer, "_MIN_SEGMENT_BYTES", 10_000)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    store = ingest_table(n_rows=1250, shard=["here/a", "here/b"])
    train_trees(store)
    old = read_content(store)
    shutil.copytree("here", "pristine")
    reshard(store, **change)
    new = read_content(store)
    n_resumed = 0
    for step in itertools.count():
        shutil.rmtree("here")
        shutil.copytree("pristine", "here")
        if not run_until_killed(step, **change):
            break
        assert read_content(store) in (old, new)
        reshard(store, quiet=False, **change)
        n_resumed += "Resuming" in capsys.readouterr().err
        with StoreReader(Path(store)) as reader:
            listed = {file.path for file in reader.readers} | {
                directory / "owner" for directory in reader.shard_directories
            }
            left = {path.resolve() for path in get_inodes("*") if path.is_file()} - listed
        assert (read_content(store), {path.name for path in left}) == (new, {".ooc-lock", "ooc-store.json"})
    assert step > 20
    assert n_resumed > 0


def test_a_damaged_block_is_named_and_the_store_stays(cli):
    store = ingest_table()
    before = get_inodes()
    damaged = max(before, key=lambda path: path.stat().st_size)
    with damaged.open("r+b") as file:
        file.write(b"damage")
    result = cli("reshard", store, "--codec", "lz4")
    assert result.status == 1
    assert f"in file {damaged.name}" in result.err
    assert get_inodes() == before


def test_a_full_disk_is_refused_before_the_work(cli, monkeypatch):
    store = ingest_table()
    before = get_inodes()
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    result = cli("reshard", store, "--shard", "here/a")
    assert (result.status, get_inodes()) == (1, before)
    assert "Resharding needs" in result.err


def test_refusals(cli):
    store = ingest_table()
    assert "Say what to change" in cli("reshard", store).err
    assert "no store" in cli("reshard", "nowhere", "--codec", "lz4").err
    assert not Path("nowhere").exists()
    assert "twice" in cli("reshard", store, "--shard", "a", "--shard", "./a").err
    with StoreReader(Path(store)):
        assert "Another process" in cli("reshard", store, "--codec", "lz4").err
