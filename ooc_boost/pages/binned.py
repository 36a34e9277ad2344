"""Opening a store's binned pages: from the cache, updated after a sync, or built."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ooc_boost.binning.bin_mapper import (
    BinMapper,
)
from ooc_boost.binning.bundling import (
    BinLayout,
)
from ooc_boost.binning.sketcher import Cuts, estimate_block_read_bytes
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.builder import PageBuilder, estimate_entry_bytes
from ooc_boost.pages.cache import (
    BuildPages,
    PageSet,
    PageWriter,
    create_temporary_pages,
    open_cached_pages,
    open_existing_pages,
)
from ooc_boost.pages.kept_bins import ReferenceBins, extend_bins, has_same_codes
from ooc_boost.pages.reuse import compute_synced_row_offsets, match_pages, serialize_origins
from ooc_boost.pages.row_offsets import (
    choose_page_rows,
    compute_page_row_offsets,
    split_into_pages,
)
from ooc_boost.pages.vocabularies import deserialize_vocabularies, serialize_vocabularies, to_cache_key
from ooc_boost.params import values
from ooc_boost.store.derived import REFERENCE_ID_TABLE, PageMetadata, encode_text
from ooc_boost.store.rank_partition import RankLocalStore
from ooc_boost.store.reference import get_origins, get_reference_id, open_reference_blocks

PAGE_FORMAT = 5  # Increment it whenever the bytes of pages or the choice of cuts change.


@dataclass(frozen=True)
class BinningParams:
    """Everything besides the store that the content of binned pages depends on."""

    max_bin: int
    max_categories: int
    page_rows: int
    base_vocabularies: dict[int, Vocabulary]  # of the model that training continues

    @property
    def cache_key_fields(self) -> object:
        vocabularies = to_cache_key(self.base_vocabularies)
        return "binned", PAGE_FORMAT, self.max_bin, self.max_categories, self.page_rows, vocabularies


@dataclass(frozen=True)
class _PagePlan:
    """The bins and the rows of a page set, and the part of them that later syncs keep."""

    bin_mapper: BinMapper
    row_offsets: Array
    block_read_bytes: int
    reference_bins: ReferenceBins
    reference_row_offsets: Array


def _plan_pages(builder: PageBuilder, params: BinningParams) -> _PagePlan:
    """Choose the bins from all rows of the store."""
    stats = builder.compute_feature_stats()
    categories = builder.count_categories(stats, params.max_categories, params.base_vocabularies)
    conflicts = builder.find_feature_conflicts(stats)
    bin_mapper = builder.build_bin_mapper(stats, categories, conflicts, params.max_bin)
    row_offsets = builder.compute_row_offsets(stats, bin_mapper.layout, params.page_rows)
    bins = ReferenceBins.from_mapper(bin_mapper, stats.n_entries, conflicts)
    return _PagePlan(
        bin_mapper, row_offsets, estimate_block_read_bytes(builder.store, stats), bins, row_offsets
    )


def _plan_synced_pages(
    builder: PageBuilder, params: BinningParams, outdated: PageMetadata | None
) -> tuple[_PagePlan, bool]:
    """Keep the bins and the page boundaries of the store's reference.

    `outdated` describes pages with that reference. It saves work, and never changes the plan. Also return
    whether those pages have the plan's codes.
    """
    store = builder.store
    reference, added = open_reference_blocks(store)
    old_mapper = None if outdated is None else deserialize_bin_mapper(outdated)
    if outdated is None or old_mapper is None:
        bins = _plan_pages(replace(builder, store=reference), params).reference_bins
    else:
        bins = ReferenceBins.deserialize(outdated, old_mapper)
    bin_mapper, stats = extend_bins(
        bins, reference.n_rows, replace(builder, store=added), params.max_categories
    )
    row_bytes = bin_mapper.layout.dense_row_bytes
    entry_bytes = estimate_entry_bytes(reference, bins.n_entries, bin_mapper.layout)
    is_compatible = old_mapper is not None and has_same_codes(bin_mapper, old_mapper)
    if outdated is not None and is_compatible:
        reference_offsets = outdated["reference_row_offsets"]
    else:
        reference_offsets = compute_page_row_offsets(reference, row_bytes, entry_bytes, params.page_rows, 1)
    max_rows = choose_page_rows(reference.n_rows, params.page_rows)
    row_offsets = compute_synced_row_offsets(
        store,
        reference_offsets,
        lambda start, stop: split_into_pages(store, start, stop, row_bytes, entry_bytes, max_rows),
    )
    read_bytes = estimate_block_read_bytes(store, stats)
    return _PagePlan(bin_mapper, row_offsets, read_bytes, bins, reference_offsets), is_compatible


def _write_pages(builder: PageBuilder, plan: _PagePlan, writer: PageWriter) -> PageMetadata:
    """Write this rank's pages to `writer`, and return their metadata."""
    store = builder.store
    row_offsets = builder.get_local_row_offsets(plan.row_offsets)
    builder.budget.release()
    builder = replace(builder, budget=builder.budget.subtract(plan.reference_bins.memory))
    codec = values.parse_codec(store.manifest.codec)
    builder.write(plan.bin_mapper, row_offsets, codec, plan.block_read_bytes, writer)
    builder.budget.release()
    return {
        **serialize_bin_mapper(plan.bin_mapper),
        "row_offsets": row_offsets,
        **plan.reference_bins.serialize(),
        REFERENCE_ID_TABLE: encode_text(get_reference_id(store)),
        "reference_row_offsets": plan.reference_row_offsets,
        **serialize_origins(get_origins(store)),
    }


