"""The bins of a synced store: the cuts of its reference, and a layout that also holds the added rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.binning.bundling import build_layout, estimate_layout_bytes
from ooc_boost.binning.feature_stats import FeatureStats
from ooc_boost.binning.sketcher import Cuts
from ooc_boost.data.batch import Strings
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.errors import CorruptionError
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.builder import PageBuilder
from ooc_boost.pages.vocabularies import deserialize_vocabularies, serialize_vocabularies
from ooc_boost.store.derived import REFERENCE_PREFIX, PageMetadata
from ooc_boost.store.manifest import REINGEST_HINT


@dataclass(frozen=True)
class ReferenceBins:
    """The bins that were chosen from some rows, and the statistics that their layout follows from."""

    ids: Array  # uint64[features]
    cuts: Cuts
    vocabularies: dict[int, Vocabulary]
    n_bins: Array  # int32[features]
    n_entries: Array  # int64[features]
    conflicts: Array  # int32[features], from `find_conflicts`

    @classmethod
    def from_mapper(cls, bin_mapper: BinMapper, n_entries: Array, conflicts: Array) -> Self:
        n_bins = bin_mapper.layout.features["n_bins"]
        return cls(bin_mapper.ids, bin_mapper.cuts, bin_mapper.vocabularies, n_bins, n_entries, conflicts)

    @property
    def memory(self) -> int:
        """The bytes that it does not share with a `BinMapper`."""
        return int(self.n_entries.nbytes + self.conflicts.nbytes)

    def serialize(self) -> PageMetadata:
        """Return the tables that `deserialize` needs besides the ids and cuts of a `BinMapper`."""
        tables = {"n_bins": self.n_bins, "n_entries": self.n_entries, "conflicts": self.conflicts}
        tables |= serialize_vocabularies(self.vocabularies)
        return {REFERENCE_PREFIX + name: table for name, table in tables.items()}

    @classmethod
    def deserialize(cls, metadata: PageMetadata, bin_mapper: BinMapper) -> Self:
        tables = {
            name.removeprefix(REFERENCE_PREFIX): table
            for name, table in metadata.items()
            if name.startswith(REFERENCE_PREFIX)
        }
        arrays = tables["n_bins"], tables["n_entries"], tables["conflicts"]
        return cls(bin_mapper.ids, bin_mapper.cuts, deserialize_vocabularies(tables), *arrays)


def extend_bins(
    bins: ReferenceBins, n_reference_rows: int, added: PageBuilder, max_categories: int
) -> tuple[BinMapper, FeatureStats]:
    """Return the bins for the reference's rows and those of `added`, and the statistics of the latter.

    This is a collective.
    """
    n_features = len(bins.ids)
    added.budget.require(
        bins.cuts.memory + bins.memory + estimate_layout_bytes(n_features), "hold the bins of this data"
    )
    no_rows = FeatureStats(bins.ids, *(np.zeros(n_features, dtype) for dtype in ("u1", "i8", "i8")))
    stats = no_rows.merge(added.compute_feature_stats())
    if len(stats.ids) > n_features:
        raise CorruptionError(
            f"The store {added.store.path} is damaged: its reference lacks some columns. {REINGEST_HINT}"
        )
    conflicts = bins.conflicts
    if added.store.n_blocks and np.any(conflicts < np.arange(n_features) - 1):
        conflicts = np.maximum(conflicts, added.find_feature_conflicts(stats))
    vocabularies, n_bins = _extend_vocabularies(bins, added, stats, max_categories)
    n_rows = n_reference_rows + added.store.n_rows
    layout = build_layout(n_bins, bins.n_entries + stats.n_entries, n_rows, conflicts, bins.n_entries)
    return BinMapper(bins.ids, bins.cuts, vocabularies, layout), stats


def _extend_vocabularies(
    bins: ReferenceBins, added: PageBuilder, stats: FeatureStats, max_categories: int
) -> tuple[dict[int, Vocabulary], Array]:
    """Return the vocabularies and the bin count of each feature.

    New categories get bins if all the feature's categories then have one. Otherwise they share the last bin.
    """
    vocabularies = dict(bins.vocabularies)
    n_bins = bins.n_bins.astype(np.int64)
    index_by_id = {id_: int(bins.ids.searchsorted(np.uint64(id_))) for id_ in vocabularies}
    with_shared_bin = {
        id_: vocabulary
        for id_, vocabulary in vocabularies.items()
        if n_bins[index_by_id[id_]] > len(vocabulary)
    }
    added_categories = added.count_categories(stats, max_categories, with_shared_bin)
    for feature_id, added_vocabulary in added_categories.vocabularies.items():
        if feature_id in with_shared_bin:
            continue
        index = index_by_id[feature_id]
        names = sorted({*vocabularies[feature_id].names.tolist(), *added_vocabulary.names.tolist()})
        if max(len(names), added_categories.n_bins[index]) > max_categories:
            n_bins[index] += 1
        elif len(names) > n_bins[index]:
            vocabularies[feature_id] = Vocabulary(Strings.from_iterable(names))
            n_bins[index] = len(names)
    return vocabularies, n_bins


def has_same_codes(first: BinMapper, second: BinMapper) -> bool:
    """Return whether two mappers with the same cuts encode every page alike."""
    return (
        first.vocabularies == second.vocabularies
        and np.array_equal(first.layout.features, second.layout.features)
        and np.array_equal(first.layout.bundles, second.layout.bundles)
    )
