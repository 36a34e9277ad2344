"""Drawing a sample that serves several rounds, as an inverse-probability weight for each row.

Each page is a stratum with a separate threshold, so a draw depends only on that page's gradients.
"""

import numpy as np

from ooc_boost.gradients.row_sampling import (
    HISTOGRAM_ROW_STRIDE,
    N_BUCKETS,
    compute_squared_norms,
    compute_threshold,
    count_norms,
)
from ooc_boost.kernels.jit import Array, kernel, uint32, uint64
from ooc_boost.kernels.random import derive_key, draw
from ooc_boost.params import TrainParams

# This part of the sample is drawn uniformly. A row's gradient can grow while the sample is reused, so the
# weights need an upper bound.
_UNIFORM_FRACTION = 0.25
_MIN_ROWS_TO_STRIDE = 1 << 14  # A smaller page counts the norm of every row.


@kernel
def _draw_weights(
    squared_norms: Array,
    threshold: float,
    min_probability: float,
    key: np.uint64,
    draw_indices: Array,
    weights: Array,
) -> None:
    """Fill `weights`. Rows with equal int64 `draw_indices` share their random number."""
    floor = np.float32(min_probability)
    for row in range(uint64(len(weights))):
        ratio = np.sqrt(squared_norms[row]) / np.float32(threshold)
        # A row with a NaN gradient is always drawn, so that the quantizer reports it.
        probability = floor + (np.float32(1) - floor) * ratio if ratio < 1 else np.float32(1)
        uniform = np.float32(np.int32(draw(key, draw_indices[row]) >> uint32(8))) * np.float32(2.0**-24)
        weights[row] = np.float32(1) / probability if uniform < probability else np.float32(0)


class WeightSampler:
    """Thread-safe. All outputs and models use one random number for a row, so that their samples overlap."""

    BYTES_PER_ROW = 32  # allocated by one call of `draw_weights`

    def __init__(self, params: TrainParams) -> None:
        self._seed = params.seed
        self._is_uniform = params.sampling_method == "uniform"
        self._min_probability = params.subsample * (1 if self._is_uniform else _UNIFORM_FRACTION)
        self._gradient_fraction = (params.subsample - self._min_probability) / (1 - self._min_probability)

    def draw_weights(
        self, round_index: int, first_row: int, grad: Array, hess: Array, is_group_start: Array | None
    ) -> Array:
        """Return float32[rows]: 1 / probability for the drawn rows of a page, and 0 for the others.

        `grad` and `hess` are float32[outputs, rows]. A query group is drawn whole, by its mean squared norm.
        """
        n_rows = grad.shape[1]
        squared_norms = np.zeros(n_rows, np.float32)
        if not self._is_uniform:
            compute_squared_norms(grad, hess, squared_norms)
        if is_group_start is None:
            draw_indices = np.arange(first_row, first_row + n_rows)
        else:
            starts = np.flatnonzero(is_group_start)
            sizes = np.diff(starts, append=n_rows)
            squared_norms = np.repeat(
                np.add.reduceat(squared_norms, starts) / sizes.astype(np.float32), sizes
            )
            draw_indices = np.repeat(first_row + starts, sizes)
        counts = np.zeros(N_BUCKETS, np.int64)
        count_norms(squared_norms, 0, HISTOGRAM_ROW_STRIDE if n_rows >= _MIN_ROWS_TO_STRIDE else 1, counts)
        threshold = compute_threshold(counts, self._gradient_fraction)
        weights = np.empty(n_rows, np.float32)
        key = derive_key(self._seed, "reused rows", round_index)
        _draw_weights(squared_norms, threshold, self._min_probability, key, draw_indices, weights)
        return weights
