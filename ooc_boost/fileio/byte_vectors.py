"""The SIMD steps of byte shuffling and bit packing, on vectors of 32 bytes. Only kernels can call them.

They check no bounds. All are portable LLVM IR, except that a table lookup uses the CPU's own instruction.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from ooc_boost.kernels.jit import Array, intrinsic

VECTOR_BYTES = 32
TABLE_BYTES = 16  # the entries of a lookup table, and half a vector
MAX_INDEX_BITS = 4
TRANSPOSED_PLANES = 16
BLOCK_VALUES = 8 * VECTOR_BYTES  # A block of values of n bits each takes n vectors.

_BYTE = ir.IntType(8)
_VECTOR = ir.VectorType(_BYTE, VECTOR_BYTES)
_HALF = ir.VectorType(_BYTE, TABLE_BYTES)
_OFFSET = ir.IntType(64)


def _get_data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data


def _load(builder: Any, data: Any, offset: Any, value_type: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(data, [offset]), value_type.as_pointer()), align=1)


def _store(builder: Any, data: Any, offset: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(data, [offset]), value.type.as_pointer()), align=1)


def _select_lanes(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(lanes))(list(lanes)))


def _join_halves(builder: Any, low: Any, high: Any) -> Any:
    return _select_lanes(builder, low, high, range(VECTOR_BYTES))


def _load_halves(builder: Any, data: Any, offsets: Any) -> Any:
    return _join_halves(builder, *(_load(builder, data, offset, _HALF) for offset in offsets))


def _get_half(builder: Any, vector: Any, half: int) -> Any:
    return _select_lanes(builder, vector, vector, range(half * TABLE_BYTES, (half + 1) * TABLE_BYTES))


def _broadcast_byte(value: int) -> Any:
    return _VECTOR([value] * VECTOR_BYTES)


def _call_binary(builder: Any, name: str, first: Any, second: Any) -> Any:
    function_type = ir.FunctionType(first.type, [first.type, second.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [first, second])


def look_up_bytes(context: Any, builder: Any, tables: Any, indices: Any) -> Any:
    """Index each half of `tables` by that half of `indices`, from 0 to 15. A negative index gives 0."""
    triple, _, feature_list = context.codegen().magic_tuple()
    features = feature_list.split(",")
    if "+avx2" in features:
        return _call_binary(builder, "llvm.x86.avx2.pshuf.b", tables, indices)
    if "+ssse3" in features or triple.startswith(("aarch64", "arm64")):
        name = "llvm.x86.ssse3.pshuf.b.128" if "+ssse3" in features else "llvm.aarch64.neon.tbl1.v16i8"
        halves = [[_get_half(builder, vector, half) for vector in (tables, indices)] for half in range(2)]
        return _join_halves(builder, *(_call_binary(builder, name, *operands) for operands in halves))
    result = _broadcast_byte(0)
    for entry in range(TABLE_BYTES):
        lanes = [entry] * TABLE_BYTES + [TABLE_BYTES + entry] * TABLE_BYTES
        is_selected = builder.icmp_unsigned("==", indices, _broadcast_byte(entry))
        result = builder.select(is_selected, _select_lanes(builder, tables, tables, lanes), result)
    return result


@intrinsic
def transpose_planes(_: Any, planes: Any, first: Any, item: Any, items: Any) -> Any:
    """Copy 32 columns from `item` of the 16 `planes` from `first` to `items`, uint8[n * len(planes)].

    With fewer than 16 planes, the bytes after the last item are overwritten too.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source = context.make_array(planes)(context, builder, arguments[0])
        target = _get_data(context, builder, items, arguments[3])
        width, stride = cgutils.unpack_tuple(builder, source.shape)
        first_plane, start = arguments[1:3]
        vectors = []
        for index in range(TRANSPOSED_PLANES):
            plane = builder.add(first_plane, _OFFSET(index))
            plane = builder.select(builder.icmp_unsigned("<", plane, width), plane, first_plane)
            vectors.append(
                _load(builder, source.data, builder.add(builder.mul(plane, stride), start), _VECTOR)
            )
        # No byte crosses between the halves of a vector, so each interleaving is one AVX2 instruction.
        interleavings = [
            [
                base + lane // 16 * 16 + lane % 16 // 2 + lane % 2 * VECTOR_BYTES
                for lane in range(VECTOR_BYTES)
            ]
            for base in (0, 8)
        ]
        for _ in range(4):
            pairs = zip(vectors[:8], vectors[8:], strict=True)
            vectors = [_select_lanes(builder, *pair, lanes) for pair in pairs for lanes in interleavings]
        offset = builder.add(builder.mul(start, width), first_plane)
        for half in range(2):
            for vector in vectors:
                _store(builder, target, offset, _get_half(builder, vector, half))
                offset = builder.add(offset, width)

    return types.void(planes, types.int64, types.int64, items), emit


