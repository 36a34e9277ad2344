"""Moving a store to other shards or another codec. Renaming the manifest commits the change atomically."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from ooc_boost.errors import CorruptionError
from ooc_boost.fileio.container import EncodedRecord
from ooc_boost.fileio.record import pack_record, unpack_record
from ooc_boost.ingestion.appending import resolve_input_options
from ooc_boost.ingestion.fingerprints import compute_reshard_digest
from ooc_boost.ingestion.relocation import BlockFile, RelocationPlan, plan_relocation
from ooc_boost.ingestion.shard_contents import ShardContents, summarize_shard
from ooc_boost.pages.read_plan import limit_block_reads
from ooc_boost.params import values
from ooc_boost.params.values import Codec
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.store.block import Block
from ooc_boost.store.manifest import MANIFEST, Manifest, ShardEntry
from ooc_boost.store.reader import StoreReader, open_block_file
from ooc_boost.store.shard_directories import (
    get_shard_directory,
    is_directory_owner,
    locate_shards,
    make_shard_entries,
)
from ooc_boost.store.writer import StoreWriter, require_disk_space

# Approximate upper bounds for an uncompressed block.
_BYTES_PER_ENTRY = 16
_BYTES_PER_ROW = 48


@dataclass(frozen=True)
class ReshardResult:
    codec: str
    n_blocks: int
    n_moved: int  # to another shard
    n_written: int  # the moved blocks, those that shared a file with them, and recoded blocks
    bytes_before: int
    shards: list[ShardContents]


def reshard_store(path: Path, context: ExecutionContext) -> ReshardResult:
    """Apply the shards and codec of `context.settings` to the store at `path`."""
    layout = context.settings.store
    with StoreWriter(path, segment_seconds=context.settings.resources.checkpoint_seconds) as writer:
        old = Manifest.load(path / MANIFEST)
        resolve_input_options(old, context.settings, path)
        shards = make_shard_entries(path, layout.shard) if layout.shard else locate_shards(path, old)
        with StoreReader(path, old) as store:
            limit_block_reads(store, context.settings)
            codec = None if layout.codec in (None, values.parse_codec(old.codec)) else layout.codec
            block_files = _list_block_files(store, shards)
            bytes_before = store.n_bytes
            plan = _plan_moves(block_files, shards, is_recoding=codec is not None)
            kept = [replace(old.files[file], shard=block_files[file].shard or 0) for file in plan.kept]
            draft = replace(old, codec=str(codec or old.codec), shards=shards, files=kept)
            if plan.written or _get_shard_weights(draft) != _get_shard_weights(old):
                _write_blocks(store, draft, plan, codec, writer, context)
            else:
                # Only read settings can have changed, so the derived pages remain valid.
                writer.remove_obsolete_files()
                if shards != old.shards:
                    draft.save(path / MANIFEST)
        with StoreReader(path, Manifest.load(path / MANIFEST)) as store:
            contents = [summarize_shard(store, index) for index in range(len(shards))]
    return ReshardResult(draft.codec, old.n_blocks, plan.n_moved, len(plan.written), bytes_before, contents)


def _get_shard_weights(manifest: Manifest) -> list[tuple[str, float]]:
    return [(shard.relative, shard.weight) for shard in manifest.shards]


def _list_block_files(store: StoreReader, shards: Sequence[ShardEntry]) -> list[BlockFile]:
    store_id = store.manifest.store_id
    directories = [get_shard_directory(store.path, store_id, shard).resolve() for shard in shards]
    new_shard_indices = {
        index: directories.index(directory.resolve())
        for index, directory in enumerate(store.shard_directories)
        if directory.resolve() in directories
    }
    # A copy of a store keeps nothing in the original's directories, and needs a new id to write beside them.
    if not all(is_directory_owner(store.path, store_id, directory) for directory in directories):
        new_shard_indices = {}
    return [
        BlockFile(new_shard_indices.get(file.shard), [block for block, _, _ in reader.iter_items()])
        for file, reader in zip(store.manifest.files, store.readers, strict=True)
    ]


def _plan_moves(
    block_files: Sequence[BlockFile], shards: Sequence[ShardEntry], *, is_recoding: bool
) -> RelocationPlan:
    weights = [shard.weight for shard in shards]
    if not is_recoding:
        return plan_relocation(block_files, weights)
    # Every block is rewritten, so all are assigned as in a new store.
    assignments = plan_relocation([BlockFile(None, file.blocks) for file in block_files], weights).written
    n_moved = sum(assignments[block] != file.shard for file in block_files for block in file.blocks)
    return RelocationPlan(kept=[], written=assignments, n_moved=n_moved)


def _write_blocks(
    store: StoreReader,
    draft: Manifest,
    plan: RelocationPlan,
    codec: Codec | None,
    writer: StoreWriter,
    context: ExecutionContext,
) -> None:
    old = store.manifest
    block_memory = estimate_copy_bytes(store)
    budget = context.budget.subtract(store.memory)
    budget.require(block_memory, "reshard this store")
    draft = writer.begin(draft, compute_reshard_digest(old, draft))
    directories = writer.directories
    finished = set(_iter_block_indices(store.path, draft, directories))
    moves = [(block, shard) for block, shard in plan.written.items() if block not in finished]
    if len(moves) < len(plan.written):
        context.reporter.log_info(
            f"Resuming after {len(plan.written) - len(moves)} blocks of an interrupted reshard."
        )
    _require_space(store, moves, directories, codec)
    open_block = old.n_blocks - 1 if any(file.open_block for file in old.files) else None

    def copy_block(move: tuple[int, int]) -> None:
        block, shard = move
        writer.add(block, shard, read_records(store.get_block(block), codec), is_open=block == open_block)

    n_done = 0
    max_in_flight = min(context.workers.n_threads + 1, budget.free_bytes // block_memory)
    with context.reporter.track_progress("Resharding", len(moves), "block") as advance:
        while n_done < len(moves):
            segment = _take_segment(moves[n_done:], writer)
            with closing(context.workers.map(copy_block, segment, max_in_flight)) as copies:
                for _ in copies:
                    n_done += 1
                    advance(n_done)
            if n_done < len(moves):
                writer.save_progress((0, 0))
    writer.publish()


def _take_segment(moves: Sequence[tuple[int, int]], writer: StoreWriter) -> Iterator[tuple[int, int]]:
    for move in moves:
        yield move
        if writer.segment_is_full:
            return


def _iter_block_indices(path: Path, manifest: Manifest, directories: Sequence[Path]) -> Iterator[int]:
    for file in manifest.files:
        with closing(open_block_file(path, directories[file.shard], file)) as reader:
            yield from (block for block, _, _ in reader.iter_items())


def estimate_copy_bytes(store: StoreReader) -> int:
    """Return the memory that `read_records` needs for a block of `store`."""
    return 3 * (
        _BYTES_PER_ENTRY * int(store.block_entries.max()) + _BYTES_PER_ROW * store.manifest.block_rows
    )


def read_records(block: Block, codec: Codec | None) -> list[EncodedRecord]:
    """Return the block's verified records, recompressed with `codec` unless that is None."""
    records = []
    for record_index, metadata in enumerate(block.entries["metadata"].tolist(), start=block.first_record):
        record = block.reader.read(record_index)
        try:
            records.append(
                EncodedRecord(
                    [record] if codec is None else pack_record(unpack_record(record), codec), metadata
                )
            )
        except CorruptionError as error:
            raise block.reader.make_corruption_error(block.block_index, error) from None
    return records


def _require_space(
    store: StoreReader, moves: Sequence[tuple[int, int]], directories: Sequence[Path], codec: Codec | None
) -> None:
    """Require space for all of `moves`, since the old files remain until the new ones are complete."""
    sizes = [0] * len(directories)
    size_ratio = 1.0
    for block_index, shard in moves:
        sizes[shard] += int(store.get_block(block_index).entries["size"].sum())
    if codec is not None and moves:
        block = store.get_block(moves[len(moves) // 2][0])
        recoded_bytes = sum(record.size for record in read_records(block, codec))
        size_ratio = recoded_bytes / int(block.entries["size"].sum())
    require_disk_space(
        [(directory, size * size_ratio) for directory, size in zip(directories, sizes, strict=True)],
        "Resharding",
    )
