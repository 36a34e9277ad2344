"""The arguments of commands that apply a model."""

from argparse import ArgumentParser

from ooc_boost.cli.options import (
    add_config,
    add_settings,
)
from ooc_boost.params import InputOptions, Resources, SelectionOptions

_FILE_OPTIONS = ("format", "delimiter", "no_header", "skip_lines", "decimal", "encoding")
_CELL_OPTIONS = ("na_values", "thousands", "date_format", "quote", "escape")


def add_scoring_arguments(parser: ArgumentParser, *input_options: str) -> None:
    parser.add_argument("model", metavar="MODEL", help="A JSON or UBJSON model from ooc-boost or XGBoost.")
    parser.add_argument("data", nargs="+", metavar="DATA", help="A store, or files, directories and globs.")
    add_config(parser)
    add_settings(
        parser,
        InputOptions,
        (*_FILE_OPTIONS, *_CELL_OPTIONS, "label", "offset", "exposure", "missing", "ignore", *input_options),
    )
    add_settings(parser, SelectionOptions, ("where",))
    add_settings(parser, Resources, ("memory", "threads", "scratch"))
