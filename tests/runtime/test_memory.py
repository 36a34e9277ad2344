"""The limit holds for the whole process, and one that is too small is rejected with the minimum limit."""

import json
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ooc_boost.errors import MemoryLimitError
from ooc_boost.params import Resources
from ooc_boost.runtime.memory import MIB, Budget, MemoryRequest, allocate_memory
from tools.bench import meter


def run_measured(*argv):
    command = [sys.executable, "-I", "-S", meter.__file__, "usage.json", sys.executable, "-m", "ooc_boost"]
    process = subprocess.run([*command, *argv], capture_output=True, text=True, check=False)
    with open("usage.json") as file:  # noqa: PTH123
        return process.returncode, process.stderr, json.load(file)["peak_bytes"]


def test_the_limit_that_the_error_names_works_and_holds():
    """Unlimited, this job's histograms alone would take more than the limit."""
    matrix = np.random.default_rng(0).normal(size=(400, 20_000)).astype(np.float32)
    columns = {f"x{index}": column for index, column in enumerate(matrix)}
    pq.write_table(pa.table({**columns, "y": matrix[:20].sum(axis=0)}), "wide.parquet", use_dictionary=False)
    training = "--model=m.json", "--rounds=1", "--max-depth=10"
    commands = [
        ("ingest", "wide.parquet", "--label=y", "--store=store"),
        ("train", "store", "--valid=wide.parquet", *training),
        ("predict", "m.json", "wide.parquet", "--output=out.csv"),
    ]
    for command in commands:
        status, message, _ = run_measured(*command, "--memory=100MiB")
        assert status == 2 and "Traceback" not in message
        min_limit = int(re.search(r"--memory (\d+)MiB", message)[1])
        status, message, peak = run_measured(*command, f"--memory={min_limit}MiB")
        assert status == 0, message
        assert peak <= min_limit * MIB <= 512 * MIB


@pytest.mark.parametrize("whole_process", [False, True])
@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize("size", [1, 20 * MIB, 5000 * MIB])
def test_the_minimum_limit_includes_the_threads_that_it_allows(monkeypatch, whole_process, threads, size):
    monkeypatch.setattr("ooc_boost.runtime.memory._tune_allocator", lambda _: None)

    def require(limit):
        Budget.from_resources(Resources(limit, threads), whole_process=whole_process).subtract(
            9 * MIB
        ).require(size, "work")

    with pytest.raises(MemoryLimitError) as caught:
        require(1)
    require(int(re.search(r"(\d+)MiB", str(caught.value))[1]) * MIB)


def test_allocations_cover_the_minimums_and_follow_priority_and_fraction():
    requests = [
        MemoryRequest("pages", 0, 500, priority=2),
        MemoryRequest("bins", 40),
        MemoryRequest("sums", 10, 300, priority=1, max_fraction=0.5),
    ]
    assert allocate_memory(requests, 50) == {"pages": 0, "bins": 40, "sums": 10}
    assert allocate_memory(requests, 250) == {"pages": 100, "bins": 40, "sums": 110}
    assert allocate_memory(requests, 800) == {"pages": 460, "bins": 40, "sums": 300}
    assert allocate_memory(requests, 9000) == {"pages": 500, "bins": 40, "sums": 300}
