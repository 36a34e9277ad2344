"""One change at a time, warm and in one process. Each tool bins the data once for each number of bins."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import lightgbm
import numpy as np
import xgboost

import ooc_boost
from tools.bench import peer_lightgbm, peer_xgboost
from tools.bench.contenders import OOC_BOOST
from tools.bench.in_process import get_ooc_boost_settings, open_numeric_reader
from tools.bench.job import LABEL, Job, RoundCallback
from tools.bench.quality_metrics import compute_quality
from tools.bench.report import Report, format_markdown

_STREAMED = "pages streamed"
_CHANGES: dict[str, dict[str, Any]] = {
    "none": {},
    "depth 4": {"max_depth": 4},
    "depth 12": {"max_depth": 12},
    "validation and AUC": {"validate": True},
    _STREAMED: {},
    "64 bins": {"max_bin": 64},
    "1,024 bins": {"max_bin": 1024},
}
_PEERS = ("xgboost", "lightgbm", "lightgbm-quantized")

Trainer = Callable[[Job, RoundCallback], Callable[[Any], Any]]  # returns the model's predict function


def _build_trainers(base: Job, directory: Path) -> tuple[dict[str, Trainer], dict[str, Trainer], Any]:
    """Return the in-memory trainers, the streaming trainers, and the held-out features."""
    reader = open_numeric_reader(base)
    rows = reader.read_all(base.train)
    held_out = reader.read_all(base.held_out)
    store = ooc_boost.ingest(base.train, directory / "store", label=LABEL)

    @lru_cache(maxsize=1)
    def build_binned_data(max_bin: int) -> tuple[Any, Any]:
        matrix = xgboost.QuantileDMatrix(rows.features, rows.label, max_bin=max_bin, nthread=base.threads)
        settings = peer_lightgbm.build_params(replace(base, max_bin=max_bin), "")
        return matrix, lightgbm.Dataset(rows.features, rows.label, params=settings, free_raw_data=False)

    def train_ooc_boost(job: Job, on_round_end: RoundCallback, **settings: Any) -> Any:
        settings |= get_ooc_boost_settings(job) | (
            {"valid": job.held_out, "eval_metric": job.metric} if job.validate else {}
        )
        return ooc_boost.train(store, callbacks=[lambda _: on_round_end()], **settings).predict

    def train_xgboost(job: Job, on_round_end: RoundCallback, matrix: Any = None) -> Any:
        matrix = build_binned_data(job.max_bin)[0] if matrix is None else matrix
        valid = partial(
            xgboost.QuantileDMatrix, held_out.features, held_out.label, max_bin=job.max_bin, ref=matrix
        )
        return peer_xgboost.boost(
            job, matrix, valid() if job.validate else None, on_round_end
        ).inplace_predict

    def train_lightgbm(variant: str, job: Job, on_round_end: RoundCallback) -> Any:
        dataset = build_binned_data(job.max_bin)[1]
        valid = [dataset.create_valid(held_out.features, held_out.label)] if job.validate else []
        return peer_lightgbm.boost(job, variant, dataset, valid, on_round_end).predict

    peers = train_xgboost, partial(train_lightgbm, ""), partial(train_lightgbm, "quantized")
    external = peer_xgboost.build_training_matrix(base, "external", directory, reader)
    return (
        {OOC_BOOST: train_ooc_boost, **dict(zip(_PEERS, peers, strict=True))},
        {
            OOC_BOOST: partial(train_ooc_boost, pin_pages=False),
            "xgboost": partial(train_xgboost, matrix=external),
        },
        held_out.features,
    )


def benchmark_variations(base: Job, repeat: int) -> Report:
    """Time each change.

    Streamed pages are compared with XGBoost's external memory, both in the page cache.
    """
    titles = (title for name in _PEERS for title in (f"{name}, s", "ours / this"))
    table = [
        ["change", "ours, s a round", *titles, *(f"{base.metric}, {name}" for name in (OOC_BOOST, *_PEERS))]
    ]
    records = []
    with tempfile.TemporaryDirectory(dir=Path(base.train).parent) as directory:
        in_memory, streamed, features = _build_trainers(base, Path(directory))
        for title, change in _CHANGES.items():
            job = replace(base, **change)
            trainers = streamed if title == _STREAMED else in_memory
            seconds: dict[str, list[float]] = {name: [] for name in trainers}
            models = {}
            for _ in range(repeat):
                for name, train in trainers.items():
                    round_end_times: list[float] = []
                    models[name] = train(
                        job,
                        lambda round_end_times=round_end_times: round_end_times.append(time.perf_counter()),
                    )  # type: ignore[misc]
                    seconds[name].append(float(np.diff(round_end_times).mean()))
            scores = {name: compute_quality(job, predict(features)) for name, predict in models.items()}
            cells = [title, f"{median(seconds[OOC_BOOST]):.3f}"]
            for peer_seconds in map(seconds.get, _PEERS):
                cells += (
                    [
                        f"{median(peer_seconds):.3f}",
                        f"{np.median(np.divide(seconds[OOC_BOOST], peer_seconds)):.2f}",
                    ]
                    if peer_seconds
                    else ["", ""]
                )
            table.append(
                [*cells, *(f"{scores[name]:.5f}" if name in scores else "" for name in (OOC_BOOST, *_PEERS))]
            )
            records.append({"change": title, "seconds": seconds, base.metric: scores})
        del in_memory, streamed, trainers, train  # XGBoost removes its cache files itself.
    return format_markdown(table), records
