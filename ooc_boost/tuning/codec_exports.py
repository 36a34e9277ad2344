"""Exporting a codec report as CSV and as a plot."""

import csv
import io
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

import numpy as np

from ooc_boost.boosting.forecast.cost_model import estimate_overlapped_seconds
from ooc_boost.model.plots import truncate_name
from ooc_boost.runtime.units import format_rate
from ooc_boost.tuning.codec_benchmark import CodecPrediction, CodecReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMULA_STARTS = tuple("=+-@")
_PLOTTED_COLUMNS = 10
_LINE_STYLES = ("-", "--", ":", "-.")


def format_report_csv(report: CodecReport) -> str:
    """Return CSV text with a row per codec and block size, then two rows for each of the largest columns."""
    text = io.StringIO()
    writer = csv.DictWriter(text, [*(field.name for field in fields(CodecPrediction)), "column"])
    writer.writeheader()
    writer.writerows(map(asdict, report.pages + report.blocks))
    for column in report.columns:
        for kind, size in (("column in pages", column.in_pages), ("column in blocks", column.in_blocks)):
            writer.writerow(
                {
                    "what": kind,
                    "codec": report.codec,
                    "bytes_per_row": size,
                    "column": _escape_formula(column.name),
                }
            )
    return text.getvalue()


def _escape_formula(name: str) -> str:
    """Prefix `name` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) or name[:1].isspace() else name


def draw_report(figure: Figure, report: CodecReport) -> None:
    """Draw four panels: pass times, page sizes, block sizes and the largest columns."""
    (passes, sizes), (blocks, columns) = figure.subplots(2, 2)
    _draw_passes(passes, report)
    _draw_sizes(sizes, report)
    _draw_blocks(blocks, report)
    _draw_columns(columns, report)
    figure.suptitle(
        f"Codecs on {report.sampled_rows:,} of {report.rows:,} rows. Recommended: --codec {report.codec}"
    )


def _draw_passes(axes: Axes, report: CodecReport) -> None:
    disk_speed = report.disk.bytes_per_second
    speeds = np.geomspace(min(20e6, disk_speed / 2), max(10e9, disk_speed * 2), 200)
    for index, prediction in enumerate(report.pages):
        seconds = [
            estimate_overlapped_seconds(prediction.stored_bytes / speed, prediction.cpu_seconds)
            for speed in speeds
        ]
        axes.plot(speeds / 1e6, seconds, _LINE_STYLES[index % len(_LINE_STYLES)], label=prediction.codec)
    axes.axvline(
        disk_speed / 1e6, color="grey", linewidth=1, label=f"{format_rate(disk_speed)}, {report.disk.origin}"
    )
    axes.set(xscale="log", yscale="log", xlabel="Disk speed, MB/s", ylabel="Seconds")
    axes.set_title(f"Predicted pass over the pages, on {report.threads} threads")
    axes.legend(fontsize="small")
    axes.grid(alpha=0.3)


def _draw_sizes(axes: Axes, report: CodecReport) -> None:
    bars = axes.bar(
        [prediction.codec for prediction in report.pages],
        [prediction.bytes_per_row for prediction in report.pages],
        color=[f"C{index}" for index in range(len(report.pages))],
    )
    rates = (prediction.decompress_bytes_per_second for prediction in report.pages)
    axes.bar_label(bars, [format_rate(rate) if rate else "raw" for rate in rates], fontsize="x-small")
    axes.set(title="Pages: size, and decompression on one core", ylabel="Bytes per row")


def _draw_blocks(axes: Axes, report: CodecReport) -> None:
    sizes = sorted({prediction.block_rows for prediction in report.blocks})
    width = 0.8 / len(report.pages)
    for index, codec in enumerate(prediction.codec for prediction in report.pages):
        heights = {
            prediction.block_rows: prediction.bytes_per_row
            for prediction in report.blocks
            if prediction.codec == codec
        }
        x_positions = np.arange(len(sizes)) - 0.4 + (index + 0.5) * width
        axes.bar(x_positions, [heights[size] for size in sizes], width)
    axes.set_xticks(range(len(sizes)), [f"{size:,}" for size in sizes])
    axes.set(title="Blocks: size", xlabel="Rows in a block", ylabel="Bytes per row")


def _draw_columns(axes: Axes, report: CodecReport) -> None:
    shown = report.columns[:_PLOTTED_COLUMNS]
    y_positions = np.arange(len(shown))
    axes.barh(y_positions - 0.2, [column.in_pages for column in shown], 0.4, color="0.25", label="in pages")
    axes.barh(y_positions + 0.2, [column.in_blocks for column in shown], 0.4, color="0.7", label="in blocks")
    axes.set_yticks(y_positions, [truncate_name(column.name) for column in shown], parse_math=False)
    axes.invert_yaxis()
    axes.set(title=f"The costliest columns under {report.codec}", xlabel="Bytes per row")
    axes.legend(fontsize="small")
