"""Compiled kernels on disk. A corrupt entry or a failed write costs a compilation, and nothing else.

Each signature of a kernel is one checksummed file, named by its digest and published under a lock. So unlike
numba's own cache, there is no index that concurrent writers could leave pointing at other code.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import xxhash
lazy import platformdirs

from ooc_boost.errors import OocBoostError, OocBoostWarning
lazy from ooc_boost.fileio.atomic_write import open_output

_CHECKSUM_BYTES = 8
_CODEGEN_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO", "ENABLE_AVX"
_miss_callbacks: list[Callable[[], None]] = []


def get_cache_directory() -> Path:
    """Return the directory for this process's CPU, compiler and compiler settings."""
    return Path(os.environ.get("NUMBA_CACHE_DIR") or _get_default_root(), "kernels", _get_target_name())


@cache
def _get_default_root() -> str:
    return platformdirs.user_cache_dir("ooc_boost")


@cache
def _get_target_name() -> str:
    """Identify the code generator by the inputs of numba's configuration, without importing numba."""
    cpu_name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    cpu_features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu_name == "generic" else None)
    if cpu_features is None:
        with contextlib.suppress(RuntimeError):  # LLVM cannot list the features of every CPU.
            cpu_features = llvm.get_host_cpu_features().flatten()
    numba_spec = find_spec("numba")
    assert numba_spec is not None and numba_spec.origin is not None
    key_fields = (
        (llvm.get_process_triple(), cpu_name, cpu_features),
        [os.environ.get(f"NUMBA_{name}") for name in _CODEGEN_SETTINGS],
        sys.implementation.cache_tag,
        Path(numba_spec.origin).with_name("_version.py").read_bytes(),
        llvmlite.__version__,
    )
    return f"{cpu_name}-{xxhash.xxh3_64_hexdigest(repr(key_fields).encode())}"


def get_entry_path(kernel_name: str, digest: str, suffix: str) -> Path:
    return get_cache_directory() / f"{kernel_name.strip('<_>')}-{digest[:32]}{suffix}"


def read_entry(path: Path) -> bytes | None:
    """Return the payload of the entry at `path`, or None if it is absent or corrupt."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        payload = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] == xxhash.xxh3_64_digest(payload):
            return payload
    return None


def write_entry(path: Path, payload: bytes) -> None:
    with contextlib.suppress(OSError, OocBoostError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_output(path, durable=False) as file:
            file.write(xxhash.xxh3_64_digest(payload) + payload)
    if not os.access(path.parent, os.W_OK):
        _warn_read_only(path.parent)


@cache
def _warn_read_only(directory: Path) -> None:
    warnings.warn(
        f"The kernel cache {directory} is not writable and lacks a kernel, which every process will compile "
        "again. Set NUMBA_CACHE_DIR to a writable directory, or run `ooc-boost compile-kernels` here.",
        OocBoostWarning,
        stacklevel=1,
    )


@contextlib.contextmanager
def watch_cache_misses(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` before any thread compiles a kernel."""
    _miss_callbacks.append(callback)
    try:
        yield
    finally:
        _miss_callbacks.remove(callback)


def report_cache_miss() -> None:
    for callback in tuple(_miss_callbacks):
        callback()
