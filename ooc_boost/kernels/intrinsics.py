"""Single instructions that numba does not expose, as portable LLVM IR. Only kernels can call them."""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ooc_boost.kernels.jit import intrinsic


def _get_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _define_prefetch(locality: int) -> Any:
    def define(_: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            address = builder.bitcast(
                _get_element_pointer(context, builder, array, *arguments), cgutils.voidptr_t
            )
            function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] + [cgutils.int32_t] * 3)
            function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
            builder.call(function, [address, *map(cgutils.int32_t, (0, locality, 1))])

        return types.void(array, types.uint64), emit

    return intrinsic(define)


# prefetch(array, index) starts loading the element at a flat index. An index out of range is harmless.
prefetch = _define_prefetch(locality=3)
prefetch_to_l2 = _define_prefetch(locality=2)


def _define_accessors(value_type: Any) -> tuple[Any, Any]:
    def get_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
        data = context.make_array(array_type)(context, builder, array).data
        address = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [offset])
        return builder.bitcast(address, context.get_value_type(value_type).as_pointer())

    def define_load(_: Any, array: Any, offset: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(get_pointer(context, builder, array, *arguments), align=1)

        return value_type(array, types.uint64), emit

    def define_store(_: Any, array: Any, offset: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            builder.store(arguments[2], get_pointer(context, builder, array, *arguments[:2]), align=1)

        return types.void(array, types.uint64, value_type), emit

    return intrinsic(define_load), intrinsic(define_store)


# Unaligned access at a byte offset: load(array, offset) and store(array, offset, value).
load32, store32 = _define_accessors(types.uint32)
load64, store64 = _define_accessors(types.int64)


@intrinsic
def copy32(_: Any, target: Any, target_index: Any, source: Any, source_index: Any) -> Any:
    """Copy 32 unaligned bytes from `source[source_index]` to `target[target_index]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.IntType(8), 32).as_pointer()
        target_pointer = builder.bitcast(
            _get_element_pointer(context, builder, target, *arguments[:2]), vector
        )
        source_pointer = builder.bitcast(
            _get_element_pointer(context, builder, source, *arguments[2:]), vector
        )
        builder.store(builder.load(source_pointer, align=1), target_pointer, align=1)

    return types.void(target, types.uint64, source, types.uint64), emit


@intrinsic
def add_pair(_: Any, sums: Any, index: Any, source: Any, offset: Any) -> Any:
    """Add the two int64 at a byte offset of `source` to `sums[index]` and `sums[index + 1]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.IntType(64), 2).as_pointer()
        target_pointer = builder.bitcast(_get_element_pointer(context, builder, sums, *arguments[:2]), vector)
        source_pointer = builder.bitcast(
            _get_element_pointer(context, builder, source, *arguments[2:]), vector
        )
        builder.store(
            builder.add(builder.load(target_pointer, align=8), builder.load(source_pointer, align=1)),
            target_pointer,
            align=8,
        )

    return types.void(sums, types.uint64, source, types.uint64), emit


def _define_atomic(operation: str) -> Any:
    def define(_: Any, array: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = _get_element_pointer(context, builder, array, *arguments[:2])
            return builder.atomic_rmw(operation, pointer, arguments[2], "monotonic")

        return types.int64(array, types.uint64, types.int64), emit

    return intrinsic(define)


# atomic_add(array, index, value) updates the int64 at a flat index, and returns its previous value.
atomic_add = _define_atomic("add")
atomic_exchange = _define_atomic("xchg")


@intrinsic
def make_view_at(_: Any, like: Any, address: Any, length: Any) -> Any:
    """Return a non-owning view of `length` rows at `address`, with the type of the C-ordered `like`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(like)(context, builder, arguments[0])
        array.data = builder.inttoptr(arguments[1], array.data.type)
        array.shape = builder.insert_value(array.shape, arguments[2], 0)
        array.nitems = reduce(builder.mul, cgutils.unpack_tuple(builder, array.shape))
        return array._getvalue()

    return like(like, types.int64, types.int64), emit


@intrinsic
def view_as(_: Any, array: Any, dtype: Any) -> Any:
    """Return `array.view(dtype)` for a contiguous 1-D `array`. numba's checks compile slowly."""
    result = array.copy(dtype=dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(array)(context, builder, arguments[0])
        view = context.make_array(result)(context, builder)
        view.itemsize = item_size = cgutils.intp_t(result.dtype.bitwidth // 8)
        view.nitems = length = builder.udiv(
            builder.mul(source.nitems, cgutils.intp_t(array.dtype.bitwidth // 8)), item_size
        )
        view.data = builder.bitcast(source.data, context.get_data_type(result.dtype).as_pointer())
        view.shape, view.strides = (cgutils.pack_array(builder, [size]) for size in (length, item_size))
        return view._getvalue()

    return result(array, dtype), emit


def _define_unary(argument_type: Any, result_type: Any, operation: Any) -> Any:
    def define(_: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return operation(builder, arguments[0], context.get_value_type(result_type))

        return result_type(argument_type), emit

    return intrinsic(define)


float32_to_bits = _define_unary(types.float32, types.uint32, ir.IRBuilder.bitcast)
float64_to_bits = _define_unary(types.float64, types.uint64, ir.IRBuilder.bitcast)
bits_to_float32 = _define_unary(types.uint32, types.float32, ir.IRBuilder.bitcast)
bits_to_float64 = _define_unary(types.uint64, types.float64, ir.IRBuilder.bitcast)
count_trailing_zeros = _define_unary(
    types.uint64, types.int64, lambda builder, x, _: builder.cttz(x, cgutils.false_bit)
)
count_set_bits = _define_unary(types.uint64, types.int64, lambda builder, x, _: builder.ctpop(x))
bit_length = _define_unary(
    types.uint64,
    types.int64,
    lambda builder, x, word: builder.sub(word(64), builder.ctlz(x, cgutils.false_bit)),
)


@intrinsic
def with_columns(_: Any, matrix: Any, n_columns: Any) -> Any:
    """Return the C-ordered `matrix` with its width as the constant `n_columns`, so that loops vectorise."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(matrix)(context, builder, arguments[0])
        array.shape = builder.insert_value(array.shape, arguments[1], 1)
        return array._getvalue()

    return matrix(matrix, types.int64), emit
