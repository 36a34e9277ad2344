"""Sketching on several ranks. The summaries do not depend on how the ranks divide the rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ooc_boost.binning import quantile_summary
from ooc_boost.binning.quantile_summary import Summaries
from ooc_boost.binning.sketcher import Sketcher
from ooc_boost.kernels.jit import Array
from ooc_boost.pipeline.block_cache import CachingBlockSource
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.store.block import Block
from ooc_boost.store.rank_partition import BlockRange, RankPartition


def count_sketch_copies(communicator: Communicator) -> int:
    """Return how many copies of a sketch a rank holds: its local one, a received one and the merged one."""
    return 1 if communicator.size == 1 else 3


class RankRows(RankPartition):
    """The rows of a rank's pages, and the blocks that start among those rows.

    The rank sketches these blocks. The last one may extend into the rows of higher ranks.
    """

    def __init__(
        self, store: CachingBlockSource, page_row_offsets: Array, communicator: Communicator
    ) -> None:
        self.store = store
        self._page_starts: list[int] = page_row_offsets.tolist()
        self._block_starts: list[int] = store.row_starts.tolist()
        first_block = bisect_left(self._block_starts, self._page_starts[0])
        stop_block = bisect_left(self._block_starts, self._page_starts[-1])
        super().__init__(range(first_block, stop_block), communicator)

    def iter_page_slices(self, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
        """Yield each local page that overlaps rows `start` to `stop`, and two slices of the overlap.

        The first slice is relative to the page, and the second to `start`.
        """
        page_starts = self._page_starts
        for page in range(max(bisect_right(page_starts, start) - 1, 0), bisect_left(page_starts[:-1], stop)):
            page_start = page_starts[page]
            low = max(start, page_start)
            high = min(stop, page_starts[page + 1])
            yield page, slice(low - page_start, high - page_start), slice(low - start, high - start)

    def make_block_lookup(
        self, get_page_values: Callable[[int, slice], Array], dtype: type
    ) -> Callable[[Block], Array]:
        """Return a function that gives a value for each row of a local block. This is a collective.

        `get_page_values(page, rows)` gives the values of a slice of a local page.
        """

        def gather_values(start: int, stop: int) -> Array:
            values: Array = np.empty(stop - start, dtype)
            for page, page_rows, output_rows in self.iter_page_slices(start, stop):
                values[output_rows] = get_page_values(page, page_rows)
            return values

        local_start = self._page_starts[0]
        local_stop = self._page_starts[-1]
        # The rows before the first local block belong to a block of a lower rank.
        prefix = gather_values(local_start, min(local_stop, self._block_starts[self.blocks.start]))
        prefixes = self.communicator.allgather(prefix.tobytes())
        remote_values: Array = np.frombuffer(b"".join(prefixes[self.communicator.rank + 1 :]), dtype)

        def get_block_values(block: Block) -> Array:
            start, stop = self._block_starts[block.block_index : block.block_index + 2]
            values = gather_values(start, stop)
            if stop > local_stop:
                values[local_stop - start :] = remote_values[: stop - local_stop]
            return values

        return get_block_values


@dataclass(frozen=True)
class DistributedSketcher(Sketcher):
    """Merges the summaries of all ranks along the binary tree that a single rank would use."""

    rank_partition: RankPartition

    def estimate_bytes_by_feature(self, n_threads: int) -> Array:
        """Return the maximum over ranks, since all ranks must divide the features alike."""
        communicator = self.rank_partition.communicator
        estimates = super().estimate_bytes_by_feature(n_threads)
        communicator.allreduce_max(estimates)
        return count_sketch_copies(communicator) * estimates

    def _limit_range_stop(self, stop: int) -> int:
        return self.rank_partition.communicator.allreduce_min(stop)

    def compute_summaries(
        self, features: Array, n_threads: int, on_blocks: Callable[[int], None]
    ) -> Summaries:
        communicator = self.rank_partition.communicator
        if communicator.size == 1:
            return super().compute_summaries(features, n_threads, on_blocks)
        # Each rank sends the block count of each of its subtrees, followed by the arrays of their summaries.
        subtrees = list(self.rank_partition.iter_subtrees())
        local_arrays = [np.array(list(map(len, subtrees)), np.int64)]
        for blocks in subtrees:
            sketcher = replace(self, store=BlockRange(self.store, blocks))
            local_arrays += Sketcher.compute_summaries(sketcher, features, n_threads, on_blocks)
        stack: list[tuple[int, Summaries]] = []  # block count and summaries

        def merge_top() -> None:
            n_right, right = stack.pop()
            n_left, left = stack.pop()
            stack.append((n_left + n_right, quantile_summary.merge(left, right, self.summary_size)))

        for block_counts, *arrays in communicator.iter_rank_arrays(local_arrays):
            for n_blocks in block_counts.tolist():
                stack.append((n_blocks, Summaries(*(arrays.pop(0) for _ in Summaries._fields))))
                while len(stack) > 1 and stack[-2][0] == stack[-1][0]:
                    merge_top()
        while len(stack) > 1:
            merge_top()
        return stack[0][1]
