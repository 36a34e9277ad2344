"""The dry run: the memory, disk space and time that a training run would need."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ooc_boost import ingestion
from ooc_boost.api.context import PathArgument, get_scratch_directory, open_context
from ooc_boost.api.initial_model import open_initial_model
from ooc_boost.api.models import Model
from ooc_boost.api.selection import open_selection, report_selected_rows, resolve_ingest
from ooc_boost.api.specs import add_validation_sets, create_spec, parse_validation_sets
from ooc_boost.api.stores import create_temporary_directory, get_store_path
from ooc_boost.boosting.forecast.block_sample import create_block_sample
from ooc_boost.boosting.forecast.disk_rates import DiskRates
from ooc_boost.boosting.forecast.report import Forecast, create_forecast
from ooc_boost.boosting.forecast.traffic import estimate_traffic
from ooc_boost.boosting.memory_plan import plan_memory, reserve_memory
from ooc_boost.boosting.sampled_source import SampledSource
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.training_data import build_training_data
from ooc_boost.errors import CorruptionError, InputError, NoRowsError, OocBoostError
from ooc_boost.pages.binned import BinningParams
from ooc_boost.pages.cache import open_existing_pages
from ooc_boost.pages.read_plan import apply_read_settings
from ooc_boost.pages.row_offsets import get_max_page_rows
from ooc_boost.params import StoreOptions, values
from ooc_boost.params.values import Shard
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.messages import convert_errors
from ooc_boost.runtime.progress import Reporter
from ooc_boost.sources import Source, is_file_argument, open_source
from ooc_boost.store.manifest import MANIFEST, Manifest
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.shard_directories import locate_shards


@dataclass(frozen=True)
class ShardUsage:
    """Bytes that the run would add to one directory."""

    path: str
    blocks: int
    pages: int
    free: int


@dataclass(frozen=True)
class Plan:
    """The result of `plan`. Sizes are in bytes."""

    rows: int
    sampled_rows: int | None  # the figures are estimates from this many rows; None if they are exact
    objective: str
    threads: int
    memory_limit: int
    memory: dict[str, int]  # by use
    shards: list[ShardUsage]
    scratch: int  # row state that does not fit in memory, and validation data
    passes_per_round: float  # the trees of a round share them
    bytes_read_per_round: int  # of pages that are not pinned
    time: Forecast | None  # None if it cannot be measured, which a warning explains


@convert_errors
def plan(
    data: Any,
    *,
    valid: Any = None,
    store: PathArgument | None = None,
    init_model: Model | PathArgument | None = None,
    config: PathArgument | None = None,
    quiet: bool | None = None,
    **settings: Any,
) -> Plan:
    """The plan of `train` with these arguments. It reads a sample at most, and leaves nothing behind."""
    with open_context(settings, config, quiet) as context, ExitStack() as stack:
        context, load_initial_model = stack.enter_context(open_initial_model(init_model, context))
        initial, context = load_initial_model()
        initial_model = initial.ensemble if initial else None
        validation_sets = parse_validation_sets(valid, context.settings.params, context.settings.selection)
        directory = stack.enter_context(create_temporary_directory(context))
        silent_context = replace(context, reporter=Reporter(quiet=True, emit_warnings=False))

        store, ingest_context = resolve_ingest(data, store, context)
        store_path, has_blocks = _locate_store(data, store, ingest_context)
        if has_blocks:
            reader = stack.enter_context(StoreReader(store_path))
            ingestion.resolve_input_options(reader.manifest, ingest_context.settings, store_path)
            scale = 1.0
            shards = [
                replace(apply_read_settings(shard, context.settings), path=shard_directory.parent)
                for shard_directory, shard in zip(
                    reader.shard_directories, locate_shards(store_path, reader.manifest), strict=True
                )
            ]
        else:
            source = open_source(
                data, ingest_context.settings.inputs, base=ingest_context.base_schema, budget=context.budget
            )
            codec = str(context.settings.store.codec or values.Codec())
            reader, scale = stack.enter_context(ingest_sample(source, codec, directory, silent_context))
            shards = [
                replace(apply_read_settings(shard, context.settings), path=shard.path)
                for shard in context.settings.store.shard or [Shard(store_path)]
            ]
        selected = stack.enter_context(open_selection(data, reader, context))
        with _explain_sample_errors(reader.n_rows if scale != 1 else None):
            report_selected_rows(selected, reader.n_rows, silent_context)
            spec = create_spec(data, selected, context, initial_model=initial_model)
        block_bytes = 0.0 if has_blocks else reader.n_bytes * scale
        spec = add_validation_sets(spec, validation_sets, context)

        has_pages = has_blocks and _has_cached_pages(spec)
        if has_blocks and not has_pages:
            sample = create_block_sample(selected, spec.params.tree_method)
            spec, scale = replace(spec, store=sample), selected.n_rows / sample.n_rows
        samples = {name: SampledSource(source) for name, source in spec.validation_sources.items()}
        spec = replace(spec, scale=scale, scratch=directory, validation_sources=samples)
        return _create_plan(
            spec, silent_context, shards, context.reporter, block_bytes=block_bytes, has_pages=has_pages
        )


@contextmanager
def _explain_sample_errors(sampled_row_count: int | None) -> Iterator[None]:
    """A sample of the sources may lack the rows that a filter or a fold needs."""
    try:
        yield
    except NoRowsError as error:
        if sampled_row_count is None:
            raise
        raise InputError(
            f"{error} The plan is made from a sample of {sampled_row_count:,} rows. "
            "Ingest the sources, and plan on the store."
        ) from None


def _create_plan(
    spec: TrainingSpec,
    context: ExecutionContext,
    shards: Sequence[Shard],
    reporter: Reporter,
    *,
    block_bytes: float,
    has_pages: bool,
) -> Plan:
    """Build the pages of `spec` and plan its memory as training does, and extrapolate by `spec.scale`.

    `block_bytes` is what ingest has yet to write.
    """
    with build_training_data(spec, reserve_memory(spec, context)) as data:
        memory = plan_memory(data)
        page_reader = data.builder.page_reader
        page_bytes = page_reader.pages.files.n_bytes * spec.scale if page_reader else 0.0
        bytes_per_pass = estimate_traffic(data, memory).read_bytes
        if has_pages:
            disks = DiskRates.from_training_data(data)
        else:
            resolved_shards = [replace(shard, path=shard.path.resolve()) for shard in shards]
            disks = DiskRates(resolved_shards, [None] * len(shards), spec.scratch, context)
        try:
            forecast = create_forecast(data, memory, disks)
        except CorruptionError:
            raise
        except OocBoostError as error:
            reporter.warn(f"The time cannot be predicted. {error}")
            forecast = None
        return Plan(
            rows=round(spec.store.n_rows * spec.scale),
            sampled_rows=None if spec.scale == 1 else spec.store.n_rows,
            objective=spec.objective_config.name,
            threads=memory.thread_pool.n_threads,
            memory_limit=context.budget.limit,
            memory={"process": memory.process_bytes}
            | {use: size for use, size in memory.grants.items() if size},
            shards=_estimate_shard_usage(shards, block_bytes, 0 if has_pages else page_bytes),
            scratch=memory.spilled_bytes + sum(pages.disk_bytes for pages in data.validation_pages),
            passes_per_round=data.builder.passes_per_round,
            bytes_read_per_round=round(data.builder.passes_per_round * bytes_per_pass),
            time=forecast,
        )


def _locate_store(data: Any, store: PathArgument | None, context: ExecutionContext) -> tuple[Path, bool]:
    """Return the path that the store of `data` has or would have, and whether it is up to date."""
    if (path := get_store_path(data)) is not None:
        return path, True
    if store is None and not is_file_argument(data):
        return get_scratch_directory(context), False
    path = ingestion.get_default_store_path(data, context.settings.inputs) if store is None else Path(store)
    manifest = path / MANIFEST
    return path, manifest.exists() and not ingestion.find_stale_reason(
        Manifest.load(manifest), data, path, context
    )


def _has_cached_pages(spec: TrainingSpec) -> bool:
    params = spec.params
    if params.tree_method != "hist":
        return False
    vocabularies = spec.initial_model.vocabularies if spec.initial_model else {}
    page_rows = get_max_page_rows(spec.objective.n_outputs)
    binning = BinningParams(params.max_bin, params.max_categories, page_rows, vocabularies)
    if (pages := open_existing_pages(spec.store, binning.cache_key_fields)) is None:
        return False
    pages.close()
    return True


@contextmanager
def ingest_sample(
    source: Source, codec: str, directory: Path, context: ExecutionContext
) -> Iterator[tuple[StoreReader, float]]:
    """Ingest a sample of `source` under `directory`. Yield its store, and all rows per sampled row."""
    options = StoreOptions((), values.parse_codec(codec), context.settings.store.block_rows)
    context = replace(context, settings=replace(context.settings, store=options))
    sample = SampledSource(source)
    with ingestion.open_fresh_store(sample, directory / "store", context) as reader:
        yield reader, sample.scale


def _estimate_shard_usage(shards: Sequence[Shard], block_bytes: float, page_bytes: float) -> list[ShardUsage]:
    """Divide the bytes among `shards` by weight."""
    total_weight = sum(shard.weight for shard in shards)
    usages = []
    for shard in shards:
        path, weight = shard.path, shard.weight
        existing_path = next(filter(Path.exists, (path, *path.resolve().parents)))
        usages.append(
            ShardUsage(
                path=str(path),
                blocks=round(block_bytes * weight / total_weight),
                pages=round(page_bytes * weight / total_weight),
                free=shutil.disk_usage(existing_path).free,
            )
        )
    return usages
