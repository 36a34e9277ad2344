"""Replacing the feature value that `--missing` names by a missing value."""

from dataclasses import replace

import numpy as np

from ooc_boost.data.batch import Batch, Dense, Sparse, Strings
from ooc_boost.data.schema import Schema
from ooc_boost.data.vocabulary import UNKNOWN, Vocabulary
from ooc_boost.kernels.jit import Array
from ooc_boost.params import InputOptions
from ooc_boost.sources.values import canonicalize, drop_entries


class MissingMask:
    """Matches `value` in numeric features, and its decimal spellings in categorical ones. Thread-safe.

    Dates, times and durations are never matched.
    """

    def __init__(self, schema: Schema, value: float) -> None:
        with np.errstate(over="ignore"):
            canonical = float(canonicalize(np.array([value]))[0])
            rounded = float(np.float32(value))
        # A large value is exact in float64 columns, and rounded in float32 columns.
        self._values = [
            np.float64(item) for item in {canonical, rounded if np.isfinite(rounded) else canonical}
        ]
        spellings = {repr(value), repr(value).removesuffix(".0")}
        self._names = Vocabulary(Strings.from_iterable(map(str.encode, spellings)))
        self._non_numeric_ids = np.array(
            [index for index, column in enumerate(schema.columns or ()) if column.kind != "number"], np.uint64
        )

    def apply(self, batch: Batch) -> Batch:
        """Return `batch` with the matching values missing. Its arrays are not modified."""
        features = batch.features
        is_missing = self._find_matches(features)
        if not is_missing.any():
            return batch
        if isinstance(features, Sparse):
            return replace(batch, features=drop_entries(features, is_missing))
        values = features.values.copy("K")
        values[is_missing] = np.nan
        return replace(batch, features=replace(features, values=values))

    def _find_matches(self, features: Dense | Sparse) -> Array:
        """Return a boolean array in the shape of `features.values`."""
        values = features.values
        is_missing: Array = values == self._values[0]
        for value in self._values[1:]:
            is_missing |= values == value
        if len(self._non_numeric_ids):
            is_missing &= ~np.isin(features.ids, self._non_numeric_ids)
        for feature_id, names in features.dictionaries.items():
            if len(codes := np.flatnonzero(self._names.lookup_codes(names) != UNKNOWN)):
                in_feature = features.ids == feature_id
                is_missing[..., in_feature] = np.isin(values[..., in_feature], codes)
        return is_missing


def create_missing_mask(schema: Schema, options: InputOptions) -> MissingMask | None:
    """Return the mask of `options.missing`, or else of the value that `schema` records, if there is one."""
    value = schema.missing_value if options.missing is None else options.missing
    return None if value is None else MissingMask(schema, value)
