"""Giving the blocks in existing files other indices, which changes only the manifest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ooc_boost.store.manifest import FileEntry
from ooc_boost.store.reader import StoreReader


class BlockAddress(NamedTuple):
    """Identifies a block in every version of a store that has its file."""

    file_name: str
    offset: int  # among the file's items


def _iter_file_blocks(store: StoreReader) -> Iterator[tuple[FileEntry, Sequence[int | None]]]:
    for file, reader in zip(store.manifest.files, store.readers, strict=True):
        yield file, file.blocks or tuple(block for block, _, _ in reader.iter_items())


def get_block_addresses(store: StoreReader) -> dict[int, BlockAddress]:
    """Return the address of each current and retained block, by its index."""
    return {
        block: BlockAddress(file.name, offset)
        for file, blocks in _iter_file_blocks(store)
        for offset, block in enumerate(blocks)
        if block is not None
    }


def renumber_files(store: StoreReader, new_indices: Mapping[BlockAddress, int]) -> list[FileEntry]:
    """Return the entries of the files of `store` that have a block in `new_indices`, and drop all others."""
    files = []
    for file, old_blocks in _iter_file_blocks(store):
        blocks = tuple(new_indices.get(BlockAddress(file.name, offset)) for offset in range(len(old_blocks)))
        if any(block is not None for block in blocks):
            files.append(file if blocks == old_blocks else replace(file, blocks=blocks))
    return files


def list_current_files(store: StoreReader) -> list[FileEntry]:
    """Return the file entries of `store` without its retained blocks."""
    addresses = get_block_addresses(store)
    return renumber_files(store, {addresses[block]: block for block in range(store.n_blocks)})
