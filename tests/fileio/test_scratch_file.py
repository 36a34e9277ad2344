import os

import numpy as np
import pyarrow as pa
import pytest

import ooc_boost
from ooc_boost.errors import CorruptionError, OocBoostError, StoreError
from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.scoring.scheduler import BatchScheduler
from ooc_boost.sources import Rows, arrow
from ooc_boost.store import chunking
from tests.sources.reading import read, write_parquet_file


@pytest.fixture
def faulty_disk(monkeypatch):
    """Flips a bit in each write to a scratch file."""
    write_bytes = ScratchFile._write_bytes
    monkeypatch.setattr(
        ScratchFile, "_write_bytes", lambda file, offset, data: write_bytes(file, offset, data ^ 1)
    )


@pytest.mark.parametrize("column", [[1.0, 2.0], ["a", "b"]])
def test_damage_to_spilled_parquet_columns_is_detected(tmp_path, thresholds, faulty_disk, column):
    thresholds(parquet_reader_bytes=0)
    with pytest.raises(CorruptionError, match="checksum"):
        read(
            write_parquet_file(tmp_path, {"x": column}),
            schema=read(pa.table({"x": column, "y": [0, 1]}), label="y").schema,
            with_targets=False,
        )


def test_damage_to_spilled_query_ids_is_detected(thresholds, faulty_disk):
    thresholds(group_run_size=4)
    with pytest.raises(CorruptionError, match="checksum"):
        read(Rows(np.zeros((9, 1)), np.zeros(9), group=np.arange(9)[::-1]))


def test_damage_to_spooled_predictions_is_detected(thresholds, faulty_disk):
    data = np.arange(20.0)[:, None], np.arange(20.0)
    model = ooc_boost.train(data, rounds=1)
    thresholds(spool_bytes=0)
    with pytest.raises(CorruptionError, match="checksum"):
        model.evaluate(data)


def test_a_full_disk_names_the_directory(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "pwrite", fail)
    with pytest.raises(StoreError, match=f"{tmp_path}.*--scratch"):
        ScratchFile(tmp_path).append(np.zeros(1))


@pytest.mark.parametrize("step", ["reader", "blocks", "slices"])
def test_a_step_that_loses_rows_is_an_error_and_publishes_nothing(tmp_path, monkeypatch, step):
    path = write_parquet_file(tmp_path, {"x": range(50), "y": range(50)})
    model = ooc_boost.train(path, label="y", rounds=1)
    actions = []
    if step != "slices":
        actions.append(lambda: ooc_boost.ingest(path, "store", label="y"))
    if step != "blocks":
        actions += [
            lambda: model.predict(path),
            lambda: model.evaluate(path),
            lambda: model.predict_to_file(path, "out.csv"),
        ]
    if step == "reader":
        monkeypatch.setattr(arrow, "to_single_batch", lambda table: table.to_batches()[0][1:])
    elif step == "blocks":
        slice_batch = chunking.CountedBatch.slice
        monkeypatch.setattr(
            chunking.CountedBatch, "slice", lambda batch, start, stop: slice_batch(batch, start + 1, stop)
        )
    else:
        monkeypatch.setattr(BatchScheduler, "_split_batch", lambda *_: [(1, 50)])
    for action in actions:
        with pytest.raises(OocBoostError, match="gave 49 rows for 50"):
            action()
    assert not (tmp_path / "out.csv").exists() and not (tmp_path / "store" / "ooc-store.json").exists()
