"""Making a store mirror its sources.

New and changed files are appended to a draft, which an interrupted run resumes. The draft's rows are then put
in the order of the listing, without those of dropped files, and one rename of the manifest commits it all.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, pairwise, starmap
from typing import Any

from ooc_boost.errors import InputError, NoRowsError
from ooc_boost.ingestion.appending import check_groups, open_extending_source, write_new_rows
from ooc_boost.ingestion.drift import find_drift
from ooc_boost.ingestion.fingerprints import compute_data_id, compute_digest, resolve_requested_paths
from ooc_boost.ingestion.numbering import get_block_addresses, list_current_files, renumber_files
from ooc_boost.ingestion.source_changes import (
    SourceChanges,
    find_source_changes,
    report_changes,
    validate_listing,
)
from ooc_boost.ingestion.splicing import (
    compact_files,
    list_block_parts,
    merge_ranges,
    summarize_kept_labels,
    write_partial_blocks,
)
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import format_size
from ooc_boost.store.manifest import MANIFEST, BinReference, Manifest, RowOrigin, SourceEntry
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.reference import OriginIndex, get_origins
from ooc_boost.store.writer import StoreWriter

# A file is compacted when its blocks are less than this fraction of it, so copying never exceeds dropping.
_MIN_USED_FRACTION = 0.5


@dataclass(frozen=True)
class SyncOptions:
    rebin: bool = False  # keep no bins and no dropped rows
    allow_shrink: bool = False  # accept a listing that looks incomplete


def sync_store(
    data: Any, manifest: Manifest, writer: StoreWriter, context: ExecutionContext, options: SyncOptions
) -> None:
    """Give the store whose manifest is `manifest` exactly the rows of the files `data`, in their order."""
    source, input_options = open_extending_source(data, manifest, writer.path, context)
    requested = resolve_requested_paths(data)
    with StoreReader(writer.path, manifest) as old:
        if sum(entry.n_rows for entry in manifest.sources) != old.n_rows:
            raise InputError(
                f"The store {writer.path} has rows that came from memory, so it cannot mirror files. "
                "Replace it with --overwrite."
            )
        changes = find_source_changes(source, old, context)
        table_versions = source.table_versions
        # A table's log lists all its files, and a compaction may replace every one.
        if not table_versions or table_versions.keys() != manifest.table_versions.keys():
            validate_listing(changes, old, allow_shrink=options.allow_shrink)
        has_same_rows = changes.stored_indices == list(range(len(manifest.sources)))
        if has_same_rows and not (options.rebin and manifest.format_version > 1):
            writer.remove_obsolete_files()
            updated = replace(
                manifest, sources=changes.listed, requested=requested, table_versions=table_versions
            )
            if updated != manifest:
                updated.save(writer.path / MANIFEST)
            context.reporter.log_info(f"The store {writer.path} is up to date.")
            return
        report_changes(changes, context.reporter)
        context = replace(context, budget=context.budget.subtract(old.memory))
        writer.shard_block_counts = _count_kept_blocks(old, changes)
        if changes.added:
            write_new_rows(source, changes.added, input_options, manifest, writer, context)
        else:
            shards = writer.get_writable_shards(manifest)
            writer.begin(
                replace(manifest, shards=shards, files=list_current_files(old), reference=None), None
            )
        _select_listed_rows(old, changes, writer, context, rebin=options.rebin)
    compact_files(writer, 1 if options.rebin else _MIN_USED_FRACTION, context)
    draft = writer.draft
    draft.requested = requested
    draft.table_versions = table_versions
    draft.n_appends = 0
    with writer.open_draft() as store:
        if draft.labels.grouped:
            check_groups(store, context)
        draft.data_id = compute_data_id(store)
        if draft.reference is not None:  # The trees depend on it too.
            draft.data_id = compute_digest(draft.data_id, draft.reference.data_id, draft.reference.origins)[
                :32
            ]
        summary = f"{store.n_rows:,} rows in {format_size(store.n_bytes)}"
    writer.publish(keep_reusable_pages=True)
    context.reporter.log_info(f"The store {writer.path} holds {summary}.")


def _get_row_ranges(sources: Sequence[SourceEntry]) -> list[range]:
    return list(starmap(range, pairwise(accumulate((entry.n_rows for entry in sources), initial=0))))


def _count_kept_blocks(old: StoreReader, changes: SourceChanges) -> list[int]:
    """Return, for each shard, the number of its blocks with rows of files that stay."""
    ranges = _get_row_ranges(old.manifest.sources)
    parts = list_block_parts(old, [ranges[index] for index in changes.stored_indices if index is not None])
    counts = Counter(map(old.get_shard, {part.block for part in parts}))
    return [counts[shard] for shard in range(len(old.manifest.shards))]


def _select_listed_rows(
    old: StoreReader, changes: SourceChanges, writer: StoreWriter, context: ExecutionContext, *, rebin: bool
) -> None:
    """Reduce the draft, which has the rows of `old` and then the added ones, to the listed files."""
    sources = writer.draft.sources
    added_indices = count(len(old.manifest.sources))
    order = [next(added_indices) if index is None else index for index in changes.stored_indices]
    source_ranges = _get_row_ranges(sources)
    if not (ranges := merge_ranges(source_ranges[index] for index in order)):
        raise NoRowsError(f"The sources have no rows, so --sync would empty the store {writer.path}.")
    dropped_ranges = [source_ranges[index] for index in sorted(set(range(len(sources))).difference(order))]

    with writer.open_draft() as appended:
        parts = list_block_parts(appended, ranges)
        labels = summarize_kept_labels(appended, parts, list_block_parts(appended, dropped_ranges), context)
        reference = None if rebin else _choose_reference(old, appended, ranges, context)
        block_indices = write_partial_blocks(appended, parts, writer, context)
    # Only the last block may be open, and which one that is has changed.
    open_file_names = {file.name for file in writer.draft.files if file.open_block}
    writer.draft.files = [replace(file, open_block=False) for file in writer.draft.files]

    with writer.open_draft() as spliced:
        addresses = get_block_addresses(spliced)
        new_indices = {addresses[block]: index for index, block in enumerate(block_indices)}
        if reference is not None:
            old_addresses = get_block_addresses(old)
            blocks = [
                new_indices.setdefault(old_addresses[block], len(new_indices)) for block in reference.blocks
            ]
            reference = replace(reference, blocks=blocks)
        files = {file.name: file for store in (old, spliced) for file in renumber_files(store, new_indices)}
    open_file_names &= {addresses[block_indices[-1]].file_name}
    writer.draft = replace(
        writer.draft,
        sources=[
            replace(entry, n_rows=sources[index].n_rows)
            for entry, index in zip(changes.listed, order, strict=True)
        ],
        files=[replace(file, open_block=name in open_file_names) for name, file in files.items()],
        n_blocks=len(block_indices),
        labels=labels,
        reference=reference,
    )


def _choose_reference(
    old: StoreReader, appended: StoreReader, ranges: Sequence[range], context: ExecutionContext
) -> BinReference | None:
    """Return the reference for the rows `ranges` of `appended`, or None if they need new bins.

    Its blocks have their indices in `old`.
    """
    manifest = old.manifest
    index = OriginIndex(
        [*get_origins(old), RowOrigin(compute_data_id(appended), old.n_rows, appended.n_rows)]
    )
    origins = [origin for rows in ranges for origin in index.select_rows(rows.start, rows.stop)]
    reference = manifest.reference or BinReference(
        manifest.data_id, old.n_rows, list(range(old.n_blocks)), manifest.labels, []
    )
    reference = replace(reference, origins=origins)
    new_blocks = map(appended.get_block, appended.find_blocks(old.n_rows, appended.n_rows))
    if reason := find_drift(reference, old, new_blocks, context):
        context.reporter.log_info(f"The next training chooses new bins: {reason}.")
        return None
    context.reporter.log_info("Training keeps the bins of the earlier rows; --rebin chooses new ones.")
    return reference
