"""The fraction of rows in which each feature is missing or has an unknown category."""

from dataclasses import dataclass

import numpy as np

from ooc_boost.data.batch import Dense, Sparse
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.inference.tiles import NO_FEATURE, fill_hash_table, find_hash_slot
from ooc_boost.model.training_record import FeatureCounts
from ooc_boost.runtime.accumulator_pool import AccumulatorPool, count_copies

_PRESENT, _UNMATCHED = range(2)
_BYTES_PER_FEATURE = 600  # its hash table slots, and its `FeatureShares` as an object and as JSON


@dataclass(frozen=True)
class FeatureShares:
    """Fractions of the rows. Those of training are None if the model does not record them."""

    name: str
    missing: float
    training_missing: float | None
    unmatched: float  # a category that is not in the model's vocabulary
    training_unmatched: float | None

    @property
    def max_change(self) -> float:
        """The larger absolute difference from training, or 0 if the training shares are unknown."""
        if self.training_missing is None or self.training_unmatched is None:
            return 0.0
        return max(abs(self.missing - self.training_missing), abs(self.unmatched - self.training_unmatched))


class FeatureCounter:
    """Counts the values of the ascending `feature_ids` in rows that have the model's codes. Thread-safe."""

    def __init__(self, ensemble: Ensemble, feature_ids: Array, n_threads: int) -> None:
        self._ensemble = ensemble
        self._ids = feature_ids
        self._is_categorical = np.isin(feature_ids, np.array(list(ensemble.vocabularies), np.uint64))
        self._categorical_indices = np.flatnonzero(self._is_categorical)
        self._hash_table: Array | None = None
        self._counts = AccumulatorPool((2, len(feature_ids)), n_threads)

    @staticmethod
    def estimate_memory(feature_count: int, n_threads: int) -> int:
        table_bytes = 16 * feature_count
        return count_copies(table_bytes, n_threads) * table_bytes + _BYTES_PER_FEATURE * feature_count

    def add(self, features: Dense | Sparse) -> None:
        if len(self._ids) and features.values.size:
            with self._counts.borrow() as counts:
                if isinstance(features, Dense):
                    self._add_dense(features, counts)
                else:
                    self._add_sparse(features, counts)

    def compute_shares(self, row_count: int) -> list[FeatureShares]:
        """Return the shares of `row_count` rows, in descending order of their change since training."""
        present_counts, unmatched_counts = np.sum(self._counts.get_tables(), axis=0)
        unmatched = zip(self._ids.tolist(), (unmatched_counts * self._is_categorical).tolist(), strict=True)
        current = FeatureCounts(row_count, self._ids, present_counts, dict(unmatched))
        record = self._ensemble.training
        training = record.counts.compute_shares() if record else {}
        features = []
        for feature_id, (missing_share, unmatched_share) in current.compute_shares().items():
            training_missing, training_unmatched = training.get(feature_id, (None, None))
            name = self._ensemble.schema.get_feature_name(feature_id)
            features.append(
                FeatureShares(name, missing_share, training_missing, unmatched_share, training_unmatched)
            )
        return sorted(
            features, key=lambda feature: (-feature.max_change, -feature.unmatched, -feature.missing)
        )

    def _add_dense(self, features: Dense, counts: Array) -> None:
        values = features.values
        columns = np.minimum(features.ids.searchsorted(self._ids), len(features.ids) - 1)
        is_read = features.ids[columns] == self._ids
        for index in self._categorical_indices[is_read[self._categorical_indices]].tolist():
            counts[_UNMATCHED, index] += np.count_nonzero(values[:, columns[index]] < 0)
        if 4 * len(columns) < values.shape[1]:  # A wide array, of which the model uses few columns.
            values, columns = values[:, columns], np.arange(len(columns))
        counts[_PRESENT] += len(values) * is_read
        if np.isnan(values.min()):
            missing_counts = np.isnan(values).view(np.uint8).sum(axis=0, dtype=np.uint32)
            counts[_PRESENT] -= missing_counts[columns] * is_read

    def _add_sparse(self, features: Sparse, counts: Array) -> None:
        if (hash_table := self._hash_table) is None:
            hash_table = np.full(1 << max(14, (4 * len(self._ids)).bit_length()), NO_FEATURE, np.uint32)
            fill_hash_table(hash_table, self._ids)
            self._hash_table = hash_table
        ids = np.require(features.ids, np.uint64, "C")
        _count_entries(ids, hash_table, self._ids, counts[_PRESENT])
        if len(self._categorical_indices):
            _count_entries(ids[features.values < 0], hash_table, self._ids, counts[_UNMATCHED])


@kernel
def _count_entries(entry_ids: Array, hash_table: Array, feature_ids: Array, counts: Array) -> None:
    """Increment `counts` at the index in `feature_ids` of each of `entry_ids` that is among them."""
    for feature_id in entry_ids:
        index = hash_table[find_hash_slot(hash_table, feature_ids, feature_id)]
        if index != NO_FEATURE:
            counts[index] += 1
