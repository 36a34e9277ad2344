"""Commands that train."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
lazy import statistics

from ooc_boost.cli.options import (
    Command,
    CommandResult,
    add_config,
    add_overwrite,
    add_settings,
    get_settings,
)
from ooc_boost.params.groups import GROUPS
from ooc_boost.runtime.messages import describe_error
lazy from ooc_boost import api
lazy from ooc_boost.api.specs import name_validation_sets
lazy from ooc_boost.cli.plans import format_plan
lazy from ooc_boost.runtime import mpi


def _add_common_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="A store, or files, directories and globs.")
    parser.add_argument(
        "--store", metavar="DIR", help="Where to ingest sources. Default: under ./ooc-stores/."
    )
    parser.add_argument("--log", metavar="FILE", help="Write a line of JSON for each round.")
    parser.add_argument("--mpi", action="store_true", help="Train as one of the ranks that mpiexec started.")
    add_overwrite(parser)
    add_config(parser)
    for group in reversed(GROUPS):
        add_settings(parser, group)


def print_on_root_only(run: Callable[[Namespace], CommandResult]) -> Callable[[Namespace], CommandResult]:
    """Under MPI, rank 0 prints the result, or the error of whichever rank had one."""

    def run_on_rank(arguments: Namespace) -> CommandResult:
        if not arguments.mpi or mpi.get_rank() == 0:
            return run(arguments)
        arguments.quiet = True
        arguments.json = False
        try:
            run(arguments)
        except Exception as error:
            return CommandResult({}, "", describe_error(error)[1])
        return CommandResult({}, "")

    return run_on_rank


def _add_train_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="FILE",
        help="Where to save the model, as XGBoost's JSON, or UBJSON for .ubj. Required.",
    )
    parser.add_argument(
        "--valid", action="append", default=[], metavar="DATA", help="Data to score each round. Repeatable."
    )
    parser.add_argument("--init-model", metavar="FILE", help="Add rounds to this model.")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Only print the plan for memory and disks, and the predicted time.",
    )
    _add_common_arguments(parser)


def _run_train(arguments: Namespace) -> CommandResult:
    if arguments.model is None and not arguments.dry_run:
        arguments.parser.error("the following arguments are required: --model")
    if arguments.dry_run and arguments.mpi:
        arguments.parser.error(
            "--dry-run plans for one process. Leave out --mpi, and give it one rank's files."
        )
    keywords = {
        "valid": name_validation_sets(arguments.valid),
        "store": arguments.store,
        "init_model": arguments.init_model,
        **get_settings(arguments),
    }
    if arguments.dry_run:
        plan = api.plan(arguments.data, **keywords)
        return CommandResult(asdict(plan), format_plan(plan))
    model = api.train(
        arguments.data,
        model=arguments.model,
        log=arguments.log,
        overwrite=arguments.overwrite,
        mpi=arguments.mpi,
        **keywords,
    )
    metrics = model.scores
    lines = [
        f"Saved {model.n_rounds} rounds to {arguments.model}.",
        *(f"{name} {value:.6g}" for name, value in metrics.items()),
    ]
    fields = {
        "model": arguments.model,
        "objective": model.objective,
        "rounds": model.n_rounds,
        "metrics": metrics,
        "time": model.timing,
    }
    return CommandResult(fields, "\n".join(lines))


def _add_cv_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--folds", type=int, default=5, metavar="K", help="How many folds. Default: 5.")
    _add_common_arguments(parser)


def _run_cv(arguments: Namespace) -> CommandResult:
    result = api.cv(
        arguments.data,
        folds=arguments.folds,
        store=arguments.store,
        log=arguments.log,
        overwrite=arguments.overwrite,
        mpi=arguments.mpi,
        **get_settings(arguments),
    )
    means = {name: statistics.fmean(scores) for name, scores in result.scores.items()}
    lines = [
        f"{name} {means[name]:.6g} (std {result.std[name]:.3g}; "
        f"by fold: {', '.join(f'{score:.6g}' for score in scores)})"
        for name, scores in result.scores.items()
    ]
    return CommandResult(
        {"rounds": result.models[0].n_rounds, "metrics": means, "std": result.std, "folds": result.scores},
        "\n".join(lines),
    )


TRAIN = Command(
    "train",
    "Train a model on a store, or on source files, which are ingested first.",
    (
        "train data/ --label y --model m.json",
        "train clicks --model m.json --memory 2GiB --max-depth 8 --eta 0.1 --rounds 500",
        """train sales --where "country == 'DE'" --valid-where "day >= '2025-03-01'" --model m.json""",
        "train data/ --label y --memory 1GiB --dry-run",
        "train train.libsvm --valid test.libsvm --eval-metric auc --early-stopping-rounds 20 --model m.json",
    ),
    _add_train_arguments,
    print_on_root_only(_run_train),
)
CV = Command(
    "cv",
    "Cross-validate on one store. The folds share their passes.",
    (
        "cv data/ --label y --folds 5 --eval-metric auc",
        "cv sales --folds 4 --time-column day",
        "cv sales --fold-column customer",
    ),
    _add_cv_arguments,
    print_on_root_only(_run_cv),
)
COMMANDS = [TRAIN, CV]
