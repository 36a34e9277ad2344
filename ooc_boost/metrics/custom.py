"""A metric that the user writes in Python."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.data.callback_arguments import to_callback_arguments
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.metrics.base import ALL_TASKS, MeanMetric
from ooc_boost.metrics.pointwise import make_loss_reducer

MetricFunction = Callable[[Array, Array, Array | None], Any]


class CustomMetric(MeanMetric):
    """A mean over rows, from `function(prediction, label, weight)`.

    `prediction` has shape [n_rows], or [n_rows, n_classes]; `weight` may be None. The function is called for
    one block at a time, in any order and from several threads. It returns either one value for each row,
    which is then weighted, or a tuple of a sum and a divisor, each to be added up over the blocks.
    `finish` turns the mean into the metric, as a square root does for RMSE.
    """

    def __init__(
        self,
        function: MetricFunction,
        name: str | None = None,
        maximize: bool = False,
        finish: Callable[[float], float] = float,
    ) -> None:
        name = name or str(getattr(function, "__name__", "custom"))
        sums = partial(_compute_custom_sums, function, name)
        super().__init__(name=name, maximize=maximize, tasks=ALL_TASKS, compute_sums=sums, finish=finish)


def _compute_custom_sums(function: MetricFunction, name: str, rows: MarginBatch) -> tuple[float, float]:
    result = function(*to_callback_arguments(rows))
    is_ratio = isinstance(result, tuple)
    try:
        values = np.asarray(result, float)
    except TypeError, ValueError:
        values = np.empty(())
    if values.shape != ((2,) if is_ratio else rows.label.shape):
        raise InputError(
            f"The custom metric {name} sees one block at a time, so it must return an array with a value "
            f"for each of the block's {len(rows.label):,} rows, or a tuple (sum, divisor)."
        )
    return (values[0], values[1]) if is_ratio else make_loss_reducer(lambda *_: values)(rows)
