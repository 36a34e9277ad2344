"""Streaming a source's rows into blocks, one segment at a time, and publishing them."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ooc_boost.data.batch import Dense
from ooc_boost.errors import InputError, NoRowsError
from ooc_boost.ingestion.fingerprints import (
    compute_data_id,
    compute_ingest_digest,
    make_source_entry,
    resolve_requested_paths,
    serialize_options,
)
from ooc_boost.objectives import make_objective
from ooc_boost.params import values
from ooc_boost.params.groups import MAX_BLOCK_ROWS
from ooc_boost.params.objective_tasks import CLASSIFICATION_TASKS, get_task
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import format_size
from ooc_boost.runtime.progress import ProgressCallback
from ooc_boost.sources import Source, SourceBatch, open_source
from ooc_boost.store.block_writer import encode_block
from ooc_boost.store.chunking import (
    DICTIONARY_COPIES,
    BlockRows,
    CountedBatch,
    count_entries,
    cut_blocks,
    estimate_block_memory,
    estimate_dictionary_memory,
)
from ooc_boost.store.cleanup import count_directory_bytes
from ooc_boost.store.labels import LabelSummary
from ooc_boost.store.manifest import Manifest
from ooc_boost.store.shard_directories import find_orphaned_directories, make_shard_entries
from ooc_boost.store.writer import PROJECTED_SIZE_FACTOR, StoreWriter, generate_token

_UNCHARGED_DICTIONARY_BYTES = 12 << 20  # `estimate_block_memory` covers them


def create_store(
    data: Any, writer: StoreWriter, context: ExecutionContext, template: Manifest | None = None
) -> None:
    """Write a store of only `data`. Unspecified shards and codec are taken from `template`, if given."""
    options = context.settings.inputs
    layout = context.settings.store
    source = open_source(data, options, base=context.base_schema, budget=context.budget)
    draft = Manifest(
        store_id=generate_token(),
        data_id="",
        schema=source.schema,
        options=serialize_options(options),
        codec=str(layout.codec or (template.codec if template else values.Codec())),
        block_rows=layout.block_rows or MAX_BLOCK_ROWS,
        shards=make_shard_entries(writer.path, layout.shard),
        requested=resolve_requested_paths(data),
        has_base_schema=context.base_schema is not None,
        sources=list(context.workers.map(make_source_entry, source.files)),
        table_versions=source.table_versions,
    )
    if template is not None and not layout.shard:
        draft.shards = writer.get_writable_shards(template)
    ingest_writer = IngestWriter(source, writer, context)
    ingest_writer.write(draft)
    ingest_writer.publish()


class IngestWriter:
    """Reads a source, encodes its blocks in parallel within the memory budget, and adds them to a store."""

    def __init__(self, source: Source, writer: StoreWriter, context: ExecutionContext) -> None:
        self._source = source
        self._writer = writer
        self._context = context
        self._n_files = len(source.files)
        block_bytes = estimate_block_memory(source.schema)
        min_memory = source.min_memory + block_bytes
        dictionary_bytes = estimate_dictionary_memory(source.schema)
        # Training reads validation data in the same way, while it holds its bins.
        self._budget = context.budget.with_future_requirement(min_memory + dictionary_bytes + (4 << 20))
        self._budget.require(min_memory, "ingest this data")
        self._min_memory = min_memory
        free_bytes = context.budget.free_bytes
        self._reader_memory = max(
            source.min_memory, min(free_bytes - block_bytes - dictionary_bytes, free_bytes // 3)
        )
        self._old_rows: dict[int, int] = {}  # by block index: rows that the label summary already counts
        self._total_bytes = source.total_bytes
        self._bytes_done = 0
        self._first_block = 0  # the first that this run writes
        self._written_rows = 0

    def write(self, draft: Manifest, open_block_rows: CountedBatch | None = None) -> None:
        """Write all rows into `draft`. `open_block_rows`, from the store's partial last block, come first."""
        source = self._source
        writer = self._writer
        context = self._context
        n_old_blocks = draft.n_blocks
        job_digest = compute_ingest_digest(draft, context.settings.inputs) if self._n_files else None
        draft = writer.begin(draft, job_digest)
        if draft.n_blocks > n_old_blocks:
            context.reporter.log_info(f"Resuming from block {draft.n_blocks} of an interrupted ingest.")
            open_block_rows = None
        elif open_block_rows is not None:
            self._old_rows[n_old_blocks] = open_block_rows.batch.n_rows
        self._first_block = draft.n_blocks
        draft.n_columns = max(draft.n_columns, source.n_columns)
        scratch = context.settings.resources.scratch or writer.path
        batches = source.read_batches(
            context.workers, self._reader_memory, scratch, draft.position, counts_entries=True
        )
        with (
            context.reporter.track_progress("Ingesting", self._total_bytes, "byte") as advance,
            closing(batches),
        ):
            rows = chain([open_block_rows] if open_block_rows else [], self._track_batches(batches, advance))
            n_open_rows = open_block_rows.batch.n_rows if open_block_rows else 0
            blocks = cut_blocks(
                rows,
                draft.block_rows,
                min_first_rows=n_open_rows + 1,
                on_dictionary_size=self._require_dictionary_memory,
            )
            while (position := self._write_segment(blocks)) is not None:
                writer.save_progress(position)
        if draft.n_blocks == 0:
            raise NoRowsError("The data has no rows" + (" with a label." if source.dropped_rows else "."))
        source.finish(self._written_rows - n_open_rows, "Ingest", context.reporter)
        draft.dropped_rows += source.dropped_rows
        context.budget.release()

    def _require_dictionary_memory(self, size: int) -> None:
        extra = DICTIONARY_COPIES * size - _UNCHARGED_DICTIONARY_BYTES
        self._budget.require(self._min_memory + max(extra, 0), "hold the category names of a block")

    def _track_batches(
        self, batches: Iterable[SourceBatch], advance: ProgressCallback
    ) -> Iterator[CountedBatch]:
        """Yield `batches` with entry counts. Update the progress and the draft's row and column counts."""
        draft = self._writer.draft
        for source_batch in batches:
            self._bytes_done = source_batch.bytes_done
            advance(source_batch.bytes_done)
            self._check_labels(source_batch)
            if isinstance(features := source_batch.batch.features, Dense) and len(features.ids):
                draft.n_columns = max(draft.n_columns, int(features.ids[-1]) + 1)
            if self._n_files:
                # The index is negative: this source's files are the last entries of `draft.sources`.
                index = source_batch.file - self._n_files
                n_rows = source_batch.first_row + source_batch.batch.n_rows
                draft.sources[index] = replace(draft.sources[index], n_rows=n_rows)
            yield count_entries(
                source_batch.batch, (source_batch.file, source_batch.first_row), source_batch.entry_starts
            )

    def _check_labels(self, source_batch: SourceBatch) -> None:
        """Raise InputError for labels that are invalid for the objective, before the ingest finishes."""
        targets = source_batch.batch.targets
        params = self._context.settings.params
        if targets.label is None or targets.label_names is not None:
            return
        if params.objective and get_task(params.objective) not in CLASSIFICATION_TASKS:
            error = make_objective(params.objective, params).find_invalid_label(targets.label)
            if error is not None:
                row, reason = error
                raise InputError(
                    f"{self._source.locate(source_batch.file, source_batch.first_row + row)}: {reason}"
                )

    def _write_segment(self, blocks: Iterable[BlockRows]) -> tuple[int, int] | None:
        """Write blocks until the segment is full.

        Return the (file, row) to resume from, or None at the end.
        """
        writer = self._writer
        codec = values.parse_codec(writer.draft.codec)
        position = None

        def iter_tasks() -> Iterator[tuple[int, int, BlockRows]]:
            nonlocal position
            for block in blocks:
                end, is_full = block.end, block.is_full
                self._written_rows += block.n_rows
                yield *writer.allocate_block(), block
                del block
                if is_full and writer.segment_is_full:
                    position = end
                    return

        def write_block(task: tuple[int, int, BlockRows]) -> tuple[int, LabelSummary]:
            block_index, shard, block = task
            encoded = encode_block(block.batches, codec, self._old_rows.get(block_index, 0))
            block.counted_batches = []
            writer.add(block_index, shard, encoded.records, is_open=not block.is_full)
            return block_index, encoded.labels

        memory = self._context.budget.free_bytes - self._reader_memory
        with closing(
            self._context.workers.map_with_memory_limit(
                write_block, iter_tasks(), memory, lambda task: task[2].memory
            )
        ) as results:
            for block_index, labels in results:
                writer.draft.labels += labels
                if (n_done := block_index + 1 - self._first_block) > 1 and n_done.bit_count() == 1:
                    self._require_space()
        return position

    def _require_space(self) -> None:
        """Extrapolate the remaining size. Reading runs ahead of writing, so this is an underestimate."""
        if self._bytes_done:
            rate = (self._writer.written_bytes + self._writer.segment_bytes) / self._bytes_done
            remaining_bytes = rate * (self._total_bytes - self._bytes_done) * PROJECTED_SIZE_FACTOR
            self._writer.require_space(remaining_bytes, "The rest of the ingest")

    def publish(self) -> None:
        """Commit the store, and log its size and any orphaned shard directories."""
        writer = self._writer
        reporter = self._context.reporter
        n_dropped = self._source.dropped_rows
        with writer.open_draft() as store:
            writer.draft.data_id = compute_data_id(store)
            dropped = f", without {n_dropped:,} unlabelled ones" if n_dropped else ""
            summary = f"{store.n_rows:,} rows in {format_size(store.n_bytes)}{dropped}"
        manifest = writer.publish()
        reporter.log_info(f"The store {writer.path} holds {summary}.")
        for shard in manifest.shards:
            # That store may have been moved rather than removed, so its directories must not be deleted.
            for directory in find_orphaned_directories(writer.path, Path(shard.path), writer.directories):
                reporter.log_info(
                    f"{directory} holds {format_size(count_directory_bytes(directory))} of an earlier "
                    "store at this path. Remove it, unless that store was moved and is still in use."
                )
