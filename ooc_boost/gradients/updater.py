"""The training rows between rounds: the last trees' leaves update the margins, which give new gradients."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from ooc_boost.data.batch import MarginBatch
from ooc_boost.gradients.node_ids import get_node_dtype
from ooc_boost.gradients.paged_state import PagedState
from ooc_boost.gradients.quantization import QuantizationScale
from ooc_boost.gradients.quantizer import GradientQuantizer, PrecisionPolicy
from ooc_boost.gradients.row_sampling import create_row_sampler
from ooc_boost.gradients.row_state import ROWS, Fields, PageState
from ooc_boost.gradients.shape import GradientShape
from ooc_boost.kernels.jit import Array, kernel, uint64
from ooc_boost.objectives import Objective
from ooc_boost.objectives.base import apply_weights
from ooc_boost.params import TrainParams
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.labels import LabelSummary

# These two fields overlap. int64 gradients are not stored, but quantized from the floats in every pass.
INT16_GRADIENTS = "gradient:int16"
FLOAT_GRADIENTS = "gradient:float32"
# In a reused sample, float32[models, rows]: the inverse of each row's probability, or 0 if it was not drawn.
SAMPLE_WEIGHT = "sample_weight"
# With `num_parallel_tree`: the margins at the start of the round, from which all of its trees grow.
_ROUND_MARGIN = "round_margin"


@dataclass(frozen=True)
class ModelSpec:
    """One model being trained. In cross-validation, several share their passes."""

    objective: Objective
    training_folds: Array | None = None  # bool[256]: the folds that it trains on; None if there are no folds

    def get_training_mask(self, page_state: PageState) -> Array:
        """Return bool[rows]: whether each row of a page is in one of the training folds."""
        assert self.training_folds is not None
        return np.asarray(self.training_folds.take(page_state["fold"]))


def _uses_float_gradients(params: TrainParams) -> bool:
    """Return whether the tree method reads the hessians before quantization, to weight its sketches."""
    return params.tree_method == "approx"


def can_use_int64(params: TrainParams, objective: Objective, labels: LabelSummary, n_rows: int) -> bool:
    """Return whether any round can quantize its gradients to int64."""
    return not PrecisionPolicy.from_params(params, objective, labels, n_rows).always_int16


def get_training_fields(
    params: TrainParams, model_specs: Sequence[ModelSpec], labels: LabelSummary, n_rows: int
) -> Fields:
    """Return the fields of the row state for training these models."""
    objective = model_specs[0].objective
    n_trees = len(model_specs) * objective.n_outputs
    fields: dict[str, tuple[type, tuple[int, ...]]] = {
        "margin": (np.float32, (n_trees, ROWS)),
        "label": (np.float32, (ROWS,)),
    }
    if params.num_parallel_tree > 1:
        fields[_ROUND_MARGIN] = fields["margin"]
    if labels.weighted:
        fields["weight"] = np.float32, (ROWS,)
    if labels.grouped:
        fields["is_group_start"] = np.bool_, (ROWS,)
    fields["node"] = get_node_dtype(params), (n_trees, ROWS)
    fields[INT16_GRADIENTS] = np.int16, (n_trees, ROWS, 2)
    if can_use_int64(params, objective, labels, n_rows) or _uses_float_gradients(params):
        fields[FLOAT_GRADIENTS] = np.float32, (2, n_trees, ROWS)
    if model_specs[0].training_folds is not None:
        fields["fold"] = np.uint8, (ROWS,)
    return fields


def get_resampled_fields(training_fields: Fields) -> Fields:
    """Return the fields that all rows need if trees grow on a reused sample, which has `training_fields`."""
    growth_fields = ("node", INT16_GRADIENTS, FLOAT_GRADIENTS)
    return {name: field for name, field in training_fields.items() if name not in growth_fields}


def to_margin_batch(state: PageState, margins: slice) -> MarginBatch:
    """Return a page's targets, with the rows `margins` of its margin field."""
    is_group_start = state.get("is_group_start")
    group_starts = None
    if is_group_start is not None:
        group_starts = np.append(np.flatnonzero(is_group_start), len(is_group_start))
    return MarginBatch(state["margin"][margins], state["label"], state.get("weight"), group_starts)


def get_row_weights(state: PageState, model_index: int) -> Array | None:
    """Return the weights of a page's rows in one model, including those of a reused sample."""
    if SAMPLE_WEIGHT not in state:
        return state.get("weight")
    return np.asarray(state[SAMPLE_WEIGHT][model_index] * state.get("weight", np.float32(1)))


@kernel
def _add_leaf_values(margin: Array, nodes: Array, leaf_values: Array) -> None:
    """Add each row's leaf value to `margin`, and reset its entry of `nodes` to the root."""
    for row in range(uint64(len(nodes))):
        margin[row] += leaf_values[nodes[row]]
        nodes[row] = 0


