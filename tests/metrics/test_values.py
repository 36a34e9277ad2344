import math
from dataclasses import replace

import numpy as np
import pytest
import xgboost
from sklearn.metrics import mean_poisson_deviance

from ooc_boost.data.batch import MarginBatch
from ooc_boost.errors import InputError
from ooc_boost.metrics import CustomMetric, evaluate_metrics, parse_metric
from ooc_boost.metrics.names import METRIC_NAMES
from ooc_boost.objectives import make_objective
from ooc_boost.params.groups import OBJECTIVES, TrainParams
from tests.objectives.scans import (
    N_CLASSES,
    make_objective_rows,
    make_scan,
    make_xgboost_params,
    run_on_ranks,
    split_batches,
    to_dmatrix,
)

CASES = [
    ("reg:squarederror", ["rmse", "mae"], {}),
    ("reg:pseudohubererror", ["mphe"], {"huber_slope": 2.0}),
    ("reg:quantileerror", ["quantile"], {"quantile_alpha": 0.8}),
    ("binary:logistic", ["logloss", "error", "error@0.7", "auc", "aucpr", "rmse"], {}),
    ("reg:logistic", ["logloss", "error", "auc", "aucpr"], {}),
    ("count:poisson", ["poisson-nloglik", "rmsle"], {}),
    ("reg:gamma", ["gamma-deviance", "gamma-nloglik", "mape"], {}),
    ("reg:tweedie", ["tweedie-nloglik@1.5", "tweedie-nloglik@1.2"], {}),
    ("multi:softprob", ["mlogloss", "merror", "auc", "aucpr"], {}),
    ("rank:ndcg", ["ndcg", "ndcg@5", "ndcg-", "ndcg@5-", "ndcg@1000"], {}),
    ("rank:pairwise", ["map", "map@5", "map-", "map@5-"], {}),
]


def compute_values(names, objective, scan, **settings):
    params = TrainParams(**settings)
    metrics = [parse_metric(name, params) if isinstance(name, str) else name for name in names]
    return evaluate_metrics(metrics, scan, make_objective(objective, params, N_CLASSES).transform)


def test_every_metric_has_a_case():
    families = {name.partition("@")[0].rstrip("-") for _, names, _ in CASES for name in names}
    assert families | {"poisson-deviance"} == set(METRIC_NAMES)


@pytest.mark.parametrize("weighted", [False, True])
def test_poisson_deviance_equals_scikit_learns(weighted):
    rows = make_objective_rows("count:poisson", weighted=weighted)
    expected = mean_poisson_deviance(
        rows.label, np.exp(rows.margin[0], dtype=float), sample_weight=rows.weight
    )
    actual = compute_values(["poisson-deviance"], "count:poisson", make_scan(split_batches(rows, 3)))
    assert actual == {"poisson-deviance": pytest.approx(expected, rel=1e-6)}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("objective", "names", "settings"), CASES)
def test_values_equal_xgboost(objective, names, settings, weighted, tied):
    rows = make_objective_rows(objective, weighted=weighted)
    if tied and not objective.startswith("multi:"):
        rows = replace(rows, margin=np.round(rows.margin))
    if "map" in names:
        rows = replace(rows, label=(rows.label > 1).astype(np.float32))
    if weighted and rows.group_starts is not None:
        rows.label[rows.group_starts[:-1]] = 1  # XGBoost leaves groups with no relevant row unweighted.
    matrix = to_dmatrix(rows)
    log = {}
    params = make_xgboost_params(objective, **settings, eval_metric=names, eta=0)
    xgboost.train(params, matrix, 1, evals=[(matrix, "rows")], evals_result=log, verbose_eval=False)
    actual = compute_values(names, objective, make_scan(split_batches(rows, 4)), **settings)
    assert list(actual) == names
    assert list(actual.values()) == pytest.approx([value for (value,) in log["rows"].values()], rel=2e-6)


