"""Generate data, and time ooc_boost beside XGBoost, LightGBM, hessboost and FerrisBoost on it.

examples:
  python -m tools.bench generate dense --data data
  python -m tools.bench train dense --data data --repeat 3
  python -m tools.bench train nine --data data --rows 500000 --json nine.json
  python -m tools.bench train dense --data data --reuse-peers --keep-store --ours='--codec lz4'
  python -m tools.bench train dense --data data --rows 42000000 --leave 3GiB \\
      --contenders ours xgboost-external --ours='--memory 2.5GiB'
  python -m tools.bench vary dense --data data --rounds 4
  python -m tools.bench arrays dense --data data --rows 10000 --rounds 100
  python -m tools.bench predict dense --data data --rows 1000000 --rounds 500
  python -m tools.bench loss dense click-log multiclass ranking --data data --plot loss.png
  python -m tools.bench loss flights.parquet --label delay --data data --contenders sampled \\
      --sampling='--subsample 0.25 --resample-interval 16' --sampled-rounds 400
"""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ooc_boost.params.values import integer, parse_size
from tools.bench import report
from tools.bench.comparison import compare_contenders, warm_up
from tools.bench.contenders import OOC_BOOST, PEERS, RunOptions
from tools.bench.datasets import Dataset, ensure_dataset
from tools.bench.environment import describe_environment, format_environment
from tools.bench.job import Job
from tools.bench.shapes import SECOND_SUFFIX, SHAPE_SETS, SHAPES

# Only these load the peer libraries into this process.
lazy from tools.bench import in_process, time_to_loss, variations

_LOSS_CONTENDERS = ("xgboost", "xgboost-external", "unsampled", "sampled")
_DEFAULT_SAMPLING = "--subsample 0.25 --resample-interval 16"


def main(arguments: list[str] | None = None) -> int:
    options = _build_parser().parse_args(arguments)
    if options.command == "generate":
        for dataset in _iter_datasets(options):
            print(dataset.train, dataset.held_out, sep="\n")
        return 0
    print(format_environment())
    if options.command == "loss":
        time_to_loss.run_benchmark(options)
        return 0
    output: dict[str, Any] = {
        "arguments": arguments or sys.argv[1:],
        "environment": describe_environment(),
        "benchmarks": [],
    }
    for dataset in _iter_datasets(options):
        job = _build_job(dataset, options)
        table, results = _run_benchmark(dataset, job, options)
        print(
            f"\n{dataset.name}: {dataset.n_rows:,} rows, {dataset.shape.description}\n\n{table}", flush=True
        )
        output["benchmarks"].append(
            {"shape": dataset.name, "rows": dataset.n_rows, "job": asdict(job), "results": results}
        )
        if options.json:
            options.json.write_text(json.dumps(output, indent=1))
    return int(any(result.get("error") for entry in output["benchmarks"] for result in entry["results"]))


def _iter_datasets(options: argparse.Namespace) -> Iterator[Dataset]:
    data = options.data.resolve()
    for shape_argument in options.shapes:
        for name in SHAPE_SETS.get(shape_argument, [shape_argument]):
            n_rows = options.rows or round(SHAPES[name].n_rows * options.scale)
            yield ensure_dataset(name, data, n_rows, options.seed, options.row_group_rows, options.threads)


def _build_job(dataset: Dataset, options: argparse.Namespace) -> Job:
    option_names = ("rounds", "max_depth", "max_bin", "eta", "tree_method", "threads", "validate")
    return Job(
        train=str(dataset.train),
        held_out=str(dataset.held_out),
        objective=dataset.shape.objective,
        n_classes=dataset.shape.n_classes,
        **{name: getattr(options, name) for name in option_names},
    )


def _run_benchmark(dataset: Dataset, job: Job, options: argparse.Namespace) -> report.Report:
    if options.command == "train":
        return _benchmark_training(dataset, job, options)

    commands = {
        "arrays": in_process.benchmark_training,
        "predict": in_process.benchmark_prediction,
        "vary": variations.benchmark_variations,
    }
    return commands[options.command](job, options.repeat)


def _benchmark_training(dataset: Dataset, job: Job, options: argparse.Namespace) -> report.Report:
    available = (OOC_BOOST, *PEERS) if job.tree_method == "hist" else (OOC_BOOST, "xgboost")
    contenders = list(dict.fromkeys(options.contenders or available))
    if not set(contenders) <= set(available):
        sys.exit(f"Only {' and '.join(available)} have --tree-method {job.tree_method}.")
    shape = dataset.shape
    if job.is_text or shape.has_strings or job.objective != "binary:logistic":
        contenders = [name for name in contenders if name != "ferrisboost"]  # It has none of these.
    store = dataset.directory / "store" if options.keep_store else None
    flags = shlex.split(options.extra_flags)
    run_options = RunOptions(
        dataset.directory.parent, flags, store, options.leave, options.time_limit, options.touch or 0
    )
    if OOC_BOOST in contenders and not options.no_warm_up:
        warm_up(job, run_options)
    results = compare_contenders(
        contenders, job, run_options, options.repeat, dataset.directory, options.reuse_peers
    )
    return report.format_results(results, job.metric), report.to_records(results)


