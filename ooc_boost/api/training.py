"""Training one model, or several on the folds of one store."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ooc_boost.api.context import PathArgument, open_context
from ooc_boost.api.initial_model import open_initial_model
from ooc_boost.api.models import Model
from ooc_boost.api.outputs import (
    LOG_FILE,
    MODEL_FILE,
    RoundLogger,
    ScorePrinter,
    get_checkpoint_base,
    lock_output,
)
from ooc_boost.api.ranks import open_training_store
from ooc_boost.api.specs import add_validation_sets, create_spec, parse_validation_sets, resolve_folds
from ooc_boost.api.stores import Store
from ooc_boost.boosting.folds import FOLD_ID_COUNT, Folds
from ooc_boost.boosting.session import run_training
from ooc_boost.boosting.shared_checkpoint import create_checkpoint
from ooc_boost.boosting.time_report import build_time_report
from ooc_boost.boosting.trainer import Callback, TrainingResult
from ooc_boost.errors import InputError
from ooc_boost.fileio.locations import parse_location, require_local_path
from ooc_boost.fileio.permissions import UNRESTRICTED, Permissions
from ooc_boost.kernels.jit import Array
from ooc_boost.metrics import Metric
from ooc_boost.metrics.custom import MetricFunction
from ooc_boost.objectives.custom import GradientFunction
from ooc_boost.params.combinations import validate_resampling
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.messages import convert_errors
from ooc_boost.runtime.mpi import MpiCommunicator
from ooc_boost.selection.view import find_selection
from ooc_boost.store.reader import BlockSource


@dataclass(frozen=True)
class CvResult:
    """The result of `cv`."""

    models: list[Model]  # one for each fold

    @property
    def scores(self) -> dict[str, list[float]]:
        """Each metric on each fold's held-out rows."""
        return {
            name.removeprefix("holdout-"): [model.scores[name] for model in self.models]
            for name in self.models[0].history
        }

    @property
    def std(self) -> dict[str, float]:
        """The sample standard deviation of each metric over the folds."""
        return {name: float(np.std(scores, ddof=1)) for name, scores in self.scores.items()}

    @property
    def history(self) -> dict[str, list[float]]:
        """Each metric's mean over the folds, by round."""
        return {
            name.removeprefix("holdout-"): np.mean([model.history[name] for model in self.models], 0).tolist()
            for name in self.models[0].history
        }


@convert_errors
def train(
    data: Any,
    *,
    model: PathArgument | None = None,
    valid: Any = None,
    store: PathArgument | None = None,
    init_model: Model | PathArgument | None = None,
    custom_objective: GradientFunction | None = None,
    custom_metrics: Sequence[Metric | MetricFunction] = (),
    callbacks: Sequence[Callback] = (),
    log: PathArgument | None = None,
    overwrite: bool = False,
    mpi: bool = False,
    config: PathArgument | None = None,
    quiet: bool | None = None,
    **settings: Any,
) -> Model:
    """Train on files, a store or data in memory. With `model`, save there, and checkpoint beside it.

    `valid` is one data set, a list of them, or a dict of them by name; a list of paths is one set.
    `settings` are the command line's options.
    `overwrite` lets the model and the log replace files that ooc_boost did not write, and lets
    `store` drop the rows of deleted source files.
    With `mpi`, every rank makes this call and gets the model; rank 0 writes the files.
    """
    with open_context(settings, config, quiet, mpi=mpi) as context, ExitStack() as stack:
        validate_resampling(context.settings.params)  # before the ingest
        if mpi:
            _validate_mpi_run(context)
        context, load_initial_model = stack.enter_context(open_initial_model(init_model, context))
        validation_sets = parse_validation_sets(valid, context.settings.params, context.settings.selection)
        loggers = _lock_outputs(model, log, context, stack, overwrite=overwrite)

        reader = stack.enter_context(open_training_store(data, store, context, overwrite=overwrite))
        initial, context = load_initial_model()
        spec = create_spec(
            data,
            reader,
            context,
            initial_model=initial.ensemble if initial else None,
            custom_objective=custom_objective,
            custom_metrics=custom_metrics,
        )
        spec = add_validation_sets(spec, validation_sets, context)
        permissions = gather_permissions(reader, context) & (initial.permissions if initial else UNRESTRICTED)
        checkpoint = None
        if model is not None:
            base_path = get_checkpoint_base(parse_location(model))
            checkpoint = create_checkpoint(base_path, spec, context, permissions)

        def save(result: TrainingResult) -> Model:
            (trained,) = _create_models(result, context, permissions)
            if model is not None and context.communicator.rank == 0:
                trained.save(model, overwrite=overwrite)
            return trained

        return run_training(spec, context, [*loggers, *callbacks], checkpoint, save)


