"""Protections that depend on a file or a failure that only rank 1 sees."""

import stat
from pathlib import Path

import ooc_boost
from tests.mpi.launching import start_ranks, wait_for_ranks
from tests.store.support import make_small_store, make_small_table, snapshot_files, write_parquet

FAIL_ON_RANK_1 = """
from ooc_boost.boosting.booster import Booster
from ooc_boost.cli.main import run
from ooc_boost.runtime.mpi import get_rank
grow = Booster.grow_round
Booster.grow_round = lambda self, index: 1 / 0 if (get_rank(), index) == (1, 3) else grow(self, index)
run()
"""


def test_the_files_of_every_rank_count():
    paths = [Path(write_parquet(f"data/{index}.parquet", make_small_table(seed=index))) for index in range(4)]
    paths[3].chmod(0o600)
    command = "-m", "ooc_boost", "train", "data", "--mpi", "--label=y", "--store=store", "--model=m.json"
    status, _, err = wait_for_ranks(start_ranks(2, *command, "--rounds=1", "--quiet", "--valid", paths[3]))
    assert status == 0, err
    assert err.count("3.parquet is both training data") == 1
    assert stat.S_IMODE(Path("m.json").stat().st_mode) == 0o600

    expected = snapshot_files("store/rank-1-of-2")
    paths[3].unlink()
    status, _, err = wait_for_ranks(start_ranks(2, *command, "--rounds=1"))
    assert (status, err.count("holds rows of files that are gone")) == (2, 1)
    assert snapshot_files("store/rank-1-of-2") == expected


def test_an_unexpected_exception_is_summarised_once_and_keeps_the_rounds():
    store = make_small_store()
    command = "train", "store", "--mpi", "--model=m.json", "--rounds=5", "--quiet"
    status, _, err = wait_for_ranks(start_ranks(2, "-c", FAIL_ON_RANK_1, *command))
    (line,) = err.splitlines()
    assert status == 1
    assert line.startswith("ooc-boost: error: Rank 1: Unexpected ZeroDivisionError")
    reports = []
    ooc_boost.train(store, model="m.json", rounds=5, callbacks=[reports.append])
    assert [report.round for report in reports] == [4, 5]
