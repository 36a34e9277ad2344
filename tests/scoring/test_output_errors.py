"""Prediction files that cannot be written."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost.errors import InputError

TABLE = pa.table({"x": [1, 2], "y": [0.5, 1.5]})


@pytest.fixture
def model():
    return ooc_boost.train(TABLE, label="y", rounds=0)


def test_impossible_outputs_name_their_cause(model):
    with pytest.raises(InputError, match="no leaves"):
        model.predict_to_file(TABLE, "out.csv", leaves=True)
    Path("directory.csv").mkdir()
    with pytest.raises(InputError, match="Name a file"):
        model.predict_to_file(TABLE, "directory.csv")
    Path("other.parquet").write_text("text")
    with pytest.raises(InputError, match="exists"):
        model.predict_to_file(TABLE, "other.parquet")
    assert Path("other.parquet").read_text() == "text"


def test_a_kept_column_takes_the_type_of_its_first_batch(model):
    def build_batches(second_ids):
        return [TABLE.append_column("id", pa.array(ids)) for ids in ([1, 2], second_ids)]

    model.predict_to_file(build_batches([3.0, 4.0]), "out.parquet", keep="id")
    assert pq.read_table("out.parquet")["id"].to_pylist() == [1, 2, 3, 4]
    with pytest.raises(InputError, match="one type for it"):
        model.predict_to_file(build_batches(["a", "b"]), "out.parquet", keep="id")
