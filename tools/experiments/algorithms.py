"""Rerun the algorithm experiments of Chen and Guestrin (2016), and plot them.

examples:
  python -m tools.experiments.algorithms proposals --data data --plot proposals.png
  python -m tools.experiments.algorithms proposals --data data --train higgs/ --valid test.parquet --label y
  python -m tools.experiments.algorithms sparsity --data data --train allstate-10k.libsvm
  python -m tools.experiments.algorithms prefetch --data data --rows 1000000 10000000 --threads 1 2
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_svmlight_file

import ooc_boost
from ooc_boost.model.plots import save_figure
from ooc_boost.runtime.memory import count_usable_cores
from ooc_boost.trees.exact import split_finder
from tools.bench.datasets import ensure_dataset
from tools.bench.environment import format_environment
from tools.bench.job import LABEL

Seconds = dict[str, dict[str, float]]  # for a tree, by variant and then by setting

_LINE_STYLES = {"global": "--", "local": "-"}


def _iter_inputs(options: argparse.Namespace, shape: str) -> Iterator[tuple[Path, Path | None, str | None]]:
    """Yield the training data, held-out data and label name: from the options, or generated at each size."""
    if options.train:
        yield options.train, options.valid, options.label
        return
    for n_rows in options.rows:
        files = ensure_dataset(shape, options.data, n_rows, 0, None, count_usable_cores())
        yield files.train, files.held_out, LABEL if files.shape.format == "parquet" else None


@contextmanager
def _ingest_temporarily(
    options: argparse.Namespace, data: Any, label: str | None = None
) -> Iterator[ooc_boost.Store]:
    with tempfile.TemporaryDirectory(prefix=".algorithms-", dir=options.data) as directory:
        yield ooc_boost.ingest(data, store=Path(directory, "store"), label=label)


def _get_settings(options: argparse.Namespace) -> dict[str, Any]:
    return {"rounds": options.rounds, "max_depth": options.max_depth, "eta": options.eta}


def _measure_seconds_per_tree(options: argparse.Namespace, store: ooc_boost.Store, n_threads: int) -> float:
    """The first round is excluded, since it loads the pages."""
    rounds: list[Any] = []
    ooc_boost.train(
        store, tree_method="exact", threads=n_threads, callbacks=[rounds.append], **_get_settings(options)
    )
    return statistics.median(report.seconds for report in rounds[1:])


def _format_thread_count(count: int) -> str:
    return f"{count} thread{'s' if count > 1 else ''}"


def run_proposals(options: argparse.Namespace) -> Figure:
    """Held-out AUC by round for exact splits, and for global and local proposals."""
    train, valid, label = next(_iter_inputs(options, "dense"))
    variants: dict[str, tuple[dict[str, Any], str]] = {"exact": ({"tree_method": "exact"}, "k-")}
    for eps_index, eps in enumerate(options.eps):
        for proposal, style in _LINE_STYLES.items():
            settings = {"tree_method": "approx", "proposal": proposal, "sketch_eps": eps}
            variants[f"{proposal}, eps {eps:g}"] = settings, f"C{eps_index}{style}"
    scoring = {"valid": valid} if valid else {"valid_fraction": 0.2}
    figure = Figure((9, 3.8), layout="constrained")
    all_rounds_axes, second_half_axes = figure.subplots(1, 2)
    with _ingest_temporarily(options, train, label) as store:
        figure.suptitle(f"Candidate splits: {store.n_rows:,} rows, depth {options.max_depth}")
        for name, (settings, style) in variants.items():
            model = ooc_boost.train(store, eval_metric="auc", **scoring, **settings, **_get_settings(options))
            (curve,) = model.history.values()
            print(f"{name}: AUC {curve[-1]:.4f} after {len(curve)} rounds", flush=True)
            for axes, first in ((all_rounds_axes, 0), (second_half_axes, len(curve) // 2)):
                axes.plot(range(first + 1, len(curve) + 1), curve[first:], style, label=name, linewidth=1.3)
    for axes, title in ((all_rounds_axes, "All rounds"), (second_half_axes, "The second half")):
        axes.set(xlabel="Round", ylabel="Held-out AUC", title=title)
        axes.grid(alpha=0.3)
    all_rounds_axes.legend()
    return figure


def run_sparsity(options: argparse.Namespace) -> Figure:
    """Time per tree on a LibSVM file, and on the same rows with a zero in each empty cell."""
    matrix, label = load_svmlight_file(str(next(_iter_inputs(options, "one-hot"))[0]), dtype=np.float32)
    seconds: Seconds = {}
    for name, features in (("present entries only", matrix), ("densified", matrix.toarray())):
        with _ingest_temporarily(options, (features, label)) as store:
            seconds[name] = {
                _format_thread_count(n): _measure_seconds_per_tree(options, store, n) for n in options.threads
            }
    n_rows, n_columns = matrix.shape
    present = matrix.nnz / np.prod(matrix.shape)
    title = (
        f"exact, {n_rows:,} rows x {n_columns:,} columns, {present:.1%} present, depth {options.max_depth}"
    )
    return _plot_bars(seconds, title, scale="log")


def run_prefetch(options: argparse.Namespace) -> Figure:
    """Time per tree with and without asking for the rows' gradients ahead of their use."""
    distances = {"with prefetch": split_finder.PREFETCH_ENTRIES, "without": 0}
    seconds: Seconds = {name: {} for name in distances}
    for train, _, label in _iter_inputs(options, "dense"):
        with _ingest_temporarily(options, train, label) as store:
            for n_threads in options.threads:
                for name, distance in distances.items():
                    with mock.patch.object(split_finder, "PREFETCH_ENTRIES", distance):
                        setting = f"{store.n_rows:,} rows\n{_format_thread_count(n_threads)}"
                        seconds[name][setting] = _measure_seconds_per_tree(options, store, n_threads)
    return _plot_bars(seconds, f"exact, depth {options.max_depth}", scale="linear")


