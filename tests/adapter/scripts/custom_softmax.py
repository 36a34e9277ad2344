"""A custom objective with several outputs."""

import numpy as np
import xgboost as xgb
from scipy.special import softmax
from sklearn.metrics import log_loss

from tests.adapter.data import make_classes

X, y = make_classes(3)
dtrain, dtest = xgb.DMatrix(X[:4000], y[:4000]), xgb.DMatrix(X[4000:], y[4000:])


def compute_gradients(margins, data):
    probabilities = softmax(margins, axis=1)
    return probabilities - np.eye(3)[data.get_label().astype(int)], 2 * probabilities * (1 - probabilities)


booster = xgb.train({"num_class": 3, "max_depth": 3}, dtrain, 15, obj=compute_gradients)
scores = {
    "accuracy": (booster.predict(dtest) == y[4000:]).mean(),
    "logloss": log_loss(y[4000:], softmax(booster.predict(dtest, output_margin=True).astype(float), axis=1)),
}