def _build_parser() -> argparse.ArgumentParser:
    shapes = "\n".join(
        f"  {name:16} {shape.n_rows:>11,} rows, {shape.description}"
        for name, shape in SHAPES.items()
        if not name.endswith(SECOND_SUFFIX)
    )
    help_options: dict[str, Any] = {
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "epilog": f"shapes ('nine' stands for the first nine, and the suffix {SECOND_SUFFIX} selects the "
        f"second generator):\n{shapes}",
    }
    parser = argparse.ArgumentParser("python -m tools.bench", description=__doc__, **help_options)
    commands = parser.add_subparsers(dest="command", required=True)

    data_options = argparse.ArgumentParser(add_help=False)
    add = data_options.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="where generated files are kept and reused")
    add("--rows", type=integer(100), help="training rows, in place of the shape's own number")
    add("--seed", type=integer(0), default=0, help="of the data")
    add("--row-group-rows", type=integer(1), metavar="N", help="rows in a Parquet row group")
    add("--threads", type=integer(1), default=len(os.sched_getaffinity(0)), help="default: all cores")
    shape_options = argparse.ArgumentParser(add_help=False, parents=[data_options])
    shape_options.add_argument("--scale", type=float, default=1, help="multiplies the shapes' row counts")
    shape_options.add_argument("shapes", nargs="+", choices=[*SHAPES, *SHAPE_SETS], metavar="SHAPE")
    commands.add_parser(
        "generate", parents=[shape_options], help="write the files and print their paths", **help_options
    )

    tree_options = argparse.ArgumentParser(add_help=False)
    add = tree_options.add_argument
    add("--max-depth", type=integer(1), default=8, help="default: %(default)s")
    add("--max-bin", type=integer(3), default=256, help="default: %(default)s")
    add("--eta", type=float, default=0.1, help="default: %(default)s")
    _add_loss_arguments(
        commands.add_parser(
            "loss", parents=[data_options, tree_options], help="time to a held-out loss", **help_options
        )
    )

    training_options = argparse.ArgumentParser(add_help=False, parents=[shape_options, tree_options])
    add = training_options.add_argument
    add("--rounds", type=integer(2), default=20, help="default: %(default)s")
    add("--tree-method", choices=["hist", "approx", "exact"], default="hist")
    add("--repeat", type=integer(1), default=3, help="alternating runs; default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="also write every run, with versions and hardware")

    training_options.set_defaults(validate=False)
    commands.add_parser(
        "arrays", parents=[training_options], help="time training from arrays, warm", **help_options
    )
    commands.add_parser(
        "vary", parents=[training_options], help="time a tree under one change at a time", **help_options
    )
    commands.add_parser("predict", parents=[training_options], help="time prediction, warm", **help_options)

    train = commands.add_parser(
        "train", parents=[training_options], help="time training from files", **help_options
    )
    add = train.add_argument
    add("--validate", action="store_true", help="score the held-out rows in every round")
    add("--contenders", nargs="+", choices=[OOC_BOOST, *PEERS], help="default: all that have the tree method")
    add(
        "--ours",
        dest="extra_flags",
        default="",
        metavar="FLAGS",
        help="more flags for ooc-boost train, as --ours='--codec lz4'",
    )
    add("--leave", type=parse_size, metavar="SIZE", help="hold all memory but this much during each run")
    add("--touch", type=parse_size, metavar="SIZE", help="use and free this much memory before each run")
    add("--time-limit", type=integer(1), metavar="SECONDS", help="give up on a run that takes longer")
    add("--reuse-peers", action="store_true", help="take a peer's last runs of the same job, if any")
    add("--keep-store", action="store_true", help="ingest once, so that runs start from our store")
    add("--no-warm-up", action="store_true", help="skip the short untimed run that compiles our kernels")
    return parser


def _add_loss_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(default_sampling=_DEFAULT_SAMPLING)
    add = parser.add_argument
    add("shapes", nargs="+", metavar="SHAPE|FILE", help="a shape, or a Parquet or CSV file with --label")
    add("--label", metavar="COLUMN", help="of a file; it is fitted with squared error")
    add("--positive-above", type=float, metavar="X", help="classify whether the label of a file exceeds X")
    add(
        "--contenders",
        nargs="*",
        choices=_LOSS_CONTENDERS,
        default=_LOSS_CONTENDERS,
        help="those to run; the others are reported from their cached curves. Default: all",
    )
    add("--rounds", type=integer(2), default=300, help="default: %(default)s")
    add("--sampled-rounds", type=integer(2), metavar="N", help="default: --rounds")
    add(
        "--sampling",
        action="append",
        metavar="FLAGS",
        help=f"flags of a run with gradient-based sampling; repeatable. Default: '{_DEFAULT_SAMPLING}'",
    )
    add("--read-limit", type=parse_size, default="125MB", metavar="RATE", help="ours; default: %(default)s")
    add(
        "--targets",
        nargs="+",
        type=integer(1),
        default=[100, 300],
        metavar="N",
        help="the rounds of XGBoost whose losses are the targets; default: 100 300",
    )
    add("--plot", type=Path, metavar="FILE", help="draw loss against seconds")
    add("--json", type=Path, metavar="FILE", help="also write every curve, with versions and hardware")


if __name__ == "__main__":
    sys.exit(main())
