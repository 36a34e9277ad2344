"""Removing a store's obsolete files, and measuring its disk usage. Foreign files are never removed."""

from pathlib import Path

from ooc_boost.fileio.atomic_write import remove_temporary_files
from ooc_boost.fileio.container import translate_write_errors
from ooc_boost.fileio.paths import path_exists
from ooc_boost.store.derived import PAGE_FILE
from ooc_boost.store.manifest import BLOCK_FILE, JOURNAL, MANIFEST, Manifest
from ooc_boost.store.shard_directories import (
    find_orphaned_directories,
    get_owned_directories,
    get_shard_directories,
    list_matching,
    remove_if_unused,
    remove_matching,
    sum_file_sizes,
)


def load_manifests(store: Path) -> tuple[Manifest | None, Manifest | None]:
    """Return the published manifest and the journal; None for one that is absent or corrupt."""
    return Manifest.try_load(store / MANIFEST), Manifest.try_load(store / JOURNAL)


def _get_file_names(manifest: Manifest | None) -> set[str]:
    return {file.name for file in manifest.files} if manifest else set()


def remove_obsolete_files(store: Path, *, keep_journal: bool) -> None:
    """Remove the block files that neither the manifest nor, with `keep_journal`, the journal lists.

    The caller must hold a lock that excludes other writers. Both manifests are read from disk, since a write
    that raised an error may still have taken effect.
    """
    manifest, journal = load_manifests(store)
    if manifest is None and path_exists(store / MANIFEST):
        return  # A corrupt manifest may list any of the files.
    referenced_names = _get_file_names(manifest) | _get_file_names(journal if keep_journal else None)
    current_directories = get_shard_directories(store, manifest) if manifest else []
    directories = get_owned_directories(store, (manifest, journal))
    with translate_write_errors(store):
        if not keep_journal:
            directories += find_orphaned_directories(store, store, directories + current_directories)
        for directory in directories:
            remove_matching(directory, BLOCK_FILE, referenced_names)
            if not keep_journal and directory not in current_directories:
                remove_matching(directory, PAGE_FILE)
                remove_if_unused(directory)
        for name in (MANIFEST, JOURNAL):
            remove_temporary_files(store / name)
        if not keep_journal:
            (store / JOURNAL).unlink(missing_ok=True)


def count_unpublished_bytes(store: Path) -> int:
    """Return the size of the finished files from which an interrupted writer can resume."""
    manifest, journal = load_manifests(store)
    if journal is None or journal.job is None:
        return 0
    directories = get_shard_directories(store, journal)
    published_names = _get_file_names(manifest)
    return sum_file_sizes(
        directories[file.shard] / file.name for file in journal.files if file.name not in published_names
    )


def count_directory_bytes(directory: Path) -> int:
    """Return the size of the block and page files in a shard directory."""
    return sum_file_sizes(list_matching(directory, BLOCK_FILE) + list_matching(directory, PAGE_FILE))


def count_store_bytes(store: Path) -> int:
    """Return the size of the blocks and pages that deleting `store` frees, even if it is corrupt."""
    directories = get_owned_directories(store, load_manifests(store))
    return sum(map(count_directory_bytes, directories + find_orphaned_directories(store, store, directories)))
