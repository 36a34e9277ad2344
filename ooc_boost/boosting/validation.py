"""The margins of a validation set, to which each round's trees are added."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from ooc_boost.boosting.memory_plan import MemoryPlan
from ooc_boost.boosting.validation_pages import TARGET_INDICES, ValidationPages, decode_features
from ooc_boost.data.batch import MarginBatch
from ooc_boost.gradients.row_state import PageState, RowState
from ooc_boost.gradients.updater import to_margin_batch
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Predictor
from ooc_boost.pipeline.page_file import Page
from ooc_boost.pipeline.page_loader import PageLoader
from ooc_boost.pipeline.shared_passes import SharedPages
from ooc_boost.runtime.scan import BatchCallback, Scan
from ooc_boost.runtime.thread_pool import ThreadPool


class ValidationSet:
    """Validation pages with their row state."""

    def __init__(
        self,
        pages: ValidationPages,
        loader: PageLoader | SharedPages,
        state: RowState,
        thread_pool: ThreadPool,
    ) -> None:
        self.name = pages.name
        self._pages = pages
        self._loader = loader
        self.state = state
        self._thread_pool = thread_pool

    def add_trees(self, predictor: Predictor) -> None:
        """Add the predictions of `predictor` to the margins."""

        def update_page(thread_index: int, page_index: int, page: Page) -> None:
            page_state = self.state.load_page_state(thread_index, page_index, ["margin"])
            margins = page_state["margin"]
            predictor.add_margins(decode_features(page, margins.shape[1]), margins)
            self.state.store_page_state(page_index, page_state, ["margin"])

        self._loader.for_each_page(update_page)

    def create_scan(self) -> Scan:
        """Return a scan of the margins and targets, in batches that never divide a query group."""
        field_names = list(self._pages.row_fields)

        def for_each_batch(callback: BatchCallback) -> None:
            def visit_page(thread_index: int, page_index: int) -> None:
                page_state = self.state.load_page_state(thread_index, page_index, field_names)
                if self._pages.has_groups:
                    callback(thread_index, _gather_query_groups(self.state, page_index, page_state))
                else:
                    callback(thread_index, to_margin_batch(page_state, slice(None)))

            self._thread_pool.parallel_for(visit_page, self.state.n_pages)

        return Scan(for_each_batch, self._thread_pool.n_threads, self._pages.communicator)


@contextmanager
def open_validation_set(
    pages: ValidationPages, plan: MemoryPlan, scratch: Path, base_margins: Array
) -> Iterator[ValidationSet]:
    """Allocate the row state of `pages`. Margins start at the rows' offsets, or else at `base_margins`."""
    state = RowState(
        pages.row_fields,
        pages.page_row_offsets,
        plan.get_optional_bytes(pages.row_state_use),
        plan.thread_pool.n_threads,
        scratch,
    )

    def load_targets(thread_index: int, page_index: int, page: Page) -> None:
        page_state = state.load_page_state(thread_index, page_index, [])
        if "offset" in pages.target_names:
            page_state["margin"][:] = page.get_segment(TARGET_INDICES["offset"]).view(np.float32)
        else:
            page_state["margin"][:] = base_margins[:, None]
        for name in page_state.keys() & TARGET_INDICES.keys():
            page_state[name][:] = page.get_segment(TARGET_INDICES[name]).view(page_state[name].dtype)
        state.store_page_state(page_index, page_state, list(page_state))

    with closing(state):
        loader = pages.shared_pages or pages.reader.open(plan.grants, plan.thread_pool)
        loader.for_each_page(load_targets, list(TARGET_INDICES.values()))
        yield ValidationSet(pages, loader, state, plan.thread_pool)


def _gather_query_groups(state: RowState, page_index: int, page_state: PageState) -> MarginBatch:
    """Return the query groups that start in a page, including their rows in later pages."""
    keys = page_state["group"]
    skipped_count = _count_leading(keys, state.read_field(page_index - 1, "group")[-1]) if page_index else 0
    parts = [{name: field[..., skipped_count:] for name, field in page_state.items()}]
    if skipped_count < len(keys):
        for next_index in range(page_index + 1, state.n_pages):
            next_keys = state.read_field(next_index, "group")
            row_count = _count_leading(next_keys, keys[-1])
            parts.append({name: state.read_field(next_index, name)[..., :row_count] for name in page_state})
            if row_count < len(next_keys):
                break
    joined = {name: np.concatenate([part[name] for part in parts], axis=-1) for name in page_state}
    groups = joined["group"]
    joined["is_group_start"] = np.append(True, groups[1:] != groups[:-1])[: len(groups)]
    return to_margin_batch(joined, slice(None))


def _count_leading(keys: Array, key: int) -> int:
    """Return how many of the first `keys` equal `key`."""
    return int(np.append(keys != key, True).argmax())
