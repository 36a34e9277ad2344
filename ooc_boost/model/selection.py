"""A model over only the features that its training was limited to, numbered in the order of the selection."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.tree import Tree


def drop_unselected_features(ensemble: Ensemble) -> Ensemble:
    """Return `ensemble` without trees, and with only its `selected_features`."""
    selected, schema = ensemble.selected_features or (), ensemble.schema
    if schema.columns is not None:
        schema = replace(schema, columns=tuple(schema.columns[feature_id] for feature_id in selected))
    vocabularies = {
        index: ensemble.vocabularies[feature_id]
        for index, feature_id in enumerate(selected)
        if feature_id in ensemble.vocabularies
    }
    record = ensemble.training
    return replace(
        ensemble,
        schema=schema,
        n_features=len(selected),
        vocabularies=vocabularies,
        trees=[],
        selected_features=None,
        category_types={},
        training=record and replace(record, counts=record.counts.renumber_features(selected)),
    )


def renumber_features(trees: Iterable[Tree], selected: Sequence[int]) -> Iterator[Tree]:
    """Yield `trees` with each feature id replaced by its index in `selected`."""
    ids = np.array(selected, np.uint64)
    order = ids.argsort()
    sorted_ids, indices = ids[order], order.astype(np.uint64)
    for tree in trees:
        yield replace(tree, feature_id=indices[sorted_ids.searchsorted(tree.feature_id)] * (tree.left >= 0))
