"""Local proposals: each level sketches every feature at every node, and sums the gradients between its cuts.

A level scans the blocks three times: to sketch, to sum, and to partition the rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ooc_boost.binning import quantile_summary
from ooc_boost.binning.bin_mapper import encode_categories
from ooc_boost.binning.distributed_sketcher import DistributedSketcher, RankRows
from ooc_boost.binning.feature_stats import FeatureStats, merge_in_pairs
from ooc_boost.binning.quantile_summary import Summaries
from ooc_boost.binning.sketcher import choose_cuts
from ooc_boost.gradients.row_state import PageState
from ooc_boost.gradients.updater import FLOAT_GRADIENTS, TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.builder import CategoryBins
from ooc_boost.store.block import Block, Stripe
from ooc_boost.store.columns import find_indices
from ooc_boost.trees.approx.local_scan import BIN_CURSOR, PairBins, add_stripe, group_by_node, search_pairs
from ooc_boost.trees.constraints import FeatureSelector
from ooc_boost.trees.frontier import AppliedSplits, Frontier, SplitFinder
from ooc_boost.trees.split_gain import BestSplits, reduce_best_splits
from ooc_boost.trees.split_search import allocate_search_scratch, compute_missing_thresholds
from ooc_boost.trees.value_scan import (
    NO_SLOT,
    NodeRange,
    build_value_partition_tables,
    iter_node_batches,
    partition_by_default,
    partition_by_stripe,
)

MAX_BATCH_TREES = 8  # in one batch
_BINS_PER_TASK = 1 << 16
_SUMMARY_SIZE_PER_BIN = 8

BlockColumn = Callable[[Block], Array]  # returns one value for each row of a block


@dataclass(frozen=True)
class _PairBatch:
    """The nodes and the features, all numeric or all categorical, that share their passes."""

    node_ranges: list[NodeRange]
    features: Array
    allowed_masks: list[Array]  # for each node range, bool[slots, features]; empty if all are allowed
    n_features: int  # in the data

    def group_by_pair(
        self, stripe: Stripe, feature_offsets: Array, range_index: int, row_slots: Array
    ) -> tuple[Stripe, Array]:
        """Return `stripe` with a column for each pair, and each pair's key, or -1 if it is not allowed.

        `feature_offsets` has the index in `features` of each column of `stripe`, or -1.
        """
        node_range = self.node_ranges[range_index]
        allowed = self.allowed_masks[range_index]
        n_slots = node_range.stop - node_range.start
        regrouped, slots, offsets = group_by_node(stripe, feature_offsets, row_slots, n_slots)
        keys = (node_range.start + slots) * self.n_features + self.features[offsets]
        return regrouped, np.where(allowed[slots, offsets], keys, -1) if len(allowed) else keys


@dataclass(frozen=True)
class PairSketcher(DistributedSketcher):
    """A sketcher with a summary for each pair of a batch, instead of for each feature."""

    rank_partition: RankRows
    batch: _PairBatch | None = None
    row_columns: tuple[tuple[BlockColumn, BlockColumn], ...] = ()  # each node range's slots and weights

    @property
    def summary_size(self) -> int:
        return _SUMMARY_SIZE_PER_BIN * self.max_bin

    def _summarize_block(self, features: Array, block_index: int) -> Summaries:
        batch = self.batch
        assert batch is not None
        block = self.store.get_block(block_index)
        ids = self.feature_stats.ids[features]
        row_values = [(get_slots(block), get_weights(block)) for get_slots, get_weights in self.row_columns]

        def iter_summaries() -> Iterator[Summaries]:
            yield Summaries.allocate(0, 0)
            for stripe in block.iter_stripes(ids):
                offsets = find_indices(ids, stripe.ids)
                for range_index, (slots, weights) in enumerate(row_values):
                    # No local refers to the regrouped stripe, so that it is freed before the yield.
                    yield quantile_summary.summarize_stripe(
                        *batch.group_by_pair(stripe, offsets, range_index, slots), weights, self.summary_size
                    )

        return merge_in_pairs(iter_summaries(), partial(quantile_summary.merge, size=self.summary_size))


def estimate_batch_bytes(
    feature_stats: FeatureStats, n_bins: Array, sketch_bytes: Array, n_nodes: int, n_trees: int
) -> Array:
    """Return the size of each feature's summaries and bins at `n_nodes`. `sketch_bytes` is for one node."""
    max_summary_bytes = 4 * quantile_summary.ENTRY_BYTES * n_trees * feature_stats.n_entries
    numeric_bytes = np.minimum(n_nodes * sketch_bytes, max_summary_bytes) * 9 // 8
    categorical_bytes = n_nodes * (16 * n_bins + 32)
    return np.asarray(np.where(feature_stats.categorical, categorical_bytes, numeric_bytes) + 2 * n_nodes)


