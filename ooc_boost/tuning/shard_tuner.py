"""Choosing each shard's weight, reads in flight and ring depth from its measured throughput."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from ooc_boost.boosting.forecast.cost_model import TYPICAL_RESAMPLE_INTERVAL
from ooc_boost.boosting.forecast.report import format_duration
from ooc_boost.errors import InputError
from ooc_boost.pages.read_plan import plan_shard_reads
from ooc_boost.params.values import Shard
from ooc_boost.pipeline.devices import Volume, inspect_volume
from ooc_boost.pipeline.disk_probe import (
    LARGEST_READ,
    Probe,
    ReadLoad,
    combine_rates,
    measure_read_rates,
    measure_shard_rates,
)
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import MIB, Budget, format_size
from ooc_boost.runtime.units import format_rate

READ_SIZES = (LARGEST_READ // 16, LARGEST_READ // 4, LARGEST_READ)
READS_IN_FLIGHT = (1, 2, 4, 8)
PROBE_BYTES = 512 * MIB
TRIAL_SECONDS = 0.2
_MAX_DIRECTORIES = 64
_MIN_READ_LIMIT = 10**6
_CONCURRENT_TRIAL_FACTOR = 5  # The concurrent trial determines the weights, so it runs longer.
_NEAR_BEST_RATIO = 0.93
_CONTENTION_RATIO = 0.8  # of the sum of the individual rates
_USABLE_FRACTION = 0.95  # of the free space


@dataclass(frozen=True)
class Trial:
    read_size: int
    reads_in_flight: int
    bytes_per_second: float


@dataclass(frozen=True)
class DirectoryMeasurement:
    path: Path
    trials: list[Trial]
    reads_in_flight: int
    alone: float  # bytes per second, with the largest reads
    together: float | None  # while all directories are read; None if it is excluded from the layout
    read_limit: int | None
    direct_io: bool
    in_ram: bool
    free_bytes: int


@dataclass(frozen=True)
class TuningResult:
    directories: list[DirectoryMeasurement]
    shards: list[Shard]  # the layout
    bytes_per_second: float  # of a pass over it
    capacity: int  # the largest store that it holds, derived pages included
    remarks: list[str]


def tune_layout(
    shards: Sequence[Shard],
    context: ExecutionContext,
    probe_bytes: int,
    seconds: float,
    store_bytes: int | None,
) -> TuningResult:
    """Measure `shards` and choose a layout. Each trial lasts `seconds`.

    With `store_bytes`, the weights are limited so that each shard's part fits in its free space.
    """
    shards = [replace(shard, path=shard.path.resolve()) for shard in shards]
    volumes = _inspect_volumes(shards)
    # A RAM-backed directory consumes memory and is lost at a reboot, so it is used only if all are.
    used = [index for index, volume in enumerate(volumes) if not volume.in_ram] or list(range(len(volumes)))
    used_volumes = [volumes[index] for index in used]
    compute_fractions([1.0] * len(used), used_volumes, store_bytes)  # raises if the store cannot fit
    _require_buffers(len(used), context.budget)
    with (
        ExitStack() as stack,
        context.reporter.track_progress("Measuring", len(shards) + 1, "step") as advance,
    ):
        loads = []
        trials = []
        for shard, volume in zip(shards, volumes, strict=True):
            n_sharing = sum(other.file_system == volume.file_system for other in volumes)
            probe = stack.enter_context(
                closing(Probe.create(volume, probe_bytes, shard.read_limit, n_sharing))
            )
            trials.append(_run_trials(probe, seconds))
            loads.append(ReadLoad(probe, _choose_reads_in_flight(trials[-1])))
            advance(len(loads))
        rates = measure_read_rates(
            [loads[index] for index in used], LARGEST_READ, _CONCURRENT_TRIAL_FACTOR * seconds
        )
    together = dict(zip(used, rates, strict=True))
    measurements = [
        _summarize_trials(shard, load, shard_trials, together.get(index))
        for index, (shard, load, shard_trials) in enumerate(zip(shards, loads, trials, strict=True))
    ]
    fractions = compute_fractions(rates, used_volumes, store_bytes)
    layout = [
        _configure_shard(
            shards[index], loads[index].reads_in_flight, fraction, min(fractions), context.budget.n_threads
        )
        for index, fraction in zip(used, fractions, strict=True)
    ]
    speed = min(rate / fraction for rate, fraction in zip(rates, fractions, strict=True))
    messages = _collect_messages(measurements, volumes)
    if speed < 0.99 * sum(rates):
        messages.append(
            f"Free space sets the weights. With enough space, they would read {format_rate(sum(rates))}."
        )
    return TuningResult(measurements, layout, speed, _compute_capacity(fractions, used_volumes), messages)


def describe_round_reads(result: TuningResult, page_bytes: int, context: ExecutionContext) -> str:
    """Return how long the layout reads in a round, for pages that take `page_bytes` on disk.

    Pages are pinned compressed, so `--memory` holds at most its own size of them.
    """
    settings = context.settings
    pinned_bytes = (
        context.budget.free_bytes if settings.resources.memory and settings.resources.pin_pages else 0
    )
    if pinned_bytes >= page_bytes:
        return "The pages could all be pinned under this memory limit, and would then be read only once."
    pass_seconds = (page_bytes - pinned_bytes) / result.bytes_per_second
    interval = settings.params.resample_interval
    if interval == 1:
        interval = TYPICAL_RESAMPLE_INTERVAL
    return (
        f"A pass reads {'at least ' if pinned_bytes else ''}{format_size(page_bytes - pinned_bytes)} in "
        f"{format_duration(pass_seconds)}. A round makes one pass for each level. With a sample that is "
        f"reused for {interval} rounds, it reads for {format_duration(pass_seconds / interval)}."
    )


def measure_combined_rate(shards: Sequence[Shard], budget: Budget) -> float:
    """Return the bytes per second of a pass over `shards`, measured by one short trial."""
    _inspect_volumes(shards)
    return combine_rates(shards, measure_shard_rates(shards, budget))


def _require_buffers(n_directories: int, budget: Budget) -> None:
    """Require read buffers for the maximum reads in flight per directory, plus one set for writing."""
    budget.require((n_directories + 1) * max(READS_IN_FLIGHT) * LARGEST_READ, "measure these directories")


def _inspect_volumes(shards: Sequence[Shard]) -> list[Volume]:
    if not 0 < len(shards) <= _MAX_DIRECTORIES:
        raise InputError(f"Name from 1 to {_MAX_DIRECTORIES} directories to measure.")
    path, count = Counter(shard.path for shard in shards).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} is named twice. Name each directory once.")
    if any(shard.read_limit and shard.read_limit < _MIN_READ_LIMIT for shard in shards):
        raise InputError("A read limit under 1MB is too slow to measure under. Did you leave out its unit?")
    return [inspect_volume(shard.path) for shard in shards]


def _run_trials(probe: Probe, seconds: float) -> list[Trial]:
    return [
        Trial(size, in_flight, measure_read_rates([ReadLoad(probe, in_flight)], size, seconds)[0])
        for size, in_flight in itertools.product(READ_SIZES, READS_IN_FLIGHT)
    ]


def _choose_reads_in_flight(trials: Sequence[Trial]) -> int:
    """Return the fewest reads in flight that nearly reach the best rate.

    The rate is averaged over the read sizes typical of compressed and uncompressed feature groups.
    """
    rates = {
        in_flight: statistics.harmonic_mean(
            trial.bytes_per_second
            for trial in trials
            if trial.reads_in_flight == in_flight and trial.read_size > READ_SIZES[0]
        )
        for in_flight in READS_IN_FLIGHT
    }
    return next(
        in_flight for in_flight, rate in rates.items() if rate >= _NEAR_BEST_RATIO * max(rates.values())
    )


def _summarize_trials(
    shard: Shard, load: ReadLoad, trials: list[Trial], together: float | None
) -> DirectoryMeasurement:
    rates = {(trial.read_size, trial.reads_in_flight): trial.bytes_per_second for trial in trials}
    return DirectoryMeasurement(
        path=shard.path,
        trials=trials,
        reads_in_flight=load.reads_in_flight,
        alone=rates[LARGEST_READ, load.reads_in_flight],
        together=together,
        read_limit=shard.read_limit,
        direct_io=load.probe.is_direct,
        in_ram=load.probe.volume.in_ram,
        free_bytes=load.probe.volume.free_bytes,
    )


def compute_fractions(
    rates: Sequence[float], volumes: Sequence[Volume], store_bytes: int | None
) -> list[float]:
    """Return each directory's fraction of the store: proportional to `rates`, but capped by free space."""
    max_fractions = {
        volume.file_system: volume.free_bytes * _USABLE_FRACTION / (store_bytes or 1) for volume in volumes
    }
    if sum(max_fractions.values()) < 1:
        usable_bytes = sum(max_fractions.values()) * (store_bytes or 1)
        raise InputError(
            f"These directories have space for {format_size(usable_bytes)}, "
            "which is less than --store-size. Free some space, or add a directory."
        )
    system_rates = _sum_by_file_system(rates, volumes)
    assigned: dict[int, float] = {}
    for system in sorted(system_rates, key=lambda system: max_fractions[system] / system_rates[system]):
        unassigned_rate = sum(rate for other, rate in system_rates.items() if other not in assigned)
        assigned[system] = min(
            max_fractions[system], (1 - sum(assigned.values())) * system_rates[system] / unassigned_rate
        )
    return [
        assigned[volume.file_system] * rate / system_rates[volume.file_system]
        for rate, volume in zip(rates, volumes, strict=True)
    ]


