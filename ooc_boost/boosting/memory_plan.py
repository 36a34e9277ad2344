"""The memory planner of a run: a lower bound before the pages exist, and the allocation afterwards.

The `name` of each request is a key of the public `Plan.memory`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ooc_boost.binning.sketcher import BLOCK_READING_BYTES
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.gradients.row_state import Fields, compute_field_layout, compute_page_state_sizes
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.metrics import estimate_metric_memory
from ooc_boost.model.sizes import TreeCounts, reserve_model_memory
from ooc_boost.objectives import estimate_quantile_memory
from ooc_boost.pages.row_offsets import PAGE_BYTES, get_max_page_rows
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import MIB, Budget, MemoryRequest, allocate_memory
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.chunking import estimate_block_memory
from ooc_boost.trees.builder import get_max_frontier_size
from ooc_boost.trees.hist.resampled_builder import ResampledHistBuilder

_BYTES_PER_GROWING_NODE = 600
_OVERHEAD_BYTES_PER_NODE = 14  # for fragmentation, and for saving
_MIN_TREE_BYTES = 8 * MIB
_TYPICAL_MIN_HISTOGRAM_BYTES = 8 * MIB
_TYPICAL_BYTES_PER_COLUMN = 2048  # cuts and lookup tables


@dataclass(frozen=True)
class MemoryPlan:
    """The threads of a run, and the bytes granted to each use of memory."""

    thread_pool: ThreadPool
    requests: Mapping[str, MemoryRequest]  # by request name
    grants: Mapping[str, int]  # by request name
    process_bytes: int  # the part of the limit that was not available to the requests
    unallocated_bytes: int

    def get_optional_bytes(self, name: str) -> int:
        """Return the bytes granted to `name` above its minimum."""
        return self.grants[name] - self.requests[name].min_bytes

    @property
    def spilled_bytes(self) -> int:
        """The training rows' state that does not fit in memory."""
        return max(0, self.requests["row state"].preferred_bytes - self.grants["row state"])


def reserve_memory(
    spec: TrainingSpec, context: ExecutionContext, grown_tree_bytes: int = 0
) -> ExecutionContext:
    """Return `context` with the store's memory and `grown_tree_bytes` taken from its budget.

    The budget of `context` already excludes the initial model. If an early phase exceeds the returned budget,
    its error suggests a limit that also suffices for the later phases.
    """
    budget = reserve_model_memory(context.budget.subtract(spec.store.memory), grown_tree_bytes)
    return replace(context, budget=budget.with_future_requirement(_estimate_min_bytes(spec)))


def plan_memory(data: TrainingData) -> MemoryPlan:
    """Choose the thread count, and divide the free bytes among the requests."""
    budget = data.context.budget.with_measured_usage(data.builder.resident_bytes)
    thread_count = choose_thread_count(partial(collect_requests, data), budget, data.context.workers)
    return create_plan(collect_requests(data, thread_count), budget, data.context.workers, thread_count)


