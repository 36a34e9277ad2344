"""The adapter against XGBoost, on data with so few distinct values that both grow the same trees."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.model_selection import TimeSeriesSplit

from ooc_boost import xgboost as adapter

RNG = np.random.default_rng(0)
X = RNG.integers(0, 8, (600, 4)).astype(np.float32)
Y = X[:, 0] * X[:, 1] / 8 + np.sin(X[:, 2]) + RNG.normal(size=600)
CLASSES = np.digitize(Y, [0.5, 2.5])
PARAMS = {"max_depth": 2}


def assert_close(actual, expected):
    """Compare nested results, including the order of keys and the shapes and types of arrays."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_close(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_close(actual_item, expected_item)
    elif isinstance(expected, str | None):
        assert actual == expected
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, strict=np.ndim(expected) > 0)


def assert_same_result(function):
    assert_close(function(adapter), function(xgboost))


@pytest.mark.parametrize(
    ("params", "labels"),
    [
        ({}, Y > 1),  # Two labels do not select a classifier.
        ({"objective": "binary:logistic", "scale_pos_weight": 2}, Y > 1),
        ({"objective": "multi:softprob", "num_class": 4}, CLASSES),
        ({"num_class": 3}, CLASSES),
    ],
)
def test_predictions_from_the_same_model(params, labels):
    def predict_all(xgb, content):
        booster, data = xgb.Booster(model_file=content), xgb.DMatrix(X)
        results = [booster[1:3].predict(data), booster[::2].predict(data), booster.inplace_predict(X[:1])]
        for flag in ("training", "output_margin", "pred_leaf"):
            for bounds in ((0, 0), (0, 1), (0, 3)):
                for strict_shape in (False, True):
                    options = {flag: True, "iteration_range": bounds, "strict_shape": strict_shape}
                    results.append(booster.predict(data, **options))
        offsets = booster.predict(data, output_margin=True)
        results.append(booster.inplace_predict(X, base_margin=offsets, iteration_range=(2, 0)))
        measures = "weight", "gain", "cover", "total_gain", "total_cover"
        return results, [booster.get_score(importance_type=measure) for measure in measures]

    for trainer in (adapter, xgboost):
        content = trainer.train(PARAMS | params, trainer.DMatrix(X, labels), 4).save_raw()
        assert_close(predict_all(adapter, content), predict_all(xgboost, content))


def test_the_default_objective_and_rounds():
    assert_same_result(lambda xgb: xgb.train(PARAMS, xgb.DMatrix(X, Y > 1)).predict(xgb.DMatrix(X)))


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_early_stopping_keeps_all_rounds_through_a_file(suffix, capsys):
    def run(xgb):
        dtrain, dvalid = xgb.DMatrix(X[:150], Y[:150]), xgb.DMatrix(X[150:], Y[150:])
        initial = xgb.train(PARAMS, dtrain, 2)
        log = {}
        options = {"evals": [(dtrain, "train"), (dvalid, "valid")], "evals_result": log, "verbose_eval": 4}
        booster = xgb.train({"eta": 0.9}, dtrain, 50, xgb_model=initial, early_stopping_rounds=3, **options)
        booster.set_attr(note="text")
        booster.save_model(f"model.{suffix}")
        results = [log, [line.split(":")[0] for line in capsys.readouterr().out.splitlines()]]
        for reader in (adapter, xgboost):
            loaded = reader.Booster(model_file=f"model.{suffix}")
            assert loaded.num_boosted_rounds() == loaded.best_iteration + 4
            results += (
                loaded.best_iteration,
                loaded.best_score,
                loaded.attr("note"),
                loaded.inplace_predict(X),
            )
            estimator = reader.XGBRegressor()
            estimator.load_model(f"model.{suffix}")
            results.append(estimator.predict(X))
        return results

    assert_same_result(run)


