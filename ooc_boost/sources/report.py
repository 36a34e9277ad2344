"""What a reader skipped, inferred or could not match, as messages for the user."""

import shlex
from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto

from ooc_boost.runtime.progress import Reporter

_MAX_LISTED = 10


class Event(Enum):
    # Counted by file.
    TITLE_LINE = auto()
    COMMENT_LINE = auto()
    NOTE_LINE = auto()
    REPEATED_HEADER = auto()
    TOTALS_ROW = auto()
    SKIPPED_EMPTY_ROW = auto()
    SCORED_EMPTY_ROW = auto()
    UNQUOTED_FILE = auto()
    ESCAPED_FILE = auto()
    # Counted by column.
    ABSENT_VALUE = auto()
    UNMATCHED_VALUE = auto()
    AMBIGUOUS_VALUE = auto()
    RESPELLED_VALUE = auto()
    # Counted by message.
    MESSAGE = auto()


type EventCounts = Counter[tuple[Event, str]]

# Each message, and whether it is a warning. `{s}` is the plural ending for `{count}`.
_FILE_MESSAGES = {
    Event.TITLE_LINE: ("Skipped {count:,} line{s} above the header of {files}.", False),
    Event.COMMENT_LINE: ("Skipped {count:,} comment line{s} among the rows of {files}.", True),
    Event.NOTE_LINE: ("Skipped {count:,} line{s} of text below the rows of {files}.", True),
    Event.REPEATED_HEADER: ("Skipped {count:,} repeated header{s} in {files}.", False),
    Event.TOTALS_ROW: ("Skipped the last row of {files}, which holds totals.", True),
    Event.SKIPPED_EMPTY_ROW: ("Skipped {count:,} empty row{s} in {files}.", False),
    Event.SCORED_EMPTY_ROW: ("Predicted {count:,} empty row{s} in {files}, with all features missing.", True),
    Event.UNQUOTED_FILE: ("Read the quotes in {files} as ordinary text.", False),
    Event.ESCAPED_FILE: ("Read a backslash within quotes as an escape character in {files}.", False),
}
_COLUMN_MESSAGES = {
    Event.ABSENT_VALUE: ("Columns that some files lack are missing in their rows: {columns}.", True),
    Event.UNMATCHED_VALUE: ("Values that match none of the model's categories: {columns}.", True),
    Event.AMBIGUOUS_VALUE: (
        "Values that match several of the model's categories but none exactly, and so count as unknown: "
        "{columns}. Spell them as in training.",
        True,
    ),
    Event.RESPELLED_VALUE: ("Values that match a category in another spelling: {columns}.", False),
}


def format_flags(option: str, values: Iterable[str]) -> str:
    """Return the repeated flag `option` with each of `values`, as a shell takes it."""
    return " ".join(
        f"--{option}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}" for value in values
    )


def report_events(counts: EventCounts, row_count: int, reporter: Reporter, prefix: str = "") -> None:
    """`row_count` is the number of rows that were read, and `prefix` names the data set."""
    by_event: dict[Event, dict[str, int]] = {}
    for (event, subject), count in counts.items():
        by_event.setdefault(event, {})[subject] = count
    for text in by_event.get(Event.MESSAGE, ()):
        reporter.log_info(prefix + text)
    for event, (template, is_warning) in (_FILE_MESSAGES | _COLUMN_MESSAGES).items():
        if subjects := by_event.get(event):
            total = sum(subjects.values())
            message = template.format(
                count=total,
                s="s" * (total != 1),
                files=f"{next(iter(subjects))}" + f" and {len(subjects) - 1:,} more" * (len(subjects) > 1),
                columns=_list_columns(subjects, row_count, shows_count=event is Event.ABSENT_VALUE),
            )
            (reporter.warn if is_warning else reporter.log_info)(prefix + message)


def _list_columns(counts: dict[str, int], row_count: int, *, shows_count: bool) -> str:
    """Format the columns. Percentages have few digits, because Python stores each distinct warning."""
    items = []
    for name, count in Counter(counts).most_common(_MAX_LISTED):
        fraction = count / max(row_count, 1)
        amount = (
            f"{count:,} of {row_count:,}"
            if shows_count
            else "under 0.1% of"
            if fraction < 0.001
            else f"{fraction:.1%} of"
        )
        items.append(f"{name!r} in {amount} rows")
    return ", ".join(items) + f", and {len(counts) - _MAX_LISTED:,} more columns" * (
        len(counts) > _MAX_LISTED
    )
