"""The interface of a tree method: it builds its pages, requests memory, and creates a split finder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.builder import PageBuilder
from ooc_boost.pages.read_plan import PageReader
from ooc_boost.pages.row_offsets import get_max_page_rows
from ooc_boost.params import TrainParams
from ooc_boost.params.tree_limits import estimate_level_count, get_depth_limit, get_max_level_size
from ooc_boost.pipeline.page_file import ShardStats
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import MemoryRequest
from ooc_boost.store.reader import BlockSource
from ooc_boost.trees.frontier import SplitFinder


def get_max_frontier_size(params: TrainParams, trees_per_round: int, row_count: int) -> int:
    """Return the maximum number of nodes that are searched in one level, over all trees of a round."""
    depth_limit = get_depth_limit(params)
    level_size = get_max_level_size(params, None if depth_limit is None else max(depth_limit - 1, 0))
    return trees_per_round * min(level_size, max(row_count, 2))


@dataclass(frozen=True, kw_only=True)
class BuilderConfig:
    """The part of a run's `TrainingSpec` that a tree method depends on, and the run's resources."""

    store: BlockSource
    context: ExecutionContext
    params: TrainParams
    scratch: Path
    output_count: int
    trees_per_round: int
    may_use_int64: bool  # whether a round may quantize gradients to int64 instead of int16
    initial_vocabularies: dict[int, Vocabulary]  # of the model to continue, by feature id
    rebuild: bool = False  # the cached pages are corrupt
    scale: float = 1.0  # if `store` is a sample: rows of the full data per row of `store`

    @property
    def row_count(self) -> int:
        return int(self.store.n_rows * self.scale)

    @property
    def max_page_rows(self) -> int:
        return get_max_page_rows(self.output_count)

    @property
    def max_frontier_size(self) -> int:
        return get_max_frontier_size(self.params, self.trees_per_round, self.row_count)

    @property
    def typical_level_count(self) -> int:
        return estimate_level_count(self.params, self.row_count)

    def create_page_builder(self) -> PageBuilder:
        context = self.context
        return PageBuilder(
            self.store, context.workers, context.budget, context.reporter, self.scale, context.communicator
        )


class TreeBuilder(ABC):
    """One tree method on one store. Call `build`, `estimate_memory` and `create_split_finder` in order."""

    search_bytes_per_feature: ClassVar[int]

    page_row_offsets: Array  # int64[pages + 1]: this rank's rows of the store, by page of row state
    feature_ids: Array  # uint64[features], by feature index
    vocabularies: dict[int, Vocabulary]  # by feature id
    page_reader: PageReader | None = None  # None if passes start from the store's blocks
    passes_per_round: float
    resident_bytes: int  # the part of its memory requests that `build` has allocated already

    @classmethod
    @abstractmethod
    def build(cls, config: BuilderConfig) -> Self:
        """Make the passes over the store that precede the first round, or open their cached result."""

    @abstractmethod
    def estimate_memory(self, thread_count: int) -> list[MemoryRequest]:
        """Return the memory requests for growing trees on `thread_count` threads."""

    @abstractmethod
    def create_split_finder(self, rows: TrainingRows, grants: Mapping[str, int]) -> SplitFinder:
        """Return the split finder over `rows`. `grants` has the bytes for each request, by name."""

    @property
    def feature_table_bytes(self) -> int:
        """The size of the per-feature tables, which are planned under the name "bins"."""
        return self.resident_bytes + self.search_bytes_per_feature * len(self.feature_ids)

    @property
    def shard_times(self) -> list[ShardStats]:
        """The I/O counters of each shard, which are updated in place."""
        return self.page_reader.times if self.page_reader else []

    @property
    def pass_count(self) -> int:
        """The passes made since `build`."""
        return self.page_reader.loader.n_passes if self.page_reader and self.page_reader.loader else 0

    def close(self) -> None:
        if self.page_reader is not None:
            self.page_reader.close()
