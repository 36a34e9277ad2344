"""Finding a column by name, and reading its values in row order."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT, Batch, Dense, Strings, Targets
from ooc_boost.data.schema import Schema
from ooc_boost.data.strings import take_strings, to_indices
from ooc_boost.errors import InputError, suggest_name
from ooc_boost.kernels.jit import Array
from ooc_boost.selection.operations import Numbers, Text, round_values
from ooc_boost.store.block import Block, Stripe

TARGET_ROLES = ("label", "weight", "offset", "group")
_SECONDS_PER_DAY = 86_400
_NO_NAMES = Strings.from_iterable([])


@dataclass(frozen=True)
class ColumnReference:
    name: str
    kind: str  # as in `Column`
    role: str = "feature"  # or one of TARGET_ROLES
    feature_id: int = -1
    absent_is_zero: bool = False


class ColumnIndex:
    """The features and targets of `schema` by name. `width` is the column count of arrays, or 0."""

    def __init__(self, schema: Schema, width: int = 0) -> None:
        self.schema = schema
        self._width = width
        self._feature_ids = {column.name: index for index, column in enumerate(schema.columns or ())}
        # Targets that were given apart from the features are named by their role.
        self._roles = {
            getattr(schema, role) or role: role
            for role in reversed(TARGET_ROLES)
            if getattr(schema, role) or role not in self._feature_ids
        }

    def find(self, name: str) -> ColumnReference | None:
        schema = self.schema
        if (role := self._roles.get(name)) is not None:
            is_text = role == "label" and schema.label_kind == "text"
            return ColumnReference(name, "category" if is_text else "number", role)
        if schema.columns is None:
            feature_id = int(name.removeprefix("f")) if re.fullmatch(r"f?[0-9]{1,20}", name) else 2**64
            if feature_id >= (self._width or 2**64):
                return None
            return ColumnReference(name, "number", "feature", feature_id, schema.absent_is_zero)
        if name not in self._feature_ids:
            return None
        column = schema.columns[self._feature_ids[name]]
        is_zero = schema.absent_is_zero and not column.categorical
        return ColumnReference(name, column.kind, "feature", self._feature_ids[name], is_zero)

    def require(self, name: str, flag: str) -> ColumnReference:
        """Return the column `name`, or raise InputError for the setting `flag` that names it."""
        if (column := self.find(name)) is not None:
            return column
        if name in self.schema.input_options.get("ignore", ()):
            hint = " It was ignored at ingest: ingest the sources again with it."
        elif self.schema.columns is None:
            hint = " Its features are named f0, f1 and so on."
        else:
            names = [*self._feature_ids, *filter(None, (getattr(self.schema, role) for role in TARGET_ROLES))]
            shown = ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)
            hint = suggest_name(name, names) or f" Its columns are {shown}."
        raise InputError(f"{flag} names the column {name!r}, which the data lacks.{hint}")


class ColumnReader(ABC):
    """The columns of some consecutive rows. Each is decoded once. Not thread-safe."""

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count
        self._columns: dict[ColumnReference, Numbers | Text] = {}

    @property
    @abstractmethod
    def targets(self) -> Targets: ...

    @abstractmethod
    def _read_feature(self, column: ColumnReference) -> tuple[Array, Strings]:
        """Return a new float64[rows] with NaN for absent entries, and the sorted names of categories."""

    def read_probe(self, column: ColumnReference, literals: Array) -> Numbers | Text | None:
        """Return values for which a comparison with `literals` has every result that it has for the rows.

        None means that reading the column itself is no more expensive.
        """
        return None

    def read_stored(self, column: ColumnReference) -> tuple[Array, Strings]:
        """Return the float64 values of `column` in the store's units, and the names that they index."""
        if column.role == "feature":
            values, names = self._read_feature(column)
            return np.where(np.isnan(values), 0.0, values) if column.absent_is_zero else values, names
        values = getattr(self.targets, column.role)
        if values is None:
            raise InputError(f"The data has no {column.role}, so {column.name!r} names no column.")
        return values.astype(np.float64), self.targets.label_names or _NO_NAMES

    def read(self, column: ColumnReference) -> Numbers | Text:
        """Return the values of `column`, with dates in seconds."""
        if column not in self._columns:
            values, names = self.read_stored(column)
            is_text = column.kind == "category"
            self._columns[column] = (
                Text(to_indices(values), names) if is_text else _to_numbers(column, values)
            )
        return self._columns[column]


def _to_numbers(column: ColumnReference, values: Array) -> Numbers:
    if column.kind == "date":
        return Numbers(values * _SECONDS_PER_DAY)
    return Numbers(values, {"feature": FLOAT32_EXACT_LIMIT, "label": 0.0}.get(column.role, np.inf))


