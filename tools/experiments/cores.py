"""How training uses more cores. It needs py-spy, and the right to trace a child process.

python -m tools.experiments.cores speed-up serial threads --data data
"""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from ooc_boost.runtime.memory import MIB
from tools.bench.datasets import ensure_dataset
from tools.bench.job import LABEL
from tools.experiments.disk_bench import format_markdown
from tools.experiments.training_run import train

_SAMPLES_PER_SECOND = 500
_STARTING = re.compile(r"_find_and_load|numba/core/dispatcher\.py")
_ON_WORKERS = re.compile(r"^thread \([^)]*\): (?!MainThread)|parallel_for \([^)]*thread_pool\.py")
_WAITING = re.compile(r"(wait|join|_wait_for_tstate_lock|_worker) \([^;]*$")


@contextmanager
def _create_store_flags(work_directory: Path) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        yield [f"--store={directory}/store", f"--label={LABEL}", "--quiet"]


def measure_speedup(source: Path, work_directory: Path, rounds: int) -> None:
    """One core against two, by affinity: the median of three alternating runs."""
    cores = sorted(os.sched_getaffinity(0))
    runs = []
    for n_cores in [1, 2] * 3:
        pinning = ["taskset", "-c", ",".join(map(str, cores[:n_cores]))]
        with _create_store_flags(work_directory) as flags:
            run = train(source, rounds, *flags, wrapper=pinning)
        first, last = run.log[0]["time"], run.log[-1]["time"]
        runs.append((first - run.usage["started"], (last - first) / (rounds - 1), run.usage["seconds"]))
    rows = [
        (
            title,
            median(seconds[::2]),
            median(seconds[1::2]),
            median(a / b for a, b in zip(seconds[::2], seconds[1::2], strict=True)),
        )
        for title, seconds in zip(
            ("First tree", "A tree", "The command"), zip(*runs, strict=True), strict=True
        )
    ]
    print(format_markdown(["", "One core, s", "Two cores, s", "Speed-up"], rows))


def sum_seconds_by_category(stacks: str) -> dict[str, float]:
    """Sum py-spy's raw samples into start-up, worker and serial time.

    A stack may be inconsistent, since the process keeps running while it is sampled. Threads are therefore
    identified by name.
    """
    seconds = dict.fromkeys(("starting", "workers", "serial"), 0.0)
    for line in stacks.splitlines():
        stack, _, count = line.rpartition(" ")
        if _WAITING.search(stack):
            continue
        if _STARTING.search(stack):
            category = "starting"
        else:
            category = "workers" if _ON_WORKERS.search(stack) else "serial"
        seconds[category] += int(count) / _SAMPLES_PER_SECOND
    return seconds


def _profile_training(
    source: Path, rounds: int, flags: Sequence[str], spy_flags: Sequence[str]
) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as stacks:
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--nonblocking", "--threads", *spy_flags]
        spy += ["--format=raw", f"--rate={_SAMPLES_PER_SECOND}", f"--output={stacks.name}", "--"]
        # py-spy's exit status says nothing of its child, whose log and model show that it finished.
        train(source, rounds, *flags, "--threads=1", wrapper=spy, check=False)
        return sum_seconds_by_category(Path(stacks.name).read_text(errors="replace"))


def measure_serial_fraction(source: Path, work_directory: Path, rounds: int) -> None:
    """Measure the time that cannot be parallelized.

    Training uses one thread, to leave the profiler a core.
    """
    profiles = []
    for spy_flags in ([], ["--gil"]):
        with _create_store_flags(work_directory) as flags:
            first, later = (_profile_training(source, count, flags, spy_flags) for count in (1, rounds))
        profiles.append([first, later, {category: first[category] + later[category] for category in first}])
    rows = []
    for title, active, holding_gil in zip(
        ("Files to first tree", f"{rounds} trees from the store", "Both"), *profiles, strict=True
    ):
        total = active["serial"] + active["workers"]
        serial_seconds = active["serial"] + holding_gil["workers"]
        rows.append(
            (
                title,
                total,
                active["serial"],
                holding_gil["workers"],
                f"{serial_seconds / total:.1%}",
                active["starting"],
            )
        )
    print(
        format_markdown(["", "CPU, s", "Serial, s", "Workers under the GIL, s", "Share", "Start-up, s"], rows)
    )


def check_thread_counts(source: Path, work_directory: Path, rounds: int) -> None:
    rows = []
    trees = []
    for n_threads, limit in ((2, "4GiB"), (32, "512MiB"), (32, "2GiB")):
        with _create_store_flags(work_directory) as flags:
            run = train(source, rounds, *flags, f"--threads={n_threads}", f"--memory={limit}")
        trees.append(run.trees)
        comparison = "the same" if trees[-1] == trees[0] else "DIFFERENT"
        rows.append((n_threads, limit, run.usage["peak_bytes"] / MIB, comparison))
    print(format_markdown(["Threads", "Limit", "Peak MiB", "Trees"], rows))


def main() -> None:
    checks = {"speed-up": measure_speedup, "serial": measure_serial_fraction, "threads": check_thread_counts}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="+", choices=list(checks))
    parser.add_argument("--data", type=Path, required=True, help="where generated files are kept and reused")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    data = options.data.resolve()
    source = ensure_dataset("dense", data, options.rows, 0, None, len(os.sched_getaffinity(0))).train
    for name in options.checks:
        checks[name](source, data, options.rounds)
        print(flush=True)


if __name__ == "__main__":
    main()
