import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from ooc_boost.data.schema import Schema
from ooc_boost.sources import Rows, to_prediction_batch
from tests.sources.reading import get_error_message, open_test_source, read, read_source

FEATURES = np.arange(6, dtype=np.float32).reshape(3, 2)


def test_float32_passes_through_without_a_copy():
    assert to_prediction_batch(FEATURES, Schema()).features.values is FEATURES
    result = read((FEATURES, [0, 1, 0]))
    assert np.shares_memory(result.source_batches[0].batch.features.values, FEATURES)
    assert result.schema.columns is None


@pytest.mark.parametrize("order", "CF")
def test_other_arrays_become_canonical(order):
    wide = np.array([[0.1, 9, 16_777_217], [np.nan, 9, 1]], order=order)
    expected = [[np.float32(0.1), 16_777_217], [np.nan, 1]]
    for data in (wide[:, ::2], wide[:, ::2].copy(order), wide[:, ::2].astype(object), wide[:, ::2].tolist()):
        np.testing.assert_array_equal(
            to_prediction_batch(data, Schema()).features.values, np.array(expected, float)
        )


def test_sparse_matrices_lose_nan_and_sum_repeats():
    matrix = scipy.sparse.csr_array(([1.0, 2.0, np.nan, 0.0], [4, 4, 0, 1], [0, 2, 2, 4]), (3, 5))
    assert read((matrix, [0, 1, 0])).rows == [{4: 3}, {}, {1: 0}]
    assert read((matrix.tocsc(), [0, 1, 0]), absent="zero").rows == [{4: 3}, {}, {}]
    assert matrix.nnz == 4


@pytest.mark.parametrize(
    ("labels", "kind", "expected"),
    [
        ([True, False, True], "boolean", [1, 0, 1]),
        (["b", "a", "b"], "text", ["b", "a", "b"]),
        (pd.Series([None, "a", "b"], dtype="category"), "text", ["a", "b"]),
        (pd.Series([True, None, False], dtype="boolean"), "boolean", [1, 0]),
        (pa.array([2, None, 3]), "number", [2, 3]),
    ],
)
def test_kinds_of_labels(labels, kind, expected):
    result = read((FEATURES, labels), drop_unlabelled=True)
    assert (result.schema.label_kind, result.labels) == (kind, expected)


def test_rows_carry_every_target():
    result = read(Rows(FEATURES, label=[1, 2, 3], weight=[1, 0, 2], group=["4", "4", "9"], offset=[0, 0, 1]))
    assert [result.get_target(role) for role in ("weight", "group", "offset")] == [
        [1, 0, 2],
        [4, 4, 9],
        [0, 0, 1],
    ]
    assert to_prediction_batch(Rows(FEATURES, offset=[1, 2, 3]), result.schema).targets.offset.tolist() == [
        1,
        2,
        3,
    ]
    with pytest.raises(ValueError, match="no offset"):
        to_prediction_batch(FEATURES, result.schema)


def test_data_frames():
    frame = pd.DataFrame({"a": [1.5, None], "c": pd.Categorical(["x", "z"], ["u", "z", "x"])}, index=[7, 3])
    result = read((frame, [0, 1]))
    assert result.columns == read(frame.assign(y=1), label="y").columns == {"a": [1.5, None], "c": ["x", "z"]}
    table = to_prediction_batch(frame[["c", "a"]].iloc[1:], result.schema).features
    assert table.dictionaries[1].tolist() == [b"z"]
    assert to_prediction_batch(frame.iloc[:0], result.schema).n_rows == 0
    assert to_prediction_batch(frame[["a"]], Schema()).features.values[0, 0] == 1.5
    assert "holds categories" in get_error_message((FEATURES, [0, 1, 0]), schema=result.schema)


def test_iterators_and_streams_are_read_once():
    table = pa.table({"x": range(70_000), "y": range(70_000)})
    for data in (table.to_reader(30_000), iter(table.to_batches(30_000))):
        source = open_test_source(data, label="y")
        assert read_source(source).labels == list(range(70_000))
        with pytest.raises(ValueError, match="read already"):
            read_source(source)
    source = open_test_source([(FEATURES, [0, 1, 2]), (FEATURES, [3, 4, 5])])
    assert read_source(source).labels == read_source(source).labels == list(range(6))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (FEATURES, "no label"),
        ((FEATURES, [0, 1]), "each of 3 rows"),
        ((FEATURES[0], [0, 1]), "1 dimensions"),
        ((np.array([["a"]]), [0]), "real numbers"),
        ([(FEATURES, [0, 1, 0]), (FEATURES, [0, np.nan, 0])], "Row 5: the label is missing"),
        ([(FEATURES, [0, 1, 0]), (FEATURES[:, :1], [0, 1, 0])], "1 columns"),
        ([(pa.table({"a": [1]}), [0]), (pa.table({"a": [1], "b": [1]}), [0])], "first batch lacks"),
        (iter([]), "no batch"),
    ],
)
def test_refusals(data, cause):
    assert cause in get_error_message(data)


def test_the_import_leaves_pyarrow_and_pandas_alone():
    code = "import sys, ooc_boost.sources; print({'pyarrow', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
