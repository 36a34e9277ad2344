"""A weighted classifier of several classes, with early stopping and a plot of its importances."""

import numpy as np
import xgboost as xgb
from matplotlib.figure import Figure
from sklearn.metrics import log_loss

from tests.adapter.data import make_classes

X, y = make_classes(4)
weights = np.where(y == 0, 3.0, 1.0)
model = xgb.XGBClassifier(max_depth=3, early_stopping_rounds=3, importance_type="total_gain", random_state=1)
model.fit(
    X[:4000],
    y[:4000],
    sample_weight=weights[:4000],
    eval_set=[(X[4000:], y[4000:])],
    sample_weight_eval_set=[weights[4000:]],
    verbose=False,
)
axes = xgb.plot_importance(model, ax=Figure().subplots(), importance_type="total_gain", max_num_features=2)
assert axes.get_yticklabels()[-1].get_text() == f"f{model.feature_importances_.argmax()}"
assert model.classes_.tolist() == [0, 1, 2, 3]
scores = {
    "best": model.best_score,
    "logloss": log_loss(y[4000:], model.predict_proba(X[4000:]), sample_weight=weights[4000:]),
}
