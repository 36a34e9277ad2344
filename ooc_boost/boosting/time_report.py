"""The timing report of a run: its bottleneck, and the change that would help most."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ooc_boost.boosting.forecast.cost_model import choose_resample_interval, get_fixed_resample_interval
from ooc_boost.boosting.forecast.report import format_suggestion
from ooc_boost.boosting.forecast.suggestions import Suggestion, format_flags, get_sampling_settings
from ooc_boost.boosting.forecast.variants import has_row_sample
from ooc_boost.boosting.trainer import TrainingResult
from ooc_boost.params import Settings
from ooc_boost.pipeline.page_file import ShardStats
from ooc_boost.runtime.memory import count_usable_cores, format_size
from ooc_boost.runtime.messages import is_command_line, rewrite_flags
from ooc_boost.runtime.units import format_rate, format_seconds

_TYPICAL_SUBSAMPLE = 0.25  # suggested if no forecast has sized a sample
_MIN_NOTABLE_FRACTION = 0.2  # of the time; a smaller fraction gets no advice
_MIN_NOTABLE_SECONDS = 1.0


@dataclass
class AdvisedResult(TrainingResult):
    """The result of a run, with what the advice needs: the suggestions are those of its forecast, if any."""

    passes_per_round: float = 1.0
    suggestions: list[Suggestion] = field(default_factory=list)


def build_time_report(result: TrainingResult, settings: Settings) -> dict[str, Any]:
    """Return the timings as JSON values. `bound_by` is disk, decoding, row state or computing."""
    result = AdvisedResult(**vars(result))
    seconds = result.seconds
    compiling = min(result.compile_seconds, result.seconds)
    result = replace(result, seconds=seconds - compiling)  # Compiling happens once, so it gets no advice.
    waiting = min(result.seconds, sum(shard.ring_empty for shard in result.shards) / result.thread_count)
    bound_by, advice = _find_bottleneck(result, settings, waiting)
    return {
        "seconds": seconds,
        "compiling": compiling,
        "computing": result.seconds - waiting,
        "waiting": waiting,
        "threads": result.thread_count,
        "spilled_bytes": result.spilled_bytes,
        "shards": [
            {
                "path": str(shard.directory),
                "bytes_read": shard.bytes_read,
                "bytes_per_second": _get_read_rate(shard),
                "read_limit": shard.read_limit,
                "direct_io": shard.direct_io,
                "streamed_bytes": shard.streamed_bytes,
                "reading": shard.busy,
                "decoding": shard.decoding,
                "ring_empty": shard.ring_empty / result.thread_count,
                "ring_full": shard.ring_full / shard.n_readers,
            }
            for shard in result.shards
        ],
        "bound_by": bound_by,
        "advice": advice if is_command_line.get() else rewrite_flags(advice),
    }


def format_time_report(result: TrainingResult, settings: Settings) -> list[str]:
    """Return the time of the rounds. Shards are listed only if I/O mattered, and advice if time did."""
    if result.seconds == 0:
        return []
    report = build_time_report(result, settings)
    total, computing, waiting = (format_seconds(report[key]) for key in ("seconds", "computing", "waiting"))
    threads = "1 thread" if result.thread_count == 1 else f"{result.thread_count} threads"
    compiling = f"{format_seconds(report['compiling'])} preparing kernels, " if result.compile_seconds else ""
    running_seconds = report["computing"] + report["waiting"]
    is_slow_wait = report["waiting"] > _MIN_NOTABLE_FRACTION * max(running_seconds, _MIN_NOTABLE_SECONDS)
    if report["bound_by"] == "computing" and not is_slow_wait:
        summary = f"The rounds took {total} on {threads}."
        if report["compiling"] > _MIN_NOTABLE_FRACTION * max(report["seconds"], _MIN_NOTABLE_SECONDS):
            summary = f"The rounds took {total}: {compiling}{computing} computing on {threads}."
        return [summary, report["advice"]] if running_seconds >= _MIN_NOTABLE_SECONDS else [summary]
    return [
        f"The rounds took {total}: {compiling}{computing} computing on {threads}, "
        f"and {waiting} waiting for pages.",
        *map(_format_shard, report["shards"]),
        report["advice"],
    ]


def _get_read_rate(shard: ShardStats) -> float:
    return shard.bytes_read / shard.busy if shard.busy else 0.0


def _format_shard(shard: dict[str, Any]) -> str:
    if shard["read_limit"]:
        suffix = f" (limited to {format_rate(shard['read_limit'])})"
    else:
        suffix = "" if shard["direct_io"] else " (through the page cache)"
    decoding, empty, full = (format_seconds(shard[key]) for key in ("decoding", "ring_empty", "ring_full"))
    return (
        f"  {shard['path']}: read {format_size(shard['bytes_read'])} "
        f"at {format_rate(shard['bytes_per_second'])}{suffix}; "
        f"decompressing {decoding}; ring empty {empty}, full {full}."
    )


def _find_bottleneck(result: AdvisedResult, settings: Settings, waiting: float) -> tuple[str, str]:
    """Return the bottleneck and the advice. `waiting` is the mean seconds that a thread waited for pages."""
    streamed_bytes = sum(shard.streamed_bytes for shard in result.shards)
    pinning_hint = (
        f"{format_size(streamed_bytes + result.spilled_bytes)} more `--memory`"
        if settings.resources.pin_pages
        else "`--pin-pages`"
    )
    if streamed_bytes and waiting > _MIN_NOTABLE_FRACTION * result.seconds:
        slowest = max(result.shards, key=lambda shard: shard.ring_empty)
        waited = f"for {waiting / result.seconds:.0%} of its time, most of all for {slowest.directory}."
        if slowest.decoding > slowest.reading:
            return "decoding", (
                f"The run waited on decompression {waited} A lighter codec would help most "
                f"(`ooc-boost bench-codecs` says which), or {pinning_hint} to decompress each page once."
            )
        if slowest.is_cached:
            return "computing", (
                f"The run copied pages from the page cache for {waiting / result.seconds:.0%} of its time. "
                f"Keeping them with {pinning_hint} would help most."
            )
        advice = _suggest_for_disk(result, settings, pinning_hint, result.seconds - waiting)
        return "disk", f"The run waited on the disk {waited} {advice}"
    if result.spilled_bytes:
        return "row state", (
            f"{format_size(result.spilled_bytes)} of row state went through a scratch file. "
            "That much more `--memory` would help most."
        )
    if waiting > _MIN_NOTABLE_FRACTION * result.seconds >= _MIN_NOTABLE_FRACTION * _MIN_NOTABLE_SECONDS:
        return "computing", "All pages stay in memory, so only the first pass waited for the disk."
    return "computing", _suggest_for_compute(result, settings, pinning_hint if streamed_bytes else None)


def _suggest_for_disk(
    result: AdvisedResult, settings: Settings, pinning_hint: str, compute_seconds: float
) -> str:
    """Repeat the suggestions of the run's forecast, or derive some from its timings."""
    sentences = list(map(format_suggestion, result.suggestions))
    if not sentences:
        sentences.append(f"For the same trees, add a shard on another disk, or {pinning_hint}.")
        if flags := _format_sampling_flags(result, settings, compute_seconds):
            sentences.insert(0, f"With `{flags}` it would read less, and the trees would change.")
    if (speedup := _estimate_reweighting_speedup(result.shards)) > 1 + _MIN_NOTABLE_FRACTION:
        sentences.append(
            f"Weights from `ooc-boost tune-shards` would read about {speedup:.1f} times as fast."
        )
    return " ".join(sentences)


