"""The statistics that `inspect` shows for a store: columns, labels, shards and cached pages."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import numpy as np

from ooc_boost.binning.categories import find_frequent_categories
from ooc_boost.binning.feature_stats import FeatureStats, compute_feature_stats
from ooc_boost.ingestion.fingerprints import find_changed_sources
from ooc_boost.ingestion.shard_contents import get_shard_readers, summarize_shard
from ooc_boost.kernels.jit import Array
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import MIB
from ooc_boost.store.block import FIRST_STRIPE, Block, Stripe
from ooc_boost.store.cleanup import count_unpublished_bytes
from ooc_boost.store.columns import find_indices
from ooc_boost.store.derived import list_page_cache_entries
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.reference import count_changed_rows
from ooc_boost.store.sorting import CATEGORY

_BYTES_PER_THREAD = 48 * MIB
_BYTES_PER_SHOWN_COLUMN = 1000
_COMMON_NAMES = 3
_LABEL_BINS = 10


def describe_store(store: StoreReader, context: ExecutionContext, max_columns: int) -> dict[str, Any]:
    """Return a JSON-serializable description of `store` with at most `max_columns` columns.

    These are the first columns of a table, or else the features with the most entries.
    """
    manifest = store.manifest
    feature_stats = compute_feature_stats(store, context.workers, context.budget)
    if store.schema.columns is None:
        ids = feature_stats.ids[np.argsort(-feature_stats.n_entries, kind="stable")]
    else:
        ids = np.arange(len(store.schema.columns), dtype=np.uint64)
    n_columns = len(ids)
    ids = np.sort(ids[:max_columns])
    budget = context.budget.subtract(feature_stats.memory + _BYTES_PER_SHOWN_COLUMN * len(ids))
    budget.require(_BYTES_PER_THREAD, f"describe {len(ids):,} columns")
    n_threads = min(context.workers.n_threads, budget.free_bytes // _BYTES_PER_THREAD)
    context = ExecutionContext(
        context.settings, budget, context.workers.limit_threads(n_threads), context.reporter
    )
    return {
        "store": str(store.path),
        "format_version": manifest.format_version,
        "rows": store.n_rows,
        "dropped_rows": manifest.dropped_rows,
        "entries": store.n_entries,
        "blocks": store.n_blocks,
        "bytes": store.n_bytes,
        "codec": manifest.codec,
        "block_rows": manifest.block_rows,
        "source_files": len(manifest.sources),
        "table_versions": manifest.table_versions,
        "changed_sources": find_changed_sources(manifest),
        "kept_bins": manifest.reference and count_changed_rows(manifest.reference)._asdict(),
        "absent": "zero" if store.schema.absent_is_zero else "missing",
        **{role: getattr(store.schema, role) for role in ("weight", "group", "offset")},
        "label": _describe_label(store, context),
        "n_columns": n_columns,
        "columns": _describe_columns(store, feature_stats, ids, context),
        "shards": [_describe_shard(store, index) for index in range(len(manifest.shards))],
        "pages": [
            {
                "folder": str(entry.directory),
                "bytes": entry.n_bytes,
                "last_used": datetime.fromtimestamp(int(entry.directory.stat().st_mtime), UTC).isoformat(),
            }
            for entry in list_page_cache_entries(store.path, store.shard_directories)
            if entry.layout.exists()
        ],
        "unpublished_bytes": count_unpublished_bytes(store.path),
    }


def _describe_shard(store: StoreReader, shard_index: int) -> dict[str, Any]:
    entry = store.manifest.shards[shard_index]
    contents = summarize_shard(store, shard_index)
    return {
        "path": str(contents.path),
        **{name: value for name, value in asdict(entry).items() if name not in ("path", "relative")},
        "files": len(get_shard_readers(store, shard_index)),
        "blocks": contents.n_blocks,
        "bytes": contents.n_bytes,
    }


def _describe_label(store: StoreReader, context: ExecutionContext) -> dict[str, Any]:
    """Count rows by label if there are few labels, and otherwise in equal-width bins."""
    labels = store.manifest.labels
    histogram = None
    if (
        labels.low is not None
        and labels.high is not None
        and not 0 < len(labels.counts or ()) <= 2 * _LABEL_BINS
    ):
        steps = np.linspace(0, 1, _LABEL_BINS + 1)
        edges = np.maximum.accumulate(labels.low * (1 - steps) + labels.high * steps)

        def count_block_labels(block_index: int) -> Array:
            label = store.get_block(block_index).read_targets().label
            assert label is not None
            return np.bincount(np.searchsorted(edges[1:-1], label, "right"), minlength=_LABEL_BINS)

        rows = np.zeros(_LABEL_BINS, np.int64)
        for counts in context.workers.map(count_block_labels, range(store.n_blocks)):
            rows += counts
        histogram = {"edges": edges.tolist(), "rows": rows.tolist()}
    return {
        "name": store.schema.label,
        "type": store.schema.label_kind,
        "min": labels.low,
        "mean": None if labels.total is None else labels.total / store.n_rows,
        "max": labels.high,
        "counts": labels.counts and [{"label": label, "rows": rows} for label, rows in labels.counts],
        "histogram": histogram,
    }


def _describe_columns(
    store: StoreReader, feature_stats: FeatureStats, ids: Array, context: ExecutionContext
) -> list[dict[str, Any]]:
    low, high, sizes = _make_empty_stats(len(ids))
    with context.reporter.track_progress("Reading columns", store.n_blocks, "block") as advance:
        blocks = context.workers.map(
            lambda index: _measure_columns(store.get_block(index), ids), range(store.n_blocks)
        )
        for n_done, (block_low, block_high, block_sizes) in enumerate(blocks, start=1):
            low = np.fmin(low, block_low)
            high = np.fmax(high, block_high)
            sizes = sizes + block_sizes
            advance(n_done)
    present = np.append(feature_stats.n_entries, 0)[find_indices(feature_stats.ids, ids)]

    def describe_column(index: int) -> dict[str, Any]:
        feature_id = int(ids[index])
        kind = "number" if store.schema.columns is None else store.schema.columns[feature_id].kind
        n_present = int(present[index])
        fields: dict[str, Any] = {"name": store.schema.get_feature_name(feature_id), "type": kind}
        fields |= {"missing": 1 - n_present / store.n_rows, "bytes": round(sizes[index])}
        if kind == "category":
            memory = context.budget.free_bytes // context.workers.n_threads
            names, n_names = find_frequent_categories(
                store, feature_id, _COMMON_NAMES, memory, context.workers
            )
            common = [name.decode(errors="backslashreplace") for name in names.tolist()]
            return fields | {"categories": n_names, "most_frequent": common}
        if not n_present:
            return fields | {"min": None, "max": None}
        return fields | {"min": float(low[index]), "max": float(high[index])}

    return list(context.workers.map(describe_column, range(len(ids)), context.workers.n_threads))


def _make_empty_stats(n_columns: int) -> Array:
    return np.repeat([[np.nan], [np.nan], [0.0]], n_columns, axis=1)


def _measure_columns(block: Block, ids: Array) -> Array:
    """Return float64[3, len(ids)]: the minimum, maximum and stored bytes of these columns in `block`."""
    stats = _make_empty_stats(len(ids))
    directory = block.directory
    sizes = block.entries["size"]
    output_indices = find_indices(ids, directory.ids)
    selected_columns = np.flatnonzero(output_indices >= 0)
    for stripe_index in np.unique(np.searchsorted(directory.stripe_bounds, selected_columns, "right") - 1):
        stripe = block.read_stripe(stripe_index, with_rows=False)
        first_record = FIRST_STRIPE + 2 * stripe_index
        extremes = stripe.values[stripe.run_starts[:-1]], stripe.values[stripe.run_starts[1:] - 1]
        column_bytes = _estimate_size_fractions(stripe, block.n_rows) @ sizes[first_record : first_record + 2]
        stripe_stats = np.stack([*extremes, column_bytes])
        destinations = output_indices[slice(*directory.stripe_bounds[stripe_index : stripe_index + 2])]
        stats[:, destinations[destinations >= 0]] = stripe_stats[:, destinations >= 0]
    for column in np.flatnonzero((directory.kinds == CATEGORY) & (output_indices >= 0)).tolist():
        stats[2, output_indices[column]] += sizes[block.get_dictionary_record(column)]
    return stats


def _estimate_size_fractions(stripe: Stripe, n_rows: int) -> Array:
    """Return float64[columns, 2]: each column's estimated fraction of the stripe's two records.

    The columns are compressed together. The value record is divided by run count, and the row record by the
    entropy of the row indices.
    """
    lengths = np.diff(stripe.entry_starts).astype(np.float64)
    bits = np.add.reduceat(lengths * (np.log2(n_rows / lengths) + 0.01), stripe.run_starts[:-1])
    weights = np.column_stack([np.diff(stripe.run_starts), bits])
    weights /= weights.sum(axis=0)
    return weights
