"""Summaries do not depend on how ranks divide the rows."""

import numpy as np
import pytest

import ooc_boost
from ooc_boost.binning.distributed_sketcher import DistributedSketcher, RankRows
from ooc_boost.binning.feature_stats import compute_feature_stats
from ooc_boost.pipeline.block_cache import CachingBlockSource
from ooc_boost.pipeline.page_file import ShardStats
from ooc_boost.runtime.memory import Budget
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.reader import StoreReader
from tests.runtime.thread_ranks import run_on_ranks

N_ROWS = 2290


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("sketch") / "store"
    rng = np.random.default_rng(0)
    ooc_boost.ingest((rng.normal(size=(N_ROWS, 3)), rng.random(N_ROWS)), store=path, block_rows=100)
    with StoreReader(path) as reader:
        yield reader


def sketch_on_ranks(store, offsets_by_rank):
    weights = np.random.default_rng(1).pareto(2, N_ROWS).astype(np.float32)

    def sketch_rank(communicator):
        offsets = offsets_by_rank[communicator.rank]
        blocks = CachingBlockSource(store, 1 << 16, [ShardStats(store.path)])
        rank_rows = RankRows(blocks, np.array(offsets), communicator)
        get_weights = rank_rows.make_block_lookup(
            lambda page, rows: weights[offsets[page] : offsets[page + 1]][rows], np.float32
        )
        with ThreadPool(2) as workers:
            feature_stats = compute_feature_stats(store, workers, Budget(1 << 30, 0, 2))
            sketcher = DistributedSketcher(blocks, feature_stats, 8, workers, get_weights, rank_rows)
            return [array.tolist() for array in sketcher.compute_summaries(np.arange(3), 2, lambda _: None)]

    return run_on_ranks(len(offsets_by_rank), sketch_rank)


@pytest.mark.parametrize(
    "offsets_by_rank",
    [
        [[0, 1100], [1100, N_ROWS]],
        [[0, 33, 350], [350, 900, 1777], [1777, N_ROWS]],
        [[0, 510], [510, 540], [540], [540, 2250], [2250, N_ROWS]],
        [[0], [0, N_ROWS], [N_ROWS]],
    ],
    ids=["at a block", "inside blocks", "several in one block", "ranks without rows"],
)
def test_any_division_gives_the_summaries_of_one_rank(store, offsets_by_rank):
    (expected,) = sketch_on_ranks(store, [[0, 700, N_ROWS]])
    assert sketch_on_ranks(store, offsets_by_rank) == [expected] * len(offsets_by_rank)
