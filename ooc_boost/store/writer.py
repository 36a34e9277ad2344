"""Modifying a store. New files are written beside the old ones, and renaming the manifest commits them."""

import contextlib
import itertools
import math
import secrets
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from ooc_boost.errors import CorruptionError, InputError, StoreError
from ooc_boost.fileio.atomic_write import sync_directory
from ooc_boost.fileio.container import ContainerWriter, EncodedRecord, translate_write_errors
from ooc_boost.fileio.locks import DirectoryLock
from ooc_boost.fileio.paths import find_existing_ancestor, is_directory, path_exists
from ooc_boost.fileio.permissions import Permissions
from ooc_boost.runtime.memory import format_size
from ooc_boost.store.cleanup import count_unpublished_bytes, load_manifests, remove_obsolete_files
from ooc_boost.store.derived import evict_pages
from ooc_boost.store.manifest import JOURNAL, MANIFEST, REINGEST_HINT, FileEntry, Manifest, ShardEntry
from ooc_boost.store.reader import StoreBusyError, StoreReader, open_block_file, require_shard
from ooc_boost.store.shard_directories import (
    assign_shards,
    claim_directory,
    get_owned_directories,
    get_shard_directories,
    is_directory_owner,
    locate_shards,
)

PROJECTED_SIZE_FACTOR = 0.7  # scales an extrapolated size, since later rows may compress better
_WRITER_MARKER = ".ooc-writer"  # exists while a writer runs on a file system without locks
_MIN_SEGMENT_BYTES = 256 << 20
_MAX_LOST_FRACTION = 1 / 8  # of the work so far, that a killed process may lose


def generate_token() -> str:
    return secrets.token_hex(8)


def require_disk_space(requirements: Sequence[tuple[Path, float]], purpose: str) -> None:
    """Raise StoreError unless each device has space for the sum of its (directory, bytes) `requirements`."""
    by_device: dict[int, tuple[Path, float]] = {}
    for directory, size in requirements:
        existing = find_existing_ancestor(directory)
        device = existing.stat().st_dev
        by_device[device] = existing, size + by_device.get(device, (existing, 0))[1]
    for directory, size in by_device.values():
        if size > (free := shutil.disk_usage(directory).free):
            raise StoreError(
                f"{purpose} needs at least {format_size(size)} in {directory}, which has {format_size(free)} "
                "free. Free some space, or choose other directories with --shard, --store or --scratch."
            )


def require_shard_space(
    directories: Sequence[Path], weights: Sequence[float], size: float, purpose: str
) -> None:
    """Raise StoreError unless `size` bytes, divided by `weights`, fit in `directories`."""
    sizes = [size * weight / sum(weights) for weight in weights]
    require_disk_space(list(zip(directories, sizes, strict=True)), purpose)


