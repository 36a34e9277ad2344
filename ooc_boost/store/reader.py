"""Reading a store: the `BlockSource` interface, and `StoreReader`, which implements it on open files."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from ooc_boost.data.batch import Targets
from ooc_boost.errors import CorruptionError, InputError, StoreError
from ooc_boost.fileio.container import ContainerReader
from ooc_boost.fileio.locks import DirectoryLock
from ooc_boost.fileio.paths import is_directory, is_regular_file
from ooc_boost.fileio.permissions import Permissions
from ooc_boost.kernels.jit import Array
from ooc_boost.store.block import DIRECTORY, Block, BlockDirectory
from ooc_boost.store.manifest import JOURNAL, MANIFEST, REINGEST_HINT, BinReference, FileEntry, Manifest
from ooc_boost.store.shard_directories import get_shard_directories, is_directory_owner
from ooc_boost.store.sorting import CATEGORY

_DIRECTORY_CACHE_BYTES = 1 << 20
_DIRECTORY_OVERHEAD_BYTES = 1024  # the Python objects of a `BlockDirectory`, without their data


def is_store(path: object) -> bool:
    """Return whether `path` is a directory with a manifest or a journal."""
    if not isinstance(path, str | os.PathLike):
        return False
    try:
        return any(is_regular_file(Path(path, name)) for name in (MANIFEST, JOURNAL))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def is_writable(path: Path, manifest: Manifest) -> bool:
    """Return whether the store at `path` owns its shard directories, and this process may write to all."""
    return os.access(path, os.W_OK) and all(
        os.access(directory, os.W_OK) and is_directory_owner(path, manifest.store_id, directory)
        for directory in get_shard_directories(path, manifest)
    )


class StoreBusyError(StoreError):
    """Another process holds the store's lock."""


@contextmanager
def lock_for_reading(path: Path) -> Iterator[bool]:
    """Hold the shared lock of a store, and yield whether it is enforced, which proves that no writer runs."""
    if not is_directory(path):
        raise InputError(f"There is no store at {path}.")
    may_create = os.access(path, os.W_OK) and is_regular_file(path / MANIFEST)
    with closing(DirectoryLock(path)) as lock:
        if not lock.acquire(exclusive=False, create=may_create):
            raise StoreBusyError(f"Another process is writing the store {path}. Try again when it is done.")
        yield lock.is_enforced


def require_shard(store_path: Path, directory: Path, hint: str = "") -> None:
    """Raise `StoreError` if the shard `directory` is missing. `hint` says how to recover from its loss."""
    if not is_directory(directory):
        message = (
            f"The shard {directory.parent} of the store {store_path} is missing: there is no {directory}. "
            "Mount that disk, or restore the directory."
        )
        raise StoreError(f"{message} If it is lost: {hint}" if hint else message)


def open_block_file(store_path: Path, directory: Path, file: FileEntry, hint: str = "") -> ContainerReader:
    """Open `file` in the shard `directory`. `hint` ends every message about corruption.

    The reader's index has only the store's blocks, and its items are their indices in the store.
    """
    require_shard(store_path, directory, hint)
    with ExitStack() as stack:
        reader = ContainerReader(directory / file.name, file.checksum, "block", hint=hint)
        stack.callback(reader.close)
        if file.blocks is not None:
            _renumber_items(reader, file.blocks)
        stack.pop_all()
    return reader


def _renumber_items(reader: ContainerReader, blocks: Sequence[int | None]) -> None:
    is_first_record = reader.index["record"] == 0
    if np.count_nonzero(is_first_record) != len(blocks):
        raise reader.make_corruption_error(None, "its block count differs from the manifest's")
    items = np.array([-1, *(-1 if block is None else block for block in blocks)])[is_first_record.cumsum()]
    reader.index = reader.index[items >= 0]
    reader.index["item"] = items[items >= 0]


