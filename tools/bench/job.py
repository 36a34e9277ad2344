"""The training task that every contender runs."""

from collections.abc import Callable
from dataclasses import dataclass

RoundCallback = Callable[[], None]

LABEL = "y"
GROUP = "qid"

# The files in a run's directory.
JOB = "job.json"
LOG = "log.jsonl"
MODEL = "model.json"
PEER_PREDICTIONS = "predictions.npy"


@dataclass(frozen=True)
class Job:
    train: str
    held_out: str
    objective: str
    n_classes: int
    rounds: int
    max_depth: int
    max_bin: int
    eta: float
    tree_method: str
    threads: int
    validate: bool  # whether each round scores the held-out rows

    @property
    def is_text(self) -> bool:
        return self.train.endswith(".libsvm")

    @property
    def is_ranking(self) -> bool:
        return self.objective.startswith("rank:")

    @property
    def metric(self) -> str:
        return "ndcg@10" if self.is_ranking else "mlogloss" if self.n_classes else "auc"
