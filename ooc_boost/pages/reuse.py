"""Reusing binned pages after a sync. A page whose rows remain stays in its file, and others are appended."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec
import numpy as np

from ooc_boost.fileio.container import ContainerReader, ContainerWriter, align_size, translate_write_errors
from ooc_boost.fileio.permissions import Permissions
from ooc_boost.kernels.jit import Array
from ooc_boost.pipeline.page_file import PageFiles
from ooc_boost.store.derived import REFERENCE_PREFIX, PageMetadata
from ooc_boost.store.manifest import RowOrigin
from ooc_boost.store.reader import BlockSource
from ooc_boost.store.reference import OriginIndex, get_origins, get_reference_id

_ORIGINS_TABLE = f"{REFERENCE_PREFIX}origins"
_MIN_REUSED_FRACTION = 0.5  # of the bytes of the page files, which bounds their unused space


def compute_synced_row_offsets(
    store: BlockSource, reference_offsets: Array, split_rows: Callable[[int, int], Iterable[int]]
) -> Array:
    """Return int64[pages + 1]: the first row of each page of the synced `store`.

    The pages of its reference, which start at `reference_offsets`, are kept where all their rows remain.
    `split_rows(start, stop)` gives the page ends for the rows between those.
    """
    offsets = [0]
    first_row = 0
    for origin in get_origins(store):
        if origin.data_id == get_reference_id(store):
            is_inside = (origin.start <= reference_offsets) & (reference_offsets <= origin.stop)
            bounds = (reference_offsets[is_inside] + first_row - origin.start).tolist()
            # The rows before and after the range have changed, and may continue a query.
            ends = first_row, first_row + origin.n_rows
            bounds = [row for row in bounds if row not in ends or _is_query_boundary(store, row)]
            if len(bounds) > 1:
                offsets += split_rows(offsets[-1], bounds[0])
                offsets += bounds[1:]
        first_row += origin.n_rows
    offsets += split_rows(offsets[-1], store.n_rows)
    return np.array(offsets, np.int64)


def _is_query_boundary(store: BlockSource, row: int) -> bool:
    if not store.manifest.labels.grouped or row in (0, store.n_rows):
        return True
    previous_key, key = store.read_group_keys(row - 1, row + 1).tolist()
    return bool(previous_key != key)


def serialize_origins(origins: Sequence[RowOrigin]) -> PageMetadata:
    return {_ORIGINS_TABLE: np.frombuffer(msgspec.json.encode(origins), np.uint8)}


def match_pages(origins: Sequence[RowOrigin], row_offsets: Array, outdated: PageMetadata) -> dict[int, int]:
    """Return, by the index of a page in `row_offsets`, the page of `outdated` that has the same rows."""

    def list_page_origins(origins: Sequence[RowOrigin], offsets: Array) -> list[tuple[RowOrigin, ...]]:
        index = OriginIndex(origins)
        return [index.select_rows(start, stop) for start, stop in pairwise(offsets.tolist())]

    old_origins = msgspec.json.decode(outdated[_ORIGINS_TABLE].tobytes(), type=list[RowOrigin])
    old_pages = {
        rows: page for page, rows in enumerate(list_page_origins(old_origins, outdated["row_offsets"]))
    }
    return {
        page: old_pages.pop(rows)
        for page, rows in enumerate(list_page_origins(origins, row_offsets))
        if rows in old_pages
    }


class _AppendingWriter(ContainerWriter):
    """Writes after the end of the page file of `reader`. The new index replaces the old one.

    It lists the old items that are keys of `new_indices`, under those indices.
    """

    def __init__(self, reader: ContainerReader, new_indices: Mapping[int, int]) -> None:
        self.path = reader.path
        self.size = align_size(reader.size)
        self._unnamed = False
        self._for_direct_io = True
        self._lock = threading.Lock()
        self._entries = {}
        for page, first_record, n_records in reader.iter_items():
            if page in new_indices:
                entries = reader.index[first_record : first_record + n_records].copy()
                entries["item"] = new_indices[page]
                self._entries[new_indices[page]] = entries.tobytes()
        with translate_write_errors(self.path):
            self._file = self.path.open("rb+", buffering=0)


@dataclass(frozen=True)
class ReusedPages:
    """The pages in `files` that remain valid."""

    files: PageFiles
    old_indices: dict[int, int]  # by the index in the new page set

    def get_shard_by_page(self) -> dict[int, int]:
        return {page: self.files.shard_by_page[old_page] for page, old_page in self.old_indices.items()}

    def open_writer(self, shard: int) -> ContainerWriter:
        """Return a writer of the file in `shard` that has its reused pages already."""
        new_indices = {old_page: page for page, old_page in self.old_indices.items()}
        return _AppendingWriter(self.files.readers[shard], new_indices)


def can_extend_files(reused: ReusedPages, permissions: Permissions) -> bool:
    """Return whether the files of `reused` are mostly still in use, and may hold rows with `permissions`."""
    files = reused.files
    reused_bytes = sum(files.compressed_sizes[page] for page in reused.old_indices.values())
    if reused_bytes < _MIN_REUSED_FRACTION * files.n_bytes:
        return False
    for reader in files.readers:
        status = reader.path.stat()
        file_permissions = Permissions.from_status(status)
        # A hard link belongs to a copy of the store, which must not change.
        if status.st_nlink > 1 or file_permissions & permissions != file_permissions:
            return False
    return all(os.access(reader.path, os.W_OK) for reader in files.readers)
