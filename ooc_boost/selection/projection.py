"""Which of a store's columns are the features and the label of a run."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.params import InputOptions, SelectionOptions
from ooc_boost.selection.columns import ColumnIndex, ColumnReference
from ooc_boost.store.columns import find_indices


@dataclass(frozen=True)
class Projection:
    """Named features are renumbered from 0 in the store's order. Numbered features keep their ids."""

    schema: Schema  # of the result
    label: ColumnReference | None = None  # the feature that replaces the store's label
    selected_ids: Array | None = None  # uint64, ascending; None for all but `excluded_ids`
    excluded_ids: tuple[int, ...] = ()

    @property
    def keeps_all_features(self) -> bool:
        return self.selected_ids is None and not self.excluded_ids

    @property
    def is_identity(self) -> bool:
        return self.keeps_all_features and self.label is None

    def map_ids(self, ids: Array) -> tuple[Array, Array]:
        """Return whether each of the store's feature `ids` is kept, and its id in the result."""
        if self.selected_ids is None:
            return find_indices(np.array(self.excluded_ids, np.uint64), ids) < 0, ids
        indices = find_indices(self.selected_ids, ids)
        return indices >= 0, ids if self.schema.columns is None else indices.view(np.uint64)

    def get_stored_id(self, feature_id: int) -> int:
        if self.selected_ids is None or self.schema.columns is None:
            return feature_id
        return int(self.selected_ids[feature_id])


def is_within(name: str, parent: str) -> bool:
    """Return whether the column `name` is `parent`, or an item of the struct or list `parent`."""
    return name == parent or name.startswith(f"{parent}.")


def split_names(items: Iterable[str], known: Collection[str | None]) -> list[str]:
    """Return `items`, in which "a,b" stands for two names unless it is `known`."""
    return [name for item in items for name in ([item] if item in known else map(str.strip, item.split(",")))]


def resolve_projection(
    index: ColumnIndex, inputs: InputOptions, options: SelectionOptions, base: Schema | None
) -> Projection:
    """Return the projection that the settings ask for. `base` is the schema of the model to continue."""
    schema = index.schema
    names = [column.name for column in schema.columns or ()]
    base_names = {column.name for column in (base and base.columns) or ()}
    label_name = inputs.label
    if label_name is None and base is not None and base.label in set(names) - base_names:
        label_name = base.label
    label = _resolve_label(index, label_name)

    # Columns that ingest left out or gave a role are no features already.
    absent = [
        *schema.input_options.get("ignore", ()),
        schema.label,
        schema.weight,
        schema.offset,
        schema.group,
    ]
    ignored = [name for name in split_names(inputs.ignore, [*names, *absent]) if name not in absent]
    excluded = _resolve_ids(index, ignored, "--ignore")
    chosen = _resolve_ids(index, split_names(options.feature, names), "--feature")
    if label is not None:
        if label.feature_id in chosen:
            raise InputError(f"{label.name!r} is the label, so it cannot be a --feature too.")
        excluded.add(label.feature_id)
    if not chosen:
        implied = [
            options.fold_column,
            options.time_column,
            *(base.input_options.get("ignore", ()) if base else ()),
        ]
        for name in set(filter(None, implied)) - base_names:
            excluded.update(_find_ids(index, name))

    if schema.columns is None:
        if not chosen:
            return Projection(schema, excluded_ids=tuple(sorted(excluded)))
        ids = sorted(chosen - excluded)
    else:
        ids = sorted((chosen or set(range(len(names)))) - excluded)
        if len(ids) == len(names):
            return Projection(schema)
        schema = _project_schema(schema, ids, label)
    if not ids:
        raise InputError("No feature is left. Check --feature and --ignore.")
    return Projection(schema, label, np.array(ids, np.uint64))


def _resolve_label(index: ColumnIndex, name: str | None) -> ColumnReference | None:
    if name is None or name == index.schema.label:
        return None
    if index.schema.columns is None:
        raise InputError("The store's features have no names, so --label cannot choose one. Ingest a table.")
    column = index.require(name, "--label")
    if column.role not in ("feature", "label"):
        raise InputError(f"{name!r} is the store's {column.role}, so it cannot be the label. Ingest again.")
    return column if column.role == "feature" else None


def _find_ids(index: ColumnIndex, name: str) -> list[int]:
    """Return the id of the feature `name`, or those of the items of the struct or list `name`."""
    if (column := index.find(name)) is not None:
        return [column.feature_id] if column.role == "feature" else []
    return [id_ for id_, item in enumerate(index.schema.columns or ()) if is_within(item.name, name)]


def _resolve_ids(index: ColumnIndex, names: Iterable[str], flag: str) -> set[int]:
    ids = set()
    for name in names:
        if not (found := _find_ids(index, name)):
            role = index.require(name, flag).role
            raise InputError(f"{flag} names {name!r}, which was ingested as the {role} and is no feature.")
        ids.update(found)
    return ids


def _get_list_name(name: str, names: Collection[str]) -> str:
    """Return the name of the list whose item the column `name` is, or else `name`."""
    parent, _, index = name.rpartition(".")
    return parent if index.isdecimal() and f"{parent}.0" in names else name


def _project_schema(schema: Schema, ids: Sequence[int], label: ColumnReference | None) -> Schema:
    """The other columns are recorded as ignored, so that continuing the model does not add them."""
    columns = schema.columns or ()
    kept = set(ids) | ({label.feature_id} if label else set())
    ignored = [*schema.input_options.get("ignore", ())]
    names = {column.name for column in columns}
    left_out = {
        _get_list_name(column.name, names): None for id_, column in enumerate(columns) if id_ not in kept
    }
    for id_ in ids:
        # A schema could not tell a list without some items from a shorter one.
        if (name := _get_list_name(columns[id_].name, names)) in left_out:
            raise InputError(f"Only the whole list {name!r} can be a feature or be left out, not some items.")
    ignored += left_out
    if label is not None:
        ignored += filter(None, [schema.label])
        schema = replace(
            schema, label=label.name, label_kind="text" if label.kind == "category" else "number"
        )
    return replace(
        schema,
        columns=tuple(columns[id_] for id_ in ids),
        input_options=schema.input_options | {"ignore": ignored},
    )
