"""How `valid` is divided into sets, and the warning for a set that includes training data."""

import numpy as np
import pytest

import ooc_boost
from tests.store.support import make_small_store, make_small_table, train_trees, write_parquet

pytestmark = pytest.mark.filterwarnings("error::ooc_boost.OocBoostWarning")


@pytest.fixture
def pairs():
    rng = np.random.default_rng(0)
    return [(x, x[:, 0] + rng.normal(size=200)) for x in rng.normal(size=(2, 200, 3))]


@pytest.mark.parametrize("container", [list, tuple])
def test_several_pairs_are_several_sets(pairs, container):
    model = ooc_boost.train(pairs[0], valid=container(pairs), rounds=50, early_stopping_rounds=3)
    alone = ooc_boost.train(pairs[0], valid=[pairs[1]], rounds=50, early_stopping_rounds=3)
    assert list(model.history) == ["valid1-rmse", "valid2-rmse"]
    assert model.history["valid2-rmse"] == alone.history["valid-rmse"]
    assert model.n_rounds == alone.n_rounds < 20


def test_batches_in_a_dict_or_an_iterator_are_one_set(pairs):
    joined = tuple(map(np.concatenate, zip(*pairs, strict=True)))
    expected, *others = (
        ooc_boost.train(pairs[0], valid=valid, rounds=2).history["valid-rmse"]
        for valid in (joined, {"valid": pairs}, iter(pairs))
    )
    assert others == [pytest.approx(expected)] * 2


def test_a_list_of_paths_is_one_set():
    paths = [write_parquet(f"{index}.parquet", make_small_table(seed=index)) for index in (1, 2)]
    assert list(ooc_boost.train(make_small_store(), valid=paths, rounds=1).history) == ["valid-rmse"]


@pytest.mark.parametrize(
    ("data", "valid"), [("data", "./data/1.parquet"), ("store", "data"), ("store", "store")]
)
def test_training_data_in_a_validation_set_warns(data, valid):
    make_small_store()
    with pytest.warns(ooc_boost.OocBoostWarning, match="is both training data and part of .* 'valid'"):
        train_trees(data, label="y", valid=valid)


def test_disjoint_subsets_of_a_store_do_not_warn(recwarn):
    store = make_small_store()
    train_trees(store.subset(slice(400)), valid=store.subset(slice(400, 500)))
    assert not recwarn
