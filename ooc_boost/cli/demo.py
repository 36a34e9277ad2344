"""The `demo` command: ingest, train and evaluate on generated data."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from ooc_boost.cli.options import Command, CommandResult, add_settings, format_flag, get_settings, parse_count
from ooc_boost.errors import InputError
from ooc_boost.params import Resources
lazy from ooc_boost.api import ingest, train
lazy from ooc_boost.api.context import open_context
lazy from ooc_boost.api.stores import create_temporary_directory
lazy from ooc_boost.fileio.output_guard import validate_output_directory
lazy from ooc_boost.runtime.progress import Reporter
lazy from ooc_boost.sources.arrow import from_numpy

_FEATURE_COUNT = 20
_FILE_ROWS = 100_000
_MIN_ROWS = 1000
_TRAINING_PARAMS: dict[str, Any] = {"rounds": 30, "max_depth": 6, "eval_metric": "auc"}


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=parse_count, default=400_000, metavar="N", help="Default: 400000.")
    parser.add_argument(
        "--keep", metavar="DIR", help="Work in this new directory, and leave the files there."
    )
    add_settings(parser, Resources, ("memory", "threads", "scratch"))


def _write_rows(path: Path, row_count: int, seed: int) -> None:
    """Write features with one decimal and some missing values, and a label that depends on a few of them."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((_FEATURE_COUNT, row_count), np.float32).round(1)
    log_odds = 1.5 * x[0] * x[1] + 2 * np.sin(2 * x[2]) + abs(x[3]) - (x[4] > 0) + 0.5 * x[5]
    x[5:8][random.random((3, row_count)) < 0.2] = np.nan
    columns = {f"x{index}": column for index, column in enumerate(x)}
    columns["y"] = (random.logistic(size=row_count) < log_odds).astype(np.int8)
    table = pa.Table.from_arrays(list(map(from_numpy, columns.values())), list(columns))
    pq.write_table(table, path)


def _run_demo(arguments: Namespace) -> CommandResult:
    if arguments.rows < _MIN_ROWS:
        raise InputError(f"The demo needs at least {_MIN_ROWS} rows. Raise --rows.")
    if arguments.keep is not None:
        directory = Path(arguments.keep)
        validate_output_directory(directory, "--keep")
        return _run_steps(directory, arguments)
    with (
        open_context({"scratch": arguments.scratch}, None, quiet=True) as context,
        create_temporary_directory(context) as directory,
    ):
        return _run_steps(directory, arguments)


def _run_steps(directory: Path, arguments: Namespace) -> CommandResult:
    settings = get_settings(arguments)
    log_info = Reporter(quiet=arguments.quiet).log_info
    row_count = arguments.rows
    log_info(
        f"Writing {row_count:,} rows of {_FEATURE_COUNT} features as Parquet, in "
        f"{shlex.quote(str(directory))}."
    )
    (directory / "train").mkdir(parents=True)
    for index, start in enumerate(range(0, row_count, _FILE_ROWS)):
        _write_rows(directory / f"train/part-{index}.parquet", min(_FILE_ROWS, row_count - start), index + 1)
    _write_rows(test_path := directory / "test.parquet", min(_FILE_ROWS, row_count // 4), 0)

    log_info("\n$ ooc-boost ingest train --label y --store store --shard disk1 --shard disk2")
    shards = [directory / "disk1", directory / "disk2"]
    store = ingest(directory / "train", directory / "store", label="y", shard=shards, **settings)

    flags = " ".join(f"{format_flag(name)} {value}" for name, value in _TRAINING_PARAMS.items())
    log_info(f"\n$ ooc-boost train store --model model.json --valid test.parquet {flags} --no-pin-pages")
    model = train(
        store,
        model=directory / "model.json",
        valid=test_path,
        pin_pages=False,
        **_TRAINING_PARAMS,
        **settings,
    )

    log_info("\n$ ooc-boost eval model.json test.parquet --eval-metric auc --eval-metric logloss")
    result = model.evaluate(test_path, eval_metric=["auc", "logloss"], **settings)
    lines = [
        *(f"{name} {value:.6g}" for name, value in result.metrics.items()),
        f"The label depends on x0 to x5. The model relies most on {', '.join(list(model.importance())[:6])}.",
        "Next, on your own files: ooc-boost train data/ --label y --model m.json",
    ]
    return CommandResult(
        {"rows": row_count, "rounds": model.n_rounds, "metrics": result.metrics}, "\n".join(lines)
    )


DEMO = Command(
    "demo",
    "Generate data, ingest it to two shards, train with the pages streaming from disk, and evaluate.",
    ("demo", "demo --rows 5000000 --memory 512MiB --keep demo"),
    _add_arguments,
    _run_demo,
)
COMMANDS = [DEMO]
