"""Held-out metrics, computed with scikit-learn so that they are independent of the contenders."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from pyarrow import csv
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

from ooc_boost.kernels.jit import Array
from tools.bench.job import GROUP, LABEL, Job


def compute_quality(job: Job, predictions: Array) -> float:
    """Return `job.metric` for scores or probabilities of shape [n_rows] or [n_rows, n_classes]."""
    if job.is_text:
        with Path(job.held_out).open("rb") as lines:
            label = np.array([float(line.partition(b" ")[0]) for line in lines])
    else:
        label = _read_column(job, LABEL)
    if job.is_ranking:
        return compute_mean_ndcg(label, predictions, _read_column(job, GROUP), 10)
    if job.n_classes:
        probabilities = predictions / predictions.sum(axis=1, keepdims=True, dtype=float)
        return float(log_loss(label, probabilities, labels=range(job.n_classes)))
    return float(roc_auc_score(label, predictions))


def compute_mean_ndcg(label: Array, score: Array, group: Array, top: int) -> float:
    """With gains of 2^label - 1. A group that no order could improve scores 1."""
    starts = np.flatnonzero(group[1:] != group[:-1]) + 1
    groups = zip(np.split(2.0**label - 1, starts), np.split(score, starts), strict=True)
    return float(
        np.mean([ndcg_score([gain], [scores], k=top) if np.ptp(gain) else 1 for gain, scores in groups])
    )


def _read_column(job: Job, name: str) -> Array:
    is_csv = job.held_out.endswith(".csv")
    return np.asarray((csv.read_csv if is_csv else pq.read_table)(job.held_out)[name])
