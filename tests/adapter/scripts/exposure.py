"""Claim counts with an exposure, a marker for missing values, and constraints by name."""

import numpy as np
import pandas as pd
import xgboost as xgb
from sklearn.metrics import mean_poisson_deviance

from tests.adapter.data import make_regression

X, _ = make_regression()
rng = np.random.default_rng(1)
years = rng.uniform(0.2, 3, len(X))
claims = rng.poisson(years * np.exp(0.5 * X[:, 0] - 0.3 * np.abs(X[:, 1])))
frame = pd.DataFrame(X[:, :3], columns=["power", "age", "density"]).mask(rng.random((len(X), 3)) < 0.1, -999)
dtrain, dtest = (
    xgb.DMatrix(frame[rows], claims[rows], base_margin=np.log(years[rows]), missing=-999)
    for rows in (slice(4000), slice(4000, None))
)
params = {
    "objective": "count:poisson",
    "max_depth": 3,
    "monotone_constraints": {"power": 1},
    "interaction_constraints": [["power", "age"], ["density"]],
}
log = {}
booster = xgb.train(params, dtrain, 25, evals=[(dtest, "test")], evals_result=log, verbose_eval=False)
scores = {
    "likelihood": log["test"]["poisson-nloglik"][-1],
    "deviance": mean_poisson_deviance(claims[4000:], booster.predict(dtest)),
    "total": booster.predict(dtest).sum(),
}
