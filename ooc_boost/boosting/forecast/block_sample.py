"""A few blocks of a store, as a store of their own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ooc_boost.boosting.sampled_source import SAMPLE_ENTRIES, SAMPLE_ROWS
from ooc_boost.store.block import Block
from ooc_boost.store.reader import BlockSource, BlockSourceView

_RANGE_COUNT = 4


def select_sample_blocks(store: BlockSource, size_factor: int = 1) -> list[int]:
    """Return the block indices of a sample: a few contiguous ranges, evenly spaced over the local blocks."""
    fraction = min(SAMPLE_ROWS / store.row_starts[-1], SAMPLE_ENTRIES / max(store.block_entries.sum(), 1))
    length = max(1, round(store.n_blocks * fraction * size_factor / _RANGE_COUNT))
    if length * _RANGE_COUNT >= store.n_blocks:
        return list(range(store.n_blocks))
    starts = (np.arange(_RANGE_COUNT) + 0.5) * store.n_blocks / _RANGE_COUNT - length / 2
    return [int(start) + offset for start in starts for offset in range(length)]


def create_block_sample(store: BlockSource, tree_method: str, size_factor: int = 1) -> BlockSample:
    """`approx` locates a block's rows by the index that is stored in it, so it gets the first blocks."""
    block_indices = select_sample_blocks(store, size_factor)
    return BlockSample(store, range(len(block_indices)) if tree_method == "approx" else block_indices)


class BlockSample(BlockSourceView):
    """The blocks `block_indices` of `source`. Its pages are temporary, and `source`'s are never reused."""

    def __init__(self, source: BlockSource, block_indices: Sequence[int], codec: str | None = None) -> None:
        """`codec` is that of the pages. The default is the codec of `source`."""
        manifest = source.manifest
        row_counts = np.diff(source.row_starts).take(block_indices)
        entry_counts = source.block_entries.take(block_indices)
        info = replace(
            source.info,
            manifest=replace(
                manifest, data_id=f"sample of {manifest.data_id}", codec=codec or manifest.codec
            ),
            row_starts=np.concatenate([[0], np.cumsum(row_counts)]),
            block_entries=entry_counts,
            n_blocks=len(block_indices),
            n_rows=int(row_counts.sum()),
            n_entries=int(entry_counts.sum()),
        )
        super().__init__(source, info)
        self._block_indices = block_indices

    def get_block(self, index: int) -> Block:
        return super().get_block(self._block_indices[index])

    def get_shard(self, block_index: int) -> int:
        return super().get_shard(self._block_indices[block_index])

    @property
    def writable(self) -> bool:
        return False

    @property
    def n_bytes(self) -> int:
        return round(self._source.n_bytes * self.n_rows / int(self._source.row_starts[-1]))
