"""Warm timings of the Python interfaces: training from arrays, and prediction."""

import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import lightgbm
import numpy as np
import pyarrow as pa
import xgboost

import ooc_boost
from tools.bench import peer_lightgbm, peer_xgboost
from tools.bench.contenders import OOC_BOOST
from tools.bench.job import MODEL, Job, RoundCallback
from tools.bench.peer_data import MatrixBatch, MatrixReader
from tools.bench.quality_metrics import compute_quality
from tools.bench.report import Report, format_markdown

# These need the extra `bench`.
lazy from tools.bench import peer_ferrisboost, peer_hessboost

_SINGLE_ROWS = 1000
_MAX_TRAINING_ROWS = 200_000


def benchmark_training(job: Job, repeat: int) -> Report:
    """Time complete training calls, including binning."""
    reader = open_numeric_reader(job)
    rows = reader.read_all(job.train)
    held_out = reader.read_all(job.held_out).features
    trainers: dict[str, Callable[[Job, MatrixBatch, RoundCallback], Any]] = {
        OOC_BOOST: _train_ooc_boost,
        "xgboost": _train_xgboost,
    }
    if job.tree_method == "hist":
        trainers["lightgbm"] = partial(_train_lightgbm, "")
        trainers["lightgbm-quantized"] = partial(_train_lightgbm, "quantized")
        trainers["hessboost"] = partial(_train_hessboost, "")
        trainers["hessboost-quantized"] = partial(_train_hessboost, "quantized")
        if not job.n_classes:
            trainers["ferrisboost"] = _train_ferrisboost
    timestamps: dict[str, list[list[float]]] = {name: [] for name in trainers}

    def train(name: str) -> Any:
        timestamps[name].append(run_timestamps := [time.perf_counter()])
        return trainers[name](job, rows, lambda: run_timestamps.append(time.perf_counter()))

    total_seconds, models = _time_alternately({name: partial(train, name) for name in trainers}, repeat)
    steps = {name: np.diff(runs[-repeat:]) for name, runs in timestamps.items()}
    first_tree_seconds = {name: seconds[:, 0].tolist() for name, seconds in steps.items()}
    round_seconds = {name: seconds[:, 1:].mean(axis=1).tolist() for name, seconds in steps.items()}
    scores = {
        name: compute_quality(job, (model.inplace_predict if name == "xgboost" else model.predict)(held_out))
        for name, model in models.items()
    }
    return _build_report(
        {"whole job": total_seconds, "first tree": first_tree_seconds, "round": round_seconds},
        job.metric,
        scores,
    )


def benchmark_prediction(job: Job, repeat: int) -> Report:
    """Both tools predict the training rows with one model, which XGBoost grows on some of them."""
    reader = open_numeric_reader(job)
    rows = reader.read_all(job.train)
    training_rows = slice(_MAX_TRAINING_ROWS)
    booster = _train_xgboost(
        job, MatrixBatch(rows.features[training_rows], rows.label[training_rows]), lambda: None
    )
    with tempfile.TemporaryDirectory() as directory:
        booster.save_model(path := Path(directory, MODEL))
        unnamed = ooc_boost.Model.load(path)
        booster.feature_names = reader.names
        booster.save_model(path)
        named = ooc_boost.Model.load(path)

    predictors: dict[str, Callable[[Any], Any]] = {
        OOC_BOOST: partial(unnamed.predict, threads=job.threads),
        "xgboost": booster.inplace_predict,
    }
    from_files = {
        OOC_BOOST: lambda: named.predict(job.train, threads=job.threads),
        "xgboost": lambda: [
            booster.inplace_predict(batch.features) for batch in reader.iter_batches(job.train)
        ],
    }
    single_rows = [rows.features[row : row + 1] for row in range(min(_SINGLE_ROWS, len(rows.label)))]

    def predict_single_rows(predict: Callable[[Any], Any]) -> list[Any]:
        return [predict(row) for row in single_rows]

    array_seconds, outputs = _time_alternately(
        {name: partial(predict, rows.features) for name, predict in predictors.items()}, repeat
    )
    file_seconds, _ = _time_alternately(from_files, repeat)
    single_row_seconds, _ = _time_alternately(
        {
            OOC_BOOST: partial(predict_single_rows, unnamed.predict),
            "xgboost": partial(predict_single_rows, booster.inplace_predict),
        },
        repeat,
    )
    max_differences = {
        name: float(abs(output - outputs["xgboost"]).max()) for name, output in outputs.items()
    }
    timings = {
        "arrays": array_seconds,
        "files": file_seconds,
        f"{len(single_rows):,} single rows": single_row_seconds,
    }
    return _build_report(timings, "largest difference", max_differences)


