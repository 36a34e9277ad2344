"""The time to drop a day from a store, add a day and grow the next first tree, against a full ingest.

python -m tools.experiments.rolling_window --data data [--rows 1000000]

The commands are timed as processes, from start to exit. The Python calls are timed in this process, after a
warm-up, so they exclude starting Python and loading kernels.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ooc_boost
from ooc_boost.runtime.thread_pool import ThreadPool
from tools.bench.generators import generate_dense
from tools.experiments.disk_bench import format_markdown

_TARGET_RATIO = 0.2
_N_COLUMNS = 28
_WARM_UP_ROWS = 5000
_ROW_GROUP_ROWS = 1 << 18


@dataclass(frozen=True)
class Interface:
    name: str
    ingest: Callable[[Sequence[Path], Path, bool], object]  # files, store, whether to sync
    train: Callable[[Path], object]


def ensure_days(directory: Path, n_days: int, n_rows: int) -> list[Path]:
    """Return a Parquet file for each day, and generate those that do not exist."""

    def ensure_day(day: int) -> Path:
        path = directory / f"day={date(2025, 1, 1) + timedelta(day)}" / "part.parquet"
        if not path.exists():
            chunk = generate_dense(
                np.random.default_rng(0), np.random.default_rng([1, day]), n_rows, _N_COLUMNS
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_name(".unfinished")
            table = pa.table({"y": chunk.label, **(chunk.columns or {})})
            pq.write_table(table, unfinished, _ROW_GROUP_ROWS, use_dictionary=False)
            unfinished.rename(path)
        return path

    with ThreadPool(min(4, os.process_cpu_count() or 1)) as workers:
        return list(workers.map(ensure_day, range(n_days)))


def create_interfaces(max_depth: int) -> list[Interface]:
    def run_command(*arguments: str | Path) -> None:
        command = [sys.executable, "-m", "ooc_boost", *arguments, "--quiet"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    return [
        Interface(
            "Commands",
            lambda files, store, sync: run_command(
                "ingest", *files, f"--store={store}", "--sync" if sync else "--label=y"
            ),
            lambda store: run_command(
                "train", store, "--rounds=1", f"--max-depth={max_depth}", f"--model={store}.json"
            ),
        ),
        Interface(
            "Python",
            lambda files, store, sync: ooc_boost.ingest(list(files), store, label="y", sync=sync),
            lambda store: ooc_boost.train(store, rounds=1, max_depth=max_depth),
        ),
    ]


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_window(interface: Interface, days: Sequence[Path], window: int, parent: Path) -> list[float]:
    """Return the seconds of the full ingest, its first tree, and the medians of a sync and its first tree.

    The last figure is the first tree of an unchanged store with cached pages.
    """
    for path in days:  # All runs read the files from the page cache.
        path.read_bytes()
    with tempfile.TemporaryDirectory(dir=parent, prefix=".rolling-") as directory:
        store = Path(directory, "store")
        full = [
            measure_seconds(interface.ingest, days[:window], store, False),
            measure_seconds(interface.train, store),
        ]
        updates = [
            (
                measure_seconds(interface.ingest, days[first : first + window], store, True),
                measure_seconds(interface.train, store),
            )
            for first in range(1, len(days) - window + 1)
        ]
        return [*full, *map(median, zip(*updates, strict=True)), measure_seconds(interface.train, store)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="The directory for generated files.")
    parser.add_argument("--rows", type=int, default=1_000_000, help="The rows of a day.")
    parser.add_argument("--days", type=int, default=30, help="The days in the window.")
    parser.add_argument("--updates", type=int, default=3, help="The daily updates to time.")
    parser.add_argument("--max-depth", type=int, default=6)
    arguments = parser.parse_args()
    window = arguments.days
    days = ensure_days(arguments.data / f"days-{arguments.rows}", window + arguments.updates, arguments.rows)
    interfaces = create_interfaces(arguments.max_depth)
    warm_up_days = ensure_days(arguments.data / f"days-{_WARM_UP_ROWS}", 9, _WARM_UP_ROWS)
    measure_window(interfaces[-1], warm_up_days, 8, arguments.data)
    os.sync()
    rows = []
    for interface in interfaces:
        ingest, first_tree, sync, next_tree, cached_tree = measure_window(
            interface, days, window, arguments.data
        )
        update = sync + next_tree
        seconds = ingest, first_tree, sync, next_tree, cached_tree
        rows.append(
            [interface.name, *seconds, update / ingest, update / (ingest + first_tree), _TARGET_RATIO]
        )
    print(f"{window} days of {arguments.rows:,} x {_N_COLUMNS}, depth {arguments.max_depth}")
    header = [
        "",
        "Full ingest, s",
        "Its first tree, s",
        "Sync, s",
        "Its first tree, s",
        "A first tree from cached pages, s",
    ]
    header += ["Update / ingest", "Update / (ingest + first tree)", "Target"]
    print(format_markdown(header, rows))


if __name__ == "__main__":
    main()
