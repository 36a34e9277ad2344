"""A store returns the rows that were ingested."""

from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import ooc_boost
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.rebuild import to_batch
from ooc_boost.store.shard_directories import assign_shards
from tests.store.samples import SAMPLES, write_sparse
from tests.store.support import (
    load_manifest,
    make_small_store,
    make_small_table,
    read_stored_rows,
    train_trees,
    write_parquet,
)


@pytest.mark.parametrize("codec", ["none", "lz4", "lz4:9", "zstd", "zstd:-3", "zstd:12"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_rows_come_back(sample, codec):
    data, options, rows = sample(np.random.default_rng(0))
    store = ooc_boost.ingest(data, "store", codec=codec, block_rows=256, **options)
    assert read_stored_rows("store") == rows
    assert store.verify()


@pytest.mark.parametrize("sample", SAMPLES)
def test_blocks_of_one_row(sample):
    data, options, rows = sample(np.random.default_rng(1), 40)
    ooc_boost.ingest(data, "store", block_rows=1, **options)
    assert read_stored_rows("store") == rows


def test_a_full_block_of_several_stripes():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(65_537, 9)).astype(np.float32).astype(np.float64)
    matrix[:, 1] = 5
    matrix[:, 2] = 2.0**40 + rng.permutation(len(matrix))
    matrix[1:, 3] = np.nan
    ooc_boost.ingest(ooc_boost.Rows(matrix, matrix[:, 0]), "store")
    with StoreReader(Path("store")) as store:
        assert store.row_starts.tolist() == [0, 65_536, 65_537]
        assert len(list(store.get_block(0).iter_stripes())) > 1
        np.testing.assert_array_equal(to_batch(store.get_block(0)).features.values, matrix[:-1])


def test_a_block_closes_with_the_row_that_fills_its_entries(thresholds):
    thresholds(block_entries=100)
    data, _, rows = write_sparse(np.random.default_rng(0))
    ooc_boost.ingest(data, "store")
    starts = [0]
    entry_count = 0
    for row_count, row in enumerate(rows, start=1):
        entry_count += len(row) - 1
        if entry_count >= 100 or row_count == len(rows):
            starts.append(row_count)
            entry_count = 0
    with StoreReader(Path("store")) as store:
        assert store.row_starts.tolist() == starts
    assert read_stored_rows("store") == rows


def test_blocks_do_not_depend_on_files_threads_or_shards():
    table = make_small_table()
    for index, (start, size) in enumerate([(0, 1), (1, 63), (64, 0), (64, 436)]):
        write_parquet(f"parts/{index}.parquet", table.slice(start, size))
    make_small_store("one", threads=1)
    ooc_boost.ingest("parts", "many", label="y", block_rows=64, threads=3, shard=["a", "b=2"])
    assert load_manifest("one").data_id == load_manifest("many").data_id
    assert train_trees("one") == train_trees("many")


@pytest.mark.parametrize("weights", [[1], [1, 1, 1], [3, 1], [0.2, 5, 1.7, 1], [1, 100]])
def test_every_shard_has_its_share_at_all_times(weights):
    block_counts = Counter()
    for n_assigned, shard in enumerate(islice(assign_shards(weights), 500), start=1):
        block_counts[shard] += 1
        for shard_index, weight in enumerate(weights):
            assert abs(block_counts[shard_index] - n_assigned * weight / sum(weights)) <= 1


def test_blocks_go_to_shards_by_weight():
    store = make_small_store(shard=["fast=3", "slow"], block_rows=25)
    assert [shard["blocks"] for shard in store.describe()["shards"]] == [15, 5]
    with StoreReader(store.path) as reader:
        shard_names = [reader.get_block(index).reader.path.parts[-3] for index in range(8)]
    assert shard_names == ["fast", "fast", "slow", "fast"] * 2
