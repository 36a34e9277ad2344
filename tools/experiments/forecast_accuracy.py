"""Compare the seconds per round that `plan` predicts with those that `train` then takes.

The predictor has no constants that were fitted to data: it times a few rounds on a sample.

  python -m tools.experiments.forecast_accuracy --data DIR [--shapes dense ranking] [--settings pinned]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import ooc_boost
from ooc_boost.boosting.trainer import Round
from tools.bench.datasets import ensure_dataset
from tools.bench.environment import format_environment
from tools.bench.job import GROUP, LABEL
from tools.bench.report import format_markdown

_ROWS = {"dense": 3_000_000, "click-log": 1_000_000, "multiclass": 400_000, "ranking": 400_000}
_SLOW_DISK = {"pin_pages": False, "read_limit": "250MB"}
_SAMPLE = {"sampling_method": "gradient_based", "subsample": 0.25}
# A fraction of the pages' size as "memory" limits what is pinned.
_SETTINGS: dict[str, dict[str, Any]] = {
    "pinned": {},
    "page cache": {"pin_pages": False},
    "direct I/O": {"pin_pages": False, "direct_io": True},
    "250 MB/s": _SLOW_DISK,
    "250 MB/s, half pinned": {"read_limit": "250MB", "memory": 0.5},
    "250 MB/s, sampled": _SLOW_DISK | _SAMPLE,
    "250 MB/s, interval 2": _SLOW_DISK | _SAMPLE | {"resample_interval": 2},
    "250 MB/s, interval 16": _SLOW_DISK | _SAMPLE | {"resample_interval": 16},
}
_MAX_ERROR = 0.25
_MAX_ROUNDS = 100
_MIN_ROUNDS = 4
_SKIPPED_ROUNDS = 1  # The first round loads the pages or draws the first sample.


def compare_setting(
    store: Path, settings: dict[str, Any], seconds: float
) -> tuple[ooc_boost.Plan, float, float, int]:
    """Return the plan, its duration, and the mean and the count of the rounds that fit in `seconds`."""
    if isinstance(fraction := settings.get("memory"), float):
        memory = ooc_boost.plan(store, **settings | {"memory": None}).memory
        settings = settings | {"memory": sum(memory.values()) - int((1 - fraction) * memory["pinned pages"])}
    start_time = time.perf_counter()
    plan = ooc_boost.plan(store, **settings)
    plan_seconds = time.perf_counter() - start_time
    rounds: list[Round] = []

    def record_round(report: Round) -> bool:
        rounds.append(report)
        return len(rounds) >= _MIN_ROUNDS and report.time - rounds[0].time > seconds

    ooc_boost.train(store, callbacks=[record_round], **settings)
    timed_rounds = rounds[_SKIPPED_ROUNDS:]
    return plan, plan_seconds, fmean(report.seconds for report in timed_rounds), len(timed_rounds)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="where generated files are kept and reused")
    add("--shapes", nargs="+", default=list(_ROWS), help="of tools.bench; default: %(default)s")
    add("--settings", nargs="+", choices=_SETTINGS, default=list(_SETTINGS), metavar="NAME")
    add("--rows", type=int, help="default: from 400,000 to 3,000,000, by shape")
    add("--max-depth", type=int, default=8)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--repeat", type=int, default=1, help="report the median of this many plans and runs")
    add("--seconds", type=float, default=2.0, help="of each measured run; default: %(default)s")
    options = parser.parse_args(arguments)
    print(format_environment())
    rows = [["shape", "setting", "bound by", "plan, s", "predicted, s", "measured, s", "rounds", "error"]]
    errors = []
    for name in options.shapes:
        row_count = options.rows or _ROWS.get(name)
        dataset = ensure_dataset(name, options.data.resolve(), row_count, 0, None, options.threads)
        shape = dataset.shape
        common = {"objective": shape.objective, "max_depth": options.max_depth, "threads": options.threads}
        inputs = {"label": LABEL} if shape.format == "parquet" else {}
        inputs |= {"group": GROUP} if shape.objective.startswith("rank:") else {}
        with tempfile.TemporaryDirectory(prefix=".forecast-", dir=options.data) as directory:
            store = Path(directory, "store")
            ooc_boost.train(dataset.train, store=store, rounds=1, **inputs, **common)
            for setting in options.settings:
                settings = common | {"eta": 0.1, "rounds": _MAX_ROUNDS} | _SETTINGS[setting]
                runs = [compare_setting(store, settings, options.seconds) for _ in range(options.repeat)]
                runs.sort(key=lambda run: run[0].time.round_seconds / run[2])
                plan, plan_seconds, measured, round_count = runs[len(runs) // 2]
                errors.append(plan.time.round_seconds / measured - 1)
                figures = f"{plan_seconds:.1f}", f"{plan.time.round_seconds:.3f}", f"{measured:.3f}"
                rows.append(
                    [name, setting, plan.time.bound_by, *figures, str(round_count), f"{errors[-1]:+.0%}"]
                )
                print(*rows[-1], sep="  ", file=sys.stderr)
    hit_count = sum(abs(error) <= _MAX_ERROR for error in errors)
    print(
        f"\n{format_markdown(rows)}\n\n{hit_count} of {len(errors)} predictions are within {_MAX_ERROR:.0%}."
    )
    return int(hit_count < len(errors))


if __name__ == "__main__":
    sys.exit(main())
