"""Alternating runs of the contenders on one data set, and their medians."""

import hashlib
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from statistics import median

from tools.bench.ballast import BallastError
from tools.bench.contenders import OOC_BOOST, Measurements, RunError, RunOptions, run_contender
from tools.bench.environment import describe_environment
from tools.bench.job import Job


@dataclass
class ContenderResult:
    contender: str
    runs: list[Measurements] = field(default_factory=list)
    reused: bool = False
    error: str | None = None

    def compute_medians(self) -> Measurements:
        return Measurements(
            *(median(getattr(run, item.name) for run in self.runs) for item in fields(Measurements))
        )

    def compute_ratio(self, ooc_boost_result: ContenderResult, measure: str) -> float:
        """Return the median over pairs of consecutive runs of ooc_boost's `measure` divided by this one's."""
        pairs = zip(ooc_boost_result.runs, self.runs, strict=True)
        return float(median(getattr(run, measure) / getattr(peer_run, measure) for run, peer_run in pairs))


def compare_contenders(
    contenders: Sequence[str],
    job: Job,
    run_options: RunOptions,
    repeat: int,
    cache_directory: Path,
    reuse_peers: bool,
) -> list[ContenderResult]:
    """Peers' runs are cached in `cache_directory`. With `reuse_peers`, cached runs replace new ones."""
    results = [ContenderResult(name) for name in contenders]
    files = {
        name: _get_cache_path(cache_directory, name, job, run_options)
        for name in contenders
        if name != OOC_BOOST
    }
    for result in results:
        if reuse_peers and (file := files.get(result.contender)) and file.exists():
            cached_runs = [Measurements(**measures) for measures in json.loads(file.read_text())]
            result.runs = (cached_runs * repeat)[:repeat]
            result.reused = True
    for run_index in range(repeat):
        for result in results:
            if result.reused or result.error:
                continue
            name = result.contender
            try:
                result.runs.append(last := run_contender(name, job, run_options))
            except (RunError, BallastError) as error:
                result.error = str(error)
                print(f"{name} failed. {error}", file=sys.stderr)
                continue
            times = f"first tree {last.first_tree_seconds:.2f} s, then {last.round_seconds:.4f} s a round"
            print(f"{name}, run {run_index + 1} of {repeat}: {times}", file=sys.stderr)
            if name in files:
                files[name].write_text(json.dumps([asdict(measures) for measures in result.runs]))
    return results


def warm_up(job: Job, run_options: RunOptions) -> None:
    """Populate the kernel cache, and the persistent store if there is one."""
    short_job = replace(job, rounds=2, train=job.train if run_options.store_path else job.held_out)
    with suppress(RunError):  # The timed run fails the same way, and reports it.
        run_contender(OOC_BOOST, short_job, replace(run_options, leave_bytes=None))


def _get_cache_path(directory: Path, name: str, job: Job, run_options: RunOptions) -> Path:
    machine = {key: value for key, value in describe_environment().items() if key != "ooc-boost"}
    key = hashlib.sha256(repr((job, run_options.leave_bytes, machine)).encode()).hexdigest()
    return directory / f"{name}-{key[:12]}.json"
