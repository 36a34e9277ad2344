"""The `hist` method: binned pages, built once and cached, and histograms over them."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from ooc_boost.binning.bundling import BinLayout
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.binned import BinningParams, deserialize_bin_mapper, open_binned_pages
from ooc_boost.pages.cache import PageSet
from ooc_boost.pages.read_plan import PageReader
from ooc_boost.runtime.memory import MemoryRequest
from ooc_boost.trees.builder import BuilderConfig, TreeBuilder, get_max_frontier_size
from ooc_boost.trees.frontier import SplitFinder
from ooc_boost.trees.hist.histograms import HistogramPlan
from ooc_boost.trees.hist.passes import BinnedPages
from ooc_boost.trees.hist.sampled import SampledFinder, estimate_sample_bytes
from ooc_boost.trees.hist.split_finder import HistFinder

_UNLIMITED_BYTES = 1 << 60
_SAMPLE_HEADROOM = 1.3  # a sample's planned size, relative to its expected size


def _plan_local_histograms(
    config: BuilderConfig, layout: BinLayout, memory: int, thread_count: int
) -> HistogramPlan:
    # The pool is planned for half of `max_nodes`, but under `max_leaves` the widest level can have children.
    params = replace(config.params, max_leaves=2 * config.params.max_leaves)
    max_nodes = get_max_frontier_size(params, config.trees_per_round, config.row_count)
    return HistogramPlan.from_memory_limit(memory, layout, max_nodes, thread_count, config.may_use_int64)


def plan_histograms(
    config: BuilderConfig, layout: BinLayout, memory: int, thread_count: int
) -> HistogramPlan:
    """Return a plan that fits in the `memory` of every rank, since ranks reduce histograms batch by batch."""
    plan = _plan_local_histograms(config, layout, memory, thread_count)
    communicator = config.context.communicator
    return replace(
        plan,
        n_work_cells=communicator.allreduce_min(plan.n_work_cells),
        pool_rows=communicator.allreduce_min(plan.pool_rows),
    )


def estimate_histogram_memory(config: BuilderConfig, layout: BinLayout, thread_count: int) -> MemoryRequest:
    """Return the request that ranges from the smallest histogram plan to one that holds a whole level."""
    min_bytes = _plan_local_histograms(config, layout, 0, thread_count).memory
    preferred_bytes = _plan_local_histograms(config, layout, _UNLIMITED_BYTES, thread_count).memory
    return MemoryRequest("histograms", min_bytes, preferred_bytes, priority=1, max_fraction=0.6)


class HistBuilder(TreeBuilder):
    search_bytes_per_feature = 24
    page_reader: PageReader

    @classmethod
    def build(cls, config: BuilderConfig) -> Self:
        """Sketch the features and bin the rows, unless the store has pages for the same parameters."""
        params = config.params
        binning = BinningParams(
            params.max_bin, params.max_categories, config.max_page_rows, config.initial_vocabularies
        )
        # On a cluster, --scratch names a local disk, which is faster to reach than the store's shards.
        in_shards = config.context.settings.resources.scratch is None
        pages, page_indices = open_binned_pages(
            config.create_page_builder(), binning, config.scratch, rebuild=config.rebuild, in_shards=in_shards
        )
        return cls(config, pages, page_indices)

    def __init__(self, config: BuilderConfig, pages: PageSet, page_indices: range) -> None:
        """`page_indices` are this rank's pages in `pages`."""
        self._bin_mapper = deserialize_bin_mapper(pages.metadata)
        self._shared_pages: BinnedPages | None = None
        self.page_reader = PageReader("", pages, page_indices, config.context, config.store.manifest.shards)
        self.page_row_offsets = pages.metadata["row_offsets"][page_indices.start : page_indices.stop + 1]
        self.feature_ids = self._bin_mapper.ids
        self.vocabularies = self._bin_mapper.vocabularies
        self.resident_bytes = self._bin_mapper.memory
        self._set_config(config)

    def _set_config(self, config: BuilderConfig) -> None:
        self._config = config
        self._is_sampled = config.params.subsample < 1 and config.params.sampling_method == "gradient_based"
        self.passes_per_round = 1 if self._is_sampled else config.typical_level_count

    def with_config(self, config: BuilderConfig, shared_pages: BinnedPages | None) -> Self:
        """Return a builder for `config` on the same bins and pages, which this builder continues to own.

        Its split finder reads `shared_pages`, if given, and opens no loader.
        """
        builder = copy.copy(self)
        builder._set_config(config)
        builder._shared_pages = shared_pages
        return builder

    def estimate_memory(self, thread_count: int) -> list[MemoryRequest]:
        config = self._config
        requests = [
            MemoryRequest("bins", self.feature_table_bytes),
            estimate_histogram_memory(config, self._bin_mapper.layout, thread_count),
            *self.page_reader.estimate_memory(thread_count, config.scale),
        ]
        if self._is_sampled:
            sizes = self._get_max_sample_sizes()
            buffer_bytes = thread_count * int(sizes.max(initial=0))
            fraction = (
                _SAMPLE_HEADROOM * config.params.subsample * config.trees_per_round / config.output_count
            )
            sampled_bytes = int(sizes.sum() * min(1.0, fraction) * config.scale)
            requests.append(MemoryRequest("sample", buffer_bytes, buffer_bytes + sampled_bytes, priority=1))
        return requests

    def create_split_finder(self, rows: TrainingRows, grants: Mapping[str, int]) -> SplitFinder:
        config = self._config
        plan = plan_histograms(config, self._bin_mapper.layout, grants["histograms"], rows.workers.n_threads)
        loader = self._shared_pages or self.page_reader.open(grants, rows.workers)
        if not self._is_sampled:
            return HistFinder(rows, self._bin_mapper, loader, plan)
        buffer_bytes = int(self._get_max_sample_sizes().max(initial=0))
        return SampledFinder(
            rows, self._bin_mapper, loader, plan, grants["sample"], buffer_bytes, config.scratch
        )

    def _get_max_sample_sizes(self) -> Array:
        """Return, for each page, the bytes of a sample that contains all of its rows."""
        return estimate_sample_bytes(
            np.array(self.page_reader.sizes),
            np.diff(self.page_row_offsets),
            self._config.trees_per_round,
            self._config.may_use_int64,
        )
