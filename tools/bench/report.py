"""Results as Markdown tables and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tools.bench.comparison import ContenderResult
from tools.bench.contenders import OOC_BOOST

Report = tuple[str, list[dict[str, Any]]]  # a table, and the same in full for JSON

_RATIOS = ("first_tree_seconds", "round_seconds")


def format_markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header, with the first column aligned left and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = (
        [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]
        for row in [rows[0], rule, *rows[1:]]
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def format_results(results: Sequence[ContenderResult], metric: str) -> str:
    header = [
        "",
        "first tree, s",
        "ours / this",
        "round, s",
        "ours / this",
        "peak MiB",
        "disk MiB",
        "MiB a round",
    ]
    rows = [[*header, metric]]
    for result in results:
        if result.error:
            rows.append([result.contender, "failed", *[""] * (len(header) - 1)])
            continue
        medians = result.compute_medians()
        ratios = _compute_ratios(result, results)
        cells = [result.contender + (" (earlier run)" if result.reused else "")]
        for measure, digits in zip(_RATIOS, (2, 4), strict=True):
            cells += [f"{getattr(medians, measure):.{digits}f}", f"{ratios[measure]:.2f}" if ratios else ""]
        sizes = (medians.peak_bytes, medians.disk_bytes, medians.round_bytes)
        rows.append([*cells, *(f"{size / 2**20:,.0f}" for size in sizes), f"{medians.quality:.5f}"])
    return format_markdown(rows)


def to_records(results: Sequence[ContenderResult]) -> list[dict[str, Any]]:
    return [
        asdict(result)
        | (
            {}
            if result.error
            else {
                "medians": asdict(result.compute_medians()),
                "ours_over_this": _compute_ratios(result, results),
            }
        )
        for result in results
    ]


def _compute_ratios(result: ContenderResult, results: Sequence[ContenderResult]) -> dict[str, float]:
    ooc_boost_result = next(
        (other for other in results if other.contender == OOC_BOOST and not other.error), result
    )
    return (
        {}
        if ooc_boost_result is result
        else {measure: result.compute_ratio(ooc_boost_result, measure) for measure in _RATIOS}
    )
