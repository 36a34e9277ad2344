"""The `approx` method: cuts proposed at weighted quantiles, for each tree (global) or each node (local)."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from ooc_boost.binning.bundling import BinLayout, build_layout, estimate_layout_bytes
from ooc_boost.binning.distributed_sketcher import RankRows, count_sketch_copies
from ooc_boost.binning.feature_stats import FeatureStats
from ooc_boost.binning.sketcher import Sketcher, estimate_block_read_bytes
from ooc_boost.data.vocabulary import estimate_vocabulary_bytes
from ooc_boost.fileio.container import ALIGNMENT
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.builder import CategoryBins
from ooc_boost.pages.row_offsets import PAGE_BYTES, PAGE_ROWS, compute_page_row_offsets
from ooc_boost.params import TrainParams
from ooc_boost.pipeline.block_cache import CachingBlockSource, estimate_stripe_cache_bytes
from ooc_boost.pipeline.page_file import ShardStats
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.memory import MIB, Budget, MemoryRequest
from ooc_boost.trees.approx.global_proposals import GlobalFinder
from ooc_boost.trees.approx.local_proposals import (
    MAX_BATCH_TREES,
    LocalFinder,
    PairSketcher,
    estimate_batch_bytes,
)
from ooc_boost.trees.approx.sketch_proposer import SketchProposer
from ooc_boost.trees.builder import BuilderConfig, TreeBuilder
from ooc_boost.trees.frontier import SplitFinder
from ooc_boost.trees.hist.builder import estimate_histogram_memory

_ROUND_BYTES_PER_FEATURE = 30  # the tables of a round's bins, which outlive `build_layout`
_REGROUPING_BYTES = 24 * MIB  # a stripe grouped by node, and its summary
_MAX_ROOT_BATCHES = 16  # Each batch opens every block, so on very wide data more would take hours.


def _get_max_bin(params: TrainParams) -> int:
    return math.ceil(1 / params.sketch_eps - 1e-9) if params.sketch_eps else params.max_bin


def _scan_features(config: BuilderConfig) -> tuple[FeatureStats, CategoryBins]:
    page_builder = config.create_page_builder()
    feature_stats = page_builder.compute_feature_stats()
    max_categories = config.params.max_categories
    return feature_stats, page_builder.count_categories(
        feature_stats, max_categories, config.initial_vocabularies
    )


class _ApproxBuilder(TreeBuilder):
    """The base of both proposal kinds, which read the store's blocks in every round."""

    search_bytes_per_feature = 64

    def __init__(
        self, config: BuilderConfig, feature_stats: FeatureStats, categories: CategoryBins, row_offsets: Array
    ) -> None:
        self.config = config
        self.max_bin = _get_max_bin(config.params)
        self.feature_stats = feature_stats
        self.categories = categories
        self.page_row_offsets = row_offsets
        self.feature_ids = feature_stats.ids
        self.vocabularies = categories.vocabularies
        self.resident_bytes = feature_stats.memory + estimate_vocabulary_bytes(self.vocabularies.values())
        self._shard_times = [ShardStats(directory.parent) for directory in config.store.shard_directories]
        self._block_cache: CachingBlockSource | None = None

    @property
    def shard_times(self) -> list[ShardStats]:
        return self._shard_times

    @property
    def _local_row_count(self) -> int:
        return int(self.page_row_offsets[-1] - self.page_row_offsets[0])

    def _get_pinnable_bytes(self, store_bytes: int) -> int:
        """Return this rank's part of `store_bytes`, extrapolated from a sample, or 0 if pinning is off."""
        config = self.config
        if not config.context.settings.resources.pin_pages:
            return 0
        return int(store_bytes * (config.scale * self._local_row_count / config.store.n_rows))

    def _estimate_common_memory(self) -> list[MemoryRequest]:
        run_count = int(self.feature_stats.n_runs.sum())
        block_bytes = estimate_stripe_cache_bytes(self.config.store, run_count, len(self.feature_ids))
        return [
            MemoryRequest("bins", self.feature_table_bytes),
            MemoryRequest("decoded blocks", 0, self._get_pinnable_bytes(block_bytes), priority=4),
        ]

    def _open_partition(self, rows: TrainingRows, grants: Mapping[str, int]) -> RankRows:
        """Return this rank's rows, read through a cache of decoded blocks."""
        self._block_cache = CachingBlockSource(self.config.store, grants["decoded blocks"], self._shard_times)
        return RankRows(self._block_cache, self.page_row_offsets, rows.communicator)

    def close(self) -> None:
        if self._block_cache is not None:
            self._block_cache.close()


