"""Folds that depend on the values of the rows: a condition, a group column, a time column or the class."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from ooc_boost.data.schema import MAX_CLASSES
from ooc_boost.data.strings import compute_keys, take_strings
from ooc_boost.errors import InputError, NoRowsError
from ooc_boost.kernels.jit import Array
from ooc_boost.kernels.random import derive_key, draw_sort_keys, draw_uniforms
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.selection.block import SelectedBlock
from ooc_boost.selection.columns import BlockColumns, ColumnReference
from ooc_boost.selection.operations import Text
from ooc_boost.selection.row_filter import RowFilter
from ooc_boost.selection.view import RankLocalSelection, find_selection, map_blocks
from ooc_boost.store.rank_partition import get_first_row
from ooc_boost.store.reader import BlockSource

_MAX_BALANCED_GROUPS = 4096
_TIME_SAMPLE_ROWS = 1 << 16
_MAX_PERIOD = 10_000  # of the sequence of folds along the rows of a class
_SORTABLE_TIME = re.compile(rb"[0-9]{4}(?:[^0-9]+[0-9]{2})*|[0-9]{4}-?Q[1-4]")


def assign_quantiles(quantiles: Array, fractions: Sequence[float]) -> Array:
    """Return the uint8 fold of each quantile in [0, 1), for folds with the relative sizes `fractions`."""
    bounds = np.cumsum(fractions)[:-1] / sum(fractions)
    return np.searchsorted(bounds, quantiles, "right").astype(np.uint8)


class FoldRule(ABC):
    """Assigns the rows of the selection `store` to folds. The constructors are collectives."""

    fractions: tuple[float, ...]  # the relative size of each fold
    row_filter: RowFilter | None = None

    def __init__(self, store: BlockSource, context: ExecutionContext, description: str) -> None:
        view = find_selection(store)
        assert view is not None
        self.description = description  # identifies the rule in a checkpoint's fingerprint
        self._view = view
        self._context = context
        self._seed = context.settings.params.seed
        # Ranks that share a store each scan all of it.
        self._communicator = context.communicator if isinstance(store, RankLocalSelection) else Communicator()

    def assign_block(self, block_index: int) -> Array:
        """Return the uint8 fold of each row of a block of this rank. Thread-safe."""
        return self._assign_rows(self._view.get_block(block_index))

    @abstractmethod
    def _assign_rows(self, block: SelectedBlock) -> Array: ...

    def _scan_blocks[Result](self, function: Callable[[SelectedBlock], Result]) -> Iterator[Result]:
        view = self._view
        with map_blocks(
            lambda index: function(view.get_block(index)),
            view.n_blocks,
            view.source,
            self.row_filter,
            self._context,
        ) as results:
            yield from results

    def _gather(self, value: Any, value_type: Any) -> list[Any]:
        """Return the `value` of every rank that has rows of its own."""
        encoded = self._communicator.allgather(msgspec.msgpack.encode(value))
        return [msgspec.msgpack.decode(data, type=value_type) for data in encoded]


def _select_rows(block: SelectedBlock, values: Array) -> Array:
    return values if block.row_mask is None else values[block.row_mask]


class ConditionRule(FoldRule):
    """Fold 1 has the rows for which the expression of `valid_where` is true."""

    def __init__(self, store: BlockSource, context: ExecutionContext, text: str) -> None:
        super().__init__(store, context, f"where {text}")
        self.row_filter = RowFilter(text, "--valid-where", self._view.columns)
        local_count = sum(self._scan_blocks(lambda block: int(np.count_nonzero(self._assign_rows(block)))))
        count = sum(self._communicator.allgather_int(local_count))
        if count in (0, store.n_rows):
            extent, purpose = ("all", "train on") if count else ("none", "score")
            raise NoRowsError(
                f"--valid-where {text!r} is true for {extent} of the {store.n_rows:,} selected rows, so "
                f"there is nothing to {purpose}. Its rows are held out from those that --where selects."
            )
        self.fractions = 1 - count / store.n_rows, count / store.n_rows

    def _assign_rows(self, block: SelectedBlock) -> Array:
        assert self.row_filter is not None
        start = self._view.get_source_start(block.block_index)
        mask = self.row_filter.select_rows(
            BlockColumns(block.source), lambda row: self._view.source.locate(start + row), block.row_mask
        )
        return _select_rows(block, mask).astype(np.uint8)


class GroupRule(FoldRule):
    """Rows with equal values in a column share a fold. Few groups are balanced, and many are hashed."""

    def __init__(
        self, store: BlockSource, context: ExecutionContext, name: str, fractions: tuple[float, ...]
    ) -> None:
        super().__init__(store, context, f"group {name}")
        self.fractions = fractions
        self._column = self._view.columns.require(name, "--fold-column")
        self._random_key = derive_key(self._seed, "folds")
        self._keys = self._folds = np.empty(0, np.int64)
        counts = self._count_groups()
        if len(counts) < len(fractions):
            raise NoRowsError(
                f"--fold-column {name} has {len(counts)} distinct values, and {len(fractions)} folds need at "
                "least one each. Choose another column, or fewer --folds."
            )
        if len(counts) <= _MAX_BALANCED_GROUPS:
            self._keys = np.array(sorted(counts), np.int64)
            self._folds = self._balance_groups([counts[key] for key in self._keys.tolist()])

    def _read_keys(self, block: SelectedBlock) -> Array:
        """Return an int64 for each row: an integer's value, or a hash. Missing values are one group."""
        columns = BlockColumns(block.source)
        if self._column.role == "group" and columns.targets.group is not None:
            return _select_rows(block, columns.targets.group.view(np.int64))
        column = columns.read(self._column)
        if isinstance(column, Text):
            return _select_rows(block, column.map_names(compute_keys(column.names).view(np.int64), -(2**63)))
        values = _select_rows(block, column.values)
        is_integer = (values == np.floor(values)) & (np.abs(values) < 2.0**63)
        bits = np.where(np.isnan(values), -(2**63), values.view(np.int64))
        return np.where(is_integer, np.where(is_integer, values, 0).astype(np.int64), bits)

    def _count_groups(self) -> Counter[int]:
        """Return the row count of each key, or of more than `_MAX_BALANCED_GROUPS` of the keys."""

        def count_block(block: SelectedBlock) -> list[list[int]]:
            arrays = np.unique(self._read_keys(block), return_counts=True)
            return [array[: _MAX_BALANCED_GROUPS + 1].tolist() for array in arrays]

        counts: Counter[int] = Counter()
        for keys, key_counts in self._scan_blocks(count_block):
            counts.update(dict(zip(keys, key_counts, strict=True)))
            if len(counts) > _MAX_BALANCED_GROUPS:
                break
        return sum(map(Counter, self._gather(dict(counts), dict[int, int])), Counter())

    def _balance_groups(self, row_counts: Sequence[int]) -> Array:
        """Give each group, in random order, to the emptiest fold. K groups for K folds are taken in order."""
        folds = np.arange(len(row_counts))
        if len(folds) == len(self.fractions) and len(set(self.fractions)) == 1:
            return folds
        loads = np.zeros(len(self.fractions))
        for group in draw_sort_keys(self._random_key, self._keys).argsort(kind="stable").tolist():
            folds[group] = fold = int(loads.argmin())
            loads[fold] += row_counts[group] / self.fractions[fold]
        return folds

    def _assign_rows(self, block: SelectedBlock) -> Array:
        keys = self._read_keys(block)
        if len(self._keys):
            return self._folds[self._keys.searchsorted(keys)].astype(np.uint8)
        return assign_quantiles(draw_uniforms(self._random_key, keys), self.fractions)


