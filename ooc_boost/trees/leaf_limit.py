"""`max_leaves`: the splits that a priority queue of leaves would apply, found one level at a time.

The queue pops the oldest leaf (depthwise), or the oldest of those with the highest gain (lossguide). After
each level is searched, the queue is simulated on all splits found so far. Deeper splits can only delay a
split, so one that is not among the first `max_leaves - 1` now never will be, and its node needs no children.
The others are applied speculatively, and are removed at the end if deeper splits have displaced them.

A tree of depth d is therefore complete after at most d + 1 levels, whatever its number of leaves.
"""

import numpy as np

from ooc_boost.kernels.jit import Array, inline, kernel
from ooc_boost.params import TrainParams

_CANDIDATE = np.dtype(
    [
        ("priority", "f8"),
        ("left_id", "i4"),  # 0 until the split is applied
        ("arrival", "i4"),  # when the node entered the queue
        ("rank", "i4"),  # when it left the queue, counted from 1; 0 if it did not
        ("has_split", "?"),
    ],
    align=True,
)


@inline
def _has_precedence(candidates: Array, first_id: int, second_id: int) -> bool:
    first, second = candidates[first_id], candidates[second_id]
    if first.priority == second.priority:
        return bool(first.arrival < second.arrival)
    return bool(first.priority > second.priority)


@inline
def _push_node(candidates: Array, heap: Array, size: int, node_id: int) -> None:
    """Insert `node_id` into the binary heap `heap[:size]`, which grows by one."""
    index = size
    while index > 0 and _has_precedence(candidates, node_id, heap[(index - 1) // 2]):
        heap[index] = heap[(index - 1) // 2]
        index = (index - 1) // 2
    heap[index] = node_id


@inline
def _pop_node(candidates: Array, heap: Array, size: int) -> int:
    """Remove and return the first node of the binary heap `heap[:size]`, which shrinks by one."""
    first_id = heap[0]
    index = 0
    while 2 * index + 2 < size:
        child = 2 * index + 1
        if _has_precedence(candidates, heap[child + 1], heap[child]):
            child += 1
        heap[index] = heap[child]
        index = child
    if index < size - 1:
        _push_node(candidates, heap, index, heap[size - 1])
    return int(first_id)


@kernel
def _rank_splits(candidates_by_tree: Array, max_splits: int, heap: Array, split_counts: Array) -> None:
    """Set `rank` for the first `max_splits` splits of each tree, clear it for the others, and count them."""
    for tree in range(len(candidates_by_tree)):
        candidates = candidates_by_tree[tree]
        for node_id in range(len(candidates)):
            candidates[node_id].rank = 0
        heap[0] = 0
        size = 1 if candidates[0].has_split else 0
        split_count = 0
        while size and split_count < max_splits:
            parent = candidates[_pop_node(candidates, heap, size)]
            size -= 1
            split_count += 1
            parent.rank = split_count
            for side in range(2 if parent.left_id else 0):
                child_id = parent.left_id + side
                if candidates[child_id].has_split:
                    candidates[child_id].arrival = 2 * split_count + side
                    _push_node(candidates, heap, size, child_id)
                    size += 1
        split_counts[tree] = split_count


class LeafLimit:
    """The split candidates of one round's trees, by tree and node id."""

    def __init__(self, params: TrainParams, tree_count: int) -> None:
        self._max_splits = params.max_leaves - 1
        self._is_best_first = params.grow_policy == "lossguide"
        self._candidates = np.zeros((tree_count, 1), _CANDIDATE)
        self._split_counts = np.zeros(tree_count, np.int64)

    def select_splits(self, nodes: Array, gains: Array) -> Array:
        """Add the splits of one level's `nodes`, and return bool[nodes]: whether each is to be applied."""
        indices = nodes["tree"], nodes["id"]
        self._candidates["has_split"][indices] = True
        if self._is_best_first:
            self._candidates["priority"][indices] = gains
        heap = np.empty(self._candidates.shape[1], np.int64)
        _rank_splits(self._candidates, self._max_splits, heap, self._split_counts)
        return np.asarray(self._candidates["rank"][indices] > 0)

    def add_children(self, parents: Array, children: Array) -> None:
        """Record two `children` of each of `parents`. Clear `is_splittable` where no split could be kept."""
        tree_count, capacity = self._candidates.shape
        if (node_count := int(children["id"].max()) + 1) > capacity:
            candidates = np.zeros((tree_count, node_count), _CANDIDATE)
            candidates[:, :capacity] = self._candidates
            self._candidates = candidates
        indices = parents["tree"], parents["id"]
        self._candidates["left_id"][indices] = children["id"][::2]
        if self._is_best_first:
            earlier_split_counts = self._candidates["rank"][indices]
        else:
            earlier_split_counts = self._split_counts[parents["tree"]]
        children["is_splittable"] &= np.repeat(earlier_split_counts < self._max_splits, 2)

    def get_split_mask(self, tree: int, node_count: int) -> Array:
        """Return bool[node_count]: whether each node of a fully grown tree keeps its split."""
        return np.asarray(self._candidates["rank"][tree, :node_count] > 0)
