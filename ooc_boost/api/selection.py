"""Applying the settings that choose rows, features and a label: before ingest, and on the open store."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ooc_boost import ingestion
from ooc_boost.api.context import PathArgument
from ooc_boost.api.model_loading import TYPICAL_WORKING_BYTES
from ooc_boost.api.stores import Store, choose_scratch_directory, get_store_path
from ooc_boost.errors import InputError, NoRowsError, OocBoostError
from ooc_boost.ingestion.fingerprints import resolve_requested_paths
from ooc_boost.params import InputOptions, SelectionOptions, Settings
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.selection.columns import ColumnIndex
from ooc_boost.selection.projection import is_within, resolve_projection, split_names
from ooc_boost.selection.row_filter import RowFilter
from ooc_boost.selection.syntax import list_names, parse_expression
from ooc_boost.selection.view import RowSelection, SelectedStore
from ooc_boost.sources import is_file_argument
from ooc_boost.store.manifest import MANIFEST, Manifest
from ooc_boost.store.reader import BlockSource


def needs_fold_rule(settings: Settings) -> bool:
    """Return whether folds depend on the values of the rows."""
    options = settings.selection
    names = options.valid_where, options.fold_column, options.time_column
    return names != (None, None, None) or settings.params.fold_by == "stratified"


def validate_selection(settings: Settings) -> None:
    """Raise InputError for settings that choose the held-out rows in two ways."""
    options, params = settings.selection, settings.params
    is_given = {
        "--valid-where": options.valid_where is not None,
        "--fold-column": options.fold_column is not None,
        "--time-column": options.time_column is not None,
        f"--fold-by {params.fold_by}": params.fold_by
        not in ("hash", options.fold_column and "group", options.time_column and "time"),
    }
    flags = [flag for flag, value in is_given.items() if value]
    if options.valid_where is not None and params.valid_fraction is not None:
        flags.insert(1, "--valid-fraction")
    if len(flags) > 1:
        raise InputError(f"{flags[0]} and {flags[1]} both choose the rows that are held out. Give only one.")


def _list_used_columns(options: SelectionOptions) -> list[str]:
    """Return the columns that filters and folds read. This checks the syntax of the expressions."""
    names = [name for name in (options.fold_column, options.time_column) if name is not None]
    for text, flag in (options.where, "--where"), (options.valid_where, "--valid-where"):
        if text is not None:
            names += list_names(parse_expression(text, flag))
    return names


def _replace_inputs(context: ExecutionContext, **changes: Any) -> ExecutionContext:
    settings = context.settings
    return replace(context, settings=replace(settings, inputs=replace(settings.inputs, **changes)))


def resolve_ingest(
    data: Any, store: PathArgument | None, context: ExecutionContext
) -> tuple[PathArgument | None, ExecutionContext]:
    """Return the `store` argument and the context with which to open or ingest `data`.

    The store keeps the columns that filters and folds read, even if they are ignored as features. A current
    store of the same files is used if the run can select its columns from it.
    """
    validate_selection(context.settings)
    used_names = _list_used_columns(context.settings.selection)
    if get_store_path(data) is not None:
        return store, _replace_inputs(context, label=None, ignore=())

    def remove_used_names(items: Any) -> tuple[str, ...]:
        def is_used(name: str) -> bool:
            return any(is_within(used_name, name) for used_name in used_names)

        result = []
        for item in items:
            parts = split_names([item], used_names)
            result += [part for part in parts if not is_used(part)] if any(map(is_used, parts)) else [item]
        return tuple(result)

    context = _replace_inputs(context, ignore=remove_used_names(context.settings.inputs.ignore))
    if (base := context.base_schema) is not None:
        options = base.input_options | {"ignore": remove_used_names(base.input_options.get("ignore", ()))}
        return store, replace(context, base_schema=replace(base, input_options=options))
    if not is_file_argument(data) or context.communicator.size > 1:
        return store, context
    own_path = ingestion.get_default_store_path(data, context.settings.inputs)
    paths = [own_path, *sorted(own_path.parent.glob("*"))] if store is None else [Path(store).expanduser()]
    for path in paths:
        if (stored_context := _match_store(data, path, context, used_names)) is not None:
            return None if store is None and path == own_path else path, stored_context
    return store, context


def _match_store(
    data: Any, path: Path, context: ExecutionContext, used_names: list[str]
) -> ExecutionContext | None:
    """Return `context` with the label and ignored columns of the store at `path`, if the run can use it.

    It must have the rows and features of a new ingest, so that earlier runs change neither.
    """
    try:
        manifest = Manifest.try_load(path / MANIFEST) if os.access(path / MANIFEST, os.R_OK) else None
    except OocBoostError:
        return None
    if manifest is None or manifest.requested != resolve_requested_paths(data):
        return None
    inputs, stored = context.settings.inputs, Settings.read(manifest.options).inputs
    stored_context = _replace_inputs(context, label=stored.label, ignore=stored.ignore)
    if (stored.label, stored.ignore) == (inputs.label, inputs.ignore):
        return context
    names = [column.name for column in manifest.schema.columns or ()]
    ignored = split_names(inputs.ignore, names)
    chosen = split_names(context.settings.selection.feature, names)
    lacking = set(manifest.schema.input_options.get("ignore", ()))
    if inputs.label != stored.label:
        # These options change the values of features, and not those of a label.
        is_changed = stored.missing is not None or manifest.schema.absent_is_zero
        if inputs.label not in names or manifest.dropped_rows or is_changed:
            return None
        lacking.add(stored.label)
        stored_context = _replace_inputs(stored_context, drop_unlabelled=stored.drop_unlabelled)
    if any(is_within(name, parent) for name in (*chosen, *used_names) for parent in lacking):
        return None
    if not all(item in lacking or any(is_within(name, item) for name in names) for item in ignored):
        return None
    if not names or not (chosen or lacking.issubset(ignored)):
        return None
    return None if ingestion.find_stale_reason(manifest, data, path, stored_context) else stored_context


@contextmanager
def open_selection(data: Any, reader: BlockSource, context: ExecutionContext) -> Iterator[BlockSource]:
    """Yield the view of `reader`, the store of `data`, that the settings choose, or else `reader` itself."""
    settings = context.settings
    options, inputs = settings.selection, settings.inputs
    index = ColumnIndex(reader.schema, reader.manifest.n_columns)
    if get_store_path(data) is None and reader.schema.columns is None:
        inputs = InputOptions()  # The reader of such a source has checked them.
    ingest_ignored = reader.manifest.options.get("ignore", ())
    inputs = replace(inputs, ignore=tuple(name for name in inputs.ignore if name not in ingest_ignored))
    projection = resolve_projection(index, inputs, options, context.base_schema)
    if projection.is_identity and options.where is None and not needs_fold_rule(settings):
        yield reader
        return
    if isinstance(data, Store) and data.features is not None:
        if options.feature:
            raise InputError("The store is a subset of features already. Give that or --feature, not both.")
        names = (name if isinstance(name, str) else _get_name(reader, name) for name in data.features)
        projection = resolve_projection(
            index, inputs, replace(options, feature=tuple(names)), context.base_schema
        )
    for name, flag in (options.fold_column, "--fold-column"), (options.time_column, "--time-column"):
        if name is not None and index.require(name, flag).role == "feature" and not options.feature:
            context.reporter.log_info(
                f"{name!r} divides the rows, so it is no feature unless --feature lists it."
            )
    if projection.label is not None and reader.manifest.dropped_rows:
        context.reporter.warn(
            f"The store lacks {reader.manifest.dropped_rows:,} rows that had no {reader.schema.label!r} at "
            f"ingest, although they may have a {projection.label.name!r}."
        )
    row_filter = None if options.where is None else RowFilter(options.where, "--where", index)
    selection = RowSelection(projection, row_filter, inputs.drop_unlabelled)
    with ExitStack() as stack:
        scratch = choose_scratch_directory(reader, context)
        # If the scan lacks memory, its error names a limit that also suffices for training.
        scan_context = replace(context, budget=context.budget.with_future_requirement(TYPICAL_WORKING_BYTES))
        view = stack.enter_context(closing(SelectedStore(reader, selection, scratch, scan_context)))
        has_mask = isinstance(data, Store) and data.rows is not None
        if has_mask and (view.n_rows < reader.n_rows or needs_fold_rule(settings)):
            raise InputError(
                "A subset of rows cannot be filtered again, or divided into folds by its values. "
                "Use the whole store, and choose its rows with --where."
            )
        yield view


def _get_name(reader: BlockSource, feature_id: int) -> str:
    columns = reader.schema.columns
    return columns[feature_id].name if columns and 0 <= feature_id < len(columns) else f"f{feature_id}"


def report_selected_rows(store: BlockSource, stored_row_count: int, context: ExecutionContext) -> None:
    """Print how many of the stored rows the selection `store` has, and raise if it has none."""
    where = context.settings.selection.where
    if not store.n_rows:
        cause = "has a label" if where is None else f"has a label and satisfies --where {where!r}"
        raise NoRowsError(f"None of the {stored_row_count:,} rows {cause}.")
    if store.n_rows < stored_row_count or where is not None:
        context.reporter.log_info(f"Selected {store.n_rows:,} of {stored_row_count:,} rows.")