class TimeRule(FoldRule):
    """Folds are ranges of a column, cut at the quantiles of a sample. Equal times share a fold."""

    def __init__(
        self, store: BlockSource, context: ExecutionContext, name: str, fractions: tuple[float, ...]
    ) -> None:
        super().__init__(store, context, f"time {name}")
        self.fractions = fractions
        self._column: ColumnReference = self._view.columns.require(name, "--time-column")
        if self._column.role == "group":
            raise InputError(f"--time-column {name} holds query ids, whose order a store does not keep.")
        first_row = get_first_row(store)

        def sample_block(block: SelectedBlock) -> list[float] | list[bytes]:
            start = first_row + int(self._view.row_starts[block.block_index])
            draws = draw_uniforms(derive_key(0, "times"), np.arange(start, start + block.n_rows))
            is_sampled = draws * store.n_rows < _TIME_SAMPLE_ROWS
            times = self._read_times(block)
            if isinstance(times, Text):
                return take_strings(times.names, times.codes[is_sampled].astype(np.int64)).tolist()
            return list(times[is_sampled].tolist())

        counts: Counter[Any] = Counter()
        for sample in self._scan_blocks(sample_block):
            counts.update(sample)
        self._cuts = self._choose_cuts(sum(map(Counter, self._gather(dict(counts), Any)), Counter()))

    def _read_times(self, block: SelectedBlock) -> Array | Text:
        column = BlockColumns(block.source).read(self._column)
        values = _select_rows(block, column.codes if isinstance(column, Text) else column.values)
        if (is_missing := values < 0 if isinstance(column, Text) else np.isnan(values)).any():
            row = int(self._view.row_starts[block.block_index] + is_missing.argmax())
            raise InputError(
                f"{self._view.locate(row)}: the time column {self._column.name!r} is "
                "missing. Leave such rows out with --where and notna()."
            )
        return Text(values, column.names) if isinstance(column, Text) else values

    def _choose_cuts(self, counts: Counter[Any]) -> list[Any]:
        """Return the first time of each fold but the first."""
        name, fold_count = self._column.name, len(self.fractions)
        times = sorted(counts)
        if self._column.kind == "category" and times:
            is_sortable = (len(time) == len(times[0]) and _SORTABLE_TIME.fullmatch(time) for time in times)
            if not all(is_sortable):
                raise InputError(
                    f"--time-column {name} holds text whose order may not be that of time. "
                    "Use dates, timestamps, numbers, or text of one length such as 2025-02."
                )
        if len(times) < fold_count:
            raise NoRowsError(
                f"--time-column {name} has {len(times)} distinct values, and {fold_count} periods need at "
                "least one each. Choose another column, or fewer --folds."
            )
        quantiles = np.cumsum([0, *(counts[time] for time in times)]) / counts.total()
        indices = [0]
        for fold, size in enumerate(accumulate(self.fractions[:-1]), 1):
            nearest = int(np.abs(quantiles - size / sum(self.fractions)).argmin())
            indices.append(min(max(nearest, indices[-1] + 1), len(times) - fold_count + fold))
        return [times[index] for index in indices[1:]]

    def _assign_rows(self, block: SelectedBlock) -> Array:
        times = self._read_times(block)
        if isinstance(times, Text):
            ranks = [bisect_left(times.names, cut) for cut in self._cuts]
            return np.searchsorted(ranks, times.codes, "right").astype(np.uint8)
        return np.searchsorted(self._cuts, times, "right").astype(np.uint8)


