"""Unusual arrays and streams in memory."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ooc_boost.sources import Rows
from tests.sources.reading import get_error_message, open_test_source, read

MATRIX = np.array([[1.0], [2.0]])
TABLE = pa.table({"x": [1], "y": [0]})


def test_masked_narrow_and_two_dimensional_inputs():
    masked = read(Rows(np.ma.masked_equal(MATRIX, 2), np.ma.masked_equal([5, 6], 0)[:, None]))
    assert (masked.columns, masked.labels) == ({"f0": [1, None]}, [5, 6])
    assert read((MATRIX.astype(np.int8), [0, 1])).columns == {"f0": [1, 2]}
    assert read(Rows(MATRIX, [0, 1], group=[7.0, 8.0])).get_target("group") == [7, 8]


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (([[1], [1, 2]], [0, 1]), {}, "differ in length"),
        (Rows(MATRIX, [0, 1], weight=np.array(["a", None], object)), {}, "must be numbers"),
        ((MATRIX, [0, 1]), {"ignore": ("a",)}, "no named columns"),
        ([(MATRIX, [0, 1]), Rows(MATRIX, [0, 1], [1, 1])], {}, "same targets"),
        (pd.DataFrame({"x": [1, "a"], "y": [0, 1]}), {"label": "y"}, "cannot be read as Arrow"),
    ],
)
def test_unusable_data_names_its_cause(data, options, cause):
    assert cause in get_error_message(data, **options)


def test_data_that_does_not_fit_the_schema():
    schema = read(TABLE, label="y").schema
    assert "has 2 columns" in get_error_message((np.ones((1, 2)), [0]), schema=schema)
    batches = [TABLE, TABLE.append_column("z", pa.array([1]))]
    assert "A later batch" in get_error_message(batches, schema=schema, extend=True)


def test_the_size_of_an_iterator_is_unknown():
    assert open_test_source(iter([TABLE]), label="y").estimated_entries is None
    assert open_test_source(TABLE, label="y").estimated_entries == 1
