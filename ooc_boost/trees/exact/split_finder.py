"""The `exact` method: each level scans the sorted columns, and tries every threshold at every node.

A long column is divided into segments, one to a page, which workers scan in parallel. Each worker first sums
its segment by node and sends the running totals to the next, so that only this addition is serial.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import partial

import numpy as np

from ooc_boost.fileio.container import allocate_aligned_buffer
from ooc_boost.gradients.row_state import PageState
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.sorted_columns import SortedColumnPages, get_page_entries
from ooc_boost.pipeline.page_file import Page
from ooc_boost.pipeline.page_loader import PageLoader
from ooc_boost.pipeline.prefix_sum_channel import PrefixSumChannel
from ooc_boost.store.sorting import CATEGORY
from ooc_boost.trees.constraints import FeatureSelector
from ooc_boost.trees.exact.records import (
    GATHERED_WORDS,
    INT16_RECORD_WORDS,
    INT64_RECORD_WORDS,
    LAST_ENTRY,
    fill_records,
    gather_entries,
    sum_gradients_by_category,
    sum_gradients_by_node,
)
from ooc_boost.trees.exact.threshold_scan import (
    SCAN_CURSOR,
    Carry,
    ScannedColumn,
    ScanState,
    partition_by_column,
    scan_columns,
    scan_entries,
    search_category_sums,
)
from ooc_boost.trees.frontier import AppliedSplits, Frontier, SplitFinder
from ooc_boost.trees.split_gain import BestSplits, reduce_best_splits
from ooc_boost.trees.split_search import allocate_search_scratch
from ooc_boost.trees.value_scan import (
    NodeRange,
    ValuePartitionTable,
    build_value_partition_tables,
    iter_node_batches,
    partition_by_default,
)

PREFETCH_ENTRIES = 128  # the prefetch distance for row records
_EMPTY_CARRY = Carry(np.empty((0, 2), np.int64), np.empty(0))


@dataclass(frozen=True)
class _ScanPass:
    """One pass over the sorted columns, for a batch of nodes."""

    frontier: Frontier
    node_ranges: list[NodeRange]
    records: Array  # uint32[node ranges, rows, words]
    best: BestSplits
    is_forward: bool


@dataclass(frozen=True)
class _PageScan:
    """One worker's scan of one page, for one node range."""

    scan_pass: _ScanPass
    worker: int
    page_index: int
    values: Array
    rows: Array
    first_node: int
    records: Array
    allowed: Array  # bool[slots, the page's columns]; empty if all are allowed
    state: ScanState


def _compute_default_ranges(splits: Array) -> dict[int, tuple[float, float]]:
    """Return, for each feature, the range of values that all its splits send to their default child."""
    ranges: dict[int, tuple[float, float]] = {}
    fields = ["feature", "threshold", "default_left", "n_right_categories"]
    for feature, threshold, default_left, n_right_categories in splits[fields].tolist():
        low, high = ranges.get(feature, (-np.inf, np.inf))
        if n_right_categories:
            low = np.inf
        elif default_left:
            high = min(high, threshold)
        else:
            low = max(low, threshold)
        ranges[feature] = low, high
    return ranges


