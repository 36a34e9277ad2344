import numpy as np
import pytest

from ooc_boost import cv, fold_numbers, ingest, train
from ooc_boost.errors import InputError
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_table

ROW_COUNT = 3000
TABLE = make_mixed_table(ROW_COUNT)


def create_store(label, row_count=ROW_COUNT, **roles):
    table = TABLE if row_count == ROW_COUNT else make_mixed_table(row_count)
    return ingest(table, "store", label=label, ignore=get_ignored_columns(label, *roles.values()), **roles)


@pytest.mark.parametrize(
    ("label", "roles", "settings"),
    [
        ("y", {"weight": "w"}, {"subsample": 0.7, "colsample_bynode": 0.6}),
        ("y", {}, {"objective": "reg:absoluteerror"}),
        ("y", {}, {"subsample": 0.5, "sampling_method": "gradient_based"}),
        ("yes", {}, {"eval_metric": ["auc", "logloss"], "fold_by": "time"}),
        ("kind", {}, {"objective": "multi:softprob"}),
        ("kind", {"group": "query"}, {"fold_by": "group"}),
    ],
)
def test_cv_equals_training_each_fold_alone(label, roles, settings):
    store = create_store(label, **roles)
    fold_by = settings.get("fold_by", "hash")
    settings = {"rounds": 3, "max_depth": 4, "seed": 5, **settings}
    result = cv(store, folds=3, **settings)
    fold_indices = fold_numbers(store, 3, fold_by=fold_by, seed=5)
    for fold, model in enumerate(result.models):
        is_training_row = fold_indices < fold if fold_by == "time" else fold_indices != fold
        expected = train(store.subset(is_training_row), valid=store.subset(fold_indices == fold), **settings)
        assert get_comparable_trees(model) == get_comparable_trees(expected)
        for name, scores in result.scores.items():
            assert scores[fold] == pytest.approx(expected.scores[f"valid-{name}"], rel=1e-7)
    assert {name: curve[-1] for name, curve in result.history.items()} == pytest.approx(
        {name: np.mean(scores) for name, scores in result.scores.items()}
    )


def test_five_folds_read_within_150_percent_of_the_bytes_of_one_training():
    store = create_store("yes", 40_000)
    bytes_read = {}
    for run in (train, cv):
        rounds = []
        run(store, rounds=4, pin_pages=False, callbacks=[rounds.append])
        bytes_read[run] = sum(report.bytes_read for report in rounds)
    assert 0 < bytes_read[cv] <= 1.5 * bytes_read[train]


def test_folds_are_even_keep_groups_whole_and_follow_time():
    store = create_store("kind", group="query")
    by_hash, by_time = (fold_numbers(store, 4, fold_by=by) for by in ("group", "time"))
    same_query = np.diff(TABLE["query"].to_numpy()) == 0
    assert not np.diff(by_hash)[same_query].any()
    assert not np.diff(by_time)[same_query].any()
    assert (np.diff(by_time) >= 0).all()
    assert np.bincount(by_time + 1) == pytest.approx(ROW_COUNT / 5, rel=0.15)
    assert (by_hash != fold_numbers(store, 4, seed=1)).any()


@pytest.mark.parametrize(
    "rows", [slice(0, 1200, 2), (np.arange(ROW_COUNT) < 1200) & (np.arange(ROW_COUNT) % 2 == 0)]
)
def test_time_folds_divide_a_subset_evenly(rows):
    fold_indices = fold_numbers(create_store("y").subset(rows), 2, fold_by="time")
    assert fold_indices[rows].tolist() == [-1] * 200 + [0] * 200 + [1] * 200
    assert (fold_indices >= 0).sum() == 400


def test_rows_outside_a_subset_do_not_affect_the_model():
    altered_labels = np.where(np.arange(ROW_COUNT) < 2000, TABLE["y"].to_numpy(), 1000)
    other = ingest((TABLE.drop_columns(get_ignored_columns()), altered_labels), "other")
    first, second = (train(store.subset(slice(2000)), rounds=3) for store in (create_store("y"), other))
    assert first.predict(TABLE) == pytest.approx(second.predict(TABLE), abs=1e-5)


def test_a_subset_of_features():
    model = train(create_store("y").subset(features=["city", "x2", 0]), rounds=3)
    assert model.importance().keys() == {"city", "x2", "x0"}


def test_the_validation_fraction_by_time_is_the_last_rows():
    store = create_store("y")
    model = train(store, valid_fraction=0.25, fold_by="time", rounds=3)
    assert get_comparable_trees(model) == get_comparable_trees(train(store.subset(slice(2250)), rounds=3))
    assert model.scores["holdout-rmse"] == pytest.approx(model.evaluate(TABLE[2250:]).metrics["rmse"])


def test_cv_stops_all_folds_at_the_best_mean():
    result = cv(create_store("y"), folds=2, eta=1, early_stopping_rounds=2)
    assert [model.n_rounds for model in result.models] == [np.argmin(result.history["rmse"]) + 1] * 2
    assert np.mean(result.scores["rmse"]) == pytest.approx(min(result.history["rmse"]))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda store: cv(store, folds=1), "from 2 to 100"),
        (lambda store: cv(store, fold_by="group"), "need query groups"),
        (lambda store: cv(store, valid_fraction=0.1), "Leave out `valid_fraction`"),
        (lambda store: cv(store.subset(slice(3))), "too few rows"),
        (lambda store: train(store.subset(slice(0))), "subset has no rows"),
        (lambda store: train(store.subset(np.ones(5, bool))), "has 5 entries"),
        (lambda store: train(store.subset(features=["cty"])), "Did you mean 'city'"),
    ],
)
def test_unusable_folds_are_refused(run, message):
    with pytest.raises(InputError, match=message):
        run(create_store("y"))
