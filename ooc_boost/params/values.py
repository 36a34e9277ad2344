"""Parsers of setting values. Each takes a flag's text or a TOML or Python value, and raises ValueError."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import numpy as np

from ooc_boost.errors import suggest_name

Parser = Callable[[Any], Any]

# The minimum, default and maximum level of each codec.
_CODEC_LEVELS = {"none": (0, 0, 0), "lz4": (0, 0, 12), "zstd": (-7, 1, 19)}

_MAX_QUANTILE_LEVELS = 1000

_NON_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE)
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)(b?)|b?)(?:/s)?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Codec:
    name: str = "zstd"
    level: int = 1

    def __str__(self) -> str:
        return self.name if self.name == "none" or self.level == 0 else f"{self.name}:{self.level}"


@dataclass(frozen=True)
class Shard:
    """A directory that holds a weighted fraction of the blocks, and its read options."""

    path: Path
    weight: float = 1.0
    reads_in_flight: int | None = None
    ring_depth: int | None = None
    read_limit: int | None = None  # bytes per second


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Parser:
    """Return a parser of finite numbers from `low` to `high`. With `above`, `low` itself is excluded."""

    def parse(value: Any) -> float:
        try:
            result = math.nan if isinstance(value, bool) else float(value)
        except TypeError, ValueError:
            result = math.nan
        if not math.isfinite(result):
            raise ValueError("it must be a number.")
        if not low <= result <= high or (above and result == low):
            upper = f" and at most {high:.12g}" if high < math.inf else ""
            raise ValueError(f"it must be {'above' if above else 'at least'} {low:.12g}{upper}.")
        return result

    return parse


def integer(low: int, high: float = math.inf) -> Parser:
    """Return a parser of integers from `low` to `high`."""

    def parse(value: Any) -> int:
        result = number(low, high)(value)
        if not result.is_integer():
            raise ValueError("it must be a whole number.")
        return int(result)

    return parse


def choice(
    *names: str, synonyms: Mapping[str, str] | None = None, unsupported: Mapping[str, str] | None = None
) -> Parser:
    """Return a parser that accepts `names`, and the keys of `synonyms` in place of their values.

    `unsupported` maps further names to the messages with which they are refused.
    """

    def parse(value: Any) -> str:
        name = (synonyms or {}).get(str(value), str(value))
        if unsupported and name in unsupported:
            raise ValueError(unsupported[name])
        if name not in names:
            raise ValueError(f"it must be one of {', '.join(names)}.{suggest_name(name, names)}")
        return name

    return parse


def parse_boolean(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("it must be true or false.")
    return bool(value)


def parse_missing_value(value: Any) -> float | None:
    """Parse a number, which may be infinite. NaN is missing in any case, so it gives None."""
    result = float(value) if _NON_FINITE.fullmatch(str(value)) else number()(value)
    return None if math.isnan(result) else result


def to_json_value(value: Any) -> Any:
    """Return a setting's `value` in a form that strict JSON holds and that its parser accepts."""
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    return list(value) if isinstance(value, tuple) else value


def parse_period(value: Any) -> int:
    """Parse a number of rounds. As in XGBoost, true is 1 and false is 0."""
    return int(value if isinstance(value, bool) else integer(0)(value))


def list_of(parse_item: Parser) -> Parser:
    """Return a parser of one item or an iterable of items, which gives a tuple."""

    def parse(value: Any) -> tuple[Any, ...]:
        is_single = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
        return tuple(map(parse_item, [value] if is_single else value))

    return parse


def parse_text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("it must be text, and not empty.")
    return value


def parse_path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ValueError("it must be a path.")
    if "://" in str(value):
        raise ValueError("it must be on a local disk, so it cannot be a URL.")
    return Path(value).expanduser()


def parse_size(value: Any) -> int:
    """Return a byte count. `2GiB` and `2G` count in powers of 1024, `2GB` in powers of 1000."""
    match = _SIZE.fullmatch(str(value))
    if not match or float(match[1]) == 0:
        raise ValueError("it must be a size such as 512MiB or 2GB.")
    amount, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    return int(float(amount) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def parse_codec(value: Any) -> Codec:
    """Parse `NAME` or `NAME:LEVEL`."""
    name, _, level = str(value).lower().partition(":")
    min_level, default_level, max_level = _CODEC_LEVELS[choice(*_CODEC_LEVELS)(name)]
    return Codec(name, integer(min_level, max_level)(level) if level else default_level)


def parse_shard(value: Any) -> Shard:
    """Parse `DIR`, `DIR=WEIGHT`, or a table with the fields of `Shard`."""
    parsers = {
        "path": parse_path,
        "weight": number(0, above=True),
        "reads_in_flight": integer(1, 64),
        "ring_depth": integer(1, 1024),
        "read_limit": parse_size,
    }
    if isinstance(value, Shard):
        return value
    if not isinstance(value, Mapping):
        weighted = re.fullmatch(r"(.+)=(-?[\d.]+)", value) if isinstance(value, str) else None
        value = {"path": weighted[1], "weight": weighted[2]} if weighted else {"path": value}
    if "path" not in value:
        raise ValueError("a shard needs a path.")
    return Shard(**{key: parsers[choice(*parsers)(key)](item) for key, item in value.items()})


def parse_monotone_constraints(value: Any) -> tuple[tuple[str | int, int], ...]:
    """Parse (feature, direction) pairs from `(1,0,-1)`, `age=1,price=-1`, a sequence or a mapping."""
    if isinstance(value, str):
        items = [item.strip() for item in value.strip("()[] ").split(",") if item.strip()]
        value = dict(item.rpartition("=")[::2] for item in items) if "=" in value else items
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
    return tuple((feature, integer(-1, 1)(direction)) for feature, direction in pairs)


def parse_interaction_constraints(value: Any) -> tuple[tuple[str | int, ...], ...]:
    """Parse sets of features, by name or index, from nested lists or their text: `[[0,1],[age,price]]`."""
    if isinstance(value, str):
        sets = [inner.split(",") for inner in re.findall(r"\[([^\[\]]+)\]", value)]
        if not sets and value.strip("[] "):
            raise ValueError("it must look like [[0,1],[2,3,4]].")
        value = [
            [int(item) if item.strip().isdigit() else item.strip(" '\"") for item in inner] for inner in sets
        ]
    return tuple(list_of(lambda item: item if isinstance(item, str) else int(item))(inner) for inner in value)


def parse_numbers(value: Any) -> tuple[float, ...]:
    """Parse non-negative numbers: a sequence, or text that commas separate."""
    items = value.strip("()[] ").split(",") if isinstance(value, str) else np.ravel(value).tolist()
    return tuple(map(number(0), items))


def parse_quantile_levels(value: Any) -> float | tuple[float, ...]:
    """Parse one level as a float, or several ascending levels as a tuple."""
    levels = tuple(map(number(0, 1), parse_numbers(value)))
    if not 0 < len(levels) <= _MAX_QUANTILE_LEVELS:
        raise ValueError(f"it must have from 1 to {_MAX_QUANTILE_LEVELS:,} levels.")
    if levels != tuple(sorted(set(levels))):
        raise ValueError("the levels must be distinct and in ascending order, such as 0.05,0.5,0.95.")
    return levels if len(levels) > 1 else levels[0]
