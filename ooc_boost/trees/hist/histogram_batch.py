"""The histograms that one pass builds, and each worker's partial sums of them.

A cell is one histogram entry: the gradient and hessian sums of one code of a bundle or sparse group. int16
gradients are accumulated in the two 32-bit halves of one word, which is flushed before it can overflow.
"""

from typing import NamedTuple

import numpy as np

from ooc_boost.kernels.intrinsics import atomic_add, load32
from ooc_boost.kernels.jit import Array, inline, inline_view, int64, uint64

# The columns of HistogramBatch.groups. START and STOP are cell offsets. The group's 16-bit bundles are
# BUNDLES_16 up to BUNDLES_8, and its 8-bit bundles are BUNDLES_8 up to BUNDLES_END.
GROUP_INDEX, START, STOP, BUNDLES_16, BUNDLES_8, BUNDLES_END = range(6)
# The columns of ThreadHistograms.queues.
QUEUED_BYTES = 0
UNCHECKED_ROWS = 1  # rows added since the last overflow check; 0 only while the accumulators are untouched

MAX_QUEUE_ROWS = 1024
QUEUE_PADDING_BYTES = 96  # absorbs the overrun of a copy, and keeps queues out of the same cache sets
CHUNK_ROWS = 2048  # partitioned at once, so that they stay in the L2 cache until they are queued
CHUNK_PADDING_ROWS = 32  # Prefetching reads this far past the selected rows.

_OVERFLOW_BIAS = int64(1 << 62 | 1 << 30)
_OVERFLOW_BITS = uint64(1 << 63 | 1 << 31)
_ONE, _TWO = uint64(1), uint64(2)


class HistogramBatch(NamedTuple):
    """A range of feature groups for a set of nodes. A node's slot is its index in that set."""

    groups: Array  # int64[groups, 6], dense groups first; cell offsets are relative to the first group
    n_dense: int
    bundles: Array  # uint64[bundles, 2]: the byte offset in a row, and the cell offset in its group
    row_bytes: int  # in each dense group
    n_cells: int  # for each slot
    use_int64: bool
    queue_capacity: int  # in rows
    uses_lists: bool  # whether its groups, all sparse then, are listed instead of summed
    # int64, zero between batches: the lists, or a pair for each slot and cell that all workers may add to.
    shared_words: Array
    is_flushed: Array  # bool[slots]: whether a slot has sums in `shared_words`
    list_heads: Array  # int64[1 + groups * slots] with `uses_lists`: the words in use, and each list's start


class ThreadHistograms(NamedTuple):
    """One worker's partial sums and scratch. Between batches, `accumulators` and `queues` are zero."""

    accumulators: Array  # int64[slots * n_cells], or twice as many for int64 gradients
    queue_buffer: Array  # uint8: a queue of (gradient, codes) records for each dense group and slot
    queues: Array  # uint32[dense groups * slots, 2]
    chunk: Array  # uint32[CHUNK_ROWS]: the selected rows of a chunk, or at the root its packed gradients
    partition_entries: Array  # uint32[nodes, 4]: PartitionTable.entries, bound to the current page
    scratch: Array  # int64[3, rows]: a word for each row, the selected entries, and a table by node or slot


@inline_view
def get_accumulators(batch: HistogramBatch, thread: ThreadHistograms, group: int, slot: int) -> Array:
    """Return a view of `thread.accumulators` that starts at the first cell of `group` in `slot`."""
    return thread.accumulators[(slot * batch.n_cells + batch.groups[group, START]) * (1 + batch.use_int64) :]


@inline
def get_queue_index(batch: HistogramBatch, group: int, slot: int) -> int:
    """Return the row of `ThreadHistograms.queues` for a dense group and a slot."""
    return group * len(batch.is_flushed) + slot


@inline
def pack_gradient_pair(gradients: Array, row: int) -> int:
    """Return g * 2^32 + h for one row of `gradients`, the bytes of int16[rows, 2]."""
    pair = load32(gradients, row * uint64(4))
    return (int64(np.int16(pair)) << 32) + int64(np.int16(pair >> 16))


@inline
def unpack_gradient_pair(word: int) -> tuple[int, int]:
    """Return the g and h of a sum of packed pairs."""
    h = int64(np.int32(word))
    return (word - h) >> 32, h


@inline
def is_near_overflow(word: int) -> bool:
    """Return whether either half of a packed sum has reached a magnitude of 2^30."""
    return uint64(word + _OVERFLOW_BIAS) & _OVERFLOW_BITS != 0


@inline
def flush_accumulator(batch: HistogramBatch, slot: int, cell: int, word: int) -> None:
    """Add a packed sum to `batch.shared_words` atomically. The caller zeroes the accumulator."""
    g, h = unpack_gradient_pair(word)
    target = uint64(int64(slot) * batch.n_cells + int64(cell)) * _TWO
    atomic_add(batch.shared_words, target, g)
    atomic_add(batch.shared_words, target + _ONE, h)
    batch.is_flushed[slot] = True
