"""The right-going categories of each categorical split, as bitsets. A category's key is its code + 1."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ooc_boost.kernels.jit import Array, inline
from ooc_boost.kernels.search import find_upper_bound
from ooc_boost.model.sizes import TreeCounts
from ooc_boost.model.tree import Tree

# Covers the codes that the default `max_categories` allows. Higher codes would make the bitsets large.
_MAX_BITSET_BITS = 1026
_BATCH_CODES = 1 << 14
_BATCH_SPLITS = 1 << 10
CHUNK_BITS = 256  # Vector code loads this many bits at once, so `bits` is padded with as many.


class CategorySets(NamedTuple):
    """A node's keys below its `bit_count` have one bit each. Higher keys are searched for in `high_keys`.

    The arrays by node are uint32, and are empty if no split is categorical.
    """

    first_bit: Array
    bit_count: Array
    high_starts: Array  # the offsets of each node's range of `high_keys`
    bits: Array  # uint8; the first bit is 0, and is shared by all nodes without a set
    high_keys: Array  # uint32


def estimate_set_bytes(counts: TreeCounts, max_category_count: int) -> int:
    """Return an upper bound on the size of the `CategorySets` of trees with `counts`."""
    if not counts.categorical_splits:
        return 0
    bit_bytes = counts.categorical_splits * (min(max_category_count + 1, _MAX_BITSET_BITS) // 8 + 2)
    high_key_bytes = 4 * counts.category_codes if max_category_count >= _MAX_BITSET_BITS else 0
    return 12 * counts.nodes + bit_bytes + high_key_bytes


def _iter_split_batches(trees: Sequence[Tree]) -> Iterator[list[tuple[int, Array]]]:
    """Yield the node and the codes of each categorical split, in batches that amortize numpy's overhead."""
    splits: list[tuple[int, Array]] = []
    root = code_count = 0
    for tree in trees:
        splits += [(root + node, tree.categories[node]) for node in sorted(tree.categories)]
        code_count += sum(map(len, tree.categories.values()))
        root += len(tree.left)
        if code_count >= _BATCH_CODES or len(splits) >= _BATCH_SPLITS:
            yield splits
            splits, code_count = [], 0
    yield splits


def build_category_sets(trees: Sequence[Tree]) -> CategorySets:
    """Return the sets of `trees`, indexed by node across all trees."""
    n_nodes = sum(len(tree.left) for tree in trees) if any(tree.categories for tree in trees) else 0
    first_bit, bit_count, n_high = np.zeros((3, n_nodes + 1), np.uint32)
    bits = [np.zeros(1, np.uint8)]
    high_keys = [np.empty(0, np.uint32)]
    n_bits = 8
    for splits in filter(None, _iter_split_batches(trees)):
        split_nodes, code_lists = zip(*splits, strict=True)
        nodes = np.array(split_nodes)
        keys = np.concatenate(code_lists).astype(np.int64) + 1
        split_indices = np.repeat(np.arange(len(code_lists)), list(map(len, code_lists)))
        bit_counts = np.zeros(len(code_lists), np.int64)
        np.maximum.at(bit_counts, split_indices, np.minimum(keys + 1, _MAX_BITSET_BITS))
        starts = (bit_counts + 1).cumsum() - (bit_counts + 1)
        flags = np.zeros((bit_counts + 1).sum(), bool)
        flags[starts[split_indices] + np.minimum(keys, _MAX_BITSET_BITS)] = keys < _MAX_BITSET_BITS
        is_high = keys >= _MAX_BITSET_BITS
        first_bit[nodes] = n_bits + starts
        bit_count[nodes] = bit_counts
        n_high[nodes + 1] = np.bincount(split_indices[is_high], minlength=len(code_lists))
        bits.append(np.packbits(flags, bitorder="little"))
        high_keys.append(keys[is_high].astype(np.uint32))
        n_bits += 8 * len(bits[-1])
    bits.append(np.zeros(CHUNK_BITS // 8, np.uint8))
    return CategorySets(
        first_bit, bit_count, n_high.cumsum(out=n_high), np.concatenate(bits), np.concatenate(high_keys)
    )


@inline
def has_high_keys(sets: CategorySets, first_node: Any, stop_node: Any) -> Any:
    """Return whether any node in the range has keys beyond its bitset."""
    return sets.high_starts[first_node] != sets.high_starts[stop_node]


@inline
def count_chunks(sets: CategorySets, node: Any) -> Any:
    """Return how many chunks, from the byte of its first bit, cover the bitset of `node`."""
    return (np.int64(sets.first_bit[node] & 7) + np.int64(sets.bit_count[node])) // CHUNK_BITS + 1


@inline
def get_category_bit(sets: CategorySets, node: Any, key: Any) -> Any:
    """Return 1 if the bitset of `node` contains `key`, and otherwise 0."""
    bit = np.uint32(sets.first_bit[node] + min(key, sets.bit_count[node]))
    return np.uint32(np.uint32(sets.bits[np.uint32(bit >> 3)]) >> np.uint32(bit & 7) & np.uint32(1))


@inline
def is_right_category(sets: CategorySets, node: Any, key: Any) -> Any:
    """Return whether the set of `node` contains `key`."""
    bit_count = sets.bit_count[node]
    is_member = get_category_bit(sets, node, key) != 0
    if len(sets.high_keys) and bit_count == _MAX_BITSET_BITS and key >= bit_count:
        start = np.int64(sets.high_starts[node])
        upper_bound = find_upper_bound(sets.high_keys, start, np.int64(sets.high_starts[node + 1]), key)
        is_member = upper_bound > start and sets.high_keys[upper_bound - 1] == key
    return is_member
