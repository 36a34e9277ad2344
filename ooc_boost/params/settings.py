"""Reading settings from keyword arguments and a TOML file."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from ooc_boost.errors import InputError
from ooc_boost.params.foreign_keys import XGBOOST_KEYS, check_xgboost_key, suggest_key
from ooc_boost.params.groups import (
    GROUPS,
    InputOptions,
    Resources,
    SelectionOptions,
    StoreOptions,
    TrainParams,
    iter_declarations,
)

_DECLARATIONS_BY_KEY = {
    key: (name, declaration)
    for group in GROUPS
    for name, _, declaration in iter_declarations(group)
    for key in (name, *declaration.aliases)
}


@dataclass(frozen=True)
class Settings:
    inputs: InputOptions
    store: StoreOptions
    resources: Resources
    selection: SelectionOptions
    params: TrainParams
    warnings: tuple[str, ...] = ()  # about keys that were accepted and have no effect

    @classmethod
    def read(cls, given: Mapping[str, Any], config: str | Path | None = None) -> Settings:
        """Parse `given`, which overrides the TOML file `config`. A value of None is ignored."""
        parsed: dict[str, Any] = {}
        warnings: list[str] = []
        if config is not None:
            parsed |= _parse_settings(_load_toml(Path(config)), f"{config}: ", warnings)
        parsed |= _parse_settings(given, "", warnings)
        groups: list[Any] = [
            group(**{item.name: parsed[item.name] for item in fields(group) if item.name in parsed})
            for group in GROUPS
        ]
        return replace(cls(*groups), warnings=tuple(warnings))


def get_setting_name(key: str) -> str:
    """Return the name of the setting that `key` is an alias of, or else `key`."""
    return _DECLARATIONS_BY_KEY[key][0] if key in _DECLARATIONS_BY_KEY else key


def _parse_settings(given: Mapping[str, Any], error_prefix: str, warnings: list[str]) -> dict[str, Any]:
    """Return the parsed values by canonical name, and add to `warnings`. Keys of `given` may be aliases."""
    parsed = {}
    keys_by_name: dict[str, str] = {}
    for key, value in given.items():
        name = get_setting_name(key.replace("-", "_"))
        if name not in _DECLARATIONS_BY_KEY and name not in XGBOOST_KEYS:
            hint = suggest_key(key, [*_DECLARATIONS_BY_KEY, *XGBOOST_KEYS])
            raise InputError(f"{error_prefix}Unknown setting '{key}'.{hint}")
        if value is None:
            continue
        if keys_by_name.setdefault(name, key) != key:
            raise InputError(f"{error_prefix}'{keys_by_name[name]}' and '{key}' are one setting; give one.")
        if name == "tree_method" and value == "gpu_hist":
            warnings.append(f"{key} is 'gpu_hist': there is no GPU support, so hist runs on the CPU.")
            value = "hist"
        try:
            if name in _DECLARATIONS_BY_KEY:
                parsed[name] = _DECLARATIONS_BY_KEY[name][1].parse(value)
            elif warning := check_xgboost_key(name, value):
                warnings.append(warning)
        except (TypeError, ValueError) as error:
            raise InputError(f"{error_prefix}{key} cannot be {value!r}: {error}") from None
    return parsed


def _load_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the config {path}: {error}") from None
