"""Rows for the tests of remote sources and Delta tables."""

import base64
import datetime as dt
import json
import struct

import numpy as np
import pyarrow as pa

import ooc_boost
from ooc_boost.model import serialize_model

_ROARING_MAGIC = 1681511377
_NO_RUNS_COOKIE = 12346


def make_table(row_count, seed=0, column_count=3):
    """Return rows in order of `day`, which is the second column."""
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(column_count, row_count)).astype(np.float32)
    city = rng.choice(["Lyon", "NA", "007", "a/b c"], row_count)
    days = np.arange(row_count) * 3 // row_count
    label = numbers[0] + (city == "NA") + days / 2 + rng.normal(size=row_count) > 1
    return pa.table(
        {
            "city": city,
            "day": [dt.date(2025, 1, 9) + dt.timedelta(day) for day in days.tolist()],
            **{f"x{index}": column for index, column in enumerate(numbers)},
            "y": label.astype(np.int64),
        }
    )


def serialize_trees(model):
    return json.loads(serialize_model(model.ensemble))["learner"]["gradient_booster"]


def train_trees(data, **settings):
    return serialize_trees(ooc_boost.train(data, **{"label": "y", "rounds": 3, "max_depth": 4, **settings}))


def add_deletion_vector(root, rows):
    """Commit an inline deletion vector for the table's only file, as the Delta protocol specifies it."""
    logs = sorted((root / "_delta_log").glob("*.json"))
    (action,) = (json.loads(line)["add"] for line in logs[-1].read_text().splitlines() if '"add"' in line)
    bitmap = struct.pack(
        f"<IQIIIHHI{len(rows)}H", _ROARING_MAGIC, 1, 0, _NO_RUNS_COOKIE, 1, 0, len(rows) - 1, 16, *rows
    )
    vector = {
        "storageType": "i",
        "pathOrInlineDv": base64.z85encode(bitmap + bytes(-len(bitmap) % 4)).decode(),
        "sizeInBytes": len(bitmap),
        "cardinality": len(rows),
    }
    removal = {"path": action["path"], "dataChange": True, "deletionVector": action.get("deletionVector")}
    actions = {"remove": removal}, {"add": action | {"deletionVector": vector}}
    logs[-1].with_name(f"{len(logs):020}.json").write_text("\n".join(map(json.dumps, actions)))
