"""Ranks under a real mpiexec select the rows and folds of a plain run."""

import pytest

from ooc_boost import ingest
from tests.mpi.launching import run_on_ranks
from tests.mpi.rank import run_call
from tests.selection.tables import create_frame

# With a bin for each value, the cuts do not depend on how the ranks divide the blocks.
SETTINGS = {"label": "y", "rounds": 2, "max_depth": 3, "max_bin": 2048, "threads": 1, "block_rows": 200}
CASES = {
    "filter": {"where": "count > 0 and country != 'FR'", "ignore": "x", "valid_where": "member"},
    "a rank without rows": {"where": "day > '2025-02-08'", "fold_column": "customer", "folds": 2},
    "time": {"time_column": "day", "folds": 2, "feature": ["x", "member", "origin"]},
    "stratified": {"fold_by": "stratified", "valid_fraction": 0.3, "where": "stock > 2"},
}


def test_ranks_agree_with_a_plain_run(tmp_path):
    frame = create_frame()
    (tmp_path / "files").mkdir()
    for start in (0, 600):
        frame[start : start + 600].to_parquet(tmp_path / "files" / f"{start}.parquet", index=False)
    ingest(tmp_path / "files", tmp_path / "store", label="y", block_rows=200)
    calls = {
        f"{name} on {data}": SETTINGS | settings | {"data": tmp_path / data}
        for name, settings in CASES.items()
        for data in ("store", "files")
    }
    for name, results in run_on_ranks(2, calls, tmp_path / "ranks").items():
        expected = run_call(calls[name] | {"data": tmp_path / "store"})["models"]
        for result in results:
            assert "error" not in result, (name, result)
            for model, expected_model in zip(result["models"], expected, strict=True):
                assert model["trees"] == expected_model["trees"], name
                for metric, curve in model["history"].items():
                    assert curve == pytest.approx(expected_model["history"][metric]), name
