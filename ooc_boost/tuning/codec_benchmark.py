"""Extrapolating codec trials on a sample to the whole data set, and recommending a codec."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from ooc_boost.binning.feature_stats import compute_feature_stats
from ooc_boost.boosting.booster import init_booster
from ooc_boost.boosting.forecast.block_sample import BlockSample
from ooc_boost.boosting.forecast.cost_model import estimate_overlapped_seconds
from ooc_boost.boosting.forecast.disk_rates import DiskRates
from ooc_boost.boosting.forecast.predictor import CostPredictor
from ooc_boost.boosting.memory_plan import plan_memory, reserve_memory
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.training_data import build_training_data
from ooc_boost.pages.binned import deserialize_bin_mapper
from ooc_boost.params.values import Codec, Shard
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import MIB
from ooc_boost.tuning.codec_trials import CodecCost, measure_block_costs, measure_page_cost
from ooc_boost.tuning.column_costs import ColumnCost, measure_column_costs
from ooc_boost.tuning.sample_store import copy_blocks

CODECS = ("none", "lz4", "lz4:4", "zstd:-1", "zstd:1", "zstd:3", "zstd:7")
BLOCK_ROWS = (1 << 12, 1 << 14, 1 << 16)
_TRIAL_BYTES_PER_THREAD = 48 * MIB
_TIMED_ROUNDS = 3
_BLOCK_PASSES = 2  # to derive pages: one for the cuts, and one to bin
_TIE_RATIO = 1.03  # times within this ratio count as equal
_SMALLER_BLOCK_TIME_RATIO = 0.8  # of the time with the largest blocks, that smaller blocks must beat


@dataclass(frozen=True)
class DiskSpeed:
    bytes_per_second: float
    origin: str  # "given", "measured" or "limited"


@dataclass(frozen=True)
class TargetRun:
    """The training run on the whole data set, for which times are predicted."""

    n_rows: int
    n_threads: int
    disk: DiskSpeed
    pins_pages: bool = False  # whether the memory limit holds pages, compressed if more then fit


@dataclass(frozen=True)
class CodecPrediction:
    """Blocks or pages under one codec, scaled to all the rows. Rates are of raw bytes, on one core."""

    what: str  # "blocks" or "pages"
    codec: str
    block_rows: int
    ratio: float
    bytes_per_row: float
    stored_bytes: int
    compress_bytes_per_second: float | None
    decompress_bytes_per_second: float | None
    compress_seconds: float  # once, on all threads
    disk_seconds: float  # of a pass, like the next two
    cpu_seconds: float  # on all threads
    pass_seconds: float  # with no page pinned
    # Only for pages: a round of the target run, with its pinned pages and its sampling.
    read_bytes_per_round: int | None = None
    round_seconds: float | None = None


@dataclass(frozen=True)
class CodecReport:
    rows: int
    sampled_rows: int
    threads: int
    disk: DiskSpeed
    pages: list[CodecPrediction]
    blocks: list[CodecPrediction]
    columns: list[ColumnCost]  # under the recommended codec
    codec: str  # the recommendation
    block_rows: int


def predict_cost(
    kind: str, codec: Codec, block_rows: int, cost: CodecCost, run: TargetRun
) -> CodecPrediction:
    """Scale the sample's `cost` to `run`. `kind` is "blocks" or "pages"."""
    scale = run.n_rows / cost.n_rows
    disk_seconds = cost.stored_bytes * scale / run.disk.bytes_per_second
    cpu_seconds = (cost.decompress_seconds + cost.processing_seconds) * scale / run.n_threads
    compress_rate, decompress_rate = (
        cost.raw_bytes / seconds if seconds else None
        for seconds in (cost.compress_seconds, cost.decompress_seconds)
    )
    return CodecPrediction(
        what=kind,
        codec=str(codec),
        block_rows=block_rows,
        ratio=cost.raw_bytes / cost.stored_bytes if cost.stored_bytes else 1.0,
        bytes_per_row=cost.stored_bytes / cost.n_rows,
        stored_bytes=round(cost.stored_bytes * scale),
        compress_bytes_per_second=compress_rate,
        decompress_bytes_per_second=decompress_rate,
        compress_seconds=cost.compress_seconds * scale / run.n_threads,
        disk_seconds=disk_seconds,
        cpu_seconds=cpu_seconds,
        pass_seconds=estimate_overlapped_seconds(disk_seconds, cpu_seconds),
    )


def recommend_codec(pages: Sequence[CodecPrediction], blocks: Sequence[CodecPrediction]) -> CodecPrediction:
    """Return the entry of `blocks` with the shortest time to the first tree.

    Only codecs whose round, or else whose pass over `pages`, is within `_TIE_RATIO` of the fastest are
    candidates.
    """
    by_codec = {prediction.codec: prediction for prediction in pages}
    seconds = {prediction.codec: prediction.round_seconds or prediction.pass_seconds for prediction in pages}

    def estimate_startup_seconds(prediction: CodecPrediction) -> float:
        write_seconds = (
            max(part.compress_seconds, part.disk_seconds) for part in (prediction, by_codec[prediction.codec])
        )
        return sum(write_seconds) + _BLOCK_PASSES * prediction.pass_seconds

    # The block size affects the trees, so the largest is preferred unless another is clearly faster.
    largest = max(prediction.block_rows for prediction in blocks)
    candidates = [entry for entry in blocks if seconds[entry.codec] <= _TIE_RATIO * min(seconds.values())]
    return min(
        candidates,
        key=lambda prediction: (
            estimate_startup_seconds(prediction)
            * (_SMALLER_BLOCK_TIME_RATIO if prediction.block_rows == largest else 1)
        ),
    )


