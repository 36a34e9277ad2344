"""Columns of text for a terminal."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], left_column_count: int = 1) -> str:
    """The first `left_column_count` columns are aligned left and the others right.

    Control characters are escaped.
    """
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left_column_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def format_share(fraction: float | None) -> str:
    """Format a fraction as a percentage that is 0% or 100% only if it is exact. None is unknown."""
    if fraction is None:
        return "-"
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    return "<0.1%" if fraction < 0.001 else ">99.9%" if fraction > 0.999 else f"{fraction:.1%}"
