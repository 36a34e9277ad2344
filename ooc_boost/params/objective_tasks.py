"""The learning task that an objective's name implies."""

from typing import Literal

# "multi-quantile" is regression with several levels in `quantile_alpha`, which no name implies.
type LearningTask = Literal["regression", "multi-quantile", "binary", "multiclass", "ranking"]

REGRESSION_TASKS = ("regression", "multi-quantile")
CLASSIFICATION_TASKS = ("binary", "multiclass")
_TASKS_BY_PREFIX: dict[str, LearningTask] = {"binary": "binary", "multi": "multiclass", "rank": "ranking"}


def get_task(objective_name: str) -> LearningTask:
    """Return the task of the objective with XGBoost's name `objective_name`, such as "rank:ndcg"."""
    return _TASKS_BY_PREFIX.get(objective_name.partition(":")[0], "regression")
