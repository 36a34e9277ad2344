"""The `exact` method: pages of globally sorted columns, and a record for each row in memory."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from ooc_boost.errors import InputError, MemoryLimitError
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.cache import PageSet
from ooc_boost.pages.read_plan import PageReader
from ooc_boost.pages.row_offsets import compute_page_row_offsets
from ooc_boost.pages.sorted_columns import SortedColumnPages, open_sorted_column_pages
from ooc_boost.pipeline.prefix_sum_channel import PrefixSumChannel
from ooc_boost.runtime.memory import MIB, MemoryRequest, format_size
from ooc_boost.trees.builder import BuilderConfig, TreeBuilder
from ooc_boost.trees.exact.records import GATHERED_WORDS, INT16_RECORD_WORDS, INT64_RECORD_WORDS
from ooc_boost.trees.exact.split_finder import ExactFinder
from ooc_boost.trees.frontier import SplitFinder

MAX_ROWS = (1 << 32) - 1
_BYTES_PER_NODE = 200  # a thread's cursor, gradient sums and carries
_MIN_NODES_PER_PASS = 8
_TYPICAL_OTHER_BYTES = 64 * MIB  # rings, scans and row state, to suggest a limit before they are planned


def _get_record_size(config: BuilderConfig) -> int:
    return 4 * (INT64_RECORD_WORDS if config.may_use_int64 else INT16_RECORD_WORDS)


def _validate_row_count(config: BuilderConfig) -> None:
    """Raise if the rows exceed the index type, or if their records exceed the memory limit."""
    if config.row_count > MAX_ROWS:
        raise InputError(
            f"exact takes at most {MAX_ROWS:,} rows, and the data has {config.row_count:,}. "
            "Use --tree-method hist or approx."
        )
    budget = config.context.budget
    record_size = _get_record_size(config)
    total_bytes = config.row_count * record_size
    if total_bytes > budget.free_bytes:
        raise MemoryLimitError(
            f"exact keeps {record_size} bytes for each row, {format_size(total_bytes)} in all, and a limit "
            f"of {format_size(budget.limit)} leaves {format_size(max(budget.free_bytes, 0))}. Give it "
            "about --memory "
            f"{(budget.reserved_bytes + total_bytes * 8 // 7 + _TYPICAL_OTHER_BYTES) // MIB}MiB, "
            "or use hist or approx, which keep nothing for each row."
        )


class ExactBuilder(TreeBuilder):
    search_bytes_per_feature = 28
    page_reader: PageReader

    @classmethod
    def build(cls, config: BuilderConfig) -> Self:
        """Merge the sorted columns of all blocks, unless the store has those pages."""
        _validate_row_count(config)  # before the merge, which may take long
        pages = open_sorted_column_pages(
            config.create_page_builder(),
            config.params.max_categories,
            config.initial_vocabularies,
            config.scratch,
            rebuild=config.rebuild,
        )
        return cls(
            config, pages, compute_page_row_offsets(config.store, 0, 0, config.max_page_rows, config.scale)
        )

    def __init__(self, config: BuilderConfig, pages: PageSet, page_row_offsets: Array) -> None:
        self._config = config
        self._columns = SortedColumnPages.from_metadata(pages.metadata)
        self.page_reader = PageReader(
            "", pages, range(pages.files.n_pages), config.context, config.store.manifest.shards
        )
        self.page_row_offsets = page_row_offsets
        self.feature_ids = self._columns.ids
        self.vocabularies = self._columns.vocabularies
        self.resident_bytes = self._columns.memory
        self.passes_per_round = 2 * config.typical_level_count  # to search, and at most one to partition

    def _estimate_scan_bytes(self, thread_count: int) -> tuple[int, int]:
        """Return the fixed bytes of a pass, and the bytes for each node that it searches."""
        columns = self._columns
        first_columns, last_columns = columns.get_page_columns()
        column_count = int((last_columns - first_columns).max(initial=0))
        bin_count = int(columns.n_bins.max(initial=0))
        entry_count = int(np.diff(columns.page_starts).max(initial=0))
        fixed_bytes = 4 * GATHERED_WORDS * entry_count + 64 * column_count
        node_bytes = _BYTES_PER_NODE + 2 * column_count + 32 * bin_count
        return thread_count * fixed_bytes, thread_count * node_bytes

    def estimate_memory(self, thread_count: int) -> list[MemoryRequest]:
        config = self._config
        record_bytes = config.row_count * _get_record_size(config)
        fixed_bytes, node_bytes = self._estimate_scan_bytes(thread_count)
        min_scan_bytes = fixed_bytes + node_bytes * min(_MIN_NODES_PER_PASS, config.max_frontier_size)
        preferred_scan_bytes = fixed_bytes + node_bytes * config.max_frontier_size
        return [
            MemoryRequest("bins", self.feature_table_bytes),
            MemoryRequest(
                "row records",
                record_bytes,
                record_bytes * config.trees_per_round,
                priority=1,
                max_fraction=0.6,
            ),
            MemoryRequest("scans", min_scan_bytes, preferred_scan_bytes, max_fraction=0.3),
            *self.page_reader.estimate_memory(thread_count, config.scale),
        ]

    def create_split_finder(self, rows: TrainingRows, grants: Mapping[str, int]) -> SplitFinder:
        channel = PrefixSumChannel(rows.workers)
        loader = self.page_reader.open(grants, channel)
        fixed_bytes, node_bytes = self._estimate_scan_bytes(rows.workers.n_threads)
        max_nodes = (grants["scans"] - fixed_bytes) // node_bytes
        return ExactFinder(rows, self._columns, loader, channel, grants["row records"], max_nodes)