@pytest.mark.parametrize("tree_method", ["hist", "approx"])
def test_custom_functions_see_all_rows_in_order(tree_method, thresholds):
    thresholds(validation_page_rows=64)
    costs = np.linspace(0.5, 4, 600)

    def run(xgb):
        seen = []

        def compute_gradients(margins, data):
            seen.append(margins.copy())
            return costs * (1 / (1 + np.exp(-margins)) - data.get_label()), costs / 4

        def compute_metrics(values, data):
            return [("first", values[0]), ("ordered", np.dot(values, np.arange(len(values))))]

        params = PARAMS | {"objective": "binary:logistic", "tree_method": tree_method}
        params |= {"block_rows": 100} if xgb is adapter else {}
        dtrain = xgb.DMatrix(X, Y > 1)
        evals = [(dtrain, "train"), (xgb.DMatrix(X[::-2], Y[::-2] > 1), "valid")]
        logs = {}, {}
        for log, obj in zip(logs, (compute_gradients, None), strict=True):
            xgb.train(
                params, dtrain, 3, obj=obj, custom_metric=compute_metrics, evals=evals, evals_result=log
            )
        return seen, logs

    assert_same_result(run)


def test_base_margins_of_several_classes_replace_the_base_score():
    offsets = np.random.default_rng(1).normal(size=(600, 3))

    def compute_gradients(margins, data):
        return margins - np.eye(3)[CLASSES], np.ones_like(margins)

    def run(xgb):
        dtrain, plain = xgb.DMatrix(X, CLASSES, base_margin=offsets), xgb.DMatrix(X, CLASSES)
        log = {}
        params = PARAMS | {"objective": "multi:softprob", "num_class": 3}
        evals = [(dtrain, "train"), (plain, "plain"), (dtrain.slice(range(99)), "slice")]
        booster = xgb.train(params, dtrain, 3, obj=compute_gradients, evals=evals, evals_result=log)
        return log, booster.predict(dtrain), booster.predict(plain)

    assert_same_result(run)


def test_no_intercept_is_fitted_on_top_of_base_margins():
    def run(xgb):
        dtrain = xgb.DMatrix(X, Y, base_margin=X[:, 3])
        booster = xgb.train(PARAMS, dtrain, 2)
        return booster.predict(dtrain), booster.inplace_predict(X), float(booster.eval(dtrain).split(":")[1])

    assert_same_result(run)


def test_callbacks_change_parameters_and_data_between_rounds():
    def run(xgb):
        dtrain = xgb.DMatrix(X, Y)
        events = []

        class Editor(xgb.callback.TrainingCallback):
            def before_iteration(self, model, epoch, evals_log):
                events.append([epoch, model.num_boosted_rounds()])
                if epoch == 2:
                    model.set_param("max_depth", 1)
                if epoch == 3:
                    dtrain.set_weight(X[:, 3] + 1)
                return epoch == 5

        scheduler = xgb.callback.LearningRateScheduler([0.9, 0.1, 0.5, 0.2, 0.7, 0.3])
        return xgb.train(PARAMS, dtrain, 9, callbacks=[Editor(), scheduler]).predict(dtrain), events

    assert_same_result(run)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 3, "nfold": 4, "metrics": ["mae", "rmse"]},
        {"shuffle": False, "early_stopping_rounds": 2, "num_boost_round": 40},
        {"folds": TimeSeriesSplit(2), "custom_metric": lambda values, data: ("mean", values.mean())},
    ],
)
def test_cross_validation_has_the_same_folds_and_rows(options):
    options = {"num_boost_round": 3, "as_pandas": False} | options
    assert_same_result(lambda xgb: xgb.cv(PARAMS | {"eta": 0.8}, xgb.DMatrix(X, Y), **options))


def test_cross_validation_keeps_queries_whole():
    def run(xgb):
        folds = []

        def record_fold(dtrain, dtest, params):
            folds.append((dtrain.get_label(), dtest.get_label(), dtest.get_group()))
            return dtrain, dtest, params

        data = xgb.DMatrix(X, CLASSES, group=[10, 50] * 10)
        xgb.cv({"objective": "rank:ndcg"}, data, 1, seed=2, fpreproc=record_fold)
        return folds

    assert_same_result(run)


def test_estimators_with_custom_functions_and_weights():
    def compute_gradients(labels, margins, sample_weight):
        return sample_weight * (margins - labels), sample_weight

    def compute_bias(labels, values, sample_weight=None):
        return np.average(values - labels, weights=sample_weight) + 1

    def run(xgb):
        frame = pd.DataFrame(X, columns=list("abcd"))
        regressor = xgb.XGBRegressor(n_estimators=3, objective=compute_gradients, eval_metric=compute_bias)
        classifier = xgb.XGBClassifier(n_estimators=3, eval_metric=["error", "auc"])
        results = []
        for estimator, labels in ((regressor, Y), (classifier, Y > 1)):
            estimator.set_params(**PARAMS).fit(
                frame, labels, sample_weight=X[:, 3] + 1, eval_set=[(frame, labels)]
            )
            results += estimator.evals_result(), estimator.predict(frame), estimator.apply(frame)
            results += estimator.feature_importances_, estimator.intercept_, estimator.score(frame, labels)
        return results, classifier.predict_proba(X, iteration_range=(0, 2)), classifier.classes_

    assert_same_result(run)


