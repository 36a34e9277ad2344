"""Keys of XGBoost, LightGBM and scikit-learn that are not settings."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import xgboost

import ooc_boost
from ooc_boost.errors import InputError, OocBoostWarning
from ooc_boost.params import Settings
from tests.datasets import get_comparable_trees

MATRIX = np.random.default_rng(0).normal(size=(200, 3))
DATA = MATRIX, MATRIX[:, 0] * MATRIX[:, 1]
NEUTRAL_KEYS = {
    "verbosity": 0,
    "device": "cpu",
    "booster": "gbtree",
    "enable_categorical": True,
    "validate_parameters": "1",
    "multi_strategy": "one_output_per_tree",
    "lambdarank_pair_method": "topk",
    "n_jobs": -1,
}


def train_trees(**settings):
    return get_comparable_trees(ooc_boost.train(DATA, rounds=2, **settings))


def test_neutral_keys_neither_warn_nor_change_the_trees():
    with warnings.catch_warnings(action="error", category=OocBoostWarning):
        assert train_trees(**NEUTRAL_KEYS) == train_trees()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("device", "cuda:1", "runs on the CPU"),
        ("tree_method", "gpu_hist", "runs on the CPU"),
        ("use_label_encoder", False, "ignored, as in XGBoost"),
        ("skip_drop", 0.5, "dart only"),
    ],
)
def test_keys_without_effect_warn(key, value, message):
    with pytest.warns(OocBoostWarning, match=f"{key} is .*{message}"):
        assert train_trees(**{key: value}) == train_trees()


@pytest.mark.parametrize("key", ["silent", "verbose", "use_label_encoder", "predictor", "n_gpus"])
def test_xgboost_ignores_the_keys_that_the_warning_says(key):
    assert "as in XGBoost" in Settings.read({key: 1}).warnings[0]
    # XGBoost's verbosity is global, and other tests lower it.
    with xgboost.config_context(verbosity=1), pytest.warns(UserWarning, match=f'"{key}".* not used'):
        xgboost.train({key: 1, "nthread": 1}, xgboost.DMatrix(*DATA, nthread=1), 1)


def test_the_generic_keys_of_xgboost_are_accepted_at_their_defaults():
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(*DATA, nthread=1), 1)
    learner = json.loads(booster.save_config())["learner"]
    defaults = learner["generic_param"] | learner["gradient_booster"]["dart_train_param"]
    defaults |= learner["gradient_booster"]["updater"][0]["hist_train_param"]
    del defaults["rng_state"]
    for key, value in defaults.items():
        assert Settings.read({key: value}).params == Settings.read({}).params


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("booster", "dart", "another pass"),
        ("booster", "gblinear", "linear model"),
        ("rate_drop", 0.1, "dart drops"),
        ("device", "cpux", "Did you mean 'cpu'"),
        ("process_type", "update", "cannot be updated"),
        ("multi_strategy", "multi_output_tree", "one output"),
        ("ndcg_exp_gain", False, "always 2^label"),
        ("num_leaves", 31, "LightGBM's name. Use max_leaves, with grow_policy=lossguide"),
        ("min_child_samples", 20, "hessian sum instead of the row count"),
        ("feature_fraction", 0.5, "Use colsample_bytree."),
        ("max_features", 0.5, "scikit-learn's name. Use colsample_bynode."),
        ("verbosty", 0, "Did you mean 'verbosity'"),
        ("Learning_Rate", 0.1, "Did you mean 'learning_rate'"),
    ],
)
def test_errors_give_the_reason_or_the_equivalent(key, value, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Settings.read({key: value})


@pytest.mark.parametrize("key", ["min_depth", "extra_trees", "max_drop", "cat_smooth", "path_smooth"])
def test_unrelated_names_get_no_suggestion(key):
    with pytest.raises(InputError, match=f"^Unknown setting '{key}'.$"):
        Settings.read({key: 1})


def test_flags_and_config_files(cli):
    Path("data.csv").write_text("x,y\n" + "".join(f"{index},{index % 3}\n" for index in range(30)))
    Path("config.toml").write_text('booster = "gbtree"\nsilent = true\n')
    command = "train", "data.csv", "--label", "y", "--model", "m.json", "--rounds", 1
    result = cli(*command, "--device", "cuda", "--verbosity=0", "--config", "config.toml")
    assert result.status == 0
    assert "warning: device is 'cuda'" in result.err
    assert "warning: silent is True" in result.err
    for flags, message in [(["--booster", "dart"], "another pass"), (["--lambda-l2", "1"], "Use reg_lambda")]:
        result = cli(*command, *flags)
        assert result.status == 2
        assert message in result.err
