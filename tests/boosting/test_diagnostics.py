"""Labels and weights from which a model would silently learn too little."""

from pathlib import Path

import numpy as np
import pytest

import ooc_boost
from ooc_boost import Rows
from ooc_boost.errors import InputError, OocBoostWarning
from ooc_boost.sklearn import OOCBoostClassifier, OOCBoostRanker, OOCBoostRegressor

pytestmark = pytest.mark.filterwarnings("error::ooc_boost.errors.OocBoostWarning")

FEATURES = np.random.default_rng(0).normal(size=(300, 2))
SIGNAL = FEATURES[:, 0]


@pytest.mark.parametrize("settings", [{}, {"min_child_weight": 0}], ids=str)
def test_weights_too_small_to_split_are_named_with_a_factor_that_works(settings):
    weight = np.full(300, 1e-12)
    with pytest.warns(OocBoostWarning, match=r"weights are too small.*Multiply the weights by 1e\+12"):
        assert not ooc_boost.train(Rows(FEATURES, SIGNAL, weight), rounds=2, **settings).importance()
    assert ooc_boost.train(Rows(FEATURES, SIGNAL, weight * 1e12), rounds=2, **settings).importance()


def test_weights_are_not_blamed_for_constant_labels():
    assert not ooc_boost.train(Rows(FEATURES, np.full(300, 5), np.full(300, 0.5)), rounds=2).importance()


def test_a_huber_slope_far_below_the_residuals_is_named():
    settings = {"objective": "reg:pseudohubererror", "rounds": 2}
    with pytest.warns(OocBoostWarning, match="residuals are far larger than huber_slope=1"):
        ooc_boost.train((FEATURES, 1e5 * SIGNAL), **settings)
    assert ooc_boost.train((FEATURES, 1e5 * SIGNAL), huber_slope=1e5, **settings).importance()


def test_labels_that_float32_merges_are_named():
    with pytest.warns(OocBoostWarning, match=r"float32 values are 128 apart.*Subtract a constant"):
        ooc_boost.train((FEATURES, 1.7e9 + SIGNAL), rounds=1)
    for label in (1.7e9 + 1e5 * SIGNAL, 1e-20 * SIGNAL, np.full(300, 1.7e9)):
        assert ooc_boost.train((FEATURES, label), rounds=1).n_rounds == 1


@pytest.mark.parametrize("flags", [(), ("--objective", "multi:softprob")])
def test_class_labels_that_float64_merges_are_refused_with_a_hint_that_works(cli, flags):
    rows = [(index % 3, 2**53 + index % 3) for index in range(60)]
    Path("a.csv").write_text("x,y\n" + "".join(f"{x},{y}\n" for x, y in rows))
    result = cli("train", "a.csv", "--label", "y", "--model", "m.json", *flags)
    assert (result.status, "2^53" in result.err) == (2, True)
    Path("b.csv").write_text("x,y\n" + "".join(f"{x},id{y}\n" for x, y in rows))
    assert cli("train", "b.csv", "--label", "y", "--model", "m.json", "--rounds", 2, *flags).status == 0
    assert len(ooc_boost.Model.load("m.json").classes) == 3


def test_the_classifier_keeps_large_labels_apart():
    label = 2**53 + np.digitize(SIGNAL, [-0.5, 0.5])
    estimator = OOCBoostClassifier(n_estimators=5).fit(FEATURES, label)
    np.testing.assert_array_equal(estimator.predict(FEATURES), label)
    np.testing.assert_array_equal(estimator.model_.predict(FEATURES, labels=True), label.astype(str))


def test_an_eval_set_entry_must_have_the_estimators_items():
    label = (SIGNAL > 0).astype(int)
    ones = np.ones(300)
    for estimator in (OOCBoostRegressor(), OOCBoostClassifier()):
        with pytest.raises(InputError, match=r"must be \(X, y\), and entry 1"):
            estimator.fit(FEATURES, label, eval_set=[(FEATURES, label), (FEATURES, label, ones)])
    with pytest.raises(InputError, match=r"must be \(X, y, qid\)"):
        OOCBoostRanker().fit(FEATURES, label, qid=ones, eval_set=[(FEATURES, label)])
