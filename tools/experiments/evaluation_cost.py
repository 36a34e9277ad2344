"""The CPU time and peak memory of `eval` with feature shares, segments and a baseline, and of the record."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ooc_boost
from ooc_boost.boosting import provenance
from ooc_boost.scoring.feature_shares import FeatureCounter

_FEATURE_COUNT = 28
_CHUNK_ROWS = 100_000
_MEMORY_MIB = 512
# A child inherits the peak memory of its parent's address space, so a small process starts each command.
_LAUNCHER = (
    "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL); "
    "_, status, usage = os.wait4(child.pid, 0); print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss); "
    "sys.exit(status != 0)"
)


def write_data(path: Path, row_count: int) -> None:
    """Write numeric features, of which a quarter have missing values, and a column with 100 categories."""
    rng = np.random.default_rng(0)
    writer = None
    for start in range(0, row_count, _CHUNK_ROWS):
        size = min(_CHUNK_ROWS, row_count - start)
        values = rng.standard_normal((_FEATURE_COUNT, size), np.float32)
        city = rng.integers(100, size=size)
        label = values.sum(axis=0) + 3 * np.sin(city) + rng.logistic(size=size) > 0
        values[::4, rng.random(size) < 0.1] = np.nan
        features = {f"x{index}": column for index, column in enumerate(values)}
        table = pa.table({**features, "city": np.char.add("city ", city.astype(str)), "y": label})
        writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=["city"])
        writer.write_table(table)
    if writer is not None:
        writer.close()


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the minimum of three calls."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        function()
        seconds.append(time.process_time() - start)
    return min(seconds)


def measure_training(store: ooc_boost.Store, model_path: Path) -> ooc_boost.Model:
    """Train 100 rounds on cached pages, and print the part of the CPU time that the training record takes."""
    ooc_boost.train(store, rounds=1)
    create_record = provenance.create_training_record
    record_seconds = []

    def create_timed_record(*arguments: Any) -> object:
        start = time.process_time()
        record = create_record(*arguments)
        record_seconds.append(time.process_time() - start)
        return record

    start = time.process_time()
    with mock.patch("ooc_boost.boosting.training_data.create_training_record", create_timed_record):
        model = ooc_boost.train(store, rounds=100, model=model_path)
    total_seconds = time.process_time() - start
    print(f"training record: {sum(record_seconds):.2f} of {total_seconds:.1f} CPU s (target: at most 2%)")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--scratch", type=Path, help="A directory for the generated data.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as directory:
        data, model_path = Path(directory, "data.parquet"), Path(directory, "model.json")
        write_data(data, arguments.rows)
        store = ooc_boost.ingest(data, Path(directory, "store"), label="y")
        model = measure_training(store, model_path)
        evaluate = partial(model.evaluate, data)
        with mock.patch.object(FeatureCounter, "add", lambda *_: None):
            plain_seconds = measure_cpu_seconds(evaluate)
        ratio = measure_cpu_seconds(evaluate) / plain_seconds
        print(f"eval with feature shares: {ratio:.2f} times {plain_seconds:.2f} CPU s (target: at most 1.1)")
        command = [
            sys.executable,
            "-m",
            "ooc_boost",
            "eval",
            model_path,
            data,
            "--quiet",
            "--eval-metric=auc",
        ]
        baseline = f"--baseline={model_path}"
        for flags in ([], ["--by=city"], ["--by=x1"], [baseline], ["--by=city", baseline]):
            launch = [sys.executable, "-c", _LAUNCHER, *command, f"--memory={_MEMORY_MIB}MiB", *flags]
            seconds, peak_kib = map(float, subprocess.check_output(list(map(str, launch))).split())
            name = " ".join(["eval", *flags]).replace(f"={model_path}", "")
            print(f"{name}: {seconds:.1f} CPU s, {peak_kib / 1024:.0f} MiB (target: under {_MEMORY_MIB})")


if __name__ == "__main__":
    main()
