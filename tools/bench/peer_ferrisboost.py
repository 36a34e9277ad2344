"""FerrisBoost, which reads numeric Parquet and CSV files itself."""

from pathlib import Path
from typing import Any

import ferrisboost

from tools.bench.job import LABEL, MODEL, Job, RoundCallback
from tools.bench.peer_data import MatrixReader


def train(
    job: Job, variant: str, directory: Path, reader: MatrixReader | None, on_round_end: RoundCallback
) -> None:
    assert reader is not None

    def load_data(path: str) -> tuple[Any, ...]:
        if not reader.has_narrow_integers:  # Its reader rejects them.
            return (path,)
        rows = reader.read_all(path)
        return rows.features, rows.label

    data, label = (*load_data(job.train), LABEL)[:2]
    valid = [(*load_data(job.held_out), "valid")] if job.validate else []
    boost(job, data, label, valid, on_round_end).save_model(str(directory / MODEL))


def boost(job: Job, data: Any, label: Any, valid: list[Any], on_round_end: RoundCallback) -> Any:
    params = {
        "objective": job.objective,
        "max_depth": job.max_depth,
        "max_bin": job.max_bin - 1,  # One more bin holds the missing values.
        "eta": job.eta,
        "nthread": job.threads,
    }

    def continue_training(*_: Any) -> bool:
        on_round_end()
        return True

    return ferrisboost.train(
        params, data, label, job.rounds, valid, callbacks=[continue_training], quiet=True
    )


def predict(directory: Path, features: Any) -> Any:
    return ferrisboost.Model.load_model(str(directory / MODEL), quiet=True).predict(features)
