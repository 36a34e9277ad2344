"""Row sampling. A row outside the round's sample gets a gradient and a hessian of zero."""

from functools import cache

import numpy as np

from ooc_boost.gradients.shape import GradientShape
from ooc_boost.kernels.intrinsics import float32_to_bits
from ooc_boost.kernels.jit import Array, int64, kernel, uint32, uint64
from ooc_boost.kernels.random import derive_key, draw
from ooc_boost.params import TrainParams
from ooc_boost.runtime.communicator import Communicator

# A row's norm is sqrt(g^2 + _HESSIAN_WEIGHT * h^2), with the squares summed over the outputs.
_HESSIAN_WEIGHT = np.float32(0.1)
_BUCKET_SHIFT = 19  # The histogram of squared norms has 16 buckets for each power of two.
N_BUCKETS = 1 << 31 - _BUCKET_SHIFT
HISTOGRAM_ROW_STRIDE = 7


@kernel
def _sample_uniformly(grad: Array, hess: Array, fraction: float, key: np.uint64, first_row: int) -> None:
    """Zero each row of float32[rows] `grad` and `hess` with probability 1 - `fraction`."""
    limit = uint32(fraction * 2.0**32)
    for row in range(uint64(len(grad))):
        if draw(key, uint64(first_row) + row) >= limit:
            grad[row] = hess[row] = 0


@kernel
def compute_squared_norms(grad: Array, hess: Array, out: Array) -> None:
    """Fill float32[rows] `out` from `grad` and `hess`, which are float32[outputs, rows]."""
    out[:] = 0
    for output in range(len(grad)):
        g, h = grad[output], hess[output]
        for row in range(uint64(len(out))):
            out[row] += g[row] * g[row] + _HESSIAN_WEIGHT * h[row] * h[row]


@kernel
def count_norms(squared_norms: Array, start: int, stride: int, counts: Array) -> None:
    """Add `squared_norms[start::stride]` to the histogram `counts`, int64[N_BUCKETS]."""
    for row in range(start, len(squared_norms), stride):
        counts[(float32_to_bits(squared_norms[row]) >> _BUCKET_SHIFT) % N_BUCKETS] += 1


@kernel
def _sample_by_gradient(
    grad: Array, hess: Array, threshold: float, key: np.uint64, first_row: int, factors: Array, counts: Array
) -> None:
    """Keep each row with probability min(1, norm / threshold), and divide its gradients by that probability.

    Updates `grad` and `hess`, float32[outputs, rows], with one draw for all outputs. Adds to `counts`, the
    histogram of norms from which the next threshold is computed. `factors` is float32[rows] scratch.
    """
    n_rows = uint64(grad.shape[1])
    squared_norms = factors[: grad.shape[1]]
    compute_squared_norms(grad, hess, squared_norms)
    count_norms(squared_norms, -first_row % HISTOGRAM_ROW_STRIDE, int64(HISTOGRAM_ROW_STRIDE), counts)
    for row in range(n_rows):
        inverse = max(np.float32(threshold) / np.sqrt(factors[row]), np.float32(1))
        random_bits = np.int32(draw(key, uint64(first_row) + row) >> uint32(8))
        uniform = np.float32(random_bits + 1) * np.float32(2.0**-24)
        factors[row] = inverse if uniform * inverse <= 1 else 0
    for output in range(len(grad)):
        g, h = grad[output], hess[output]
        for row in range(n_rows):
            g[row], h[row] = g[row] * factors[row], h[row] * factors[row]


@cache
def _compute_bucket_norms() -> Array:
    midpoint_bits = (np.arange(N_BUCKETS, dtype=np.uint32) * 2 + 1) << _BUCKET_SHIFT - 1
    return np.asarray(np.sqrt(np.minimum(midpoint_bits, 0x7F7F_FFFF).view(np.float32), dtype=float))


def _estimate_sampled_fraction(counts: Array, threshold: float) -> float:
    """Return the expected fraction of the rows with a nonzero norm that `threshold` samples."""
    probabilities = np.minimum(1, _compute_bucket_norms()[1:] / threshold)
    return float(np.cumsum(counts[1:] * probabilities)[-1] / max(counts[1:].sum(), 1))


