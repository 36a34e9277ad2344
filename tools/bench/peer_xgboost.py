"""XGBoost, in memory and with external memory."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xgboost
from scipy import sparse

from tools.bench.job import MODEL, Job, RoundCallback
from tools.bench.peer_data import MatrixBatch, MatrixReader, build_matrix_arguments, build_xgboost_params

_TEXT_BATCH_BYTES = 2**27


class _RoundTimer(xgboost.callback.TrainingCallback):
    def __init__(self, on_round_end: RoundCallback) -> None:
        self._end_round = on_round_end

    def after_iteration(self, *_: Any, **__: Any) -> bool:
        self._end_round()
        return False


def train(
    job: Job, variant: str, directory: Path, reader: MatrixReader | None, on_round_end: RoundCallback
) -> None:
    xgboost.set_config(nthread=job.threads)
    matrix = build_training_matrix(job, variant, directory, reader)
    valid = _load_matrix(job, job.held_out, reader, matrix) if job.validate else None
    boost(job, matrix, valid, on_round_end).save_model(directory / MODEL)


def boost(
    job: Job, matrix: xgboost.DMatrix, valid: xgboost.DMatrix | None, on_round_end: RoundCallback
) -> xgboost.Booster:
    evals = [] if valid is None else [(valid, "valid")]
    return xgboost.train(
        build_xgboost_params(job),
        matrix,
        job.rounds,
        evals=evals,
        verbose_eval=False,
        callbacks=[_RoundTimer(on_round_end)],
    )


def build_training_matrix(
    job: Job, variant: str, directory: Path, reader: MatrixReader | None
) -> xgboost.DMatrix:
    def iter_batch_arguments() -> Iterator[dict[str, Any]]:
        source = (
            _iter_libsvm_batches(job.train, directory) if reader is None else reader.iter_batches(job.train)
        )
        return (build_matrix_arguments(rows, reader) for rows in source)

    if variant != "external":
        return _load_matrix(job, job.train, reader, None)
    return xgboost.ExtMemQuantileDMatrix(
        _BatchIterator(iter_batch_arguments, directory),
        max_bin=job.max_bin,
        nthread=job.threads,
        enable_categorical=True,
    )


def _load_matrix(
    job: Job, path: str, reader: MatrixReader | None, reference: xgboost.DMatrix | None
) -> xgboost.DMatrix:
    if reader is None:
        return _parse_libsvm(path)
    arguments = build_matrix_arguments(reader.read_all(path), reader) | {
        "nthread": job.threads,
        "enable_categorical": True,
    }
    if job.tree_method != "hist":
        return xgboost.DMatrix(**arguments)
    return xgboost.QuantileDMatrix(**arguments, max_bin=job.max_bin, ref=reference)


def predict(directory: Path, features: Any) -> Any:
    booster = xgboost.Booster(model_file=directory / MODEL)
    if hasattr(features, "indptr"):
        features.resize(features.shape[0], booster.num_features())
    return booster.inplace_predict(features)


def _parse_libsvm(path: str | Path) -> xgboost.DMatrix:
    # Its own parser is several times as fast as scikit-learn's.
    return xgboost.DMatrix(f"{path}?format=libsvm")


def _iter_libsvm_batches(path: str, directory: Path) -> Iterator[MatrixBatch]:
    """Parsed once and kept as arrays on disk, since XGBoost asks for every batch several times."""
    width_path = directory / "width"
    if not width_path.exists():
        n_columns = 0
        chunk_path = directory / "chunk.libsvm"
        with Path(path).open("rb") as file:
            while text := file.read(_TEXT_BATCH_BYTES):
                chunk_path.write_bytes(text + file.readline())
                matrix = _parse_libsvm(chunk_path)
                sparse.save_npz(
                    directory / f"batch-{file.tell():016}.npz", matrix.get_data(), compressed=False
                )
                np.save(directory / f"batch-{file.tell():016}.npy", matrix.get_label())
                n_columns = max(n_columns, matrix.num_col())
        width_path.write_text(str(n_columns))
    for batch in sorted(directory.glob("batch-*.npz")):
        features = sparse.load_npz(batch)
        features.resize(features.shape[0], int(width_path.read_text()))
        yield MatrixBatch(features, np.load(batch.with_suffix(".npy")))


class _BatchIterator(xgboost.DataIter):
    def __init__(self, start: Callable[[], Iterator[dict[str, Any]]], directory: Path) -> None:
        super().__init__(cache_prefix=str(directory / "cache"))
        self._start = start
        self.reset()

    def reset(self) -> None:
        self._batches = self._start()

    def next(self, input_data: Callable[..., None]) -> bool:
        if (batch := next(self._batches, None)) is not None:
            input_data(**batch)
        return batch is not None
