"""A sample that serves `resample_interval` rounds, and the background pass that renews it.

With an interval of N, each round refreshes one page in N: while the round's trees grow on the sample,
background threads add the earlier trees to the margins of those pages' rows, and draw from them again. The
new rows enter the sample when the round ends. So the sample depends on the parameters, and never on timing.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ooc_boost.binning.bin_mapper import BinMapper
from ooc_boost.gradients.row_state import PageState
from ooc_boost.gradients.sample_weights import WeightSampler
from ooc_boost.gradients.updater import SAMPLE_WEIGHT, TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.model.tree import Tree
from ooc_boost.pages.read_plan import PageReader
from ooc_boost.pipeline.page_file import Page
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.trees.hist.binned_tree import BinnedTree
from ooc_boost.trees.hist.row_sample import RowSample

_GOLDEN_RATIO_32 = 0x9E3779B9  # 2^32 / the golden ratio


@dataclass(frozen=True)
class RefreshSchedule:
    """The rounds in which each of this rank's pages is drawn from."""

    interval: int
    rounds: range  # of the whole run, without those of an initial model. All pages are drawn in the first.
    pages: range  # their indices among the pages of all ranks

    @cached_property
    def _phases(self) -> Array:
        """For each page, the remainder modulo `interval` of the rounds that refresh it.

        Every `interval` consecutive pages are rotated by a low-discrepancy offset. Otherwise a round's pages
        could all be on one shard, or all be pinned.
        """
        run_indices, offsets = np.divmod(np.arange(self.pages.start, self.pages.stop), self.interval)
        rotations = (run_indices * _GOLDEN_RATIO_32 % 2**32 * self.interval) >> 32
        return np.asarray((offsets + rotations) % self.interval)

    def is_refreshing(self, round_index: int) -> bool:
        """Return False for the first round, which draws all pages, and the last, whose draws have no use."""
        return self.rounds.start < round_index < self.rounds.stop - 1

    def get_pages(self, round_index: int) -> list[int]:
        """Return the local pages that the round refreshes."""
        is_refreshed = (self._phases == round_index % self.interval) & self.is_refreshing(round_index)
        return list(np.flatnonzero(is_refreshed).tolist())

    def get_draw_round(self, page_index: int, round_index: int) -> int:
        """Return the round in which the rows that a page contributes to `round_index` were drawn."""
        age = (round_index - 1 - int(self._phases[page_index])) % self.interval + 1
        return max(self.rounds.start, round_index - age)


def get_oldest_draw_round(interval: int, first_round: int, round_index: int) -> int:
    """Return the round count that the margins of all rows must have when a run starts at `round_index`."""
    return max(first_round, round_index - interval)


