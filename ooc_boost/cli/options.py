"""The types of a command and its result, and flags generated from the declarations of the settings."""

import argparse
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ooc_boost.params import values
from ooc_boost.params.groups import GROUPS, Declaration, iter_declarations


@dataclass(frozen=True)
class CommandResult:
    """What a command prints: `text`, or `fields` with --json."""

    fields: dict[str, Any]
    text: str
    exit_status: int = 0


@dataclass(frozen=True)
class Command:
    """A subcommand: its help, its flags and its handler."""

    name: str
    summary: str
    examples: tuple[str, ...]
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], CommandResult]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"it must be a whole number, 0 or more, not {text!r}.")
    return int(text)


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="Let an output replace a file that ooc-boost did not write."
    )


def _choose_metavar(default: Any, declaration: Declaration) -> str:
    if " column " in declaration.help:
        return "COLUMN"
    by_reader: dict[Any, str] = {values.parse_size: "SIZE", values.parse_path: "DIR"}
    return by_reader.get(declaration.parse, "N" if isinstance(default, int) else "X")


def add_settings(parser: argparse.ArgumentParser, group: type, only: Collection[str] | None = None) -> None:
    """Add a flag for each setting of the dataclass `group`, or for those named in `only`."""
    section = parser.add_argument_group((group.__doc__ or "").split(".")[0])
    for name, default, declaration in iter_declarations(group):
        if only is not None and name not in only:
            continue
        flags = [format_flag(alias) for alias in (name, *declaration.aliases)]
        text = declaration.help.replace("%", "%%")
        if declaration.parse is values.parse_boolean:
            action: Any = "store_true" if default is False else argparse.BooleanOptionalAction
            section.add_argument(*flags, action=action, default=None, help=text)
            continue
        if default not in (None, ()):
            text += f" Default: {default!r}."
        action = "append" if declaration.repeated else "store"
        section.add_argument(
            *flags,
            action=action,
            metavar=_choose_metavar(default, declaration),
            help=f"{text} Repeatable." if declaration.repeated else text,
        )


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings. Flags override it.")


def get_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings given as flags, with `config` and `quiet`, as keyword arguments for the API."""
    names = [name for group in GROUPS for name, _, _ in iter_declarations(group)]
    settings = {name: value for name in names if (value := getattr(arguments, name, None)) is not None}
    return {**settings, "config": getattr(arguments, "config", None), "quiet": arguments.quiet}
