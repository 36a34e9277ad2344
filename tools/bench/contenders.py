"""One measured run of one contender."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from ooc_boost.kernels.jit import Array
from tools.bench import meter
from tools.bench.ballast import limit_available_memory
from tools.bench.job import GROUP, JOB, LABEL, LOG, MODEL, PEER_PREDICTIONS, Job
from tools.bench.quality_metrics import compute_quality

OOC_BOOST = "ours"
PEERS = (
    "xgboost",
    "xgboost-external",
    "lightgbm",
    "lightgbm-quantized",
    "hessboost",
    "hessboost-quantized",
    "ferrisboost",
)

_TIMED_OUT = 124  # the exit status of `timeout`
_ROOT = Path(__file__).parents[2]


class RunError(Exception):
    """A contender's process failed."""


@dataclass(frozen=True)
class RunOptions:
    """The options of a run that are not part of the `Job`."""

    work_directory: Path  # holds each run's temporary stores and caches
    extra_flags: Sequence[str] = ()
    store_path: Path | None = None  # persists between runs; by default each run ingests again
    leave_bytes: int | None = None
    time_limit: int | None = None  # seconds for a run
    touch_bytes: int = 0  # allocated and freed before each run


@dataclass(frozen=True)
class Measurements:
    first_tree_seconds: float  # from the start of the process
    round_seconds: float  # the mean after the first round
    total_seconds: float
    cpu_seconds: float
    peak_bytes: float
    disk_bytes: float  # read from the device over the whole run
    round_bytes: float  # ours: pages read, also from the page cache; peers: read from the device
    quality: float


def run_contender(name: str, job: Job, run_options: RunOptions) -> Measurements:
    """Train `job` with the contender `name` in a subprocess, and score its held-out predictions."""
    with tempfile.TemporaryDirectory(prefix=f".run-{name}-", dir=run_options.work_directory) as temporary:
        directory = Path(temporary)
        (directory / JOB).write_text(json.dumps(asdict(job)))
        command = (
            _build_train_command(job, run_options, directory)
            if name == OOC_BOOST
            else _build_peer_command("train", name, directory)
        )
        if run_options.leave_bytes is None:
            _load_into_page_cache(Path(job.train))
        # A virtual machine's host reclaims idle memory, which then faults in slowly. Without this, a run
        # would be faster after one that freed much memory.
        np.ones(run_options.touch_bytes, np.uint8)
        with limit_available_memory(run_options.leave_bytes):
            limit = ["timeout", str(run_options.time_limit)] if run_options.time_limit else []
            _run_python(
                "-I", "-S", meter.__file__, directory / "usage.json", *limit, sys.executable, *command
            )
        usage = json.loads((directory / "usage.json").read_text())
        first, *later = map(json.loads, (directory / LOG).read_text().splitlines())
        if name == OOC_BOOST:
            predictions = _predict_with_ooc_boost(job, directory)
        else:
            _run_python(*_build_peer_command("predict", name, directory))
            predictions = np.load(directory / PEER_PREDICTIONS)
    return Measurements(
        first_tree_seconds=first["time"] - usage["started"],
        round_seconds=(later[-1]["time"] - first["time"]) / len(later),
        total_seconds=usage["seconds"],
        cpu_seconds=usage["cpu_seconds"],
        peak_bytes=usage["peak_bytes"],
        disk_bytes=usage["disk_bytes"],
        round_bytes=sum(entry["bytes_read"] for entry in later) / len(later),
        quality=compute_quality(job, predictions),
    )


def _load_into_page_cache(source: Path) -> None:
    """Read `source`, so that the first contender is not the only one to read it from disk."""
    for path in source.iterdir() if source.is_dir() else [source]:
        with path.open("rb") as file, Path(os.devnull).open("wb") as null_file:
            shutil.copyfileobj(file, null_file)


def _build_train_command(job: Job, run_options: RunOptions, directory: Path) -> list[str]:
    flags = {
        "model": directory / MODEL,
        "store": run_options.store_path or directory / "store",
        "log": directory / LOG,
        "objective": job.objective,
        "rounds": job.rounds,
        "max-depth": job.max_depth,
        "max-bin": job.max_bin,
        "eta": job.eta,
        "tree-method": job.tree_method,
        "threads": job.threads,
        **({} if job.is_text else {"label": LABEL}),
        **({"group": GROUP} if job.is_ranking else {}),
        **({"valid": job.held_out, "eval-metric": job.metric} if job.validate else {}),
    }
    arguments = [f"--{flag}={value}" for flag, value in flags.items()]
    return ["-m", "ooc_boost", "train", job.train, *arguments, "--quiet", *run_options.extra_flags]


def _predict_with_ooc_boost(job: Job, directory: Path) -> Array:
    output = directory / "predictions.parquet"
    _run_python(
        "-m", "ooc_boost", "predict", directory / MODEL, job.held_out, f"--output={output}", "--quiet"
    )
    table = pq.read_table(output)
    if job.n_classes:
        return np.column_stack([table[f"probability_{label}"] for label in range(job.n_classes)])
    return np.asarray(table["prediction" if job.is_ranking else "probability"])


def _build_peer_command(step: str, name: str, directory: Path) -> list[str]:
    return ["-m", "tools.bench.peer", step, name, str(directory)]


def _run_python(*arguments: str | Path) -> None:
    process = subprocess.run(
        [sys.executable, *arguments], cwd=_ROOT, capture_output=True, text=True, check=False
    )
    if process.returncode == _TIMED_OUT:
        raise RunError("It passed the time limit.")
    if process.returncode:
        raise RunError(f"Exit status {process.returncode}. {process.stderr[-2000:].strip()}")
