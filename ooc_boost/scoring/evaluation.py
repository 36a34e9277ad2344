"""Evaluating a model's metrics on a stream of labelled rows, by segment and against a baseline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.metrics import Metric, parse_metric
from ooc_boost.model import Ensemble
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.scoring.evaluation_memory import EvaluationPlan, EvaluationSizes
from ooc_boost.scoring.feature_shares import FeatureCounter
from ooc_boost.scoring.labels import encode_labels
from ooc_boost.scoring.results import Evaluation as Evaluation
from ooc_boost.scoring.results import Segment
from ooc_boost.scoring.scheduler import BatchScheduler, InputBatch, Progress, Slice
from ooc_boost.scoring.scorer import Scorer
from ooc_boost.scoring.segment_keys import SegmentColumn
from ooc_boost.scoring.segment_rows import SegmentRows
from ooc_boost.scoring.segmentation import DEFAULT_MAX_SEGMENTS, choose_segments
from ooc_boost.scoring.shared_input import ModelInput
from ooc_boost.scoring.spool import KeyedMargins, Spool, regroup_into_chunks
from ooc_boost.scoring.spool_scores import SpoolEvaluator
from ooc_boost.sources.parts import RowError


def evaluate_batches[BatchType: InputBatch](
    model: Ensemble | Scorer,
    source_batches: Iterable[BatchType],
    metrics: Sequence[str | Metric] = (),
    *,
    workers: ThreadPool,
    memory: int,
    scratch: Path,
    progress: Progress | None = None,
    locate: Callable[[BatchType, int], str] | None = None,
    inputs: Sequence[ModelInput] = (),
    segment_column: SegmentColumn | None = None,
    max_segments: int = DEFAULT_MAX_SEGMENTS,
) -> Evaluation:
    """Compute `metrics`, or the objective's default metric, in one scan of `source_batches`.

    `memory` excludes the ensembles and the readers. `locate(batch, row)` formats the location of a row with
    an invalid label; without it, rows are numbered from the first batch. `inputs` converts the batches for
    `model` and then for any baseline; it is empty if the batches are matched to `model` already.
    """
    scorer = model if isinstance(model, Scorer) else Scorer(model)
    scorers = [scorer, *(model_input.scorer for model_input in inputs[1:])]
    chosen = [
        parse_metric(metric, scorer.params) if isinstance(metric, str) else metric
        for metric in metrics or [scorer.objective.default_metric]
    ]
    for metric in chosen:
        for item in scorers:
            metric.validate_task(item.objective.task, has_groups=True)
    needs_groups = any(metric.needs_groups for metric in chosen) or scorer.objective.task == "ranking"
    counter = FeatureCounter(scorer.ensemble, scorer.predictor.feature_ids, workers.n_threads)
    sizes = EvaluationSizes(scorer, chosen, inputs, segment_column is not None, workers.n_threads)
    plan = sizes.divide_memory(memory)

    def score(part: Slice[BatchType]) -> KeyedMargins | _LabelError:
        source_batch = part.batch
        batch = inputs[0].convert_batch(source_batch) if inputs else source_batch
        targets = batch.targets
        for metric in chosen:
            metric.validate_task(scorer.objective.task, targets.group is not None)
        try:
            label = encode_labels(targets, scorer.ensemble.classes, scorer.objective)
        except RowError as error:
            return _LabelError(
                error, partial(locate, part.source_batch, part.start + error.row) if locate else None
            )
        margin = scorer.predict_margins(batch)
        counter.add(batch.features)
        for baseline in inputs[1:]:
            margin = np.vstack(
                [margin, baseline.scorer.predict_margins(baseline.convert_batch(source_batch))]
            )
        keys = None if segment_column is None else segment_column.read_keys(source_batch, part.kept)
        return KeyedMargins(margin, label, targets.weight, targets.group if needs_groups else None, keys)

    scheduler = BatchScheduler(sizes.predictor, workers, plan.streaming_bytes, sizes.bytes_per_row)
    with (
        closing(Spool(plan.spool_bytes, scratch)) as spool,
        closing(scheduler.map(score, source_batches, progress)) as parts,
    ):
        for chunk in regroup_into_chunks(_raise_label_errors(parts), plan.chunk_rows):
            rows = replace(chunk, margin=chunk.margin[: scorer.ensemble.n_outputs])
            for metric in chosen:
                metric.validate_rows(rows)
            spool.append(chunk)
        if spool.n_rows == 0:
            raise InputError("The data has no rows to evaluate.")
        with ThreadPool(plan.n_scanners) as scanners:
            evaluator = SpoolEvaluator(scorers, chosen, bool(inputs), scanners, scratch)
            scores = evaluator.compute_scores(spool)
            segments = []
            if segment_column is not None:
                segments = list(_evaluate_segments(spool, segment_column, max_segments, evaluator, plan))
        return Evaluation(
            **vars(scores),
            by=None if segment_column is None else segment_column.name,
            segments=segments,
            features=counter.compute_shares(spool.n_rows),
        )


def _evaluate_segments(
    spool: Spool, column: SegmentColumn, max_segments: int, evaluator: SpoolEvaluator, plan: EvaluationPlan
) -> Iterator[Segment]:
    """Yield the segments that have rows. A query group is divided among the segments of its rows."""
    key_chunks = (np.asarray(spool[index].segment_keys) for index in range(len(spool)))
    segmentation = choose_segments(column, key_chunks, max_segments)
    with closing(SegmentRows(plan.sort_bytes, evaluator.scratch)) as segment_rows:
        segment_rows.sort_rows(spool, segmentation)
        for segment_index, (name, value) in enumerate(segmentation.labels):
            with closing(Spool(plan.spool_bytes, evaluator.scratch)) as segment_spool:
                for chunk in regroup_into_chunks(segment_rows.iter_parts(segment_index), plan.chunk_rows):
                    segment_spool.append(chunk)
                if segment_spool.n_rows:
                    yield Segment(**vars(evaluator.compute_scores(segment_spool)), name=name, value=value)


@dataclass(frozen=True)
class _LabelError:
    error: RowError
    locate: Callable[[], str] | None  # called only for the first error, since it may read a file again


def _raise_label_errors(parts: Iterable[KeyedMargins | _LabelError]) -> Iterable[KeyedMargins]:
    n_rows = 0
    for part in parts:
        if isinstance(part, _LabelError):
            raise InputError(
                part.error.format_at(part.locate() if part.locate else f"Row {n_rows + part.error.row + 1}")
            )
        n_rows += len(part.label)
        yield part
