"""Parsing and validation of everything in a model file except its trees."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ooc_boost.data.batch import Strings
from ooc_boost.data.schema import MAX_CLASSES, TEXT_VERSION, Column, Schema
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.kernels.jit import Array
from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.thresholds import to_float32
from ooc_boost.model.xgboost_format import dialect
from ooc_boost.model.xgboost_format.category_names import CategoryNames
from ooc_boost.model.xgboost_format.document import Fields, UnsupportedModelError, require, to_integers
from ooc_boost.model.xgboost_format.record_fields import decode_record
from ooc_boost.params.groups import OBJECTIVES
from ooc_boost.params.objective_tasks import get_task

_UNSET_COUNT = 2**32 - 1


@dataclass(frozen=True)
class ModelHeader:
    """The content of a model file, except for the nodes of its trees."""

    ensemble: Ensemble  # without trees
    tree_outputs: list[int]  # of the trees to use
    round_count: int  # in the file
    best_round_count: int  # fewer if XGBoost's early stopping marked an earlier round as the best
    native_tree_count: int  # the leading trees that ooc_boost saved; XGBoost added any others
    exact_thresholds: dict[int, tuple[Array, Array]]  # node indices and float64 thresholds, by tree index
    feature_ids: Array | None  # the original id of each renumbered feature


def parse_header(document: Fields, tree_count: int) -> ModelHeader:
    """`document` was decoded with `decode_category_names`, from a file that has `tree_count` trees."""
    learner = document["learner"]
    _validate_model_kind(learner)
    model = learner["gradient_booster"]["model"]
    attributes = learner.get("attributes", {})
    ensemble = _parse_learner(learner)
    native_tree_count = 0
    if dialect.DESCRIPTION in attributes:
        description = json.loads(attributes[dialect.DESCRIPTION], strict=False)
        ensemble = _apply_description(ensemble, description)
        native_tree_count = int(description["n_trees"])
        if tree_count > native_tree_count:  # XGBoost's trees may use any feature.
            ensemble = replace(ensemble, selected_features=None, params={}, training=None)
    elif document.get("version", []) < [3, 4]:
        _validate_ascii_category_names(ensemble)
    _validate_ensemble(ensemble)

    outputs = to_integers(model["tree_info"]).tolist()
    sizes = model["gbtree_model_param"]
    require(tree_count == len(outputs) == int(sizes["num_trees"]), "trees are missing")
    require(all(0 <= output < ensemble.n_outputs for output in outputs), "a tree's class is out of range")
    ensemble = replace(ensemble, num_parallel_tree=max(1, int(sizes.get("num_parallel_tree", 1))))
    if tree_count % ensemble.trees_per_round:  # XGBoost continued it with forests of another size.
        ensemble = replace(ensemble, num_parallel_tree=1)
    trees_per_round = ensemble.trees_per_round
    round_count = best_round_count = tree_count // trees_per_round
    if 0 <= (best_iteration := int(attributes.get("best_iteration", -1))) < round_count - 1:
        best_round_count = best_iteration + 1
        outputs = outputs[: best_round_count * trees_per_round]

    thresholds = json.loads(attributes.get(dialect.EXACT_THRESHOLDS, "[]"), object_hook=_pack_thresholds)
    ids = attributes.get(dialect.FEATURE_IDS)
    feature_ids = None if ids is None else np.array(json.loads(ids), np.uint64)
    return ModelHeader(
        ensemble, outputs, round_count, best_round_count, native_tree_count, dict(thresholds), feature_ids
    )


def _pack_thresholds(record: Fields) -> tuple[int, tuple[Array, Array]]:
    return record["tree"], (to_integers(record["nodes"]), np.array(record["thresholds"], np.float64))


def _validate_model_kind(learner: Fields) -> None:
    booster = learner["gradient_booster"]
    objective = learner["objective"]["name"]
    if booster["name"] != "gbtree" or "weight_drop" in booster or "weight_drop" in booster["model"]:
        kind = "gblinear" if booster["name"] == "gblinear" else "dart"
        raise UnsupportedModelError(f"its booster is {kind}, and only gbtree is supported.")
    if objective not in OBJECTIVES:
        raise UnsupportedModelError(
            f"its objective is {objective!s:.60}, which is not one of {', '.join(OBJECTIVES)}."
        )
    target_count = int(learner["learner_model_param"].get("num_target", 1))
    if target_count > 1 and objective != "reg:quantileerror":
        raise UnsupportedModelError("it predicts several targets. Train one model for each.")


def _validate_ascii_category_names(ensemble: Ensemble) -> None:
    for feature, vocabulary in ensemble.vocabularies.items():
        if (vocabulary.names.data >= 0x80).any():
            raise UnsupportedModelError(
                f"feature {ensemble.schema.get_feature_name(feature)!r} has category names beyond "
                "ASCII, which "
                "its version of XGBoost may have saved wrongly. Train it with XGBoost 3.4 or later."
            )


def _parse_learner(learner: Fields) -> Ensemble:
    """Return an ensemble without trees from XGBoost's standard fields."""
    model_params = learner["learner_model_param"]
    objective = learner["objective"]["name"]
    class_count = max(1, int(model_params["num_class"]))
    task = get_task(objective)
    n_outputs = max(class_count, int(model_params.get("num_target", 1)))
    if n_outputs > MAX_CLASSES:
        noun = "classes" if class_count > 1 else "quantiles"
        raise UnsupportedModelError(f"it has {n_outputs:,} {noun}, and the limit is {MAX_CLASSES:,}.")
    require(
        (class_count > 1) == (task == "multiclass"), f"num_class={class_count} is invalid for {objective}"
    )
    base_score = to_float32(np.array(model_params["base_score"].strip("[]").split(","), np.float64))
    require(len(base_score) in (1, n_outputs) and np.isfinite(base_score).all(), "its base_score is invalid")

    encodings = learner["gradient_booster"]["model"].get("cats", {}).get("enc", [])
    require(all(isinstance(entry, CategoryNames) for entry in encodings), "its category names are unreadable")
    named_encodings = {feature: entry for feature, entry in enumerate(encodings) if len(entry.names)}
    vocabularies = {feature: Vocabulary(entry.names) for feature, entry in named_encodings.items()}
    columns = tuple(
        Column(name, "category" if feature in vocabularies else "number")
        for feature, name in enumerate(learner.get("feature_names", ()))
    )
    n_classes = 2 if task == "binary" else class_count
    return Ensemble(
        schema=Schema(columns or None, text_version=TEXT_VERSION),
        objective=objective,
        objective_params=_parse_objective_params(learner["objective"]),
        base_score=tuple(np.broadcast_to(base_score, n_outputs).tolist()),
        n_features=int(model_params["num_feature"]),
        classes=tuple(map(float, range(n_classes))) if n_classes > 1 else None,
        vocabularies=vocabularies,
        category_types={
            feature_id: entry.type_code
            for feature_id, entry in named_encodings.items()
            if entry.type_code is not None
        },
        ranking_settings=_get_ranking_settings(learner["objective"].get("lambdarank_param", {})),
    )


