"""Appending rows to a store, with the same result as one ingest of all the sources."""

import filecmp
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ooc_boost.errors import InputError
from ooc_boost.ingestion.comparison import has_stored_rows
from ooc_boost.ingestion.fingerprints import (
    has_layout_conflict,
    is_fully_sampled,
    make_source_entry,
    resolve_requested_paths,
    serialize_options,
    to_source_file,
)
from ooc_boost.ingestion.numbering import list_current_files
from ooc_boost.ingestion.writing import IngestWriter
from ooc_boost.params import InputOptions, Settings
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.sources import Source, open_source
from ooc_boost.sources.groups import GroupCheck
from ooc_boost.sources.listing import has_fingerprint
from ooc_boost.store.chunking import count_entries
from ooc_boost.store.manifest import MANIFEST, Manifest, SourceEntry
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.rebuild import to_batch
from ooc_boost.store.writer import StoreWriter
lazy from ooc_boost.sources.table.schema_inference import is_named  # This imports pyarrow.

# The options that may differ between the files of a store.
_PARSING_OPTIONS = {
    "format",
    "delimiter",
    "no_header",
    "skip_lines",
    "decimal",
    "encoding",
    "drop_unlabelled",
    "na_values",
    "thousands",
    "date_format",
    "quote",
    "escape",
}
_COLUMN_LIST_OPTIONS = ("ignore", "categorical")


def append(data: Any, old: Manifest, writer: StoreWriter, context: ExecutionContext) -> None:
    """Add the rows of `data` to the store whose manifest is `old`, skipping files that it already has."""
    source, options = open_extending_source(data, old, writer.path, context)
    if source.table_versions:
        raise InputError(
            "A Delta table moves rows between its files, so --append could repeat them. Use --sync instead."
        )
    added, known_sources = _find_new_files(source, old, writer.path, context)
    has_new_mtimes = known_sources != old.sources
    old = replace(old, sources=known_sources)
    if source.files and not added:
        writer.remove_obsolete_files()
        if has_new_mtimes:
            old.save(writer.path / MANIFEST)
        return
    ingest_writer = write_new_rows(source, added, options, old, writer, context)
    writer.draft.requested = list(dict.fromkeys(old.requested + resolve_requested_paths(data)))
    if old.labels.grouped:
        with writer.open_draft() as store:
            check_groups(store, context)
    ingest_writer.publish()


def open_extending_source(
    data: Any, old: Manifest, path: Path, context: ExecutionContext
) -> tuple[Source, InputOptions]:
    """Open `data` under the schema and options of the store at `path`, which it may extend."""
    if has_layout_conflict(context.settings.store, old, path):
        raise InputError(
            f"The store {path} has other shards or another codec. Leave out --shard and --codec, "
            "or change them first with `ooc-boost reshard`."
        )
    options = resolve_input_options(old, context.settings, path, new_columns=True)
    return open_source(data, options, schema=old.schema, extend=True, budget=context.budget), options


def write_new_rows(
    source: Source,
    added: list[SourceEntry],
    options: InputOptions,
    old: Manifest,
    writer: StoreWriter,
    context: ExecutionContext,
) -> IngestWriter:
    """Write a draft with the rows of `old`, and then those of the files `added` of `source`."""
    if len(added) < len(source.files):
        source = source.select(map(to_source_file, added))
    ingest_writer = IngestWriter(source, writer, context)
    with StoreReader(writer.path, old) as store:
        files = [file for file in list_current_files(store) if not file.open_block]
        has_open_block = any(file.open_block for file in old.files)
        open_block_rows = (
            count_entries(to_batch(store.get_block(store.n_blocks - 1)), (0, 0)) if has_open_block else None
        )
    draft = replace(
        old,
        schema=source.schema,
        options=old.options | {name: serialize_options(options)[name] for name in _COLUMN_LIST_OPTIONS},
        shards=writer.get_writable_shards(old),
        sources=old.sources + added,
        files=files,
        reference=None,
        n_blocks=old.n_blocks - 1 if has_open_block else old.n_blocks,
        n_appends=old.n_appends + 1,
    )
    ingest_writer.write(draft, open_block_rows)
    labels = writer.draft.labels
    if (labels.offset, labels.grouped) != (old.labels.offset, old.labels.grouped):
        raise InputError(
            f"The new rows have offsets or groups, and those in {writer.path} do not. Omit them."
        )
    return ingest_writer


