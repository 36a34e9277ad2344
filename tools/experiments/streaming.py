"""The cost of pages and row state that do not fit in memory, on a click log.

python -m tools.experiments.streaming --data data [--baseline OTHER_CHECKOUT]
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tools.bench.datasets import Dataset, ensure_dataset
from tools.bench.job import LABEL
from tools.experiments.disk_bench import format_markdown
from tools.experiments.training_run import TrainingRun, train

_THREADS = 2
_REPEATS = 3
_WARM_UP_ROUNDS = 2  # They load the kernels and the pins, and the second may repeat a pass.
_RESIDENT_STATE_FRACTIONS = 0, 0.25


@dataclass(frozen=True)
class Checkout:
    """A directory whose command line trains on `dataset`."""

    directory: Path
    dataset: Dataset
    store: Path

    def run_training(self, rounds: int, *flags: str, grant: tuple[str, float] | None = None) -> TrainingRun:
        """Train for `rounds` after the warm-up. `grant` has the arguments of `fix_grant`."""
        wrapper = ["env", "-C", str(self.directory), f"PYTHONPATH={self.directory}"]
        if grant:
            wrapper += [
                sys.executable,
                "-P",
                str(Path(__file__).with_name("fixed_grant.py")),
                *map(str, grant),
            ]
        options = f"--label={LABEL}", f"--store={self.store}", f"--threads={_THREADS}", "--quiet", *flags
        return train(self.dataset.train, _WARM_UP_ROUNDS + rounds, *options, wrapper=wrapper)


def _get_median(run: TrainingRun, key: str, *, per_pass: bool = False) -> float:
    return median(line[key] / (line["passes"] if per_pass else 1) for line in run.log[_WARM_UP_ROUNDS:])


def measure_streamed_pass(checkout: Checkout) -> dict[str, float]:
    """Time a pass at depth 6 with pinned pages, and with pages streamed from the operating system's cache."""
    runs = [
        [checkout.run_training(8, "--max-depth=6", *flags) for flags in ((), ("--no-pin-pages",))]
        for _ in range(_REPEATS)
    ]
    pinned, streamed = (
        median(_get_median(run, "seconds", per_pass=True) for run in repeats)
        for repeats in zip(*runs, strict=True)
    )
    return {
        "Pinned pass, ms": 1e3 * pinned,
        "Streamed pass, ms": 1e3 * streamed,
        "Streamed / pinned": streamed / pinned,
        "Stored bytes a row": _get_median(runs[0][1], "bytes_read", per_pass=True) / checkout.dataset.n_rows,
    }


def measure_scarce_memory(checkout: Checkout) -> tuple[dict[str, float], list[TrainingRun]]:
    """Measure trees of depth 8 with memory for half of the decoded pages, and with spilled row state."""
    runs = [checkout.run_training(3, "--read-limit=125MB", grant=("pinned pages", 0.5))]
    results = {
        "Half of the pages fit, 125 MB/s: seconds a tree": _get_median(runs[0], "seconds"),
        "Half of the pages fit: MB read a tree": _get_median(runs[0], "bytes_read") / 1e6,
    }
    for fraction in _RESIDENT_STATE_FRACTIONS:
        runs.append(checkout.run_training(3, grant=("row state", fraction)))
        prefix = f"{fraction:.0%} of the row state fits:"
        scratch_bytes = _get_median(runs[-1], "scratch_bytes")
        results[f"{prefix} scratch bytes a row and tree"] = scratch_bytes / checkout.dataset.n_rows
        results[f"{prefix} seconds a tree"] = _get_median(runs[-1], "seconds")
    return results, runs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="where generated files are kept and reused")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--baseline", type=Path, help="another checkout to measure")
    options = parser.parse_args()
    data = options.data.resolve()
    dataset = ensure_dataset("click-log", data, options.rows, 0, None, _THREADS)
    directories = {"This checkout": Path(__file__).resolve().parents[2]}
    if options.baseline:
        directories["Baseline"] = options.baseline.resolve()
    columns = []
    runs = []
    for directory in directories.values():
        with tempfile.TemporaryDirectory(dir=data) as work_directory:
            checkout = Checkout(directory, dataset, Path(work_directory, "store"))
            streamed_results = measure_streamed_pass(checkout)
            scarce_results, scarce_runs = measure_scarce_memory(checkout)
        columns.append(streamed_results | scarce_results)
        runs += scarce_runs
    rows = [(name, *(column[name] for column in columns)) for name in columns[0]]
    print(format_markdown([f"Click log of {options.rows:,} rows", *directories], rows))
    if any(run.trees != runs[0].trees for run in runs):
        raise SystemExit("The runs at depth 8 gave different trees.")


if __name__ == "__main__":
    main()
