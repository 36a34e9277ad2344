"""Warnings reach the caller even when progress output is off."""

import subprocess
import sys

import pytest

import ooc_boost
from ooc_boost.runtime.progress import Reporter
from tests.store.support import make_small_store, make_small_table, write_parquet


@pytest.fixture
def stale_store():
    make_small_store()
    write_parquet("data/1.parquet", make_small_table(seed=1))


def test_python_gets_a_warning_attributed_to_the_caller(stale_store, capsys):
    with pytest.warns(ooc_boost.OocBoostWarning, match="source files") as caught:
        ooc_boost.train("store", rounds=1)
    assert [warning.filename for warning in caught] == [__file__]
    assert capsys.readouterr().err == ""


def test_the_command_line_prints_warnings_under_quiet(stale_store, cli, recwarn):
    result = cli("train", "store", "--rounds", 1, "--model", "m.json", "--quiet")
    assert result.err.startswith("ooc-boost: warning: 1 of the store's source files")
    assert all(line.startswith("ooc-boost: warning: ") for line in result.err.splitlines())
    assert not recwarn


def test_a_warning_is_emitted_once_with_keyword_arguments_and_escapes():
    reporter = Reporter(quiet=True)
    with pytest.warns(ooc_boost.OocBoostWarning) as caught:
        for _ in range(2):
            reporter.warn("a\x1b.csv has unlabelled rows. Pass --drop-unlabelled.")
    expected = r"a\x1b.csv has unlabelled rows. Pass drop_unlabelled=True."
    assert [str(warning.message) for warning in caught] == [expected]


def test_the_category_is_importable_without_numba():
    script = "import sys; from ooc_boost import OocBoostWarning; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
