"""Which rows each model trains on and is scored on. No row is copied."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.kernels.random import derive_key, draw_uniforms
from ooc_boost.selection.fold_rules import FoldRule, assign_quantiles
from ooc_boost.store.rank_partition import get_first_row
from ooc_boost.store.reader import BlockSource

MAX_FOLDS = 100
FOLD_ID_COUNT = 256  # A row's fold is a uint8.
_EXCLUDED = 255  # the fold of rows outside the subset


@dataclass(frozen=True)
class Folds:
    """Assigns rows to folds, by a hash of their index or query group, in their order, or by `rule`.

    The values of the fields, in this order, are part of the checkpoint fingerprint.
    """

    fractions: tuple[float, ...] = (1.0,)  # the relative size of each fold
    fold_by: str = "hash"
    holdout_folds: tuple[int | None, ...] = (None,)  # for each model, the fold that it is scored on
    rows: range | Array | None = None  # the only rows to use; an array is a mask
    rule: FoldRule | None = None

    @classmethod
    def for_cross_validation(cls, fold_count: int, fold_by: str, rows: range | Array | None = None) -> Folds:
        """By time, each model trains on all earlier rows, so an additional first fold is never scored."""
        if fold_count not in range(2, MAX_FOLDS + 1):
            raise InputError(f"folds must be from 2 to {MAX_FOLDS}, not {fold_count}.")
        first_scored = 1 if fold_by == "time" else 0
        total_count = int(fold_count) + first_scored
        return cls((1.0,) * total_count, fold_by, tuple(range(first_scored, total_count)), rows)

    @classmethod
    def for_holdout(cls, fraction: float, fold_by: str) -> Folds:
        """Return the folds of one model that is scored on `fraction` of the rows."""
        return cls((1 - fraction, fraction), fold_by, (1,))

    def validate_store(self, store: BlockSource) -> None:
        """Raise InputError if these folds cannot be applied to `store`."""
        if self.fold_by == "group" and self.rule is None and not store.manifest.labels.grouped:
            raise InputError("Folds by group need query groups. Name their column with --group.")
        if isinstance(self.rows, np.ndarray) and len(self.rows) != store.n_rows:
            raise InputError(
                f"The mask of rows has {len(self.rows):,} entries, and the store has {store.n_rows:,} rows."
            )

    def validate_sizes(self, row_counts: Array) -> None:
        """Raise InputError if a fold is empty. `row_counts` is indexed by fold."""
        if not row_counts[: len(self.fractions)].any():
            raise InputError("The subset has no rows. Choose some.")
        if not row_counts[: len(self.fractions)].all():
            raise InputError(
                "There are too few rows or query groups to give each fold some. "
                "Use more data or fewer --folds, or change --valid-fraction."
            )

    def get_training_masks(self) -> Sequence[Array]:
        """Return, for each model, bool[FOLD_ID_COUNT]: whether it trains on each fold."""
        folds = np.arange(FOLD_ID_COUNT)
        exists = folds < len(self.fractions)
        masks = []
        for holdout in self.holdout_folds:
            if holdout is None:
                masks.append(exists)
            else:
                masks.append(exists & (folds < holdout if self.fold_by == "time" else folds != holdout))
        return masks

    def assign_local_rows(
        self, store: BlockSource, start: int, stop: int, groups: Array | None, seed: int
    ) -> Array:
        """Return the uint8 fold of this rank's rows `start` to `stop`. See `assign_rows`."""
        if self.rule is None:
            first_row = get_first_row(store)
            return self.assign_rows(first_row + start, first_row + stop, store.n_rows, groups, seed)
        blocks = store.find_blocks(start, stop)
        folds = np.concatenate(list(map(self.rule.assign_block, blocks)))
        return np.asarray(folds[_find_group_starts(start, stop, groups) - store.row_starts[blocks[0]]])

    def assign_rows(self, start: int, stop: int, row_count: int, groups: Array | None, seed: int) -> Array:
        """Return the uint8 fold of rows `start` to `stop`, of `row_count` rows in all.

        `groups` has the query key of each of those rows, which must be whole groups. A group is in one fold.
        """
        indices = np.arange(start, stop)
        group_starts = _find_group_starts(start, stop, groups)
        # The quantile of each row in [0, 1), which the cumulative fractions divide into folds.
        if self.fold_by != "time":
            quantiles = draw_uniforms(
                derive_key(seed, "folds"), indices if groups is None else groups.view(np.int64)
            )
        elif isinstance(self.rows, range):
            quantiles = (group_starts - self.rows.start) / max(self.rows.stop - self.rows.start, 1)
        elif self.rows is not None:
            mask = self.rows[start:stop]
            preceding_counts = np.count_nonzero(self.rows[:start]) + np.cumsum(mask) - mask
            quantiles = preceding_counts[group_starts - start] / max(np.count_nonzero(self.rows), 1)
        else:
            quantiles = group_starts / row_count
        folds = assign_quantiles(quantiles, self.fractions)
        if isinstance(self.rows, range):
            offsets = group_starts - self.rows.start
            is_outside = (offsets < 0) | (group_starts >= self.rows.stop)
            folds[is_outside | (offsets % self.rows.step > 0)] = _EXCLUDED
        elif self.rows is not None:
            folds[~self.rows[group_starts]] = _EXCLUDED
        return folds


def _find_group_starts(start: int, stop: int, groups: Array | None) -> Array:
    """Return the first row of the query group of each row from `start` to `stop`, or the row itself."""
    indices = np.arange(start, stop)
    if groups is None:
        return indices
    return np.maximum.accumulate(np.where(np.append(True, groups[1:] != groups[:-1]), indices, 0))


def create_fold_mask(fold: int) -> Array:
    """Return bool[FOLD_ID_COUNT] in which only `fold` is set."""
    return np.asarray(np.arange(FOLD_ID_COUNT) == fold)
