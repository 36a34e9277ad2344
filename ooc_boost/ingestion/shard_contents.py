"""The files, blocks and bytes that each shard of a store holds."""

from dataclasses import dataclass
from pathlib import Path

from ooc_boost.fileio.container import ContainerReader
from ooc_boost.store.reader import StoreReader


@dataclass(frozen=True)
class ShardContents:
    path: Path
    weight: float
    n_blocks: int
    n_bytes: int


def get_shard_readers(store: StoreReader, shard_index: int) -> list[ContainerReader]:
    """Return the readers of the block files in one shard."""
    files = zip(store.manifest.files, store.readers, strict=True)
    return [reader for file, reader in files if file.shard == shard_index]


def summarize_shard(store: StoreReader, shard_index: int) -> ShardContents:
    readers = get_shard_readers(store, shard_index)
    return ShardContents(
        path=store.shard_directories[shard_index].parent,
        weight=store.manifest.shards[shard_index].weight,
        n_blocks=sum(1 for reader in readers for _ in reader.iter_items()),
        n_bytes=sum(reader.size for reader in readers),
    )