def choose_thread_count(
    get_requests: Callable[[int], list[MemoryRequest]], budget: Budget, thread_pool: ThreadPool
) -> int:
    """Return the most threads whose buffers take at most half of the memory above the single-thread minimum.

    `get_requests` maps a thread count to its requests. Raises if `budget` is too small for one thread.
    """

    def get_min_bytes(thread_count: int) -> int:
        return sum(request.min_bytes for request in get_requests(thread_count))

    min_bytes = get_min_bytes(1)
    budget.require(min_bytes, "train on this data")
    thread_count = thread_pool.n_threads
    while get_min_bytes(thread_count) > (budget.free_bytes + min_bytes) // 2:
        thread_count = min(thread_count - 1, thread_count * 7 // 8)
    return thread_count


def create_plan(
    requests: list[MemoryRequest], budget: Budget, thread_pool: ThreadPool, thread_count: int
) -> MemoryPlan:
    """Divide the free bytes of `budget` among `requests`, which are those for `thread_count` threads."""
    grants = allocate_memory(requests, budget.free_bytes)
    return MemoryPlan(
        thread_pool=thread_pool.limit_threads(thread_count),
        requests={request.name: request for request in requests},
        grants=grants,
        process_bytes=budget.limit - budget.free_bytes,
        unallocated_bytes=budget.free_bytes - sum(grants.values()),
    )


def estimate_tree_bytes(counts: TreeCounts) -> int:
    """Return the bytes that finished trees with `counts` take from the grant for "trees"."""
    return counts.resident_bytes + _OVERHEAD_BYTES_PER_NODE * counts.nodes


def get_growing_node_limit(spec: TrainingSpec, plan: MemoryPlan) -> int | None:
    """Return the nodes that a round without `max_depth` has memory to grow, or None if it needs no limit."""
    granted_bytes = plan.grants["trees"]
    if spec.params.max_depth or granted_bytes >= plan.requests["trees"].preferred_bytes:
        return None
    return granted_bytes // _get_growing_node_bytes(plan.thread_pool.n_threads)


def _get_growing_node_bytes(thread_count: int) -> int:
    return _BYTES_PER_GROWING_NODE + 128 * thread_count


def _estimate_min_bytes(spec: TrainingSpec) -> int:
    """Estimate the minimum memory of the largest phase, with typical values for what depends on the pages."""
    store = spec.store
    sources = spec.validation_sources.values()
    page_bytes = min(PAGE_BYTES, 8 * store.n_entries)
    page_rows = min(get_max_page_rows(spec.objective.n_outputs), spec.row_count)
    entry_bytes = 16 if store.schema.columns is None else 4
    block_bytes = int(store.block_entries.max(initial=0)) * entry_bytes
    binning_bytes = BLOCK_READING_BYTES + 4 * page_bytes + block_bytes
    boosting_bytes = (
        (4 + 3 * len(sources)) * page_bytes  # rings
        + _TYPICAL_MIN_HISTOGRAM_BYTES
        + _MIN_TREE_BYTES
        + compute_field_layout(spec.row_fields, page_rows)[1]
        + _estimate_gradient_bytes(spec, page_rows, thread_count=1)
        + _estimate_metric_bytes(spec, thread_count=1)
    )
    validation_bytes = [source.min_memory + estimate_block_memory(source.schema) for source in sources]
    column_bytes = _TYPICAL_BYTES_PER_COLUMN * len(store.schema.columns or ())
    return max(binning_bytes, boosting_bytes, *validation_bytes) + column_bytes + MIB


def collect_requests(data: TrainingData, thread_count: int) -> list[MemoryRequest]:
    """Return the requests of all components of a run on `thread_count` threads."""
    spec = data.spec
    row_offsets = data.builder.page_row_offsets
    page_rows = int(np.diff(row_offsets).max(initial=0))
    tree_bytes = _estimate_max_tree_bytes(data, thread_count)
    requests = [
        *data.builder.estimate_memory(thread_count),
        _request_row_state("row state", spec.row_fields, row_offsets, spec.scale, thread_count),
        MemoryRequest("gradients", _estimate_gradient_bytes(spec, page_rows, thread_count)),
        # Deep trees are rarely full, so most of this is optional. `Booster.grow_round` enforces the grant.
        MemoryRequest("trees", min(tree_bytes, _MIN_TREE_BYTES), tree_bytes, max_fraction=0.3),
        MemoryRequest("metrics", _estimate_metric_bytes(spec, thread_count)),
    ]
    if isinstance(data.builder, ResampledHistBuilder):
        requests += data.builder.estimate_sample_memory(spec.training_fields, thread_count)
    for pages in data.validation_pages:
        requests += pages.reader.estimate_memory(thread_count, pages.scale)
        requests.append(
            _request_row_state(
                pages.row_state_use, pages.row_fields, pages.page_row_offsets, pages.scale, thread_count
            )
        )
    return requests


def _request_row_state(
    name: str, fields: Fields, page_row_offsets: Array, scale: float, thread_count: int
) -> MemoryRequest:
    """Each thread needs a buffer for one page of state. Further memory keeps pages from being spilled."""
    page_sizes = compute_page_state_sizes(fields, page_row_offsets)
    buffer_bytes = thread_count * max(page_sizes, default=0)
    return MemoryRequest(name, buffer_bytes, buffer_bytes + int(sum(page_sizes) * scale), priority=2)


def _get_max_nodes_per_round(spec: TrainingSpec) -> int:
    return 4 * get_max_frontier_size(spec.params, spec.trees_per_round, spec.row_count)


def _estimate_max_tree_bytes(data: TrainingData, thread_count: int) -> int:
    """Return the bytes of full trees for all rounds, and of the buffers for growing one round."""
    spec = data.spec
    node_count = _get_max_nodes_per_round(spec)
    category_count = max(map(len, data.model_template.vocabularies.values()), default=0)
    split_count = node_count // 2 if category_count else 0
    code_count = split_count * min(category_count, spec.params.max_cat_threshold)
    round_bytes = estimate_tree_bytes(TreeCounts(spec.trees_per_round, node_count, split_count, code_count))
    growing_bytes = node_count * _get_growing_node_bytes(thread_count) + 2 * MIB
    if isinstance(data.builder, ResampledHistBuilder):
        growing_bytes += data.builder.estimate_recent_tree_bytes(node_count)
    return spec.params.rounds * spec.params.num_parallel_tree * round_bytes + growing_bytes


def _estimate_gradient_bytes(spec: TrainingSpec, page_rows: int, thread_count: int) -> int:
    objective = spec.objective
    size = thread_count * TrainingRows.estimate_thread_memory(objective, page_rows)
    if spec.params.resample_interval > 1:  # for the background threads
        size *= 2
    if spec.objective_config.labels.offset:  # for margins with their intercepts
        size += thread_count * page_rows * 4 * objective.n_outputs
    if objective.leaf_quantile is not None:
        size += estimate_quantile_memory(min(_get_max_nodes_per_round(spec) // 2, 1 << 16), thread_count)
    return size


def _estimate_metric_bytes(spec: TrainingSpec, thread_count: int) -> int:
    return (
        estimate_metric_memory(spec.metrics, thread_count, spec.objective.n_outputs) if spec.is_scored else 0
    )
