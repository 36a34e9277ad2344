"""Reading data once for a model and its baseline, whose features and vocabularies may differ."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ooc_boost.data.batch import Batch, Dense, Sparse
from ooc_boost.data.schema import Column, Schema
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.params import InputOptions
from ooc_boost.scoring.scorer import Scorer
from ooc_boost.sources.missing_mask import create_missing_mask
from ooc_boost.sources.report import EventCounts
from ooc_boost.sources.values import drop_entries

_SEPARATE_HINT = "Evaluate the two models separately."


def validate_baseline(scorer: Scorer, baseline: Scorer) -> None:
    """Raise InputError unless the two models predict the same quantities."""
    if scorer.ensemble.n_outputs != baseline.ensemble.n_outputs:
        raise InputError(
            f"The model has {scorer.ensemble.n_outputs} outputs and the baseline has "
            f"{baseline.ensemble.n_outputs}, so their predictions cannot be compared. {_SEPARATE_HINT}"
        )
    if (scorer.classes or (0, 1)) != (baseline.classes or (0, 1)):
        raise InputError(f"The model and the baseline have different classes. {_SEPARATE_HINT}")
    if scorer.ensemble.n_outputs > 1 and not np.allclose(
        scorer.params.quantile_levels, baseline.params.quantile_levels
    ):
        raise InputError(f"The model and the baseline have different quantile levels. {_SEPARATE_HINT}")


def merge_schemas(schema: Schema, baseline: Scorer) -> Schema:
    """Return `schema`, followed by the other features that `baseline` uses, and with its offset."""
    other = baseline.ensemble.schema
    if (schema.columns is None) != (other.columns is None):
        raise InputError(f"Only one of the model and the baseline has named features. {_SEPARATE_HINT}")
    offsets = {(item.offset, item.has_exposure) for item in (schema, other) if item.offset is not None}
    if len(offsets) > 1:
        raise InputError(f"The model and the baseline have different offsets or exposures. {_SEPARATE_HINT}")
    options = dict(schema.input_options)
    if other.has_exposure:
        options["exposure"] = other.input_options["exposure"]
    if na_values := other.input_options.get("na_values"):
        options["na_values"] = [*options.get("na_values", ()), *na_values]
    if schema.missing_value != other.missing_value:  # Each `ModelInput` then applies its own.
        options.pop("missing", None)
    merged = replace(
        schema,
        offset=schema.offset or other.offset,
        absent_is_zero=schema.absent_is_zero and other.absent_is_zero,
        text_formats=other.text_formats | schema.text_formats,
        input_options=options,
    )
    if schema.columns is None or other.columns is None:
        return merged
    columns = {column.name: column for column in schema.columns}
    for column in map(other.columns.__getitem__, sorted(baseline.feature_ids)):
        if (kind := columns.setdefault(column.name, column).kind) != column.kind:
            raise InputError(
                f"The feature {column.name!r} is of the kind {kind} in the model and {column.kind} in the "
                f"baseline, and a column is read in one way. {_SEPARATE_HINT}"
            )
    return replace(merged, columns=tuple(columns.values()))


class ModelInput:
    """Converts batches that were read under a shared schema to those of one model. Thread-safe."""

    def __init__(self, scorer: Scorer, shared_schema: Schema, options: InputOptions) -> None:
        schema = scorer.ensemble.schema
        self.scorer = scorer
        self.events: EventCounts = Counter()  # of category matching
        self.shared_ids = scorer.feature_ids  # of the features that must be read
        self._lock = threading.Lock()
        self._ignores_offset = schema.offset is None and shared_schema.offset is not None
        is_masked = options.missing is not None or schema.missing_value == shared_schema.missing_value
        self._missing_mask = None if is_masked else create_missing_mask(schema, options)
        self._model_ids: Array | None = None  # by shared id, or -1; None if the ids are equal
        columns, shared_columns = schema.columns or (), shared_schema.columns or ()
        if shared_columns[: len(columns)] != columns:
            self._model_ids = _map_columns(shared_columns, columns, scorer.feature_ids)
            self.shared_ids = frozenset(np.flatnonzero(self._model_ids >= 0).tolist())

    def convert_batch(self, batch: Batch) -> Batch:
        """Return `batch` with the model's feature ids, missing values, category codes and label spellings."""
        if self._model_ids is not None:
            batch = replace(batch, features=_renumber_features(batch.features, self._model_ids))
        if self._ignores_offset:
            batch = replace(batch, targets=replace(batch.targets, offset=None))
        if self._missing_mask is not None:
            batch = self._missing_mask.apply(batch)
        batch, events = self.scorer.matcher.match_batch(batch)
        with self._lock:
            self.events.update(events)
        return batch


def _map_columns(shared_columns: Sequence[Column], columns: Sequence[Column], ids: frozenset[int]) -> Array:
    """Return for each of `shared_columns` its index in `columns` if that is in `ids`, and otherwise -1."""
    ids_by_name = {columns[feature_id].name: feature_id for feature_id in ids}
    return np.array([ids_by_name.get(column.name, -1) for column in shared_columns], np.int64)


def _renumber_features(features: Dense | Sparse, model_ids: Array) -> Dense | Sparse:
    """Return `features` with each id replaced by its entry in `model_ids`, and without those that have -1."""
    ids = model_ids[features.ids]
    dictionaries = {int(model_ids[shared_id]): names for shared_id, names in features.dictionaries.items()}
    dictionaries.pop(-1, None)
    if isinstance(features, Sparse):
        renumbered = replace(features, ids=ids.view(np.uint64), dictionaries=dictionaries)
        return drop_entries(renumbered, ids < 0)
    order = np.argsort(ids)[np.count_nonzero(ids < 0) :]
    return Dense(ids[order].view(np.uint64), features.values.T[order].T, dictionaries)
