"""An asymmetric loss whose costs are aligned with the rows, and a metric over all rows."""

import numpy as np
import xgboost as xgb

from tests.adapter.data import make_regression

X, y = make_regression()
dtrain, dtest = xgb.DMatrix(X[:4000], y[:4000]), xgb.DMatrix(X[4000:], y[4000:])
shortage_costs = np.where(X[:4000, 0] > 0, 8.0, 1.0)


def compute_gradients(margins, data):
    residuals = margins - data.get_label()
    costs = np.where(residuals < 0, shortage_costs, 1.0)
    return costs * residuals, costs


def compute_error_quantile(margins, data):
    return "q90", float(np.quantile(np.abs(margins - data.get_label()), 0.9))


log = {}
booster = xgb.train(
    {"tree_method": "hist", "max_depth": 3, "disable_default_eval_metric": 1},
    dtrain,
    num_boost_round=20,
    obj=compute_gradients,
    custom_metric=compute_error_quantile,
    evals=[(dtest, "test")],
    evals_result=log,
)
assert list(log["test"]) == ["q90"]
is_above = booster.predict(dtest) > y[4000:]
scores = {"q90": log["test"]["q90"][-1], "coverage": is_above[X[4000:, 0] > 0].mean()}