def _iter_bit_widths(builder: Any, n_bits: Any) -> Iterator[int]:
    """Emit a switch on `n_bits`. The caller emits the case for each yielded width, from 0 to 8."""
    done = builder.append_basic_block()
    switch = builder.switch(n_bits, done)
    for bits in range(9):
        switch.add_case(_OFFSET(bits), case := builder.append_basic_block())
        builder.position_at_end(case)
        yield bits
        builder.branch(done)
    builder.position_at_end(done)


def _load_vectors(builder: Any, data: Any, count: int) -> list[Any]:
    return [_load(builder, data, _OFFSET(index * VECTOR_BYTES), _VECTOR) for index in range(count)]


@intrinsic
def pack_block(_: Any, values: Any, row: Any, n_bits: Any, packed: Any, offset: Any) -> Any:
    """Write the BLOCK_VALUES `values` from `row`, of `n_bits` bits each, at `offset` of `packed`.

    Byte `i` of the block's vectors holds the values `i`, `i + 32`, ..., `i + 224`, lowest bit first.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source = builder.gep(_get_data(context, builder, values, arguments[0]), [arguments[1]])
        target = builder.gep(_get_data(context, builder, packed, arguments[3]), [arguments[4]])
        vectors = _load_vectors(builder, source, 8)
        for bits in _iter_bit_widths(builder, arguments[2]):
            for index in range(bits):
                result = _broadcast_byte(0)
                for position, vector in enumerate(vectors):
                    if -bits < (shift := position * bits - 8 * index) < 8:
                        shift_bytes = builder.shl if shift >= 0 else builder.lshr
                        result = builder.or_(result, shift_bytes(vector, _broadcast_byte(abs(shift))))
                _store(builder, target, _OFFSET(index * VECTOR_BYTES), result)

    return types.void(values, types.int64, types.int64, packed, types.int64), emit


@intrinsic
def unpack_block(_: Any, packed: Any, offset: Any, n_bits: Any, dictionary: Any, out: Any, row: Any) -> Any:
    """Fill `out` from `row` with the BLOCK_VALUES values of `n_bits` bits, 0 to 8, at `offset` of `packed`.

    This inverts `pack_block`, except that values of up to MAX_INDEX_BITS bits are indices into `dictionary`.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source = builder.gep(_get_data(context, builder, packed, arguments[0]), [arguments[1]])
        target = builder.gep(_get_data(context, builder, out, arguments[4]), [arguments[5]])
        table = _load(builder, _get_data(context, builder, dictionary, arguments[3]), _OFFSET(0), _HALF)
        tables = _join_halves(builder, table, table)
        for bits in _iter_bit_widths(builder, arguments[2]):
            vectors = _load_vectors(builder, source, bits)
            for position in range(8):
                index, shift = divmod(position * bits, 8)
                values = builder.lshr(vectors[index], _broadcast_byte(shift)) if bits else _broadcast_byte(0)
                if shift + bits > 8:
                    values = builder.or_(values, builder.shl(vectors[index + 1], _broadcast_byte(8 - shift)))
                values = builder.and_(values, _broadcast_byte((1 << bits) - 1))
                if bits <= MAX_INDEX_BITS:
                    values = look_up_bytes(context, builder, tables, values)
                _store(builder, target, _OFFSET(position * VECTOR_BYTES), values)

    return types.void(packed, types.int64, types.int64, dictionary, out, types.int64), emit


