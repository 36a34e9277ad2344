"""Objectives: their gradients, base scores and link functions."""

from ooc_boost.objectives.base import Objective
from ooc_boost.objectives.choice import choose_objective, make_objective
from ooc_boost.objectives.custom import CustomObjective
from ooc_boost.objectives.quantiles import compute_grouped_quantiles, estimate_quantile_memory

__all__ = [
    "CustomObjective",
    "Objective",
    "choose_objective",
    "compute_grouped_quantiles",
    "estimate_quantile_memory",
    "make_objective",
]
