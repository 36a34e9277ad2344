"""Commands that create, inspect and maintain stores."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ooc_boost.cli.models import add_model_arguments, inspect_model
from ooc_boost.cli.options import (
    Command,
    CommandResult,
    add_config,
    add_settings,
    format_flag,
    get_settings,
    parse_count,
)
from ooc_boost.errors import CorruptionError, InputError
from ooc_boost.fileio.locations import is_url
from ooc_boost.params import InputOptions, Resources, StoreOptions
lazy from ooc_boost.api import Store, ingest
lazy from ooc_boost.cli.store_report import format_store_report
lazy from ooc_boost.runtime.memory import format_size

_MAX_ERRORS_SHOWN = 20


def _add_ingest_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="A file, directory or glob.")
    parser.add_argument("--store", required=True, metavar="DIR", help="The store's directory.")
    parser.add_argument(
        "--append", action="store_true", help="Add the files that the store does not have yet."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace the store that is there.")
    parser.add_argument(
        "--sync",
        action="store_true",
        help="Mirror the sources: add new files, and drop the rows of removed or changed ones.",
    )
    parser.add_argument(
        "--rebin",
        action="store_true",
        help="With --sync: choose new bins from the current rows, and free all dropped rows.",
    )
    parser.add_argument(
        "--allow-shrink",
        action="store_true",
        help="With --sync: accept sources that lost over half of their bytes, or an empty directory.",
    )
    add_config(parser)
    add_settings(parser, InputOptions)
    add_settings(parser, StoreOptions)
    add_settings(parser, Resources, ("memory", "threads", "scratch", "checkpoint_seconds"))


def _run_ingest(arguments: Namespace) -> CommandResult:
    store = ingest(
        arguments.sources,
        arguments.store,
        append=arguments.append,
        overwrite=arguments.overwrite,
        sync=arguments.sync,
        rebin=arguments.rebin,
        allow_shrink=arguments.allow_shrink,
        **get_settings(arguments),
    )
    return CommandResult({"store": str(store.path), "rows": store.n_rows}, "")


def _get_resources(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("memory", "threads", "quiet")}


def _add_inspect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="STORE|MODEL", help="A store's directory or a model's file.")
    parser.add_argument_group("For a store").add_argument(
        "--columns",
        type=parse_count,
        default=200,
        metavar="N",
        help="The most columns to show. Default: 200.",
    )
    add_model_arguments(parser)
    add_settings(parser, Resources, ("memory", "threads"))


def _run_inspect(arguments: Namespace) -> CommandResult:
    if not is_url(arguments.path) and not Path(arguments.path).exists():
        raise InputError(f"There is no store or model at {arguments.path}.")
    if not Path(arguments.path).is_dir():
        return inspect_model(arguments)
    for name in ("top", "tree", "depth", "plot_importance", "plot_curve"):
        if getattr(arguments, name) is not None:
            raise InputError(f"{format_flag(name)} is for a model, and {arguments.path} is a directory.")
    fields = Store(arguments.path).describe(arguments.columns, **_get_resources(arguments))
    return CommandResult(fields, format_store_report(fields))


def _add_verify_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="The store's directory.")
    add_settings(parser, Resources, ("memory", "threads"))


def _truncate_errors(errors: list[str]) -> list[str]:
    if (omitted_count := len(errors) - _MAX_ERRORS_SHOWN) <= 0:
        return errors
    return [*errors[:_MAX_ERRORS_SHOWN], f"There are {omitted_count:,} more; --json lists them all."]


def _run_verify(arguments: Namespace) -> CommandResult:
    verification = Store(arguments.store).verify(**_get_resources(arguments))
    if not verification and not arguments.json:
        head = f"The store {arguments.store} is damaged. Restore it, or ingest again with --overwrite."
        raise CorruptionError("\n".join([head, *_truncate_errors(verification.damage)]))
    size = format_size(verification.n_bytes)
    checked = f"{verification.n_blocks:,} blocks and {verification.n_pages:,} pages ({size})"
    lines = [*_truncate_errors(verification.damaged_pages), f"Checked {checked}. The store is sound."]
    if verification.damaged_pages:
        lines[-1] = f"Checked {checked}. The blocks are sound, and training derives the damaged pages again."
    return CommandResult(
        {"sound": bool(verification), **asdict(verification)},
        "\n".join(lines),
        exit_status=int(not verification),
    )


def _add_clean_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("stores", nargs="+", metavar="STORE", help="A store's directory.")
    parser.add_argument("--delete", action="store_true", help="Remove the whole store, in every shard.")


def _run_clean(arguments: Namespace) -> CommandResult:
    stores = [Store(path) for path in dict.fromkeys(arguments.stores)]
    freed_bytes = sum(store.delete() if arguments.delete else store.clean() for store in stores)
    return CommandResult({"freed_bytes": freed_bytes}, f"Freed {format_size(freed_bytes)}.")


INGEST = Command(
    "ingest",
    "Read source files once into a store of compressed, presorted blocks.",
    (
        "ingest data/ --label y --store clicks",
        "ingest 'logs/*.libsvm.gz' --store clicks --shard /mnt/nvme=3 --shard /mnt/hdd --codec lz4",
        "ingest data/ --store clicks --append",
        "ingest data/ --store clicks --sync",
    ),
    _add_ingest_arguments,
    _run_ingest,
)
INSPECT = Command(
    "inspect",
    "Show a store's columns, labels and shards, or a model's features and trees.",
    ("inspect clicks", "inspect m.json --by gain --top 10", "inspect m.json --tree 0 --depth 3"),
    _add_inspect_arguments,
    _run_inspect,
)
VERIFY = Command(
    "verify",
    "Read every block and derived page of a store, and name all that is damaged.",
    ("verify clicks",),
    _add_verify_arguments,
    _run_verify,
)
CLEAN = Command(
    "clean",
    "Free disk space: a store's derived pages and unfinished work, or the whole store.",
    ("clean clicks", "clean --delete ooc-stores/*"),
    _add_clean_arguments,
    _run_clean,
)
COMMANDS = [INGEST, INSPECT, VERIFY, CLEAN]
