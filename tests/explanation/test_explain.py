"""The `explain` command, summaries, plots and shap's `Explanation`."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shap

from ooc_boost.errors import InputError

EXPLAIN = "explain", "m.json", "data.parquet"


def test_importance_is_the_mean_absolute_value(cli, train_model):
    model = train_model("kind")
    means = abs(model.predict("data.parquet", contribs=True)).mean(axis=0, dtype=np.float64)
    fields = cli(*EXPLAIN, "--json").json
    assert fields["rows"] == 400
    assert [item["feature"] for item in fields["importance"]] == [
        model.feature_names[index] for index in np.argsort(-means.sum(axis=0)[:4])
    ]
    for item in fields["importance"]:
        expected = means[:, model.feature_names.index(item["feature"])]
        assert item["mean_abs_contrib"] == pytest.approx(expected.sum())
        assert item["by_output"] == pytest.approx(dict(zip(model.classes, expected, strict=True)))
    lines = cli(*EXPLAIN, "--class=low", "--top=1").out.splitlines()
    assert float(lines[1].split()[-1]) == pytest.approx(means[model.classes.index("low"), 0], rel=1e-5)


def test_one_row_is_shown_with_its_values(cli, train_model, thresholds):
    model = train_model()
    thresholds(batch_rows=100)
    frame = pd.read_parquet("data.parquet")
    row = frame.iloc[250:].dropna().index[0]
    fields = cli(*EXPLAIN, "--row", row, "--json").json
    assert fields["margin"] == pytest.approx(model.predict("data.parquet")[row], abs=1e-5)
    values = {item["feature"]: item["value"] for item in fields["contribs"]}
    assert (values["city"], values["day"]) == (frame["city"][row], str(frame["day"][row]))
    assert "(3 more)" in cli(*EXPLAIN, "--row", row, "--top=1").out


def test_plots_accept_any_names(cli, train_model):
    model = train_model("kind")
    plots = "--plot-summary=s.png", "--plot-dependence=d.svg", "--of=city", "--plot-row=r.pdf"
    assert cli(*EXPLAIN, *plots, "--class", r"$\high{$", "--sample=50").status == 0
    assert [Path(name).read_bytes()[1:4] for name in ("s.png", "d.svg", "r.pdf")] == [b"PNG", b"?xm", b"PDF"]
    summary = model.summarize_contribs("data.parquet")
    for feature in (None, "day"):
        figure = summary.plot_dependence("d.png", feature=feature)
        assert sum(len(axes.collections[0].get_offsets()) for axes in figure.axes) == 400


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--row=400"], "There is no row 400"),
        (["--class=low"], "one margin"),
        (["--plot-dependence=d.png", "--of=citty"], "Did you mean 'city'"),
        (["--of=city"], "Give both"),
        (["--plot-summary=s.txt"], "End it in .png"),
        (["--plot-summary=s.png", "--plot-row=s.png"], "same file name"),
    ],
)
def test_invalid_arguments(cli, train_model, flags, message):
    train_model()
    result = cli(*EXPLAIN, *flags)
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize("label", ["y", "kind"])
def test_shap_plots_accept_the_explanation(train_model, label, monkeypatch):
    train_model()
    frame = pd.read_parquet("data.parquet")
    frame.columns = ["x", *frame.columns[1:]]
    frame["city"] = frame["city"].str.strip("$")  # shap parses mathtext.
    frame.to_parquet("data.parquet")
    model = train_model(label)
    explanation = model.explain(frame)
    margins = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(margins, model.predict(frame, margin=True), atol=1e-5)
    assert explanation.display_data[:, 3].tolist() == frame["city"].fillna("(missing)").tolist()
    explanation = explanation[:, :, "mid"] if label == "kind" else explanation
    plt.switch_backend("agg")
    shap.plots.beeswarm(explanation, show=False)
    shap.plots.bar(explanation, show=False)
    shap.plots.waterfall(explanation[0], show=False)
    shap.plots.scatter(explanation[:, "x"], show=False)
    shap.plots.scatter(explanation[:, "city"], show=False)
    plt.close("all")
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(InputError, match="pip install shap"):
        model.explain(frame)


def test_a_date_in_the_year_9999_can_be_plotted(train_model):
    model = train_model()
    days = np.array(["2022-03-01", "9999-12-31"], "datetime64[D]")
    table = pq.read_table("data.parquet")[:2].set_column(2, "day", pa.array(days))
    summary = model.summarize_contribs(table)
    assert len(summary.plot_dependence("d.png", feature="day").axes[0].collections[0].get_offsets()) == 2
    assert "9999-12-31" in [item["value"] for item in summary.describe_row(1)["contribs"]]


def test_where_selects_the_rows(cli, train_model):
    train_model()
    expected = (pd.read_parquet("data.parquet")["city"] == "Oslo").sum()
    assert cli(*EXPLAIN, "--where", "city == 'Oslo'", "--json").json["rows"] == expected


def test_a_dict_is_one_row(train_model):
    model = train_model()
    record = pq.read_table("data.parquet").to_pylist()[7]
    expected = model.predict("data.parquet", contribs=True)[7:8]
    np.testing.assert_array_equal(model.predict(record, contribs=True), expected, strict=True)
    assert model.summarize_contribs(record).row_count == 1
