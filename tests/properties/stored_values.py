"""Comparing the values in a store with those of a reference table."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ooc_boost.data.batch import Dense
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.rebuild import to_batch


def assert_store_equals(store_path, references, ignored, missing_value=None):
    """`references` are the tables of the source files, in order. The columns `ignored` are no features."""
    expected = pa.concat_tables(map(_flatten_table, references), promote_options="permissive").drop_columns(
        ignored
    )
    with StoreReader(store_path) as store:
        assert store.n_rows == len(expected)
        names = [column.name for column in store.schema.columns or ()]
        assert store.schema.columns is None or {*names, "y"} >= {
            name for name in expected.column_names if expected[name].null_count < len(expected)
        }
        for index in range(store.n_blocks):
            rows = expected[store.row_starts[index] : store.row_starts[index + 1]]
            batch = to_batch(store.get_block(index))
            np.testing.assert_array_equal(batch.targets.label, rows["y"].to_numpy())
            columns = _get_columns(batch.features, store.schema)
            assert columns.keys() <= set(rows.column_names)
            for name in set(rows.column_names) - {"y"}:
                values, dictionary = columns.get(name, (np.full(len(rows), np.nan), None))
                _assert_column_equals(name, values, dictionary, rows[name].combine_chunks(), missing_value)


def _flatten_table(table):
    columns = {}
    for name, column in zip(table.flatten().column_names, table.flatten().columns, strict=True):
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            width = pc.max(pc.list_value_length(column)).as_py() or 0
            columns |= {f"{name}.{item}": pc.list_element(column, item) for item in range(width)}
        elif (
            pa.types.is_dictionary(column.type)
            or "string" in str(column.type)
            or "binary" in str(column.type)
        ):
            columns[name] = column.cast(pa.large_binary())
        else:
            columns[name] = column if column.null_count < len(column) else pa.nulls(len(column))
    return pa.table(columns)


def _get_columns(features, schema):
    if isinstance(features, Dense):
        ids, matrix = features.ids, features.values
    else:
        ids, columns = np.unique(features.ids, return_inverse=True)
        matrix = np.full((features.n_rows, len(ids)), np.nan)
        matrix[np.repeat(np.arange(features.n_rows), np.diff(features.row_starts)), columns] = features.values
    return {
        schema.get_feature_name(feature): (values, features.dictionaries.get(feature))
        for feature, values in zip(ids.tolist(), matrix.T, strict=True)
    }


def _assert_column_equals(name, values, dictionary, expected, missing_value):
    if pa.types.is_large_binary(expected.type):
        names = pa.array(dictionary.tolist() if dictionary else [], pa.large_binary())
        encoded = expected.dictionary_encode()
        indices = pc.fill_null(pc.index_in(encoded.dictionary, names), -1).take(encoded.indices)
        np.testing.assert_array_equal(values, indices.to_numpy(zero_copy_only=False), err_msg=name)
        return
    assert dictionary is None, name
    divisor = 1
    if pa.types.is_temporal(expected.type):
        missing_value = None
        divisor = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[getattr(expected.type, "unit", "s")]
        expected = expected.view(pa.int32() if expected.type.bit_width == 32 else pa.int64())
    wide = expected.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / divisor
    rounded = np.where(np.abs(wide) < 2**24, wide.astype(np.float32), wide)
    np.testing.assert_array_equal(values, np.where(rounded == missing_value, np.nan, rounded), err_msg=name)