def _get_ranking_settings(section: Fields) -> dict[str, str]:
    """Return the entries of `section` that training here does not offer."""
    names = [
        name for name, default in dialect.RANKING_DEFAULTS.items() if section.get(name, default) != default
    ]
    if dialect.PAIR_METHOD in names:
        names.append("lambdarank_num_pair_per_sample")  # It then counts sampled pairs, not top ranks.
    return {name: str(section[name]) for name in names if name in section}


def _parse_objective_params(objective: Fields) -> dict[str, Any]:
    section, name = dialect.OBJECTIVE_PARAMETER.get(objective["name"], ("", ""))
    text = objective.get(section, {}).get(name, str(_UNSET_COUNT))
    value = _normalize_parameter(list(map(float, text.strip("[]()").split(","))))
    is_unsupported = name in _get_ranking_settings(objective.get(section, {}))
    return {} if value == _UNSET_COUNT or is_unsupported else {name: value}


def _normalize_parameter(value: Any) -> Any:
    """Return a list as `TrainParams` holds it: one item as a scalar, and several as a tuple."""
    if not isinstance(value, list):
        return value
    return value[0] if len(value) == 1 else tuple(value)


def _apply_description(ensemble: Ensemble, description: Fields) -> Ensemble:
    """Return `ensemble` with the metadata from ooc_boost's attribute `description`."""
    if description["format"] != dialect.FORMAT_VERSION:
        raise UnsupportedModelError("a newer ooc-boost saved it. Upgrade ooc-boost.")
    classes = description["classes"]
    selected = description.get("selected_features")
    require(
        classes is None or ensemble.classes is None or len(classes) == len(ensemble.classes),
        "its labels do not match its classes",
    )
    # XGBoost's part of the file cannot tell a feature without known categories from a numeric one.
    empty_vocabularies = {
        int(feature): Vocabulary(Strings.from_iterable([])) for feature in description["vocabularies"]
    }
    return replace(
        ensemble,
        schema=Schema.from_json(description["schema"]),
        objective_params={
            name: _normalize_parameter(value) for name, value in description["objective_params"].items()
        },
        n_features=int(description["n_features"]),
        classes=None if classes is None else tuple(classes),
        vocabularies=empty_vocabularies | ensemble.vocabularies,
        history={name: list(map(float, curve)) for name, curve in description["history"].items()},
        n_dropped_rounds=max(0, int(description.get("n_dropped_rounds", 0))),
        initial_scores={name: float(score) for name, score in description.get("initial_scores", {}).items()},
        selected_features=None if selected is None else tuple(map(int, selected)),
        params=dict(description.get("params", {}).items()),
        training=decode_record(description["training"]) if "training" in description else None,
    )


def _validate_ensemble(ensemble: Ensemble) -> None:
    schema = ensemble.schema
    strings = [string for column in schema.columns or () for string in (column.name, column.kind)]
    strings += [
        name for name in (schema.label, schema.weight, schema.group, schema.offset) if name is not None
    ]
    require(all(isinstance(string, str) for string in strings), "a column's name is not text")
    require(
        all(isinstance(label, str | int | float) for label in ensemble.classes or ()), "a label is invalid"
    )
    params: dict[str, Any] = dict(ensemble.objective_params)
    levels = params.pop("quantile_alpha", 0.5)
    levels = levels if isinstance(levels, tuple) else (levels,)
    require(all(map(math.isfinite, [*params.values(), *levels])), "a parameter is not a number")
    if ensemble.objective == "reg:quantileerror":
        require(len(levels) == ensemble.n_outputs, "its quantile_alpha does not match its num_target")
        if list(levels) != sorted(levels):
            raise UnsupportedModelError("its quantile_alpha is not in ascending order. Train it again.")
    require(
        ensemble.objective_params.keys() <= {name for _, name in dialect.OBJECTIVE_PARAMETER.values()},
        "a parameter is unknown",
    )
    require(
        schema.columns is None or len(schema.columns) == ensemble.n_features,
        "its names do not match its features",
    )
    require(
        all(0 <= feature_id < ensemble.n_features for feature_id in ensemble.vocabularies),
        "a feature is out of range",
    )
    selected = ensemble.selected_features or ()
    require(
        len(set(selected)) == len(selected)
        and all(0 <= feature_id < ensemble.n_features for feature_id in selected),
        "a selected feature is repeated or out of range",
    )