def find_column_index(block: Block, feature_id: int) -> int | None:
    """Return the index of a feature in the block's directory, or None if it has no entry there."""
    ids = block.directory.ids
    index = int(ids.searchsorted(np.uint64(feature_id)))
    return index if index < len(ids) and ids[index] == feature_id else None


def locate_column(block: Block, column_index: int) -> tuple[int, int]:
    """Return the index of the stripe that has a column of the directory, and the column's index there."""
    bounds = block.directory.stripe_bounds
    stripe_index = int(bounds.searchsorted(column_index, "right")) - 1
    return stripe_index, column_index - int(bounds[stripe_index])


class BlockColumns(ColumnReader):
    """Reads only the stripes of the columns that are requested."""

    def __init__(self, block: Block) -> None:
        super().__init__(block.n_rows)
        self._block = block
        self._last_stripe: tuple[int, Stripe] | None = None

    @cached_property
    def targets(self) -> Targets:
        return self._block.read_targets()

    def _read_runs(self, column_index: int, *, with_rows: bool) -> tuple[Array, Array, Array]:
        """Return the distinct values of a column, the entry offsets of their runs, and the stripe's rows."""
        stripe_index, index = locate_column(self._block, column_index)
        last = self._last_stripe
        if last is None or last[0] != stripe_index or (with_rows and not len(last[1].rows)):
            last = self._last_stripe = (
                stripe_index,
                self._block.read_stripe(stripe_index, with_rows=with_rows),
            )
        stripe = last[1]
        start, stop = stripe.run_starts[index : index + 2].tolist()
        return stripe.values[start:stop], stripe.entry_starts[start : stop + 1], stripe.rows

    def _read_feature(self, column: ColumnReference) -> tuple[Array, Strings]:
        values = np.full(self.row_count, np.nan)
        if (index := find_column_index(self._block, column.feature_id)) is None:
            return values, _NO_NAMES
        distinct, offsets, rows = self._read_runs(index, with_rows=True)
        values[rows[offsets[0] : offsets[-1]]] = distinct.repeat(np.diff(offsets))
        is_text = column.kind == "category"
        return values, self._block.read_categories(column.feature_id)[0] if is_text else _NO_NAMES

    def _read_bounds(self, column_index: int) -> Array:
        """Return the minimum and the maximum of a numeric column."""
        if self._block.has_bounds:
            return np.asarray(self._block.read_bounds()[column_index])
        return self._read_runs(column_index, with_rows=False)[0][[0, -1]]

    def read_probe(self, column: ColumnReference, literals: Array) -> Numbers | Text | None:
        if column.role != "feature":
            return None
        index = find_column_index(self._block, column.feature_id)
        has_absent = index is None or self._block.directory.n_entries[index] < self.row_count
        if column.kind == "category":
            names = self._block.read_categories(column.feature_id)[0]
            return Text(np.arange(-int(has_absent), len(names)), names)
        points = np.empty(0)
        bounds = _to_numbers(column, points if index is None else self._read_bounds(index))
        if len(bounds.values):
            points = np.union1d(bounds.values, literals.clip(*bounds.values))
            points = round_values(np.append(points, (points[1:] + points[:-1]) / 2), bounds.rounding_limit)
        if has_absent:
            points = np.append(points, 0.0 if column.absent_is_zero else np.nan)
        return Numbers(points, bounds.rounding_limit)


class BatchColumns(ColumnReader):
    """The columns of a batch from a source, whose dictionaries may be unsorted."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch.n_rows)
        self._batch = batch

    @property
    def targets(self) -> Targets:
        return self._batch.targets

    def read_stored(self, column: ColumnReference) -> tuple[Array, Strings]:
        values, names = super().read_stored(column)
        if column.kind != "category":
            return values, names
        order = np.array(sorted(range(len(names)), key=names.tolist().__getitem__), np.int64)
        return Text(to_indices(values), names).map_names(order.argsort(), np.nan), take_strings(names, order)

    def _read_feature(self, column: ColumnReference) -> tuple[Array, Strings]:
        features = self._batch.features
        values = np.full(self.row_count, np.nan)
        matches = np.flatnonzero(features.ids == column.feature_id)
        if not isinstance(features, Dense):
            values[features.row_starts.searchsorted(matches, "right") - 1] = features.values[matches]
        elif len(matches):
            values[:] = features.values[:, matches[0]]
        return values, features.dictionaries.get(column.feature_id, _NO_NAMES)
