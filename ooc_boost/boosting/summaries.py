"""The messages before and after a training run: its data, its timings and its score."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.time_report import format_time_report
from ooc_boost.boosting.trainer import TrainingResult
from ooc_boost.model import Ensemble
from ooc_boost.params import TrainParams
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import format_size
from ooc_boost.runtime.mpi import MpiCommunicator
from ooc_boost.runtime.units import format_seconds
from ooc_boost.store.manifest import Manifest

_MAX_LISTED_NAMES = 8
_MAX_SUSPECTED_CLASSES = 20
_RECENT_ROUND_FRACTION = 0.1  # A metric is still improving if its best value is among these last rounds.
_KIND_ADJECTIVES = {"number": "numeric", "category": "categorical"}


def report_spec(spec: TrainingSpec, context: ExecutionContext) -> None:
    """Print the rows, label, objective and features of `spec`."""
    for line in _describe_spec(spec, context.settings.params):
        context.reporter.log_info(line)


def report_result(spec: TrainingSpec, context: ExecutionContext, result: TrainingResult) -> None:
    """Print the timings and the final score."""
    for line in format_time_report(result, context.settings):
        context.reporter.log_info(line)
    if isinstance(context.communicator, MpiCommunicator):
        traffic = context.communicator.traffic
        context.reporter.log_info(
            f"Rank 0 summed {format_size(traffic['bytes_summed'])} with the other ranks, and spent "
            f"{format_seconds(traffic['seconds'])} on exchanges and on waiting for them."
        )
    if score := _describe_score(spec, result.models, result.dropped_round_count):
        context.reporter.log_info(score)


def _describe_spec(spec: TrainingSpec, requested: TrainParams) -> Iterator[str]:
    """`requested` holds the caller's parameters, before the objective was resolved."""
    config = spec.objective_config
    label_name = spec.store.schema.label
    selected_rows = spec.folds.rows if spec.folds else None
    row_count = spec.store.n_rows
    if selected_rows is not None:
        row_count = len(selected_rows) if isinstance(selected_rows, range) else int(selected_rows.sum())
    held_out = f", of which {requested.valid_fraction:.0%} are held out" if requested.valid_fraction else ""
    if spec.folds and spec.folds.rule and spec.folds.rule.row_filter:
        held_out = f", of which {round(spec.folds.fractions[1] * row_count):,} are held out"
    label = "the label" if label_name is None else repr(label_name)
    objective = f"The objective is {config.name}"
    if config.custom is not None:
        objective = "The objective is a custom function"
    elif requested.objective is None:
        objective += f", from the {'model' if spec.initial_model else 'labels'}"
    yield f"Learning {label} from {row_count:,} rows{held_out}. {objective}."
    yield from _describe_features(spec)
    if requested.objective is None and spec.initial_model is None and config.custom is None:
        labels = [label for label, _ in config.labels.counts or ()]
        if (
            spec.objective.task == "regression"
            and 2 < len(labels) <= min(_MAX_SUSPECTED_CLASSES, row_count // 2)
            and all(isinstance(label, float) and label.is_integer() for label in labels)
        ):
            yield (
                f"The label has only {len(labels)} values, all integers. "
                "If they are classes, pass --objective multi:softprob."
            )


def _describe_features(spec: TrainingSpec) -> Iterator[str]:
    manifest = spec.store.manifest
    selected = spec.features
    if manifest.schema.columns is None:
        count = manifest.n_columns if selected is None else len(selected)
        prefix = f"{count:,} numeric" if count else "Numeric"
        yield f"  {prefix} {'feature' if count == 1 else 'features'}, by index"
        return
    names_by_kind: dict[str, list[str]] = {}
    for index, column in enumerate(manifest.schema.columns):
        if selected is None or index in selected or column.name in selected:
            names_by_kind.setdefault(column.kind, []).append(column.name)
    partition_keys = _find_partition_keys(manifest)
    for kind, names in names_by_kind.items():
        noun = f"{_KIND_ADJECTIVES.get(kind, kind)} {'features' if len(names) > 1 else 'feature'}"
        yield f"  {len(names):,} {noun}: {_list_names(names, partition_keys)}"


def _find_partition_keys(manifest: Manifest) -> set[str]:
    directories = {name for source in manifest.sources for name in Path(source.path).parent.parts}
    return {unquote(name.partition("=")[0]) for name in directories if "=" in name}


def _list_names(names: Sequence[str], partition_keys: Collection[str]) -> str:
    """List the first names and every partition key, which no file shows as a column."""
    listed = [
        f"{name!r} (partition key)" if name in partition_keys else repr(name)
        for index, name in enumerate(names)
        if index < _MAX_LISTED_NAMES or name in partition_keys
    ]
    omitted_count = len(names) - len(listed)
    return ", ".join(listed) + (f" and {omitted_count:,} more" if omitted_count else "")


def _describe_score(spec: TrainingSpec, models: Sequence[Ensemble], dropped_round_count: int) -> str | None:
    """Return the score by the metric that early stopping uses, and whether more rounds could help."""
    if not spec.is_scored:
        return "There is no score, since no rows were held out. Add --valid or --valid-fraction to get one."
    if not models[0].history:
        return None
    name = next(reversed(models[0].history))
    curve = np.mean([model.history[name] for model in models], axis=0)
    if len(curve) <= dropped_round_count or np.isnan(curve).all():
        return None
    best_index = int(np.nanargmax(curve if spec.metrics[-1].maximize else -curve))
    rounds_since_best = len(curve) - 1 - best_index
    score = f"{name} is {curve[-1 - dropped_round_count]:.6g}"
    stopping_rounds = spec.params.early_stopping_rounds
    if len(curve) == 1 or (stopping_rounds and rounds_since_best >= stopping_rounds):
        return f"{score}."
    if rounds_since_best < _RECENT_ROUND_FRACTION * len(curve):
        return f"{score}, and was still improving. Raise --rounds for a better model."
    if stopping_rounds:
        return f"{score}."
    return (
        f"{score}, and was best at round {models[0].n_rounds - rounds_since_best} with "
        f"{curve[best_index]:.6g}. Set --early-stopping-rounds to keep only the best rounds."
    )
