"""The columns of a prediction file."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from ooc_boost.data.batch import Batch
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.model.ensemble import format_label
from ooc_boost.scoring.scheduler import Workload
from ooc_boost.scoring.scorer import NO_ROWS, Scorer, get_predicted_classes
from ooc_boost.sources.arrow import compute, from_numpy, from_texts

# Bytes for one number: as a float, as text in Arrow's formatter, and in the output buffer.
BYTES_PER_NUMBER = 64
COPIES_OF_TEXT = 8


class ExtraColumns(Protocol):
    """Columns that follow the predictions."""

    names: list[str]
    bytes_per_row: int
    workload: Workload

    def compute_arrays(self, batch: Batch) -> list[Any]:
        """Return an Arrow array for each of `names`."""


def get_output_names(scorer: Scorer) -> list[str]:
    """Return the class or quantile of each output, or no names if the model has one output."""
    if scorer.ensemble.n_outputs == 1:
        return []
    return list(map(format_label, scorer.classes or scorer.params.quantile_levels))


def get_output_suffixes(scorer: Scorer) -> list[str]:
    """Return the suffix of each output's column names."""
    return [f"_{name}" for name in get_output_names(scorer)] or [""]


class OutputColumns:
    """With `nested`, a row's leaves form one list column, because Parquet needs memory for each column."""

    def __init__(
        self,
        scorer: Scorer,
        keep: Sequence[str],
        margin: bool,
        leaves: bool,
        nested: bool,
        extra: ExtraColumns | None = None,
    ) -> None:
        self._extra = extra
        self._scorer, self._keep = scorer, list(keep)
        self._margin, self._leaves, self._nested = margin, leaves, nested
        self._labels = None if scorer.classes is None else _to_arrow_labels(scorer.class_labels)
        class_names = [format_label(label) for label in scorer.classes or ()]
        suffixes = get_output_suffixes(scorer)
        n_trees = scorer.predictor.n_trees

        self.names = list(keep)
        if margin:
            self.names += [f"margin{suffix}" for suffix in suffixes]
        if leaves:
            self.names += ["leaves"] if nested else [f"leaf_{tree}" for tree in range(n_trees)]
        if not margin and not leaves:
            self.names += ["prediction"] if class_names else []
            self.names += [("probability" if class_names else "prediction") + suffix for suffix in suffixes]
        if not self.names:
            raise InputError("The model has no trees, so there are no leaves to write.")
        n_numbers = 1 + len(suffixes) + leaves * n_trees
        self.bytes_per_row = BYTES_PER_NUMBER * n_numbers + COPIES_OF_TEXT * max(
            map(len, class_names), default=0
        )
        if extra is not None:
            self.names += extra.names
            self.bytes_per_row += extra.bytes_per_row

    def build_batch(self, batch: Batch, kept: Any) -> Any:
        """Return a RecordBatch of the passthrough columns `kept` and the predictions for `batch`."""
        # A slice would keep its whole source batch alive, so it is copied.
        arrays = [pa.concat_arrays([kept.column(name)]) for name in self._keep]
        return pa.RecordBatch.from_arrays([*arrays, *self._compute_results(batch)], self.names)

    def build_empty_batch(self) -> Any:
        return pa.RecordBatch.from_arrays(
            [from_texts([])] * len(self._keep) + self._compute_results(NO_ROWS), self.names
        )

    def _compute_results(self, batch: Batch) -> list[Any]:
        arrays: list[Any] = []
        if self._margin:
            arrays += map(from_numpy, self._scorer.predict_margins(batch))
        if self._leaves:
            leaves = self._scorer.predict_leaves(batch)
            arrays += (
                [_to_list_array(leaves)] if self._nested else map(from_numpy, np.ascontiguousarray(leaves.T))
            )
        if not self._margin and not self._leaves:
            responses = self._scorer.predict_responses(batch)
            if self._labels is not None:
                arrays.append(compute("take", self._labels, from_numpy(get_predicted_classes(responses))))
            arrays += map(from_numpy, responses)
        return arrays if self._extra is None else arrays + self._extra.compute_arrays(batch)


def _to_arrow_labels(labels: Array) -> Any:
    if labels.dtype == object:
        return from_texts(map(format_label, labels)).cast(pa.string())
    return from_numpy(labels.view(np.uint8)).cast(pa.bool_()) if labels.dtype == bool else from_numpy(labels)


def _to_list_array(matrix: Array) -> Any:
    starts = np.arange(len(matrix) + 1, dtype=np.int32) * np.int32(matrix.shape[1])
    return pa.ListArray.from_arrays(from_numpy(starts), from_numpy(matrix.ravel()))
