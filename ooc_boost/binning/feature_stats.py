"""Statistics of a store's features, from its block directories. A feature's index is its rank by id."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.memory import Budget
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.reader import BlockSource
from ooc_boost.store.sorting import CATEGORY, FLOAT64

_STATS_BYTES_PER_FEATURE = 25
_MERGE_BYTES_PER_FEATURE = 110


def merge_in_pairs[Item](items: Iterable[Item], merge: Callable[[Item, Item], Item]) -> Item:
    """Reduce `items` along a binary tree, holding log2(n) of them at a time.

    The result is the same if aligned runs of 2^k items have been merged beforehand.
    """
    stack: list[Item] = []
    for count, item in enumerate(items, start=1):
        stack.append(item)
        del item
        for _ in range((count & -count).bit_length() - 1):
            stack.append(merge(stack.pop(-2), stack.pop()))
    while len(stack) > 1:
        stack.append(merge(stack.pop(-2), stack.pop()))
    return stack[0]


@dataclass(frozen=True)
class FeatureStats:
    """Each array has an element for each feature that occurs in the data."""

    ids: Array  # uint64, ascending
    kinds: Array  # uint8: the widest kind in any block
    n_entries: Array  # int64
    n_runs: Array  # int64, summed over blocks: an upper bound on the distinct values

    @property
    def categorical(self) -> Array:
        return np.equal(self.kinds, CATEGORY)

    @property
    def needs_float64(self) -> bool:
        return bool(np.any(self.kinds == FLOAT64))

    @property
    def memory(self) -> int:
        return _STATS_BYTES_PER_FEATURE * len(self.ids)

    def merge(self, other: FeatureStats) -> FeatureStats:
        """Return the statistics of the rows of both."""
        indices = np.searchsorted(self.ids, other.ids)
        is_new = indices == len(self.ids)
        is_new[~is_new] = self.ids[indices[~is_new]] != other.ids[~is_new]
        insertion_indices = indices[is_new]
        ids = np.insert(self.ids, insertion_indices, other.ids[is_new])
        kinds = np.insert(self.kinds, insertion_indices, 0)
        n_entries = np.insert(self.n_entries, insertion_indices, 0)
        n_runs = np.insert(self.n_runs, insertion_indices, 0)
        indices += np.cumsum(is_new) - is_new
        kinds[indices] = np.maximum(kinds[indices], other.kinds)
        n_entries[indices] += other.n_entries
        n_runs[indices] += other.n_runs
        return FeatureStats(ids, kinds, n_entries, n_runs)


def estimate_stats_merge_bytes(n_features: int) -> int:
    """Return the peak memory of `FeatureStats.merge`."""
    return _MERGE_BYTES_PER_FEATURE * n_features


def compute_feature_stats(
    store: BlockSource, workers: ThreadPool, budget: Budget, communicator: Communicator | None = None
) -> FeatureStats:
    """Return the statistics of `store`.

    With `communicator`, this is a collective over each rank's `store`.
    """

    def read_block_stats(block_index: int) -> FeatureStats:
        directory = store.get_block(block_index).directory
        return FeatureStats(directory.ids, directory.kinds, directory.n_entries, directory.n_runs)

    def merge_all(parts: Iterable[FeatureStats]) -> FeatureStats:
        merged = FeatureStats(*(np.empty(0, dtype) for dtype in ("u8", "u1", "i8", "i8")))
        for part in parts:
            merged = merged.merge(part)
            n_features = len(merged.ids)
            budget.require(estimate_stats_merge_bytes(n_features), f"list {n_features:,} or more features")
        return merged

    local = merge_all(workers.map(read_block_stats, range(store.n_blocks), max_in_flight=2))
    if communicator is None or communicator.size == 1:
        return local
    received = communicator.iter_rank_arrays([local.ids, local.kinds, local.n_entries, local.n_runs])
    return merge_all(FeatureStats(*arrays) for arrays in received)
