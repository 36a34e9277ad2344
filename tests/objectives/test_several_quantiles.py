"""One model with an output for each level of `quantile_alpha`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.metrics import mean_pinball_loss

import ooc_boost
from ooc_boost import Rows
from ooc_boost.errors import InputError

LEVELS = (0.05, 0.5, 0.95)
SETTINGS = {"objective": "reg:quantileerror", "max_depth": 3, "threads": 1}
_RNG = np.random.default_rng(0)
FEATURES = _RNG.normal(size=(1500, 3)).astype(np.float32)
# The noise vanishes for half the rows, so the margins cross there.
LABEL = 3 * FEATURES[:, 0] + np.maximum(FEATURES[:, 1], 0) * _RNG.normal(size=1500)


def train_quantiles(data=(FEATURES, LABEL), **settings):
    return ooc_boost.train(data, **{**SETTINGS, "quantile_alpha": LEVELS, "rounds": 30, **settings})


def compute_losses(predictions, label):
    return [mean_pinball_loss(label, predictions[:, i], alpha=level) for i, level in enumerate(LEVELS)]


@pytest.mark.parametrize("tree_method", ["hist", "approx", "exact"])
@pytest.mark.parametrize("has_weights_and_offsets", [False, True])
def test_each_output_equals_the_model_of_its_level(tree_method, has_weights_and_offsets):
    columns = {"weight": 1 + abs(FEATURES[:, 2]), "offset": FEATURES[:, 1]} if has_weights_and_offsets else {}
    rows = Rows(FEATURES, LABEL, **columns)
    settings = {"rounds": 4, "tree_method": tree_method}
    margins = train_quantiles(rows, **settings).predict(rows, margin=True)
    for output, level in enumerate(LEVELS):
        expected = train_quantiles(rows, quantile_alpha=[level], **settings).predict(rows)
        np.testing.assert_array_equal(margins[:, output], expected)


def test_predictions_do_not_cross_and_cover_their_levels():
    model = train_quantiles(rounds=60)
    predictions = model.predict(FEATURES)
    assert (np.diff(model.predict(FEATURES, margin=True)) < 0).any()
    assert (np.diff(predictions) >= 0).all()
    np.testing.assert_allclose((LABEL[:, None] <= predictions).mean(axis=0), LEVELS, atol=0.03)


def test_levels_that_start_at_the_smallest_or_largest_label_still_learn():
    label = np.clip(LABEL, -2, 2)
    model = train_quantiles((FEATURES, label))
    assert model.ensemble.base_score[::2] == (-2, 2)
    initial_losses = compute_losses(np.tile(model.ensemble.base_score, (len(label), 1)), label)
    np.testing.assert_array_less(compute_losses(model.predict(FEATURES), label), np.divide(initial_losses, 2))


def test_monotone_constraints_hold_for_every_quantile():
    model = train_quantiles(monotone_constraints=(1, 1, 0))
    probes = np.repeat(FEATURES[:50], 40, axis=0)
    probes[:, 1] = np.tile(np.linspace(-3, 3, 40), 50)
    steps = np.diff(model.predict(probes).reshape(50, 40, 3), axis=1)
    assert steps.min() == 0 < steps.max()


def test_validation_evaluation_and_folds_score_the_sorted_predictions():
    metrics = ["quantile", "quantile@0.95"]
    model = train_quantiles(valid=(FEATURES, LABEL), eval_metric=metrics)
    losses = compute_losses(model.predict(FEATURES), LABEL)
    expected = pytest.approx([np.mean(losses), losses[2]], rel=1e-5)
    assert list(model.scores.values()) == expected
    assert list(model.evaluate((FEATURES, LABEL), eval_metric=metrics).metrics.values()) == expected
    store = ooc_boost.ingest((FEATURES, LABEL), "store")
    folds = ooc_boost.fold_numbers(store, 3)
    for fold, model in enumerate(
        ooc_boost.cv(store, folds=3, rounds=20, quantile_alpha=LEVELS, **SETTINGS).models
    ):
        predictions = model.predict(FEATURES)
        losses = compute_losses(predictions[folds == fold], LABEL[folds == fold])
        assert model.scores["holdout-quantile"] == pytest.approx(np.mean(losses), rel=1e-5)
        coverage = (LABEL[:, None] <= predictions)[folds != fold].mean(axis=0)
        np.testing.assert_allclose(coverage, LEVELS, atol=0.05)


def test_a_custom_metric_gets_a_column_for_each_level():
    def compute_width(prediction, label, weight):
        return prediction[:, 2] - prediction[:, 0]

    model = train_quantiles(rounds=3, valid=(FEATURES, LABEL), custom_metrics=[compute_width])
    expected = compute_width(model.predict(FEATURES), None, None).mean()
    assert model.scores["valid-compute_width"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("path", ["m.json", "m.ubj"])
def test_xgboost_predicts_the_same_from_our_file(path):
    model = train_quantiles(model=path)
    expected = xgboost.Booster(model_file=path).inplace_predict(FEATURES)
    np.testing.assert_allclose(model.predict(FEATURES), expected, atol=1e-5)
    np.testing.assert_array_equal(ooc_boost.Model.load(path).predict(FEATURES), model.predict(FEATURES))


def test_xgboosts_model_is_applied_scored_and_continued():
    matrix = xgboost.DMatrix(FEATURES, LABEL)
    booster = xgboost.train(
        {"objective": "reg:quantileerror", "quantile_alpha": LEVELS, "nthread": 1}, matrix, 8
    )
    booster.save_model("m.json")
    model = ooc_boost.Model.load("m.json")
    np.testing.assert_allclose(model.predict(FEATURES), booster.predict(matrix), atol=1e-5)
    loss = model.evaluate((FEATURES, LABEL)).metrics["quantile"]
    assert loss == pytest.approx(float(booster.eval(matrix).rpartition(":")[2]), rel=1e-5)
    continued = ooc_boost.train((FEATURES, LABEL), init_model=model, rounds=5, valid=(FEATURES, LABEL))
    assert continued.n_rounds == 13
    assert continued.scores["valid-quantile"] < loss
    with pytest.raises(InputError, match="has 2 levels, but the model to continue has 3"):
        ooc_boost.train((FEATURES, LABEL), init_model=model, quantile_alpha=[0.1, 0.9])


@pytest.mark.parametrize(
    "objective_settings", [{}, {"objective": "reg:absoluteerror", "quantile_alpha": 0.5}]
)
def test_an_interrupted_run_resumes_to_the_same_trees(objective_settings):
    def interrupt(report):
        if report.round == 4:
            raise KeyboardInterrupt

    store = ooc_boost.ingest(Rows(FEATURES, LABEL, offset=FEATURES[:, 1]), "store")
    settings = {"rounds": 6, **objective_settings}
    with pytest.raises(KeyboardInterrupt):
        train_quantiles(store, model="m.json", callbacks=[interrupt], **settings)
    reports = []
    resumed = train_quantiles(store, model="m.json", callbacks=[reports.append], **settings)
    assert [report.round for report in reports] == [4, 5, 6]
    np.testing.assert_array_equal(resumed.predict(store), train_quantiles(store, **settings).predict(store))


def test_the_command_line_writes_a_column_for_each_level(cli):
    table = pd.DataFrame(FEATURES).add_prefix("x").assign(y=LABEL)
    table.to_parquet("a.parquet")
    flags = "--label y --objective reg:quantileerror --quantile-alpha 0.05,0.5,0.95 --rounds 3 --model m.json"
    assert cli("train", "a.parquet", *flags.split()).status == 0
    for _ in range(2):  # The second run must recognize the file as its own output.
        assert cli("predict", "m.json", "a.parquet", "--output", "p.csv").status == 0
    written = pd.read_csv("p.csv")
    assert list(written) == ["prediction_0.05", "prediction_0.5", "prediction_0.95"]
    np.testing.assert_allclose(written, ooc_boost.Model.load("m.json").predict(table), rtol=1e-6)
    assert cli("predict", "m.json", "a.parquet", "--output", "p.csv", "--margin").status == 0
    assert list(pd.read_csv("p.csv")) == ["margin_0.05", "margin_0.5", "margin_0.95"]
    assert "quantile_alpha 0.05,0.5,0.95" in cli("inspect", "m.json").out
    assert cli("inspect", "m.json", "--tree", 2).out.startswith("tree 2, quantile 0.95")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantile_alpha": [0.9, 0.1]}, "ascending order"),
        ({"quantile_alpha": "0.5,0.5"}, "distinct"),
        ({"quantile_alpha": []}, "from 1 to 1,000 levels"),
        ({"quantile_alpha": [0.5, 2]}, "at most 1"),
        ({"eval_metric": "rmse"}, "does not fit a multi-quantile model. Try quantile"),
        ({"eval_metric": "quantile@0.3"}, "levels are 0.05, 0.5, 0.95"),
        ({"objective": "reg:squarederror", "eval_metric": "quantile"}, "needs reg:quantileerror"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        train_quantiles(**settings)


def test_a_file_whose_levels_differ_from_its_outputs_is_rejected():
    train_quantiles(rounds=1, model="m.json")
    document = json.loads(Path("m.json").read_text())
    document["learner"]["attributes"] = {}
    document["learner"]["objective"]["quantile_loss_param"]["quantile_alpha"] = "[0.1,0.9]"
    Path("m.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="quantile_alpha does not match"):
        ooc_boost.Model.load("m.json")
