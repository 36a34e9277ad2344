"""The location of each feature's bin in a page, and of its sums in a histogram.

- An exclusive bundle is a run of consecutive features of which no row has more than one. They share one range
  of bin values, whose size is the bundle's radix.
- A feature bundle is an 8-bit or 16-bit code for each row. It holds one exclusive bundle, or several small
  ones as the digits of a mixed-radix number.
- A feature group is the unit that is read from a page. A dense group holds a few feature bundles for every
  row, in row-major order. A sparse group lists (code, row) pairs, sorted by code.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ooc_boost.binning.feature_stats import FeatureStats
from ooc_boost.binning.sketcher import estimate_block_read_bytes
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.block import Stripe
from ooc_boost.store.columns import find_indices
from ooc_boost.store.reader import BlockSource

MAX_GROUP_WIDTH = 32  # bytes of one row in one dense feature group
MAX_CODES = 1 << 16
NO_BUNDLE = -1
# An exclusive bundle is stored densely if, for each bit of its radix, it has an entry per this many rows.
_ROWS_PER_ENTRY_AND_BIT = 64
_BUNDLE_PADDING = 8  # histogram bins after each bundle, so that offsets are not powers of two
_LAYOUT_BYTES_PER_FEATURE = 90
_ENTRY_RANGE_COUNT = 12  # No sparse group spans two of this many ranges with equally many entries.
_MIN_DIVIDED_ENTRIES = 1 << 24

# The value of a feature's exclusive bundle is code // stride % radix, or the code itself if radix is 0. The
# feature's bin is value - base if that is from 0 to n_bins - 1; otherwise the feature is missing.
# "group" is -1 for a feature that cannot be split. "bundle" is NO_BUNDLE for a sparse feature.
FEATURE_DTYPE = np.dtype(
    [("group", "i4"), ("bundle", "i4"), ("n_bins", "i4"), ("base", "u2"), ("stride", "u1"), ("radix", "u1")]
)
# "offset" is the bundle's byte offset in a row of its feature group.
BUNDLE_DTYPE = np.dtype(
    [("group", "i4"), ("offset", "i4"), ("n_codes", "i4"), ("n_bytes", "i4"), ("histogram_offset", "i8")]
)


@dataclass(frozen=True)
class BinLayout:
    """The assignment of features to bundles and feature groups. Dense groups precede sparse groups."""

    features: Array  # FEATURE_DTYPE[features]
    bundles: Array  # BUNDLE_DTYPE[bundles], sorted by group, with the 16-bit ones first in each
    histogram_offsets: Array  # int64[groups + 1]: the start of each feature group in a histogram

    @property
    def n_feature_groups(self) -> int:
        return len(self.histogram_offsets) - 1

    @cached_property
    def n_dense_groups(self) -> int:
        return int(self.bundles["group"].max(initial=-1)) + 1

    @property
    def has_sparse_groups(self) -> bool:
        return self.n_feature_groups > self.n_dense_groups

    @cached_property
    def width(self) -> int:
        """The bytes of a row in each dense group."""
        return int((self.bundles["offset"] + self.bundles["n_bytes"]).max(initial=0))

    @property
    def dense_row_bytes(self) -> int:
        """The bytes of a row in all dense groups together."""
        return self.n_dense_groups * self.width

    def count_16_bit_bundles(self, group: int) -> int:
        """Return the number of 16-bit bundles, with which a row of the dense `group` starts."""
        return int(np.count_nonzero((self.bundles["group"] == group) & (self.bundles["n_bytes"] == 2)))

    @cached_property
    def _code_counts(self) -> Array:
        """The code count of each bundle, followed by a zero that `NO_BUNDLE` indexes."""
        return np.append(self.bundles["n_codes"], 0)

    def count_codes(self, feature_indices: Array) -> Array:
        """Return the code count of each feature's bundle, or the bin count of a sparse feature."""
        bundle_codes = self._code_counts[self.features["bundle"][feature_indices]]
        return np.asarray(np.maximum(self.features["n_bins"][feature_indices], bundle_codes))

    @property
    def memory(self) -> int:
        return int(self.features.nbytes + self.bundles.nbytes)