def benchmark_codecs(
    spec: TrainingSpec,
    run: TargetRun,
    codecs: Sequence[Codec],
    block_sizes: Sequence[int],
    context: ExecutionContext,
    advance: Callable[[int], None],
) -> CodecReport:
    """Try `codecs` and `block_sizes` on the uncompressed sample that `spec` trains on.

    `advance` receives the number of finished block sizes.
    """
    sample = spec.store
    blocks: list[CodecPrediction] = []
    context.budget.require(_TRIAL_BYTES_PER_THREAD, "try codecs")
    workers = context.workers.limit_threads(context.budget.free_bytes // _TRIAL_BYTES_PER_THREAD)
    for n_done, block_rows in enumerate(block_sizes, start=1):
        store_path = spec.scratch / f"blocks-{block_rows}"
        with copy_blocks(sample, range(sample.n_blocks), block_rows, store_path, context.budget) as store:
            costs = measure_block_costs(store, codecs, workers)
        shutil.rmtree(store_path)
        blocks += [
            predict_cost("blocks", codec, block_rows, cost, run)
            for codec, cost in zip(codecs, costs, strict=True)
        ]
        advance(n_done)
    spec = replace(spec, scale=run.n_rows / sample.n_rows)
    compute_seconds = _measure_pass_seconds(spec.with_params(resample_interval=1), context)
    context.budget.release()
    round_costs = _predict_rounds(spec, run, codecs, context)
    with build_training_data(spec, reserve_memory(spec, context)) as data:
        assert data.builder.page_reader is not None
        raw = data.builder.page_reader.pages
        bins = deserialize_bin_mapper(raw.metadata)
        page_rows = int(np.diff(data.builder.page_row_offsets).max())
        pages = []
        for codec, (read_bytes, round_seconds) in zip(codecs, round_costs, strict=True):
            cost = measure_page_cost(raw.files, sample.n_rows, bins.layout, codec, spec.scratch, workers)
            cost = replace(cost, processing_seconds=cost.processing_seconds + compute_seconds)
            prediction = predict_cost("pages", codec, page_rows, cost, run)
            pages.append(replace(prediction, read_bytes_per_round=read_bytes, round_seconds=round_seconds))
        best = recommend_codec(pages, blocks)
        chosen = next(codec for codec in codecs if str(codec) == best.codec)
        columns = measure_column_costs(
            sample, compute_feature_stats(sample, workers, context.budget), bins, raw.files, chosen
        )
    return CodecReport(
        run.n_rows,
        sample.n_rows,
        run.n_threads,
        run.disk,
        pages,
        blocks,
        columns,
        best.codec,
        best.block_rows,
    )


def _predict_rounds(
    spec: TrainingSpec, run: TargetRun, codecs: Sequence[Codec], context: ExecutionContext
) -> list[tuple[int, float]]:
    """Return the bytes read and the seconds of a round of `run` under each codec, as `plan` would."""
    resources = replace(context.settings.resources, pin_pages=run.pins_pages)
    context = reserve_memory(spec, replace(context, settings=replace(context.settings, resources=resources)))
    disks = DiskRates(
        [Shard(spec.scratch, read_limit=round(run.disk.bytes_per_second))], [None], spec.scratch, context
    )
    results = []
    with build_training_data(spec, context) as raw_data, ExitStack() as stack:
        predictor = CostPredictor(raw_data, plan_memory(raw_data), disks, stack)
        for codec in codecs:
            store = BlockSample(spec.store, range(spec.store.n_blocks), str(codec))
            with build_training_data(replace(spec, store=store), context) as data:
                cost = predictor.predict(data, plan_memory(data))
            results.append((round(cost.read_bytes), cost.round_cost.seconds))
    return results


def _measure_pass_seconds(spec: TrainingSpec, context: ExecutionContext) -> float:
    """Return the CPU seconds of a training pass. The fastest round is used, to exclude kernel loading."""
    pass_seconds = []
    with (
        build_training_data(spec, reserve_memory(spec, context)) as data,
        init_booster(data, plan_memory(data), []) as booster,
    ):
        assert data.builder.page_reader is not None
        loader = data.builder.page_reader.loader
        assert loader is not None
        for round_index in range(_TIMED_ROUNDS):
            start_seconds = loader.compute_seconds
            start_scans = loader.n_scans
            booster.grow_round(round_index)
            pass_seconds.append(
                (loader.compute_seconds - start_seconds) / (loader.n_scans - start_scans or 1)
            )
    return min(pass_seconds)
