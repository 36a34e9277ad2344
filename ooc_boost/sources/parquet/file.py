"""One Parquet file: its schema, the cost of its columns, and their record batches."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

# pyarrow.parquet exports the same class, but loads 16 MiB of cloud file systems with it.
from pyarrow._parquet import ParquetReader

from ooc_boost.errors import InputError
from ooc_boost.fileio.locations import Location
from ooc_boost.sources import arrow
from ooc_boost.sources.parquet import costs
from ooc_boost.sources.parquet.costs import BUFFER_BYTES, WIDTHS, WINDOW_ROWS, ColumnMemory
from ooc_boost.sources.parquet.pages import PositionalRead
lazy from ooc_boost.fileio.remote.connections import map_requests
lazy from ooc_boost.fileio.remote.paths import RemoteFile

FOOTER_GROWTH = 10  # parsed bytes for each stored byte
LARGE_CHUNK_BYTES = 4 << 20  # the pages of a smaller column chunk fit in any reader's memory
_COPIES_OF_NESTED_VALUES = 3  # Arrow's array, its levels, and the flattened columns
_MICROSECONDS_PER_DAY = 86_400_000_000
_JULIAN_START = -2_440_588 * _MICROSECONDS_PER_DAY
_UNSIGNED_EXCESS = (2**32 * _MICROSECONDS_PER_DAY + 2**64 // 1000) % 2**64


@dataclass(frozen=True)
class FileColumn:
    """A top-level column that is selected for reading."""

    name: str
    leaves: list[int]  # its indices in the file's flat numbering
    is_kept: bool  # written to the output as it is
    has_fixed_width: bool
    dtype: Any  # for a feature of plain numbers, a float type that holds them; else None


class ParquetFile:
    def __init__(self, path: Location) -> None:
        self.path = path
        self._reader = self._open()
        self.metadata = self._reader.metadata
        with self._translate_errors():
            self.schema = self._file_schema = self._reader.schema_arrow
        self.columns: list[FileColumn] = []
        self._renames: Mapping[str, str] = {}
        self._coded: set[int] = set()  # the leaves that are read as dictionary arrays
        self._int96: list[str] = []
        self._large_readers: dict[str, int] | None = None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, MemoryError):
                raise
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(f"Cannot read {self.path} as Parquet: {cause}.") from None

    def _open(self, metadata: Any = None, as_dictionary: Collection[int] = ()) -> Any:
        reader = ParquetReader(arrow.POOL)
        with self._translate_errors():
            reader.open(
                pa.OSFile(bytes(self.path), memory_pool=arrow.POOL)
                if isinstance(self.path, Path)
                else pa.PythonFile(RemoteFile(self.path), "r"),
                metadata=metadata,
                read_dictionary=list(as_dictionary) or None,
                buffer_size=BUFFER_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # nanoseconds wrap around after the year 2262
                page_checksum_verification=True,
                arrow_extensions_enabled=False,
            )
        return reader

    @contextmanager
    def _open_positional(self) -> Iterator[PositionalRead]:
        path = self.path
        with self._translate_errors():
            if isinstance(path, Path):
                with path.open("rb", buffering=0) as file:
                    yield partial(os.pread, file.fileno())
            else:
                yield lambda size, offset: bytes(path.read_range(offset, size))

    def rename_columns(self, renames: Mapping[str, str]) -> None:
        """Apply `renames`, from the current names to new ones, to the schema and to all batches."""
        if renames:
            earlier = {old: renames.get(new, new) for old, new in self._renames.items()}
            self._renames = {**renames, **earlier}
            fields = [field.with_name(renames.get(field.name, field.name)) for field in self.schema]
            self.schema = pa.schema(fields, self.schema.metadata)

    @cached_property
    def _file_leaves(self) -> dict[str, list[int]]:
        leaves: dict[str, list[int]] = {}
        for index, path in enumerate(self._reader.column_paths):
            leaves.setdefault(path[0], []).append(index)
        return leaves

    @cached_property
    def _leaves(self) -> dict[str, list[int]]:
        return {self._renames.get(name, name): leaves for name, leaves in self._file_leaves.items()}

    @cached_property
    def group_sizes(self) -> list[int]:
        """Row counts. Some writers leave the total in the footer at 0, so it is not used."""
        return [self.metadata.row_group(group).num_rows for group in range(self.metadata.num_row_groups)]

    def read_column(self, name: str, batch_rows: int) -> Iterator[Any]:
        for group in range(self.metadata.num_row_groups):
            yield from (batch.column(0) for batch in self.read_batches(group, self._leaves[name], batch_rows))

    def select_columns(self, names: Collection[str], keep: Collection[str], numeric: Collection[str]) -> None:
        """Set the columns for `estimate_costs` and `read_groups`.

        `numeric` ones are needed only as features.
        """
        # With no column at all there would be no row count.
        selected = {name for name in self._leaves if name in names} or {*list(self._leaves)[:1]}
        large_groups = [
            group for group, size in enumerate(self.group_sizes) if size > 4096 or (size and not group)
        ]
        requested = set()
        for name, data_type in zip(self.schema.names, self.schema.types, strict=True):
            if name not in selected:
                continue
            leaves, is_plain = self._leaves[name], arrow.is_plain(data_type)
            dtype = np.float32 if pa.types.is_float32(data_type) else np.float64
            has_fixed_width = is_plain or pa.types.is_primitive(data_type)
            self.columns.append(
                FileColumn(
                    name,
                    leaves,
                    name in keep,
                    has_fixed_width,
                    dtype if is_plain and name in numeric else None,
                )
            )
            if is_plain:
                continue
            chunks = (self.metadata.row_group(group).column(leaves[0]) for group in large_groups)
            if pa.types.is_timestamp(data_type):
                self._int96 += [name] * (self.metadata.schema.column(leaves[0]).physical_type == "INT96")
            elif arrow.contains_dictionary(data_type):
                self._coded.update(leaves)
            elif arrow.is_text(data_type) and name not in keep and all(map(_has_small_dictionary, chunks)):
                requested.add(leaves[0])
        if requested:
            self._coded |= requested
            self._reader = self._open(self.metadata, requested)

    @cached_property
    def large_readers(self) -> dict[str, int]:
        """The highest `reader_bytes` of each column with a large chunk, from its page headers."""
        return {self._renames.get(name, name): size for name, size in self.measure_large_readers().items()}

    def measure_large_readers(self) -> dict[str, int]:
        """Return `large_readers` by the names in the file. The page headers are read only once."""
        if self._large_readers is None:
            chunks_by_column = list(self._find_large_chunks())
            with self._open_positional() as pread:

                def measure(item: tuple[list[str], list[Any]]) -> int:
                    return sum(
                        costs.estimate_reader_bytes(chunk, costs.read_relevant_pages(pread, chunk))
                        for chunk in item[1]
                    )

                apply: Any = map if isinstance(self.path, Path) else map_requests
                sizes = list(apply(measure, chunks_by_column))
            self._large_readers = {}
            for (names, _), size in zip(chunks_by_column, sizes, strict=True):
                self._large_readers |= {name: max(size, self._large_readers.get(name, 0)) for name in names}
        return self._large_readers

    def _find_large_chunks(self) -> Iterator[tuple[list[str], list[Any]]]:
        """Yield the large chunks of a column in one row group, with the columns whose memory they show."""
        groups = [self.metadata.row_group(group) for group in range(self.metadata.num_row_groups)]
        if not (groups := [group for group in groups if group.total_byte_size > LARGE_CHUNK_BYTES]):
            return
        longest = max(groups, key=lambda group: group.num_rows)
        fixed_chunks: dict[object, dict[str, Any]] = {}
        for field in self._file_schema:
            is_fixed = pa.types.is_primitive(field.type)
            if is_fixed and 16 * longest.num_rows <= LARGE_CHUNK_BYTES:
                continue
            for group in [longest] if is_fixed else groups:
                chunks = map(group.column, self._file_leaves.get(field.name, ()))
                large = [chunk for chunk in chunks if chunk.total_uncompressed_size > LARGE_CHUNK_BYTES]
                if large and is_fixed and not isinstance(self.path, Path):
                    fixed_chunks.setdefault(large[0].physical_type, {})[field.name] = large[0]
                elif large:
                    yield [field.name], large
        # Each header of an object takes a request, so the largest chunk stands for all those of its type.
        for by_name in fixed_chunks.values():
            yield list(by_name), [max(by_name.values(), key=lambda chunk: chunk.total_uncompressed_size)]

    def estimate_costs(self, group: int, columns: list[FileColumn]) -> list[ColumnMemory]:
        row_group = self.metadata.row_group(group)
        result = []
        with self._open_positional() as pread:
            for column in columns:
                leaf_costs = []
                for leaf in column.leaves:
                    chunk = row_group.column(leaf)
                    width = WIDTHS.get(chunk.physical_type, 0)
                    if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
                        width = max(16, self.metadata.schema.column(leaf).length)
                    if not column.has_fixed_width:
                        width *= _COPIES_OF_NESTED_VALUES
                    leaf_costs.append(
                        costs.estimate_cost(
                            pread,
                            chunk,
                            row_group.num_rows,
                            width=width,
                            is_coded=leaf in self._coded,
                            measure=partial(self._measure_row_bytes, group, leaf),
                        )
                    )
                cost = leaf_costs[0] if len(leaf_costs) == 1 else costs.combine_costs(leaf_costs)
                result.append(replace(cost, row_bytes=cost.decoded_row_bytes) if column.is_kept else cost)
        return result

    def _measure_row_bytes(self, group: int, leaf: int) -> float:
        batches = self._open(self.metadata).iter_batches(WINDOW_ROWS, [group], [leaf], use_threads=False)
        largest = max((batch.nbytes for batch in batches), default=0)
        return largest / max(1, min(WINDOW_ROWS, self.group_sizes[group]))

    def read_groups(self, groups: list[int]) -> Any:
        leaves = [leaf for column in self.columns for leaf in column.leaves]
        with self._translate_errors():
            if any(arrow.contains_dictionary(data_type) for data_type in self.schema.types):
                # Arrow cannot read several groups' dictionaries into one nested or narrow-indexed array.
                tables = [
                    self._reader.read_row_groups([group], leaves, use_threads=False) for group in groups
                ]
                table = pa.concat_tables(tables)
            else:
                table = self._reader.read_row_groups(groups, leaves, use_threads=False)
            if table.num_rows != sum(self.group_sizes[group] for group in groups):
                raise pa.ArrowInvalid("a row group does not have the rows that its footer states")
            return self._normalize(arrow.to_single_batch(table))

    def read_batches(self, group: int, leaves: list[int], n_rows: int) -> Iterator[Any]:
        """Yield batches of `n_rows` rows, or fewer in the last. Pages are freed before that is yielded.

        Concurrent iterators must have the same `n_rows`, because Arrow's reader stores it.
        """
        n_left = self.group_sizes[group]
        batches = self._reader.iter_batches(n_rows, [group], leaves, use_threads=False)
        while n_left:
            n_expected, record_batches = min(n_rows, n_left), []
            n_left -= n_expected
            with self._translate_errors():
                while n_expected > 0 and (batch := next(batches, None)) is not None:
                    record_batches.append(batch)
                    n_expected -= batch.num_rows
                if n_expected:
                    raise pa.ArrowInvalid("a row group does not have the rows that its footer states")
                if not n_left:
                    batches.close()
                del batch
                record_batches = (
                    record_batches
                    if len(record_batches) == 1
                    else [arrow.to_single_batch(pa.Table.from_batches(record_batches))]
                )
            yield self._normalize(record_batches.pop())

    def _normalize(self, batch: Any) -> Any:
        if self._renames:
            batch = batch.rename_columns([self._renames.get(name, name) for name in batch.schema.names])
        # Spark's farthest timestamps overflow into negative fields, which Arrow reads as unsigned.
        for name in self._int96:
            if (position := batch.schema.get_field_index(name)) < 0:
                continue
            column = batch.column(position)
            ticks = arrow.get_value_buffer(column, np.int64)
            if (wrapped := ticks < _JULIAN_START).any():
                ticks = (ticks.view(np.uint64) - wrapped * np.uint64(_UNSIGNED_EXCESS)).view(np.int64)
                column = arrow.from_numpy(ticks, arrow.get_validity(column)).view(column.type)
                batch = batch.set_column(position, batch.schema.field(position), column)
        return batch


def _has_small_dictionary(chunk: Any) -> bool:
    """Return whether to read a text column as a dictionary array. Each batch has a copy of the dictionary."""
    return bool(
        chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and not any("DELTA" in encoding for encoding in chunk.encodings)
        and chunk.data_page_offset - chunk.dictionary_page_offset < 1 << 16
        and chunk.total_uncompressed_size < 2.5 * chunk.num_values
    )
