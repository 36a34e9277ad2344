"""A decaying learning rate, checkpoints, and early stopping that returns the best model."""

from pathlib import Path

import xgboost as xgb
from sklearn.metrics import mean_absolute_error

from tests.adapter.data import make_regression

X, y = make_regression()
Path("checkpoints").mkdir()
model = xgb.XGBRegressor(
    n_estimators=100,
    max_depth=3,
    eval_metric=mean_absolute_error,
    callbacks=[
        xgb.callback.LearningRateScheduler(lambda epoch: 0.5 * 0.9**epoch),
        xgb.callback.TrainingCheckPoint("checkpoints", interval=4),
        xgb.callback.EarlyStopping(
            rounds=3,
            metric_name="mean_absolute_error",
            data_name="validation_1",
            min_delta=0.005,
            save_best=True,
        ),
    ],
)
model.fit(X[:4000], y[:4000], eval_set=[(X[:4000], y[:4000]), (X[4000:], y[4000:])], verbose=5)
assert model.get_booster().num_boosted_rounds() == model.best_iteration + 1 < 100

checkpoint = xgb.Booster(model_file="checkpoints/model_4.ubj")
scores = {
    "best": model.best_score,
    "checkpoint": mean_absolute_error(y[4000:], checkpoint.inplace_predict(X[4000:])),
}
