import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import ooc_boost
from tools.bench import held_out_loss, time_to_loss
from tools.bench.__main__ import main
from tools.bench.loss_curves import LossCurve
from tools.bench.loss_report import format_curves
from tools.bench.quality_metrics import compute_mean_ndcg


def test_losses_equal_those_of_scikit_learn():
    rng = np.random.default_rng(0)
    margin = 3 * rng.normal(size=(4, 300))
    label = rng.integers(0, 4, 300)
    group = np.repeat(np.arange(20), [5, 25] * 10)
    label[:5] = 0
    assert held_out_loss.compute_logistic_loss(label % 2, margin) == pytest.approx(
        metrics.log_loss(label % 2, expit(margin[0]))
    )
    assert held_out_loss.compute_softmax_loss(label, margin) == pytest.approx(
        metrics.log_loss(label, softmax(margin.T, axis=1))
    )
    assert held_out_loss.compute_rmse(label, margin) == pytest.approx(
        metrics.root_mean_squared_error(label, margin[0])
    )
    assert held_out_loss.create_ndcg_loss(label, group)(margin) == pytest.approx(
        1 - compute_mean_ndcg(label, margin[0], group, 10)
    )


def test_report_has_the_first_round_that_reaches_each_target_or_the_gap():
    curves = {
        "xgboost": LossCurve("peer", [0.9, 0.8, 0.5], [10, 20, 30], 1),
        "unsampled": LossCurve("all rows", [0.9, 0.8, 0.5], [50, 100, 150], 1, None, [4e9, 8e9, 12e9]),
        "flags": LossCurve("sample", [0.9, 0.85, 0.7, 0.55], [1, 2, 5, 6], 1, None, [1e8, 1e8, 2e8, 2e8]),
    }
    lines = format_curves(curves, [2, 3]).splitlines()
    assert [line.replace("|", " ").split()[1:] for line in lines if line.startswith("| sample")] == [
        ["1.0", "4", "6.0", "0.55", "4", "+10.00%"],
        ["3", "5.0", "0.25", "200"],
        ["not", "reached", "+10.00%"],
        ["3", "5.0", "0.05", "200", "40.0"],
    ]


def test_curves_of_a_file_are_measured_and_cached(monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=3000), "city": rng.choice(list("abc"), 3000)})
    table["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 9, 3000), "D")
    table["delay"] = table.x + (table.city == "a") + rng.normal(size=3000)
    table.to_parquet("trips.parquet")
    arguments = [
        *("loss", "trips.parquet", "--label=delay", "--data=data", "--threads=1", "--rounds=5"),
        *("--max-depth=3", "--targets", "2", "5", "--sampling=--subsample 0.5", "--json=curves.json"),
    ]
    assert main([*arguments, "--plot=loss.png"]) == 0
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")
    output = Path("curves.json").read_text()
    ((in_memory, external, unsampled, sampled),) = json.loads(output)["curves"].values()

    (directory,) = Path("data").iterdir()
    held_out = pd.read_parquet(directory / "held_out.parquet")
    model = ooc_boost.train(directory / "train.parquet", label="y", rounds=5, max_depth=3, eta=0.1)
    expected = metrics.root_mean_squared_error(held_out.pop("y"), model.predict(held_out))
    assert unsampled["losses"][-1] == pytest.approx(expected)
    for curve in (in_memory, external, sampled):
        assert curve["losses"] == pytest.approx(unsampled["losses"], rel=0.02)
    assert np.diff(unsampled["passes"]).tolist() == [3] * 4
    assert unsampled["bytes_read"][-1] > 2 * sampled["bytes_read"][-1] > 0

    monkeypatch.setattr(time_to_loss, "_save_curve", lambda *_: pytest.fail("A contender ran again."))
    assert main([*arguments, "--contenders"]) == 0
    assert Path("curves.json").read_text() == output
