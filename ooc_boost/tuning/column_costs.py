"""Finding the columns that occupy the most bytes in blocks and in binned pages."""

from dataclasses import dataclass

import numpy as np

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.binning.bundling import NO_BUNDLE
from ooc_boost.binning.feature_stats import FeatureStats
from ooc_boost.kernels.jit import Array
from ooc_boost.params.values import Codec
from ooc_boost.pipeline.page_file import PageFiles, encode_planes
from ooc_boost.store.block import FIRST_STRIPE
from ooc_boost.store.block_writer import encode_block
from ooc_boost.store.reader import BlockSource
from ooc_boost.store.rebuild import to_batch
from ooc_boost.tuning.codec_trials import encode_sparse_group, get_dense_planes, load_page

_MAX_CANDIDATES = 32
# Rough sizes, used only to select the columns to measure.
_BYTES_PER_RUN = 2
_BYTES_PER_ENTRY = 1


@dataclass(frozen=True)
class ColumnCost:
    """The stored bytes of one column per row."""

    name: str
    in_blocks: float
    in_pages: float


def measure_column_costs(
    sample: BlockSource, feature_stats: FeatureStats, bins: BinMapper, pages: PageFiles, codec: Codec
) -> list[ColumnCost]:
    """Return the largest columns, sorted by their size in pages, which every pass reads."""
    in_pages = _measure_page_bytes(feature_stats, bins, pages, codec) / sample.n_rows
    estimated_block_bytes = (
        _BYTES_PER_RUN * feature_stats.n_runs + _BYTES_PER_ENTRY * feature_stats.n_entries
    ) / sample.n_rows
    candidates = np.union1d(
        *(np.argsort(-sizes, kind="stable")[:_MAX_CANDIDATES] for sizes in (in_pages, estimated_block_bytes))
    )
    block = sample.get_block((sample.n_blocks - 1) // 2)
    costs = []
    for feature_index in candidates.tolist():
        encoded = encode_block([to_batch(block, feature_stats.ids[feature_index : feature_index + 1])], codec)
        in_block = sum(record.size for record in encoded.records[FIRST_STRIPE:])
        name = sample.schema.get_feature_name(int(feature_stats.ids[feature_index]))
        costs.append(ColumnCost(name, in_block / block.n_rows, float(in_pages[feature_index])))
    return sorted(costs, key=lambda cost: (-round(cost.in_pages, 2), -cost.in_blocks))


def _measure_page_bytes(
    feature_stats: FeatureStats, bins: BinMapper, pages: PageFiles, codec: Codec
) -> Array:
    """Return each feature's compressed bytes in `pages`.

    Features in one bundle or sparse group divide its bytes in proportion to entries times bits per entry.
    """
    layout = bins.layout
    features = layout.features
    n_bundles = len(layout.bundles)
    sizes = np.zeros(
        n_bundles + layout.n_feature_groups + 1
    )  # of bundles, sparse groups, and unsplittable features
    for page_index in range(pages.n_pages):
        page = load_page(pages, page_index)
        for group_index in range(layout.n_dense_groups):
            planes = get_dense_planes(page, group_index, layout)
            for bundle in np.flatnonzero(layout.bundles["group"] == group_index):
                offset, n_bytes = layout.bundles["offset"][bundle], layout.bundles["n_bytes"][bundle]
                sizes[bundle] += encode_planes(planes[offset : offset + n_bytes], n_bytes // 2, codec).size
        for group_index in range(layout.n_dense_groups, layout.n_feature_groups):
            sizes[n_bundles + group_index] += encode_sparse_group(page, group_index, codec).size
    size_indices = np.where(
        features["bundle"] == NO_BUNDLE, n_bundles + features["group"], features["bundle"]
    )
    size_indices[features["group"] < 0] = len(sizes) - 1
    weights = feature_stats.n_entries * np.log2(np.maximum(features["n_bins"], 2))
    return np.asarray(sizes[size_indices] * weights / np.bincount(size_indices, weights)[size_indices])
