"""Prediction for one row at a time, on the caller's thread, without Arrow, a thread pool or numba."""

import struct
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble, Predictor
from ooc_boost.objectives import Objective
from ooc_boost.runtime.progress import Reporter
from ooc_boost.sources.memory.records import Events, Record, RecordEncoder
from ooc_boost.sources.report import report_events

_MAX_ARRAY_ROWS = 4  # For more rows, the batch kernels are faster.


class _RowBuffers:
    """The input and the outputs for one row, with the kernels bound to them."""

    def __init__(self, predictor: Predictor, objective: Objective) -> None:
        self.values = np.empty(len(predictor.feature_ids))
        self.margin, response = np.empty((2, objective.n_outputs), np.float32)
        leaves = np.empty(predictor.n_trees, np.int32)
        self.store_values = partial(struct.Struct(f"{len(self.values)}d").pack_into, self.values, 0)
        calls = predictor.bind_row(self.values, self.margin, leaves)
        transform = objective.bind_transform(self.margin[:, None], response[:, None])
        # By output: the calls that compute it, and its buffer.
        self.outputs: dict[str, tuple[Sequence[Callable[[], object]], Array]] = {
            "margin": (calls, self.margin),
            "leaves": (calls, leaves),
            "response": ([*calls, transform], response),
        }


class RowScorer:
    """Gives the results of the batch kernels. Thread-safe: each call takes its buffers from a pool."""

    def __init__(
        self, ensemble: Ensemble, predictor: Predictor, objective: Objective, missing_value: float | None
    ) -> None:
        self._ensemble = ensemble
        self._predictor = predictor
        self._objective = objective
        self._missing_value = missing_value
        self._base_margin = objective.compute_base_margin(ensemble.base_score)
        self._free_buffers: list[_RowBuffers] = []
        schema = ensemble.schema
        self._accepts_arrays = not schema.categorical_ids and (
            schema.offset is None and schema.missing_value is None and missing_value is None
        )

    @cached_property
    def _encoder(self) -> RecordEncoder:
        ensemble, feature_ids = self._ensemble, self._predictor.feature_ids.tolist()
        return RecordEncoder(
            ensemble.schema, ensemble.n_features, ensemble.vocabularies, feature_ids, self._missing_value
        )

    def accepts_array(self, data: Array) -> bool:
        """Return whether `data` is a small matrix that needs no conversion."""
        is_small = data.ndim == 2 and 0 < len(data) <= _MAX_ARRAY_ROWS and data.dtype.kind == "f"
        return is_small and self._accepts_arrays and data.shape[1] == self._ensemble.n_features

    def predict_rows(self, data: Any, records: Sequence[Record] | None, output: str) -> Array:
        """Return the "response", "margin" or "leaves" as a matrix with a row for each row of `data`.

        `records` are the result of `find_records`, or None for an array that `accepts_array`.
        """
        try:
            buffers = self._free_buffers.pop()
        except IndexError:
            buffers = _RowBuffers(self._predictor, self._objective)
        calls, row_result = buffers.outputs[output]
        events: Events = []
        result = np.empty((len(data if records is None else records), len(row_result)), row_result.dtype)
        try:
            offsets = None if records is None else self._encoder.read_offsets(data, records)
            for row in range(len(result)):
                if records is None:
                    buffers.values[:] = data[row].take(self._predictor.feature_ids)
                else:
                    buffers.store_values(*self._encoder.encode_record(records[row], row, events))
                buffers.margin[...] = self._base_margin if offsets is None else offsets[row]
                for call in calls:
                    call()
                result[row] = row_result
        finally:
            self._free_buffers.append(buffers)
        if events:
            report_events(Counter(events), len(result), Reporter(quiet=True))
        return result
