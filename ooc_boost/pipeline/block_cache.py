"""A block source for repeated scans, which caches decoded stripes up to a memory limit."""

import threading
import time
from collections.abc import Iterator, Sequence

from ooc_boost.data.batch import Strings, Targets
from ooc_boost.kernels.jit import Array
from ooc_boost.pipeline.page_file import ShardStats
from ooc_boost.store.block import FIRST_STRIPE, Block, BlockDirectory, Stripe
from ooc_boost.store.reader import BlockSource, BlockSourceView
from ooc_boost.store.sorting import CATEGORY

_BYTES_PER_RUN = 12
_BYTES_PER_ENTRY = 2
_BYTES_PER_COLUMN = 32
_BYTES_PER_STRIPE = 2048


def estimate_stripe_cache_bytes(store: BlockSource, n_runs: int, n_features: int) -> int:
    """Return an upper bound on the memory that caching every stripe of `store` takes."""
    n_columns = int(store.block_entries.clip(max=n_features).sum())
    n_stripes = sum(len(reader.index) for reader in store.readers) // 2
    return (
        _BYTES_PER_RUN * n_runs
        + _BYTES_PER_ENTRY * store.n_entries
        + _BYTES_PER_COLUMN * n_columns
        + _BYTES_PER_STRIPE * n_stripes
    )


class StripeCache:
    """Decoded stripes by (block index, stripe index). Nothing is evicted: a cyclic scan gets no LRU hits."""

    def __init__(self, capacity: int) -> None:
        self.lock = threading.Lock()
        self._free_bytes = capacity
        self._stripes: dict[tuple[int, int], Stripe] = {}

    def get(self, key: tuple[int, int]) -> Stripe | None:
        return self._stripes.get(key)

    def try_insert(self, key: tuple[int, int], stripe: Stripe) -> None:
        """Cache `stripe` if it fits in the remaining capacity."""
        size = _BYTES_PER_STRIPE + sum(array.nbytes for array in stripe)
        with self.lock:
            if size <= self._free_bytes and key not in self._stripes:
                # `ids` and `kinds` are views, which would keep the block's whole directory alive.
                self._stripes[key] = stripe._replace(ids=stripe.ids.copy(), kinds=stripe.kinds.copy())
                self._free_bytes -= size

    def clear(self) -> None:
        self._stripes.clear()


class CachingBlockSource(BlockSourceView):
    """The blocks of `source`, with up to `memory` bytes of stripes cached.

    Reads are added to `shard_stats`.
    """

    def __init__(self, source: BlockSource, memory: int, shard_stats: Sequence[ShardStats]) -> None:
        super().__init__(source)
        self._cache = StripeCache(memory)
        self._shard_stats = shard_stats
        # If set, only the stripes with these ascending feature ids are read by default.
        self.selected_ids: Array | None = None

    def get_block(self, index: int) -> Block:
        stats = self._shard_stats[self.get_shard(index)]
        return _CachingBlock(super().get_block(index), self._cache, self.selected_ids, stats)

    def close(self) -> None:
        self._cache.clear()


class _CachingBlock(Block):
    """Stripes always include their rows, so that one cached copy serves every caller."""

    def __init__(
        self, block: Block, cache: StripeCache, default_ids: Array | None, stats: ShardStats
    ) -> None:
        # `block` may be a view, so every read is delegated to it.
        self._block = block
        self.entries = block.entries
        self.block_index = block.block_index
        self.n_rows = block.n_rows
        self._cache = cache
        self._default_ids = default_ids
        self._stats = stats

    def read_targets(self) -> Targets:
        return self._block.read_targets()

    def _read_directory(self) -> BlockDirectory:
        return self._block.directory

    def read_categories(self, feature_id: int) -> tuple[Strings, Array]:
        return self._block.read_categories(feature_id)

    def iter_stripes(
        self, feature_ids: Sequence[int] | Array | None = None, *, with_rows: bool = True
    ) -> Iterator[Stripe]:
        return super().iter_stripes(self._default_ids if feature_ids is None else feature_ids)

    def read_stripe(self, index: int, *, with_rows: bool = True) -> Stripe:
        key = self.block_index, index
        if (stripe := self._cache.get(key)) is None:
            start_time = time.perf_counter()
            start_cpu_time = time.thread_time()
            stripe = self._block.read_stripe(index)
            seconds = time.perf_counter() - start_time
            cpu_seconds = time.thread_time() - start_cpu_time
            self._cache.try_insert(key, stripe)
            with self._cache.lock:
                self._stats.bytes_read += int(self.entries["size"][FIRST_STRIPE + 2 * index :][:2].sum())
                self._stats.decoding += cpu_seconds
                self._stats.reading += max(seconds - cpu_seconds, 0)
                self._stats.busy += seconds
        # `encode_categories` overwrites the values of categorical columns.
        return stripe._replace(values=stripe.values.copy()) if CATEGORY in stripe.kinds else stripe
