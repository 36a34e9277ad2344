"""Running a command in a forked child, with a fault at one of the calls that change the file system."""

import contextlib
import errno
import io
import itertools
import os
import resource
import select
import shlex
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NoReturn
from unittest import mock

from ooc_boost.cli.main import main

_HANG_TIMEOUT_SECONDS = 60
_CRASHED = 70
_ALLOCATING_EVENTS = {"create", "write", "os.mkdir", "pwrite", "pwritev", "fsync"}
_STEP_COUNT_PREFIX = "\nsteps: "


@dataclass(frozen=True)
class CommandResult:
    status: int  # negative for a signal
    output: str
    seconds: float = 0.0
    n_steps: int = 0

    @property
    def outcome(self) -> str:
        return {0: "identical result", -signal.SIGKILL: "killed"}.get(self.status, "clear error")


@dataclass
class Fault:
    """A hook that is called before each step. This base class injects no fault."""

    step: int = 0

    def __call__(self, step: int, event: str) -> None:
        pass


class KillAtStep(Fault):
    def __call__(self, step: int, event: str) -> None:
        if step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


class FullDisk(Fault):
    def __call__(self, step: int, event: str) -> None:
        if step >= self.step:
            # Python cannot intercept buffered writes, so a file size limit makes them fail.
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
            if event in _ALLOCATING_EVENTS - {"write"}:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@dataclass
class MissingDirectory(Fault):
    directory: Path = Path()
    moved_path: Path = Path()

    def __call__(self, step: int, event: str) -> None:
        if step == self.step and self.directory.exists():
            self.directory.rename(self.moved_path)


def fsync(descriptor: int) -> None:
    """Replaces os.fsync. No trial simulates power loss, so syncing would not change any result."""


def _install_fault(fault: Fault) -> Callable[[], int]:
    """Install `fault` for the rest of this process, and return a function that counts the steps so far."""
    steps = itertools.count()

    def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int) and arguments[2] & os.O_ACCMODE:
            fault(next(steps), "create")
            fault(next(steps), "write")
        elif event == "os.mkdir" and os.path.lexists(arguments[0]):
            return
        elif event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            fault(next(steps), event)

    def wrap_call(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: (fault(next(steps), call.__name__), call(*arguments))[1]

    os.pwrite = wrap_call(os.pwrite)
    os.pwritev = wrap_call(os.pwritev)
    os.fsync = wrap_call(fsync)
    sys.addaudithook(handle_audit_event)
    return steps.__next__


def _run_command(command: str) -> int:
    """Run `command`. Tiny data always fits in memory, so --scratch forces the row state to spill.

    A command that names the daily files gets small pages, so that some can be reused after a sync.
    """
    spilling = mock.patch(
        "ooc_boost.gradients.row_state.select_evenly", lambda sizes, _: [False] * len(sizes)
    )
    small_pages = mock.patch("ooc_boost.pages.row_offsets._MIN_PAGE_ROWS", 100)
    with (
        spilling if "--scratch" in command else contextlib.nullcontext(),
        small_pages if "../days/" in command else contextlib.nullcontext(),
    ):
        return main(shlex.split(command))


def run_in_process(command: str) -> CommandResult:
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(output),
        mock.patch("os.fsync", fsync),
    ):
        return CommandResult(_run_command(command), output.getvalue())


def _run_child(command: str, fault: Fault, pipe: int) -> NoReturn:
    status = _CRASHED
    try:
        sys.stdout = sys.stderr = os.fdopen(pipe, "w", buffering=1, errors="backslashreplace")
        n_steps = _install_fault(fault)
        status = _run_command(command)
        print(f"{_STEP_COUNT_PREFIX}{n_steps()}")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _read_child_output(pipe: BinaryIO, timeout: float | None) -> tuple[bytes, bool]:
    """Return the child's output, and whether it outlived `timeout` seconds, or without one, hung."""
    output = b""
    started = time.monotonic()
    n_idle_polls = 0
    # The timeout is counted in one-second polls, so that a suspended machine is not reported as a hang.
    while n_idle_polls < (_HANG_TIMEOUT_SECONDS if timeout is None else 1):
        wait = 1 if timeout is None else max(0, started + timeout - time.monotonic())
        if not select.select([pipe], [], [], wait)[0]:
            n_idle_polls += 1
        elif chunk := pipe.read(1 << 16):
            output += chunk
        else:
            return output, False
    return output, True


def run_forked(command: str, fault: Fault | None = None, kill_after: float | None = None) -> CommandResult:
    """Run `command` in a child, which inherits the compiled kernels.

    Asserts that it succeeds, is killed by the injected fault, or reports a clear error.
    """
    read_descriptor, write_descriptor = os.pipe()
    started = time.monotonic()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        _run_child(command, fault or Fault(), write_descriptor)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb", buffering=0) as pipe:
        output, timed_out = _read_child_output(pipe, kill_after)
        if timed_out:
            os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    text, _, n_steps = output.decode(errors="replace").partition(_STEP_COUNT_PREFIX)
    context = f"`{command}` with {fault} ended with {status}:\n{text}"
    assert kill_after is not None or not timed_out, f"A hang. {context}"
    if status == -signal.SIGKILL:
        assert timed_out or isinstance(fault, KillAtStep), context
    elif status:
        assert status in (1, 2) and "ooc-boost: error: " in text and "error: Unexpected" not in text, context
    return CommandResult(status, text, time.monotonic() - started, int(n_steps.strip() or 0))
