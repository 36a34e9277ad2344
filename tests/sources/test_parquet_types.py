"""Columns as pandas and Spark save them, and footers that are wrong."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources.reading import get_error_message, read, write_parquet_file

SPARK_VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


@pytest.mark.parametrize("is_nested", [False, True])
def test_row_groups_may_have_different_pandas_categories(tmp_path, is_nested):
    names = [[f"{group}-{index}" for index in range(100)] for group in range(4)]
    tables = [pa.table(pd.DataFrame({"c": pd.Categorical(group_names * 2), "y": 0})) for group_names in names]
    if is_nested:
        tables = [
            pa.table({"c": pa.StructArray.from_arrays([table["c"].chunk(0)], ["d"]), "y": table["y"]})
            for table in tables
        ]
    with pq.ParquetWriter(tmp_path / "a.parquet", tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    expected = {"c.d" if is_nested else "c": [name for group_names in names for name in group_names * 2]}
    assert read(tmp_path / "a.parquet", label="y").columns == expected
    assert read(pa.concat_tables(tables), label="y").columns == expected


@pytest.mark.parametrize(("bins", "right"), [(2, True), ([0, 5, 10], False)])
def test_the_intervals_of_pandas_cut_are_categories_with_their_printed_names(bins, right):
    column = pd.Series(pd.cut([1, 9, np.nan], bins, right=right))
    result = read(pd.DataFrame({"c": column, "y": 0}), label="y")
    assert result.columns == {"c": [str(column[0]), str(column[1]), None]}


def test_a_pandas_categorical_of_integers_stays_categorical(tmp_path):
    frame = pd.DataFrame({"c": pd.Categorical([7, 8, None]), "y": 0})
    frame.to_parquet(tmp_path / "a.parquet")
    assert (
        read(tmp_path / "a.parquet", label="y").columns
        == read(frame, label="y").columns
        == {"c": ["7", "8", None]}
    )


def test_strings_that_spell_one_number_stay_apart(tmp_path):
    codes = ["250", "250.0", "250.00"]
    result = read(write_parquet_file(tmp_path, {"c": codes, "y": codes}), label="y")
    assert (result.columns, result.labels) == ({"c": codes}, codes)


def test_the_row_groups_count_if_the_footer_states_no_rows(tmp_path):
    path = write_parquet_file(tmp_path, {"x": range(6), "y": [0] * 6})
    # In Thrift's compact protocol: the next int64 field with the value 6, before a list of one struct.
    path.write_bytes(path.read_bytes().replace(b"\x16\x0c\x19\x1c", b"\x16\x00\x19\x1c", 1))
    assert pq.read_metadata(path).num_rows == 0
    assert read(path, label="y").columns == {"x": [0, 1, 2, 3, 4, 5]}


def write_vectors(directory, rows):
    vectors = pa.array(
        [row and dict(zip(SPARK_VECTOR.names, row, strict=True)) for row in rows], SPARK_VECTOR
    )
    return write_parquet_file(directory, {"v": vectors, "y": [0] * len(rows)})


def test_spark_vectors_give_a_feature_for_each_index(tmp_path):
    path = write_vectors(
        tmp_path, [(0, 3, [2], [5.0]), (1, None, None, [1.0, 2.0, 3.0]), None, (0, 3, [], [])]
    )
    result = read(path, label="y")
    assert result.columns == {"v.0": [0, 1, None, 0], "v.1": [0, 2, None, 0], "v.2": [5, 3, None, 0]}
    assert read(path, schema=result.schema, columns=[2]).columns == {"v.2": [5, 3, None, 0]}


@pytest.mark.parametrize(
    ("row", "cause"), [((0, 4, [2], [5.0]), "has 4 items"), ((0, 3, [3], [5.0]), "indices do not fit")]
)
def test_faulty_spark_vectors_are_refused(tmp_path, row, cause):
    message = get_error_message(write_vectors(tmp_path, [(0, 3, [2], [5.0]), row]), label="y")
    assert "row 2" in message and cause in message


def test_the_hint_for_a_nested_list_names_the_outer_one(tmp_path):
    path = write_parquet_file(tmp_path, {"my list": [[[1], [1]], [[1, 2], [1]]], "x": [1, 2], "y": [0, 1]})
    assert "--ignore 'my list'." in get_error_message(path, label="y")
    assert read(path, label="y", ignore=("my list",)).columns == {"x": [1, 2]}


def test_spark_vectors_that_are_null_or_too_wide(tmp_path, thresholds):
    thresholds(batch_rows=1)
    assert read(write_vectors(tmp_path, [None, (0, 1, [0], [5.0])]), label="y").columns == {"v.0": [None, 5]}
    assert "at most 100,000 items" in get_error_message(
        write_vectors(tmp_path, [(0, 1 << 18, [], [])]), label="y"
    )
