"""Dense rows are copied into a queue for their node, so that a page is read sequentially at every depth."""

from ooc_boost.binning.bin_mapper import CODE_SHIFT, ROW_MASK
from ooc_boost.kernels.intrinsics import copy32, load32, load64, prefetch, store64, with_columns
from ooc_boost.kernels.jit import Array, inline, inline_view, int64, subroutine, uint64
from ooc_boost.trees.hist.dense_sums import NodeRows
from ooc_boost.trees.hist.histogram_batch import (
    CHUNK_PADDING_ROWS,
    QUEUE_PADDING_BYTES,
    QUEUED_BYTES,
    HistogramBatch,
    ThreadHistograms,
    get_queue_index,
    pack_gradient_pair,
)

_PREFETCH_ROWS = uint64(CHUNK_PADDING_ROWS)


@inline
def _get_record_bytes(batch: HistogramBatch) -> int:
    return uint64(batch.row_bytes + (16 if batch.use_int64 else 8))


@inline
def _get_queue_stride(batch: HistogramBatch) -> int:
    return uint64(batch.queue_capacity) * _get_record_bytes(batch) + uint64(QUEUE_PADDING_BYTES)


@subroutine
def enqueue_rows(
    codes: Array, gradients: Array, rows: Array, batch: HistogramBatch, thread: ThreadHistograms, group: int
) -> int:
    """Append `rows`, each slot << 16 | row, to the queues of `thread`, and stop when a queue becomes full.

    Return the index in `rows` of the row that filled its queue, or len(rows).
    """
    row_bytes = uint64(batch.row_bytes)
    record_bytes = _get_record_bytes(batch)
    queue_stride = _get_queue_stride(batch)
    first_queue = get_queue_index(batch, group, 0)
    capacity_bytes = uint64(batch.queue_capacity) * record_bytes
    buffer = thread.queue_buffer[uint64(first_queue) * queue_stride :]
    queues = with_columns(thread.queues[first_queue:], 2)
    for index in range(uint64(len(rows))):
        row = rows[index] & ROW_MASK
        slot = rows[index] >> CODE_SHIFT
        queued_bytes = uint64(queues[slot, QUEUED_BYTES])
        offset = slot * queue_stride + queued_bytes
        prefetch(buffer, offset + uint64(128))
        later_row = load32(rows, (index + _PREFETCH_ROWS) * uint64(4)) & ROW_MASK
        prefetch(codes, later_row * row_bytes)
        prefetch(codes, later_row * row_bytes + row_bytes - uint64(1))
        prefetch(gradients, row * uint64(4) + uint64(512))
        if batch.use_int64:
            store64(buffer, offset, load64(gradients, row * uint64(16)))
            store64(buffer, offset + uint64(8), load64(gradients, row * uint64(16) + uint64(8)))
        else:
            store64(buffer, offset, pack_gradient_pair(gradients, row))
        copy32(buffer, offset + record_bytes - row_bytes, codes, row * row_bytes)
        queues[slot, QUEUED_BYTES] = queued_bytes + record_bytes
        if queued_bytes + record_bytes == capacity_bytes:
            return int64(index)
    return len(rows)


@inline_view
def drain_queue(batch: HistogramBatch, thread: ThreadHistograms, group: int, slot: int) -> NodeRows:
    """Mark a queue as empty, and return its rows, which stay valid until the next `enqueue_rows`."""
    queue = get_queue_index(batch, group, slot)
    record_bytes = _get_record_bytes(batch)
    records = thread.queue_buffer[uint64(queue) * _get_queue_stride(batch) :]
    queued_bytes = thread.queues[queue, QUEUED_BYTES]
    thread.queues[queue, QUEUED_BYTES] = 0
    codes = records[record_bytes - uint64(batch.row_bytes) :]
    return NodeRows(codes, record_bytes, records, record_bytes, queued_bytes // record_bytes)
