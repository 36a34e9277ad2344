"""Measure training over MPI, with ranks on this machine. It needs MPICH's mpiexec.

examples:
  python -m tools.experiments.cluster speed --data data
  python -m tools.experiments.cluster traffic --data data
  python -m tools.experiments.cluster quality --data data
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq

import ooc_boost
from ooc_boost.runtime.memory import count_usable_cores
from tools.bench.datasets import ensure_dataset
from tools.bench.environment import format_environment
from tools.bench.job import LABEL

# MPICH then treats each rank as a separate host, so the loopback interface counts the bytes they send.
_OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


def _train(options: argparse.Namespace, n_ranks: int, data: Any, *flags: str, tcp: bool = False) -> Any:
    """Run `train --mpi` with each rank pinned to one core, and return its JSON output."""
    command = [
        *(sys.executable, "-m", "ooc_boost", "train", str(data), "--mpi", "--json", "--quiet"),
        *(
            f"--model={options.work_directory / 'model.json'}",
            f"--max-depth={options.max_depth}",
            "--eta=0.1",
        ),
        *(f"--rounds={options.rounds}", *flags),
    ]
    cores = sorted(os.sched_getaffinity(0))
    mpiexec_arguments = []
    for rank in range(n_ranks):
        mpiexec_arguments += [":", "-n", "1", "taskset", "-c", str(cores[rank % len(cores)]), *command]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {**os.environ, "PATH": path, **(_OVER_TCP if tcp else {})}
    return json.loads(subprocess.check_output(["mpiexec", *mpiexec_arguments[1:]], env=variables))


def _ingest_dataset(options: argparse.Namespace) -> ooc_boost.Store:
    return ooc_boost.ingest(options.files.train, options.work_directory / "store", label=LABEL)


def measure_speed(options: argparse.Namespace) -> None:
    """Seconds from one store, with a core for each rank. Every run sketches and bins first."""
    store = _ingest_dataset(options)
    _train(options, 1, store.path, "--rounds=1")  # This compiles the kernels.
    for n_ranks in options.ranks:
        store.clean()
        started = time.perf_counter()
        timing = _train(options, n_ranks, store.path)["time"]
        print(
            f"{n_ranks} ranks: {time.perf_counter() - started:.1f} s in all, "
            f"{timing['seconds'] / options.rounds:.3f} s a tree",
            flush=True,
        )


def measure_traffic(options: argparse.Namespace) -> None:
    """Bytes for a tree, as the difference between a long run and one of a single round."""
    store = _ingest_dataset(options)
    ooc_boost.train(store, rounds=1)  # The ranks then find its pages.

    def count_traffic(n_ranks: int, n_rounds: int) -> list[int]:
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        mpi_stats = _train(options, n_ranks, store.path, f"--rounds={n_rounds}", tcp=True)["time"]["mpi"]
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
        return [
            mpi_stats["exchanges"],
            mpi_stats["bytes_summed"] + mpi_stats["bytes_gathered"],
            sent // n_ranks,
        ]

    for n_ranks in options.ranks:
        n_exchanges, payload, sent = (
            (long - short) / (options.rounds - 1)
            for long, short in zip(
                count_traffic(n_ranks, options.rounds), count_traffic(n_ranks, 1), strict=True
            )
        )
        print(
            f"{n_ranks} ranks, for a tree: {n_exchanges:.0f} exchanges of {payload / 1e6:.2f} MB in all; "
            f"each rank sends {sent / 1e6:.2f} MB over TCP",
            flush=True,
        )


def measure_quality(options: argparse.Namespace) -> None:
    """Held-out loss when each rank ingests a file of its own, against that of a plain run."""
    table = pq.read_table(options.files.train)
    valid = options.files.held_out
    single_process_loss = ooc_boost.train(
        _ingest_dataset(options), valid=valid, rounds=options.rounds, max_depth=options.max_depth, eta=0.1
    ).scores["valid-logloss"]
    for n_ranks in options.ranks:
        (directory := options.work_directory / f"files-{n_ranks}").mkdir()
        step = -(-len(table) // n_ranks)
        for rank in range(n_ranks):
            pq.write_table(
                table.slice(rank * step, step), directory / f"{rank}.parquet", use_dictionary=False
            )
        flags = f"--label={LABEL}", f"--valid={valid}", f"--store={options.work_directory / 'stores'}"
        loss = _train(options, n_ranks, directory, *flags)["metrics"]["valid-logloss"]
        print(
            f"{n_ranks} ranks: {loss:.6f}; plain: {single_process_loss:.6f} "
            f"({loss / single_process_loss - 1:+.3%})",
            flush=True,
        )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for name, run, rows, rounds, depth, ranks in (
        ("speed", measure_speed, 10_000_000, 30, 8, [1, 2]),
        ("traffic", measure_traffic, 200_000, 11, 8, [2, 4]),
        ("quality", measure_quality, 1_000_000, 100, 6, [3]),
    ):
        subparser = commands.add_parser(
            name, help=run.__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        subparser.set_defaults(run=run)
        subparser.add_argument(
            "--data", type=Path, required=True, help="a directory for generated files and stores"
        )
        subparser.add_argument("--rows", type=int, default=rows, help="rows to generate, of 28 columns")
        subparser.add_argument("--rounds", type=int, default=rounds, help="at least 2")
        subparser.add_argument("--max-depth", type=int, default=depth, help="of the trees")
        subparser.add_argument("--ranks", type=int, nargs="+", default=ranks, help="to compare")
    options = parser.parse_args(argv)
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    print(format_environment(), flush=True)
    options.files = ensure_dataset("dense", options.data, options.rows, 0, None, count_usable_cores())
    with tempfile.TemporaryDirectory(prefix=".cluster-", dir=options.data) as directory:
        options.work_directory = Path(directory)
        options.run(options)


if __name__ == "__main__":
    main()
