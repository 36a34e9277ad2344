"""XGBoost's data matrices: data in memory or in a store, which is ingested once for all runs."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ooc_boost.api import Store
from ooc_boost.api.stores import create_temporary_store
from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.runtime.messages import convert_method_errors
from ooc_boost.store.labels import LabelSummary
from ooc_boost.store.reader import StoreReader, is_store
from ooc_boost.xgboost.features import (
    Features,
    convert_features,
    get_column_names,
    get_column_types,
    validate_names,
    validate_types,
)
from ooc_boost.xgboost.iterators import BatchReader, DataIter
from ooc_boost.xgboost.resources import OpenContext
from ooc_boost.xgboost.targets import RowTargets

_INGEST_SETTINGS = ("memory", "threads", "scratch", "codec", "block_rows")
_FLOAT_FIELDS = ("label", "weight", "base_margin", "feature_weights")
_UNSUPPORTED_METHODS = ("save_binary", "get_data", "get_quantile_cut", "get_categories", "set_uint_info")


class IngestedData:
    """A store and its metadata. A temporary store is removed with this object."""

    def __init__(self, data: Any, **settings: Any) -> None:
        self._temporary = None
        if not isinstance(data, Store):
            self._temporary = OpenContext(create_temporary_store(data, **settings))
            data = self._temporary.value
        self.store: Store = data
        with StoreReader(data.path) as reader:
            self.schema: Schema = reader.schema
            self.labels: LabelSummary = reader.manifest.labels
            self.row_count: int = reader.n_rows
            self.entry_count: int = reader.n_entries
            self.column_count: int = len(reader.schema.columns or ()) or reader.manifest.n_columns

    def read_targets(self) -> RowTargets:
        with StoreReader(self.store.path) as reader:
            blocks = [reader.get_block(index).read_targets() for index in range(reader.n_blocks)]

        def concatenate(name: str, dtype: type) -> Array | None:
            parts = [part for block in blocks if (part := getattr(block, name)) is not None]
            return np.concatenate(parts, dtype=dtype) if parts else None

        label, weight = concatenate("label", np.float32), concatenate("weight", np.float32)
        return RowTargets(label, weight, None, concatenate("group", np.uint64))


@convert_method_errors
class DMatrix:
    """Rows for training or prediction.

    `data` is an array, a sparse matrix, a table, a `DataIter`, "FILE?format=libsvm" or a `Store`.
    """

    max_bin: int | None = None
    _copies_data = True  # Later changes to the caller's array must have no effect.

    def __init__(
        self,
        data: Any,
        label: Any = None,
        *,
        missing: float | None = None,
        silent: bool = False,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | None = None,
        nthread: int | None = None,
        enable_categorical: bool = True,
        data_split_mode: int = 0,
        memory: int | str | None = None,
        **info: Any,
    ) -> None:
        """`info` has the arguments of `set_info`. `memory` limits the ingest of an iterator or a file."""
        if data_split_mode != 0:
            raise InputError("data_split_mode must be 0: a split by columns is not supported.")
        self.features: Features | None = None  # None if the rows are only in a store
        self.targets = RowTargets()  # for rows in a store, only the base margins
        self.feature_weights: Array | None = None
        self.version = 0  # counts the changes, after which a run on this data must be reopened
        self._ingested: IngestedData | None = None
        self._stored_targets: RowTargets | None = None
        self._has_stored_labels = True
        self._stored_code_features: frozenset[int] = frozenset()
        self._names: list[str] | None = None
        self._types: list[str] | None = None
        self._lock = threading.Lock()
        resources: dict[str, Any] = {"threads": nthread, "memory": memory, "codec": "zstd"}
        if isinstance(data, DataIter):
            self._read_iterator(data, BatchReader(data, missing, enable_categorical), resources)
        elif isinstance(data, Store | str | os.PathLike):
            if missing is not None and not np.isnan(missing):
                raise InputError("missing is not supported with a file or a store. Leave it out.")
            self._open_path(data, resources)
        else:
            features = data
            if not isinstance(data, Features):
                options = {"enable_categorical": enable_categorical, "copy": self._copies_data}
                features = convert_features(data, missing=missing, **options)  # type: ignore[arg-type]
            self.features, self._names, self._types = features, features.names, features.types
        self.set_info(label=label, feature_names=feature_names, feature_types=feature_types, **info)

    def _read_iterator(self, iterator: DataIter, reader: BatchReader, resources: Mapping[str, Any]) -> None:
        scratch = None if iterator.cache_prefix is None else Path(iterator.cache_prefix).absolute().parent
        self._ingested = IngestedData(iter(reader), scratch=scratch, **resources)
        self._names, self._types = reader.feature_names, reader.feature_types
        self._has_stored_labels = reader.has_labels
        self._stored_code_features = reader.code_features
        self.targets = RowTargets(base_margin=reader.collect_base_margins())
        self.set_info(feature_weights=reader.feature_weights)

    def _open_path(self, data: Any, resources: Mapping[str, Any]) -> None:
        if isinstance(data, Store) or is_store(data):
            store = data if isinstance(data, Store) else Store(data)
            if store.rows is not None or store.features is not None:
                raise InputError("A DMatrix needs a whole store. For a subset, use ooc_boost.train.")
            self._ingested = IngestedData(store)
        else:
            path, _, query = os.fspath(data).partition("#")[0].partition("?")
            if query != "format=libsvm":
                raise InputError(
                    f"{os.fspath(data)!r} is not supported: a path must be a store or end in ?format=libsvm. "
                    "Read CSV or Parquet with DMatrix(ooc_boost.ingest(path, store, label=...))."
                )
            self._ingested = IngestedData(path, format="libsvm", **resources)
        schema = self._ingested.schema
        if schema.label_kind == "text" or self._ingested.labels.offset:
            raise InputError(
                "A DMatrix needs a store with numeric labels and no offset. Use ooc_boost.train."
            )
        self._names, self._types = get_column_names(schema), get_column_types(schema)

    def __getattr__(self, name: str) -> Any:
        if name in _UNSUPPORTED_METHODS:
            raise AttributeError(f"ooc_boost.xgboost does not support DMatrix.{name}.")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __reduce__(self) -> Any:
        raise InputError("A DMatrix cannot be pickled or copied. Create another from the data.")

    def ingest(self, settings: Mapping[str, Any]) -> IngestedData:
        """Return the store of these rows. The first call writes it, with the resources in `settings`."""
        with self._lock:
            self._require_stored_labels()
            if self._ingested is None:
                selected = {name: settings.get(name) for name in _INGEST_SETTINGS}
                self._ingested = IngestedData(self.to_labelled_input(None), **selected)
            return self._ingested

    def to_input(self, schema: Schema | None) -> Any:
        """Return the features as ooc_boost reads them under `schema`: a matrix, a table or a `Store`."""
        if self.features is None:
            return self._get_stored_data().store
        return replace(self.features, names=self._names, types=self._types).to_input(schema)

    def to_labelled_input(self, schema: Schema | None) -> Any:
        """Return `to_input` with the labels, weights and query ids."""
        self._require_stored_labels()
        data = self.to_input(schema)
        return data if self.features is None else self.targets.to_rows(data)

    @property
    def code_features(self) -> frozenset[int]:
        """The indices of the categorical columns that hold codes instead of names."""
        if self.features is None:
            return self._stored_code_features
        return replace(self.features, types=self._types).code_features

    @property
    def has_labels(self) -> bool:
        return self._has_stored_labels if self.features is None else self.targets.label is not None

    @property
    def stored_schema(self) -> Schema | None:
        """The schema of rows that are only in a store."""
        return None if self.features is not None else self._get_stored_data().schema

    def _require_stored_labels(self) -> None:
        if not self._has_stored_labels:
            raise InputError(
                "The iterator of this DMatrix gave no label, which training and evaluation need."
            )

    def _get_stored_data(self) -> IngestedData:
        assert self._ingested is not None
        return self._ingested

    def _get_targets(self) -> RowTargets:
        """Targets in a store are read into memory on first use."""
        if self.features is not None or not self._has_stored_labels:
            return self.targets
        if self._stored_targets is None:
            self._stored_targets = self._get_stored_data().read_targets()
        return self._stored_targets

    def num_row(self) -> int:
        return self._get_stored_data().row_count if self.features is None else self.features.values.shape[0]

    def num_col(self) -> int:
        if self.features is None:
            return self._get_stored_data().column_count
        return int(self.features.values.shape[1])

    def num_nonmissing(self) -> int:
        if self.features is None:
            return self._get_stored_data().entry_count
        values = self.features.values
        if self.features.is_table:
            return sum(len(column) - column.is_null(nan_is_null=True).to_numpy().sum() for column in values)
        return int(np.count_nonzero(~np.isnan(values if isinstance(values, np.ndarray) else values.data)))

    @property
    def feature_names(self) -> list[str] | None:
        return None if self._names is None else list(self._names)

    @feature_names.setter
    def feature_names(self, names: Sequence[str] | None) -> None:
        self._names = validate_names(names, self.num_col())
        self.version += 1

    @property
    def feature_types(self) -> list[str] | None:
        return None if self._types is None else list(self._types)

    @feature_types.setter
    def feature_types(self, types: Sequence[str] | None) -> None:
        validated = validate_types(types, self.num_col())
        if _find_categorical(validated) != _find_categorical(self._types):
            self._invalidate_store("which feature_types are categorical")
        self._types = validated

    def _invalidate_store(self, subject: str) -> None:
        if self.features is None:
            raise InputError(f"For rows from an iterator, a file or a store, {subject} cannot be changed.")
        self._ingested = None
        self.version += 1

    def set_info(
        self,
        *,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | None = None,
        feature_weights: Any = None,
        **arrays: Any,
    ) -> None:
        """Set the arguments that are not None. `arrays` are label, weight, base_margin, group and qid."""
        targets = self.targets.update(self.num_row(), **arrays)
        if stored := [name for name, value in arrays.items() if value is not None and name != "base_margin"]:
            self._invalidate_store(stored[0])
        self.targets = targets
        self.version += 1
        if feature_names is not None:
            self.feature_names = feature_names
        if feature_types is not None:
            self.feature_types = feature_types
        if feature_weights is not None:
            self.feature_weights = np.array(feature_weights, np.float32).ravel()

    def set_label(self, label: Any) -> None:
        self.set_info(label=label)

    def set_weight(self, weight: Any) -> None:
        self.set_info(weight=weight)

    def set_base_margin(self, margin: Any) -> None:
        self.set_info(base_margin=margin)

    def set_group(self, group: Any) -> None:
        self.set_info(group=group)

    def set_float_info(self, field: str, data: Any) -> None:
        self.set_info(**{field: data})

    def get_float_info(self, field: str) -> Array:
        """Return a flat float32 copy of `field`, which is empty if the field is not set."""
        if field not in _FLOAT_FIELDS:
            raise InputError(f"The field must be one of {', '.join(_FLOAT_FIELDS)}, not {field!r}.")
        if field in ("label", "weight"):
            values = getattr(self._get_targets(), field)
        else:
            values = self.targets.base_margin if field == "base_margin" else self.feature_weights
        return np.empty(0, np.float32) if values is None else np.asarray(values).flatten()

    def get_uint_info(self, field: str) -> Array:
        if field != "group_ptr":
            raise InputError(f"The field must be group_ptr, not {field!r}.")
        return self._get_targets().query_bounds

    def get_label(self) -> Array:
        return self.get_float_info("label")

    def get_weight(self) -> Array:
        return self.get_float_info("weight")

    def get_base_margin(self) -> Array:
        return self.get_float_info("base_margin")

    def get_group(self) -> Array:
        return np.diff(self.get_uint_info("group_ptr"))

    def slice(self, rindex: Any, allow_groups: bool = False) -> DMatrix:
        """Return the rows with the indices `rindex`. They keep their query ids."""
        if self.features is None:
            raise InputError("slice and cv need a DMatrix of data in memory. For a store, use ooc_boost.cv.")
        if self.targets.query_ids is not None and not allow_groups:
            raise InputError("Slicing a DMatrix that has query groups needs allow_groups=True.")
        indices = np.asarray(rindex, np.int64)
        features = replace(self.features.select_rows(indices), names=self._names, types=self._types)
        selected = DMatrix(features, feature_weights=self.feature_weights)
        selected.targets = self.targets.select_rows(indices)
        return selected


def _find_categorical(types: Sequence[str] | None) -> list[int]:
    return [index for index, feature_type in enumerate(types or ()) if feature_type == "c"]


class BorrowedDMatrix(DMatrix):
    """Refers to the caller's float32 array without a copy, for the duration of one call."""

    _copies_data = False


class QuantileDMatrix(DMatrix):
    """A DMatrix that sets `max_bin`. Validation rows keep their values here, so they need no `ref`."""

    def __init__(
        self,
        data: Any,
        label: Any = None,
        *,
        max_bin: int | None = None,
        ref: DMatrix | None = None,
        max_quantile_batches: int | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(data, label, **arguments)
        self.max_bin = max_bin
        self.ref = ref


class ExtMemQuantileDMatrix(QuantileDMatrix):
    """Rows from a `DataIter`. Training holds as many of them in memory as its `memory` parameter allows."""

    def __init__(self, data: DataIter, *, cache_host_ratio: float | None = None, **arguments: Any) -> None:
        if not isinstance(data, DataIter):
            raise InputError(f"ExtMemQuantileDMatrix needs a DataIter, not {type(data).__name__}.")
        super().__init__(data, **arguments)
