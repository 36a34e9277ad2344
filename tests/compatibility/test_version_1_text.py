"""Stores and models of version 0.1.0 keep its rules for text. Never regenerate `golden_text/`.

0.1.0 made `store` and `model.json` with `train train.csv --label y --categorical code --rounds 3
--max-categories 3`. predictions.json has its output for train.csv, from that model, and from one of 3 rounds
that it trained after appending the first 7 rows again.
"""

import json
import shutil
from pathlib import Path

import pytest

import ooc_boost

pytestmark = pytest.mark.filterwarnings("ignore::ooc_boost.OocBoostWarning")


@pytest.fixture
def expected(tmp_path):
    shutil.copytree(Path(__file__).with_name("golden_text"), tmp_path, dirs_exist_ok=True)
    return json.loads(Path("predictions.json").read_text())


def test_the_model_keeps_its_predictions_for_the_values_of_training(expected):
    assert ooc_boost.Model.load("model.json").predict("train.csv").tolist() == expected["model"]


def test_appended_rows_are_read_as_the_earlier_ones_were(expected):
    Path("new.csv").write_text("".join(Path("train.csv").read_text().splitlines(keepends=True)[:8]))
    store = ooc_boost.ingest("new.csv", "store", append=True)
    assert ooc_boost.train(store, rounds=3).predict("train.csv").tolist() == expected["appended"]


def test_a_continued_model_reads_files_by_the_rules_of_its_first_trees(expected):
    settings = {"init_model": "model.json", "rounds": 2}
    from_store = ooc_boost.train("store", **settings).predict("train.csv")
    assert ooc_boost.train("train.csv", **settings).predict("train.csv").tolist() == from_store.tolist()
