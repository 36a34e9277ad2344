"""Model files pass both ways with XGBoost, as JSON and as UBJSON."""

import json
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost

import ooc_boost
from ooc_boost import Model, Rows
from ooc_boost.errors import InputError, OocBoostWarning
from ooc_boost.model import deserialize_model, save_model, serialize_model
from ooc_boost.model.xgboost_format.saving import compute_model_digest
from ooc_boost.params.groups import OBJECTIVES
from tests.model.forests import make_random_ensemble, make_random_values

GOLDEN = Path(__file__).parent / "golden"
FILE_NAMES = ["m.json", "m.ubj"]
CATEGORIES = {
    "text": np.array(["é", "zé", "A", "東京", "a b", "Z"]),
    "digits": np.array(["7", "10", "-3", "22", "5"]),
    "decimals": np.array(["1.0", "1.5", "2.50", "1", "3.0"]),
    "int64": np.array([30, -4, 100, 2**63 - 1, 7]),
    "int8": np.array([-128, 127, 3, 4, 5], np.int8),
    "uint16": np.array([1, 40_000, 65_535, 9, 8], np.uint16),
    "uint32": np.array([1, 2**31 + 5, 3, 9, 8], np.uint32),
}


@pytest.fixture(autouse=True)
def forbid_warnings(recwarn):
    """XGBoost warns from a C callback, where a filter that raises errors would have no effect."""
    yield
    assert [str(entry.message) for entry in recwarn if issubclass(entry.category, UserWarning)] == []


def make_frame(rng, categories):
    codes = rng.integers(len(categories), size=400)
    numbers = rng.normal(size=400).astype(np.float32)
    frame = pd.DataFrame({"x": numbers, "c": pd.Categorical.from_codes(codes, categories)})
    return frame, np.sin(3.0 * codes) + numbers


def train_xgboost(features, label, qid=None, **params):
    matrix = xgboost.DMatrix(features, label, qid=qid, enable_categorical=True, nthread=1)
    return xgboost.train({"nthread": 1, "max_depth": 3, **params}, matrix, 3), matrix


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("kind", CATEGORIES)
def test_xgboosts_categories_survive_loading_and_saving(rng, kind, name):
    frame, label = make_frame(rng, CATEGORIES[kind])
    booster, _ = train_xgboost(frame, label)
    booster.save_model(name)
    expected = booster.inplace_predict(frame)
    model = Model.load(name)
    assert "c" in model.importance()
    np.testing.assert_array_equal(model.predict(frame), expected)
    model.save(name, overwrite=True)
    np.testing.assert_array_equal(xgboost.Booster(model_file=name).inplace_predict(frame), expected)


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("kind", ["text", "int64"])
def test_our_categories_survive_xgboost_loading_and_saving(rng, kind, name):
    frame, label = make_frame(rng, CATEGORIES[kind] if kind == "text" else [30, -4, 100, 10**17, 7])
    model = ooc_boost.train((frame, label), rounds=3, max_depth=3, model=name)
    assert "c" in model.importance()
    booster = xgboost.Booster(model_file=name)
    np.testing.assert_allclose(booster.inplace_predict(frame), model.predict(frame), atol=1e-6)
    booster.save_model(name)
    np.testing.assert_array_equal(Model.load(name).predict(frame), model.predict(frame))


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_xgboost_loads_every_objective_without_a_warning(rng, objective, name):
    save_model(make_random_ensemble(rng, objective), name)
    values = make_random_values(rng, 50, 5)
    margins = xgboost.Booster(model_file=name).inplace_predict(values, predict_type="margin")
    np.testing.assert_allclose(margins, Model.load(name).predict(values, margin=True), atol=1e-6)


def test_imported_category_names_are_kept_as_written(rng):
    names = ["1.0", "1.5", "1", "01", " a", "A", "true"]
    train_xgboost(*make_frame(rng, names))[0].save_model("m.ubj")
    assert Model.load("m.ubj").ensemble.vocabularies[1].names.tolist() == [name.encode() for name in names]


def test_the_suffix_picks_the_format_to_write_and_the_content_the_one_to_read(rng):
    model = Model(make_random_ensemble(rng))
    for name in ("m.ubj", "m.UBJ", "m.json", "m.model", "m"):
        model.save(name)
        model.save(name)  # We may replace our own file.
        assert Path(name).read_bytes()[:2] == (b"{L" if name.lower() == "m.ubj" else b'{"')
        Path(name).replace("renamed.json")
        assert serialize_model(Model.load("renamed.json").ensemble) == serialize_model(model.ensemble)


def test_xgboosts_ubjson_file_is_not_replaced(rng):
    train_xgboost(rng.normal(size=(50, 2)), rng.normal(size=50))[0].save_model("m.ubj")
    with pytest.raises(InputError, match="overwrite"):
        Model.load("m.ubj").save("m.ubj")


def test_a_model_loads_from_a_pipe(rng):
    text = serialize_model(make_random_ensemble(rng))
    os.mkfifo("pipe")
    writer = threading.Thread(target=Path("pipe").write_bytes, args=[text])
    writer.start()
    assert serialize_model(Model.load("pipe").ensemble) == text
    writer.join()