class GradientUpdater:
    """Adds the last trees to a page's margins, and computes the objective's float gradients from them."""

    def __init__(self, models: Sequence[ModelSpec], shape: GradientShape) -> None:
        self._models = models
        self._n_outputs = shape.n_outputs
        self._buffers = np.empty((shape.n_workers, 2 * shape.n_outputs * shape.max_page_rows), np.float32)
        # float32[n_trees], fitted on top of offsets. The next trees start from them and add them to leaves.
        self.intercepts: Array | None = None
        # For each tree of the last round, its float32 values by node, until the margins include them.
        self.pending_leaf_values: Sequence[Array] = ()
        self.is_round_start = True  # False for the later trees of a forest

    def add_leaf_values(self, page_state: PageState) -> None:
        """Add `pending_leaf_values` to the margins. The rows must be at their leaves, and go to the roots."""
        for tree, values in enumerate(self.pending_leaf_values):
            _add_leaf_values(page_state["margin"][tree], page_state["node"][tree], values)

    def save_round_margins(self, page_state: PageState) -> None:
        """Keep the margins for the later trees of a forest, if the next trees are its first."""
        if self.is_round_start and _ROUND_MARGIN in page_state:
            page_state[_ROUND_MARGIN][:] = self.get_margin_batch(page_state, slice(None)).margin

    def get_margin_batch(self, page_state: PageState, trees: slice) -> MarginBatch:
        """Return a page's rows at the margins that these `trees` of the round start from."""
        batch = to_margin_batch(page_state, trees)
        if not self.is_round_start:
            return replace(batch, margin=page_state[_ROUND_MARGIN][trees])
        if self.intercepts is None:
            return batch
        return replace(batch, margin=batch.margin + self.intercepts[trees, None])

    def compute_gradients(
        self, worker: int, page_state: PageState, model_index: int, *, in_state: bool
    ) -> tuple[Array, Array]:
        """Return one model's gradients and hessians, float32[outputs, rows]; zero outside its folds.

        They are written to the page's float field if `in_state`, and otherwise to the worker's buffer.
        """
        model = self._models[model_index]
        n_outputs = self._n_outputs
        trees = slice(model_index * n_outputs, (model_index + 1) * n_outputs)
        if in_state:
            grad, hess = page_state[FLOAT_GRADIENTS][:, trees]
        else:
            n_rows = len(page_state["label"])
            grad, hess = self._buffers[worker, : 2 * n_outputs * n_rows].reshape(2, n_outputs, n_rows)
        model.objective.compute_gradients(self.get_margin_batch(page_state, trees), grad, hess)
        if SAMPLE_WEIGHT in page_state:
            apply_weights(page_state[SAMPLE_WEIGHT][model_index], grad, hess)
        elif "fold" in page_state:
            apply_weights(model.get_training_mask(page_state), grad, hess)
        return grad, hess


