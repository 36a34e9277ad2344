import numpy as np
import pandas as pd
import pytest

from ooc_boost import cv, fold_numbers, ingest, train
from ooc_boost.errors import InputError
from tests.datasets import get_comparable_trees
from tests.selection.tables import create_frame

FRAME = create_frame().sample(frac=1, random_state=0).reset_index(drop=True)
FRAME["month"] = [f"2025-{row // 100 + 1:02d}" for row in FRAME["row"]]
SETTINGS = {"rounds": 2, "max_depth": 3, "threads": 2}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return ingest(FRAME, tmp_path_factory.mktemp("data") / "store", label="y", block_rows=250)


@pytest.mark.parametrize(
    "folding", [{"fold_column": "customer"}, {"time_column": "day"}, {"fold_by": "stratified"}]
)
def test_cv_equals_training_each_fold_alone(store, folding):
    column = folding.get("fold_column") or folding.get("time_column")
    folds = fold_numbers(store, 3, **folding)
    for fold, model in enumerate(cv(store, folds=3, **folding, **SETTINGS).models):
        assert column not in model.feature_names
        rows = folds < fold if "time_column" in folding else folds != fold
        expected = train(store.subset(rows), valid=store.subset(folds == fold), ignore=column, **SETTINGS)
        assert get_comparable_trees(model) == get_comparable_trees(expected)
        assert model.scores["holdout-rmse"] == pytest.approx(expected.scores["valid-rmse"])


def test_valid_where_holds_out_its_rows(store):
    condition = "day >= '2025-02-10' or country == 'DE'"
    is_held_out = FRAME.eval(condition).to_numpy()
    model = train(store, valid_where=condition, early_stopping_rounds=5, **SETTINGS)
    assert get_comparable_trees(model) == get_comparable_trees(train(store.subset(~is_held_out), **SETTINGS))
    filtered = train(store, where="member", valid_where=condition, **SETTINGS)
    expected = filtered.evaluate(FRAME[is_held_out & FRAME["member"]]).metrics["rmse"]
    assert filtered.scores["holdout-rmse"] == pytest.approx(expected)


@pytest.mark.parametrize("column", ["customer", "serial", "stock", "unit price"])
def test_groups_stay_whole_and_folds_are_balanced(store, column):
    folds = fold_numbers(store, 4, fold_column=column, where="count > 0")
    assert ((folds >= 0) == (FRAME["count"] > 0)).all()
    groups = FRAME.assign(fold=folds).query("fold >= 0").groupby(column, dropna=False)["fold"]
    assert groups.nunique().max() == 1
    assert np.ptp(np.bincount(folds[folds >= 0])) <= groups.size().max()
    assert (folds != fold_numbers(store, 4, fold_column=column, where="count > 0", seed=1)).any()


def test_many_groups_are_hashed_and_as_many_as_folds_are_taken_in_order():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"id": rng.integers(9000, size=20_000), "part": rng.integers(3, size=20_000), "y": 1.0}
    )
    store = ingest(frame, "store", label="y", block_rows=3000)
    folds = fold_numbers(store, 4, fold_column="id")
    assert pd.Series(folds).groupby(frame["id"]).nunique().max() == 1
    assert np.bincount(folds) == pytest.approx(5000, rel=0.1)
    np.testing.assert_array_equal(fold_numbers(store, 3, fold_column="part"), frame["part"])
    with pytest.raises(InputError, match="3 distinct values, and 4 folds"):
        fold_numbers(store, 4, fold_column="part")


@pytest.mark.parametrize("column", ["day", "row", "month"])
def test_time_folds_follow_each_other(store, column):
    folds = fold_numbers(store, 3, time_column=column)
    times = FRAME[column].groupby(folds)
    assert (times.max().to_numpy()[:-1] < times.min().to_numpy()[1:]).all()
    assert times.size().tolist() == [300] * 4


def test_valid_fraction_holds_out_the_latest_times(store):
    model = train(store, time_column="day", feature=["day", "x"], valid_fraction=0.25, **SETTINGS)
    assert list(model.feature_names) == ["day", "x"]
    expected = model.evaluate(FRAME.query("day >= '2025-02-10'")).metrics["rmse"]
    assert model.scores["holdout-rmse"] == pytest.approx(expected)


@pytest.mark.parametrize("label", ["y", "customer"])
def test_stratified_folds_divide_each_class_evenly(store, label):
    folds = fold_numbers(store, 5, fold_by="stratified", label=label)
    counts = pd.crosstab(FRAME[label], folds).to_numpy()
    assert counts.shape[1] == 5
    assert np.ptp(counts, axis=1).max() <= 1
    assert np.ptp(counts.sum(axis=0)) <= 1
    assert (folds != fold_numbers(store, 5, fold_by="stratified", label=label, seed=1)).any()


def test_a_stratified_holdout_has_the_same_fraction_of_each_class(store):
    def count_positives(prediction, label, weight):
        return label

    settings = {"label": "member", "fold_by": "stratified", "valid_fraction": 0.15, "rounds": 1}
    model = train(store, custom_metrics=[count_positives], **settings)
    assert model.scores["holdout-count_positives"] == pytest.approx(FRAME["member"].mean(), abs=1 / 180)


def test_a_query_group_follows_its_first_row():
    frame = FRAME.assign(query=np.arange(len(FRAME)) // 7, y=FRAME["count"] % 3)
    store = ingest(frame, "store", label="y", group="query", block_rows=250)
    for column in ("customer", "query"):
        folds = fold_numbers(store, 3, fold_column=column)
        assert pd.Series(folds).groupby(frame["query"]).nunique().max() == 1
        assert set(folds) == {0, 1, 2}
