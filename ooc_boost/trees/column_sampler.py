"""Column sampling: each tree samples from all features, each level from its tree, each node from
its level.
"""

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.kernels.random import derive_key, draw_sort_keys
from ooc_boost.params import TrainParams

_MIN_RELATIVE_WEIGHT = 1e-30  # replaces a weight of 0, so that its ranks are last, finite and still random
_HALF_WORD_BITS = np.uint64(32)


class ColumnSampler:
    """Draws by output, so tree t has the samples of output t % n_outputs in every model."""

    def __init__(
        self,
        params: TrainParams,
        n_features: int,
        n_outputs: int,
        candidates: Array | None,
        weights: Array | None = None,
    ) -> None:
        """`candidates` has the feature indices to sample from, or is None for all.

        `weights` has the relative probability of each feature index, or is None for equal ones.
        """
        if weights is not None:
            weights = np.maximum(weights / (weights.max(initial=0) or 1), _MIN_RELATIVE_WEIGHT)
        self._weights = weights
        self._params = params
        self._n_features = n_features
        self._n_outputs = n_outputs
        self._candidates = candidates
        self._round_index = 0
        self._tree_features: list[Array] = []  # by output
        self._level_masks = np.empty((n_outputs, 0), bool)  # bool[outputs, features]
        self._node_outputs = np.empty(0, np.int32)
        self._node_paths = np.empty(0, np.uint64)  # a bit for each of the last 64 branches, 1 for right
        # A node's sample is stored as its random key and the maximum rank in the sample.
        self._node_samples: list[tuple[np.uint64, np.uint64]] = []

    def _create_key(self, purpose: str, *indices: int) -> np.uint64:
        return derive_key(self._params.seed, purpose, self._round_index, *indices)

    def _draw_ranks(self, key: np.uint64, features: Array) -> Array:
        """Return a distinct random uint64 for each of `features`, which does not depend on the others.

        Ascending exponential variates, at rates equal to the weights, order the features as successive
        weighted draws without replacement do.
        """
        ranks = draw_sort_keys(key, features)
        if self._weights is None:
            return ranks
        uniforms = ((ranks >> _HALF_WORD_BITS) + 0.5) * 2.0**-32
        variates = (-np.log1p(-uniforms) / self._weights[features]).astype(np.float32)
        return np.asarray(variates.view(np.uint32) << _HALF_WORD_BITS | features.astype(np.uint64))

    def _sample_features(self, key: np.uint64, features: Array, fraction: float) -> Array:
        """Return the `fraction` of `features` with the lowest random ranks, and at least one."""
        sample_size = max(1, int(fraction * len(features)))
        if sample_size >= len(features):
            return features
        random_ranks = self._draw_ranks(key, features)
        max_rank = np.partition(random_ranks, sample_size - 1)[sample_size - 1]
        return np.asarray(features[random_ranks <= max_rank])

    def sample_trees(self, round_index: int) -> Array:
        """Draw the samples of a round's trees, and return their union as bool[features]."""
        self._round_index = round_index
        candidates = np.arange(self._n_features) if self._candidates is None else self._candidates
        self._tree_features = [
            self._sample_features(self._create_key("tree", output), candidates, self._params.colsample_bytree)
            for output in range(self._n_outputs)
        ]
        round_mask = np.zeros(self._n_features, bool)
        for features in self._tree_features:
            round_mask[features] = True
        return round_mask

    def sample_level(self, nodes: Array, depth: int) -> None:
        """Draw the samples of a level and of each of its `nodes`."""
        params = self._params
        self._node_outputs = nodes["tree"] % self._n_outputs
        level_features = [
            self._sample_features(
                self._create_key("level", output, depth), features, params.colsample_bylevel
            )
            for output, features in enumerate(self._tree_features)
        ]
        self._level_masks = np.zeros((self._n_outputs, self._n_features), bool)
        for output, features in enumerate(level_features):
            self._level_masks[output, features] = True
        self._node_samples = []
        if params.colsample_bynode < 1:
            for output, identity in zip(
                self._node_outputs.tolist(), self._identify_nodes(nodes, depth), strict=True
            ):
                key = self._create_key("node", output, *identity)
                features = self._sample_features(key, level_features[output], params.colsample_bynode)
                self._node_samples.append((key, self._draw_ranks(key, features).max(initial=0)))

    def _identify_nodes(self, nodes: Array, depth: int) -> list[tuple[int, ...]]:
        """Return the counters of each node's random key. Must be called for each level in turn."""
        if self._params.grow_policy == "depthwise":
            return [(node_id,) for node_id in nodes["id"].tolist()]
        # Leaf-wise ids depend on which splits were speculative, and paths do not.
        if depth == 0:
            self._node_paths = np.zeros(len(nodes), np.uint64)
        else:
            self._node_paths = self._node_paths[nodes["parent"]] << np.uint64(1) | (nodes["id"] % 2 == 0)
        return [(depth, path) for path in self._node_paths.tolist()]

    def get_mask(self, node_indices: Array, features: Array) -> Array:
        """Return a new bool[node_indices, features]: whether each feature is in each node's sample."""
        mask = np.ascontiguousarray(self._level_masks[:, features][self._node_outputs[node_indices]])
        if self._node_samples:
            for row, node_index in enumerate(node_indices.tolist()):
                key, max_rank = self._node_samples[node_index]
                mask[row] &= self._draw_ranks(key, features) <= max_rank
        return mask
