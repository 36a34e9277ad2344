"""A grid search over a pipeline."""

import xgboost as xgb
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from tests.adapter.data import make_classes

X, y = make_classes(2)
pipeline = Pipeline([("scale", StandardScaler()), ("model", xgb.XGBClassifier(n_estimators=12, n_jobs=1))])
grid = {"model__max_depth": [1, 3], "model__learning_rate": [0.03, 0.3]}
search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(X[:4000], y[:4000])
assert search.best_params_ == {"model__max_depth": 3, "model__learning_rate": 0.3}
scores = {"search": search.best_score_, "accuracy": search.best_estimator_.score(X[4000:], y[4000:])}
