import itertools
import math
from collections import Counter

import numpy as np
import pytest

from ooc_boost.ingestion.relocation import BlockFile, plan_relocation
from ooc_boost.store.shard_directories import assign_shards


def count_min_moves(current_counts, weights, n_blocks):
    """Return the minimum over every way of rounding the exact block counts up or down."""
    exact_counts = [n_blocks * weight / sum(weights) for weight in weights]
    roundings = itertools.product(*({math.floor(count), math.ceil(count)} for count in exact_counts))
    return min(
        n_blocks - sum(map(min, zip(current_counts, counts, strict=True)))
        for counts in roundings
        if sum(counts) == n_blocks
    )


@pytest.mark.parametrize("seed", range(40))
def test_the_fewest_blocks_move_and_a_shard_rewrites_one_file_or_none(seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(1, 6, rng.integers(1, 5)).tolist()
    n_blocks = int(rng.integers(1, 200))
    file_indices = rng.integers(0, 9, n_blocks)
    files = [
        BlockFile(
            [None, *range(len(weights))][rng.integers(len(weights) + 1)],
            np.flatnonzero(file_indices == file).tolist(),
        )
        for file in np.unique(file_indices)
    ]
    plan = plan_relocation(files, weights)

    before = {block: file.shard for file in files for block in file.blocks}
    untouched = [block for index in plan.kept for block in files[index].blocks]
    assert sorted([*untouched, *plan.written]) == list(range(n_blocks))
    after = before | plan.written
    counts, current_counts = Counter(after.values()), Counter(before.values())
    for shard, weight in enumerate(weights):
        assert abs(counts[shard] - n_blocks * weight / sum(weights)) < 1
        assert (
            len({file_indices[block] for block in plan.written if before[block] == after[block] == shard})
            <= 1
        )
    assert plan.n_moved == sum(before[block] != after[block] for block in before)
    assert plan.n_moved == count_min_moves(
        [current_counts[shard] for shard in range(len(weights))], weights, n_blocks
    )


@pytest.mark.parametrize("weights", [[1, 1, 1], [7, 1, 1, 1, 1], [2.5, 1]])
def test_the_assignment_of_an_ingest_needs_no_moves(weights):
    for n_blocks in range(1, 40):
        assignments = np.array(list(itertools.islice(assign_shards(weights), n_blocks)))
        files = [
            BlockFile(shard, np.flatnonzero(assignments == shard).tolist())
            for shard in set(assignments.tolist())
        ]
        assert plan_relocation(files, weights).written == {}


def test_a_split_file_is_assigned_round_robin():
    assert list(plan_relocation([BlockFile(0, range(6))], [1, 1]).written.values()) == [0, 1, 0, 1, 0, 1]
