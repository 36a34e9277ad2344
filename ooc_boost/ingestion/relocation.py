"""Planning which blocks move to which shard in a new layout, so that the fewest files are rewritten."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ooc_boost.store.shard_directories import assign_shards


@dataclass(frozen=True)
class BlockFile:
    """The blocks in one file of the store."""

    shard: int | None  # index in the new layout; None if that does not include the file's directory
    blocks: Sequence[int]


@dataclass(frozen=True)
class RelocationPlan:
    kept: list[int]  # indices of the files that are not rewritten
    written: dict[int, int]  # the new shard of every other block, in ascending order of blocks
    n_moved: int  # blocks that change their shard


def _compute_quotas(current_counts: Sequence[int], weights: Sequence[float], n_blocks: int) -> list[int]:
    """Return each shard's target block count, rounded so that the fewest blocks move."""
    assigned_counts = Counter(itertools.islice(assign_shards(weights), n_blocks))
    if all(count == assigned_counts[shard] for shard, count in enumerate(current_counts)):
        return list(current_counts)
    exact_counts = [round(n_blocks * weight / sum(weights), 9) for weight in weights]
    counts = [math.floor(share) for share in exact_counts]
    by_priority = sorted(
        range(len(weights)),
        key=lambda shard: (
            current_counts[shard] >= exact_counts[shard] > counts[shard],
            exact_counts[shard] - counts[shard],
        ),
        reverse=True,
    )
    for shard in by_priority[: n_blocks - sum(counts)]:
        counts[shard] += 1
    return counts


def plan_relocation(files: Sequence[BlockFile], weights: Sequence[float]) -> RelocationPlan:
    """Plan the moves. A shard above its quota releases whole files, then part of at most one other file."""
    shard_files = [
        [index for index, file in enumerate(files) if file.shard == shard] for shard in range(len(weights))
    ]
    current_counts = [sum(len(files[index].blocks) for index in file_indices) for file_indices in shard_files]
    target_counts = _compute_quotas(current_counts, weights, sum(len(file.blocks) for file in files))
    moved_blocks = [block for file in files if file.shard is None for block in file.blocks]
    kept: list[int] = []
    written: dict[int, int] = {}
    for shard, file_indices in enumerate(shard_files):
        surplus = max(0, current_counts[shard] - target_counts[shard])
        remaining_files = []
        for index in sorted(file_indices, key=lambda index: -len(files[index].blocks)):
            if len(files[index].blocks) <= surplus:
                moved_blocks += files[index].blocks
                surplus -= len(files[index].blocks)
            else:
                remaining_files.append(index)
        if surplus:
            blocks = files[remaining_files.pop()].blocks
            for block, is_moved in zip(
                blocks, _schedule_round_robin([len(blocks) - surplus, surplus]), strict=True
            ):
                if is_moved:
                    moved_blocks.append(block)
                else:
                    written[block] = shard
        kept += remaining_files
    deficits = [max(0, target - count) for target, count in zip(target_counts, current_counts, strict=True)]
    written.update(zip(sorted(moved_blocks), _schedule_round_robin(deficits), strict=True))
    return RelocationPlan(sorted(kept), dict(sorted(written.items())), len(moved_blocks))


def _schedule_round_robin(counts: Sequence[int]) -> list[int]:
    """Return a sequence in which each index i occurs `counts[i]` times, evenly spaced."""
    return list(itertools.islice(assign_shards(counts), sum(counts)))
