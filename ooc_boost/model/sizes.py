"""The memory size of trees, computed from their counts so that it is known before they are loaded."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.tree import Tree
from ooc_boost.runtime.memory import Budget

# Called with a byte count before it is allocated, and the trees counted so far. May raise MemoryLimitError.
type MemoryCheck = Callable[[int, TreeCounts], None]

_BYTES_PER_NODE = 34
_BYTES_PER_TREE = 1300  # the Python objects of its arrays
_BYTES_PER_CATEGORICAL_SPLIT = 220  # an array object and a dict entry
_BYTES_PER_CATEGORY_CODE = 4
_BYTES_PER_CATEGORY_NAME = 40  # its offset and its slots in a hash table
_BYTES_PER_SCORE = 32


@dataclass
class TreeCounts:
    """The totals over some trees that determine their memory size."""

    trees: int = 0
    nodes: int = 0
    categorical_splits: int = 0
    category_codes: int = 0

    @classmethod
    def from_trees(cls, trees: Iterable[Tree]) -> TreeCounts:
        counts = cls()
        for tree in trees:
            counts.add_tree(len(tree.left), len(tree.categories), sum(map(len, tree.categories.values())))
        return counts

    def add_tree(self, node_count: int, categorical_split_count: int, code_count: int) -> None:
        self.trees += 1
        self.nodes += node_count
        self.categorical_splits += categorical_split_count
        self.category_codes += code_count

    @property
    def resident_bytes(self) -> int:
        """The size of these trees as `Tree` objects."""
        return (
            self.trees * _BYTES_PER_TREE
            + self.nodes * _BYTES_PER_NODE
            + self.categorical_splits * _BYTES_PER_CATEGORICAL_SPLIT
            + self.category_codes * _BYTES_PER_CATEGORY_CODE
        )


def get_tree_bytes(trees: Iterable[Tree]) -> int:
    """Return the resident size of `trees`."""
    return TreeCounts.from_trees(trees).resident_bytes


def get_metadata_bytes(ensemble: Ensemble) -> int:
    """Return the resident size of the category names and learning curves of `ensemble`."""
    names = [vocabulary.names for vocabulary in ensemble.vocabularies.values()]
    name_bytes = sum(strings.data.nbytes + _BYTES_PER_CATEGORY_NAME * len(strings) for strings in names)
    return name_bytes + _BYTES_PER_SCORE * sum(map(len, ensemble.history.values()))


def require_model_memory(budget: Budget, size: int, purpose: str, resident_bytes: int = 0) -> Budget:
    """Return a budget in which `size` bytes are free, of which `resident_bytes` are already allocated.

    Training may use the unused part of the process reserve for trees, so a loaded model may use it too.
    """
    if size > budget.free_bytes:
        budget = budget.with_measured_usage(resident_bytes)
    if size > budget.free_bytes:
        budget.require(size, purpose)
    return budget


def reserve_model_memory(budget: Budget, size: int) -> Budget:
    """Return `budget` less the part of `size` resident bytes that the process reserve does not cover."""
    return (
        budget.subtract(max(0, size - budget.with_measured_usage(size).unused_reserve_bytes))
        if size
        else budget
    )


def batch_trees(trees: Iterable[Tree], max_bytes: int) -> Iterator[list[Tree]]:
    """Yield consecutive trees in lists that end with the tree that reaches `max_bytes`."""
    batch: list[Tree] = []
    batch_bytes = 0
    for tree in trees:
        batch.append(tree)
        batch_bytes += get_tree_bytes([tree])
        if batch_bytes >= max_bytes:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch
