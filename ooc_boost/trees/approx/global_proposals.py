"""Global proposals: `hist` on pages that are binned again in each round, at hessian-weighted quantiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.trees.constraints import FeatureSelector
from ooc_boost.trees.frontier import AppliedSplits, Frontier, SplitFinder
from ooc_boost.trees.hist.histograms import HistogramPlan
from ooc_boost.trees.hist.level_search import LevelSearcher
from ooc_boost.trees.hist.passes import BinnedPages, PageSource
from ooc_boost.trees.split_gain import BestSplits


class Proposer(Protocol):
    """Provides one model's bins and binned pages in each round."""

    def propose(self, round_mask: Array | None, /) -> tuple[BinMapper, BinnedPages, HistogramPlan]:
        """Return bins for the current hessians and the features in `round_mask`.

        Invalidates earlier pages.
        """


class GlobalFinder(SplitFinder):
    """A model's outputs share its bins. Models do not, so that no model's trees depend on another model."""

    def __init__(self, rows: TrainingRows, feature_ids: Array, proposers: Sequence[Proposer]) -> None:
        self.feature_ids = feature_ids
        self._rows = rows
        self._proposers = proposers
        self._searchers: dict[int, LevelSearcher] = {}  # by model index

    def start_round(self, round_index: int, selector: FeatureSelector) -> None:
        self.flush_pending_partitions()
        self._rows.start_round(round_index)
        for model_index, proposer in enumerate(self._proposers):
            bins, pages, plan = proposer.propose(selector.round_mask)
            source = PageSource.from_training_rows(self._rows, bins.layout, pages)
            if model_index in self._searchers and self._searchers[model_index].plan == plan:
                self._searchers[model_index].replace_source(bins, source)
            else:
                self._searchers[model_index] = LevelSearcher(bins, source, plan)
            self._searchers[model_index].select_features(selector.round_mask)

    def find_best_splits(self, frontier: Frontier) -> tuple[Array, Array]:
        best = BestSplits.allocate(frontier.split_params, frontier.nodes, 1)
        splits, right_categories = best.get_worker_arrays(0)
        for model_index, searcher in self._searchers.items():
            in_model = frontier.nodes["tree"] // self._rows.n_outputs == model_index
            nodes = frontier.nodes.copy()
            nodes["is_splittable"] &= in_model
            if nodes["is_splittable"].any():
                model_splits, model_categories = searcher.find_best_splits(replace(frontier, nodes=nodes))
                splits[in_model] = model_splits[in_model]
                right_categories[in_model] = model_categories[in_model]
        return splits, right_categories

    def apply_splits(self, applied: AppliedSplits) -> None:
        for model_index, searcher in self._searchers.items():
            in_model = applied.nodes["tree"] // self._rows.n_outputs == model_index
            if in_model.any():
                searcher.apply_splits(applied.select_splits(in_model))

    def flush_pending_partitions(self) -> None:
        for searcher in self._searchers.values():
            searcher.flush_pending_partitions()
