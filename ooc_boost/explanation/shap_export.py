"""SHAP values as the `Explanation` that the shap package plots."""

from typing import Any

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.explanation.explainer import Contributions, Explainer
from ooc_boost.explanation.features import Feature
from ooc_boost.scoring.columns import get_output_names


def import_explanation_class() -> Any:
    """Return `shap.Explanation`, or raise InputError if shap is not installed."""
    try:
        from shap import Explanation  # type: ignore[import-untyped]
    except ImportError:
        raise InputError(
            "A shap.Explanation needs the shap package. Install it with: pip install shap. "
            "predict(contribs=True) and summarize_contribs work without it."
        ) from None
    return Explanation


def to_shap_explanation(explainer: Explainer, contributions: Contributions) -> Any:
    """Return a `shap.Explanation`, with the values as [rows, features] or [rows, features, outputs]."""
    features = [
        Feature.from_id(explainer.ensemble, feature_id) for feature_id in explainer.reported_ids.tolist()
    ]
    values = explainer.expand_features(contributions.values).swapaxes(1, 2)
    data = explainer.expand_features(contributions.feature_values, np.nan)
    display_data = None
    if columns := [index for index, feature in enumerate(features) if feature.vocabulary is not None]:
        display_data = data.astype(object)
        for column in columns:
            codes, code_indices = np.unique(data[:, column], return_inverse=True)
            names = np.array(list(map(features[column].format_value, codes.tolist())), object)
            display_data[:, column] = names[code_indices]
    output_names = get_output_names(explainer.scorer)
    return import_explanation_class()(
        values if output_names else values[..., 0],
        base_values=contributions.bias if output_names else contributions.bias[:, 0],
        data=data,
        display_data=display_data,
        feature_names=[feature.name for feature in features],
        output_names=output_names or None,
    )
