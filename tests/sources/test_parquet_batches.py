"""Parquet batches are bounded by their decoded size, and damaged pages are refused."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ooc_boost.errors import InputError
from ooc_boost.sources import arrow
from tests.sources.reading import get_error_message, read, write_parquet_file

BATCH_BYTES = 2 << 20


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "data_page_size": 20_000, "write_batch_size": 8},
        {"use_dictionary": False, "column_encoding": {"doc": "DELTA_BYTE_ARRAY"}},
        {"row_group_size": 150},
        {"compression": "none"},
        {"compression": "lz4"},
        {"compression": "brotli"},
    ],
)
@pytest.mark.parametrize("is_dictionary", [False, True])
def test_long_values_in_few_rows_shorten_the_batches(tmp_path, thresholds, options, is_dictionary):
    thresholds(parquet_batch_bytes=BATCH_BYTES, parquet_page_scan_bytes=0)
    texts = ["short"] * 20_000 + [f"{row % 200}".ljust(5000, "x") for row in range(2000)]
    column = (
        pa.array(texts).dictionary_encode() if is_dictionary and "column_encoding" not in options else texts
    )
    path = write_parquet_file(tmp_path, {"doc": column, "y": range(len(texts))}, **options)
    result = read(path, label="y", keep=("doc",))
    assert result.columns == {"doc": texts}
    assert max(source_batch.kept.nbytes for source_batch in result.source_batches) <= BATCH_BYTES


def test_a_large_row_group_may_follow_small_ones(tmp_path, thresholds):
    thresholds(parquet_reader_bytes=100_000)
    table = pa.table({"x": np.arange(5020.0), "y": np.arange(5020)})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for start, stop in ((0, 10), (10, 5010), (5010, 5020)):
            writer.write_table(table[start:stop])
    assert read(tmp_path / "a.parquet", label="y").labels == list(range(5020))


@pytest.mark.parametrize(
    ("header", "cause"),
    [(b"\x19", "is invalid"), (b"\x00", "lacks its sizes"), (b"\x18\xff\xff\x7f", "is truncated")],
)
def test_a_damaged_page_header_is_refused(tmp_path, header, cause):
    path = write_parquet_file(tmp_path, {"doc": ["a", "b"], "y": [0, 1]})
    data = path.read_bytes()
    path.write_bytes(data[:4] + header + data[4 + len(header) :])
    assert f"a page header {cause}" in get_error_message(path, label="y")


@pytest.mark.parametrize("batch_rows", [2, 100])
def test_a_row_group_with_fewer_rows_than_it_states_is_refused(tmp_path, thresholds, batch_rows):
    thresholds(batch_rows=batch_rows)
    path = write_parquet_file(tmp_path, {"x": range(6), "y": [0] * 6})
    # In Thrift's compact protocol: the row group's num_rows, before its file_offset of 4.
    path.write_bytes(path.read_bytes().replace(b"\x16\x0c\x26\x08\x16", b"\x16\x0e\x26\x08\x16"))
    assert pq.read_metadata(path).row_group(0).num_rows == 7
    assert "does not have the rows" in get_error_message(path, label="y")


def test_int96_timestamps_are_read(tmp_path):
    column = pa.array([10**6, None], pa.timestamp("us"))
    path = write_parquet_file(tmp_path, {"t": column, "y": [0, 1]}, use_deprecated_int96_timestamps=True)
    assert read(path, label="y").columns == {"t": [1, None]}


def test_kept_columns_of_different_types_or_absent_from_a_file(tmp_path):
    write_parquet_file(tmp_path, {"id": [1], "x": [1], "y": [0]}, "1.parquet")
    write_parquet_file(tmp_path, {"id": ["a"], "x": [1], "y": [0]}, "2.parquet")
    write_parquet_file(tmp_path, {"x": [1], "y": [0]}, "3.parquet")
    result = read(tmp_path, label="y", ignore=("id",), keep=("id",))
    assert [source_batch.kept["id"][0].as_py() for source_batch in result.source_batches] == ["1", "a", None]


def test_wrapped_and_empty_columns_in_memory():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[1.0], [2.0]]))
    runs = pa.RunEndEncodedArray.from_arrays([2], [7])
    names = [pa.ListArray.from_arrays([0, 1], pa.array([name]).dictionary_encode()) for name in "ab"]
    table = pa.table({"t": tensors, "r": runs, "e": pa.nulls(2, pa.list_(pa.int8())), "y": [0, 1]})
    assert read(table, label="y").columns == {"t.0": [1, 2], "r": [7, 7]}
    listed = pa.table({"n": pa.chunked_array(names), "y": [0, 1]})
    assert arrow.to_single_batch(listed)["n"].to_pylist() == [["a"], ["b"]]


def test_columns_of_another_kind_than_in_training(tmp_path):
    schema = read(pa.table({"c": ["a"], "t": pa.array([0], pa.date32()), "y": [0]}), label="y").schema
    assert read(pa.table({"c": ["a"], "t": [np.nan], "y": [0]}), schema=schema).columns["t"] == [None]
    mapped = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    assert "must hold text" in get_error_message(
        pa.table({"c": mapped, "t": [None], "y": [0]}), schema=schema
    )
    invalid = pa.DictionaryArray.from_arrays([5], ["a"], safe=False)
    assert "damaged" in get_error_message(pa.table({"c": invalid, "t": [None], "y": [0]}), schema=schema)
    path = write_parquet_file(tmp_path, {"c": ["a"], "y": [0]}, "t=soon/a.parquet")
    with pytest.raises(InputError, match="partition key 't'"):
        read(path, schema=schema)
