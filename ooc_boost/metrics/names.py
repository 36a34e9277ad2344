"""Parsing of XGBoost's metric names."""

import math
import re
from functools import partial

from ooc_boost.data.query_groups import MAX_GROUP_ROWS, MAX_RELEVANCE
from ooc_boost.errors import InputError, suggest_name
from ooc_boost.metrics import pointwise, ranking
from ooc_boost.metrics.base import SINGLE_OUTPUT_TASKS, MeanMetric, Metric
from ooc_boost.metrics.curves import AreaMetric, compute_precision_recall_area, compute_roc_area
from ooc_boost.params import TrainParams
from ooc_boost.params.values import integer, number

_UNBOUNDED = (-math.inf, math.inf)
_UNIT_INTERVAL = (0.0, 1.0)
_NON_NEGATIVE = (0.0, math.inf)
_POSITIVE = (1e-45, math.inf)

_LOSSES_WITHOUT_ARGUMENT: dict[str, tuple[pointwise.Loss, tuple[float, float]]] = {
    "rmse": (pointwise.compute_squared_error, _UNBOUNDED),
    "rmsle": (pointwise.compute_squared_log_error, _NON_NEGATIVE),
    "mae": (pointwise.compute_absolute_error, _UNBOUNDED),
    "mape": (pointwise.compute_relative_error, _UNBOUNDED),
    "logloss": (pointwise.compute_log_loss, _UNIT_INTERVAL),
    "mlogloss": (pointwise.compute_multiclass_log_loss, _UNBOUNDED),
    "merror": (pointwise.compute_multiclass_error, _UNBOUNDED),
    "poisson-nloglik": (pointwise.compute_poisson_loss, _NON_NEGATIVE),
    "poisson-deviance": (pointwise.compute_poisson_deviance, _NON_NEGATIVE),
    "gamma-deviance": (pointwise.compute_gamma_deviance, _POSITIVE),
    "gamma-nloglik": (pointwise.compute_gamma_loss, _NON_NEGATIVE),
}
_CURVES = {"auc": compute_roc_area, "aucpr": compute_precision_recall_area}
_GROUP_SCORES: dict[str, tuple[ranking.GroupScore, tuple[float, float]]] = {
    "ndcg": (ranking.compute_ndcg_terms, (0, MAX_RELEVANCE)),
    "map": (ranking.compute_average_precision_terms, _UNBOUNDED),
}
_LINEAR_NDCG = partial(ranking.compute_ndcg_terms, linear_gain=True), _NON_NEGATIVE
_ARGUMENT_PARSERS = {
    "error": number(),
    "tweedie-nloglik": number(1, 1.999999),
    "quantile": number(0, 1),
    "mphe": number(0, above=True),
    "ndcg": integer(1),
    "map": integer(1),
}
METRIC_NAMES = (*_LOSSES_WITHOUT_ARGUMENT, *_CURVES, *_ARGUMENT_PARSERS)


def parse_metric(
    name: str, params: TrainParams, *, default_top: int = MAX_GROUP_ROWS, linear_gain: bool = False
) -> Metric:
    """Return the metric for `name`, which has the form FAMILY[@VALUE][-].

    Without @VALUE, `params` supplies a loss's quantile level, slope or power, and `default_top` a ranking
    metric's cutoff. With `linear_gain`, the NDCG gain is the label instead of 2^label - 1.
    """
    family, argument_text, minus_suffix = re.fullmatch(r"([^@]*?)(?:@(.*?))?(-?)", name, re.DOTALL).groups()  # type: ignore[union-attr]
    if family not in METRIC_NAMES or (minus_suffix and family not in _GROUP_SCORES):
        hint = suggest_name(family.lower(), METRIC_NAMES) or f" The metrics are {', '.join(METRIC_NAMES)}."
        raise InputError(f"Unknown metric '{name}'.{hint}")
    if argument_text is not None and family not in _ARGUMENT_PARSERS:
        raise InputError(f"The metric {family} takes no value after '@'. Write '{family}', not '{name}'.")
    try:
        argument = None if argument_text is None else _ARGUMENT_PARSERS[family](argument_text)
    except ValueError as error:
        raise InputError(
            f"In the metric '{name}', the value after '@' cannot be '{argument_text}': {error}"
        ) from None

    if family in _CURVES:
        return AreaMetric(
            name=name,
            maximize=True,
            tasks=("regression", "binary", "multiclass"),
            label_range=_UNIT_INTERVAL,
            curve=_CURVES[family],
            is_class_weighted=family == "auc",
        )
    if family in _GROUP_SCORES:
        score, label_range = _LINEAR_NDCG if linear_gain and family == "ndcg" else _GROUP_SCORES[family]
        return MeanMetric(
            name=name,
            maximize=True,
            needs_groups=True,
            label_range=label_range,
            compute_sums=ranking.make_group_reducer(
                score, argument or default_top, 0.0 if minus_suffix else 1.0
            ),
        )
    if family == "quantile":
        return MeanMetric(
            name=name,
            tasks=(*SINGLE_OUTPUT_TASKS, "multi-quantile"),
            compute_sums=pointwise.make_loss_reducer(
                partial(pointwise.compute_pinball_loss, _select_quantile_levels(name, argument, params))
            ),
        )
    loss, label_range = _LOSSES_WITHOUT_ARGUMENT.get(family) or _bind_loss_argument(family, argument, params)
    return MeanMetric(
        name=name,
        tasks=("multiclass",) if family in ("mlogloss", "merror") else SINGLE_OUTPUT_TASKS,
        label_range=label_range,
        compute_sums=pointwise.make_loss_reducer(loss),
        finish=math.sqrt if family in ("rmse", "rmsle") else float,
    )


def _select_quantile_levels(name: str, argument: float | None, params: TrainParams) -> dict[int, float]:
    """Return the level of each output that the metric `name` scores, by output index."""
    levels = params.quantile_levels
    if argument is None:
        return dict(enumerate(levels))
    if len(levels) == 1:
        return {0: argument}
    for output, level in enumerate(levels):
        if math.isclose(level, argument, rel_tol=1e-7):  # XGBoost saves the levels as float32.
            return {output: argument}
    raise InputError(
        f"The metric {name} needs an output at level {argument:g}, and the model's levels are "
        f"{', '.join(f'{level:g}' for level in levels)}."
    )


def _bind_loss_argument(
    family: str, argument: float | None, params: TrainParams
) -> tuple[pointwise.Loss, tuple[float, float]]:
    loss, default, label_range = {
        "error": (pointwise.compute_binary_error, 0.5, _UNIT_INTERVAL),
        "tweedie-nloglik": (pointwise.compute_tweedie_loss, params.tweedie_variance_power, _NON_NEGATIVE),
        "mphe": (pointwise.compute_pseudo_huber_loss, params.huber_slope, _UNBOUNDED),
    }[family]
    return partial(loss, default if argument is None else argument), label_range
