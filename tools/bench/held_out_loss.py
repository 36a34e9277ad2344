"""The held-out loss after each round. It is computed from margins, by the same code for every contender."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow.parquet as pq

from ooc_boost.kernels.jit import Array
from tools.bench.job import GROUP, LABEL, Job

LossFunction = Callable[[Array], float]  # takes margins of shape [n_outputs, n_rows]

LOSS_NAMES = {
    "binary:logistic": "log loss",
    "multi:softprob": "log loss",
    "reg:squarederror": "RMSE",
    "rank:ndcg": "1 - NDCG@10",
}
_NDCG_TOP = 10


def load_loss_function(job: Job) -> LossFunction:
    """Return the loss of `job.objective` on the labels of `job.held_out`."""
    table = pq.read_table(job.held_out, columns=[LABEL, GROUP] if job.is_ranking else [LABEL])
    label = np.asarray(table[LABEL], float)
    if job.is_ranking:
        return create_ndcg_loss(label, np.asarray(table[GROUP]))
    if job.n_classes:
        return partial(compute_softmax_loss, label.astype(int))
    return partial(compute_logistic_loss if job.objective == "binary:logistic" else compute_rmse, label)


def compute_logistic_loss(label: Array, margin: Array) -> float:
    return float(np.mean(np.maximum(margin[0], 0) - label * margin[0] + np.log1p(np.exp(-abs(margin[0])))))


def compute_softmax_loss(label: Array, margin: Array) -> float:
    shifted = margin - margin.max(axis=0)
    losses = np.log(np.exp(shifted).sum(axis=0)) - shifted[label, np.arange(len(label))]
    return float(losses.mean(dtype=float))


def compute_rmse(label: Array, margin: Array) -> float:
    return float(np.sqrt(np.mean((margin[0] - label) ** 2)))


def create_ndcg_loss(label: Array, group: Array) -> LossFunction:
    """Return 1 - NDCG@10 with gains of 2^label - 1. Ties keep the row order. A group without gain has 0."""
    is_first = np.append(True, group[1:] != group[:-1])
    group_indices = np.cumsum(is_first) - 1
    offsets = np.arange(len(group)) - np.flatnonzero(is_first)[group_indices]

    def to_padded_matrix(values: Array, padding: float) -> Array:
        matrix = np.full((group_indices[-1] + 1, offsets.max() + 1), padding)
        matrix[group_indices, offsets] = values
        return matrix

    gains = to_padded_matrix(2**label - 1, 0.0)

    def compute_dcg(scores: Array) -> Array:
        top = np.argsort(-to_padded_matrix(scores, -np.inf), axis=1, kind="stable")[:, :_NDCG_TOP]
        return np.asarray((np.take_along_axis(gains, top, 1) / np.log2(np.arange(top.shape[1]) + 2)).sum(1))

    ideal = compute_dcg(label)

    def compute_loss(margin: Array) -> float:
        ndcg = np.divide(compute_dcg(margin[0]), ideal, np.ones(len(ideal)), where=ideal > 0)
        return 1 - float(ndcg.mean())

    return compute_loss