def build_merge_controls() -> Array:
    """Return uint8[2, 256, 16]: the terms that the low and the high byte of 16 flags add to their control.

    A lane of a control is its index in the second input if its flag is set, and otherwise the bitwise
    complement of its index in the first input.
    """
    flags = np.arange(256)[:, None] >> np.arange(8) & 1
    n_set_before = np.cumsum(flags, axis=1) - flags
    n_clear_before = np.arange(8) - n_set_before
    controls = np.zeros((2, 256, TABLE_BYTES), np.int64)
    controls[0, :, :8] = np.where(flags, n_set_before, ~n_clear_before)
    controls[0, :, 8:] = flags.sum(axis=1, keepdims=True)
    controls[1, :, 8:] = np.where(flags, n_set_before, ~(8 + n_clear_before))
    return controls.astype(np.uint8)


@intrinsic
def merge_vectors(
    _: Any, controls: Any, flags: Any, inputs: Any, starts: Any, out: Any, row: Any, is_pair: Any
) -> Any:
    """Fill 32 bytes of `out[0]` from `row`, and return the next `starts`.

    Each takes the next byte of `inputs[flag]`, which continues at `starts[flag]`, by its bit in `flags`. If
    `is_pair`, `out[1]` is filled likewise from `inputs[2 + flag]`. Up to 16 bytes past those taken are read.
    `controls` is from `build_merge_controls`.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        terms = _get_data(context, builder, controls, arguments[0])
        flag_bytes = builder.gep(
            _get_data(context, builder, flags, arguments[1]), [builder.lshr(arguments[5], _OFFSET(3))]
        )

        def load_flags(byte: int, n_bits: int) -> Any:
            return builder.zext(_load(builder, flag_bytes, _OFFSET(byte), ir.IntType(n_bits)), _OFFSET)

        def load_terms(byte: int) -> Any:
            table = builder.gep(terms, [_OFFSET(256 * TABLE_BYTES * byte)])
            offsets = [builder.mul(load_flags(byte + 2 * half, 8), _OFFSET(TABLE_BYTES)) for half in range(2)]
            return _load_halves(builder, table, offsets)

        def get_row(matrix_type: Any, matrix: Any, index: int) -> Any:
            array = context.make_array(matrix_type)(context, builder, matrix)
            return builder.gep(
                array.data, [builder.mul(builder.extract_value(array.shape, 1), _OFFSET(index))]
            )

        control = builder.add(load_terms(0), load_terms(1))
        indices = builder.xor(control, _broadcast_byte(255)), control
        # For each input: its offset at the low half, at the high half, and after the vector.
        clear_offsets, set_offsets = ([start] for start in cgutils.unpack_tuple(builder, arguments[3]))
        for half in range(2):
            n_set = builder.ctpop(load_flags(2 * half, 16))
            clear_offsets.append(builder.add(builder.sub(clear_offsets[-1], n_set), _OFFSET(TABLE_BYTES)))
            set_offsets.append(builder.add(set_offsets[-1], n_set))

        def merge_plane(plane: int) -> None:
            parts = []
            for flag, offsets in enumerate((clear_offsets, set_offsets)):
                values = _load_halves(builder, get_row(inputs, arguments[2], 2 * plane + flag), offsets[:2])
                parts.append(look_up_bytes(context, builder, values, indices[flag]))
            _store(builder, get_row(out, arguments[4], plane), arguments[5], builder.or_(*parts))

        merge_plane(0)
        with builder.if_then(arguments[6]):
            merge_plane(1)
        return context.make_tuple(builder, pair, [clear_offsets[-1], set_offsets[-1]])

    pair = types.UniTuple(types.int64, 2)
    return pair(controls, flags, inputs, pair, out, types.int64, types.boolean), emit