class BlockValidator:
    """Checks blocks against the labels and column kinds of a manifest, which training relies on."""

    def __init__(self, manifest: Manifest) -> None:
        columns = manifest.schema.columns
        self._labels = manifest.labels
        self._retained_labels = manifest.reference.labels if manifest.reference else manifest.labels
        self._n_blocks = manifest.n_blocks
        self._is_category = None
        if columns is not None:
            self._is_category = np.array([column.categorical for column in columns], bool)

    def matches_targets(self, targets: Targets, block_index: int) -> bool:
        labels = self._labels if block_index < self._n_blocks else self._retained_labels
        return labels.is_consistent_with_targets(targets)

    def matches_directory(self, directory: BlockDirectory) -> bool:
        if self._is_category is None:
            return not np.any(directory.kinds == CATEGORY)
        return bool(directory.ids.max(initial=0) < len(self._is_category)) and np.array_equal(
            self._is_category[directory.ids], directory.kinds == CATEGORY
        )


class DirectoryCache:
    """Block directories, up to `capacity` bytes. Building pages reads each block several times."""

    def __init__(self, capacity: int) -> None:
        self._directories: dict[int, BlockDirectory] = {}
        self._free_bytes = capacity

    def get(self, block_index: int) -> BlockDirectory | None:
        return self._directories.get(block_index)

    def try_insert(self, block_index: int, directory: BlockDirectory) -> None:
        """Cache `directory` if it fits in the remaining capacity."""
        size = _DIRECTORY_OVERHEAD_BYTES + directory.nbytes
        if size <= self._free_bytes:
            self._directories[block_index] = directory
            self._free_bytes -= size


def estimate_directory_cache_bytes(n_blocks: int, n_entries: int) -> int:
    """Return an upper bound on the memory of the `DirectoryCache` of a `StoreReader`."""
    return min(_DIRECTORY_CACHE_BYTES, _DIRECTORY_OVERHEAD_BYTES * n_blocks + 32 * n_entries)


class ValidatedBlock(Block):
    """A block whose targets and directory are checked against the manifest when they are read."""

    def __init__(
        self,
        reader: ContainerReader,
        first_record: int,
        n_records: int,
        validator: BlockValidator,
        cache: DirectoryCache,
    ) -> None:
        super().__init__(reader, first_record, n_records)
        self._validator = validator
        self._cache = cache

    def read_targets(self) -> Targets:
        targets = super().read_targets()
        if not self._validator.matches_targets(targets, self.block_index):
            raise self.reader.make_corruption_error(self.block_index, "its labels do not match the manifest")
        return targets

    def _read_directory(self) -> BlockDirectory:
        if (directory := self._cache.get(self.block_index)) is None:
            directory = super()._read_directory()
            if not self._validator.matches_directory(directory):
                raise self.reader.make_corruption_error(
                    self.block_index, "its columns do not match the manifest"
                )
            self._cache.try_insert(self.block_index, directory)
        return directory


@dataclass(frozen=True)
class StoreInfo:
    """The description of a store that a `BlockSource` shares with its views."""

    path: Path
    manifest: Manifest
    directories: list[Path]  # the store's directory in each shard
    readers: list[ContainerReader]  # for each of `manifest.files`
    row_starts: Array  # int64[blocks + 1]
    block_entries: Array  # int64[blocks]: the entry count of each block
    n_blocks: int
    n_rows: int
    n_entries: int
    pages_in_use: set[Path] = field(default_factory=set)  # directories of the page sets that were opened


