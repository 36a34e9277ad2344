"""Encoding labels as the numbers that objectives and metrics take."""

from collections.abc import Sequence

import numpy as np

from ooc_boost.data.batch import Strings, Targets
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.model.ensemble import Label, format_label
from ooc_boost.model.thresholds import to_float32
from ooc_boost.objectives import Objective
from ooc_boost.sources.parts import RowError

_CLASSES_SHOWN = 8


def encode_labels(
    targets: Targets, classes: Sequence[Label] | None, objective: Objective | None = None
) -> Array:
    """Return float32[n_rows]: each label's index in `classes`, or the label itself without classes.

    Raises `RowError` for a label that is not among the classes, or is outside the objective's range.
    """
    labels, names = targets.label, targets.label_names
    if labels is None:
        raise InputError("The data has no labels. Name their column with --label.")
    if classes is None:
        if names is not None:
            raise InputError("The labels are text, but this objective needs numbers. Check --label.")
        if objective is not None and (fault := objective.find_invalid_label(labels)):
            raise RowError(*fault)
        return to_float32(labels)
    numbers = _encode_by_value(labels, classes) if names is None else _encode_by_name(labels, names, classes)
    if (unknown := numbers < 0).any():
        row = int(unknown.argmax())
        label = float(labels[row]) if names is None else names[int(labels[row])].decode(errors="replace")
        known = ", ".join(map(_format_label, classes[:_CLASSES_SHOWN])) + ", ..." * (
            len(classes) > _CLASSES_SHOWN
        )
        raise RowError(
            row,
            f"the label {_format_label(label)} is not one of the model's classes ({known}). "
            "Spell the labels as in training, or leave such rows out.",
        )
    return numbers


def _format_label(label: Label) -> str:
    return repr(label[:60]) if isinstance(label, str) else format_label(label)


def _encode_by_name(codes: Array, names: Strings, classes: Sequence[Label]) -> Array:
    known = {format_label(label).encode(): number for number, label in enumerate(classes)}
    return np.array([known.get(name, -1) for name in names.tolist()], np.float32)[codes.astype(np.intp)]


def _encode_by_value(labels: Array, classes: Sequence[Label]) -> Array:
    values = np.array([np.nan if isinstance(label, str) else label for label in classes], np.float64)
    if len(values) == 2:  # Several times as fast as a search.
        return np.asarray((labels == values[1]) * np.float32(2) + (labels == values[0]) - np.float32(1))
    order = values.argsort()
    nearest = order.take(values[order].searchsorted(labels), mode="clip")
    return np.where(values[nearest] == labels, nearest, -1).astype(np.float32)