class Resampler:
    """Maintains `sample` from the pages of `reader` and their `rows`. Only this class updates those rows."""

    def __init__(
        self,
        rows: TrainingRows,
        sample: RowSample,
        bins: BinMapper,
        reader: PageReader,
        grants: Mapping[str, int],
        sampler: WeightSampler,
        schedule: RefreshSchedule,
    ) -> None:
        self._rows = rows
        self._sample = sample
        self._bins = bins
        self._sampler = sampler
        self._schedule = schedule
        self._shard_stats = reader.times
        self._trees_by_round: dict[int, list[BinnedTree]] = {}
        self._margin_rounds: list[int] = []  # for each page, the rounds that its rows' margins include
        self._draw_rounds = [0] * len(schedule.pages)  # for each page, the round of its last draw
        self._refresh: Future[None] | None = None
        self._initial_waits: list[float] = []
        self._is_closed = False
        self.scored_folds: Array | None = None  # bool[256]: folds whose rows are all kept in the sample
        with ExitStack() as stack:
            self._loader = reader.open(grants, stack.enter_context(ThreadPool(rows.workers.n_threads)))
            self._executor = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="ooc-resample"))
            self._stack = stack.pop_all()

    @property
    def tree_bytes(self) -> int:
        """The size of the recent trees, which some pages' margins do not include yet."""
        return sum(tree.n_bytes for trees in self._trees_by_round.values() for tree in trees)

    def record_trees(self, round_index: int, trees: Sequence[Tree]) -> None:
        """Keep the trees of a round until every page's margins include them."""
        self._trees_by_round[round_index] = [BinnedTree.from_tree(tree, self._bins) for tree in trees]
        self._trees_by_round.pop(round_index - self._schedule.interval - 1, None)

    def draw_all_pages(self, round_index: int) -> None:
        """Draw the sample that an uninterrupted run has at `round_index`.

        The rows' margins must be at `get_oldest_draw_round`, and the later trees must have been recorded.
        """
        schedule = self._schedule
        oldest_round = get_oldest_draw_round(schedule.interval, schedule.rounds.start, round_index)
        pages = range(len(schedule.pages))
        self._margin_rounds = [oldest_round] * len(pages)

        def draw_page(worker: int, page_index: int, page: Page) -> None:
            self._refresh_page(schedule.get_draw_round(page_index, round_index), worker, page_index, page)

        next_pages = schedule.get_pages(max(round_index, schedule.rounds.start + 1))
        self._loader.for_each_page(draw_page, pages=pages, next_pages=next_pages)
        self._commit_sample(round_index)

    def start_refresh(self, round_index: int) -> None:
        """Start drawing from the round's pages in the background."""
        if self._schedule.is_refreshing(round_index):
            self._initial_waits = [stats.ring_empty for stats in self._shard_stats]
            self._refresh = self._executor.submit(
                self._loader.for_each_page,
                partial(self._refresh_page, round_index),
                pages=self._schedule.get_pages(round_index),
                next_pages=self._schedule.get_pages(round_index + 1),
            )

    def refresh_with_full_pass(self, round_index: int) -> None:
        """Draw from the round's pages, in a pass that adds its recorded trees to the margins of all rows."""
        refreshed_pages = set(self._schedule.get_pages(round_index))

        def process_page(worker: int, page_index: int, page: Page) -> None:
            if page_index in refreshed_pages:
                self._refresh_page(round_index, worker, page_index, page)
            self._update_margins(round_index + 1, worker, page_index, page, ["margin"])

        self._loader.for_each_page(process_page)

    def finish_refresh(self, round_index: int) -> None:
        """Put the round's draws into the sample, whose other margins must include its recorded trees."""
        if self._refresh is not None:
            start_time = time.perf_counter()
            self._refresh.result()
            self._refresh = None
            self._discount_hidden_waits(time.perf_counter() - start_time)
        self._commit_sample(round_index + 1)

    def _discount_hidden_waits(self, waited_seconds: float) -> None:
        """Keep in `ring_empty` only the background threads' waits that delayed the training threads."""
        pairs = list(zip(self._shard_stats, self._initial_waits, strict=True))
        total_seconds = sum(stats.ring_empty - initial for stats, initial in pairs)
        delay_seconds = waited_seconds * self._rows.workers.n_threads
        for stats, initial in pairs if total_seconds > delay_seconds else ():
            stats.ring_empty = initial + (stats.ring_empty - initial) * delay_seconds / total_seconds

    def _add_trees(self, rounds: range, page: Page, margins: Array) -> None:
        for round_index in rounds:
            for tree, margin in zip(self._trees_by_round[round_index], margins, strict=True):
                if self._is_closed:
                    raise CancelledError
                tree.add_margins(page, margin)

    def _update_margins(
        self, round_count: int, worker: int, page_index: int, page: Page, reads: Sequence[str]
    ) -> PageState:
        """Bring the margins of a page's rows to `round_count` rounds, and return their state."""
        state = self._rows.state.load_page_state(worker, page_index, reads)
        if rounds := range(self._margin_rounds[page_index], round_count):
            self._add_trees(rounds, page, state["margin"])
            self._rows.state.store_page_state(page_index, state, ["margin"])
            self._margin_rounds[page_index] = round_count
        return state

    def _refresh_page(self, round_index: int, worker: int, page_index: int, page: Page) -> None:
        rows = self._rows
        state = self._update_margins(round_index, worker, page_index, page, rows.input_fields)
        weights = np.stack(
            [
                self._draw_weights(round_index, worker, page_index, state, index)
                for index in range(len(rows.model_specs))
            ]
        )
        is_sampled = weights.any(axis=0)
        if self.scored_folds is not None:
            is_sampled |= self.scored_folds.take(state["fold"])
        if not is_sampled.any():  # Objectives need a row. It has no weight.
            is_sampled[0] = True

        def fill_state(sample_state: PageState, row_indices: Array) -> list[str]:
            fields = {name: state[name] for name in rows.input_fields} | {SAMPLE_WEIGHT: weights}
            for name, field in fields.items():
                field.take(row_indices, axis=-1, out=sample_state[name], mode="clip")
            sample_state["node"][:] = 0
            return [*fields, "node"]

        self._sample.stage_page(rows.workers.n_threads + worker, page_index, page, is_sampled, fill_state)
        self._draw_rounds[page_index] = round_index

    def _draw_weights(
        self, round_index: int, worker: int, page_index: int, state: PageState, model_index: int
    ) -> Array:
        rows = self._rows
        grad, hess = rows.updater.compute_gradients(worker, state, model_index, in_state=False)
        first_row = rows.first_rows[page_index]
        weights = self._sampler.draw_weights(round_index, first_row, grad, hess, state.get("is_group_start"))
        if "fold" in state:
            weights *= rows.model_specs[model_index].get_training_mask(state)
        return weights

    def _commit_sample(self, round_count: int) -> None:
        """Make the staged pages part of the sample, with margins of `round_count` rounds."""
        sample = self._sample

        def update_page(worker: int, page_index: int, page: Page) -> None:
            state = sample.load_page_state(worker, page_index, ["margin"])
            self._add_trees(range(self._draw_rounds[page_index], round_count), page, state["margin"])
            sample.store_page_state(page_index, state, ["margin"])

        sample.for_each_page(update_page, pages=sample.commit())

    def close(self) -> None:
        """Stop the background threads."""
        self._is_closed = True
        self._stack.close()
        self._sample.close()