def resolve_input_options(
    manifest: Manifest, settings: Settings, path: Path, *, new_columns: bool = False
) -> InputOptions:
    """Return the store's input options merged with `settings`. Raise InputError if they conflict.

    With `new_columns`, `ignore` and `categorical` may name additional columns that the store lacks.
    """
    saved = Settings.read(manifest.options).inputs
    given = {
        name: value for name, value in vars(settings.inputs).items() if value != getattr(InputOptions, name)
    }
    compatible = set(_PARSING_OPTIONS)
    for option in given.keys() & _COLUMN_LIST_OPTIONS:
        extra = tuple(name for name in given[option] if name not in getattr(saved, option))
        affected = [
            column
            for column in manifest.schema.columns or ()
            if is_named(column.name, extra) and not (option == "categorical" and column.categorical)
        ]
        if not extra or (new_columns and not affected):
            given[option] = getattr(saved, option) + extra
            compatible.add(option)
    conflicts = [
        name for name, value in given.items() if name not in compatible and value != getattr(saved, name)
    ]
    if settings.store.block_rows not in (None, manifest.block_rows):
        conflicts.append("block_rows")
    if conflicts:
        raise InputError(
            f"The store {path} was made with another --{conflicts[0].replace('_', '-')}. "
            "Leave the option out, or ingest the sources again with it."
        )
    return replace(saved, **given)


def _find_new_files(
    source: Source, manifest: Manifest, path: Path, context: ExecutionContext
) -> tuple[list[SourceEntry], list[SourceEntry]]:
    """Return the files to add, and the store's sources with the updated mtimes of touched files."""
    entries = list(context.workers.map(make_source_entry, source.files))
    stored_count = len(manifest.sources)
    known = list(manifest.sources)
    index_by_path = {entry.path: index for index, entry in enumerate(known)}
    indices_by_digest: dict[str, list[int]] = {}
    for index, entry in enumerate(known):
        indices_by_digest.setdefault(entry.digest, []).append(index)

    def has_same_content(entry: SourceEntry, index: int) -> bool:
        """Compare two files whose digests are equal. A digest omits the bytes between its samples."""
        if is_fully_sampled(entry):
            return True
        if entry.path != known[index].path and has_fingerprint(to_source_file(known[index])):
            return filecmp.cmp(entry.path, known[index].path, shallow=False)
        if entry.mtime_ns == known[index].mtime_ns or index >= stored_count:
            return index < stored_count
        with StoreReader(path, manifest) as store:
            return has_stored_rows(source.select([to_source_file(entry)]), store, index, context)

    for entry in entries:
        candidates = indices_by_digest.setdefault(entry.digest, [])
        if entry.path in index_by_path:
            if (index := index_by_path[entry.path]) not in candidates or not has_same_content(entry, index):
                raise InputError(
                    f"{entry.path} has changed since it was added, so appending it could repeat rows. "
                    "Put the new rows in a file of another name, replace its old rows with --sync, "
                    "or ingest everything with --overwrite."
                )
            known[index] = replace(known[index], mtime_ns=entry.mtime_ns)
        elif original := next((known[i] for i in candidates if has_same_content(entry, i)), None):
            context.reporter.warn(f"Leaving out {entry.path}: it is a copy of {original.path}.")
        else:
            candidates.append(len(known))
            known.append(entry)
    if known_count := len(entries) - (len(known) - stored_count):
        context.reporter.log_info(f"{known_count} of {len(entries)} files are in the store already.")
    return known[stored_count:], known[:stored_count]


def check_groups(store: StoreReader, context: ExecutionContext) -> None:
    """Check that each query id is contiguous in the whole store. The source checked only the new rows."""
    scratch = context.settings.resources.scratch or store.path
    with (
        closing(GroupCheck(scratch, lambda _, row: store.locate(row))) as groups,
        closing(
            context.workers.map(
                lambda index: store.get_block(index).read_targets().group, range(store.n_blocks)
            )
        ) as keys,
    ):
        for first_row, block_keys in zip(store.row_starts.tolist(), keys, strict=False):
            assert block_keys is not None
            groups.add(block_keys, 0, first_row)
        groups.finish()
