"""Ranks that share a synced store choose the bins of its reference."""

from pathlib import Path

import ooc_boost
from tests.datasets import get_comparable_trees
from tests.mpi.launching import start_ranks, wait_for_ranks
from tests.store.support import make_small_table, train_trees, write_parquet


def test_ranks_grow_the_trees_of_one_process():
    for day in range(10):
        write_parquet(f"data/{day}.parquet", make_small_table(seed=day))
    ooc_boost.ingest("data", "store", label="y", block_rows=400)
    Path("data/0.parquet").unlink()
    write_parquet("data/10.parquet", make_small_table(seed=10))
    store = ooc_boost.ingest("data", "store", sync=True)
    assert store.describe()["kept_bins"] == {"added": 500, "dropped": 500}
    flags = "--mpi", "--model=m.json", "--rounds=2", "--max-depth=3", "--quiet"
    status, _, err = wait_for_ranks(start_ranks(2, "-m", "ooc_boost", "train", "store", *flags))
    assert status == 0, err
    assert get_comparable_trees(ooc_boost.Model.load("m.json")) == train_trees(store)
