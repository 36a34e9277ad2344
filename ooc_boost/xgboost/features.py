"""Features as XGBoost reads them: float32 values that are matched by position, and categories."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy import pyarrow as pa

from ooc_boost.data.schema import Column, Schema
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble
from ooc_boost.model.xgboost_format.dialect import CATEGORY_CODE_LIMIT
from ooc_boost.sources.memory.arrays import as_matrix, as_numbers, is_sparse

CATEGORY_TYPE = "c"
_NUMERIC_TYPES = ("q", "float", "int", "i")
_TYPES_BY_DTYPE_KIND = {"f": "float", "i": "int", "u": "int", "b": "i"}


@dataclass(frozen=True)
class Features:
    """`values` is a float32 array or CSR matrix, or an Arrow table if some columns have category names."""

    values: Any
    names: list[str] | None = None
    types: list[str] | None = None

    @property
    def is_table(self) -> bool:
        return hasattr(self.values, "column_names")

    @property
    def code_features(self) -> frozenset[int]:
        """The indices of the categorical columns that hold codes instead of names."""
        return frozenset(
            index
            for index, feature_type in enumerate(self.types or ())
            if feature_type == CATEGORY_TYPE and not (self.is_table and _is_dictionary(self.values[index]))
        )

    def select_rows(self, indices: Array) -> Features:
        return replace(self, values=self.values.take(indices) if self.is_table else self.values[indices])

    def to_input(self, schema: Schema | None) -> Any:
        """Return the features as ooc_boost reads them under `schema`, or for a new store if that is None.

        A table takes the column names of `schema`. Columns of category codes become categories, unless
        `schema` has none, as in a model that XGBoost trained on codes.
        """
        has_codes = CATEGORY_TYPE in (self.types or ()) and (schema is None or schema.categorical_ids)
        if not self.is_table and not has_codes:
            return self.values
        if is_sparse(self.values):
            raise InputError("Categorical feature_types are not supported with a sparse matrix.")
        width = self.values.shape[1]
        names = get_column_names(schema) if schema else None
        names = names or self.names or get_default_names(width)
        if len(names) != width:
            raise InputError(f"The data has {width} columns, but the model has {len(names)} features.")
        columns = self.values.columns if self.is_table else self.values.T
        types = self.types or ["float"] * width
        return pa.table(list(map(_to_arrow_column, columns, types, strict=True)), names)


def _is_dictionary(column: Any) -> bool:
    return not isinstance(column, np.ndarray) and pa.types.is_dictionary(column.type)


def _to_arrow_column(column: Any, feature_type: str) -> Any:
    if feature_type != CATEGORY_TYPE or _is_dictionary(column):
        return column
    codes = np.asarray(column)
    if (is_invalid := (codes < 0) | (codes >= CATEGORY_CODE_LIMIT) | (np.floor(codes) < codes)).any():
        raise InputError(
            f"A feature of type 'c' must hold whole numbers from 0 to {CATEGORY_CODE_LIMIT - 1:,}, "
            f"not {codes[is_invalid][0]:g}."
        )
    return pa.array(codes, from_pandas=True).cast(pa.int32()).dictionary_encode()


def get_default_names(feature_count: int) -> list[str]:
    return [f"f{index}" for index in range(feature_count)]


def get_column_names(schema: Schema) -> list[str] | None:
    return None if schema.columns is None else [column.name for column in schema.columns]


def get_column_types(schema: Schema) -> list[str] | None:
    if schema.columns is None:
        return None
    return [CATEGORY_TYPE if column.categorical else "float" for column in schema.columns]


def validate_names(names: Sequence[Any] | None, feature_count: int) -> list[str] | None:
    """Return `names` as a list of strings, after checking that there is a unique one for each feature."""
    if names is None:
        return None
    result = list(map(str, names))
    if len(result) != feature_count or len(set(result)) != feature_count:
        raise InputError(
            f"feature_names must be {feature_count} unique names. "
            f"It has {len(result)}, of which {len(set(result))} are unique."
        )
    return result


def validate_types(types: Sequence[str] | str | None, feature_count: int) -> list[str] | None:
    """Return `types` as a list with an entry for each feature. One string applies to all features."""
    if types is None:
        return None
    result = [types] * feature_count if isinstance(types, str) else list(types)
    if len(result) != feature_count or not set(result) <= {CATEGORY_TYPE, *_NUMERIC_TYPES}:
        raise InputError(
            f"feature_types must have {feature_count} entries, each one of c, {', '.join(_NUMERIC_TYPES)}."
        )
    return result


def rename_features(ensemble: Ensemble, names: Sequence[str] | None) -> Ensemble:
    """Return `ensemble` with the column `names`. A model with categories keeps its names if that is None."""
    schema = ensemble.schema
    if names is None:
        return ensemble if schema.categorical_ids else replace(ensemble, schema=replace(schema, columns=None))
    if len(names) != ensemble.n_features:
        raise InputError(
            f"The data has {len(names)} columns, but the model has {ensemble.n_features} features."
        )
    kinds = [column.kind for column in schema.columns] if schema.columns else ["number"] * len(names)
    return replace(ensemble, schema=replace(schema, columns=tuple(map(Column, names, kinds, strict=True))))


def convert_features(
    data: Any,
    *,
    missing: float | None = None,
    names: Sequence[str] | None = None,
    types: Sequence[str] | None = None,
    enable_categorical: bool = True,
    copy: bool = False,
) -> Features:
    """Convert an array, a sparse matrix or a table. `names` and `types` override those of a table."""
    if hasattr(data, "to_frame") and len(data.shape) == 1:  # a pandas or Polars series
        data = data.to_frame()
    if hasattr(data, "iloc") and all(dtype.kind in _TYPES_BY_DTYPE_KIND for dtype in data.dtypes):
        values = _replace_missing(data.to_numpy(np.float32, copy=copy, na_value=np.nan), missing)
        inferred_types = [_TYPES_BY_DTYPE_KIND[dtype.kind] for dtype in data.dtypes]
        features = Features(values, _get_frame_names(data), inferred_types)
    elif hasattr(data, "iloc"):
        columns = [pa.array(column, from_pandas=True) for _, column in data.items()]
        features = _convert_columns(columns, _get_frame_names(data), missing, enable_categorical)
    elif hasattr(data, "__arrow_c_stream__") or hasattr(data, "collect"):
        table = pa.table(data.collect() if hasattr(data, "collect") else data)
        features = _convert_columns(table.columns, table.column_names, missing, enable_categorical)
    else:
        features = Features(_convert_matrix(as_matrix(data, None), missing, copy))
    width = features.values.shape[1]
    return Features(
        features.values,
        validate_names(features.names if names is None else names, width),
        validate_types(features.types if types is None else types, width),
    )


def _get_frame_names(frame: Any) -> list[str]:
    return [" ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]


def _convert_matrix(matrix: Any, missing: float | None, copy: bool) -> Any:
    if is_sparse(matrix):
        matrix = matrix.astype(np.float32)
        matrix.data = _replace_missing(matrix.data, missing)
        return matrix
    if matrix.dtype.kind == "O":
        matrix = as_numbers(matrix, "features")
    return _replace_missing(matrix.astype(np.float32, copy=copy), missing)


def _replace_missing(values: Array, missing: float | None) -> Array:
    if missing is None or np.isnan(missing):
        return values
    return np.where(values == np.float32(missing), np.float32(np.nan), values)


def _convert_columns(
    columns: Sequence[Any], names: list[str], missing: float | None, enable_categorical: bool
) -> Features:
    """Convert Arrow arrays. Text is read as categories, which XGBoost does only for a category type."""
    converted, types = [], []
    for name, column in zip(names, columns, strict=True):
        if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
            types.append("float")
        elif pa.types.is_integer(column.type) or pa.types.is_boolean(column.type) or column.type == pa.null():
            types.append("i" if pa.types.is_boolean(column.type) else "int")
        else:
            converted.append(_convert_categories(name, column, enable_categorical))
            types.append(CATEGORY_TYPE)
            continue
        values = column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
        converted.append(_replace_missing(values.copy(), missing))
    values = pa.table(converted, names) if CATEGORY_TYPE in types else np.array(converted).T
    return Features(values, names, types)


def _convert_categories(name: str, column: Any, enable_categorical: bool) -> Any:
    is_text = column.type in (pa.string(), pa.large_string(), pa.string_view())
    if not is_text and not pa.types.is_dictionary(column.type):
        raise InputError(f"Column {name!r} has the type {column.type}. Convert it to numbers or categories.")
    if not enable_categorical:
        raise InputError(f"Column {name!r} holds categories, and enable_categorical is False.")
    return column.cast(pa.large_string()).dictionary_encode() if is_text else column