def _format_sampling_flags(result: AdvisedResult, settings: Settings, compute_seconds: float) -> str | None:
    """Return the flags of a reused sample that would not wait for the disk, or None if the run had them."""
    params = settings.params
    subsample = params.subsample
    if not has_row_sample(params):
        subsample = _TYPICAL_SUBSAMPLE
        compute_seconds *= subsample
    # Both are summed over the rounds: the time of one pass in each, and that of computing.
    pass_seconds = max(shard.busy for shard in result.shards) / result.passes_per_round
    interval = get_fixed_resample_interval(params, len(result.models)) or choose_resample_interval(
        pass_seconds, compute_seconds
    )
    if has_row_sample(params) and interval <= params.resample_interval:
        return None
    return format_flags(get_sampling_settings(params.tree_method, subsample, interval))


def _estimate_reweighting_speedup(shards: Sequence[ShardStats]) -> float:
    """Return the speedup of reading if the shard weights made all shards finish together."""
    total = sum(shard.bytes_read for shard in shards)
    return max(shard.busy for shard in shards) * sum(map(_get_read_rate, shards)) / total if total else 1.0


def _suggest_for_compute(result: TrainingResult, settings: Settings, pinning_hint: str | None) -> str:
    if result.seconds < _MIN_NOTABLE_SECONDS:
        return "The run was too short for any change to matter."
    if result.thread_count < (cores := count_usable_cores()):
        is_chosen = result.thread_count == settings.resources.threads
        change = f"`--threads {cores}`" if is_chosen else "More `--memory`, to make room for more threads,"
        return f"The run computed on {result.thread_count} of {cores} cores. {change} would help most."
    decoding = sum(shard.decoding for shard in result.shards) / result.thread_count
    if pinning_hint and decoding > 2 * _MIN_NOTABLE_FRACTION * result.seconds:
        return (
            f"Decompression took much of the cores' time. Keeping pages with {pinning_hint} would help most."
        )
    if has_row_sample(settings.params):
        return "The run was bound by computing. More cores would help most."
    flags = format_flags(get_sampling_settings(settings.params.tree_method, _TYPICAL_SUBSAMPLE, 1))
    return f"The run was bound by computing. More cores would help most, or `{flags}`."
