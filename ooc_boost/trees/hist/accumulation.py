"""Adding a page's gradients to a worker's histograms."""

import numpy as np

from ooc_boost.binning.bin_mapper import CODE_SHIFT, ROW_MASK
from ooc_boost.kernels.intrinsics import (
    count_trailing_zeros,
    load32,
    load64,
    view_as,
)
from ooc_boost.kernels.jit import Array, inline, int64, subroutine, uint32, uint64
from ooc_boost.pipeline.page_file import Page
from ooc_boost.trees.hist.dense_sums import add_dense_rows, check_overflow, get_contiguous_rows
from ooc_boost.trees.hist.histogram_batch import (
    CHUNK_ROWS,
    GROUP_INDEX,
    MAX_QUEUE_ROWS,
    HistogramBatch,
    ThreadHistograms,
    get_accumulators,
)
from ooc_boost.trees.hist.node_masks import MASK_ROWS, WINDOW_NODES, look_up_ids
from ooc_boost.trees.hist.partitioning import (
    PartitionTable,
    find_first_ids,
    partition_chunk,
    start_partition,
)
from ooc_boost.trees.hist.row_queues import drain_queue, enqueue_rows
from ooc_boost.trees.hist.sparse_sums import add_sparse_groups

_MAX_PREFETCHED_BYTES = 128 << 10  # More would leave the L2 cache before their use.
_MAX_WINDOWS = 8  # With more, a table lookup for each row is faster than SIMD.
_ONE = uint64(1)

# A tree's index, the table to partition its rows by, and its node slots: uint32 by node id, slot << 16 | 1,
# or 0 for a node outside the batch.
TreeTask = tuple[int, PartitionTable, Array]


@inline
def _has_gradient(gradients: Array, row: int, use_int64: bool) -> bool:
    if use_int64:
        offset = row * uint64(16)
        return int64(load64(gradients, offset) | load64(gradients, offset + uint64(8))) != 0
    return uint32(load32(gradients, row * uint64(4))) != 0


@inline
def _fill_slot_bitmap(node_slots: Array, bitmap: Array) -> tuple[int, int]:
    """Set a bit for each node with a slot. Return the id of bit 0, and the windows that the bits span.

    If they span more than _MAX_WINDOWS, `bitmap` is incomplete.
    """
    for index in range(_MAX_WINDOWS * WINDOW_NODES // 8):
        bitmap[index] = 0
    first_id = n_windows = 0
    for node in range(len(node_slots)):
        if node_slots[node]:
            first_id = first_id if n_windows else node
            n_windows = (node - first_id) // WINDOW_NODES + 1
            if n_windows <= _MAX_WINDOWS:
                bitmap[(node - first_id) >> 3] |= 1 << (node - first_id & 7)
    return first_id, n_windows


@subroutine
def _select_rows(
    node_slots: Array,
    slot_bitmap: tuple[Array, tuple[int, int]],
    nodes: Array,
    start: int,
    gradients: Array,
    skip_zeros: bool,
    use_int64: bool,
    out: Array,
) -> int:
    """Write slot << 16 | row to `out` for the rows from `start` whose node has a slot. Return their count.

    `slot_bitmap` has the output and the result of `_fill_slot_bitmap`.
    """
    bitmap, (first_id, n_windows) = slot_bitmap
    n_selected = uint64(0)
    tail_start = uint64(start + (len(nodes) - start & -MASK_ROWS) * (n_windows <= _MAX_WINDOWS))
    for first_row in range(uint64(start), tail_start, uint64(MASK_ROWS)):
        mask = uint64(0)
        for offset in range(0, n_windows * WINDOW_NODES, WINDOW_NODES):
            mask |= look_up_ids(nodes, first_row, first_id + offset, bitmap[offset >> 3 :])
        while mask:
            row = first_row + uint64(count_trailing_zeros(mask))
            mask &= mask - _ONE
            out[n_selected] = node_slots[nodes[row]] + row - _ONE
            n_selected += _ONE
    for row in range(tail_start, uint64(len(nodes))):
        slot_word = node_slots[nodes[row]]
        out[n_selected] = slot_word + row - _ONE
        n_selected += slot_word & _ONE
    if skip_zeros:
        n_candidates = n_selected
        n_selected = uint64(0)
        for index in range(n_candidates):
            candidate = out[n_selected] = out[index]
            n_selected += uint64(_has_gradient(gradients, candidate & ROW_MASK, use_int64))
    return n_selected


@subroutine
def add_page(
    page: Page,
    task: TreeTask,
    nodes: Array,
    gradients: Array,
    skip_zeros: bool,
    batch: HistogramBatch,
    thread: ThreadHistograms,
) -> None:
    """Partition one tree's `nodes` in place, and add the rows whose node has a slot to `thread`.

    `gradients` is the bytes of int16[rows, 2], or of int64[rows, 2] if `batch.use_int64`.
    """
    _, table, node_slots = task
    page_entries = thread.partition_entries
    # Rows that are all in one node need no queue.
    is_root = len(node_slots) == 1 and not skip_zeros
    chunk_rows = MAX_QUEUE_ROWS if is_root else CHUNK_ROWS
    n_selected = uint64(0)
    n_prefetched = 0
    splits = page_entries, table.bitsets, find_first_ids(table)
    bitmap = view_as(thread.scratch[2], np.uint8)
    slot_bitmap = bitmap, _fill_slot_bitmap(node_slots, bitmap)
    if len(table.entries):
        start_partition(page, table, nodes, page_entries)
    for start in range(0, len(nodes), chunk_rows):
        stop = min(start + chunk_rows, len(nodes))
        if len(table.entries):
            partition_chunk(page, batch.row_bytes, splits, nodes[:stop], start)
        if batch.n_dense and not is_root:
            n_selected = _select_rows(
                node_slots,
                slot_bitmap,
                nodes[:stop],
                start,
                gradients,
                skip_zeros,
                batch.use_int64,
                thread.chunk,
            )
        for group in range(batch.n_dense):
            codes = page.buffer[page.spans[batch.groups[group, GROUP_INDEX], 0] :]
            # Additions leave the memory bus idle, so they prefetch the codes that are read next.
            is_last = group == batch.n_dense - 1
            next_offset = page.spans[batch.groups[0 if is_last else group + 1, GROUP_INDEX], 0]
            next_offset += (stop if is_last else start) * batch.row_bytes
            n_prefetched = max(n_prefetched - chunk_rows * batch.row_bytes, 0) * (batch.n_dense == 1)
            remaining = thread.chunk[: stop - start if is_root else int64(n_selected)]
            while len(remaining):
                if is_root:
                    slot = int64(node_slots[0] >> CODE_SHIFT)
                    rows = get_contiguous_rows(codes, gradients, start, stop, batch, thread)
                    remaining = remaining[:0]
                else:
                    last = enqueue_rows(codes, gradients, remaining, batch, thread, group)
                    if last == len(remaining):
                        break
                    slot = int64(remaining[last] >> CODE_SHIFT)
                    rows = drain_queue(batch, thread, group, slot)
                    remaining = remaining[last + 1 :]
                sums = get_accumulators(batch, thread, group, slot)
                n_prefetched += add_dense_rows(
                    rows, batch, group, sums, page.buffer[next_offset + n_prefetched :]
                )
                n_prefetched = min(n_prefetched, _MAX_PREFETCHED_BYTES)
                check_overflow(rows.n_rows, batch, thread, group, slot)
    if batch.n_dense < len(batch.groups):
        add_sparse_groups(page, nodes, node_slots, gradients, batch, thread)
