"""Learning to rank with query ids, and with group sizes and a weight for each query."""

import numpy as np
import xgboost as xgb

from tests.adapter.data import make_classes

X, y = make_classes(4)
qid = np.arange(len(y)) // 20
ranker = xgb.XGBRanker(
    n_estimators=15,
    max_depth=3,
    lambdarank_pair_method="topk",
    lambdarank_num_pair_per_sample=10,
    eval_metric=["ndcg@5", "ndcg@10"],
)
ranker.fit(X[:4000], y[:4000], qid=qid[:4000], eval_set=[(X[4000:], y[4000:])], eval_qid=[qid[4000:]])
scores = {name: curve[-1] for name, curve in ranker.evals_result()["validation_0"].items()}

dtrain = xgb.DMatrix(X[:4000], y[:4000], weight=np.linspace(0.5, 2, 200))
dtrain.set_group([20] * 200)
dtest = xgb.DMatrix(X[4000:], y[4000:], qid=qid[4000:])
log = {}
xgb.train({"objective": "rank:pairwise", "max_depth": 3}, dtrain, evals=[(dtest, "test")], evals_result=log)
scores["pairwise"] = log["test"]["ndcg@32"][-1]
