"""A training run whose caller starts each round, and may read all margins and supply all gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from ooc_boost.boosting.booster import Booster, init_booster
from ooc_boost.boosting.initialization import create_scan
from ooc_boost.boosting.memory_plan import plan_memory, reserve_memory
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.training_data import build_training_data
from ooc_boost.data.batch import MarginBatch
from ooc_boost.errors import InputError
from ooc_boost.gradients.paged_state import PagedState
from ooc_boost.gradients.row_state import ROWS, Fields, PageState
from ooc_boost.gradients.shape import GradientShape
from ooc_boost.gradients.updater import FLOAT_GRADIENTS, GradientUpdater
from ooc_boost.kernels.jit import Array
from ooc_boost.metrics import evaluate_metrics
from ooc_boost.objectives import CustomObjective
from ooc_boost.runtime.context import ExecutionContext

TRAINING_SET = "train"  # the name under which a run scores its training rows
_SUPPLIED_GRADIENTS = "supplied_gradient"  # float32[2, outputs, rows]


def require_supplied_gradients(*_: Any) -> NoReturn:
    """The custom objective of a run whose gradients are arguments of `add_round`."""
    raise AssertionError("The gradients of this run come from the row state.")


@dataclass(frozen=True)
class StepwiseSpec(TrainingSpec):
    """The spec of one model without folds. With a custom objective, the row state holds its gradients."""

    @property
    def is_scored(self) -> bool:
        return True

    @cached_property
    def row_fields(self) -> Fields:
        fields = dict(super().row_fields)
        if self.objective_config.custom is not None:
            fields[_SUPPLIED_GRADIENTS] = np.float32, (2, self.objective.n_outputs, ROWS)
        return fields


class _SuppliedGradientUpdater(GradientUpdater):
    def compute_gradients(
        self, worker: int, page_state: PageState, model_index: int, *, in_state: bool
    ) -> tuple[Array, Array]:
        """Return a copy, since sampling modifies the result and the pass may be repeated."""
        supplied = page_state[_SUPPLIED_GRADIENTS]
        gradients = page_state[FLOAT_GRADIENTS] if in_state else np.empty_like(supplied)
        gradients[:] = supplied
        return gradients[0], gradients[1]


class StepwiseRun:
    """Arrays have a row for each row of a data set, in order, and a column for each of several outputs."""

    def __init__(self, spec: StepwiseSpec, booster: Booster) -> None:
        self.model = booster.initial_models[0]
        self._spec = spec
        self._booster = booster
        self._validation_sets = {item.name: item for item in booster.validation_sets}
        if spec.objective_config.custom is not None:
            rows = booster.rows
            shape = GradientShape(rows.n_rows, 0, 1, rows.n_outputs, 1)  # It needs no buffers.
            rows.updater = _SuppliedGradientUpdater(rows.model_specs, shape)

    @property
    def remaining_round_count(self) -> int:
        """The rounds that the memory plan still covers."""
        return self._spec.final_round_count - self.model.n_rounds

    def set_eta(self, eta: float) -> None:
        """Set the eta of the following rounds."""
        grower = self._booster.grower
        self._booster.grower = replace(grower, params=replace(grower.params, eta=eta, eta_schedule=()))

    def add_round(self, gradients: Sequence[Any] | None = None) -> None:
        """Add a round to `model`. `gradients` is (grad, hess), if and only if the objective is custom."""
        if gradients is not None:
            self._store_gradients(gradients)
        trees_by_model = self._booster.grow_round(self.model.n_rounds)
        self._booster.update_scored_margins(trees_by_model)
        self._booster.finish_round()
        self.model = replace(self.model, trees=self.model.trees + trees_by_model[0])

    def compute_scores(self, set_name: str) -> dict[str, float]:
        """Return each metric on the data set `set_name`."""
        if set_name in self._validation_sets:
            scan = self._validation_sets[set_name].create_scan()
        else:
            self._get_row_state(set_name)
            scan = create_scan(self._booster.rows, 0, None)
        spec = self._spec
        return evaluate_metrics(spec.metrics, scan, spec.objective.transform, spec.scratch)

    def read_margins(self, set_name: str) -> Array:
        """Return a copy of the margins of the data set `set_name`."""
        state = self._get_row_state(set_name)
        margins = np.empty((state.page_row_offsets[-1], self.model.n_outputs), np.float32)
        for page_index, rows in _iter_page_rows(state):
            margins[rows] = state.read_field(page_index, "margin").T
        return margins[:, 0] if self.model.n_outputs == 1 else margins

    def replace_base_margins(self, set_name: str, offsets: Array) -> None:
        """Replace the base score by `offsets`, float32[rows, outputs], in the margins of `set_name`."""
        state = self._get_row_state(set_name)
        base_margins = self._spec.objective.compute_base_margin(self.model.base_score)
        for page_index, rows in _iter_page_rows(state):
            page_state = state.load_page_state(0, page_index, ["margin"])
            page_state["margin"][:] = page_state["margin"] - base_margins[:, None] + offsets[rows].T
            state.store_page_state(page_index, page_state, ["margin"])

    def _get_row_state(self, set_name: str) -> PagedState:
        """Return the row state of `set_name`, after adding any pending trees to its margins."""
        if set_name in self._validation_sets:
            return self._validation_sets[set_name].state
        rows = self._booster.rows
        if rows.updater.pending_leaf_values:
            self._booster.grower.finder.flush_pending_partitions()
            rows.update_margins()
        return rows.state

    def _store_gradients(self, gradients: Sequence[Any]) -> None:
        state = self._booster.rows.state
        row_count, output_count = int(state.page_row_offsets[-1]), self.model.n_outputs
        shape = (row_count, output_count) if output_count > 1 else (row_count,)
        if not isinstance(gradients, tuple | list) or len(gradients) != 2:
            raise InputError(f"The objective must return (grad, hess), not {type(gradients).__name__}.")
        grad, hess = map(np.asarray, gradients)
        for values in (grad, hess):
            if values.shape not in ((row_count, output_count), (row_count * output_count,)):
                raise InputError(f"The objective must return arrays of shape {shape}, not {values.shape}.")
        grad, hess = grad.reshape(shape), hess.reshape(shape)
        for page_index, rows in _iter_page_rows(state):
            page_state = state.load_page_state(0, page_index, ["margin", "label"])
            # This validates and converts the values, as for an objective that is called for each page.
            objective = CustomObjective(lambda *_, rows=rows: (grad[rows], hess[rows]), self._spec.objective)
            batch = MarginBatch(page_state["margin"], page_state["label"])
            objective.compute_gradients(batch, *page_state[_SUPPLIED_GRADIENTS])
            state.store_page_state(page_index, page_state, [_SUPPLIED_GRADIENTS])


def _iter_page_rows(state: PagedState) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(start, stop) for start, stop in pairwise(state.page_row_offsets.tolist()))


@contextmanager
def start_stepwise_run(spec: StepwiseSpec, context: ExecutionContext) -> Iterator[StepwiseRun]:
    """Build the pages, plan the memory and compute the initial margins. No checkpoint is kept."""
    model = spec.initial_model
    initial_models = [] if model is None else [replace(model, history={}, initial_scores={})]
    with (
        build_training_data(spec, reserve_memory(spec, context, 0)) as data,
        init_booster(data, plan_memory(data), initial_models) as booster,
    ):
        yield StepwiseRun(spec, booster)
