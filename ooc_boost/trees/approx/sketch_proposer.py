"""Proposing the cuts of a tree from sketches that its hessians weight, and binning the rows by them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.binning.bundling import build_layout
from ooc_boost.binning.distributed_sketcher import DistributedSketcher, RankRows
from ooc_boost.binning.sketcher import estimate_block_read_bytes
from ooc_boost.gradients.updater import FLOAT_GRADIENTS, TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.builder import PageBuilder
from ooc_boost.pages.cache import PageWriter, create_temporary_pages
from ooc_boost.pages.read_plan import PageReader
from ooc_boost.params import values
from ooc_boost.pipeline.page_loader import PageLoader
from ooc_boost.runtime.memory import Budget
from ooc_boost.runtime.progress import Reporter
from ooc_boost.store.derived import PageMetadata
from ooc_boost.store.sorting import CATEGORY
from ooc_boost.trees.hist.builder import plan_histograms
from ooc_boost.trees.hist.histograms import HistogramPlan

if TYPE_CHECKING:
    from ooc_boost.trees.approx.builder import GlobalApproxBuilder


class _Proposal(NamedTuple):
    bin_mapper: BinMapper
    reader: PageReader
    loader: PageLoader


class SketchProposer:
    """Proposes one model's cuts. Its pages are scratch files, which are reused while the cuts are equal."""

    def __init__(
        self,
        builder: GlobalApproxBuilder,
        rows: TrainingRows,
        partition: RankRows,
        model_index: int,
        budget: Budget,
        grants: Mapping[str, int],
    ) -> None:
        self._builder = builder
        self._rows = rows
        self._partition = partition
        self._grants = grants
        self._tree_slice = slice(model_index * rows.n_outputs, (model_index + 1) * rows.n_outputs)
        self._page_builder = PageBuilder(partition.store, rows.workers, budget, Reporter(quiet=True))
        self._proposal: _Proposal | None = None
        self._other_pass_count = 0  # over blocks, and over the pages of earlier proposals

    @property
    def pass_count(self) -> int:
        return self._other_pass_count + (self._proposal.loader.n_passes if self._proposal else 0)

    def propose(self, in_use: Array | None) -> tuple[BinMapper, PageLoader, HistogramPlan]:
        """Sketch the features in `in_use`, or all, by the current hessians, and bin the rows."""
        thread_pool = self._rows.workers
        bin_mapper = self._sketch_features(in_use)
        if self._proposal is None or not _has_same_bins(bin_mapper, self._proposal.bin_mapper):
            self.close()
            reader = self._write_pages(bin_mapper)
            self._proposal = _Proposal(bin_mapper, reader, reader.open(self._grants, thread_pool))
        plan = plan_histograms(
            self._builder.config, bin_mapper.layout, self._grants["histograms"], thread_pool.n_threads
        )
        return self._proposal.bin_mapper, self._proposal.loader, plan

    def _get_hessians(self, page_index: int, row_slice: slice) -> Array:
        hessians = self._rows.state.read_field(page_index, FLOAT_GRADIENTS)[1, self._tree_slice, row_slice]
        return np.asarray(np.maximum(hessians, 0).sum(axis=0))

    def _sketch_features(self, in_use: Array | None) -> BinMapper:
        builder = self._builder
        store = self._partition.store
        stats = builder.feature_stats
        category_counts = builder.categories.n_bins
        if in_use is not None:
            # Unselected features become categorical with no bins, so they are neither sketched nor paged.
            stats = replace(stats, kinds=np.where(in_use, stats.kinds, CATEGORY))
            category_counts = category_counts * in_use
            store.selected_ids = stats.ids[in_use]
        get_weights = self._partition.make_block_lookup(self._get_hessians, np.float32)
        sketcher = DistributedSketcher(
            store, stats, builder.max_bin, self._rows.workers, get_weights, self._partition
        )
        cuts = sketcher.compute_cuts(store.n_rows, self._page_builder.budget, self._page_builder.reporter)
        self._other_pass_count += 1
        bin_counts = np.diff(cuts.starts) + category_counts
        layout = build_layout(bin_counts, stats.n_entries, store.n_rows, builder.max_bins.feature_conflicts)
        return BinMapper(stats.ids, cuts, builder.vocabularies, layout)

    def _write_pages(self, bin_mapper: BinMapper) -> PageReader:
        builder = self._builder
        store = self._partition.store
        row_offsets = builder.page_row_offsets
        layout = bin_mapper.layout
        # Pinned pages are read only once, so compressing them would cost more than it saves.
        dense_bytes = (row_offsets[-1] - row_offsets[0]) * layout.n_dense_groups * layout.width
        codec = values.parse_codec(
            "none" if self._grants["pinned pages"] >= dense_bytes else store.manifest.codec
        )

        def write_pages(writer: PageWriter) -> PageMetadata:
            read_bytes = estimate_block_read_bytes(store, builder.feature_stats)
            self._page_builder.write(bin_mapper, row_offsets, codec, read_bytes, writer)
            return {}

        self._other_pass_count += 1
        pages = create_temporary_pages(builder.config.scratch, write_pages)
        reader = PageReader("", pages, range(len(row_offsets) - 1), builder.config.context)
        builder.scratch_times.streamed_bytes = 0
        reader.times = [builder.scratch_times]
        return reader

    def close(self) -> None:
        if (proposal := self._proposal) is not None:
            self._other_pass_count = self.pass_count
            self._proposal = None
            proposal.reader.close()


def _has_same_bins(first: BinMapper, second: BinMapper) -> bool:
    has_same_cuts = np.array_equal(first.cuts.values, second.cuts.values)
    return has_same_cuts and np.array_equal(first.layout.features, second.layout.features)
