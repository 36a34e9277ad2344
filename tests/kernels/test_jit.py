"""The cache of compiled kernels."""

import errno
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from llvmlite.binding import FeatureMap

from ooc_boost.fileio import atomic_write
from ooc_boost.kernels import cache
from ooc_boost.kernels.digest import compute_kernel_digest

CALLEE = """
from ooc_boost.kernels.jit import inline
from sample.constants import OFFSET

@inline
def compute(value):
    return value + OFFSET + {term}

@inline
def compute_unrelated(value):
    return value + {unrelated_term}
"""
CALLER = """
from ooc_boost.kernels.jit import kernel
{statement}

@kernel
def call(value):
    return {name}(value)
"""
IMPORTS = [
    ("from sample.callee import compute", "compute"),
    ("from .callee import compute as renamed", "renamed"),
    ("lazy from sample.callee import compute", "compute"),
    ("from sample import compute", "compute"),
    ("from . import callee", "callee.compute"),
    ("import sample.callee", "sample.callee.compute"),
]


def unload_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[name]


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Writes a package and imports it anew, as a later run would."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    Path("sample").mkdir()

    def load(statement=IMPORTS[0][0], name="compute", *, term=1, offset=0, unrelated_term=0):
        Path("sample/__init__.py").write_text("from .callee import compute\n")
        Path("sample/constants.py").write_text(f"OFFSET = {offset}\nUNRELATED = {unrelated_term}\n")
        Path("sample/callee.py").write_text(CALLEE.format(term=term, unrelated_term=unrelated_term))
        Path("sample/caller.py").write_text(CALLER.format(statement=statement, name=name))
        unload_package()
        importlib.invalidate_caches()
        return importlib.import_module("sample.caller").call

    yield load
    unload_package()


def call_and_count_hits(kernel, value=0):
    return kernel(value), sum(kernel.stats.cache_hits.values())


def list_entries():
    return sorted(Path("cache").rglob("*.nbc"))


@pytest.mark.parametrize(("statement", "name"), IMPORTS)
def test_only_edits_to_reachable_code_and_constants_recompile(load_kernel, statement, name):
    edits = [{}, {}, {"unrelated_term": 5}, {"term": 2}, {"offset": 10}]
    results = [call_and_count_hits(load_kernel(statement, name, **edit)) for edit in edits]
    assert results == [(1, 0), (1, 1), (1, 1), (2, 0), (11, 0)]


def test_the_digest_covers_the_field_order_of_named_tuples(load_kernel):
    kernel = load_kernel()
    digests = set()
    for first, second in ("ab", "ab", "ba"):
        namespace = {"__name__": "sample.caller"}
        exec(f"import typing\nclass Pair(typing.NamedTuple):\n {first}: int\n {second}: int", namespace)
        digests.add(compute_kernel_digest(kernel, (numba.typeof(namespace["Pair"](1, 2)),)))
    assert len(digests) == 2


def test_the_digests_of_all_kernels_are_the_same_in_every_process():
    script = """
import sys, ooc_boost.api.training
from ooc_boost.kernels.digest import compute_kernel_digest
from ooc_boost.kernels.jit import JitFunction
for name, module in sorted(sys.modules.items()):
    for value in list(vars(module).values()) if name.startswith("ooc_boost") else ():
        if isinstance(value, JitFunction) and value.is_cached:
            print(value.__name__, compute_kernel_digest(value, ()))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert len(first.splitlines()) > 50
    assert first == second


@pytest.mark.parametrize("corrupt", [lambda _: b"", lambda data: data[:-9], lambda data: data[::-1]])
def test_a_corrupt_entry_is_compiled_again_and_replaced(load_kernel, corrupt):
    load_kernel()(0)
    (entry,) = list_entries()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [call_and_count_hits(load_kernel()) for _ in range(2)] == [(1, 0), (1, 1)]


def test_a_cache_over_quota_does_not_fail_the_call(load_kernel, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(atomic_write, "create_file", fail)
    assert load_kernel()(0) == 1
    assert list_entries() == []


def test_interleaved_saves_of_two_signatures_keep_both(load_kernel, monkeypatch):
    first, second = load_kernel(), load_kernel()
    create_file = atomic_write.create_file

    def save_the_other_first(*arguments, **keywords):
        monkeypatch.setattr(atomic_write, "create_file", create_file)
        second(np.float64(0.5))
        return create_file(*arguments, **keywords)

    monkeypatch.setattr(atomic_write, "create_file", save_the_other_first)
    first(0)
    assert [call_and_count_hits(load_kernel(), value) for value in (0, 0.5)] == [(1, 1), (1.5, 1)]


def test_an_entry_that_another_process_is_writing_is_left_to_it(load_kernel):
    load_kernel()(0)
    (entry,) = list_entries()
    entry.unlink()
    lock = atomic_write.FileLock(entry.with_name(f".{entry.name}{atomic_write.LOCK_SUFFIX}"))
    assert lock.acquire(exclusive=True)
    assert load_kernel()(0) == 1
    lock.close()
    assert list_entries() == []


def test_each_cpu_has_separate_entries(load_kernel, monkeypatch):
    kernel = load_kernel()
    kernel(0)
    codegen = kernel.targetctx.codegen()
    triple, name, _ = codegen.magic_tuple()
    monkeypatch.setattr(codegen, "magic_tuple", lambda: (triple, name, "+other-feature"))
    assert call_and_count_hits(load_kernel()) == (1, 0)
    assert len(list_entries()) == 2


def test_a_fixed_cpu_target_gives_one_directory_on_every_host(monkeypatch):
    def get_target_names():
        names = set()
        for host in ("znver3", "skylake"):
            monkeypatch.setattr(cache.llvm, "get_host_cpu_name", lambda host=host: host)
            monkeypatch.setattr(
                cache.llvm, "get_host_cpu_features", lambda host=host: FeatureMap({host: True})
            )
            names.add(cache._get_target_name.__wrapped__())
        return names

    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    assert len(get_target_names()) == 2
    monkeypatch.setenv("NUMBA_CPU_NAME", "x86-64-v3")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx2")
    assert len(get_target_names()) == 1