def open_numeric_reader(job: Job) -> MatrixReader:
    pa.set_cpu_count(job.threads)
    if not job.is_text and not job.is_ranking:
        with tempfile.TemporaryDirectory() as directory:
            reader = MatrixReader(job.train, Path(directory, "vocabulary.json"))
        if not any(reader.is_categorical):
            return reader
    raise SystemExit("This command takes the Parquet shapes that have no strings and no query groups.")


def get_ooc_boost_settings(job: Job) -> dict[str, Any]:
    shared = ("rounds", "objective", "max_depth", "max_bin", "eta", "tree_method", "threads")
    return {name: getattr(job, name) for name in shared}


def _train_ooc_boost(job: Job, rows: MatrixBatch, on_round_end: RoundCallback) -> Any:
    return ooc_boost.train(
        (rows.features, rows.label), callbacks=[lambda _: on_round_end()], **get_ooc_boost_settings(job)
    )


def _train_xgboost(job: Job, rows: MatrixBatch, on_round_end: RoundCallback) -> xgboost.Booster:
    matrix_type = partial(xgboost.QuantileDMatrix, max_bin=job.max_bin)
    matrix = (matrix_type if job.tree_method == "hist" else xgboost.DMatrix)(
        rows.features, rows.label, nthread=job.threads
    )
    return peer_xgboost.boost(job, matrix, None, on_round_end)


def _train_lightgbm(
    variant: str, job: Job, rows: MatrixBatch, on_round_end: RoundCallback
) -> lightgbm.Booster:
    return peer_lightgbm.boost(job, variant, lightgbm.Dataset(rows.features, rows.label), [], on_round_end)


def _train_hessboost(variant: str, job: Job, rows: MatrixBatch, on_round_end: RoundCallback) -> Any:
    return peer_hessboost.boost(job, variant, peer_hessboost.build_matrix(rows, None), [], on_round_end)


def _train_ferrisboost(job: Job, rows: MatrixBatch, on_round_end: RoundCallback) -> Any:
    return peer_ferrisboost.boost(job, rows.features, rows.label, [], on_round_end)


def _time_alternately(
    calls: Mapping[str, Callable[[], Any]], repeat: int
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Return each call's seconds in each repetition, and its last result. An untimed repetition is first."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    results = {}
    for _ in range(repeat + 1):
        for name, call in calls.items():
            started = time.perf_counter()
            results[name] = call()
            seconds[name].append(time.perf_counter() - started)
    return {name: runs[-repeat:] for name, runs in seconds.items()}, results


def _build_report(
    timings: dict[str, dict[str, list[float]]], score_name: str, scores: dict[str, float]
) -> Report:
    rows = [
        [
            "",
            *(title for timing_name in timings for title in (f"{timing_name}, s", "ours / this")),
            score_name,
        ]
    ]
    records = []
    for name, score in scores.items():
        cells = [name]
        for seconds in timings.values():
            ratio = np.median(np.divide(seconds[OOC_BOOST], seconds[name]))
            cells += [f"{median(seconds[name]):.4f}", "" if name == OOC_BOOST else f"{ratio:.2f}"]
        rows.append([*cells, f"{score:.5g}"])
        runs = {timing_name: seconds[name] for timing_name, seconds in timings.items()}
        records.append({"contender": name, "seconds": runs, score_name: score})
    return format_markdown(rows), records
