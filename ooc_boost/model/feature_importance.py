"""Feature importance, by XGBoost's measures."""

from dataclasses import dataclass

import numpy as np

from ooc_boost.errors import InputError, suggest_name
from ooc_boost.kernels.jit import Array
from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.tree import find_used_feature_ids

MEASURES = ("total_gain", "gain", "total_cover", "cover", "count")


@dataclass(frozen=True)
class Importance:
    feature_id: int
    name: str
    count: int  # the number of splits on this feature
    total_gain: float
    gain: float  # per split
    total_cover: float
    cover: float  # per split


def compute_importances(ensemble: Ensemble, by: str = "total_gain") -> list[Importance]:
    """Return a record for each feature that a split uses, in descending order of the measure `by`."""
    measure = resolve_measure(by)
    ids = find_used_feature_ids(ensemble.trees)
    sums = np.zeros((3, len(ids)))
    for tree in ensemble.trees:
        splits = tree.splits
        features = ids.searchsorted(tree.feature_id[splits])
        for total, values in zip(sums, (1.0, tree.gain[splits], tree.cover[splits]), strict=True):
            np.add.at(total, features, np.asarray(values, np.float64))
    records = [
        Importance(
            feature, ensemble.schema.get_feature_name(feature), int(n), gain, gain / n, cover, cover / n
        )
        for feature, n, gain, cover in zip(ids.tolist(), *sums.tolist(), strict=True)
    ]
    return sorted(records, key=lambda feature: -getattr(feature, measure))


def compute_importance_by_name(ensemble: Ensemble, by: str = "total_gain") -> dict[str, float]:
    """Return the measure `by` for each feature name, in descending order."""
    return {
        feature.name: getattr(feature, resolve_measure(by)) for feature in compute_importances(ensemble, by)
    }


def compute_importance_fractions(ensemble: Ensemble, by: str) -> Array:
    """Return float64[n_features]: each feature's fraction of the measure `by`, or zeros without splits."""
    values = np.zeros(ensemble.n_features)
    for feature in compute_importances(ensemble, by):
        values[feature.feature_id] = getattr(feature, resolve_measure(by))
    return np.asarray(values / (values.sum() or 1.0))


def resolve_measure(name: str) -> str:
    if name == "weight":  # XGBoost's name for it
        return "count"
    if name not in MEASURES:
        raise InputError(
            f"Importance is by {', '.join(MEASURES)}, not '{name}'.{suggest_name(name, MEASURES)}"
        )
    return name