def compute_threshold(counts: Array, fraction: float) -> float:
    """Return the threshold that samples `fraction` of the counted rows with a nonzero norm."""
    norms = _compute_bucket_norms()[1:]
    counts = counts[1:]
    target_count = fraction * counts.sum()
    if target_count == 0:
        return float(norms[0])
    # With the threshold just above a bucket, the rows of higher buckets have probability 1, and each of the
    # others has norm / threshold.
    counts_above = counts.sum() - np.cumsum(counts)
    cumulative_norms = np.cumsum(counts * norms)
    bucket = np.flatnonzero(counts_above + cumulative_norms / norms >= target_count)[-1]
    return float(np.float32(cumulative_norms[bucket] / max(target_count - counts_above[bucket], 1e-9)))


class RowSampler:
    """Samples rows between `start_pass` and `finish_pass`. This base class keeps every row."""

    n_calibration_passes = 0  # needed before the first round, in addition to that of the quantizer

    def __init__(self, params: TrainParams, shape: GradientShape) -> None:
        self._fraction = params.subsample
        self._seed = params.seed
        self._n_outputs = shape.n_outputs
        self._keys = self._create_keys(0)
        self.next_thresholds = [1.0] * shape.n_models  # in every checkpoint, whatever the sampling method

    def _create_keys(self, round_index: int) -> list[np.uint64]:
        return [derive_key(self._seed, "rows", round_index, output) for output in range(self._n_outputs)]

    def start_pass(self, round_index: int) -> None:
        self._keys = self._create_keys(round_index)

    def sample_rows(self, worker: int, model_index: int, first_row: int, grad: Array, hess: Array) -> None:
        """Update one model's `grad` and `hess` of a page, float32[outputs, rows], in place."""

    def finish_pass(self) -> bool:
        """Return whether every model's sample had an acceptable size."""
        return True

    def prepare_retry(self) -> None:
        """Prepare to repeat the pass without changing the samples that were acceptable."""


class UniformRowSampler(RowSampler):
    """Draws an independent sample for each output."""

    def sample_rows(self, worker: int, model_index: int, first_row: int, grad: Array, hess: Array) -> None:
        for output, key in enumerate(self._keys):
            _sample_uniformly(grad[output], hess[output], self._fraction, key, first_row)


class GradientBasedRowSampler(RowSampler):
    """Samples in proportion to the gradient norm, with each model's threshold from the previous pass."""

    n_calibration_passes = 1

    def __init__(self, params: TrainParams, shape: GradientShape, communicator: Communicator) -> None:
        super().__init__(params, shape)
        self._communicator = communicator
        self._thresholds = self.next_thresholds
        self._is_valid = [False] * shape.n_models
        self._factors = np.empty((shape.n_workers, shape.max_page_rows), np.float32)
        self._counts = np.zeros((shape.n_workers, shape.n_models, N_BUCKETS), np.int64)

    def start_pass(self, round_index: int) -> None:
        super().start_pass(round_index)
        self._thresholds = self.next_thresholds
        self._counts[:] = 0

    def sample_rows(self, worker: int, model_index: int, first_row: int, grad: Array, hess: Array) -> None:
        threshold = self._thresholds[model_index]
        counts = self._counts[worker, model_index]
        _sample_by_gradient(grad, hess, threshold, self._keys[0], first_row, self._factors[worker], counts)

    def finish_pass(self) -> bool:
        totals = self._counts.sum(axis=0)
        self._communicator.allreduce_sum(totals)
        fraction = self._fraction
        self.next_thresholds = [compute_threshold(counts, fraction) for counts in totals]
        self._is_valid = [
            current == updated or fraction / 2 <= _estimate_sampled_fraction(counts, current) <= fraction * 2
            for counts, current, updated in zip(totals, self._thresholds, self.next_thresholds, strict=True)
        ]
        return all(self._is_valid)

    def prepare_retry(self) -> None:
        for model_index, is_valid in enumerate(self._is_valid):
            if is_valid:
                self.next_thresholds[model_index] = self._thresholds[model_index]


def create_row_sampler(params: TrainParams, shape: GradientShape, communicator: Communicator) -> RowSampler:
    """Return the sampler for `params.subsample` and `params.sampling_method`."""
    if params.subsample >= 1:
        return RowSampler(params, shape)
    if params.sampling_method == "gradient_based":
        return GradientBasedRowSampler(params, shape, communicator)
    return UniformRowSampler(params, shape)
