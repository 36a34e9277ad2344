"""Searching for the training parameters that score best."""

import importlib
import math
import time
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ooc_boost.api.context import PathArgument, open_context
from ooc_boost.api.models import Model
from ooc_boost.api.outputs import MODEL_FILE, get_checkpoint_base, lock_output
from ooc_boost.api.ranks import open_training_store
from ooc_boost.api.specs import add_validation_sets, create_spec, parse_validation_sets
from ooc_boost.api.training import gather_permissions
from ooc_boost.boosting.folds import Folds
from ooc_boost.boosting.session import run_training
from ooc_boost.errors import InputError
from ooc_boost.fileio.locations import Location, parse_location
from ooc_boost.metrics import Metric
from ooc_boost.metrics.custom import MetricFunction
from ooc_boost.model import Ensemble
from ooc_boost.objectives.custom import GradientFunction
from ooc_boost.params.settings import get_setting_name
from ooc_boost.params.values import Parser, integer, number
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.messages import convert_errors
from ooc_boost.search.config_file import CONFIG_FILE, write_config
from ooc_boost.search.session import create_study_checkpoint, run_study, validate_searchable
from ooc_boost.search.space import SearchSpace, create_default_space, read_space
from ooc_boost.search.study import StudyConfig, TrialCallback
from ooc_boost.search.trial import Trial

_DEFAULT_VALID_FRACTION = 0.1
_MAX_TRIALS = 100_000


@dataclass(frozen=True)
class TuneResult:
    """The result of `tune`."""

    model: Model  # of the best trial, up to its best round; with folds, trained again on all rows
    settings: dict[str, Any]  # the keyword arguments with which `train` gives the trees of `model`
    best_trial: Trial
    trials: list[Trial]
    metric: str  # what the trials' scores are, such as "valid-auc"
    space: SearchSpace  # what was searched
    config_path: Location | None  # the TOML file that has `settings`
    concurrent_trials: int  # how many had memory at once
    bytes_read: int  # of pages


@convert_errors
def tune(
    data: Any,
    *,
    trials: int = 50,
    model: PathArgument | None = None,
    space: Mapping[str, Any] | PathArgument | None = None,
    timeout: float | None = None,
    prune: bool = True,
    valid: Any = None,
    folds: int | None = None,
    store: PathArgument | None = None,
    custom_objective: GradientFunction | None = None,
    custom_metrics: Sequence[Metric | MetricFunction] = (),
    callbacks: Sequence[TrialCallback] = (),
    overwrite: bool = False,
    mpi: bool = False,
    config: PathArgument | None = None,
    quiet: bool | None = None,
    **settings: Any,
) -> TuneResult:
    """Run `trials` trials of up to `rounds` rounds, and return the one that scores best.

    With `model`, save the best model there and its settings beside it, with the suffix .toml.
    `space` has a list of choices, or a dict of `low`, `high` and `log`, for each setting to search.
    The default space leaves out what `settings` and `config` give.
    Trials are scored on `valid`, `valid_fraction` or `folds`, and by default on a tenth of the rows.
    Each of `callbacks` gets each trial as it ends, and stops the study by returning True.
    """
    start_time = time.monotonic()
    trial_count = _parse_argument("trials", trials, integer(1, _MAX_TRIALS))
    timeout = math.inf if timeout is None else _parse_argument("timeout", timeout, number(0, above=True))
    with open_context(settings, config, quiet, mpi=mpi) as context, ExitStack() as stack:
        _require_optuna()
        validate_searchable(context.settings.params)
        given_space = None if space is None else _read_given_space(space, settings, context)
        context = _choose_scored_rows(context, valid, folds)
        params = context.settings.params
        cv_folds = None if folds is None else Folds.for_cross_validation(folds, params.fold_by)
        validation_sets = {} if cv_folds else parse_validation_sets(valid, params, context.settings.selection)
        config_path = (
            None
            if model is None
            else _lock_outputs(parse_location(model), context, stack, overwrite=overwrite)
        )

        reader = stack.enter_context(open_training_store(data, store, context, overwrite=overwrite))
        custom: dict[str, Any] = {"custom_objective": custom_objective, "custom_metrics": custom_metrics}
        spec = create_spec(data, reader, context, folds=cv_folds, **custom)
        spec = add_validation_sets(spec, validation_sets, context)
        search_space = given_space or create_default_space(spec, _list_given_names(settings, config))
        study_config = StudyConfig(search_space, trial_count, prune, start_time, timeout, callbacks)
        permissions = gather_permissions(reader, context)
        checkpoint = None
        if model is not None:
            base_path = get_checkpoint_base(parse_location(model))
            checkpoint = create_study_checkpoint(base_path, spec, context, study_config, permissions)

        study, usage = stack.enter_context(run_study(spec, context, study_config, checkpoint))
        best, (ensemble, *_) = study.get_best()
        metric = next(reversed(ensemble.history))
        if cv_folds:
            round_count = best.best_round_count
            context = _replace_params(context, **best.params, rounds=round_count, early_stopping_rounds=None)
            context.reporter.log_info(f"Training on all rows with the settings of trial {best.number}.")
            final_spec = create_spec(data, reader, context, **custom)
            (ensemble,) = run_training(final_spec, context, (), None, lambda result: result.models)
        else:
            ensemble = _truncate_model(ensemble, best.best_round_count)
        best_model = Model(ensemble, permissions=permissions)
        best_settings = dict(ensemble.params)
        if model is not None and config_path is not None and context.communicator.rank == 0:
            best_model.save(model, overwrite=overwrite)
            write_config(config_path, best_settings, permissions)
        return TuneResult(
            model=best_model,
            settings=best_settings,
            best_trial=best,
            trials=study.trials,
            metric=metric,
            space=search_space,
            config_path=config_path,
            concurrent_trials=usage.concurrent_trial_count,
            bytes_read=usage.bytes_read,
        )


