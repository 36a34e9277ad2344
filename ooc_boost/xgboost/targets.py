"""What a DMatrix holds for its rows besides the features."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ooc_boost.api import Rows
from ooc_boost.api.queries import expand_query_weights, find_query_bounds, resolve_query_ids
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.params.groups import UNSUPPORTED_OBJECTIVES
from ooc_boost.sources.memory.arrays import as_numbers


@dataclass(frozen=True)
class RowTargets:
    label: Array | None = None  # float32[rows]
    weight: Array | None = None  # float32[rows], or float32[queries]
    base_margin: Array | None = None  # float32[rows, outputs]
    query_ids: Array | None = None  # [rows]

    def update(
        self,
        row_count: int,
        *,
        label: Any = None,
        weight: Any = None,
        base_margin: Any = None,
        group: Any = None,
        qid: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
    ) -> RowTargets:
        """Return these targets with validated copies of the arguments that are not None."""
        if label_lower_bound is not None or label_upper_bound is not None:
            reason = UNSUPPORTED_OBJECTIVES["survival:aft"]
            raise InputError(f"label_lower_bound and label_upper_bound are for survival:aft: {reason}")
        changes: dict[str, Any] = {}
        if label is not None:
            labels = _to_float32(label, "label")
            if labels.ndim == 2 and len(labels) == row_count and labels.shape[1] > 1:
                raise InputError(
                    f"label has {labels.shape[1]} columns, and several targets are not supported. "
                    "Train one model for each."
                )
            changes["label"] = _validate_length(labels.ravel(), row_count, "label")
        if weight is not None:
            weights = _to_float32(weight, "weight").ravel()
            changes["weight"] = weights if len(weights) else None
        if base_margin is not None:
            margins = _to_float32(base_margin, "base_margin")
            if margins.size % max(row_count, 1) or not np.isfinite(margins).all():
                raise InputError(f"base_margin must have finite values for each of the {row_count} rows.")
            changes["base_margin"] = margins.reshape(row_count, -1) if margins.size else None
        if (query_ids := resolve_query_ids(qid, group)) is not None:
            changes["query_ids"] = _validate_length(query_ids.copy(), row_count, "qid or the sum of group")
        return replace(self, **changes)

    @property
    def query_bounds(self) -> Array:
        """uint32: the first row of each query, and the row count. Empty without queries."""
        bounds: Any = [] if self.query_ids is None else find_query_bounds(self.query_ids)
        return np.array(bounds, np.uint32)

    def select_rows(self, indices: Array) -> RowTargets:
        """Return the targets of these rows. Weights of queries remain weights of queries."""
        row_weights = expand_query_weights(self.weight, self.query_ids)
        arrays = self.label, row_weights, self.base_margin, self.query_ids
        selected = RowTargets(*(None if values is None else values[indices] for values in arrays))
        if row_weights is self.weight or selected.weight is None:
            return selected
        return replace(selected, weight=selected.weight[selected.query_bounds[:-1]])

    def to_rows(self, features: Any) -> Rows:
        """Return `features` with these targets, except for the base margins."""
        if self.label is None:
            raise InputError("This DMatrix has no label, which training and evaluation need.")
        return Rows(features, self.label, expand_query_weights(self.weight, self.query_ids), self.query_ids)


def _to_float32(values: Any, name: str) -> Array:
    array = np.asarray(values)
    return (array if array.dtype.kind == "f" else as_numbers(array, name)).astype(np.float32)


def _validate_length(values: Array, row_count: int, name: str) -> Array:
    if len(values) != row_count:
        raise InputError(f"The data has {row_count} rows, and {name} has {len(values)} values.")
    return values
