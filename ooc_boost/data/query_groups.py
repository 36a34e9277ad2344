"""Rows of query groups in ranked order: what ranking objectives and ranking metrics share."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.data.schema import MAX_GROUP_ROWS as MAX_GROUP_ROWS
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array, inline, kernel
from ooc_boost.kernels.vector_math import LN2, ONE, exp2, log, to_order_key

MAX_RELEVANCE = 31

_DIGIT_BITS = 12
_DIGITS = ((0, 10), (10, 10), (20, _DIGIT_BITS))  # the shift and width of each digit of a key


@dataclass(frozen=True)
class Queries:
    """Whole groups with at most MAX_GROUP_ROWS rows in all, so that a row index takes 16 bits."""

    rows: slice  # of the batch that these groups come from
    starts: Array  # int64[n_groups + 1], from 0
    score: Array  # float32[n_rows]
    label: Array  # float32[n_rows]
    weight: Array  # float64[n_groups]

    def sort_descending(self, values: Array) -> Array:
        """Return uint16 row indices, sorted by group and then by descending `values`. The sort is stable."""
        order = np.empty(len(values), np.uint16)
        items = np.empty((2, len(values)), np.uint64)
        cursors = np.empty(2**_DIGIT_BITS, np.uint32)
        _sort_groups(values, self.starts, items, cursors, self.starts.astype(np.uint32), order)
        return order

    def compute_gains(self) -> Array:
        """Return 2^label - 1 for each row."""
        gains = np.empty(len(self.label), np.float32)
        _fill_gains(self.label, gains)
        return gains

    def compute_dcg(self, gains: Array, order: Array, top: int) -> Array:
        """Return each group's discounted cumulative gain over the first `top` rows of `order`."""
        dcg = np.empty(len(self.weight))
        _fill_dcg(gains, order, self.starts, get_discounts(), min(top, MAX_GROUP_ROWS), dcg)
        return dcg


def get_group_weights(rows: MarginBatch) -> tuple[Array, Array]:
    """Return the int64 starts and float64 weights of the non-empty query groups."""
    if rows.group_starts is None:
        raise InputError("Ranking needs query groups. Name their column with --group, or use qid: in LibSVM.")
    starts = rows.group_starts[np.append(rows.group_starts[:-1] < rows.group_starts[1:], True)]
    weights = np.ones(len(starts) - 1) if rows.weight is None else rows.weight[starts[:-1]].astype(float)
    return starts, weights


def iter_queries(rows: MarginBatch) -> Iterator[Queries]:
    """Yield the query groups of `rows` in order, as many at a time as fit in `MAX_GROUP_ROWS`."""
    starts, weight = get_group_weights(rows)
    start = 0
    while start < len(weight):
        stop = int(starts.searchsorted(starts[start] + MAX_GROUP_ROWS, "right")) - 1
        if stop == start:
            raise InputError(
                f"A query group has {starts[start + 1] - starts[start]:,} rows, and the limit is "
                f"{MAX_GROUP_ROWS:,}. Check that --group names the column of query ids."
            )
        row_slice = slice(starts[start], starts[stop])
        run_starts = starts[start : stop + 1] - row_slice.start
        yield Queries(
            row_slice, run_starts, rows.margin[0, row_slice], rows.label[row_slice], weight[start:stop]
        )
        start = stop


@cache
def get_discounts() -> Array:
    """Return 1 / log2(rank + 2) for every rank, with padding for loops that round up their length."""
    table = np.empty(MAX_GROUP_ROWS + 64, np.float32)
    _fill_discounts(table)
    return table


@kernel
def _fill_discounts(table: Array) -> None:
    for rank in range(len(table)):
        table[rank] = LN2 / log(rank + 2.0)


@kernel
def _sort_groups(
    values: Array, starts: Array, items: Array, cursors: Array, group_cursors: Array, order: Array
) -> None:
    """Write the row indices to `order` by a radix sort, whose cost does not depend on group sizes.

    `items` is uint64[2, rows] scratch, `cursors` is uint32[2^_DIGIT_BITS] scratch, and `group_cursors` is a
    uint32 copy of `starts` that is overwritten.
    """
    source, target = items[0], items[1]
    first_key = to_order_key(values[0])
    varying_bits = 0
    for group in range(len(starts) - 1):
        for row in range(starts[group], starts[group + 1]):
            key = to_order_key(values[np.uint64(row)])
            varying_bits |= key ^ first_key
            source[np.uint64(row)] = ~key << 32 | group << 16 | row
    for shift, n_bits in _DIGITS:
        mask = (1 << n_bits) - 1
        if not varying_bits >> shift & mask:  # Relevance grades differ only in their top digit.
            continue
        for digit in range(mask + 1):
            cursors[digit] = 0
        for item in source:
            cursors[_extract_bits(item, 32 + shift, mask)] += 1
        total = 0
        for digit in range(mask + 1):
            cursors[digit], total = total, total + cursors[digit]
        for item in source:
            target[_advance_cursor(cursors, _extract_bits(item, 32 + shift, mask))] = item
        source, target = target, source
    for item in source:
        order[_advance_cursor(group_cursors, _extract_bits(item, 16, 0xFFFF))] = item


@inline
def _extract_bits(item: Any, shift: int, mask: int) -> Any:
    return item >> np.uint64(shift) & np.uint64(mask)


@inline
def _advance_cursor(cursors: Array, bucket: Any) -> Any:
    index = cursors[bucket]
    cursors[bucket] = index + 1
    return index


@kernel
def _fill_gains(label: Array, gains: Array) -> None:
    for row in range(len(label)):
        gains[row] = exp2(label[row]) - ONE


@kernel
def _fill_dcg(gains: Array, order: Array, starts: Array, discount: Array, top: int, dcg: Array) -> None:
    for group in range(len(dcg)):
        ranked = order[starts[group] : starts[group + 1]]
        total = 0.0
        for rank in range(min(top, len(ranked))):
            total += np.float64(gains[ranked[rank]]) * discount[rank]
        dcg[group] = total
