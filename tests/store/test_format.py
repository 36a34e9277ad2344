"""Stores are what docs/format.md says that they are."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import ooc_boost
from ooc_boost.store import block_writer
from tests.store import plain_reader
from tests.store.samples import SAMPLES
from tests.store.support import make_small_store, read_stored_rows

PAGE = (Path(__file__).parents[2] / "docs" / "format.md").read_text(encoding="utf-8")
# Version 1 stores that `ingest` made of 60 rows of three samples, and those rows. Never regenerate them.
GOLDEN = Path(__file__).with_name("golden")


@pytest.mark.parametrize("name", ["numbers", "categories", "hashed"])
def test_stores_of_version_1_still_open(name):
    shutil.copytree(GOLDEN / name, "store")
    rows = [dict(json.loads(line)) for line in (GOLDEN / f"{name}.jsonl").read_text().splitlines()]
    assert read_stored_rows("store") == plain_reader.read_rows("store") == rows
    assert ooc_boost.Store("store").verify().n_blocks == 2
    objective = "multi:softprob" if name == "categories" else "reg:squarederror"
    assert ooc_boost.train("store", objective=objective, rounds=2).n_rounds == 2


@pytest.mark.parametrize("codec", ["none", "lz4", "zstd"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_an_independent_reader_finds_the_rows(monkeypatch, sample, codec):
    monkeypatch.setattr(block_writer, "_STRIPE_ENTRIES", 200)
    data, options, rows = sample(np.random.default_rng(0))
    ooc_boost.ingest(data, "store", codec=codec, block_rows=256, shard=["store", "disk"], **options)
    assert plain_reader.read_rows("store") == rows


def test_the_example():
    ooc_boost.ingest(ooc_boost.Rows(np.array([[2], [np.nan], [-1], [2]]), np.zeros(4)), "store")
    ((_, _, (values, _), (rows, _)),) = plain_reader.read_blocks("store")
    planes = [f"`{plane.hex(' ').upper()}`" for plane in plain_reader.decode_parts(values)]
    assert f"| Their four byte planes | {', '.join(planes[:4])} |" in PAGE
    assert f"| Lengths | {str(plain_reader.decode_arrays(values, 'IQH')[2])[1:-1]} |" in PAGE
    assert f"| Row deltas | {str(plain_reader.decode_arrays(rows, 'H')[0])[1:-1]} |" in PAGE


def test_every_member_of_the_manifest_is_described():
    manifest = plain_reader.read_manifest(make_small_store().path)
    nested = [
        manifest["schema"],
        manifest["labels"],
        *(manifest[name][0] for name in ("shards", "files", "sources")),
    ]
    assert {name for members in (manifest, *nested) for name in members} <= set(re.findall(r"`(\w+)`", PAGE))
