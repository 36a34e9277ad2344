"""Making a store of some ranges of its rows. Only the blocks that span the end of a range are rewritten."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

from ooc_boost.fileio.container import EncodedRecord
from ooc_boost.ingestion.resharding import estimate_copy_bytes, read_records
from ooc_boost.params import values
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.store.block_writer import encode_block
from ooc_boost.store.chunking import count_entries, cut_blocks, estimate_block_memory
from ooc_boost.store.labels import LabelSummary
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.rebuild import BYTES_PER_ENTRY, to_batch
from ooc_boost.store.writer import StoreWriter

_MAX_BLOCKS_PER_TASK = 2
_LABEL_BYTES_PER_ROW = 100  # to read and summarize the targets of a block


class BlockPart(NamedTuple):
    """Rows `start` to `stop` of a block."""

    block: int
    start: int
    stop: int


def merge_ranges(ranges: Iterable[range]) -> list[range]:
    """Return `ranges` without the empty ones, and with each that continues the previous one joined to it."""
    merged: list[range] = []
    for rows in filter(None, ranges):
        if merged and merged[-1].stop == rows.start:
            merged[-1] = range(merged[-1].start, rows.stop)
        else:
            merged.append(rows)
    return merged


def list_block_parts(store: StoreReader, ranges: Iterable[range]) -> list[BlockPart]:
    """Return the parts of blocks that hold the rows `ranges` of `store`, in that order."""
    return [
        BlockPart(block.block_index, block_rows.start, block_rows.stop)
        for rows in merge_ranges(ranges)
        for block, block_rows, _ in store.iter_block_slices(rows.start, rows.stop)
    ]


def _group_parts(store: StoreReader, parts: Sequence[BlockPart]) -> list[int | list[BlockPart]]:
    """Return the index of each whole block, and lists of the consecutive other parts to encode together."""
    groups: list[int | list[BlockPart]] = []
    group_blocks: set[int] = set()
    for part in parts:
        if part.stop - part.start == store.row_starts[part.block + 1] - store.row_starts[part.block]:
            groups.append(part.block)
        elif (
            groups
            and isinstance(groups[-1], list)
            and len(group_blocks | {part.block}) <= _MAX_BLOCKS_PER_TASK
        ):
            groups[-1].append(part)
            group_blocks.add(part.block)
        else:
            groups.append([part])
            group_blocks = {part.block}
    return groups


def write_partial_blocks(
    store: StoreReader, parts: Sequence[BlockPart], writer: StoreWriter, context: ExecutionContext
) -> list[int]:
    """Add the `parts` that are not whole blocks to the draft. Return the blocks that hold all, in order."""
    codec = values.parse_codec(store.manifest.codec)
    groups = _group_parts(store, parts)
    tasks = [group for group in groups if isinstance(group, list)]
    task_bytes = estimate_block_memory(store.schema) + BYTES_PER_ENTRY * int(store.block_entries.max())
    budget = context.budget.subtract(store.memory)
    if tasks:
        budget.require(task_bytes, "drop rows from a block")

    def encode_parts(group: list[BlockPart]) -> list[list[EncodedRecord]]:
        batches = {
            block: count_entries(to_batch(store.get_block(block)), (0, 0))
            for block in {part.block for part in group}
        }
        rows = (batches[block].slice(start, stop) for block, start, stop in group)
        return [
            encode_block(block.batches, codec).records
            for block in cut_blocks(rows, store.manifest.block_rows)
        ]

    block_indices = []
    max_in_flight = max(1, min(context.workers.n_threads, budget.free_bytes // task_bytes))
    with closing(context.workers.map(encode_parts, tasks, max_in_flight)) as results:
        for group in groups:
            if isinstance(group, int):
                block_indices.append(group)
                continue
            for records in next(results):
                block_index, shard = writer.allocate_block()
                writer.add(block_index, shard, records)
                block_indices.append(block_index)
    return block_indices


def summarize_kept_labels(
    store: StoreReader, kept: Sequence[BlockPart], dropped: Sequence[BlockPart], context: ExecutionContext
) -> LabelSummary:
    """Return the label summary of the parts `kept`. `dropped` are all other rows of `store`."""

    def summarize_part(part: BlockPart) -> LabelSummary:
        return LabelSummary.from_targets(
            store.get_block(part.block).read_targets().slice(part.start, part.stop)
        )

    def summarize_parts(parts: Sequence[BlockPart]) -> LabelSummary:
        n_fitting = context.budget.free_bytes // (_LABEL_BYTES_PER_ROW * store.manifest.block_rows)
        max_in_flight = max(1, min(context.workers.n_threads + 1, n_fitting))
        return sum(context.workers.map(summarize_part, parts, max_in_flight), LabelSummary())

    labels = store.manifest.labels
    if not dropped:
        return labels
    sample = summarize_part(max(kept, key=lambda part: part.stop - part.start))
    return labels.subtract(summarize_parts(dropped), sample) or summarize_parts(kept)


def compact_files(writer: StoreWriter, min_used_fraction: float, context: ExecutionContext) -> None:
    """Replace each file of the draft whose blocks are a smaller fraction of its bytes with a copy of them."""
    with writer.open_draft() as store:
        sparse_files = {
            file: reader
            for file, reader in zip(store.manifest.files, store.readers, strict=True)
            if None in (file.blocks or ()) and reader.index["size"].sum() < min_used_fraction * reader.size
        }
        if not sparse_files:
            return
        blocks = [block for reader in sparse_files.values() for block, _, _ in reader.iter_items()]
        budget = context.budget.subtract(store.memory)
        block_bytes = estimate_copy_bytes(store)
        budget.require(block_bytes, "free the dropped rows")

        def copy_block(block: int) -> None:
            writer.add(block, store.get_shard(block), read_records(store.get_block(block), None))

        max_in_flight = min(context.workers.n_threads + 1, budget.free_bytes // block_bytes)
        with (
            context.reporter.track_progress("Compacting", len(blocks), "block") as advance,
            closing(context.workers.map(copy_block, blocks, max_in_flight)) as copies,
        ):
            for n_done, _ in enumerate(copies, start=1):
                advance(n_done)
    writer.draft.files = [file for file in writer.draft.files if file not in sparse_files]
