"""The time of a leaf-wise tree, against XGBoost and LightGBM with and without quantized gradients.

python -m tools.experiments.leaf_wise --data data

The contenders grow their trees in turn in one process, so that a drift in machine speed affects all alike.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import lightgbm
import numpy as np
import xgboost

import ooc_boost
from ooc_boost.boosting.trainer import Round
from ooc_boost.model.describe import compute_depth
from tools.bench import peer_data, peer_lightgbm
from tools.bench.contenders import OOC_BOOST
from tools.bench.datasets import ensure_dataset
from tools.bench.in_process import get_ooc_boost_settings, open_numeric_reader
from tools.bench.job import LABEL, Job
from tools.bench.peer_data import MatrixBatch
from tools.bench.quality_metrics import compute_quality
from tools.experiments.disk_bench import format_markdown

_IDLE_SECONDS = 0.05  # OpenMP threads spin for a while after their last task.


@dataclass(frozen=True)
class Peer:
    grow_round: Callable[[], Any]
    predict: Callable[[Any], Any]


class RoundTimer:
    """The wall-clock and CPU seconds of each round, by contender."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._start_times = 0.0, 0.0

    def start_round(self) -> None:
        time.sleep(_IDLE_SECONDS)
        self._start_times = time.perf_counter(), time.process_time()

    def stop_round(self, name: str) -> None:
        wall_start, cpu_start = self._start_times
        self.seconds[name].append((time.perf_counter() - wall_start, time.process_time() - cpu_start))


def create_peers(job: Job, rows: MatrixBatch, max_leaves: int) -> dict[str, Peer]:
    matrix = xgboost.QuantileDMatrix(rows.features, rows.label, max_bin=job.max_bin, nthread=job.threads)
    params = peer_data.build_xgboost_params(job) | {"grow_policy": "lossguide", "max_leaves": max_leaves}
    booster = xgboost.Booster(params, [matrix])
    peers = {
        "xgboost": Peer(lambda: booster.update(matrix, booster.num_boosted_rounds()), booster.inplace_predict)
    }
    dataset = lightgbm.Dataset(rows.features, rows.label)
    for name, variant in ("lightgbm", ""), ("lightgbm-quantized", "quantized"):
        params = peer_lightgbm.build_params(job, variant) | {"num_leaves": max_leaves, "max_depth": -1}
        lightgbm_booster = lightgbm.Booster(params, dataset)
        peers[name] = Peer(lightgbm_booster.update, lightgbm_booster.predict)
    return peers


def compare_contenders(job: Job, max_leaves: int, work_directory: Path) -> None:
    """Print the medians over all rounds but the first, which includes binning or other setup."""
    reader = open_numeric_reader(job)
    peers = create_peers(job, reader.read_all(job.train), max_leaves)
    timer = RoundTimer()
    pass_counts = []

    def grow_peer_rounds(report: Round) -> None:
        timer.stop_round(OOC_BOOST)
        pass_counts.append(report.passes)
        for name, peer in peers.items():
            timer.start_round()
            peer.grow_round()
            timer.stop_round(name)
        timer.start_round()

    settings = get_ooc_boost_settings(job) | {"grow_policy": "lossguide", "max_leaves": max_leaves}
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        store = Path(directory, "store")
        model = ooc_boost.train(job.train, label=LABEL, store=store, callbacks=[grow_peer_rounds], **settings)

    held_out = reader.read_all(job.held_out).features
    predictions = {OOC_BOOST: model.predict(job.held_out)}
    predictions |= {name: peer.predict(held_out) for name, peer in peers.items()}
    table = []
    for name, seconds in timer.seconds.items():
        wall_seconds, cpu_seconds = np.median(seconds[1:], axis=0)
        wall_ratio, cpu_ratio = np.median(np.divide(timer.seconds[OOC_BOOST], seconds)[1:], axis=0)
        quality = f"{compute_quality(job, predictions[name]):.5f}"
        table.append((name, wall_seconds, wall_ratio, cpu_seconds, cpu_ratio, quality))
    print(format_markdown(["", "A round, s", "Ours / this", "CPU, s", "Ours / this", job.metric], table))
    depths = np.reshape(list(map(compute_depth, model.ensemble.trees)), (job.rounds, -1)).max(axis=1)
    print(
        f"Median depth {np.median(depths):g}, median passes {median(pass_counts):g}, "
        f"at most {np.max(pass_counts / depths):.2f} passes for each level."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="where generated files are kept and reused")
    parser.add_argument("--shape", default="dense", help="of tools.bench; default: %(default)s")
    parser.add_argument("--rows", type=int, help="default: the shape's own number")
    parser.add_argument("--rounds", type=int, default=20, help="at least 2; default: %(default)s")
    parser.add_argument("--max-leaves", type=int, default=255, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: all")
    options = parser.parse_args()
    dataset = ensure_dataset(options.shape, options.data.resolve(), options.rows, 0, None, options.threads)
    job = Job(
        train=str(dataset.train),
        held_out=str(dataset.held_out),
        objective=dataset.shape.objective,
        n_classes=dataset.shape.n_classes,
        rounds=options.rounds,
        max_depth=0,
        max_bin=256,
        eta=0.1,
        tree_method="hist",
        threads=options.threads,
        validate=False,
    )
    compare_contenders(job, options.max_leaves, options.data)


if __name__ == "__main__":
    main()
