"""The interface to numba: dispatchers with our cache, and object files that run without numba."""

import contextlib
import ctypes
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numba.extending
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.errors import NumbaWarning
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

from ooc_boost.kernels.cache import get_entry_path, read_entry, report_cache_miss, write_entry
from ooc_boost.kernels.digest import compute_kernel_digest
from ooc_boost.kernels.jit import JitFunction
from ooc_boost.kernels.pipeline import KernelCompiler

# The settings that a program can also change through `numba.config`, after the cache directory is chosen.
_CODEGEN_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT"


class KernelCache(NullCache):
    """Replaces a dispatcher's `FunctionCache`."""

    def __init__(self, kernel: JitFunction) -> None:
        self._kernel = kernel

    def _get_entry_path(self, signature: Any) -> Path:
        settings = [repr(getattr(numba.config, name)) for name in _CODEGEN_SETTINGS]
        cpu = self._kernel.targetctx.codegen().magic_tuple()
        digest = compute_kernel_digest(self._kernel, (signature, cpu, settings))
        return get_entry_path(self._kernel.py_func.__name__, digest, ".nbc")

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        if (payload := read_entry(self._get_entry_path(signature))) is not None:
            # Unpickling can raise anything, for example after a class has moved.
            with contextlib.suppress(Exception):
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        report_cache_miss()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            message = f"The kernel {self._kernel.__name__} cannot be cached: it holds a run-time address."
            warnings.warn(message, NumbaWarning, stacklevel=1)
        else:
            write_entry(self._get_entry_path(signature), dumps(result._reduce()))


def create_dispatcher(function: JitFunction) -> Any:
    dispatcher: Any = numba.njit(pipeline_class=KernelCompiler, **function.options or {})(function.py_func)
    if function.is_cached:
        dispatcher._cache = KernelCache(function)
    get_template = dispatcher.get_call_template
    # numba would compile a function again for each constant argument. LLVM propagates constants anyway.
    dispatcher.get_call_template = lambda types, keywords: get_template(
        tuple(map(numba.types.unliteral, types)), keywords
    )
    return dispatcher


def create_intrinsic(definition: Callable[..., Any]) -> Any:
    return numba.extending.intrinsic(definition)


def get_numba_type(function: Any) -> Any:
    """Return the type of a dispatcher or an intrinsic, which may have been created during type inference."""
    if isinstance(function, Dispatcher):
        return function._numba_type_
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(function)


@global_compiler_lock  # type: ignore[untyped-decorator]
def load_compiler() -> None:
    """Load what numba needs for any kernel, so that a measurement of the process's memory includes it."""
    cpu_target.target_context.refresh()


@global_compiler_lock  # type: ignore[untyped-decorator]
def compile_object_file(kernel: JitFunction, arguments: tuple[Any, ...], symbol: str) -> bytes:
    """Return an object file that exports `int64 symbol(void *packed_arguments)`.

    The function returns the kernel's integer or boolean result, 0 for None, and -1 for an exception.
    """
    argument_types = tuple(map(numba.typeof, arguments))
    kernel.compile(argument_types)
    result = kernel.overloads[argument_types]
    context, return_type = result.target_context, result.signature.return_type
    library = context.codegen().create_library(symbol)
    library.enable_object_caching()
    library.add_linking_library(result.library)
    module = library.create_ir_module(symbol)
    word = ir.IntType(64)
    packed_type = numba.types.Tuple(argument_types)
    entry = ir.Function(
        module, ir.FunctionType(word, [context.get_data_type(packed_type).as_pointer()]), symbol
    )
    builder = ir.IRBuilder(entry.append_basic_block())
    status, value = context.call_conv.call_function(
        builder,
        context.declare_function(module, result.fndesc),
        return_type,
        argument_types,
        cgutils.unpack_tuple(builder, context.unpack_value(builder, packed_type, entry.args[0])),
    )
    is_void = return_type == numba.types.none
    value = word(0) if is_void else context.cast(builder, value, return_type, numba.types.int64)
    builder.ret(builder.select(status.is_error, word(-1), value))
    library.add_ir_module(module)
    library.finalize()
    # LLVM aborts the process when it loads an object file with an unresolved symbol.
    for function in library._final_module.functions:
        is_external = function.is_declaration and not function.name.startswith("llvm.")
        if is_external and not hasattr(ctypes.pythonapi, function.name):
            raise TypeError(f"The kernel {kernel.__name__} calls {function.name}, which requires numba.")
    return bytes(library._get_compiled_object())
