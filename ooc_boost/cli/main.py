"""Parsing the command line, and turning results and errors into output and an exit status."""

import argparse
import gc
import json
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from ooc_boost import __version__
from ooc_boost.cli import demo, evaluation, explanation, prediction, search, serving, stores, training, tuning
from ooc_boost.cli.options import Command, format_flag
from ooc_boost.params.foreign_keys import XGBOOST_KEYS, check_xgboost_key, suggest_key
from ooc_boost.runtime.messages import describe_error, escape_control_characters
from ooc_boost.runtime.progress import print_to_stderr
lazy from ooc_boost.cli.process import configure_process

_COMMAND_MODULES = demo, training, search, prediction, evaluation, explanation, stores, tuning, serving
COMMANDS: list[Command] = [command for module in _COMMAND_MODULES for command in module.COMMANDS]
_INTERRUPTED_STATUS = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_to_stderr(f"{self.prog}: error: {message}\nSee `{self.prog} --help`.")
        self.exit(2)


def _format_usage(parser: argparse.ArgumentParser) -> str:
    """List only the required arguments: a list of all options would fill the screen."""
    words = [
        " ".join([*action.option_strings[:1], f"{action.metavar}{'...' if action.nargs == '+' else ''}"])
        for action in sorted(parser._actions, key=lambda action: bool(action.option_strings))
        if action.required
    ]
    return " ".join(["%(prog)s", *words, "[options]"])


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="ooc-boost",
        description="Gradient-boosted trees on data larger than RAM.",
        epilog="Start with `ooc-boost demo`, or `ooc-boost train data/ --label y --model m.json`.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ooc-boost {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        subparser = subparsers.add_parser(
            command.name,
            help=command.summary,
            description=command.summary,
            epilog="\n  ooc-boost ".join(["examples:", *command.examples]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
        subparser.add_argument("--quiet", action="store_true", help="Print no progress or messages.")
        command.add_arguments(subparser)
        subparser.usage = _format_usage(subparser)
        subparser.set_defaults(command=command, parser=subparser)
    arguments, unknown = parser.parse_known_args(argv)
    flags = arguments.parser._option_string_actions
    if unknown and "--eta" in flags:
        unknown = _check_xgboost_flags(unknown, arguments.parser)
    if unknown:
        name = unknown[0].partition("=")[0]
        arguments.parser.error(f"unknown argument {name}.{suggest_key(name, flags)}")
    return arguments


def _check_xgboost_flags(words: list[str], command_parser: argparse.ArgumentParser) -> list[str]:
    """Validate the flags in `words` that name XGBoost's keys without a setting. Return the other words."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for key in sorted(XGBOOST_KEYS):
        parser.add_argument(format_flag(key), nargs="?", const="true", default=argparse.SUPPRESS)
    given, unknown = parser.parse_known_args(words)
    for key, value in vars(given).items():
        try:
            if warning := check_xgboost_key(key, value):
                print_to_stderr(f"ooc-boost: warning: {warning}")
        except ValueError as error:
            command_parser.error(f"{format_flag(key)} cannot be {value!r}: {error}")
    return unknown


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def main(argv: Sequence[str], *, owns_process: bool = False) -> int:
    """Run one command, and return its exit status. `owns_process` allows process-wide settings."""
    arguments = parse_arguments(argv)
    try:
        with configure_process(arguments, owns_process=owns_process):
            result = arguments.command.run(arguments)
        if arguments.json:
            print(json.dumps(_replace_non_finite(result.fields), default=str), flush=True)
        elif result.text:
            print(escape_control_characters(result.text), flush=True)
        return int(result.exit_status)
    except KeyboardInterrupt:
        print_to_stderr("Interrupted.")
        return _INTERRUPTED_STATUS
    except BrokenPipeError:
        return 1
    except Exception as error:
        message, status = describe_error(error)
        print_to_stderr(f"ooc-boost: error: {message}")
        return status


def _discard_unwritable_output() -> None:
    """Python flushes its streams as it exits, and would change the exit status if that failed."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def run() -> NoReturn:
    """The entry point of `ooc-boost`."""
    status = main(sys.argv[1:], owns_process=True)
    _discard_unwritable_output()
    gc.freeze()  # Skips the collection of the compiler's objects at exit.
    sys.exit(status)
