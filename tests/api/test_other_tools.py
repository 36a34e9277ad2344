import numpy as np
import pytest
import treelite
import xgboost

from ooc_boost import Model, Rows, train
from ooc_boost.errors import InputError
from ooc_boost.params.groups import OBJECTIVES
from tests.datasets import get_ignored_columns, make_mixed_matrix, make_mixed_table

MATRIX, SIGNAL = make_mixed_matrix(1200)
MATRIX = MATRIX[:, :-1]  # XGBoost cannot tell the last column's values apart.
QUERIES = np.arange(1200) // 20
LABELS = {
    "reg:logistic": 1 / (1 + np.exp(-SIGNAL)),
    "reg:gamma": np.exp(SIGNAL / 3),
    "reg:tweedie": np.maximum(SIGNAL, 0),
    "count": np.maximum(SIGNAL, 0).round(),
    "binary": (SIGNAL > 0).astype(int),
    "multi": np.digitize(SIGNAL, [-1, 1]),
    "rank:map": (SIGNAL > 0).astype(int),
    "rank": np.digitize(SIGNAL, [0, 2]),
}


def make_rows(objective):
    label = LABELS.get(objective, LABELS.get(objective.partition(":")[0], SIGNAL))
    return Rows(MATRIX, label, group=QUERIES if objective.startswith("rank") else None)


def train_xgboost(objective, rounds=3):
    rows = make_rows(objective)
    params = {"objective": objective, "nthread": 1, "max_depth": 4}
    params |= {"num_class": 3} if objective.startswith("multi") else {}
    params |= {"quantile_alpha": 0.8} if "quantile" in objective else {}
    booster = xgboost.train(params, xgboost.DMatrix(MATRIX, rows.label, qid=rows.group, nthread=1), rounds)
    booster.save_model("xgboost.json")
    return booster


def load_booster(path):
    return xgboost.Booster({"nthread": 1}, model_file=path)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_xgboost_predicts_the_same_in_batches_and_single_rows(objective):
    model = train(make_rows(objective), objective=objective, rounds=4, model="m.json")
    booster = load_booster("m.json")
    predictions = model.predict(MATRIX, labels=objective == "multi:softmax")
    assert np.ptp(predictions) > 0
    matrix = xgboost.DMatrix(MATRIX, nthread=1)
    assert booster.predict(matrix) == pytest.approx(predictions, rel=1e-5, abs=1e-6)
    assert (booster.predict(matrix, pred_leaf=True) == model.predict(MATRIX, leaves=True)).all()
    for row in range(0, 1200, 100):
        assert booster.inplace_predict(MATRIX[[row]]) == pytest.approx(predictions[[row]], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_xgboosts_models_predict_and_continue(objective):
    booster = train_xgboost(objective)
    rows = make_rows(objective)
    initial_model = Model.load("xgboost.json")
    margins = booster.inplace_predict(MATRIX, predict_type="margin")
    assert initial_model.predict(MATRIX, margin=True) == pytest.approx(margins, abs=1e-5)
    continued = train(rows, init_model="xgboost.json", valid=rows, rounds=3, model="m.json")
    assert (continued.n_rounds, continued.objective) == (6, objective)
    assert load_booster("m.json")[:3].inplace_predict(MATRIX, predict_type="margin") == pytest.approx(
        margins, abs=1e-5
    )
    (before,), (after,) = (model.evaluate(rows).metrics.values() for model in (initial_model, continued))
    assert after > before if objective.startswith("rank") else after < before
    assert list(continued.scores.values()) == pytest.approx([after], rel=1e-6)


def test_continuing_on_data_that_lacks_a_feature_of_the_model():
    booster = train_xgboost("reg:squarederror")
    with_missing_features = MATRIX.copy()
    assert {"f0", "f17"} <= booster.get_score().keys()
    with_missing_features[:, [0, *range(7, 19)]] = np.nan
    with open("less.libsvm", "w") as file:  # noqa: PTH123
        for label, row in zip(SIGNAL, with_missing_features, strict=True):
            print(
                label, *(f"{index}:{value}" for index, value in enumerate(row) if value == value), file=file
            )
    continued = train("less.libsvm", init_model="xgboost.json", rounds=2, model="m.json")
    rows = Rows(with_missing_features, SIGNAL, offset=booster.inplace_predict(with_missing_features))
    assert continued.predict(with_missing_features) == pytest.approx(
        train(rows, rounds=2, base_score=0).predict(rows), abs=1e-4
    )
    assert load_booster("m.json").inplace_predict(MATRIX) == pytest.approx(
        continued.predict(MATRIX), abs=1e-5
    )
    with pytest.raises(InputError, match="19 features, and the data only 18"):
        train((MATRIX[:, 1:], SIGNAL), init_model="xgboost.json")


@pytest.fixture
def frame():
    features = make_mixed_table(1200).drop_columns(["x19", *get_ignored_columns()]).to_pandas()
    return features.astype({"city": "category", "colour": "category"})


def test_categories_pass_to_xgboost_and_back(frame):
    label = make_mixed_table(1200)["y"].to_numpy()
    matrix = xgboost.DMatrix(frame, label, enable_categorical=True, nthread=1)
    xgboost.train({"nthread": 1}, matrix, 2).save_model("xgboost.json")
    for initial_model in (None, "xgboost.json"):
        model = train((frame, label), init_model=initial_model, rounds=3, model="m.json")
        assert "city" in model.importance()
        assert load_booster("m.json").predict(matrix) == pytest.approx(model.predict(frame), abs=1e-5)


@pytest.mark.parametrize(
    "objective", ["reg:squarederror", "binary:logistic", "multi:softprob", "count:poisson"]
)
def test_shap_and_treelite_take_trained_models(objective):
    import shap

    model = train(make_rows(objective), objective=objective, rounds=4, model="m.json")
    margins = model.predict(MATRIX[:50], margin=True)
    explanation = shap.TreeExplainer(load_booster("m.json"))(MATRIX[:50])
    assert explanation.values.sum(axis=1) + explanation.base_values == pytest.approx(margins, abs=1e-4)
    compiled = treelite.frontend.load_xgboost_model("m.json")
    predicted = treelite.gtil.predict(compiled, MATRIX[:50].astype(np.float32), nthread=1, pred_margin=True)
    assert predicted.squeeze() == pytest.approx(margins, abs=1e-5)
