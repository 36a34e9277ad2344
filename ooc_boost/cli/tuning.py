"""Commands that measure disks and codecs, and move stores."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ooc_boost.cli.options import (
    Command,
    CommandResult,
    add_config,
    add_overwrite,
    add_settings,
    get_settings,
)
from ooc_boost.errors import InputError
from ooc_boost.params import InputOptions, Resources, StoreOptions, TrainParams
lazy from ooc_boost.api.tuning import bench_codecs, reshard, tune_shards
lazy from ooc_boost.cli.tuning_reports import format_codec_report, format_reshard_result, format_tuning
lazy from ooc_boost.tuning.layout_file import format_layout_toml

_PASS_COST_PARAMS = (
    "objective",
    "max_depth",
    "max_leaves",
    "grow_policy",
    "max_bin",
    "max_categories",
    "num_class",
    "subsample",
    "sampling_method",
    "resample_interval",
)


def _get_given_arguments(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _add_tune_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("directories", nargs="*", metavar="DIR", help="One on each disk. Default: the shards of --config.")
    add("--output", metavar="FILE", help="Write the layout here, as TOML. Default: print it.")
    add(
        "--read-limit",
        dest="limits",
        action="append",
        default=[],
        metavar="[DIR=]RATE",
        help="The most bytes per second to read from each directory, or from one. Repeatable.",
    )
    add("--store-size", metavar="SIZE", help="The blocks and pages to come; a disk gets no more than fits.")
    add("--pages-size", metavar="SIZE", help="The pages on disk, as --dry-run prints them, to time a round.")
    add("--probe-size", metavar="SIZE", help="The most to write to each disk for measuring. Default: 512MiB.")
    add("--seconds", metavar="X", help="The length of each trial. Default: 0.2.")
    add_overwrite(parser)
    add_config(parser)
    add_settings(parser, Resources, ("memory", "threads"))
    add_settings(parser, TrainParams, ("resample_interval",))


def _parse_read_limits(directories: list[str], limits: list[str]) -> tuple[list[dict[str, str]], str | None]:
    """Return a shard table for each directory, with its read limit, and the limit for all directories."""
    rates = {
        Path(directory).resolve() if directory else None: rate
        for directory, _, rate in (limit.rpartition("=") for limit in limits)
    }
    paths = [Path(directory).resolve() for directory in directories]
    if unknown := [path for path in rates if path is not None and path not in paths]:
        raise InputError(f"--read-limit names {unknown[0]}, which is not among the directories to measure.")
    tables = [
        {"path": directory} | ({"read_limit": rates[path]} if path in rates else {})
        for directory, path in zip(directories, paths, strict=True)
    ]
    return tables, rates.get(None)


def _run_tune_shards(arguments: Namespace) -> CommandResult:
    directories, limit = _parse_read_limits(arguments.directories, arguments.limits)
    tuning = tune_shards(
        directories,
        read_limit=limit,
        **_get_given_arguments(
            arguments, "output", "store_size", "pages_size", "probe_size", "seconds", "overwrite"
        ),
        **get_settings(arguments),
    )
    ending = (
        f"Wrote {arguments.output}."
        if arguments.output
        else "\n" + format_layout_toml(tuning.shards).rstrip()
    )
    return CommandResult({**asdict(tuning), "output": arguments.output}, f"{format_tuning(tuning)}\n{ending}")


def _add_reshard_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="The store's directory.")
    add_config(parser)
    add_settings(parser, StoreOptions, ("shard", "codec"))
    add_settings(parser, Resources, ("memory", "threads", "read_limit"))


def _run_reshard(arguments: Namespace) -> CommandResult:
    result = reshard(arguments.store, **get_settings(arguments))
    return CommandResult({"store": arguments.store, **asdict(result)}, format_reshard_result(result))


def _add_bench_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="A store, or files, directories and globs.")
    add("--disk-speed", metavar="RATE", help="Such as 200MB, in a second. Default: the shards are measured.")
    add("--codec", dest="codecs", action="append", metavar="X", help="Try only this codec. Repeatable.")
    add(
        "--block-rows",
        dest="block_sizes",
        action="append",
        metavar="N",
        help="Try only this block size. Repeatable. Default: 4096, 16384 and 65536.",
    )
    add("--csv", metavar="FILE", help="Write the figures as CSV.")
    add("--plot", metavar="FILE", help="Draw them as .png, .svg or .pdf. Needs matplotlib.")
    add_overwrite(parser)
    add_config(parser)
    add_settings(parser, InputOptions)
    add_settings(parser, StoreOptions, ("shard",))
    add_settings(parser, Resources, ("memory", "threads", "scratch", "read_limit"))
    add_settings(parser, TrainParams, _PASS_COST_PARAMS)


def _run_bench_codecs(arguments: Namespace) -> CommandResult:
    report = bench_codecs(
        arguments.data,
        **_get_given_arguments(arguments, "codecs", "block_sizes", "disk_speed", "csv", "plot", "overwrite"),
        **get_settings(arguments),
    )
    return CommandResult(asdict(report), format_codec_report(report))


TUNE_SHARDS = Command(
    "tune-shards",
    "Measure directories past the page cache, and choose a shard layout for them.",
    (
        "tune-shards /mnt/nvme /mnt/ssd /mnt/hdd --output layout.toml",
        "tune-shards /mnt/nvme /mnt/shared --read-limit /mnt/shared=50MB --store-size 800GB",
    ),
    _add_tune_arguments,
    _run_tune_shards,
)
RESHARD = Command(
    "reshard",
    "Move a store to other shards or another codec, without its source files.",
    (
        "reshard clicks --config layout.toml",
        "reshard clicks --shard /mnt/nvme=3 --shard /mnt/hdd",
        "reshard clicks --codec lz4",
    ),
    _add_reshard_arguments,
    _run_reshard,
)
BENCH_CODECS = Command(
    "bench-codecs",
    "Try codecs on a sample of the data, predict the time of a round, and recommend one.",
    (
        "bench-codecs data/ --label y --plot codecs.png",
        "bench-codecs clicks --disk-speed 150MB --codec zstd:1 --codec zstd:12 --csv codecs.csv",
    ),
    _add_bench_arguments,
    _run_bench_codecs,
)
COMMANDS = [TUNE_SHARDS, RESHARD, BENCH_CODECS]
