"""The command that searches for training parameters."""

from argparse import ArgumentParser, Namespace
from typing import Any

from ooc_boost.cli.options import (
    Command,
    CommandResult,
    add_config,
    add_overwrite,
    add_settings,
    get_settings,
)
from ooc_boost.cli.tables import format_table
from ooc_boost.cli.training import print_on_root_only
from ooc_boost.params.groups import GROUPS
lazy from ooc_boost.api.search import TuneResult, tune
lazy from ooc_boost.api.specs import name_validation_sets
lazy from ooc_boost.search.trial import Trial


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="A store, or files, directories and globs.")
    parser.add_argument(
        "--model",
        required=True,
        metavar="FILE",
        help="Where to save the best model. Its config gets the same name, with the suffix .toml.",
    )
    parser.add_argument("--trials", type=int, default=50, metavar="N", help="How many trials. Default: 50.")
    parser.add_argument(
        "--space",
        metavar="FILE",
        help="A TOML file of the settings to search. Default: the main ones, except those that you give.",
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="Stop after this time. The same command continues."
    )
    parser.add_argument("--no-prune", action="store_true", help="Run every trial to its last round.")
    parser.add_argument(
        "--valid",
        action="append",
        default=[],
        metavar="DATA",
        help="Data to score on; the last decides. Repeatable. Default: a tenth of the rows is held out.",
    )
    parser.add_argument(
        "--folds", type=int, metavar="K", help="Score by cross-validation, and then train on all rows."
    )
    parser.add_argument(
        "--store", metavar="DIR", help="Where to ingest sources. Default: under ./ooc-stores/."
    )
    parser.add_argument("--mpi", action="store_true", help="Run as one of the ranks that mpiexec started.")
    add_overwrite(parser)
    add_config(parser)
    for group in reversed(GROUPS):
        add_settings(parser, group)


def _run_tune(arguments: Namespace) -> CommandResult:
    result = tune(
        arguments.data,
        trials=arguments.trials,
        model=arguments.model,
        space=arguments.space,
        timeout=arguments.timeout,
        prune=not arguments.no_prune,
        valid=name_validation_sets(arguments.valid),
        folds=arguments.folds,
        store=arguments.store,
        overwrite=arguments.overwrite,
        mpi=arguments.mpi,
        **get_settings(arguments),
    )
    best = result.best_trial
    lines = [
        _format_trials(result),
        "",
        f"Trial {best.number} is the best, with {result.metric} {best.score:.6g}.",
        f"Saved its {result.model.n_rounds} rounds to {arguments.model}, "
        f"and its settings to {result.config_path}.",
    ]
    fields = {
        "model": arguments.model,
        "config": result.config_path,
        "metric": result.metric,
        "best_trial": best.number,
        "score": best.score,
        "settings": result.settings,
        "trials": list(map(_describe_trial, result.trials)),
        "concurrent_trials": result.concurrent_trials,
        "bytes_read": result.bytes_read,
    }
    return CommandResult(fields, "\n".join(lines))


def _describe_trial(trial: Trial) -> dict[str, Any]:
    return {
        "number": trial.number,
        "state": trial.state,
        "score": trial.score,
        "best_rounds": trial.best_round_count,
        "rounds": len(trial.history),
        "seconds": trial.seconds,
        "params": trial.params,
    }


def _format_trials(result: TuneResult) -> str:
    """List the best trial last, nearest to the prompt."""
    rows = [
        [
            str(trial.number),
            trial.state,
            f"{trial.score:.6g}",
            f"{trial.best_round_count}/{len(trial.history)}",
            *(f"{value:g}" if isinstance(value, float) else str(value) for value in trial.params.values()),
        ]
        for trial in sorted(result.trials, key=lambda trial: (trial.best_loss, trial.number), reverse=True)
    ]
    return format_table([["Trial", "State", result.metric, "Rounds", *result.best_trial.params], *rows], 2)


TUNE = Command(
    "tune",
    "Search for the training parameters that score best. Trials share their passes.",
    (
        "tune data/ --label y --trials 50 --model m.json",
        "tune clicks --valid last-day/ --eval-metric auc --rounds 500 --timeout 3600 --model m.json",
        "tune clicks --space space.toml --folds 5 --model m.json",
    ),
    _add_arguments,
    print_on_root_only(_run_tune),
)
COMMANDS = [TUNE]
