"""Comparing a listing of source files with a store's, and refusing a listing that looks incomplete."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ooc_boost.errors import InputError
from ooc_boost.fileio.paths import find_existing_ancestor
from ooc_boost.ingestion.comparison import has_stored_rows
from ooc_boost.ingestion.fingerprints import make_source_entry, to_source_file
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import format_size
from ooc_boost.runtime.progress import Reporter
from ooc_boost.sources import Source
from ooc_boost.store.manifest import SourceEntry
from ooc_boost.store.reader import StoreReader

_MIN_LISTED_FRACTION = 0.5  # of the bytes of the store's sources
_FILES_SHOWN = 10


@dataclass(frozen=True)
class SourceChanges:
    listed: list[SourceEntry]  # in the order of the listing
    stored_indices: list[int | None]  # for each of `listed`: the store's source that has its rows, if any
    removed: list[SourceEntry]  # the store's sources whose paths are not listed
    changed: list[SourceEntry]  # the store's sources whose paths have other rows now

    @property
    def added(self) -> list[SourceEntry]:
        """The files to read, which are new or changed."""
        return [entry for entry, index in zip(self.listed, self.stored_indices, strict=True) if index is None]


def find_source_changes(source: Source, store: StoreReader, context: ExecutionContext) -> SourceChanges:
    """Match the files of `source` with those of `store`. A renamed or touched file keeps its rows."""
    stored = store.manifest.sources
    files = source.files
    index_by_file = {to_source_file(entry): index for index, entry in enumerate(stored)}
    stored_indices = [index_by_file.pop(file, None) for file in files]
    unmatched_by_digest = defaultdict(list)
    for index in index_by_file.values():
        unmatched_by_digest[stored[index].digest].append(index)

    def has_same_rows(entry: SourceEntry, index: int) -> bool:
        """The digests are equal, but they omit sidecar files and the bytes between their samples."""
        is_renamed = entry.path != stored[index].path and entry.mtime_ns == stored[index].mtime_ns
        return is_renamed or has_stored_rows(source.select([to_source_file(entry)]), store, index, context)

    unknown_files = [file for file, index in zip(files, stored_indices, strict=True) if index is None]
    new_entries = iter(list(context.workers.map(make_source_entry, unknown_files)))
    listed = []
    for file_index, stored_index in enumerate(stored_indices):
        if stored_index is not None:
            listed.append(stored[stored_index])
            continue
        entry = next(new_entries)
        candidates = unmatched_by_digest[entry.digest]
        if (match := next((index for index in candidates if has_same_rows(entry, index)), None)) is not None:
            candidates.remove(match)
            stored_indices[file_index] = match
            entry = replace(entry, n_rows=stored[match].n_rows)
        listed.append(entry)
    dropped = [stored[index] for index in sorted(set(range(len(stored))).difference(stored_indices))]
    paths = {file.path for file in files}
    return SourceChanges(
        listed,
        stored_indices,
        removed=[entry for entry in dropped if entry.path not in paths],
        changed=[entry for entry in dropped if entry.path in paths],
    )


def validate_listing(changes: SourceChanges, store: StoreReader, *, allow_shrink: bool) -> None:
    """Raise InputError if the listing has none of the store's files, or may be incomplete."""
    stored = store.manifest.sources
    if len(changes.removed) == len(stored):
        raise InputError(
            f"The sources have none of the files of the store {store.path}, such as {stored[0].path}, so "
            "--sync would drop all its rows. Check the paths, or replace the store with --overwrite."
        )
    if allow_shrink:
        return
    for directory in dict.fromkeys(Path(entry.path).parent for entry in changes.removed):
        if mount_point := _find_possible_mount_point(directory):
            raise InputError(
                f"The store {store.path} has rows from files under {mount_point}, which is empty now, as if "
                "a volume were not mounted. Mount it. If the files were deleted, remove that directory, "
                "or pass --allow-shrink."
            )
    listed_bytes, stored_bytes = (
        sum(entry.size for entry in entries) for entries in (changes.listed, stored)
    )
    if listed_bytes < _MIN_LISTED_FRACTION * stored_bytes:
        n_rows = sum(entry.n_rows for entry in changes.removed + changes.changed)
        raise InputError(
            f"The sources have {format_size(listed_bytes)}, and those of the store {store.path} had "
            f"{format_size(stored_bytes)}, so the listing may be incomplete. To drop {n_rows:,} of its "
            f"{store.n_rows:,} rows, pass --allow-shrink."
        )


def _find_possible_mount_point(directory: Path) -> Path | None:
    """Return the nearest existing ancestor of a local `directory` if it is empty and no Hive partition."""
    with contextlib.suppress(OSError):
        if directory.is_absolute():  # Otherwise it is part of a URL.
            ancestor = find_existing_ancestor(directory)
            if "=" not in ancestor.name and not any(ancestor.iterdir()):
                return ancestor
    return None


def report_changes(changes: SourceChanges, reporter: Reporter) -> None:
    """Log the files whose rows will be dropped, and the size of those that will be read."""
    for entries, state in (changes.removed, "removed"), (changes.changed, "changed"):
        if entries:
            n_rows = sum(entry.n_rows for entry in entries)
            lines = [f"Dropping {n_rows:,} rows of {_format_file_count(len(entries), state)}:"]
            lines += [f"  {entry.path} ({entry.n_rows:,} rows)" for entry in entries[:_FILES_SHOWN]]
            if len(entries) > _FILES_SHOWN:
                lines.append(f"  ... and {len(entries) - _FILES_SHOWN:,} more")
            reporter.log_info("\n".join(lines))
    if added := changes.added:
        state = "new or changed" if changes.changed else "new"
        size = format_size(sum(entry.size for entry in added))
        reporter.log_info(f"Adding {_format_file_count(len(added), state)} ({size}).")


def _format_file_count(count: int, state: str) -> str:
    return f"{count:,} {state} {'file' if count == 1 else 'files'}"
