import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import ooc_boost
from ooc_boost.sklearn import OOCBoostClassifier, OOCBoostRanker, OOCBoostRegressor
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_matrix, make_mixed_table

EXCEPTIONS = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{estimator_class}_data" for estimator_class in ("dense", "sparse")],
    "Its tolerance of 1e-7 is finer than float32 gradients.",
)


@parametrize_with_checks(
    [OOCBoostClassifier(n_estimators=5, n_jobs=1), OOCBoostRegressor(n_estimators=5, n_jobs=1)],
    expected_failed_checks=lambda _: EXCEPTIONS,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def data():
    return make_mixed_matrix(900)


def test_an_estimator_grows_the_trees_of_train(data):
    estimator = OOCBoostRegressor(n_estimators=4, learning_rate=0.2, subsample=0.7, random_state=3).fit(*data)
    assert get_comparable_trees(estimator.model_) == get_comparable_trees(
        ooc_boost.train(data, rounds=4, eta=0.2, subsample=0.7, seed=3)
    )
    assert estimator.feature_importances_.shape == (data[0].shape[1],)
    assert estimator.feature_importances_.sum() == pytest.approx(1)
    assert estimator.apply(data[0]).shape == (900, 4)


@pytest.mark.parametrize("estimator_class", [OOCBoostClassifier, OOCBoostRegressor])
def test_a_weight_equals_repeating_the_row(estimator_class):
    rng = np.random.default_rng(0)
    matrix = rng.random((200, 2))
    labels = rng.integers(0, 3, 200)
    weights = rng.integers(0, 4, 200)
    weighted = estimator_class(n_estimators=5, max_depth=2).fit(matrix, labels, weights)
    repeated = clone(weighted).fit(matrix.repeat(weights, axis=0), labels.repeat(weights))
    assert weighted.model_.predict(matrix) == pytest.approx(repeated.model_.predict(matrix), rel=1e-5)


def test_grid_search_over_a_pipeline_and_pickling(data):
    matrix = data[0]
    labels = np.where(data[1] > 0, "up", "down")
    pipeline = make_pipeline(StandardScaler(), OOCBoostClassifier(n_estimators=8))
    search = GridSearchCV(
        pipeline, {"oocboostclassifier__learning_rate": [1e-4, 0.5]}, cv=2, scoring="neg_log_loss"
    )
    search.fit(matrix, labels)
    assert search.best_params_ == {"oocboostclassifier__learning_rate": 0.5}
    copy = pickle.loads(pickle.dumps(search.best_estimator_))
    assert (copy.predict_proba(matrix) == search.predict_proba(matrix)).all()
    assert (copy.predict(matrix) == labels).mean() > 0.85


def test_a_data_frame_keeps_its_categories_and_the_saved_model_its_labels():
    frame = make_mixed_table(900).to_pandas().sample(frac=1, random_state=0)
    features = frame.drop(columns=get_ignored_columns())
    labels = frame["kind"].map(dict(enumerate("dcba")))
    estimator = OOCBoostClassifier(n_estimators=4).fit(features, labels)
    assert list(estimator.feature_names_in_) == estimator.model_.feature_names == list(features)
    assert estimator.feature_importances_[list(features).index("city")] > 0
    estimator.model_.save("m.json")
    assert (
        ooc_boost.Model.load("m.json").predict(features, labels=True) == estimator.predict(features)
    ).all()


def test_arrays_and_frames_can_be_mixed(data):
    frame = pd.DataFrame(data[0])
    on_array, on_frame = (
        OOCBoostRegressor(n_estimators=3).fit(values, data[1]) for values in (data[0], frame)
    )
    assert (on_array.predict(frame) == on_frame.predict(data[0])).all()


def test_early_stopping_on_an_eval_set(data):
    matrix = data[0]
    labels = np.where(data[1] > 0, 5, -5)
    estimator = OOCBoostClassifier(learning_rate=1.0, early_stopping_rounds=2)
    estimator.fit(matrix[:600], labels[:600], eval_set=[(matrix[600:], labels[600:])])
    curve = estimator.model_.history["validation_0-logloss"]
    assert estimator.model_.n_rounds == np.argmin(curve) + 1 == len(curve) - 2
    with pytest.raises(ValueError, match="label 6"):
        estimator.fit(matrix, labels, eval_set=[(matrix, labels + 1 * (labels > 0))])


def test_absent_zero_makes_sparse_and_dense_alike(data):
    matrix = np.nan_to_num(data[0])
    estimator = OOCBoostRegressor(n_estimators=3, absent="zero").fit(scipy.sparse.csr_array(matrix), data[1])
    assert (estimator.predict(matrix) == estimator.predict(scipy.sparse.csc_array(matrix))).all()


def test_the_ranker(data):
    matrix = data[0]
    relevance = np.digitize(data[1], [0, 2])
    qid = np.arange(900) // 30
    ranker = OOCBoostRanker(n_estimators=5).fit(
        matrix, relevance, qid=qid, eval_set=[(matrix, relevance, qid)]
    )
    assert get_comparable_trees(ranker.model_) == get_comparable_trees(
        clone(ranker).fit(matrix, relevance, group=[30] * 30).model_
    )
    assert ranker.score(matrix, relevance, qid) > 0.95
    by_query, by_row = (
        clone(ranker).fit(matrix, relevance, values, qid=qid) for values in (np.arange(30), qid)
    )
    assert (
        get_comparable_trees(by_query.model_)
        == get_comparable_trees(by_row.model_)
        != get_comparable_trees(ranker.model_)
    )
    with pytest.raises(ValueError, match="qid"):
        ranker.fit(matrix, relevance)
    with config_context(enable_metadata_routing=True):
        routed = OOCBoostRanker().set_fit_request(qid=True).set_score_request(qid=True)
        search = GridSearchCV(routed, {"n_estimators": [0, 5]}, cv=GroupKFold(2))
        assert search.fit(matrix, relevance, qid=qid, groups=qid).best_params_ == {"n_estimators": 5}


def test_validation_weights_margins_and_results(data, capsys):
    matrix, signal = data
    weights, offsets = np.linspace(0, 2, 900), np.linspace(-1, 1, 900)
    rounds = []
    estimator = OOCBoostRegressor(
        n_estimators=9,
        callbacks=[lambda report: rounds.append(report.round) or report.round == 4],
        device="cpu",
        verbosity=0,
        importance_type="weight",
    ).fit(
        matrix,
        signal,
        base_margin=offsets,
        eval_set=[(matrix, signal)],
        sample_weight_eval_set=[weights],
        base_margin_eval_set=[offsets],
        verbose=2,
    )
    assert (rounds, estimator.best_iteration) == ([1, 2, 3, 4], 3)
    errors = [
        estimator.predict(matrix, base_margin=offsets, iteration_range=(0, stop)) - signal for stop in rounds
    ]
    expected = [np.average(error**2, weights=weights) ** 0.5 for error in errors]
    assert estimator.evals_result() == {"validation_0": {"rmse": pytest.approx(expected, rel=1e-5)}}
    assert estimator.best_score == pytest.approx(expected[-1], rel=1e-5)
    lines = capsys.readouterr().err.splitlines()
    assert [line.rpartition(" ")[0] for line in lines] == [f"Round {n}: validation_0-rmse" for n in (2, 4)]
    counts = estimator.model_.importance("count")
    assert estimator.feature_importances_[0] == pytest.approx(counts["f0"] / sum(counts.values()))
    with pytest.raises(ValueError, match="1 entries, and sample_weight_eval_set has 2"):
        estimator.fit(matrix, signal, eval_set=[data], sample_weight_eval_set=[weights] * 2)


def test_a_saved_classifier_loads_and_continues_with_its_labels(data):
    frame = pd.DataFrame(data[0]).add_prefix("x")
    labels = np.array(["mid", "high", "low"])[np.digitize(data[1], [0, 2])]
    first = OOCBoostClassifier(n_estimators=2).fit(frame, labels)
    first.save_model("first.ubj")
    loaded = OOCBoostClassifier().load_model("first.ubj")
    assert list(loaded.feature_names_in_) == list(frame)
    assert (loaded.predict(frame) == first.predict(frame)).all()

    expected = OOCBoostClassifier(n_estimators=4).fit(frame, labels).predict_proba(frame)
    for source in (first, first.model_, "first.ubj"):
        continued = clone(first).fit(frame, labels, xgb_model=source)
        assert continued.predict_proba(frame) == pytest.approx(expected, abs=1e-3)
    is_kept = labels != "high"
    continued = clone(first).fit(frame[is_kept], labels[is_kept], xgb_model=first)
    assert continued.classes_.tolist() == ["high", "low", "mid"]
    assert continued.score(frame[is_kept], labels[is_kept]) > 0.9
    with pytest.raises(ValueError, match="cannot use a model with the objective multi:softprob"):
        OOCBoostRegressor().load_model("first.ubj")


def test_the_forms_of_a_rankers_eval_set_agree(data):
    matrix, relevance, qid = data[0], np.digitize(data[1], [0, 2]), np.arange(900) // 30
    pair, weights = (matrix, relevance), np.arange(30.0)
    results = [
        OOCBoostRanker(n_estimators=2).fit(*pair, qid=qid, **arguments).evals_result()
        for arguments in (
            {"eval_set": [(*pair, qid)], "sample_weight_eval_set": [weights[qid]]},
            {"eval_set": [pair], "eval_qid": [qid], "sample_weight_eval_set": [weights]},
            {"eval_set": [pair], "eval_group": [[30] * 30], "sample_weight_eval_set": [weights]},
            {"eval_set": [pair], "eval_qid": [qid]},
        )
    ]
    assert results[0] == results[1] == results[2] != results[3]
