"""Blocks whose category names are large."""

import numpy as np
import pyarrow as pa
import pytest

import ooc_boost
from ooc_boost.errors import MemoryLimitError
from ooc_boost.params.thresholds import override_thresholds
from ooc_boost.store.reader import StoreReader
from tests.properties.stored_values import assert_store_equals


def build_table(row_count, null_fraction):
    random = np.random.default_rng(0)
    names = pa.array([f"name {index} ".ljust(20 + index, "x") for index in range(60)])
    columns = {
        name: names.take(
            pa.array(random.integers(0, 60, row_count), mask=random.random(row_count) < null_fraction)
        )
        for name in "abc"
    }
    return pa.table({**columns, "y": np.arange(row_count, dtype=float)})


def compute_block_starts(table, max_bytes):
    starts = [0]
    seen = set()
    for index, row in enumerate(table.drop_columns("y").to_pylist()):
        seen |= {item for item in row.items() if item[1] is not None}
        if sum(len(name) for _, name in seen) >= max_bytes or index + 1 == len(table):
            starts.append(index + 1)
            seen = set()
    return starts


@pytest.mark.parametrize("batch_rows", [1, 17, 1000])
@pytest.mark.parametrize("null_fraction", [0, 0.8])
def test_a_block_closes_with_the_row_that_fills_its_dictionaries(thresholds, batch_rows, null_fraction):
    thresholds(block_dictionary_bytes=3000, batch_rows=batch_rows, block_entries=100_000)
    table = build_table(400, null_fraction)
    ooc_boost.ingest(table, "store", label="y")
    with StoreReader(ooc_boost.Store("store").path) as store:
        assert store.row_starts.tolist() == compute_block_starts(table, 3000)
        assert_store_equals(store.path, [table], [])


def test_an_open_block_above_the_limit_is_kept_whole_by_an_append():
    table = build_table(300, 0)
    store = ooc_boost.ingest(table[:200], "store", label="y")
    with override_thresholds(block_dictionary_bytes=3000):
        ooc_boost.ingest(table[200:], "store", append=True)
    assert_store_equals(store.path, [table], [])
    assert store.describe()["rows"] == 300 and store.verify()


def test_names_that_do_not_fit_in_memory_are_refused():
    names = [f"{index}".ljust(1 << 20, "x") for index in range(30)]
    with pytest.raises(MemoryLimitError, match="category names"):
        ooc_boost.ingest(
            pa.table({"a": names, "y": range(30)}), "store", label="y", categorical="a", memory="75MiB"
        )


@pytest.mark.parametrize(
    "settings", [{}, {"tree_method": "approx"}, {"tree_method": "approx", "proposal": "local"}]
)
def test_every_method_trains_on_a_large_vocabulary(settings):
    names = [f"{index}".ljust(1 << 20, "x") for index in range(30)]
    table = pa.table({"a": names * 2, "y": [*range(30)] * 2})
    model = ooc_boost.train(table, label="y", categorical="a", rounds=1, threads=1, **settings)
    assert model.importance().keys() == {"a"}
