"""The base class of models that can be applied to a stream of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ooc_boost.errors import InputError
lazy from ooc_boost.api.context import get_scratch_directory
lazy from ooc_boost.api.model_loading import (
    LARGE_PREDICTOR_BYTES,
    MIN_SCORING_BYTES,
)
lazy from ooc_boost.api.scoring_sources import find_renamed_targets, open_scoring_source
lazy from ooc_boost.kernels.compiler import load_compiler
lazy from ooc_boost.model import Ensemble
lazy from ooc_boost.model.sizes import (
    get_metadata_bytes,
    require_model_memory,
)
lazy from ooc_boost.model.tree import find_used_feature_ids
lazy from ooc_boost.runtime.context import ExecutionContext
lazy from ooc_boost.scoring import Scorer
lazy from ooc_boost.scoring.scorer import check_source_width
lazy from ooc_boost.sources import Source, SourceBatch
lazy from ooc_boost.sources.memory.record_source import RecordSource
lazy from ooc_boost.sources.memory.records import RecordEncoder, find_records
lazy from ooc_boost.sources.source import ScanOptions


class ScoringModel(ABC):
    """A model that can be applied to a stream of rows."""

    @abstractmethod
    def _get_scorer(
        self, data: Any, context: ExecutionContext, get_reader_bytes: Callable[[Ensemble], int]
    ) -> Scorer:
        """`get_reader_bytes` opens `data` under an ensemble's schema, and returns its reader's memory."""

    def _open_data(
        self, data: Any, context: ExecutionContext, *, with_targets: bool, keep: Sequence[str] = ()
    ) -> tuple[Scorer, Source]:
        open_source = partial(
            self._open_source, data=data, context=context, with_targets=with_targets, keep=keep
        )
        scorer = self._get_scorer(data, context, lambda ensemble: open_source(ensemble).min_memory)
        source = open_source(scorer.ensemble, columns=scorer.feature_ids)
        source.matcher = scorer.matcher
        return scorer, source

    @staticmethod
    def _open_source(
        ensemble: Ensemble,
        data: Any,
        context: ExecutionContext,
        *,
        with_targets: bool,
        keep: Sequence[str] = (),
        columns: frozenset[int] | None = None,
    ) -> Source:
        """Open `data` under the schema of `ensemble`. `columns` are the only feature ids that are needed."""
        schema, options = ensemble.schema, context.settings.inputs
        if not with_targets and not keep and (records := find_records(data, schema)) is not None:
            if context.settings.selection.where is not None:
                raise InputError(
                    "--where filters tables, files and stores. Filter a list of dicts in Python."
                )
            schema = replace(schema, **find_renamed_targets(schema, options, with_targets=False))
            if columns is None and schema.columns is None:
                columns = frozenset(find_used_feature_ids(ensemble.trees).tolist())
            ids = range(ensemble.n_features) if columns is None else sorted(columns)
            encoder = RecordEncoder(schema, ensemble.n_features, ensemble.vocabularies, ids, options.missing)
            return RecordSource(data, records, encoder, ScanOptions(options, schema, with_targets=False))
        source = open_scoring_source(
            schema, ensemble.n_features, data, context, with_targets=with_targets, keep=keep, columns=columns
        )
        check_source_width(source, ensemble)
        return source

    def _read_batches(
        self, scorer: Scorer, source: Source, context: ExecutionContext
    ) -> tuple[Generator[SourceBatch], int]:
        """Return the batches of `source`, and the memory left for scoring, including the predictor's."""
        predictor = scorer.predictor
        min_bytes = source.min_memory + MIN_SCORING_BYTES + predictor.memory + 2 * predictor.memory_per_thread
        budget = context.budget.subtract(get_metadata_bytes(scorer.ensemble))
        if predictor.memory > LARGE_PREDICTOR_BYTES:
            load_compiler()
            budget = budget.with_measured_usage(predictor.memory)
        budget = require_model_memory(budget, min_bytes, "apply this model to this data", predictor.memory)
        reader_memory = source.min_memory + (budget.free_bytes - min_bytes) // 2
        batches = source.read_batches(context.workers, reader_memory, get_scratch_directory(context))
        return batches, budget.free_bytes - reader_memory
