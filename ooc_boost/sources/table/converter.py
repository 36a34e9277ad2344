"""Arrow record batches to dense batches, with columns matched by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.data.batch import Batch, Dense, Strings, Targets
from ooc_boost.data.schema import Schema
from ooc_boost.data.strings import encode_strings, to_indices
from ooc_boost.kernels.jit import Array
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.sources import arrow
from ooc_boost.sources.memory.arrays import compute_group_keys
from ooc_boost.sources.parts import ConvertedRows, RowError
from ooc_boost.sources.source import ScanOptions
from ooc_boost.sources.table.nesting import (
    UNSUPPORTED,
    Leaf,
    flatten,
    get_kind,
    get_list_widths,
    is_wrapped,
    list_parents,
)
from ooc_boost.sources.table.schema_inference import describe_kind, find_common_kind, get_target_names
from ooc_boost.sources.values import canonicalize


@dataclass(frozen=True)
class NumberMatrix:
    """Feature columns of plain numbers, without an Arrow object for each."""

    names: tuple[str, ...]
    values: Array  # float32 or float64 [columns, rows]


@dataclass(frozen=True)
class SourceColumns:
    """Different columns of the same rows, in the forms in which a reader has them."""

    row_count: int
    batches: list[Any]  # Arrow record batches
    matrices: list[NumberMatrix] = field(default_factory=list)
    categories: dict[str, tuple[Array, Strings]] = field(default_factory=dict)  # codes and names, by column
    verbatim: list[Any] | None = None  # record batches with the kept columns, if those are not in `batches`


@dataclass(frozen=True)
class _ColumnPlan:
    """The mapping from input columns to outputs, for record batches with these Arrow schemas."""

    schemas: list[Any]
    column_locations: dict[str, tuple[int, int]]  # the record batch, and the index in it
    plain: list[tuple[int, list[int], list[int]]]  # a batch, its columns of one plain type, and outputs
    others: list[int]  # outputs
    matrix_names: list[tuple[str, ...]]
    matrix_outputs: list[list[int]]


class Converter:
    def __init__(
        self,
        schema: Schema,
        scan_options: ScanOptions,
        leaves: Mapping[str, Leaf],
        given: Collection[str] = (),
    ) -> None:
        columns = schema.columns or ()
        ids = sorted(range(len(columns)) if scan_options.columns is None else set(scan_options.columns))
        self._schema = schema
        self._scan_options = scan_options
        self._ids = np.array(ids, np.uint64)
        self._columns = [columns[feature] for feature in ids]
        self._targets = get_target_names(scan_options, given)
        self._plan: _ColumnPlan | None = None
        target_kinds = {"group": "category", "label": "category" if schema.label_kind == "text" else "number"}
        # What each flat column is read as.
        self.kinds = {name: target_kinds.get(role, "number") for role, name in self._targets.items()}
        self.kinds |= {column.name: column.kind for column in self._columns}
        self._selected_names = {
            *self.kinds,
            *(parent for name in self.kinds for parent in list_parents(name)),
        }
        self._widths = get_list_widths(leaves) | get_list_widths(
            [*(column.name for column in columns), *self._targets.values()]
        )
        self.roots = {
            leaf.root
            for name, leaf in leaves.items()
            if name in self._selected_names or name in scan_options.keep
        }
        self.roots |= set(scan_options.keep)
        # The top-level columns that features come from, whether the data has them or not.
        self.feature_roots = {
            leaves[column.name].root
            if column.name in leaves
            else next(filter(leaves.__contains__, list_parents(column.name)), column.name)
            for column in self._columns
        }
        self.numeric = {column.name for column in self._columns if column.kind == "number"}
        self.numeric -= {*scan_options.keep, *self._targets.values()}
        self.keep_types: dict[str, Any] = {}
        # At prediction, the matcher does this.
        self._strips_zero_decimals = scan_options.is_text_version_1 and scan_options.is_training

    @property
    def n_features(self) -> int:
        return len(self._ids)

    def convert(self, columns: SourceColumns) -> ConvertedRows:
        """Return the features and the unchecked targets. A column that `columns` lacks is missing."""
        n_rows = columns.row_count
        kept = (
            self._select_kept_columns(columns.verbatim or columns.batches, n_rows)
            if self._scan_options.keep
            else None
        )
        record_batches, plan = self._flatten_and_plan(columns)

        def get_column(name: str) -> Any:
            location = plan.column_locations.get(name)
            return pa.nulls(n_rows) if location is None else record_batches[location[0]].column(location[1])

        def encode(name: str) -> tuple[Array, Strings]:
            codes, names = columns.categories.get(name) or _convert_categories(get_column(name), name)
            if self._strips_zero_decimals and (stripped := arrow.strip_zero_decimals(names)) is not names:
                return encode_strings(stripped.offsets, stripped.data, to_indices(codes))
            return codes, names

        by_column = np.empty((self.n_features, n_rows), np.float32)

        def put(outputs: int | list[int], block: Array) -> None:
            nonlocal by_column
            block = canonicalize(block)
            if block.dtype.itemsize > by_column.dtype.itemsize:
                with np.errstate(invalid="ignore"):  # rows that are not filled yet
                    by_column = by_column.astype(np.float64)
            by_column[outputs] = block.T

        step = max(1, get_thresholds().conversion_tile_values // max(n_rows, 1))
        for matrix, outputs in zip(columns.matrices, plan.matrix_outputs, strict=True):
            for start in range(0, len(outputs), step):
                put(outputs[start : start + step], matrix.values[start : start + step].T)
        for batch_index, inputs, outputs in plan.plain:
            for start in range(0, len(inputs), step):
                if step == 1:  # A long column is copied directly from its Arrow buffer.
                    put(outputs[start], arrow.to_floats(record_batches[batch_index].column(inputs[start])))
                else:
                    tile = slice(start, start + step)
                    put(outputs[tile], arrow.to_matrix(record_batches[batch_index].select(inputs[tile])))
        dictionaries = {}
        for output in plan.others:
            feature = self._columns[output]
            if feature.categorical:
                values, dictionaries[int(self._ids[output])] = encode(feature.name)
            else:
                values = _convert_numbers(get_column(feature.name), feature.name, feature.kind)
            put(output, values)

        targets: dict[str, Any] = {}
        for role, name in self._targets.items():
            if role == "group":
                array = get_column(name)
                is_whole = pa.types.is_integer(array.type) and not array.null_count
                targets[role] = (
                    arrow.to_integers(array).astype(np.uint64)
                    if is_whole
                    else compute_group_keys(*encode(name), targets.get("label"), name)
                )
            elif role == "label" and self._schema.label_kind == "text":
                codes, targets["label_names"] = encode(name)
                targets[role] = codes.astype(np.float64)
            else:
                targets[role] = _convert_numbers(get_column(name), name, None).astype(np.float64)
        if "offset" in targets and self._schema.has_exposure:
            targets["offset"] = _convert_exposures(
                targets["offset"], targets.get("label"), self._targets["offset"]
            )
        return ConvertedRows(Batch(Dense(self._ids, by_column.T, dictionaries), Targets(**targets)), kept)

    def _select_kept_columns(self, record_batches: list[Any], row_count: int) -> Any:
        names = list(dict.fromkeys(self._scan_options.keep))
        columns = []
        for name in names:
            array = arrow.decode_dictionary(_find_column(record_batches, name, row_count))
            data_type = self.keep_types.get(name, array.type)
            if array.type != data_type:
                array = (
                    pa.nulls(len(array), data_type)
                    if array.null_count == len(array)
                    else array.cast(data_type, safe=False)
                )
            columns.append(array)
        return pa.RecordBatch.from_arrays(columns, names)

    def _flatten_and_plan(self, columns: SourceColumns) -> tuple[list[Any], _ColumnPlan]:
        # Threads share the last plan, and replace it whole.
        plan, record_batches = self._plan, columns.batches
        matrix_names = [matrix.names for matrix in columns.matrices]
        if plan is None or (plan.schemas, plan.matrix_names) != (
            [record_batch.schema for record_batch in record_batches],
            matrix_names,
        ):
            record_batches = [self._flatten_batch(record_batch) for record_batch in record_batches]
            schemas = [record_batch.schema for record_batch in record_batches]
            if plan is None or (plan.schemas, plan.matrix_names) != (schemas, matrix_names):
                self._plan = plan = self._plan_columns(schemas, matrix_names)
        return record_batches, plan

    def _flatten_batch(self, record_batch: Any) -> Any:
        if not any(map(is_wrapped, record_batch.schema.types)):
            return record_batch
        flat: dict[str, Any] = {}
        for name, array in zip(record_batch.schema.names, record_batch.columns, strict=True):
            flat.update(flatten(name, array, self._selected_names, self._widths))
        return pa.RecordBatch.from_arrays(list(flat.values()), list(flat))

    def _plan_columns(self, schemas: list[Any], matrix_names: list[tuple[str, ...]]) -> _ColumnPlan:
        types = [schema.types for schema in schemas]
        column_locations = {
            name: (batch_index, column_index)
            for batch_index, schema in enumerate(schemas)
            for column_index, name in enumerate(schema.names)
        }
        plain: dict[tuple[int, int], tuple[int, list[int], list[int]]] = {}
        others = []
        matrix_outputs = {name: 0 for names in matrix_names for name in names}
        for output, column in enumerate(self._columns):
            batch_index, column_index = column_locations.get(column.name, (None, 0))
            if column.name in matrix_outputs:
                matrix_outputs[column.name] = output
            elif (
                batch_index is not None
                and column.kind == "number"
                and arrow.is_plain(types[batch_index][column_index])
            ):
                _, inputs, outputs = plain.setdefault(
                    (batch_index, types[batch_index][column_index].id), (batch_index, [], [])
                )
                inputs.append(column_index)
                outputs.append(output)
            else:
                others.append(output)
        outputs_by_matrix = [[matrix_outputs[name] for name in names] for names in matrix_names]
        return _ColumnPlan(
            schemas, column_locations, list(plain.values()), others, matrix_names, outputs_by_matrix
        )


def _find_column(record_batches: list[Any], name: str, row_count: int) -> Any:
    for root in (name, *list_parents(name)):
        for record_batch in record_batches:
            if (column_index := record_batch.schema.get_field_index(root)) >= 0:
                array = record_batch.column(column_index)
                if root == name:
                    return array
                for _, flat in flatten(root, array, {name, *list_parents(name)}):
                    return flat
    return pa.nulls(row_count)


def _build_kind_error(array: Any, name: str, expected_kind: str) -> RowError:
    row = int(arrow.get_validity(array).argmax())
    actual, expected = describe_kind(str(get_kind(array.type))), describe_kind(expected_kind)
    return RowError(row, f"it holds {actual}, but must hold {expected} as in training.", name)


def _convert_numbers(array: Any, name: str, kind: str | None) -> Array:
    """Return the values in the unit of `kind`. None accepts any unit."""
    array = arrow.decode_dictionary(array)
    if array.null_count == len(array):
        return np.full(len(array), np.nan, np.float32)
    actual_kind = get_kind(array.type)
    if actual_kind == "category" or find_common_kind([actual_kind, kind]) == UNSUPPORTED:
        if pa.types.is_floating(array.type) and np.isnan(values := arrow.to_floats(array)).all():
            return values
        raise _build_kind_error(array, name, kind or "number")
    values = arrow.to_floats(array)
    if (actual_kind, kind) == ("date", "timestamp"):
        return values * arrow.SECONDS_PER_DAY
    return values / arrow.SECONDS_PER_DAY if (actual_kind, kind) == ("timestamp", "date") else values


def _convert_exposures(exposure: Array, label: Array | None, name: str) -> Array:
    """Return the logarithms. A row without a label is not checked, since it is dropped or refused."""
    is_valid = (exposure > 0) & (exposure < np.inf)
    is_invalid = ~is_valid if label is None else ~is_valid & np.isfinite(label)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        value = "missing" if np.isnan(exposure[row]) else f"{exposure[row]:g}"
        raise RowError(row, f"the exposure is {value}; it must be a finite number above 0.", name)
    return np.log(np.where(is_valid, exposure, 1))


def _convert_categories(array: Any, name: str) -> tuple[Array, Strings]:
    if array.null_count == len(array):
        return np.full(len(array), np.nan, np.float32), Strings.from_iterable([])
    if get_kind(array.type) == UNSUPPORTED:
        raise _build_kind_error(array, name, "category")
    try:
        return arrow.encode_categories(array)
    except pa.ArrowInvalid as error:
        raise RowError(0, f"the data from here on is damaged: {error}.", name) from None
