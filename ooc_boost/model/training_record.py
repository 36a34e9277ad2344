"""What a model records about the run that trained it. Nothing here depends on paths, time or resources."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ooc_boost.kernels.jit import Array


@dataclass(frozen=True, eq=False)
class FeatureCounts:
    """The number of rows in which each feature has a value, and has a category outside its vocabulary."""

    row_count: int
    ids: Array  # uint64, ascending. The counts of other features are unknown.
    present_counts: Array  # int64, one for each of `ids`
    unmatched_counts: dict[int, int] = field(default_factory=dict)  # by feature id; zeros are omitted

    def compute_shares(self) -> dict[int, tuple[float, float]]:
        """Return the missing and the unmatched fraction of the rows, by feature id."""
        row_count = max(self.row_count, 1)
        return {
            feature_id: (
                (self.row_count - present_count) / row_count,
                self.unmatched_counts.get(feature_id, 0) / row_count,
            )
            for feature_id, present_count in zip(self.ids.tolist(), self.present_counts.tolist(), strict=True)
        }

    def renumber_features(self, selected_ids: Sequence[int]) -> FeatureCounts:
        """Return the counts of only `selected_ids`, with each id replaced by its index there."""
        present_counts = dict(zip(self.ids.tolist(), self.present_counts.tolist(), strict=True))
        known_ids = {index: old_id for index, old_id in enumerate(selected_ids) if old_id in present_counts}
        unmatched = self.unmatched_counts
        return FeatureCounts(
            self.row_count,
            np.array(list(known_ids), np.uint64),
            np.array([present_counts[old_id] for old_id in known_ids.values()], np.int64),
            {index: unmatched[old_id] for index, old_id in known_ids.items() if old_id in unmatched},
        )


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """The data and software of a model's last training run. Held-out rows are part of the data."""

    version: str  # of ooc_boost
    fingerprint: str  # of the data
    counts: FeatureCounts
    initial_rounds: int = 0  # of the model that the run continued
    early_stopping_rounds: int | None = None
    folds: int | None = None  # if the model is one of a cross-validation
    custom_objective: bool = False
