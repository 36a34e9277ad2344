import json
import shlex
import subprocess
import sys
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest

import ooc_boost
from ooc_boost import Model
from ooc_boost.cli.main import COMMANDS, parse_arguments
from tests.datasets import get_comparable_trees

TRAIN = "train", "train.parquet", "--label", "yes", "--model", "m.json"


def test_flags_a_config_and_the_api_give_identical_trees(cli, files):
    flags = (
        "--n-estimators 3 --learning-rate 0.1 --lambda 2 --subsample 0.8 --seed 7 --monotone-constraints x0=1"
    )
    assert cli(*TRAIN, *flags.split()).status == 0
    settings = {"rounds": 3, "eta": 0.1, "reg_lambda": 2, "subsample": 0.8, "seed": 7}
    from_python = ooc_boost.train("train.parquet", label="yes", monotone_constraints={"x0": 1}, **settings)
    assert get_comparable_trees(Model.load("m.json")) == get_comparable_trees(from_python)
    lines = [f"{name} = {value}" for name, value in {**settings, "seed": 1}.items()]
    Path("c.toml").write_text("\n".join([*lines, "label = 'yes'", "monotone_constraints = {x0 = 1}"]))
    assert cli("train", "train.parquet", "--model", "c.json", "--config", "c.toml", "--seed", 7).status == 0
    assert Path("c.json").read_bytes() == Path("m.json").read_bytes()


def test_train_eval_and_predict_agree(cli, trained):
    assert (trained["objective"], trained["rounds"]) == ("binary:logistic", 4)
    logloss = pytest.approx(trained["metrics"]["valid-logloss"])
    fields = cli("eval", "m.json", "test.parquet", "--json").json
    assert (fields["metrics"], fields["rows"]) == ({"logloss": logloss}, 500)
    assert (
        cli("predict", "m.json", "test.parquet", "--output", "p.csv", "--keep", "yes", "--json").json["rows"]
        == 500
    )
    written = pyarrow.csv.read_csv("p.csv").to_pydict()
    assert list(written) == ["yes", "prediction", "probability"]
    assert written["probability"] == pytest.approx(Model.load("m.json").predict("test.parquet"))
    assert (
        cli("predict", "m.json", "test.parquet", "--output", "p.csv", "--leaves", "--keep", "yes").status == 0
    )
    assert pyarrow.csv.read_csv("p.csv").column_names == ["yes", "leaf_0", "leaf_1", "leaf_2", "leaf_3"]


def test_results_go_to_standard_output_and_messages_to_standard_error(cli, files):
    valid = "--valid", "test.parquet", "--valid", "train.parquet"
    result = cli(*TRAIN, "--rounds", 2, *valid, "--log", "log")
    assert [line.split()[0] for line in result.out.splitlines()] == [
        "Saved",
        "valid1-logloss",
        "valid2-logloss",
    ]
    for message in ("ooc-stores/train-", "The objective is binary:logistic", "The rounds took"):
        assert message in result.err
    lines = [json.loads(line) for line in Path("log").read_text().splitlines()]
    assert [line["round"] for line in lines] == [1, 2]
    assert lines[0].keys() >= {"metrics", "seconds", "passes", "bytes_read", "shard_waits"}
    assert cli(*TRAIN, "--rounds", 2, "--ignore", "x19", "--quiet").err == ""  # Its dates get a warning.


def test_cv(cli, files):
    printed = cli("cv", "train.parquet", "--label", "yes", "--folds", 3, "--rounds", 2, "--json").json
    assert printed["folds"] == ooc_boost.cv("train.parquet", label="yes", folds=3, rounds=2).scores
    assert printed["metrics"]["logloss"] == pytest.approx(sum(printed["folds"]["logloss"]) / 3)


def test_an_undefined_metric_is_null_in_json(cli, trained):
    table = pyarrow.parquet.read_table("test.parquet")
    pyarrow.parquet.write_table(table.filter(table["yes"]), "positive.parquet")
    assert cli("eval", "m.json", "positive.parquet", "--eval-metric", "auc", "--json").json["metrics"] == {
        "auc": None
    }


def test_inspecting_a_model(cli, trained):
    model = Model.load("m.json")
    text = cli("inspect", "m.json", "--by", "count", "--top", 2).out
    assert [line.split()[0] for line in text.splitlines()[-2:]] == list(model.importance("count"))[:2]
    assert "false, true" in text
    assert cli("inspect", "m.json", "--tree", 3, "--depth", 2).out == model.tree(3, 2) + "\n"
    fields = cli("inspect", "m.json", "--json", "--plot-importance", "i.svg", "--plot-curve", "c.pdf").json
    assert len(fields["importance"]) == len(model.importance())
    assert b"<svg" in Path("i.svg").read_bytes()
    assert Path("c.pdf").read_bytes().startswith(b"%PDF")
    assert cli("inspect", "m.json", "--tree", 4).status == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "COMMAND"),
        ("trian", "invalid choice"),
        ("train train.parquet --label yes", "required: --model"),
        ("train train.parquet --label yes --model m.json --max-dept 3", "Did you mean '--max-depth'"),
        ("train train.parquet --label yes --model m.json --eta fast", "must be a number"),
        ("train train.parquet --label yes --model m.json --memory 64MiB", "The least that works is --memory"),
        ("train train.parquet --label yes --model m.json --eval-metric acu", "Did you mean 'auc'"),
        ("train train.parquet --label yes --model m.json --config absent.toml", "absent.toml"),
        ("train train.parquet --label yes --model absent/m.json", "absent is not a writable directory"),
        ("train train.parquet --label yse --model m.json", "'yse'"),
        ("train absent.csv --model m.json", "absent.csv"),
        ("eval train.parquet test.parquet", "not a model"),
        ("demo --rows many", "whole number"),
        ("demo --keep .", "new or empty directory"),
    ],
)
def test_wrong_usage_ends_with_status_2_and_a_short_message(cli, files, command, message):
    result = cli(*command.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert len(result.err.partition("error:")[2].splitlines()) <= 2
    assert not Path("m.json").exists()


def test_a_damaged_store_ends_with_status_1(cli, files):
    ooc_boost.ingest("train.parquet", "store", label="yes")
    next(Path("store").rglob("blocks-*")).write_bytes(b"something else")
    assert cli("train", "store", "--model", "m.json").status == 1


def test_an_interruption_ends_with_status_130(cli, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("ooc_boost.api.train", raise_interrupt)
    assert cli(*TRAIN).status == 130


def test_the_demo_learns_from_two_shards_and_cleans_up(cli):
    assert cli("demo", "--rows", 8000, "--scratch", "scratch", "--json").json["metrics"]["auc"] > 0.75
    assert list(Path().rglob("*")) == [Path("scratch")]
    assert cli("demo", "--rows", 2000, "--keep", "kept").status == 0
    assert {path.name for path in Path("kept").iterdir()} >= {"disk1", "disk2", "store", "model.json"}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_help_has_examples_that_parse(cli, command):
    assert f"ooc-boost {command.examples[0]}" in cli(command.name, "--help").out
    for example in command.examples:
        assert parse_arguments(shlex.split(example)).command is command


def test_the_module_runs_as_a_program():
    printed = subprocess.check_output([sys.executable, "-m", "ooc_boost", "--version"], text=True)
    assert printed == f"ooc-boost {ooc_boost.__version__}\n"
