"""A model's predictor, objective and classes, prepared for prediction."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ooc_boost.data.batch import Batch, Dense, Targets
from ooc_boost.errors import InputError, suggest_name
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble, Predictor
from ooc_boost.model.ensemble import Label
from ooc_boost.model.xgboost_format.dialect import EXPONENTIAL_GAIN, PAIR_METHOD
from ooc_boost.objectives import Objective, make_objective
from ooc_boost.params import InputOptions, TrainParams
from ooc_boost.runtime.memory import count_usable_cores
from ooc_boost.runtime.progress import Reporter
from ooc_boost.scoring.row_scorer import RowScorer
from ooc_boost.sources.memory.records import find_records
lazy from ooc_boost.metrics import Metric, parse_metric
lazy from ooc_boost.runtime.thread_pool import ThreadPool
lazy from ooc_boost.scoring.scheduler import TRAVERSALS_PER_TASK, BatchScheduler, InputBatch
lazy from ooc_boost.sources import CategoryMatcher, Rows, Source, open_source, to_prediction_batch

_DEFAULT_MEMORY = 512 << 20
_MIN_TRAVERSALS_PER_ROW = 32  # the cost of converting a row, in tree traversals
NO_ROWS = Batch(Dense(np.empty(0, np.uint64), np.empty((0, 0), np.float32)), Targets())
_DEFAULT_OPTIONS = InputOptions()


def create_objective(ensemble: Ensemble) -> Objective:
    # scale_pos_weight affects training only, and XGBoost saves it with objectives that do not use it.
    settings: dict[str, Any] = {**ensemble.objective_params, "scale_pos_weight": 1.0}
    objective = make_objective(ensemble.objective, TrainParams(**settings), ensemble.n_outputs)
    if PAIR_METHOD in ensemble.ranking_settings:
        objective.default_metric = "ndcg"  # Sampled pairs come from whole groups.
    if EXPONENTIAL_GAIN in ensemble.ranking_settings:
        objective.label_range = Objective.label_range
    return objective


class Scorer:
    """Thread-safe. Later changes to the ensemble's trees are not reflected."""

    def __init__(self, ensemble: Ensemble, predictor: Predictor | None = None) -> None:
        """If `predictor` is given, it is used instead of the ensemble's trees."""
        self.ensemble = ensemble
        self.predictor = predictor or Predictor(ensemble.trees, ensemble.vocabularies)
        self.objective = create_objective(ensemble)
        self.params = self.objective.params
        self._base_margin = self.objective.compute_base_margin(ensemble.base_score)[:, None]
        self._outputs: dict[str, Callable[[Batch], Array]] = {
            "response": lambda batch: _to_row_major(self.predict_responses(batch)),
            "margin": lambda batch: _to_row_major(self.predict_margins(batch)),
            "label": self.predict_labels,
            "leaves": self.predict_leaves,
        }
        self._row_scorers: dict[float | None, RowScorer] = {}  # by the `missing` option

    @cached_property
    def matcher(self) -> CategoryMatcher:
        ensemble = self.ensemble
        used = {
            feature: vocabulary
            for feature, vocabulary in ensemble.vocabularies.items()
            if feature in self.feature_ids
        }
        return CategoryMatcher(ensemble.schema, used, ensemble.classes or ())

    @cached_property
    def feature_ids(self) -> frozenset[int]:
        """The ids of the features that must be read, for the `columns` of `open_source`."""
        return frozenset(self.predictor.feature_ids.tolist())

    @cached_property
    def classes(self) -> tuple[Label, ...] | None:
        """The class labels, or None unless the model is a classifier."""
        if self.objective.task not in ("binary", "multiclass"):
            return None
        return self.ensemble.classes or tuple(map(float, range(max(2, self.ensemble.n_outputs))))

    @cached_property
    def class_labels(self) -> Array:
        """`classes` as an array. Whole numbers are integers."""
        if self.classes is None:
            raise InputError(f"A {self.ensemble.objective} model has no classes, so it predicts no labels.")
        if any(isinstance(label, str) for label in self.classes):
            return np.array(self.classes, object)
        labels = np.array(self.classes)
        is_whole = labels.dtype.kind == "f" and ((labels % 1 == 0) & (abs(labels) < 2.0**63)).all()
        return labels.astype(np.int64) if is_whole else labels

    def parse_metric(self, name: str) -> Metric:
        """Return the metric `name` with this model's parameters."""
        return parse_metric(name, self.params, linear_gain=EXPONENTIAL_GAIN in self.ensemble.ranking_settings)

    def predict_margins(self, batch: Batch) -> Array:
        """Return the margins as float32[n_outputs, n_rows]. An offset replaces the base score."""
        margin = np.empty((len(self._base_margin), batch.n_rows), np.float32)
        margin[:] = self._base_margin if batch.targets.offset is None else batch.targets.offset
        self.predictor.add_margins(batch.features, margin)
        return margin

    def predict_responses(self, batch: Batch) -> Array:
        """Return float32[n_outputs, n_rows]: predictions, or a classifier's probabilities."""
        return self.objective.transform(self.predict_margins(batch))

    def predict_labels(self, batch: Batch) -> Array:
        """Return each row's most probable label."""
        labels: Array = self.class_labels[get_predicted_classes(self.predict_responses(batch))]
        return labels

    def predict_leaves(self, batch: Batch) -> Array:
        """Return the leaf ids as int32[n_rows, n_trees]."""
        return self.predictor.predict_leaves(batch.features)

    def predict(
        self,
        data: Any,
        output: str = "response",
        *,
        options: InputOptions = _DEFAULT_OPTIONS,
        threads: int | None = None,
        memory: int = _DEFAULT_MEMORY,
        scratch: Path = Path(),
    ) -> Array:
        """Return the "response", "margin", "label" or "leaves" for records, or what `open_source` accepts.

        The result has a second dimension for classes, quantiles or trees. It is not counted in `memory`.
        """
        compute = self._get_output_function(output)
        if (result := self.predict_rows(data, output, options.missing)) is not None:
            return result
        features = _get_features(data)
        shape = getattr(features, "shape", None)
        traversals_per_row = max(self.predictor.n_trees, _MIN_TRAVERSALS_PER_ROW)
        if (
            shape
            and shape[0] * max(traversals_per_row, self._count_entries_per_row(features))
            <= TRAVERSALS_PER_TASK // 4
        ):
            if len(shape) == 2 and self.ensemble.schema.columns is None:
                check_width(shape[1], self.ensemble.n_features)
            return compute(to_prediction_batch(data, self.ensemble.schema, self.matcher, options))
        source = open_source(
            data, options, schema=self.ensemble.schema, with_targets=False, columns=self.feature_ids
        )
        check_source_width(source, self.ensemble)
        source.matcher = self.matcher
        with ThreadPool(threads or count_usable_cores()) as workers:
            source_batches = source.read_batches(workers, memory // 2, scratch)
            result = self.predict_batches(source_batches, output, workers=workers, memory=memory // 2)
        source.finish(len(result), "Prediction", Reporter(quiet=True))
        return result

    def predict_rows(self, data: Any, output: str, missing_value: float | None = None) -> Array | None:
        """Return the result of `predict` for records or an array of a few rows, and None for other data."""
        is_array = type(data) is np.ndarray
        records = None if is_array else find_records(data, self.ensemble.schema)
        if records is None and not is_array:
            return None
        if (row_scorer := self._row_scorers.get(missing_value)) is None:
            row_scorer = RowScorer(self.ensemble, self.predictor, self.objective, missing_value)
            self._row_scorers[missing_value] = row_scorer
        if is_array and not row_scorer.accepts_array(data):
            return None
        if output == "label":
            responses = row_scorer.predict_rows(data, records, "response")
            labels: Array = self.class_labels[get_predicted_classes(responses.T)]
            return labels
        result = row_scorer.predict_rows(data, records, output)
        return result.ravel() if output != "leaves" and result.shape[1] == 1 else result

    def predict_batches(
        self, source_batches: Iterable[InputBatch], output: str, *, workers: ThreadPool, memory: int
    ) -> Array:
        """Return the result of `predict` for batches that the caller reads."""
        compute = self._get_output_function(output)
        # The results outlive their slices, and the predictor is already allocated, so neither is counted.
        budget = BatchScheduler.estimate_min_memory(self.predictor, 0) + memory
        scheduler = BatchScheduler(self.predictor, workers, budget, 8 * self.ensemble.n_outputs)
        return np.concatenate(
            [compute(NO_ROWS), *scheduler.map(lambda part: compute(part.batch), source_batches)]
        )

    def _get_output_function(self, name: str) -> Callable[[Batch], Array]:
        if name not in self._outputs:
            raise InputError(
                f"The output must be one of {', '.join(self._outputs)}.{suggest_name(name, self._outputs)}"
            )
        return self._outputs[name]

    @staticmethod
    def _count_entries_per_row(features: Any) -> int:
        return 0 if hasattr(features, "nnz") else int(features.shape[-1])


def check_width(n_columns: int, n_features: int) -> None:
    """Features without names are matched by index, so an extra or absent column would shift the others."""
    if n_columns != n_features:
        raise InputError(
            f"The data has {n_columns} columns, but the model has {n_features} features. "
            "Pass the columns of training, in their order. For LibSVM data, pass the file's path, "
            f"or use load_svmlight_file(path, n_features={n_features}, zero_based=True)."
        )


def check_source_width(source: Source, ensemble: Ensemble) -> None:
    """Check the width of data in memory, dense or sparse, for a model whose features have no names."""
    if ensemble.schema.columns is None and source.n_columns:
        check_width(source.n_columns, ensemble.n_features)


def has_only_selected_features(ensemble: Ensemble, data: Any) -> bool:
    """Return whether `data` is read as the `selected_features` of `ensemble` only, in their order."""
    if not (selected := ensemble.selected_features) or len(selected) == ensemble.n_features:
        return False
    features = _get_features(data)
    shape = tuple(getattr(features, "shape", ()))
    if ensemble.schema.columns is None:
        return shape[1:] == (len(selected),)
    return hasattr(features, "__arrow_c_stream__") or shape[1:] != (ensemble.n_features,)


def _get_features(data: Any) -> Any:
    if isinstance(data, Rows):
        return data.features
    return data[0] if isinstance(data, tuple) and len(data) == 2 else data


def get_predicted_classes(probability: Array) -> Array:
    """Return the class index of each row, given the result of `Scorer.predict_responses`."""
    numbers: Array = probability[0] > 0.5 if len(probability) == 1 else probability.argmax(axis=0)
    return numbers.astype(np.intp, copy=False)


def _to_row_major(values: Array) -> Array:
    return values[0] if len(values) == 1 else np.ascontiguousarray(values.T)