def _plot_bars(seconds: Seconds, title: str, scale: str) -> Figure:
    figure = Figure((6.5, 3.6), layout="constrained")
    axes = figure.add_subplot()
    for variant_index, (name, variant_seconds) in enumerate(seconds.items()):
        x_positions = np.arange(len(variant_seconds))
        axes.bar_label(
            axes.bar(x_positions + 0.38 * (variant_index - 0.5), variant_seconds.values(), 0.36, label=name),
            fmt="%.3g",
        )
        axes.set_xticks(x_positions, variant_seconds)
        for setting, value in variant_seconds.items():
            print(f"{name}, {', '.join(setting.splitlines())}: {value:.3g} s a tree")
    axes.set(title=title, ylabel="Seconds per tree", yscale=scale)
    axes.margins(y=0.3)
    axes.legend(loc="upper left", ncols=2)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.experiments.algorithms",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True)
    for name, run, rows, rounds, depth in (
        ("proposals", run_proposals, [200_000], 60, 6),
        ("sparsity", run_sparsity, [10_000], 4, 8),
        ("prefetch", run_prefetch, [1_000_000, 10_000_000], 2, 4),
    ):
        subparser = commands.add_parser(
            name, help=run.__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        subparser.set_defaults(run=run, valid=None, label=None)
        subparser.add_argument(
            "--data", type=Path, required=True, help="a directory for generated files and stores"
        )
        subparser.add_argument("--plot", type=Path, default=Path(f"{name}.png"), help="the picture to write")
        subparser.add_argument("--train", type=Path, help="your data, in place of generated rows")
        sizes = "+" if run is run_prefetch else 1
        subparser.add_argument("--rows", type=int, nargs=sizes, default=rows, help="rows to generate")
        subparser.add_argument("--rounds", type=int, default=rounds, help="at least 2")
        subparser.add_argument("--max-depth", type=int, default=depth, help="of the trees")
        subparser.add_argument("--eta", type=float, default=0.2, help="the learning rate")
        if run is not run_sparsity:
            subparser.add_argument("--label", help="the label column of --train")
        if run is run_proposals:
            subparser.add_argument("--valid", type=Path, help="held-out rows; without, a fifth of --train")
            subparser.add_argument(
                "--eps", type=float, nargs="+", default=[0.3, 0.1, 0.02], help="to compare"
            )
        else:
            subparser.add_argument(
                "--threads", type=int, nargs="+", default=[count_usable_cores()], help="to compare"
            )
    options = parser.parse_args(argv)
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    options.data.mkdir(parents=True, exist_ok=True)
    print(format_environment(), flush=True)
    save_figure(options.run(options), options.plot)


if __name__ == "__main__":
    main()
