"""Scripts that are written for XGBoost run on the adapter after a change of the import, and score alike."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import xgboost

from ooc_boost import xgboost as adapter

SCRIPTS = sorted((Path(__file__).parent / "scripts").glob("*.py"))
IMPORT = "import xgboost as xgb\n"


def run_script(source, path, module):
    """Return the `scores` that `source` sets, after running it in a new directory."""
    directory = Path(module.__name__)
    directory.mkdir()
    namespace = {"__name__": "__main__"}
    with contextlib.chdir(directory):
        exec(compile(source, path, "exec"), namespace)
        assert namespace["xgb"] is module
        scores = namespace["scores"]
        namespace.clear()  # XGBoost removes its cache files by their relative paths.
    return scores


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_scores_are_within_two_percent(path):
    source = path.read_text()
    expected = run_script(source, path, xgboost)
    actual = run_script(source.replace(IMPORT, "from ooc_boost import xgboost as xgb\n"), path, adapter)
    difference = max(abs(actual[name] / score - 1) for name, score in expected.items())
    print(f"Relative difference in {path.stem}: {difference:.2%}")
    assert actual == pytest.approx(expected, rel=0.02)


def test_the_adapter_imports_neither_xgboost_nor_scikit_learn():
    code = "import sys; from ooc_boost import xgboost; print({'xgboost', 'sklearn'} & sys.modules.keys())"
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout == "set()\n"
