"""A digest of everything that the machine code of a kernel depends on.

It follows the objects that the kernel's bytecode refers to, so it is independent of how they were imported,
and an edit changes the digests of only those kernels that reach the edited function or constant.
"""

import dis
import functools
import hashlib
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from ooc_boost.kernels.jit import JitFunction

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_COMPILER_IMPORT = re.compile(r"<(?:module|lazy_import) '(?:numba|llvmlite)\b")
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_EXTENDED_ARG = dis.opmap["EXTENDED_ARG"]


def compute_kernel_digest(kernel: Any, signature: Any) -> str:
    """Return the digest of `kernel` for the argument types `signature`."""
    packages = {_get_package(kernel.py_func.__module__), _get_package(__name__)}
    digest = hashlib.sha256()
    for token in _Describer(packages).describe((kernel, signature)):
        digest.update(token if isinstance(token, bytes) else token.encode(errors="backslashreplace"))
        digest.update(b"\0")
    return digest.hexdigest()


def _get_package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _iterate_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_code(constant)


@functools.cache
def _find_global_names(code: types.CodeType) -> list[str]:
    """Return the globals that `code` loads. `dis.get_instructions` would take ten times as long."""
    names = []
    extension = 0
    for opcode, argument in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if opcode == _LOAD_GLOBAL:
            names.append(code.co_names[(extension | argument) >> 1])
        extension = (extension | argument) << 8 if opcode == _EXTENDED_ARG else 0
    return list(dict.fromkeys(names))


class _Describer:
    """Describes the functions, classes and modules of `packages` by content, and all others by name."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self._visit_indices: dict[Any, int] = {}

    def describe(self, value: Any, attribute_names: tuple[str, ...] = ()) -> Iterator[str | bytes]:
        """`attribute_names` are those that the referring code may look up on a module."""
        yield type(value).__name__
        match value:
            case JitFunction():
                yield from self.describe([value.options, value.py_func])
            case types.ModuleType():
                yield value.__name__
                if _get_package(value.__name__) in self._packages:
                    yield from self._describe_module(value, attribute_names)
            case types.FunctionType() | type():
                yield f"{value.__module__}.{value.__qualname__}"
                if _get_package(value.__module__) in self._packages:
                    yield from self._describe_definition(value)
            case types.CodeType():
                yield value.co_code
                yield from self.describe([value.co_names, value.co_varnames, value.co_consts])
            case np.ndarray():
                yield f"{value.dtype!r} {value.shape}"
                yield value.tobytes()
            case dict():
                yield from self.describe(list(value.items()))
            case set() | frozenset():
                yield from self.describe(sorted(value, key=repr))
            case tuple() | list():
                yield f"{len(value)} {getattr(value, '_fields', '')}"
                for item in value:
                    yield from self.describe(item, attribute_names)
            case _ if _get_package(type(value).__module__) == "numba" and hasattr(value, "types"):  # a tuple
                yield from self.describe([getattr(value, "instance_class", None), value.types])
            case _:
                yield _ADDRESS.sub("", repr(value))

    def _describe_module(self, module: types.ModuleType, names: tuple[str, ...]) -> Iterator[str | bytes]:
        if (module, names) not in self._visit_indices:
            self._visit_indices[module, names] = len(self._visit_indices)
            yield from self.describe([getattr(module, name) for name in names if name in vars(module)], names)

    def _describe_definition(self, definition: types.FunctionType | type) -> Iterator[str | bytes]:
        if definition in self._visit_indices:
            yield str(self._visit_indices[definition])
            return
        self._visit_indices[definition] = len(self._visit_indices)
        if isinstance(definition, type):
            members = {
                name: getattr(member, "__func__", member)
                for name, member in vars(definition).items()
                if name in ("_fields", "_field_defaults") or not name.startswith("_")
            }
            yield from self.describe(members)
            return
        codes = list(_iterate_code(definition.__code__))
        namespace = definition.__globals__
        referenced = [
            _resolve_global(namespace, name)
            for code in codes
            for name in _find_global_names(code)
            if name in namespace and not _is_compiler_import(namespace[name])
        ]
        cells = [cell.cell_contents for cell in definition.__closure__ or ()]
        yield from self.describe(
            [definition.__code__, definition.__defaults__, definition.__kwdefaults__, cells, referenced],
            tuple(name for code in codes for name in code.co_names),
        )


def _is_compiler_import(value: Any) -> bool:
    """The cache directory identifies the compiler, so a digest does not have to import it."""
    is_import = isinstance(value, types.ModuleType | types.LazyImportType)
    return is_import and _COMPILER_IMPORT.match(repr(value)) is not None


def _resolve_global(namespace: dict[str, Any], name: str) -> Any:
    """Return the global `name`, and replace a lazy import by its value, since numba reads the dictionary."""
    if isinstance(namespace[name], types.LazyImportType):
        namespace[name] = namespace[name].resolve()
    return namespace[name]
