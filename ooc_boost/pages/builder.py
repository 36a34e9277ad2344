"""The steps from a store's blocks to binned pages: choosing the features' bins, and writing the pages."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from ooc_boost.binning.bin_mapper import (
    SPARSE_ENTRY_BYTES,
    BinMapper,
    BinnedBlock,
    BlockSlice,
    bin_block,
    encode_page,
    group_by_page,
)
from ooc_boost.binning.bundling import (
    BinLayout,
    build_layout,
    estimate_conflict_scan_bytes,
    estimate_layout_bytes,
    find_conflicts,
)
from ooc_boost.binning.categories import find_frequent_categories, find_frequent_categories_across_ranks
from ooc_boost.binning.distributed_sketcher import DistributedSketcher
from ooc_boost.binning.feature_stats import FeatureStats, compute_feature_stats
from ooc_boost.data.batch import Strings
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.cache import (
    PageWriter,
)
from ooc_boost.pages.row_offsets import (
    PAGE_BYTES,
    compute_page_row_offsets,
)
from ooc_boost.params import values
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.memory import MIB, Budget
from ooc_boost.runtime.progress import Reporter
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.block import Block
from ooc_boost.store.rank_partition import BlockRange, RankPartition, get_local_range
from ooc_boost.store.reader import BlockSource

_MIN_CATEGORY_THREAD_BYTES = 32 * MIB
_OPTIMISTIC_COMPRESSION_RATIO = 0.1  # for the check of free disk space before any page is written


@dataclass(frozen=True)
class CategoryBins:
    vocabularies: dict[int, Vocabulary]  # by feature id
    n_bins: Array  # int32[features]; 0 for numeric features


def estimate_binning_bytes(store: BlockSource, layout: BinLayout) -> int:
    """Return the memory of each task of `PageBuilder.write`, excluding `estimate_block_read_bytes`."""
    row_bytes = layout.dense_row_bytes
    entry_bytes = SPARSE_ENTRY_BYTES if layout.has_sparse_groups else 0
    block_bytes = int(np.max(np.diff(store.row_starts) * row_bytes + store.block_entries * entry_bytes))
    page_bytes = min(PAGE_BYTES, store.n_rows * row_bytes + store.n_entries * entry_bytes)
    return 2 * block_bytes + 4 * page_bytes


def estimate_entry_bytes(store: BlockSource, n_entries: Array, layout: BinLayout) -> float:
    """Return the mean page bytes of an entry of `store`, whose features have `n_entries`."""
    n_sparse = int(n_entries[layout.features["group"] >= layout.n_dense_groups].sum())
    # A sparse entry counts for more than its 4 bytes in a page, since building the page takes more.
    return SPARSE_ENTRY_BYTES * n_sparse / max(store.n_entries, 1)


@dataclass(frozen=True)
class PageBuilder:
    """The steps from a store's blocks to binned pages.

    Those that read blocks are collectives, except `write`.
    """

    store: BlockSource
    workers: ThreadPool
    budget: Budget
    reporter: Reporter = field(default_factory=lambda: Reporter(quiet=True))
    scale: float = 1.0  # for a dry run: the size of the full data relative to `store`
    communicator: Communicator = field(default_factory=Communicator)

    @property
    def _local_blocks(self) -> range:
        return get_local_range(self.store, self.communicator, self.store.n_blocks)

    @property
    def _local_source(self) -> BlockSource:
        return BlockRange(self.store, self._local_blocks)

    def compute_feature_stats(self) -> FeatureStats:
        return compute_feature_stats(self._local_source, self.workers, self.budget, self.communicator)

    def count_categories(
        self, feature_stats: FeatureStats, max_categories: int, base_vocabularies: dict[int, Vocabulary]
    ) -> CategoryBins:
        """Return the vocabulary and bin count of each categorical feature.

        `base_vocabularies` are those of a model that training continues, and are used unchanged.
        """
        free_bytes = self.budget.subtract(feature_stats.memory).free_bytes
        n_threads = max(1, min(self.workers.n_threads, free_bytes // _MIN_CATEGORY_THREAD_BYTES))
        thread_bytes = min(free_bytes // n_threads, get_thresholds().category_count_bytes)

        indices = np.flatnonzero(feature_stats.categorical)
        # The largest features start first, to balance the load of the threads.
        by_size = indices[np.argsort(-feature_stats.n_runs[indices], kind="stable")]
        new_ids = [id_ for id_ in feature_stats.ids[by_size].tolist() if id_ not in base_vocabularies]

        def count_feature(feature_id: int) -> tuple[Strings, int]:
            return find_frequent_categories(
                self.store, feature_id, max_categories, thread_bytes, self.workers
            )

        if self.communicator.size == 1:
            results = list(self.workers.map(count_feature, new_ids, n_threads))
        else:
            workers = self.workers.limit_threads(n_threads)
            results = find_frequent_categories_across_ranks(
                self._local_source, new_ids, max_categories, thread_bytes, workers, self.communicator
            )

        # One more bin holds all categories that are not in the vocabulary.
        vocabularies = dict(base_vocabularies)
        bin_counts = {id_: len(vocabulary) + 1 for id_, vocabulary in base_vocabularies.items()}
        for feature_id, (names, n_distinct) in zip(new_ids, results, strict=True):
            vocabularies[feature_id] = Vocabulary(names)
            bin_counts[feature_id] = min(len(names) + 1, n_distinct)
        ids = feature_stats.ids[indices].tolist()
        n_bins = np.zeros(len(feature_stats.ids), np.int32)
        n_bins[indices] = [bin_counts[id_] for id_ in ids]
        return CategoryBins({id_: vocabularies[id_] for id_ in ids}, n_bins)

    def find_feature_conflicts(self, feature_stats: FeatureStats) -> Array:
        """Return `find_conflicts` over the blocks of all ranks."""
        free_bytes = self.budget.subtract(feature_stats.memory).free_bytes
        thread_bytes = estimate_conflict_scan_bytes(self.store, feature_stats)
        n_threads = max(1, min(self.workers.n_threads, free_bytes // thread_bytes))
        conflicts = find_conflicts(self._local_source, feature_stats, self.workers, n_threads)
        self.communicator.allreduce_max(conflicts)
        return conflicts

    def build_bin_mapper(
        self, feature_stats: FeatureStats, categories: CategoryBins, conflicts: Array, max_bin: int
    ) -> BinMapper:
        """Sketch the numeric features with the row weights of the store, and lay out all bins."""
        store = self.store
        input_bytes = feature_stats.memory + conflicts.nbytes + categories.n_bins.nbytes
        budget = self.budget.subtract(input_bytes).with_measured_usage(input_bytes)

        def read_weights(block: Block) -> Array | None:
            return block.read_targets().weight if store.manifest.labels.weighted else None

        partition = RankPartition(self._local_blocks, self.communicator)
        sketcher = DistributedSketcher(store, feature_stats, max_bin, self.workers, read_weights, partition)
        cuts = sketcher.compute_cuts(store.n_rows, budget, self.reporter)
        budget.require(
            cuts.memory + estimate_layout_bytes(len(feature_stats.ids)), "hold the bins of this data"
        )
        budget.release()
        n_bins = np.diff(cuts.starts) + categories.n_bins
        layout = build_layout(n_bins, feature_stats.n_entries, store.n_rows, conflicts)
        return BinMapper(feature_stats.ids, cuts, categories.vocabularies, layout)

    def compute_row_offsets(self, feature_stats: FeatureStats, layout: BinLayout, page_rows: int) -> Array:
        """Return int64[pages + 1]: the first row of each page, for pages of at most `page_rows` rows."""
        entry_bytes = estimate_entry_bytes(self.store, feature_stats.n_entries, layout)
        return compute_page_row_offsets(
            self.store, layout.dense_row_bytes, entry_bytes, page_rows, self.scale
        )

    def get_local_pages(self, page_row_offsets: Array) -> range:
        """Return the indices of this rank's pages."""
        return get_local_range(self.store, self.communicator, len(page_row_offsets) - 1)

    def get_local_row_offsets(self, page_row_offsets: Array) -> Array:
        """Return the slice of `page_row_offsets` that bounds this rank's pages."""
        pages = self.get_local_pages(page_row_offsets)
        return page_row_offsets[pages.start : pages.stop + 1]

    def write(
        self,
        bin_mapper: BinMapper,
        page_row_offsets: Array,
        codec: values.Codec,
        block_read_bytes: int,
        writer: PageWriter,
    ) -> None:
        """Bin the pages that `writer` lacks. `block_read_bytes` is `estimate_block_read_bytes`."""
        n_pages = len(page_row_offsets) - 1
        if n_pages == 0:
            return
        store = self.store
        layout = bin_mapper.layout
        task_bytes = block_read_bytes + estimate_binning_bytes(store, layout)
        budget = self.budget.subtract(bin_mapper.memory)
        budget.require(task_bytes, "bin this data")
        max_in_flight = min(self.workers.n_threads + 1, budget.free_bytes // task_bytes)
        page_ranges = writer.list_missing_pages(n_pages)
        range_offsets = [page_row_offsets[pages.start : pages.stop + 1].tolist() for pages in page_ranges]
        dense_bytes = sum(offsets[-1] - offsets[0] for offsets in range_offsets) * layout.dense_row_bytes
        compression_ratio = 1 if codec.name == "none" else _OPTIMISTIC_COMPRESSION_RATIO
        writer.reserve_pages(n_pages, dense_bytes * compression_ratio)
        block_ranges = [store.find_blocks(offsets[0], offsets[-1]) for offsets in range_offsets]

        def read_and_bin(block_index: int) -> BinnedBlock:
            return bin_block(store.get_block(block_index), bin_mapper)

        def write_page(task: tuple[int, list[BlockSlice]]) -> None:
            page_index, slices = task
            writer.add(page_index, encode_page(slices, layout, codec))

        with (
            closing(self.workers.map(read_and_bin, chain(*block_ranges), max_in_flight)) as blocks,
            self.reporter.track_progress("Binning", sum(map(len, page_ranges)), "page") as advance,
        ):
            page_slices = chain.from_iterable(
                group_by_page(blocks, int(store.row_starts[block_range[0]]), offsets)
                for block_range, offsets in zip(block_ranges, range_offsets, strict=True)
            )
            tasks = zip(chain(*page_ranges), page_slices, strict=True)
            for n_done, _ in enumerate(self.workers.map(write_page, tasks, max_in_flight), start=1):
                advance(n_done)
