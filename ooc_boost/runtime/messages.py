"""Formatting errors, warnings and log messages for the interface that the caller uses.

Messages are written with `--flags` throughout the package. Only this module rewrites them for Python callers.
"""

import contextlib
import functools
import json
import os
import re
import shlex
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
lazy import traceback

from ooc_boost.errors import OocBoostError
from ooc_boost.params import values
from ooc_boost.params.groups import GROUPS, Declaration, iter_declarations

TRACEBACK_VARIABLE = "OOC_BOOST_TRACEBACK"
_MAX_SUMMARY_LENGTH = 200

is_command_line: ContextVar[bool] = ContextVar("is_command_line", default=False)

# The settings, and the keyword arguments of the public functions that take a boolean, a list or a size.
_DECLARATIONS = {
    **dict.fromkeys(
        ("append", "overwrite", "mpi", "margin", "leaves", "quiet", "escape_formulas"),
        Declaration(values.parse_boolean, "", (), False),
    ),
    **dict.fromkeys(("sync", "rebin", "allow_shrink"), Declaration(values.parse_boolean, "", (), False)),
    **dict.fromkeys(
        ("disk_speed", "store_size", "probe_size"), Declaration(values.parse_size, "", (), False)
    ),
    "folds": Declaration(values.integer(2), "", (), False),
    "keep": Declaration(values.list_of(str), "", (), True),
    **{name: declaration for group in GROUPS for name, _, declaration in iter_declarations(group)},
}

_TOKEN = re.compile(
    r"""
    (?<![^\s(])`(?!--)[^`]+`                                    # a whole command
    | (?<![\w`])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)   # quoted text from the user's data
    | (?<![^\s(`])--(?P<name>[a-z]+(?:-[a-z]+)*)(?![\w/-]|\.\w)
    """,
    re.VERBOSE,
)
# One shell word as `shlex.quote` writes it. Punctuation after an unquoted word belongs to the sentence.
_VALUE = re.compile(
    r"""
    [ =](?P<quoted>(?:'[^']*'|"[^"]*")+)
    | [ =](?!--)(?P<bare>[\w@%+=:,./-]+?)(?=[,:]?(?:[\s`);]|$)|\.(?:[`)\n]|\ [^a-z]|$))
    """,
    re.VERBOSE | re.ASCII,
)
_AFTER_LAST_WORD = re.compile(r"[.,;:)`]|$")
_AFTER_VALUE = re.compile(r" (?:or|and|to|if|for|instead|--)")
_DETERMINER = re.compile(r"\b(?:the|which|that|another) $")
_CONJUNCTIONS = {"or", "and", "with", "nor"}


def escape_control_characters(text: str) -> str:
    """Return `text` with each unprintable character but newline written as its Python escape sequence."""
    return "".join(char if char == "\n" or char.isprintable() else repr(char)[1:-1] for char in text)


def describe_error(error: BaseException) -> tuple[str, int]:
    """Return the message and the exit status for `error`."""
    status = error.exit_status if isinstance(error, OocBoostError) else 1
    if os.environ.get(TRACEBACK_VARIABLE, "0") not in ("", "0"):
        return "".join(traceback.format_exception(error)).rstrip(), status
    if isinstance(error, OocBoostError | OSError):
        return str(error), status
    if isinstance(error, MemoryError):
        return "The machine is out of memory. Lower --memory.", status
    summary = f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:_MAX_SUMMARY_LENGTH]}"
    hint = f"Run the command again with {TRACEBACK_VARIABLE}=1 in the environment to see the traceback."
    return f"Unexpected {summary.rstrip(': .')}. {hint}", status


def rewrite_flags(message: str) -> str:
    """Return `message` with each `--flag value` written as a keyword argument."""
    fragments: list[str] = []
    offset = 0
    while token := _TOKEN.search(message, offset):
        fragments.append(message[offset : token.start()])
        text, offset = _rewrite_flag(message, token) if token["name"] else (token[0], token.end())
        keyword, bracket, items = text.partition("=[")
        if (
            bracket
            and len(fragments) > 1
            and fragments[-1] == " "
            and fragments[-2].startswith(f"{keyword}=[")
        ):
            # Python takes a repeated flag as one list.
            text = f"{fragments[-2].removesuffix('],')}, {items}"
            del fragments[-2:]
        precedes_flag = token["name"] and message.startswith(" --", offset)
        fragments.append(f"{text}," if precedes_flag else text)
    return "".join(fragments) + message[offset:]


def _rewrite_flag(message: str, flag: re.Match[str]) -> tuple[str, int]:
    """Return the keyword argument for `flag`, and the offset in `message` after the flag and its value."""
    name = flag["name"].replace("-", "_")
    declaration = _DECLARATIONS.get(name)
    if declaration is None and name.startswith("no_"):
        return f"{name.removeprefix('no_')}=False", flag.end()
    if declaration is not None and declaration.parse is values.parse_boolean:
        return f"{name}=True", flag.end()
    if (word := _VALUE.match(message, flag.end())) and _is_value(message, flag, word, declaration):
        value = word["bare"] or shlex.split(word["quoted"])[0]
        return f"{name}={_format_value(value, declaration)}", word.end()
    return name if message.endswith("`", 0, flag.start()) else f"`{name}`", flag.end()


def _is_value(
    message: str, flag: re.Match[str], word: re.Match[str], declaration: Declaration | None
) -> bool:
    """Return whether `word` is the value of `flag`, as opposed to the next word of the sentence."""
    if word["quoted"] or not word["bare"].isalpha():
        return True
    if declaration is not None:
        try:
            declaration.parse(word["bare"])
        except ValueError:
            return False
    if _AFTER_LAST_WORD.match(message, word.end()):
        return not _DETERMINER.search(message, 0, flag.start())
    return word["bare"] not in _CONJUNCTIONS and bool(_AFTER_VALUE.match(message, word.end()))


def _format_value(value: str, declaration: Declaration | None) -> str:
    literal = json.dumps(value, ensure_ascii=False)
    if declaration is None:
        return literal
    if declaration.repeated:
        return f"[{literal}]"
    with contextlib.suppress(ValueError):
        if isinstance(number := declaration.parse(value), int | float) and number == float(value):
            return repr(number)
    return literal


def convert_errors[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a public function, so that its errors name keyword arguments when Python code calls it."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except OocBoostError as error:
            if not is_command_line.get():
                error.args = (escape_control_characters(rewrite_flags(str(error))),)
            raise

    return call  # type: ignore[return-value]


def convert_method_errors[Class: type](cls: Class) -> Class:
    """Apply `convert_errors` to the constructor, public methods and properties of `cls`."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name != "__init__":
            continue
        if isinstance(member, types.FunctionType):
            setattr(cls, name, convert_errors(member))
        elif isinstance(member, classmethod):
            setattr(cls, name, classmethod(convert_errors(member.__func__)))
        elif isinstance(member, property) and member.fget is not None:
            setattr(cls, name, member.getter(convert_errors(member.fget)))
    return cls
