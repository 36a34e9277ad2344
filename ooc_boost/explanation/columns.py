"""The columns of SHAP values in a prediction file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.data.batch import Batch
from ooc_boost.explanation.explainer import Contributions, Explainer
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.scoring.columns import BYTES_PER_NUMBER, COPIES_OF_TEXT, get_output_suffixes
from ooc_boost.scoring.scorer import get_predicted_classes
from ooc_boost.sources.arrow import compute, from_numpy, from_texts

_BYTES_PER_SPARSE_ENTRY = 256  # its id and value as numbers, and three times as text


@dataclass(frozen=True)
class ContributionOptions:
    has_all: bool  # whether to write the contributions of all features
    is_dense: bool  # whether a wide model also gets a column for each feature
    top_count: int  # how many of each row's largest contributions to name


class ContributionColumns:
    """The `ExtraColumns` for `options`. With `nested`, sparse contributions are a map instead of text."""

    def __init__(self, explainer: Explainer, options: ContributionOptions, *, nested: bool) -> None:
        self._explainer, self._options, self._nested = explainer, options, nested
        self.workload = explainer.workload
        self._is_sparse = explainer.is_wide and not options.is_dense
        self._is_multiclass = explainer.scorer.objective.task == "multiclass"
        get_name = explainer.ensemble.schema.get_feature_name
        used_names = list(map(get_name, explainer.feature_ids.tolist()))
        self._used_names = from_texts(used_names).cast(pa.string())
        suffixes = get_output_suffixes(explainer.scorer)
        # A row has no more contributions than the model has features.
        self._top_count = min(options.top_count, max(1, explainer.ensemble.n_features))

        self.names = [
            f"top_{field}_{rank}{suffix}"
            for suffix in ([""] if self._is_multiclass else suffixes)
            for rank in range(1, self._top_count + 1)
            for field in ("feature", "contrib")
        ]
        name_bytes = COPIES_OF_TEXT * max(
            (len(name.encode(errors="replace")) for name in used_names), default=0
        )
        self.bytes_per_row = explainer.bytes_per_row + len(self.names) * (BYTES_PER_NUMBER + name_bytes // 2)
        if options.has_all and self._is_sparse:
            prefixes = "contribs", "contrib_absent", "contrib_bias"
            self.names += [prefix + suffix for suffix in suffixes for prefix in prefixes]
            self.bytes_per_row += len(suffixes) * _BYTES_PER_SPARSE_ENTRY * (len(used_names) + 1)
        elif options.has_all:
            names = _name_dense_columns(list(map(get_name, explainer.reported_ids.tolist())), suffixes)
            self.names += names
            self.bytes_per_row += BYTES_PER_NUMBER * len(names)

    def compute_arrays(self, batch: Batch) -> list[Any]:
        contributions = self._explainer.compute_contributions(batch)
        arrays: list[Any] = []
        if self._top_count:
            by_output = contributions.values.swapaxes(0, 1)
            if self._is_multiclass:
                classes = get_predicted_classes(self._explainer.scorer.predict_responses(batch))
                by_output = contributions.values[np.arange(batch.n_rows), classes][None]
            for values in by_output:
                arrays += self._iter_top_arrays(values)
        if self._options.has_all:
            iter_arrays = self._iter_sparse_arrays if self._is_sparse else self._iter_dense_arrays
            for output in range(contributions.bias.shape[1]):
                arrays += [*iter_arrays(contributions, output), from_numpy(contributions.bias[:, output])]
        return arrays

    def _iter_top_arrays(self, values: Array) -> Iterator[Any]:
        indices = np.full((len(values), self._top_count), -1, np.int64)
        top_values = np.zeros(indices.shape, np.float32)
        _select_largest(np.ascontiguousarray(values), indices, top_values)
        for rank_indices, rank_values in zip(indices.T, top_values.T, strict=True):
            is_valid = rank_indices >= 0
            yield compute("take", self._used_names, from_numpy(rank_indices, is_valid))
            yield from_numpy(rank_values, is_valid)

    def _iter_dense_arrays(self, contributions: Contributions, output: int) -> Iterator[Any]:
        values = self._explainer.expand_features(contributions.values[:, output])
        return map(from_numpy, np.ascontiguousarray(values.T))

    def _iter_sparse_arrays(self, contributions: Contributions, output: int) -> Iterator[Any]:
        """Yield the contributions of the features that each row has, and the sum of all others."""
        values = contributions.values[:, output]
        is_absent = np.isnan(contributions.feature_values)
        rows, columns = np.nonzero(~is_absent & (values != 0))
        row_starts = from_numpy(rows.searchsorted(np.arange(len(values) + 1)).astype(np.int32))
        ids, entries = from_numpy(self._explainer.feature_ids[columns]), from_numpy(values[rows, columns])
        if self._nested:
            yield pa.MapArray.from_arrays(row_starts, ids, entries)
        else:
            colon, space = from_texts([":", " "]).cast(pa.string())
            pairs = compute(
                "binary_join_element_wise", ids.cast(pa.string()), entries.cast(pa.string()), colon
            )
            yield compute("binary_join", pa.ListArray.from_arrays(row_starts, pairs), space)
        yield from_numpy((values * is_absent).sum(axis=1, dtype=np.float64).astype(np.float32))


def _name_dense_columns(feature_names: list[str], suffixes: list[str]) -> list[str]:
    """Return each output's names. A name that is taken, such as `contrib_bias`, gets underscores."""
    taken = {f"contrib_bias{suffix}" for suffix in suffixes}
    names = []
    for suffix in suffixes:
        for feature_name in feature_names:
            name = f"contrib_{feature_name}{suffix}"
            while name in taken:
                name += "_"
            taken.add(name)
            names.append(name)
        names.append(f"contrib_bias{suffix}")
    return names


@kernel
def _select_largest(values: Array, indices: Array, top_values: Array) -> None:
    """Insert each row's nonzero `values` into the zeroed `top_values` by descending magnitude.

    `indices` receives their columns. The lower column wins a tie.
    """
    last_rank = indices.shape[1] - 1
    for row in range(len(values)):
        for column in range(values.shape[1]):
            value = values[row, column]
            if abs(value) > abs(top_values[row, last_rank]):
                rank = last_rank
                while rank and abs(value) > abs(top_values[row, rank - 1]):
                    indices[row, rank], top_values[row, rank] = (
                        indices[row, rank - 1],
                        top_values[row, rank - 1],
                    )
                    rank -= 1
                indices[row, rank], top_values[row, rank] = column, value
