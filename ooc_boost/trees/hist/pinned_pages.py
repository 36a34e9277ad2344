"""Passes over pages that are in memory with their row state, with many pages in each kernel call."""

import time
from collections.abc import Sequence

import numpy as np

from ooc_boost.kernels.intrinsics import atomic_add, make_view_at
from ooc_boost.kernels.jit import Array, kernel, uint64
from ooc_boost.pipeline.page_file import Page
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.trees.hist.accumulation import TreeTask, add_page
from ooc_boost.trees.hist.histogram_batch import HistogramBatch, ThreadHistograms

# The columns of the page table: four addresses, and two sizes.
_BUFFER, _SPANS, _NODES, _GRADIENTS, _N_BYTES, _N_ROWS = range(6)
_PAGES_PER_CALL = 32  # Ctrl-C is handled only between kernel calls.
NO_PAGE_TABLE = np.empty((0, 6), np.int64), np.empty(0, np.int64)


@kernel
def add_pages(
    page_table: tuple[Array, Array],
    page: Page,
    nodes: Array,
    gradients: Array,
    task: TreeTask,
    skip_zeros: bool,
    batch: HistogramBatch,
    thread: ThreadHistograms,
) -> None:
    """Call `add_page` on the given page if `page_table` is NO_PAGE_TABLE, and else on the table's pages.

    Up to _PAGES_PER_CALL are then claimed by incrementing its shared counter, and the given arrays only
    provide the types of those at the table's addresses.
    """
    table, next_page = page_table
    tree = task[0]
    for _ in range(_PAGES_PER_CALL if len(table) else 1):
        if len(table):
            page_index = atomic_add(next_page, uint64(0), 1)
            if page_index >= len(table):
                return
            entry = table[page_index]
            n_rows = entry[_N_ROWS]
            page = Page(
                make_view_at(page.buffer, entry[_BUFFER], entry[_N_BYTES]),
                make_view_at(page.spans, entry[_SPANS], len(page.spans)),
            )
            nodes = make_view_at(nodes, entry[_NODES] + tree * n_rows * nodes.itemsize, n_rows)
            gradient_bytes = n_rows * (16 if batch.use_int64 else 4)
            gradients = make_view_at(gradients, entry[_GRADIENTS] + tree * gradient_bytes, gradient_bytes)
        add_page(page, task, nodes, gradients, skip_zeros, batch, thread)


class PinnedPageTable:
    """The addresses of all pages and their row state, so that a kernel can iterate without the GIL."""

    def __init__(self, pages: Sequence[Page], nodes: Sequence[Array], gradients: Sequence[Array]) -> None:
        """Each page has C-contiguous `nodes` [trees, rows] and quantized `gradients` [trees, rows, 2]."""
        self.pages = pages
        self._referenced_arrays = nodes, gradients  # keeps the addresses valid
        self._prototypes = pages[0], nodes[0][0], pages[0].buffer
        entries = []
        for page, page_nodes, page_gradients in zip(pages, nodes, gradients, strict=True):
            addresses = [array.ctypes.data for array in (*page, page_nodes, page_gradients)]
            entries.append([*addresses, len(page.buffer), page_nodes.shape[1]])
        self._table = np.array(entries)

    def add_all_pages(
        self,
        workers: ThreadPool,
        task: TreeTask,
        skip_zeros: bool,
        batch: HistogramBatch,
        threads: Sequence[ThreadHistograms],
    ) -> float:
        """Run `add_page` on every page. Return the elapsed seconds, summed over the workers."""
        n_pages = len(self._table)
        next_page = np.zeros(1, np.int64)
        durations: list[float] = []

        def add_next_pages(worker: int, _: int) -> None:
            start_time = time.perf_counter()
            add_pages((self._table, next_page), *self._prototypes, task, skip_zeros, batch, threads[worker])
            durations.append(time.perf_counter() - start_time)

        workers.parallel_for(add_next_pages, min(n_pages, n_pages // _PAGES_PER_CALL + workers.n_threads))
        return sum(durations)
