"""The search space: the range or the choices of each searched setting."""

import math
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.errors import InputError, suggest_name
from ooc_boost.params import TrainParams
from ooc_boost.params.groups import iter_declarations
from ooc_boost.params.settings import get_setting_name
from ooc_boost.params.values import Parser, parse_boolean

# Other settings change the pages, the held-out rows or the metric, which all trials share.
SEARCHABLE_SETTINGS = (
    "eta",
    "max_depth",
    "max_leaves",
    "grow_policy",
    "num_parallel_tree",
    "reg_lambda",
    "reg_alpha",
    "gamma",
    "min_child_weight",
    "max_delta_step",
    "subsample",
    "sampling_method",
    "colsample_bytree",
    "colsample_bylevel",
    "colsample_bynode",
    "max_cat_to_onehot",
    "max_cat_threshold",
    "scale_pos_weight",
    "lambdarank_num_pair_per_sample",
)
_PARSERS = {name: declaration.parse for name, _, declaration in iter_declarations(TrainParams)}
_MAX_DEFAULT_DEPTH = 12
_SIGNIFICANT_DIGITS = 3  # of sampled floats, so that the table of trials shows their exact values


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, inclusive. They are integers if `low` is an int."""

    low: float
    high: float
    log: bool = False

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int)

    @property
    def extremes(self) -> tuple[float, ...]:
        # A `max_depth` or `max_leaves` of 0 is no limit. A `subsample` just below 1 is the largest sample.
        return self.low, self.shift(self.high, -0.01), self.high

    def clip(self, value: float) -> float:
        """Return the value of the range that is nearest to `value` after rounding."""
        rounded = round(value) if self.is_integer else float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
        return min(max(rounded, self.low), self.high)

    def shift(self, value: float, fraction: float) -> float:
        """Return `value` moved by `fraction` of the range's width on its scale, and clipped."""
        if self.log:
            return self.clip(value * (self.high / self.low) ** fraction)
        return self.clip(value + (self.high - self.low) * fraction)


@dataclass(frozen=True)
class Choices:
    values: tuple[Any, ...]

    @property
    def extremes(self) -> tuple[Any, ...]:
        return tuple(sorted(self.values))


type SearchSpace = Mapping[str, Range | Choices]


def create_default_space(spec: TrainingSpec, fixed_names: Collection[str]) -> SearchSpace:
    """Return ranges that suit the rounds and the rows of `spec`, for the settings outside `fixed_names`."""
    max_eta = min(1.0, float(f"{6 / math.sqrt(spec.params.rounds):.1g}"))
    max_depth = min(max(spec.row_count.bit_length() - 4, 4), _MAX_DEFAULT_DEPTH)
    max_child_weight = float(f"{min(max(spec.row_count / 200, 5), 1000):.1g}")
    space = {
        "eta": Range(round(max_eta / 20, 6), max_eta, log=True),
        "max_depth": Range(2, max_depth),
        "min_child_weight": Range(0.1, max_child_weight, log=True),
        "reg_lambda": Range(0.1, 1000.0, log=True),
        "subsample": Range(0.5, 1.0),
        "colsample_bynode": Range(0.3, 1.0),
    }
    if spec.store.schema.categorical_ids:
        space["max_cat_threshold"] = Range(4, 256, log=True)
    if spec.params.eta_schedule:
        del space["eta"]
    space = {name: dimension for name, dimension in space.items() if name not in fixed_names}
    if not space:
        raise InputError(
            "Every setting of the default search space has a given value, so there is nothing to search. "
            "Leave some out, or name the settings to search with --space."
        )
    return space


def read_space(source: Mapping[str, Any] | str | Path) -> SearchSpace:
    """Parse a mapping or a TOML file that has a list of choices, or `low`, `high` and `log`, by setting."""
    origin = "The search space"
    if not isinstance(source, Mapping):
        origin += f" {source}"
        try:
            source = tomllib.loads(Path(source).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"{origin} cannot be read: {error}") from None
    space: dict[str, Range | Choices] = {}
    for key, definition in source.items():
        name = get_setting_name(key.replace("-", "_"))
        if name not in _PARSERS:
            hint = suggest_name(name, SEARCHABLE_SETTINGS)
            raise InputError(f"{origin} names '{key}', which is not a training parameter.{hint}")
        if name not in SEARCHABLE_SETTINGS:
            raise InputError(
                f"{origin} names '{key}', which must be equal in all trials: they share their pages, rounds "
                f"and metric. These can be searched: {', '.join(SEARCHABLE_SETTINGS)}."
            )
        if name in space:
            raise InputError(f"{origin} names {name} twice, once as '{key}'.")
        try:
            space[name] = _parse_dimension(definition, _PARSERS[name])
        except (TypeError, ValueError) as error:
            raise InputError(f"{origin}: {key} cannot be {definition!r}: {error}") from None
    if not space:
        raise InputError(f"{origin} is empty. Add a range, such as max_depth = {{ low = 4, high = 10 }}.")
    return space


def _parse_dimension(definition: Any, parse: Parser) -> Range | Choices:
    if isinstance(definition, list | range) and definition:
        return Choices(tuple(dict.fromkeys(map(parse, definition))))
    if not isinstance(definition, Mapping) or definition.keys() - {"log"} != {"low", "high"}:
        raise ValueError("it must be a list of choices, or have the keys low, high and optionally log.")
    low, high = parse(definition["low"]), parse(definition["high"])
    is_logarithmic = parse_boolean(definition.get("log", False))
    if isinstance(low, str):
        raise ValueError("this setting is not a number, so it needs a list of choices.")
    if low > high:
        raise ValueError("low must not exceed high.")
    if is_logarithmic and low <= 0:
        raise ValueError("with log, low must be above 0.")
    return Range(low, high, is_logarithmic)


def iter_extreme_values(space: SearchSpace) -> Iterator[dict[str, Any]]:
    """Yield the lowest and the highest corner of `space`, each also with one setting at another extreme."""
    for index in (0, -1):
        corner = {name: dimension.extremes[index] for name, dimension in space.items()}
        yield corner
        for name, dimension in space.items():
            yield from (corner | {name: value} for value in dimension.extremes if value != corner[name])
