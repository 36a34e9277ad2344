"""Reducing the workers' sums of one feature group and slot, which leaves those sums zero."""

from ooc_boost.kernels.jit import Array, inline, int64, subroutine, uint64
from ooc_boost.trees.hist.dense_sums import add_dense_rows
from ooc_boost.trees.hist.histogram_batch import (
    MAX_QUEUE_ROWS,
    UNCHECKED_ROWS,
    HistogramBatch,
    ThreadHistograms,
    get_accumulators,
    get_queue_index,
    unpack_gradient_pair,
)
from ooc_boost.trees.hist.row_queues import drain_queue

_MAX_PACKED_ROWS = (1 << 16) - MAX_QUEUE_ROWS  # One more queue cannot overflow the half of a word.
_ONE, _TWO = uint64(1), uint64(2)


@inline
def move_words(source: Array, sums: Array) -> None:
    """Add the start of `source` to `sums`, and zero it."""
    for word in range(uint64(len(sums))):
        sums[word] += source[word]
        source[word] = 0


@inline
def _move_packed_words(packed: Array, sums: Array) -> None:
    for cell in range(uint64(len(sums) // 2)):
        g, h = unpack_gradient_pair(packed[cell])
        packed[cell] = 0
        sums[cell * _TWO] += g
        sums[cell * _TWO + _ONE] += h


@subroutine
def reduce_group(
    batch: HistogramBatch, all_threads: ThreadHistograms, group: int, slot: int, sums: Array, packed: Array
) -> None:
    """Add all workers' accumulators and queued rows to `sums`, the words of the group's cells.

    Each array of `all_threads` has a leading axis for the workers. `packed` is zeroed int64[cells] scratch.
    It takes the rows of a small node, whose accumulators then never have to enter the cache.
    """
    n_packed_rows = 0
    for worker in range(len(all_threads.accumulators)):
        thread = ThreadHistograms(
            all_threads.accumulators[worker],
            all_threads.queue_buffer[worker],
            all_threads.queues[worker],
            all_threads.chunk[worker],
            all_threads.partition_entries[worker],
            all_threads.scratch[worker],
        )
        accumulators = get_accumulators(batch, thread, group, slot)
        is_used = True
        if group < batch.n_dense:
            queue = get_queue_index(batch, group, slot)
            is_used = thread.queues[queue, UNCHECKED_ROWS] > 0
            thread.queues[queue, UNCHECKED_ROWS] = 0
            rows = drain_queue(batch, thread, group, slot)
            if rows.n_rows:
                target = sums if batch.use_int64 else accumulators if is_used else packed
                add_dense_rows(rows, batch, group, target, rows.gradients)
                n_packed_rows += int64(rows.n_rows) * (not (is_used or batch.use_int64))
        if is_used and batch.use_int64:
            move_words(accumulators, sums)
        elif is_used:
            _move_packed_words(accumulators, sums)
        if n_packed_rows >= (1 if worker == len(all_threads.accumulators) - 1 else _MAX_PACKED_ROWS):
            _move_packed_words(packed, sums)
            n_packed_rows = 0
