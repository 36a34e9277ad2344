"""XGBoost's importance plot. Unlike the plots of `Model`, it draws with pyplot, as its callers expect."""

from collections.abc import Mapping
from typing import Any

from ooc_boost.errors import InputError


def plot_importance(
    booster: Any,
    *,
    ax: Any = None,
    height: float = 0.2,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    title: str | None = "Feature importance",
    xlabel: str | None = "Importance score",
    ylabel: str | None = "Features",
    fmap: str = "",
    importance_type: str = "weight",
    max_num_features: int | None = None,
    grid: bool = True,
    show_values: bool = True,
    values_format: str = "{v}",
    **bar_options: Any,
) -> Any:
    """Draw the importances of a Booster, an estimator or a dict as bars, and return the axes."""
    if hasattr(booster, "get_booster"):
        booster = booster.get_booster()
    scores = booster if isinstance(booster, Mapping) else booster.get_score(fmap, importance_type)
    if not scores:
        raise InputError("The model has no splits, so there is no importance to plot.")
    names = sorted(scores, key=scores.__getitem__)[-(max_num_features or len(scores)) :]
    values = [scores[name] for name in names]
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("plot_importance needs matplotlib: pip install 'ooc-boost[plot]'") from None
        ax = pyplot.subplots()[1]
    bars = ax.barh(range(len(names)), values, height=height, **bar_options)
    if show_values:
        ax.bar_label(bars, [values_format.format(v=value) for value in values], padding=3)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set(xlim=xlim or (0, 1.1 * max(values)), ylim=ylim or (-1, len(names)))
    labels = {"title": title, "xlabel": xlabel, "ylabel": ylabel}
    ax.set(**{name: text for name, text in labels.items() if text is not None})
    ax.grid(grid)
    return ax
