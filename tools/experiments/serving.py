"""Latency, batch speed and start-up against XGBoost, and whether `compile-kernels` leaves anything out.

python -m tools.experiments.serving [--rows N] [--skip-compile]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import xgboost

import ooc_boost

CATEGORY_COUNTS = 5, 20, 50, 200
OUR_START = "import ooc_boost; ooc_boost.Model.load({path!r}).predict({record!r})"
XGBOOST_START = (
    "import numpy, xgboost; xgboost.Booster(model_file={path!r}).inplace_predict(numpy.array({row!r}, 'f4'))"
)
BLOCK_IMPORTS = "import sys; sys.modules['sklearn'] = sys.modules['pandas'] = None; "


def create_frame(row_count: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(row_count, 16))).add_prefix("x")
    score = frame["x0"] * frame["x1"] + np.sin(2 * frame).sum(axis=1) / 2 + random.logistic(size=row_count)
    for count in CATEGORY_COUNTS:
        codes = random.integers(0, count, row_count)
        frame[f"c{count}"] = np.array([f"name {code}" for code in range(count)])[codes]
        score += np.sin(1.7 * codes)
    return frame.assign(y=score > 0)


def measure_seconds(functions: list[Callable[[], object]], call_count: int, repeat_count: int) -> list[float]:
    """Return the median time of a call of each function. They alternate, after one warm-up each."""
    samples: list[list[float]] = [[] for _ in functions]
    for _ in range(repeat_count + 1):
        for function, seconds in zip(functions, samples, strict=True):
            start = time.perf_counter()
            for _ in range(call_count):
                function()
            seconds.append((time.perf_counter() - start) / call_count)
    return [median(seconds[1:]) for seconds in samples]


def print_ratio(name: str, our_seconds: float, their_seconds: float, target: float) -> None:
    print(
        f"{name}: {1000 * our_seconds:.4g} ms, XGBoost {1000 * their_seconds:.4g} ms, "
        f"ratio {our_seconds / their_seconds:.2f} (target: at most {target})",
        flush=True,
    )


def run_python(*arguments: str, **environment: str) -> str:
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | environment, text=True)


def time_first_output(script: str) -> float:
    """Return the seconds until a new process has run `script`, without those that it takes to exit."""
    start = time.time()
    return float(run_python("-c", f"{script}; import time; print(time.time())")) - start


def compare_prediction(frame: pd.DataFrame, path: Path, name: str) -> None:
    model = ooc_boost.train(frame[:50_000], label="y", rounds=200, max_depth=6, quiet=True)
    model.save(path)
    frame = frame.drop(columns="y")
    matrix, record = model.transform(frame), frame[:1].to_dict("records")[0]
    booster = xgboost.Booster(model_file=path)
    np.testing.assert_allclose(model.predict(record), booster.inplace_predict(matrix[:1]), atol=1e-5)
    our_seconds, peer_seconds = measure_seconds(
        [lambda: model.predict(frame), lambda: booster.inplace_predict(matrix)], 1, 3
    )
    print_ratio(f"{name}, {len(frame):,} rows from a data frame", our_seconds, peer_seconds, 0.25)
    booster.set_param({"nthread": 1})  # XGBoost is fastest so for one row.
    row = matrix[:1]
    our_seconds, peer_seconds = measure_seconds(
        [lambda: model.predict(record), lambda: booster.inplace_predict(row)], 500, 9
    )
    print_ratio(f"{name}, one row from a dict", our_seconds, peer_seconds, 0.25)


def compare_start(path: Path, record: dict[str, object], repeat_count: int) -> None:
    row = ooc_boost.Model.load(path).transform(record).tolist()
    peer_script = XGBOOST_START.format(path=str(path), row=row)
    scripts = OUR_START.format(path=str(path), record=record), peer_script, BLOCK_IMPORTS + peer_script
    samples = [list(map(time_first_output, scripts)) for _ in range(repeat_count + 1)]
    seconds = [median(column) for column in zip(*samples[1:], strict=True)]
    print_ratio("First prediction of a new process", seconds[0], seconds[1], 1)
    print_ratio("The same, XGBoost without sklearn and pandas", seconds[0], seconds[2], 1)


def check_compilation(frame: pd.DataFrame, directory: Path, record: dict[str, object]) -> None:
    """Fill an empty cache, and count what typical runs add to it."""
    cache = directory / "cache"

    def run_command(command: str) -> str:
        return run_python("-m", "ooc_boost", *command.split(), "--quiet", NUMBA_CACHE_DIR=str(cache))

    start = time.perf_counter()
    entry_count = json.loads(run_command("compile-kernels --json"))["entries"]
    entries = set(cache.glob("kernels/*/*"))
    size = sum(entry.stat().st_size for entry in entries) / 2**20
    print(f"compile-kernels: {entry_count} entries, {size:.0f} MiB, {time.perf_counter() - start:.0f} s")
    frame.to_parquet(rows := directory / "rows.parquet")
    model = directory / "trained.json"
    run_command(
        f"train {rows} --label y --store {directory}/store --valid-fraction 0.2 --rounds 20 --model {model}"
    )
    run_command(f"predict {model} {rows} --output {directory}/scores.csv")
    run_command(f"eval {model} {rows}")
    run_python("-c", OUR_START.format(path=str(model), record=record), NUMBA_CACHE_DIR=str(cache))
    added = sorted(entry.name for entry in set(cache.glob("kernels/*/*")) - entries)
    print(f"Compiled afterwards by train, predict, eval and serving: {len(added)} (target: 0)", *added)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="of a batch")
    parser.add_argument("--starts", type=int, default=9, help="How many new processes of each kind to time.")
    parser.add_argument(
        "--skip-compile", action="store_true", help="Do not run compile-kernels on an empty cache."
    )
    arguments = parser.parse_args()
    frame = create_frame(arguments.rows)
    record = frame[:1].to_dict("records")[0]
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "model.json")
        compare_prediction(frame.select_dtypes(["number", "bool"]), path, "Numbers only")
        compare_prediction(frame, path, "Text categories")
        compare_start(path, record, arguments.starts)
        if not arguments.skip_compile:
            check_compilation(frame, Path(name), record)


if __name__ == "__main__":
    main()