def _parse_argument(name: str, value: Any, parse: Parser) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{name} cannot be {value!r}: {error}") from None


def _require_optuna() -> None:
    """Import it now, so that its absence is reported before the ingest, and its memory is measured."""
    try:
        importlib.import_module("optuna")
    except ImportError:
        raise InputError("tune needs Optuna. Install it with `pip install 'ooc-boost[tune]'`.") from None


def _list_given_names(settings: Mapping[str, Any], config: PathArgument | None) -> set[str]:
    """Return the settings that have a value, even the default, in `settings` or the valid file `config`."""
    keys = [key for key, value in settings.items() if value is not None]
    if config is not None:
        keys += tomllib.loads(Path(config).read_text(encoding="utf-8-sig"))
    return {get_setting_name(key.replace("-", "_")) for key in keys}


def _read_given_space(
    source: Mapping[str, Any] | PathArgument, settings: Mapping[str, Any], context: ExecutionContext
) -> SearchSpace:
    """The space overrides the config file, so that the config of one study can start the next."""
    space = read_space(source if isinstance(source, Mapping) else Path(source))
    if conflicts := sorted(space.keys() & _list_given_names(settings, None)):
        raise InputError(f"{conflicts[0]} has a given value, and is in the search space. Leave out one.")
    if "eta" in space and context.settings.params.eta_schedule:
        raise InputError("eta is in the search space, and --eta-schedule overrides it. Leave out one.")
    return space


def _choose_scored_rows(context: ExecutionContext, valid: Any, folds: int | None) -> ExecutionContext:
    """Return `context`, with the default `valid_fraction` if nothing else gives the trials a score."""
    params = context.settings.params
    has_sets = bool(parse_validation_sets(valid, replace(params, early_stopping_rounds=None)))
    is_scored = has_sets or (params.valid_fraction, context.settings.selection.valid_where) != (None, None)
    if folds is not None and is_scored:
        raise InputError("With --folds, trials are scored on the folds. Leave out the other validation data.")
    if folds is not None or is_scored:
        return context
    return _replace_params(context, valid_fraction=_DEFAULT_VALID_FRACTION)


def _replace_params(context: ExecutionContext, **values: Any) -> ExecutionContext:
    params = replace(context.settings.params, **values)
    return replace(context, settings=replace(context.settings, params=params))


def _lock_outputs(
    model_path: Location, context: ExecutionContext, stack: ExitStack, *, overwrite: bool
) -> Location:
    """On rank 0, lock the model and its config until `stack` closes. Return the path of the config."""
    if model_path.suffix == ".toml":
        raise InputError(f"{model_path} is where the config would go. End the model's name in .json or .ubj.")
    config_path = parse_location(f"{str(model_path).removesuffix(model_path.suffix)}.toml")
    if context.communicator.rank == 0:
        stack.enter_context(lock_output(model_path, MODEL_FILE, overwrite=overwrite))
        stack.enter_context(lock_output(config_path, CONFIG_FILE, overwrite=overwrite))
    return config_path


def _truncate_model(ensemble: Ensemble, round_count: int) -> Ensemble:
    """Return the model that `train` gives for `round_count` rounds."""
    return replace(
        ensemble,
        trees=ensemble.trees[: round_count * ensemble.trees_per_round],
        history={name: curve[:round_count] for name, curve in ensemble.history.items()},
    )
