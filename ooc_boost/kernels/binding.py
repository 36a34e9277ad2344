"""Calling a kernel with fixed arguments, through an object file that loads without numba.

Such a call has no dispatch on types and keeps the GIL, which suits kernels that take microseconds.
"""

import ctypes
from collections.abc import Callable
from typing import Any, cast

import llvmlite.binding as llvm
import numpy as np

from ooc_boost.kernels.cache import get_entry_path, read_entry, write_entry
from ooc_boost.kernels.digest import compute_kernel_digest
from ooc_boost.kernels.jit import JitFunction
lazy from ooc_boost.kernels.compiler import compile_object_file

# Part of the cache key. Its version changes with `_pack_argument` and `compile_object_file`.
_ENTRY_SYMBOL = "ooc_boost_entry_v1"
_ENTRY_TYPE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
# By kernel and signature: the entry point, and the execution engine that owns its code.
_loaded_entries: dict[tuple[JitFunction, Any], tuple[Any, Any]] = {}


def bind_kernel[**Parameters](
    kernel: Callable[Parameters, Any], *arguments: Parameters.args, **_: Parameters.kwargs
) -> Callable[[], int]:
    """Return a function that calls `kernel` on `arguments`: arrays, integers and tuples of them.

    The function keeps the arrays alive, and sees changes to their contents.
    """
    words: list[int] = []
    key = cast(JitFunction, kernel), _pack_argument(arguments, words)
    if key not in _loaded_entries:
        _loaded_entries.setdefault(key, _load_entry(*key, arguments))
    entry = _loaded_entries[key][0]
    packed = (ctypes.c_int64 * len(words))(*words)

    def call_kernel(_owners: object = arguments) -> int:
        result: int = entry(packed)
        if result < 0:
            raise RuntimeError(f"The kernel {kernel.__name__} raised an exception.")
        return result

    return call_kernel


def _pack_argument(value: Any, words: list[int]) -> Any:
    """Append numba's in-memory representation of `value` to `words`, and return a key for its type."""
    if isinstance(value, np.ndarray):
        # The first two fields are the array's owners, which a kernel does not use.
        words += 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        flags = value.flags
        layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"
        return value.dtype.str, value.ndim, layout, flags.writeable
    if isinstance(value, tuple):
        return type(value), *(_pack_argument(item, words) for item in value)
    if type(value) is not int:
        raise TypeError(f"A bound kernel cannot take an argument of type {type(value).__name__}.")
    words.append(value)
    return int


def _load_entry(kernel: JitFunction, signature: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    digest = compute_kernel_digest(kernel, (signature, _ENTRY_SYMBOL))
    path = get_entry_path(kernel.py_func.__name__, digest, ".obj")
    symbol = f"{_ENTRY_SYMBOL}_{digest[:32]}"
    if (object_code := read_entry(path)) is None:
        object_code = compile_object_file(kernel, arguments, symbol)
        write_entry(path, object_code)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    return _ENTRY_TYPE(engine.get_function_address(symbol)), engine
