"""Early stopping with a watch list, and prediction with the best rounds."""

import xgboost as xgb
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split

from tests.adapter.data import make_classes

X_train, X_test, y_train, y_test = train_test_split(*make_classes(2), test_size=0.5, random_state=0)
dtrain, dtest = xgb.DMatrix(X_train, label=y_train), xgb.DMatrix(X_test, label=y_test)
params = {
    "booster": "gbtree",
    "device": "cpu",
    "verbosity": 0,
    "objective": "binary:logistic",
    "eval_metric": ["auc", "logloss"],
    "max_depth": 3,
}
log = {}
booster = xgb.train(
    params,
    dtrain,
    200,
    evals=[(dtrain, "train"), (dtest, "test")],
    early_stopping_rounds=5,
    evals_result=log,
    verbose_eval=10,
)
assert booster.num_boosted_rounds() == booster.best_iteration + 6 == len(log["train"]["auc"])
probabilities = booster.predict(dtest, iteration_range=(0, booster.best_iteration + 1))
scores = {
    "best": booster.best_score,
    "logloss": log_loss(y_test, probabilities),
    "auc": roc_auc_score(y_test, probabilities),
    "training loss": log["train"]["logloss"][9],
}
