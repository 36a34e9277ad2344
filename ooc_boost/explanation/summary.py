"""The result of explaining a data set: mean absolute SHAP values over all rows, and a sample of rows."""

from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from ooc_boost.errors import InputError, suggest_name
from ooc_boost.explanation import plots
from ooc_boost.explanation.explainer import Contributions, Explainer
from ooc_boost.explanation.features import Feature
from ooc_boost.explanation.shap_export import to_shap_explanation
from ooc_boost.kernels.jit import Array
from ooc_boost.model import save_figure
from ooc_boost.model.ensemble import Label, format_label
from ooc_boost.runtime.messages import convert_method_errors
from ooc_boost.scoring.columns import get_output_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type PlotPath = str | PathLike[str] | None


def find_output(explainer: Explainer, output: Label) -> int:
    """Return the index of the class or quantile `output`."""
    names, name = get_output_names(explainer.scorer), format_label(output)
    if not names:
        raise InputError(f"The model has one margin, so there is no output {name!r} to select.")
    if name not in names:
        raise InputError(f"The model has no output {name!r}. Its outputs are {', '.join(names)}.")
    return names.index(name)


def find_feature(explainer: Explainer, name: str) -> int:
    """Return the index of the feature `name` among the features that the model uses."""
    names = list(map(explainer.ensemble.schema.get_feature_name, explainer.feature_ids.tolist()))
    if name not in names:
        raise InputError(f"The model has no split on a feature {name!r}.{suggest_name(name, names)}")
    return names.index(name)


@convert_method_errors
class ContributionSummary:
    """Made by `Model.summarize_contribs`. It covers the features that the model's splits use.

    `output` arguments name a class or a quantile, for a model with several outputs.
    """

    def __init__(
        self, explainer: Explainer, row_count: int, means: Array, sample_rows: Array, sample: Contributions
    ) -> None:
        self.row_count = row_count
        self.sample_rows = sample_rows  # the ascending indices of the rows that the plots can show
        self.output_names = get_output_names(explainer.scorer)  # empty for a model with one output
        self._explainer = explainer
        self._means = means  # float64[outputs, features]
        self._sample = sample
        self._features = [
            Feature.from_id(explainer.ensemble, index) for index in explainer.feature_ids.tolist()
        ]

    def __repr__(self) -> str:
        return f"<ooc_boost.ContributionSummary: {self.row_count} rows, {len(self._features)} features>"

    def importance(self, output: Label | None = None) -> dict[str, float]:
        """Return each feature's mean absolute SHAP value, greatest first. By default, outputs are summed."""
        means = (
            self._means.sum(axis=0) if output is None else self._means[find_output(self._explainer, output)]
        )
        return {self._features[index].name: float(means[index]) for index in _rank_by_magnitude(means)}

    def describe_row(self, row: int | None = None, *, output: Label | None = None) -> dict[str, Any]:
        """Return the bias, margin and contributions of one of `sample_rows`, by default the first.

        The default `output` is the one with the greatest margin.
        """
        self._require_sample()
        if row is not None and row not in self.sample_rows:
            raise InputError(f"Row {row} is not in the sample. Call summarize_contribs with row={row}.")
        index = 0 if row is None else int(self.sample_rows.searchsorted(row))
        values, bias, feature_values = (array[index] for array in self._sample)
        margins = values.sum(axis=1, dtype=np.float64) + bias
        output_index = self._select_output(output, margins)
        return {
            "row": int(self.sample_rows[index]),
            "output": self._get_output_name(output_index),
            "bias": float(bias[output_index]),
            "margin": float(margins[output_index]),
            "contribs": [
                {
                    "feature": self._features[column].name,
                    "value": self._features[column].format_value(feature_values[column]),
                    "contrib": float(values[output_index, column]),
                }
                for column in _rank_by_magnitude(values[output_index])
            ],
        }

    def plot_summary(self, path: PlotPath = None, *, top: int = 20, output: Label | None = None) -> Figure:
        """Draw the means and sampled values of the `top` features, and save them to `path` if given.

        The default `output` is the one with the greatest mean absolute SHAP values.
        """
        self._require_sample()
        if not self._features:
            raise InputError("The model has no splits, so there are no contributions to plot.")
        output_index = self._select_output(output, self._means.sum(axis=1))
        columns = _rank_by_magnitude(self._means[output_index])[: max(1, top)]
        samples = [self._get_feature_sample(output_index, column) for column in columns]
        means = self._means[output_index, columns]
        return _save(
            plots.plot_summary(samples, means, self.row_count, self._get_output_name(output_index)), path
        )

    def plot_dependence(
        self, path: PlotPath = None, *, feature: str | None = None, output: Label | None = None
    ) -> Figure:
        """Draw the sampled SHAP values of `feature` against its values. The default is the most important."""
        self._require_sample()
        if feature is None and not self._features:
            raise InputError("The model has no splits, so there are no contributions to plot.")
        means = self._means if output is None else self._means[[find_output(self._explainer, output)]]
        column = (
            int(means.sum(axis=0).argmax()) if feature is None else find_feature(self._explainer, feature)
        )
        output_index = self._select_output(output, self._means[:, column])
        sample = self._get_feature_sample(output_index, column)
        return _save(plots.plot_dependence(sample, self._get_output_name(output_index)), path)

    def plot_row(
        self, path: PlotPath = None, *, row: int | None = None, top: int = 20, output: Label | None = None
    ) -> Figure:
        """Draw `describe_row` as a waterfall from the bias to the margin."""
        return _save(plots.plot_row(self.describe_row(row, output=output), max(1, top)), path)

    def to_shap(self) -> Any:
        """Return the sampled rows as a `shap.Explanation`."""
        return to_shap_explanation(self._explainer, self._sample)

    def _require_sample(self) -> None:
        if not len(self.sample_rows):
            raise InputError("There are no sampled rows to show. Set --sample to 1 or more.")

    def _select_output(self, output: Label | None, priorities: Array) -> int:
        return int(priorities.argmax()) if output is None else find_output(self._explainer, output)

    def _get_output_name(self, output_index: int) -> str | None:
        return self.output_names[output_index] if self.output_names else None

    def _get_feature_sample(self, output_index: int, column: int) -> plots.FeatureSample:
        values, _, feature_values = self._sample
        return plots.FeatureSample(
            self._features[column], feature_values[:, column], values[:, output_index, column]
        )


def _rank_by_magnitude(values: Array) -> list[int]:
    return list(np.argsort(-np.abs(values), kind="stable").tolist())


def _save(figure: Figure, path: PlotPath) -> Figure:
    if path is not None:
        save_figure(figure, path)
    return figure
