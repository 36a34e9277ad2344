"""`hist` on a sample that serves several rounds."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ooc_boost.gradients.row_state import ROWS, Fields, compute_page_state_sizes
from ooc_boost.gradients.sample_weights import WeightSampler
from ooc_boost.gradients.updater import SAMPLE_WEIGHT, TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.cache import PageSet
from ooc_boost.runtime.memory import MIB, MemoryRequest
from ooc_boost.trees.builder import BuilderConfig
from ooc_boost.trees.frontier import SplitFinder
from ooc_boost.trees.hist.builder import HistBuilder, plan_histograms
from ooc_boost.trees.hist.resampler import RefreshSchedule, Resampler
from ooc_boost.trees.hist.row_sample import RowSample
from ooc_boost.trees.hist.split_finder import HistFinder

_SAMPLE_HEADROOM = 1.1  # a sample's planned size, relative to its expected size
_FOLD_UNION_FACTOR = 1.5  # the size of the union of several models' samples, relative to one
_THREAD_BYTES = 3 * MIB  # the stack and allocator arena of a background thread
_TABLE_BYTES_PER_NODE = 48  # of a BinnedTree, without its bitsets


class ResampledHistBuilder(HistBuilder):
    """Trees grow on the rows of `create_resampler`, which are the argument of `create_split_finder`."""

    def __init__(self, config: BuilderConfig, pages: PageSet, page_indices: range) -> None:
        super().__init__(config, pages, page_indices)
        self._is_sampled = False  # in every round
        self._model_count = config.trees_per_round // config.output_count
        self.passes_per_round = 1 if self._model_count > 1 else 1 / config.params.resample_interval

    def _get_sample_fields(self, training_fields: Fields) -> Fields:
        return {**training_fields, SAMPLE_WEIGHT: (np.float32, (self._model_count, ROWS))}

    def _get_full_page_sizes(self, training_fields: Fields) -> Array:
        """Return, for each page, the bytes of a sample that contains all of its rows."""
        state_sizes = compute_page_state_sizes(
            self._get_sample_fields(training_fields), self.page_row_offsets
        )
        return np.array(self.page_reader.sizes, np.int64) + np.array(state_sizes, np.int64)

    def estimate_sample_memory(self, training_fields: Fields, thread_count: int) -> list[MemoryRequest]:
        """Return the requests for the sample, and for the background threads that draw it."""
        config = self._config
        params = config.params
        sizes = self._get_full_page_sizes(training_fields)
        buffer_bytes = 2 * thread_count * int(sizes.max(initial=0))
        holdout_fraction = params.valid_fraction or 0
        fraction = params.subsample * (_FOLD_UNION_FACTOR if self._model_count > 1 else 1)
        fraction = min(1, holdout_fraction + (1 - holdout_fraction) * fraction)
        # The pages that a round draws coexist with those that they replace.
        fraction *= _SAMPLE_HEADROOM * (1 + 1 / params.resample_interval)
        sample_bytes = int(sizes.sum() * fraction * config.scale) + int(sizes.max(initial=0))
        page_rows = int(np.diff(self.page_row_offsets).max(initial=0))
        draw_bytes = page_rows * (WeightSampler.BYTES_PER_ROW + 8 * self._model_count + 24)
        return [
            MemoryRequest("sample", buffer_bytes, buffer_bytes + sample_bytes, priority=1),
            MemoryRequest("sampling", thread_count * (_THREAD_BYTES + draw_bytes)),
        ]

    def estimate_recent_tree_bytes(self, nodes_per_round: int) -> int:
        """Return the maximum of `Resampler.tree_bytes`."""
        layout = self._bin_mapper.layout
        max_codes = max(layout.bundles["n_codes"].max(initial=0), layout.features["n_bins"].max(initial=0))
        node_bytes = _TABLE_BYTES_PER_NODE + int(max_codes) // 16
        return (self._config.params.resample_interval + 2) * nodes_per_round * node_bytes

    def create_resampler(
        self, rows: TrainingRows, training_fields: Fields, grants: Mapping[str, int], rounds: range
    ) -> tuple[Resampler, TrainingRows]:
        """Return the resampler of `rows` for the run's `rounds`, and its sample's rows. A collective."""
        config = self._config
        params = config.params
        sample = RowSample(
            self._bin_mapper.layout,
            self.page_row_offsets,
            rows.workers,
            config.scratch,
            max_bytes=grants["sample"],
            max_page_bytes=int(self._get_full_page_sizes(training_fields).max(initial=0)),
            buffer_count=2 * rows.workers.n_threads,
        )
        sample.clear(self._get_sample_fields(training_fields))
        sample_rows = rows.create_sample_rows(sample, replace(params, subsample=1.0))
        first_page = sum(rows.communicator.allgather_int(sample.n_pages)[: rows.communicator.rank])
        pages = range(first_page, first_page + sample.n_pages)
        schedule = RefreshSchedule(params.resample_interval, rounds, pages)
        resampler = Resampler(
            rows, sample, self._bin_mapper, self.page_reader, grants, WeightSampler(params), schedule
        )
        return resampler, sample_rows

    def create_split_finder(self, rows: TrainingRows, grants: Mapping[str, int]) -> SplitFinder:
        assert isinstance(rows.state, RowSample)
        plan = plan_histograms(
            self._config, self._bin_mapper.layout, grants["histograms"], rows.workers.n_threads
        )
        return HistFinder(rows, self._bin_mapper, rows.state, plan)
