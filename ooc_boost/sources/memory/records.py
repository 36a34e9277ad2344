"""Records as rows of feature values and category codes. A record is a dict or a Series for one row."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT
from ooc_boost.data.schema import Column, Schema, TextFormat
from ooc_boost.data.vocabulary import UNKNOWN, Vocabulary
from ooc_boost.errors import InputError, suggest_name
from ooc_boost.sources.matching import AMBIGUOUS_CODE, VocabularyIndex, match_column_names
from ooc_boost.sources.memory.arrays import Rows, as_column, as_numbers
from ooc_boost.sources.memory.scalars import convert_category, convert_number, is_missing, is_sequence
from ooc_boost.sources.parts import RowError
from ooc_boost.sources.report import Event
lazy from ooc_boost.sources.table.nesting import get_list_widths

type Record = Mapping[Any, Any]
type Events = list[tuple[Event, str]]  # an entry for each value, with its column's name

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _is_series(data: Any) -> bool:
    return hasattr(data, "iloc") and data.ndim == 1


def find_records(data: Any, schema: Schema) -> Sequence[Record] | None:
    """Return the rows of `data` if it is a record, a list of them, or `Rows` of either."""
    if isinstance(data, dict | Mapping):
        return None if _is_column_mapping(data, schema) else (data,)
    if isinstance(data, Rows):
        return find_records(data.features, schema)
    if isinstance(data, list):
        return data if data and (isinstance(data[0], Mapping) or _is_series(data[0])) else None
    return (data,) if _is_series(data) else None


def _is_column_mapping(data: Record, schema: Schema) -> bool:
    """A list in a record is a list column, whose items are features with names such as `embedding.0`."""
    first_name = schema.columns[0].name if schema.columns else ""
    if first_name in data:
        return is_sequence(data[first_name])
    return "." not in first_name and bool(data) and all(map(is_sequence, data.values()))


class _CategoryIndex(VocabularyIndex):
    """Matches one name at a time, without a kernel."""

    def __init__(self, vocabulary: Vocabulary, text_version: int) -> None:
        super().__init__(vocabulary, text_version)
        names = vocabulary.names.tolist()
        self.exact_codes = {name.decode(errors="surrogateescape"): code for code, name in enumerate(names)}

    def match_name(self, name: bytes) -> tuple[int, list[Event]]:
        if (code := self.exact_codes.get(name.decode(errors="surrogateescape"))) is not None:
            return code, []
        code = self._codes.get(self._get_key(name), UNKNOWN)
        if code == AMBIGUOUS_CODE:
            return UNKNOWN, [Event.AMBIGUOUS_VALUE, Event.UNMATCHED_VALUE]
        return code, [Event.UNMATCHED_VALUE if code == UNKNOWN else Event.RESPELLED_VALUE]


class RecordEncoder:
    """Converts records to the values of the features `feature_ids`. Thread-safe.

    As for a table, every column of `schema` must be present, and others are ignored. If the features have no
    names, the keys are their indices, and an absent one is missing. `missing_value` replaces the schema's.
    """

    def __init__(
        self,
        schema: Schema,
        feature_count: int,
        vocabularies: Mapping[int, Vocabulary],
        feature_ids: Sequence[int],
        missing_value: float | None = None,
    ) -> None:
        self._schema = schema
        self._feature_count = feature_count
        self.feature_ids = feature_ids
        self._na_values = tuple(schema.input_options.get("na_values", ()))
        self._missing_numbers: set[float] = set()
        self._missing_names: set[bytes] = set()
        if (missing := schema.missing_value if missing_value is None else missing_value) is not None:
            # These are the values and spellings of `MissingMask`.
            rounded = float(np.float32(missing)) if abs(missing) <= _FLOAT32_MAX else missing
            self._missing_numbers = {_canonicalize_number(missing), rounded}
            self._missing_names = {repr(missing).encode(), repr(missing).removesuffix(".0").encode()}
        self._columns = [
            schema.columns[feature] if schema.columns else Column(schema.get_feature_name(feature))
            for feature in feature_ids
        ]
        # The names that `feature_ids` select come first.
        required = [column.name for column in (*self._columns, *(schema.columns or ()))]
        self._required_names = list(dict.fromkeys(required))
        # The repeated key makes `itemgetter` return a tuple for a single column too.
        self._get_values = itemgetter(*self._required_names, required[0]) if schema.columns else None
        # For each feature: the type that needs no conversion, the exact category codes, and the converter.
        self._plans: list[tuple[type | None, dict[str, int], Callable[[Any, Events], float]]] = []
        for feature, column in zip(feature_ids, self._columns, strict=True):
            if column.categorical and feature in vocabularies:
                index = _CategoryIndex(vocabularies[feature], schema.text_version)
                codes = {} if self._missing_names else index.exact_codes
                self._plans.append((None, codes, partial(self._convert_category, column.name, index)))
            else:
                kind = "number" if column.categorical else column.kind  # XGBoost's model may have only codes.
                text_format = schema.text_formats.get(column.name, TextFormat())
                plain_type = float if kind == "number" and missing is None else None
                self._plans.append(
                    (plain_type, {}, partial(self._convert_number, column.name, kind, text_format))
                )

    def encode_record(self, record: Any, row: int, events: Events) -> list[Any]:
        """Return the values of `record`, which is row `row`. Inexact matches are appended to `events`."""
        if type(record) is not dict:
            record = self._to_dict(record, row)
        try:
            values = self._get_values(record) if self._get_values else self._get_indexed_values(record, row)
        except KeyError:
            values = [self._find_value(record, name, row) for name in self._required_names]
        try:
            return [
                value
                if type(value) is plain_type
                else codes[value]
                if type(value) is str and value in codes
                else convert(value, events)
                for value, (plain_type, codes, convert) in zip(values, self._plans, strict=False)
            ]
        except RowError as error:
            raise RowError(row, error.cause, error.column) from None

    def read_offsets(self, data: Any, records: Sequence[Record]) -> list[float] | None:
        """Return the offset of each of `records`, which are the rows of `data`, or None without offsets."""
        name = self._schema.offset
        if isinstance(data, Rows) and data.offset is not None:
            given = as_column(np.atleast_1d(data.offset), "offset", len(records))
            return [
                _validate_offset(value, row, None) for row, value in enumerate(as_numbers(given, "offset"))
            ]
        if name is None:
            return None
        offsets = []
        role = "exposure" if self._schema.has_exposure else "offset"
        text_format = self._schema.text_formats.get(name, TextFormat())
        for row, record in enumerate(records):
            value = self._find_value(self._to_dict(record, row), name, row, f"which is the {role}")
            try:
                offset = convert_number(value, "number", text_format, self._na_values)
            except ValueError as error:
                raise RowError(row, str(error), name) from None
            if role == "exposure":
                if not 0 < offset < math.inf:
                    raise RowError(
                        row,
                        f"the exposure is {_format_number(offset)}; it must be a finite number above 0.",
                        name,
                    )
                offset = float(np.log(offset))
            offsets.append(_validate_offset(offset, row, name))
        return offsets

    @cached_property
    def _list_widths(self) -> dict[str, int]:
        return get_list_widths(self._required_names)

    def _to_dict(self, record: Any, row: int) -> Record:
        if isinstance(record, Mapping):
            return record if type(record) is dict else dict(record)
        if not _is_series(record):
            raise RowError(row, f"it is of type {type(record).__name__}, but must be a dict or a Series.")
        if self._schema.columns is not None:
            return dict(zip(record.index.tolist(), record.tolist(), strict=True))
        if len(record) != self._feature_count:
            raise RowError(
                row, f"it has {len(record)} values, but the model has {self._feature_count} features."
            )
        return dict(enumerate(record.tolist()))

    def _get_indexed_values(self, record: Record, row: int) -> list[Any]:
        values = {}
        for key, value in record.items():
            if not (digits := str(key).removeprefix("f")).isdecimal():
                raise RowError(
                    row,
                    f"the key {key!r} is not a feature index such as 0 or 'f0', and the model has no names.",
                )
            values[int(digits)] = value
        return [values.get(feature) for feature in self.feature_ids]

    def _find_value(self, record: Record, name: str, row: int, purpose: str = "which training had") -> Any:
        """Return the value of the column `name`, which may have another spelling or be nested."""
        if name in record:
            return record[name]
        keys = {str(key): key for key in record}
        # The longest key that names the column, or a struct or list that contains it.
        for end in (len(name), *(end for end in reversed(range(len(name))) if name[end] == ".")):
            prefix = name[:end]
            if prefix not in keys:
                unknown = keys.keys() - self._required_names
                renames = match_column_names(unknown, [prefix], f"Row {row + 1}")
                if (prefix := next(iter(renames), "")) not in renames:
                    continue
            value = record[keys[prefix]]
            if end == len(name):
                return value
            if is_sequence(value):
                self._validate_list_length(name[:end], len(value), row)
                if (item := name[end + 1 :].partition(".")[0]).isdecimal():
                    return self._find_value({f"{name[:end]}.{item}": value[int(item)]}, name, row, purpose)
            elif isinstance(value, Mapping):
                fields = {f"{name[:end]}.{key}": field for key, field in value.items()}
                return self._find_value(fields, name, row, purpose)
            elif is_missing(value):
                return None
        hint = suggest_name(name, keys.keys() - self._required_names) or " Give None for a missing value."
        raise InputError(f"Row {row + 1} has no key {name!r}, {purpose}.{hint}")

    def _validate_list_length(self, name: str, length: int, row: int) -> None:
        if length != (expected := self._list_widths.get(name, length)):
            raise RowError(row, f"the list has {length} items, and training had {expected}.", name)

    def _convert_number(self, name: str, kind: str, text_format: TextFormat, value: Any, _: Events) -> float:
        if value is None:
            return math.nan
        if type(value) is int and kind == "number" and abs(value) < 2**53:
            number = float(value)
        else:
            try:
                number = convert_number(value, kind, text_format, self._na_values)
            except ValueError as error:
                raise RowError(0, str(error), name) from None
        if (
            self._missing_numbers
            and kind == "number"
            and _canonicalize_number(number) in self._missing_numbers
        ):
            return math.nan
        return number

    def _convert_category(self, name: str, index: _CategoryIndex, value: Any, events: Events) -> float:
        try:
            category = convert_category(value)
        except ValueError as error:
            raise RowError(0, str(error), name) from None
        if category is None or category in self._missing_names:
            return math.nan
        code, match_events = index.match_name(category)
        events += [(event, name) for event in match_events]
        return code


def _canonicalize_number(number: float) -> float:
    return float(np.float32(number)) if abs(number) < FLOAT32_EXACT_LIMIT else number


def _format_number(number: float) -> str:
    return "missing" if math.isnan(number) else f"{number:g}"


def _validate_offset(offset: float, row: int, name: str | None) -> float:
    if not abs(offset) <= _FLOAT32_MAX:
        raise RowError(row, f"the offset is {_format_number(offset)}; it must be a finite number.", name)
    return offset
