"""Printing the validation scores during training."""

from pathlib import Path

import numpy as np

import ooc_boost

MATRIX = np.random.default_rng(0).normal(size=(100, 2))


def test_true_prints_every_round(capsys):
    model = ooc_boost.train((MATRIX, MATRIX[:, 0]), rounds=2, valid_fraction=0.3, verbose_eval=True)
    curve = enumerate(model.history["holdout-rmse"], 1)
    expected = [f"Round {number}: holdout-rmse {score:.6g}" for number, score in curve]
    assert capsys.readouterr().err.splitlines() == expected


def test_the_flag_sets_the_period(cli):
    Path("data.csv").write_text("x,y\n" + "".join(f"{x},{y}\n" for x, y in MATRIX))
    result = cli("cv", "data.csv", "--label", "y", "--rounds", 5, "--verbose-eval", 2, "--quiet")
    assert [line.partition(":")[0] for line in result.err.splitlines()] == ["Round 2", "Round 4"]
