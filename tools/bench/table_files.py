"""A user's Parquet or CSV file, split into the training and held-out files that the contenders read."""

import hashlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from tools.bench.job import LABEL

TRAIN_FILE = "train.parquet"
HELD_OUT_FILE = "held_out.parquet"

_HELD_OUT_FRACTION = 0.2
_ROW_GROUP_ROWS = 2**18


def ensure_table_split(
    path: Path, label: str, positive_above: float | None, data_directory: Path, seed: int
) -> Path:
    """Return the directory of TRAIN_FILE and HELD_OUT_FILE, writing them if they do not exist.

    With `positive_above`, the label becomes 1 where it exceeds that value, and else 0.
    """
    status = path.stat()
    key = repr((status.st_size, status.st_mtime_ns, label, positive_above, seed)).encode()
    directory = data_directory / f"{path.name.partition('.')[0]}-{hashlib.sha256(key).hexdigest()[:8]}"
    if directory.exists():
        return directory
    table = pq.read_table(path) if path.suffix == ".parquet" else csv.read_csv(path)
    if label not in table.column_names:
        sys.exit(f"{path} has no column {label!r}. Its columns are {', '.join(table.column_names)}.")
    labels = table[label] if positive_above is None else pc.greater(table[label], positive_above)
    features = {
        f"x_{name}": _convert_feature(table[name]) for name in table.column_names if name != label
    }  # The prefix avoids a collision with LABEL and GROUP.
    table = pa.table({LABEL: labels.cast(pa.float32(), safe=False), **features})
    is_held_out = np.random.default_rng(seed).random(len(table)) < _HELD_OUT_FRACTION
    data_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=data_directory) as parent:
        (temporary := Path(parent, "split")).mkdir()
        for name, mask in ((TRAIN_FILE, ~is_held_out), (HELD_OUT_FILE, is_held_out)):
            pq.write_table(table.filter(mask), temporary / name, _ROW_GROUP_ROWS)
        temporary.rename(directory)
    return directory


def _convert_feature(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return strings or float32, which all contenders read alike. Times become seconds since the first."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        seconds = column.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
        column = pc.subtract(seconds, pc.min(seconds))
    elif not pa.types.is_primitive(column.type) and not pa.types.is_decimal(column.type):
        return column.cast(pa.string())
    return column.cast(pa.float32(), safe=False)
