"""A block with some of the rows and columns of a stored block."""

from dataclasses import replace

import numpy as np

from ooc_boost.data.batch import Strings, Targets
from ooc_boost.data.strings import take_strings
from ooc_boost.kernels.jit import Array, kernel, uint64
from ooc_boost.selection.columns import TARGET_ROLES, BlockColumns, find_column_index, locate_column
from ooc_boost.selection.projection import Projection
from ooc_boost.store.block import Block, BlockDirectory, Stripe
from ooc_boost.store.sorting import CATEGORY

_NO_ROW_MAP = np.empty(0, np.int32)


@kernel
def _compact_stripe(stripe: Stripe, is_kept: Array, row_map: Array, run_counts: Array) -> None:
    """Move the selected runs and entries to the start of the arrays of `stripe`, and fill `run_counts`.

    `is_kept` is bool[columns]. `row_map` has each row's new index or -1, and is empty to keep all rows.
    The codes of categories are renumbered to index the names that remain.
    """
    values, entry_starts, rows = stripe.values, stripe.entry_starts, stripe.rows
    run_count = entry_count = stop = uint64(0)
    for column in range(len(is_kept)):
        first_run = run_count
        for run in range(uint64(stripe.run_starts[column]), uint64(stripe.run_starts[column + 1])):
            start, stop = stop, uint64(entry_starts[run + uint64(1)])
            if not is_kept[column]:
                continue
            first_entry = entry_count
            if len(row_map):
                for entry in range(start, stop):
                    row = row_map[rows[entry]]
                    rows[entry_count] = row
                    entry_count += uint64(row >= 0)
            else:
                for offset in range(stop - start if len(rows) else uint64(0)):
                    rows[entry_count + offset] = rows[start + offset]
                entry_count += stop - start
            if entry_count > first_entry:
                is_category = stripe.kinds[column] == CATEGORY
                values[run_count] = np.float64(run_count - first_run) if is_category else values[run]
                run_count += uint64(1)
                entry_starts[run_count] = entry_count
        run_counts[column] = run_count - first_run


def select_targets(columns: BlockColumns, projection: Projection, row_mask: Array | None) -> Targets:
    """Return the targets of the rows in `row_mask`, or of all, with the label of `projection`."""
    targets = columns.targets
    if projection.label is not None:
        label, names = columns.read_stored(projection.label)
        targets = replace(targets, label=label, label_names=names if len(names) else None)
    if row_mask is None:
        return targets
    arrays = {role: array[row_mask] for role in TARGET_ROLES if (array := getattr(targets, role)) is not None}
    if targets.label_names is None:
        return Targets(**arrays)
    used_codes, codes = np.unique(arrays["label"].astype(np.int64), return_inverse=True)
    arrays["label"] = codes.astype(np.float64)
    return Targets(**arrays, label_names=take_strings(targets.label_names, used_codes))


class SelectedBlock(Block):
    """The rows of `source` in `row_mask`, or all, renumbered from 0, with the columns of `projection`.

    It has the stripes of `source`, of which some may be empty, and no records of its own.
    """

    def __init__(
        self, source: Block, projection: Projection, row_mask: Array | None, block_index: int
    ) -> None:
        self.source = source
        self.row_mask = row_mask
        self.block_index = block_index
        self.entries = source.entries
        self.n_rows = source.n_rows if row_mask is None else int(np.count_nonzero(row_mask))
        self._projection = projection

    def read_targets(self) -> Targets:
        return select_targets(BlockColumns(self.source), self._projection, self.row_mask)

    def _read_directory(self) -> BlockDirectory:
        """With a row mask, counting the entries and runs decodes the stripes."""
        stored = self.source.directory
        is_kept, ids = self._projection.map_ids(stored.ids)
        n_entries, n_runs = stored.n_entries * is_kept, stored.n_runs * is_kept
        bounds = stored.stripe_bounds.tolist()
        for index in range(len(bounds) - 1) if self.row_mask is not None else ():
            columns = slice(*bounds[index : index + 2])
            if is_kept[columns].any():
                stripe, n_runs[columns] = self._filter_stripe(index, with_rows=False)
                n_entries[columns][n_runs[columns] > 0] = np.diff(stripe.entry_starts[stripe.run_starts])
        present = np.flatnonzero(n_runs)
        return BlockDirectory(
            ids[present],
            stored.kinds[present],
            n_entries[present],
            n_runs[present],
            present.searchsorted(bounds),
        )

    def read_stripe(self, index: int, *, with_rows: bool = True) -> Stripe:
        if self.row_mask is None and self._projection.keeps_all_features:
            return self.source.read_stripe(index, with_rows=with_rows)
        return self._filter_stripe(index, with_rows=with_rows)[0]

    def _filter_stripe(self, index: int, *, with_rows: bool) -> tuple[Stripe, Array]:
        """Return the stripe `index`, and the run count of each column of the stored stripe."""
        mask = self.row_mask
        stripe = self.source.read_stripe(index, with_rows=with_rows or mask is not None)
        is_kept, ids = self._projection.map_ids(stripe.ids)
        row_map = _NO_ROW_MAP if mask is None else mask.cumsum(dtype=np.int32) * mask - 1
        run_counts = np.diff(stripe.run_starts)
        if mask is None and is_kept.all():
            return stripe._replace(ids=ids), run_counts
        _compact_stripe(stripe, is_kept, row_map, run_counts)
        present = np.flatnonzero(run_counts)
        run_starts = np.append(0, run_counts[present].cumsum())
        entry_starts = stripe.entry_starts[: run_starts[-1] + 1]
        rows = stripe.rows[: entry_starts[-1] if with_rows else 0]
        # Copies release the stored stripe, so that a cache can account for these arrays by their sizes.
        arrays = (array.copy() for array in (stripe.values[: run_starts[-1]], entry_starts, rows))
        return Stripe(ids[present], stripe.kinds[present], run_starts, *arrays), run_counts

    def read_categories(self, feature_id: int) -> tuple[Strings, Array]:
        stored_id = self._projection.get_stored_id(feature_id)
        names, counts = self.source.read_categories(stored_id)
        if self.row_mask is None or (column_index := find_column_index(self.source, stored_id)) is None:
            return names, counts
        counts = self._count_selected_rows(column_index)
        used = np.flatnonzero(counts)
        return take_strings(names, used), counts[used]

    def _count_selected_rows(self, column_index: int) -> Array:
        """Return how many selected rows each run of a stored column has."""
        assert self.row_mask is not None
        stripe_index, index = locate_column(self.source, column_index)
        stripe = self.source.read_stripe(stripe_index)
        offsets = stripe.entry_starts[stripe.run_starts[index] : stripe.run_starts[index + 1] + 1]
        is_selected = self.row_mask.take(stripe.rows[offsets[0] : offsets[-1]])
        return np.add.reduceat(is_selected, offsets[:-1] - offsets[0], dtype=np.int64)
