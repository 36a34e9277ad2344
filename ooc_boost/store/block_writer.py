"""Encoding the batches of one block as records."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ooc_boost.data.batch import Batch, Strings, Targets
from ooc_boost.fileio.byte_shuffle import pack_arrays
from ooc_boost.fileio.container import EncodedRecord
from ooc_boost.kernels.jit import Array
from ooc_boost.params.values import Codec
from ooc_boost.store.block import BOUNDS_TAG
from ooc_boost.store.columns import Columns, to_columns
from ooc_boost.store.labels import LabelSummary
from ooc_boost.store.names import unify_dictionaries
from ooc_boost.store.sorting import CATEGORY, allocate_sort_buffers, sort_columns

_STRIPE_ENTRIES = 1 << 18
_MIN_ENTRIES_PER_BOUND = 256  # With fewer per column, the bounds would add much to the block's size.


@dataclass(frozen=True)
class EncodedBlock:
    records: list[EncodedRecord]
    labels: LabelSummary


def encode_block(batches: Sequence[Batch], codec: Codec, n_old_rows: int = 0) -> EncodedBlock:
    """Sort and compress the rows of `batches` as one block.

    The label summary excludes the first `n_old_rows` rows, which the manifest already counts.
    """
    n_rows = sum(batch.n_rows for batch in batches)
    targets = _concatenate_targets([batch.targets for batch in batches])
    columns = to_columns([batch.features for batch in batches])
    directory = np.zeros((3, len(columns.ids)), np.uint32)  # each column's kind, entry count and run count
    directory[0, np.searchsorted(columns.ids, np.array(list(columns.dictionaries), np.uint64))] = CATEGORY

    # A stripe is a range of columns that is read together. Small stripes fit in the CPU cache.
    cuts = np.searchsorted(columns.starts, np.arange(0, columns.starts[-1], _STRIPE_ENTRIES))
    bounds = sorted({0, *cuts.tolist(), len(columns.ids)})
    buffers = allocate_sort_buffers(n_rows)
    extremes = np.empty((len(columns.ids), 2))
    stripes: list[EncodedRecord] = []
    dictionaries: list[EncodedRecord] = []
    for first, last in itertools.pairwise(bounds):
        arrays = _sort_stripe(columns, first, last, directory, extremes, buffers)
        stripes += [
            EncodedRecord(pack_arrays(arrays[:3], codec)),
            EncodedRecord(pack_arrays(arrays[3:], codec)),
        ]
        if not columns.dictionaries:
            continue
        run_ends = np.cumsum(directory[2, first:last])
        for column in np.flatnonzero((directory[0, first:last] == CATEGORY) & (directory[1, first:last] > 0)):
            names = columns.dictionaries[int(columns.ids[first + column])]
            lengths = arrays[2][int(run_ends[column]) - len(names) : run_ends[column]]
            dictionaries.append(EncodedRecord(pack_arrays([*_get_string_arrays(names), lengths], codec)))

    present = directory[1] > 0
    stripe_ends = np.cumsum(present, dtype=np.uint32)[np.array(bounds[1:], np.int64) - 1]
    kinds, n_entries, n_runs = directory[:, present]
    id_deltas = np.diff(columns.ids[present], prepend=np.uint64(0))
    directory_buffers = pack_arrays(
        [id_deltas, kinds.astype(np.uint8), n_entries, n_runs, stripe_ends], codec
    )
    header_records = [
        EncodedRecord(pack_arrays(_get_target_arrays(targets), codec), n_rows),
        EncodedRecord(directory_buffers, int(n_entries.sum())),
    ]
    bounds_records = []
    if 0 < _MIN_ENTRIES_PER_BOUND * len(n_entries) <= n_entries.sum():
        bounds_records.append(EncodedRecord(pack_arrays([extremes[present].ravel()], codec), BOUNDS_TAG))
    return EncodedBlock(
        [*header_records, *stripes, *dictionaries, *bounds_records],
        LabelSummary.from_targets(targets.slice(n_old_rows, n_rows)),
    )


def _sort_stripe(
    columns: Columns,
    first: int,
    last: int,
    directory: Array,
    extremes: Array,
    buffers: tuple[Array, Array, Array],
) -> list[Array]:
    """Return the outputs of `sort_columns` for columns [first, last). Update `directory` and `extremes`."""
    starts = columns.starts[first : last + 1]
    capacity = int(starts[-1] - starts[0]) + 1
    outputs: tuple[Array, Array, Array, Array] = (
        np.empty(capacity, np.uint32),
        np.empty(capacity, np.uint64),
        np.empty(capacity, np.uint16),
        np.empty(capacity, np.uint16),
    )
    stripe_directory = directory[:, first:last].copy()
    n32, n64, n_entries = sort_columns(
        columns.values, columns.rows, starts, stripe_directory, extremes[first:last], outputs, buffers
    )
    directory[:, first:last] = stripe_directory
    return [output[:size] for output, size in zip(outputs, (n32, n64, n32 + n64, n_entries), strict=True)]


def _concatenate_targets(parts: Sequence[Targets]) -> Targets:
    def concatenate(columns: Sequence[Array | None], default: float, dtype: type) -> Array | None:
        if all(column is None for column in columns):
            return None
        filled = [
            np.full(size, default) if column is None else column
            for column, size in zip(columns, sizes, strict=True)
        ]
        return np.concatenate(filled, dtype=dtype, casting="unsafe")

    labels = [part.label for part in parts if part.label is not None]
    sizes = [len(label) for label in labels]
    label = np.concatenate(labels, dtype=np.float64)
    names = None
    if any(part.label_names is not None for part in parts):
        names = unify_dictionaries(
            [part.label_names for part in parts], np.split(label, np.cumsum(sizes)[:-1])
        )
    return Targets(
        label + 0.0,  # converts -0.0 to 0.0
        concatenate([part.weight for part in parts], 1, np.float32),
        concatenate([part.offset for part in parts], 0, np.float32),
        concatenate([part.group for part in parts], 0, np.uint64),
        names,
    )


def _get_string_arrays(strings: Strings) -> list[Array]:
    return [np.diff(strings.offsets).astype(np.uint32), strings.data]


def _get_target_arrays(targets: Targets) -> list[Array]:
    columns = (targets.label, "f8"), (targets.weight, "f4"), (targets.offset, "f4"), (targets.group, "u8")
    arrays = [np.empty(0, dtype) if column is None else column for column, dtype in columns]
    return arrays + _get_string_arrays(targets.label_names or Strings.from_iterable([]))
