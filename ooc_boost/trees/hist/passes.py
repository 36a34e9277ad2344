"""A pass over binned pages: the source that it reads, the plan of what it does, and its execution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np

from ooc_boost.binning.bundling import BinLayout
from ooc_boost.gradients.row_state import PageState
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.pipeline.page_file import Page
from ooc_boost.pipeline.page_loader import PageCallback
from ooc_boost.trees.hist.accumulation import TreeTask
from ooc_boost.trees.hist.batch_planner import HistogramBatchPlan
from ooc_boost.trees.hist.histogram_batch import ThreadHistograms
from ooc_boost.trees.hist.partitioning import PartitionTable, get_split_groups, partition_page
from ooc_boost.trees.hist.pinned_pages import NO_PAGE_TABLE, PinnedPageTable, add_pages


class BinnedPages(Protocol):
    """The part of PageLoader that a pass uses."""

    is_streaming: bool  # whether every pass reads some pages from disk

    @property
    def segment_bytes(self) -> Array:
        """The size of each feature group, summed over the pages."""

    @property
    def resident_pages(self) -> Sequence[Page] | None:
        """All pages, once they are pinned."""

    def count_pass(self, groups: Sequence[int] | None, seconds: float, /) -> None:
        """Record a pass that accessed the pinned pages directly."""

    def for_each_page(self, callback: PageCallback, groups: Sequence[int] | None = None, /) -> None:
        """Call `callback` on every page, with at least these feature groups loaded; None for all."""


class PageStates(Protocol):
    """The part of RowState that a pass uses."""

    spilled_bytes: int

    def load_page_state(self, worker: int, page: int, reads: Sequence[str], /) -> PageState: ...

    def store_page_state(self, page: int, state: PageState, writes: Sequence[str], /) -> None: ...


@dataclass
class PageSource:
    """Binned pages with the state of their rows: either all training rows, or a sample of them."""

    rows: TrainingRows
    layout: BinLayout
    pages: BinnedPages
    states: PageStates
    skip_zeros: bool  # whether enough rows have zero gradients that filtering them saves time
    sample_gradient_field: str | None = None  # where a sample keeps its quantized gradients
    pinned_table: PinnedPageTable | None = None  # cached by `get_pinned_table`

    @classmethod
    def from_training_rows(cls, rows: TrainingRows, layout: BinLayout, pages: BinnedPages) -> PageSource:
        """Return the source of all training rows."""
        return cls(rows, layout, pages, rows.state, rows.has_excluded_rows)

    @property
    def is_in_memory(self) -> bool:
        """Whether a pass needs no disk access."""
        return not self.pages.is_streaming and not self.states.spilled_bytes

    @property
    def quantized_field(self) -> str | None:
        """The field that holds the gradients as integers, or None if each pass must quantize them."""
        return self.sample_gradient_field or self.rows.quantized_field

    def get_pinned_table(self) -> PinnedPageTable | None:
        """Return the table of all pages, or None unless they and their quantized gradients are in memory."""
        pages = self.pages.resident_pages
        field = self.quantized_field
        if not pages or field is None or self.states.spilled_bytes:
            return None
        if self.pinned_table is None or self.pinned_table.pages is not pages:
            states = [self.states.load_page_state(0, page_index, []) for page_index in range(len(pages))]
            self.pinned_table = PinnedPageTable(
                pages, [state["node"] for state in states], [state[field] for state in states]
            )
        return self.pinned_table


@dataclass(frozen=True)
class HistogramStep:
    """The accumulation of one batch. Each task's partitioning is fused with it, chunk by chunk."""

    batch_plan: HistogramBatchPlan
    tasks: Sequence[TreeTask]


@dataclass(frozen=True)
class PassPlan:
    """The steps that a pass performs on each page, in the order of these fields."""

    partitions: Sequence[Sequence[PartitionTable]] = ()  # by level, and then by tree
    updates_gradients: bool = False
    copy_sample: Callable[[int, int, Page, PageState], None] | None = None  # gets the worker and page index
    histograms: HistogramStep | None = None

    @property
    def tasks(self) -> Sequence[TreeTask]:
        return self.histograms.tasks if self.histograms else ()

    @property
    def has_only_histograms(self) -> bool:
        return not (self.partitions or self.updates_gradients or self.copy_sample)

    def get_groups(self, n_groups: int) -> list[int] | None:
        """Return the feature groups that the pass reads, or None for all `n_groups`."""
        groups = self.histograms.batch_plan.group_indices if self.histograms else []
        if self.copy_sample or len(groups) == n_groups:
            return None
        tables = chain(*self.partitions, (table for _, table, _ in self.tasks))
        groups = sorted(get_split_groups(tables).union(groups))
        return None if len(groups) == n_groups else groups

    def get_read_fields(self, source: PageSource) -> list[str]:
        """Return the fields of the row state that the pass loads."""
        if self.updates_gradients:
            return source.rows.input_fields
        gradient_field = source.sample_gradient_field or source.rows.gradient_field
        return ["node", gradient_field] if self.histograms else ["node"]

    def get_written_fields(self, rows: TrainingRows) -> list[str]:
        """Return the fields of the row state that the pass stores."""
        if self.updates_gradients:
            # After a sampling pass, only the sample's copy of the gradients is read.
            return rows.updated_fields if self.copy_sample else [*rows.updated_fields, rows.gradient_field]
        moves_rows = self.partitions or any(len(table.entries) for _, table, _ in self.tasks)
        return ["node"] if moves_rows else []


def execute_pass(plan: PassPlan, source: PageSource, threads: Sequence[ThreadHistograms]) -> None:
    """Perform `plan` on every page of `source`. Histogram sums stay in `threads` until they are reduced."""
    rows = source.rows
    groups = plan.get_groups(source.layout.n_feature_groups)
    step = plan.histograms
    if step and plan.has_only_histograms and (pinned_table := source.get_pinned_table()):
        seconds = sum(
            pinned_table.add_all_pages(rows.workers, task, source.skip_zeros, step.batch_plan.batch, threads)
            for task in step.tasks
        )
        source.pages.count_pass(groups, seconds)
        return

    read_fields = plan.get_read_fields(source)
    written_fields = plan.get_written_fields(rows)
    quantized_field = source.quantized_field

    def process_page(worker: int, page_index: int, page: Page) -> None:
        state = source.states.load_page_state(worker, page_index, read_fields)
        thread = threads[worker]
        for tables in plan.partitions:
            for table, nodes in zip(tables, state["node"], strict=True):
                partition_page(page, source.layout.width, table, nodes, thread.partition_entries)
        if plan.updates_gradients:
            rows.update_gradients(worker, page_index, state)
        if plan.copy_sample:
            plan.copy_sample(worker, page_index, page, state)
        if step:
            for task in step.tasks:
                tree = task[0]
                if quantized_field:
                    gradients = state[quantized_field][tree]
                else:
                    gradients = rows.get_quantized_gradients(worker, page_index, state, tree)
                gradient_bytes = gradients.ravel().view(np.uint8)
                batch = step.batch_plan.batch
                add_pages(
                    NO_PAGE_TABLE,
                    page,
                    state["node"][tree],
                    gradient_bytes,
                    task,
                    source.skip_zeros,
                    batch,
                    thread,
                )
        source.states.store_page_state(page_index, state, written_fields)

    source.pages.for_each_page(process_page, groups)
