"""SHAP values in memory, in XGBoost's layout: a column for each feature, and the bias last."""

from typing import Any

import numpy as np

from ooc_boost.data.batch import Batch
from ooc_boost.errors import InputError
from ooc_boost.explanation.explainer import Explainer
from ooc_boost.explanation.scan import BatchScan
from ooc_boost.kernels.jit import Array
from ooc_boost.scoring.scorer import NO_ROWS


def estimate_row_bytes(explainer: Explainer, *, is_sparse: bool) -> int:
    """Return the working memory for each row in flight."""
    column_bytes = 32 * len(explainer.feature_ids) if is_sparse else 4 * explainer.ensemble.n_features
    return explainer.bytes_per_row + explainer.ensemble.n_outputs * column_bytes


def compute_dense_array(explainer: Explainer, scan: BatchScan) -> Array:
    """Return float32[rows, features + 1], or float32[rows, outputs, features + 1]."""
    ensemble = explainer.ensemble

    def compute_rows(batch: Batch) -> Array:
        contributions = explainer.compute_contributions(batch)
        rows = np.zeros((batch.n_rows, ensemble.n_outputs, ensemble.n_features + 1), np.float32)
        rows[..., explainer.feature_ids] = contributions.values
        rows[..., -1] = contributions.bias
        return rows

    with scan.map(compute_rows) as parts:
        result = np.concatenate([compute_rows(NO_ROWS), *parts])
    return result[:, 0] if ensemble.n_outputs == 1 else result


def compute_sparse_arrays(explainer: Explainer, scan: BatchScan) -> list[Any]:
    """Return a `scipy.sparse.csr_array` of the shape [rows, features + 1] for each output."""
    try:
        from scipy import sparse
    except ImportError:
        raise InputError("Sparse contributions need scipy. Install it, or use predict_to_file.") from None
    feature_count = explainer.ensemble.n_features
    if feature_count >= 2**63 - 1:
        raise InputError(f"A sparse matrix cannot have {feature_count:,} columns. Use predict_to_file.")
    column_ids = np.append(explainer.feature_ids.astype(np.int64), feature_count)
    column_ids = column_ids.astype(sparse.get_index_dtype(maxval=feature_count + 1))

    def compute_rows(batch: Batch) -> list[Any]:
        contributions = explainer.compute_contributions(batch)
        values = np.concatenate([contributions.values, contributions.bias[..., None]], axis=2)
        return [
            sparse.csr_array(
                (rows.data, column_ids[rows.indices], rows.indptr), shape=(batch.n_rows, feature_count + 1)
            )
            for rows in map(sparse.csr_array, values.swapaxes(0, 1))
        ]

    with scan.map(compute_rows) as parts:
        by_output = zip(compute_rows(NO_ROWS), *parts, strict=True)
        return [sparse.vstack(matrices, format="csr") for matrices in by_output]
