"""The tables and the plot of the time to a held-out loss."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from tools.bench.loss_curves import LossCurve
from tools.bench.report import format_markdown

# The keys of the curves. Each sampled run has its flags as its key.
XGBOOST = "xgboost"
XGBOOST_EXTERNAL = "xgboost-external"
UNSAMPLED = "unsampled"

Curves = Mapping[str, LossCurve]

_LINE_STYLES = {XGBOOST: ("black", "-"), XGBOOST_EXTERNAL: ("0.6", "-"), UNSAMPLED: ("C3", "--")}
_SAMPLED_COLORS = ("C0", "C2", "C1", "C4", "C5", "C6", "C8", "C9")
_MAX_PLOT_COLUMNS = 2
_PLOTTED_FRACTION = 0.1  # The loss axis starts at the loss after this fraction of the rounds.


def format_curves(curves: Curves, target_rounds: Sequence[int]) -> str:
    """Return a table of all runs, one for XGBoost's loss at each of `target_rounds`, and one of bytes."""
    tables = [_format_summary(curves)]
    for name, round_count in [*((XGBOOST, count) for count in target_rounds), (UNSAMPLED, target_rounds[0])]:
        if name in curves and round_count <= len(curves[name].losses):
            tables.append(_format_target(curves, curves[name], round_count))
    return "\n\n".join(tables)


def _format_summary(curves: Curves) -> str:
    header = ["", "preparation, s", "rounds", "seconds", "best loss", "at round", "against unsampled"]
    rows = [header]
    for curve in curves.values():
        best_loss = min(curve.losses)
        rows.append(
            [
                curve.label,
                f"{curve.preparation_seconds:.1f}",
                str(len(curve.losses)),
                f"{curve.seconds[-1]:,.1f}",
                f"{best_loss:.6g}",
                str(curve.losses.index(best_loss) + 1),
                f"{best_loss / min(curves[UNSAMPLED].losses) - 1:+.2%}" if UNSAMPLED in curves else "",
            ]
        )
    return format_markdown(rows)


def _format_target(curves: Curves, reference: LossCurve, round_count: int) -> str:
    """Compare the first round at which each curve has the loss of `reference` after `round_count` rounds."""
    loss = reference.losses[round_count - 1]
    seconds = reference.seconds[round_count - 1]
    reference_bytes = reference.bytes_read[round_count - 1] if reference.bytes_read else None
    rows = [["", "rounds", "seconds", "time / target's", "MB read", "target's bytes / these", "gap"]]
    for curve in curves.values():
        if (index := curve.find_round_index(loss)) is None:
            rows.append([curve.label, "not reached", *[""] * 4, f"{min(curve.losses) / loss - 1:+.2%}"])
            continue
        bytes_read = curve.bytes_read[index] if curve.bytes_read else None
        rows.append(
            [
                curve.label,
                str(index + 1),
                f"{curve.seconds[index]:,.1f}",
                f"{curve.seconds[index] / seconds:.2f}",
                f"{bytes_read / 1e6:,.0f}" if bytes_read else "",
                f"{reference_bytes / bytes_read:.1f}" if reference_bytes and bytes_read else "",
                "",
            ]
        )
    cost = f"{seconds:,.1f} s" + (f", {reference_bytes / 1e6:,.0f} MB" if reference_bytes else "")
    heading = f"Target: {loss:.6g}, the loss after {round_count} rounds ({cost}) of {reference.label}"
    return f"{heading}\n\n{format_markdown(rows)}"


def save_plot(path: Path, panels: Sequence[tuple[str, str, Curves]], target_rounds: Sequence[int]) -> None:
    """Draw loss against seconds. Each of `panels` is a title, the name of the loss, and the curves."""
    column_count = min(len(panels), _MAX_PLOT_COLUMNS)
    row_count = -(-len(panels) // column_count)
    figure = Figure((max(9, 5.5 * column_count), 3.6 * row_count + 1), layout="constrained")
    colors = _assign_colors(panels)
    lines = {}
    for index, (title, loss_name, curves) in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for name, curve in curves.items():
            color, style = _LINE_STYLES.get(name) or (colors[name], "-")
            (lines[curve.label],) = axes.plot(curve.seconds, curve.losses, style, color=color)
        _draw_targets(axes, curves, target_rounds)
        axes.set(xscale="log", title=title, xlabel="Seconds of training", ylabel=f"Held-out {loss_name}")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:,g}")
        _limit_axes(axes, curves)
        axes.grid(alpha=0.3)
    figure.legend(lines.values(), lines, loc="outside lower center", fontsize="small", frameon=False)
    figure.savefig(path, dpi=110)


def _assign_colors(panels: Sequence[tuple[str, str, Curves]]) -> dict[str, str]:
    names = dict.fromkeys(name for _, _, curves in panels for name in curves if name not in _LINE_STYLES)
    return {name: _SAMPLED_COLORS[index % len(_SAMPLED_COLORS)] for index, name in enumerate(names)}


def _iter_targets(curves: Curves, target_rounds: Sequence[int]) -> Iterator[tuple[int, float, float]]:
    """Yield each of `target_rounds` that XGBoost ran, with its seconds and loss."""
    if (curve := curves.get(XGBOOST)) is not None:
        for count in target_rounds:
            if count <= len(curve.losses):
                yield count, curve.seconds[count - 1], curve.losses[count - 1]


def _draw_targets(axes: Axes, curves: Curves, target_rounds: Sequence[int]) -> None:
    for count, seconds, loss in _iter_targets(curves, target_rounds):
        axes.axhline(loss, color="black", linewidth=0.6, linestyle=":")
        axes.plot(seconds, loss, "o", color="black", markersize=4)
        axes.annotate(f"{count} rounds", (seconds, loss), (4, 4), textcoords="offset points", size="small")


def _limit_axes(axes: Axes, curves: Curves) -> None:
    """Omit the first rounds, whose losses would flatten the rest of each curve."""
    longest = max(curves.values(), key=lambda curve: len(curve.losses))
    max_loss = longest.losses[int(_PLOTTED_FRACTION * len(longest.losses))]
    min_loss = min(min(curve.losses) for curve in curves.values())
    if max_loss > min_loss:
        axes.set_ylim(min_loss - 0.05 * (max_loss - min_loss), max_loss)
        indices = ((curve, curve.find_round_index(max_loss)) for curve in curves.values())
        axes.set_xlim(left=0.7 * min(curve.seconds[index] for curve, index in indices if index is not None))
