import json
import sys
from dataclasses import replace

import numpy as np
import pytest

from ooc_boost.data.schema import Column, Schema
from ooc_boost.errors import InputError
from ooc_boost.model import (
    Ensemble,
    Tree,
    compute_importance_by_name,
    format_tree,
    plot_importance,
    plot_learning_curves,
    save_figure,
    summarize_model,
)
from tests.model.forests import make_vocabulary


@pytest.fixture
def ensemble():
    tree = Tree(
        output=0,
        left=np.array([1, 3, 5, -1, -1, -1, -1], np.int32),
        feature_id=np.array([0, 1, 0, 0, 0, 0, 0], np.uint64),
        threshold=np.array([np.float32(0.1), 0, 20180131, 0, 0, 0, 0], np.float64),
        default_left=np.array([True, False, False, False, False, False, False]),
        value=np.array([0, 0, 0, -0.5, 0.25, 1, 2], np.float32),
        gain=np.array([9, 7, 1, 0, 0, 0, 0], np.float32),
        cover=np.array([10, 6, 4, 3, 3, 2, 2], np.float32),
        categories={1: np.array([0, 2], np.int32)},
    )
    schema = Schema((Column("$a^$"), Column("town", "category"), Column("unused")), label="y")
    history = {"train-rmse": [2.0], "valid-rmse": [3.0], "valid-gamma-deviance": [float("nan")]}
    names = {1: make_vocabulary("Oslo", "Rome", "a\nb")}
    return Ensemble(schema, "reg:squarederror", {}, (0.5,), 3, None, names, [tree], history)


def test_importance_is_ordered_by_its_measure(ensemble):
    assert list(compute_importance_by_name(ensemble).items()) == [("$a^$", 10), ("town", 7)]
    assert list(compute_importance_by_name(ensemble, "gain").items()) == [("town", 7), ("$a^$", 5)]
    assert compute_importance_by_name(ensemble, "cover") == {"$a^$": 7, "town": 6}
    assert compute_importance_by_name(ensemble, "count") == {"$a^$": 2, "town": 1}
    with pytest.raises(InputError, match="Did you mean 'gain'"):
        compute_importance_by_name(ensemble, "gian")


def test_a_tree_reads_as_an_outline(ensemble):
    assert format_tree(ensemble, 0).splitlines() == [
        "tree 0  [node 0: gain 9, cover 10]",
        "|- $a^$ < 0.1 or missing  [node 1: gain 7, cover 6]",
        "|  |- town not in {'Oslo', 'a\\nb'}  [node 3: leaf -0.5, cover 3]",
        "|  `- town in {'Oslo', 'a\\nb'} or missing  [node 4: leaf +0.25, cover 3]",
        "`- $a^$ >= 0.1  [node 2: gain 1, cover 4]",
        "   |- $a^$ < 20180131  [node 5: leaf +1, cover 2]",
        "   `- $a^$ >= 20180131 or missing  [node 6: leaf +2, cover 2]",
    ]
    assert format_tree(ensemble, 0, max_depth=0) == "tree 0  [node 0: gain 9, cover 10] ..."
    with pytest.raises(InputError, match="no tree 1"):
        format_tree(ensemble, 1)


def test_the_summary_is_strict_json(ensemble):
    fields = json.loads(json.dumps(summarize_model(ensemble, top=1), allow_nan=False))
    counts = {"rounds": 1, "leaves": 4, "max_depth": 2, "features": 3, "features_used": 2}
    assert fields.items() >= counts.items()
    assert fields["categories"] == {"town": 3}
    assert [feature["name"] for feature in fields["importance"]] == ["$a^$"]
    assert fields["history"]["valid-gamma-deviance"] == [None]


def test_plots_show_the_figures(ensemble, tmp_path):
    bars = plot_importance(ensemble)
    curves = plot_learning_curves(ensemble)
    assert [bar.get_width() for bar in bars.axes[0].patches] == [10, 7]
    assert [(axes.get_ylabel(), len(axes.lines)) for axes in curves.axes] == [
        ("rmse", 2),
        ("gamma-deviance", 1),
    ]
    save_figure(bars, tmp_path / "bars.png")
    save_figure(curves, tmp_path / "curves.svg")
    assert (tmp_path / "bars.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in (tmp_path / "curves.svg").read_text()
    with pytest.raises(InputError, match="format of the plot"):
        save_figure(bars, tmp_path / "model.json")


def test_plot_errors_name_the_missing_input(ensemble, monkeypatch):
    with pytest.raises(InputError, match="no splits"):
        plot_importance(replace(ensemble, trees=[]))
    with pytest.raises(InputError, match="--valid"):
        plot_learning_curves(replace(ensemble, history={}))
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(InputError, match=r"ooc-boost\[plot\]"):
        plot_importance(ensemble)