class TrainingRows:
    """Runs the row state, the gradient updater, the row sampler and the quantizer through each round.

    Tree t of a round belongs to model t // n_outputs.
    """

    def __init__(
        self,
        state: PagedState,
        model_specs: Sequence[ModelSpec],
        params: TrainParams,
        labels: LabelSummary,
        n_rows: int,
        workers: ThreadPool,
        communicator: Communicator,
        first_row: int = 0,
    ) -> None:
        """`n_rows` counts the rows of all ranks. `first_row` makes the row offsets of `state` global."""
        objective = model_specs[0].objective
        max_page_rows = int(np.diff(state.page_row_offsets).max(initial=0))
        shape = GradientShape(n_rows, max_page_rows, len(model_specs), objective.n_outputs, workers.n_threads)
        policy = PrecisionPolicy.from_params(params, objective, labels, n_rows)
        self.state = state
        self.updater = GradientUpdater(model_specs, shape)
        self.quantizer = GradientQuantizer(shape, policy, params.seed, communicator)
        self._sampler = create_row_sampler(params, shape, communicator)
        self.model_specs = model_specs
        self.workers = workers
        self.communicator = communicator
        self.n_rows = n_rows
        self.n_outputs = shape.n_outputs
        self.n_trees = shape.n_trees
        self.has_excluded_rows = params.subsample < 1 or "fold" in state.fields  # with zero gradients
        # Those that it writes, besides the gradients.
        self.updated_fields = [name for name in ("margin", "node", _ROUND_MARGIN) if name in state.fields]
        self.is_weighted = "weight" in state.fields or SAMPLE_WEIGHT in state.fields
        # The fields that `update_gradients` reads.
        self.input_fields = [name for name in state.fields if name not in (INT16_GRADIENTS, FLOAT_GRADIENTS)]
        self._always_stores_floats = _uses_float_gradients(params)
        self.first_rows = (state.page_row_offsets + first_row).tolist()  # among the rows of all ranks
        self._first_row = first_row
        self._labels = labels

    def create_sample_rows(self, sample: PagedState, params: TrainParams) -> TrainingRows:
        """Return the rows of a weighted `sample` of these. It takes over the intercepts."""
        rows = TrainingRows(
            sample,
            self.model_specs,
            params,
            self._labels,
            self.n_rows,
            self.workers,
            self.communicator,
            self._first_row,
        )
        rows.intercepts, self.intercepts = self.intercepts, None
        return rows

    @staticmethod
    def estimate_thread_memory(objective: Objective, page_rows: int) -> int:
        """Return the bytes of one worker's buffers for pages of up to `page_rows`."""
        return page_rows * (8 * objective.n_outputs + 24 + objective.work_bytes_per_row)

    @property
    def round_state(self) -> Any:
        """All that the next round needs from this one besides the trees, as JSON values."""
        scales = list(map(astuple, self.quantizer.next_scales))
        return {"scales": scales, "thresholds": self._sampler.next_thresholds}

    @round_state.setter
    def round_state(self, saved: Any) -> None:
        self.quantizer.next_scales = [QuantizationScale(*scale) for scale in saved["scales"]]
        self._sampler.next_thresholds = saved["thresholds"]

    @property
    def intercepts(self) -> Array | None:
        """float32[n_trees] that the next trees add to their leaves, or None."""
        return self.updater.intercepts

    @intercepts.setter
    def intercepts(self, intercepts: Array | None) -> None:
        self.updater.intercepts = intercepts

    @property
    def gradient_field(self) -> str:
        """The field that holds the current round's gradients."""
        return FLOAT_GRADIENTS if self.quantizer.use_int64 or self._always_stores_floats else INT16_GRADIENTS

    @property
    def quantized_field(self) -> str | None:
        """The field that holds the gradients as integers, or None if each pass must quantize them."""
        return INT16_GRADIENTS if self.gradient_field == INT16_GRADIENTS else None

    def for_each_page(
        self,
        callback: Callable[[int, int, PageState], None],
        reads: Sequence[str],
        writes: Sequence[str] = (),
    ) -> None:
        """Call `callback(worker, page_index, page_state)` on every page, reading only the row state."""

        def visit_page(worker: int, page_index: int) -> None:
            page_state = self.state.load_page_state(worker, page_index, reads)
            callback(worker, page_index, page_state)
            self.state.store_page_state(page_index, page_state, writes)

        self.workers.parallel_for(visit_page, self.state.n_pages)

    def update_margins(self) -> None:
        """Add the last trees to the margins now. The split finder must have no pending partitions."""
        fields = ["margin", "node"]
        self.for_each_page(lambda _, __, page_state: self.updater.add_leaf_values(page_state), fields, fields)
        self.updater.pending_leaf_values = ()

    def start_round(self, round_index: int, run_pass: Callable[[], None] | None = None) -> None:
        """Compute the round's gradients, repeating the pass until the scales and sample sizes are valid.

        `run_pass` must call `update_gradients` on every page. The default reads only the row state.
        """
        if not self.quantizer.next_scales:
            for _ in range(1 + self._sampler.n_calibration_passes):
                self._try_pass(round_index, self._update_all_gradients)
        while not self._try_pass(round_index, run_pass or self._update_all_gradients):
            # What was valid stays unchanged, so that no model's trees depend on another model.
            self.quantizer.prepare_retry()
            self._sampler.prepare_retry()

    def _try_pass(self, round_index: int, run_pass: Callable[[], None]) -> bool:
        self.quantizer.start_pass(round_index)
        self._sampler.start_pass(round_index)
        run_pass()
        self.updater.pending_leaf_values = ()
        are_scales_valid = self.quantizer.finish_pass(round_index)
        are_samples_valid = self._sampler.finish_pass()
        return are_scales_valid and are_samples_valid

    def _update_all_gradients(self) -> None:
        self.for_each_page(
            self.update_gradients, self.input_fields, [*self.updated_fields, self.gradient_field]
        )

    def update_gradients(self, worker: int, page_index: int, page_state: PageState) -> None:
        """Update a page's margins and gradients. Its rows must be at their leaves, and go to the roots."""
        self.updater.add_leaf_values(page_state)
        self.updater.save_round_margins(page_state)
        first_row = self.first_rows[page_index]
        stores_floats = self.gradient_field == FLOAT_GRADIENTS
        for model_index in range(len(self.model_specs)):
            grad, hess = self.updater.compute_gradients(
                worker, page_state, model_index, in_state=stores_floats
            )
            self._sampler.sample_rows(worker, model_index, first_row, grad, hess)
            for output in range(self.n_outputs):
                tree = model_index * self.n_outputs + output
                out = None if stores_floats else page_state[INT16_GRADIENTS][tree]
                self.quantizer.quantize(worker, tree, first_row, grad[output], hess[output], out)

    def get_quantized_gradients(
        self, worker: int, page_index: int, page_state: PageState, tree: int
    ) -> Array:
        """Return a tree's integer gradients on a page, [rows, 2], valid until the worker's next call."""
        if field := self.quantized_field:
            return np.asarray(page_state[field][tree])
        grad, hess = page_state[FLOAT_GRADIENTS][:, tree]
        return self.quantizer.quantize_to_buffer(worker, tree, self.first_rows[page_index], grad, hess)
