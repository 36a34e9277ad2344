"""`num_parallel_tree` grows several trees from the same gradients."""

import numpy as np
import pytest
import xgboost

import ooc_boost
from ooc_boost.errors import InputError
from tests.boosting.test_resampling import grant_minimum_memory, interrupt_after
from tests.datasets import get_comparable_trees

FEATURES = np.random.default_rng(0).normal(size=(3000, 6)).astype(np.float32)
VALUES = FEATURES[:, 0] * FEATURES[:, 1] + FEATURES[:, 2] + np.random.default_rng(1).normal(size=3000)
CLASSES = np.digitize(VALUES, [-1, 1])
FOREST = {"num_parallel_tree": 3, "subsample": 0.6, "colsample_bynode": 0.7, "rounds": 4, "max_depth": 4}


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (ooc_boost.Rows(FEATURES, VALUES, offset=FEATURES[:, 3] + 5), {}),
        (ooc_boost.Rows(FEATURES, VALUES), {"objective": "reg:absoluteerror", "tree_method": "approx"}),
        (ooc_boost.Rows(FEATURES, CLASSES), {"objective": "multi:softprob", "tree_method": "exact"}),
    ],
)
def test_a_forest_without_sampling_predicts_as_one_tree(rows, settings):
    forest = ooc_boost.train(rows, rounds=2, max_depth=3, num_parallel_tree=4, **settings)
    single = ooc_boost.train(rows, rounds=2, max_depth=3, **settings)
    assert forest.n_rounds == 2
    assert len(forest.ensemble.trees) == 4 * len(single.ensemble.trees)
    np.testing.assert_allclose(forest.predict(rows), single.predict(rows), atol=1e-4)


def test_xgboost_loads_a_forest_and_learns_as_well(tmp_path):
    settings = FOREST | {"objective": "multi:softprob"}
    model = ooc_boost.train((FEATURES, CLASSES), model=tmp_path / "m.json", **settings)
    assert len({tree.threshold.tobytes() for tree in model.ensemble.trees}) == 36
    loaded = xgboost.Booster(model_file=tmp_path / "m.json")
    assert loaded.num_boosted_rounds() == ooc_boost.Model.load(tmp_path / "m.json").n_rounds == 4
    np.testing.assert_allclose(
        loaded.inplace_predict(FEATURES, iteration_range=(0, 2)),
        model.predict(FEATURES, iteration_range=(0, 2)),
        atol=1e-6,
    )
    round_count = settings.pop("rounds")
    reference = xgboost.train(settings | {"num_class": 3}, xgboost.DMatrix(FEATURES, CLASSES), round_count)
    expected_loss = -np.log(reference.inplace_predict(FEATURES)[np.arange(3000), CLASSES]).mean()
    assert model.evaluate((FEATURES, CLASSES)).metrics["mlogloss"] == pytest.approx(expected_loss, rel=0.03)


@pytest.mark.parametrize("sampling_method", ["uniform", "gradient_based"])
def test_a_forest_resumes_and_spills(tmp_path, monkeypatch, sampling_method):
    store = ooc_boost.ingest((FEATURES, VALUES), tmp_path / "store")
    settings = FOREST | {"sampling_method": sampling_method, "valid_fraction": 0.2}
    expected = ooc_boost.train(store, **settings)
    with pytest.raises(KeyboardInterrupt):
        ooc_boost.train(store, model=tmp_path / "m.json", callbacks=interrupt_after(2), **settings)
    grant_minimum_memory(monkeypatch)
    resumed = ooc_boost.train(store, model=tmp_path / "m.json", **settings)
    assert get_comparable_trees(resumed) == get_comparable_trees(expected)
    assert resumed.history == expected.history


def test_a_continued_model_keeps_its_forest_size():
    initial = ooc_boost.train((FEATURES, VALUES), **FOREST)
    continued = ooc_boost.train((FEATURES, VALUES), init_model=initial, rounds=1)
    assert (continued.n_rounds, len(continued.ensemble.trees)) == (5, 15)
    with pytest.raises(InputError, match="the model to continue has 3"):
        ooc_boost.train((FEATURES, VALUES), init_model=initial, num_parallel_tree=2)
