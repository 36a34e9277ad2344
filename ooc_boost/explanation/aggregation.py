"""Reducing the SHAP values of a stream of rows to means and a sample, which do not depend on its batches."""

import math

import numpy as np

from ooc_boost.data.batch import Batch
from ooc_boost.errors import InputError
from ooc_boost.explanation.explainer import Contributions, Explainer
from ooc_boost.explanation.scan import BatchScan
from ooc_boost.explanation.summary import ContributionSummary
from ooc_boost.kernels.jit import Array
from ooc_boost.kernels.random import derive_key, draw_sort_keys
from ooc_boost.scoring.scorer import NO_ROWS

_DEFAULT_SAMPLE_ROWS = 2000
_DEFAULT_SAMPLE_BYTES = 16 << 20
_MAGNITUDE_BITS = 38  # of a quantized SHAP value, so that the sum over a slice fits in int64
_NO_KEY = 2**64 - 1


def choose_sample_rows(explainer: Explainer) -> int:
    """Return the default sample size, which is smaller for models that use many features."""
    return max(1, min(_DEFAULT_SAMPLE_ROWS, _DEFAULT_SAMPLE_BYTES // explainer.bytes_per_row))


def estimate_summary_bytes(explainer: Explainer, sample_rows: int) -> tuple[int, int]:
    """Return the working memory for each row in flight, and the memory of the sample and the sums."""
    value_count = explainer.ensemble.n_outputs * len(explainer.feature_ids)
    row_bytes = explainer.bytes_per_row + 16 * value_count
    return row_bytes, 2 * sample_rows * (explainer.bytes_per_row + 32) + 40 * value_count


class _MagnitudeSums:
    """Sums of absolute SHAP values, as integers in two int64 words."""

    def __init__(self, explainer: Explainer) -> None:
        self._exponent = _MAGNITUDE_BITS - math.frexp(explainer.max_magnitude)[1]
        shape = explainer.ensemble.n_outputs, len(explainer.feature_ids)
        self._high, self._low = np.zeros((2, *shape), np.int64)

    def sum_rows(self, values: Array) -> Array:
        """Return the argument of `add` for `values`. Thread-safe."""
        magnitudes = np.abs(values, dtype=np.float64)
        magnitudes *= 2.0**self._exponent
        return np.asarray(np.rint(magnitudes, out=magnitudes).astype(np.int64).sum(axis=0))

    def add(self, sums: Array) -> None:
        self._low += sums
        self._high += self._low >> 32
        self._low &= 2**32 - 1

    def compute_means(self, row_count: int) -> Array:
        return np.asarray((self._high * 2.0**32 + self._low) * 2.0**-self._exponent / row_count)


class _RowSample:
    """A uniform sample: the `size` rows whose indices have the lowest hashes."""

    def __init__(self, explainer: Explainer, size: int) -> None:
        self._random_key = derive_key(0, "explained rows")
        self._keys = np.full(size, _NO_KEY, np.uint64)
        self._row_indices = np.full(size, -1)
        self._arrays = [
            np.empty((size, *array.shape[1:]), array.dtype)
            for array in explainer.compute_contributions(NO_ROWS)
        ]

    def add(self, first_row: int, contributions: Contributions) -> None:
        size = len(self._keys)
        keys = draw_sort_keys(self._random_key, first_row + np.arange(len(contributions.bias)))
        if not len(candidates := np.flatnonzero(keys < self._keys.max(initial=0))):
            return
        is_kept = np.zeros(size + len(candidates), bool)
        is_kept[np.concatenate([self._keys, keys[candidates]]).argpartition(size - 1)[:size]] = True
        slots, rows = np.flatnonzero(~is_kept[:size]), candidates[is_kept[size:]]
        self._keys[slots], self._row_indices[slots] = keys[rows], first_row + rows
        for sampled, array in zip(self._arrays, contributions, strict=True):
            sampled[slots] = array[rows]

    def get_rows(self) -> tuple[Array, Contributions]:
        """Return the indices of the sampled rows, ascending, and their contributions."""
        slots = self._row_indices.argsort()[np.count_nonzero(self._row_indices < 0) :]
        return self._row_indices[slots], Contributions(*(array[slots] for array in self._arrays))


def summarize_batches(
    explainer: Explainer, scan: BatchScan, sample_rows: int, *, first_row: int = 0
) -> ContributionSummary:
    """Return the summary of all rows of `scan`, whose first has the index `first_row`."""
    sums, sample = _MagnitudeSums(explainer), _RowSample(explainer, sample_rows)

    def explain_slice(batch: Batch) -> tuple[Contributions, Array]:
        contributions = explainer.compute_contributions(batch)
        return contributions, sums.sum_rows(contributions.values)

    row_count = 0
    with scan.map(explain_slice) as results:
        for contributions, slice_sums in results:
            sums.add(slice_sums)
            sample.add(first_row + row_count, contributions)
            row_count += len(contributions.bias)
    if not row_count:
        raise InputError("The data has no rows to explain.")
    return ContributionSummary(explainer, row_count, sums.compute_means(row_count), *sample.get_rows())


def collect_contributions(explainer: Explainer, scan: BatchScan) -> Contributions:
    """Return the contributions of all rows."""
    with scan.map(explainer.compute_contributions) as results:
        fields = zip(explainer.compute_contributions(NO_ROWS), *results, strict=True)
        return Contributions(*map(np.concatenate, fields))
