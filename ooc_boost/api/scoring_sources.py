"""Rows for a model to score, from files, memory or a store, read under the model's schema."""

from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ooc_boost.api.filtered_source import open_filtered_source, report_filtered_rows
from ooc_boost.api.stores import Store, get_store_path
from ooc_boost.boosting.folds import Folds
from ooc_boost.data.batch import Batch, Dense, Sparse, Targets
from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.params import InputOptions
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.progress import Reporter
from ooc_boost.scoring.scorer import check_width
from ooc_boost.selection.block import SelectedBlock
from ooc_boost.selection.columns import BlockColumns, ColumnIndex
from ooc_boost.selection.projection import Projection
from ooc_boost.selection.row_filter import RowFilter
from ooc_boost.selection.view import RowSelection
from ooc_boost.sources import Source, SourceFile, open_source
from ooc_boost.sources.parts import ROLES, ConvertedRows
from ooc_boost.sources.source import FileRange, ReadTask, ScanContext, ScanOptions
from ooc_boost.store.manifest import MANIFEST, Manifest
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.rebuild import BYTES_PER_ENTRY, to_batch

_EMPTY_BATCH = Batch(Dense(np.empty(0, np.uint64), np.empty((0, 0), np.float32)), Targets())


@dataclass(frozen=True, kw_only=True)
class _StoreScanContext(ScanContext):
    reader: StoreReader


