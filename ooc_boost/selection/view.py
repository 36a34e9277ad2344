"""A view of a store with some of its rows and features, and possibly another label."""

import threading
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from ooc_boost.errors import InputError
from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.kernels.jit import Array
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import MIB
from ooc_boost.selection.block import SelectedBlock, select_targets
from ooc_boost.selection.columns import BlockColumns, ColumnIndex
from ooc_boost.selection.projection import Projection
from ooc_boost.selection.row_filter import RowFilter
from ooc_boost.store.block import Block, BlockDirectory, Stripe
from ooc_boost.store.labels import LabelSummary
from ooc_boost.store.rank_partition import EmptyBlockSource, RankLocalStore
from ooc_boost.store.reader import BlockSource, BlockSourceView, DirectoryCache

_STRIPE_BYTES = 14 * MIB  # a decoded stripe and its temporaries, at most
_STRIPE_BYTES_PER_ENTRY = 64
_BYTES_PER_ROW = 96  # of the targets and their summary, or of the keys of folds
_BYTES_PER_BLOCK = 256
_ALL_ROWS = -1  # in place of the offset of a row mask


@dataclass(frozen=True)
class RowSelection:
    """What a block contributes to a run. Thread-safe."""

    projection: Projection
    row_filter: RowFilter | None = None
    drop_unlabelled: bool = False

    def select_rows(
        self, store: BlockSource, block_index: int, columns: BlockColumns, candidates: Array | None = None
    ) -> Array:
        """Return bool[rows]: the `candidates`, or any rows, that pass the filter and have a label."""

        def locate(row: int) -> str:
            return store.locate(int(store.row_starts[block_index]) + row)

        mask = np.ones(columns.row_count, bool) if candidates is None else candidates.copy()
        if self.row_filter is not None:
            mask &= self.row_filter.select_rows(columns, locate, candidates)
        if (label := self.projection.label) is not None and mask.any():
            is_unlabelled = mask & ~np.isfinite(columns.read_stored(label)[0])
            if is_unlabelled.any() and not self.drop_unlabelled:
                raise InputError(
                    f"{locate(int(is_unlabelled.argmax()))}, column {label.name!r}: the label is missing or "
                    "not finite. Pass --drop-unlabelled to leave such rows out."
                )
            mask &= ~is_unlabelled
        return mask


def estimate_stripe_bytes(entry_count: int) -> int:
    """Return the memory to decode one stripe of a block with `entry_count` entries."""
    return min(_STRIPE_BYTES, _STRIPE_BYTES_PER_ENTRY * entry_count)


def estimate_scan_bytes(stored: BlockSource, row_filter: RowFilter | None) -> int:
    """Return the memory to read the targets and a few columns of one block, and to evaluate `row_filter`."""
    row_bytes = _BYTES_PER_ROW + (row_filter.bytes_per_row if row_filter else 0)
    stripe_bytes = estimate_stripe_bytes(int(stored.block_entries.max()))
    return 3 * stripe_bytes // 2 + row_bytes * int(np.diff(stored.row_starts).max()) + 1


