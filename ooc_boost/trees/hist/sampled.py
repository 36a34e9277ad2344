"""`hist` with one pass over all rows in each round, which applies the last trees and copies a new sample."""

from pathlib import Path

import numpy as np

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.gradients.row_state import ROWS, PageState
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.intrinsics import with_columns
from ooc_boost.kernels.jit import Array, kernel, uint64
from ooc_boost.pipeline.page_file import Page
from ooc_boost.trees.constraints import FeatureSelector
from ooc_boost.trees.frontier import AppliedSplits, Frontier, SplitFinder
from ooc_boost.trees.hist.histograms import HistogramPlan
from ooc_boost.trees.hist.level_search import LevelSearcher
from ooc_boost.trees.hist.partitioning import PartitionTable
from ooc_boost.trees.hist.passes import BinnedPages, PageSource, PassPlan
from ooc_boost.trees.hist.row_sample import RowSample

_SAMPLE_GRADIENTS = "gradient"


@kernel
def _mark_sampled_rows(gradients: Array, is_sampled: Array) -> None:
    """Set `is_sampled` for the rows of `gradients`, [rows, 2], that are not zero."""
    gradients = with_columns(gradients, 2)
    for row in range(uint64(len(gradients))):
        is_sampled[row] |= (gradients[row, 0] | gradients[row, 1]) != 0


@kernel
def _gather_gradients(gradients: Array, rows: Array, out: Array) -> None:
    """Fill `out`, [sampled rows, 2], with `gradients[rows]`."""
    gradients = with_columns(gradients, 2)
    out = with_columns(out, 2)
    for index in range(uint64(len(out))):
        out[index, 0], out[index, 1] = gradients[rows[index], 0], gradients[rows[index], 1]


def estimate_sample_bytes(page_bytes: Array, n_rows: Array, n_trees: int, may_use_int64: bool) -> Array:
    """Return an upper bound on the size of each page's sample."""
    return np.asarray(page_bytes + n_rows * n_trees * (20 if may_use_int64 else 8) + 256)


class SampledFinder(SplitFinder):
    """Searches histograms of a RowSample."""

    def __init__(
        self,
        rows: TrainingRows,
        bins: BinMapper,
        pages: BinnedPages,
        plan: HistogramPlan,
        max_bytes: int,
        max_page_bytes: int,
        scratch_directory: Path,
    ) -> None:
        """The sample uses `max_bytes`, including a buffer of `max_page_bytes` for each worker."""
        self.feature_ids = bins.ids
        self.bins = bins
        self._rows = rows
        self._sample = RowSample(
            bins.layout,
            rows.state.page_row_offsets,
            rows.workers,
            scratch_directory,
            max_bytes=max_bytes,
            max_page_bytes=max_page_bytes,
            buffer_count=rows.workers.n_threads,
        )
        self._full_source = PageSource.from_training_rows(rows, bins.layout, pages)
        sample_source = PageSource(
            rows,
            bins.layout,
            pages=self._sample,
            states=self._sample,
            skip_zeros=len(rows.model_specs) > 1,  # The sample is the union of the models' samples.
            sample_gradient_field=_SAMPLE_GRADIENTS,
        )
        self._searcher = LevelSearcher(bins, sample_source, plan)
        self._pending_levels: list[list[PartitionTable]] = []  # not yet applied to the full source

    def start_round(self, round_index: int, selector: FeatureSelector) -> None:
        self._searcher.select_features(selector.round_mask)
        self._searcher.pop_pending_partitions()  # They apply to the previous sample.
        self._rows.start_round(round_index, self._run_sampling_pass)

    def _run_sampling_pass(self) -> None:
        plan = PassPlan(self._pending_levels, updates_gradients=True, copy_sample=self._copy_page)
        rows = self._rows
        gradient_field = np.int64 if rows.quantizer.use_int64 else np.int16, (rows.n_trees, ROWS, 2)
        self._searcher.source.pinned_table = None
        self._sample.clear({_SAMPLE_GRADIENTS: gradient_field, "node": rows.state.fields["node"]})
        self._searcher.run_pass(plan, self._full_source)
        self._sample.commit()
        self._pending_levels = []

    def _copy_page(self, worker: int, page_index: int, page: Page, state: PageState) -> None:
        """Stage the rows of a page that have a nonzero gradient in any tree, all at the root."""
        rows = self._rows
        is_sampled = np.zeros(len(state["label"]), np.bool_)
        for tree in range(rows.n_trees):
            _mark_sampled_rows(rows.get_quantized_gradients(worker, page_index, state, tree), is_sampled)

        def fill_state(sample_state: PageState, row_indices: Array) -> list[str]:
            sample_state["node"][:] = 0
            for tree in range(rows.n_trees):
                gradients = rows.get_quantized_gradients(worker, page_index, state, tree)
                _gather_gradients(gradients, row_indices, sample_state[_SAMPLE_GRADIENTS][tree])
            return list(sample_state)

        self._sample.stage_page(worker, page_index, page, is_sampled, fill_state)

    def find_best_splits(self, frontier: Frontier) -> tuple[Array, Array]:
        return self._searcher.find_best_splits(frontier)

    def apply_splits(self, applied: AppliedSplits) -> None:
        self._pending_levels.append(self._searcher.apply_splits(applied))

    def flush_pending_partitions(self) -> None:
        if self._pending_levels:
            self._searcher.run_pass(PassPlan(self._pending_levels), self._full_source)
            self._pending_levels = []

    def close(self) -> None:
        self._sample.close()
