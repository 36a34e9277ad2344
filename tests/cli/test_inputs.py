"""Kinds of input, from the file through training and the saved model to predictions."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import xgboost

from ooc_boost import Model


@pytest.fixture
def fit(cli):
    def run(name, lines, *flags):
        Path(name).write_text("".join(f"{line}\n" for line in lines))
        label = ("--label", "y") if name.endswith(".csv") else ()
        return cli("train", name, "--model", "m.json", "--rounds", 10, *label, *flags)

    return run


@pytest.fixture
def predict(cli):
    def run(name, lines=None, *flags):
        if lines is not None:
            Path(name).write_text("".join(f"{line}\n" for line in lines))
        result = cli("predict", "m.json", name, "--output", "p.csv", *flags)
        assert result.status == 0, result.err
        with Path("p.csv").open() as file:
            return {name: values for name, *values in zip(*csv.reader(file), strict=True)}

    return run


def parse_floats(texts):
    return list(map(float, texts))


@pytest.mark.parametrize(("low", "high"), [("-1", "+1"), ("0", "1"), ("1", "2"), ("0.5", "2.5")])
def test_two_numeric_labels(fit, predict, low, high):
    assert fit("a.libsvm", [f"{high} 1:1", f"{low} 1:2"] * 20).status == 0
    columns = predict("b.libsvm", ["0 1:1 9:5", "0 1:2"])
    assert columns["prediction"] == [high.lstrip("+"), low]
    assert parse_floats(columns["probability"]) == pytest.approx([1, 0], abs=0.1)


def test_classes_from_1_to_7(fit, predict):
    labels = [str(label) for label in range(1, 8)]
    assert (
        fit(
            "a.libsvm", [f"{label} 0:{label}" for label in labels] * 20, "--objective", "multi:softprob"
        ).status
        == 0
    )
    columns = predict("a.libsvm")
    assert list(columns) == ["prediction", *(f"probability_{label}" for label in labels)]
    assert columns["prediction"] == labels * 20


@pytest.mark.parametrize("labels", [["spam", "ham"], ["true", "false"], ["Zürich", "Åre", "New York"]])
def test_text_labels(cli, fit, predict, labels):
    assert fit("a.csv", ["x,y", *[f"{x},{label}" for x, label in enumerate(labels)] * 20]).status == 0
    assert predict("b.csv", ["x", *range(len(labels))])["prediction"] == labels
    Path("c.csv").write_text(f"x,y\n0,{labels[0]}\n1,other\n")
    for result in (
        cli("eval", "m.json", "c.csv"),
        fit("a2.csv", Path("a.csv").read_text().splitlines(), "--valid", "c.csv"),
    ):
        assert result.status == 2
        assert "c.csv, line 3" in result.err


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["x,y", "1,5"], [5]),
        (["x,y", "1,1", "2,1", "3,1"], [1, 1, 1]),
        (["x,z,y", "1,a,1", "1,a,2", "1,a,6"], [3, 3, 3]),
    ],
    ids=["one row", "one label", "constant columns"],
)
def test_data_with_nothing_to_learn_gives_the_mean(fit, predict, lines, expected):
    assert fit("a.csv", lines).status == 0
    assert parse_floats(predict("a.csv")["prediction"]) == pytest.approx(expected)


def test_one_class_of_0_and_1_is_predicted(fit, predict):
    assert fit("a.csv", ["x,y", "1,1", "2,1"], "--objective", "binary:logistic").status == 0
    assert predict("a.csv")["prediction"] == ["1", "1"]


@pytest.mark.parametrize(
    ("name", "lines", "flags", "message"),
    [
        ("a.libsvm", [], "", "empty|no rows"),
        ("a.csv", ["x,y"], "", "no rows"),
        ("a.csv", ["y", "1", "2"], "", "no feature"),
        ("a.libsvm", ["1", "2"], "", "no feature"),
        ("a.csv", ["x,y", ",1", ",2"], "", "no feature"),
        ("a.csv", ["x,y", "1,a", "2,a"], "", "1 distinct value"),
        ("a.csv", ["x,y", "1,a", "2,b"], "--objective reg:squarederror", "labels are text"),
        ("a.csv", ["x,y", "1,0", "2,1", "3,2"], "--objective binary:logistic", "multi:softprob"),
        ("a.csv", ["x,y", "1,1", "2,-1"], "--objective count:poisson", "a.csv, line 3"),
        ("a.libsvm", ["# note", "1 1:1", "0 1:2"], "--objective reg:gamma", "a.libsvm, line 3"),
        ("a.csv", ["x,y", "1,0.5", "2,1.5"], "--objective reg:logistic", "a.csv, line 3"),
        ("a.csv", ["x,y", "1,1", "2,", "3,2"], "", "a.csv, line 3.*--drop-unlabelled"),
        ("a.csv", ["x,w,y", "1,1,1", "2,-1,2"], "--weight w", "a.csv, line 3"),
        ("a.csv", ["x,y", "1,1", "2,2"], "--objective rank:ndcg", "--group"),
        ("a.csv", ["x,y", "1,1e300", "2,2", "3,4"], "", "a.csv, (line 2|row 1)"),
    ],
)
def test_data_that_cannot_be_learned_from_is_refused(fit, name, lines, flags, message):
    result = fit(name, lines, *flags.split())
    assert result.status == 2
    assert re.search(message, result.err.partition("error:")[2])


def test_a_label_out_of_range_in_a_store_or_in_validation_data_is_located(cli, fit):
    assert fit("a.csv", ["x,y", "1,1", "2,-1", "3,5"], "--store", "store").status == 0
    assert "a.csv, row 2" in cli("train", "store", "--model", "m.json", "--objective", "count:poisson").err
    result = fit("b.csv", ["x,y", "1,1", "2,3"], "--objective", "count:poisson", "--valid", "a.csv")
    assert "a.csv, line 3" in result.err


@pytest.mark.parametrize("low", [20180130, 16777216, 1_700_000_000])
def test_neighbouring_large_values_are_told_apart_after_saving_and_loading(fit, predict, low):
    assert fit("a.csv", ["day,y", *[f"{low},no", f"{low + 1},yes"] * 20]).status == 0
    assert predict("a.csv")["prediction"] == ["no", "yes"] * 20


def test_an_unseen_category_goes_with_the_unlisted_ones(fit, predict):
    assert (
        fit("a.csv", ["town,y", *["Oslo,1", "Rome,5", "Lima,9"] * 20], "--rounds", 1, "--max-depth", 1).status
        == 0
    )
    (listed,) = Model.load("m.json").ensemble.trees[0].categories.values()
    unseen, *seen = predict("b.csv", ["extra,town", "1,Kyiv", "1,Oslo", "1,Rome", "1,Lima"])["prediction"]
    assert seen.count(unseen) == 3 - len(listed)


def test_a_missing_feature_column_is_named(cli, fit):
    fit("a.csv", ["x,z,y", *["1,1,1", "2,1,5", "1,2,9"] * 5])
    Path("b.csv").write_text("x\n1\n")
    result = cli("predict", "m.json", "b.csv", "--output", "p.csv")
    assert (result.status, "'z'" in result.err, Path("p.csv").exists()) == (2, True, False)


def test_absent_is_missing_unless_it_is_declared_zero(fit, predict):
    lines = ["1 1:0 2:5", "3 2:5", "7 1:-1 2:5", "9 1:1 2:5"] * 20
    assert fit("a.libsvm", lines, "--eta", 1).status == 0
    assert parse_floats(predict("a.libsvm")["prediction"][:4]) == pytest.approx([1, 3, 7, 9], abs=0.01)
    assert fit("a.libsvm", lines, "--eta", 1, "--absent", "zero").status == 0
    assert parse_floats(predict("a.libsvm")["prediction"][:4]) == pytest.approx([2, 2, 7, 9], abs=0.01)
    rows = np.array([[np.nan, 0, 5], [np.nan, np.nan, 5]])
    assert xgboost.Booster(model_file="m.json").inplace_predict(rows) == pytest.approx([2, 2], abs=0.01)


def test_hashed_indices(fit, predict):
    assert fit("a.libsvm", ["1 4177197833204390623:1", "0 4177197833204390624:1"] * 20).status == 0
    assert predict("a.libsvm")["prediction"] == ["1", "0"] * 20


def test_an_offset_replaces_the_base_score(cli, fit, predict):
    rows = [f"{x},{np.log(years)},{years * (1 + 2 * x)}" for x in (0, 1) for years in (1, 2, 4)] * 20
    flags = (
        "--offset",
        "exposure",
        "--objective",
        "count:poisson",
        "--eta",
        1,
        "--rounds",
        20,
        "--valid",
        "a.csv",
    )
    scores = fit("a.csv", ["x,exposure,y", *rows], *flags, "--json").json["metrics"]
    assert list(cli("eval", "m.json", "a.csv", "--json").json["metrics"].values()) == list(scores.values())
    predicted = parse_floats(predict("b.csv", ["x,exposure", f"0,{np.log(10)}", "1,0"])["prediction"])
    assert predicted == pytest.approx([10, 3], rel=0.01)
    matrix = xgboost.DMatrix([[0], [1]], base_margin=[np.log(10), 0], feature_names=["x"])
    assert xgboost.Booster(model_file="m.json").predict(matrix) == pytest.approx(predicted)
    Path("c.csv").write_text("x\n1\n")
    assert "'exposure'" in cli("predict", "m.json", "c.csv", "--output", "p.csv").err


def test_qid_means_ranking(fit):
    lines = [f"{grade} qid:{query} 1:{grade}" for query in range(30) for grade in (0, 2, 1)]
    printed = fit("a.libsvm", lines, "--valid", "a.libsvm", "--json").json
    assert (printed["objective"], *printed["metrics"].values()) == ("rank:ndcg", pytest.approx(1))
