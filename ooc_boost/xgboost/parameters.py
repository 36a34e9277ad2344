"""XGBoost's parameters and defaults, as ooc_boost's settings."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.model import Ensemble
from ooc_boost.params import InputOptions, Settings
from ooc_boost.params.foreign_keys import XGBOOST_KEYS
from ooc_boost.params.objective_tasks import get_task
from ooc_boost.params.settings import get_setting_name
from ooc_boost.params.values import parse_interaction_constraints, parse_monotone_constraints
from ooc_boost.store.labels import LabelSummary
from ooc_boost.xgboost.config import get_config, warn_of_parameter
from ooc_boost.xgboost.matrices import DMatrix

type Params = Mapping[str, Any] | Iterable[tuple[str, Any]] | None

_UNLIMITED_ONE_HOT = 2**32 - 1
_SEED_MODULUS = 2**32
# XGBoost ignores these among the parameters, with a warning, so they must not take effect here.
_ARGUMENTS_BY_IGNORED_KEY = {
    "rounds": "num_boost_round of train",
    "early_stopping_rounds": "early_stopping_rounds of train",
    "verbose_eval": "verbose_eval of train",
    "missing": "missing of DMatrix",
    "feature_weights": "feature_weights of DMatrix",
    "importance_type": "importance_type of get_score",
}
_UNSUPPORTED_SETTINGS = {*vars(InputOptions()), "shard", "valid_fraction", "fold_by"}


def update_params(current: Mapping[str, Any], given: Params) -> dict[str, Any]:
    """Return `current` updated by the validated `given`, with each key under the name of its setting."""
    pairs = list(given.items() if isinstance(given, Mapping) else given or ())
    changes: dict[str, Any] = {}
    keys_by_name: dict[str, str] = {}
    warnings = []
    for key, value in pairs:
        name = get_setting_name(key)
        if value is None:
            continue
        if name in _ARGUMENTS_BY_IGNORED_KEY:
            argument = _ARGUMENTS_BY_IGNORED_KEY[name]
            warnings.append(f"{key} is ignored among the parameters, as in XGBoost. Pass {argument}.")
        elif name in _UNSUPPORTED_SETTINGS:
            raise InputError(f"{key} is not a parameter of XGBoost. It is a setting of ooc_boost.train.")
        elif name == "eval_metric":
            changes[name] = [*changes.get(name, ()), *([value] if isinstance(value, str) else value)]
        elif keys_by_name.setdefault(name, key) != key and changes[name] != value:
            raise InputError(f"'{keys_by_name[name]}' and '{key}' are one parameter, with different values.")
        else:
            changes[name] = value
    if str(changes.get("num_class")) in ("0", "1"):
        del changes["num_class"]
    if isinstance(seed := changes.get("seed"), int | np.integer) and seed < 0:
        changes["seed"] = int(seed) % _SEED_MODULUS
    settings = Settings.read({keys_by_name.get(name, name): value for name, value in changes.items()})
    for name in changes.keys() & {"tree_method", "objective", "eta", "num_class", "scale_pos_weight"}:
        changes[name] = getattr(settings.params, name)
    params = {**current, **changes}
    for warning in (*warnings, *settings.warnings):
        warn_of_parameter(warning, params)
    return params


def get_resources(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the limits on threads and memory that `params` or the global configuration set."""
    thread_count = max(0, int(params.get("threads", get_config()["nthread"])))  # 0 is all cores.
    resources = {"threads": thread_count, "memory": params.get("memory")}
    return {name: value for name, value in resources.items() if value}


def has_builtin_metrics(params: Mapping[str, Any]) -> bool:
    is_default_disabled = str(params.get("disable_default_eval_metric")).lower() in ("1", "true")
    return bool(params.get("eval_metric")) or not is_default_disabled


def create_settings(params: Mapping[str, Any], data: DMatrix, model: Ensemble | None) -> dict[str, Any]:
    """Return the settings that train on `data` as XGBoost would with `params`, continuing any `model`."""
    settings = {name: value for name, value in params.items() if name not in XGBOOST_KEYS}
    default_objective = "multi:softmax" if "num_class" in params else "reg:squarederror"
    settings.setdefault("objective", default_objective if model is None else model.objective)
    settings.setdefault("max_cat_to_onehot", _UNLIMITED_ONE_HOT)
    settings |= get_resources(params)
    objective = settings["objective"]
    if get_task(objective) == "multiclass":
        if model is not None:
            settings.setdefault("num_class", model.n_outputs)
        if "num_class" not in settings:
            raise InputError(f"{objective} needs num_class, of at least 2.")
    elif "num_class" in settings:
        raise InputError(f"num_class is {settings['num_class']}, and {objective} has one output.")
    if get_task(objective) in ("multiclass", "ranking") and settings.pop("scale_pos_weight", 1) != 1:
        warn_of_parameter(f"scale_pos_weight is ignored for {objective}, as in XGBoost.", params)
    if data.max_bin is not None and int(settings.setdefault("max_bin", data.max_bin)) != data.max_bin:
        raise InputError(f"max_bin is {settings['max_bin']}, and that of the DMatrix is {data.max_bin}.")
    if data.feature_weights is not None:
        settings["feature_weights"] = data.feature_weights
    return settings | _resolve_constraints(params, data.feature_names)


def _resolve_constraints(params: Mapping[str, Any], feature_names: list[str] | None) -> dict[str, Any]:
    """Return the constraints by feature index, since the store may not have the names."""

    def find_index(feature: str | int) -> int:
        if isinstance(feature, str) and feature not in (feature_names or ()):
            raise InputError(f"A constraint names the feature {feature!r}, which the data does not have.")
        return (feature_names or []).index(feature) if isinstance(feature, str) else feature

    directions = parse_monotone_constraints(params.get("monotone_constraints", ()))
    feature_sets = parse_interaction_constraints(params.get("interaction_constraints", ()))
    return {
        "monotone_constraints": {find_index(feature): direction for feature, direction in directions},
        "interaction_constraints": [list(map(find_index, features)) for features in feature_sets],
    }


def validate_labels(labels: LabelSummary, settings: Mapping[str, Any]) -> None:
    """Reject class labels that ooc_boost would renumber, since XGBoost's are the class indices."""
    objective = settings["objective"]
    task = get_task(objective)
    low, high = labels.low or 0, labels.high or 0
    if task == "binary" and not 0 <= low <= high <= 1:
        raise InputError(f"{objective} needs labels from 0 to 1, and they range from {low:g} to {high:g}.")
    if task == "multiclass":
        class_count = settings["num_class"]
        if labels.counts is None or not {label for label, _ in labels.counts} <= set(range(class_count)):
            raise InputError(
                f"With num_class={class_count}, labels must be whole numbers from 0 to {class_count - 1}, "
                f"and they range from {low:g} to {high:g}."
            )
