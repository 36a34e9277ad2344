"""The forecast at the start of a run that will be bound by the disk."""

from contextlib import suppress
from dataclasses import replace

import msgspec

from ooc_boost.boosting.forecast.disk_rates import DiskRates
from ooc_boost.boosting.forecast.report import Forecast, create_forecast, format_forecast
from ooc_boost.boosting.forecast.traffic import estimate_traffic
from ooc_boost.boosting.forecast.variants import has_row_sample
from ooc_boost.boosting.memory_plan import MemoryPlan
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.errors import OocBoostError
from ooc_boost.params.tree_limits import estimate_level_count

MIN_DISK_SECONDS = 30.0  # of the whole run. A shorter one does not justify the seconds that a forecast takes.
_MIN_DISK_RATE = 20e6  # A run that would not reach MIN_DISK_SECONDS at this rate measures no disk.


def report_forecast(data: TrainingData, plan: MemoryPlan, round_count: int) -> Forecast | None:
    """Return the forecast for `round_count` rounds if they read for long, and print it if the disk limits.

    This is a collective, in which the rank that reads for longest makes the forecast. A failure to measure
    never fails the run.
    """
    communicator = data.context.communicator
    data = replace(data, spec=data.spec.with_params(rounds=round_count))
    disks = DiskRates.from_training_data(data)
    disk_seconds = 0.0
    with suppress(OocBoostError):
        disk_seconds = _estimate_disk_seconds(data, plan, disks)
    milliseconds = communicator.allgather_int(round(1000 * disk_seconds))
    if max(milliseconds) <= 1000 * MIN_DISK_SECONDS:
        return None
    slowest_rank = milliseconds.index(max(milliseconds))
    forecast = None
    if communicator.rank == slowest_rank:
        with suppress(OocBoostError):
            forecast = create_forecast(data, plan, disks)
    encoded = communicator.broadcast(msgspec.json.encode(forecast), slowest_rank)
    forecast = msgspec.json.decode(encoded, type=Forecast | None)
    if forecast is not None and forecast.bound_by == "disk":
        lines = format_forecast(forecast)
        if communicator.size > 1:
            lines.append(
                f"These figures are for rank {slowest_rank}, which reads for longest, without exchanges."
            )
        for line in lines:
            data.context.reporter.log_info(line)
    return forecast


def _estimate_disk_seconds(data: TrainingData, plan: MemoryPlan, disks: DiskRates) -> float:
    """Return about how long all rounds read. A disk is measured only if that could be long."""
    traffic = estimate_traffic(data, plan)
    params = data.spec.params
    full_round_count = min(params.full_rounds, params.rounds) if has_row_sample(params) else 0
    pass_count = (params.rounds - full_round_count) * data.builder.passes_per_round
    pass_count += full_round_count * estimate_level_count(params, data.spec.row_count)
    read_bytes = pass_count * traffic.read_bytes
    scratch_bytes = 0 if traffic.is_scratch_cached else pass_count * traffic.scratch_bytes
    min_bytes = MIN_DISK_SECONDS * _MIN_DISK_RATE
    seconds = read_bytes / disks.get_shard_rate(is_cached=traffic.is_cached or read_bytes <= min_bytes)
    return seconds + (scratch_bytes / disks.scratch_rate if scratch_bytes > min_bytes else 0)
