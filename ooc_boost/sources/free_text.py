"""Rejecting text columns in which nearly every value is distinct, from a sample of the first rows."""

import math

import numpy as np

from ooc_boost.data.batch import Batch, Dense
from ooc_boost.data.schema import Schema
from ooc_boost.data.strings import compute_keys
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.sources.report import format_flags

MAX_DISTINCT_FRACTION = 0.9
MIN_VALUE_COUNT = 100
_SAMPLE_ROWS = 65_536
_SAMPLE_VALUES = 1 << 20
_ROWS_OF_A_STREAM = 100_000_000


class FreeTextGuard:
    def __init__(self, schema: Schema, features: list[int]) -> None:
        self._schema = schema
        self._samples: dict[int, list[Array]] = {feature: [] for feature in features}
        self._sample_rows = min(_SAMPLE_ROWS, _SAMPLE_VALUES // max(len(features), 1))
        self._n_rows = 0
        self.n_bytes = 8 * self._sample_rows * len(features)

    def add(self, batch: Batch) -> bool:
        """Add rows to the sample, and return whether it is now complete."""
        if not self._samples or not isinstance(table := batch.features, Dense):
            return False
        rows = table.values[: self._sample_rows - self._n_rows]
        for feature, sample in self._samples.items():
            if feature in table.dictionaries:
                codes = rows[:, np.searchsorted(table.ids, feature)]
                sample.append(
                    compute_keys(table.dictionaries[feature])[codes[~np.isnan(codes)].astype(np.intp)]
                )
        self._n_rows += len(rows)
        return self._n_rows == self._sample_rows

    def check_sample(self, total_rows: int | None) -> None:
        """Raise for columns that would be nearly all distinct over `total_rows`, and drop the sample."""
        samples, self._samples = self._samples, {}
        growth = max(1.0, (_ROWS_OF_A_STREAM if total_rows is None else total_rows) / max(self._n_rows, 1))
        names = [
            self._schema.get_feature_name(feature)
            for feature, sample in samples.items()
            if sum(map(len, sample)) >= MIN_VALUE_COUNT
            and _estimate_distinct_fraction(np.concatenate(sample), growth) > MAX_DISTINCT_FRACTION
        ]
        if names:
            raise InputError(
                f"Nearly every value is distinct in column {', '.join(map(repr, names))}, as in ids or "
                f"free text. Pass {format_flags('ignore', names)} to leave such columns out, or "
                f"{format_flags('categorical', names)} to keep them."
            )


def _estimate_distinct_fraction(keys: Array, growth: float) -> float:
    """Return the expected fraction of distinct values in `growth` times the sample, by Chao's estimator.

    A sample from ten million categories is nearly all distinct too, but has a few repeated values.
    """
    counts = np.unique(keys, return_counts=True)[1]
    n_once, n_twice = int((counts == 1).sum()), int((counts == 2).sum())
    n_new = n_once * (growth - 1)
    if n_once and n_twice:
        n_unseen = n_once**2 / (2 * n_twice)
        n_new = -n_unseen * math.expm1(-n_new / n_unseen)
    return (len(counts) + n_new) / (len(keys) * growth)
