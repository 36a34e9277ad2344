"""Searching the histogram of one node and one feature group for splits."""

from typing import NamedTuple

import numpy as np

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.binning.bundling import NO_BUNDLE
from ooc_boost.kernels.intrinsics import count_set_bits, make_view_at, with_columns
from ooc_boost.kernels.jit import Array, inline, int64, subroutine, uint64
from ooc_boost.store.columns import find_indices
from ooc_boost.trees.category_search import search_categorical_feature
from ooc_boost.trees.split_gain import Record, SplitParams
from ooc_boost.trees.split_search import (
    create_screen,
    find_zero_bin,
    may_separate,
    screen_boundaries,
    search_boundaries,
)


class FeatureTables(NamedTuple):
    """The arrays that the search reads. A feature's rank is its index in `features_by_group`."""

    features: Array  # FEATURE[features]
    bundles: Array
    features_by_group: Array  # int64: the feature indices, ordered by group
    group_offsets: Array  # int64[groups + 1, 2]: each group's first cell and first rank
    # int64[cells / 64, 2]: a bit for the first cell of each sparse feature, and the rank of the first bit.
    sparse_starts: Array
    vocabulary_sizes: Array  # int32[features]; 0 for numeric features
    cut_offsets: Array
    cuts: Array

    @classmethod
    def from_bins(cls, bins: BinMapper) -> FeatureTables:
        vocabulary_sizes = np.zeros(len(bins.ids), np.int32)
        categorical = find_indices(bins.ids, np.array(list(bins.vocabularies), np.uint64))
        vocabulary_sizes[categorical] = list(map(len, bins.vocabularies.values()))
        layout = bins.layout
        groups, cell_offsets = layout.features["group"], layout.histogram_offsets
        features_by_group = np.argsort(groups, kind="stable")
        rank_offsets = np.searchsorted(groups[features_by_group], np.arange(len(cell_offsets)))

        is_start = np.zeros((cell_offsets[-1] + 63) // 64 * 64 * layout.has_sparse_groups, bool)
        for group in range(layout.n_dense_groups, layout.n_feature_groups):
            features = features_by_group[rank_offsets[group] : rank_offsets[group + 1]]
            is_start[cell_offsets[group] :][layout.features["base"][features]] = True
        start_bits = np.packbits(is_start, bitorder="little").view(np.uint64)
        counts = np.bitwise_count(start_bits).astype(np.int64)
        first_ranks = rank_offsets[layout.n_dense_groups] + np.cumsum(counts) - counts
        return cls(
            layout.features,
            layout.bundles,
            features_by_group,
            np.stack([cell_offsets, rank_offsets], axis=1),
            np.stack([start_bits.view(np.int64), first_ranks], axis=1),
            vocabulary_sizes,
            bins.cuts.starts,
            bins.cuts.values,
        )


class SearchScratch(NamedTuple):
    """One worker's buffers. The first three are zero between calls."""

    sums: Array  # int64[2 * cells of a group]
    packed: Array  # int64[cells of a group]
    is_touched: Array  # bool[features of a group]
    codes: Array  # uint16: the cells that a list has touched
    ranks: Array  # uint16: the features that a list has touched, relative to its group's first rank
    digit_sums: Array  # int64[256, 2]
    floats: Array  # from `allocate_search_scratch`
    integers: Array


@inline
def _sum_by_digit(cells: Array, stride: int, radix: int, sums: Array) -> None:
    """Write to `sums[:radix]` the marginal histogram of the digit code // stride % radix of a bundle."""
    cells = with_columns(cells, 2)
    sums[:radix] = 0
    for first in range(0, len(cells), stride * radix):
        for value in range(radix):
            g = h = 0
            for code in range(uint64(first + value * stride), uint64(first + (value + 1) * stride)):
                g, h = g + cells[code, 0], h + cells[code, 1]
            sums[value, 0] += g
            sums[value, 1] += h


@inline
def find_touched_features(tables: FeatureTables, group: int, codes: Array, scratch: SearchScratch) -> int:
    """Write the features that have `codes` of the sparse `group` to `scratch.ranks`. Return their count."""
    first_cell, first_rank = tables.group_offsets[group]
    starts = with_columns(tables.sparse_starts, 2)
    n_ranks = uint64(0)
    for code in codes:
        cell = uint64(first_cell + code)
        bits = uint64(starts[cell >> uint64(6), 0]) << (~cell & uint64(63))
        rank = uint64(starts[cell >> uint64(6), 1] + count_set_bits(bits) - 1 - first_rank)
        scratch.ranks[n_ranks] = rank
        n_ranks += uint64(not scratch.is_touched[rank])
        scratch.is_touched[rank] = True
    for index in range(n_ranks):
        scratch.is_touched[scratch.ranks[index]] = False
    return int64(n_ranks)


@subroutine
def search_group(
    params: SplitParams,
    tables: FeatureTables,
    group: int,
    cells: Array,
    candidates: tuple[int, Array, Array],
    node: Record,
    best: Record,
    right_categories: Array,
    scratch: SearchScratch,
) -> None:
    """Update `best` and its `right_categories` from `cells`, the int64[cells, 2] of `node` in `group`.

    `candidates` has the count of the features in `scratch.ranks`, or -1 to search all; the monotone direction
    of every feature; and a mask of the group's allowed features, which is empty if all are.
    """
    n_touched, directions, allowed = candidates
    first_cell, first_rank = tables.group_offsets[group]
    feature_indices = tables.features_by_group[first_rank : tables.group_offsets[group + 1, 1]]
    cells = with_columns(cells, 2)
    screen = create_screen(params, node)
    summed_digit = -1  # identifies the contents of `digit_sums`
    for index in range(uint64(len(feature_indices) if n_touched < 0 else n_touched)):
        rank = index if n_touched < 0 else uint64(scratch.ranks[index])
        if len(allowed) and not allowed[rank]:
            continue
        feature_index = feature_indices[rank]
        feature = tables.features[uint64(feature_index)]
        bins = cells
        if feature.bundle != NO_BUNDLE:
            bundle = tables.bundles[feature.bundle]
            bins = cells[bundle.histogram_offset - first_cell :][: bundle.n_codes]
            if feature.radix:
                if summed_digit != feature.bundle * 256 + feature.stride:
                    _sum_by_digit(bins, int64(feature.stride), int64(feature.radix), scratch.digit_sums)
                bins = scratch.digit_sums
                summed_digit = feature.bundle * 256 + feature.stride
        bins = make_view_at(bins, int64(bins.ctypes.data) + 16 * int64(feature.base), feature.n_bins)
        if feature.bundle == NO_BUNDLE and not may_separate(screen, node, best.gain, bins):
            continue
        vocabulary_size = tables.vocabulary_sizes[uint64(feature_index)]
        if vocabulary_size:
            search_categorical_feature(
                params,
                node,
                best,
                right_categories,
                feature_index,
                bins,
                vocabulary_size,
                scratch.floats,
                scratch.integers,
            )
        elif screen_boundaries(screen, node, best.gain, bins, scratch.floats):
            zero_bin = find_zero_bin(params, tables.cuts[tables.cut_offsets[feature_index] :], len(bins))
            direction = directions[feature_index]
            search_boundaries(
                params, node, best, feature_index, direction, len(bins), zero_bin, scratch.floats
            )
