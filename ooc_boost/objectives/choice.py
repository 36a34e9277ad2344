"""Constructing an objective from its name, and choosing the default objective for the labels."""

from ooc_boost.errors import InputError, suggest_name
from ooc_boost.objectives.base import Objective
from ooc_boost.objectives.classification import BinaryLogistic, Logistic, Softmax
from ooc_boost.objectives.log_link import Gamma, Poisson, Tweedie
from ooc_boost.objectives.ranking import AveragePrecision, Ndcg, Pairwise
from ooc_boost.objectives.regression import AbsoluteError, PseudoHuberError, QuantileError, SquaredError
from ooc_boost.params import TrainParams

LOG_LINK_NAMES = (Poisson.name, Gamma.name, Tweedie.name)
_MULTICLASS_NAMES = ("multi:softprob", "multi:softmax")
_SINGLE_OUTPUT_CLASSES: dict[str, type[Objective]] = {
    objective_class.name: objective_class
    for objective_class in (
        SquaredError,
        PseudoHuberError,
        AbsoluteError,
        QuantileError,
        Poisson,
        Gamma,
        Tweedie,
        Logistic,
        BinaryLogistic,
        Pairwise,
        Ndcg,
        AveragePrecision,
    )
}


def make_objective(name: str, params: TrainParams, n_classes: int = 0) -> Objective:
    """Return the objective `name`. `n_classes` is for multiclass, and defaults to `params.num_class`."""
    if name in _MULTICLASS_NAMES:
        objective: Objective = Softmax(params, name, n_classes or params.num_class or 0)
    elif name in _SINGLE_OUTPUT_CLASSES:
        objective = _SINGLE_OUTPUT_CLASSES[name](params)
    else:
        raise InputError(
            f"Unknown objective '{name}'.{suggest_name(name, [*_SINGLE_OUTPUT_CLASSES, *_MULTICLASS_NAMES])}"
        )
    if params.scale_pos_weight != 1 and "scale_pos_weight" not in objective.param_names:
        raise InputError(f"scale_pos_weight has no meaning for {name}. Leave it out, or use --weight.")
    if len(params.quantile_levels) > 1 and "quantile_alpha" not in objective.param_names:
        raise InputError(f"A list of levels in quantile_alpha needs reg:quantileerror, not {name}.")
    return objective


def choose_objective(
    has_groups: bool, n_distinct_labels: int, text_labels: bool, has_exposure: bool = False
) -> str:
    """Return the name of the default objective for data with these properties."""
    if has_exposure:
        return Poisson.name
    if has_groups:
        return Ndcg.name
    if n_distinct_labels == 2:
        return BinaryLogistic.name
    return _MULTICLASS_NAMES[0] if text_labels else SquaredError.name
