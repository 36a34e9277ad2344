"""Flattening struct columns and lists of one length, and the kind of value in each flat column."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.kernels.jit import Array
from ooc_boost.sources import arrow
from ooc_boost.sources.parts import RowError, reject_rows
from ooc_boost.sources.report import format_flags
from ooc_boost.sources.values import MAX_COLUMNS

UNSUPPORTED = "unsupported"
EMPTY_LIST = "empty list"  # no row shows its length
_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_SPARK_SPARSE_TYPE = 0


@dataclass(frozen=True)
class Leaf:
    """A flat column."""

    root: str  # the column of the file that it is, or is part of
    kind: str | None  # a `Column.kind`, "boolean" or one of the two above; None if it holds only nulls


def get_kind(data_type: Any) -> str | None:
    types = pa.types
    if types.is_integer(data_type) or types.is_floating(data_type) or types.is_decimal(data_type):
        return "number"
    if types.is_null(data_type):
        return None
    if types.is_dictionary(data_type):
        values = data_type.value_type
        if arrow.is_interval(values):
            return "category"
        kind = get_kind(getattr(values, "storage_type", values))
        return kind if kind in (None, UNSUPPORTED) else "category"
    if arrow.is_text(data_type):
        return "category"
    tests = ("boolean", "timestamp", "date", "duration", "time")
    return next((kind for kind in tests if getattr(types, f"is_{kind}")(data_type)), UNSUPPORTED)


def _is_list(data_type: Any) -> bool:
    return "list" in str(data_type).partition("<")[0]


def is_wrapped(data_type: Any) -> bool:
    """Return whether `flatten` would change an array of this type."""
    return bool(data_type.num_fields or isinstance(data_type, pa.BaseExtensionType))


def list_parents(name: str) -> list[str]:
    """Return the names of the structs and lists that may contain the flat column `name`."""
    return [name[:end] for end, letter in enumerate(name) if letter == "."] if "." in name else []


def get_list_widths(names: Iterable[str]) -> dict[str, int]:
    """Return the length of each list that contains flat columns with these names."""
    widths: dict[str, int] = {}
    for name in names:
        for parent in list_parents(name):
            if (item := name[len(parent) + 1 :].partition(".")[0]).isdecimal():
                widths[parent] = max(widths.get(parent, 0), int(item) + 1)
    return widths


def flatten(
    name: str,
    array: Any,
    selected: Container[str] | None = None,
    widths: Mapping[str, int] | None = None,
    named: Container[str] = (),
) -> Iterator[tuple[str, Any]]:
    """Return the flat columns of an array, named `column.field` and `column.0`. All-null lists give none.

    With `widths`, a list of another length is an error. Without, a ragged list is returned unchanged. A Spark
    ML vector counts as a list, unless one of its struct's fields is `selected` or `named`.
    """
    if selected is not None and name not in selected:
        return
    data_type = array.type
    children: Iterable[tuple[str, Any]]
    if isinstance(data_type, pa.BaseExtensionType):
        children = [(name, array.storage)]
    elif pa.types.is_run_end_encoded(data_type):
        children = [(name, arrow.compute("run_end_decode", array))]
    elif _is_vector(name, data_type, named if selected is None else selected):
        children = _split_vectors(name, array, selected, widths)
    elif pa.types.is_struct(data_type):
        children = zip((f"{name}.{field.name}" for field in data_type), array.flatten(), strict=True)
    elif _is_list(data_type) and (items := _split_lists(name, array, selected, widths)) is not None:
        children = items
    else:
        yield name, array
        return
    for child_name, child in children:
        yield from flatten(child_name, child, selected, widths, named)


def _select_items(name: str, width: int, selected: Container[str] | None) -> list[int]:
    return [item for item in range(width) if selected is None or f"{name}.{item}" in selected]


def _build_length_error(name: str, lengths: Array, is_odd: Array, width: int) -> RowError:
    row = int(is_odd.argmax())
    cause = f"the list has {lengths[row]:.0f} items, and others have {width}."
    return RowError(row, f"{cause} Train with {format_ignore_flag(name)}.", name)


def format_ignore_flag(name: str) -> str:
    """Return the flag that leaves out the column `name`, or the outermost list that it is an item of."""
    lists = (parent for parent in list_parents(name) if name[len(parent) + 1 :].partition(".")[0].isdecimal())
    return format_flags("ignore", [next(lists, name)])


def _split_lists(
    name: str, array: Any, selected: Container[str] | None, widths: Mapping[str, int] | None
) -> Iterable[tuple[str, Any]] | None:
    lengths = arrow.to_floats(arrow.compute("list_value_length", array))
    present = ~np.isnan(lengths)
    if not present.any():
        return []
    width = (widths or {}).get(name, int(lengths[present.argmax()]))
    if (odd := present & (lengths != width)).any() or width > MAX_COLUMNS:
        if widths is None:
            return None
        raise _build_length_error(name, lengths, odd, width)
    items, starts = array.flatten(), (np.cumsum(present) - 1) * width
    valid = None if present.all() else present
    indices = _select_items(name, width, selected)
    return ((f"{name}.{index}", items.take(arrow.from_numpy(starts + index, valid))) for index in indices)


def _is_vector(name: str, data_type: Any, named: Container[str]) -> bool:
    if not pa.types.is_struct(data_type) or data_type.names != _SPARK_VECTOR_FIELDS:
        return False
    has_lists = _is_list(data_type.field("indices").type) and _is_list(data_type.field("values").type)
    return has_lists and not any(f"{name}.{field}" in named for field in _SPARK_VECTOR_FIELDS)


def _split_vectors(
    name: str, array: Any, selected: Container[str] | None, widths: Mapping[str, int] | None
) -> Iterable[tuple[str, Any]]:
    """Return a column for each index. As in Spark, an index that a sparse row lacks is zero."""
    types, sizes, indices, values = array.flatten()
    counts, index_counts = (
        np.nan_to_num(arrow.to_floats(arrow.compute("list_value_length", lists))).astype(np.int64)
        for lists in (values, indices)
    )
    is_present, is_sparse = arrow.get_validity(array), arrow.to_floats(types) == _SPARK_SPARSE_TYPE
    if not is_present.any():
        return []
    lengths = np.where(is_sparse, np.nan_to_num(arrow.to_floats(sizes)), counts)
    width = (widths or {}).get(name, int(lengths[is_present.argmax()]))
    if width > MAX_COLUMNS:
        return [(name, pa.nulls(len(array), pa.map_(pa.int32(), pa.float64())))]  # an unsupported type
    if (is_odd := is_present & (lengths != width)).any() and widths is not None:
        raise _build_length_error(name, lengths, is_odd, width)
    selected_items = _select_items(name, width, selected)
    if selected is None:  # Only the names and the type are needed.
        return zip((f"{name}.{item}" for item in selected_items), repeat(pa.nulls(len(array), pa.float64())))
    is_invalid = index_counts != counts * is_sparse
    rows = np.repeat(np.arange(len(array)), counts)
    items = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    if not is_invalid.any():
        items[is_sparse[rows]] = np.nan_to_num(arrow.to_floats(indices.flatten()), nan=-1)
        is_invalid[rows[(items < 0) | (items >= width)]] = True
    reject_rows(is_invalid, "the vector's indices do not fit its values and its size.", name)
    # The last row of the matrix receives the items that are not selected.
    outputs = np.full(width, len(selected_items))
    outputs[selected_items] = range(len(selected_items))
    matrix = np.zeros((len(selected_items) + 1, len(array)))
    matrix[:, ~is_present] = np.nan
    matrix[outputs[items], rows] = arrow.to_floats(values.flatten())
    return (
        (f"{name}.{item}", arrow.from_numpy(matrix[output])) for output, item in enumerate(selected_items)
    )


def find_leaves(field: Any, samples: Iterable[Any], named: Container[str]) -> dict[str, Leaf]:
    """Return the flat columns of a field. `samples` is consumed only until each list's length is known."""
    if not is_wrapped(field.type):
        return {field.name: Leaf(field.name, get_kind(field.type))}
    leaves: dict[str, Leaf] = {}
    n_needed, seen = _count_leaf_types(field.name, field.type, named), set()
    for array in samples:
        flat = dict(flatten(field.name, array, named=named))
        leaves.update({name: Leaf(field.name, get_kind(child.type)) for name, child in flat.items()})
        seen |= {tuple(part for part in name.split(".") if not part.isdigit()) for name in flat}
        if len(seen) >= n_needed:
            break
    return leaves or {field.name: Leaf(field.name, EMPTY_LIST)}


def _count_leaf_types(name: str, data_type: Any, named: Container[str]) -> int:
    if pa.types.is_struct(data_type) and not _is_vector(name, data_type, named):
        return sum(_count_leaf_types(f"{name}.{field.name}", field.type, named) for field in data_type)
    return _count_leaf_types(f"{name}.0", data_type.value_type, named) if _is_list(data_type) else 1
