"""The `hist` method: for each level, one pass over the binned pages partitions rows and builds histograms."""

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.trees.constraints import FeatureSelector
from ooc_boost.trees.frontier import AppliedSplits, Frontier, SplitFinder
from ooc_boost.trees.hist.histograms import HistogramPlan
from ooc_boost.trees.hist.level_search import LevelSearcher
from ooc_boost.trees.hist.passes import BinnedPages, PageSource, PassPlan


class HistFinder(SplitFinder):
    """Searches histograms of all training rows."""

    def __init__(self, rows: TrainingRows, bins: BinMapper, pages: BinnedPages, plan: HistogramPlan) -> None:
        self.feature_ids = bins.ids
        self.bins = bins
        self._rows = rows
        self._searcher = LevelSearcher(bins, PageSource.from_training_rows(rows, bins.layout, pages), plan)

    def start_round(self, round_index: int, selector: FeatureSelector) -> None:
        """The last level's partition, the gradient update and the first root batch share one pass."""
        searcher = self._searcher
        searcher.select_features(selector.round_mask)

        def run_root_pass() -> None:
            plan = PassPlan(
                partitions=searcher.pop_pending_partitions(),
                updates_gradients=True,
                histograms=searcher.plan_first_root_batch(),
            )
            searcher.run_pass(plan, searcher.source)

        self._rows.start_round(round_index, run_root_pass)

    def find_best_splits(self, frontier: Frontier) -> tuple[Array, Array]:
        return self._searcher.find_best_splits(frontier)

    def apply_splits(self, applied: AppliedSplits) -> None:
        self._searcher.apply_splits(applied)

    def flush_pending_partitions(self) -> None:
        self._searcher.flush_pending_partitions()