class LocalApproxBuilder(_ApproxBuilder):
    @classmethod
    def build(cls, config: BuilderConfig) -> Self:
        """Collect the feature statistics and categories. Local proposals use no pages."""
        store = config.store
        feature_stats, categories = _scan_features(config)
        if not store.manifest.labels.grouped and np.diff(store.row_starts).max() <= config.max_page_rows:
            row_offsets = np.unique(store.row_starts)  # one page of row state for each block
        else:
            row_offsets = compute_page_row_offsets(store, 0, 0, config.max_page_rows, config.scale)
        return cls(
            config, feature_stats, categories, config.create_page_builder().get_local_row_offsets(row_offsets)
        )

    def __init__(
        self, config: BuilderConfig, feature_stats: FeatureStats, categories: CategoryBins, row_offsets: Array
    ) -> None:
        super().__init__(config, feature_stats, categories, row_offsets)
        self.passes_per_round = 3 * config.typical_level_count
        self._finder: LocalFinder | None = None

    @property
    def pass_count(self) -> int:
        return self._finder.n_passes if self._finder else 0

    def _create_sketcher(self, partition: RankRows) -> PairSketcher:
        thread_pool = self.config.context.workers
        return PairSketcher(
            partition.store, self.feature_stats, self.max_bin, thread_pool, lambda _: None, partition
        )

    def estimate_memory(self, thread_count: int) -> list[MemoryRequest]:
        config = self.config
        tree_count = min(config.trees_per_round, MAX_BATCH_TREES)
        blocks = CachingBlockSource(config.store, 0, self._shard_times)
        sketcher = self._create_sketcher(RankRows(blocks, self.page_row_offsets, Communicator()))
        summary_sizes = sketcher.estimate_bytes_by_feature(thread_count) * count_sketch_copies(
            config.context.communicator
        )
        bin_counts = self.categories.n_bins
        root_sizes = estimate_batch_bytes(self.feature_stats, bin_counts, summary_sizes, 1, 1)
        frontier_sizes = estimate_batch_bytes(
            self.feature_stats, bin_counts, summary_sizes, config.max_frontier_size, tree_count
        )
        min_bytes = int(max(root_sizes.max(initial=0), root_sizes.sum() // _MAX_ROOT_BATCHES))
        read_bytes = estimate_block_read_bytes(config.store, self.feature_stats)
        thread_bytes = read_bytes + min(_REGROUPING_BYTES, 2 * read_bytes) + 24 * (tree_count + 1) * PAGE_ROWS
        return [
            *self._estimate_common_memory(),
            MemoryRequest("reading blocks", thread_count * thread_bytes),
            MemoryRequest(
                "sketches", min_bytes, int(frontier_sizes.sum() * config.scale), priority=1, max_fraction=0.6
            ),
        ]

    def create_split_finder(self, rows: TrainingRows, grants: Mapping[str, int]) -> SplitFinder:
        sketcher = self._create_sketcher(self._open_partition(rows, grants))
        # The memory determines the batches of sketches, which must be the same on all ranks.
        memory = rows.communicator.allreduce_min(grants["sketches"])
        self._finder = LocalFinder(rows, sketcher, self.categories, memory)
        return self._finder


class _MaxBins(NamedTuple):
    """The largest bins that any round can propose, for which memory and page boundaries are planned."""

    cut_count: int
    layout: BinLayout
    feature_conflicts: Array


class GlobalApproxBuilder(_ApproxBuilder):
    @classmethod
    def build(cls, config: BuilderConfig) -> Self:
        """Collect the feature statistics, categories and conflicts. Each round sketches and bins."""
        store = config.store
        page_builder = config.create_page_builder()
        stats, categories = _scan_features(config)
        conflicts = page_builder.find_feature_conflicts(stats)
        has_missing = stats.n_entries < store.n_rows
        cut_counts = np.minimum(
            stats.n_runs + store.schema.absent_is_zero, _get_max_bin(config.params) - has_missing
        )
        bin_counts = np.where(stats.categorical, categories.n_bins, cut_counts)
        layout = build_layout(bin_counts, stats.n_entries, store.n_rows, conflicts)
        row_offsets = page_builder.get_local_row_offsets(
            page_builder.compute_row_offsets(stats, layout, config.max_page_rows)
        )
        return cls(config, stats, categories, row_offsets, _MaxBins(int(cut_counts.sum()), layout, conflicts))

    def __init__(
        self,
        config: BuilderConfig,
        feature_stats: FeatureStats,
        categories: CategoryBins,
        row_offsets: Array,
        max_bins: _MaxBins,
    ) -> None:
        super().__init__(config, feature_stats, categories, row_offsets)
        self.max_bins = max_bins
        self.scratch_times = ShardStats(config.scratch)
        self._shard_times.append(self.scratch_times)
        self._model_count = config.trees_per_round // config.output_count
        self.passes_per_round = self._model_count * (config.typical_level_count + 3)
        self._proposers: list[SketchProposer] = []

    @property
    def pass_count(self) -> int:
        return sum(proposer.pass_count for proposer in self._proposers)

    def estimate_memory(self, thread_count: int) -> list[MemoryRequest]:
        stats = self.feature_stats
        layout = self.max_bins.layout
        row_bytes = layout.n_dense_groups * layout.width
        padding_bytes = layout.n_feature_groups * ALIGNMENT
        sparse_bytes = 4 * int(stats.n_entries[layout.features["group"] >= layout.n_dense_groups].sum())
        total_bytes = self.config.store.n_rows * row_bytes + sparse_bytes
        total_bytes += len(self.page_row_offsets) * padding_bytes
        page_bytes = min(PAGE_BYTES, PAGE_ROWS * row_bytes + sparse_bytes, total_bytes) + padding_bytes
        cut_bytes = self.max_bins.cut_count * (8 if stats.needs_float64 else 4)
        feature_count = len(self.feature_ids)
        cut_bytes += estimate_layout_bytes(feature_count) + _ROUND_BYTES_PER_FEATURE * feature_count
        min_bytes, preferred_bytes = self._estimate_proposal_bytes(
            thread_count, page_bytes, has_sparse=sparse_bytes > 0
        )
        histograms = estimate_histogram_memory(self.config, layout, thread_count)
        model_count = self._model_count  # Each model has separate cuts, histograms and pages.
        return [
            *self._estimate_common_memory(),
            MemoryRequest("cuts", model_count * cut_bytes),
            MemoryRequest(
                "sketching and binning",
                cut_bytes + min_bytes,
                cut_bytes + preferred_bytes,
                priority=1,
                max_fraction=0.6,
            ),
            replace(
                histograms,
                min_bytes=model_count * histograms.min_bytes,
                preferred_bytes=model_count * histograms.preferred_bytes,
            ),
            MemoryRequest(
                "rings",
                model_count * (thread_count + 3) * page_bytes,
                model_count * (4 * thread_count + 6) * page_bytes,
                max_fraction=0.25,
            ),
            MemoryRequest("pinned pages", 0, model_count * self._get_pinnable_bytes(total_bytes), priority=3),
        ]

    def _estimate_proposal_bytes(
        self, thread_count: int, page_bytes: int, *, has_sparse: bool
    ) -> tuple[int, int]:
        """Return the minimum and the preferred bytes for sketching and binning, which never overlap."""
        store = self.config.store
        context = self.config.context
        row_bytes = self.max_bins.layout.n_dense_groups * self.max_bins.layout.width
        entry_bytes = 8 if has_sparse else 0
        block_bytes = int(np.max(np.diff(store.row_starts) * row_bytes + store.block_entries * entry_bytes))
        read_bytes = estimate_block_read_bytes(store, self.feature_stats)
        binning_bytes = read_bytes + 2 * block_bytes
        binning_bytes += 4 * min(PAGE_BYTES, store.n_rows * row_bytes + 8 * store.n_entries)
        sketcher = Sketcher(store, self.feature_stats, self.max_bin, context.workers, lambda _: None)
        summary_sizes = sketcher.estimate_bytes_by_feature(thread_count) * count_sketch_copies(
            context.communicator
        )
        sketch_bytes = max(int(summary_sizes.max(initial=0)), 8 * MIB)
        min_bytes = max(binning_bytes + page_bytes, 3 * (read_bytes + sketch_bytes) // 2)
        preferred_bytes = max(
            (thread_count + 1) * binning_bytes, 3 * thread_count * read_bytes + int(summary_sizes.sum())
        )
        return min_bytes, preferred_bytes

    def create_split_finder(self, rows: TrainingRows, grants: Mapping[str, int]) -> SplitFinder:
        partition = self._open_partition(rows, grants)
        model_grants = {use: size // self._model_count for use, size in grants.items()}
        # Binning charges the vocabularies to its budget, and the request "bins" has paid for them.
        vocabulary_bytes = estimate_vocabulary_bytes(self.vocabularies.values())
        budget = Budget(grants["sketching and binning"] + vocabulary_bytes, 0, rows.workers.n_threads)
        self._proposers = [
            SketchProposer(self, rows, partition, model_index, budget, model_grants)
            for model_index in range(self._model_count)
        ]
        return GlobalFinder(rows, self.feature_ids, self._proposers)

    def close(self) -> None:
        for proposer in self._proposers:
            proposer.close()
        super().close()
