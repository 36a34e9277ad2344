"""The time of SHAP values against XGBoost's `pred_contribs`, or the peak memory of streaming them.

python -m tools.experiments.contributions
python -m tools.experiments.contributions --peak-memory --data data --trees 20 --depth 8

Models are trained on few rows. Both libraries take a constant time for each row, so each explains as many of
`--rows` as fit in about `--seconds`, and the table says which times are extrapolated.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import xgboost

import ooc_boost
from ooc_boost.runtime.memory import MIB, count_usable_cores
from tools.bench import meter
from tools.bench.datasets import ensure_dataset
from tools.bench.job import LABEL
from tools.bench.shapes import SHAPES
from tools.experiments.disk_bench import format_markdown

_TARGET_RATIOS = {6: 5, 8: 2, 12: 2}  # by depth
_MAX_DIFFERENCE = 1e-4
_LIMIT_MIB = 512


def generate_rows(row_count: int, seed: int) -> tuple[Any, Any, list[str]]:
    """Return the matrix, labels and column names of rows like the files of the shape "dense"."""
    chunk = SHAPES["dense"].generate(np.random.default_rng(0), np.random.default_rng(seed), row_count)
    columns = chunk.columns or {}
    return (
        np.column_stack([column.to_numpy(False) for column in columns.values()]),
        chunk.label,
        list(columns),
    )


def train_model(arguments: argparse.Namespace, depth: int, path: Path, *, has_names: bool) -> ooc_boost.Model:
    """Train and save a model. Without a minimum child weight, few rows still give large trees."""
    matrix, labels, names = generate_rows(arguments.train_rows, seed=1)
    data = xgboost.DMatrix(matrix, labels, feature_names=names if has_names else None)
    params = {
        "objective": "binary:logistic",
        "max_depth": depth,
        "eta": 0.02,
        "min_child_weight": 0,
        "max_bin": 32,
    }
    xgboost.train(params | {"nthread": arguments.threads}, data, arguments.trees).save_model(path)
    return ooc_boost.Model.load(path)


def count_mean_leaves(model: ooc_boost.Model) -> float:
    return float(np.mean([len(tree.left) // 2 + 1 for tree in model.ensemble.trees]))


def time_rows(explain: Callable[[Any], Any], matrix: Any, seconds: float, min_rows: int) -> tuple[float, Any]:
    """Return the time and the result of the longest call of `explain` on the first rows of `matrix`."""
    explain(matrix[:1])
    row_count = min_rows
    while True:
        start = time.perf_counter()
        result = explain(matrix[:row_count])
        elapsed = time.perf_counter() - start
        if row_count >= len(matrix) or elapsed > seconds / 2:
            return elapsed, result
        growth = 8 if elapsed < seconds / 50 else seconds / elapsed
        row_count = int(row_count * growth) // min_rows * min_rows


def compare_depth(
    arguments: argparse.Namespace, depth: int, matrix: Any, path: Path
) -> tuple[list[str], bool]:
    threads = arguments.threads
    model = train_model(arguments, depth, path, has_names=False)
    booster = xgboost.Booster({"nthread": threads}, model_file=path)
    seconds, values = time_rows(
        lambda rows: model.predict(rows, contribs=True, threads=threads),
        matrix,
        arguments.seconds,
        256 * threads,
    )
    peer_seconds, peer_values = time_rows(
        lambda rows: booster.predict(xgboost.DMatrix(rows, nthread=threads), pred_contribs=True),
        matrix,
        arguments.seconds,
        16 * threads,
    )
    common_rows = min(len(values), len(peer_values))
    difference = abs(values[:common_rows] - peer_values[:common_rows]).max()
    ratio = (peer_seconds / len(peer_values)) / (seconds / len(values))

    def format_time(elapsed: float, row_count: int) -> str:
        note = f" (extrapolated from {row_count:,} rows)" if row_count < len(matrix) else ""
        return f"{elapsed * len(matrix) / row_count:,.1f} s{note}"

    cells = [
        str(depth),
        f"{count_mean_leaves(model):,.0f}",
        format_time(seconds, len(values)),
        format_time(peer_seconds, len(peer_values)),
        f"{ratio:.1f} (target {_TARGET_RATIOS[depth]})",
        f"{difference:.1e} (target {_MAX_DIFFERENCE:.0e})",
    ]
    return cells, ratio >= _TARGET_RATIOS[depth] and difference <= _MAX_DIFFERENCE


def compare_speed(arguments: argparse.Namespace, directory: Path) -> bool:
    matrix = generate_rows(arguments.rows or 1_000_000, seed=2)[0]
    print(f"{len(matrix):,} x {matrix.shape[1]} values, {arguments.trees} trees, {arguments.threads} threads")
    results = [compare_depth(arguments, depth, matrix, directory / "model.ubj") for depth in _TARGET_RATIOS]
    header = [
        "Depth",
        "Leaves a tree",
        "ooc_boost",
        f"XGBoost {xgboost.__version__}",
        "Ratio",
        "Max difference",
    ]
    print(format_markdown(header, [cells for cells, _ in results]))
    return all(passed for _, passed in results)


def check_peak_memory(arguments: argparse.Namespace, directory: Path) -> bool:
    files = ensure_dataset("dense", arguments.data, arguments.rows or 10_000_000, 0, None, arguments.threads)
    model, usage, output = (directory / name for name in ("model.ubj", "usage", "contribs.parquet"))
    leaf_count = count_mean_leaves(train_model(arguments, arguments.depth, model, has_names=True))
    print(
        f"{files.n_rows:,} rows, {arguments.trees} trees of depth {arguments.depth}, {leaf_count:,.0f} leaves"
    )
    flags = [f"--ignore={LABEL}", f"--memory={_LIMIT_MIB}MiB", f"--threads={arguments.threads}", "--quiet"]
    commands = {
        "predict": ["--contribs", "--top-contribs=3", f"--output={output}"],
        "explain": [f"--plot-summary={directory / 'summary.png'}"],
    }
    all_passed = True
    for name, options in commands.items():
        command = [sys.executable, "-m", "ooc_boost", name, model, files.train, *options, *flags]
        metered = [sys.executable, "-I", "-S", meter.__file__, usage, *command]
        passed = subprocess.run(metered, stdout=subprocess.DEVNULL, check=False).returncode == 0
        measured = json.loads(usage.read_text())
        passed = passed and measured["peak_bytes"] <= _LIMIT_MIB * MIB
        passed = passed and (name != "predict" or pq.read_metadata(output).num_rows == files.n_rows)
        peak = f"{measured['peak_bytes'] / MIB:.0f} MiB (target {_LIMIT_MIB})"
        print(f"{name}: {peak}, {measured['seconds']:.1f} s{'' if passed else '  FAILED'}", flush=True)
        all_passed &= passed
    return all_passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, help="default: 1,000,000, or 10,000,000 with --peak-memory")
    parser.add_argument("--trees", type=int, default=500)
    parser.add_argument("--train-rows", type=int, default=20_000)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--seconds", type=float, default=20, help="for each library and depth")
    parser.add_argument(
        "--peak-memory", action="store_true", help="run the commands under a memory limit instead"
    )
    parser.add_argument("--depth", type=int, default=6, help="of the trees, with --peak-memory")
    parser.add_argument(
        "--data", type=Path, help="where generated files are kept and reused, with --peak-memory"
    )
    arguments = parser.parse_args()
    if arguments.peak_memory and arguments.data is None:
        parser.error("--peak-memory needs --data.")
    if arguments.data is not None:
        arguments.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".run-", dir=arguments.data) as directory:
        run = check_peak_memory if arguments.peak_memory else compare_speed
        return 0 if run(arguments, Path(directory)) else 1


if __name__ == "__main__":
    sys.exit(main())