class StoreWriter:
    """Holds a store's exclusive lock, and writes its block files and manifests.

    `published` is the current manifest, or None if it is absent or corrupt. A write is `begin`, which sets
    `draft`, then `add` for each block, then `publish`. `save_progress` ends a segment by recording its files
    in the journal.
    """

    def __init__(self, path: Path, *, durable: bool = True, segment_seconds: float = math.inf) -> None:
        """Without `durable`, nothing is synced, and the store may not survive a power failure."""
        self.path = path
        self._durable = durable
        self._segment_seconds = segment_seconds
        if path_exists(path) and not is_directory(path):
            raise InputError(f"{path} is a file, and a store needs a directory. Choose another --store.")
        self._has_begun = False
        # If set before `begin`, new blocks balance these block counts of the shards.
        self.shard_block_counts: Sequence[int] = ()
        self._removable_directories = [
            directory for directory in (path, *path.parents) if not path_exists(directory)
        ]
        self._open_files: dict[tuple[int, bool], ContainerWriter] = {}
        self._open_files_lock = threading.Lock()
        self._lock = DirectoryLock(path)
        with contextlib.ExitStack() as stack:
            stack.callback(self._remove_empty_directories)
            with translate_write_errors(path):
                self._acquire_lock(stack)
            self.published, self._journal = load_manifests(path)
            self._cleanup = stack.pop_all()

    def _acquire_lock(self, stack: contextlib.ExitStack) -> None:
        is_acquired = False
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Another writer has just deleted the store.
            is_acquired = self._lock.acquire(exclusive=True)
        if not is_acquired:
            raise StoreBusyError(
                f"Another process is using the store {self.path}. Try again when it is done."
            )
        stack.callback(self._release_lock)
        if not self._lock.is_enforced:
            marker = self.path / _WRITER_MARKER
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                raise StoreError(
                    f"Another process may be writing the store {self.path}, whose file system has no locks. "
                    f"If none is running, remove {marker} and try again."
                ) from None
            stack.callback(marker.unlink, missing_ok=True)

    def _release_lock(self) -> None:
        with contextlib.closing(self._lock), contextlib.suppress(OSError):
            if not any(path_exists(self.path / name) for name in (MANIFEST, JOURNAL)):
                self._lock.remove()

    def _remove_empty_directories(self) -> None:
        with contextlib.suppress(OSError):
            for directory in self._removable_directories:
                directory.rmdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # A failed cleanup must not mask the original error. The next writer removes the remaining files.
        with contextlib.suppress(OSError, StoreError), self._cleanup:
            for file in self._open_files.values():
                file.abort()
            if error_type is not None and self._has_begun:
                # Invalid input must be changed before a retry, so its finished blocks cannot be reused.
                can_resume = not issubclass(error_type, InputError) and count_unpublished_bytes(self.path) > 0
                remove_obsolete_files(self.path, keep_journal=can_resume)

    def begin(self, draft: Manifest, job_digest: str | None) -> Manifest:
        """Start writing `draft`, or resume a journal with the same `job_digest`. Return the one in use."""
        journal = self._journal
        n_counted_blocks = draft.n_blocks if self.shard_block_counts else 0
        if (
            journal is not None
            and job_digest is not None
            and journal.job == job_digest
            and self._has_valid_files(journal)
        ):
            draft = journal
        else:
            known = [manifest for manifest in (self.published, journal) if manifest is not None]
            former = dict.fromkeys(location for manifest in known for location in manifest.shard_locations)
            draft = replace(
                draft, store_id=(*known, draft)[0].store_id, job=job_digest, former_shards=list(former)
            )
            if not draft.files and self._find_foreign_directories(draft):
                draft.store_id = generate_token()
        self._require_ownership(draft)
        self.draft = draft
        self.directories = get_shard_directories(self.path, draft)
        self._has_begun = True
        old_sources = set(self.published.sources if self.published else ())
        new_paths = [Path(source.path) for source in draft.sources if source not in old_sources]
        self._permissions = Permissions.from_paths([self.path / MANIFEST, *new_paths])
        draft.save(self.path / JOURNAL, durable=self._durable, permissions=self._permissions)
        if journal is not None:
            remove_obsolete_files(self.path, keep_journal=True)
        for directory in self.directories:
            claim_directory(self.path, directory, durable=self._durable)
        shards = assign_shards([shard.weight for shard in draft.shards], self.shard_block_counts)
        self._shard_sequence = itertools.islice(shards, draft.n_blocks - n_counted_blocks, None)
        self._begun_at = self._saved_at = time.monotonic()
        self.written_bytes = 0  # in finished files
        return draft

    def get_writable_shards(self, manifest: Manifest) -> list[ShardEntry]:
        """Return the current shards of `manifest` for writing.

        A missing directory is an error, not created.
        """
        for directory in get_shard_directories(self.path, manifest):
            require_shard(self.path, directory, REINGEST_HINT)
        self._require_ownership(manifest)
        return locate_shards(self.path, manifest)

    def _require_ownership(self, manifest: Manifest) -> None:
        if foreign := self._find_foreign_directories(manifest):
            raise InputError(
                f"{self.path} is a copy of a store that keeps its blocks in {foreign[0].parent} too. "
                "Give it shards of its own first, with `ooc-boost reshard`."
            )

    def _find_foreign_directories(self, draft: Manifest) -> list[Path]:
        directories = get_shard_directories(self.path, draft)
        return [
            directory
            for directory in directories
            if not is_directory_owner(self.path, draft.store_id, directory)
        ]

    def _has_valid_files(self, manifest: Manifest) -> bool:
        directories = get_shard_directories(self.path, manifest)
        if not all(map(is_directory, directories)):
            return False
        try:
            for file in manifest.files:
                open_block_file(self.path, directories[file.shard], file).close()
        except CorruptionError:
            return False
        return not self._find_foreign_directories(manifest)

    def require_space(self, size: float, purpose: str) -> None:
        """Raise StoreError unless the draft's shards have space for `size` more bytes."""
        directories = [directory.parent for directory in self.directories]
        require_shard_space(directories, [shard.weight for shard in self.draft.shards], size, purpose)

    def allocate_block(self) -> tuple[int, int]:
        """Return the index and the shard of the next block."""
        self.draft.n_blocks += 1
        return self.draft.n_blocks - 1, next(self._shard_sequence)

    def add(self, block: int, shard: int, records: Sequence[EncodedRecord], *, is_open: bool = False) -> None:
        """Write a block, from any thread. A partial (`is_open`) block gets a file that appends replace."""
        with self._open_files_lock:
            if (shard, is_open) not in self._open_files:
                path = self.directories[shard] / f"blocks-{generate_token()}.ooc"
                self._open_files[shard, is_open] = ContainerWriter(path, permissions=self._permissions)
        self._open_files[shard, is_open].add(block, records)

    @property
    def segment_bytes(self) -> int:
        """The bytes written since the last `save_progress`."""
        return sum(file.size for file in list(self._open_files.values()))

    @property
    def segment_is_full(self) -> bool:
        """Whether `save_progress` is due. Segments grow with the store, which limits the file count."""
        if self.segment_bytes >= max(_MIN_SEGMENT_BYTES, self.written_bytes * _MAX_LOST_FRACTION):
            return True
        seconds = max(self._segment_seconds, (self._saved_at - self._begun_at) * _MAX_LOST_FRACTION)
        return time.monotonic() - self._saved_at >= seconds

    def _finish_files(self) -> None:
        for (shard, is_open), file in sorted(self._open_files.items()):
            self.draft.files.append(
                FileEntry(shard, file.path.name, file.finish(durable=self._durable), is_open)
            )
            self.written_bytes += file.size
            if self._durable:
                with translate_write_errors(file.path.parent):
                    sync_directory(file.path.parent)
            del self._open_files[shard, is_open]

    def save_progress(self, position: tuple[int, int]) -> None:
        """Journal the blocks so far and the (file, row) to resume from. No `add` may be in progress."""
        self._finish_files()
        self.draft.position = position
        self.draft.save(self.path / JOURNAL, durable=self._durable, permissions=self._permissions)
        self._saved_at = time.monotonic()

    def open_draft(self) -> StoreReader:
        """Open the store that `publish` would commit, which verifies that all its files still exist."""
        self._finish_files()
        return StoreReader(self.path, self.draft, hint="Check that disk, and run the command again.")

    def publish(self, *, keep_reusable_pages: bool = False) -> Manifest:
        """Commit the draft as the store's manifest, and remove the obsolete files and pages.

        With `keep_reusable_pages`, the pages that have the bins of the draft's reference remain.
        """
        self.open_draft().close()
        manifest = replace(self.draft, job=None, position=(0, 0), former_shards=[])
        self.drop_pages(manifest.reference.data_id if keep_reusable_pages and manifest.reference else None)
        manifest.save(self.path / MANIFEST, durable=self._durable, permissions=self._permissions)
        self.published = manifest
        self._journal = None
        self.remove_obsolete_files()
        return manifest

    def remove_obsolete_files(self) -> None:
        """Remove the journal and every block file that the published manifest does not list."""
        remove_obsolete_files(self.path, keep_journal=False)

    def drop_pages(self, reference_id: str | None = None) -> None:
        """Remove all pages, except those with the bins of the version `reference_id` of the store."""
        directories = get_owned_directories(self.path, [self.published])
        evict_pages(self.path, directories, keep=0, reference_id=reference_id)

    def delete(self) -> None:
        """Remove the store's files, and its directory if that is then empty."""
        self.drop_pages()
        self.remove_obsolete_files()
        with translate_write_errors(self.path):
            if self.published is not None:
                # If the deletion is interrupted, the journal still locates the files.
                (self.path / MANIFEST).replace(self.path / JOURNAL)
            (self.path / MANIFEST).unlink(missing_ok=True)
        self.remove_obsolete_files()
        self.published = None
        self._removable_directories = [self.path]
