"""Progress bars, log messages and warnings, on standard error."""

import contextlib
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

lazy from tqdm import tqdm

from ooc_boost.errors import OocBoostWarning
from ooc_boost.runtime.messages import escape_control_characters, is_command_line, rewrite_flags

_LOG_INTERVAL_SECONDS = 10.0
_BAR_DELAY_SECONDS = 2.0  # before a bar that the caller did not ask for appears
_MIN_BAR_WIDTH = 6
_SCORE = re.compile(r"\S.*?(?: -?(?:\d[\d.e+-]*|nan|inf)(?= )|$)")  # a name and its value, or the rest
_SCORE_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
# A warning is attributed to the first frame outside these. The package's context managers run in contextlib.
_INTERNAL_FILE_PREFIXES = f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__.removesuffix(".py")


class ProgressCallback(Protocol):
    """Receives the total amount completed so far, and a status text."""

    def __call__(self, done: int, status: str = "", /) -> None: ...


def _is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook's cell."""
    if type(sys.stderr).__module__.startswith(("ipykernel.", "marimo.")):
        return True
    with contextlib.suppress(AttributeError, ValueError):  # sys.stderr is None or closed.
        return sys.stderr.isatty()
    return False


def print_to_stderr(message: str) -> None:
    """Print `message` with control characters escaped. A closed or failing stream is not an error."""
    message = escape_control_characters(message)
    with contextlib.suppress(AttributeError, ValueError, OSError):
        if _is_interactive():
            tqdm.write(message, file=sys.stderr)  # above all bars, including the caller's
        else:
            sys.stderr.write(f"{message}\n")
            sys.stderr.flush()


class Reporter:
    """Bars on a terminal, a periodic log line elsewhere, and only warnings if `quiet`.

    If `quiet` is None, a terminal or a notebook also gets the bars of long steps and the compilation notice.
    """

    def __init__(self, *, quiet: bool | None, emit_warnings: bool = True) -> None:
        self.quiet = quiet is None or quiet
        self._shows_progress = not quiet
        self._has_reported_compilation = False
        self._emit_warnings = emit_warnings
        self._is_command_line = is_command_line.get()  # Worker threads do not inherit the context.
        self._emitted_warnings: set[str] = set()

    def log_info(self, message: str) -> None:
        if not self.quiet:
            print_to_stderr(message if self._is_command_line else rewrite_flags(message))

    def report_compilation(self) -> None:
        """Say once that kernels are being compiled."""
        if (
            self._shows_progress
            and not self._has_reported_compilation
            and (not self.quiet or _is_interactive())
        ):
            self._has_reported_compilation = True
            print_to_stderr("Compiling kernels for this machine. Later runs reuse them.")

    def warn(self, message: str) -> None:
        """Report `message` once, even if `quiet`: on stderr for a command, else as an `OocBoostWarning`."""
        if not self._emit_warnings or message in self._emitted_warnings:
            return
        self._emitted_warnings.add(message)
        if self._is_command_line:
            print_to_stderr(f"ooc-boost: warning: {message}")
        else:
            text = escape_control_characters(rewrite_flags(message))
            warnings.warn(text, OocBoostWarning, skip_file_prefixes=_INTERNAL_FILE_PREFIXES)

    @contextmanager
    def track_progress(self, name: str, total: int, unit: str, done: int = 0) -> Iterator[ProgressCallback]:
        """Yield a callback that reports progress from `done` to `total`, counted in `unit`."""
        if not self._shows_progress or not _is_interactive():
            last_log_time = time.monotonic()

            def log_progress(done: int, status: str = "", /) -> None:
                nonlocal last_log_time
                if time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
                    last_log_time = time.monotonic()
                    amount = f"{unit} {done} of {total}" if unit == "round" else f"{done / max(total, 1):.0%}"
                    self.log_info(f"{name}: {amount} {status}".rstrip())

            yield log_progress
            return

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # Its thread would outlive the call.

            def __str__(self) -> str:
                return _format_bar(self.format_dict)

        style: dict[str, Any] = {"unit": "B", "unit_scale": True} if unit == "byte" else {"unit": unit}
        style |= {"leave": False, "dynamic_ncols": True, "delay": _BAR_DELAY_SECONDS if self.quiet else 0}
        with Bar(desc=name, total=total or None, initial=done, miniters=0, **style) as bar:

            def update_bar(done: int, status: str = "", /) -> None:
                bar.set_postfix_str(status, refresh=False)
                bar.update(done - bar.n)

            yield update_bar


def _format_bar(fields: Mapping[str, Any]) -> str:
    """Format tqdm's `fields`, without the first scores of a status that is too wide.

    tqdm would cut off the last score, which is the one that early stopping watches.
    """
    scores = _SCORE.findall(fields["postfix"] or "")
    if not scores or not fields["ncols"]:
        return tqdm.format_meter(**fields)
    fields = {**fields, "bar_format": _SCORE_BAR_FORMAT}
    text_fields: dict[str, Any] = fields | {
        "bar_format": _SCORE_BAR_FORMAT.replace("{bar}", ""),
        "ncols": None,
        "postfix": "",
    }
    status_width = fields["ncols"] - len(tqdm.format_meter(**text_fields)) - _MIN_BAR_WIDTH
    while len(scores) > 1 and len(" ".join(scores)) > status_width:
        del scores[0]
    fields["postfix"] = " ".join(scores)
    return tqdm.format_meter(**fields)
