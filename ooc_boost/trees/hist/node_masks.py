"""Finding the rows of some nodes with SIMD, as masks with a bit for each of MASK_ROWS rows."""

from typing import Any

from llvmlite import ir
from numba import types

from ooc_boost.fileio.byte_vectors import TABLE_BYTES, VECTOR_BYTES, look_up_bytes
from ooc_boost.kernels.jit import Array, inline, intrinsic, uint64

MASK_ROWS = 2 * VECTOR_BYTES
WINDOW_NODES = 8 * TABLE_BYTES  # the bits of one lookup table
_BYTES = ir.VectorType(ir.IntType(8), VECTOR_BYTES)


def _load_ids(
    context: Any, builder: Any, nodes: Any, arguments: Any, offset: int, count: int
) -> tuple[Any, Any]:
    """Return `count` ids from `offset` after the start, and a broadcast of the third of `arguments`."""
    element_type = context.get_value_type(nodes.dtype)
    vector_type = ir.VectorType(element_type, count)
    start = builder.add(arguments[1], arguments[1].type(offset))
    pointer = builder.gep(context.make_array(nodes)(context, builder, arguments[0]).data, [start])
    first_lane = builder.insert_element(
        vector_type(None), builder.trunc(arguments[2], element_type), start.type(0)
    )
    return (
        builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1),
        builder.shuffle_vector(first_lane, first_lane, ir.VectorType(ir.IntType(32), count)(None)),
    )


@intrinsic
def _compare_ids(_: Any, nodes: Any, start: Any, min_id: Any) -> Any:
    """Return the mask of `nodes[start:] >= min_id`, for unsigned `nodes`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ids, limits = _load_ids(context, builder, nodes, arguments, 0, MASK_ROWS)
        return builder.bitcast(builder.icmp_unsigned(">=", ids, limits), ir.IntType(MASK_ROWS))

    return types.uint64(nodes, types.uint64, types.int64), emit


@intrinsic
def look_up_ids(_: Any, nodes: Any, start: Any, first_id: Any, bitmap: Any) -> Any:
    """Return the mask of the `nodes[start:]` whose bit is set among the WINDOW_NODES of uint8 `bitmap`.

    Bit 0 is that of `first_id`. MASK_ROWS ids are read, whatever the length of `nodes`.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = context.make_array(bitmap)(context, builder, arguments[3]).data
        table = builder.load(
            builder.bitcast(pointer, ir.VectorType(ir.IntType(8), TABLE_BYTES).as_pointer()), align=1
        )
        tables = builder.shuffle_vector(
            table, table, ir.VectorType(ir.IntType(32), VECTOR_BYTES)(list(range(VECTOR_BYTES)))
        )
        bit_values = _BYTES([1 << lane % 8 for lane in range(VECTOR_BYTES)])
        mask = ir.IntType(MASK_ROWS)(0)
        for offset in range(0, MASK_ROWS, VECTOR_BYTES):
            offsets = builder.sub(*_load_ids(context, builder, nodes, arguments, offset, VECTOR_BYTES))
            limits = offsets.type([WINDOW_NODES] * VECTOR_BYTES)
            offsets = builder.trunc(
                builder.select(builder.icmp_unsigned("<", offsets, limits), offsets, limits), _BYTES
            )
            # An id outside the window keeps its sign bit, for which a lookup gives 0.
            sign_bits = builder.and_(offsets, _BYTES([WINDOW_NODES] * VECTOR_BYTES))
            byte_indices = builder.or_(builder.lshr(offsets, _BYTES([3] * VECTOR_BYTES)), sign_bits)
            bit_indices = builder.and_(offsets, _BYTES([7] * VECTOR_BYTES))
            bits = builder.and_(
                look_up_bytes(context, builder, tables, byte_indices),
                look_up_bytes(context, builder, bit_values, bit_indices),
            )
            half = builder.bitcast(builder.icmp_unsigned("!=", bits, _BYTES(None)), ir.IntType(VECTOR_BYTES))
            mask = builder.or_(mask, builder.shl(builder.zext(half, mask.type), mask.type(offset)))
        return mask

    return types.uint64(nodes, types.uint64, types.int64, bitmap), emit


@inline
def compute_node_mask(nodes: Array, start: int, min_id: int) -> int:
    """Return a bit for each of up to MASK_ROWS rows from `start`: whether its node id is >= `min_id`."""
    if start + uint64(MASK_ROWS) <= uint64(len(nodes)):
        return uint64(_compare_ids(nodes, start, min_id))
    mask = uint64(0)
    for row in range(start, uint64(len(nodes))):
        mask |= uint64(nodes[row] >= min_id) << (row - start)
    return mask
