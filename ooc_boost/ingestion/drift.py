"""Deciding whether the bins of a store's reference still serve its rows after a sync."""

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np

from ooc_boost.binning.sketcher import BLOCK_READING_BYTES
from ooc_boost.kernels.jit import Array
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.store.block import Block
from ooc_boost.store.manifest import BinReference
from ooc_boost.store.reader import BlockSource, get_entry_count
from ooc_boost.store.reference import count_changed_rows
from ooc_boost.store.sorting import FLOAT64

# The most rows that may be added, or dropped, as a fraction of those of the reference.
_MAX_CHANGED_FRACTION = 0.25
_NO_IDS = np.empty(0, np.uint64)


def _get_present_ids(block: Block) -> Array:
    return block.directory.ids


def _get_complete_ids(block: Block) -> Array:
    return block.directory.ids.compress(block.directory.n_entries == block.n_rows)


def _get_float64_ids(block: Block) -> Array:
    return block.directory.ids.compress(block.directory.kinds == FLOAT64)


def _find_unbounded_ids(block: Block) -> Array:
    """Return the columns with a value below float32's range, which moves the threshold for missing values."""
    parts = [
        stripe.ids[stripe.values[stripe.run_starts[:-1]] < np.finfo(np.float32).min]
        for stripe in block.iter_stripes(with_rows=False)
    ]
    return np.concatenate([_NO_IDS, *parts])


def find_drift(
    reference: BinReference,
    store: BlockSource,
    new_blocks: Iterable[Block],
    context: ExecutionContext,
) -> str | None:
    """Return why the bins of `reference` cannot be kept, or None if they can.

    `store` has the reference's blocks, and `new_blocks` hold the rows that this sync adds. The result depends
    on no training parameter.
    """
    if max(count_changed_rows(reference)) > _MAX_CHANGED_FRACTION * reference.n_rows:
        return f"over {_MAX_CHANGED_FRACTION:.0%} of the rows have changed"
    complete_ids = _get_complete_ids(store.get_block(reference.blocks[0]))
    finders: dict[str, Callable[[Block], Array]] = {
        "a column has its first values": _get_present_ids,
        "a column has its first missing values": lambda block: np.setdiff1d(
            complete_ids, _get_complete_ids(block)
        ),
        "a column has its first values that need float64": _get_float64_ids,
    }
    n_entries = sum(get_entry_count(store.get_block(index)) for index in reference.blocks)
    if n_entries != reference.n_rows * len(store.schema.columns or ()):  # Some values may be missing.
        finders["a column has its first values below the range of float32"] = _find_unbounded_ids

    def find_ids(block: Block) -> list[Array]:
        return [find(block) for find in finders.values()]

    def merge_ids(first: list[Array], second: list[Array]) -> list[Array]:
        return list(map(np.union1d, first, second, strict=True))

    max_in_flight = max(1, min(context.workers.n_threads, context.budget.free_bytes // BLOCK_READING_BYTES))
    block_ids = context.workers.map(find_ids, new_blocks, max_in_flight)
    new_ids = reduce(merge_ids, block_ids, [_NO_IDS] * len(finders))
    for (reason, find), unseen_ids in zip(finders.items(), new_ids, strict=True):
        # The first block usually has all the columns, which ends the scan.
        blocks = map(store.get_block, reference.blocks)
        while len(unseen_ids):
            if (block := next(blocks, None)) is None:
                return reason
            context.workers.check_stop()
            unseen_ids = np.setdiff1d(unseen_ids, find(block), assume_unique=True)
    return None
