"""The results of `tune-shards`, `reshard` and `bench-codecs`, as text."""

import itertools
from collections.abc import Sequence

from ooc_boost.cli.tables import format_table
from ooc_boost.ingestion.resharding import ReshardResult
from ooc_boost.params.groups import MAX_BLOCK_ROWS
from ooc_boost.runtime.memory import format_size
from ooc_boost.runtime.units import format_rate, format_seconds
from ooc_boost.tuning.codec_benchmark import CodecPrediction, CodecReport
from ooc_boost.tuning.shard_tuner import READS_IN_FLIGHT, DirectoryMeasurement, TuningResult

_MAX_COLUMNS_SHOWN = 8


def _format_megabytes(rate: float | None) -> str:
    return "-" if rate is None else f"{rate / 1e6:,.0f}"


def _format_trials(measurement: DirectoryMeasurement) -> str:
    rows = [
        [format_size(size), *(_format_megabytes(trial.bytes_per_second) for trial in trials)]
        for size, trials in itertools.groupby(measurement.trials, lambda trial: trial.read_size)
    ]
    limit = f" (limited to {format_rate(measurement.read_limit)})" if measurement.read_limit else ""
    header = ["read size", *(f"{count} in flight" for count in READS_IN_FLIGHT)]
    return f"{measurement.path}, alone, in MB/s{limit}:\n{format_table([header, *rows])}"


def format_tuning(tuning: TuningResult) -> str:
    measured = {measurement.path: measurement for measurement in tuning.directories}
    rows = [["shard", "alone MB/s", "together", "free", "weight", "in flight", "ring depth"]]
    for shard in tuning.shards:
        measurement = measured[shard.path]
        rates = map(_format_megabytes, (measurement.alone, measurement.together))
        chosen = f"{shard.weight:g}", str(shard.reads_in_flight), str(shard.ring_depth)
        rows.append([str(shard.path), *rates, format_size(measurement.free_bytes), *chosen])
    limited = ", under its read limits," if any(shard.read_limit for shard in tuning.shards) else ""
    summary = (
        f"This layout{limited} reads {format_rate(tuning.bytes_per_second)}, "
        f"and has room for {format_size(tuning.capacity)} of blocks and pages."
    )
    return "\n\n".join(
        [*map(_format_trials, tuning.directories), format_table(rows), "\n".join([*tuning.remarks, summary])]
    )


def format_reshard_result(result: ReshardResult) -> str:
    rows = [
        [str(shard.path), f"{shard.weight:g}", f"{shard.n_blocks:,}", format_size(shard.n_bytes)]
        for shard in result.shards
    ]
    work = f"Moved {result.n_moved:,} of {result.n_blocks:,} blocks, and wrote {result.n_written:,}."
    size = format_size(sum(shard.n_bytes for shard in result.shards))
    return (
        f"{format_table([['shard', 'weight', 'blocks', 'size'], *rows])}\n"
        f"{work if result.n_written else 'No block had to move.'} "
        f"The blocks take {size} under {result.codec}, and took {format_size(result.bytes_before)}."
    )


def _format_predictions(predictions: Sequence[CodecPrediction]) -> str:
    header = [
        "codec",
        "rows",
        "ratio",
        "bytes/row",
        "size",
        "compress MB/s",
        "decompress",
        "disk",
        "cores",
        "pass",
    ]
    rows = [
        [
            prediction.codec,
            f"{prediction.block_rows:,}",
            f"{prediction.ratio:.2f}",
            f"{prediction.bytes_per_row:.2f}",
            format_size(prediction.stored_bytes),
            *map(
                _format_megabytes,
                (prediction.compress_bytes_per_second, prediction.decompress_bytes_per_second),
            ),
            *map(format_seconds, (prediction.disk_seconds, prediction.cpu_seconds, prediction.pass_seconds)),
        ]
        for prediction in predictions
    ]
    return format_table([header, *rows])


def _format_rounds(predictions: Sequence[CodecPrediction]) -> str:
    rows = [
        [entry.codec, format_size(entry.read_bytes_per_round or 0), format_seconds(entry.round_seconds or 0)]
        for entry in predictions
    ]
    return format_table([["codec", "read", "round"], *rows])


def format_codec_report(report: CodecReport) -> str:
    columns = [
        [column.name, f"{column.in_pages:.2f}", f"{column.in_blocks:.2f}"]
        for column in report.columns[:_MAX_COLUMNS_SHOWN]
    ]
    speed = format_rate(report.disk.bytes_per_second)
    return "\n\n".join(
        [
            f"From {report.sampled_rows:,} of {report.rows:,} rows. Sizes and times are predicted for all,\n"
            f"on {report.threads} threads and a disk of {speed} ({report.disk.origin}).\n"
            "Speeds are of one core. A pass takes about the longer of disk and cores.",
            f"Blocks, which are read to derive pages:\n{_format_predictions(report.blocks)}",
            f"Binned pages, with none pinned:\n{_format_predictions(report.pages)}",
            f"A round, with the given --memory and sampling:\n{_format_rounds(report.pages)}",
            f"The costliest columns under {report.codec}, in bytes per row:\n"
            + format_table([["column", "pages", "blocks"], *columns]),
            _format_recommendation(report),
        ]
    )


def _format_recommendation(report: CodecReport) -> str:
    chosen = next(prediction for prediction in report.pages if prediction.codec == report.codec)
    slowest = max(report.pages, key=lambda prediction: prediction.round_seconds or 0)
    seconds, slowest_seconds = chosen.round_seconds or 0, slowest.round_seconds or 0
    block_rows = f" --block-rows {report.block_rows}" if report.block_rows < MAX_BLOCK_ROWS else ""
    contrast = (
        f"against {format_seconds(slowest_seconds)} under {slowest.codec}"
        if slowest_seconds > 1.05 * seconds
        else "as under the others, and it reaches the first tree soonest"
    )
    return (
        f"Recommended: --codec {report.codec}{block_rows}\n"
        f"A round then takes {format_seconds(seconds)}, {contrast}."
    )
