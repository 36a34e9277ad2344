"""Cross-validation with stratified folds, early stopping and a parameter that depends on the fold."""

import xgboost as xgb

from tests.adapter.data import make_classes


def balance_classes(dtrain, dtest, params):
    labels = dtrain.get_label()
    return dtrain, dtest, params | {"scale_pos_weight": (labels == 0).sum() / (labels == 1).sum()}


X, y = make_classes(2)
table = xgb.cv(
    {"objective": "binary:logistic", "max_depth": 3, "eta": 0.5},
    xgb.DMatrix(X[:4000], y[:4000]),
    num_boost_round=100,
    nfold=3,
    stratified=True,
    metrics={"auc"},
    seed=1,
    fpreproc=balance_classes,
    early_stopping_rounds=3,
    callbacks=[xgb.callback.EvaluationMonitor(show_stdv=True)],
)
assert list(table) == ["train-auc-mean", "train-auc-std", "test-auc-mean", "test-auc-std"]
assert table["test-auc-mean"].idxmax() == len(table) - 1
scores = {"test": table["test-auc-mean"].iloc[-1], "train": table["train-auc-mean"].iloc[5]}
