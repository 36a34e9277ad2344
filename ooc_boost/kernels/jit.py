"""The decorators of compiled functions. No other module sets numba's options.

Importing numba takes longer than loading a model, so it is deferred until a decorated function is first used.
"""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

lazy from ooc_boost.kernels.compiler import create_dispatcher, create_intrinsic, get_numba_type

Array = NDArray[Any]

# Casts for kernels, typed as the integers that they behave as. Unsigned indices skip numba's wraparound
# check.
uint32, uint64, int64 = (cast(Callable[[Any], int], kind) for kind in (np.uint32, np.uint64, np.int64))

# Without the runtime (_nrt) a kernel cannot allocate, and its slices cost no atomic reference counts.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


class JitFunction:
    """A proxy that creates numba's dispatcher on first use. Without `options`, it is an intrinsic."""

    def __init__(
        self, function: Callable[..., Any], options: dict[str, Any] | None, *, is_cached: bool = False
    ) -> None:
        update_wrapper(self, function)
        self.py_func = function
        self.options = options
        self.is_cached = is_cached

    @cached_property
    def dispatcher(self) -> Any:
        created = create_intrinsic(self.py_func) if self.options is None else create_dispatcher(self)
        return vars(self).setdefault("dispatcher", created)  # Concurrent first calls share one.

    @cached_property
    def _numba_type_(self) -> Any:
        return get_numba_type(self.dispatcher)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.dispatcher(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dispatcher":
            raise AttributeError(name)
        return getattr(self.dispatcher, name)

    def __reduce__(self) -> str:
        return self.py_func.__qualname__


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first call, without the GIL, and keep the machine code for later runs."""
    return cast(Function, JitFunction(function, _OPTIONS, is_cached=True))


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper that only kernels call, and that is not inlined. It is cached with its callers."""
    return cast(Function, JitFunction(function, _OPTIONS | {"no_cpython_wrapper": True}))


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper that only kernels call. LLVM inlines it, so it is cached with its callers."""
    return cast(Function, JitFunction(function, _OPTIONS | {"no_cpython_wrapper": True, "forceinline": True}))


def inline_view[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper that returns an array view.

    Without the runtime, that requires numba-level inlining.
    """
    return cast(Function, JitFunction(function, _OPTIONS | {"inline": "always"}))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Apply numba's `intrinsic`, typed as a call that returns."""
    return JitFunction(definition, None)
