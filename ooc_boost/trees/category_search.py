"""The best split of a categorical feature at one node, from the gradient sums of its bins."""

import numpy as np

from ooc_boost.kernels.intrinsics import with_columns
from ooc_boost.kernels.jit import Array, inline, int64, subroutine, uint64
from ooc_boost.trees.split_gain import (
    UNCONSTRAINED,
    Record,
    SplitParams,
    can_improve_split,
    get_score_threshold,
    update_best_split,
)

_MAX_RANKED_KEYS = 192  # Ranking by counting is quadratic, but it vectorizes and has no branches.
_MAX_BISECTIONS = 12


@inline
def _find_key_limit(keys: Array, count: int) -> float:
    """Return a limit with at least `count` of `keys` at or below it, and usually few more."""
    if len(keys) <= count + count // 4:
        return np.inf
    low = high = keys[0]
    for index in range(uint64(len(keys))):
        low, high = min(low, keys[index]), max(high, keys[index])
    for _ in range(_MAX_BISECTIONS):
        middle = (low + high) / 2
        n_below = 0
        for index in range(uint64(len(keys))):
            n_below += keys[index] <= middle
        if n_below < count:
            low = middle
            continue
        high = middle
        if n_below <= count + count // 4:
            break
    return float(high)


@inline
def _select_by_rank(keys: Array, selected: Array) -> None:
    """Fill `selected` with the indices of the lowest `keys`, in stable order."""
    for index in range(uint64(len(keys))):
        rank = 0
        for other in range(uint64(len(keys))):
            rank += (keys[other] < keys[index]) | (
                (keys[other] == keys[index]) & (int64(other) < int64(index))
            )
        if rank < len(selected):
            selected[rank] = index


@inline
def _is_ordered_before(keys: Array, first: int, second: int) -> bool:
    first_key, second_key = keys[uint64(first)], keys[uint64(second)]
    return bool((first_key < second_key) | ((first_key == second_key) & (first < second)))


@inline
def _insert_into_heap(keys: Array, heap: Array, size: int, slot: int, item: int) -> None:
    """Sift `item` down from `slot` of `heap[:size]`, whose root is the item that sorts last."""
    while 2 * slot + 1 < size:
        left = 2 * slot + 1
        right = min(left + 1, size - 1)
        child = left + _is_ordered_before(keys, heap[uint64(left)], heap[uint64(right)])
        if not _is_ordered_before(keys, item, heap[uint64(child)]):
            break
        heap[uint64(slot)] = heap[uint64(child)]
        slot = child
    heap[uint64(slot)] = item


@inline
def _select_by_heap(keys: Array, selected: Array) -> None:
    """Do the same as `_select_by_rank`, in O(n log n) time."""
    size = len(selected)
    for index in range(size):
        selected[index] = index
    for slot in range(size // 2 - 1, -1, -1):
        _insert_into_heap(keys, selected, size, slot, int64(selected[slot]))
    for index in range(size, len(keys)):
        if _is_ordered_before(keys, index, int64(selected[0])):
            _insert_into_heap(keys, selected, size, int64(0), index)
    for last in range(size - 1, 0, -1):
        item = int64(selected[last])
        selected[last] = selected[0]
        _insert_into_heap(keys, selected, last, int64(0), item)


@inline
def select_lowest_keys(keys: Array, selected: Array, candidate_keys: Array, candidates: Array) -> None:
    """Fill `selected` with the indices of the lowest `keys`, in stable order.

    The last two arguments are scratch, longer than `keys`.
    """
    limit = _find_key_limit(keys, len(selected))
    n_candidates = uint64(0)
    for index in range(uint64(len(keys))):
        candidate_keys[n_candidates] = keys[index]
        candidates[n_candidates] = index
        n_candidates += uint64(keys[index] <= limit)
    if n_candidates <= _MAX_RANKED_KEYS:
        _select_by_rank(candidate_keys[:n_candidates], selected)
    else:
        _select_by_heap(candidate_keys[:n_candidates], selected)
    for rank in range(uint64(len(selected))):
        selected[rank] = candidates[selected[rank]]


@subroutine
def search_categorical_feature(
    params: SplitParams,
    node: Record,
    best: Record,
    right_categories: Array,
    feature: int,
    bins: Array,
    vocabulary_size: int,
    float_scratch: Array,
    int_scratch: Array,
) -> None:
    """Update `best` and its `right_categories` with sets of the first `vocabulary_size` of int64[bins, 2].

    Below `max_cat_to_onehot` bins, each set is one category. Otherwise the sets are the prefixes of the
    categories in ascending and in descending order of weight. The scratch is from `allocate_search_scratch`.
    """
    bins = with_columns(bins, 2)
    codes = int_scratch[0]
    missing_g, missing_h = node.g, node.h
    n_present = uint64(0)
    for code in range(uint64(len(bins))):
        missing_g, missing_h = missing_g - bins[code, 0], missing_h - bins[code, 1]
        codes[n_present] = code
        n_present += uint64((int64(code) < vocabulary_size) & (bins[code, 1] > 0))
    keys = float_scratch[0][:n_present]
    g_unit, h_unit = node.g_unit, node.h_unit
    for index in range(n_present):
        code = uint64(codes[index])
        keys[index] = -(bins[code, 0] * g_unit) / (bins[code, 1] * h_unit + params.reg_lambda)
    is_one_hot = len(bins) < params.max_cat_to_onehot
    selected = int_scratch[1][: 1 if is_one_hot else min(params.max_right_categories, len(keys))]
    for ordering in range(len(keys) if is_one_hot else 2):
        if is_one_hot:
            selected[0] = ordering
        else:
            select_lowest_keys(keys, selected, float_scratch[1], int_scratch[2])
            for index in range(n_present):
                keys[index] = -keys[index]
        g, h = node.g, node.h
        best_count = 0
        for count in range(1, len(selected) + 1):
            g, h = g - bins[codes[selected[count - 1]], 0], h - bins[codes[selected[count - 1]], 1]
            for missing_right in range(1 + (missing_g != 0 or missing_h != 0)):
                left_g, left_h = g - missing_right * missing_g, h - missing_right * missing_h
                if can_improve_split(
                    params,
                    left_g * g_unit,
                    left_h * h_unit,
                    (node.g - left_g) * g_unit,
                    (node.h - left_h) * h_unit,
                    get_score_threshold(node, best.gain),
                ) and update_best_split(params, node, best, feature, UNCONSTRAINED, left_g, left_h):
                    best.default_left = not missing_right
                    best.n_right_categories = count
                    best_count = count
        for rank in range(best_count):
            right_categories[rank] = codes[selected[rank]]
