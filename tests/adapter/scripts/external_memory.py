"""Training from files that an iterator loads one at a time."""

import numpy as np
import xgboost as xgb

from tests.adapter.data import make_regression


class FileIterator(xgb.DataIter):
    def __init__(self, paths):
        self._paths = paths
        self._index = 0
        super().__init__(cache_prefix="./cache")

    def next(self, input_data):
        if self._index == len(self._paths):
            return False
        with np.load(self._paths[self._index]) as arrays:
            input_data(data=arrays["X"], label=arrays["y"])
        self._index += 1
        return True

    def reset(self):
        self._index = 0


X, y = make_regression()
paths = [f"part{index}.npz" for index in range(6)]
for path, rows in zip(paths, np.array_split(np.arange(len(y)), 6), strict=True):
    np.savez(path, X=X[rows], y=y[rows])

dtrain = xgb.ExtMemQuantileDMatrix(FileIterator(paths[:3]), max_bin=128)
dtest = xgb.ExtMemQuantileDMatrix(FileIterator(paths[3:]), max_bin=128, ref=dtrain)
log = {}
booster = xgb.train(
    {"max_bin": 128, "max_depth": 3}, dtrain, 20, evals=[(dtrain, "train"), (dtest, "test")], evals_result=log
)
scores = {name: curves["rmse"][-1] for name, curves in log.items()}
scores["mae"] = np.abs(booster.predict(dtest) - dtest.get_label()).mean()
scores["entries"] = dtrain.num_row() * dtrain.num_col()
