import json
import os
from contextlib import ExitStack
from dataclasses import dataclass

import platformdirs
import pytest

from ooc_boost.params.thresholds import override_thresholds
lazy from ooc_boost.cli.main import main

# Compiled kernels are the only files that tests share. They stay in the user's real cache directory.
os.environ.setdefault("NUMBA_CACHE_DIR", platformdirs.user_cache_dir("ooc_boost"))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Redirect the user's cache directory, which receives temporary stores and matplotlib's font list."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def thresholds():
    """Overrides size thresholds until the test ends."""
    with ExitStack() as stack:
        yield lambda **values: stack.enter_context(override_thresholds(**values))


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    def run_command(*argv):
        capsys.readouterr()
        try:
            status = main(list(map(str, argv)))
        except SystemExit as exit_error:
            status = exit_error.code
        return CommandResult(status, *capsys.readouterr())

    return run_command
