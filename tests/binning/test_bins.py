"""Cuts, vocabularies and feature bundles, from stores."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

import ooc_boost
from ooc_boost import Rows
from ooc_boost.binning.bundling import NO_BUNDLE, build_layout
from ooc_boost.binning.categories import find_frequent_categories
from ooc_boost.pages.binned import BinningParams, deserialize_bin_mapper, open_binned_pages
from ooc_boost.pages.builder import PageBuilder
from ooc_boost.runtime.memory import MIB, Budget
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.reader import StoreReader


def build_bins(store, max_bin=16, memory=1 << 30, threads=2):
    with StoreReader(store.path) as reader, ThreadPool(threads) as workers:
        builder = PageBuilder(reader, workers, Budget(memory, 0, threads))
        pages, _ = open_binned_pages(
            builder, BinningParams(max_bin, 100, 65_536, {}), store.path, rebuild=True
        )
        pages.close()
    return deserialize_bin_mapper(pages.metadata), pages.metadata["row_offsets"]


def test_each_value_gets_a_bin_while_there_are_enough(tmp_path):
    rng = np.random.default_rng(0)
    without_missing = np.minimum(rng.geometric(0.5, 20_000), 9).astype(float)
    without_missing[:7] = [-np.inf, np.inf, 1e-30, 16777216, 16777217, -3, 0]
    with_missing = np.where(rng.random(20_000) < 0.5, rng.integers(0, 15, 20_000), np.nan)
    bins, _ = build_bins(
        ooc_boost.ingest(
            (np.column_stack([without_missing, with_missing]), without_missing > 2), tmp_path, block_rows=700
        )
    )
    assert bins.cuts.get_feature_cuts(0).tolist() == sorted(
        {*np.where(abs(without_missing) < 1, without_missing.astype(np.float32), without_missing).tolist()}
    )
    assert bins.cuts.get_feature_cuts(1).tolist() == list(range(15))


def test_bins_hold_equal_weight(tmp_path):
    rng = np.random.default_rng(1)
    values = np.sort(rng.lognormal(size=50_000).astype(np.float32))
    weight = rng.random(50_000) * np.where(values > 2, 30, 1)
    bins, _ = build_bins(
        ooc_boost.ingest(Rows(values[:, None], values, weight=weight), tmp_path, block_rows=1500)
    )
    weight_fractions = (
        np.bincount(np.searchsorted(bins.cuts.get_feature_cuts(0), values, "right") - 1, weight)
        / weight.sum()
    )
    assert weight_fractions == pytest.approx([1 / 16] * 16, abs=0.004)


def test_cuts_do_not_depend_on_memory_or_threads(tmp_path):
    matrix = np.random.default_rng(2).normal(size=(6_000, 120)).astype(np.float32)
    store = ooc_boost.ingest((matrix, matrix[:, 0]), tmp_path, block_rows=130)
    unlimited, _ = build_bins(store, 256, threads=1)
    limited, _ = build_bins(store, 256, 16 * MIB, threads=5)
    assert np.array_equal(unlimited.cuts.values, limited.cuts.values)


@pytest.mark.parametrize("memory", [3_000, 40_000, 1 << 30])
def test_the_most_frequent_categories_are_found_in_any_memory(tmp_path, memory):
    rng = np.random.default_rng(3)
    names = [f"{'é' * (number % 5)}a long shared prefix {number}" for number in rng.zipf(1.2, 6_000) % 900]
    table = pa.table({"name": ["", *names], "y": np.zeros(6_001)})
    store = ooc_boost.ingest(table, tmp_path, label="y", categorical="name", block_rows=500)
    counts = Counter(name.encode() for name in ["", *names])
    with StoreReader(store.path) as reader, ThreadPool(1) as workers:
        frequent, n_distinct = find_frequent_categories(reader, 0, 300, memory, workers)
    assert n_distinct == len(counts)
    assert frequent.tolist() == sorted(sorted(counts, key=lambda name: (-counts[name], name))[:300])


def test_small_and_exclusive_features_share_bundles(tmp_path):
    rng = np.random.default_rng(4)
    flags = rng.integers(0, 2, (4_000, 16))
    one_hot = np.where(np.arange(200) == rng.integers(0, 200, (4_000, 1)), 1, np.nan)
    rare = np.where(rng.random((4_000, 30)) < 0.01, rng.normal(size=(4_000, 30)), np.nan)
    rare[0] = 1
    matrix = np.column_stack([flags, one_hot, np.ones(4_000), rare])
    layout = build_bins(ooc_boost.ingest((matrix, flags[:, 0]), tmp_path))[0].layout
    assert layout.width == 3
    assert len(set(layout.features["bundle"][16:216])) == 1
    assert layout.features["group"][216] == -1
    assert (layout.features["bundle"][217:] == NO_BUNDLE).all()


@pytest.mark.parametrize("seed", range(20))
def test_bundles_never_overlap_or_exceed_their_feature_group(seed):
    rng = np.random.default_rng(seed)
    n_bins = rng.choice([1, 2, 3, 7, 16, 100, 255, 300, 60_000], rng.integers(1, 300))
    layout = build_layout(
        n_bins, rng.choice([1, 500, 999], len(n_bins)), 1000, np.arange(len(n_bins), dtype=np.int32) - 1
    )
    byte_addresses = [
        (bundle["group"], bundle["offset"] + byte)
        for bundle in layout.bundles
        for byte in range(bundle["n_bytes"])
    ]
    assert len(set(byte_addresses)) == len(byte_addresses) and layout.width <= 32
    assert (layout.bundles["n_codes"] <= 256 ** layout.bundles["n_bytes"].astype(int)).all()
    assert np.diff(layout.histogram_offsets)[layout.n_dense_groups :].max(initial=0) <= 65_536


def test_pages_keep_query_groups_whole(tmp_path):
    sizes = [3, 20_000, 9_000, 1, 40_000, *[100] * 300]
    group = np.repeat(np.arange(len(sizes)), sizes)
    rows = Rows((group % 7)[:, None].astype(np.float32), group % 2, group=group)
    _, row_offsets = build_bins(ooc_boost.ingest(rows, tmp_path, block_rows=7_000))
    assert len(row_offsets) > 4 and set(row_offsets) <= {0, *np.cumsum(sizes)}
    assert all(0 < stop - start <= 65_536 for start, stop in pairwise(row_offsets))
