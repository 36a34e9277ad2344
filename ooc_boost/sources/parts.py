"""A read task's result: rows with validated targets, without the unlabelled rows."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ooc_boost.data.batch import Batch, Dense, Sparse, Targets
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.sources.report import EventCounts
lazy from ooc_boost.sources.arrow import from_numpy

ROLES = ("label", "weight", "group", "offset")


class RowError(InputError):
    """An error in a row, indexed within its batch. The source adds the file and line."""

    def __init__(self, row: int, cause: str, column: str | None = None) -> None:
        self.row, self.cause, self.column = int(row), cause, column
        super().__init__(self.format_at(f"Row {row + 1}"))

    def format_at(self, location: str) -> str:
        return f"{location}{'' if self.column is None else f', column {self.column!r}'}: {self.cause}"


@dataclass(frozen=True)
class ConvertedRows:
    batch: Batch
    kept: Any = None
    labelled: Array | None = None  # bool, for each row that was read; None if none was dropped
    entry_starts: Array | None = None
    counts: EventCounts = field(default_factory=Counter)

    @property
    def n_read(self) -> int:
        return self.batch.n_rows if self.labelled is None else len(self.labelled)


def reject_rows(is_invalid: Array, cause: str, column: str | None = None) -> None:
    if is_invalid.any():
        raise RowError(int(is_invalid.argmax()), cause, column)


def check_targets(batch: Batch, drop_unlabelled: bool, names: Any = None, kept: Any = None) -> ConvertedRows:
    """Validate the targets, and cast weights and offsets to float32. `names` has their column names."""
    targets = batch.targets
    labelled = None
    if targets.label is not None and not (finite := np.isfinite(targets.label)).all():
        labelled = finite
        if not drop_unlabelled:
            cause = "the label is missing or not finite. Pass --drop-unlabelled to leave such rows out."
            if targets.label_names is not None:
                cause += " If a cell of a CSV file such as NA names a class, pass --na-values '' instead."
            reject_rows(~finite, cause, names and names.label)
    for role, lowest in (("weight", 0.0), ("offset", -np.inf)):
        if (column := getattr(targets, role)) is None:
            continue
        with np.errstate(over="ignore"):
            column = column.astype(np.float32)
        is_invalid = ~(np.isfinite(column) & (column >= lowest))
        if labelled is not None:
            is_invalid &= labelled
        if is_invalid.any():
            row = int(is_invalid.argmax())
            value = "missing" if np.isnan(column[row]) else f"{column[row]:g}"
            rule = "a finite number" + (", 0 or more" if role == "weight" else "")
            raise RowError(row, f"the {role} is {value}; it must be {rule}.", names and getattr(names, role))
        targets = replace(targets, **{role: column})
    if labelled is None:
        return ConvertedRows(Batch(batch.features, targets), kept)
    if kept is not None:
        kept = kept.take(from_numpy(np.flatnonzero(labelled)))
    return ConvertedRows(
        Batch(_select_features(batch.features, labelled), _select_targets(targets, labelled)), kept, labelled
    )


def _select_targets(targets: Targets, rows: Array) -> Targets:
    columns = {role: getattr(targets, role) for role in ROLES}
    return replace(targets, **{role: column[rows] for role, column in columns.items() if column is not None})


def _select_features(features: Dense | Sparse, rows: Array) -> Dense | Sparse:
    if isinstance(features, Dense):
        return replace(features, values=features.values.T.compress(rows, axis=1).T)
    lengths = np.diff(features.row_starts)
    entries = np.repeat(rows, lengths)
    row_starts = np.concatenate(([0], np.cumsum(lengths[rows])))
    return Sparse(row_starts, features.ids[entries], features.values[entries], features.dictionaries)
