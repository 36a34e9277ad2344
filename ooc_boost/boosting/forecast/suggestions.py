"""Searching for settings that shorten a run: more memory for the same trees, or a reused sample."""

import shlex
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ooc_boost.boosting.forecast.cost_model import (
    TYPICAL_RESAMPLE_INTERVAL,
    choose_resample_interval,
    get_fixed_resample_interval,
)
from ooc_boost.boosting.forecast.predictor import CostPredictor, RunCost
from ooc_boost.boosting.forecast.traffic import estimate_traffic
from ooc_boost.boosting.forecast.variants import create_variant, has_row_sample
from ooc_boost.boosting.memory_plan import MemoryPlan, plan_memory
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.errors import MemoryLimitError
from ooc_boost.runtime.memory import MIB, allocate_memory, get_available_memory

_MIN_SPEEDUP = 1.2
_SUBSAMPLES = tuple(percent / 100 for percent in (*range(90, 5, -5), *range(9, 0, -1)))  # descending
_MEMORY_STEP = 16 * MIB
_MEMORY_HEADROOM = 1.03  # for estimates from a sample, and for the process's size on another run


@dataclass(frozen=True)
class Suggestion:
    """Settings that would shorten a run, and its predicted time with them."""

    settings: dict[str, Any]  # keyword arguments of `train`
    flags: str  # the same for the command line
    changes_trees: bool
    fits_machine: bool  # False if it needs more memory than is available
    round_seconds: float
    total_seconds: float


def format_flags(settings: Mapping[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def get_sampling_settings(tree_method: str, subsample: float, interval: int) -> dict[str, Any]:
    """Return the settings that make a run with `tree_method` train on a gradient-based sample."""
    return {
        **({} if tree_method == "hist" else {"tree_method": "hist"}),
        "sampling_method": "gradient_based",
        "subsample": subsample,
        **({"resample_interval": interval} if interval > 1 else {}),
    }


def iter_suggestions(
    predictor: CostPredictor, data: TrainingData, plan: MemoryPlan, cost: RunCost
) -> Iterator[Suggestion]:
    """Yield the changes that are clearly faster than `cost`, which is that of `data` under `plan`."""
    round_count = data.spec.params.rounds
    candidates = [_find_sampling(predictor, data)] if cost.round_cost.is_disk_bound else []
    for candidate in filter(None, [*candidates, _find_memory(predictor, data, plan)]):
        settings, new_cost, fits_machine = candidate
        total_seconds = new_cost.get_total_seconds(round_count)
        if total_seconds * _MIN_SPEEDUP < cost.get_total_seconds(round_count):
            yield Suggestion(
                settings=settings,
                flags=format_flags(settings),
                changes_trees="subsample" in settings,
                fits_machine=fits_machine,
                round_seconds=new_cost.round_cost.seconds,
                total_seconds=total_seconds,
            )


_Candidate = tuple[dict[str, Any], RunCost, bool]  # settings, their cost, and whether they fit the machine


def _find_sampling(predictor: CostPredictor, data: TrainingData) -> _Candidate | None:
    """Return the largest sample that fits, with the smallest interval at which the disk does not limit.

    A run that samples already gets no larger sample than it has.
    """
    params = data.spec.params
    fixed_interval = get_fixed_resample_interval(params, data.spec.model_count)
    max_subsample = params.subsample if has_row_sample(params) else _SUBSAMPLES[0]
    subsamples = [max_subsample, *(fraction for fraction in _SUBSAMPLES if fraction < max_subsample)]

    def plan_variant(subsample: float, interval: int) -> tuple[TrainingData, MemoryPlan]:
        settings = get_sampling_settings("hist", subsample, interval)
        variant = create_variant(predictor.hist_data, full_rounds=params.full_rounds, **settings)
        return variant, plan_memory(variant)

    def find_subsample(interval: int) -> float:
        def fits(subsample: float) -> bool:
            plan = plan_variant(subsample, interval)[1]
            return plan.grants["sample"] >= plan.requests["sample"].preferred_bytes

        return subsamples[min(bisect_left(subsamples, True, key=fits), len(subsamples) - 1)]

    def find_interval(subsample: float, interval: int) -> int:
        if fixed_interval:
            return fixed_interval
        cost = predictor.predict(*plan_variant(subsample, interval)).round_cost
        return choose_resample_interval(cost.disk_seconds * interval, cost.compute_seconds)

    # Each depends on the other: a shorter interval stages more rows, and a smaller sample computes faster.
    interval = fixed_interval or TYPICAL_RESAMPLE_INTERVAL
    try:
        interval = find_interval(find_subsample(interval), interval)
        subsample = find_subsample(interval)
        interval = max(interval, find_interval(subsample, interval))
        cost = predictor.predict(*plan_variant(subsample, interval))
    except MemoryLimitError:  # The limit has no room for the buffers of sampling.
        return None
    return get_sampling_settings(params.tree_method, subsample, interval), cost, True


def _find_memory(predictor: CostPredictor, data: TrainingData, plan: MemoryPlan) -> _Candidate | None:
    """Return the smallest memory limit at which no round reads from a disk."""
    if estimate_traffic(data, plan).is_in_memory:
        return None
    settings: dict[str, Any] = {}
    requests = dict(plan.requests)
    if not data.context.settings.resources.pin_pages:
        if data.builder.page_reader is None:
            return None
        settings["pin_pages"] = True
        readers = [("", data.builder.page_reader, data.spec.scale)]
        readers += [(f"{pages.name} ", pages.reader, pages.scale) for pages in data.validation_pages]
        for prefix, reader, scale in readers:
            name = f"{prefix}pinned pages"
            requests[name] = replace(requests[name], preferred_bytes=int(sum(reader.sizes) * scale))

    def plan_with(limit: int) -> MemoryPlan:
        grants = allocate_memory(list(requests.values()), limit - plan.process_bytes)
        return replace(plan, requests=requests, grants=grants)

    def is_enough(limit: int) -> bool:
        return estimate_traffic(data, plan_with(limit)).is_in_memory

    limit = data.context.budget.limit
    if not is_enough(limit):
        preferred_bytes = sum(
            max(request.min_bytes, request.preferred_bytes) for request in requests.values()
        )
        limits = range(limit, plan.process_bytes + preferred_bytes + _MEMORY_STEP, _MEMORY_STEP)
        if (index := bisect_left(limits, True, key=is_enough)) == len(limits):
            return None
        limit = -(-int(limits[index] * _MEMORY_HEADROOM) // _MEMORY_STEP) * _MEMORY_STEP
        settings["memory"] = f"{limit // MIB}MiB"
    fits_machine = "memory" not in settings or limit - plan.process_bytes <= get_available_memory()
    context = data.context
    context = replace(
        context,
        settings=replace(context.settings, resources=replace(context.settings.resources, pin_pages=True)),
        budget=replace(context.budget, limit=limit),
    )
    return settings, predictor.predict(replace(data, context=context), plan_with(limit)), fits_machine
