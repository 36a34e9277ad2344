"""The parameters and the training record that a run saves in its models."""

import importlib
import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from ooc_boost.boosting.data_profile import profile_data
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.kernels.jit import Array
from ooc_boost.model.training_record import TrainingRecord
from ooc_boost.params import InputOptions, Resources, Settings, StoreOptions, TrainParams
from ooc_boost.params.groups import MAX_BLOCK_ROWS
from ooc_boost.params.values import to_json_value
from ooc_boost.runtime.context import ExecutionContext


def collect_params(spec: TrainingSpec, settings: Settings) -> dict[str, Any]:
    """Return the settings that determine the trees, as JSON values that `train` accepts.

    These are all training parameters that have a value, and the other settings that are not at their default.
    """
    params = {name: value for name, value in vars(spec.params).items() if value not in (None, ())}
    if _is_objective_name_equivalent(spec):
        params = {"rounds": 0, "objective": spec.objective_config.name} | params
    if not spec.params.full_rounds:  # `rounds` then counts the rounds that early stopping kept.
        params.pop("early_stopping_rounds", None)
    if constraints := spec.params.monotone_constraints:
        params["monotone_constraints"] = {
            feature if isinstance(feature, str) else spec.store.schema.get_feature_name(feature): direction
            for feature, direction in constraints
            if direction
        }
    manifest = spec.store.manifest
    data_settings = {
        name: value
        for name, value in manifest.options.items()
        if value != to_json_value(getattr(InputOptions, name, value))
    }
    for group in vars(settings).values():
        if is_dataclass(group) and not isinstance(group, TrainParams | StoreOptions | Resources):
            data_settings |= {
                name: value for name, value in vars(group).items() if value != getattr(type(group), name)
            }
    if "ignore" in data_settings:  # A run ignores further columns of a store.
        data_settings["ignore"] = list(
            dict.fromkeys([*manifest.options.get("ignore", ()), *settings.inputs.ignore])
        )
    if manifest.block_rows != MAX_BLOCK_ROWS:
        data_settings["block_rows"] = manifest.block_rows
    params |= sorted(data_settings.items())
    return dict(json.loads(json.dumps({name: to_json_value(value) for name, value in params.items()})))


def _is_objective_name_equivalent(spec: TrainingSpec) -> bool:
    """Return False if naming the objective would turn two inferred classes into probabilities."""
    config = spec.objective_config
    classes = config.classes or ()
    is_fractional = all(isinstance(label, float) and 0 <= label <= 1 for label in classes)
    return not (len(classes) == 2 and is_fractional and classes != (0, 1))


def create_training_record(
    spec: TrainingSpec, context: ExecutionContext, feature_ids: Array, vocabularies: Mapping[int, Vocabulary]
) -> TrainingRecord:
    """Profile the rows of `spec`, whose features are `feature_ids`. This is a collective."""
    fingerprint, counts = profile_data(spec, context, feature_ids, vocabularies)
    return TrainingRecord(
        # The root package is above this layer, so it is not imported statically.
        version=importlib.import_module("ooc_boost").__version__,
        fingerprint=fingerprint,
        counts=counts,
        initial_rounds=spec.initial_round_count,
        early_stopping_rounds=spec.params.early_stopping_rounds,
        folds=spec.model_count if spec.model_count > 1 else None,
        custom_objective=spec.objective_config.custom is not None,
    )
