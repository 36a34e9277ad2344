"""The systems experiments of the XGBoost paper (Chen and Guestrin, 2016), and the disk lab's own checks.

Slow disks are simulated by read limits. The exit status is 1 if a check misses its target.

examples:
  python -m tools.experiments.systems growth block-size --data data --plots docs/images
  python -m tools.experiments.systems shards overlap codecs --data data
  python -m tools.experiments.systems growth --data data --scale 10
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from ooc_boost.api.tuning import reshard
from ooc_boost.model.plots import create_figure, save_figure
from tools.bench.environment import format_environment
from tools.experiments import disk_checks
from tools.experiments.disk_bench import MB, STREAMED, Workspace, derive_pages, format_markdown, time_training

_GROWTH_ROWS = (125_000, 250_000, 500_000, 1_000_000)
_GROWTH_LAYOUTS = {
    "No compression": ("none", 1),
    "zstd:1": ("zstd:1", 1),
    "zstd:1, two shards": ("zstd:1", 2),
}
_BLOCK_POWERS = range(12, 17)
_DEPTH = 3
_BLOCK_HEADER = [
    "Rows in a block",
    "Ingest",
    "Deriving pages",
    "A tree, local approx",
    "A tree, hist",
    "Bytes per row",
]


def measure_growth(workspace: Workspace, plots: Path | None) -> None:
    """Time per tree as a click log grows: without compression, with it, and with a second shard."""
    directories = workspace.create_directories(2)
    rows = []
    for n_rows in _GROWTH_ROWS:
        store = workspace.create_store("click-log", n_rows, codec="none")
        seconds = []
        for codec, n_shards in _GROWTH_LAYOUTS.values():
            reshard(store, codec=codec, shard=directories[:n_shards])
            seconds.append(time_training(store, 2, _DEPTH, read_limit=100 * MB, **STREAMED).seconds)
        rows.append((store.n_rows, *seconds))
        store.delete()
    print(format_markdown(["Rows", *_GROWTH_LAYOUTS], rows))
    if plots is not None:
        figure = create_figure(7, 4.2)
        axes = figure.add_subplot()
        sizes, *curves = zip(*rows, strict=True)
        for name, curve, marker in zip(_GROWTH_LAYOUTS, curves, "os^", strict=True):
            axes.plot([size / 1e6 for size in sizes], curve, marker=marker, label=name)
        axes.set(xlabel="Millions of rows", ylabel=f"Seconds per tree of depth {_DEPTH}", xlim=0, ylim=0)
        axes.set_title("A click log on shards of 100 MB/s (simulated), nothing cached")
        axes.legend()
        axes.grid(alpha=0.3)
        save_figure(figure, plots / "disks-growth.png")


def measure_block_sizes(workspace: Workspace, plots: Path | None) -> None:
    """What blocks of 2^12 to 2^16 rows cost, at the disk's own speed."""
    derive_pages(workspace.create_store("dense", 1_000_000))  # generates the data and loads the kernels
    rows = []
    for power in _BLOCK_POWERS:
        source = workspace.ensure_source("dense", 1_000_000)
        started = time.perf_counter()
        store = workspace.ingest_source(source, block_rows=1 << power)
        ingested = time.perf_counter()
        derive_pages(store)
        setup = ingested - started, time.perf_counter() - ingested
        local = time_training(store, 2, _DEPTH, tree_method="approx", proposal="local").seconds
        n_bytes = sum(path.stat().st_size for path in store.path.glob("*/blocks-*"))
        rows.append(
            (1 << power, *setup, local, time_training(store, 6, _DEPTH).seconds, n_bytes / store.n_rows)
        )
        store.delete()
    print(format_markdown(_BLOCK_HEADER, rows))
    if plots is not None:
        plot_block_sizes(rows, int(workspace.scale * 1e6), plots)


def plot_block_sizes(rows: list[tuple[float, ...]], n_rows: int, plots: Path) -> None:
    figure = create_figure(9, 3.8)
    times, sizes = figure.subplots(1, 2, width_ratios=(3, 2))
    _, *curves, n_bytes = zip(*rows, strict=True)
    for name, curve, marker in zip(_BLOCK_HEADER[1:], curves, "os^d", strict=False):
        times.plot(_BLOCK_POWERS, curve, marker=marker, label=name)
    sizes.plot(_BLOCK_POWERS, n_bytes, "ko-")
    times.set(ylabel="Seconds", yscale="log")
    sizes.set(ylabel="Bytes per row in blocks, zstd:1", ylim=(0, 1.1 * max(n_bytes)))
    for axes in (times, sizes):
        axes.set_xticks(_BLOCK_POWERS, [f"$2^{{{power}}}$" for power in _BLOCK_POWERS])
        axes.set_xlabel("Rows in a block")
        axes.grid(alpha=0.3)
    times.legend(fontsize="small", loc="center", bbox_to_anchor=(0.5, 0.3), ncols=2)
    figure.suptitle(f"Block size, on {n_rows:,} rows of 28 floats and trees of depth {_DEPTH}")
    save_figure(figure, plots / "disks-block-size.png")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", choices=["growth", "block-size", "shards", "overlap", "codecs"])
    parser.add_argument("--data", type=Path, required=True, help="a directory on the disk to measure")
    parser.add_argument("--plots", type=Path, help="a directory to draw the plots in")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the rows of every experiment")
    parser.add_argument(
        "--shape", action="append", choices=disk_checks.CODEC_SHAPES, help="for codecs: only this"
    )
    options = parser.parse_args(arguments)
    options.data.mkdir(parents=True, exist_ok=True)
    print(format_environment())
    missed = []
    for name in options.names:
        print(f"\n{name}\n", flush=True)
        with tempfile.TemporaryDirectory(prefix=".systems-", dir=options.data) as work_directory:
            workspace = Workspace(options.data.resolve(), Path(work_directory), options.scale)
            if name == "codecs":
                shapes = options.shape or disk_checks.CODEC_SHAPES
                missed += [
                    f"codecs on {shape}" for shape in shapes if not disk_checks.check_codecs(workspace, shape)
                ]
            elif name in ("shards", "overlap"):
                check = disk_checks.check_shards if name == "shards" else disk_checks.check_overlap
                if not check(workspace):
                    missed.append(name)
            else:
                (measure_growth if name == "growth" else measure_block_sizes)(workspace, options.plots)
    if missed:
        print(f"\nMissed the target: {', '.join(missed)}.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
