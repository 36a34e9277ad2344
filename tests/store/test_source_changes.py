"""Source files that are deleted, edited or touched after ingest."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ooc_boost
from ooc_boost.errors import InputError
from ooc_boost.ingestion import appending, fingerprints
from tests.store.samples import SAMPLES
from tests.store.support import load_manifest, make_small_table, snapshot_files, write_parquet


@pytest.mark.parametrize("command", ["train --model m.json", "cv --folds 2"])
def test_a_named_store_keeps_the_rows_of_deleted_sources(cli, command):
    paths = [write_parquet(f"data/{index}.parquet", make_small_table(seed=index)) for index in range(3)]
    command = *command.split(), "data", "--label", "y", "--rounds", 1
    assert cli(*command).status == cli(*command, "--store", "store").status == 0
    expected = snapshot_files("store")
    for path in paths[1:]:
        Path(path).unlink()

    result = cli(*command, "--store", "store")
    assert (result.status, "drop 1,000 rows" in result.err, "--overwrite" in result.err) == (2, True, True)
    assert snapshot_files("store") == expected
    assert "holds 500 rows" in cli(*command, "--store", "store", "--overwrite").err
    assert "holds 500 rows" in cli(*command).err  # A default store is only a cache.


@pytest.fixture
def sparse_samples(monkeypatch):
    """The digest covers only the first and the last 8 bytes, so that small files act as large ones."""
    monkeypatch.setattr(fingerprints, "_DIGEST_SAMPLES", 1)
    monkeypatch.setattr(fingerprints, "_DIGEST_SAMPLE_BYTES", 8)


def append(data):
    return ooc_boost.ingest(data, "store", append=True).n_rows


def test_an_edit_between_the_samples_of_a_large_file_is_refused():
    line = "1" + " " * 90 + "1:1 2:2.5\n"
    path = Path("rows.libsvm")
    path.write_text(line * 60_000)
    append(path)
    with path.open("rb+") as file:
        file.seek(len(line) * 800)
        file.write(b"0")
    os.utime(path, (1, 1))
    (stored,) = load_manifest().sources
    assert fingerprints.make_source_entry(fingerprints.to_source_file(stored)).digest == stored.digest
    with pytest.raises(InputError, match="has changed since it was added"):
        append(path)


@pytest.mark.parametrize("new_line", ["7,b,1\n", "5,a,1\n", "5,b,0\n", ",bb,1\n"])
def test_an_edit_to_any_cell_is_found(sparse_samples, new_line):
    lines = ["x,name,y\n", *["1,a,0\n", "5,b,1\n"] * 50]
    Path("rows.csv").write_text("".join(lines))
    ooc_boost.ingest("rows.csv", "store", label="y", block_rows=16)
    lines[50] = new_line
    Path("rows.csv").write_text("".join(lines))
    os.utime("rows.csv", (1, 1))
    with pytest.raises(InputError, match="has changed since it was added"):
        append("rows.csv")
    Path("rows.csv").rename("other.csv")
    assert append("other.csv") == 200


@pytest.mark.filterwarnings("ignore:Leaving out")
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_touched_or_copied_file_is_recognised(sparse_samples, monkeypatch, sample):
    data, options, rows = sample(np.random.default_rng(0))
    ooc_boost.ingest(data, "store", block_rows=128, **options)
    os.utime(data, (1, 1))
    assert append(data) == len(rows)
    assert fingerprints.find_changed_sources(load_manifest()) == []
    with monkeypatch.context() as patch:
        patch.setattr(appending, "has_stored_rows", None)  # The new time was saved, so no row is read again.
        assert append(data) == len(rows)
    shutil.copy(data, f"copy-{data}")
    Path(data).unlink()
    assert append(f"copy-{data}") == len(rows)


def test_touched_files_that_share_blocks_are_recognised(sparse_samples):
    paths = [
        write_parquet(f"data/{index}.parquet", make_small_table(100 + index, seed=index))
        for index in range(3)
    ]
    ooc_boost.ingest("data", "store", label="y", block_rows=64)
    for path in paths:
        os.utime(path, (1, 1))
    write_parquet("data/3.parquet", make_small_table(7))
    assert append("data") == 310
