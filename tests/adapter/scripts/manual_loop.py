"""A loop over Booster.update on LibSVM and sparse data, and leaf indices as features."""

import numpy as np
import scipy.sparse
import xgboost as xgb
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import log_loss

from tests.adapter.data import make_classes

X, y = make_classes(2)
X = scipy.sparse.csr_matrix(np.where(np.abs(X) < 0.5, 0, X))
dump_svmlight_file(X[:4000], y[:4000], "train.libsvm")
dtrain, dtest = xgb.DMatrix("train.libsvm?format=libsvm"), xgb.DMatrix(X[4000:], y[4000:])

booster = xgb.Booster([("objective", "binary:logistic"), ("max_depth", 3)], [dtrain, dtest])
for iteration in range(10):
    booster.update(dtrain, iteration)
line = booster.eval_set([(dtrain, "train"), (dtest, "test")], 9)
scores = {name: float(value) for name, value in (item.split(":") for item in line.split("\t")[1:])}

for iteration in range(10, 15):
    probabilities = booster.predict(dtrain, training=True)
    grad, hess = probabilities - dtrain.get_label(), probabilities * (1 - probabilities)
    booster.boost(dtrain, iteration, grad=grad, hess=hess)
assert booster.predict(dtest, pred_leaf=True).shape == (dtest.num_row(), 15)
scores["boosted"] = log_loss(y[4000:], booster.predict(dtest))
