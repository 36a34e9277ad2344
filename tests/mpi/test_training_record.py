"""A model's bytes do not depend on the ranks, whether they share a store or each ingests some files."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import ooc_boost
from tests.datasets import make_mixed_table
from tests.mpi.launching import start_ranks, wait_for_ranks

SETTINGS = {"label": "yes", "rounds": 2, "max_categories": 5, "block_rows": 250}
SCRIPT = f"""
import ooc_boost
for name in ("data", "store"):
    ooc_boost.train(name, model=f"{{name}}.json", mpi=True, threads=1, **{SETTINGS})
"""


@pytest.mark.slow
def test_the_record_covers_the_rows_of_all_ranks():
    table = make_mixed_table(1000).select(["x0", "x2", "city", "yes"])
    Path("data").mkdir()
    pq.write_table(table[:500], "data/0.parquet")
    pq.write_table(table[500:], "data/1.parquet")
    ooc_boost.train("data", store="store", model="single.json", **SETTINGS)
    status, out, err = wait_for_ranks(start_ranks(2, "-c", SCRIPT))
    assert status == 0, out + err
    for name in ("data.json", "store.json"):
        assert Path(name).read_bytes() == Path("single.json").read_bytes()
