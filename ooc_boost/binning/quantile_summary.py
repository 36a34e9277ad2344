"""The weighted quantile sketch of Chen and Guestrin (2016), for many features at once.

A summary lists values of a feature with bounds on their ranks. Merging two keeps the larger of their
relative rank errors, and pruning to `size + 1` values adds at most 1 / size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc_boost.kernels.intrinsics import bits_to_float64, float64_to_bits, with_columns
from ooc_boost.kernels.jit import Array, inline, int64, kernel, subroutine, uint64
from ooc_boost.store.block import Stripe

# The columns of a summary: a value, a lower bound on the weight below it, an upper bound on the weight up to
# and including it, and a lower bound on the weight of the value itself.
VALUE, RANK_MIN, RANK_MAX, WEIGHT = range(4)
ENTRY_BYTES = 32


class Summaries(NamedTuple):
    """The summary of `features[i]` is `entries[starts[i] : starts[i + 1]]`."""

    features: Array  # int64, ascending
    starts: Array  # int64[features + 1]
    entries: Array  # float64[entries, 4]

    @classmethod
    def allocate(cls, n_features: int, n_entries: int) -> Summaries:
        return cls(
            np.empty(n_features, np.int64), np.zeros(n_features + 1, np.int64), np.empty((n_entries, 4))
        )

    def truncate(self, n_features: int) -> Summaries:
        """Return a view of the first `n_features` summaries."""
        return Summaries(
            self.features[:n_features], self.starts[: n_features + 1], self.entries[: self.starts[n_features]]
        )


@inline
def _copy_entry(source: Array, source_index: int, out: Array, out_index: int) -> None:
    for column in range(4):
        out[out_index, column] = source[source_index, column]


@subroutine
def prune_into(summary: Array, size: int, out: Array) -> int:
    """Write the ends of `summary`, and the values nearest to `size - 1` evenly spaced ranks, to `out`.

    `summary` is float64[entries, 4] and `out` is float64[size + 1, 4]. Returns the entry count of `out`.
    """
    summary = with_columns(summary, 4)
    out = with_columns(out, 4)
    if len(summary) <= size + 1:
        for index in range(uint64(len(summary))):
            _copy_entry(summary, index, out, index)
        return len(summary)
    _copy_entry(summary, uint64(0), out, uint64(0))
    last = uint64(len(summary) - 1)
    rank_scale = size / (2 * summary[-1, RANK_MAX])
    n_written = uint64(1)
    n_covered_ranks = 0
    for index in range(last):
        # A value is the nearest to the target ranks up to the midpoint of the gap that follows it.
        next_index = index + uint64(1)
        twice_midpoint = summary[index, RANK_MIN] + summary[index, WEIGHT]
        twice_midpoint += summary[next_index, RANK_MAX] - summary[next_index, WEIGHT]
        n_reached_ranks = int64(min(size - 1.0, twice_midpoint * rank_scale))
        _copy_entry(summary, index, out, n_written)
        n_written += uint64((n_reached_ranks > n_covered_ranks) & (index > uint64(0)))
        n_covered_ranks = max(n_covered_ranks, n_reached_ranks)
    _copy_entry(summary, last, out, n_written)
    return int64(n_written) + 1


@subroutine
def merge_into(a: Array, b: Array, out: Array) -> int:
    """Merge two summaries of one feature into `out`, and return its entry count. All are float64[n, 4]."""
    a = with_columns(a, 4)
    b = with_columns(b, 4)
    out = with_columns(out, 4)
    i = j = n_written = uint64(0)
    a_rank_min = b_rank_min = 0.0  # lower bounds on the weight of the values consumed so far
    a_total = a[-1, RANK_MAX] if len(a) else 0.0
    b_total = b[-1, RANK_MAX] if len(b) else 0.0
    while (i < uint64(len(a))) & (j < uint64(len(b))):
        # Branchless, since the CPU cannot predict which input has the next value.
        in_a = uint64(a[i, VALUE] <= b[j, VALUE])
        in_b = uint64(b[j, VALUE] <= a[i, VALUE])
        a_weight = _select_or_zero(in_a, a[i, WEIGHT])
        b_weight = _select_or_zero(in_b, b[j, WEIGHT])
        a_rank_min = max(a_rank_min, _select_or_zero(in_a, a[i, RANK_MIN]))
        b_rank_min = max(b_rank_min, _select_or_zero(in_b, b[j, RANK_MIN]))
        out[n_written, VALUE] = min(a[i, VALUE], b[j, VALUE])
        out[n_written, WEIGHT] = a_weight + b_weight
        out[n_written, RANK_MIN] = a_rank_min + b_rank_min
        a_rank_max = a[i, RANK_MAX] - a[i, WEIGHT] + a_weight
        b_rank_max = b[j, RANK_MAX] - b[j, WEIGHT] + b_weight
        out[n_written, RANK_MAX] = a_rank_max + b_rank_max
        a_rank_min += a_weight
        b_rank_min += b_weight
        i += in_a
        j += in_b
        n_written += uint64(1)
    tail, other_rank_min, other_total = (
        (a[i:], b_rank_min, b_total) if i < uint64(len(a)) else (b[j:], a_rank_min, a_total)
    )
    for k in range(uint64(len(tail))):
        _copy_entry(tail, k, out, n_written + k)
        out[n_written + k, RANK_MIN] += other_rank_min
        out[n_written + k, RANK_MAX] += other_total
    return int64(n_written) + len(tail)


@inline
def _select_or_zero(flag: int, value: float) -> float:
    """Return `value` if the uint64 `flag` is 1, and 0.0 if it is 0, without a branch."""
    return float(bits_to_float64(float64_to_bits(value) & uint64(0) - flag))


@kernel
def _summarize_columns(
    stripe: Stripe, features: Array, weights: Array, size: int, cumulative: Array, out: Summaries
) -> None:
    """Fill `out`. Ranks in a sorted column are exact, so values at evenly spaced ranks are selected directly.

    `weights` is float32[rows], or empty for unit weights. `cumulative` is float64 scratch of the same length.
    """
    n_features = n_entries = 0
    for column, feature in enumerate(features):
        if feature < 0:
            continue
        first_run = stripe.run_starts[column]
        n_runs = stripe.run_starts[column + 1] - first_run
        values = stripe.values[first_run:]
        starts = stripe.entry_starts[first_run:]
        ends = starts[1:]
        if len(weights):
            total = 0.0
            for entry in range(uint64(starts[0]), uint64(starts[n_runs])):
                total += weights[stripe.rows[entry]]
                cumulative[entry - starts[0]] = total
        total = _get_prefix_weight(cumulative, weights, starts[n_runs] - starts[0])
        run = -1
        for step in range(min(n_runs, size + 1)):
            if n_runs <= size + 1 or step == 0 or step == size:
                selected = n_runs - 1 if step == size else step
            else:
                # Linear search for the run that contains `rank`, in strides of 8 and then of 1.
                rank = step * (total / size)
                selected = run
                stride = 8
                while stride:
                    probe = selected + stride - 1
                    if (
                        probe < n_runs - 1
                        and _get_prefix_weight(cumulative, weights, ends[probe] - starts[0]) <= rank
                    ):
                        selected += stride
                    else:
                        stride >>= 3
            if selected > run:
                run = selected
                out_entry = out.entries[n_entries]
                rank_min = _get_prefix_weight(cumulative, weights, starts[run] - starts[0])
                out_entry[VALUE] = values[run]
                out_entry[RANK_MIN] = rank_min
                out_entry[RANK_MAX] = _get_prefix_weight(cumulative, weights, ends[run] - starts[0])
                out_entry[WEIGHT] = out_entry[RANK_MAX] - rank_min
                n_entries += 1
        out.features[n_features] = feature
        out.starts[n_features + 1] = n_entries
        n_features += 1


@inline
def _get_prefix_weight(cumulative: Array, weights: Array, n_entries: int) -> float:
    """Return the weight of the first `n_entries` entries of a column."""
    return float(cumulative[n_entries - uint64(1)]) if len(weights) and n_entries else float(int64(n_entries))


def summarize_stripe(stripe: Stripe, features: Array, weights: Array | None, size: int) -> Summaries:
    """Return a summary of each column whose index in `features` is not negative.

    `weights` is float32[rows].
    """
    n_runs = np.diff(stripe.run_starts)[features >= 0]
    out = Summaries.allocate(len(n_runs), int(np.minimum(n_runs, size + 1).sum()))
    if weights is None:
        weights = np.empty(0, np.float32)
    _summarize_columns(stripe, features, weights, size, np.empty(len(weights)), out)
    return out.truncate(len(n_runs))


def concatenate(parts: Sequence[Summaries]) -> Summaries:
    """Join summaries of disjoint, ascending features."""
    if len(parts) < 2:
        return parts[0] if parts else Summaries.allocate(0, 0)
    starts = np.cumsum(np.concatenate([[0], *(np.diff(part.starts) for part in parts)]))
    features, _, entries = zip(*parts, strict=True)
    return Summaries(np.concatenate(features), starts, np.concatenate(entries))


@kernel
def _merge_features(a: Summaries, b: Summaries, size: int, scratch: Array, out: Summaries) -> tuple[int, int]:
    """Merge `a` and `b` into `out`, and return its feature and entry counts.

    `scratch` holds one feature's summary before pruning. If it is empty, nothing is written, and the entry
    count is an upper bound.
    """
    i = j = n_features = n_entries = 0
    while i < len(a.features) or j < len(b.features):
        in_a = j == len(b.features) or (i < len(a.features) and a.features[i] <= b.features[j])
        in_b = i == len(a.features) or (j < len(b.features) and b.features[j] <= a.features[i])
        left = a.entries[a.starts[i] : a.starts[i + in_a]]
        right = b.entries[b.starts[j] : b.starts[j + in_b]]
        if len(scratch) == 0:
            n_entries += min(len(left) + len(right), size + 1)
        else:
            if len(left) + len(right) <= size + 1:
                n_entries += merge_into(left, right, out.entries[n_entries:])
            else:
                n_merged = merge_into(left, right, scratch)
                n_entries += prune_into(scratch[:n_merged], size, out.entries[n_entries:])
            out.features[n_features] = a.features[i] if in_a else b.features[j]
            out.starts[n_features + 1] = n_entries
        i += in_a
        j += in_b
        n_features += 1
    return n_features, n_entries


def merge(a: Summaries, b: Summaries, size: int) -> Summaries:
    """Merge feature by feature, and prune each result to `size + 1` values."""
    out = Summaries.allocate(*_merge_features(a, b, size, np.empty((0, 4)), a))
    max_entries = sum(int(np.diff(part.starts).max(initial=1)) for part in (a, b))
    n_features, _ = _merge_features(a, b, size, np.empty((max_entries, 4)), out)
    return out.truncate(n_features)
