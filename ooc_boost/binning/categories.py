"""Counting a feature's categories exactly, in bounded memory, by merging the blocks' sorted dictionaries."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from ooc_boost.binning.feature_stats import merge_in_pairs
from ooc_boost.data.batch import Strings
from ooc_boost.data.strings import take_strings
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.names import compare_strings
from ooc_boost.store.reader import BlockSource

_RUNS_IN_MEMORY = 6  # the merge stack and a merge in progress, as a multiple of the largest run

type _CountArrays = tuple[Array, Array, Array]  # name offsets, name bytes, row counts


@dataclass(frozen=True)
class CategoryCounts:
    names: Strings  # sorted
    row_counts: Array  # int64[names]

    def __len__(self) -> int:
        return len(self.row_counts)

    @property
    def memory(self) -> int:
        return len(self.names.data) + 16 * len(self)

    def to_arrays(self) -> _CountArrays:
        return self.names.offsets, self.names.data, self.row_counts

    def take(self, indices: Array) -> CategoryCounts:
        return CategoryCounts(take_strings(self.names, indices), self.row_counts[indices])

    def select_range(self, low: bytes, high: bytes | None) -> CategoryCounts:
        """Return the categories with `low <= name < high`. None is no upper bound."""

        def find_index(name: bytes) -> int:
            return bisect_left(range(len(self)), name, key=self.names.__getitem__)

        start = find_index(low) if low else 0
        stop = len(self) if high is None else find_index(high)
        return self if stop - start == len(self) else self.take(np.arange(start, stop))

    def select_top(self, count: int) -> CategoryCounts:
        """Return the `count` most frequent categories. Ties go to the names that sort first."""
        if len(self) <= count:
            return self
        threshold = np.partition(self.row_counts, -count)[-count]
        above = np.flatnonzero(self.row_counts > threshold)
        tied = np.flatnonzero(self.row_counts == threshold)[: count - len(above)]
        return self.take(np.sort(np.concatenate([above, tied])))

    def merge(self, other: CategoryCounts) -> CategoryCounts:
        """Return the union, with the counts of equal names added."""
        capacity = len(self) + len(other)
        offsets = np.zeros(capacity + 1, np.int64)
        data = np.empty(len(self.names.data) + len(other.names.data), np.uint8)
        row_counts = np.empty(capacity, np.int64)
        n_names = _merge_counts(self.to_arrays(), other.to_arrays(), offsets, data, row_counts)
        return CategoryCounts(Strings(offsets[: n_names + 1], data[: offsets[n_names]]), row_counts[:n_names])


_NO_COUNTS = CategoryCounts(Strings.from_iterable([]), np.empty(0, np.int64))


@kernel
def _merge_counts(a: _CountArrays, b: _CountArrays, offsets: Array, data: Array, row_counts: Array) -> int:
    """Write the union of `a` and `b` to `offsets`, `data` and `row_counts`, and return its length."""
    a_offsets, a_data, a_counts = a
    b_offsets, b_data, b_counts = b
    i = j = n_names = 0
    while i < len(a_counts) or j < len(b_counts):
        if i == len(a_counts):
            order = 1
        elif j == len(b_counts):
            order = -1
        else:
            order = compare_strings(a_offsets, a_data, i, b_offsets, b_data, j)
        name = (
            a_data[a_offsets[i] : a_offsets[i + 1]] if order <= 0 else b_data[b_offsets[j] : b_offsets[j + 1]]
        )
        target = data[offsets[n_names] :]
        for index in range(len(name)):
            target[index] = name[index]
        offsets[n_names + 1] = offsets[n_names] + len(name)
        row_counts[n_names] = (a_counts[i] if order <= 0 else 0) + (b_counts[j] if order >= 0 else 0)
        i += order <= 0
        j += order >= 0
        n_names += 1
    return n_names


class _RangeCounter:
    """Counts the categories from `low` up to `high`, and lowers `high` until the counts fit in `memory`."""

    def __init__(self, low: bytes, memory: int, workers: ThreadPool) -> None:
        self._low = low
        self._memory = memory
        self._workers = workers
        self.high: bytes | None = None
        self.counts = _NO_COUNTS

    def _clip(self, counts: CategoryCounts) -> CategoryCounts:
        return counts.select_range(self._low, self.high)

    def _merge(self, a: CategoryCounts, b: CategoryCounts) -> CategoryCounts:
        self._workers.check_stop()
        merged = self._clip(a).merge(self._clip(b))
        if merged.memory * _RUNS_IN_MEMORY > self._memory and len(merged) > 1:
            n_retained = len(merged) * self._memory * 7 // (8 * _RUNS_IN_MEMORY * merged.memory)
            self.high = merged.names[max(1, n_retained)]
        return self._clip(merged)

    def count_blocks(self, store: BlockSource, feature_id: int) -> Self:
        if store.n_blocks:
            blocks = map(store.get_block, range(store.n_blocks))
            block_counts = (CategoryCounts(*block.read_categories(feature_id)) for block in blocks)
            self.counts = merge_in_pairs(map(self._clip, block_counts), self._merge)
        return self

    def merge_across_ranks(self, communicator: Communicator) -> None:
        """Add the counts of the other ranks. With equal `memory`, all ranks end with the same range."""
        # The prefix distinguishes an empty name from no bound.
        bounds = communicator.allgather(b"" if self.high is None else b"<" + self.high)
        self.high = min((bound[1:] for bound in bounds if bound), default=None)
        received = communicator.iter_rank_arrays(self._clip(self.counts).to_arrays())
        rank_counts = (CategoryCounts(Strings(offsets, data), counts) for offsets, data, counts in received)
        self.counts = reduce(self._merge, rank_counts)


def _select_top(ranges: Iterable[CategoryCounts], count: int) -> tuple[Strings, int]:
    top = _NO_COUNTS
    n_distinct = 0
    for counts in ranges:
        top = top.merge(counts.select_top(count)).select_top(count)
        n_distinct += len(counts)
    return top.names, n_distinct


def find_frequent_categories(
    store: BlockSource, feature_id: int, count: int, memory: int, workers: ThreadPool
) -> tuple[Strings, int]:
    """Return the `count` most frequent categories in byte order, and the number of distinct categories."""

    def iter_ranges() -> Iterator[CategoryCounts]:
        low: bytes | None = b""
        while low is not None:
            counter = _RangeCounter(low, memory, workers).count_blocks(store, feature_id)
            yield counter.counts
            low = counter.high

    return _select_top(iter_ranges(), count)


def find_frequent_categories_across_ranks(
    store: BlockSource,
    feature_ids: Sequence[int],
    count: int,
    memory: int,
    workers: ThreadPool,
    communicator: Communicator,
) -> list[tuple[Strings, int]]:
    """Return `find_frequent_categories` of each feature, over the blocks of every rank's `store`.

    This is a collective. `memory` is per thread.
    """
    memory = communicator.allreduce_min(memory // 2)  # The exchange holds one range besides the threads'.

    def count_range(feature_id: int, low: bytes = b"") -> _RangeCounter:
        return _RangeCounter(low, memory, workers).count_blocks(store, feature_id)

    def iter_ranges(feature_id: int, counter: _RangeCounter) -> Iterator[CategoryCounts]:
        while True:
            counter.merge_across_ranks(communicator)
            yield counter.counts
            if counter.high is None:
                return
            counter = count_range(feature_id, counter.high)

    # Most features fit in one range, which workers count in advance. Only this thread may call collectives.
    with closing(workers.map(count_range, feature_ids, workers.n_threads)) as first_ranges:
        return [
            _select_top(iter_ranges(feature_id, counter), count)
            for feature_id, counter in zip(feature_ids, first_ranges, strict=True)
        ]
