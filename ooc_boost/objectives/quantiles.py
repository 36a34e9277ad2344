"""Exact quantiles of many groups of streamed values, by radix selection.

Each scan builds a histogram of the next digit of the keys that share the known prefix of a group's quantile.
"""

from collections.abc import Callable
from math import ceil

import numpy as np

from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.kernels.vector_math import to_order_key
from ooc_boost.runtime.accumulator_pool import AccumulatorPool, count_copies, reduce_max, reduce_sum
from ooc_boost.runtime.communicator import Communicator

ResidualCallback = Callable[[int, Array, Array, Array | None], None]
ResidualScan = Callable[[ResidualCallback], None]

_MAX_COUNTERS = 2**19
_N_KEYS = 2**32
_NO_WEIGHTS = np.empty(0, np.float32)


def compute_grouped_quantiles(
    for_each_batch: ResidualScan,
    n_workers: int,
    n_groups: int,
    level: float | Array,
    weighted: bool,
    communicator: Communicator,
) -> Array:
    """Return float64[n_groups]: the `level` quantile of each group, or NaN for a group without weight.

    `for_each_batch(callback)` calls `callback(worker, group: int32[n], value: float32[n], weight: float32[n]
    | None)` for the same rows every time, in any batches and order. Rows of group -1 are skipped. Without
    weights the result is numpy's "weibull" quantile; with weights it is the first value whose cumulative
    weight reaches the level. `level` may be an array, with a value for each group.
    """
    weight_scales = (
        _compute_weight_scales(for_each_batch, n_workers, n_groups, communicator) if weighted else np.empty(0)
    )
    groups = np.arange(n_groups)
    keys = np.zeros(n_groups, np.int64)
    digit_bits = _choose_digit_bits(n_groups)
    shifts = range(digit_bits * (31 // digit_bits), -1, -digit_bits)
    for shift in shifts:
        counts, min_key_above = _count_digits(
            for_each_batch, n_workers, weight_scales, keys, shift, communicator
        )
        cumulative = np.cumsum(counts, axis=1, out=counts)
        if shift == shifts[0]:
            totals = cumulative[:, -1].copy()
            target_ranks, fraction = _compute_target_ranks(totals, level, weighted)
        digit = (cumulative >= target_ranks[:, None]).argmax(axis=1)
        next_digit = (cumulative > target_ranks[:, None]).argmax(axis=1)
        next_keys = np.where(cumulative[:, -1] > target_ranks, keys + next_digit, min_key_above)
        target_ranks -= np.where(digit > 0, cumulative[groups, digit - 1], 0)
        keys += digit << shift
        del counts, cumulative
    low, high = _decode_order_keys(keys), _decode_order_keys(np.where(fraction > 0, next_keys, keys))
    with np.errstate(invalid="ignore"):
        return np.where(totals > 0, np.where(low == high, low, low + fraction * (high - low)), np.nan)


def estimate_quantile_memory(n_groups: int, n_workers: int) -> int:
    """Return the peak bytes that `compute_grouped_quantiles` allocates."""
    table_bytes = 8 * n_groups * ((1 << _choose_digit_bits(n_groups)) + 1)
    return (count_copies(table_bytes, n_workers) + 1) * table_bytes + 160 * n_groups


def _choose_digit_bits(n_groups: int) -> int:
    """Return the smallest digit width that needs no more scans than the largest one within _MAX_COUNTERS."""
    max_bits = min(max((_MAX_COUNTERS // max(n_groups, 1)).bit_length() - 1, 3), 16)
    return ceil(32 / ceil(32 / max_bits))


def _compute_target_ranks(totals: Array, level: float | Array, weighted: bool) -> tuple[Array, Array]:
    """Return each quantile's cumulative count, and its interpolation fraction towards the next value."""
    rank = np.ceil(level * totals) if weighted else np.clip(level * (totals + 1), 1, totals)
    return np.clip(rank.astype(np.int64), 1, totals), rank % 1


def _compute_weight_scales(
    for_each_batch: ResidualScan, n_workers: int, n_groups: int, communicator: Communicator
) -> Array:
    """Return for each group a power of two that scales its weights to integers whose sum fits in 62 bits."""
    accumulators = AccumulatorPool((2, n_groups), n_workers)

    def accumulate_batch(_worker: int, group: Array, _value: Array, weight: Array | None) -> None:
        assert weight is not None and len(weight) == len(group)
        with accumulators.borrow() as table:
            _accumulate_weight_stats(group, weight, table[0], table[1].view(np.float64))

    for_each_batch(accumulate_batch)
    n_rows = reduce_sum([table[0] for table in accumulators.get_tables()], communicator)
    max_weight = reduce_max([table[1].view(np.float64) for table in accumulators.get_tables()], communicator)
    weight_scales: Array = np.ldexp(1.0, 62 - np.frexp(n_rows * max_weight)[1])
    return weight_scales


def _count_digits(
    for_each_batch: ResidualScan,
    n_workers: int,
    weight_scales: Array,
    keys: Array,
    shift: int,
    communicator: Communicator,
) -> tuple[Array, Array]:
    """Return each group's histogram of the digit at `shift` from its key on, and the minimum key above it."""
    accumulators = AccumulatorPool((len(keys), 2 ** _choose_digit_bits(len(keys)) + 1), n_workers)

    def accumulate_batch(_worker: int, group: Array, value: Array, weight: Array | None) -> None:
        assert len(value) == len(group)
        with accumulators.borrow() as table:
            _accumulate_digits(
                group, value, _NO_WEIGHTS if weight is None else weight, weight_scales, keys, shift, table
            )

    for_each_batch(accumulate_batch)
    complement = reduce_max([table[:, -1].copy() for table in accumulators.get_tables()], communicator)
    return reduce_sum(accumulators.get_tables(), communicator)[:, :-1], _N_KEYS - complement


def _decode_order_keys(keys: Array) -> Array:
    """Return as float64 the values whose `to_order_key` is `keys`."""
    bits = np.where(keys >= _N_KEYS // 2, keys - _N_KEYS // 2, ~keys).astype(np.uint32)
    return bits.view(np.float32).astype(np.float64)


@kernel
def _accumulate_weight_stats(group: Array, weight: Array, n_rows: Array, max_weight: Array) -> None:
    """Update `n_rows`, int64[n_groups], and `max_weight`, float64[n_groups], with these rows."""
    for row, group_index in enumerate(group):
        if 0 <= group_index < len(n_rows):
            n_rows[group_index] += 1
            max_weight[group_index] = max(max_weight[group_index], weight[row])


@kernel
def _accumulate_digits(
    group: Array, value: Array, weight: Array, weight_scales: Array, keys: Array, shift: int, table: Array
) -> None:
    """Add the rows to `table`, int64[n_groups, n_digits + 1]. Empty `weight_scales` mean unit weights.

    In the last scan, the last column holds _N_KEYS minus the minimum key above the counted digits.
    """
    n_digits = table.shape[1] - 1
    for row, group_index in enumerate(group):
        if not 0 <= group_index < len(keys):
            continue
        key = to_order_key(value[row])
        digit = (key - keys[group_index]) >> shift
        if np.uint64(digit) < np.uint64(n_digits):
            table[group_index, digit] += (
                np.int64(weight[row] * weight_scales[group_index] + 0.5) if len(weight_scales) else 1
            )
        elif shift == 0:
            complement = (_N_KEYS - key) & ~(digit >> 63)  # Branch-free zero for lower keys.
            table[group_index, n_digits] = max(table[group_index, n_digits], complement)
