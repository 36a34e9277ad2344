"""Computing the scores of spooled rows, whose margins are those of a model and then of any baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.metrics import Metric, evaluate_metrics
from ooc_boost.model.ensemble import format_label
from ooc_boost.objectives.base import sum_weighted
from ooc_boost.runtime.scan import BatchCallback, Scan
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.scoring.results import Mean, Scores
from ooc_boost.scoring.scorer import Scorer
from ooc_boost.scoring.spool import Spool


@dataclass(frozen=True)
class SpoolEvaluator:
    scorers: Sequence[Scorer]  # the model, then any baseline
    metrics: Sequence[Metric]
    computes_means: bool
    scanners: ThreadPool
    scratch: Path

    def compute_scores(self, spool: Spool) -> Scores:
        scans = [self._create_scan(spool, model_index) for model_index in range(len(self.scorers))]
        pairs = list(zip(self.scorers, scans, strict=True))
        metrics, *baseline_metrics = (
            evaluate_metrics(self.metrics, scan, scorer.objective.transform, self.scratch)
            for scorer, scan in pairs
        )
        if not self.computes_means:
            return Scores(metrics, spool.n_rows)
        (actual, predicted), *baseline_means = (_compute_means(scorer, scan) for scorer, scan in pairs)
        if not baseline_means:
            return Scores(metrics, spool.n_rows, actual, predicted)
        return Scores(metrics, spool.n_rows, actual, predicted, baseline_metrics[0], baseline_means[0][1])

    def _create_scan(self, spool: Spool, model_index: int) -> Scan:
        output_count = self.scorers[0].ensemble.n_outputs
        outputs = slice(model_index * output_count, (model_index + 1) * output_count)

        def for_each_batch(callback: BatchCallback) -> None:
            def visit_chunk(worker: int, chunk_index: int) -> None:
                rows = spool[chunk_index]
                callback(
                    worker, MarginBatch(rows.margin[outputs], rows.label, rows.weight, rows.group_starts)
                )

            self.scanners.parallel_for(visit_chunk, len(spool))

        return Scan(for_each_batch, self.scanners.n_threads)


def _compute_means(scorer: Scorer, scan: Scan) -> tuple[Mean, Mean]:
    """Return the weighted means of the labels and of the predictions, which are NaN if all weights are 0."""
    output_count = scorer.ensemble.n_outputs
    is_multiclass = scorer.objective.task == "multiclass"

    def compute_terms(rows: MarginBatch) -> list[float]:
        weight = rows.weight
        terms = [len(rows.label) if weight is None else weight.sum(dtype=float)]
        terms += [sum_weighted(values, weight) for values in scorer.objective.transform(rows.margin)]
        if is_multiclass:
            return [*terms, *np.bincount(rows.label.astype(np.intp), weight, output_count)]
        return [*terms, sum_weighted(rows.label, weight)]

    total_weight, *sums = scan.sum_terms(
        1 + output_count + (output_count if is_multiclass else 1), compute_terms
    )
    means = [total / total_weight if total_weight else float("nan") for total in sums]
    predicted, actual = means[:output_count], means[output_count:]
    if output_count == 1:
        return actual[0], predicted[0]
    if not is_multiclass:
        levels = (f"{level:g}" for level in scorer.params.quantile_levels)
        return actual[0], dict(zip(levels, predicted, strict=True))
    names = list(map(format_label, scorer.classes or ()))
    return dict(zip(names, actual, strict=True)), dict(zip(names, predicted, strict=True))