def _sum_by_file_system(amounts: Sequence[float], volumes: Sequence[Volume]) -> dict[int, float]:
    totals = {volume.file_system: 0.0 for volume in volumes}
    for amount, volume in zip(amounts, volumes, strict=True):
        totals[volume.file_system] += amount
    return totals


def _compute_capacity(fractions: Sequence[float], volumes: Sequence[Volume]) -> int:
    totals = _sum_by_file_system(fractions, volumes)
    return int(min(volume.free_bytes / totals[volume.file_system] for volume in volumes))


def _configure_shard(
    shard: Shard, reads_in_flight: int, fraction: float, min_fraction: float, n_threads: int
) -> Shard:
    shard = Shard(shard.path, round(fraction / min_fraction, 2), reads_in_flight, None, shard.read_limit)
    return replace(
        shard, ring_depth=plan_shard_reads(shard, math.ceil(n_threads * fraction), decodes=True).depth
    )


def _collect_messages(measurements: Sequence[DirectoryMeasurement], volumes: Sequence[Volume]) -> list[str]:
    messages = []
    for index, (measurement, volume) in enumerate(zip(measurements, volumes, strict=True)):
        if volume.directory != measurement.path:
            messages.append(f"{measurement.path} does not exist yet, so {volume.directory} was measured.")
        if measurement.in_ram:
            consequence = ", so the layout leaves it out" if measurement.together is None else ""
            messages.append(
                f"{measurement.path} is in RAM: it takes memory and is lost at a reboot{consequence}."
            )
        elif not measurement.direct_io:
            messages.append(f"{measurement.path} refuses direct I/O, so a cache may inflate its figures.")
        first_on_device = next(
            other for other in range(index + 1) if volumes[other].is_on_same_device(volume)
        )
        if first_on_device < index:
            effect = (
                "Their read limits simulate separate disks"
                if measurement.read_limit
                else "They share its speed"
            )
            messages.append(
                f"{measurement.path} is on the same device as {measurements[first_on_device].path}. {effect}."
            )
    used = [measurement for measurement in measurements if measurement.together is not None]
    together = sum(measurement.together or 0 for measurement in used)
    alone = sum(measurement.alone for measurement in used)
    if len(used) > 1 and together < _CONTENTION_RATIO * alone:
        messages.append(
            f"Together they read {format_rate(together)}, not the {format_rate(alone)} of their rates alone: "
            "they share a device, a controller or a network link."
        )
    return messages
