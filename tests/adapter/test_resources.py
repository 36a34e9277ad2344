"""The adapter trains ooc_boost's trees, reuses and removes its stores, and names what it refuses."""

import gc
import os
import pickle
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone

import ooc_boost
from ooc_boost import xgboost as xgb
from ooc_boost.errors import InputError, OocBoostWarning
from ooc_boost.sklearn import OOCBoostRegressor
from tests.datasets import get_comparable_trees

X = np.random.default_rng(0).normal(size=(900, 3)).astype(np.float32)
Y = X[:, 0] * X[:, 1] + X[:, 2]


def train(params=(), labels=Y, **options):
    return xgb.train(dict(params), xgb.DMatrix(X, labels), 1, **options)


def compute_squared_error_gradients(margins, data):
    return margins - data.get_label(), np.ones_like(margins)


@pytest.mark.parametrize(
    "params",
    [
        {"subsample": 0.6, "colsample_bynode": 0.7, "seed": 4},
        {"tree_method": "exact", "gamma": 1},
        {"grow_policy": "lossguide", "max_leaves": 9, "max_depth": 0, "eta_schedule": (0.5, 0.2)},
        {"objective": "reg:absoluteerror"},
        {"subsample": 0.5, "sampling_method": "gradient_based", "resample_interval": 3},
    ],
)
def test_the_trees_are_those_of_train(params):
    dtrain, log = xgb.DMatrix(X, Y), {}
    booster = xgb.train(params, dtrain, 5, evals=[(dtrain, "valid")], evals_result=log, verbose_eval=False)
    expected = ooc_boost.train((X, Y), valid=(X, Y), rounds=5, threads=1, **params)
    assert get_comparable_trees(booster) == get_comparable_trees(expected)
    assert list(log["valid"].values()) == [pytest.approx(*expected.history.values())]


def test_supplied_gradients_with_spilled_row_state_and_sampling(thresholds):
    params = {"subsample": 0.6, "base_score": 0.5, "block_rows": 128}
    expected = ooc_boost.train((X, Y), rounds=3, **params)
    thresholds(optional_training_bytes=0)
    booster = xgb.train(params, xgb.DMatrix(X, Y), 3, obj=compute_squared_error_gradients)
    assert get_comparable_trees(booster) == get_comparable_trees(expected)


def test_feature_weights_and_missing_reach_the_training():
    marked = np.where(X > 1, -9, X)
    options = {"colsample_bynode": 0.4, "feature_weights": [0, 1, 3], "missing": -9, "n_estimators": 3}
    expected = OOCBoostRegressor(**options).fit(marked, Y)
    actual = xgb.XGBRegressor(**options).fit(marked, Y)
    assert get_comparable_trees(actual.get_booster()) == get_comparable_trees(expected.model_)
    assert (actual.predict(marked) == expected.predict(np.where(X > 1, np.nan, X))).all()


def test_a_matrix_is_ingested_once_and_its_store_is_removed():
    def list_stores():
        return sorted(Path("scratch").glob("*/store"))

    thread_count = threading.active_count()
    values = X.copy()
    dtrain = xgb.DMatrix(values, Y)
    values[:] = 0
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(
            lambda _, data=dtrain: xgb.train({"scratch": "scratch"}, data, 2), range(2)
        )
    assert get_comparable_trees(first) == get_comparable_trees(second)
    assert first.get_score()
    (store,) = list_stores()
    xgb.train({"scratch": "scratch", "max_depth": 2}, dtrain, 2)
    assert list_stores() == [store]
    assert threading.active_count() == thread_count

    dtrain.set_label(-Y)
    negated = xgb.train({"scratch": "scratch"}, dtrain, 2)
    assert negated.inplace_predict(X) == pytest.approx(-first.inplace_predict(X), abs=1e-5)
    del dtrain
    gc.collect()
    assert list(Path("scratch").iterdir()) == []


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_matrix_outlives_a_change_of_directory_and_its_scratch_directory(tmp_path, monkeypatch):
    dtrain = xgb.DMatrix(X, Y)
    expected = get_comparable_trees(xgb.train({"scratch": "scratch"}, dtrain, 1))
    monkeypatch.chdir("scratch")
    assert get_comparable_trees(xgb.train({}, dtrain, 1)) == expected
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("scratch")
    del dtrain


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_leaves_the_store():
    dtrain = xgb.DMatrix(X, Y)
    store = dtrain.ingest({}).store
    if (pid := os.fork()) == 0:
        del dtrain
        gc.collect()
        os._exit(0)
    os.waitpid(pid, 0)
    assert store.n_rows == 900


def test_a_loop_over_update_outlasts_its_memory_plan():
    dtrain = xgb.DMatrix(X, Y)
    booster = xgb.Booster({"max_depth": 2}, [dtrain])
    booster.planned_round_count = 2
    for iteration in range(5):
        booster.update(dtrain, iteration)
    expected = xgb.train({"max_depth": 2}, dtrain, 5).predict(dtrain)
    assert pickle.loads(pickle.dumps(booster)).predict(dtrain) == pytest.approx(expected, abs=1e-4)


