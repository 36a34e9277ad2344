"""Prediction of margins and leaf indices for rows in memory."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from ooc_boost.data.batch import Dense, Sparse
from ooc_boost.data.vocabulary import UNKNOWN, Vocabulary
from ooc_boost.errors import InputError
from ooc_boost.kernels.binding import bind_kernel
from ooc_boost.kernels.jit import Array
from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.inference.category_sets import estimate_set_bytes
from ooc_boost.model.inference.layout import (
    CATEGORY,
    KIND,
    MAX_KEY,
    MIN_KEY,
    OUTPUT,
    RIGHT_LANE,
    ForestLayout,
)
from ooc_boost.model.inference.recoding import recode_categories
from ooc_boost.model.inference.single_row import TREES_PER_GROUP, predict_row
from ooc_boost.model.inference.tiles import (
    NO_FEATURE,
    StridedValues,
    Tile,
    fill_hash_table,
    predict_dense,
    predict_sparse,
)
from ooc_boost.model.sizes import TreeCounts
from ooc_boost.model.tree import Tree
from ooc_boost.model.xgboost_format.dialect import CATEGORY_CODE_LIMIT

_NO_MARGIN = np.empty((0, 0), np.float32)
_NO_LEAVES = np.empty((0, 0), np.int32)
_NO_CODES = np.empty(0, np.int32)
_MIN_UNDO_LOG_SIZE = 1 << 14
_MIN_INDEX_BYTES = 1 << 16
_BYTES_PER_NODE = 16
_BYTES_PER_TREE = 48
_SEGMENT_BYTES_PER_FEATURE = 80
_TYPICAL_MAX_FEATURES = 2048  # used by the trees of one segment


class Predictor:
    """Applies trees to rows. Thread-safe: each call runs on its caller's thread without the GIL.

    A feature that a dense batch lacks is missing. A categorical column without a dictionary holds codes of
    the vocabulary, of which negative ones stand for unknown categories.
    """

    def __init__(self, trees: Sequence[Tree], vocabularies: Mapping[int, Vocabulary]) -> None:
        self._vocabularies = vocabularies
        self._segments: list[_Segment] = []
        self._n_outputs = 1
        self.feature_ids: Array = np.empty(0, np.uint64)
        self.n_trees = 0
        self.memory = 0  # bytes shared by all threads
        self.memory_per_thread = 0  # bytes that a call allocates, excluding its input and result
        self.append_trees(trees)

    def append_trees(self, trees: Sequence[Tree]) -> None:
        """Add `trees` as a segment with its own layout. No reference to them is kept."""
        if not self.n_trees:
            self._segments.clear()
        segment = _Segment(trees, self._vocabularies, reuse_tiles=not self._segments)
        self._segments.append(segment)
        self._n_outputs = max(self._n_outputs, segment.n_outputs)
        self.feature_ids = np.array(
            sorted({*self.feature_ids.tolist(), *segment.feature_ids.tolist()}), np.uint64
        )
        self.n_trees += len(trees)
        self.memory = sum(segment.memory for segment in self._segments)
        first, *others = (segment.memory_per_thread for segment in self._segments)
        self.memory_per_thread = first + max(others, default=0)

    def add_margins(self, features: Dense | Sparse, margin: Array) -> None:
        """Add each tree's leaf to `margin`, float32[n_outputs, n_rows], in float32 and in tree order."""
        if (
            margin.dtype != np.float32
            or len(margin) < self._n_outputs
            or margin.shape[1:] != (features.n_rows,)
        ):
            raise ValueError(f"The margin must be float32[{self._n_outputs}, {features.n_rows}].")
        sums = np.ascontiguousarray(margin)
        for segment in self._segments:
            segment.predict(features, sums, _NO_LEAVES)
        if sums is not margin:
            margin[:] = sums

    def predict_leaves(self, features: Dense | Sparse) -> Array:
        """Return int32[n_rows, n_trees]: the leaf node of each row in each tree."""
        segment_leaves = [
            np.empty((features.n_rows, segment.n_trees), np.int32) for segment in self._segments
        ]
        for segment, leaves in zip(self._segments, segment_leaves, strict=True):
            segment.predict(features, _NO_MARGIN, leaves)
        return segment_leaves[0] if len(segment_leaves) == 1 else np.concatenate(segment_leaves, axis=1)

    def bind_row(self, values: Array, margin: Array, leaves: Array) -> list[Callable[[], int]]:
        """Return the calls that apply the trees to one row. They share scratch space, so use one thread.

        They read `values`, a float64 for each of `feature_ids`, add to `margin`, float32[n_outputs], and fill
        `leaves`, int32[n_trees].
        """
        if (
            len(values) != len(self.feature_ids)
            or len(margin) < self._n_outputs
            or len(leaves) != self.n_trees
        ):
            raise ValueError("The lengths of values, margin and leaves do not match the predictor.")
        calls = []
        for segment in self._segments:
            columns = self.feature_ids.searchsorted(segment.feature_ids)
            calls.append(segment.bind_row(values, columns, margin, leaves[: segment.n_trees]))
            leaves = leaves[segment.n_trees :]
        return calls


