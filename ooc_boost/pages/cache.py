"""Page sets that are built once, cached in the store's shards, and shared between runs."""

import hashlib
import itertools
import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ooc_boost.errors import StoreError
from ooc_boost.fileio.container import ContainerReader, ContainerWriter, EncodedRecord
from ooc_boost.fileio.paths import path_exists
from ooc_boost.fileio.permissions import OWNER_ONLY, Permissions
from ooc_boost.pages.reuse import ReusedPages, can_extend_files
from ooc_boost.pipeline.page_file import PageFiles
from ooc_boost.store.derived import PageCacheEntry, PageMetadata, encode_text, evict_pages, is_training_table
from ooc_boost.store.reader import BlockSource
from ooc_boost.store.reference import get_reference_id
from ooc_boost.store.shard_directories import assign_shards, claim_directory
from ooc_boost.store.writer import PROJECTED_SIZE_FACTOR, require_shard_space

_MIN_PAGES_FOR_PROJECTION = 16  # written before their size is extrapolated to check the free disk space


class PageWriter:
    """Distributes pages to one file in each shard, in proportion to `weights`.

    With `reused`, the files exist, and the other pages are appended to them.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        weights: Sequence[float],
        cleanup: ExitStack,
        *,
        unnamed: bool,
        permissions: Permissions = OWNER_ONLY,
        reused: ReusedPages | None = None,
    ) -> None:
        self._weights = weights
        self._reused_shards = reused.get_shard_by_page() if reused else {}
        shard_counts = Counter(self._reused_shards.values())
        self._shard_sequence = assign_shards(weights, [shard_counts[shard] for shard in range(len(weights))])
        self._shard_by_page: list[int] = []
        self._page_counter = itertools.count(1)
        self._files: list[ContainerWriter] = []
        for shard, path in enumerate(paths):
            file = (
                reused.open_writer(shard)
                if reused
                else ContainerWriter(path, for_direct_io=True, unnamed=unnamed, permissions=permissions)
            )
            cleanup.callback(file.abort)
            self._files.append(file)
        self._initial_bytes = sum(file.size for file in self._files)

    def list_missing_pages(self, n_pages: int) -> list[range]:
        """Return the ranges of the pages below index `n_pages` that are not reused."""
        bounds = itertools.pairwise([-1, *sorted(self._reused_shards), n_pages])
        return [range(previous + 1, stop) for previous, stop in bounds if previous + 1 < stop]

    def reserve_pages(self, n_pages: int, min_bytes: float = 0) -> None:
        """Assign shards to the pages below index `n_pages`, and check that `min_bytes` are free on disk.

        Not thread-safe.
        """
        for page in range(len(self._shard_by_page), n_pages):
            shard = self._reused_shards.get(page)
            self._shard_by_page.append(next(self._shard_sequence) if shard is None else shard)
        if min_bytes:
            self._require_space(min_bytes)

    def _require_space(self, size: float) -> None:
        require_shard_space([file.path.parent for file in self._files], self._weights, size, "Deriving pages")

    def add(self, page_index: int, records: Sequence[EncodedRecord]) -> None:
        """Write a reserved page, with one record for each segment. Thread-safe."""
        self._files[self._shard_by_page[page_index]].add(page_index, records)
        n_written = next(self._page_counter)
        if n_written >= _MIN_PAGES_FOR_PROJECTION and n_written.bit_count() == 1:
            remaining_ratio = (len(self._shard_by_page) - len(self._reused_shards)) / n_written - 1
            written_bytes = sum(file.size for file in self._files) - self._initial_bytes
            self._require_space(written_bytes * remaining_ratio * PROJECTED_SIZE_FACTOR)

    def finish(self) -> tuple[list[ContainerReader], int]:
        """Return a reader for each shard, and the page count."""
        # There is no fsync, since pages are checksummed and can be rebuilt.
        return [file.finish_for_reading("page") for file in self._files], len(self._shard_by_page)


type BuildPages = Callable[[PageWriter], PageMetadata]  # writes the pages, and returns their metadata
# Takes the metadata of the pages from before a sync. Returns the old index of each page that is still valid,
# by its new index, and the function that writes the pages which its writer lacks.
type PlanUpdate = Callable[[PageMetadata], tuple[dict[int, int], BuildPages]]


@dataclass(frozen=True)
class PageSet:
    """Open page files, and the named arrays that describe their content."""

    metadata: PageMetadata
    files: PageFiles
    in_shards: bool  # one file in each of the store's shards, as opposed to one file in scratch

    def close(self) -> None:
        self.files.close()


def create_temporary_pages(scratch: Path, build: BuildPages, store: BlockSource | None = None) -> PageSet:
    """Build pages in unnamed files, which are deleted when they are closed or the process dies.

    The files are in the shards of `store` if it is given, and otherwise in `scratch`.
    """
    directories = store.shard_directories if store else [scratch]
    weights = [shard.weight for shard in store.manifest.shards] if store else [1.0]
    with ExitStack() as cleanup:
        paths = [directory / "temporary-pages" for directory in directories]
        writer = PageWriter(paths, weights, cleanup, unnamed=True)
        metadata = _select_training_tables(build(writer))
        pages = PageSet(metadata, PageFiles(*writer.finish()), in_shards=store is not None)
        cleanup.pop_all()
    return pages


def _select_training_tables(metadata: PageMetadata) -> PageMetadata:
    return {name: table for name, table in metadata.items() if is_training_table(name)}


def _get_cache_entry(store: BlockSource, key_fields: object) -> PageCacheEntry:
    """The versions of a synced store that have the same reference share an entry, which is updated."""
    manifest = store.manifest
    shards = [(shard.relative, shard.weight) for shard in manifest.shards]
    key = json.dumps((key_fields, get_reference_id(store), manifest.codec, shards))
    return PageCacheEntry(store.path, store.shard_directories, hashlib.sha256(key.encode()).hexdigest()[:16])


def open_existing_pages(store: BlockSource, key_fields: object) -> PageSet | None:
    """Return the cached page set for `key_fields`, or None if it is missing, outdated or corrupt."""
    entry = _get_cache_entry(store, key_fields)
    with suppress(StoreError), ExitStack() as stack:
        metadata, readers = entry.open(stack)
        data_id = metadata.pop("data_id", encode_text(get_reference_id(store)))
        if data_id.tobytes() != store.manifest.data_id.encode():
            return None
        pages = PageSet(metadata, PageFiles(readers, int(metadata.pop("n_pages")[0])), in_shards=True)
        stack.pop_all()
        store.pages_in_use.add(entry.directory)
        return pages
    return None


def open_cached_pages(
    store: BlockSource,
    key_fields: object,
    scratch: Path,
    build: BuildPages,
    *,
    rebuild: bool = False,
    plan_update: PlanUpdate | None = None,
) -> PageSet:
    """Return the page set for `key_fields`, and build it if it is not cached.

    `key_fields` is a JSON value of everything besides the store that the pages depend on. If the cache cannot
    be written or locked, the new pages are temporary files in `scratch`. `plan_update` replaces `build`
    if the cache has the pages from before a sync.
    """
    entry = _get_cache_entry(store, key_fields)
    if store.writable and (not path_exists(entry.directory) or os.access(entry.directory, os.W_OK)):
        with entry.lock() as is_enforced:
            if is_enforced:  # Otherwise concurrent runs would overwrite each other's files.
                return _open_or_build_pages(store, key_fields, entry, build, plan_update, rebuild=rebuild)
    cached = None if rebuild else open_existing_pages(store, key_fields)
    return cached or create_temporary_pages(scratch, build)


def _open_or_build_pages(
    store: BlockSource,
    key_fields: object,
    entry: PageCacheEntry,
    build: BuildPages,
    plan_update: PlanUpdate | None,
    *,
    rebuild: bool,
) -> PageSet:
    """The caller holds the lock of `entry`."""
    os.utime(entry.directory)  # Eviction is by modification time.
    for directory in store.shard_directories:
        claim_directory(store.path, directory)
    evict_pages(store.path, store.shard_directories)
    if not rebuild and (pages := open_existing_pages(store, key_fields)):
        return pages
    reused = None
    if plan_update is not None and not rebuild and (outdated := _read_outdated_pages(store, entry)):
        old_indices, build = plan_update(outdated.metadata)
        reused = ReusedPages(outdated.files, old_indices)
        del outdated
    permissions = store.permissions
    if reused is not None and can_extend_files(reused, permissions):
        entry.layout.unlink()  # The entry is incomplete while its files change.
    else:
        reused = None
        entry.clear()
    store.pages_in_use.add(entry.directory)
    with ExitStack() as cleanup:
        weights = [shard.weight for shard in store.manifest.shards]
        writer = PageWriter(
            entry.shard_files, weights, cleanup, unnamed=False, permissions=permissions, reused=reused
        )
        metadata = build(writer)
        readers, n_pages = writer.finish()
        files = PageFiles(readers, n_pages)
        cleanup.callback(files.close)
        identity = {"n_pages": np.array([n_pages]), "data_id": encode_text(store.manifest.data_id)}
        entry.publish(metadata | identity, readers, permissions)
        cleanup.pop_all()
    return PageSet(_select_training_tables(metadata), files, in_shards=True)


def _read_outdated_pages(store: BlockSource, entry: PageCacheEntry) -> PageSet | None:
    """Return all tables and the closed files of `entry`, if it has the bins of the store's reference."""
    with suppress(StoreError), ExitStack() as stack:
        if entry.has_bins_of(get_reference_id(store)):
            metadata, readers = entry.open(stack)
            metadata |= entry.read_tables(lambda name: not is_training_table(name))
            return PageSet(metadata, PageFiles(readers, int(metadata["n_pages"][0])), in_shards=True)
    return None
