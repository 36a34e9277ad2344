"""Hold every command to its memory limit on large generated data, and print each one's peak resident memory.

python -m tools.peak_memory --data data
python -m tools.peak_memory --data data --cold dense very-sparse
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ooc_boost.runtime.memory import MIB, count_usable_cores
from tools.bench import meter
from tools.bench.datasets import ensure_dataset
from tools.bench.job import LABEL


@dataclass(frozen=True)
class Case:
    shape: str
    rows: int | None = None
    limit_mib: int = 512
    row_group_rows: int | None = None
    flags: tuple[str, ...] = ()


CASES = {
    "dense": Case("dense"),
    "depth-12": Case("dense", flags=("--max-depth=12",)),
    "32-threads": Case("dense", flags=("--threads=32",)),
    "large-row-groups": Case("dense", 4_000_000, row_group_rows=1_000_000),
    "10m-rows": Case("whole-numbers", 10_000_000, flags=("--no-pin-pages",)),
    "100m-rows": Case("whole-numbers", flags=("--no-pin-pages",)),
    "very-wide": Case("very-wide"),
    "very-sparse": Case("very-sparse"),
    "click-log": Case("click-log-large", limit_mib=1024),
}


def check_case(name: str, data: Path, rounds: int, cold: bool) -> bool:
    case = CASES[name]
    files = ensure_dataset(case.shape, data, case.rows, 0, case.row_group_rows, count_usable_cores())
    all_passed = True
    with tempfile.TemporaryDirectory(prefix=".run-", dir=data) as temporary:
        directory = Path(temporary)
        model, store, log, usage = (
            directory / file_name for file_name in ("model.json", "store", "log", "usage")
        )
        label = [f"--label={LABEL}"] if files.shape.format == "parquet" else []
        training = [f"--model={model}", f"--rounds={rounds}", "--max-depth=8", f"--log={log}", *case.flags]
        scoring = [f"--scratch={directory}", *(flag for flag in case.flags if flag.startswith("--threads"))]
        # Ingesting and training in one process is the hardest case, so the cold run does that.
        ingest = ["ingest", files.train, *label, f"--store={store}", *scoring]
        commands = [
            *([] if cold else [ingest]),
            [
                "train",
                files.train,
                *label,
                f"--store={store}",
                f"--valid={files.held_out}",
                "--eval-metric=auc",
                *training,
            ],
            ["predict", model, files.train, f"--output={directory / 'predictions.parquet'}", *scoring],
            ["eval", model, files.train, "--eval-metric=auc", *scoring],
        ]
        for command in commands:
            environment = os.environ | ({"NUMBA_CACHE_DIR": str(directory / command[0])} if cold else {})
            limited = ["-m", "ooc_boost", *command, f"--memory={case.limit_mib}MiB", "--quiet"]
            metered = [sys.executable, "-I", "-S", meter.__file__, usage, sys.executable, *limited]
            status = subprocess.run(
                metered, env=environment, stdout=subprocess.DEVNULL, check=False
            ).returncode
            measured = json.loads(usage.read_text())
            peak = f"{measured['peak_bytes'] / MIB:5.0f} of {case.limit_mib} MiB"
            line = f"{name:17}{command[0]:8}{peak}{measured['seconds']:7.1f} s"
            if command[0] == "train" and status == 0:
                last = json.loads(log.read_text().splitlines()[-1])
                line += f", {last['seconds'] / files.n_rows * 1e9:.0f} ns a row in the last round"
            passed = status == 0 and measured["peak_bytes"] <= case.limit_mib * MIB
            print(line + ("" if passed else "  FAILED"), flush=True)
            all_passed &= passed
    return all_passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--data", type=Path, required=True, help="where generated files are kept and reused")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="make every command compile its kernels")
    arguments = parser.parse_args()
    results = [
        check_case(name, arguments.data, arguments.rounds, arguments.cold)
        for name in arguments.cases or CASES
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
