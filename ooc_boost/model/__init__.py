"""Trained models: XGBoost's JSON and UBJSON file formats, prediction, and inspection."""

lazy from ooc_boost.model.describe import format_tree, summarize_model
lazy from ooc_boost.model.ensemble import Ensemble
lazy from ooc_boost.model.feature_importance import (
    Importance,
    compute_importance_by_name,
    compute_importances,
)
lazy from ooc_boost.model.inference.predictor import Predictor
lazy from ooc_boost.model.plots import plot_importance, plot_learning_curves, save_figure
lazy from ooc_boost.model.tree import Tree
lazy from ooc_boost.model.xgboost_format.loading import deserialize_model, load_model
lazy from ooc_boost.model.xgboost_format.saving import save_model, serialize_model

__all__ = [
    "Ensemble",
    "Importance",
    "Predictor",
    "Tree",
    "compute_importance_by_name",
    "compute_importances",
    "deserialize_model",
    "format_tree",
    "load_model",
    "plot_importance",
    "plot_learning_curves",
    "save_figure",
    "save_model",
    "serialize_model",
    "summarize_model",
]
