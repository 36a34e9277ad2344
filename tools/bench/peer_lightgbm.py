"""LightGBM with and without quantized gradients, at the same depth and regularization as the others."""

from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from tools.bench.job import Job, RoundCallback
from tools.bench.peer_data import MatrixReader

_MODEL = "model.txt"
_MAX_LEAVES = 2**17


def build_params(job: Job, variant: str) -> dict[str, Any]:
    return {
        "objective": "lambdarank" if job.is_ranking else "multiclass" if job.n_classes else "binary",
        "metric": "ndcg" if job.is_ranking else "multi_logloss" if job.n_classes else "auc",
        "eval_at": [10],
        "num_class": job.n_classes or 1,
        "max_depth": job.max_depth,
        "num_leaves": min(2**job.max_depth, _MAX_LEAVES),
        "max_bin": job.max_bin - 1,
        "learning_rate": job.eta,
        "lambda_l2": 1,
        "min_sum_hessian_in_leaf": 1,
        "num_threads": job.threads,
        "use_quantized_grad": variant == "quantized",
        "verbosity": -1,
    }


def train(
    job: Job, variant: str, directory: Path, reader: MatrixReader | None, on_round_end: RoundCallback
) -> None:
    def load_dataset(path: str, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        if reader is None:
            return lightgbm.Dataset(path, reference=reference)
        rows = reader.read_all(path)
        sizes = None if rows.group is None else np.unique(rows.group, return_counts=True)[1]
        categorical = np.flatnonzero(reader.is_categorical).tolist()
        return lightgbm.Dataset(
            rows.features, rows.label, reference, group=sizes, categorical_feature=categorical
        )

    training = load_dataset(job.train)
    valid = [load_dataset(job.held_out, training)] if job.validate else []
    boost(job, variant, training, valid, on_round_end).save_model(directory / _MODEL)


def boost(
    job: Job,
    variant: str,
    training: lightgbm.Dataset,
    valid: list[lightgbm.Dataset],
    on_round_end: RoundCallback,
) -> lightgbm.Booster:
    return lightgbm.train(
        build_params(job, variant), training, job.rounds, valid, callbacks=[lambda _: on_round_end()]
    )


def predict(directory: Path, features: Any) -> Any:
    booster = lightgbm.Booster(model_file=directory / _MODEL)
    return booster.predict(features, predict_disable_shape_check=True)