def test_tables_arrays_and_stores_are_interchangeable():
    frame = pd.DataFrame(X, columns=list("abc"), index=np.arange(900)[::-1] * 2)
    stored = xgb.DMatrix(ooc_boost.ingest((frame.reset_index(drop=True), Y), "store"))
    matrices = [stored, xgb.DMatrix(frame, Y), xgb.DMatrix(pl.from_pandas(frame), Y)]
    expected = xgb.train({}, xgb.DMatrix(X, Y), 4).inplace_predict(X)
    for first, second in zip(matrices, matrices[1:] + matrices[:1], strict=True):
        booster = xgb.train({}, second, 2, xgb_model=xgb.train({}, first, 2), evals=[(matrices[1], "frame")])
        assert booster.predict(first) == pytest.approx(expected, abs=1e-4)
        assert booster.to_model().predict(frame[["c", "a", "b"]]) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="their order differs"):
        booster.inplace_predict(frame[["c", "a", "b"]])


def test_continuation_drops_the_previous_best_iteration():
    first = xgb.XGBRegressor(early_stopping_rounds=1, learning_rate=1)
    first.fit(X[:300], Y[:300], eval_set=[(X[300:], Y[300:])], verbose=False)
    second = clone(first).set_params(early_stopping_rounds=None, n_estimators=2).fit(X, Y, xgb_model=first)
    assert second.apply(X).shape[1] == first.best_iteration + 4


@pytest.mark.parametrize("key", ["n_estimators", "early_stopping_rounds", "missing", "silent"])
def test_keys_that_xgboost_ignores_warn(key):
    with pytest.warns(OocBoostWarning, match=f"{key} .* ignored"):
        assert get_comparable_trees(train({key: 3})) == get_comparable_trees(train())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train({"booster": "dart"}), "dart"),
        (lambda: train({"max_dept": 2}), "Did you mean 'max_depth'"),
        (lambda: train({"valid_fraction": 0.2}), "valid_fraction is not a parameter"),
        (lambda: train({"eta": 0.1, "learning_rate": 0.2}), "are one parameter"),
        (lambda: train({"objective": "binary:hinge"}), "binary:hinge"),
        (lambda: train({"objective": "binary:logistic"}, 1 + (Y > 0)), "labels from 0 to 1"),
        (lambda: train({"objective": "multi:softprob"}, Y > 0), "needs num_class"),
        (lambda: train({"num_class": 2}, 1 + (Y > 0)), "whole numbers from 0 to 1"),
        (lambda: train(labels=X), "several targets"),
        (lambda: train(labels=None), "no label"),
        (lambda: train(early_stopping_rounds=2), "Pass evals"),
        (lambda: train(obj=lambda margins, _: (margins[1:], margins[1:])), "shape (900,)"),
        (lambda: train(obj=lambda margins, _: (margins, -margins)), "negative hessian"),
        (
            lambda: train(
                {"subsample": 0.5, "sampling_method": "gradient_based", "resample_interval": 2},
                obj=compute_squared_error_gradients,
            ),
            "resample_interval=1",
        ),
        (lambda: train().predict(xgb.DMatrix(X), pred_interactions=True), "pred_interactions"),
        (lambda: train().predict(xgb.DMatrix(X), iteration_range=(0, 2)), "iteration_range"),
        (lambda: train().inplace_predict(X[:, :2]), "2 columns"),
        (lambda: train().trees_to_dataframe(), "does not support Booster.trees_to_dataframe"),
        (lambda: xgb.train({"max_bin": 9}, xgb.QuantileDMatrix(X, Y, max_bin=8)), "max_bin is 9"),
        (lambda: xgb.DMatrix(X).save_binary("file"), "does not support DMatrix.save_binary"),
        (lambda: xgb.DMatrix("data.csv?format=csv"), "ooc_boost.ingest"),
        (lambda: xgb.DMatrix(pd.DataFrame({"day": pd.to_datetime(["2025-01-01"])})), "Column 'day'"),
        (lambda: xgb.DMatrix(X, label_lower_bound=Y), "survival:aft"),
        (lambda: xgb.train({}, xgb.DMatrix(X, Y, feature_types="c")), "whole numbers from 0"),
        (
            lambda: xgb.train({}, xgb.DMatrix(pd.DataFrame({"f0": pd.Categorical(1 + (Y > 0))}), Y)).predict(
                xgb.DMatrix(np.ones((1, 1)), feature_types="c", feature_names=["f0"])
            ),
            "trained on category names",
        ),
        (lambda: xgb.plot_tree, "does not support plot_tree"),
        (lambda: xgb.XGBClassifier().fit(X, 1 + (Y > 0)), "OOCBoostClassifier"),
        (lambda: xgb.XGBRanker().fit(X, Y > 0), "needs qid or group"),
    ],
)
def test_refusals_name_their_subject(call, message):
    with pytest.raises((InputError, AttributeError), match=re.escape(message)):
        call()
