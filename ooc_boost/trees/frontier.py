"""The interface between the grower and the split finders."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ooc_boost.kernels.jit import Array
from ooc_boost.trees.constraints import FeatureSelector
from ooc_boost.trees.split_gain import SplitParams


@dataclass(frozen=True)
class Frontier:
    """The nodes at one depth of all trees of a round, ordered by tree. Siblings are adjacent.

    A node's index is its offset in `nodes`. Its id identifies it within its tree.
    """

    nodes: Array  # NODE[nodes]
    n_nodes: Array  # int64[trees]: the size of each tree so far
    depth: int
    is_last_level: bool
    split_params: SplitParams
    selector: FeatureSelector


@dataclass(frozen=True)
class AppliedSplits:
    """The splits that the grower accepted in one level."""

    nodes: Array  # NODE[splits]: the parents
    splits: Array  # SPLIT[splits]
    right_categories: Array  # int32[splits, max_right_categories]
    left_ids: Array  # int32[splits]: always odd. The right child's id is the next integer
    n_nodes: Array  # int64[trees], including the new children

    def select_splits(self, selection: Array) -> AppliedSplits:
        """Return the splits that a mask or an index array selects."""
        return AppliedSplits(
            self.nodes[selection],
            self.splits[selection],
            self.right_categories[selection],
            self.left_ids[selection],
            self.n_nodes,
        )


class SplitFinder(ABC):
    """A tree method's search. It maintains the rows' "node" field, and may defer updates to its next pass."""

    feature_ids: Array  # uint64, by feature index
    prunes_after_growth = False  # whether gamma removes splits bottom-up instead of stopping growth

    @abstractmethod
    def start_round(self, round_index: int, selector: FeatureSelector) -> None:
        """Move all rows to their leaves in the last round's trees, and update their gradients."""

    @abstractmethod
    def find_best_splits(self, frontier: Frontier) -> tuple[Array, Array]:
        """Return SPLIT[nodes], with thresholds, and the splits' int32[nodes, max_right_categories]."""

    @abstractmethod
    def apply_splits(self, applied: AppliedSplits) -> None:
        """Partition the rows among the new children, now or in the next pass."""

    def flush_pending_partitions(self) -> None:  # noqa: B027
        """Apply any deferred partitions, so that the "node" field can be read."""

    def close(self) -> None:  # noqa: B027
        """Release files and threads."""
