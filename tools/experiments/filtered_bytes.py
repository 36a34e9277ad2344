"""The bytes that a run reads when its filter keeps one day in 30, against a run on all days.

python -m tools.experiments.filtered_bytes --rows-per-day 500000

Both runs are the first on their rows, so they sketch and bin. Bytes are those of all records that are read
from block and page files, whether or not the page cache has them.
"""

import argparse
import tempfile
from collections import Counter
from datetime import date, timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ooc_boost
from ooc_boost.fileio.container import ContainerReader
from ooc_boost.store.reader import StoreReader

_DAY_COUNT = 30
_FIRST_DAY = date(2025, 2, 1)
_TARGET = 0.1
_FILTERS = {
    "partition key": "day == '2025-02-10'",
    "timestamp column": "'2025-02-10' <= seen < '2025-02-11'",
    "text column": "batch == 'batch 9'",
}


def write_days(directory: Path, row_count: int, feature_count: int) -> None:
    """Write a Hive partition for each day, with `row_count` rows."""
    rng = np.random.default_rng(0)
    for index in range(_DAY_COUNT):
        day = _FIRST_DAY + timedelta(index)
        features = rng.standard_normal((feature_count, row_count), np.float32)
        columns = {
            "seen": np.datetime64(day, "s") + rng.integers(86_400, size=row_count).astype("timedelta64[s]"),
            "batch": pa.repeat(f"batch {index}", row_count),
            **{f"x{feature}": values for feature, values in enumerate(features)},
            "y": features[0] + rng.normal(size=row_count) > 0,
        }
        partition = directory / f"day={day}"
        partition.mkdir(parents=True)
        pq.write_table(
            pa.table(columns), partition / "part.parquet", compression="none", use_dictionary=False
        )


def measure_first_run(store: ooc_boost.Store, **settings: Any) -> Counter[str]:
    """Return the bytes that training reads from "blocks" and from "pages", with no cached pages."""
    sizes: list[tuple[str, int]] = []
    read = ContainerReader.read_unverified

    def read_and_count(reader: ContainerReader, index: int, out: Any) -> Any:
        kind = "blocks" if reader.path.name.startswith("blocks-") else "pages"
        sizes.append((kind, int(reader.index["size"][index])))
        return read(reader, index, out)

    store.clean()
    with mock.patch.object(ContainerReader, "read_unverified", read_and_count):
        ooc_boost.train(store, rounds=1, max_depth=2, **settings)
    totals: Counter[str] = Counter()
    for kind, size in sizes:
        totals[kind] += size
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows-per-day", type=int, default=500_000)
    parser.add_argument("--features", type=int, default=12)
    parser.add_argument("--block-rows", type=int)
    parser.add_argument("--scratch", type=Path, help="The directory for the files and the store.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        write_days(Path(name, "days"), arguments.rows_per_day, arguments.features)
        store = ooc_boost.ingest(
            Path(name, "days"), Path(name, "store"), label="y", block_rows=arguments.block_rows
        )
        with StoreReader(store.path) as reader:
            print(
                f"{reader.n_rows:,} rows in {reader.n_blocks} blocks of {reader.n_bytes / 1e6:.1f} MB in all"
            )
        full = measure_first_run(store)
        print(f"no filter: {full['blocks'] / 1e6:.1f} MB of blocks, {full['pages'] / 1e6:.1f} MB of pages")
        for kind, where in _FILTERS.items():
            filtered = measure_first_run(store, where=where)
            ratio = filtered.total() / full.total()
            verdict = "met" if ratio <= _TARGET else "missed"
            print(
                f"{kind}: {filtered['blocks'] / 1e6:.1f} MB of blocks, {filtered['pages'] / 1e6:.1f} MB of "
                f"pages; {ratio:.3f} of the bytes (target {_TARGET}: {verdict})"
            )


if __name__ == "__main__":
    main()
