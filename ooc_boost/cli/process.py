"""Settings for the whole process, which a command may change and a library may not."""

import argparse
import contextlib
import gc
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

lazy from numba.core import event

from ooc_boost.runtime.messages import is_command_line
from ooc_boost.runtime.progress import Reporter
lazy from ooc_boost.api.context import limits_whole_process

_OBJECTS_PER_COLLECTION = 20_000
# After an interrupt, the process exits without cleanup if it is still compiling after this time.
_EXIT_TIMEOUT_SECONDS = 1.0


@contextlib.contextmanager
def configure_process(arguments: argparse.Namespace, *, owns_process: bool) -> Iterator[None]:
    """Mark the body as a command. With `owns_process`, also configure libraries, limits and signals."""
    if owns_process:
        _configure_libraries()  # before the first use of a lazy import, which loads those libraries
        _raise_open_file_limit()
        _install_compiler_hooks(arguments)
    with limits_whole_process.set(True), is_command_line.set(True):
        if owns_process:
            gc.freeze()  # The API is imported by now, and its objects are never garbage.
        yield


def _configure_libraries() -> None:
    # `ThreadPool` does all parallel work, and with a single allocator each phase reuses freed memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    gc.set_threshold(_OBJECTS_PER_COLLECTION)  # Importing and compiling make many objects and little garbage.
    # numba loads these if they are installed. No kernel uses them, and they cost time and memory.
    for name in "scipy", "coverage":
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def _raise_open_file_limit() -> None:
    """A store keeps a file open for each shard and append."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _install_compiler_hooks(arguments: argparse.Namespace) -> None:
    """Report the first compilation, and install signal handlers that do not wait for the compiler."""

    class CompileListener(event.Listener):
        depth = 0
        has_reported = False

        def on_start(self, _: Any) -> None:
            self.depth += 1
            if not self.has_reported:
                self.has_reported = True
                Reporter(quiet=arguments.quiet).log_info(
                    "Compiling kernels for this machine. Later runs reuse them."
                )

        def on_end(self, _: Any) -> None:
            self.depth -= 1

    listener = CompileListener()
    event.register("numba:compile", listener)

    def abort_if_compiling() -> None:
        time.sleep(_EXIT_TIMEOUT_SECONDS)
        if listener.depth:
            os._exit(130)  # Safe at any point: outputs are written atomically.

    def handle_signal(*_: object) -> None:
        # A closing terminal and its shell each send SIGHUP, and the second must not abort the checkpoint.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        threading.Thread(target=abort_if_compiling, daemon=True).start()
        raise KeyboardInterrupt

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, handle_signal)
