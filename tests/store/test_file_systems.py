"""Nothing is lost on file systems whose calls fail or whose locks are limited. The calls are mocked."""

import errno
import fcntl
import itertools
import os
import shutil
import stat
from pathlib import Path

import pytest

import ooc_boost
from ooc_boost.api.context import open_context
from ooc_boost.api.stores import create_temporary_directory
from ooc_boost.errors import OocBoostError, StoreError
from ooc_boost.fileio.atomic_write import open_atomic
from ooc_boost.store.writer import StoreWriter
from tests.store.support import make_small_store, make_small_table, snapshot_files, train_trees, write_parquet


def make_error(error_code):
    return OSError(error_code, os.strerror(error_code))


def run_with_each_stat_failing(monkeypatch, action):
    """Yield after each run of `action` on a fresh copy of `work`, with the next `stat` in it failing."""
    shutil.copytree("work", "original")
    for failing_index in itertools.count():
        call_indices = itertools.count()

        def wrap(function, call_indices=call_indices, failing_index=failing_index):
            def call(path, **keywords):
                if "work" in Path(str(path)).parts and next(call_indices) == failing_index:
                    raise make_error(errno.ESTALE)
                return function(path, **keywords)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", wrap(os.stat))
            patch.setattr(os, "fsync", lambda _: None)
            # These bypass os.stat, and take any error for absence.
            for name in ("exists", "isfile", "isdir"):
                patch.setattr(os.path, name, wrap_suppressing_errors(wrap(getattr(os.path, name))))
            try:
                action()
            except OocBoostError, OSError:
                succeeded = False
            else:
                succeeded = True
        yield succeeded
        if next(call_indices) <= failing_index:
            return
        shutil.rmtree("work")
        shutil.copytree("original", "work")


def wrap_suppressing_errors(function):
    def call(path):
        try:
            return function(path)
        except OSError:
            return False

    return call


def test_no_failing_stat_makes_an_append_lose_rows(monkeypatch):
    make_small_store("work/store", shard=["work/disk"], block_rows=256)
    write_parquet("new.parquet", make_small_table(10, seed=1))
    outcomes = set()
    for succeeded in run_with_each_stat_failing(
        monkeypatch, lambda: ooc_boost.ingest("new.parquet", "work/store", label="y", append=True)
    ):
        outcomes.add((succeeded, ooc_boost.Store("work/store").n_rows))
    assert {(False, 500), (True, 510)} <= outcomes <= {(False, 500), (False, 510), (True, 510)}


def test_no_failing_stat_lets_training_replace_another_store(monkeypatch):
    make_small_store("work/store", block_rows=256)
    write_parquet("new.parquet", make_small_table(10, seed=1))
    for succeeded in run_with_each_stat_failing(
        monkeypatch, lambda: train_trees("new.parquet", store="work/store", label="y")
    ):
        assert (succeeded, ooc_boost.Store("work/store").n_rows) == (False, 500)


@pytest.mark.parametrize("name", ["m.json", "m.json.checkpoint", "log.jsonl", "p.csv", "plot.svg"])
def test_no_failing_stat_lets_an_output_replace_a_users_file(monkeypatch, name):
    store = make_small_store(block_rows=256)
    model = ooc_boost.train(store, rounds=1)
    actions = {
        "p.csv": lambda: model.predict_to_file(store, "work/p.csv"),
        "plot.svg": lambda: model.plot_importance("work/plot.svg"),
    }
    action = actions.get(name, lambda: train_trees(store, model="work/m.json", log="work/log.jsonl"))
    Path("work").mkdir()
    Path("work", name).write_text("notes")
    for succeeded in run_with_each_stat_failing(monkeypatch, action):
        assert (succeeded, Path("work", name).read_text()) == (False, "notes")


def test_no_failing_stat_lets_a_copy_delete_the_blocks_of_the_original(monkeypatch):
    make_small_store("work/store", shard=["work/disk"], block_rows=256)
    shutil.copytree("work/store", "work/copy")
    expected = snapshot_files("work/disk")
    for _ in run_with_each_stat_failing(monkeypatch, lambda: ooc_boost.Store("work/copy").delete()):
        assert snapshot_files("work/disk") == expected


@pytest.fixture(params=["nfs", "no locks"])
def limited_locks(request, monkeypatch):
    """Every lock holder acts as if on its own machine."""
    flock = fcntl.flock

    def lock(descriptor, operation):
        if request.param == "no locks":
            raise make_error(errno.ENOSYS)
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return
        if operation & fcntl.LOCK_EX and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise make_error(errno.EBADF)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", lock)
    return request.param


def test_a_live_temporary_store_is_kept(limited_locks):
    with (
        open_context({"scratch": "scratch"}, None, quiet=True) as context,
        create_temporary_directory(context) as directory,
    ):
        (directory / "blocks").write_text("rows")
        train_trees(make_small_table(), label="y", scratch="scratch")
        assert (directory / "blocks").read_text() == "rows"
    assert snapshot_files("scratch") == {}


def test_an_abandoned_temporary_store_is_removed_only_with_proof(limited_locks):
    unlocked, unproven = (Path("scratch", f"ooc-temporary-{digit * 16}") for digit in "01")
    for directory in (unlocked, unproven):
        (directory / "store").mkdir(parents=True)
    (unlocked / ".ooc-lock").touch()
    train_trees(make_small_table(), label="y", scratch="scratch")
    assert (unlocked.exists(), unproven.exists()) == (limited_locks == "no locks", True)


def test_the_blocks_of_a_running_append_are_kept(limited_locks, cli):
    make_small_store()
    with StoreWriter(Path("store")) as writer:
        writer.begin(writer.published, "append")
        writer.add(*writer.allocate_block(), [])
        expected = snapshot_files("store")
        result = cli("train", "store", "--rounds", 1, "--model", "m.json")
        assert result.status == (0 if limited_locks == "no locks" else 1)
        for command in (["clean", "store"], ["ingest", "data", "--store", "store", "--append"]):
            assert "Another process" in cli(*command).err
        assert snapshot_files("store") == expected
        writer._open_files[0, False].finish()
    assert cli("clean", "store").status == 0


def test_a_live_draft_is_kept(limited_locks):
    with open_atomic(Path("file")) as first:
        first.write(b"first")
        with open_atomic(Path("file")) as second:
            second.write(b"second")
    assert snapshot_files(".") == {Path("file"): b"first"}


def test_every_command_works(limited_locks, cli):
    write_parquet("data/1.parquet")
    for command in (
        "train data --label y --store store --model m.json --log log.jsonl --rounds 2 --checkpoint-seconds 0",
        "predict m.json data --output p.csv",
        "reshard store --codec lz4",
        "verify store",
        "clean --delete store",
    ):
        result = cli(*command.split())
        assert result.status == 0, result.err
    assert sorted(path.name for path in Path().iterdir()) == ["data", "log.jsonl", "m.json", "p.csv"]


@pytest.mark.parametrize("error_code", [errno.EINVAL, errno.EIO])
def test_only_an_unsupported_directory_sync_is_ignored(monkeypatch, error_code):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise make_error(error_code)

    write_parquet("data/1.parquet")
    monkeypatch.setattr(os, "fsync", sync)
    if error_code == errno.EIO:
        with pytest.raises(StoreError, match="Input/output error"):
            train_trees("data", label="y", model="m.json")
    else:
        train_trees("data", label="y", model="m.json")
        assert ooc_boost.Model.load("m.json").n_rounds == 2
