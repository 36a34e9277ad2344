"""The files of a store's page cache. Each entry has a directory, and one page file in every shard."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from ooc_boost.errors import CorruptionError, StoreError
from ooc_boost.fileio.container import ContainerReader, ContainerWriter, EncodedRecord, translate_write_errors
from ooc_boost.fileio.locks import DirectoryLock
from ooc_boost.fileio.paths import is_symlink, path_exists
from ooc_boost.fileio.permissions import Permissions
from ooc_boost.kernels.jit import Array
from ooc_boost.store.shard_directories import list_matching, remove_matching, sum_file_sizes

PageMetadata = dict[str, Array]  # small arrays that describe the pages of an entry

PAGE_FILE = re.compile(r"pages-[0-9a-f]{16}\.ooc")
_ENTRY_DIRECTORY = re.compile(r"ooc-pages-[0-9a-f]{16}")
_LAYOUT_FILE = re.compile(r"layout(\.draft)?\.ooc")
_MAX_ENTRIES = 3
# Tables whose names have this prefix are needed only to update the pages after a sync.
REFERENCE_PREFIX = "reference_"
REFERENCE_ID_TABLE = f"{REFERENCE_PREFIX}id"  # the data id of the rows from which the bins were chosen


def encode_text(text: str) -> Array:
    """Return `text` as a table of `PageMetadata`."""
    return np.frombuffer(text.encode(), np.uint8)


def is_training_table(name: str) -> bool:
    return not name.startswith(REFERENCE_PREFIX)


class PageCacheEntry:
    """The files of one set of pages. The entry is complete once its layout file exists."""

    def __init__(self, root: Path, shard_directories: Sequence[Path], key: str) -> None:
        self.directory = root / f"ooc-pages-{key}"
        self.layout = self.directory / "layout.ooc"
        self.shard_files = [directory / f"pages-{key}.ooc" for directory in shard_directories]

    @contextlib.contextmanager
    def lock(self) -> Iterator[bool]:
        """Wait for the entry's exclusive lock, and yield whether the file system enforces it."""
        with closing(DirectoryLock(self.directory)) as lock:
            with translate_write_errors(self.directory.parent):
                while True:
                    self.directory.mkdir(exist_ok=True)
                    with contextlib.suppress(FileNotFoundError):  # The entry was evicted meanwhile.
                        lock.acquire(exclusive=True, wait=True, create=os.access(self.directory, os.W_OK))
                        break
            try:
                yield lock.is_enforced
            finally:
                with contextlib.suppress(OSError):
                    if not path_exists(self.layout):
                        lock.remove()
                        self.directory.rmdir()

    def publish(
        self, tables: PageMetadata, readers: Sequence[ContainerReader], permissions: Permissions
    ) -> None:
        """Write the layout file: `tables`, and the index checksums of the page files `readers`."""
        tables = {**tables, "checksums": np.array([reader.checksum for reader in readers], np.uint64)}
        dtypes = {name: np.lib.format.dtype_to_descr(table.dtype) for name, table in tables.items()}
        contents = [EncodedRecord([np.ascontiguousarray(table).view(np.uint8)]) for table in tables.values()]
        writer = ContainerWriter(self.directory / "layout.draft.ooc", permissions=permissions)
        try:
            writer.add(0, [EncodedRecord([json.dumps(dtypes).encode()]), *contents])
            writer.finish(durable=False)
            with translate_write_errors(self.directory):
                writer.path.replace(self.layout)
        finally:
            writer.abort()

    def read_tables(self, is_selected: Callable[[str], bool]) -> PageMetadata:
        """Return the tables whose names are selected. Raise CorruptionError if that is not possible."""
        with closing(ContainerReader(self.layout, None, "table")) as layout:
            dtypes = json.loads(layout.read(0).tobytes())
            return {
                name: layout.read(record_index).view(
                    dtype if isinstance(dtype, str) else list(map(tuple, dtype))
                )
                for record_index, (name, dtype) in enumerate(dtypes.items(), start=1)
                if is_selected(name)
            }

    def has_bins_of(self, reference_id: str) -> bool:
        """Return whether the pages have bins that were chosen from the rows with this data id."""
        with contextlib.suppress(StoreError, KeyError):
            table = self.read_tables(REFERENCE_ID_TABLE.__eq__)[REFERENCE_ID_TABLE]
            return table.tobytes() == reference_id.encode()
        return False

    def open(self, stack: ExitStack) -> tuple[PageMetadata, list[ContainerReader]]:
        """Return the tables that training needs, and one reader per shard, which `stack` closes.

        Raise CorruptionError if a file is missing or its index is corrupt.
        """
        tables = self.read_tables(is_training_table)
        checksums = tables.pop("checksums").tolist()
        if len(checksums) != len(self.shard_files):
            raise CorruptionError(f"The pages of {self.directory} were made for other shards.")
        return tables, [
            stack.enter_context(closing(ContainerReader(path, checksum, "page")))
            for path, checksum in zip(self.shard_files, checksums, strict=True)
        ]

    def clear(self) -> None:
        """Unlink the entry's files. Processes that have them open can still read them."""
        remove_matching(self.directory, _LAYOUT_FILE)
        for path in self.shard_files:
            path.unlink(missing_ok=True)

    @property
    def n_bytes(self) -> int:
        return sum_file_sizes([self.layout, *self.shard_files])


def list_page_cache_entries(root: Path, shard_directories: Sequence[Path]) -> list[PageCacheEntry]:
    """Return all entries, the most recently used first."""
    times_and_keys = []
    for directory in list_matching(root, _ENTRY_DIRECTORY):
        with contextlib.suppress(FileNotFoundError):
            if not is_symlink(directory):
                times_and_keys.append((directory.stat().st_mtime_ns, directory.name.rpartition("-")[2]))
    return [PageCacheEntry(root, shard_directories, key) for _, key in sorted(times_and_keys, reverse=True)]


def evict_pages(
    root: Path, shard_directories: Sequence[Path], keep: int = _MAX_ENTRIES, reference_id: str | None = None
) -> None:
    """Remove all but the `keep` most recently used entries, and those that a killed run left incomplete.

    Entries with the bins of `reference_id` are kept too.
    """
    # List the files before the entries, because an entry's directory is created before its files.
    files = {path for directory in shard_directories for path in list_matching(directory, PAGE_FILE)}
    for age, entry in enumerate(list_page_cache_entries(root, shard_directories)):
        files -= set(entry.shard_files)
        if reference_id is not None and entry.has_bins_of(reference_id):
            continue
        with contextlib.suppress(OSError), closing(DirectoryLock(entry.directory)) as lock:
            if (age < keep and path_exists(entry.layout)) or not lock.acquire(exclusive=True):
                continue
            # An entry without a layout file may have a running writer, unless the lock is enforced.
            should_remove = age >= keep if path_exists(entry.layout) else lock.is_enforced
            if should_remove:
                entry.clear()
                lock.remove()
                entry.directory.rmdir()
    for path in files:
        with contextlib.suppress(OSError):
            path.unlink()
