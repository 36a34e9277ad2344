"""The methods of a model that compute metrics."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from ooc_boost.api.scoring_model import ScoringModel
from ooc_boost.errors import InputError
from ooc_boost.runtime.messages import convert_method_errors
lazy from ooc_boost.api.context import PathArgument, get_scratch_directory, open_context
lazy from ooc_boost.api.evaluation_input import SharedSource, estimate_input_bytes, open_shared_source
lazy from ooc_boost.api.model_loading import MIN_SCORING_BYTES, load_scorer
lazy from ooc_boost.boosting.spec import wrap_custom_metrics
lazy from ooc_boost.metrics import Metric
lazy from ooc_boost.metrics.custom import MetricFunction
lazy from ooc_boost.model.sizes import get_metadata_bytes
lazy from ooc_boost.runtime.context import ExecutionContext
lazy from ooc_boost.scoring.evaluation import evaluate_batches
lazy from ooc_boost.scoring.evaluation_memory import EvaluationSizes
lazy from ooc_boost.scoring.results import Evaluation
lazy from ooc_boost.scoring.scorer import Scorer
lazy from ooc_boost.scoring.segmentation import DEFAULT_MAX_SEGMENTS, SEGMENT_COUNT_LIMIT
lazy from ooc_boost.sources.report import report_events


@convert_method_errors
class EvaluationMethods(ScoringModel):
    def evaluate(
        self,
        data: Any,
        *,
        by: str | None = None,
        max_segments: int | None = None,
        baseline: EvaluationMethods | PathArgument | None = None,
        custom_metrics: Sequence[Metric | MetricFunction] = (),
        config: PathArgument | None = None,
        quiet: bool | None = None,
        **settings: Any,
    ) -> Evaluation:
        """The metrics named by `eval_metric` and the custom ones, or else the objective's default.

        `by` names a column whose values divide the rows into segments, which are also scored. With more than
        `max_segments` values (default 100), numbers are grouped into deciles, dates into calendar periods,
        and rare texts into one segment. `baseline` is a model or its path, to score in the same pass.
        """
        _validate_segment_arguments(by, max_segments)
        with open_context(settings, config, quiet) as context:
            baseline_scorer = None if baseline is None else _load_baseline(baseline, data, context)
            baseline_bytes = 0
            if baseline_scorer is not None:
                baseline_bytes = baseline_scorer.predictor.memory
                metadata_bytes = get_metadata_bytes(baseline_scorer.ensemble)
                context = _reserve_memory(context, baseline_bytes + metadata_bytes)
            if by is None and baseline is None:
                scorer, source = self._open_data(data, context, with_targets=True)
                shared = SharedSource(source, (), None)
            else:
                scorer = self._get_scorer(data, context, partial(estimate_input_bytes, data, context))
                shared = open_shared_source(scorer, baseline_scorer, by, data, context)
                source = shared.source
            default_names = () if custom_metrics else (scorer.objective.default_metric,)
            metrics = list(map(scorer.parse_metric, context.settings.params.eval_metric or default_names))
            metrics += wrap_custom_metrics(custom_metrics)
            sizes = EvaluationSizes(scorer, metrics, shared.inputs, by is not None, context.workers.n_threads)
            # What exceeds the usual minimum is set aside before the memory is divided with the reader.
            usual_bytes = MIN_SCORING_BYTES + scorer.predictor.memory + baseline_bytes
            working_bytes = max(0, sizes.min_bytes - usual_bytes)
            batches, memory = self._read_batches(scorer, source, _reserve_memory(context, working_bytes))
            with (
                closing(batches),
                context.reporter.track_progress("Evaluating", source.total_bytes, "byte") as advance,
            ):
                result = evaluate_batches(
                    scorer,
                    batches,
                    metrics,
                    workers=context.workers,
                    memory=memory + baseline_bytes + working_bytes,
                    scratch=get_scratch_directory(context),
                    progress=advance,
                    locate=lambda batch, row: source.locate(batch.file, batch.first_row + row),
                    inputs=shared.inputs,
                    segment_column=shared.segment_column,
                    max_segments=max_segments or DEFAULT_MAX_SEGMENTS,
                )
            source.finish(result.rows, "Evaluation", context.reporter)
            for model_input, prefix in zip(shared.inputs, ("", "Baseline: "), strict=False):
                report_events(model_input.events, result.rows, context.reporter, prefix)
            return result


def _validate_segment_arguments(by: object, max_segments: object) -> None:
    if by is not None and not isinstance(by, str):
        raise InputError(f"The value of --by must be the name of one column, not a {type(by).__name__}.")
    if max_segments is None:
        return
    if by is None:
        raise InputError("There are no segments without --by, so leave out --max-segments.")
    if max_segments not in range(2, SEGMENT_COUNT_LIMIT + 1):
        raise InputError(f"The value of --max-segments must be from 2 to {SEGMENT_COUNT_LIMIT:,}.")


def _load_baseline(baseline: object, data: Any, context: ExecutionContext) -> Scorer:
    get_reader_bytes = partial(estimate_input_bytes, data, context)
    if isinstance(baseline, EvaluationMethods):
        return baseline._get_scorer(data, context, get_reader_bytes)
    if isinstance(baseline, str | PathLike):
        return load_scorer(baseline, data, context, get_reader_bytes)
    raise InputError(f"The baseline must be a Model or the path of one, not a {type(baseline).__name__}.")


def _reserve_memory(context: ExecutionContext, size: int) -> ExecutionContext:
    return replace(context, budget=context.budget.subtract(size))
