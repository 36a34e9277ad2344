"""Train on a store while a ballast process leaves the machine little memory, page cache included.

python -m tools.experiments.scarce_memory STORE --leave 700MiB --memory 512MiB --pinned
    [--read-limit 250MB] [--flags="--subsample 0.03 --resample-interval 16" --rounds 34]
"""

import argparse
import shlex
import time
from contextlib import closing
from pathlib import Path
from statistics import fmean, median

import psutil

from ooc_boost.fileio.container import ContainerReader, align_size, allocate_aligned_buffer
from ooc_boost.params.values import parse_size
from ooc_boost.runtime.memory import MIB, format_size
from ooc_boost.runtime.thread_pool import ThreadPool
from tools.bench.ballast import limit_available_memory
from tools.experiments.training_run import TrainingRun, train

_READS_IN_FLIGHT = 8


def measure_disk_rate(pages: Path) -> float:
    """Return the bytes per second of reading and verifying `pages` with direct I/O."""
    with closing(ContainerReader(pages, None, "page")) as reader, ThreadPool(_READS_IN_FLIGHT) as thread_pool:
        if not reader.bypass_page_cache():
            raise SystemExit(f"{pages.parent} does not allow direct I/O.")
        buffers = [
            allocate_aligned_buffer(align_size(int(reader.index["size"].max())))
            for _ in range(_READS_IN_FLIGHT)
        ]

        def read(worker: int, record: int) -> None:
            reader.read(record, buffers[worker])

        started = time.perf_counter()
        thread_pool.parallel_for(read, len(reader.index))
        return reader.size / (time.perf_counter() - started)


def compute_round_mean(run: TrainingRun, key: str) -> float:
    """The first two rounds load kernels and pinned pages, and the last prepares no sample."""
    return fmean(line[key] for line in run.log[2:-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("store", type=Path, help="with no shard outside it")
    parser.add_argument("--leave", type=parse_size, required=True, help="the memory to leave the machine")
    parser.add_argument("--memory", required=True, help="our limit")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--pinned", action="store_true", help="also time a run with everything in memory")
    parser.add_argument(
        "--read-limit", type=parse_size, metavar="RATE", help="simulates a disk for the pages"
    )
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags for ooc-boost train")
    options = parser.parse_args()
    limit_flags = [f"--read-limit={options.read_limit}"] if options.read_limit else []
    with limit_available_memory(options.leave):
        available_bytes = psutil.virtual_memory().available
        run = train(options.store, options.rounds, f"--memory={options.memory}", *options.flags, *limit_flags)
        peak = run.usage["peak_bytes"]
        pages = max(options.store.glob("*/pages-*.ooc"), key=lambda path: path.stat().st_mtime)
        rate = median(measure_disk_rate(pages) for _ in range(3))
    n_bytes = pages.stat().st_size
    seconds, page_bytes, scratch_bytes = (
        compute_round_mean(run, key) for key in ("seconds", "bytes_read", "scratch_bytes")
    )
    page_rate = min(rate, options.read_limit or rate)
    disk_seconds = page_bytes / page_rate + scratch_bytes / rate
    print(
        f"pages: {format_size(n_bytes)}, {n_bytes / available_bytes:.2f} times the "
        f"{format_size(available_bytes)} that were left"
    )
    print(f"a tree: {seconds:.2f} s; peak memory {peak / MIB:.0f} MiB")
    print(
        f"disk time of a tree: {disk_seconds:.2f} s, for {page_bytes / 1e6:,.0f} MB of pages at "
        f"{page_rate / 1e6:,.0f} MB/s and {scratch_bytes / 1e6:,.0f} MB of scratch at {rate / 1e6:,.0f} MB/s"
    )
    if options.pinned:
        pinned = train(options.store, options.rounds, "--quiet", *options.flags)
        compute_seconds = compute_round_mean(pinned, "seconds")
        print(f"a tree in memory: {compute_seconds:.2f} s")
        print(f"a tree / the larger of the two: {seconds / max(disk_seconds, compute_seconds):.2f}")
        if pinned.trees != run.trees:
            raise SystemExit("The two runs gave different trees.")


if __name__ == "__main__":
    main()
