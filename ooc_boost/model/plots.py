"""Plots of a model. Each has a separate Figure, so pyplot's global state is never used."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ooc_boost.errors import InputError
from ooc_boost.fileio.atomic_write import open_output
from ooc_boost.fileio.locations import require_local_path
from ooc_boost.fileio.output_guard import OutputKind, validate_output
from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.feature_importance import compute_importance_by_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_NAME_LENGTH = 40
_MAX_PLOT_BYTES = 8 << 20
_SIGNATURE = "ooc-boost, with Matplotlib"
_SIGNATURE_FIELDS = {"png": "Software", "svg": "Creator", "pdf": "Creator"}
_AXIS_TITLES = {
    "total_gain": "Gain, summed over splits",
    "gain": "Gain per split",
    "total_cover": "Cover, summed over splits",
    "cover": "Cover per split",
}


def plot_importance(ensemble: Ensemble, by: str = "total_gain", top: int = 20) -> Figure:
    """Return a bar chart of the `top` most important features by the measure `by`."""
    values = compute_importance_by_name(ensemble, by)
    if not values:
        raise InputError("The model has no splits, so there is no importance to plot.")
    names = list(values)[: max(1, top)]
    figure = create_figure(7, 1.3 + 0.27 * len(names))
    axes = figure.add_subplot()
    axes.barh(range(len(names)), [values[name] for name in names])
    axes.set_yticks(range(len(names)), list(map(truncate_name, names)), parse_math=False)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_xlabel(_AXIS_TITLES.get(by, "Splits"))
    title_suffix = f" (top {len(names)} of {len(values):,})" if len(names) < len(values) else ""
    axes.set_title(f"Feature importance{title_suffix}")
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    return figure


def plot_learning_curves(ensemble: Ensemble) -> Figure:
    """Return a figure with a panel for each metric and a line for each data set, from DATA-METRIC curves."""
    panels: dict[str, dict[str, list[float]]] = {}
    for name, curve in ensemble.history.items():
        dataset, _, metric = name.partition("-")
        if curve:
            panels.setdefault(metric or name, {})[dataset] = curve
    if not panels:
        raise InputError("The model has no learning curve. Train it with --valid to record one.")
    figure = create_figure(7, 1 + 2.4 * len(panels))
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    datasets = list(dict.fromkeys(dataset for curves in panels.values() for dataset in curves))
    for axes, (metric, curves) in zip(all_axes, panels.items(), strict=True):
        for dataset, curve in curves.items():
            # A curve that began after an initial model's rounds ends with the last round.
            first_round = max(0, ensemble.n_rounds + ensemble.n_dropped_rounds - len(curve)) + 1
            marker = "." if len(curve) < 30 else None
            axes.plot(
                range(first_round, first_round + len(curve)),
                curve,
                f"C{datasets.index(dataset)}",
                marker=marker,
                label=dataset,
            )
        if ensemble.n_dropped_rounds:
            axes.axvline(ensemble.n_rounds, color="grey", linestyle=":", label="last round kept")
        axes.set_ylabel(metric, parse_math=False)
        axes.grid(alpha=0.3)
        axes.legend()
    all_axes[0].set_title("Learning curve")
    all_axes[-1].set_xlabel("Round")
    all_axes[-1].xaxis.get_major_locator().set_params(integer=True)
    return figure


def validate_plot_path(name: str | os.PathLike[str]) -> str:
    """Return the file format for the suffix of `name`. An existing file must be a plot by ooc-boost."""
    path = require_local_path(name, "A plot")
    file_format = path.suffix.lower().removeprefix(".")
    if file_format not in _SIGNATURE_FIELDS:
        raise InputError(f"Cannot tell the format of the plot {path}. End it in .png, .svg or .pdf.")
    validate_output(path, OutputKind("plot", _has_plot_signature, hint="Choose another name."))
    return file_format


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write `figure` atomically, with the signature that allows it to be overwritten later."""
    file_format = validate_plot_path(path)
    with open_output(Path(path)) as file:
        figure.savefig(
            file, format=file_format, dpi=120, metadata={_SIGNATURE_FIELDS[file_format]: _SIGNATURE}
        )


def _has_plot_signature(path: Path) -> bool:
    return path.stat().st_size <= _MAX_PLOT_BYTES and _SIGNATURE.encode() in path.read_bytes()


def create_figure(width: float, height: float) -> Figure:
    """Return an empty figure of the given size in inches, or raise InputError without matplotlib."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("Plots need matplotlib. Install it with: pip install 'ooc-boost[plot]'") from None
    return Figure((width, height), layout="constrained")


def truncate_name(name: str) -> str:
    """Collapse the whitespace in `name`, and truncate it to _MAX_NAME_LENGTH characters."""
    name = " ".join(name.split())
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 3]}..."