def estimate_predictor_bytes(counts: TreeCounts, ensemble: Ensemble, segment_count: int) -> int:
    """Return an upper bound on `Predictor.memory`, if no segment uses more than _TYPICAL_MAX_FEATURES."""
    feature_bytes = _SEGMENT_BYTES_PER_FEATURE * min(ensemble.n_features, _TYPICAL_MAX_FEATURES)
    max_category_count = max(map(len, ensemble.vocabularies.values()), default=CATEGORY_CODE_LIMIT)
    return (
        _BYTES_PER_NODE * counts.nodes
        + _BYTES_PER_TREE * counts.trees
        + estimate_set_bytes(counts, max_category_count)
        + segment_count * (_MIN_INDEX_BYTES + feature_bytes)
    )


class _Segment:
    """Consecutive trees in one layout."""

    def __init__(
        self, trees: Sequence[Tree], vocabularies: Mapping[int, Vocabulary], reuse_tiles: bool
    ) -> None:
        self._layout = layout = ForestLayout(trees)
        self._vocabularies = vocabularies
        self._reuse_tiles = reuse_tiles
        self.feature_ids = layout.features.ids
        self.n_trees = len(trees)
        self.n_outputs = int(layout.forest.trees[:, OUTPUT].max(initial=0)) + 1
        categorical = np.flatnonzero(layout.features.table[:, KIND] == CATEGORY)
        self._categorical_indices = dict(
            zip(self.feature_ids[categorical].tolist(), categorical.tolist(), strict=True)
        )
        self._ids_without_vocabulary = self._categorical_indices.keys() - vocabularies.keys()
        self._no_code_starts = np.zeros(len(self.feature_ids) + 1, np.int64)
        self._undo_log_size = max(_MIN_UNDO_LOG_SIZE, len(self.feature_ids))
        self._free_tiles: list[Tile] = []
        nodes, tree_table, sets = layout.forest
        index_bytes = max(_MIN_INDEX_BYTES, 32 * len(self.feature_ids))
        self.memory = (
            sum(array.nbytes for array in (*nodes, tree_table, *sets, *layout.features)) + index_bytes
        )
        tile_bytes = 4 * layout.n_lanes * layout.lane_length
        self.memory_per_thread = tile_bytes + 8 * self._undo_log_size + 32 * len(self.feature_ids)

    def predict(self, features: Dense | Sparse, margin: Array, leaves: Array) -> None:
        """Add to `margin`, or fill `leaves` if it has rows."""
        if ids_without_vocabulary := self._ids_without_vocabulary.intersection(features.dictionaries):
            raise InputError(
                f"The model has no category names for feature {min(ids_without_vocabulary)}. Give its "
                "codes as numbers."
            )
        if isinstance(features, Sparse) and self._categorical_indices:
            features = recode_categories(features, self._vocabularies)
        array = features.values
        if array.dtype not in (np.float32, np.float64) or not array.flags.aligned:
            array = array.astype(np.float64)
        item_size = array.itemsize
        values = StridedValues(
            array.ctypes.data,
            item_size == 8,
            features.n_rows,
            array.strides[0] // item_size,
            array.strides[-1] // item_size,
        )
        model = self._layout.forest, self._layout.features
        if isinstance(features, Dense):
            columns = self._find_columns(features)
            codes = self._translate_dictionaries(features)
            predict_dense(*model, self._allocate_tile(), values, columns, *codes, margin, leaves)
        else:
            row_starts = np.require(features.row_starts, np.int64, "C")
            ids = np.require(features.ids, np.uint64, "C")
            if not len(ids) == len(array) >= row_starts[-1]:
                raise ValueError("The rows have more entries than there are ids and values.")
            tile = self._acquire_missing_tile()
            undo_log = np.empty(self._undo_log_size, np.uint64)
            predict_sparse(*model, tile, values, row_starts, ids, self._hash_table, undo_log, margin, leaves)
            if self._reuse_tiles:
                self._free_tiles.append(tile)

    def bind_row(self, values: Array, columns: Array, margin: Array, leaves: Array) -> Callable[[], int]:
        layout = self._layout
        scratch = self._allocate_tile().keys, np.empty(TREES_PER_GROUP, np.uint32)
        return bind_kernel(
            predict_row, layout.forest, layout.features, values, columns, *scratch, margin, leaves
        )

    def _find_columns(self, dense: Dense) -> Array:
        """Return the column of `dense` for each feature of this segment, or -1 if it has none."""
        if dense.values.shape[1:] != dense.ids.shape:
            raise ValueError("The values must have a column for each feature id.")
        if not len(dense.ids):
            return np.full(len(self.feature_ids), -1)
        columns = dense.ids.searchsorted(self.feature_ids)
        columns[dense.ids.take(columns, mode="clip") != self.feature_ids] = -1
        return columns

    def _translate_dictionaries(self, dense: Dense) -> tuple[Array, Array]:
        """Return each feature's offset, and the vocabulary codes of all dictionary entries, concatenated."""
        if not dense.dictionaries:
            return self._no_code_starts, _NO_CODES
        sizes = self._no_code_starts.copy()
        code_arrays = [_NO_CODES]
        for feature_id, feature in self._categorical_indices.items():
            if (dictionary := dense.dictionaries.get(feature_id)) is None:
                continue
            codes = self._vocabularies[feature_id].lookup_codes(dictionary)
            code_arrays.append(codes if len(codes) else np.array([UNKNOWN], np.int32))
            sizes[feature + 1] = len(code_arrays[-1])
        return sizes.cumsum(), np.concatenate(code_arrays)

    def _allocate_tile(self) -> Tile:
        layout = self._layout
        buffer = np.empty((layout.n_lanes + 1) * layout.lane_length + 15, np.uint32)
        start = -buffer.ctypes.data % 64 // 4  # Vector loads are fastest when aligned to cache lines.
        lanes = buffer[start : start + len(buffer) - 15]
        return Tile(lanes[layout.lane_length :], layout.tile_rows, lanes[: layout.tile_rows])

    def _acquire_missing_tile(self) -> Tile:
        """Return a tile whose keys are all missing.

        Tiles are pooled: filling one costs more than a sparse row.
        """
        try:
            return self._free_tiles.pop()
        except IndexError:
            tile = self._allocate_tile()
            length = self._layout.lane_length
            tile.keys[:] = MIN_KEY
            tile.keys.reshape(-1, length)[self._layout.features.table[:, RIGHT_LANE] // length] = MAX_KEY
            return tile

    @cached_property
    def _hash_table(self) -> Array:
        """A hash table from feature id to feature index. Most lookups miss, so its load factor is low."""
        hash_table = np.full(1 << max(14, (4 * len(self.feature_ids)).bit_length()), NO_FEATURE, np.uint32)
        fill_hash_table(hash_table, self.feature_ids)
        return hash_table
