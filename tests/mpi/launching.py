"""Starting ranks on this machine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start_ranks(rank_count, *arguments):
    """Python with these arguments on every rank."""
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert mpiexec, "There is no mpiexec. Install the dev extra."
    return subprocess.Popen(
        [mpiexec, "-n", str(rank_count), sys.executable, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
    )


def wait_for_ranks(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.terminate()
    return process.returncode, out, err


def run_on_ranks(rank_count, calls, directory):
    """For each call to `tests.mpi.rank.run_call`, by name, what every rank got. They share one start-up."""
    directory.mkdir(exist_ok=True)
    (directory / "calls.json").write_text(json.dumps(calls, default=str))
    status, out, err = wait_for_ranks(start_ranks(rank_count, "-m", "tests.mpi.rank", directory))
    assert status == 0, out + err
    by_rank = [json.loads((directory / f"rank-{rank}.json").read_text()) for rank in range(rank_count)]
    return {name: [results[name] for results in by_rank] for name in calls}
