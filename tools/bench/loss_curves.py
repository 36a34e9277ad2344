"""One contender's held-out loss, elapsed seconds and bytes read after each round.

The clock starts at the call that trains, on data that is already binned. Held-out rows are scored afterwards.
"""

import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

import ooc_boost
from ooc_boost.boosting.trainer import Round
from ooc_boost.kernels.jit import Array
from tools.bench import peer_xgboost
from tools.bench.held_out_loss import load_loss_function
from tools.bench.in_process import get_ooc_boost_settings
from tools.bench.job import GROUP, LABEL, Job
from tools.bench.peer_data import MatrixReader, build_matrix_arguments

STREAMED_ROUNDS = 2  # that are timed for an extrapolated curve

_TREES_PER_PREDICTION = 100  # bounds the memory of the leaf indices


@dataclass(frozen=True)
class LossCurve:
    """Each list has one value per round. Seconds, passes and bytes are cumulative."""

    label: str
    losses: list[float]
    seconds: list[float]
    preparation_seconds: float  # reading and binning the files
    passes: list[int] | None = None  # this and `bytes_read` are None for XGBoost
    bytes_read: list[int] | None = None

    def find_round_index(self, loss: float) -> int | None:
        """Return the index of the first round with at most `loss`, or None if there is none."""
        return next((index for index, value in enumerate(self.losses) if value <= loss), None)


def measure_xgboost(job: Job, directory: Path, *, is_external: bool) -> LossCurve:
    """Train XGBoost in memory, or with its external memory cache under `directory`."""
    xgboost.set_config(nthread=job.threads)
    with tempfile.TemporaryDirectory(prefix=".run-xgboost-", dir=directory) as temporary:
        start_time = time.perf_counter()
        reader = MatrixReader(job.train, Path(temporary, "vocabulary.json"))
        matrix = peer_xgboost.build_training_matrix(
            job, "external" if is_external else "", Path(temporary), reader
        )
        timestamps = [time.perf_counter()]
        booster = peer_xgboost.boost(job, matrix, None, lambda: timestamps.append(time.perf_counter()))
        del matrix  # It removes its cache files.
    held_out = xgboost.DMatrix(
        **build_matrix_arguments(reader.read_all(job.held_out), reader), enable_categorical=True
    )
    compute_loss = load_loss_function(job)
    # XGBoost caches the margins of a DMatrix, so each call applies only one more round.
    margins = (
        booster.predict(held_out, output_margin=True, iteration_range=(0, index + 1))
        for index in range(job.rounds)
    )
    return LossCurve(
        label="XGBoost, external memory, no read limit" if is_external else "XGBoost, in memory",
        losses=[compute_loss(np.atleast_2d(margin.T)) for margin in margins],
        seconds=[timestamp - timestamps[0] for timestamp in timestamps[1:]],
        preparation_seconds=timestamps[0] - start_time,
    )


class StoreRunner:
    """Trains ooc_boost on one store of `job.train` under `directory`, which persists between runs."""

    def __init__(self, job: Job, directory: Path) -> None:
        self._job = job
        self._store = directory / f"loss-store-{job.max_bin}"
        self._preparation_path = directory / f"loss-store-{job.max_bin}.seconds"
        self._settings = get_ooc_boost_settings(job)

    def measure_curve(self, label: str, settings: Mapping[str, Any]) -> LossCurve:
        """Train with `settings`, which override those of the job, and score every round."""
        model, curve = self._time_rounds(label, settings)
        compute_loss = load_loss_function(self._job)
        return replace(curve, losses=list(map(compute_loss, iter_margins(model, self._job))))

    def extrapolate_curve(self, label: str, pinned: LossCurve, settings: Mapping[str, Any]) -> LossCurve:
        """Return the losses of `pinned` with the cost per pass of STREAMED_ROUNDS rounds under `settings`."""
        _, timed = self._time_rounds(label, {**settings, "rounds": STREAMED_ROUNDS})
        assert pinned.passes and timed.passes and timed.bytes_read
        # The first round includes the setup, so the cost of a pass comes from the later ones.
        ratios = (np.array(pinned.passes) - pinned.passes[0]) / (timed.passes[-1] - timed.passes[0])
        seconds, bytes_read = (
            totals[0] + ratios * (totals[-1] - totals[0]) for totals in (timed.seconds, timed.bytes_read)
        )
        return replace(
            timed,
            losses=pinned.losses,
            seconds=seconds.tolist(),
            passes=pinned.passes,
            bytes_read=bytes_read.round().astype(int).tolist(),
        )

    def _time_rounds(self, label: str, settings: Mapping[str, Any]) -> tuple[ooc_boost.Model, LossCurve]:
        """Return the model, and its curve without losses."""
        preparation_seconds = self._prepare_store()
        settings = {**self._settings, **settings}
        ooc_boost.train(self._store, **settings | {"rounds": 2, "read_limit": None})  # loads the kernels
        rounds: list[Round] = []
        start_time = time.time()
        model = ooc_boost.train(self._store, callbacks=[rounds.append], **settings)
        assert model.timing is not None
        bytes_read = np.cumsum([entry.bytes_read for entry in rounds])
        # Reads outside the rounds, such as a first sampling pass, count towards the first round.
        bytes_read += sum(shard["bytes_read"] for shard in model.timing["shards"]) - bytes_read[-1]
        return model, LossCurve(
            label=label,
            losses=[],
            seconds=[entry.time - start_time for entry in rounds],
            preparation_seconds=preparation_seconds,
            passes=np.cumsum([entry.passes for entry in rounds]).tolist(),
            bytes_read=bytes_read.tolist(),
        )

    def _prepare_store(self) -> float:
        """Ingest and bin unless the store exists, and return the seconds that this took."""
        if not self._preparation_path.exists() or not self._store.exists():
            job = self._job
            strings = [field.name for field in pq.read_schema(job.held_out) if pa.types.is_string(field.type)]
            settings = self._settings | {
                "rounds": 1,
                "label": LABEL,
                "group": GROUP if job.is_ranking else None,
                "categorical": strings or None,  # even if they look like ids in a small file
            }
            with tempfile.TemporaryDirectory(prefix=".run-ours-", dir=self._store.parent) as temporary:
                ooc_boost.train(job.held_out, store=Path(temporary, "store"), **settings)  # loads the kernels
            start_time = time.perf_counter()
            timing = ooc_boost.train(job.train, store=self._store, **settings).timing
            assert timing is not None
            self._preparation_path.write_text(str(time.perf_counter() - start_time - timing["seconds"]))
        return float(self._preparation_path.read_text())


def iter_margins(model: ooc_boost.Model, job: Job) -> Iterator[Array]:
    """Yield the margins of `job.held_out`, float32[n_outputs, n_rows], after each round of `model`."""
    ensemble = model.ensemble

    def predict(start: int, stop: int, **output: Any) -> Array:
        part = ooc_boost.Model(replace(ensemble, trees=ensemble.trees[start:stop]))
        result = part.predict(job.held_out, threads=job.threads, **output)
        return np.ascontiguousarray(result.reshape(len(result), -1).T)

    output_count = ensemble.n_outputs
    margin = predict(0, output_count, margin=True)
    yield margin
    step = max(1, _TREES_PER_PREDICTION // output_count) * output_count
    for start in range(output_count, len(ensemble.trees), step):
        leaves_by_tree = predict(start, start + step, leaves=True)
        for tree, leaves in zip(ensemble.trees[start : start + step], leaves_by_tree, strict=True):
            margin[tree.output] += tree.value[leaves]
            if tree.output == output_count - 1:
                yield margin
