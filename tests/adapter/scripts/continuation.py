"""Training in stages: from a file, from a pickle and from margins. Then slicing the result."""

import pickle

import xgboost as xgb
from sklearn.metrics import root_mean_squared_error

from tests.adapter.data import make_regression

X, y = make_regression()
names = list("abcdef")
dtrain = xgb.DMatrix(X[:4000], y[:4000], feature_names=names)
dtest = xgb.DMatrix(X[4000:], y[4000:], feature_names=names)
params = {"max_depth": 3, "eta": 0.2}

xgb.train(params, dtrain, 5).save_model("stage1.json")
second = pickle.loads(pickle.dumps(xgb.train(params, dtrain, 5, xgb_model="stage1.json")))
third = xgb.train(params, dtrain, 5, xgb_model=second)
assert (second.num_boosted_rounds(), third.num_boosted_rounds(), third.feature_names) == (10, 15, names)
scores = {
    "continued": root_mean_squared_error(y[4000:], third.predict(dtest)),
    "slice": root_mean_squared_error(y[4000:], third[2:8].predict(dtest)),
}

for data in (dtrain, dtest):
    data.set_base_margin(second.predict(data, output_margin=True))
scores["from margins"] = root_mean_squared_error(y[4000:], xgb.train(params, dtrain, 5).predict(dtest))
