"""Real data sets and the formats' own test files, from the directory that OOC_BOOST_DATA names."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.datasets import load_svmlight_file

from tests.sources.reading import get_error_message, get_public_file, read


def assert_same(result, frame):
    assert list(result.kinds) == list(frame.columns)
    for name, values in result.columns.items():
        column = frame[name]
        if result.kinds[name] == "category":
            texts = [
                None if pd.isna(text) else text.decode() if isinstance(text, bytes) else text
                for text in column
            ]
            assert values == texts
            continue
        if result.kinds[name] == "timestamp":
            column = (column - pd.Timestamp(0)) / pd.Timedelta(seconds=1)
        wide = column.astype(float).to_numpy()
        np.testing.assert_array_equal(
            np.array(values, float), np.where(abs(wide) < 2**24, wide.astype("f4"), wide)
        )


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"data/{name}.{part}.libsvm"
            for name in ("a9a", "agaricus", "cocoa_text", "trec_news_2018")
            for part in ("train", "test")
        ),
        "data/heart_scale.libsvm",
        "data/lgb_rank.train",
        "data/lgb_rank.test",
        "formats/svmlight_classification.txt",
    ],
)
def test_libsvm_files(name):
    result = read(path := get_public_file(name))
    features, labels = load_svmlight_file(str(path), zero_based=True)
    values = np.where(abs(features.data) < 2**24, features.data.astype("f4"), features.data)
    entries = list(zip(features.indices.tolist(), values.tolist(), strict=True))
    assert [entry for row in result.rows for entry in row.items()] == entries
    assert result.labels == labels.tolist()
    assert (result.schema.group is not None) == ("trec" in name or "rank" in name)


def test_faulty_libsvm_files():
    assert "line 1" in get_error_message(get_public_file("formats/svmlight_invalid.txt"))
    assert "line 2" in get_error_message(get_public_file("formats/svmlight_multilabel.txt"))
    assert list(read(get_public_file("formats/svmlight_invalid_order.txt")).rows[0]) == [5, 2, 15]


@pytest.mark.parametrize(
    "name",
    [
        "california_housing_raw.csv",
        "covertype_part.csv.gz",
        "higgs_sample.train.tsv",
        "higgs_sample.test.tsv",
    ],
)
def test_csv_files(name):
    path, bare = get_public_file(f"data/{name}"), "higgs" in name
    frame = pd.read_csv(path, **({"sep": "\t", "header": None} if bare else {}))
    assert_same(read(path, with_targets=False, no_header=bare), frame.add_prefix("f") if bare else frame)


@pytest.mark.parametrize(
    "name",
    [
        "data/flights_3m",
        "data/freMTPL2freq",
        "formats/alltypes_dictionary",
        "formats/alltypes_plain",
        "formats/byte_array_decimal",
        "formats/byte_stream_split.zstd",
        "formats/fixed_length_decimal",
        "formats/float16_nonzeros_and_nans",
        "formats/hadoop_lz4_compressed",
        "formats/int32_with_null_pages",
        "formats/nulls.snappy",
        "formats/page_v2_empty_compressed",
        "formats/rle_boolean_encoding",
        "formats/single_nan",
    ],
)
def test_parquet_files(name):
    path = get_public_file(f"{name}.parquet")
    assert_same(read(path, with_targets=False), pq.read_table(path).flatten().to_pandas(ignore_metadata=True))


@pytest.mark.parametrize(
    "name", ["delta_binary_packed", "delta_byte_array", "delta_encoding_optional_column"]
)
def test_parquet_files_with_expected_values(name):
    path = get_public_file(f"formats/{name}.parquet")
    schema = pq.read_schema(path)
    texts = tuple(field.name for field in schema if field.type == pa.string())
    actual = read(path, with_targets=False, categorical=texts)
    assert (
        actual.columns
        == read(
            get_public_file(f"formats/{name}_expect.csv"), schema=actual.schema, with_targets=False
        ).columns
    )
    if texts:
        assert "'c_customer_id'" in get_error_message(path, with_targets=False)


def test_uneven_lists_and_far_timestamps():
    assert "--ignore int64_list" in get_error_message(
        get_public_file("formats/list_columns.parquet"), with_targets=False
    )
    path = get_public_file("formats/datapage_v2.snappy.parquet")
    assert "--ignore e" in get_error_message(path, with_targets=False)
    assert_same(read(path, with_targets=False, ignore=("e",)), pd.read_parquet(path).drop(columns="e"))
    seconds = [1704141296.123456, 1704070800, 253402225200, 1735599600, None, 9089380393200]
    assert read(get_public_file("formats/int96_from_spark.parquet"), with_targets=False).columns == {
        "a": seconds
    }
