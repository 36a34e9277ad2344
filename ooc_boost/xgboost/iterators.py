"""XGBoost's iterator protocol, as an iterator of `Rows`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ooc_boost.api import Rows
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.xgboost.features import convert_features
from ooc_boost.xgboost.targets import RowTargets


class DataIter(ABC):
    """Supplies batches of rows, which are read once into a temporary store.

    The store is in the directory of `cache_prefix`, or else in the user's cache directory. The other
    arguments concern XGBoost's buffers and GPUs.
    """

    cache_prefix: str | None = None

    def __init__(
        self,
        cache_prefix: str | None = None,
        release_data: bool = True,
        *,
        on_host: bool = True,
        min_cache_page_bytes: int | None = None,
    ) -> None:
        self.cache_prefix = cache_prefix

    @abstractmethod
    def next(self, input_data: Callable[..., None]) -> bool:
        """Call `input_data(data=, label=, ...)` and return True, or return False after the last batch."""

    @abstractmethod
    def reset(self) -> None:
        """Return to the first batch."""


class BatchReader:
    """Iterates over a `DataIter`, and keeps what a store does not hold."""

    def __init__(self, iterator: DataIter, missing: float | None, enable_categorical: bool) -> None:
        self._iterator = iterator
        self._options: dict[str, Any] = {"missing": missing, "enable_categorical": enable_categorical}
        self._batches: list[Rows] = []
        self._base_margins: list[Array] = []
        self._row_count = 0
        self.feature_names: list[str] | None = None
        self.feature_types: list[str] | None = None
        self.feature_weights: Any = None
        self.code_features: frozenset[int] = frozenset()
        self.has_labels = True

    def __iter__(self) -> Iterator[Rows]:
        self._iterator.reset()
        while self._iterator.next(self._add_batch):
            if not self._batches:
                raise InputError("DataIter.next returned True without calling input_data.")
            while self._batches:
                yield self._batches.pop(0)
        self._iterator.reset()

    def collect_base_margins(self) -> Array | None:
        """Return the base margins of all batches, after the iteration."""
        if not self._base_margins:
            return None
        if sum(map(len, self._base_margins)) != self._row_count:
            raise InputError("Either every batch has a base_margin, or none.")
        return np.concatenate(self._base_margins)

    def _add_batch(
        self,
        *,
        data: Any,
        feature_names: Any = None,
        feature_types: Any = None,
        feature_weights: Any = None,
        **arrays: Any,
    ) -> None:
        # The iterator may reuse its buffers while a thread still converts this batch.
        features = convert_features(
            data, names=feature_names, types=feature_types, copy=True, **self._options
        )
        row_count = features.values.shape[0]
        targets = RowTargets().update(row_count, **arrays)
        if not self._row_count:
            self.feature_names, self.feature_types = features.names, features.types
            self.code_features = features.code_features
            self.has_labels = targets.label is not None
        elif features.names != self.feature_names or self.has_labels != (targets.label is not None):
            raise InputError("Every batch must have the feature names of the first, and a label if it has.")
        if targets.label is None:  # A store needs labels, and prediction does not read them.
            targets = replace(targets, label=np.zeros(row_count, np.float32))
        if arrays.get("group") is not None and targets.query_ids is not None:
            targets = replace(targets, query_ids=targets.query_ids + self._row_count)
        if targets.base_margin is not None:
            self._base_margins.append(targets.base_margin)
        if feature_weights is not None:
            self.feature_weights = feature_weights
        self._row_count += row_count
        self._batches.append(targets.to_rows(features.to_input(None)))
