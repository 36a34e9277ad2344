"""The CPU seconds of typical XGBoost jobs on one thread, with the adapter and with XGBoost.

python -m tools.adapter_jobs [--rows 5000 200000] [--rounds 100] [--repeats 3]
"""

import argparse
import time

import numpy as np
import xgboost

from ooc_boost import xgboost as adapter

PARAMS = {"objective": "binary:logistic", "eta": 0.1}
FEATURE_COUNT = 28


def compute_logistic_gradients(margins, data):
    probabilities = 1 / (1 + np.exp(-margins))
    return probabilities - data.get_label(), probabilities * (1 - probabilities)


def run_train(xgb, training, validation, round_count, obj=None):
    dtrain, dvalid = xgb.DMatrix(*training), xgb.DMatrix(*validation)
    evals = [(dtrain, "train"), (dvalid, "valid")]
    xgb.train(PARAMS, dtrain, round_count, evals=evals, obj=obj, verbose_eval=False).predict(dvalid)


def run_custom_objective(xgb, training, validation, round_count):
    run_train(xgb, training, validation, round_count, compute_logistic_gradients)


def run_estimator(xgb, training, validation, round_count):
    xgb.XGBClassifier(n_estimators=round_count, learning_rate=0.1).fit(*training).predict_proba(validation[0])


def run_search(xgb, training, validation, round_count):
    """Ten short runs on one DMatrix."""
    dtrain, dvalid = xgb.DMatrix(*training), xgb.DMatrix(*validation)
    for reg_lambda in range(10):
        xgb.train(PARAMS | {"lambda": reg_lambda}, dtrain, round_count // 10).predict(dvalid)


def run_cv(xgb, training, validation, round_count):
    xgb.cv(PARAMS, xgb.DMatrix(*training), round_count // 3, nfold=3)


JOBS = run_train, run_custom_objective, run_estimator, run_search, run_cv


def make_data(row_count, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.standard_normal((row_count, FEATURE_COUNT), np.float32)
    signal = matrix[:, 0] * matrix[:, 1] + np.sin(2 * matrix[:, 2:8]).sum(axis=1)
    return matrix, signal + rng.normal(size=row_count) > 0


def measure_cpu_seconds(job, xgb, *arguments):
    start_time = time.process_time()
    with xgb.config_context(nthread=1):
        job(xgb, *arguments)
    return time.process_time() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000, 200_000])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3, help="The minimum of these is reported.")
    arguments = parser.parse_args()
    print("| Rows | Job | Adapter | XGBoost | Ratio |\n|---|---|---|---|---|")
    for row_count in arguments.rows:
        data = make_data(row_count, 0), make_data(row_count // 4, 1)
        for job in JOBS:
            measure_cpu_seconds(job, adapter, *data, 3)  # This loads the kernels.
            seconds = [
                min(measure_cpu_seconds(job, xgb, *data, arguments.rounds) for _ in range(arguments.repeats))
                for xgb in (adapter, xgboost)
            ]
            cells = f"{seconds[0]:.2f} | {seconds[1]:.2f} | {seconds[0] / seconds[1]:.2f}"
            print(f"| {row_count:,} | {job.__name__.removeprefix('run_')} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
