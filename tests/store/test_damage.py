"""Corruption is always detected and located. Corrupt pages are derived again."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import ooc_boost
from ooc_boost.errors import CorruptionError, StoreError
from ooc_boost.fileio.container import ContainerReader, ContainerWriter, EncodedRecord
from ooc_boost.store.manifest import MANIFEST, Manifest, serialize_with_checksum
from tests.datasets import get_comparable_trees
from tests.store.support import (
    corrupt_block,
    flip_bit,
    make_small_store,
    make_small_table,
    snapshot_files,
    train_trees,
    write_parquet,
)

TRAIN = "--model", "m.json", "--rounds", 2, "--max-depth", 3


def read_all(path, checksum):
    reader = ContainerReader(path, checksum, "block")
    try:
        return [reader.read(index).tobytes() for index in range(len(reader.index))]
    finally:
        reader.close()


def test_every_byte_of_a_file_is_checked():
    writer = ContainerWriter(path := Path("file.ooc"))
    writer.add(1, [EncodedRecord([b"second"])])
    writer.add(0, [EncodedRecord([b"fi", np.frombuffer(b"rst", np.uint8)], metadata=9), EncodedRecord([])])
    checksum = writer.finish()
    original = path.read_bytes()
    assert read_all(path, checksum) == [b"first", b"", b"second"]
    for offset in range(len(original)):
        for data in (
            original[:offset],
            original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :],
        ):
            path.unlink()
            path.write_bytes(data)
            with pytest.raises(CorruptionError, match=r"file\.ooc"):
                read_all(path, checksum)


def test_writes_that_stop_short_are_completed(monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: write(file, data[:2], offset))
    monkeypatch.setattr(
        os, "pwritev", lambda file, buffers, offset: write(file, b"".join(buffers)[:4], offset)
    )
    writer = ContainerWriter(Path("file.ooc"))
    writer.add(0, [EncodedRecord([b"one", b"", b"two", np.frombuffer(b"three", np.uint8)])])
    assert read_all(writer.path, writer.finish()) == [b"onetwothree"]


def test_every_byte_of_the_manifest_is_checked():
    make_small_store()
    path = Path("store", MANIFEST)
    for offset in range(path.stat().st_size):
        flip_bit(path, offset)
        with pytest.raises(CorruptionError, match="--overwrite"):
            Manifest.load(path)
        flip_bit(path, offset)


def rewrite_manifest(change):
    document = json.loads(Path("store", MANIFEST).read_bytes())
    del document["checksum"]
    change(document)
    Path("store", MANIFEST).write_bytes(serialize_with_checksum(document))


def test_a_later_version_is_neither_read_nor_overwritten():
    make_small_store()
    rewrite_manifest(lambda document: document.update(version=3))
    for attempt in (lambda: train_trees("store"), lambda: make_small_store(overwrite=True)):
        with pytest.raises(StoreError, match=r"version 3.*Upgrade"):
            attempt()


@pytest.mark.parametrize(
    "change",
    [
        lambda store: store.update(store_id="../data"),
        lambda store: store["files"][0].update(name="../../data/1.parquet"),
        lambda store: store["files"][0].update(shard=-1),
        lambda store: store["files"][0].update(shard=1),
        lambda store: store["files"][0].update(open_block=True),
        lambda store: store["files"].pop(0),
        lambda store: store["files"].append(store["files"][0]),
        lambda store: store.update(files=[], n_blocks=0),
        lambda store: store.update(block_rows=8),
        lambda store: store["shards"][0].update(weight=0),
        lambda store: store["schema"]["columns"].pop(),
        lambda store: store["schema"]["columns"][0].update(kind="category"),
        lambda store: store["schema"]["columns"][2].update(kind="number"),
        lambda store: store["schema"].update(columns=None),
        lambda store: store["schema"].update(label_kind="text"),
        lambda store: store["labels"].update(counts=None, high=0.5),
        lambda store: store["labels"].update(grouped=True),
    ],
)
def test_a_manifest_that_contradicts_its_blocks_is_refused(change):
    store = make_small_store()
    rewrite_manifest(lambda document: change(document["store"]))
    with pytest.raises(CorruptionError):
        train_trees("store", objective="reg:squarederror")
    assert not store.verify()


@pytest.mark.parametrize("record", range(5))
def test_a_damaged_block_is_named(cli, record):
    make_small_store(shard=["a", "b"])
    file = corrupt_block(3, record)
    for result in (cli("train", "store", *TRAIN), cli("verify", "store")):
        assert result.status == 1
        assert f"Block 3 in file {file.name} of shard {Path('b').resolve()}" in result.err
        assert "--overwrite" in result.err
    assert not Path("m.json").exists()


def test_verify_lists_all_damage(cli):
    store = make_small_store(shard=["a", "b", "c"])
    assert cli("verify", "store", "--json").json["n_blocks"] == 8
    for block_index in (0, 3):
        corrupt_block(block_index)
    shutil.rmtree("b")
    next(Path("c").glob("*/blocks-*")).write_bytes(b"short")
    verification = store.verify()
    assert len(verification.damage) == 4
    for expected in ("Block 0 in", "Block 3 in", f"The shard {Path('b').resolve()} ", "truncated"):
        assert any(expected in message for message in verification.damage)
    result = cli("verify", "store", "--json")
    assert (result.status, json.loads(result.out)["damage"]) == (1, verification.damage)


def test_a_missing_shard_is_named_and_not_recreated(cli):
    make_small_store(shard=["a", "b"])
    Path("b").rename("away")
    write_parquet("data/2.parquet", make_small_table(seed=1))
    for command in (["train", "store", *TRAIN], ["ingest", "data", "--store", "store", "--append"]):
        result = cli(*command)
        assert result.status == 1
        assert f"The shard {Path('b').resolve()} of the store store is missing" in result.err
    assert not Path("b").exists()


@pytest.mark.parametrize("pattern", ["*/ooc-store.json", "*/*/blocks-*"])
def test_a_damaged_automatic_store_says_what_to_run(cli, pattern):
    write_parquet("my data/1.parquet")
    command = "train", "my data", "--label", "y", *TRAIN
    assert cli(*command).status == 0
    model = Path("m.json").read_bytes()
    flip_bit(next(Path("ooc-stores").glob(pattern)), 3)
    result = cli(*command)
    assert result.status == 1
    assert cli(*shlex.split(result.err.split("`")[1])[1:]).status == 0
    assert not snapshot_files("ooc-stores")
    assert cli(*command).status == 0
    assert Path("m.json").read_bytes() == model


@pytest.mark.parametrize("pattern", ["*/pages-*", "*/layout.ooc"])
@pytest.mark.parametrize("offset", [0, -30])
def test_damaged_pages_are_derived_again(cli, pattern, offset):
    store = make_small_store()
    expected = train_trees("store")
    flip_bit(next(Path("store").glob(pattern)), offset)
    assert train_trees("store") == expected
    assert store.verify().damaged_pages == []

    flip_bit(path := next(Path("store").glob(pattern)), offset)
    result = cli("verify", "store")
    assert result.status == 0
    assert path.name in result.out
    assert not list(Path("store").glob("**/*pages-*"))
    assert train_trees("store") == expected


def test_training_continues_after_a_page_in_use_is_damaged():
    make_small_store()
    settings = {"rounds": 5, "max_depth": 3, "pin_pages": False, "subsample": 0.7, "valid": "data"}
    expected = ooc_boost.train("store", **settings)
    reported_rounds = []
    damaged = next(Path("store").glob("*/pages-*"))
    original = damaged.read_bytes()

    def corrupt_page(report):
        reported_rounds.append(report.round)
        if report.round == 2:
            flip_bit(damaged, 0)

    model = ooc_boost.train("store", callbacks=[corrupt_page], **settings)
    assert (get_comparable_trees(model), model.history, reported_rounds) == (
        get_comparable_trees(expected),
        expected.history,
        [1, 2, 3, 4, 5],
    )
    assert damaged.read_bytes() == original
