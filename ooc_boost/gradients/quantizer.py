"""The quantization scale of each tree, predicted from the previous pass and validated after the current."""

from dataclasses import dataclass

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.gradients.quantization import (
    MAX_H,
    N_COUNTERS,
    N_UNDERFLOWS,
    SUM_G,
    GradientStats,
    QuantizationParams,
    QuantizationScale,
    quantize_gradients,
)
from ooc_boost.gradients.shape import GradientShape
from ooc_boost.kernels.jit import Array
from ooc_boost.kernels.random import derive_key
from ooc_boost.objectives import Objective
from ooc_boost.params import TrainParams
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.store.labels import LabelSummary

MIN_INT16_ROWS = 1 << 16  # With fewer rows, int16 gradients save no time.
_NO_COUNTERS = np.empty(0, np.int64)


class DivergenceError(InputError):
    """The gradients are not finite. Every rank raises it in the same pass."""


@dataclass(frozen=True)
class PrecisionPolicy:
    """Whether the integer type is fixed. If neither field is true, the measured underflow decides."""

    always_int64: bool
    always_int16: bool

    @classmethod
    def from_params(
        cls, params: TrainParams, objective: Objective, labels: LabelSummary, n_rows: int
    ) -> PrecisionPolicy:
        """Return the policy for `n_rows` rows on all ranks."""
        if n_rows < MIN_INT16_ROWS:
            return cls(always_int64=True, always_int16=False)
        # With bounded gradients, underflowing rows cannot influence a leaf that needs a minimum hessian.
        is_regularized = max(params.min_child_weight, params.reg_lambda) >= 0.1
        return cls(
            always_int64=False,
            always_int16=objective.has_bounded_gradients and not labels.weighted and is_regularized,
        )


class GradientQuantizer:
    """Quantizes the gradients of a round's trees, between `start_pass` and `finish_pass`."""

    def __init__(
        self, shape: GradientShape, policy: PrecisionPolicy, seed: int, communicator: Communicator
    ) -> None:
        self._shape = shape
        self._policy = policy
        self._seed = seed
        self._communicator = communicator
        self._buffers = np.empty((shape.n_workers, shape.max_page_rows, 2), np.int64)
        self._buffer_keys: dict[int, tuple[int, int]] = {}  # by worker: the tree and first row in its buffer
        self._counters = np.zeros((shape.n_workers, shape.n_trees, N_COUNTERS), np.int64)
        self._scales = [QuantizationScale(use_int64=policy.always_int64)] * shape.n_trees
        self._is_valid = [False] * shape.n_trees
        self._params = self._create_params(0)
        self.next_scales: list[QuantizationScale] = []  # empty until a pass has measured the gradients
        self.use_int64 = policy.always_int64  # whether any tree of the current pass does
        self.sums = np.zeros((shape.n_trees, 2), np.int64)  # of the last finished pass, over all ranks

    @property
    def units(self) -> list[tuple[float, float]]:
        """For each tree, the gradient and the hessian that the integer 1 represents."""
        return [params.units for params in self._params]

    def _create_params(self, round_index: int) -> list[QuantizationParams]:
        shape = self._shape
        keys = [derive_key(self._seed, "rounding", round_index, output) for output in range(shape.n_outputs)]
        return [
            QuantizationParams(
                scale.get_units(shape.n_rows),
                2.0 ** scale.count_bits(shape.n_rows) - 1,
                scale.get_underflow_limits(),
                keys[tree % shape.n_outputs],
            )
            for tree, scale in enumerate(self._scales)
        ]

    def start_pass(self, round_index: int) -> None:
        """Switch to `next_scales`, if there are any, and reset the counters."""
        self._scales = self.next_scales or self._scales
        self.use_int64 = any(scale.use_int64 for scale in self._scales)
        self._params = self._create_params(round_index)
        self._counters[:] = 0
        self._buffer_keys = {}

    def quantize(
        self, worker: int, tree: int, first_row: int, grad: Array, hess: Array, out: Array | None
    ) -> None:
        """Count one page's gradients of `tree`, and write them to int16[rows, 2] `out` unless it is None."""
        out = self._buffers[worker] if out is None else out
        self._buffer_keys.pop(worker, None)
        quantize_gradients(grad, hess, self._params[tree], first_row, out, self._counters[worker, tree])

    def quantize_to_buffer(self, worker: int, tree: int, first_row: int, grad: Array, hess: Array) -> Array:
        """Return the integers that `quantize` counted, [rows, 2], in a buffer that the worker reuses."""
        out = self._buffers[worker]
        if not self.use_int64:
            out = out.view(np.int16).reshape(-1, 2)
        if self._buffer_keys.get(worker) != (tree, first_row):  # Small data has one page, and keeps it here.
            quantize_gradients(grad, hess, self._params[tree], first_row, out, _NO_COUNTERS)
            self._buffer_keys[worker] = tree, first_row
        return np.asarray(out[: len(grad)])

    def finish_pass(self, round_index: int) -> bool:
        """Compute `sums` and `next_scales` over all ranks. Return whether every tree's scale was valid."""
        totals = self._counters.sum(axis=0)
        self._communicator.allreduce_sum(totals)
        max_bits = self._counters[:, :, : MAX_H + 1].max(axis=0)
        self._communicator.allreduce_max(max_bits)
        maxima = max_bits.astype(np.uint32).view(np.float32)
        if not np.isfinite(maxima).all():
            raise DivergenceError(
                f"The gradients of round {round_index + 1} are not finite. Lower --eta, "
                "set --max-delta-step, or scale down the labels, weights or offsets."
            )
        self.sums = totals[:, SUM_G:]
        self.next_scales = []
        for tree, scale in enumerate(self._scales):
            max_g, max_h = maxima[tree].tolist()
            stats = GradientStats(max_g, max_h, self._get_underflow_fraction(int(totals[tree, N_UNDERFLOWS])))
            self._is_valid[tree] = scale.is_valid_for(stats)
            self.next_scales.append(scale.compute_next_scale(stats))
        return all(self._is_valid)

    def _get_underflow_fraction(self, n_underflows: int) -> float:
        """Return the measured fraction, or the extreme that selects the policy's fixed type."""
        if self._policy.always_int64:
            return 1.0
        return 0.0 if self._policy.always_int16 else n_underflows / self._shape.n_rows

    def prepare_retry(self) -> None:
        """Keep the scales that were valid for the repeated pass, so that no tree depends on another."""
        self.next_scales = [
            current if is_valid else updated
            for current, updated, is_valid in zip(self._scales, self.next_scales, self._is_valid, strict=True)
        ]
