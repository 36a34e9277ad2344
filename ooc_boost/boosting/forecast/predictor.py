"""The cost of a round under a memory plan, from the trials' timings, the traffic and the disks' rates."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property

from ooc_boost.boosting.forecast.cost_model import RoundCost, estimate_overlapped_seconds
from ooc_boost.boosting.forecast.disk_rates import DiskRates
from ooc_boost.boosting.forecast.traffic import Traffic, estimate_traffic
from ooc_boost.boosting.forecast.trials import LoadCost, Trial, measure_load_cost
from ooc_boost.boosting.forecast.variants import UNSAMPLED_SETTINGS, create_variant, has_row_sample
from ooc_boost.boosting.memory_plan import MemoryPlan, plan_memory
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.pages.read_plan import PageReader
from ooc_boost.pipeline.page_file import PageFiles

# A refreshed page's state is read once, and its margins, at most half of it, are written back.
_REFRESH_TRAFFIC_FACTOR = 1.5
_MAX_TRIAL_DISK_RATIO = 3  # of the disk time to the compute time. A slower disk alone decides the time.


@dataclass(frozen=True)
class RunCost:
    round_cost: RoundCost
    first_pass_seconds: float  # to load the pinned pages or to draw the first sample
    read_bytes: float  # of pages, in a round
    read_rate: float | None  # None if no round waits for a shard
    full_round_count: int = 0  # the last rounds, which use all rows
    full_rounds_seconds: float = 0.0

    def get_total_seconds(self, round_count: int) -> float:
        count = round_count - self.full_round_count
        return self.full_rounds_seconds + (
            self.first_pass_seconds + count * self.round_cost.seconds if count else 0
        )


@dataclass(frozen=True)
class _RoundWork:
    """A round, without the cost of loading its pages."""

    scans: float
    overlapped_seconds: float
    serial_seconds: float
    scratch_bytes: float  # read and written
    first_pass_seconds: float = 0.0


class CostPredictor:
    """Predicts the run of `data` and variants of it. Trials run on demand, and `stack` closes them."""

    def __init__(self, data: TrainingData, plan: MemoryPlan, disks: DiskRates, stack: ExitStack) -> None:
        self.disks = disks
        self._data = data
        self._get_trial = cache(lambda method: Trial(data, method, plan.thread_pool.n_threads, stack))
        self._get_disk_trial = cache(
            lambda: Trial(data, "hist", plan.thread_pool.n_threads, stack, reads_disk=True)
        )
        self._get_draw_seconds = cache(
            lambda fraction: self._get_trial("hist").measure_draw_seconds(fraction)
        )
        self._load_costs: dict[PageFiles, LoadCost] = {}

    @cached_property
    def hist_data(self) -> TrainingData:
        """The run's data if it has `hist` pages, and else a sample that has."""
        return self._data if self._data.spec.params.tree_method == "hist" else self._get_trial("hist").data

    def predict(self, data: TrainingData, plan: MemoryPlan) -> RunCost:
        """`data` is the run's data, or has the same rows in `hist` pages."""
        cost = self._predict_phase(data, plan)
        params = data.spec.params
        if not has_row_sample(params) or not (count := min(params.full_rounds, params.rounds)):
            return cost
        full_data = create_variant(data, **UNSAMPLED_SETTINGS)
        seconds = self._predict_phase(full_data, plan_memory(full_data)).get_total_seconds(count)
        return replace(cost, full_round_count=count, full_rounds_seconds=seconds)

    def _predict_phase(self, data: TrainingData, plan: MemoryPlan) -> RunCost:
        traffic = estimate_traffic(data, plan)
        trial = self._get_trial(data.spec.params.tree_method)
        load_cost = self._get_load_cost(data.builder.page_reader)
        work = self._estimate_work(data, plan, traffic, trial)

        read_bytes = work.scans * traffic.read_bytes
        rate = self.disks.get_shard_rate(is_cached=traffic.is_cached) if read_bytes else math.inf
        scratch_bytes = work.scratch_bytes + traffic.validation_bytes
        scratch_seconds = 0.0 if traffic.is_scratch_cached else scratch_bytes / self.disks.scratch_rate
        load_seconds = (
            (read_bytes + scratch_bytes) * load_cost.read_seconds
            + work.scans * traffic.decoded_bytes * load_cost.decode_seconds
        ) / trial.parallelism
        round_cost = RoundCost(
            disk_seconds=read_bytes / rate + scratch_seconds,
            overlapped_seconds=work.overlapped_seconds + load_seconds,
            serial_seconds=work.serial_seconds,
            prefetch_seconds=work.scans * traffic.ring_bytes / rate,
        )
        if self._needs_disk_trial(data, traffic, round_cost):
            streamed_fraction = traffic.read_bytes / traffic.stored_bytes
            extra_seconds = (
                self._get_disk_trial().get_timing(is_streamed=True).seconds - round_cost.compute_seconds
            )
            round_cost = replace(
                round_cost, min_seconds=round_cost.compute_seconds + streamed_fraction * extra_seconds
            )
        first_bytes = traffic.stored_bytes - (0 if work.first_pass_seconds else traffic.read_bytes)
        first_rate = self.disks.get_shard_rate(is_cached=traffic.is_first_pass_cached)
        first_seconds = estimate_overlapped_seconds(max(first_bytes, 0) / first_rate, work.first_pass_seconds)
        return RunCost(round_cost, first_seconds, read_bytes, rate if math.isfinite(rate) else None)

    def _needs_disk_trial(self, data: TrainingData, traffic: Traffic, cost: RoundCost) -> bool:
        """A fast disk and busy cores slow each other, in ways that neither's time alone shows."""
        params = data.spec.params
        return (
            params.tree_method == "hist"
            and not has_row_sample(params)
            and not traffic.is_cached
            and 0 < cost.disk_seconds < _MAX_TRIAL_DISK_RATIO * cost.compute_seconds
            and self.disks.is_scratch_equivalent
        )

    def _get_load_cost(self, reader: PageReader | None) -> LoadCost:
        if reader is None:
            return LoadCost(0.0, 0.0)
        if (files := reader.pages.files) not in self._load_costs:
            self._load_costs[files] = measure_load_cost(reader)
        return self._load_costs[files]

    def _estimate_work(
        self, data: TrainingData, plan: MemoryPlan, traffic: Traffic, trial: Trial
    ) -> _RoundWork:
        params = data.spec.params
        state_request = plan.requests["row state"]
        spilled_fraction = traffic.spilled_state_bytes / max(
            state_request.preferred_bytes - state_request.min_bytes, 1
        )
        if not has_row_sample(params):
            is_streamed = bool(traffic.read_bytes or traffic.decoded_bytes)
            timing = trial.get_timing(is_streamed=is_streamed, spilled_fraction=spilled_fraction)
            serial_seconds = timing.node_seconds + timing.scoring_seconds
            return _RoundWork(timing.scans, timing.row_seconds, serial_seconds, timing.scratch_bytes)

        tree = trial.get_timing(is_streamed=traffic.spilled_sample_bytes > 0)
        tree_seconds = tree.node_seconds + params.subsample * tree.row_seconds
        # Each level reads the spilled part of the sample.
        scratch_bytes = traffic.spilled_sample_bytes * tree.scans
        if params.resample_interval == 1:
            draw = trial.get_timing(
                is_streamed=False, spilled_fraction=spilled_fraction, subsample=params.subsample
            )
            return _RoundWork(
                draw.scans,
                draw.row_seconds,
                tree_seconds + draw.scoring_seconds,
                scratch_bytes + traffic.spilled_sample_bytes + draw.scratch_bytes,
            )
        scans = data.builder.passes_per_round
        draw_seconds = self._get_draw_seconds(params.subsample)
        refresh_seconds = trial.routing_seconds + draw_seconds / params.resample_interval
        scratch_bytes += scans * _REFRESH_TRAFFIC_FACTOR * traffic.spilled_state_bytes
        tree_seconds += tree.scoring_seconds
        if data.spec.model_count > 1:  # The pass follows the trees.
            return _RoundWork(scans, refresh_seconds, tree_seconds, scratch_bytes, draw_seconds)
        return _RoundWork(scans, refresh_seconds + tree_seconds, 0.0, scratch_bytes, draw_seconds)
