"""The SHAP values of batches of rows."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ooc_boost.data.batch import Batch, Dense, Sparse
from ooc_boost.errors import InputError
from ooc_boost.explanation.float_vectors import VECTOR_WIDTH
from ooc_boost.explanation.layout import SPLIT, TREE, build_split_layout
from ooc_boost.explanation.quadrature import TileShape, add_contributions
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble, Tree
from ooc_boost.model.inference.category_sets import estimate_set_bytes
from ooc_boost.model.inference.recoding import recode_categories
from ooc_boost.model.sizes import TreeCounts, batch_trees
from ooc_boost.model.xgboost_format.dialect import CATEGORY_CODE_LIMIT
from ooc_boost.scoring.scheduler import Workload
from ooc_boost.scoring.scorer import Scorer

# Results are rounded after each segment of trees, so its size must not depend on the memory limit.
_SEGMENT_BYTES = 4 << 20
_MAX_TILE_ROWS = 256
_PREFERRED_TILE_BYTES = 4 << 20
_SPLITS_PER_TRAVERSAL = 8  # as costly, for each row, as predicting with one tree
# A model with more features than this, and no names for them, has no output column for each by default.
MAX_DENSE_FEATURES = 1000


class Contributions(NamedTuple):
    """The SHAP values of some rows, for the features in `Explainer.feature_ids`."""

    values: Array  # float32[rows, outputs, features]
    bias: Array  # float32[rows, outputs]: the expected margin, including the row's offset
    feature_values: Array  # float64[rows, features], with codes for categories and NaN for missing values


class Explainer:
    """Computes SHAP values on the margin. Thread-safe: each call runs on its caller's thread."""

    def __init__(self, scorer: Scorer, trees: Iterable[Tree]) -> None:
        """`trees` are those of the predictor of `scorer`. No reference to them is kept."""
        self.scorer = scorer
        self.ensemble = ensemble = scorer.ensemble
        self.feature_ids = np.array(sorted(scorer.feature_ids), np.uint64)  # those that the splits use
        self._layouts = [
            build_split_layout(segment, self.feature_ids) for segment in batch_trees(trees, _SEGMENT_BYTES)
        ]
        table = np.concatenate([np.empty(0, TREE), *(layout.trees for layout in self._layouts)])
        self._base_margin = scorer.objective.compute_base_margin(ensemble.base_score)
        self._expected_values = np.bincount(table["output"], table["expected_value"], ensemble.n_outputs)
        # An upper bound on any SHAP value.
        self.max_magnitude = 2 * float(table["max_leaf_magnitude"].sum())
        self._shape = TileShape(
            len(self.feature_ids),
            ensemble.n_outputs,
            int(table["depth"].max(initial=0)) + 1,
            int(table["point_count"].max(initial=1)),
        )
        vector_count = _PREFERRED_TILE_BYTES // self._shape.estimate_bytes(VECTOR_WIDTH)
        self._tile_rows = min(_MAX_TILE_ROWS, VECTOR_WIDTH * max(1, vector_count))
        self.workload = Workload(
            memory=sum(layout.byte_count for layout in self._layouts),
            memory_per_thread=self._shape.estimate_bytes(self._tile_rows),
            n_trees=int(table["split_count"].sum()) // _SPLITS_PER_TRAVERSAL + len(table),
        )
        # `Contributions`, and the temporary copy of the feature values.
        self.bytes_per_row = 4 * ensemble.n_outputs * (len(self.feature_ids) + 3) + 16 * len(self.feature_ids)

    @property
    def is_wide(self) -> bool:
        """Whether the features have only indices, and are too many for a column each."""
        return self.ensemble.schema.columns is None and self.ensemble.n_features > MAX_DENSE_FEATURES

    @property
    def reported_ids(self) -> Array:
        """The ids of the features that dense results have: all, or for a wide model those that it uses."""
        return self.feature_ids if self.is_wide else np.arange(self.ensemble.n_features, dtype=np.uint64)

    def expand_features(self, values: Array, fill_value: float = 0) -> Array:
        """Return `values` with a last axis of `reported_ids` instead of `feature_ids`."""
        if self.is_wide or len(self.feature_ids) == self.ensemble.n_features:
            return values
        expanded = np.full((*values.shape[:-1], self.ensemble.n_features), fill_value, values.dtype)
        expanded[..., self.feature_ids] = values
        return expanded

    def compute_contributions(self, batch: Batch) -> Contributions:
        shape, row_count = self._shape, batch.n_rows
        feature_values = self._gather_features(batch.features)
        result = np.zeros((row_count, shape.output_count * shape.feature_count), np.float32)
        if result.size:
            tile = shape.allocate_tile(min(self._tile_rows, row_count + -row_count % VECTOR_WIDTH))
            path = np.zeros(shape.level_count, np.int64)
            for layout in self._layouts:
                add_contributions(layout, feature_values, tile, path, result)
        offset = batch.targets.offset
        bias = np.empty((row_count, shape.output_count), np.float32)
        bias[:] = self._expected_values + (self._base_margin if offset is None else offset[:, None])
        return Contributions(
            result.reshape(row_count, shape.output_count, shape.feature_count), bias, feature_values
        )

    def _gather_features(self, features: Dense | Sparse) -> Array:
        """Return `Contributions.feature_values`."""
        ids, vocabularies = self.feature_ids, self.ensemble.vocabularies
        if used_ids := self.scorer.feature_ids.intersection(features.dictionaries):
            if unnamed_ids := used_ids - vocabularies.keys():
                raise InputError(
                    f"The model has no category names for feature {min(unnamed_ids)}. "
                    "Give its codes as numbers."
                )
            dictionaries = {feature_id: features.dictionaries[feature_id] for feature_id in used_ids}
            features = recode_categories(replace(features, dictionaries=dictionaries), vocabularies)
        values = np.full((features.n_rows, len(ids)), np.nan)
        if not values.size:
            return values
        columns = ids.searchsorted(features.ids)
        is_used = ids.take(columns, mode="clip") == features.ids
        if isinstance(features, Dense):
            values[:, columns[is_used]] = features.values[:, is_used]
        else:
            entries = np.flatnonzero(is_used)
            rows = features.row_starts.searchsorted(entries, "right") - 1
            values[rows, columns[entries]] = features.values[entries]
        return values


def estimate_explainer_bytes(counts: TreeCounts, ensemble: Ensemble) -> int:
    """Return an upper bound on the shared memory of an `Explainer` for trees with `counts`."""
    max_category_count = max(map(len, ensemble.vocabularies.values()), default=CATEGORY_CODE_LIMIT)
    return (
        SPLIT.itemsize * (counts.nodes // 2)
        + TREE.itemsize * counts.trees
        + estimate_set_bytes(counts, max_category_count)
    )
