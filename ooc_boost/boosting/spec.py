"""What a training run learns. Its resources are in the `ExecutionContext`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ooc_boost.boosting.folds import Folds
from ooc_boost.boosting.objective_config import ObjectiveConfig
from ooc_boost.gradients.row_state import Fields
from ooc_boost.gradients.updater import ModelSpec, get_resampled_fields, get_training_fields
from ooc_boost.metrics import CustomMetric, Metric, parse_metric
from ooc_boost.metrics.custom import MetricFunction
from ooc_boost.model import Ensemble
from ooc_boost.objectives import Objective
from ooc_boost.params import TrainParams
from ooc_boost.sources import Source
from ooc_boost.store.reader import BlockSource


@dataclass(frozen=True)
class TrainingSpec:
    """The data, objective and metrics of a run, which trains one model, or one for each fold."""

    store: BlockSource
    objective_config: ObjectiveConfig
    metrics: Sequence[Metric]
    scratch: Path  # directory for temporary pages and spilled row state
    initial_model: Ensemble | None = None  # the model to continue
    validation_sources: Mapping[str, Source] = field(default_factory=dict)
    folds: Folds | None = None
    features: Sequence[str | int] | None = None  # the only features to split on
    scale: float = 1.0  # if `store` is a sample: rows of the full data per row of `store`

    @property
    def params(self) -> TrainParams:
        return self.objective_config.params

    @cached_property
    def objective(self) -> Objective:
        """An instance for the objective's constants. Each model trains with a separate instance."""
        return self.objective_config.create_objective()

    @property
    def row_count(self) -> int:
        """The rows of all ranks, extrapolated by `scale`."""
        return int(self.store.n_rows * self.scale)

    @property
    def model_count(self) -> int:
        return len(self.folds.holdout_folds) if self.folds else 1

    @property
    def trees_per_round(self) -> int:
        return self.model_count * self.objective.n_outputs

    @property
    def initial_round_count(self) -> int:
        return self.initial_model.n_rounds if self.initial_model else 0

    @property
    def final_round_count(self) -> int:
        """The rounds of each model if training does not stop early."""
        return self.initial_round_count + self.params.rounds

    @property
    def holdout_folds(self) -> list[int]:
        """For each model, the fold that it is scored on. Empty if no rows are held out."""
        return [fold for fold in self.folds.holdout_folds if fold is not None] if self.folds else []

    @property
    def is_scored(self) -> bool:
        return bool(self.validation_sources or self.holdout_folds)

    @cached_property
    def row_fields(self) -> Fields:
        """The dtype and shape of each field of the state of all training rows."""
        is_resampled = self.params.resample_interval > 1
        return get_resampled_fields(self.training_fields) if is_resampled else self.training_fields

    @cached_property
    def training_fields(self) -> Fields:
        """The fields of the rows that the trees grow on."""
        labels = self.objective_config.labels
        return get_training_fields(self.params, self.create_model_specs(), labels, self.row_count)

    @property
    def is_identifiable(self) -> bool:
        """Whether a fingerprint covers the run. It omits a custom objective and validation data in memory."""
        has_files = all(source.files for source in self.validation_sources.values())
        return has_files and not self.objective_config.custom

    def with_params(self, **values: Any) -> TrainingSpec:
        """Return this spec with `values` in place of the same fields of its parameters."""
        config = replace(self.objective_config, params=replace(self.params, **values))
        return replace(self, objective_config=config)

    def without_sampling(self) -> TrainingSpec:
        """Return the spec of the rounds that use all rows."""
        return self.with_params(subsample=1.0, resample_interval=1, full_rounds=0)

    def create_model_specs(self) -> list[ModelSpec]:
        """Return a new objective instance and the training folds for each model."""
        masks = self.folds.get_training_masks() if self.folds else [None]
        return [ModelSpec(self.objective_config.create_objective(), mask) for mask in masks]


def resolve_metrics(
    config: ObjectiveConfig, custom_metrics: Sequence[Metric | MetricFunction]
) -> list[Metric]:
    """Return the metrics in `eval_metric` and `custom_metrics`, or else the objective's default metric."""
    objective = config.create_objective()
    default_names = () if custom_metrics else (objective.default_metric,)
    metrics = [parse_metric(name, config.params) for name in config.params.eval_metric or default_names]
    metrics += wrap_custom_metrics(custom_metrics)
    for metric in metrics:
        metric.validate_task(objective.task, config.labels.grouped)
    return metrics


def wrap_custom_metrics(metrics: Sequence[Metric | MetricFunction]) -> list[Metric]:
    """Return `metrics` with each plain function wrapped in a `CustomMetric`."""
    return [metric if isinstance(metric, Metric) else CustomMetric(metric) for metric in metrics]
