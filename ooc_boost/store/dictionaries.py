"""Merging the category dictionaries of the batches in a block, so that each name is in memory once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ooc_boost.data.batch import Batch, Dense, Strings
from ooc_boost.data.strings import concatenate_dictionaries, encode_strings
from ooc_boost.kernels.jit import Array

_LABEL_ID = -1  # stands for the text label among feature ids


@dataclass(frozen=True)
class _CodedColumn:
    """The present values of one categorical column in one batch."""

    batch_index: int
    values: Array  # a writable 1-D view that contains the codes
    indices: Array  # of the codes in `values`
    rows: Array  # of the codes, from the first row of the block
    names: Strings


def get_dictionaries(batch: Batch) -> list[Strings]:
    label_names = batch.targets.label_names
    return [*batch.features.dictionaries.values(), *([] if label_names is None else [label_names])]


def merge_dictionaries(batches: Sequence[Batch]) -> tuple[list[Batch], Array]:
    """Return copies of `batches` that share one dictionary per column, without unused names.

    Also returns int64[rows]: the total size of the distinct names in each row and the rows before it.
    """
    copies = list(map(_copy_codes, batches))
    columns: dict[int, list[_CodedColumn]] = defaultdict(list)
    row_count = 0
    for batch_index, batch in enumerate(copies):
        for feature_id, values, indices, rows, names in _iterate_codes(batch):
            columns[feature_id].append(_CodedColumn(batch_index, values, indices, row_count + rows, names))
        row_count += batch.n_rows
    new_bytes = np.zeros(row_count, np.int64)
    for feature_id, parts in columns.items():
        merged = _merge_column(parts, new_bytes)
        for part in parts:
            batch = copies[part.batch_index]
            if feature_id == _LABEL_ID:
                copies[part.batch_index] = replace(batch, targets=replace(batch.targets, label_names=merged))
            else:
                batch.features.dictionaries[feature_id] = merged
    return copies, new_bytes.cumsum()


def _copy_codes(batch: Batch) -> Batch:
    features, targets = batch.features, batch.targets
    features = replace(features, values=features.values.copy("F"), dictionaries=dict(features.dictionaries))
    return Batch(features, targets if targets.label is None else replace(targets, label=targets.label.copy()))


def _iterate_codes(batch: Batch) -> Iterator[tuple[int, Array, Array, Array, Strings]]:
    """Yield each categorical column's feature id, and the fields of `_CodedColumn` after `batch_index`."""
    features, targets = batch.features, batch.targets
    if targets.label is not None and targets.label_names is not None:
        rows = np.arange(batch.n_rows)
        yield _LABEL_ID, targets.label, rows, rows, targets.label_names
    if isinstance(features, Dense):
        for feature_id, names in features.dictionaries.items():
            column = features.get_column(feature_id)
            rows = np.flatnonzero(~np.isnan(column))
            yield feature_id, column, rows, rows, names
        return
    order = features.ids.argsort(kind="stable")
    sorted_ids = features.ids[order]
    for feature_id, names in features.dictionaries.items():
        start, stop = sorted_ids.searchsorted(np.array([feature_id, feature_id + 1], np.uint64))
        entries = order[start:stop]
        yield (
            feature_id,
            features.values,
            entries,
            features.row_starts.searchsorted(entries, "right") - 1,
            names,
        )


def _merge_column(parts: Sequence[_CodedColumn], new_bytes: Array) -> Strings:
    """Recode `parts` in place, and add each name's size to `new_bytes` at the row of its first occurrence."""
    names, starts = concatenate_dictionaries([part.names for part in parts])
    items = [
        part.values[part.indices].astype(np.int32) + start for part, start in zip(parts, starts, strict=True)
    ]
    codes, merged = encode_strings(names.offsets, names.data, np.concatenate(items))
    for part, part_codes in zip(parts, np.split(codes, np.cumsum(list(map(len, items)))[:-1]), strict=True):
        part.values[part.indices] = part_codes
    # Codes are assigned in order of first occurrence.
    first_entries = np.maximum.accumulate(codes).searchsorted(np.arange(len(merged)))
    new_bytes[np.concatenate([part.rows for part in parts])[first_entries]] += np.diff(merged.offsets)
    return merged