@pytest.mark.parametrize(("objective", "names", "settings"), CASES)
def test_values_are_the_same_in_any_order_and_on_any_ranks(objective, names, settings):
    batches = list(split_batches(make_objective_rows(objective, weighted=True), 8))
    batches.append(next(split_batches(batches[0], 10_000)))  # with no rows
    expected = compute_values(names, objective, make_scan(batches))
    assert compute_values(names, objective, make_scan(batches[::-1], 3)) == expected
    assert run_on_ranks(batches, 3, lambda scan: compute_values(names, objective, scan)) == [expected] * 3


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_default_metric_fits_and_prefers_informed_margins(name):
    rows = make_objective_rows(name)
    objective = make_objective(name, TrainParams(), N_CLASSES)
    metric = parse_metric(objective.default_metric, TrainParams())
    metric.validate_task(objective.task)
    informed, negated = (
        evaluate_metrics(
            [metric], make_scan([replace(rows, margin=sign * rows.margin)]), objective.transform
        )[metric.name]
        for sign in (1, -1)
    )
    assert (informed > negated) == metric.maximize


def test_a_group_with_nothing_relevant_counts_by_its_weight():
    margin, label, weight = np.array([[2, 1, 2, 1], [0, 0, 0, 2], [3, 3, 1, 1]], np.float32)
    scan = make_scan([MarginBatch(margin[None], label, weight, np.array([0, 2, 4]))])
    assert compute_values(["map", "map-"], "rank:ndcg", scan) == {"map": 3.5 / 4, "map-": 0.5 / 4}


def test_an_undefined_metric_is_nan():
    rows = make_objective_rows("binary:logistic", 10)
    for batches in ([], [replace(rows, weight=np.zeros(10, np.float32))]):
        assert all(
            map(
                math.isnan,
                compute_values(["logloss", "auc"], "binary:logistic", make_scan(batches)).values(),
            )
        )
    one_class = make_scan([replace(rows, label=np.ones(10, np.float32))])
    assert all(map(math.isnan, compute_values(["auc", "aucpr"], "binary:logistic", one_class).values()))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("loglos", "Did you mean 'logloss'"),
        ("AUC", "Did you mean 'auc'"),
        ("f1", "The metrics are rmse"),
        ("", "Unknown metric"),
        ("auc-", "Unknown metric"),
        ("auc@5", "takes no value"),
        ("ndcg@0", "at least 1"),
        ("map@2.5", "whole number"),
        ("error@", "must be a number"),
        ("tweedie-nloglik@2", "at most"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(InputError, match=message):
        parse_metric(name, TrainParams())


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [("merror", "binary", "logloss"), ("rmse", "multiclass", "mlogloss"), ("ndcg", "binary", "--group")],
)
def test_a_metric_that_does_not_fit_the_task(name, task, message):
    with pytest.raises(InputError, match=message):
        parse_metric(name, TrainParams()).validate_task(task)


@pytest.mark.parametrize(
    ("name", "objective", "message"),
    [
        ("auc", "reg:squarederror", "labels from 0 to 1"),
        ("gamma-deviance", "reg:tweedie", "labels above 0"),
        ("mlogloss", "binary:logistic", "does not fit"),
        ("rmse", "multi:softprob", "does not fit"),
        ("map", "binary:logistic", "--group"),
    ],
)
def test_a_metric_that_does_not_fit_the_rows(name, objective, message):
    with pytest.raises(InputError, match=message):
        compute_values([name], objective, make_scan([make_objective_rows(objective)]))


def test_custom_metrics():
    def compute_squared_error(prediction, label, weight):
        return (prediction - label) ** 2

    def compute_error_ratio(prediction, label, weight):
        return weight @ abs(prediction - label), weight.sum()

    metrics = [
        CustomMetric(compute_squared_error, finish=math.sqrt),
        "rmse",
        CustomMetric(compute_error_ratio, "ratio"),
        "mae",
    ]
    actual = compute_values(
        metrics,
        "binary:logistic",
        make_scan(split_batches(make_objective_rows("binary:logistic", weighted=True), 5)),
    )
    assert [actual["compute_squared_error"], actual["ratio"]] == pytest.approx(
        [actual["rmse"], actual["mae"]]
    )


@pytest.mark.parametrize("result", [0.5, None, "high", ("name", 0.5), np.zeros(2), (1, 2, 3)])
def test_a_custom_metric_that_cannot_be_summed_is_rejected(result):
    with pytest.raises(InputError, match="one block at a time"):
        compute_values(
            [CustomMetric(lambda *_: result)], "reg:gamma", make_scan([make_objective_rows("reg:gamma")])
        )


def test_a_custom_metric_needs_a_unique_name():
    with pytest.raises(InputError, match="Two metrics"):
        compute_values(["mae", CustomMetric(lambda *_: (1, 1), "mae")], "reg:gamma", make_scan([]))
