"""The features that a node may split on, and the monotone direction of each."""

from collections.abc import Callable, Sequence

import numpy as np

from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError, suggest_name
from ooc_boost.kernels.jit import Array
from ooc_boost.params import TrainParams
from ooc_boost.store.columns import find_indices
from ooc_boost.trees.column_sampler import ColumnSampler

# Maps the features that a parameter names, and that parameter's name, to feature indices; -1 if absent.
FeatureResolver = Callable[[Sequence[str | int], str], Array]


def resolve_feature_ids(
    features: Sequence[str | int], schema: Schema, parameter: str, column_count: int = 0
) -> Array:
    """Return the uint64 ids of features given by name or index. `column_count` is an array's width, or 0."""
    ids_by_name = {column.name: index for index, column in enumerate(schema.columns or ())}
    id_limit = (column_count or 2**64) if schema.columns is None else len(ids_by_name)
    ids = []
    for feature in features:
        if isinstance(feature, str):
            feature = feature.strip()
            if feature in ids_by_name:
                feature = ids_by_name[feature]
            elif (digits := feature.removeprefix("f" if schema.columns is None else "")).isdigit():
                feature = int(digits)
        if isinstance(feature, str) or not 0 <= feature < id_limit:
            raise InputError(
                f"{parameter} names the feature {feature!r}, which the data lacks."
                + (suggest_name(str(feature), ids_by_name) or f" Its indices run from 0 to {id_limit - 1}.")
            )
        ids.append(feature)
    return np.array(ids, np.uint64)


def _resolve_feature_weights(
    weights: Sequence[float], schema: Schema, ids: Array, column_count: int
) -> Array | None:
    """Return `weights`, which are by feature id, by feature index; None if there are none."""
    if not weights:
        return None
    width = column_count if schema.columns is None else len(schema.columns)
    # LibSVM files declare no width, and their last features may have no entry.
    min_width = width or int(ids.max(initial=0)) + 1
    if not min_width <= len(weights) <= (width or len(weights)):
        raise InputError(
            f"feature_weights has {len(weights):,} values, and the data has {min_width:,} features. "
            "Give one weight for each feature, by position."
        )
    return np.asarray(np.array(weights)[ids])


class SplitConstraints:
    """The monotone and interaction constraints, by feature index."""

    def __init__(self, params: TrainParams, schema: Schema, ids: Array, resolve: FeatureResolver) -> None:
        self.directions = np.zeros(len(ids), np.int8)  # 1 for increasing, -1 for decreasing
        features = resolve([name for name, _ in params.monotone_constraints], "monotone_constraints")
        for feature, (_, direction) in zip(features, params.monotone_constraints, strict=True):
            if feature >= 0 and direction:
                if ids[feature] in schema.categorical_ids:
                    name = schema.get_feature_name(int(ids[feature]))
                    raise InputError(
                        f"The feature '{name}' holds categories, which have no order to be monotone in."
                    )
                self.directions[feature] = direction
        self.interaction_sets = [
            set(resolve(names, "interaction_constraints").tolist()) - {-1}
            for names in params.interaction_constraints
        ]
        self._paths: list[frozenset[int]] = []  # for each frontier node, the features of its ancestors

    def reset_paths(self, n_trees: int) -> None:
        self._paths = [frozenset()] * n_trees

    def extend_paths(self, parents: Array, features: Array) -> None:
        """Advance to the children of the node indices `parents`, which split on `features`."""
        if self.interaction_sets:
            child_paths = []
            for parent, feature in zip(parents.tolist(), features.tolist(), strict=True):
                path = self._paths[parent] | {feature}
                child_paths += [path, path]
            self._paths = child_paths

    def apply_to_mask(self, mask: Array, node_indices: Array, features: Array) -> None:
        """Clear the entries of `mask`, bool[node_indices, features], that violate an interaction
        constraint.
        """
        if self.interaction_sets:
            for row, node_index in enumerate(node_indices.tolist()):
                if path := self._paths[node_index]:
                    supersets = (allowed for allowed in self.interaction_sets if path <= allowed)
                    mask[row] &= np.isin(features, list(path.union(*supersets)))


class FeatureSelector:
    """Combines column sampling and constraints into the features that each node of a frontier may use."""

    def __init__(
        self,
        params: TrainParams,
        schema: Schema,
        ids: Array,
        n_outputs: int,
        selected_features: Sequence[str | int] | None = None,
        column_count: int = 0,
    ) -> None:
        """`ids` has the feature id of each feature index.

        `selected_features`, if given, names the usable features.
        """

        def resolve_features(names: Sequence[str | int], parameter: str) -> Array:
            return find_indices(ids, resolve_feature_ids(names, schema, parameter, column_count))

        self._constraints = SplitConstraints(params, schema, ids, resolve_features)
        candidates = (
            None
            if selected_features is None
            else np.setdiff1d(resolve_features(selected_features, "features"), [-1])
        )
        weights = _resolve_feature_weights(params.feature_weights, schema, ids, column_count)
        self._sampler = ColumnSampler(params, len(ids), n_outputs, candidates, weights)
        is_sampled = min(params.colsample_bytree, params.colsample_bylevel, params.colsample_bynode) < 1
        self.allows_all = not (
            is_sampled or self._constraints.interaction_sets or selected_features is not None
        )
        self.directions = self._constraints.directions
        self.round_mask: Array | None = None  # bool[features]: those of any tree of the round; None for all

    def start_round(self, round_index: int, n_trees: int) -> None:
        if not self.allows_all:
            self._constraints.reset_paths(n_trees)
            self.round_mask = self._sampler.sample_trees(round_index)

    def start_level(self, nodes: Array, depth: int) -> None:
        if not self.allows_all:
            self._sampler.sample_level(nodes, depth)

    def record_splits(self, parents: Array, features: Array) -> None:
        """Record that the node indices `parents` split on `features`."""
        self._constraints.extend_paths(parents, features)

    def get_allowed_mask(self, node_indices: Array, features: Array) -> Array:
        """Return bool[node_indices, features] for int64 feature indices, or an empty array if all are
        allowed.
        """
        if self.allows_all:
            return np.empty((0, 0), bool)
        mask = self._sampler.get_mask(node_indices, features)
        self._constraints.apply_to_mask(mask, node_indices, features)
        return mask
