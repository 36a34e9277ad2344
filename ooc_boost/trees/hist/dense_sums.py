"""Accumulating the rows of one node in a dense feature group.

The kernels process a few bundles at a time, so that the cells being updated stay in the L1 cache.
"""

from typing import NamedTuple

import numpy as np

from ooc_boost.kernels.intrinsics import add_pair, load32, load64, prefetch_to_l2, store64, view_as
from ooc_boost.kernels.jit import Array, inline, inline_view, int64, subroutine, uint64
from ooc_boost.trees.hist.histogram_batch import (
    BUNDLES_8,
    BUNDLES_16,
    BUNDLES_END,
    START,
    STOP,
    UNCHECKED_ROWS,
    HistogramBatch,
    ThreadHistograms,
    flush_accumulator,
    get_queue_index,
    is_near_overflow,
    pack_gradient_pair,
)

_OVERFLOW_CHECK_ROWS = 16_384  # These rows and one more queue add less than 2^30 to either half of a word.
_PREFETCH_BYTES_PER_ROW = uint64(8)
_ONE, _TWO = uint64(1), uint64(2)


class NodeRows(NamedTuple):
    """Rows of one node, as two strided byte arrays."""

    codes: Array
    code_stride: int
    gradients: Array  # for each row, a packed pair or two int64
    gradient_stride: int
    n_rows: int


@inline
def _add_bundles(
    rows: NodeRows, bundles: Array, sums: Array, next_bytes: Array, count: int, bits: int, use_int64: bool
) -> None:
    """Add `rows` to `sums` for `count` adjacent bundles. The last three arguments are constants, to unroll.

    Accumulation leaves the memory bus idle, so the loop also prefetches `next_bytes`.
    """
    words_per_cell = _TWO if use_int64 else _ONE
    last = count - 1
    code_mask = uint64((1 << bits) - 1)
    first_cells = bundles[0, 1], bundles[min(1, last), 1], bundles[min(2, last), 1], bundles[last, 1]
    code_offset = bundles[0, 0]
    gradient_offset = uint64(0)
    prefetch_offset = uint64(0)
    while gradient_offset < rows.n_rows * rows.gradient_stride:
        gradient = load64(rows.gradients, gradient_offset)
        codes = uint64(load32(rows.codes, code_offset) if bits == 8 else load64(rows.codes, code_offset))
        prefetch_to_l2(next_bytes, prefetch_offset)
        for bundle in range(count):
            cell = first_cells[bundle] + (codes >> uint64(bundle * bits) & code_mask)
            if use_int64:
                add_pair(sums, cell * words_per_cell, rows.gradients, gradient_offset)
            else:
                sums[cell] += gradient
        code_offset += rows.code_stride
        gradient_offset += rows.gradient_stride
        prefetch_offset += _PREFETCH_BYTES_PER_ROW


@inline
def _add_all_bundles(
    rows: NodeRows, bundles: Array, sums: Array, next_bytes: Array, bits: int, use_int64: bool
) -> int:
    """Return the bytes of `next_bytes` that were prefetched."""
    n_prefetched = 0
    while len(bundles):
        count = 1
        while count < min(4, len(bundles)) and int64(bundles[count, 0] - bundles[0, 0]) == count * bits // 8:
            count += 1
        count -= count == 3  # Each distinct count is one more loop to compile.
        current = bundles
        bundles = bundles[count:]
        if len(bundles):
            # Deep in a tree, the cells of the next bundles are not in the L2 cache.
            for cell in range(bundles[0, 1], bundles[min(4, len(bundles) - 1), 1], uint64(8)):
                prefetch_to_l2(sums, cell << uint64(use_int64))
        if count == 4:
            _add_bundles(rows, current, sums, next_bytes[n_prefetched:], 4, bits, use_int64)
        elif count == 2:
            _add_bundles(rows, current, sums, next_bytes[n_prefetched:], 2, bits, use_int64)
        else:
            _add_bundles(rows, current, sums, next_bytes[n_prefetched:], 1, bits, use_int64)
        n_prefetched += int64(rows.n_rows * _PREFETCH_BYTES_PER_ROW)
    return n_prefetched


@subroutine
def add_dense_rows(rows: NodeRows, batch: HistogramBatch, group: int, sums: Array, next_bytes: Array) -> int:
    """Add `rows` to `sums`, the accumulators of `batch.groups[group]`.

    Meanwhile prefetch the start of `next_bytes`, and return the size of that part.
    """
    entry = batch.groups[group]
    bundles16 = batch.bundles[entry[BUNDLES_16] : entry[BUNDLES_8]]
    bundles8 = batch.bundles[entry[BUNDLES_8] : entry[BUNDLES_END]]
    if batch.use_int64:
        size = _add_all_bundles(rows, bundles16, sums, next_bytes, 16, True)
        return size + _add_all_bundles(rows, bundles8, sums, next_bytes[size:], 8, True)
    size = _add_all_bundles(rows, bundles16, sums, next_bytes, 16, False)
    return size + _add_all_bundles(rows, bundles8, sums, next_bytes[size:], 8, False)


@inline
def check_overflow(
    n_rows: int, batch: HistogramBatch, thread: ThreadHistograms, group: int, slot: int
) -> None:
    """Count `n_rows` added rows. Every _OVERFLOW_CHECK_ROWS, flush the packed sums that are near overflow."""
    queue = get_queue_index(batch, group, slot)
    entry = batch.groups[group]
    thread.queues[queue, UNCHECKED_ROWS] += n_rows
    if thread.queues[queue, UNCHECKED_ROWS] >= _OVERFLOW_CHECK_ROWS:
        thread.queues[queue, UNCHECKED_ROWS] = 1
        sums = thread.accumulators[slot * batch.n_cells :]
        needs_flush = False
        for cell in range(uint64(entry[START]), uint64(0 if batch.use_int64 else entry[STOP])):
            needs_flush |= is_near_overflow(sums[cell])
        for cell in range(entry[START], entry[STOP] if needs_flush else 0):
            if is_near_overflow(sums[cell]):
                flush_accumulator(batch, slot, cell, sums[cell])
                sums[cell] = 0


@inline_view
def get_contiguous_rows(
    codes: Array, gradients: Array, start: int, stop: int, batch: HistogramBatch, thread: ThreadHistograms
) -> NodeRows:
    """Return up to MAX_QUEUE_ROWS consecutive rows of a page.

    int16 gradients are packed in `thread.chunk`.
    """
    words = gradients[16 * start :]
    stride = uint64(16)
    if not batch.use_int64:
        words = view_as(thread.chunk, np.uint8)
        stride = uint64(8)
        pairs = gradients[4 * start :]
        for row in range(uint64(stop - start)):
            store64(words, row * uint64(8), pack_gradient_pair(pairs, row))
    row_codes = codes[start * batch.row_bytes :]
    return NodeRows(row_codes, uint64(batch.row_bytes), words, stride, uint64(stop - start))
