"""A loss that the user writes in Python."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.data.callback_arguments import to_callback_arguments
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.objectives.base import Objective
from ooc_boost.params.objective_tasks import LearningTask
from ooc_boost.runtime.scan import Scan

GradientFunction = Callable[[Array, Array, Array | None], Any]


class CustomObjective(Objective):
    """An objective with gradients from `function(margin, label, weight) -> (grad, hess)`.

    The link function and the classes are those of `base_objective`.

    `margin`, `grad` and `hess` have shape [n_rows], or [n_rows, n_classes]. The function applies `weight`,
    which may be None. It is called for one block at a time, in any order and from several threads.
    """

    def __init__(self, function: GradientFunction, base_objective: Objective) -> None:
        super().__init__(base_objective.params)
        self.function = function
        self._base_objective = base_objective
        self.name = base_objective.name
        self.n_outputs = base_objective.n_outputs
        self.default_metric = base_objective.default_metric
        self.param_names = base_objective.param_names
        self.label_range = base_objective.label_range
        self.label_range_message = base_objective.label_range_message
        self.work_bytes_per_row = 40 * base_objective.n_outputs

    @property
    def task(self) -> LearningTask:
        return self._base_objective.task

    def compute_gradients(self, rows: MarginBatch, grad: Array, hess: Array) -> None:
        margin, label, weight = to_callback_arguments(rows)
        result = self.function(margin, label, weight)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError(f"The custom objective must return (grad, hess), not {type(result).__name__}.")
        for derivative_name, values, out in zip(("gradient", "hessian"), result, (grad, hess), strict=True):
            out[:] = _validate_derivative(derivative_name, values, margin.shape).T
        if (hess < 0).any():
            raise InputError(
                f"The custom objective returned the negative hessian {hess.min():g}. "
                "Return an upper bound on the curvature, or clip it at zero."
            )

    def fit_base_score(self, scan: Scan) -> tuple[float, ...]:
        return (0.5,) * self.n_outputs  # As in XGBoost: the optimal constant of the loss is unknown.

    def fit_intercept(self, scan: Scan) -> Array:
        return np.zeros(self.n_outputs, np.float32)

    def compute_base_margin(self, base_score: Sequence[float]) -> Array:
        return self._base_objective.compute_base_margin(base_score)

    def transform(self, margin: Array) -> Array:
        return self._base_objective.transform(margin)


def _validate_derivative(derivative_name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Return `values` as float32, or raise InputError unless they are finite numbers of `shape`."""
    array = np.asarray(values)
    if array.dtype.kind not in "fiub" or array.shape != shape:
        raise InputError(
            f"The custom objective returned a {derivative_name} of type {array.dtype} and shape "
            f"{array.shape}. "
            f"It must return numbers in the shape of the margins, {shape}."
        )
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise InputError(
            f"The custom objective returned a {derivative_name} that is NaN or too large for float32. "
            "Check it for overflow and division by zero."
        )
    return array
