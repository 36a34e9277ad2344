"""The fingerprint and the per-feature counts of training data, which a model records.

Both are sums over rows, so they do not depend on the codec, block boundaries, threads or ranks. A store's
`data_id` cannot serve, since it hashes compressed blocks.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import xxhash

from ooc_boost.boosting.folds import Folds
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.data.batch import Targets
from ooc_boost.data.strings import compute_keys
from ooc_boost.data.vocabulary import UNKNOWN, Vocabulary
from ooc_boost.kernels.jit import Array, kernel, uint64
from ooc_boost.model.training_record import FeatureCounts
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.store.block import Block, Stripe
from ooc_boost.store.columns import find_indices
from ooc_boost.store.rank_partition import get_first_row, get_local_range
from ooc_boost.store.sorting import CATEGORY

# Hashing all feature values would take a pass over the store in every run. Above this many entries, only
# those of evenly spaced windows of rows are hashed. Changing these constants changes the fingerprints.
_MAX_HASHED_ENTRIES = 1 << 22
_WINDOW_COUNT = 4
_WINDOW_ROWS = 1024
_MAX_UNNAMED_FEATURES = 10_000  # with counts in a model: the most frequent ones
_TASK_BYTES = 24 << 20  # a decoded stripe, its keys and a block's directory


@dataclass(frozen=True)
class _BlockProfile:
    row_count: int
    hash_sum: int
    ids: Array
    present_counts: Array
    unmatched_counts: dict[int, int]


def profile_data(
    spec: TrainingSpec, context: ExecutionContext, feature_ids: Array, vocabularies: Mapping[int, Vocabulary]
) -> tuple[str, FeatureCounts]:
    """Return the fingerprint of the rows of `spec`, and their counts. This is a collective.

    `feature_ids` are the ascending ids of the features that have a value in the store.
    """
    store = spec.store
    if store.schema.columns is not None:
        feature_ids = np.arange(len(store.schema.columns), dtype=np.uint64)
    # A vocabulary below the limit has every category of the data.
    truncated = {
        feature_id: vocabulary
        for feature_id, vocabulary in sorted(vocabularies.items())
        if spec.initial_model is not None or len(vocabulary) >= spec.params.max_categories
    }
    present_counts = np.zeros(len(feature_ids), np.int64)
    totals = np.zeros(2 + len(truncated), np.uint64)  # rows, hashes, then each feature's unmatched rows
    block_indices = get_local_range(store, context.communicator, store.n_blocks)
    max_in_flight = max(1, min(context.workers.n_threads + 1, context.budget.free_bytes // _TASK_BYTES))
    profiles = context.workers.map(
        lambda block_index: _profile_block(spec, block_index, truncated), block_indices, max_in_flight
    )
    with closing(profiles):
        for profile in profiles:
            indices = find_indices(feature_ids, profile.ids)
            present_counts[indices[indices >= 0]] += profile.present_counts[indices >= 0]
            unmatched = (profile.unmatched_counts.get(feature_id, 0) for feature_id in truncated)
            totals += np.array([profile.row_count, profile.hash_sum, *unmatched], np.uint64)
    context.communicator.allreduce_sum(present_counts)
    context.communicator.allreduce_sum(totals.view(np.int64))
    if store.schema.columns is None and len(feature_ids) > _MAX_UNNAMED_FEATURES:
        frequent = np.sort(np.argsort(-present_counts, kind="stable")[:_MAX_UNNAMED_FEATURES])
        feature_ids, present_counts = feature_ids[frequent], present_counts[frequent]
    row_count, hash_sum, *unmatched_totals = totals.tolist()
    columns = [(column.name, column.kind) for column in store.schema.columns or ()]
    unmatched_counts = {key: count for key, count in zip(truncated, unmatched_totals, strict=True) if count}
    return (
        xxhash.xxh3_64_hexdigest(ascii((columns, row_count, hash_sum)).encode()),
        FeatureCounts(row_count, feature_ids, present_counts, unmatched_counts),
    )


def _profile_block(
    spec: TrainingSpec, block_index: int, vocabularies: Mapping[int, Vocabulary]
) -> _BlockProfile:
    store = spec.store
    block = store.get_block(block_index)
    start = get_first_row(store) + int(store.row_starts[block_index])
    rows = np.arange(start, start + block.n_rows)
    targets = block.read_targets()
    is_selected = np.ones(block.n_rows, np.bool_)
    if spec.folds is not None and spec.folds.rows is not None:
        subset = Folds(rows=spec.folds.rows)
        is_selected = subset.assign_rows(start, start + block.n_rows, store.n_rows, targets.group, 0) == 0
    row_keys = (_mix_bits(rows.view(np.uint64)) | np.uint64(1)) * is_selected
    hash_sum = int(row_keys @ _hash_targets(targets))
    if store.n_entries > _MAX_HASHED_ENTRIES:
        row_keys *= rows % -(-store.n_rows // _WINDOW_COUNT) < _WINDOW_ROWS
    if row_keys.any():
        hash_sum += sum(_hash_stripe(block, stripe, row_keys) for stripe in block.iter_stripes())
    ids = block.directory.ids
    present_counts, unmatched_counts = _count_values(block, is_selected, vocabularies)
    hash_sum += int(_mix_bits(ids) @ present_counts.view(np.uint64))
    return _BlockProfile(int(is_selected.sum()), hash_sum % 2**64, ids, present_counts, unmatched_counts)


def _count_values(
    block: Block, is_selected: Array, vocabularies: Mapping[int, Vocabulary]
) -> tuple[Array, dict[int, int]]:
    """Return the entry count of each column of `block`, and the unmatched counts, in the selected rows.

    Stripes are decoded only if some, but not all, rows are selected.
    """
    directory = block.directory
    present_counts = directory.n_entries.astype(np.int64) * is_selected.any()
    if not is_selected.any():
        return present_counts, {}
    selected_counts = {}  # by feature id, then by index in its dictionary
    for stripe in () if is_selected.all() else block.iter_stripes():
        run_counts = _sum_by_run(stripe, is_selected.astype(np.uint64)).view(np.int64)
        columns = directory.ids.searchsorted(stripe.ids)
        present_counts[columns] = np.add.reduceat(run_counts, stripe.run_starts[:-1])
        for column in np.flatnonzero(stripe.kinds == CATEGORY):
            runs = slice(*stripe.run_starts[column : column + 2])
            selected_counts[int(stripe.ids[column])] = run_counts[runs]
    unmatched_counts = {}
    for feature_id, vocabulary in vocabularies.items():
        names, counts = block.read_categories(feature_id)
        is_unmatched = vocabulary.lookup_codes(names) == UNKNOWN
        unmatched_counts[feature_id] = int(selected_counts.get(feature_id, counts)[is_unmatched].sum())
    return present_counts, unmatched_counts


def _hash_targets(targets: Targets) -> Array:
    """Return a uint64 for each row. Of query ids, only the boundaries between groups count."""
    assert targets.label is not None
    if targets.label_names is None:
        keys = _mix_bits(targets.label.view(np.uint64))
    else:
        keys = _mix_bits(compute_keys(targets.label_names))[targets.label.astype(np.intp)]
    for column in (targets.weight, targets.offset):
        if column is not None:
            keys = _mix_bits(keys ^ column.view(np.uint32))
    if targets.group is not None:
        keys += np.append(True, targets.group[1:] != targets.group[:-1])
    return keys


def _hash_stripe(block: Block, stripe: Stripe, row_keys: Array) -> int:
    """Return the sum of hash(feature id, value) * row key over the entries of `stripe`, modulo 2^64."""
    run_keys = _sum_by_run(stripe, row_keys)
    runs = np.flatnonzero(run_keys != 0)
    values = stripe.values[runs]
    value_keys = values.view(np.uint64)
    bounds = runs.searchsorted(stripe.run_starts)
    for column in np.flatnonzero(stripe.kinds == CATEGORY):
        span = slice(*bounds[column : column + 2])
        names, _ = block.read_categories(int(stripe.ids[column]))
        value_keys[span] = compute_keys(names)[values[span].astype(np.intp)]
    value_keys ^= np.repeat(_mix_bits(stripe.ids), np.diff(bounds))
    return int(_mix_bits(value_keys) @ run_keys[runs])


def _sum_by_run(stripe: Stripe, row_values: Array) -> Array:
    """Return for each run of `stripe` the sum of the uint64 `row_values` of its rows, modulo 2^64."""
    sums = np.empty(len(stripe.values), np.uint64)
    _fill_run_sums(stripe.entry_starts, stripe.rows, row_values, sums)
    return sums


@kernel
def _fill_run_sums(entry_starts: Array, rows: Array, row_values: Array, sums: Array) -> None:
    for run in range(uint64(len(sums))):
        total = uint64(0)
        for entry in range(uint64(entry_starts[run]), uint64(entry_starts[run + uint64(1)])):
            total += row_values[rows[entry]]
        sums[run] = total


def _mix_bits(words: Array) -> Array:
    """Return the SplitMix64 hash of each uint64."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(multiplier)
    words ^= words >> np.uint64(31)
    return words