@convert_errors
def cv(
    data: Any,
    *,
    folds: int = 5,
    store: PathArgument | None = None,
    custom_objective: GradientFunction | None = None,
    custom_metrics: Sequence[Metric | MetricFunction] = (),
    callbacks: Sequence[Callback] = (),
    log: PathArgument | None = None,
    overwrite: bool = False,
    mpi: bool = False,
    config: PathArgument | None = None,
    quiet: bool | None = None,
    **settings: Any,
) -> CvResult:
    """Train a model for each fold, all in the same passes over one store. `fold_by` divides the rows."""
    with open_context(settings, config, quiet, mpi=mpi) as context, ExitStack() as stack:
        validate_resampling(context.settings.params)  # before the ingest
        if mpi:
            _validate_mpi_run(context)
        params = context.settings.params
        if params.valid_fraction is not None or context.settings.selection.valid_where is not None:
            flag = "--valid-where" if params.valid_fraction is None else "--valid-fraction"
            raise InputError(f"Cross-validation scores on its folds. Leave out {flag}.")
        cv_folds = Folds.for_cross_validation(folds, params.fold_by)
        loggers = _lock_outputs(None, log, context, stack, overwrite=overwrite)

        reader = stack.enter_context(open_training_store(data, store, context, overwrite=overwrite))
        spec = create_spec(
            data,
            reader,
            context,
            folds=cv_folds,
            custom_objective=custom_objective,
            custom_metrics=custom_metrics,
        )
        create_models = partial(
            _create_models, context=context, permissions=gather_permissions(reader, context)
        )
        return CvResult(run_training(spec, context, [*loggers, *callbacks], None, create_models))


@convert_errors
def fold_numbers(
    store: Store | PathArgument, folds: int = 5, *, config: PathArgument | None = None, **settings: Any
) -> Array:
    """For each row of a store, the index of the model of `cv` that is scored on it, or -1 if none is.

    `settings` are those of `cv`, such as `fold_by`, `seed`, `where` and `fold_column`.
    """
    store = store if isinstance(store, Store) else Store(require_local_path(store, "A store"))
    with (
        open_context(settings, config, quiet=True) as context,
        open_training_store(store, None, context, overwrite=False) as reader,
    ):
        params = context.settings.params
        cv_folds = resolve_folds(store, reader, context, Folds.for_cross_validation(folds, params.fold_by))
        assert cv_folds is not None
        groups = reader.read_group_keys(0, reader.n_rows) if reader.manifest.labels.grouped else None
        model_indices = np.full(FOLD_ID_COUNT, -1, np.int8)  # by fold
        model_indices[np.array(cv_folds.holdout_folds)] = range(len(cv_folds.holdout_folds))
        numbers = model_indices.take(
            cv_folds.assign_local_rows(reader, 0, reader.n_rows, groups, params.seed)
        )
        if (view := find_selection(reader)) is None:
            return numbers
        all_numbers = np.full(view.source.n_rows, -1, np.int8)
        for index, part in enumerate(np.split(numbers, view.row_starts[1:-1])):
            all_numbers[view.list_source_rows(index)] = part
        return all_numbers


def _validate_mpi_run(context: ExecutionContext) -> None:
    """Reject a tree method that cannot be distributed, and print the number of ranks."""
    if context.settings.params.tree_method == "exact":
        raise InputError(
            "exact needs each column sorted over all rows, which several ranks cannot share. "
            "Use --tree-method hist or approx, or leave out --mpi."
        )
    rank_count = context.communicator.size
    context.reporter.log_info(f"Training on {rank_count} {'ranks' if rank_count > 1 else 'rank'}.")


def _lock_outputs(
    model: PathArgument | None,
    log: PathArgument | None,
    context: ExecutionContext,
    stack: ExitStack,
    *,
    overwrite: bool,
) -> list[Callback]:
    """On rank 0, lock the paths `model` and `log` until `stack` closes. Return the callbacks that log."""
    if context.communicator.rank > 0:
        return []
    log = None if log is None else require_local_path(log, "--log")
    if model is not None:
        location = parse_location(model)
        if log is not None and isinstance(location, Path) and log.resolve() == location.resolve():
            raise InputError(f"The model and the log are both {location}. Give them different names.")
        stack.enter_context(lock_output(location, MODEL_FILE, overwrite=overwrite))
    period = context.settings.resources.verbose_eval
    printers: list[Callback] = [ScorePrinter(period)] if period else []
    if log is None:
        return printers
    stack.enter_context(lock_output(log, LOG_FILE, overwrite=overwrite))
    return [RoundLogger(log), *printers]


def gather_permissions(reader: BlockSource, context: ExecutionContext) -> Permissions:
    """Return the limit for models and checkpoints, from the store and source files of every rank."""
    sources = (parse_location(entry.path) for entry in reader.manifest.sources)
    permissions = reader.permissions & Permissions.from_paths(sources)
    for encoded in context.communicator.allgather(json.dumps(astuple(permissions)).encode()):
        permissions &= Permissions(*json.loads(encoded))
    return permissions


def _create_models(
    result: TrainingResult, context: ExecutionContext, permissions: Permissions
) -> list[Model]:
    timing = build_time_report(result, context.settings)
    if isinstance(context.communicator, MpiCommunicator):
        timing["mpi"] = {"ranks": context.communicator.size, **context.communicator.traffic}
    ensembles = [replace(model, n_dropped_rounds=result.dropped_round_count) for model in result.models]
    return [Model(ensemble, timing=timing, permissions=permissions) for ensemble in ensembles]
