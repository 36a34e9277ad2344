"""Small inputs, and helpers that read or corrupt a store."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ooc_boost
from ooc_boost.data.batch import Sparse
from ooc_boost.store.manifest import MANIFEST, Manifest
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.rebuild import to_batch
from tests.datasets import get_comparable_trees


def make_small_table(n_rows=500, seed=0):
    rng = np.random.default_rng(seed)
    size = rng.normal(size=n_rows).astype(np.float32)
    city = rng.integers(0, 9, n_rows)
    return pa.table(
        {
            "size": pa.array(size, mask=rng.random(n_rows) < 0.2),
            "day": 20240101 + rng.integers(0, 28, n_rows),
            "city": np.char.add("city ", city.astype(str)),
            "y": size + np.sin(city) + rng.normal(size=n_rows),
        }
    )


def write_parquet(path, table=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(make_small_table() if table is None else table, path)
    return str(path)


def make_small_store(path="store", **settings):
    """Seven full blocks and an open one, from data/1.parquet."""
    if not Path("data").exists():
        write_parquet("data/1.parquet")
    return ooc_boost.ingest("data", path, **{"label": "y", "block_rows": 64, **settings})


def train_trees(data, **settings):
    return get_comparable_trees(ooc_boost.train(data, **{"rounds": 2, "max_depth": 3, **settings}))


def load_manifest(path="store"):
    return Manifest.load(Path(path, MANIFEST))


def snapshot_files(*directories):
    """Return a dict that maps each file to its bytes, and each subdirectory to False."""
    paths = (path for directory in directories for path in Path(directory).rglob("*"))
    return {path: path.is_file() and path.read_bytes() for path in paths}


def flip_bit(path, offset):
    with Path(path).open("rb+") as file:
        start = file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        os.pwrite(file.fileno(), bytes([file.read(1)[0] ^ 0x10]), start)


def corrupt_block(block_index, record=0, store="store"):
    """Flip a bit in a record of a block, and return the path of its file."""
    with StoreReader(Path(store)) as reader:
        block = reader.get_block(block_index)
    flip_bit(block.reader.path, int(block.entries["offset"][record]))
    return block.reader.path


def read_stored_rows(path):
    """Return each row as a dict of its present features, by id, and its targets, by role."""
    rows = []
    with StoreReader(Path(path)) as store:
        for batch in (to_batch(store.get_block(block_index)) for block_index in range(store.n_blocks)):
            features, targets = batch.features, batch.targets
            names = {key: strings.tolist() for key, strings in getattr(features, "dictionaries", {}).items()}
            for row_index in range(batch.n_rows):
                if isinstance(features, Sparse):
                    span = slice(*features.row_starts[row_index : row_index + 2])
                    entries = zip(features.ids[span].tolist(), features.values[span].tolist(), strict=True)
                else:
                    entries = zip(features.ids.tolist(), features.values[row_index].tolist(), strict=True)
                row = {
                    feature: names[feature][int(value)].decode() if feature in names else value
                    for feature, value in entries
                    if value == value
                }
                for role in ("label", "weight", "offset", "group"):
                    if (column := getattr(targets, role)) is not None:
                        row[role] = column[row_index].item()
                if targets.label_names is not None:
                    row["label"] = targets.label_names[int(row["label"])].decode()
                rows.append(row)
    return rows
