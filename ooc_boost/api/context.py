"""Creating an `ExecutionContext` from the keyword arguments of a public function."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from ooc_boost.params import Settings
from ooc_boost.runtime.messages import is_command_line
from ooc_boost.runtime.progress import Reporter
lazy from ooc_boost.fileio.container import translate_write_errors
lazy from ooc_boost.fileio.locations import require_local_path
lazy from ooc_boost.fileio.scratch_directory import create_scratch_directory, scratch_setting
lazy from ooc_boost.kernels.cache import watch_cache_misses
lazy from ooc_boost.runtime.communicator import Communicator
lazy from ooc_boost.runtime.context import ExecutionContext
lazy from ooc_boost.runtime.memory import Budget
lazy from ooc_boost.runtime.mpi import open_communicator
lazy from ooc_boost.runtime.thread_pool import ThreadPool

PathArgument = str | PathLike[str]


# Set by the command line, whose memory limit covers the whole process.
limits_whole_process: ContextVar[bool] = ContextVar("limits_whole_process", default=False)


@contextmanager
def open_context(
    arguments: Mapping[str, Any], config: PathArgument | None, quiet: bool | None, *, mpi: bool = False
) -> Iterator[ExecutionContext]:
    """Read the settings from `arguments` and the TOML file `config`, and start the threads and MPI.

    If `quiet` is None, only compilation and long steps are shown, on a terminal or in a notebook.
    """
    with ExitStack() as stack:
        mpi_communicator = stack.enter_context(open_communicator()) if mpi else None
        settings = Settings.read(
            arguments, None if config is None else require_local_path(config, "--config")
        )
        resources = settings.resources
        local_rank_count = 1
        if mpi_communicator is not None:
            local_rank_count, thread_count = mpi_communicator.count_local_resources()
            if (resources.threads or 0) <= 0:
                resources = replace(resources, threads=thread_count)
        communicator = mpi_communicator or Communicator()
        budget = Budget.from_resources(
            resources, whole_process=limits_whole_process.get(), n_processes=local_rank_count
        )
        if (scratch := resources.scratch) is not None:
            with translate_write_errors(scratch):
                scratch.mkdir(parents=True, exist_ok=True)
        stack.enter_context(scratch_setting.set(scratch))
        thread_pool = stack.enter_context(ThreadPool(budget.n_threads))
        reporter = Reporter(quiet=communicator.rank > 0 or quiet, emit_warnings=communicator.rank == 0)
        if not is_command_line.get():  # A command reports compilation for its whole process.
            stack.enter_context(watch_cache_misses(reporter.report_compilation))
        for warning in settings.warnings:
            reporter.warn(warning)
        yield ExecutionContext(
            settings, budget.subtract(communicator.memory), thread_pool, reporter, communicator
        )


def get_scratch_directory(context: ExecutionContext) -> Path:
    """Return the directory for temporary files outside a store."""
    with scratch_setting.set(context.settings.resources.scratch):
        return create_scratch_directory()
