"""Predictions in XGBoost's shapes and types."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ooc_boost.api import Model
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble
from ooc_boost.scoring import create_objective
from ooc_boost.xgboost.features import get_column_names, rename_features
from ooc_boost.xgboost.matrices import DMatrix


def align_model(model: Model, data: DMatrix) -> Model:
    """Return `model` with the column names of the store of `data`, so that features match by position."""
    if data.stored_schema is None or (names := get_column_names(data.stored_schema)) == model.feature_names:
        return model
    return Model(rename_features(model.ensemble, names))


def predict_margins(model: Model, data: DMatrix, options: Mapping[str, Any]) -> Array:
    """Return float32[rows], or [rows, outputs]. `options` are keyword arguments of `Model.predict`."""
    model = align_model(model, data)
    ensemble = model.ensemble
    margins = model.predict(data.to_input(ensemble.schema), margin=True, **options)
    return _apply_base_margin(ensemble, data, margins)


def _apply_base_margin(ensemble: Ensemble, data: DMatrix, margins: Array) -> Array:
    """Return `margins` with the base score replaced by the `base_margin` of `data`, if it has one."""
    if (offsets := data.targets.base_margin) is None:
        return margins
    if offsets.size != margins.size:
        raise InputError(f"base_margin must have the shape {margins.shape}, not {offsets.shape}.")
    base_margins = create_objective(ensemble).compute_base_margin(ensemble.base_score)
    return np.asarray(margins - base_margins + offsets.reshape(margins.shape), np.float32)


def predict_contributions(
    model: Model, data: DMatrix, options: Mapping[str, Any], *, strict_shape: bool
) -> Array:
    """Return float32[rows, outputs, features + 1], where one output has an axis only if `strict_shape`."""
    settings = dict(options)
    model = align_model(model, data)._select_iterations(settings.pop("iteration_range"))
    ensemble = model.ensemble
    values: Array = model._predict_contributions(data.to_input(ensemble.schema), settings, is_dense=True)
    values[..., -1] = _apply_base_margin(ensemble, data, values[..., -1])
    return values[:, np.newaxis] if strict_shape and values.ndim == 2 else values


def predict_leaves(model: Model, data: DMatrix, options: Mapping[str, Any], *, strict_shape: bool) -> Array:
    """Return float32[rows, trees], or with `strict_shape` [rows, rounds, outputs, parallel trees]."""
    model = align_model(model, data)
    ensemble = model.ensemble
    leaves = model.predict(data.to_input(ensemble.schema), leaves=True, **options).astype(np.float32)
    if strict_shape:
        round_count = leaves.shape[1] // ensemble.trees_per_round
        return leaves.reshape(len(leaves), round_count, ensemble.n_outputs, ensemble.num_parallel_tree)
    return leaves[:, 0] if leaves.shape[1] == 1 else leaves


def compute_responses(ensemble: Ensemble, margins: Array) -> Array:
    """Return the responses or probabilities for `margins`, in the same shape."""
    by_output = np.ascontiguousarray(margins.reshape(len(margins), ensemble.n_outputs).T)
    return np.ascontiguousarray(create_objective(ensemble).transform(by_output).T).reshape(margins.shape)


def transform_margins(ensemble: Ensemble, margins: Array) -> Array:
    """Return what XGBoost predicts for `margins`: responses, or for multi:softmax class indices."""
    if ensemble.objective == "multi:softmax":
        return np.asarray(margins.argmax(axis=1), np.float32)
    return compute_responses(ensemble, margins)
