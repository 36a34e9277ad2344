"""Small uncompressed copies of a store, to try codecs on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ooc_boost.fileio.container import EncodedRecord
from ooc_boost.fileio.record import RAW
from ooc_boost.ingestion.resharding import read_records
from ooc_boost.runtime.memory import MIB, Budget
from ooc_boost.store.block_writer import encode_block
from ooc_boost.store.chunking import count_entries, cut_blocks
from ooc_boost.store.reader import BlockSource, StoreReader
from ooc_boost.store.rebuild import BYTES_PER_ENTRY, to_batch
from ooc_boost.store.shard_directories import make_shard_entries
from ooc_boost.store.writer import StoreWriter, generate_token

_ENCODING_BYTES = 64 * MIB


def copy_blocks(
    store: BlockSource, block_indices: Sequence[int], block_rows: int, path: Path, budget: Budget
) -> StoreReader:
    """Write the rows of `block_indices` to an uncompressed store at `path`, and open it."""
    budget.require(BYTES_PER_ENTRY * int(store.block_entries.max()) + _ENCODING_BYTES, "sample this data")
    draft = replace(
        store.manifest,
        store_id=generate_token(),
        codec=str(RAW),
        block_rows=block_rows,
        shards=make_shard_entries(path, ()),
        requested=[],
        sources=[],
        files=[],
        n_blocks=0,
        reference=None,
    )
    with StoreWriter(path, durable=False) as writer:
        writer.begin(draft, None)
        for records in _encode_blocks(store, block_indices, block_rows):
            writer.add(*writer.allocate_block(), records)
        writer.publish()
    budget.release()
    return StoreReader(path)


def _encode_blocks(
    store: BlockSource, block_indices: Sequence[int], block_rows: int
) -> Iterator[list[EncodedRecord]]:
    blocks = map(store.get_block, block_indices)
    if block_rows == store.manifest.block_rows:
        return (read_records(block, RAW) for block in blocks)
    batches = (count_entries(to_batch(block), (0, 0)) for block in blocks)
    return (encode_block(rows.batches, RAW).records for rows in cut_blocks(batches, block_rows))
