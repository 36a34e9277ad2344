"""Creating a `TrainingSpec` from the arguments of a public function."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ooc_boost.api.scoring_sources import open_scoring_source
from ooc_boost.api.selection import needs_fold_rule
from ooc_boost.api.stores import Store, choose_scratch_directory, get_store_path
from ooc_boost.boosting.continuation import validate_initial_model
from ooc_boost.boosting.folds import Folds
from ooc_boost.boosting.objective_config import resolve_objective
from ooc_boost.boosting.spec import TrainingSpec, resolve_metrics
from ooc_boost.errors import InputError
from ooc_boost.metrics import Metric
from ooc_boost.metrics.custom import MetricFunction
from ooc_boost.model import Ensemble
from ooc_boost.objectives.custom import GradientFunction
from ooc_boost.params import SelectionOptions, TrainParams
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.selection.fold_rules import ConditionRule, GroupRule, StratifiedRule, TimeRule
from ooc_boost.selection.view import find_selection
from ooc_boost.sources import Rows, Source, is_file_argument
from ooc_boost.sources.listing import find_files
from ooc_boost.store.reader import BlockSource, is_store


def create_spec(
    data: Any,
    store: BlockSource,
    context: ExecutionContext,
    *,
    folds: Folds | None = None,
    initial_model: Ensemble | None = None,
    custom_objective: GradientFunction | None = None,
    custom_metrics: Sequence[Metric | MetricFunction] = (),
) -> TrainingSpec:
    """Return the spec for `store`, the ingested form of `data`. `folds` defaults to `valid_fraction`."""
    params = context.settings.params
    if store.n_entries == 0:
        raise InputError("The data has no feature with a value. Check --ignore and the input format.")
    folds = resolve_folds(data, store, context, folds)
    if initial_model is not None:
        validate_initial_model(initial_model, store)
    objective_config = resolve_objective(store, params, initial_model, custom_objective)
    return TrainingSpec(
        store=store,
        objective_config=objective_config,
        metrics=resolve_metrics(objective_config, custom_metrics),
        scratch=choose_scratch_directory(store, context),
        initial_model=initial_model,
        folds=folds,
        features=_get_selected_features(data, store),
    )


def _get_selected_features(data: Any, store: BlockSource) -> Sequence[str | int] | None:
    """Return the only features to split on. A selection of named features has no others in its schema."""
    if (view := find_selection(store)) is None:
        return data.features if isinstance(data, Store) else None
    ids, width = view.projection.selected_ids, store.manifest.n_columns
    if store.schema.columns is not None or view.projection.keeps_all_features:
        return None
    if ids is None:
        return sorted(set(range(width)) - set(view.projection.excluded_ids)) or None
    return list(ids.tolist())


def resolve_folds(
    data: Any, store: BlockSource, context: ExecutionContext, folds: Folds | None
) -> Folds | None:
    """Return `folds`, or else those of `valid_fraction` or `valid_where`, for the selection `store`."""
    settings = context.settings
    options, params = settings.selection, settings.params
    is_selected = find_selection(store) is not None
    if not is_selected and data is not None and (options.where is not None or needs_fold_rule(settings)):
        raise InputError("Filters and folds by column or class need ooc_boost.train or ooc_boost.cv.")
    if options.valid_where is not None and is_selected:
        if folds is not None:
            raise InputError("Cross-validation scores on its folds. Leave out --valid-where.")
        rule = ConditionRule(store, context, options.valid_where)
        return Folds(rule.fractions, holdout_folds=(1,), rule=rule)
    if folds is None and params.valid_fraction:
        folds = Folds.for_holdout(params.valid_fraction, params.fold_by)
    if folds is not None and is_selected:
        folds = _add_fold_rule(folds, store, context)
    if isinstance(data, Store) and data.rows is not None:
        folds = replace(folds or Folds(), rows=data.rows)
    if folds is not None:
        folds.validate_store(store)
    return folds


def _add_fold_rule(folds: Folds, store: BlockSource, context: ExecutionContext) -> Folds:
    options = context.settings.selection
    if options.time_column is not None:
        if folds.fold_by != "time":
            is_holdout = len(folds.holdout_folds) == 1
            folds = (
                replace(folds, fold_by="time")
                if is_holdout
                else Folds.for_cross_validation(len(folds.holdout_folds), "time")
            )
        return replace(folds, rule=TimeRule(store, context, options.time_column, folds.fractions))
    if options.fold_column is not None:
        return replace(folds, rule=GroupRule(store, context, options.fold_column, folds.fractions))
    if folds.fold_by == "stratified":
        return replace(folds, rule=StratifiedRule(store, context, folds.fractions))
    return folds


def parse_validation_sets(
    valid: Any, params: TrainParams, selection: SelectionOptions | None = None
) -> Mapping[str, Any]:
    """Return the data sets in the argument `valid` by name, after the checks that read no data."""
    sets = valid if isinstance(valid, Mapping) else name_validation_sets(_split_validation_sets(valid))
    for name, data in sets.items():
        if not isinstance(name, str) or "-" in name or name == "holdout":
            raise InputError(f"{name!r} cannot name validation data. Use a word without '-', not 'holdout'.")
        if is_file_argument(data) and not is_store(data):
            find_files(data)  # Raises for a wrong path before the ingest, which may take long.
    has_holdout = params.valid_fraction or (selection is not None and selection.valid_where is not None)
    if params.early_stopping_rounds and not sets and not has_holdout:
        raise InputError("Early stopping needs something to score. Add --valid or --valid-fraction.")
    return sets


def name_validation_sets(sets: Sequence[Any]) -> dict[str, Any]:
    """Name a single set `valid`, and several `valid1`, `valid2` and so on."""
    if len(sets) == 1:
        return {"valid": sets[0]}
    return {f"valid{index + 1}": data for index, data in enumerate(sets)}


def _split_validation_sets(valid: Any) -> Sequence[Any]:
    """A list holds several sets, unless it names the files of one. So does a tuple of `(X, y)` pairs."""
    if valid is None:
        return []
    if isinstance(valid, tuple) and all(isinstance(item, tuple | Rows | Store) for item in valid):
        return valid
    return valid if isinstance(valid, list) and not is_file_argument(valid) else [valid]


def add_validation_sets(
    spec: TrainingSpec, sets: Mapping[str, Any], context: ExecutionContext
) -> TrainingSpec:
    """Return `spec` with a source for each of `sets`, opened under the schema of the training data."""
    store = spec.store
    # `where` applies to the training data only.
    context = replace(context, settings=replace(context.settings, selection=SelectionOptions()))
    sources = {
        name: open_scoring_source(store.schema, store.manifest.n_columns, data, context, with_targets=True)
        for name, data in sets.items()
    }
    is_training_subset = spec.folds is not None and spec.folds.rows is not None
    for name, data in sets.items():
        # Row subsets of one store may be disjoint, so they get no warning.
        if not is_training_subset and not (isinstance(data, Store) and data.rows is not None):
            _warn_of_overlap(name, data, sources[name], store, context)
    return replace(spec, validation_sources=sources)


def _warn_of_overlap(
    name: str, data: Any, source: Source, training_store: BlockSource, context: ExecutionContext
) -> None:
    """Warn if the validation set `name` includes a training file or the training store."""
    training_paths = {entry.path for entry in training_store.manifest.sources}
    training_paths.add(str(training_store.path.resolve()))
    store_path = get_store_path(data)
    paths = [file.path for file in source.files] if store_path is None else [str(store_path.resolve())]
    local_path = next((path for path in paths if path in training_paths), "")
    # Each rank knows only its part of the training files.
    if path := next(filter(None, context.communicator.allgather(os.fsencode(local_path))), None):
        context.reporter.warn(
            f"{os.fsdecode(path)} is both training data and part of the validation set {name!r}, so the "
            "scores on that set are too good. Keep the two apart, or hold out rows with --valid-fraction."
        )
