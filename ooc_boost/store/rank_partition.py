"""How ranks divide the data: each takes a range of a shared store, or the whole of a store of its own."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from ooc_boost.data.schema import Schema
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.store.block import Block
from ooc_boost.store.labels import LabelSummary
from ooc_boost.store.manifest import Manifest, ShardEntry
from ooc_boost.store.reader import BlockSource, BlockSourceView, StoreInfo


class BlockRange(BlockSourceView):
    """The `blocks` of `source`, renumbered from 0. Row offsets and totals remain those of all of `source`."""

    def __init__(self, source: BlockSource, blocks: range) -> None:
        super().__init__(source, replace(source.info, n_blocks=len(blocks)))
        self._blocks = blocks

    def get_block(self, index: int) -> Block:
        return super().get_block(self._blocks[index])

    def get_shard(self, block_index: int) -> int:
        return super().get_shard(self._blocks[block_index])


class EmptyBlockSource(BlockSource):
    """The block source of a rank that has no rows. It opens no file."""

    def __init__(self, directory: Path, schema: Schema) -> None:
        info = StoreInfo(
            directory,
            Manifest("", "", schema, {}, "none", 1, [ShardEntry(str(directory), ".")]),
            directories=[],
            readers=[],
            # Buffers are sized by the largest block, so these two describe one block without rows.
            row_starts=np.zeros(2, np.int64),
            block_entries=np.ones(1, np.int64),
            n_blocks=0,
            n_rows=0,
            n_entries=0,
        )
        super().__init__(info)

    def get_block(self, index: int) -> Block:
        raise IndexError(f"Block {index} is out of range: this rank has no blocks.")

    def get_shard(self, block_index: int) -> int:
        raise IndexError(f"Block {block_index} is out of range: this rank has no blocks.")

    @property
    def writable(self) -> bool:
        return False


class RankLocalStore(BlockSourceView):
    """The store of one rank. Blocks and row offsets are local; totals, labels and data id cover all ranks.

    The constructor is a collective.
    """

    def __init__(self, source: BlockSource, communicator: Communicator) -> None:
        row_counts = communicator.allgather_int(source.n_rows)
        entry_counts = communicator.allgather_int(source.n_entries)
        encoded_labels = communicator.allgather(msgspec.json.encode(source.manifest.labels))
        data_ids = communicator.allgather(source.manifest.data_id.encode())
        labels = (msgspec.json.decode(text, type=LabelSummary) for text in encoded_labels)
        manifest = replace(
            source.manifest,
            data_id=xxhash.xxh3_128_hexdigest(b" ".join(data_ids)),
            labels=sum(labels, LabelSummary()),
        )
        info = replace(source.info, manifest=manifest, n_rows=sum(row_counts), n_entries=sum(entry_counts))
        super().__init__(source, info)
        self.first_row = sum(row_counts[: communicator.rank])


def get_first_row(store: BlockSource) -> int:
    """Return the index of the first row of `store` among the rows of all ranks."""
    return store.first_row if isinstance(store, RankLocalStore) else 0


def get_local_range(store: BlockSource, communicator: Communicator, count: int) -> range:
    """Return which of the `count` blocks or pages of `store` this rank processes."""
    return range(count) if isinstance(store, RankLocalStore) else communicator.get_local_range(count)


class RankPartition:
    """The blocks that a rank sketches. Lower ranks have earlier rows. The constructor is a collective."""

    def __init__(self, blocks: range, communicator: Communicator) -> None:
        self.blocks = blocks
        self.communicator = communicator
        self._global_start = sum(communicator.allgather_int(len(blocks))[: communicator.rank])

    def iter_subtrees(self) -> Iterator[range]:
        """Yield `blocks` as complete subtrees of the binary tree along which all ranks' blocks are merged."""
        offset = 0
        while (n_remaining := len(self.blocks) - offset) > 0:
            # The size is the largest power of two that fits and divides the global index.
            size = 1 << n_remaining.bit_length() - 1
            if global_index := self._global_start + offset:
                size = min(size, global_index & -global_index)
            yield self.blocks[offset : offset + size]
            offset += size