class ExactFinder(SplitFinder):
    """Searches and partitions by the pages of SortedColumnPages."""

    prunes_after_growth = True

    def __init__(
        self,
        rows: TrainingRows,
        columns: SortedColumnPages,
        loader: PageLoader,
        channel: PrefixSumChannel,
        record_bytes: int,
        max_nodes: int,
    ) -> None:
        """`loader` must run on `channel`.

        A pass searches up to `max_nodes`, from as many trees as have their records within `record_bytes`.
        """
        self.feature_ids = columns.ids
        self._rows = rows
        self._columns = columns
        self._loader = loader
        self._channel = channel
        self._max_nodes = max_nodes
        self._row_offsets = rows.state.page_row_offsets.tolist()
        self._n_rows = self._row_offsets[-1]
        self._feature_columns = np.argsort(columns.features)
        # As in XGBoost, only a column with missing values and several distinct values is scanned forward too.
        self._needs_forward_scan = columns.varies & (np.diff(columns.starts) < self._n_rows)

        # These arrays have an entry for each page.
        self._first_columns, self._stop_columns = columns.get_page_columns()
        self._starts_column = columns.page_starts[:-1] == columns.starts[self._first_columns]
        self._ends_column = columns.page_starts[1:] == columns.starts[self._stop_columns]
        self._is_categorical = columns.kinds[self._first_columns] == CATEGORY
        self._is_segment = ~(self._starts_column & self._ends_column | self._is_categorical)
        self._is_page_used = np.ones(len(self._first_columns), bool)

        n_workers = channel.n_threads
        max_entries = int(np.diff(columns.page_starts).max())
        self._row_buffer = allocate_aligned_buffer(record_bytes)
        gathered = allocate_aligned_buffer(n_workers * max_entries * 4 * GATHERED_WORDS).view(np.uint32)
        self._gathered = gathered.reshape(n_workers, max_entries, GATHERED_WORDS)
        cursors = allocate_aligned_buffer(n_workers * max_nodes * SCAN_CURSOR.itemsize).view(SCAN_CURSOR)
        self._cursors = cursors.reshape(n_workers, max_nodes)
        self._started_slots = np.empty((n_workers, max_nodes + 16), np.uint32)
        self._scratch = allocate_search_scratch(n_workers, int(columns.n_bins.max()))

    def start_round(self, round_index: int, selector: FeatureSelector) -> None:
        self._rows.start_round(round_index)
        if selector.round_mask is not None:
            used_counts = np.concatenate([[0], np.cumsum(selector.round_mask[self._columns.features])])
            self._is_page_used = used_counts[self._stop_columns] > used_counts[self._first_columns]

    def find_best_splits(self, frontier: Frontier) -> tuple[Array, Array]:
        params = frontier.split_params
        best = BestSplits.allocate(params, frontier.nodes, self._channel.n_threads)
        # Complete columns are scanned in both directions during the backward pass.
        needs_forward_scan = self._needs_forward_scan[self._first_columns] | params.absent_is_zero
        forward_pages = np.flatnonzero(self._is_page_used & self._is_segment & needs_forward_scan).tolist()
        backward_pages = np.flatnonzero(self._is_page_used)[::-1].tolist()
        records = self._get_row_arrays(
            np.uint32, INT64_RECORD_WORDS if self._rows.quantizer.use_int64 else INT16_RECORD_WORDS
        )
        for node_ranges in iter_node_batches(frontier, self._max_nodes, len(records)):
            self._fill_records(node_ranges, records)
            for is_forward, pages in ((True, forward_pages), (False, backward_pages)):
                if pages:
                    scan_pass = _ScanPass(frontier, node_ranges, records, best, is_forward)
                    self._loader.for_each_page(partial(self._scan_page, scan_pass), pages=pages)
        return reduce_best_splits(best)

    def _get_row_arrays(self, dtype: type, width: int) -> Array:
        """Return the row buffer as [trees, rows, width], for as many trees as fit."""
        tree_bytes = self._n_rows * width * np.dtype(dtype).itemsize
        n_trees = len(self._row_buffer) // tree_bytes
        return self._row_buffer[: n_trees * tree_bytes].view(dtype).reshape(n_trees, self._n_rows, width)

    def _get_page_rows(self, page_index: int) -> slice:
        return slice(self._row_offsets[page_index], self._row_offsets[page_index + 1])

    def _fill_records(self, node_ranges: list[NodeRange], records: Array) -> None:
        def fill_page(worker: int, page_index: int, state: PageState) -> None:
            page_records = records[:, self._get_page_rows(page_index)]
            for (tree, _, _, node_slots), tree_records in zip(node_ranges, page_records, strict=False):
                gradients = self._rows.get_quantized_gradients(worker, page_index, state, tree)
                is_exact = fill_records(state["node"][tree], node_slots, gradients, tree_records)
                assert is_exact

        self._rows.for_each_page(fill_page, ["node", self._rows.gradient_field])

    def _scan_page(self, scan_pass: _ScanPass, worker: int, page_index: int, page: Page) -> None:
        frontier = scan_pass.frontier
        values, rows = get_page_entries(page)
        features = self._columns.features[self._first_columns[page_index] : self._stop_columns[page_index]]
        scan_order = page_index if scan_pass.is_forward else 2 * len(self._first_columns) - page_index
        for (_, start, stop, _), records in zip(scan_pass.node_ranges, scan_pass.records, strict=False):
            allowed = frontier.selector.get_allowed_mask(np.arange(start, stop), features)
            if len(allowed) and not allowed.any():
                continue
            state = ScanState(
                frontier.nodes[start:stop],
                scan_pass.best.splits[worker, start:stop],
                self._cursors[worker],
                self._started_slots[worker],
                self._rows.quantizer.use_int64,
                scan_order,
            )
            scan = _PageScan(scan_pass, worker, page_index, values, rows, start, records, allowed, state)
            if self._is_categorical[page_index]:
                self._scan_categories(scan, int(features[0]))
            elif self._is_segment[page_index]:
                self._scan_segment(scan, int(features[0]))
            else:
                self._scan_complete_columns(scan, features)

    def _scan_complete_columns(self, scan: _PageScan, features: Array) -> None:
        frontier = scan.scan_pass.frontier
        first, stop = self._first_columns[scan.page_index], self._stop_columns[scan.page_index]
        offsets = self._columns.starts[first : stop + 1] - self._columns.starts[first]
        indices = np.flatnonzero(scan.allowed.any(axis=0)) if len(scan.allowed) else np.arange(len(features))
        properties = features, frontier.selector.directions[features], self._needs_forward_scan[first:stop]
        scan_columns(
            frontier.split_params,
            scan.state,
            (scan.values, scan.rows, offsets),
            (indices, scan.allowed, np.stack(properties, axis=1)),
            PREFETCH_ENTRIES,
            (scan.records, self._gathered[scan.worker]),
            _EMPTY_CARRY,
        )

    def _scan_segment(self, scan: _PageScan, feature: int) -> None:
        frontier = scan.scan_pass.frontier
        is_forward = scan.scan_pass.is_forward
        page_index = scan.page_index
        values = scan.values
        gathered = self._gathered[scan.worker]
        count = len(values)
        if frontier.split_params.absent_is_zero:
            count = bisect_left(values, 0) if is_forward else count - bisect_right(values, 0)
        first, step = (0, 1) if is_forward else (len(values) - 1, -1)
        n_gathered = gather_entries(scan.rows, first, count, step, PREFETCH_ENTRIES, scan.records, gathered)

        is_first, is_last = self._starts_column[page_index], self._ends_column[page_index]
        if not is_forward:
            is_first, is_last = is_last, is_first
        n_slots = len(scan.state.nodes)
        totals = np.full((n_slots, 3), [0, 0, -1])
        if not is_last:
            sum_gradients_by_node(gathered[:n_gathered], scan.state.use_int64, totals)
        if is_first:
            carry = Carry(np.zeros((n_slots, 2), np.int64), np.full(n_slots, np.nan))
        else:
            carry = self._channel.receive((page_index, scan.first_node))
        if not is_last:
            last_entries = totals[:, LAST_ENTRY]
            last_values = np.where(last_entries < 0, carry.last_values, values[last_entries])
            next_carry = Carry(carry.sums + totals[:, :LAST_ENTRY], last_values)
            self._channel.send((page_index + step, scan.first_node), next_carry)
        direction = int(frontier.selector.directions[feature])
        column = ScannedColumn(feature, direction, 0, is_forward, bool(is_last))
        scan_entries(
            frontier.split_params,
            scan.state,
            (values, gathered),
            (0, n_gathered, 1),
            column,
            scan.allowed,
            carry,
        )

    def _scan_categories(self, scan: _PageScan, feature: int) -> None:
        """Add the page to its column's sums, which pass backward. Search them at the column's first page."""
        values = scan.values
        page_index = scan.page_index
        gathered = self._gathered[scan.worker]
        n_slots = len(scan.state.nodes)
        codes = slice(int(values[0]), int(values[-1]) + 1)
        n_gathered = gather_entries(scan.rows, 0, len(values), 1, PREFETCH_ENTRIES, scan.records, gathered)
        page_sums = np.zeros((n_slots, codes.stop - codes.start, 2), np.int64)
        sum_gradients_by_category(values, gathered[:n_gathered], scan.state.use_int64, page_sums)
        if self._ends_column[page_index]:
            sums = np.zeros((n_slots, self._columns.n_bins[feature], 2), np.int64)
        else:
            sums = self._channel.receive((page_index, scan.first_node))
        sums[:, codes] += page_sums
        if not self._starts_column[page_index]:
            self._channel.send((page_index - 1, scan.first_node), sums)
            return
        is_searched = scan.state.nodes["is_splittable"] & (scan.allowed[:, 0] if len(scan.allowed) else True)
        vocabulary_size = len(self._columns.vocabularies[int(self.feature_ids[feature])])
        search_category_sums(
            scan.scan_pass.frontier.split_params,
            scan.state,
            np.flatnonzero(is_searched),
            scan.scan_pass.best.right_categories[scan.worker, scan.first_node :],
            (feature, vocabulary_size),
            sums,
            self._scratch[scan.worker],
        )

    def apply_splits(self, applied: AppliedSplits) -> None:
        tables = list(build_value_partition_tables(applied).items())
        node_arrays = self._get_row_arrays(self._rows.state.fields["node"][0], 1)[:, :, 0]
        for first in range(0, len(tables), len(node_arrays)):
            self._partition_rows(dict(tables[first : first + len(node_arrays)]), node_arrays)

    def _partition_rows(self, tables: dict[int, ValuePartitionTable], node_arrays: Array) -> None:
        """Partition a copy of each tree's "node" field, which causes fewer cache misses than the records."""
        columns = self._columns
        page_tasks: dict[int, list[tuple[ValuePartitionTable, Array, int, tuple[float, float]]]] = {}
        for table, nodes in zip(tables.values(), node_arrays, strict=False):
            for feature, default_range in _compute_default_ranges(table.splits).items():
                column = int(self._feature_columns[feature])
                first_page = bisect_right(self._stop_columns, column)
                for page_index in range(first_page, bisect_right(self._first_columns, column)):
                    page_tasks.setdefault(page_index, []).append((table, nodes, column, default_range))

        def load_nodes(_: int, page_index: int, state: PageState) -> None:
            for tree, nodes in zip(tables, node_arrays[:, self._get_page_rows(page_index)], strict=False):
                nodes[:] = state["node"][tree]

        def partition_page(_: int, page_index: int, page: Page) -> None:
            values, rows = get_page_entries(page)
            for table, nodes, column, default_range in page_tasks[page_index]:
                start, stop = (columns.starts[column : column + 2] - columns.page_starts[page_index]).tolist()
                entries = slice(max(start, 0), stop)
                feature = int(columns.features[column])
                partition_by_column(
                    table, feature, default_range, values[entries], rows[entries], PREFETCH_ENTRIES, nodes
                )

        def store_nodes(_: int, page_index: int, state: PageState) -> None:
            page_nodes = node_arrays[:, self._get_page_rows(page_index)]
            for (tree, table), nodes in zip(tables.items(), page_nodes, strict=False):
                partition_by_default(table.default_children, nodes, state["node"][tree])

        self._rows.for_each_page(load_nodes, ["node"])
        self._loader.for_each_page(partition_page, pages=sorted(page_tasks))
        self._rows.for_each_page(store_nodes, ["node"], ["node"])
