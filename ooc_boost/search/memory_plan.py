"""The memory plan of a study: how many trials have row state at once, and the grants of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from ooc_boost.boosting.memory_plan import MemoryPlan, choose_thread_count, collect_requests, create_plan
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.runtime.memory import MemoryRequest
from ooc_boost.store.rebuild import BYTES_PER_ENTRY

_REPLAY = "replay"  # the blocks from which a suspended trial computes its margins again
_TREES = "trees"
_HISTOGRAMS = "histograms"
# Only the deepest levels of the largest trees need all of the preferred bytes, so a further trial in
# each pass saves more passes than they do.
_MIN_HISTOGRAM_FRACTION = 0.25


@dataclass(frozen=True)
class StudyPlan:
    """Every trial gets the same grants, which suffice for any parameters in the search space."""

    concurrent_trial_count: int
    total: MemoryPlan  # of all trials together, and of the pages
    trial: MemoryPlan

    @property
    def tree_bytes(self) -> int:
        """The limit for the trees of all trials, including those without row state."""
        return self.total.grants[_TREES]


def plan_study_memory(
    largest_trials: Sequence[TrainingData], max_trial_count: int, model_count: int
) -> StudyPlan:
    """Return the plan for up to `max_trial_count` concurrent trials. This is a collective.

    No trial needs more of any kind of memory than one of `largest_trials`. The trees that are held at once
    are at most those of `model_count` complete trials.
    """
    data = largest_trials[0]
    context = data.context

    @cache
    def get_trial_requests(thread_count: int) -> list[MemoryRequest]:
        requests = _merge_requests([collect_requests(trial, thread_count) for trial in largest_trials])
        block_bytes = BYTES_PER_ENTRY * int(data.spec.store.block_entries.max(initial=0))
        replay = MemoryRequest(_REPLAY, block_bytes, thread_count * block_bytes, priority=5)
        return [*requests, replay]

    def get_total_requests(thread_count: int, trial_count: int = 1) -> list[MemoryRequest]:
        return [
            replace(request, preferred_bytes=model_count * request.preferred_bytes)
            if request.name == _TREES
            else _multiply_request(request, trial_count)
            for request in get_trial_requests(thread_count)
        ]

    budget = context.budget.with_measured_usage(data.builder.resident_bytes)
    thread_count = choose_thread_count(get_total_requests, budget, context.workers)

    def plan_trials(trial_count: int) -> MemoryPlan:
        return create_plan(
            get_total_requests(thread_count, trial_count), budget, context.workers, thread_count
        )

    # Further trials may displace pinned pages only if passes read from the disk in any case.
    pins_all_pages = _pins_all_pages(plan_trials(1))

    def is_feasible(trial_count: int) -> bool:
        min_bytes = sum(request.min_bytes for request in get_total_requests(thread_count, trial_count))
        if min_bytes + _estimate_tree_headroom(plan_trials(1)) > budget.free_bytes:
            return False
        return not pins_all_pages or _pins_all_pages(plan_trials(trial_count))

    local_count = next(filter(is_feasible, range(max_trial_count, 1, -1)), 1)
    trial_count = context.communicator.allreduce_min(local_count)
    total = plan_trials(trial_count)
    trial = replace(
        total,
        requests={request.name: request for request in get_trial_requests(thread_count)},
        # `replay_models` borrows the grants of a trial, which must exclude what the open loaders use.
        grants={
            name: size // trial_count if _is_per_trial(name) else size
            for name, size in total.grants.items()
            if not name.endswith(("rings", "pinned pages"))
        },
        unallocated_bytes=0,
    )
    return StudyPlan(trial_count, total, trial)


def _is_per_trial(request_name: str) -> bool:
    """Metrics are shared, since one trial at a time computes them."""
    return request_name.endswith("row state") or request_name in (_HISTOGRAMS, "gradients", "sample")


def _pins_all_pages(plan: MemoryPlan) -> bool:
    return 0 < plan.requests["pinned pages"].preferred_bytes <= plan.grants["pinned pages"]


def _estimate_tree_headroom(plan: MemoryPlan) -> int:
    """Return the free bytes from which the trees would get half of their optional grant in `plan`."""
    return int(plan.get_optional_bytes(_TREES) / plan.requests[_TREES].max_fraction / 2)


def _merge_requests(requests_by_trial: Sequence[Sequence[MemoryRequest]]) -> list[MemoryRequest]:
    """Return for each name the request that covers that of every trial."""
    merged: dict[str, MemoryRequest] = {}
    for requests in requests_by_trial:
        for request in requests:
            previous = merged.get(request.name, request)
            merged[request.name] = replace(
                request,
                min_bytes=max(request.min_bytes, previous.min_bytes),
                preferred_bytes=max(request.preferred_bytes, previous.preferred_bytes),
            )
    return list(merged.values())


def _multiply_request(request: MemoryRequest, trial_count: int) -> MemoryRequest:
    """Return the request of `trial_count` trials. Several run at once only if none spills its row state."""
    if trial_count == 1 or not _is_per_trial(request.name):
        return request
    required_fraction = _MIN_HISTOGRAM_FRACTION if request.name == _HISTOGRAMS else 1
    min_bytes = max(request.min_bytes, int(required_fraction * request.preferred_bytes))
    return replace(
        request, min_bytes=trial_count * min_bytes, preferred_bytes=trial_count * request.preferred_bytes
    )
