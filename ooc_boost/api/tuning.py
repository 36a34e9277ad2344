"""Choosing shards and a codec by measuring, and moving a store to them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ooc_boost import ingestion
from ooc_boost.api.context import PathArgument, open_context
from ooc_boost.api.outputs import CODEC_TABLE_FILE, LAYOUT_FILE
from ooc_boost.api.planning import ingest_sample
from ooc_boost.api.specs import create_spec
from ooc_boost.api.stores import Store, create_temporary_directory, get_store_path
from ooc_boost.boosting.forecast.block_sample import select_sample_blocks
from ooc_boost.errors import InputError, StoreError
from ooc_boost.fileio.atomic_write import open_output
from ooc_boost.fileio.output_guard import validate_output
from ooc_boost.ingestion.resharding import ReshardResult, reshard_store
from ooc_boost.model.plots import create_figure, save_figure, validate_plot_path
from ooc_boost.pages.read_plan import apply_read_settings, limit_block_reads
from ooc_boost.params import StoreOptions, values
from ooc_boost.params.groups import MAX_BLOCK_ROWS
from ooc_boost.params.values import Parser, Shard
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.messages import convert_errors
from ooc_boost.runtime.progress import Reporter
from ooc_boost.sources import open_source
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.shard_directories import locate_shards
from ooc_boost.tuning import codec_benchmark, shard_tuner
from ooc_boost.tuning.codec_benchmark import CodecReport, DiskSpeed, TargetRun
from ooc_boost.tuning.codec_exports import draw_report, format_report_csv
from ooc_boost.tuning.layout_file import format_layout_toml
from ooc_boost.tuning.sample_store import copy_blocks
from ooc_boost.tuning.shard_tuner import TuningResult

_MIN_BLOCK_ROWS = 256  # With fewer, the sample would have too many blocks.


@convert_errors
def tune_shards(
    directories: Sequence[PathArgument | Mapping[str, Any]] = (),
    *,
    output: PathArgument | None = None,
    store_size: int | str | None = None,
    pages_size: int | str | None = None,
    probe_size: int | str = shard_tuner.PROBE_BYTES,
    seconds: float | str = shard_tuner.TRIAL_SECONDS,
    overwrite: bool = False,
    config: PathArgument | None = None,
    quiet: bool | None = None,
    **settings: Any,
) -> TuningResult:
    """Measure directories, or the shards of `config`, and choose a layout, which `output` gets as TOML.

    A directory may be a dict with a `path` and a `read_limit`. `seconds` is the length of each trial.
    With `pages_size`, the stored size of the binned pages, the remarks include the disk time of a round.
    """
    with open_context(settings, config, quiet) as context:
        requested_shards = (
            _parse_argument("directories", values.list_of(_parse_shard), directories)
            or context.settings.store.shard
        )
        shards = [
            shard if shard.read_limit and directories else apply_read_settings(shard, context.settings)
            for shard in requested_shards
        ]
        probe_bytes = _parse_argument("probe_size", values.parse_size, probe_size)
        seconds = _parse_argument("seconds", values.number(0, 60, above=True), seconds)
        store_bytes = (
            None if store_size is None else _parse_argument("store_size", values.parse_size, store_size)
        )
        page_bytes = (
            None if pages_size is None else _parse_argument("pages_size", values.parse_size, pages_size)
        )
        if output is not None:
            validate_output(Path(output), LAYOUT_FILE, overwrite=overwrite)
        result = shard_tuner.tune_layout(shards, context, probe_bytes, float(seconds), store_bytes)
        if page_bytes is not None:
            remark = shard_tuner.describe_round_reads(result, page_bytes, context)
            result = replace(result, remarks=[*result.remarks, remark])
    if output is not None:
        with open_output(Path(output)) as file:
            file.write(format_layout_toml(result.shards).encode())
    return result


def _parse_shard(value: Any) -> Shard:
    return values.parse_shard(value if isinstance(value, Mapping) else {"path": value})


def _parse_argument(name: str, parse: Parser, value: Any) -> Any:
    try:
        return parse(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be {value!r}: {error}") from None


@convert_errors
def reshard(
    store: Store | PathArgument,
    *,
    config: PathArgument | None = None,
    quiet: bool | None = None,
    **settings: Any,
) -> ReshardResult:
    """Move a store to the given `shard`s, another `codec`, or both. It needs no source file."""
    path = (store if isinstance(store, Store) else Store(Path(store))).path
    with open_context(settings, config, quiet) as context:
        if not context.settings.store.shard and context.settings.store.codec is None:
            raise InputError("Say what to change, with --shard, --codec or a --config that has them.")
        return reshard_store(path, context)


@convert_errors
def bench_codecs(
    data: Any,
    *,
    codecs: Sequence[str] = codec_benchmark.CODECS,
    block_sizes: Sequence[int | str] = codec_benchmark.BLOCK_ROWS,
    disk_speed: int | str | None = None,
    csv: PathArgument | None = None,
    plot: PathArgument | None = None,
    overwrite: bool = False,
    config: PathArgument | None = None,
    quiet: bool | None = None,
    **settings: Any,
) -> CodecReport:
    """Try codecs on a sample of `data`, and predict a round of the training that `settings` describe.

    Without `disk_speed`, in bytes per second, the shards are measured. Without `memory`, no page is pinned.
    """
    parsed_codecs = list(dict.fromkeys(_parse_argument("codec", values.list_of(values.parse_codec), codecs)))
    parse_sizes = values.list_of(values.integer(_MIN_BLOCK_ROWS, MAX_BLOCK_ROWS))
    sizes = sorted(set(_parse_argument("block_rows", parse_sizes, block_sizes)))
    speed = None if disk_speed is None else _parse_argument("disk_speed", values.parse_size, disk_speed)
    if not parsed_codecs or not sizes or speed == 0:
        raise InputError("Name at least one codec and one block size, and a disk speed above 0.")
    if csv is not None:
        validate_output(Path(csv), CODEC_TABLE_FILE, overwrite=overwrite)
    if plot is not None:
        validate_plot_path(plot)
    figure = (
        None if plot is None else create_figure(11, 7.5)
    )  # Without matplotlib, this fails before the work.
    with open_context(settings, config, quiet) as context, ExitStack() as stack:
        directory = stack.enter_context(create_temporary_directory(context))
        sample_context = _create_sample_context(context)
        if (path := get_store_path(data)) is None:
            shards: Sequence[Shard] = context.settings.store.shard or [Shard(Path())]
            source = open_source(data, context.settings.inputs)
            sample, scale = stack.enter_context(ingest_sample(source, "none", directory, sample_context))
            row_count = round(sample.n_rows * scale)
        else:
            sample, row_count, shards = _sample_store(path, directory, context)
            stack.enter_context(sample)
        disk = DiskSpeed(speed, "given") if speed else _measure_disk(shards, context)
        spec = replace(create_spec(None, sample, sample_context), scratch=directory)
        resources = context.settings.resources
        pins_pages = resources.pin_pages and resources.memory is not None
        full_run = TargetRun(row_count, context.workers.n_threads, disk, pins_pages)
        with context.reporter.track_progress("Trying codecs", len(sizes) + 1, "step") as advance:
            report = codec_benchmark.benchmark_codecs(
                spec, full_run, parsed_codecs, sizes, sample_context, advance
            )
    if csv is not None:
        with open_output(Path(csv)) as file:
            file.write(format_report_csv(report).encode())
    if plot is not None and figure is not None:
        draw_report(figure, report)
        save_figure(figure, Path(plot))
    return report


def _sample_store(
    path: Path, directory: Path, context: ExecutionContext
) -> tuple[StoreReader, int, Sequence[Shard]]:
    """Return a sample of the store, the store's row count, and the shards whose speed is to be measured."""
    with StoreReader(path) as store:
        ingestion.resolve_input_options(store.manifest, context.settings, path)
        limit_block_reads(store, context.settings)
        sample = copy_blocks(
            store, select_sample_blocks(store), store.manifest.block_rows, directory / "store", context.budget
        )
        store_shards = [
            apply_read_settings(shard, context.settings) for shard in locate_shards(path, store.manifest)
        ]
        return sample, store.n_rows, context.settings.store.shard or store_shards


def _measure_disk(shards: Sequence[Shard], context: ExecutionContext) -> DiskSpeed:
    shards = [apply_read_settings(shard, context.settings) for shard in shards]
    try:
        rate = shard_tuner.measure_combined_rate(shards, context.budget)
    except StoreError as error:
        raise InputError(f"The disk cannot be measured, so give --disk-speed. {error}") from None
    return DiskSpeed(rate, "limited" if any(shard.read_limit for shard in shards) else "measured")


def _create_sample_context(context: ExecutionContext) -> ExecutionContext:
    """Select `hist`, the only method with binned pages, and stream those from the page cache."""
    settings = context.settings
    settings = replace(
        settings,
        store=StoreOptions(),
        resources=replace(settings.resources, read_limit=None, direct_io=False, pin_pages=False),
        params=replace(settings.params, tree_method="hist", valid_fraction=None),
    )
    return replace(context, settings=settings, reporter=Reporter(quiet=True, emit_warnings=False))
