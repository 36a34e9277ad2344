"""A categorical split applied to many rows with SIMD: a chunk of its bitset stays in one vector register."""

from typing import Any

import numpy as np
lazy from llvmlite import ir
lazy from numba import types
lazy from numba.core import cgutils

from ooc_boost.kernels.jit import Array, inline, intrinsic
from ooc_boost.model.inference.category_sets import CHUNK_BITS, CategorySets, count_chunks

_VECTOR_ROWS = 8


@intrinsic
def _apply_chunk(_: Any, keys: Any, row_nodes: Any, row: Any, chunk: Any, split: Any) -> Any:
    """Move those of eight rows that are at the split's node, and whose bit is in the 32 bytes of `chunk`.

    `split` is four uint32: the node, its left child, its `bit_count`, and the index in `chunk` of its bit 0.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        vector = ir.VectorType(word, _VECTOR_ROWS)

        def get_pointer(argument: int, index: Any) -> Any:
            data = context.make_array(signature.args[argument])(context, builder, arguments[argument]).data
            return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())

        def build_vector(items: list[Any]) -> Any:
            result = vector(ir.Undefined)
            for lane, item in enumerate(items):
                result = builder.insert_element(result, item, word(lane))
            return result

        def repeat(value: int) -> Any:
            return vector([value] * _VECTOR_ROWS)

        node, child, bit_count, first_bit = (
            build_vector([field] * _VECTOR_ROWS) for field in cgutils.unpack_tuple(builder, arguments[4])
        )
        key = builder.load(get_pointer(0, arguments[2]), align=4)
        current = builder.load(get_pointer(1, arguments[2]), align=4)
        words = builder.load(get_pointer(3, word(0)), align=1)
        bit = builder.add(
            first_bit, builder.select(builder.icmp_unsigned("<", key, bit_count), key, bit_count)
        )
        # LLVM turns these eight lookups into one permutation.
        word_indices = builder.and_(builder.lshr(bit, repeat(5)), repeat(_VECTOR_ROWS - 1))
        selected = build_vector(
            [
                builder.extract_element(words, builder.extract_element(word_indices, word(lane)))
                for lane in range(_VECTOR_ROWS)
            ]
        )
        is_member = builder.and_(builder.lshr(selected, builder.and_(bit, repeat(31))), repeat(1))
        is_missing_right = builder.zext(builder.icmp_unsigned("==", key, repeat(-1)), vector)
        is_moved = builder.and_(
            builder.icmp_unsigned("==", current, node), builder.icmp_unsigned("<", bit, repeat(CHUNK_BITS))
        )
        distance = builder.add(builder.sub(child, node), builder.add(is_member, is_missing_right))
        moved = builder.add(current, builder.and_(distance, builder.sext(is_moved, vector)))
        builder.store(moved, get_pointer(1, arguments[2]), align=4)

    return types.void(keys, row_nodes, types.int64, chunk, types.UniTuple(types.uint32, 4)), generate


@inline
def apply_set_to_all_rows(sets: CategorySets, node: Any, child: Any, keys: Array, row_nodes: Array) -> None:
    """Move the rows that are at `node`, whose set has no high keys, to its children.

    The buffers of `keys` and `row_nodes` must extend to a multiple of eight rows.
    """
    first_bit, bit_count = sets.first_bit[node], sets.bit_count[node]
    for chunk_index in range(count_chunks(sets, node)):
        chunk = sets.bits[np.int64(first_bit >> 3) + chunk_index * (CHUNK_BITS // 8) :]
        split = node, child, bit_count, np.uint32(np.int64(first_bit & 7) - chunk_index * CHUNK_BITS)
        for row in range(0, len(row_nodes), _VECTOR_ROWS):
            _apply_chunk(keys, row_nodes, row, chunk, split)