def map_blocks[Result](
    function: Callable[[int], Result],
    count: int,
    stored: BlockSource,
    row_filter: RowFilter | None,
    context: ExecutionContext,
) -> closing[Generator[Result]]:
    """Call `function` for `range(count)` in parallel, with memory to read some columns of `stored` each."""
    task_bytes = estimate_scan_bytes(stored, row_filter)
    budget = context.budget.subtract(stored.memory + _estimate_cache_bytes(stored, context))
    budget.require(task_bytes, "select from this data")
    max_in_flight = min(context.workers.n_threads + 1, budget.free_bytes // task_bytes)
    return closing(context.workers.map(function, range(count), max_in_flight))


def _estimate_cache_bytes(stored: BlockSource, context: ExecutionContext) -> int:
    """Return the capacity for the directories of partly selected blocks."""
    column_count = len(stored.schema.columns or ()) or 2**32
    needed_bytes = 1024 * stored.n_blocks + 32 * int(stored.block_entries.clip(max=column_count).sum())
    return min(needed_bytes, max(MIB, context.budget.free_bytes // 64))


@dataclass(frozen=True)
class _BlockScan:
    row_count: int
    packed_mask: Array | None  # None if all rows are selected
    directory: BlockDirectory
    labels: LabelSummary


class SelectedStore(BlockSourceView):
    """The blocks of `source` that have selected rows. Their row masks are in a temporary file in `scratch`.

    Its `data_id` depends on the selected rows and columns, so its pages are cached apart from the store's.
    """

    def __init__(
        self, source: BlockSource, selection: RowSelection, scratch: Path, context: ExecutionContext
    ) -> None:
        super().__init__(source)
        self.source = source
        self.projection = selection.projection
        self.columns = ColumnIndex(source.schema, source.manifest.n_columns)
        self._masks = ScratchFile(scratch)
        self._cache_bytes = _estimate_cache_bytes(source, context)
        self._directories = DirectoryCache(self._cache_bytes)
        # For each block: its index in `source`, and the offset of its row mask.
        self._locations = [(index, _ALL_ROWS) for index in range(source.n_blocks)]
        try:
            if selection.row_filter is not None or not self.projection.is_identity:
                self._scan_blocks(selection, context)
        except BaseException:
            self.close()
            raise
        # Callers size their buffers by the selected entries, but a stored stripe is decoded whole.
        stored_bytes, selected_bytes = (
            estimate_stripe_bytes(int(store.block_entries.max(initial=0))) for store in (source, self)
        )
        self._decoding_bytes = 0
        self._decoding_limit: AbstractContextManager[object] = nullcontext()
        if (extra_bytes := stored_bytes - selected_bytes) > 0:
            slot_count = min(
                context.workers.n_threads, max(1, context.budget.free_bytes // 16 // extra_bytes)
            )
            self._decoding_bytes = slot_count * extra_bytes
            self._decoding_limit = threading.Semaphore(slot_count)

    def _scan_blocks(self, selection: RowSelection, context: ExecutionContext) -> None:
        """Find the selected rows, and replace the description of `source` with theirs."""
        source, projection = self.source, self.projection
        has_same_targets = selection.row_filter is None and projection.label is None

        def scan_block(index: int) -> _BlockScan | None:
            block = source.get_block(index)
            columns = BlockColumns(block)
            mask = selection.select_rows(source, index, columns)
            if not mask.any():
                return None
            selected = SelectedBlock(block, projection, None if mask.all() else mask, index)
            labels = LabelSummary()
            if not has_same_targets:
                labels = LabelSummary.from_targets(select_targets(columns, projection, selected.row_mask))
            packed_mask = None if selected.row_mask is None else np.packbits(mask)
            return _BlockScan(selected.n_rows, packed_mask, selected.directory, labels)

        selected_ids = None if projection.selected_ids is None else projection.selected_ids.tolist()
        key_fields = source.manifest.data_id, selected_ids, projection.excluded_ids, projection.schema.label
        digest = xxhash.xxh3_128(repr(key_fields).encode())
        labels = source.manifest.labels if has_same_targets else LabelSummary()
        row_counts, entry_counts = [0], []
        self._locations = []
        with (
            map_blocks(scan_block, source.n_blocks, source, selection.row_filter, context) as scans,
            context.reporter.track_progress("Selecting", source.n_blocks, "block") as advance,
        ):
            for index, scan in enumerate(scans):
                advance(index + 1)
                if scan is None:
                    continue
                digest.update(b"%d %d;" % (index, scan.row_count))
                offset = _ALL_ROWS
                if scan.packed_mask is not None:
                    digest.update(scan.packed_mask.data)
                    offset = self._masks.append(scan.packed_mask)
                    self._directories.try_insert(len(self._locations), scan.directory)
                self._locations.append((index, offset))
                row_counts.append(scan.row_count)
                entry_counts.append(int(scan.directory.n_entries.sum()))
                if not has_same_targets:
                    labels += scan.labels
        context.budget.release()
        if projection.is_identity and sum(row_counts) == source.n_rows:
            return  # The store's own pages apply.
        width = source.manifest.n_columns
        manifest = replace(
            source.manifest,
            data_id=digest.hexdigest(),
            schema=projection.schema,
            labels=labels,
            n_columns=min(width, len(projection.schema.columns or ()) or width),
        )
        info = replace(
            source.info,
            manifest=manifest,
            row_starts=np.cumsum(row_counts),
            block_entries=np.array(entry_counts, np.int64),
            n_blocks=len(entry_counts),
            n_rows=sum(row_counts),
            n_entries=sum(entry_counts),
        )
        BlockSource.__init__(self, info)

    def close(self) -> None:
        self._masks.close()

    def get_block(self, index: int) -> SelectedBlock:
        source_index, offset = self._locations[index]
        block = self.source.get_block(source_index)
        mask = None
        if offset != _ALL_ROWS:
            packed_mask = np.empty(-(-block.n_rows // 8), np.uint8)
            self._masks.read(offset, packed_mask)
            mask = np.unpackbits(packed_mask, count=block.n_rows).view(bool)
        selected = _LimitedBlock(block, self.projection, mask, index, self._decoding_limit)
        if (directory := self._directories.get(index)) is not None:
            selected.directory = directory
        return selected

    def get_shard(self, block_index: int) -> int:
        return self.source.get_shard(self._locations[block_index][0])

    def get_source_start(self, block_index: int) -> int:
        """Return the index in `source` of the first row of the stored block behind a block of this view."""
        return int(self.source.row_starts[self._locations[block_index][0]])

    def list_source_rows(self, block_index: int) -> Array:
        """Return the index in `source` of each row of a block."""
        block = self.get_block(block_index)
        rows = np.arange(block.n_rows) if block.row_mask is None else np.flatnonzero(block.row_mask)
        return rows + self.get_source_start(block_index)

    def locate(self, row: int) -> str:
        index = self.find_blocks(row, row + 1)[0]
        return self.source.locate(int(self.list_source_rows(index)[row - self.row_starts[index]]))

    @property
    def n_bytes(self) -> int:
        """The size of the stored blocks that have selected rows."""
        entry_count = sum(int(self.source.block_entries[index]) for index, _ in self._locations)
        return self.source.n_bytes * entry_count // max(self.source.n_entries, 1)

    @property
    def memory(self) -> int:
        """This includes two bytes for each block and class, which stratified folds take."""
        block_bytes = _BYTES_PER_BLOCK + 2 * len(self.manifest.labels.counts or ())
        return self.source.memory + block_bytes * self.n_blocks + self._cache_bytes + self._decoding_bytes


class _LimitedBlock(SelectedBlock):
    """Decodes stored stripes only while it holds `limit`."""

    def __init__(
        self,
        source: Block,
        projection: Projection,
        row_mask: Array | None,
        block_index: int,
        limit: AbstractContextManager[object],
    ) -> None:
        super().__init__(source, projection, row_mask, block_index)
        self._limit = limit

    def _filter_stripe(self, index: int, *, with_rows: bool) -> tuple[Stripe, Array]:
        with self._limit:
            return super()._filter_stripe(index, with_rows=with_rows)

    def _count_selected_rows(self, column_index: int) -> Array:
        with self._limit:
            return super()._count_selected_rows(column_index)


class RankLocalSelection(RankLocalStore):
    """The selection from one rank's own store, which may be empty. The constructor is a collective."""

    def __init__(self, local: SelectedStore, communicator: Communicator) -> None:
        super().__init__(local if local.n_rows else EmptyBlockSource(local.path, local.schema), communicator)
        self.local = local

    def locate(self, row: int) -> str:
        return self.local.locate(row)

    @property
    def memory(self) -> int:
        return self.local.memory


def find_selection(store: BlockSource) -> SelectedStore | None:
    """Return this rank's view if `store` is a selection."""
    if isinstance(store, RankLocalSelection):
        return store.local
    return store if isinstance(store, SelectedStore) else None
