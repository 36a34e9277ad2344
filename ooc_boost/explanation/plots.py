"""Plots of SHAP values. Names and categories are users' text, so they are never parsed as mathtext."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ooc_boost.explanation.features import MISSING_LABEL, Feature
from ooc_boost.kernels.jit import Array
from ooc_boost.model.plots import create_figure, truncate_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LOW_COLOR, _HIGH_COLOR, _MISSING_COLOR, _CATEGORY_COLOR = "#1f6fd0", "#d6333f", "#a8a8a8", "#3a9a6a"
_MAX_CATEGORIES = 25
_SWARM_BINS = 100
_SWARM_HALF_HEIGHT = 0.4
# Points are rasterized, so that the size of an SVG or PDF file does not grow with the sample.
_POINT_STYLE: dict[str, Any] = {"s": 9, "linewidths": 0, "alpha": 0.7, "rasterized": True}


class FeatureSample(NamedTuple):
    """One feature's values and SHAP values in the sampled rows."""

    feature: Feature
    values: Array
    contributions: Array


def plot_summary(
    samples: Sequence[FeatureSample], means: Array, row_count: int, output: str | None
) -> Figure:
    """Return a bar for each of `means`, beside a swarm of the sampled rows that is colored by value."""
    figure = create_figure(10, 1.7 + 0.34 * max(len(samples), 3))
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LinearSegmentedColormap

    colors = LinearSegmentedColormap.from_list("feature values", [_LOW_COLOR, _HIGH_COLOR])
    bar_axes, swarm_axes = figure.subplots(1, 2, sharey=True, width_ratios=(1, 2.5))
    bars = bar_axes.barh(range(len(means)), means, height=0.6, color=_LOW_COLOR)
    bar_axes.bar_label(bars, fmt="%.3g", padding=3, fontsize="small")
    bar_axes.margins(x=0.3)
    bar_axes.set_xlim(left=0)
    bar_axes.set_xlabel("Mean |SHAP value|")
    bar_axes.set_title(f"All {row_count:,} rows")
    _label_rows(bar_axes, [truncate_name(sample.feature.name) for sample in samples])
    point_colors: dict[str, str] = {}
    for index, (feature, values, contributions) in enumerate(samples):
        heights = index + _compute_swarm_offsets(contributions)
        is_missing = np.isnan(values)
        if is_missing.any():
            point_colors["missing"] = _MISSING_COLOR
            swarm_axes.scatter(
                contributions[is_missing], heights[is_missing], c=_MISSING_COLOR, **_POINT_STYLE
            )
        style: dict[str, Any] = {"c": _CATEGORY_COLOR}
        if feature.is_categorical:
            point_colors["category"] = _CATEGORY_COLOR
        else:
            style = {"c": _compute_percentiles(values[~is_missing]), "cmap": colors, "vmin": 0, "vmax": 1}
        swarm_axes.scatter(contributions[~is_missing], heights[~is_missing], **style, **_POINT_STYLE)
    swarm_axes.axvline(0, color="grey", linewidth=0.8, zorder=0)
    swarm_axes.set_xlabel(_format_axis_title("SHAP value", output), parse_math=False)
    swarm_axes.set_title(f"{len(samples[0].values):,} sampled rows")
    for label, color in point_colors.items():
        swarm_axes.plot([], [], "o", color=color, markersize=4, label=label)
    if point_colors:
        figure.legend(loc="outside lower right", ncols=2, frameon=False, fontsize="small")
    color_bar = figure.colorbar(ScalarMappable(cmap=colors), ax=swarm_axes, aspect=40, label="Feature value")
    color_bar.set_ticks([0, 1], labels=["low", "high"])
    return figure


def plot_dependence(sample: FeatureSample, output: str | None) -> Figure:
    """Return a scatter plot of SHAP values against numbers or dates, or a swarm for each category."""
    plot = _plot_categories if sample.feature.is_categorical else _plot_numbers
    figure = plot(sample, _format_axis_title("SHAP value", output))
    name = truncate_name(sample.feature.name)
    figure.suptitle(f"Dependence on {name}, in {len(sample.values):,} sampled rows", parse_math=False)
    return figure


