"""Generated data files, written in chunks and cached in a directory."""

import hashlib
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from ooc_boost.runtime.thread_pool import ThreadPool
from tools.bench.generators import Chunk
from tools.bench.job import GROUP, LABEL
from tools.bench.shapes import SHAPES, Shape

_CHUNK_VALUES = 2**23
_MAX_CHUNK_ROWS = 2**18
_FILE_ROWS = 2**21
_MAX_HELD_OUT_ROWS = 500_000


@dataclass(frozen=True)
class Dataset:
    name: str
    n_rows: int
    directory: Path

    @property
    def shape(self) -> Shape:
        return SHAPES[self.name]

    @property
    def train(self) -> Path:
        """A directory of Parquet files, or one text file, since LightGBM cannot read several."""
        return self.directory / ("train" if self.shape.format == "parquet" else f"train.{self.shape.format}")

    @property
    def held_out(self) -> Path:
        return self.directory / f"held_out.{self.shape.format}"


def ensure_dataset(
    name: str, data_directory: Path, n_rows: int | None, seed: int, row_group_rows: int | None, n_threads: int
) -> Dataset:
    """Return the files of the shape `name` in `data_directory`, generating them if they do not exist."""
    shape = SHAPES[name]
    n_rows = n_rows or shape.n_rows
    # A sample goes into the name, so that files from a generator that has changed since are not reused.
    sample = shape.generate(np.random.default_rng(seed), np.random.default_rng(seed), 16)
    values = sample.entries or [column.to_numpy(False) for column in (sample.columns or {}).values()]
    cache_key = repr([row_group_rows, *(array.tolist() for array in (sample.label, *values))]).encode()
    dataset = Dataset(
        name, n_rows, data_directory / f"{name}-{n_rows}-{hashlib.sha256(cache_key).hexdigest()[:8]}"
    )
    if dataset.directory.exists():
        return dataset
    print(f"Writing {n_rows:,} rows to {dataset.directory}", file=sys.stderr)
    data_directory.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".unfinished-", dir=data_directory) as parent,
        ThreadPool(n_threads) as thread_pool,
    ):
        temporary = Dataset(name, n_rows, Path(parent, name))
        temporary.directory.mkdir()
        n_held_out = min(max(n_rows // 5, 1000), _MAX_HELD_OUT_ROWS)
        for stream, (path, size) in enumerate([(temporary.train, n_rows), (temporary.held_out, n_held_out)]):
            _write_rows(shape, path, size, (seed, stream), row_group_rows, thread_pool)
        temporary.directory.rename(dataset.directory)
    return dataset


def _write_rows(
    shape: Shape,
    path: Path,
    n_rows: int,
    seed: tuple[int, int],
    group_rows: int | None,
    thread_pool: ThreadPool,
) -> None:
    chunk_rows = min(_CHUNK_VALUES // shape.values_per_row, _MAX_CHUNK_ROWS)
    starts = range(0, n_rows, chunk_rows)

    def generate_chunk(start: int) -> Chunk:
        model_rng = np.random.default_rng(seed[0])
        rng = np.random.default_rng([*seed, start, 1])
        return shape.generate(model_rng, rng, min(chunk_rows, n_rows - start))

    if shape.format == "libsvm":
        with path.open("wb") as file:
            file.writelines(thread_pool.map(lambda start: _format_libsvm(generate_chunk(start)), starts))
        return
    tables = thread_pool.map(lambda start: _to_table(generate_chunk(start), start), starts)
    if shape.format == "csv":
        first_table = next(tables)
        with csv.CSVWriter(path, first_table.schema) as writer:
            for table in chain([first_table], tables):
                writer.write_table(table)
        return
    if path.suffix:
        _write_parquet(path, tables, group_rows or chunk_rows)
        return
    path.mkdir()
    chunks_per_file = -(-max(_FILE_ROWS, group_rows or 0) // chunk_rows)
    for file_index in range(-(-len(starts) // chunks_per_file)):
        _write_parquet(
            path / f"part-{file_index:04}.parquet", islice(tables, chunks_per_file), group_rows or chunk_rows
        )


def _to_table(chunk: Chunk, first_row: int) -> pa.Table:
    group = {} if chunk.group is None else {GROUP: chunk.group + first_row}
    return pa.table({LABEL: chunk.label, **group, **(chunk.columns or {})})


def _write_parquet(path: Path, tables: Iterator[pa.Table], group_rows: int) -> None:
    pending = next(tables)
    dictionary_columns = [field.name for field in pending.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(path, pending.schema, use_dictionary=dictionary_columns) as writer:
        for table in tables:
            while len(pending) >= group_rows:
                writer.write_table(pending[:group_rows], group_rows)
                pending = pending[group_rows:]
            pending = pa.concat_tables([pending, table])
        writer.write_table(pending, group_rows)


def _format_libsvm(chunk: Chunk) -> pa.Buffer:
    if chunk.entries is None:
        matrix = np.column_stack(list((chunk.columns or {}).values()))
        n_rows, n_columns = matrix.shape
        row_starts = np.arange(n_rows + 1) * n_columns
        indices = np.tile(np.arange(n_columns), n_rows)
        values = matrix.ravel()
    else:
        row_starts, indices, values = chunk.entries
    labels, index_texts, value_texts = (
        pc.cast(numbers, pa.string()) for numbers in (chunk.label, indices, values)
    )
    pairs = pa.ListArray.from_arrays(row_starts, pc.binary_join_element_wise(index_texts, value_texts, ":"))
    lines = pc.binary_join_element_wise(labels, " ", pc.binary_join(pairs, " "), "\n", "")
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]
