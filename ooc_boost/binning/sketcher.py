"""Choosing the cuts of the numeric features from their quantile summaries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from ooc_boost.binning import quantile_summary
from ooc_boost.binning.feature_stats import FeatureStats, merge_in_pairs
from ooc_boost.binning.quantile_summary import VALUE, Summaries, prune_into
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.runtime.memory import MIB, Budget
from ooc_boost.runtime.progress import ProgressCallback, Reporter
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.block import Block
from ooc_boost.store.columns import find_indices
from ooc_boost.store.reader import BlockSource

SUMMARY_SIZE_PER_BIN = 4
BLOCK_READING_BYTES = 14 * MIB  # a thread's decoded stripe and its temporaries
MIN_SKETCH_BYTES = 8 * MIB  # for the summaries of one range of features
_DIRECTORY_BYTES_PER_COLUMN = 40
_INDEX_BYTES_PER_FEATURE = 24  # three int64 arrays in `compute_cuts`
_MAX_BLOCKS_PER_TASK = 16

type BlockWeights = Callable[[Block], Array | None]  # returns float32[rows], or None for unit weights


@dataclass(frozen=True)
class Cuts:
    """A bin holds the values from its cut up to the next cut. Categorical features have no cuts."""

    starts: Array  # int64[features + 1]
    values: Array  # float32, or float64 if some feature needs it

    def get_feature_cuts(self, feature: int) -> Array:
        return self.values[self.starts[feature] : self.starts[feature + 1]]

    @property
    def memory(self) -> int:
        return int(self.starts.nbytes + self.values.nbytes)


def estimate_block_read_bytes(store: BlockSource, feature_stats: FeatureStats) -> int:
    """Return the memory of one thread that iterates over the stripes of a block."""
    max_entries = int(store.block_entries.max())
    max_columns = min(len(feature_stats.ids), max_entries)
    return min(BLOCK_READING_BYTES, 64 * max_entries) + _DIRECTORY_BYTES_PER_COLUMN * max_columns


@kernel
def choose_cuts(summaries: Summaries, n_bins: Array, with_zero: bool, pruned: Array, out: Array) -> None:
    """Write the cuts of all summaries consecutively to `out`. With `with_zero`, each has a cut at zero.

    `n_bins` is int64[features]: the maximum bin counts on entry, and the actual counts on return.
    `pruned` is float64[max bins + 1, 4] scratch.
    """
    n_written = 0
    for index in range(len(summaries.features)):
        summary = summaries.entries[summaries.starts[index] : summaries.starts[index + 1]]
        max_cuts = max(n_bins[index] - with_zero, 1)
        # Pruning also keeps the largest value. That becomes a cut only if ties have left a bin unused.
        n_cuts = min(prune_into(summary, max_cuts, pruned), max_cuts)
        start = n_written
        needs_zero = with_zero
        for cut in pruned[:n_cuts, VALUE]:
            if needs_zero and cut > 0:
                out[n_written] = 0
                n_written += 1
            needs_zero &= cut < 0
            out[n_written] = cut
            n_written += 1
        if needs_zero:
            out[n_written] = 0
            n_written += 1
        n_bins[index] = n_written - start


def _report_blocks(advance: ProgressCallback, percentages: Iterator[float], n_blocks: int) -> None:
    for percentage in islice(percentages, n_blocks):
        advance(int(percentage))


@dataclass(frozen=True)
class Sketcher:
    """Summarizes the numeric features of `store`. Neither threads nor memory change the result."""

    store: BlockSource
    feature_stats: FeatureStats
    max_bin: int
    workers: ThreadPool
    get_weights: BlockWeights

    @property
    def summary_size(self) -> int:
        return SUMMARY_SIZE_PER_BIN * max(self.max_bin, 128)

    def _summarize_block(self, features: Array, block_index: int) -> Summaries:
        block = self.store.get_block(block_index)
        ids = self.feature_stats.ids[features]
        weights = self.get_weights(block)
        parts = []
        for stripe in block.iter_stripes(ids, with_rows=weights is not None):
            indices = find_indices(ids, stripe.ids)
            column_features = np.where(indices < 0, -1, features[indices])
            parts.append(
                quantile_summary.summarize_stripe(stripe, column_features, weights, self.summary_size)
            )
        return quantile_summary.concatenate(parts)

    def compute_summaries(
        self, features: Array, n_threads: int, on_blocks: Callable[[int], None]
    ) -> Summaries:
        """Summarize the ascending indices `features`, and call `on_blocks(count)` as blocks are completed."""
        merge = partial(quantile_summary.merge, size=self.summary_size)
        n_blocks = self.store.n_blocks
        # A power of two, so that each task is a subtree of the merge tree.
        blocks_per_task = min(_MAX_BLOCKS_PER_TASK, 1 << max(n_blocks // (8 * n_threads), 1).bit_length() - 1)
        max_in_flight = n_threads + 1 if n_threads > 1 else 1

        def summarize_blocks(first_block: int) -> Summaries:
            blocks = range(first_block, min(first_block + blocks_per_task, n_blocks))
            return merge_in_pairs(map(partial(self._summarize_block, features), blocks), merge)

        def iter_results() -> Iterator[Summaries]:
            for result in self.workers.map(
                summarize_blocks, range(0, n_blocks, blocks_per_task), max_in_flight
            ):
                on_blocks(blocks_per_task)
                yield result

        return merge_in_pairs(iter_results(), merge)

    def estimate_bytes_by_feature(self, n_threads: int) -> Array:
        """Return int64[features]: the peak memory of each feature in `compute_summaries`."""
        tree_depth = self.store.n_blocks.bit_length()
        n_summaries = tree_depth + 2 + n_threads * min(tree_depth + 2, _MAX_BLOCKS_PER_TASK.bit_length() + 2)
        n_runs = self.feature_stats.n_runs
        n_entries = np.minimum(2 * n_runs, n_summaries * (self.summary_size + 1))
        return np.asarray(
            n_entries * quantile_summary.ENTRY_BYTES + 32 * np.minimum(n_runs, n_summaries) + 64
        )

    def _limit_range_stop(self, stop: int) -> int:
        """Return the end of the next range of features, given the `stop` that fits in local memory."""
        return stop

    def compute_cuts(self, n_rows: int, budget: Budget, reporter: Reporter) -> Cuts:
        """Return the cuts of all features. Each pass over the blocks sketches as many as fit in `budget`."""
        stats = self.feature_stats
        thread_bytes = estimate_block_read_bytes(self.store, stats)
        budget = budget.subtract(_INDEX_BYTES_PER_FEATURE * len(stats.ids))
        n_threads = max(1, min(self.workers.n_threads, budget.free_bytes // (3 * thread_bytes)))
        numeric = np.flatnonzero(~stats.categorical)
        cumulative_bytes = np.cumsum(self.estimate_bytes_by_feature(n_threads)[numeric])
        with_zero = self.store.schema.absent_is_zero
        cut_counts = np.zeros(len(stats.ids) + 1, np.int64)
        # Only the part of `values` that is written becomes resident.
        max_cuts = int(np.minimum(stats.n_runs + 1, self.max_bin + 1).sum())
        values = np.empty(max_cuts, np.float64 if stats.needs_float64 else np.float32)
        start = n_cuts = 0
        with reporter.track_progress("Sketching", 100, "%") as advance:
            while start < len(numeric):
                preceding_bytes = int(cumulative_bytes[start - 1]) if start else 0
                fixed_bytes = n_threads * thread_bytes + n_cuts * values.itemsize
                min_range_bytes = max(int(cumulative_bytes[start]) - preceding_bytes, MIN_SKETCH_BYTES)
                budget.require(fixed_bytes + min_range_bytes, "hold the bins of this data")
                byte_limit = preceding_bytes + budget.free_bytes - fixed_bytes
                stop = self._limit_range_stop(int(np.searchsorted(cumulative_bytes, byte_limit, "right")))

                percentages = np.linspace(start, stop, self.store.n_blocks + 1)[1:] * 100 / len(numeric)
                on_blocks = partial(_report_blocks, advance, iter(percentages))
                summaries = self.compute_summaries(numeric[start:stop], n_threads, on_blocks)

                has_missing = stats.n_entries[summaries.features] < n_rows
                n_bins = self.max_bin - has_missing.astype(np.int64)
                choose_cuts(summaries, n_bins, with_zero, np.empty((self.max_bin + 1, 4)), values[n_cuts:])
                cut_counts[summaries.features + 1] = n_bins
                n_cuts += int(n_bins.sum())
                start = stop
                del summaries
        return Cuts(np.cumsum(cut_counts, out=cut_counts), values[:n_cuts])
