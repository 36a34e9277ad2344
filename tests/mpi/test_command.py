"""The command under mpiexec: only rank 0 prints, and all ranks end when one fails or is killed."""

import json
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

import ooc_boost
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_table
from tests.mpi.launching import start_ranks, wait_for_ranks

TRAIN = "-m", "ooc_boost", "train", "store", "--mpi", "--model", "m.json"


@pytest.fixture
def store():
    pq.write_table(make_mixed_table(40_000), "data.parquet")
    return ooc_boost.ingest("data.parquet", "store", label="yes", ignore=get_ignored_columns("yes"))


def test_killing_a_rank_ends_all_and_the_rerun_gives_the_same_trees(store):
    expected = ooc_boost.train(store, rounds=150, max_depth=3, subsample=0.5)
    command = *TRAIN, "--rounds=150", "--max-depth=3", "--subsample=0.5", "--log=log.jsonl", "--json"
    first = start_ranks(2, *command, "--checkpoint-seconds=0.01", "--no-pin-pages", "--read-limit=5MB")
    try:
        while not Path("m.json.checkpoint").exists():
            assert first.poll() is None, first.communicate()
            time.sleep(0.01)
        started = psutil.Process(first.pid).children(recursive=True)
        next(process for process in started if process.environ().get("PMI_RANK") == "1").kill()
        first.wait(timeout=10)
        remaining = psutil.wait_procs(started, timeout=1)[1]
        assert [process for process in remaining if process.status() != psutil.STATUS_ZOMBIE] == []
    finally:
        status, out, err = wait_for_ranks(first)
    assert status != 0
    assert "signal 9" in out + err
    assert not Path("m.json").exists()

    status, out, err = wait_for_ranks(start_ranks(2, *command))
    assert status == 0, err
    assert json.loads(out)["time"]["mpi"]["ranks"] == 2
    assert err.count("Resuming from round") == err.count("Training on 2 ranks.") == 1
    assert get_comparable_trees(ooc_boost.Model.load("m.json")) == get_comparable_trees(expected)
    assert [json.loads(line)["round"] for line in Path("log.jsonl").read_text().splitlines()] == [
        *range(1, 151)
    ]


def test_an_error_on_one_rank_is_printed_once(store):
    status, out, err = wait_for_ranks(
        start_ranks(1, *TRAIN, "--quiet", ":", "-n", 1, sys.executable, *TRAIN, "--eta=-1")
    )
    assert (status, out) == (2, "")
    assert err.startswith("ooc-boost: error: Rank 1: ")
    assert "eta" in err
    assert len(err.splitlines()) == 1


def test_a_failed_rank_does_not_wait_long_for_a_busy_one():
    script = """
import time
from ooc_boost.runtime import mpi
mpi.ABORT_TIMEOUT_SECONDS = 0.2
with mpi.open_communicator() as communicator:
    if communicator.rank == 1:
        raise OSError("The disk is full.")
    time.sleep(200)
    print("woke")
"""
    status, out, err = wait_for_ranks(start_ranks(2, "-c", script))
    assert status != 0
    assert "woke" not in out
    assert "Rank 1: The disk is full." in err


def test_without_the_extra_only_mpi_is_refused(store, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert cli("train", "store", "--model", "m.json", "--rounds", 1).status == 0
    result = cli("train", "store", "--model", "m.json", "--mpi")
    assert result.status == 2
    assert "pip install 'ooc-boost[mpi]'" in result.err


def test_a_dry_run_is_for_one_process(cli):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ooc_boost.runtime.mpi.get_rank", lambda: 0)
        result = cli("train", "store", "--dry-run", "--mpi")
    assert result.status == 2
    assert "Leave out --mpi" in result.err
