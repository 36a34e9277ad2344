"""The names and values of a model's features, as users wrote them."""

from dataclasses import dataclass

import numpy as np

from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble
from ooc_boost.model.value_format import SECONDS_PER_DAY, format_value

MISSING_LABEL = "(missing)"
_UNKNOWN_LABEL = "(unknown)"
_SECONDS_PER_UNIT = {"date": SECONDS_PER_DAY, "timestamp": 1}
# From 1970. Matplotlib raises if an axis, with its margins, leaves the years 1 to 9999.
_MAX_AXIS_SECONDS = 1500 * 365 * SECONDS_PER_DAY


@dataclass(frozen=True)
class Feature:
    name: str
    kind: str  # as in `Column`
    vocabulary: Vocabulary | None

    @classmethod
    def from_id(cls, ensemble: Ensemble, feature_id: int) -> Feature:
        schema = ensemble.schema
        kind = "number" if schema.columns is None else schema.columns[feature_id].kind
        return cls(schema.get_feature_name(feature_id), kind, ensemble.vocabularies.get(feature_id))

    @property
    def is_categorical(self) -> bool:
        return self.kind == "category" or self.vocabulary is not None

    def convert_to_axis_values(self, values: Array) -> Array:
        """Return the finite `values` as datetime64[s] if they are dates that an axis can show."""
        if self.kind not in _SECONDS_PER_UNIT:
            return values
        seconds = np.floor(values * _SECONDS_PER_UNIT[self.kind])
        is_in_range = (abs(seconds) < _MAX_AXIS_SECONDS).all()
        return seconds.astype(np.int64).astype("datetime64[s]") if is_in_range else values

    def format_value(self, value: float) -> str:
        if np.isnan(value):
            return MISSING_LABEL
        if self.vocabulary is not None:
            is_known = 0 <= value < len(self.vocabulary)
            return self.vocabulary.names[int(value)].decode(errors="replace") if is_known else _UNKNOWN_LABEL
        return format_value(float(value), self.kind)
