"""numpy arrays and scipy sparse matrices as features, and sequences as targets."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ooc_boost.data.batch import Dense, Sparse, Strings
from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.sources.memory.scalars import is_missing
from ooc_boost.sources.parts import reject_rows
from ooc_boost.sources.values import canonicalize, drop_entries
lazy from ooc_boost.data.strings import compute_keys


@dataclass(frozen=True)
class Rows:
    """Features in memory (an array, a sparse matrix or a table) with one value of each target per row."""

    features: Any
    label: Any = None
    weight: Any = None
    group: Any = None  # query ids, not group sizes
    offset: Any = None


def is_sparse(data: Any) -> bool:
    return hasattr(data, "tocsr") and hasattr(data, "nnz")


def as_matrix(data: Any, schema: Schema | None) -> Any:
    """Return a 2-D numpy array or a CSR matrix, validated against `schema`."""
    if is_sparse(data):
        matrix = data.tocsr()
    elif isinstance(data, np.ma.MaskedArray):
        matrix = np.ma.filled(data.astype(np.float64), np.nan)
    else:
        try:
            matrix = np.asarray(data)
        except ValueError:
            raise InputError("The rows of the features differ in length.") from None
    if matrix.ndim != 2:
        raise InputError(
            "The features must be paths, a table or a matrix of rows and columns; "
            f"this {type(data).__name__} has {matrix.ndim} dimensions."
        )
    if matrix.dtype.kind not in "biufO":
        raise InputError(f"An array of features must hold real numbers, not {matrix.dtype}. Pass a table.")
    if schema is not None and schema.columns is not None:
        if matrix.shape[1] != len(schema.columns):
            raise InputError(
                f"The array has {matrix.shape[1]} columns, but training had {len(schema.columns)}."
            )
        if categories := schema.categorical_ids:
            raise InputError(
                f"Column {schema.get_feature_name(categories[0])!r} holds categories, which an array cannot. "
                "Pass a table with named columns."
            )
    return matrix


@lru_cache(maxsize=8)
def _get_feature_ids(n_columns: int) -> Array:
    return np.arange(n_columns, dtype=np.uint64)


def to_features(matrix: Any, absent_is_zero: bool) -> Dense | Sparse:
    if isinstance(matrix, np.ndarray):
        if matrix.dtype.kind == "O":
            matrix = as_numbers(matrix, "features")
        return Dense(_get_feature_ids(matrix.shape[1]), canonicalize(matrix))
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    row_starts = matrix.indptr.astype(np.int64)
    ids = matrix.indices[: row_starts[-1]].astype(np.uint64)
    values = canonicalize(np.array(matrix.data[: row_starts[-1]]))
    absent = np.isnan(values) | (values == 0) if absent_is_zero else np.isnan(values)
    features = Sparse(row_starts, ids, values)
    return drop_entries(features, absent) if absent.any() else features


def as_column(values: Any, role: str, n_rows: int) -> Array:
    column = np.asarray(values)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.shape != (n_rows,):
        raise InputError(
            f"The {role} must have one value for each of {n_rows} rows, not shape {column.shape}."
        )
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values).ravel(), None, column)  # type: ignore[call-overload,no-any-return]
    return column


def as_numbers(values: Array, role: str) -> Array:
    try:
        if values.dtype.kind == "O":
            missing = np.fromiter(map(is_missing, values.flat), bool, values.size)
            values = np.where(missing.reshape(values.shape), np.nan, values)
        if values.dtype.kind in "biufO":
            return values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {role} must be numbers: {error}.") from None
    raise InputError(f"The {role} must be numbers, not {values.dtype}.")


def infer_label_kind(column: Array) -> str:
    if column.dtype.kind == "O":
        first = next((item for item in column if not is_missing(item)), 0.0)
        column = np.asarray(first)
    return {"b": "boolean", "U": "text", "S": "text", "T": "text"}.get(column.dtype.kind, "number")


def as_codes(column: Array) -> tuple[Array, Strings]:
    """Return each value's index among the distinct values as text, or NaN where it is missing."""
    items = column.tolist()
    names: dict[bytes, int] = {}
    codes = {
        item: np.nan if is_missing(item) else names.setdefault(_as_text(item), len(names))
        for item in dict.fromkeys(items)
    }
    return np.fromiter(map(codes.__getitem__, items), np.float64, len(items)), Strings.from_iterable(names)


def _as_text(item: Any) -> bytes:
    if isinstance(item, float) and item.is_integer():
        item = int(item)
    return item if isinstance(item, bytes) else str(item).encode()


def compute_group_keys(codes: Array, names: Strings, label: Array | None, column: str | None = None) -> Array:
    """A row without a label may lack its query id too, since it is dropped or refused."""
    missing = np.isnan(codes)
    is_invalid = missing if label is None else missing & np.isfinite(label)
    reject_rows(is_invalid, "the query id is missing. Give every row one.", column)
    return np.append(compute_keys(names), np.uint64(0))[np.where(missing, -1, codes).astype(np.intp)]