class BlockSource(ABC):
    """The blocks that training reads: an open store, or a view of one. The attributes are those of `info`."""

    def __init__(self, info: StoreInfo) -> None:
        self.info = info
        self.path = info.path
        self.manifest = info.manifest
        self.schema = info.manifest.schema
        self.shard_directories = info.directories
        self.readers = info.readers
        self.row_starts = info.row_starts
        self.block_entries = info.block_entries
        self.n_blocks = info.n_blocks
        self.n_rows = info.n_rows
        self.n_entries = info.n_entries
        self.pages_in_use = info.pages_in_use

    @abstractmethod
    def get_block(self, index: int) -> Block:
        """Return the block with `index` below `n_blocks`. Its records are read on demand."""

    @abstractmethod
    def get_shard(self, block_index: int) -> int:
        """Return the index of the shard that holds the block."""

    @property
    @abstractmethod
    def writable(self) -> bool:
        """Whether pages may be cached in the store."""

    @property
    def bin_reference(self) -> BinReference | None:
        """The manifest's `reference`, or None unless this source has exactly the rows of the stored one."""
        return None

    def find_blocks(self, start: int, stop: int) -> range:
        """Return the indices of the blocks that overlap rows `start` to `stop`."""
        first_block = np.searchsorted(self.row_starts, start, "right") - 1
        return range(first_block, np.searchsorted(self.row_starts, stop))

    def iter_block_slices(self, start: int, stop: int) -> Iterator[tuple[Block, slice, slice]]:
        """Yield each block that overlaps rows `start` to `stop`, and two slices of the overlap.

        The first slice is relative to the block, and the second to `start`.
        """
        for index in self.find_blocks(start, stop):
            block_start, block_stop = self.row_starts[index : index + 2].tolist()
            low = max(start, block_start)
            high = min(stop, block_stop)
            block_rows = slice(low - block_start, high - block_start)
            yield self.get_block(index), block_rows, slice(low - start, high - start)

    def read_group_keys(self, start: int, stop: int) -> Array:
        """Return the uint64 query keys of rows `start` to `stop`, with zeros for a block that has none."""
        parts = []
        for block, rows, _ in self.iter_block_slices(start, stop):
            keys = block.read_targets().group
            parts.append(np.zeros(rows.stop - rows.start, np.uint64) if keys is None else keys[rows])
        return np.concatenate(parts)

    def locate(self, row: int) -> str:
        """Return the source file and row number of `row`, for a message."""
        unit = "labelled row" if self.manifest.dropped_rows else "row"
        offset = row
        for source in self.manifest.sources:
            if offset < source.n_rows:
                return f"{source.path}, {unit} {offset + 1}"
            offset -= source.n_rows
        return f"Row {row + 1}"

    @property
    def n_bytes(self) -> int:
        """The size of the block files on disk."""
        return sum(reader.size for reader in self.readers)

    @property
    def memory(self) -> int:
        index_bytes = sum(reader.index.nbytes for reader in self.readers) + 64 * self.n_blocks
        return index_bytes + estimate_directory_cache_bytes(self.n_blocks, self.n_entries)

    @property
    def permissions(self) -> Permissions:
        """The permissions of the manifest, which cached pages must not exceed."""
        return Permissions.from_paths([self.path / MANIFEST])


class BlockSourceView(BlockSource):
    """Delegates to `source`, which must stay open. `info` overrides its description."""

    def __init__(self, source: BlockSource, info: StoreInfo | None = None) -> None:
        super().__init__(info or source.info)
        self._source = source

    def get_block(self, index: int) -> Block:
        return self._source.get_block(index)

    def get_shard(self, block_index: int) -> int:
        return self._source.get_shard(block_index)

    @property
    def writable(self) -> bool:
        return self._source.writable

    @property
    def bin_reference(self) -> BinReference | None:
        source = self._source
        is_whole = (self.manifest.data_id, self.n_blocks) == (source.manifest.data_id, source.n_blocks)
        return source.bin_reference if is_whole else None


