"""Checks of disk performance. Each prints a table, and returns whether its targets were met."""

import statistics
from dataclasses import replace
from functools import partial

from ooc_boost import Store
from ooc_boost.api.tuning import bench_codecs, reshard, tune_shards
from ooc_boost.params.values import Shard
from ooc_boost.runtime.memory import count_usable_cores
from ooc_boost.tuning.codec_benchmark import CODECS
from tools.bench.shapes import SHAPES
from tools.experiments.disk_bench import MB, STREAMED, Workspace, format_markdown, time_training

_MIN_SPEEDUPS = {1: 1.0, 2: 1.85, 4: 3.4}
# A thread count of 0 means all cores.
_OVERLAP_CASES = [
    ("multiclass", 500_000, (1, 0)),
    ("dense", 4_000_000, (1, 0)),
    ("click-log", 1_000_000, (0,)),
]
CODEC_SHAPES = {"click-log": 500_000, "low-cardinality": 500_000, "one-hot": 1_000_000}


def check_shards(workspace: Workspace) -> bool:
    """Equal shards of 100 MB/s, then tuned against equal weights at 50 and 200 MB/s. Simulated."""
    store = workspace.create_store("dense", 1_000_000)
    directories = workspace.create_directories(4)
    seconds = {}
    for count in _MIN_SPEEDUPS:
        reshard(store, shard=directories[:count])
        seconds[count] = time_training(store, 3, 4, read_limit=100 * MB, **STREAMED).seconds
    rows = [
        (count, elapsed, seconds[1] / elapsed, _MIN_SPEEDUPS[count]) for count, elapsed in seconds.items()
    ]
    print(format_markdown(["Shards of 100 MB/s", "Seconds per tree", "Speed-up", "Target"], rows), end="\n\n")

    limits = [
        {"path": directory, "read_limit": rate * MB}
        for directory, rate in zip(directories, (50, 200), strict=False)
    ]
    tuned = tune_shards(limits, probe_size="64MiB", seconds=0.05).shards
    timings = []
    for layout in ([replace(shard, weight=1.0) for shard in tuned], tuned):
        reshard(store, shard=layout)
        timings.append((_format_weights(layout), time_training(store, 3, 4, **STREAMED)))
    table = [(weights, timing.seconds, timing.bytes_per_second / MB) for weights, timing in timings]
    print(format_markdown(["Weights at 50 and 200 MB/s", "Seconds per tree", "MB/s"], table))
    (_, equal), (_, best) = timings
    return (
        all(speedup >= target for _, _, speedup, target in rows)
        and best.bytes_per_second >= 0.9 * 250 * MB
        and equal.seconds >= 2 * best.seconds
    )


def _format_weights(layout: list[Shard]) -> str:
    return " : ".join(f"{shard.weight:g}" for shard in layout)


def check_overlap(workspace: Workspace) -> bool:
    """Simulate a disk whose read time equals the compute time, with a read limit.

    The compute time is first that of pinned pages, and then that of streaming without a limit, which includes
    checksums and decompression. The target applies to the first.
    """
    rows = []
    cores = count_usable_cores()
    for shape, n_rows, thread_counts in _OVERLAP_CASES:
        store = workspace.create_store(shape, n_rows)
        for n_threads in sorted({min(count or cores, cores) for count in thread_counts}):
            runs = [_time_balanced_passes(store, SHAPES[shape].objective, n_threads) for _ in range(3)]
            rows.append((shape, n_threads, *map(statistics.median, zip(*runs, strict=True))))
    ratio = "Ratio with an equal disk"
    print(format_markdown(["Data", "Threads", "Pinned, ms", ratio, "Streamed, ms", ratio], rows))
    return all(row[3] <= 1.2 for row in rows)


def _time_balanced_passes(store: Store, objective: str, n_threads: int) -> list[float]:
    run = partial(time_training, store, 3, 6, objective=objective, threads=n_threads)
    streamed = run(**STREAMED)
    results = []
    for unlimited in (run(), streamed):
        limited = run(read_limit=int(streamed.bytes_read / unlimited.seconds), **STREAMED)
        results += [1e3 * unlimited.per_pass, limited.seconds / unlimited.seconds]
    return results


def check_codecs(workspace: Workspace, shape: str) -> bool:
    """Compare the recommended codec with the fastest one in training, at two simulated disk speeds."""
    stores = {codec: workspace.create_store(shape, CODEC_SHAPES[shape], codec=codec) for codec in CODECS}
    speeds = (100 * MB, 2000 * MB)
    uncompressed_store = stores["none"]
    reports = [
        bench_codecs(uncompressed_store, disk_speed=speed, max_depth=3, block_sizes=[65536])
        for speed in speeds
    ]
    measured = []
    # A slow disk sets the time alone, so only the fast one needs alternating runs.
    for speed, rounds, n_repeats in zip(speeds, (2, 8), (1, 5), strict=True):
        runs = [
            {
                codec: time_training(store, rounds, 3, read_limit=speed, **STREAMED).per_pass
                for codec, store in stores.items()
            }
            for _ in range(n_repeats)
        ]
        measured.append({codec: statistics.median(run[codec] for run in runs) for codec in CODECS})
    rows = []
    losses = []
    for speed, report, codec_seconds in zip(speeds, reports, measured, strict=True):
        best = min(codec_seconds, key=codec_seconds.__getitem__)
        predicted = next(page.pass_seconds for page in report.pages if page.codec == report.codec)
        losses.append(codec_seconds[report.codec] / codec_seconds[best] - 1)
        times = (
            1e3 * predicted,
            1e3 * codec_seconds[report.codec],
            best,
            1e3 * codec_seconds[best],
            1e3 * max(codec_seconds.values()),
        )
        rows.append((shape, speed // MB, report.codec, *times, f"{losses[-1]:.0%}"))
    header = [
        "Data",
        "MB/s",
        "Recommended",
        "Predicted, ms",
        "Measured, ms",
        "Best",
        "Best, ms",
        "Worst, ms",
        "Loss",
    ]
    print(format_markdown(header, rows))
    return max(losses) <= 0.1
