"""The `compile-kernels` command, which fills the kernel cache."""

import os
import warnings
from argparse import ArgumentParser, Namespace

from ooc_boost.cli.options import Command, CommandResult, add_settings
from ooc_boost.errors import InputError, OocBoostWarning
from ooc_boost.params import Resources
from ooc_boost.runtime.messages import is_command_line
from ooc_boost.runtime.progress import Reporter
lazy from ooc_boost.api.context import limits_whole_process, open_context
lazy from ooc_boost.api.stores import create_temporary_directory
lazy from ooc_boost.api.workloads import WORKLOADS
lazy from ooc_boost.fileio.container import translate_write_errors
lazy from ooc_boost.kernels.cache import get_cache_directory


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--serving", action="store_true", help="Compile only what predicting and explaining need."
    )
    add_settings(parser, Resources, ("scratch",))


def _run_compile_kernels(arguments: Namespace) -> CommandResult:
    cache_directory = get_cache_directory()
    with translate_write_errors(cache_directory):
        cache_directory.mkdir(parents=True, exist_ok=True)
    if not os.access(cache_directory, os.W_OK):
        raise InputError(f"Cannot write to {cache_directory}. Set NUMBA_CACHE_DIR to a writable directory.")
    earlier_entries = set(cache_directory.iterdir())
    workloads = [workload for workload in WORKLOADS if workload.is_serving or not arguments.serving]
    with (
        Reporter(quiet=arguments.quiet).track_progress("Compiling", len(workloads), "step") as advance,
        # The workloads are library calls, whose warnings are about generated data.
        is_command_line.set(False),
        limits_whole_process.set(False),
        warnings.catch_warnings(action="ignore", category=OocBoostWarning),
        open_context({"scratch": arguments.scratch}, None, quiet=True) as context,
    ):
        for index, workload in enumerate(workloads):
            advance(index, workload.name)
            with create_temporary_directory(context) as directory:
                workload.run(directory)
    entries = set(cache_directory.iterdir())
    added_count = len(entries - earlier_entries)
    return CommandResult(
        {"directory": str(cache_directory), "entries": len(entries), "added": added_count},
        f"Added {added_count} kernels to {cache_directory}, which has {len(entries)}.",
    )


COMMANDS = [
    Command(
        "compile-kernels",
        "Fill the kernel cache, so that later runs compile nothing.",
        ("compile-kernels", "compile-kernels --serving"),
        _add_arguments,
        _run_compile_kernels,
    )
]