def _allocate_pair_bins(keys: Array, n_bins: Array, cuts: Array) -> PairBins:
    starts = np.concatenate([[0], np.cumsum(n_bins, dtype=np.int64)])
    return PairBins(keys, starts, cuts, np.zeros((starts[-1], 2), np.int64))


class LocalFinder(SplitFinder):
    """Processes a level in batches of pairs whose summaries and bins fit in `max_batch_bytes`."""

    def __init__(
        self, rows: TrainingRows, sketcher: PairSketcher, categories: CategoryBins, max_batch_bytes: int
    ) -> None:
        self._rows = rows
        self._workers = rows.workers
        self._sketcher = sketcher
        self._local_rows = sketcher.rank_partition
        self._feature_stats = sketcher.feature_stats
        self._categories = categories
        self._max_batch_bytes = max_batch_bytes
        self._sketch_bytes = sketcher.estimate_bytes_by_feature(rows.workers.n_threads)
        self.feature_ids = self._feature_stats.ids
        self.n_passes = 0
        self._vocabulary_sizes = np.zeros(len(self.feature_ids), np.int32)
        self._vocabulary_sizes[self._feature_stats.categorical] = list(
            map(len, categories.vocabularies.values())
        )
        max_bins = max(sketcher.max_bin + 1, int(categories.n_bins.max()))
        self._scratch = allocate_search_scratch(rows.workers.n_threads, max_bins)

    def start_round(self, round_index: int, selector: FeatureSelector) -> None:
        self._rows.start_round(round_index)

    def find_best_splits(self, frontier: Frontier) -> tuple[Array, Array]:
        best = BestSplits.allocate(frontier.split_params, frontier.nodes, self._workers.n_threads)
        for batch in self._iter_batches(frontier):
            if self._feature_stats.categorical[batch.features[0]]:
                bins = self._create_category_bins(frontier, batch)
            else:
                bins = self._propose_cuts(frontier, batch)
            if len(bins.keys):
                self._sum_gradients(batch, bins)
                self._search_bins(frontier, bins, best)
            del bins  # before the next batch allocates
        splits, right_categories = reduce_best_splits(best)
        isolates_missing = (
            (splits["feature"] >= 0) & (splits["n_right_categories"] == 0) & (splits["bin"] == 0)
        )
        thresholds = splits["threshold"]
        thresholds[isolates_missing] = compute_missing_thresholds(thresholds[isolates_missing])
        return splits, right_categories

    def _estimate_feature_bytes(self, n_nodes: int, n_trees: int) -> Array:
        return estimate_batch_bytes(
            self._feature_stats, self._categories.n_bins, self._sketch_bytes, n_nodes, n_trees
        )

    def _iter_batches(self, frontier: Frontier) -> Iterator[_PairBatch]:
        selector = frontier.selector
        max_trees = min(MAX_BATCH_TREES, len(frontier.n_nodes))
        max_nodes = len(frontier.nodes)
        while max_nodes > 1:
            if (
                self._estimate_feature_bytes(max_nodes, min(max_trees, max_nodes)).max()
                <= self._max_batch_bytes
            ):
                break
            max_nodes = (max_nodes + 1) // 2
        for node_ranges in iter_node_batches(frontier, max_nodes, MAX_BATCH_TREES):
            node_indices = [np.arange(node_range.start, node_range.stop) for node_range in node_ranges]
            feature_bytes = self._estimate_feature_bytes(sum(map(len, node_indices)), len(node_ranges))
            for features in self._iter_feature_batches(feature_bytes, selector.round_mask):
                masks = [selector.get_allowed_mask(indices, features) for indices in node_indices]
                if len(masks[0]):
                    is_used = np.any([mask.any(axis=0) for mask in masks], axis=0)
                    features = features[is_used]
                    masks = [mask[:, is_used] for mask in masks]
                if len(features):
                    yield _PairBatch(node_ranges, features, masks, len(self.feature_ids))

    def _iter_feature_batches(self, feature_bytes: Array, round_mask: Array | None) -> Iterator[Array]:
        """Yield the indices of numeric and then of categorical features, as many at a time as fit."""
        is_categorical = self._feature_stats.categorical
        for kind_mask in (~is_categorical, is_categorical):
            features = np.flatnonzero(kind_mask if round_mask is None else kind_mask & round_mask)
            byte_offsets = np.concatenate([[0], np.cumsum(feature_bytes[features])])
            start = 0
            while start < len(features):
                byte_limit = byte_offsets[start] + self._max_batch_bytes
                stop = max(start + 1, int(np.searchsorted(byte_offsets, byte_limit, "right")) - 1)
                yield features[start:stop]
                start = stop

    def _create_category_bins(self, frontier: Frontier, batch: _PairBatch) -> PairBins:
        range_keys = []
        for node_range, allowed in zip(batch.node_ranges, batch.allowed_masks, strict=True):
            is_splittable = frontier.nodes["is_splittable"][node_range.start : node_range.stop, None]
            is_allowed = allowed if len(allowed) else np.ones(len(batch.features), bool)
            slots, offsets = np.nonzero(is_splittable & is_allowed)
            range_keys.append((node_range.start + slots) * batch.n_features + batch.features[offsets])
        keys = np.concatenate(range_keys)
        return _allocate_pair_bins(keys, self._categories.n_bins[keys % batch.n_features], np.empty(0))

    def _propose_cuts(self, frontier: Frontier, batch: _PairBatch) -> PairBins:
        state = self._rows.state
        max_bin = self._sketcher.max_bin

        def get_slots(node_range: NodeRange, page_index: int, page_rows: slice) -> Array:
            g, h = state.read_field(page_index, FLOAT_GRADIENTS)[:, node_range.tree, page_rows]
            nodes = state.read_field(page_index, "node")[node_range.tree, page_rows]
            return np.where((g != 0) | (h != 0), node_range.node_slots.take(nodes), NO_SLOT)

        def get_weights(node_range: NodeRange, page_index: int, page_rows: slice) -> Array:
            return np.asarray(
                np.maximum(state.read_field(page_index, FLOAT_GRADIENTS)[1, node_range.tree, page_rows], 0)
            )

        row_columns = tuple(
            (
                self._local_rows.make_block_lookup(partial(get_slots, node_range), np.uint32),
                self._local_rows.make_block_lookup(partial(get_weights, node_range), np.float32),
            )
            for node_range in batch.node_ranges
        )
        sketcher = replace(self._sketcher, batch=batch, row_columns=row_columns)
        summaries = sketcher.compute_summaries(batch.features, self._workers.n_threads, lambda _: None)
        self.n_passes += 1
        n_bins = np.full(len(summaries.features), max_bin)
        cuts = np.empty(np.minimum(np.diff(summaries.starts), max_bin).sum() + len(n_bins))
        choose_cuts(summaries, n_bins, frontier.split_params.absent_is_zero, np.empty((max_bin + 1, 4)), cuts)
        keys = summaries.features
        del summaries  # before the sums are allocated
        return _allocate_pair_bins(keys, n_bins, cuts)

    def _iter_stripes(self, block: Block, features: Array) -> Iterator[tuple[Stripe, Array]]:
        """Yield each stripe that has any of `features`, and its columns' indices in `features`, or -1."""
        ids = self.feature_ids[features]
        has_categories = self._vocabulary_sizes[features].any()
        for stripe in block.iter_stripes(ids):
            self._workers.check_stop()
            if has_categories:
                encode_categories(block, stripe, self._categories.vocabularies)
            yield stripe, find_indices(ids, stripe.ids)

    def _sum_gradients(self, batch: _PairBatch, bins: PairBins) -> None:
        rows = self._rows
        store = self._local_rows.store
        row_offsets = rows.state.page_row_offsets
        blocks = store.find_blocks(row_offsets[0], row_offsets[-1]) if len(row_offsets) > 1 else range(0)

        def add_block(worker: int, index: int) -> None:
            block = store.get_block(blocks[index])
            slots = np.full((len(batch.node_ranges), block.n_rows), NO_SLOT, np.uint32)
            gradients = np.empty((*slots.shape, 2), np.int64)
            start, stop = store.row_starts[blocks[index] :][:2].tolist()
            for page_index, page_rows, block_rows in self._local_rows.iter_page_slices(start, stop):
                state = rows.state.load_page_state(worker, page_index, ["node", FLOAT_GRADIENTS])
                for range_index, (tree, _, _, node_slots) in enumerate(batch.node_ranges):
                    slots[range_index, block_rows] = node_slots.take(state["node"][tree, page_rows])
                    page_gradients = rows.get_quantized_gradients(worker, page_index, state, tree)
                    gradients[range_index, block_rows] = page_gradients[page_rows]
            for stripe, offsets in self._iter_stripes(block, batch.features):
                features = np.where(offsets < 0, -1, batch.features[offsets])
                for node_range, row_slots, row_gradients in zip(
                    batch.node_ranges, slots, gradients, strict=True
                ):
                    n_slots = node_range.stop - node_range.start
                    scratch = np.zeros(n_slots, BIN_CURSOR), np.empty(n_slots, np.int64)
                    key_layout = node_range.start, batch.n_features
                    add_stripe(stripe, features, row_slots, row_gradients, key_layout, bins, scratch)

        self._workers.parallel_for(add_block, len(blocks))
        self.n_passes += 1
        rows.communicator.allreduce_sum(bins.sums)

    def _search_bins(self, frontier: Frontier, bins: PairBins, best: BestSplits) -> None:
        task_offsets = np.searchsorted(bins.starts, range(0, len(bins.sums), _BINS_PER_TASK)).tolist()
        task_offsets.append(len(bins.keys))

        def search_range(worker: int, task: int) -> None:
            search_pairs(
                frontier.split_params,
                bins,
                (task_offsets[task], task_offsets[task + 1]),
                (self._vocabulary_sizes, frontier.selector.directions),
                frontier.nodes,
                best.get_worker_arrays(worker),
                self._scratch[worker],
            )

        self._workers.parallel_for(search_range, len(task_offsets) - 1)

    def apply_splits(self, applied: AppliedSplits) -> None:
        tables = build_value_partition_tables(applied)
        features = np.unique(applied.splits["feature"]).astype(np.int64)
        store = self._local_rows.store
        row_offsets = self._rows.state.page_row_offsets.tolist()
        # The appended entry is for offset -1: a column that is not among `features`.
        is_used = {
            tree: np.append(np.isin(features, table.splits["feature"]), False)
            for tree, table in tables.items()
        }

        def partition_page(_: int, page_index: int, state: PageState) -> None:
            nodes = state["node"]
            for block, block_rows, page_rows in store.iter_block_slices(
                *row_offsets[page_index : page_index + 2]
            ):
                for stripe, offsets in self._iter_stripes(block, features):
                    for tree, table in tables.items():
                        tree_features = np.where(is_used[tree][offsets], features[offsets], -1)
                        partition_by_stripe(
                            table, stripe, tree_features, block_rows.start, nodes[tree, page_rows]
                        )
            for tree, table in tables.items():
                partition_by_default(table.default_children, nodes[tree], nodes[tree])

        self._rows.for_each_page(partition_page, ["node"], ["node"])
        self.n_passes += 1