@kernel
def _record_conflicts(stripe: Stripe, features: Array, last_feature_by_row: Array, conflicts: Array) -> None:
    """Update `last_feature_by_row` and `conflicts` with `stripe`, whose columns are `features`."""
    for column, feature in enumerate(features):
        nearest = conflicts[feature]
        start = stripe.entry_starts[stripe.run_starts[column]]
        stop = stripe.entry_starts[stripe.run_starts[column + 1]]
        for row in stripe.rows[start:stop]:
            nearest = max(nearest, last_feature_by_row[row])
            last_feature_by_row[row] = feature
        conflicts[feature] = nearest


def estimate_conflict_scan_bytes(store: BlockSource, feature_stats: FeatureStats) -> int:
    """Return the memory of each thread of `find_conflicts`."""
    return estimate_block_read_bytes(store, feature_stats) + 8 * len(feature_stats.ids)


def find_conflicts(
    store: BlockSource, feature_stats: FeatureStats, workers: ThreadPool, n_threads: int
) -> Array:
    """Return int32[features]: the nearest lower feature that shares a row with each feature, or -1."""
    n_features = len(feature_stats.ids)
    if not np.any(feature_stats.n_entries[1:] + feature_stats.n_entries[:-1] <= store.n_rows):
        return np.arange(n_features, dtype=np.int32) - 1  # The counts prove that all neighbours conflict.

    def scan_blocks(first_block: int) -> Array:
        conflicts = np.full(n_features, -1, np.int32)
        for block in map(store.get_block, range(first_block, store.n_blocks, n_threads)):
            last_feature_by_row = np.full(block.n_rows, -1, np.int32)
            for stripe in block.iter_stripes():
                workers.check_stop()
                features = find_indices(feature_stats.ids, stripe.ids)
                _record_conflicts(stripe, features, last_feature_by_row, conflicts)
        return conflicts

    return np.asarray(np.maximum.reduce(list(workers.map(scan_blocks, range(n_threads)))))


@kernel
def _assign_runs(sizes: Array, conflicts: Array, capacity: int, run_indices: Array, offsets: Array) -> None:
    """Write each item's run to `run_indices`, and its offset within that run to `offsets`."""
    run = -1
    first_item = 0
    run_size = 0
    for item, size in enumerate(sizes):
        if item == 0 or run_size + size > capacity or conflicts[item] >= first_item:
            run += 1
            first_item = item
            run_size = 0
        run_indices[item] = run
        offsets[item] = run_size
        run_size += size


def _partition_into_runs(sizes: Array, conflicts: Array, capacity: int) -> tuple[Array, Array, Array]:
    """Group consecutive items while their sizes fit in `capacity` and no two of them conflict.

    Returns each item's run, each item's offset in its run, and each run's size.
    """
    run_indices = np.empty_like(sizes)
    offsets = np.empty_like(sizes)
    _assign_runs(sizes, conflicts, capacity, run_indices, offsets)
    return run_indices, offsets, np.bincount(run_indices, sizes).astype(np.int64)


def _pack_bundles(radixes: list[int]) -> tuple[list[int], list[int], list[int]]:
    """Pack exclusive bundles into feature bundles: the smallest join the largest that remains, up to 8 bits.

    Returns each exclusive bundle's feature bundle and stride, and each feature bundle's code count.
    """
    order = sorted(range(len(radixes)), key=radixes.__getitem__)
    bundle_indices = [0] * len(radixes)
    strides = [1] * len(radixes)
    code_counts: list[int] = []
    smallest = 0
    while smallest < len(order):
        largest = order.pop()
        bundle_indices[largest] = len(code_counts)
        n_codes = radixes[largest]
        while smallest < len(order) and n_codes * radixes[order[smallest]] <= 256:
            member = order[smallest]
            bundle_indices[member] = len(code_counts)
            strides[member] = n_codes
            n_codes *= radixes[member]
            smallest += 1
        code_counts.append(n_codes)
    return bundle_indices, strides, code_counts


