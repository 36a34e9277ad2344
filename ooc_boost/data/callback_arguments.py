"""The arguments of a custom objective or metric."""

from ooc_boost.data.batch import MarginBatch
from ooc_boost.kernels.jit import Array


def to_callback_arguments(rows: MarginBatch) -> tuple[Array, Array, Array | None]:
    """Return read-only scores, labels and weights.

    Scores are [n_rows], or [n_rows, n_classes] as in XGBoost.
    """
    scores = rows.margin[0] if len(rows.margin) == 1 else rows.margin.T
    return (
        _to_read_only(scores),
        _to_read_only(rows.label),
        None if rows.weight is None else _to_read_only(rows.weight),
    )


def _to_read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
