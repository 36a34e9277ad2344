"""A data frame with text and integer categories, through an estimator and its saved file."""

import xgboost as xgb

from tests.adapter.data import make_frame

X, y = make_frame()
model = xgb.XGBRegressor(n_estimators=25, max_depth=3, tree_method="hist", enable_categorical=True)
model.fit(X[:4000], y[:4000], eval_set=[(X[4000:], y[4000:])], verbose=False)
model.save_model("categories.ubj")

loaded = xgb.XGBRegressor()
loaded.load_model("categories.ubj")
assert list(loaded.feature_names_in_) == list(X.columns)
partitioned = xgb.train({"max_cat_to_onehot": 1, "max_depth": 3}, xgb.DMatrix(X[:4000], y[:4000]), 15)
scores = {
    "rmse": model.evals_result()["validation_0"]["rmse"][-1],
    "r2": loaded.score(X[4000:], y[4000:]),
    "partitioned": float(partitioned.eval(xgb.DMatrix(X[4000:], y[4000:])).split(":")[1]),
}
