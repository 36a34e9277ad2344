"""Opening data for SHAP values, within the memory limit."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ooc_boost.api.scoring_model import ScoringModel
lazy from ooc_boost.api.model_loading import MIN_SCORING_BYTES
lazy from ooc_boost.explanation.explainer import Explainer, estimate_explainer_bytes
lazy from ooc_boost.explanation.scan import BatchScan
lazy from ooc_boost.model import Ensemble, Tree
lazy from ooc_boost.model.selection import renumber_features
lazy from ooc_boost.model.sizes import TreeCounts, require_model_memory
lazy from ooc_boost.runtime.context import ExecutionContext
lazy from ooc_boost.scoring.scheduler import BatchScheduler
lazy from ooc_boost.scoring.scorer import Scorer
lazy from ooc_boost.sources import Source, SourceBatch

_PURPOSE = "explain this model on this data"


@dataclass(frozen=True)
class ModelTrees:
    """The trees of a model, which `trees` may read from a file one at a time."""

    ensemble: Ensemble
    trees: Iterable[Tree]
    counts: TreeCounts
    reading_bytes: int = 0


class ExplainableModel(ScoringModel):
    """A model whose SHAP values can be computed for a stream of rows."""

    ensemble: Ensemble  # unless `_open_trees` is overridden

    @contextmanager
    def _open_trees(self, context: ExecutionContext) -> Iterator[ModelTrees]:
        yield ModelTrees(self.ensemble, self.ensemble.trees, TreeCounts.from_trees(self.ensemble.trees))

    @cached_property
    def _explainers(self) -> dict[Scorer, Explainer]:
        return {}

    def _open_explained_data(
        self, data: Any, context: ExecutionContext, keep: Sequence[str] = ()
    ) -> tuple[Explainer, Source]:
        scorer, source = self._open_data(data, context, with_targets=False, keep=keep)
        if scorer not in self._explainers:
            with self._open_trees(context) as model:
                size = estimate_explainer_bytes(model.counts, model.ensemble) + scorer.predictor.memory
                size += max(model.reading_bytes, source.min_memory) + MIN_SCORING_BYTES
                require_model_memory(context.budget, size, _PURPOSE, scorer.predictor.memory)
                trees = model.trees
                if scorer.ensemble.n_features != model.ensemble.n_features:
                    trees = renumber_features(trees, model.ensemble.selected_features or ())
                self._explainers[scorer] = Explainer(scorer, trees)
            context.budget.release()
        return self._explainers[scorer], source

    def _read_explained_batches(
        self,
        explainer: Explainer,
        source: Source,
        context: ExecutionContext,
        row_bytes: int,
        other_bytes: int = 0,
    ) -> tuple[Generator[SourceBatch], int]:
        """Like `_read_batches`. The returned memory includes the explainer's, but not `other_bytes`.

        `row_bytes` is the size of the results for one row.
        """
        min_bytes = BatchScheduler.estimate_min_memory(explainer.workload, row_bytes)
        reduced = replace(context, budget=context.budget.subtract(min_bytes + other_bytes))
        batches, memory = self._read_batches(explainer.scorer, source, reduced)
        return batches, memory + min_bytes

    @contextmanager
    def _open_scan(
        self,
        explainer: Explainer,
        source: Source,
        context: ExecutionContext,
        row_bytes: int,
        other_bytes: int = 0,
    ) -> Iterator[BatchScan]:
        """Yield a scan of `source` for results of `row_bytes` for each row."""
        batches, memory = self._read_explained_batches(explainer, source, context, row_bytes, other_bytes)
        memory -= explainer.scorer.predictor.memory
        with (
            closing(batches),
            context.reporter.track_progress("Explaining", source.total_bytes, "byte") as advance,
        ):
            yield BatchScan(
                BatchScheduler(explainer.workload, context.workers, memory, row_bytes), batches, advance
            )
