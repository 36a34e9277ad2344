"""Parquet and CSV files as the matrices that the peers take."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import csv

from tools.bench.job import GROUP, LABEL, Job

# The peers get ooc_boost's defaults, since none handles millions of categories.
MAX_CATEGORIES = 1024
MAX_CAT_TO_ONEHOT = 4


@dataclass(frozen=True)
class MatrixBatch:
    features: Any
    label: NDArray[Any]
    group: NDArray[Any] | None = None


class MatrixReader:
    """Reads files with one schema. Frequent strings become codes, and the rest are missing."""

    def __init__(self, train: str, vocabulary_file: Path) -> None:
        is_csv = train.endswith(".csv")
        schema = csv.open_csv(train).schema if is_csv else pq.read_schema(_list_files(train)[0])
        self.names = [name for name in schema.names if name not in (LABEL, GROUP)]
        strings = [name for name in self.names if pa.types.is_string(schema.field(name).type)]
        self.has_narrow_integers = any(
            pa.types.is_integer(kind) and kind.bit_width < 32 for kind in schema.types
        )
        self.is_categorical = [name in strings for name in self.names]
        if not vocabulary_file.exists():
            vocabulary_file.write_text(
                json.dumps({name: _find_frequent_values(train, name) for name in strings})
            )
        self._vocabulary = {
            name: pa.array(values) for name, values in json.loads(vocabulary_file.read_text()).items()
        }

    def iter_batches(self, path: str) -> Iterator[MatrixBatch]:
        """Yield one batch for each row group."""
        for file in map(pq.ParquetFile, _list_files(path)):
            for row_group_index in range(file.num_row_groups):
                yield self._to_matrix(file.read_row_group(row_group_index).combine_chunks().to_batches()[0])

    def _to_matrix(self, batch: pa.RecordBatch) -> MatrixBatch:
        columns = [self._to_float32(name, batch[name]) for name in self.names]
        matrix = pa.record_batch(columns, self.names).to_tensor(null_to_nan=True).to_numpy()
        group = batch[GROUP].to_numpy() if GROUP in batch.schema.names else None
        return MatrixBatch(matrix, batch[LABEL].to_numpy(), group)

    def read_all(self, path: str) -> MatrixBatch:
        if path.endswith(".csv"):
            options = csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.float32()))
            table = csv.read_csv(path, convert_options=options)
            n_rows, batches = len(table), map(self._to_matrix, table.to_batches())
        else:
            n_rows = sum(pq.read_metadata(file).num_rows for file in _list_files(path))
            batches = self.iter_batches(path)
        features = np.empty((n_rows, len(self.names)), np.float32)
        label = np.empty(n_rows, np.float32)
        groups = []
        start = 0
        for rows in batches:
            stop = start + len(rows.label)
            features[start:stop], label[start:stop] = rows.features, rows.label
            groups += [] if rows.group is None else [rows.group]
            start = stop
        return MatrixBatch(features, label, np.concatenate(groups) if groups else None)

    def _to_float32(self, name: str, column: pa.Array) -> pa.Array:
        if name in self._vocabulary:
            column = pc.index_in(column, self._vocabulary[name])
        return column.cast(pa.float32(), safe=False)


def build_xgboost_params(job: Job) -> dict[str, Any]:
    """Return the parameters of `job` under XGBoost's names."""
    return {
        "objective": job.objective,
        "tree_method": job.tree_method,
        "max_depth": job.max_depth,
        "max_bin": job.max_bin,
        "eta": job.eta,
        "max_cat_to_onehot": MAX_CAT_TO_ONEHOT,
        "nthread": job.threads,
        "eval_metric": job.metric,
        **({"num_class": job.n_classes} if job.n_classes else {}),
    }


def build_matrix_arguments(rows: MatrixBatch, reader: MatrixReader | None) -> dict[str, Any]:
    types = (
        None
        if reader is None
        else ["c" if is_categorical else "q" for is_categorical in reader.is_categorical]
    )
    return {"data": rows.features, "label": rows.label, "qid": rows.group, "feature_types": types}


def _list_files(path: str) -> list[Path]:
    return sorted(Path(path).glob("*.parquet")) or [Path(path)]


def _find_frequent_values(path: str, name: str) -> list[str]:
    counts = pc.value_counts(pq.read_table(path, columns=[name])[name].drop_null())
    top = pc.top_k_unstable(counts.field("counts"), MAX_CATEGORIES)
    return sorted(counts.field("values").take(top).to_pylist())