def test_estimators_have_the_same_parameters():
    for name in ("XGBRegressor", "XGBClassifier", "XGBRanker"):
        actual, expected = (getattr(xgb, name)(eta=0.1).get_params() for xgb in (adapter, xgboost))
        assert actual == pytest.approx(expected, nan_ok=True)


def test_a_ranker_reads_the_column_qid():
    frame = pd.DataFrame(X).add_prefix("x").assign(qid=np.arange(600) // 20)
    ranker = adapter.XGBRanker(n_estimators=3).fit(frame, CLASSES)
    ranker.save_model("ranker.json")
    reference = xgboost.XGBRanker()
    reference.load_model("ranker.json")
    assert_close(ranker.predict(frame), reference.predict(frame))
    assert_close(ranker.score(frame, CLASSES), reference.score(frame, CLASSES))


def test_categories_pass_between_the_libraries():
    frame = pd.DataFrame(
        {"text": pd.Categorical(np.array(list("hgfedcba"))[X[:, 0].astype(int)]), "x": X[:, 1]}
    )
    frame["number"] = pd.Categorical(10 * X[:, 2].astype(int))
    for trainer in (adapter, xgboost):
        content = trainer.train(PARAMS, trainer.DMatrix(frame, Y), 8).save_raw("json")
        assert_same_result(
            lambda xgb, content=content: xgb.Booster(model_file=content).inplace_predict(frame)
        )
    assert_same_result(lambda xgb: xgb.train(PARAMS, xgb.DMatrix(frame, Y), 5).inplace_predict(frame))


def test_category_codes_in_an_array():
    types = ["c", "q", "c", "q"]
    codes = np.where(X == 2, 9, X)  # Some codes do not occur.
    assert_same_result(
        lambda xgb: (
            xgb.XGBRegressor(n_estimators=5, feature_types=types, **PARAMS).fit(codes, Y).predict(codes)
        )
    )
    for trainer in (adapter, xgboost):
        content = trainer.train(PARAMS, trainer.DMatrix(codes, Y, feature_types=types), 8).save_raw()
        assert_same_result(
            lambda xgb, content=content: xgb.Booster(model_file=content).predict(
                xgb.DMatrix(codes, feature_types=types), validate_features=False
            )
        )


def test_an_iterator_with_weights_and_margins():
    def run(xgb):
        class Batches(xgb.DataIter):
            start = 0

            def next(self, input_data):
                rows = slice(self.start, self.start + 200)
                self.start += 200
                if rows.start < 600:
                    frame = pd.DataFrame(X[rows], columns=list("abcd"))
                    input_data(data=frame, label=Y[rows], weight=X[rows, 3] + 1, base_margin=X[rows, 2])
                return rows.start < 600

            def reset(self):
                self.start = 0

        data = xgb.QuantileDMatrix(Batches())
        booster = xgb.train(PARAMS, data, 3)
        fields = data.get_label(), data.get_weight(), data.get_base_margin(), data.feature_names
        return booster.predict(data), booster.get_score(), fields, data.num_nonmissing()

    assert_same_result(run)


def test_the_groups_of_an_iterators_batches_stay_apart():
    class Batches(adapter.DataIter):
        def next(self, input_data):
            if (start := next(self.starts, None)) is not None:
                input_data(data=X[start : start + 200], label=CLASSES[start : start + 200], group=[200])
            return start is not None

        def reset(self):
            self.starts = iter(range(0, 600, 200))

    streamed, whole = adapter.QuantileDMatrix(Batches()), adapter.DMatrix(X, CLASSES, group=[200] * 3)
    assert streamed.get_group().tolist() == [200] * 3
    params = {"objective": "rank:ndcg"}
    assert_close(*(adapter.train(params, data, 2).predict(data) for data in (streamed, whole)))
