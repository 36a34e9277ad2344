"""Parquet files and directories."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.data.batch import check_row_count
from ooc_boost.errors import InputError
from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.sources import arrow
from ooc_boost.sources.delta.deletions import LiveRows
from ooc_boost.sources.input_files import InputFile, map_files
from ooc_boost.sources.listing import check_unchanged
from ooc_boost.sources.parquet.file import FOOTER_GROWTH, ParquetFile
from ooc_boost.sources.parquet.rows import Load, RowReader
from ooc_boost.sources.parts import ConvertedRows
from ooc_boost.sources.source import FileRange, ReadTask, ScanContext, ScanOptions
from ooc_boost.sources.table.nesting import (
    EMPTY_LIST,
    UNSUPPORTED,
    Leaf,
    find_leaves,
    flatten,
    get_kind,
    is_wrapped,
    list_parents,
)
from ooc_boost.sources.table.schema_inference import (
    check_names,
    describe_kind,
    drop_index_columns,
    find_common_kind,
    is_named,
)
from ooc_boost.sources.table.source import TableSource
lazy from ooc_boost.fileio.remote.paths import RemotePath
lazy from ooc_boost.fileio.remote.read_ahead import Planner
lazy from ooc_boost.sources.parquet import read_plan

_TYPICAL_RUN_BYTES = 170 << 20  # excluding those pages, so that an error can suggest a sufficient limit
_SAMPLE_ROWS = 256
_FOOTERS_IN_FLIGHT = 16  # of remote files
_BYTES_PER_BATCH = 80 << 20  # with less, batches would be short
_MIN_READER_BYTES = 32 << 20
_Layout = tuple[tuple[str, Leaf], ...]


class ParquetSource(TableSource):
    _BYTES_PER_THREAD = 26 << 20

    def __init__(self, input_files: list[InputFile], scan_options: ScanOptions) -> None:
        super().__init__(input_files, scan_options)
        self._n_rows = dict.fromkeys(input_files, 0)
        layouts: dict[_Layout, list[InputFile]] = {}
        kept_types: dict[str, list[Any]] = {name: [] for name in scan_options.keep}
        large_readers: dict[str, int] = {}
        previous, largest_footer = None, 0
        files = [file for file in input_files if file.size]
        for file, parquet in zip(files, map_files(_read_footer, files, _FOOTERS_IN_FLIGHT), strict=True):
            parquet.rename_columns(self._register_file(file, parquet.schema.names))
            self._n_rows[file] = _count_live_rows(file, sum(parquet.group_sizes))
            for name, size in parquet.large_readers.items():
                large_readers[name] = max(size, large_readers.get(name, 0))
            largest_footer = max(largest_footer, parquet.metadata.serialized_size)
            if previous is None or not parquet.schema.equals(previous, check_metadata=True):
                leaves = self._find_leaves(parquet)
                previous = (
                    None if any(leaf.kind == EMPTY_LIST for leaf in leaves.values()) else parquet.schema
                )
                same_layout_files = layouts.setdefault(tuple(leaves.items()), [])
                for name in kept_types.keys() & parquet.schema.names:
                    data_type = parquet.schema.field(name).type
                    kept_types[name].append(
                        data_type.value_type if pa.types.is_dictionary(data_type) else data_type
                    )
            same_layout_files.append(file)
        self._set_schema(self._merge_layouts(layouts))
        self._converter.keep_types = {
            name: _unify_types(types) for name, types in kept_types.items() if types
        }
        # Some writers put a whole column in one page, which can only be read at once.
        self._page_bytes = max((large_readers.get(name, 0) for name in self._converter.roots), default=0)
        reader_bytes = _MIN_READER_BYTES + self._page_bytes + FOOTER_GROWTH * largest_footer
        reader_bytes += sum(rows.nbytes for rows in map(_get_live_rows, files) if rows is not None)
        self.min_memory = reader_bytes + self._estimate_base_memory()

    @property
    def estimated_rows(self) -> int:
        return sum(self._n_rows[file] for file in self._input_files)

    def _create_planner(self, scan_context: ScanContext) -> Planner:
        files = {file.path: file for file in self._input_files[scan_context.first_file :]}
        first_path = next(iter(files))

        def plan_object(path: RemotePath) -> list[list[range]]:
            if path.size <= read_plan.WHOLE_OBJECT_BYTES:
                return [[range(path.size)]]
            first_row = scan_context.first_row if path == first_path else 0
            return read_plan.plan_column_reads(
                self._open(replace(files[path], path=path)), path.size, first_row
            )

        return plan_object

    def _open(self, file: InputFile) -> ParquetFile:
        parquet = _open_parquet(file)
        parquet.rename_columns(self._renames[file])
        parquet.select_columns(self._converter.roots, self._scan_options.keep, self._converter.numeric)
        return parquet

    def _find_leaves(self, parquet: ParquetFile) -> dict[str, Leaf]:
        check_names(parquet.schema.names, str(parquet.path))
        categorical = arrow.get_categorical_columns(parquet.schema)
        named: list[tuple[str, Leaf]] = []
        for field in parquet.schema:
            is_ignored = self._scan_options.is_training and field.name in self._scan_options.options.ignore
            if is_ignored and is_wrapped(field.type) and parquet.large_readers.get(field.name):
                named.append((field.name, Leaf(field.name, EMPTY_LIST)))  # Its pages need not fit in memory.
            elif field.name in categorical and get_kind(field.type) not in (None, UNSUPPORTED):
                named.append((field.name, Leaf(field.name, "category")))
            else:
                named += find_leaves(
                    field, self._sample_column(parquet, field.name), self._known_names
                ).items()
        check_names((name for name, _ in named), str(parquet.path))
        return drop_index_columns(dict(named), arrow.get_index_columns(parquet.schema), self._scan_options)

    def _sample_column(self, parquet: ParquetFile, name: str) -> Iterator[Any]:
        """Yield a column's first rows. This happens before any job has planned its memory."""
        size = parquet.large_readers.get(name, 0)
        if (budget := self._scan_options.budget) is not None and size:
            budget.with_future_requirement(size + _TYPICAL_RUN_BYTES).require(
                size, f"read the pages of column {name!r} in {parquet.path}"
            )
        yield from parquet.read_column(name, _SAMPLE_ROWS)

    def _merge_layouts(self, layouts: dict[_Layout, list[InputFile]]) -> dict[str, Leaf]:
        variants_by_name: dict[str, list[tuple[Leaf, list[InputFile]]]] = {}
        for leaves, files in layouts.items():
            for name, leaf in leaves:
                variants_by_name.setdefault(name, []).append((leaf, files))
        return {
            name: Leaf(variants[0][0].root, self._resolve_kind(name, variants))
            for name, variants in variants_by_name.items()
        }

    def _resolve_kind(self, name: str, variants: list[tuple[Leaf, list[InputFile]]]) -> str | None:
        kinds = {leaf.kind for leaf, _ in variants}
        if len(kinds) == 1 or find_common_kind(kinds) != UNSUPPORTED:
            return find_common_kind(kinds)
        # Writers give a column of nulls any type.
        examples = {
            leaf.kind: file
            for leaf, files in variants
            if leaf.kind
            and (file := next((one for one in files if self._has_values(one, leaf.root, name)), None))
        }
        if find_common_kind(examples) != UNSUPPORTED or UNSUPPORTED in examples:
            return find_common_kind(examples)
        options = self._scan_options.options
        is_settled = is_named(name, (*options.ignore, *options.categorical)) or name == options.group
        if self._scan_options.schema is None and not is_settled:
            listed = " and ".join(f"{describe_kind(kind)} in {file.path}" for kind, file in examples.items())
            raise InputError(f"Column {name!r} holds {listed}. {self._format_hint([name])}")
        return "category"

    def _create_tasks(self, scan_context: ScanContext) -> tuple[Generator[ReadTask], int]:
        max_in_flight = max(
            2, min(scan_context.workers.n_threads + 1, scan_context.memory // _BYTES_PER_BATCH)
        )
        return self._iter_batch_tasks(scan_context, max_in_flight), max_in_flight

    def _iter_batch_tasks(self, scan_context: ScanContext, max_in_flight: int) -> Generator[ReadTask]:
        with closing(ScratchFile(scan_context.scratch)) as scratch:
            reader = RowReader(
                scan_context.workers,
                scan_context.memory - self._page_bytes,
                max_in_flight,
                self._converter.n_features,
                scratch,
            )
            for file_index, file in islice(enumerate(self._input_files), scan_context.first_file, None):
                if not (n_rows := self._n_rows[file]):
                    continue
                first_row = scan_context.first_row if file_index == scan_context.first_file else 0
                stop = n_rows if first_row >= n_rows else first_row
                with closing(reader.iter_loads(self._open(file), first_row)) as iter_loads:
                    # `first_row` counts live rows, so with deletions the loads may start before it.
                    for file_start, file_stop, load in iter_loads:
                        start, stop = (_count_live_rows(file, row) for row in (file_start, file_stop))
                        yield (
                            FileRange(file_index, file.size * stop // n_rows, start),
                            partial(self._read, load, file, file_start, stop - start),
                        )
                if file.is_local:  # An object would take a request; `read_batches` checks them together.
                    check_unchanged([file])
                check_row_count(n_rows, stop, f"Reading {file.path}")

    def _read(self, load: Load, file: InputFile, file_start: int, row_count: int) -> ConvertedRows:
        columns = load()
        if (live_rows := _get_live_rows(file)) is not None:
            columns = live_rows.select(columns, file_start)
        part = self._convert(columns, file)
        check_row_count(row_count, part.n_read, f"Reading {file.path}")
        return part

    def _has_values(self, file: InputFile, root: str, name: str) -> bool:
        parquet = _open_parquet(file)
        parquet.rename_columns(self._renames[file])
        for array in self._sample_column(parquet, root):
            for _, flat in flatten(root, array, {name, *list_parents(name)}):
                is_float = pa.types.is_floating(flat.type)
                if not np.isnan(arrow.to_floats(flat)).all() if is_float else flat.null_count < len(flat):
                    return True
        return False


def _open_parquet(file: InputFile) -> ParquetFile:
    parquet = ParquetFile(file.path)
    if file.table_file is not None:
        parquet.rename_columns(file.table_file.table.column_names)
    return parquet


def _read_footer(file: InputFile) -> ParquetFile:
    """Open `file`, and read all that inferring the schema usually needs."""
    parquet = _open_parquet(file)
    parquet.measure_large_readers()
    return parquet


def _get_live_rows(file: InputFile) -> LiveRows | None:
    return None if file.table_file is None else file.table_file.live_rows


def _count_live_rows(file: InputFile, row_count: int) -> int:
    """Return how many of the first `row_count` rows of `file` are not deleted."""
    live_rows = _get_live_rows(file)
    return row_count if live_rows is None else live_rows.count_before(row_count)


def _unify_types(types: list[Any]) -> Any:
    """Return one type for a passthrough column whose type differs between files, or else string."""
    try:
        schemas = [pa.schema([("column", data_type)]) for data_type in types]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.large_string()
