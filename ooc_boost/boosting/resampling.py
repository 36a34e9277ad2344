"""The rounds of a run whose trees grow on a reused sample."""

from collections.abc import Mapping, Sequence

from ooc_boost.boosting.folds import create_fold_mask
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.model import Ensemble, Tree
from ooc_boost.trees.grower import Grower
from ooc_boost.trees.hist.resampled_builder import ResampledHistBuilder
from ooc_boost.trees.hist.resampler import get_oldest_draw_round


def count_recent_rounds(spec: TrainingSpec, model: Ensemble) -> int:
    """Return how many of the last rounds of `model` the resampler adds to the margins itself.

    A resumed run needs the margins that each page had at its last draw.
    """
    if (interval := spec.params.resample_interval) == 1:
        return 0
    return model.n_rounds - get_oldest_draw_round(interval, spec.initial_round_count, model.n_rounds)


class Resampling:
    """Keeps the sample current, and the margins of the holdout rows.

    One model's holdout rows stay in the sample, with no weight. In cross-validation every row is held out by
    some model, so each round ends with a pass over all pages.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        builder: ResampledHistBuilder,
        rows: TrainingRows,
        grants: Mapping[str, int],
        models: Sequence[Ensemble],
    ) -> None:
        """The margins of `rows` are those of `models` without their `count_recent_rounds`."""
        rounds = range(spec.initial_round_count, spec.final_round_count)
        self._resampler, self.sample_rows = builder.create_resampler(
            rows, spec.training_fields, grants, rounds
        )
        self._scores_all_rows = len(spec.holdout_folds) > 1
        if len(spec.holdout_folds) == 1:
            self._resampler.scored_folds = create_fold_mask(spec.holdout_folds[0])
        self.scored_rows = rows  # Their holdout rows have the margins of all finished rounds.
        self._is_drawn = False
        self._unfinished_round: int | None = None
        round_count = models[0].n_rounds
        tree_count = spec.trees_per_round // spec.model_count
        for round_index in range(round_count - count_recent_rounds(spec, models[0]), round_count):
            start = len(models[0].trees) - (round_count - round_index) * tree_count
            trees = [tree for model in models for tree in model.trees[start : start + tree_count]]
            self._resampler.record_trees(round_index, trees)

    @property
    def tree_bytes(self) -> int:
        return self._resampler.tree_bytes

    def grow(self, grower: Grower, round_index: int) -> list[Tree]:
        """Return the round's trees, grown by `grower` on `sample_rows` while the next rows are drawn."""
        resampler = self._resampler
        self.finish_round()
        if not self._is_drawn:
            resampler.draw_all_pages(round_index)
            self._is_drawn = True
        if not self._scores_all_rows:
            self.scored_rows = self.sample_rows
            resampler.start_refresh(round_index)
        trees = grower.grow(round_index)
        grower.finder.flush_pending_partitions()
        self.sample_rows.update_margins()
        resampler.record_trees(round_index, trees)
        if self._scores_all_rows:
            resampler.refresh_with_full_pass(round_index)
        self._unfinished_round = round_index
        return trees

    def finish_round(self) -> None:
        """Wait for the rows that the last `grow` started to draw."""
        if self._unfinished_round is not None:
            self._resampler.finish_refresh(self._unfinished_round)
            self._unfinished_round = None

    def close(self) -> None:
        self._resampler.close()
