"""Early stopping with an initial model, and learning curves across a checkpoint."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ooc_boost
from ooc_boost.boosting.checkpoint import Checkpoint, TrainingState
from ooc_boost.errors import OocBoostWarning


def write_rows(path, seed, sign=1):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(size=600), "query": np.arange(600) // 100})
    frame.assign(y=(sign * frame["x"] + rng.normal(size=600) > 0).astype(int)).to_parquet(path)
    return path


def make_interrupt_callback(round_number):
    def raise_interrupt(report):
        if report.round == round_number:
            raise KeyboardInterrupt

    return raise_interrupt


@pytest.fixture
def initial():
    write_rows("valid.parquet", 1)
    write_rows("misleading.parquet", 2, sign=-1)
    return ooc_boost.train(write_rows("a.parquet", 0), label="y", rounds=3, max_depth=1, model="start.json")


def test_the_initial_model_wins_if_no_round_helps(initial, cli):
    (score,) = initial.evaluate("valid.parquet").metrics.values()
    flags = "--label y --init-model start.json --valid valid.parquet --early-stopping-rounds 4 --json"
    result = cli("train", "misleading.parquet", "--model", "m.json", *flags.split())
    assert (result.json["rounds"], result.json["metrics"]) == (3, pytest.approx({"valid-logloss": score}))
    assert f"The initial model scores valid-logloss {score:.6g}" in result.err
    assert "None of the 4 new rounds" in result.err
    model = ooc_boost.Model.load("m.json")
    assert model.scores == result.json["metrics"]
    np.testing.assert_array_equal(model.predict("valid.parquet"), initial.predict("valid.parquet"))


def test_the_initial_model_stays_a_candidate_after_resuming(initial):
    settings = {
        "label": "y",
        "init_model": "start.json",
        "valid": "valid.parquet",
        "early_stopping_rounds": 4,
    }
    with pytest.raises(KeyboardInterrupt):
        ooc_boost.train(
            "misleading.parquet", model="m.json", callbacks=[make_interrupt_callback(6)], **settings
        )
    assert Path("m.json.checkpoint").exists()
    for name in ("m.json", "whole.json"):
        with pytest.warns(OocBoostWarning, match="None of the 4 new rounds"):
            ooc_boost.train("misleading.parquet", model=name, **settings)
    assert Path("m.json").read_bytes() == Path("whole.json").read_bytes()


def test_rounds_that_help_are_kept_and_a_holdout_scores_the_initial_model(initial):
    settings = {"label": "y", "max_depth": 1, "valid_fraction": 0.4, "early_stopping_rounds": 4}
    model = ooc_boost.train("a.parquet", init_model=initial, **settings)
    assert model.n_rounds > 3
    assert model.scores["holdout-logloss"] < model.ensemble.initial_scores["holdout-logloss"]


def test_ndcg_keeps_the_definition_that_its_checkpoint_began_with(monkeypatch):
    settings = {"label": "y", "group": "query", "valid": write_rows("valid.parquet", 1), "rounds": 5}
    settings |= {"eval_metric": ["ndcg", "ndcg@32", "ndcg@100"], "model": "m.json"}
    write_rows("a.parquet", 0)

    def train_until(round_number):
        with pytest.raises(KeyboardInterrupt):
            ooc_boost.train("a.parquet", callbacks=[make_interrupt_callback(round_number)], **settings)

    train_until(3)
    history = ooc_boost.train("a.parquet", **settings).history
    assert history["valid-ndcg"] == history["valid-ndcg@100"] != history["valid-ndcg@32"]

    def save_without_default_top(self, state, save=Checkpoint.save):
        round_state = json.loads(json.dumps(state.round_state))
        del round_state["default_top"]
        save(self, TrainingState(state.models, round_state))

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_without_default_top)
        train_until(2)
    train_until(4)
    history = ooc_boost.train("a.parquet", **settings).history
    assert history["valid-ndcg"][1:] == history["valid-ndcg@32"][1:]
