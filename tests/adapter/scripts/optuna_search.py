"""A search with Optuna over one DMatrix, with a callback that reports each round."""

import optuna
import xgboost as xgb

from tests.adapter.data import make_classes

X, y = make_classes(2)
dtrain, dvalid = xgb.DMatrix(X[:4000], y[:4000]), xgb.DMatrix(X[4000:], y[4000:])


class PruningCallback(xgb.callback.TrainingCallback):
    def __init__(self, trial):
        self.trial = trial

    def after_iteration(self, model, epoch, evals_log):
        self.trial.report(evals_log["valid"]["logloss"][-1], epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned
        return False


def run_trial(trial):
    params = {
        "verbosity": 0,
        "objective": "binary:logistic",
        "booster": "gbtree",
        "lambda": trial.suggest_float("lambda", 0.01, 10, log=True),
        "alpha": trial.suggest_float("alpha", 0.01, 1, log=True),
        "subsample": trial.suggest_float("subsample", 0.7, 1),
        "eta": trial.suggest_float("eta", 0.05, 0.3),
        "max_depth": trial.suggest_int("max_depth", 2, 4),
        "max_leaves": trial.suggest_int("max_leaves", 4, 12),
        "grow_policy": trial.suggest_categorical("grow_policy", ["depthwise", "lossguide"]),
    }
    log = {}
    callbacks = [PruningCallback(trial)]
    xgb.train(
        params,
        dtrain,
        20,
        evals=[(dvalid, "valid")],
        evals_result=log,
        callbacks=callbacks,
        verbose_eval=False,
    )
    return log["valid"]["logloss"][-1]


study = optuna.create_study(
    sampler=optuna.samplers.RandomSampler(seed=0), pruner=optuna.pruners.MedianPruner(n_startup_trials=2)
)
study.optimize(run_trial, n_trials=6)
scores = {"best": study.best_value, "first": study.trials[0].value}
