"""The best splits of a level, from one pass over a page source for each histogram batch."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.kernels.jit import Array
from ooc_boost.trees.frontier import AppliedSplits, Frontier
from ooc_boost.trees.hist.batch_planner import BatchPlanner, HistogramBatchPlan, LevelSize
from ooc_boost.trees.hist.batch_search import BatchSearcher
from ooc_boost.trees.hist.histogram_pool import NODE_INDEX, HistogramPool, compute_min_pooled_fraction
from ooc_boost.trees.hist.histograms import HistogramPlan
from ooc_boost.trees.hist.partitioning import EMPTY_PARTITION_TABLE, PartitionTable, build_partition_tables
from ooc_boost.trees.hist.passes import HistogramStep, PageSource, PassPlan, execute_pass
from ooc_boost.trees.hist.thread_histograms import ThreadHistogramSet
from ooc_boost.trees.split_gain import BestSplits, reduce_best_splits


def _plan_histogram_step(
    batch_plan: HistogramBatchPlan,
    trees: Array,
    node_ids: Array,
    n_nodes: Array,
    tables: Sequence[PartitionTable],
) -> HistogramStep:
    """Return a task for each tree that has a node in the batch, or a nonempty table in `tables`.

    `trees` and `node_ids` identify the nodes of the level's schedule. `n_nodes` has the size of each tree.
    """
    slots = batch_plan.slots
    tree_offsets = np.concatenate([[0], np.cumsum(n_nodes)])
    node_slots = np.zeros(tree_offsets[-1], np.uint32)
    n_slots = slots.stop - slots.start
    node_slots[tree_offsets[trees[slots]] + node_ids[slots]] = np.arange(n_slots) << 16 | 1
    tasks = []
    for tree, (start, stop) in enumerate(pairwise(tree_offsets.tolist())):
        table = tables[tree] if tables else EMPTY_PARTITION_TABLE
        if len(table.entries) or node_slots[start:stop].any():
            tasks.append((tree, table, node_slots[start:stop]))
    return HistogramStep(batch_plan, tasks)


class LevelSearcher:
    """The histogram machinery that `hist`, sampled `hist` and global `approx` share.

    A level's splits stay pending until the next pass, which partitions the rows as it reads them.
    """

    def __init__(self, bins: BinMapper, source: PageSource, plan: HistogramPlan) -> None:
        self.plan = plan
        self._rows = source.rows
        self._pool = HistogramPool(plan)
        self._threads = ThreadHistogramSet(plan)
        self._pending_tables: list[PartitionTable] = []
        self._root_plans: list[HistogramBatchPlan] = []  # of `plan_first_root_batch`, until they are searched
        self._root_hessians = np.empty(0)
        self._min_pooled_fraction = 0.0
        self.replace_source(bins, source)

    def replace_source(self, bins: BinMapper, source: PageSource) -> None:
        """Switch to other bins with the same HistogramPlan. No partition may be pending."""
        self.source = source
        self._planner = BatchPlanner(self.plan, self._threads.shared_words, bins.layout, None)
        self._searcher = BatchSearcher(bins, self._pool, self._rows.workers, self._rows.communicator)

    def select_features(self, round_mask: Array | None) -> None:
        """Restrict the histograms to the features in `round_mask`, unless it is None."""
        if round_mask is not None:
            self._planner = BatchPlanner(
                self.plan, self._threads.shared_words, self.source.layout, round_mask
            )

    def apply_splits(self, applied: AppliedSplits) -> list[PartitionTable]:
        """Make `applied` the pending partition, and return its table for each tree."""
        self._pending_tables = build_partition_tables(applied, self.source.layout)
        self._threads.reserve_nodes(int(applied.n_nodes.max()))
        return self._pending_tables

    def pop_pending_partitions(self) -> list[list[PartitionTable]]:
        """Return the pending level, if any, as `PassPlan.partitions`, and clear it."""
        tables = self._pending_tables
        self._pending_tables = []
        return [tables] if tables else []

    def flush_pending_partitions(self) -> None:
        """Partition the rows now, and drop the references to the pages, which may be closed next."""
        if partitions := self.pop_pending_partitions():
            self.run_pass(PassPlan(partitions), self.source)
        self.source.pinned_table = None

    def run_pass(self, plan: PassPlan, source: PageSource) -> None:
        """Execute `plan`, with zeroed histograms if it builds any."""
        if plan.histograms:
            # A root pass leaves sums behind if it is repeated, or if no root is splittable.
            self._threads.discard_unreduced_sums()
            self._threads.unreduced_batch = plan.histograms.batch_plan.batch
        execute_pass(plan, source, self._threads.by_worker)

    def _get_segment_bytes(self) -> Array | None:
        """Return None under MPI, where all ranks must choose the same batches and reduce whole histograms."""
        return self.source.pages.segment_bytes if self._rows.communicator.size == 1 else None

    def _plan_batches(self, trees: Array, row_fraction: float) -> list[HistogramBatchPlan]:
        """Return the batches for slots that belong to the ascending `trees`."""
        rows = self._rows
        size = LevelSize(
            n_slots=len(trees),
            n_trees=int(trees[-1] - trees[0]) + 1,
            row_fraction=row_fraction,
            use_int64=rows.quantizer.use_int64,
            is_in_memory=bool(rows.communicator.allreduce_min(self.source.is_in_memory)),
            n_pages=rows.state.n_pages,
            segment_bytes=self._get_segment_bytes(),
        )
        return list(self._planner.plan_batches(size))

    def plan_first_root_batch(self) -> HistogramStep:
        """Return the step for the first batch of the roots, which can share the gradient update's pass.

        The next `find_best_splits` assumes that the last pass has run it.
        """
        trees = np.arange(self._rows.n_trees)
        self._root_plans = self._plan_batches(trees, len(trees))
        root_ids = np.zeros_like(trees)
        return _plan_histogram_step(self._root_plans[0], trees, root_ids, root_ids + 1, [])

    def _schedule_level(self, frontier: Frontier) -> tuple[Array, float]:
        """Return the schedule of `frontier`, and the `LevelSize.row_fraction` of its slots."""
        nodes = frontier.nodes
        if frontier.depth == 0:
            self._root_hessians = np.maximum(nodes["h"], 1)
            if (segment_bytes := self._get_segment_bytes()) is not None:
                self._min_pooled_fraction = compute_min_pooled_fraction(
                    self.source.layout, segment_bytes, self.source.is_in_memory
                )
        fractions = nodes["h"] / self._root_hessians[nodes["tree"]]
        min_fraction = np.inf if frontier.is_last_level else self._min_pooled_fraction
        is_kept = nodes["is_splittable"] & (fractions >= min_fraction)
        pool = self._pool
        schedule = pool.schedule_children(nodes, is_kept) if frontier.depth else pool.schedule_roots(is_kept)
        return schedule, float(fractions[schedule[:, NODE_INDEX]].sum())

    def find_best_splits(self, frontier: Frontier) -> tuple[Array, Array]:
        """Return each node's best SPLIT and its right categories."""
        nodes = frontier.nodes
        schedule, row_fraction = self._schedule_level(frontier)
        trees = nodes["tree"][schedule[:, NODE_INDEX]]
        node_ids = nodes["id"][schedule[:, NODE_INDEX]]
        best = BestSplits.allocate(frontier.split_params, nodes, self._rows.workers.n_threads)
        # Workers beyond the number of pages never accumulate anything.
        all_threads = self._threads.get_stacked(self._rows.state.n_pages)
        root_plans, self._root_plans = self._root_plans, []
        for batch_index, batch_plan in enumerate(root_plans or self._plan_batches(trees, row_fraction)):
            if batch_index or not root_plans:
                step = _plan_histogram_step(
                    batch_plan, trees, node_ids, frontier.n_nodes, self._pending_tables
                )
                self._pending_tables = []
                self.run_pass(PassPlan(histograms=step), self.source)
            slot_schedule = schedule[batch_plan.slots]
            self._searcher.search_batch(frontier, slot_schedule, batch_plan.batch, all_threads, best)
            self._threads.unreduced_batch = None
        splits, right_categories = reduce_best_splits(best)
        self._searcher.set_thresholds(splits)
        return splits, right_categories
