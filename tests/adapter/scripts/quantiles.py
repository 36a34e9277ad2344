"""A prediction interval from quantile regression."""

import numpy as np
import xgboost as xgb
from sklearn.metrics import mean_pinball_loss

from tests.adapter.data import make_regression

X, y = make_regression()
alphas = np.array([0.1, 0.5, 0.9])
dtrain = xgb.QuantileDMatrix(X[:4000], y[:4000])
dtest = xgb.QuantileDMatrix(X[4000:], y[4000:], ref=dtrain)
params = {"objective": "reg:quantileerror", "quantile_alpha": alphas, "learning_rate": 0.3, "max_depth": 3}
booster = xgb.train(params, dtrain, 90, evals=[(dtest, "test")], verbose_eval=False)

predictions = booster.inplace_predict(X[4000:])
assert predictions.shape == (len(X) - 4000, 3)
losses = [
    mean_pinball_loss(y[4000:], predictions[:, index], alpha=alpha) for index, alpha in enumerate(alphas)
]
scores = {"pinball": np.mean(losses)}
