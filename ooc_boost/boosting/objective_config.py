"""Resolving the objective, the classes and the split parameters of a run."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ooc_boost.data.schema import MAX_CLASSES, Schema
from ooc_boost.errors import InputError
from ooc_boost.model import Ensemble
from ooc_boost.model.ensemble import Label, format_label
from ooc_boost.objectives import CustomObjective, Objective, choose_objective, make_objective
from ooc_boost.objectives.choice import LOG_LINK_NAMES
from ooc_boost.objectives.custom import GradientFunction
from ooc_boost.params import TrainParams
from ooc_boost.params.objective_tasks import CLASSIFICATION_TASKS, REGRESSION_TASKS, get_task
from ooc_boost.store.labels import LabelSummary
from ooc_boost.store.reader import BlockSource
from ooc_boost.trees.split_gain import SplitParams

_MIN_GAIN = 1e-6  # XGBoost's, for labels and weights around 1
MAX_EXACT_INTEGER = 2**53  # Labels are read as float64, which rounds some integers from here on.


@dataclass(frozen=True)
class ObjectiveConfig:
    """The objective of a run, as resolved from the parameters, the labels and the initial model."""

    params: TrainParams  # including those inherited from the initial model
    name: str
    classes: tuple[Label, ...] | None
    labels: LabelSummary
    custom: GradientFunction | None = None

    def create_objective(self) -> Objective:
        objective = make_objective(self.name, self.params, len(self.classes or ()))
        return objective if self.custom is None else CustomObjective(self.custom, objective)

    def create_split_params(self, schema: Schema, mean_weight: float) -> SplitParams:
        """Return the parameters of split search, for rows whose weights average `mean_weight`."""
        params = self.params
        objective = self.create_objective()
        # Gains scale with the weights and with the square of the labels, so the minimum gain does too.
        label_range = 1.0
        if (
            objective.task in REGRESSION_TASKS
            and self.labels.high is not None
            and self.labels.low is not None
        ):
            label_range = self.labels.high - self.labels.low or 1.0
        min_gain = _MIN_GAIN * min(1.0, label_range) ** 2 * min(1.0, mean_weight)
        max_right_categories = min(params.max_cat_threshold - 1, params.max_categories)
        return SplitParams(
            params.reg_lambda,
            params.reg_alpha,
            params.max_delta_step or math.inf,
            params.min_child_weight,
            min_gain,
            schema.absent_is_zero,
            params.max_cat_to_onehot or objective.default_max_cat_to_onehot,
            max_right_categories if schema.categorical_ids else 0,
        )


def resolve_objective(
    store: BlockSource, params: TrainParams, initial_model: Ensemble | None, custom: GradientFunction | None
) -> ObjectiveConfig:
    """Choose the objective and the classes, or take those of `initial_model`, and validate the labels."""
    labels = store.manifest.labels
    label_kind = store.schema.label_kind
    if initial_model is not None:
        params = _inherit_params(params, initial_model)
        name = initial_model.objective
    else:
        distinct_count = MAX_CLASSES + 1 if labels.counts is None else len(labels.counts)
        name = params.objective or choose_objective(
            labels.grouped, distinct_count, label_kind == "text", store.schema.has_exposure
        )
    if initial_model is not None and initial_model.classes is not None:
        classes: tuple[Label, ...] | None = initial_model.classes
    elif initial_model is not None and get_task(name) == "multiclass":
        classes = tuple(map(float, range(initial_model.n_outputs)))
    else:
        classes = _infer_classes(name, labels, params, label_kind)
    config = ObjectiveConfig(params, name, classes, labels, custom)
    _validate_objective(config, store)
    return config


def _inherit_params(params: TrainParams, model: Ensemble) -> TrainParams:
    """Return `params` with the objective parameters of `model` wherever `params` has the default."""
    if params.objective not in (None, model.objective):
        raise InputError(
            f"The model to continue has the objective {model.objective}, not {params.objective}."
        )
    if model.ranking_settings:
        settings = ", ".join(f"{key}={value}" for key, value in model.ranking_settings.items())
        raise InputError(
            f"The model to continue was trained with {settings}, and training here uses top-k pairs "
            "with exponential gains. Continue it with XGBoost, or leave out --init-model."
        )
    inherited: dict[str, Any] = {
        name: value
        for name, value in model.objective_params.items()
        if getattr(params, name) == getattr(TrainParams, name)
    }
    if params.num_parallel_tree not in (1, model.num_parallel_tree):
        raise InputError(
            f"--num-parallel-tree is {params.num_parallel_tree}, but the model to continue has "
            f"{model.num_parallel_tree}. Leave it out to use the model's."
        )
    params = replace(params, **inherited, num_parallel_tree=model.num_parallel_tree)
    if model.objective == "reg:quantileerror" and len(params.quantile_levels) != model.n_outputs:
        raise InputError(
            f"--quantile-alpha has {len(params.quantile_levels)} levels, but the model to continue has "
            f"{model.n_outputs}. Leave it out to use the model's levels."
        )
    return params


def _validate_objective(config: ObjectiveConfig, store: BlockSource) -> None:
    name = config.name
    labels = config.labels
    objective = config.create_objective()
    if config.classes is None and store.schema.label_kind == "text":
        raise InputError(
            f"The labels are text, and {name} needs numbers. Check --label, or use multi:softprob."
        )
    if objective.task == "multiclass" and any(
        direction for _, direction in config.params.monotone_constraints
    ):
        raise InputError(
            f"--monotone-constraints cannot hold for {name}: the probabilities sum to 1, so they cannot all "
            "move in one direction. Leave them out, or train a binary:logistic model for each class."
        )
    if store.schema.has_exposure and name not in LOG_LINK_NAMES:
        raise InputError(
            f"--exposure multiplies the prediction, which needs a log link, and {name} has none. "
            f"Use one of {', '.join(LOG_LINK_NAMES)}, or pass the column as --weight or --offset."
        )
    if objective.task == "ranking" and not labels.grouped:
        raise InputError(
            f"{name} needs query groups. Name their column with --group, or put qid: in LibSVM lines."
        )
    if config.classes is None and objective.find_invalid_label(np.array([labels.low, labels.high])):
        for block_index in range(store.n_blocks):
            block_labels = store.get_block(block_index).read_targets().label
            if block_labels is not None and (invalid := objective.find_invalid_label(block_labels)):
                row, message = invalid
                raise InputError(f"{store.locate(int(store.row_starts[block_index]) + row)}: {message}")


def _infer_classes(
    name: str, labels: LabelSummary, params: TrainParams, kind: str
) -> tuple[Label, ...] | None:
    task = get_task(name)
    if task not in CLASSIFICATION_TASKS:
        return None
    distinct = [label for label, _ in labels.counts or ()]
    if task == "binary" and kind != "text":
        if distinct and set(distinct) <= {0, 1}:
            return (False, True) if kind == "boolean" else (0.0, 1.0)
        if params.objective and labels.low is not None and 0 <= labels.low <= (labels.high or 0) <= 1:
            return None  # The labels are probabilities.
    if labels.counts is None:
        raise InputError(
            f"{name} needs classes, and the labels have over {MAX_CLASSES:,} distinct values. "
            "Check --label and --objective."
        )
    if large := [label for label in distinct if isinstance(label, float) and abs(label) >= MAX_EXACT_INTEGER]:
        raise InputError(
            f"The class label {large[0]:.17g} is not below 2^53 in magnitude, so it cannot be told from "
            "neighbouring integers. Renumber the classes, or make the labels text, such as 'id123'."
        )
    if task == "multiclass" and params.num_class is not None and params.num_class != len(distinct):
        if not set(distinct) <= set(range(params.num_class)):
            raise InputError(
                f"num_class is {params.num_class}, but the labels have {len(distinct)} distinct values. "
                "Leave it out."
            )
        return tuple(map(float, range(params.num_class)))
    if len(distinct) < 2 or (task == "binary" and len(distinct) > 2):
        shown = ", ".join(map(format_label, distinct[:5])) + (", ..." if len(distinct) > 5 else "")
        noun = "values" if len(distinct) > 1 else "value"
        hint = "Check --label." if len(distinct) < 2 else "Use multi:softprob for more than two."
        raise InputError(
            f"{name} cannot learn from labels with {len(distinct)} distinct {noun} ({shown}). {hint}"
        )
    return tuple(map(bool, distinct)) if kind == "boolean" else tuple(distinct)
