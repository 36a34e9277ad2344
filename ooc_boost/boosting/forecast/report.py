"""The forecast of a run, as values and as text."""

from contextlib import ExitStack
from dataclasses import dataclass

from ooc_boost.boosting.forecast.disk_rates import DiskRates
from ooc_boost.boosting.forecast.predictor import CostPredictor
from ooc_boost.boosting.forecast.suggestions import Suggestion, iter_suggestions
from ooc_boost.boosting.memory_plan import MemoryPlan
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.runtime.units import format_rate, format_seconds

_MAX_FORMATTED_SECONDS = 120
_MAX_FORMATTED_MINUTES = 120


@dataclass(frozen=True)
class Forecast:
    """The predicted time of the rounds, which excludes ingest and binning."""

    rounds: int
    round_seconds: float  # of the rounds before `full_rounds`
    total_seconds: float  # with the first pass, which loads the pinned pages or draws the first sample
    disk_seconds: float  # of a round, like the next. The two overlap
    compute_seconds: float
    bound_by: str  # "disk" or "computing"
    bytes_per_second: float | None  # of the shards; None if the rounds do not wait for them
    is_read_limited: bool  # whether a read limit applies
    suggestions: list[Suggestion]


def create_forecast(data: TrainingData, plan: MemoryPlan, disks: DiskRates) -> Forecast:
    """Time a few rounds on a sample of `data`, and predict all of them. It calls no collective."""
    round_count = data.spec.params.rounds
    with ExitStack() as stack:
        predictor = CostPredictor(data, plan, disks, stack)
        cost = predictor.predict(data, plan)
        suggestions = list(iter_suggestions(predictor, data, plan, cost))
    return Forecast(
        rounds=round_count,
        round_seconds=cost.round_cost.seconds,
        total_seconds=cost.get_total_seconds(round_count),
        disk_seconds=cost.round_cost.disk_seconds,
        compute_seconds=cost.round_cost.compute_seconds,
        bound_by="disk" if cost.round_cost.is_disk_bound else "computing",
        bytes_per_second=cost.read_rate,
        is_read_limited=disks.is_limited,
        suggestions=suggestions,
    )


def format_duration(seconds: float) -> str:
    if seconds < _MAX_FORMATTED_SECONDS:
        return format_seconds(seconds)
    return f"{seconds / 60:.0f} min" if seconds < 60 * _MAX_FORMATTED_MINUTES else f"{seconds / 3600:,.1f} h"


def format_forecast(forecast: Forecast) -> list[str]:
    rounds = "1 round" if forecast.rounds == 1 else f"{forecast.rounds:,} rounds"
    lines = [
        f"Predicted: {format_duration(forecast.round_seconds)} a round, "
        f"and {format_duration(forecast.total_seconds)} for {rounds}."
    ]
    if forecast.disk_seconds:
        rate = f" at {format_rate(forecast.bytes_per_second)}" if forecast.bytes_per_second else ""
        origin = " (limited)" if forecast.bytes_per_second and forecast.is_read_limited else " (measured)"
        lines.append(
            f"It is bound by {'the disk' if forecast.bound_by == 'disk' else 'computing'}: "
            f"a round reads for {format_duration(forecast.disk_seconds)}{rate}{origin}, "
            f"and computes for {format_duration(forecast.compute_seconds)}."
        )
    return [*lines, *map(format_suggestion, forecast.suggestions)]


def format_suggestion(suggestion: Suggestion) -> str:
    condition = "" if suggestion.fits_machine else ", on a machine with that much memory"
    return (
        f"With `{suggestion.flags}`{condition}: {format_duration(suggestion.round_seconds)} a round, and "
        f"{format_duration(suggestion.total_seconds)} in all. "
        f"The trees {'change' if suggestion.changes_trees else 'stay the same'}."
    )
