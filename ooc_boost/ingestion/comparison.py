"""Comparing the rows of a file with the rows that a store has from one of its sources."""

from collections.abc import Sequence
from contextlib import closing

from ooc_boost.data.batch import Batch
from ooc_boost.fileio.record import RAW
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.sources import Source
from ooc_boost.store.block_writer import encode_block
from ooc_boost.store.chunking import estimate_block_memory
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.rebuild import BYTES_PER_ENTRY, to_batch


def has_stored_rows(source: Source, store: StoreReader, source_index: int, context: ExecutionContext) -> bool:
    """Return whether `source` has exactly the rows of `store.manifest.sources[source_index]`."""
    entries = store.manifest.sources
    start = sum(entry.n_rows for entry in entries[:source_index])
    block_bytes = estimate_block_memory(store.schema) + BYTES_PER_ENTRY * int(store.block_entries.max())
    context.budget.require(source.min_memory + block_bytes, "compare a file with the store")
    reader_bytes = source.min_memory + (context.budget.free_bytes - source.min_memory - block_bytes) // 2
    scratch = context.settings.resources.scratch or store.path
    with closing(source.read_batches(context.workers, reader_bytes, scratch)) as source_batches:
        unread = None  # the rest of a batch that spans two blocks
        for block, rows, _ in store.iter_block_slices(start, start + entries[source_index].n_rows):
            if not (row_count := rows.stop - rows.start):
                continue
            batches = []
            while row_count:
                if unread is None:
                    if (source_batch := next(source_batches, None)) is None:
                        return False
                    unread = source_batch.batch
                taken = min(row_count, unread.n_rows)
                batches.append(unread.slice(0, taken))
                unread = unread.slice(taken, unread.n_rows) if taken < unread.n_rows else None
                row_count -= taken
            stored_checksums = _compute_checksums([to_batch(block).slice(rows.start, rows.stop)])
            if _compute_checksums(batches) != stored_checksums:
                return False
        return unread is None and next(source_batches, None) is None


def _compute_checksums(batches: Sequence[Batch]) -> list[int]:
    """Return the record checksums of `batches`. They do not depend on batching or dictionary order."""
    return [record.checksum for record in encode_block(batches, RAW).records]
