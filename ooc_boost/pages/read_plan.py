"""Planning how a page set is read: prefetch threads, ring depths, pinning and direct I/O."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ooc_boost.pages.cache import PageSet
from ooc_boost.params import Settings
from ooc_boost.params.values import Shard
from ooc_boost.pipeline.page_file import RateLimiter, ShardStats
from ooc_boost.pipeline.page_loader import LoaderPlan, PageLoader, plan_residencies
from ooc_boost.pipeline.pinning import Residency
from ooc_boost.pipeline.ring import ReadPlan
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import MemoryRequest, count_usable_cores, get_available_memory
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.manifest import ShardEntry
from ooc_boost.store.reader import BlockSource

_DEFAULT_READS_IN_FLIGHT = 4
# Buffers for pages that are loaded and not yet in use. They cover periods when no prefetcher is scheduled.
_READY_BUFFERS = 14
_RING_SIZE_STEPS = 8  # between the preferred and the minimum ring size


def apply_read_settings(shard: Shard | ShardEntry, settings: Settings) -> Shard:
    """Return `shard` with its read options from `settings`, which override those saved in the store."""
    path = Path(shard.path).resolve()
    options = next((given for given in settings.store.shard if given.path.resolve() == path), shard)
    read_limit = settings.resources.read_limit or options.read_limit
    return Shard(path, shard.weight, options.reads_in_flight, options.ring_depth, read_limit)


def limit_block_reads(store: BlockSource, settings: Settings) -> None:
    """Apply the read limit of each shard to the block files of `store`."""
    limits = [apply_read_settings(shard, settings).read_limit for shard in store.manifest.shards]
    limiters = [RateLimiter(limit) for limit in limits]
    for reader, file in zip(store.readers, store.manifest.files, strict=True):
        reader.before_read = limiters[file.shard].wait_for_quota if limits[file.shard] else None


def plan_shard_reads(
    shard: Shard, n_consumers: int, *, decodes: bool, size_fraction: float = 1.0
) -> ReadPlan:
    """Return the ring for a shard whose pages are used by `n_consumers` training threads at a time.

    `decodes` is whether pages are compressed. `size_fraction` interpolates between the minimum ring (0) and
    the preferred ring (1).
    """
    # Decoding can cost as much as computing, and the disk must not idle meanwhile.
    in_flight = shard.reads_in_flight or _DEFAULT_READS_IN_FLIGHT
    preferred_threads = in_flight + n_consumers if decodes else max(in_flight, n_consumers)
    # A ring also holds the pages in use.
    preferred_depth = shard.ring_depth or n_consumers + preferred_threads + _READY_BUFFERS
    min_depth = min(preferred_depth, n_consumers + 1)
    depth = min_depth + int(size_fraction * (preferred_depth - min_depth))
    n_threads = min(depth, 1 + int(size_fraction * (preferred_threads - 1)))
    return ReadPlan(n_threads, depth, shard.read_limit, shard.reads_in_flight)


class PassIO(NamedTuple):
    """The work of loading all pages once, after the pinned pages have been read."""

    read_bytes: list[int]  # from disk, for each shard in the order of `PageReader.times`
    decoded_bytes: int  # the output of decoding streamed pages and compressed pins


class PageReader:
    """Owns a page set, and the loader of its pages `page_indices` once that is open.

    The names of its memory requests start with `prefix`. `priority` applies to its pinned pages.
    """

    def __init__(
        self,
        prefix: str,
        pages: PageSet,
        page_indices: range,
        context: ExecutionContext,
        shards: Sequence[ShardEntry] = (),
        priority: int = 3,
    ) -> None:
        self.pages = pages
        self.page_indices = page_indices
        self.sizes = [pages.files.sizes[index] for index in page_indices]
        self.loader: PageLoader | None = None
        self._pinning_priority = priority
        self._prefix = prefix
        self._resources = context.settings.resources
        directories = [reader.path.parent for reader in pages.files.readers]
        if pages.in_shards:  # The files are in the store's subdirectory of each shard.
            directories = [directory.parent for directory in directories]
        self.times = [ShardStats(directory) for directory in directories]
        locations = shards if pages.in_shards else [Shard(directories[0])]
        self._shards = [apply_read_settings(shard, context.settings) for shard in locations]

    def _plan_reads(self, n_threads: int, size_fraction: float) -> list[ReadPlan]:
        total_weight = sum(shard.weight for shard in self._shards)
        decodes = self.pages.files.scratch_bytes > 0
        plans = []
        for shard in self._shards:
            n_consumers = math.ceil(n_threads * shard.weight / total_weight)
            plans.append(plan_shard_reads(shard, n_consumers, decodes=decodes, size_fraction=size_fraction))
        return plans

    def _estimate_streaming_bytes(self, plans: Sequence[ReadPlan], *, with_slots: bool = True) -> int:
        files = self.pages.files
        slot_bytes = max(self.sizes, default=0) if with_slots else 0
        return files.memory + sum(plan.estimate_ring_bytes(slot_bytes, files.scratch_bytes) for plan in plans)

    def _divide_allocation(
        self, allocation: Mapping[str, int], n_threads: int, scale: float
    ) -> tuple[list[ReadPlan], int]:
        """Return the largest rings that fit in `allocation`, and the bytes for pinned pages.

        Rings need no page buffers if all pages are pinned, so pins get their memory if that suffices.
        """
        ring_bytes = allocation[f"{self._prefix}rings"]
        pinned_bytes = allocation[f"{self._prefix}pinned pages"]
        for step in range(_RING_SIZE_STEPS, -1, -1):
            plans = self._plan_reads(n_threads, step / _RING_SIZE_STEPS)
            if self._estimate_streaming_bytes(plans) <= ring_bytes:
                break
        if self._resources.pin_pages:
            min_ring_bytes = max(
                self._estimate_streaming_bytes(plans, with_slots=False),
                self._estimate_streaming_bytes(self._plan_reads(n_threads, 0)),
            )
            max_pinned_bytes = pinned_bytes + max(ring_bytes - min_ring_bytes, 0)
            pages = plan_residencies(self.pages.files, self.page_indices, max_pinned_bytes, n_threads, scale)
            if all(residency is not Residency.STREAMED for _, residency in pages):
                return plans, max_pinned_bytes
        return plans, pinned_bytes

    def estimate_memory(self, n_threads: int, scale: float = 1) -> list[MemoryRequest]:
        """Return the requests for rings and pinned pages. `scale` extrapolates from a sample of the data."""
        min_bytes = self._estimate_streaming_bytes(self._plan_reads(n_threads, 0))
        preferred_bytes = self._estimate_streaming_bytes(self._plan_reads(n_threads, 1))
        pinned_bytes = int(sum(self.sizes) * scale) if self._resources.pin_pages else 0
        return [
            MemoryRequest(f"{self._prefix}rings", min_bytes, preferred_bytes, max_fraction=0.25),
            MemoryRequest(f"{self._prefix}pinned pages", 0, pinned_bytes, self._pinning_priority),
        ]

    def estimate_pass_io(self, allocation: Mapping[str, int], n_threads: int, scale: float = 1) -> PassIO:
        """Return the I/O of a pass of the loader that `open` would start with `allocation` and `n_threads`.

        `scale` extrapolates from a sample of the data.
        """
        files = self.pages.files
        _, pinned_bytes = self._divide_allocation(allocation, n_threads, scale)
        counts = Counter(plan_residencies(files, self.page_indices, pinned_bytes, n_threads, scale))
        read_bytes = [0.0] * len(files.readers)
        decoded_bytes = 0.0
        for (page, residency), count in counts.items():
            index = self.page_indices[page]
            weight = count * scale / math.ceil(scale)
            if residency is Residency.STREAMED:
                read_bytes[files.shard_by_page[index]] += weight * files.count_stored_bytes(index)
            if residency is not Residency.DECODED:
                decoded_bytes += weight * files.count_decoded_bytes(index)
        return PassIO(list(map(round, read_bytes)), round(decoded_bytes))

    def open(self, allocation: Mapping[str, int], workers: ThreadPool) -> PageLoader:
        """Start the loader, with the largest rings that fit in `allocation` from `allocate_memory`."""
        plans, pinned_bytes = self._divide_allocation(allocation, workers.n_threads, scale=1)
        direct_io = self._resources.direct_io
        if direct_io is None:
            # Pages that the operating system's cache cannot retain would only be copied through it.
            streamed_bytes = sum(self.estimate_pass_io(allocation, workers.n_threads).read_bytes)
            direct_io = streamed_bytes > 0 and streamed_bytes > get_available_memory() - sum(
                allocation.values()
            )
        plan = LoaderPlan(
            plans, pinned_bytes, direct_io, has_idle_cores=workers.n_threads < count_usable_cores()
        )
        self.loader = PageLoader(self.pages.files, self.page_indices, plan, workers, self.times)
        return self.loader

    def close(self) -> None:
        if self.loader is not None:
            self.loader.close()
        self.pages.close()