class StoreSource(Source):
    """The rows of a store as a `Source`. Rows that are not selected are dropped like unlabelled ones."""

    def __init__(
        self,
        data: Store,
        schema: Schema,
        columns: Collection[int] | None,
        *,
        where: str | None = None,
        label: str | None = None,
        drop_unlabelled: bool = False,
    ) -> None:
        """`label` replaces the store's label if it names one of the store's features."""
        self._path = data.path
        self._subset = Folds(rows=data.rows)
        self.schema = schema
        with StoreReader(data.path) as reader:
            self._subset.validate_store(reader)
            self._model_ids = _map_feature_ids(schema, reader.schema, data.path)
            self._total_bytes = reader.n_bytes
            self._row_count = reader.n_rows
            self.min_memory = reader.memory + BYTES_PER_ENTRY * int(reader.block_entries.max())
            index = ColumnIndex(reader.schema, reader.manifest.n_columns)
            max_block_rows = int(np.diff(reader.row_starts).max())
        self._selected_ids = None if columns is None else np.array(sorted(columns), np.uint64)
        if self._model_ids is not None:
            is_selected = self._model_ids >= 0 if columns is None else np.isin(self._model_ids, list(columns))
            self._selected_ids = np.flatnonzero(is_selected).view(np.uint64)
        label_column = None if label is None or index.schema.columns is None else index.find(label)
        if label_column is not None and label_column.role != "feature":
            label_column = None
        # Without names in its schema, the projection keeps the store's feature ids.
        projection = Projection(Schema(), label_column, self._selected_ids)
        row_filter = None if where is None else RowFilter(where, "--where", index)
        self._selection = RowSelection(projection, row_filter, drop_unlabelled)
        self._has_selection = any(part is not None for part in (data.rows, row_filter, label_column))
        self.min_memory += row_filter.bytes_per_row * max_block_rows if row_filter else 0
        # Ingest has checked the query groups.
        options = InputOptions(drop_unlabelled=self._has_selection)
        super().__init__([], ScanOptions(options, schema, with_targets=False))

    @property
    def files(self) -> list[SourceFile]:
        """One entry that identifies the data: the manifest, with the row subset as a suffix."""
        manifest = (self._path / MANIFEST).resolve()
        rows = self._subset.rows
        subset = xxhash.xxh3_64_hexdigest(np.packbits(rows).data) if isinstance(rows, np.ndarray) else rows
        return [SourceFile(f"{manifest}#{subset}", manifest.stat().st_size, manifest.stat().st_mtime_ns)]

    @property
    def total_bytes(self) -> int:
        return self._total_bytes

    @property
    def estimated_rows(self) -> int:
        return self._row_count

    def _iter_converted_rows(
        self, scan_context: ScanContext
    ) -> Generator[tuple[FileRange, int, ConvertedRows]]:
        with StoreReader(self._path) as reader:
            yield from super()._iter_converted_rows(_StoreScanContext(**vars(scan_context), reader=reader))

    def _create_tasks(self, scan_context: ScanContext) -> tuple[Generator[ReadTask], int]:
        assert isinstance(scan_context, _StoreScanContext)
        reader = scan_context.reader
        tasks = (
            (
                FileRange(0, self._total_bytes * (block_index + 1) // reader.n_blocks),
                partial(self._read_block, reader, block_index),
            )
            for block_index in range(reader.n_blocks)
        )
        return tasks, max(1, min(scan_context.workers.n_threads + 1, scan_context.memory // self.min_memory))

    def _read_block(self, reader: StoreReader, block_index: int) -> ConvertedRows:
        block = reader.get_block(block_index)
        mask = None
        if self._has_selection:
            start, stop = reader.row_starts[block_index : block_index + 2].tolist()
            is_in_subset = self._subset.assign_rows(start, stop, reader.n_rows, None, 0) == 0
            mask = self._selection.select_rows(reader, block_index, BlockColumns(block), is_in_subset)
            if not mask.any():
                return ConvertedRows(_EMPTY_BATCH, labelled=mask)
            block = SelectedBlock(
                block, self._selection.projection, None if mask.all() else mask, block_index
            )
        batch = to_batch(block, self._selected_ids)
        features = self._renumber_features(batch.features)
        targets = batch.targets
        if self.schema.offset is None:
            targets = replace(targets, offset=None)
        return ConvertedRows(Batch(features, targets), labelled=mask)

    def finish(self, output_rows: int, step: str, reporter: Reporter, prefix: str = "") -> None:
        super().finish(output_rows, step, reporter, prefix)
        if self._selection.row_filter is not None:
            report_filtered_rows(self, reporter)

    def _renumber_features(self, features: Dense | Sparse) -> Dense | Sparse:
        if self._model_ids is None:
            return features
        ids = self._model_ids[features.ids].view(np.uint64)
        renumbered = (
            (int(self._model_ids[stored_id]), names) for stored_id, names in features.dictionaries.items()
        )
        dictionaries = {feature: names for feature, names in renumbered if feature >= 0}
        if isinstance(features, Sparse):
            return replace(features, ids=ids, dictionaries=dictionaries)
        order = np.argsort(ids)
        return Dense(ids[order], features.values.T[order].T, dictionaries)

    def _format_location(self, file: int, row: int) -> str:
        with StoreReader(self._path) as reader:
            return reader.locate(row)


def _map_feature_ids(schema: Schema, stored: Schema, path: Path) -> Array | None:
    """Return the id in `schema`, or -1, of each of the store's columns, or None if the ids are equal."""
    if (schema.columns is None) != (stored.columns is None) or schema.absent_is_zero < stored.absent_is_zero:
        raise InputError(
            f"The store {path} was ingested from another kind of input, or with another --absent, "
            "than the model's data. Ingest it as the training data was."
        )
    if schema.offset is not None and stored.offset is None:
        raise InputError(f"The model needs the offset {schema.offset!r}, which the store {path} lacks.")
    if schema.columns is None or stored.columns is None or schema.columns == stored.columns:
        return None
    kinds = {column.name: column.kind for column in stored.columns}
    for column in schema.columns:
        if (kind := kinds.get(column.name)) != column.kind:
            found = "is missing" if kind is None else f"is of the kind {kind}, not {column.kind},"
            raise InputError(f"The model's feature {column.name!r} {found} in the store {path}.")
    ids = {column.name: index for index, column in enumerate(schema.columns)}
    return np.array([ids.get(column.name, -1) for column in stored.columns], np.int64)


def find_renamed_targets(schema: Schema, options: InputOptions, *, with_targets: bool) -> dict[str, Any]:
    """Return, by role, the target columns that `options` name in place of those of `schema`."""
    if schema.columns is None:
        return {}
    names = {role: getattr(options, role) for role in (ROLES if with_targets else ("offset",))}
    names["offset"] = options.exposure or options.offset
    names = {role: name for role, name in names.items() if name not in (None, getattr(schema, role))}
    if "offset" in names and (options.exposure is not None) != schema.has_exposure:
        flag, other_flag = ("--offset", "--exposure") if schema.has_exposure else ("--exposure", "--offset")
        raise InputError(f"The model cannot take {flag}, as it was not trained with it. Use {other_flag}.")
    features = {column.name for column in schema.columns}
    for role, name in names.items():
        if name in features:
            raise InputError(f"Column {name!r} is a feature of the model, so it cannot be the {role}.")
    return names


def open_scoring_source(
    schema: Schema,
    feature_count: int,
    data: Any,
    context: ExecutionContext,
    *,
    with_targets: bool,
    keep: Sequence[str] = (),
    columns: Iterable[int] | None = None,
) -> Source:
    """Open the rows of `data` that `where` selects, under `schema`.

    An array must have `feature_count` columns, unless that is 0.
    """
    inputs, where = context.settings.inputs, context.settings.selection.where
    selected_ids = None if columns is None else frozenset(columns)
    targets = find_renamed_targets(schema, inputs, with_targets=with_targets)
    schema = replace(schema, **targets)

    def open_rows(schema: Schema, feature_ids: Collection[int] | None) -> Source:
        return open_source(
            data,
            inputs,
            schema=schema,
            with_targets=with_targets,
            keep=keep,
            columns=feature_ids,
            budget=context.budget,
        )

    if (path := get_store_path(data)) is None:
        if where is None:
            source = open_rows(schema, selected_ids)
        else:
            source = open_filtered_source(
                data, schema, selected_ids, open_rows, context, with_targets=with_targets
            )
        if source.is_dense_array and feature_count:
            check_width(source.n_columns, feature_count)
        return source
    for role in targets.keys() - {"label"}:
        if getattr(Manifest.load(path / MANIFEST).schema, role) != targets[role]:
            raise InputError(f"The store {path} was made with another --{role}. Use the source files.")
    if keep:
        raise InputError("--keep needs the source files: a store holds only features and targets.")
    return StoreSource(
        data if isinstance(data, Store) else Store(path),
        schema,
        selected_ids,
        where=where,
        label=schema.label if with_targets else None,
        drop_unlabelled=inputs.drop_unlabelled,
    )