def plot_row(description: Mapping[str, Any], top: int) -> Figure:
    """Return a waterfall of `ContributionSummary.describe_row`, with a bar for each of the `top` features."""
    shown, others = description["contribs"][:top], description["contribs"][top:]
    labels = [f"{truncate_name(item['feature'])} = {truncate_name(item['value'])}" for item in shown]
    steps = [item["contrib"] for item in shown]
    if others:
        labels.append(f"{len(others):,} other feature{'s' * (len(others) > 1)}")
        steps.append(sum(item["contrib"] for item in others))
    bias, margin = description["bias"], description["margin"]
    starts = margin - np.cumsum(steps)
    figure = create_figure(9, 1.7 + 0.32 * max(len(steps), 2))
    axes = figure.add_subplot()
    colors = [_HIGH_COLOR if step > 0 else _LOW_COLOR for step in steps]
    bars = axes.barh(range(len(steps)), steps, left=starts, height=0.65, color=colors)
    axes.bar_label(bars, [f"{step:+.3g}" for step in steps], padding=3, fontsize="small")
    axes.axvline(bias, color="grey", linestyle=":", zorder=0, label=f"bias {bias:.4g}")
    axes.axvline(margin, color="grey", linewidth=1, zorder=0, label=f"margin {margin:.4g}")
    axes.use_sticky_edges = False
    axes.margins(x=0.18)
    _label_rows(axes, labels)
    axes.set_xlabel(_format_axis_title("Margin", description["output"]), parse_math=False)
    axes.set_title(f"Contributions in row {description['row']}")
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    return figure


def _plot_numbers(sample: FeatureSample, axis_title: str) -> Figure:
    """Missing and infinite values get narrow panels beside that of the finite values."""
    feature, values, contributions = sample
    masks = {MISSING_LABEL: np.isnan(values), "-inf": np.isneginf(values), "inf": np.isposinf(values)}
    masks = {label: mask for label, mask in masks.items() if mask.any()}
    figure = create_figure(8, 4.8)
    axes, *side_axes = figure.subplots(
        1, 1 + len(masks), sharey=True, squeeze=False, width_ratios=[8, *[1] * len(masks)]
    )[0]
    is_finite = np.isfinite(values)
    positions = feature.convert_to_axis_values(values[is_finite])
    axes.scatter(positions, contributions[is_finite], c=_LOW_COLOR, **_POINT_STYLE)
    if positions.dtype.kind == "M":
        from matplotlib.dates import ConciseDateFormatter

        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))  # type: ignore[no-untyped-call]
    axes.set_xlabel(truncate_name(feature.name), parse_math=False)
    axes.set_ylabel(axis_title, parse_math=False)
    axes.grid(alpha=0.3)
    for panel, (label, mask) in zip(side_axes, masks.items(), strict=True):
        offsets = _compute_swarm_offsets(contributions[mask])
        panel.scatter(offsets, contributions[mask], c=_MISSING_COLOR, **_POINT_STYLE)
        panel.set_xticks([0], [label])
        panel.set_xlim(-0.6, 0.6)
        panel.grid(axis="y", alpha=0.3)
    return figure


def _plot_categories(sample: FeatureSample, axis_title: str) -> Figure:
    """The most frequent categories are ordered by their mean SHAP value, and the others share a line."""
    feature, values, contributions = sample
    codes, code_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    frequent = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
    groups = [
        (truncate_name(feature.format_value(codes[index])), contributions[code_indices == index])
        for index in frequent
    ]
    groups.sort(key=lambda group: -group[1].mean())
    if other_count := len(codes) - len(frequent):
        groups.append((f"({other_count:,} more)", contributions[~np.isin(code_indices, frequent)]))
    figure = create_figure(8, 1.4 + 0.3 * max(len(groups), 3))
    axes = figure.add_subplot()
    for index, (_, group) in enumerate(groups):
        axes.scatter(group, index + _compute_swarm_offsets(group), c=_CATEGORY_COLOR, **_POINT_STYLE)
    axes.axvline(0, color="grey", linewidth=0.8, zorder=0)
    _label_rows(axes, [label for label, _ in groups])
    axes.set_xlabel(axis_title, parse_math=False)
    axes.grid(alpha=0.3)
    return figure


def _format_axis_title(quantity: str, output: str | None) -> str:
    return quantity if output is None else f"{quantity} for {truncate_name(output)}"


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylim(max(len(labels), 1) - 0.4, -0.6)


def _compute_percentiles(values: Array) -> Array:
    """Return each value's mid-rank in [0, 1], so that outliers do not compress the color scale."""
    ascending = np.sort(values)
    ranks = ascending.searchsorted(values, "left") + ascending.searchsorted(values, "right")
    return np.asarray(ranks / (2 * max(len(values), 1)))


def _compute_swarm_offsets(positions: Array) -> Array:
    """Return offsets across the axis of `positions`, whose spread follows the density of the points."""
    edges = np.linspace(float(positions.min()), float(positions.max()), _SWARM_BINS + 1)
    bins = edges[1:-1].searchsorted(positions)
    counts = np.bincount(bins)
    spreads = np.sqrt((counts[bins] - 1) / counts.max())
    return np.asarray(_SWARM_HALF_HEIGHT * spreads * np.random.default_rng(0).uniform(-1, 1, len(positions)))
