"""Which columns a model requires of the data that it is applied to."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import ooc_boost
from ooc_boost import Model
from ooc_boost.errors import InputError

FEATURES = np.random.default_rng(0).normal(size=(9000, 6)).astype(np.float32)
LABEL = FEATURES[:, :5] @ np.arange(5)


@pytest.mark.parametrize("row_count", [10, 9000])
@pytest.mark.parametrize("width", [4, 6])
@pytest.mark.parametrize(
    "convert", [np.asarray, scipy.sparse.csr_array, lambda values: pd.DataFrame(values).add_prefix("c")]
)
def test_another_width_is_refused_at_every_size(convert, width, row_count):
    training = FEATURES[:300, :5], LABEL[:300]
    model = ooc_boost.train(training, rounds=2)
    data = convert(FEATURES[:row_count, :width])
    for apply in (
        lambda: model.predict(data),
        lambda: model.predict(data, memory="1GiB"),
        lambda: model.predict(iter([data, data])),
        lambda: model.predict_to_file(data, "p.csv"),
        lambda: model.evaluate((data, LABEL[:row_count])),
        lambda: ooc_boost.train(training, valid=(data, LABEL[:row_count])),
    ):
        with pytest.raises(InputError, match=f"has {width} columns, but the model has 5"):
            apply()
    np.testing.assert_array_equal(
        model.predict(convert(FEATURES[:row_count, :5])), model.predict(FEATURES[:row_count, :5])
    )


@pytest.mark.parametrize("row_count", [10, 9000])
def test_a_shifted_libsvm_matrix_is_refused_with_a_hint_that_works(row_count):
    dump_svmlight_file(FEATURES[:row_count, :5], LABEL[:row_count], "a.libsvm", zero_based=False)
    model = ooc_boost.train("a.libsvm", rounds=2)
    shifted = load_svmlight_file("a.libsvm")
    with pytest.raises(InputError, match="n_features=6, zero_based=True"):
        model.predict(shifted[0])
    with pytest.raises(InputError, match="n_features=6, zero_based=True"):
        ooc_boost.train("a.libsvm", valid=shifted)
    matrix, _ = load_svmlight_file("a.libsvm", n_features=6, zero_based=True)
    np.testing.assert_array_equal(model.predict(matrix), model.predict("a.libsvm"))


def test_a_subsets_dropped_columns_are_not_required(cli):
    frame = pd.DataFrame(FEATURES[:500, :4], columns=list("abcd"))
    frame = frame.assign(town=np.where(FEATURES[:500, 4] > 0, "Oslo", "Rome"), y=LABEL[:500])
    store = ooc_boost.ingest(frame, "store", label="y")
    subset = store.subset(features=["town", "c"])
    ooc_boost.train(subset, rounds=1, init_model=ooc_boost.train(subset, rounds=2), model="m.json")
    model = Model.load("m.json")
    assert model.importance().keys() == {"town", "c"}
    expected = model._scorer.predict(frame)
    frame[["c", "town", "y"]].to_parquet("narrow.parquet")
    for data in (frame, frame[["c", "town"]], "narrow.parquet", store):
        np.testing.assert_array_equal(model.predict(data), expected)
    assert cli("predict", "m.json", "narrow.parquet", "--output", "p.parquet").status == 0
    np.testing.assert_array_equal(pd.read_parquet("p.parquet")["prediction"], expected)
    assert cli("eval", "m.json", "narrow.parquet", "--json").json["metrics"] == model.evaluate(store).metrics
    with pytest.raises(InputError, match="'town'"):
        model.predict(frame[["c"]])
    with pytest.raises(InputError, match="'a'"):
        ooc_boost.train(store, rounds=1, init_model=model).predict("narrow.parquet")


def test_an_array_has_all_columns_or_those_of_the_subset_in_its_order():
    store = ooc_boost.ingest((FEATURES[:500], LABEL[:500]), "store")
    model = ooc_boost.train(store.subset(features=[4, 2]), rounds=3)
    np.testing.assert_array_equal(model.predict(FEATURES[:, [4, 2]]), model.predict(FEATURES))
    with pytest.raises(InputError, match="has 3 columns"):
        model.predict(FEATURES[:, :3])
    with pytest.raises(InputError, match="names the feature 6"):
        ooc_boost.train(store.subset(features=[6]))


def test_options_name_other_target_columns_than_those_of_training(cli):
    frame = pd.DataFrame({"x": FEATURES[:, 0], "y": LABEL, "o": FEATURES[:, 1]})
    model = ooc_boost.train(frame, label="y", offset="o", rounds=2, model="m.json")
    frame = frame.assign(y2=LABEL + 3, o2=FEATURES[:, 2], w=np.abs(FEATURES[:, 3]))
    frame.to_parquet("test.parquet")
    predictions = model.predict(frame.assign(o=frame["o2"]))
    expected = np.sqrt(np.average((predictions - frame["y2"]) ** 2, weights=frame["w"]))
    result = cli("eval", "m.json", "test.parquet", "--label=y2", "--weight=w", "--offset=o2", "--json")
    assert result.json["metrics"]["rmse"] == pytest.approx(expected, rel=1e-5)
    for data in "test.parquet", frame:
        assert np.array_equal(model.predict(data, offset="o2"), predictions)
    assert "a feature of the model" in cli("eval", "m.json", "test.parquet", "--label=x").err
    assert "cannot take --exposure" in cli("eval", "m.json", "test.parquet", "--exposure=w").err
    ooc_boost.ingest(frame, "store", label="y", offset="o")
    assert "made with another --weight" in cli("eval", "m.json", "store", "--weight=w").err


def test_an_ingest_refuses_a_filter():
    with pytest.raises(InputError, match="keeps all rows"):
        ooc_boost.ingest((FEATURES, LABEL), "store", where="f0 > 0")
