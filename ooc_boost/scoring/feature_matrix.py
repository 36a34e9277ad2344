"""Feature values as the float32 matrix on which XGBoost's reading of a model file makes our decisions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT, Dense, Sparse
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble
from ooc_boost.model.thresholds import narrow_thresholds, to_float32
from ooc_boost.model.tree import find_used_feature_ids
from ooc_boost.model.xgboost_format.dialect import FEATURE_ID_LIMIT
from ooc_boost.runtime.progress import Reporter

_FLOAT32_MAX = np.finfo(np.float32).max


class FeatureMatrixBuilder:
    """Has the columns of the saved file of `ensemble`."""

    def __init__(self, ensemble: Ensemble, selected_ids: Sequence[int] | None = None) -> None:
        """`selected_ids` maps the feature ids of the batches to those of `ensemble`, if they differ."""
        self._ensemble = ensemble
        self._selected_ids = None if selected_ids is None else np.array(selected_ids, np.uint64)
        is_renumbered = ensemble.n_features > FEATURE_ID_LIMIT
        self._saved_ids = find_used_feature_ids(ensemble.trees) if is_renumbered else None
        self._column_count = max(1, ensemble.n_features if self._saved_ids is None else len(self._saved_ids))
        thresholds: defaultdict[int, set[float]] = defaultdict(set)
        for tree in ensemble.trees:
            for node in np.flatnonzero(np.abs(tree.threshold) >= FLOAT32_EXACT_LIMIT):
                thresholds[int(tree.feature_id[node])].add(float(tree.threshold[node]))
        self._large_thresholds = {feature: np.array(sorted(values)) for feature, values in thresholds.items()}
        self._inexact_counts: Counter[int] = Counter()

    def build_matrix(self, batches: Iterable[Dense | Sparse], reporter: Reporter) -> Any:
        """Return a dense array, or a CSR array for sparse rows whose features have no names.

        The batches have category codes in place of names.
        """
        parts = list(map(self._convert_batch, batches)) or [np.empty((0, self._column_count), np.float32)]
        if counts := +self._inexact_counts:
            listed = ", ".join(
                f"{self._ensemble.schema.get_feature_name(feature)!r} in {count:,} rows"
                for feature, count in counts.most_common(10)
            )
            reporter.warn(
                "XGBoost may score some rows differently, as their value lies between two thresholds that "
                f"are equal in float32: {listed}. Shift or rescale those features to below 16,777,216."
            )
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate(parts)
        return _import_sparse().vstack(parts, format="csr")

    def _convert_batch(self, features: Dense | Sparse) -> Any:
        if self._selected_ids is not None and isinstance(features, Sparse):
            is_known = features.ids < len(self._selected_ids)
            ids = np.where(is_known, self._selected_ids.take(features.ids, mode="clip"), np.uint64(2**64 - 1))
        else:
            ids = features.ids if self._selected_ids is None else self._selected_ids[features.ids]
        values = to_float32(features.values).clip(-_FLOAT32_MAX, _FLOAT32_MAX)  # XGBoost rejects infinity.
        for feature, vocabulary in self._ensemble.vocabularies.items():
            codes = values[..., ids == feature]
            # No split lists the code after the last one, so every library sends it left.
            values[..., ids == feature] = np.where(codes < 0, len(vocabulary), codes)
        for feature in self._large_thresholds:
            is_feature = ids == feature
            values[..., is_feature] = self._round_within_thresholds(
                feature, features.values[..., is_feature], values[..., is_feature]
            )
        if self._saved_ids is None:
            columns, is_saved = ids, ids < self._column_count
        else:
            columns, is_saved = self._saved_ids.searchsorted(ids), np.isin(ids, self._saved_ids)
        columns, values = columns[is_saved].astype(np.int64), values[..., is_saved]
        shape = features.n_rows, self._column_count
        if isinstance(features, Dense):
            matrix = np.full(shape, np.nan, np.float32)
            matrix[:, columns] = values
            return matrix
        rows = np.repeat(np.arange(features.n_rows), np.diff(features.row_starts))[is_saved]
        if self._ensemble.schema.columns is None:
            return _import_sparse().csr_array(
                (values, (rows.astype(np.int32), columns.astype(np.int32))), shape
            )
        matrix = np.full(shape, np.nan, np.float32)
        matrix[rows, columns] = values
        return matrix

    def _round_within_thresholds(self, feature: int, exact: Array, rounded: Array) -> Array:
        """Move each rounded value to the side of every saved threshold that its exact value is on."""
        thresholds = self._large_thresholds[feature]
        saved = narrow_thresholds(thresholds)
        ranks = thresholds.searchsorted(exact, "right")
        lower = np.append(np.float32(-np.inf), saved)[ranks]
        with np.errstate(over="ignore"):
            upper = np.append(np.nextafter(saved, np.float32(-np.inf)), np.float32(np.inf))[ranks]
        self._inexact_counts[feature] += int((lower > upper).sum())
        return np.clip(rounded, lower, upper)


def _import_sparse() -> Any:
    try:
        from scipy import sparse
    except ImportError:
        raise InputError("The matrix of sparse rows needs scipy. Run `pip install scipy`.") from None
    return sparse
