"""A histogram of the positive and negative weight by score, built in bounded memory."""

from dataclasses import dataclass

import numpy as np

from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.kernels.search import find_upper_bound
from ooc_boost.kernels.vector_math import to_order_key
from ooc_boost.runtime.accumulator_pool import AccumulatorPool, reduce_max, reduce_sum
from ooc_boost.runtime.communicator import Communicator

LAST_KEY = 2**32 - 1
SLOT_BYTES = 24

_PREFIX_SHIFT = 16
_NO_WEIGHTS = np.empty(0, np.float32)


@dataclass(frozen=True)
class ScoreHistogram:
    """Bins over disjoint score ranges, highest scores first. Keys decrease as scores increase."""

    keys: Array  # uint32[n_bins, 2]: the minimum and maximum key in the bin
    weights: Array  # int64[n_bins, 2]: the positive and negative weight, in fixed point

    def __getitem__(self, bin_indices: Array) -> ScoreHistogram:
        return ScoreHistogram(self.keys.take(bin_indices, axis=0), self.weights.take(bin_indices, axis=0))

    def replace_bins(self, bin_indices: Array, refined: ScoreHistogram) -> ScoreHistogram:
        """Return this histogram with the bins of `refined` instead of those at `bin_indices`."""
        kept = self[np.delete(np.arange(len(self.keys)), bin_indices)]
        combined = ScoreHistogram(
            np.concatenate([kept.keys, refined.keys]), np.concatenate([kept.weights, refined.weights])
        )
        return combined[combined.keys[:, 0].argsort(kind="stable")]

    def merge_unselected(self, bin_indices: Array) -> ScoreHistogram:
        """Keep the bins at `bin_indices`, and merge each run of others into one bin with a single key."""
        starts = np.union1d([0], [bin_indices, np.minimum(bin_indices + 1, len(self.keys) - 1)])
        keys = self.keys.take(starts, axis=0)
        keys[:, 1] = np.where(np.isin(starts, bin_indices), keys[:, 1], keys[:, 0])
        return ScoreHistogram(keys, np.add.reduceat(self.weights, starts))


class ScoreHistogramBuilder:
    """Divides each key range into at most 2^bits equal slots, and accumulates rows into them."""

    def __init__(
        self, ranges: Array, bits: Array, weight_scales: tuple[float, float], n_workers: int
    ) -> None:
        first, last = ranges.T.astype(np.int64)
        shifts = np.maximum(np.frexp(last - first)[1] - bits, 0)
        n_slots = ((last - first) >> shifts) + 1
        offsets = np.cumsum(n_slots) - n_slots
        # A sentinel range beyond every key terminates each search.
        self._ranges = np.vstack([np.stack([first, last, shifts, offsets], axis=1), [LAST_KEY + 1] * 4])
        prefix_counts = np.bincount((last >> _PREFIX_SHIFT) + 1, minlength=(LAST_KEY >> _PREFIX_SHIFT) + 2)
        self._first_range = prefix_counts.cumsum(dtype=np.uint32)
        self._weight_scales = weight_scales
        self._accumulators = AccumulatorPool((int(n_slots.sum()), SLOT_BYTES // 8), n_workers)

    def add(self, score: Array, label: Array, weight: Array | None) -> None:
        """Accumulate float32 rows. `label` is the fraction of a row's weight that is positive."""
        weight = _NO_WEIGHTS if weight is None else weight
        with self._accumulators.borrow() as slots:
            keys = slots.view(np.uint32)
            _accumulate_slots(
                score, label, weight, *self._weight_scales, self._ranges, self._first_range, slots, keys
            )

    def finish(self, communicator: Communicator) -> ScoreHistogram:
        """Reduce over threads and ranks, and return the slots that have rows as bins."""
        tables = self._accumulators.get_tables()
        extremes = reduce_max([table[:, 2].copy().view(np.uint32) for table in tables], communicator)
        occupied = np.flatnonzero(extremes.view(np.uint64))
        keys = extremes.reshape(-1, 2).take(occupied, axis=0)
        np.invert(keys[:, 0], out=keys[:, 0])
        for table in tables:
            table[:, 2] = 0
        return ScoreHistogram(keys, reduce_sum(tables, communicator).take(occupied, axis=0)[:, :2])


@kernel
def _accumulate_slots(
    score: Array,
    label: Array,
    weight: Array,
    positive_scale: float,
    negative_scale: float,
    ranges: Array,
    first_range: Array,
    slots: Array,
    slot_keys: Array,
) -> None:
    """Add the rows to `slots`, int64[n_slots, 3], of which `slot_keys` is the uint32 view.

    A slot holds two int64 weights, then as uint32 the complement of its minimum key, and its maximum key. A
    row of `ranges` is (first key, last key, shift, slot offset). `first_range` maps a key prefix to the first
    range that can contain it. An empty `weight` means unit weights.
    """
    for row in range(len(score)):
        key = LAST_KEY - to_order_key(score[row])
        prefix = np.uint64(key >> _PREFIX_SHIFT)
        low, high = np.int64(first_range[prefix]), np.int64(first_range[prefix + np.uint64(1)])
        # The search is skipped if the first range of the prefix reaches `key`.
        if low < high and ranges[np.uint64(low), 1] < key:
            low = find_upper_bound(ranges[:, 1], low + 1, high, key - 1)
        key_range = ranges[np.uint64(low)]
        if not key_range[0] <= key <= key_range[1]:
            continue
        slot = np.uint64(key_range[3] + ((key - key_range[0]) >> key_range[2]))
        row_weight = np.float64(weight[row]) if len(weight) else 1.0
        slots[slot, 0] += np.int64(row_weight * label[row] * positive_scale + 0.5)
        slots[slot, 1] += np.int64(row_weight * (1.0 - label[row]) * negative_scale + 0.5)
        slot_keys[slot, 4] = max(np.int64(slot_keys[slot, 4]), LAST_KEY - key)
        slot_keys[slot, 5] = max(np.int64(slot_keys[slot, 5]), key)
