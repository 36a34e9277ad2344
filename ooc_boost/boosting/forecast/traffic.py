"""The bytes that a pass reads and decodes under a memory plan, and where they come from."""

from dataclasses import dataclass

from ooc_boost.boosting.forecast.variants import count_local_rows
from ooc_boost.boosting.memory_plan import MemoryPlan
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.runtime.memory import get_available_memory


@dataclass(frozen=True)
class Traffic:
    """Sizes are those of this rank, extrapolated if the data is a sample."""

    stored_bytes: float  # of all pages, or of all blocks if passes start from those
    read_bytes: float  # in a pass, once the pinned pages are loaded
    decoded_bytes: float  # in a pass
    ring_bytes: float  # stored bytes that the rings can prefetch
    spilled_state_bytes: int
    spilled_sample_bytes: int
    validation_bytes: float  # of validation pages that each round reads from scratch files
    is_cached: bool  # whether the OS page cache serves `read_bytes`
    is_first_pass_cached: bool
    is_scratch_cached: bool

    @property
    def scratch_bytes(self) -> float:
        return self.spilled_state_bytes + self.spilled_sample_bytes + self.validation_bytes

    @property
    def is_in_memory(self) -> bool:
        return not self.read_bytes and not self.scratch_bytes


def estimate_traffic(data: TrainingData, plan: MemoryPlan) -> Traffic:
    """The OS page cache is assumed to get all available memory that `plan` does not grant."""
    scale = data.spec.scale
    thread_count = plan.thread_pool.n_threads
    decoded_bytes = ring_bytes = 0.0
    if (reader := data.builder.page_reader) is None:
        store = data.spec.store
        stored_bytes = store.n_bytes * count_local_rows(data) / max(int(store.row_starts[-1]), 1)
        cacheable_bytes = plan.requests["decoded blocks"].preferred_bytes
        read_bytes = stored_bytes * (1 - plan.grants["decoded blocks"] / max(cacheable_bytes, 1))
    else:
        stored_bytes = sum(map(reader.pages.files.count_stored_bytes, reader.page_indices)) * scale
        pass_io = reader.estimate_pass_io(plan.grants, thread_count, scale)
        read_bytes, decoded_bytes = sum(pass_io.read_bytes), pass_io.decoded_bytes
        ring_bytes = plan.get_optional_bytes("rings") * stored_bytes / max(sum(reader.sizes) * scale, 1)
    validation_bytes = sum(
        sum(pages.reader.estimate_pass_io(plan.grants, thread_count, pages.scale).read_bytes)
        for pages in data.validation_pages
    )
    sample = plan.requests.get("sample")
    spilled_sample_bytes = max(0, sample.preferred_bytes - plan.grants["sample"]) if sample else 0

    cache_bytes = max(0, get_available_memory() - sum(plan.grants.values()))
    uses_cache = not data.context.settings.resources.direct_io
    is_cached = uses_cache and read_bytes <= cache_bytes
    scratch_bytes = plan.spilled_bytes + spilled_sample_bytes + validation_bytes
    return Traffic(
        stored_bytes=stored_bytes,
        read_bytes=read_bytes,
        decoded_bytes=decoded_bytes,
        ring_bytes=ring_bytes,
        spilled_state_bytes=plan.spilled_bytes,
        spilled_sample_bytes=spilled_sample_bytes,
        validation_bytes=validation_bytes,
        is_cached=is_cached,
        is_first_pass_cached=uses_cache and stored_bytes <= cache_bytes,
        is_scratch_cached=scratch_bytes + read_bytes * is_cached <= cache_bytes,
    )
