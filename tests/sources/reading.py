"""Reading a whole source into plain Python values."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ooc_boost.data.batch import Dense
from ooc_boost.errors import InputError
from ooc_boost.params import InputOptions
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.sources import open_source

MIB = 1 << 20
_REQUEST = ("schema", "extend", "with_targets", "keep", "columns")


@dataclass
class Read:
    source: object
    source_batches: list

    @property
    def schema(self):
        return self.source.schema

    @property
    def kinds(self):
        return {column.name: column.kind for column in self.schema.columns}

    @property
    def n_rows(self):
        return sum(source_batch.batch.n_rows for source_batch in self.source_batches)

    @property
    def matrix(self):
        return np.concatenate([source_batch.batch.features.values for source_batch in self.source_batches])

    @property
    def columns(self):
        """Each column's values by name: numbers, text, and None for missing."""
        columns = {}
        for source_batch in self.source_batches:
            table = source_batch.batch.features
            for feature, values in zip(table.ids.tolist(), table.values.T, strict=True):
                named = columns.setdefault(self.schema.get_feature_name(feature), [])
                named += decode_values(values, table.dictionaries.get(feature))
        return columns

    @property
    def rows(self):
        """Each sparse row as a dict."""
        rows = []
        for source_batch in self.source_batches:
            sparse = source_batch.batch.features
            assert not isinstance(sparse, Dense)
            entries = list(zip(sparse.ids.tolist(), sparse.values.tolist(), strict=True))
            rows += [
                dict(entries[a:b]) for a, b in zip(sparse.row_starts, sparse.row_starts[1:], strict=False)
            ]
        return rows

    def get_target(self, role):
        values = []
        for source_batch in self.source_batches:
            targets = source_batch.batch.targets
            values += decode_values(getattr(targets, role), targets.label_names if role == "label" else None)
        return values

    @property
    def labels(self):
        return self.get_target("label")


def decode_values(values, names):
    texts = None if names is None else [name.decode() for name in names.tolist()]
    assert texts is None or len(set(texts)) == len(texts)
    return [
        None if value != value else value if texts is None else texts[int(value)] for value in values.tolist()
    ]


def open_test_source(data, **settings):
    request = {name: settings.pop(name) for name in _REQUEST if name in settings}
    return open_source(data, InputOptions(**settings), **request)


def read_source(source, memory=64 * MIB, threads=2, start=(0, 0)):
    with ThreadPool(threads) as workers, tempfile.TemporaryDirectory() as scratch:
        return Read(source, list(source.read_batches(workers, memory, Path(scratch), start)))


def read(data, memory=64 * MIB, threads=2, start=(0, 0), **settings):
    return read_source(open_test_source(data, **settings), memory, threads, start)


def get_error_message(data, **settings):
    with pytest.raises(InputError) as caught:
        read(data, **settings)
    return str(caught.value)


def write_text_file(directory, content, name="data.svm"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_parquet_file(directory, columns, name="data.parquet", **options):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def get_public_file(name):
    if not (directory := os.environ.get("OOC_BOOST_DATA")):
        pytest.skip("OOC_BOOST_DATA is not set")
    return Path(directory, name)
