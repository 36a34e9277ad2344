"""The record of one trial."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ooc_boost.kernels.jit import Array


@dataclass
class Trial:
    """One choice of the searched settings, and its learning curve. `train` gives the same trees."""

    number: int  # counted from 0
    params: dict[str, Any]  # the searched settings
    maximize: bool  # whether a higher score is better
    # "failed" means that the gradients were not finite, and "running" that the study was stopped first.
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    history: list[float] = field(default_factory=list)  # the score after each round
    predicted_score: float | None = None  # at the last round; it is why a pruned trial was pruned
    seconds: float = 0.0  # from the start of the study to the trial's last round

    @property
    def losses(self) -> Array:
        """`history`, negated if it is maximized, and with infinity for NaN."""
        scores = np.array(self.history, float)
        return np.where(np.isnan(scores), np.inf, -scores if self.maximize else scores)

    @property
    def best_loss(self) -> float:
        """The minimum of `losses`, or infinity if the trial has no usable round."""
        return math.inf if self.state == "failed" else float(self.losses.min(initial=math.inf))

    @property
    def best_round_count(self) -> int:
        """The rounds up to the first that has the best score, or 0 if there is none."""
        return int(self.losses.argmin()) + 1 if self.best_loss < math.inf else 0

    @property
    def score(self) -> float:
        """The best score in `history`, or NaN if there is none."""
        return self.history[count - 1] if (count := self.best_round_count) else math.nan


def find_best_trial(trials: list[Trial]) -> Trial | None:
    """Return the first trial with the best score, or None if none has a score."""
    scored = (trial for trial in trials if trial.best_loss < math.inf)
    return min(scored, key=lambda trial: trial.best_loss, default=None)
