"""The reference of a synced store: the earlier version whose bins it keeps, and the origins of its rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ooc_boost.store.block import Block
from ooc_boost.store.manifest import BinReference, Manifest, RowOrigin
from ooc_boost.store.reader import BlockSource, BlockSourceView, get_entry_count


class ChangedRows(NamedTuple):
    added: int
    dropped: int


def count_changed_rows(reference: BinReference) -> ChangedRows:
    """Return how many rows the store has gained and lost since it was `reference`."""
    n_rows = sum(origin.n_rows for origin in reference.origins)
    n_kept = sum(origin.n_rows for origin in reference.origins if origin.data_id == reference.data_id)
    return ChangedRows(n_rows - n_kept, reference.n_rows - n_kept)


def get_reference_id(store: BlockSource) -> str:
    """Return the data id of the rows from which the bins of `store` are chosen."""
    return (store.bin_reference or store.manifest).data_id


def get_origins(store: BlockSource) -> list[RowOrigin]:
    if (reference := store.bin_reference) is not None:
        return reference.origins
    return [RowOrigin(store.manifest.data_id, 0, store.n_rows)]


class OriginIndex:
    """Finds the origins of a range of rows."""

    def __init__(self, origins: Sequence[RowOrigin]) -> None:
        self._origins = origins
        self._row_starts = list(accumulate((origin.n_rows for origin in origins), initial=0))

    def select_rows(self, start: int, stop: int) -> tuple[RowOrigin, ...]:
        """Return the origins of the rows from `start` to `stop`."""
        selected = []
        for index in range(bisect_right(self._row_starts, start) - 1, bisect_left(self._row_starts, stop)):
            origin = self._origins[index]
            shift = origin.start - self._row_starts[index]
            selected.append(
                RowOrigin(origin.data_id, max(origin.start, start + shift), min(origin.stop, stop + shift))
            )
        return tuple(selected)


class _BlockList(BlockSourceView):
    """The blocks `block_indices` of `source`, which may be retained ones, under `manifest`."""

    def __init__(self, source: BlockSource, block_indices: Iterable[int], manifest: Manifest) -> None:
        self._block_indices = list(block_indices)
        row_counts, entry_counts = np.zeros((2, len(self._block_indices)), np.int64)
        for index, block in enumerate(map(source.get_block, self._block_indices)):
            row_counts[index] = block.n_rows
            entry_counts[index] = get_entry_count(block)
        info = replace(
            source.info,
            manifest=manifest,
            row_starts=np.concatenate([[0], np.cumsum(row_counts)]),
            block_entries=entry_counts,
            n_blocks=len(row_counts),
            n_rows=int(row_counts.sum()),
            n_entries=int(entry_counts.sum()),
        )
        super().__init__(source, info)

    def get_block(self, index: int) -> Block:
        return super().get_block(self._block_indices[index])

    def get_shard(self, block_index: int) -> int:
        return super().get_shard(self._block_indices[block_index])


def open_reference_blocks(store: BlockSource) -> tuple[BlockSource, BlockSource]:
    """Return the blocks of the reference of the synced `store`, and the blocks of `store` that it lacks."""
    reference = store.bin_reference
    assert reference is not None
    manifest = store.manifest
    added_blocks = sorted(set(range(store.n_blocks)).difference(reference.blocks))
    return (
        _BlockList(
            store, reference.blocks, replace(manifest, data_id=reference.data_id, labels=reference.labels)
        ),
        _BlockList(store, added_blocks, replace(manifest, data_id=f"additions of {manifest.data_id}")),
    )
