"""Kernels with fixed arguments, called through object files."""

import gc
from typing import NamedTuple

import numpy as np
import pytest

from ooc_boost import OocBoostWarning
from ooc_boost.kernels import binding
from ooc_boost.kernels.binding import bind_kernel
from ooc_boost.kernels.jit import kernel


class Operands(NamedTuple):
    matrix: np.ndarray
    factor: int


def sum_rows(operands, out):
    for row in range(len(out)):
        out[row] = 0
        for value in operands.matrix[row]:
            out[row] += value * operands.factor
    return len(out)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))


def test_a_call_sees_current_contents_and_keeps_its_arrays():
    matrix, out = np.arange(12.0).reshape(3, 4), np.empty(3, np.float32)
    call = bind_kernel(kernel(sum_rows), Operands(matrix[::-1, ::2], -2), out)
    matrix += 1
    expected = -2 * matrix[::-1, ::2].sum(axis=1)
    del matrix
    gc.collect()
    assert call() == 3
    np.testing.assert_array_equal(out, expected)


def test_an_object_file_is_reused_unless_corrupt(tmp_path, monkeypatch):
    arguments = Operands(np.ones((2, 2)), 3), np.empty(2)
    bind_kernel(kernel(sum_rows), *arguments)
    (entry,) = tmp_path.rglob("*.obj")
    entry.write_bytes(entry.read_bytes()[:-1])
    bind_kernel(kernel(sum_rows), *arguments)
    monkeypatch.setattr(binding, "compile_object_file", None)
    bind_kernel(kernel(sum_rows), *arguments)()
    assert arguments[1].tolist() == [6, 6]


def test_a_read_only_cache_warns_and_still_runs(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    with pytest.warns(OocBoostWarning, match="not writable"):
        assert bind_kernel(kernel(lambda value: value + 1), 1)() == 2
    assert (tmp_path / "cache").read_bytes() == b""
