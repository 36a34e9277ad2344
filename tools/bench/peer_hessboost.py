"""hessboost, with and without quantized gradients. It takes XGBoost's parameters."""

from pathlib import Path
from typing import Any

import hessboost
lazy import xgboost

from tools.bench.job import Job, RoundCallback
from tools.bench.peer_data import MatrixBatch, MatrixReader, build_matrix_arguments, build_xgboost_params

_MODEL = "model.bin"


class _RoundTimer(hessboost.TrainingCallback):
    def __init__(self, on_round_end: RoundCallback) -> None:
        self._end_round = on_round_end

    def after_iteration(self, *_: Any) -> bool:
        self._end_round()
        return False


def train(
    job: Job, variant: str, directory: Path, reader: MatrixReader | None, on_round_end: RoundCallback
) -> None:
    def load_matrix(path: str) -> hessboost.DMatrix:
        if reader is None:
            # hessboost has no LibSVM parser, and XGBoost's is the fastest that returns a sparse matrix.
            parsed = xgboost.DMatrix(f"{path}?format=libsvm")
            return hessboost.DMatrix(parsed.get_data(), parsed.get_label())
        return build_matrix(reader.read_all(path), reader)

    valid = [(load_matrix(job.held_out), "valid")] if job.validate else []
    boost(job, variant, load_matrix(job.train), valid, on_round_end).save_model(directory / _MODEL)


def build_matrix(rows: MatrixBatch, reader: MatrixReader | None) -> hessboost.DMatrix:
    """Return a matrix that shares the features of `rows`, which become read-only."""
    rows.features.flags.writeable = False
    return hessboost.DMatrix(**build_matrix_arguments(rows, reader), copy=False)


def boost(
    job: Job,
    variant: str,
    matrix: hessboost.DMatrix,
    valid: list[tuple[hessboost.DMatrix, str]],
    on_round_end: RoundCallback,
) -> hessboost.Booster:
    params = build_xgboost_params(job) | ({"use_quantized_grad": True} if variant == "quantized" else {})
    return hessboost.train(
        params, matrix, job.rounds, evals=valid, verbose_eval=False, callbacks=[_RoundTimer(on_round_end)]
    )


def predict(directory: Path, features: Any) -> Any:
    booster = hessboost.Booster(directory / _MODEL)
    if hasattr(features, "indptr"):
        features.resize(features.shape[0], booster.num_features())
    return booster.predict(features)
