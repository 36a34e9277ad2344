"""A short run of tools/faults.py, whose trials contain the assertions."""

import pytest

from tools.fault_workspace import FaultWorkspace
from tools.faults import run_trials


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return FaultWorkspace(tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize(
    ("kind", "count", "expected_outcomes"),
    [
        ("kills", 5, {"killed"}),
        ("kills_at_writes", 12, {"killed"}),
        ("full_disk", 12, {"clear error"}),
        ("sync", 12, {"killed", "clear error"}),
        ("vanishing", 6, {"clear error"}),
        ("damage", 20, {"clear error", "identical result"}),
        ("hostile", 15, {"clear error"}),
    ],
)
def test_faults(workspace, kind, count, expected_outcomes):
    outcome_counts = run_trials(workspace, kind, count, seed=1)
    assert outcome_counts.total() == count
    assert set(outcome_counts) >= expected_outcomes