def _assign_dense_groups(code_counts: list[int]) -> Array:
    """Return BUNDLE_DTYPE[bundles], divided into groups of equal width.

    `code_counts` has the largest first.
    """
    bundles = np.zeros(len(code_counts), BUNDLE_DTYPE)
    bundles["n_codes"] = code_counts
    bundles["n_bytes"] = np.where(bundles["n_codes"] > 256, 2, 1)
    row_bytes = int(bundles["n_bytes"].sum())
    if row_bytes:
        n_groups = -(-row_bytes // MAX_GROUP_WIDTH)
        width = -(-row_bytes // n_groups)
        if n_groups > 1:
            width += width % 2  # A 16-bit bundle must not span two groups.
        byte_offsets = np.cumsum(bundles["n_bytes"]) - bundles["n_bytes"]
        bundles["group"], bundles["offset"] = np.divmod(byte_offsets, width)
        padded_sizes = bundles["n_codes"] + _BUNDLE_PADDING
        bundles["histogram_offset"] = np.cumsum(padded_sizes) - padded_sizes
    return bundles


def _find_entry_limits(n_entries: Array) -> Array:
    """Return conflicts for `_partition_into_runs` that keep frequent sparse features in small groups.

    A group is read once for each batch of its histograms, so one with many entries must have few cells.
    """
    conflicts = np.full(len(n_entries), -1, np.int32)
    total = int(n_entries.sum())
    if total >= _MIN_DIVIDED_ENTRIES:
        limits = np.arange(1, _ENTRY_RANGE_COUNT) * (total // _ENTRY_RANGE_COUNT)
        starts = np.cumsum(n_entries).searchsorted(limits)
        conflicts[starts] = starts
    return conflicts


def estimate_layout_bytes(n_features: int) -> int:
    """Return the peak memory of `build_layout`."""
    return _LAYOUT_BYTES_PER_FEATURE * n_features


def build_layout(
    n_bins: Array, n_entries: Array, n_rows: int, conflicts: Array, reference_entries: Array | None = None
) -> BinLayout:
    """Return the layout for features with these bin and entry counts, and `conflicts` from `find_conflicts`.

    The layout affects page size and speed, but never the trees. If given, `reference_entries` replace
    `n_entries` in dividing the sparse groups, so that added rows leave those unchanged.
    """
    features = np.zeros(len(n_bins), FEATURE_DTYPE)
    features["n_bins"] = n_bins
    features["bundle"] = NO_BUNDLE
    features["group"] = -1
    features["stride"] = 1
    sizes = np.where((n_bins > 1) | (n_entries < n_rows), n_bins, 0).astype(np.int32)

    exclusive_indices, bin_offsets, exclusive_sizes = _partition_into_runs(sizes, conflicts, MAX_CODES - 1)
    exclusive_entries = np.bincount(exclusive_indices, n_entries)
    has_missing = exclusive_entries < n_rows  # Then value 0 means that all its features are missing.
    radixes = exclusive_sizes + has_missing
    is_dense = (exclusive_sizes > 0) & (
        exclusive_entries * _ROWS_PER_ENTRY_AND_BIT >= n_rows * np.log2(np.maximum(radixes, 2))
    )
    bundle_indices, strides, code_counts = _pack_bundles(radixes[is_dense].tolist())
    bundles = _assign_dense_groups(code_counts)

    # The following arrays have an element for each dense feature.
    dense = np.flatnonzero(is_dense[exclusive_indices] & (sizes > 0))
    exclusive = exclusive_indices[dense]
    packed = (np.cumsum(is_dense) - 1)[exclusive]
    bundle = np.array(bundle_indices, np.int64)[packed]
    features["bundle"][dense] = bundle
    features["group"][dense] = bundles["group"][bundle]
    features["base"][dense] = bin_offsets[dense] + has_missing[exclusive]
    features["stride"][dense] = np.array(strides)[packed]
    features["radix"][dense] = np.where(
        radixes[exclusive] < bundles["n_codes"][bundle], radixes[exclusive], 0
    )
    dense_sizes = np.bincount(bundles["group"], bundles["n_codes"] + _BUNDLE_PADDING).astype(np.int64)

    sparse = np.flatnonzero(~is_dense[exclusive_indices] & (sizes > 0))
    group_limits = _find_entry_limits((n_entries if reference_entries is None else reference_entries)[sparse])
    sparse_groups, bin_offsets, sparse_sizes = _partition_into_runs(sizes[sparse], group_limits, MAX_CODES)
    features["group"][sparse] = len(dense_sizes) + sparse_groups
    features["base"][sparse] = bin_offsets
    return BinLayout(features, bundles, np.cumsum(np.concatenate([[0], dense_sizes, sparse_sizes])))
