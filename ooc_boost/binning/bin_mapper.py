"""Converting sorted blocks to binned pages. Binning a sorted column is a merge with its cuts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ooc_boost.binning.bundling import NO_BUNDLE, BinLayout
from ooc_boost.binning.feature_stats import merge_in_pairs
from ooc_boost.binning.sketcher import Cuts
from ooc_boost.data.vocabulary import Vocabulary, estimate_vocabulary_bytes
from ooc_boost.fileio.container import EncodedRecord
from ooc_boost.kernels.jit import Array, int64, kernel, uint64
from ooc_boost.params.values import Codec
from ooc_boost.pipeline.page_file import encode_planes, encode_sparse_pairs
from ooc_boost.store.block import Block, Stripe
from ooc_boost.store.columns import find_indices
from ooc_boost.store.sorting import CATEGORY

# While a page is built, a sparse entry is a uint64: feature group << 32 | code << 16 | row.
ROW_MASK = uint64(0xFFFF)
CODE_SHIFT = uint64(16)
_GROUP_SHIFT = uint64(32)
SPARSE_ENTRY_BYTES = 8


@dataclass(frozen=True)
class BinMapper:
    """The mapping from feature values to the codes in a page."""

    ids: Array  # uint64[features]
    cuts: Cuts
    vocabularies: dict[int, Vocabulary]  # by feature id; all other categories share one last bin
    layout: BinLayout

    @property
    def memory(self) -> int:
        vocabulary_bytes = estimate_vocabulary_bytes(self.vocabularies.values())
        return int(self.ids.nbytes) + self.cuts.memory + self.layout.memory + vocabulary_bytes


@dataclass(frozen=True)
class BinnedBlock:
    planes: Array  # uint8[dense groups * width, rows]
    sparse_entries: Array  # uint64, sorted by feature group and code

    @property
    def n_rows(self) -> int:
        return int(self.planes.shape[1])


class BlockSlice(NamedTuple):
    """The rows from `start` to `stop` of a binned block."""

    block: BinnedBlock
    start: int
    stop: int


@kernel
def _bin_stripe(
    stripe: Stripe,
    feature_indices: Array,
    features: Array,
    bundles: Array,
    width: int,
    cuts: tuple[Array, Array],
    out: tuple[Array, Array],
) -> int:
    """Bin the columns of `stripe`, and return the number of sparse entries written.

    `cuts` is (starts, values). `out` is (planes, sparse entries) as in `BinnedBlock`: dense codes are added
    to the planes, and sparse entries are written from index 0.
    """
    cut_starts, cut_values = cuts
    planes, sparse_entries = out
    n_sparse = uint64(0)
    for column, feature_index in enumerate(feature_indices):
        feature = features[feature_index]
        if feature.group < 0:
            continue
        feature_cuts = cut_values[cut_starts[feature_index] : cut_starts[feature_index + 1]]
        n_cuts = uint64(len(feature_cuts))
        is_category = stripe.kinds[column] == CATEGORY
        is_sparse = feature.bundle == NO_BUNDLE
        is_16_bit = not is_sparse and bundles[feature.bundle].n_bytes == 2
        plane = uint64(0 if is_sparse else feature.group * width + bundles[feature.bundle].offset)
        low_plane = planes[plane : plane + uint64(1)]
        high_plane = planes[plane + uint64(1) : plane + uint64(2)]
        base = uint64(feature.base)
        stride = uint64(feature.stride)
        group_bits = uint64(feature.group) << _GROUP_SHIFT
        run = uint64(stripe.run_starts[column])
        run_stop = uint64(stripe.run_starts[column + 1])
        bin_ = uint64(0)
        while run < run_stop:
            # Each iteration consumes all the runs of one bin.
            start = uint64(stripe.entry_starts[run])
            value = stripe.values[run]
            run += uint64(1)
            if is_category:
                bin_ = uint64(value)
            else:
                while bin_ + uint64(1) < n_cuts and feature_cuts[bin_ + uint64(1)] <= value:
                    bin_ += uint64(1)
                if bin_ + uint64(1) == n_cuts:
                    run = run_stop
                while (
                    run + uint64(8) <= run_stop
                    and stripe.values[run + uint64(7)] < feature_cuts[bin_ + uint64(1)]
                ):
                    run += uint64(8)
                while run < run_stop and stripe.values[run] < feature_cuts[bin_ + uint64(1)]:
                    run += uint64(1)
            code = (base + bin_) * stride
            stop = uint64(stripe.entry_starts[run])
            if is_sparse:
                for entry in range(start, stop):
                    sparse_entries[n_sparse + entry - start] = (
                        group_bits | code << CODE_SHIFT | stripe.rows[entry]
                    )
                n_sparse += stop - start
                continue
            for entry in range(start, stop):
                low_plane[0, stripe.rows[entry]] += code
            for entry in range(start, stop if is_16_bit else start):
                high_plane[0, stripe.rows[entry]] = code >> uint64(8)
    return int64(n_sparse)


def encode_categories(block: Block, stripe: Stripe, vocabularies: dict[int, Vocabulary]) -> None:
    """Overwrite the values of the categorical columns of `stripe` with their bins."""
    if not vocabularies:
        return
    for column in np.flatnonzero(stripe.kinds == CATEGORY):
        feature_id = int(stripe.ids[column])
        vocabulary = vocabularies[feature_id]
        names, _ = block.read_categories(feature_id)
        codes = vocabulary.lookup_codes(names)
        runs = slice(stripe.run_starts[column], stripe.run_starts[column + 1])
        stripe.values[runs] = np.where(codes < 0, len(vocabulary), codes)


def bin_block(block: Block, bin_mapper: BinMapper) -> BinnedBlock:
    """Return the codes of all rows of `block`."""
    layout = bin_mapper.layout
    cuts = bin_mapper.cuts.starts, bin_mapper.cuts.values
    planes = np.zeros((layout.dense_row_bytes, block.n_rows), np.uint8)
    groups = layout.features["group"][find_indices(bin_mapper.ids, block.directory.ids)]
    is_sparse = groups >= layout.n_dense_groups
    sparse_entries = np.empty(int(block.directory.n_entries[is_sparse].sum()), np.uint64)
    n_sparse = 0
    for stripe in block.iter_stripes():
        encode_categories(block, stripe, bin_mapper.vocabularies)
        feature_indices = find_indices(bin_mapper.ids, stripe.ids)
        out = planes, sparse_entries[n_sparse:]
        n_sparse += _bin_stripe(
            stripe, feature_indices, layout.features, layout.bundles, layout.width, cuts, out
        )
    return BinnedBlock(planes, sparse_entries)


def group_by_page(
    blocks: Iterable[BinnedBlock], first_row: int, page_row_offsets: Sequence[int]
) -> Iterator[list[BlockSlice]]:
    """Yield the slices of `blocks` that make up each page. The first block starts at `first_row`."""
    remaining_blocks = iter(blocks)
    block = None
    block_start = block_stop = first_row
    for row, page_stop in pairwise(page_row_offsets):
        slices = []
        while row < page_stop:
            if block is None:
                block = next(remaining_blocks)
                block_start = block_stop
                block_stop += block.n_rows
            stop = min(page_stop, block_stop)
            slices.append(BlockSlice(block, row - block_start, stop - block_start))
            row = stop
            if stop == block_stop:
                block = None
        yield slices


@kernel
def _select_sparse_entries(entries: Array, start: int, stop: int, first_row: int, out: Array) -> int:
    """Copy the entries of rows `start` to `stop` to `out`, renumbered from `first_row`; return their count.

    The loop is branchless, so `out` needs capacity for one more entry.
    """
    n_selected = uint64(0)
    for index in range(uint64(len(entries))):
        out[n_selected] = entries[index] + uint64(first_row - start)
        n_selected += uint64((entries[index] & ROW_MASK) - uint64(start) < uint64(stop - start))
    return int64(n_selected)


@kernel
def _merge_sparse_entries(a: Array, b: Array, out: Array) -> None:
    """Merge `a` and `b` into `out` by feature group and code. Ties take from `a` first."""
    i = j = uint64(0)
    while (i < uint64(len(a))) & (j < uint64(len(b))):
        from_a = uint64(a[i] <= b[j] | ROW_MASK)
        out[i + j] = a[i] if from_a else b[j]
        i += from_a
        j = j + uint64(1) - from_a
    tail = a[i:] if i < uint64(len(a)) else b[j:]
    for index in range(uint64(len(tail))):
        out[i + j + index] = tail[index]


def _encode_sparse_groups(
    slices: Sequence[BlockSlice], layout: BinLayout, codec: Codec
) -> list[EncodedRecord]:
    def select_entries(block_slice: BlockSlice, first_row: int) -> Array:
        block, start, stop = block_slice
        # Only the part that is written becomes resident.
        out = np.empty(len(block.sparse_entries) + 1, np.uint64)
        return out[: _select_sparse_entries(block.sparse_entries, start, stop, first_row, out)]

    def merge_entries(a: Array, b: Array) -> Array:
        out = np.empty(len(a) + len(b), np.uint64)
        _merge_sparse_entries(a, b, out)
        return out

    first_rows = accumulate((stop - start for _, start, stop in slices), initial=0)
    entries = merge_in_pairs(map(select_entries, slices, first_rows, strict=False), merge_entries)
    boundaries = (
        np.arange(layout.n_dense_groups + 1, layout.n_feature_groups, dtype=np.uint64) << _GROUP_SHIFT
    )
    groups = np.split(entries, np.searchsorted(entries, boundaries))
    return [encode_sparse_pairs(group.astype(np.uint32), codec) for group in groups]


def encode_page(slices: Sequence[BlockSlice], layout: BinLayout, codec: Codec) -> list[EncodedRecord]:
    """Return one record for each feature group of the page that consists of `slices`."""
    records = []
    for group in range(layout.n_dense_groups):
        group_planes = slice(group * layout.width, (group + 1) * layout.width)
        parts = [block.planes[group_planes, start:stop] for block, start, stop in slices]
        planes = np.concatenate(parts, axis=1) if len(parts) > 1 else np.ascontiguousarray(parts[0])
        records.append(encode_planes(planes, layout.count_16_bit_bundles(group), codec))
    if layout.has_sparse_groups:
        records += _encode_sparse_groups(slices, layout, codec)
    return records
