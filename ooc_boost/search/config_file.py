"""The TOML file with which `train` reproduces the best model."""

import json
from collections.abc import Mapping
from typing import Any

from ooc_boost.fileio.atomic_write import open_output
from ooc_boost.fileio.container import translate_write_errors
from ooc_boost.fileio.locations import Location
from ooc_boost.fileio.output_guard import OutputKind
from ooc_boost.fileio.permissions import Permissions

_HEADER = "# The best settings from `ooc-boost tune`."
CONFIG_FILE = OutputKind.from_prefixes("config", _HEADER.encode())


def write_config(path: Location, settings: Mapping[str, Any], permissions: Permissions) -> None:
    """Write `settings`, which are JSON values, to `path` as TOML."""
    lines = [
        f"{_HEADER} `ooc-boost train DATA --config FILE` reproduces its model.",
        *(f"{name} = {_format_value(value)}" for name, value in settings.items()),
    ]
    with translate_write_errors(path), open_output(path, permissions=permissions) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_format_value(key)} = {_format_value(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, float):
        return repr(value)
    # TOML has JSON's integers, booleans and strings, except that it also escapes DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