def _plan_update(
    builder: PageBuilder, params: BinningParams, outdated: PageMetadata
) -> tuple[dict[int, int], BuildPages]:
    """The `PlanUpdate` of binned pages."""
    plan, is_compatible = _plan_synced_pages(builder, params, outdated)
    old_indices = match_pages(get_origins(builder.store), plan.row_offsets, outdated) if is_compatible else {}
    return old_indices, partial(_write_pages, builder, plan)


def open_binned_pages(
    builder: PageBuilder,
    params: BinningParams,
    scratch: Path,
    *,
    rebuild: bool = False,
    in_shards: bool = True,
) -> tuple[PageSet, range]:
    """Return a page set, cached or newly built, and the indices of this rank's pages in it.

    Ranks that share a store use its cached pages if it has them. Otherwise each rank builds temporary pages,
    in the store's shards if `in_shards` is set and the store is writable, and in `scratch` if not.
    """
    store = builder.store
    communicator = builder.communicator
    is_synced = store.bin_reference is not None

    def build(writer: PageWriter) -> PageMetadata:
        plan = _plan_synced_pages(builder, params, None)[0] if is_synced else _plan_pages(builder, params)
        return _write_pages(builder, plan, writer)

    is_shared = communicator.size > 1 and not isinstance(store, RankLocalStore)
    if communicator.size > 1:
        # Building is a collective, so no rank may use cached pages unless all ranks can.
        may_reuse = not rebuild and (in_shards or not is_shared)
        cached = open_existing_pages(store, params.cache_key_fields) if may_reuse else None
        with ExitStack() as stack:
            if cached is not None:
                stack.callback(cached.close)
            if communicator.allreduce_min(cached is not None) and cached is not None:
                stack.pop_all()
                return cached, builder.get_local_pages(cached.metadata["row_offsets"])
        rebuild = True
    if is_shared:
        pages = create_temporary_pages(scratch, build, store if in_shards and store.writable else None)
    else:
        plan_update = partial(_plan_update, builder, params) if is_synced else None
        pages = open_cached_pages(
            store, params.cache_key_fields, scratch, build, rebuild=rebuild, plan_update=plan_update
        )
    return pages, range(len(pages.metadata["row_offsets"]) - 1)


def serialize_bin_mapper(bin_mapper: BinMapper) -> PageMetadata:
    """Return `bin_mapper` as arrays for the page cache. The keys are part of `PAGE_FORMAT`."""
    return {
        "ids": bin_mapper.ids,
        "cut_starts": bin_mapper.cuts.starts,
        "cuts": bin_mapper.cuts.values,
        "features": bin_mapper.layout.features,
        "bundles": bin_mapper.layout.bundles,
        "histogram_offsets": bin_mapper.layout.histogram_offsets,
        **serialize_vocabularies(bin_mapper.vocabularies),
    }


def deserialize_bin_mapper(metadata: PageMetadata) -> BinMapper:
    cuts = Cuts(metadata["cut_starts"], metadata["cuts"])
    layout = BinLayout(metadata["features"], metadata["bundles"], metadata["histogram_offsets"])
    return BinMapper(metadata["ids"], cuts, deserialize_vocabularies(metadata), layout)
