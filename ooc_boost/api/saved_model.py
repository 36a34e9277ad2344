"""Applying a model file to data without loading all of its trees."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ooc_boost.api.context import PathArgument, open_context
from ooc_boost.api.evaluation import EvaluationMethods
from ooc_boost.api.explanation import ModelTrees
from ooc_boost.api.model_loading import load_scorer, open_model_file
from ooc_boost.api.prediction import PredictionMethods
from ooc_boost.model import Ensemble
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.scoring import Scorer
lazy from ooc_boost.explanation.summary import ContributionSummary, find_feature, find_output


class SavedModel(PredictionMethods, EvaluationMethods):
    """A model file that each call reads into a predictor, without holding all of its trees."""

    def __init__(self, path: PathArgument) -> None:
        self._path = path

    def _get_scorer(
        self, data: Any, context: ExecutionContext, get_reader_bytes: Callable[[Ensemble], int]
    ) -> Scorer:
        return load_scorer(self._path, data, context, get_reader_bytes)

    @contextmanager
    def _open_trees(self, context: ExecutionContext) -> Iterator[ModelTrees]:
        with open_model_file(self._path, context) as file:
            yield ModelTrees(file.header.ensemble, file.iter_trees(), file.counts, file.decoding_bytes)

    def compute_summaries(
        self,
        data: Any,
        requests: Sequence[tuple[int | None, int | None]],
        *,
        output: str | None,
        feature: str | None,
        config: PathArgument | None,
        quiet: bool,
        **settings: Any,
    ) -> list[ContributionSummary]:
        """Return `summarize_contribs` for each (sample, row) of `requests`, and read the model only once.

        `output` and `feature` are the names that the caller will look up. They are checked before the scan.
        """
        with open_context(settings, config, quiet) as context:
            explainer, source = self._open_explained_data(data, context)
            if output is not None:
                find_output(explainer, output)
            if feature is not None:
                find_feature(explainer, feature)
            summaries = [self._summarize(explainer, source, context, sample, row) for sample, row in requests]
            context.budget.release()  # Plots reuse the memory of the scan.
            return summaries