def test_a_version_1_model_keeps_its_predictions_and_its_checkpoint_digest():
    expected = json.loads((GOLDEN / "version1.expected.json").read_bytes())
    model = Model.load(GOLDEN / "version1.json")
    assert model.predict(pa.table(expected["rows"])).tolist() == expected["predictions"]
    assert compute_model_digest(model.ensemble) == expected["digest"]
    document = json.loads((GOLDEN / "version1.json").read_bytes()) | {"version": [3, 4, 1]}
    document["learner"]["attributes"] = {}  # as in a file of XGBoost's own
    imported = deserialize_model(json.dumps(document).encode())
    assert compute_model_digest(imported) == expected["digest_without_attributes"]


def test_saving_a_version_1_model_again_ends_xgboosts_warning():
    with pytest.warns(UserWarning):
        xgboost.Booster(model_file=GOLDEN / "version1.json")
    with pytest.warns(OocBoostWarning, match="'day'"):
        Model.load(GOLDEN / "version1.json").save("m.json")
    assert xgboost.Booster(model_file="m.json").num_boosted_rounds() == 3


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize(("class_count", "parallel_tree_count"), [(2, 1), (3, 2)])
def test_an_early_stopped_estimator_predicts_with_its_best_rounds(
    rng, cli, name, class_count, parallel_tree_count
):
    frame = pd.DataFrame(rng.normal(size=(400, 3)).astype(np.float32), columns=list("abc"))
    label = np.digitize(frame["a"] + rng.normal(size=400), [0, 1][: class_count - 1])
    estimator = xgboost.XGBClassifier(
        early_stopping_rounds=9, num_parallel_tree=parallel_tree_count, n_jobs=1
    )
    estimator.fit(frame[:200], label[:200], eval_set=[(frame[200:], label[200:])], verbose=False)
    estimator.save_model(name)
    message = f"first {estimator.best_iteration + 1} of the {estimator.best_iteration + 10} rounds"
    with pytest.warns(OocBoostWarning, match=message):
        model = Model.load(name)
    probabilities = estimator.predict_proba(frame)
    np.testing.assert_allclose(
        model.predict(frame), probabilities[:, 1] if class_count == 2 else probabilities, 1e-5
    )

    frame.to_parquet("rows.parquet")
    assert message in cli("predict", name, "rows.parquet", "--output", "p.parquet").err
    np.testing.assert_array_equal(pd.read_parquet("p.parquet")["prediction"], estimator.predict(frame))
    with pytest.warns(OocBoostWarning, match=message):
        continued = ooc_boost.train((frame, label), init_model=name, rounds=0)
    np.testing.assert_array_equal(continued.predict(frame), model.predict(frame))

    estimator.get_booster().set_attr(best_iteration=None)
    estimator.save_model(name)
    assert len(Model.load(name).ensemble.trees) > len(model.ensemble.trees)


@pytest.mark.parametrize("objective", ["rank:ndcg", "rank:pairwise"])
@pytest.mark.parametrize(
    "params",
    [
        {"lambdarank_pair_method": "mean"},
        {"lambdarank_pair_method": "mean", "lambdarank_num_pair_per_sample": 3},
        {"ndcg_exp_gain": False},
    ],
    ids=str,
)
def test_xgboosts_other_ranking_settings_are_scored_alike_and_not_continued(rng, objective, params):
    label = rng.integers(4 if "lambdarank_pair_method" in params else 50, size=400)
    rows = Rows(rng.normal(size=(400, 3)).astype(np.float32), label, group=np.arange(400) // 100)
    booster, matrix = train_xgboost(rows.features, label, rows.group, objective=objective, **params)
    booster.save_model("m.json")
    metric, value = booster.eval(matrix).partition("eval-")[2].split(":")
    model = Model.load("m.json")
    assert model.evaluate(rows).metrics == pytest.approx({metric: float(value)}, rel=1e-5)
    model.save("again.json")
    assert xgboost.Booster(model_file="again.json").eval(matrix) == booster.eval(matrix)
    with pytest.raises(InputError, match=f"trained with {next(iter(params))}=.*Continue it with XGBoost"):
        ooc_boost.train(rows, init_model="again.json")


def test_saving_names_the_features_that_xgboost_reads_differently(rng):
    frame = pd.DataFrame({"day": 20180101 + rng.integers(20, size=400), "x": rng.normal(size=400)})
    label = frame["day"] % 2 + frame["x"]
    with pytest.warns(OocBoostWarning, match="thresholds on 'day'\\. "):
        model = ooc_boost.train((frame, label), rounds=5, model="m.json")
    assert not np.allclose(xgboost.Booster(model_file="m.json").inplace_predict(frame), model.predict(frame))

    frame["day"] -= 20180000
    ooc_boost.train((frame, label), rounds=5, model="m.json")
    frame["day"] += 20180000
    train_xgboost(frame, label)[0].save_model("m.json")
    Model.load("m.json").save("again.json")


def test_a_checkpoint_is_not_reported_as_corrupt_and_the_hint_works(rng, cli):
    def interrupt(report):
        if report.round == 4:
            raise KeyboardInterrupt

    pd.DataFrame(rng.normal(size=(200, 2)), columns=["x", "y"]).to_parquet("a.parquet")
    with pytest.raises(KeyboardInterrupt):
        ooc_boost.train("a.parquet", label="y", model="m.json", callbacks=[interrupt])
    result = cli("eval", "m.json.checkpoint", "a.parquet")
    assert (result.status, "damaged" in result.err, "--rounds 3" in result.err) == (2, False, True)
    assert "from round 3" in cli("train", "a.parquet", "--label", "y", "--model", "m.json", "--rounds", 3).err
    assert cli("inspect", "m.json", "--json").json["rounds"] == 3