class StoreReader(BlockSource):
    """An open store, which excludes writers until it is closed.

    A writer that holds the lock itself passes its `manifest`. `hint` ends every message about corruption.
    """

    excludes_writers = False  # whether it holds an enforced lock

    def __init__(self, path: Path, manifest: Manifest | None = None, *, hint: str = REINGEST_HINT) -> None:
        with ExitStack() as stack:
            if manifest is None:
                self.excludes_writers = stack.enter_context(lock_for_reading(path))
                manifest = Manifest.load(path / MANIFEST, hint)
            directories = get_shard_directories(path, manifest)
            readers = [
                stack.enter_context(closing(open_block_file(path, directories[file.shard], file, hint)))
                for file in manifest.files
            ]
            self._locations = _locate_blocks(path, manifest, readers, hint)
            row_counts, entry_counts = _read_block_sizes(manifest, readers, self._locations)
            if not _has_valid_reference(manifest, row_counts):
                raise CorruptionError(
                    f"The store {path} is damaged: its reference does not match its blocks. {hint}"
                )
            row_counts, entry_counts = row_counts[: manifest.n_blocks], entry_counts[: manifest.n_blocks]
            info = StoreInfo(
                path,
                manifest,
                directories,
                readers,
                row_starts=np.concatenate([[0], np.cumsum(row_counts)]),
                block_entries=entry_counts,
                n_blocks=len(row_counts),
                n_rows=int(row_counts.sum()),
                n_entries=int(entry_counts.sum()),
            )
            super().__init__(info)
            self._validator = BlockValidator(manifest)
            self._directory_cache = DirectoryCache(_DIRECTORY_CACHE_BYTES)
            self._resources = stack.pop_all()

    def get_block(self, index: int) -> Block:
        file, first_record, n_records = self._locations[index].tolist()
        return ValidatedBlock(
            self.readers[file], first_record, n_records, self._validator, self._directory_cache
        )

    def get_shard(self, block_index: int) -> int:
        return self.manifest.files[int(self._locations[block_index, 0])].shard

    @property
    def writable(self) -> bool:
        return is_writable(self.path, self.manifest)

    @property
    def bin_reference(self) -> BinReference | None:
        return self.manifest.reference

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _locate_blocks(path: Path, manifest: Manifest, readers: list[ContainerReader], hint: str) -> Array:
    """Return int64[blocks, 3]: the file index, first record and record count of each block."""
    locations = sorted(
        (block_index, file, first_record, n_records)
        for file, reader in enumerate(readers)
        for block_index, first_record, n_records in reader.iter_items()
    )
    n_blocks = len(locations) - manifest.n_retained_blocks
    is_complete = [block_index for block_index, *_ in locations] == list(range(len(locations)))
    # An append replaces the file of the open block, so that file must hold nothing else.
    open_blocks = [block_index for block_index, file, *_ in locations if manifest.files[file].open_block]
    if not (is_complete and open_blocks in ([], [n_blocks - 1]) and 0 < n_blocks == manifest.n_blocks):
        raise CorruptionError(
            f"The store {path} is damaged: its files do not hold the blocks that it lists. {hint}"
        )
    return np.array(locations, np.int64)[:, 1:]


def _has_valid_reference(manifest: Manifest, row_counts: Array) -> bool:
    """Return whether the reference, if any, agrees with the `row_counts` of current and retained blocks."""
    if (reference := manifest.reference) is None:
        return True
    return (
        0 <= max(reference.blocks, default=-1) < len(row_counts)
        and reference.n_rows == int(row_counts[reference.blocks].sum())
        and sum(origin.n_rows for origin in reference.origins) == int(row_counts[: manifest.n_blocks].sum())
    )


def get_entry_count(block: Block) -> int:
    """Return the number of values in the stored `block`, from the index of its file."""
    return int(block.entries["metadata"][DIRECTORY]) % 2**32


def _read_block_sizes(
    manifest: Manifest, readers: list[ContainerReader], locations: Array
) -> tuple[Array, Array]:
    """Return the row count and the entry count of each block, from the indexes of `readers`."""
    row_counts, entry_counts = np.zeros((2, len(locations)), np.int64)
    for index, location in enumerate(locations):
        file, first_record, n_records = location.tolist()
        block = Block(readers[file], first_record, n_records)
        if n_records <= DIRECTORY or not 0 < block.n_rows <= manifest.block_rows:
            raise block.reader.make_corruption_error(index, "its size is impossible")
        row_counts[index] = block.n_rows
        entry_counts[index] = get_entry_count(block)
    return row_counts, entry_counts
