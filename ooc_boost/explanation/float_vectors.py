"""Vectors of VECTOR_WIDTH float32 values, as portable LLVM IR. Only kernels can call these functions.

An index is a flat index into a C-ordered array, and is never checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from ooc_boost.kernels.jit import intrinsic

VECTOR_WIDTH = 16
_FLOATS = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_DOUBLES = ir.VectorType(ir.DoubleType(), VECTOR_WIDTH)


class _FloatVectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("ooc_boost.FloatVector")


register_model(_FloatVectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))
_VECTOR: Any = _FloatVectorType()


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any, vector_type: Any) -> Any:
    """Return the address of the element that the first two `arguments`, an array and an index, name."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), vector_type.as_pointer())


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Return the elements of the float32 `array` from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature, arguments, _FLOATS), align=4)

    return _VECTOR(array, types.int64), emit


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the float32 `array` from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_pointer(context, builder, signature, arguments, _FLOATS), align=4)

    return types.void(array, types.int64, _VECTOR), emit


@intrinsic
def accumulate_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Add `vector` to the float64 `array` from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, signature, arguments, _DOUBLES)
        total = builder.fadd(builder.load(pointer, align=8), builder.fpext(arguments[2], _DOUBLES))
        builder.store(total, pointer, align=8)

    return types.void(array, types.int64, _VECTOR), emit


def _emit_broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, VECTOR_WIDTH)(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, VECTOR_WIDTH)(None))


def _define_comparison(operator: str, if_true: float) -> Any:
    def define(_: Any, array: Any, index: Any, threshold: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = builder.load(_get_pointer(context, builder, signature, arguments, _DOUBLES), align=8)
            is_true = builder.fcmp_ordered(operator, values, _emit_broadcast(builder, arguments[2]))
            return builder.select(
                is_true, _FLOATS([if_true] * VECTOR_WIDTH), _FLOATS([-if_true] * VECTOR_WIDTH)
            )

        return _VECTOR(array, types.int64, types.float64), emit

    return intrinsic(define)


# compare(array, index, threshold) returns -1 for each float64 element below `threshold`, and else 1.
compare_with_nan_low = _define_comparison(">=", 1.0)
compare_with_nan_high = _define_comparison("<", -1.0)


@intrinsic
def broadcast(_: Any, value: Any) -> Any:
    """Return a vector whose elements are all `value`."""
    return _VECTOR(types.float32), lambda context, builder, signature, values: _emit_broadcast(
        builder, *values
    )


@intrinsic
def add(_: Any, first: Any, second: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR), lambda context, builder, signature, arguments: builder.fadd(*arguments)


@intrinsic
def multiply(_: Any, first: Any, second: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR), lambda context, builder, signature, arguments: builder.fmul(*arguments)


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return `first * second + addend`, fused if the processor supports that."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        name = f"llvm.fmuladd.v{VECTOR_WIDTH}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def select_by_sign(_: Any, signs: Any, if_negative: Any, if_positive: Any, if_zero: Any) -> Any:
    """Return, for each element of `signs`, the element of the vector that its sign selects."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_negative, is_positive = (builder.fcmp_ordered(test, arguments[0], _FLOATS(None)) for test in "<>")
        return builder.select(is_negative, arguments[1], builder.select(is_positive, *arguments[2:]))

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR, _VECTOR), emit
