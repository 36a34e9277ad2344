"""Block boundaries. They depend only on the rows, never on their division into files or batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from ooc_boost.data.batch import Batch, Dense
from ooc_boost.data.schema import Schema
from ooc_boost.kernels.jit import Array
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.store.dictionaries import get_dictionaries, merge_dictionaries

DICTIONARY_COPIES = 3  # in memory while a block's dictionaries are merged or encoded
_ENCODING_BYTES = 8 << 20  # the temporaries of one stripe
# Dictionaries may exceed their limit by this factor before a merge, so that merges stay infrequent.
_MERGE_TRIGGER = 1.3


def estimate_block_memory(schema: Schema) -> int:
    """Return the bytes needed to collect and encode a full block. Sparse rows add an id per entry."""
    return (96 if schema.columns is None else 56) << 20


def estimate_dictionary_memory(schema: Schema) -> int:
    """Return the maximum that category names add to `estimate_block_memory`."""
    if not schema.categorical_ids and schema.label_kind != "text":
        return 0
    return int(DICTIONARY_COPIES * _MERGE_TRIGGER * get_thresholds().block_dictionary_bytes)


@dataclass(frozen=True)
class CountedBatch:
    """A batch with its entry counts and its position in the source."""

    batch: Batch
    entry_starts: Array  # int64[n_rows + 1], whose differences are the entries present in each row
    position: tuple[int, int]  # (file index, row index) of the first row

    def slice(self, start: int, stop: int) -> CountedBatch:
        position = self.position[0], self.position[1] + start
        return CountedBatch(self.batch.slice(start, stop), self.entry_starts[start : stop + 1], position)


def count_entries(batch: Batch, position: tuple[int, int], entry_starts: Array | None = None) -> CountedBatch:
    """Wrap `batch`, and convert it to sparse form if it is wide and mostly missing."""
    features = batch.features
    starts = features.get_entry_starts() if entry_starts is None else entry_starts
    # Blocks are limited by present entries, so mostly missing dense rows would accumulate a large matrix.
    is_mostly_empty = starts[-1] < features.values.size // 2
    is_wide = len(features.ids) * 2**16 > get_thresholds().block_entries
    if isinstance(features, Dense) and is_mostly_empty and is_wide:
        batch = Batch(features.to_sparse(), batch.targets)
    return CountedBatch(batch, starts, position)


class BlockRows:
    """The rows of one block, before encoding."""

    def __init__(self, counted_batches: Iterable[CountedBatch] = ()) -> None:
        self.counted_batches: list[CountedBatch] = []
        self.n_rows = 0
        self.n_entries = 0
        self.is_full = False
        self.end = (0, 0)  # the position after its last row
        self.dictionary_bytes = 0
        self._dictionary_ids: set[int] = set()
        self._name_count = 0
        for counted in counted_batches:
            self.append(counted)

    def append(self, counted: CountedBatch) -> None:
        self.counted_batches.append(counted)
        self.n_rows += counted.batch.n_rows
        self.n_entries += int(counted.entry_starts[-1] - counted.entry_starts[0])
        self.end = counted.position[0], counted.position[1] + counted.batch.n_rows
        for names in get_dictionaries(counted.batch):
            if id(names) not in self._dictionary_ids:
                self._dictionary_ids.add(id(names))
                self.dictionary_bytes += names.data.nbytes
                self._name_count += len(names)

    @property
    def batches(self) -> list[Batch]:
        return [counted.batch for counted in self.counted_batches]

    @property
    def memory(self) -> int:
        """The bytes that the rows occupy, plus the working memory to encode them."""
        parts = [counted.batch.features for counted in self.counted_batches]
        values = sum(part.values.nbytes for part in parts)
        names = DICTIONARY_COPIES * self.dictionary_bytes + 16 * self._name_count
        per_entry = 6 if all(isinstance(part, Dense) for part in parts) else 26
        return 2 * values + names + per_entry * self.n_entries + 64 * self.n_rows + _ENCODING_BYTES


def cut_blocks(
    stream: Iterable[CountedBatch],
    block_rows: int,
    *,
    min_first_rows: int = 1,
    on_dictionary_size: Callable[[int], None] | None = None,
) -> Iterator[BlockRows]:
    """Yield blocks that end at `block_rows` rows, or with the row that reaches a limit of `Thresholds`.

    The limit on dictionaries does not close the first block before `min_first_rows`. `on_dictionary_size`
    receives the bytes of category names in the open block, and may raise if they do not fit in memory.
    """
    limits = get_thresholds()
    source = iter(stream)
    pending: deque[tuple[CountedBatch, int]] = deque()  # (batch, index of its first unassigned row)
    block = BlockRows()
    while True:
        if not pending:
            # No local variable may keep the batch alive while the generator is suspended.
            pending.extend((counted, 0) for counted in islice(source, 1))
        is_at_end = not pending
        if pending:
            _take_rows(block, pending, block_rows, limits.block_entries)
        if on_dictionary_size:
            on_dictionary_size(block.dictionary_bytes)
        trigger = 1 if block.is_full or is_at_end else _MERGE_TRIGGER
        if block.dictionary_bytes >= trigger * limits.block_dictionary_bytes:
            block, excess = _limit_dictionaries(block, limits.block_dictionary_bytes, min_first_rows)
            pending.extendleft(reversed(excess))
            del excess
        if block.is_full or (is_at_end and block.n_rows):
            yield block
            block = BlockRows()
            min_first_rows = 1
        elif is_at_end:
            return


def _take_rows(
    block: BlockRows, pending: deque[tuple[CountedBatch, int]], max_rows: int, max_entries: int
) -> None:
    """Move rows from the first batch of `pending` to `block`, up to the limits."""
    counted, start = pending.popleft()
    starts = counted.entry_starts
    entry_limit_row = int(np.searchsorted(starts, starts[start] + max_entries - block.n_entries))
    stop = min(counted.batch.n_rows, start + max_rows - block.n_rows, entry_limit_row)
    if stop > start:
        block.append(counted.slice(start, stop))
    if stop < counted.batch.n_rows:
        pending.appendleft((counted, stop))
    block.is_full = block.n_rows == max_rows or block.n_entries >= max_entries


def _limit_dictionaries(
    block: BlockRows, max_bytes: int, min_rows: int
) -> tuple[BlockRows, list[tuple[CountedBatch, int]]]:
    """Return the block up to the row at which its distinct names reach `max_bytes`, and the rows after it."""
    batches, cumulative_bytes = merge_dictionaries(block.batches)
    row_count = max(min_rows, int(cumulative_bytes.searchsorted(max_bytes)) + 1)
    head = BlockRows()
    excess = []
    for counted, batch in zip(block.counted_batches, batches, strict=True):
        merged = replace(counted, batch=batch)
        stop = min(batch.n_rows, row_count - head.n_rows)
        if stop:
            head.append(merged.slice(0, stop))
        if stop < batch.n_rows:
            excess.append((merged, stop))
    head.is_full = block.is_full or row_count <= block.n_rows
    return head, excess
