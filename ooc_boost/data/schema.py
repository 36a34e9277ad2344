"""What the columns of a data set mean. Fixed at ingest, and saved in stores and models."""

from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec

MAX_GROUP_ROWS = 65_536
MAX_CLASSES = 1_000
# Under version 1, the category "7.0" is "7", CSV cells keep their spaces, and a quoted "NA" is missing.
TEXT_VERSION = 2


@dataclass(frozen=True)
class Column:
    """One feature of a table. Its feature id is its index in `Schema.columns`."""

    name: str
    # "number", "category", or a numeric kind whose unit must not change: "timestamp", "date", ...
    kind: str = "number"

    @property
    def categorical(self) -> bool:
        return self.kind == "category"


@dataclass(frozen=True)
class TextFormat:
    """How a column of numbers or dates is written in a text file."""

    decimal: str | None = None  # None if no cell shows it
    has_thousands: bool = False
    unit: str = ""  # "%" or a currency
    date_order: str | None = None  # "day-first" or "month-first"
    date_format: str | None = None  # for strptime
    na_marks: tuple[str, ...] = ()  # observed markers that mean missing only among numbers and dates


@dataclass(frozen=True)
class Schema:
    """The feature columns and the names of the target columns. The field names are keys on disk."""

    # None when features have indices instead of names (LibSVM, arrays): the index is the feature id.
    columns: tuple[Column, ...] | None = None
    label: str | None = None
    weight: str | None = None
    group: str | None = None
    offset: str | None = None
    # "number", "boolean" (read as 0 and 1) or "text" (read as codes into `Targets.label_names`).
    label_kind: str = "number"
    absent_is_zero: bool = False
    # Text options. A store's id hashes `repr(schema)`, so they are excluded from the repr.
    text_version: int = field(default=1, repr=False, compare=False)
    text_formats: dict[str, TextFormat] = field(default_factory=dict, repr=False, compare=False)  # by column
    input_options: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)  # not at default

    def get_feature_name(self, feature_id: int) -> str:
        return f"f{feature_id}" if self.columns is None else self.columns[feature_id].name

    @property
    def categorical_ids(self) -> list[int]:
        return [index for index, column in enumerate(self.columns or ()) if column.categorical]

    @property
    def has_exposure(self) -> bool:
        """Whether the column `offset` holds exposures, whose logarithms are the offsets."""
        return "exposure" in self.input_options

    @property
    def missing_value(self) -> float | None:
        """The feature value that means missing, besides NaN."""
        value = self.input_options.get("missing")
        return None if value is None else float(value)

    def to_json(self) -> dict[str, Any]:
        """Return a JSON value.

        Text options at their defaults are omitted, so a version 1 model keeps its bytes.
        """
        defaults = {"text_version": 1, "text_formats": {}, "input_options": {}}
        return {name: value for name, value in asdict(self).items() if (name, value) not in defaults.items()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Schema:
        """Raises `ValueError` for a field of the wrong type."""
        return msgspec.convert(fields, cls)