class StratifiedRule(FoldRule):
    """The rows of each class, shuffled within each block, take the folds in a periodic sequence."""

    def __init__(self, store: BlockSource, context: ExecutionContext, fractions: tuple[float, ...]) -> None:
        super().__init__(store, context, "stratified")
        self.fractions = fractions
        labels = store.manifest.labels
        if labels.counts is None or labels.grouped:
            cause = (
                "the data has query groups" if labels.grouped else f"there are over {MAX_CLASSES:,} labels"
            )
            raise InputError(f"--fold-by stratified divides the rows of each class, but {cause}. Use hash.")
        self._classes = [label.encode() if isinstance(label, str) else label for label, _ in labels.counts]
        self._sequence = np.arange(len(fractions), dtype=np.uint8)
        if len(set(fractions)) > 1:
            ratio = max(Fraction(fractions[1]).limit_denominator(_MAX_PERIOD), Fraction(1, _MAX_PERIOD))
            held_out_counts = (
                2 * np.arange(ratio.denominator + 1) * ratio.numerator + ratio.denominator
            ) // (2 * ratio.denominator)
            self._sequence = np.diff(held_out_counts).astype(np.uint8)
        period = len(self._sequence)

        def count_classes(block: SelectedBlock) -> Array:
            return np.bincount(self._read_classes(block), minlength=len(self._classes))

        # For each block and class, the index in the sequence of its first row.
        self._phases = np.zeros((self._view.n_blocks, len(self._classes)), np.uint16)
        totals = np.zeros(len(self._classes), np.int64)
        for index, counts in enumerate(self._scan_blocks(count_classes)):
            self._phases[index] = totals % period
            totals += counts
        rank_totals = np.array(self._gather(totals.tolist(), list[int]))
        # Each class continues the sequence of the previous one, so that small classes spread over the folds.
        offsets = np.cumsum([0, *rank_totals.sum(axis=0)[:-1]]) + rank_totals[: self._communicator.rank].sum(
            axis=0
        )
        self._phases += (offsets % period).astype(np.uint16)
        self._first_row = get_first_row(store)

    def _read_classes(self, block: SelectedBlock) -> Array:
        targets = block.read_targets()
        assert targets.label is not None
        if targets.label_names is None:
            return np.searchsorted(np.array(self._classes), targets.label)
        indices = {name: index for index, name in enumerate(self._classes)}
        return np.array([indices[name] for name in targets.label_names.tolist()])[
            targets.label.astype(np.intp)
        ]

    def _assign_rows(self, block: SelectedBlock) -> Array:
        classes = self._read_classes(block)
        start = self._first_row + int(self._view.row_starts[block.block_index])
        draws = draw_sort_keys(derive_key(self._seed, "folds"), np.arange(start, start + block.n_rows))
        order = (classes.astype(np.uint64) << np.uint64(48) | draws >> np.uint64(16)).argsort()
        sorted_classes = classes[order]
        ranks = np.arange(block.n_rows) - sorted_classes.searchsorted(sorted_classes)
        folds = np.empty(block.n_rows, np.uint8)
        folds[order] = self._sequence[
            (ranks + self._phases[block.block_index, sorted_classes]) % len(self._sequence)
        ]
        return folds
