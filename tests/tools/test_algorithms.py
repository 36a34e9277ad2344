"""The algorithm experiments run, print a figure for each variant, and draw their plots."""

import pytest

from tools.experiments.algorithms import main


@pytest.mark.parametrize(
    ("arguments", "n_figures"),
    [(["proposals", "--eps", "0.3"], 3), (["sparsity"], 2), (["prefetch", "--threads", "1", "2"], 4)],
    ids=["proposals", "sparsity", "prefetch"],
)
def test_an_experiment_runs(tmp_path, capsys, arguments, n_figures):
    small = ["--rows", "300", "--rounds", "2", "--max-depth", "2"]
    main([*arguments, *small, "--data", str(tmp_path), "--plot", str(tmp_path / "plot.png")])
    assert len(capsys.readouterr().out.splitlines()) == 1 + n_figures
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
