"""Ordinary and hostile files under a memory limit, with each command's peak resident memory measured."""

import json
import re
from compression import zstd
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import ooc_boost
from tests.datasets import get_comparable_trees
from tests.marks import create_slow_param
from tools.generated_cases import run_measured

TRAINING = "--label=y", "--rounds=2", "--model=m.json"


def run_within(limit_mib, *argv, status=0):
    result = run_measured([*argv, f"--memory={limit_mib}MiB", "--json"], Path())
    assert result.status == status, result.errors
    assert result.peak_mib <= limit_mib
    return json.loads(result.output) if status == 0 else result.errors


def build_text_table(row_count, distinct_count, length, column_count=1):
    random = np.random.default_rng(0)
    texts = pa.array([f"text {index} ".ljust(length, "x") for index in range(distinct_count)])
    codes = random.integers(0, distinct_count, (column_count, row_count), np.int32)
    columns = {
        f"doc{index}": pa.DictionaryArray.from_arrays(indices, texts) for index, indices in enumerate(codes)
    }
    return pa.table({**columns, "y": (codes % 2).sum(axis=0) + random.random(row_count)})


def write_text_parquet(*shape):
    """Without Arrow's schema, the columns are read back as strings."""
    pq.write_table(build_text_table(*shape), "data.parquet", store_schema=False)


@pytest.mark.parametrize(
    ("row_count", "column_count", "limit_mib"),
    [(300_000, 7, 512), create_slow_param(200_000, 29, 1024), create_slow_param(150_000, 61, 2048)],
)
def test_float_tables_with_spilled_columns_train_and_predict(row_count, column_count, limit_mib):
    matrix = np.random.default_rng(0).random((column_count, row_count))
    pq.write_table(
        pa.table(list(matrix), ["y", *(f"x{index}" for index in range(1, column_count))]), "data.parquet"
    )
    run_within(limit_mib, "train", "data.parquet", *TRAINING)
    assert (
        run_within(limit_mib, "predict", "m.json", "data.parquet", "--output=out.parquet")["rows"]
        == row_count
    )
    expected = ooc_boost.train("data.parquet", label="y", rounds=2, store="unlimited")
    assert get_comparable_trees(ooc_boost.Model.load("m.json")) == get_comparable_trees(expected)
    np.testing.assert_array_equal(
        pq.read_table("out.parquet")["prediction"], expected.predict("data.parquet")
    )


def test_kept_strings_that_decode_to_more_than_2_gib_are_all_written():
    write_text_parquet(60_000, 3, 40_000)
    ooc_boost.train("data.parquet", label="y", rounds=1, model="m.json")
    assert (
        run_within(1024, "predict", "m.json", "data.parquet", "--keep=doc0", "--output=out.parquet")["rows"]
        == 60_000
    )
    kept, source = (
        pq.read_table(name, read_dictionary=["doc0"])["doc0"] for name in ("out.parquet", "data.parquet")
    )
    assert kept[-1].as_py() == source[-1].as_py() and len(kept) == 60_000


@pytest.mark.parametrize("shape", [(300_000, 400, 2000), create_slow_param((100_000, 1500, 500, 8))])
def test_long_strings_in_parquet_stay_within_the_limit(shape):
    write_text_parquet(*shape)
    run_within(512, "train", "data.parquet", *TRAINING)
    assert run_within(512, "predict", "m.json", "data.parquet", "--output=out.csv")["rows"] == shape[0]


def test_long_strings_in_csv_stay_within_the_suggested_limit():
    with pa.csv.CSVWriter("data.csv", pa.schema({"doc0": pa.string(), "y": pa.float64()})) as writer:
        for batch in build_text_table(60_000, 2000, 5000).to_batches(2000):
            writer.write(batch.cast(pa.schema({"doc0": pa.string(), "y": pa.float64()})))
    limit_mib = int(
        re.search(r"--memory (\d+)MiB", run_within(350, "train", "data.csv", *TRAINING, status=2))[1]
    )
    assert limit_mib <= 512
    run_within(limit_mib, "train", "data.csv", *TRAINING)
    assert run_within(limit_mib, "predict", "m.json", "data.csv", "--output=out.csv")["rows"] == 60_000


@pytest.mark.parametrize("is_nested", [False, create_slow_param(True)])
def test_a_huge_string_in_a_small_file_is_refused_before_it_is_read(is_nested):
    Path("data").mkdir()
    for name, texts in (
        ("huge", ["x" * 150_000_000]),
        ("larger", [f"t{index % 999}" for index in range(50_000)]),
    ):
        column = pa.array([[text] for text in texts] if is_nested else texts)
        pq.write_table(
            pa.table({"doc": column, "x": range(len(texts)), "y": range(len(texts))}),
            f"data/{name}.parquet",
            compression="zstd",
        )
    assert "--memory" in run_within(512, "ingest", "data", "--label=y", "--store=store", status=2)
    run_within(512, "ingest", "data", "--label=y", "--store=store", "--ignore=doc")


@pytest.mark.parametrize("cell", [b"a,", create_slow_param(b'"",')])
def test_a_header_of_millions_of_columns_is_refused_within_the_limit(cell):
    Path("data.csv.zst").write_bytes(zstd.compress(cell * 5_000_000 + b"y\n"))
    assert "the limit is 100,000" in run_within(
        512, "ingest", "data.csv.zst", "--label=y", "--store=store", status=2
    )
