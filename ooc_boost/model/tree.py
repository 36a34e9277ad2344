"""One finished tree, as flat arrays indexed by node. Node 0 is the root; children follow their parents."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ooc_boost.kernels.jit import Array


@dataclass(frozen=True)
class Tree:
    output: int  # the class whose margin this tree adds to
    left: Array  # int32; -1 at leaves. The right child is left + 1
    feature_id: Array  # uint64; 0 at leaves
    threshold: Array  # float64; a canonical value below it goes left. May be infinite
    default_left: Array  # bool; where missing values go
    value: Array  # float32; eta times the node's weight, which a leaf adds to the margin
    gain: Array  # float32; 0 at leaves
    cover: Array  # float32; the hessian sum
    # For each categorical split's node: the ascending int32 codes that go right. All others go left.
    categories: dict[int, Array] = field(default_factory=dict)

    @property
    def splits(self) -> Array:
        """The indices of the internal nodes, ascending."""
        return (self.left >= 0).nonzero()[0]


def find_used_feature_ids(trees: Iterable[Tree]) -> Array:
    """Return the ids of the features that any split uses, as ascending uint64."""
    ids: set[int] = set()
    for tree in trees:
        ids.update(tree.feature_id[tree.splits].tolist())
    return np.array(sorted(ids), np.uint64)
