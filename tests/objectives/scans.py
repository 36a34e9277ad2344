"""Rows with margins for tests of objectives and metrics, and scans over batches, threads and ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import xgboost

from ooc_boost.data.batch import MarginBatch
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.scan import Scan
from ooc_boost.runtime.thread_pool import ThreadPool

N_CLASSES = 4


def make_objective_rows(objective, n_rows=3000, weighted=False, seed=0):
    """Return labels that are valid for `objective`, and margins that correlate with them."""
    rng = np.random.default_rng(seed)
    margin = rng.normal(size=(N_CLASSES if objective.startswith("multi:") else 1, n_rows))
    noisy = margin + rng.normal(size=margin.shape)
    label = {
        "binary:logistic": noisy[0] > 0.5,
        "reg:logistic": 1 / (1 + np.exp(-noisy[0])),
        "count:poisson": np.floor(np.exp(noisy[0])),
        "reg:gamma": np.exp(noisy[0]),
        "reg:tweedie": np.exp(noisy[0]) * (noisy[0] > 0),
        "multi": noisy.argmax(axis=0),
        "rank:map": noisy[0] > 0.5,
        "rank": np.digitize(noisy[0], [0.5, 1.5, 2.5]),
    }
    label = label.get(objective, label.get(objective.partition(":")[0], np.round(3 * noisy[0])))
    starts = None
    if objective.startswith("rank:"):
        starts = np.unique([0, 1, 3, *rng.integers(0, n_rows, n_rows // 40), n_rows])
    weight = rng.lognormal(size=n_rows).astype(np.float32) if weighted else None
    return MarginBatch(margin.astype(np.float32), label.astype(np.float32), weight, starts)


def split_batches(rows, n_batches):
    bounds = np.arange(len(rows.label) + 1) if rows.group_starts is None else rows.group_starts
    for first, last in pairwise(np.linspace(0, len(bounds) - 1, n_batches + 1).astype(int)):
        span = slice(bounds[first], bounds[last])
        yield MarginBatch(
            rows.margin[:, span].copy(),
            rows.label[span],
            None if rows.weight is None else rows.weight[span],
            None if rows.group_starts is None else bounds[first : last + 1] - span.start,
        )


def make_scan(batches, n_workers=1, communicator=None):
    batches = list(batches)

    def for_each_batch(callback):
        with ThreadPool(n_workers) as workers:
            workers.parallel_for(
                lambda worker, batch_index: callback(worker, batches[batch_index]), len(batches)
            )

    return Scan(for_each_batch, n_workers, communicator or Communicator())


def run_on_ranks(batches, n_ranks, function):
    """Return `function(scan)` for each rank. Ranks are threads here, and the last one has no rows."""
    barrier = threading.Barrier(n_ranks, timeout=60)
    messages = [b""] * n_ranks

    class Rank(Communicator):
        size = n_ranks

        def __init__(self, rank):
            self.rank = rank

        def allgather(self, data):
            messages[self.rank] = data
            barrier.wait()
            gathered = list(messages)
            barrier.wait()
            return gathered

        def allreduce_sum(self, array):
            assert array.dtype == np.int64 and array.flags.c_contiguous
            array.ravel()[:] = sum(np.frombuffer(data, np.int64) for data in self.allgather(array.tobytes()))

    rank_batches = [batches[rank :: n_ranks - 1] for rank in range(n_ranks - 1)] + [[]]
    with ThreadPoolExecutor(n_ranks) as pool:
        return list(
            pool.map(lambda rank: function(make_scan(rank_batches[rank], 2, Rank(rank))), range(n_ranks))
        )


def to_dmatrix(rows, features=None, with_margin=True):
    matrix = xgboost.DMatrix(np.zeros((len(rows.label), 1)) if features is None else features, rows.label)
    if with_margin:
        matrix.set_base_margin(rows.margin.T)
    if rows.group_starts is not None:
        matrix.set_group(np.diff(rows.group_starts))
    if rows.weight is not None:
        matrix.set_weight(rows.weight if rows.group_starts is None else rows.weight[rows.group_starts[:-1]])
    return matrix


def make_xgboost_params(objective, **overrides):
    classes = {"num_class": N_CLASSES} if objective.startswith("multi:") else {}
    level = {"quantile_alpha": 0.5} if objective == "reg:quantileerror" else {}
    return {"objective": objective, "nthread": 1, **classes, **level, **overrides}


def move_scale_pos_weight_to_rows(objective, settings, rows):
    """XGBoost ignores scale_pos_weight for squared error, so it gets equivalent row weights."""
    if objective != "reg:squarederror" or "scale_pos_weight" not in settings:
        return rows, settings
    factors = np.where(rows.label == 1, settings["scale_pos_weight"], 1).astype(np.float32)
    other_settings = {name: value for name, value in settings.items() if name != "scale_pos_weight"}
    return replace(rows, weight=factors if rows.weight is None else factors * rows.weight), other_settings
