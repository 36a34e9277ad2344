"""The `loss` command: the time to a given held-out loss, from cached and new curves."""

import argparse
import hashlib
import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from ooc_boost.cli.options import add_settings, get_settings
from ooc_boost.params.groups import GROUPS
from ooc_boost.runtime.units import format_rate
from tools.bench.datasets import ensure_dataset
from tools.bench.environment import describe_environment
from tools.bench.held_out_loss import LOSS_NAMES
from tools.bench.job import Job
from tools.bench.loss_curves import STREAMED_ROUNDS, LossCurve, StoreRunner, measure_xgboost
from tools.bench.loss_report import UNSAMPLED, XGBOOST, XGBOOST_EXTERNAL, Curves, format_curves, save_plot
from tools.bench.shapes import SHAPES
from tools.bench.table_files import HELD_OUT_FILE, TRAIN_FILE, ensure_table_split

_PINNED = "pinned"  # the run that supplies the losses of UNSAMPLED


def run_benchmark(options: argparse.Namespace) -> None:
    """Run `options.contenders` on each data set, and report them with the cached curves of the others."""
    panels = []
    for argument in options.shapes:
        title, job = _prepare_job(argument, options)
        curves = _collect_curves(job, options)
        if not curves:
            sys.exit(f"There is no cached curve for {title}. Name some --contenders.")
        loss_name = LOSS_NAMES[job.objective]
        print(f"\n{title}; held-out {loss_name}\n\n{format_curves(curves, options.targets)}", flush=True)
        panels.append((title, loss_name, curves))
    if options.plot:
        save_plot(options.plot, panels, options.targets)
    if options.json:
        results = {title: list(map(asdict, curves.values())) for title, _, curves in panels}
        options.json.write_text(json.dumps({"environment": describe_environment(), "curves": results}))


def _prepare_job(argument: str, options: argparse.Namespace) -> tuple[str, Job]:
    """Return the title and the job for a shape's name or a file's path."""
    data_directory = options.data.resolve()
    option_names = ("rounds", "max_depth", "max_bin", "eta", "threads")
    create_job = partial(
        Job, tree_method="hist", validate=False, **{name: getattr(options, name) for name in option_names}
    )
    if (shape := SHAPES.get(argument)) is not None and shape.format == "parquet":
        dataset = ensure_dataset(
            argument, data_directory, options.rows, options.seed, options.row_group_rows, options.threads
        )
        job = create_job(str(dataset.train), str(dataset.held_out), shape.objective, shape.n_classes)
        return f"{argument}, {dataset.n_rows:,} rows", job
    path = Path(argument)
    if not path.is_file() or options.label is None:
        sys.exit(f"{argument} must be a shape in Parquet format, or a Parquet or CSV file with --label.")
    directory = ensure_table_split(path, options.label, options.positive_above, data_directory, options.seed)
    objective = "reg:squarederror" if options.positive_above is None else "binary:logistic"
    job = create_job(str(directory / TRAIN_FILE), str(directory / HELD_OUT_FILE), objective, 0)
    return f"{path.name}, {pq.read_metadata(job.train).num_rows:,} rows", job


def _collect_curves(job: Job, options: argparse.Namespace) -> Curves:
    directory = Path(job.held_out).parent
    runner = StoreRunner(job, directory)
    disk_settings = {"pin_pages": False, "read_limit": options.read_limit}
    disk_label = f"simulated {format_rate(options.read_limit)} disk"

    def get_path(*key: object) -> Path:
        settings = (job.max_depth, job.max_bin, job.eta, job.threads)
        return directory / f"curve-{hashlib.sha256(repr((key, settings)).encode()).hexdigest()[:12]}.json"

    def measure_unsampled() -> LossCurve:
        # The losses do not depend on the machine, so a cached run of the same length is reused.
        pinned = _load_curve(path := get_path(_PINNED))
        if pinned is None or len(pinned.losses) != job.rounds:
            pinned = _save_curve(path, runner.measure_curve(_PINNED, {}))
        label = f"ours, unsampled, {disk_label}, extrapolated from {STREAMED_ROUNDS} rounds"
        return runner.extrapolate_curve(label, pinned, disk_settings)

    # For each curve: its contender, its cache file, and the function that measures it.
    runs: dict[str, tuple[str, Path, Callable[[], LossCurve]]] = {
        name: (name, get_path(name), partial(measure_xgboost, job, directory, is_external=name != XGBOOST))
        for name in (XGBOOST, XGBOOST_EXTERNAL)
    }
    runs[UNSAMPLED] = UNSAMPLED, get_path(UNSAMPLED, options.read_limit), measure_unsampled
    sampled_runner = StoreRunner(replace(job, rounds=options.sampled_rounds or job.rounds), directory)
    for flags in options.sampling or [options.default_sampling]:
        settings = disk_settings | {"sampling_method": "gradient_based"} | _parse_flags(flags)
        measure = partial(sampled_runner.measure_curve, f"ours, {flags}, {disk_label}", settings)
        runs[flags] = "sampled", get_path(sorted(settings.items())), measure

    curves = {}
    for name, (contender, path, measure_curve) in runs.items():
        if contender in options.contenders:
            print(f"Running {name}", file=sys.stderr)
            _save_curve(path, measure_curve())
        if (curve := _load_curve(path)) is not None:
            curves[name] = curve
    return curves


def _parse_flags(flags: str) -> dict[str, Any]:
    """Return the settings in `flags`, which are flags of `ooc-boost train`."""
    parser = argparse.ArgumentParser("--sampling")
    parser.set_defaults(quiet=True)
    for group in GROUPS:
        add_settings(parser, group)
    return get_settings(parser.parse_args(shlex.split(flags)))


def _load_curve(path: Path) -> LossCurve | None:
    return LossCurve(**json.loads(path.read_text())) if path.exists() else None


def _save_curve(path: Path, curve: LossCurve) -> LossCurve:
    path.write_text(json.dumps(asdict(curve)))
    return curve
