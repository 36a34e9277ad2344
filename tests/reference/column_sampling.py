"""Column sampling from its definition. It shares only the random hash with the product."""

import math

import numpy as np

from ooc_boost.kernels.random import derive_key, draw_sort_keys


def sample_node_features(params, n_features, round_index, output, branches, node_id, weights=None):
    """Return the feature indices of one node: a sample of its level's sample of its tree's sample.

    `branches` leads from the root to the node. `weights` is by feature index.
    """
    depth = len(branches)
    path = int("".join(map(str, (0, *branches[-64:]))), 2)
    features = list(range(n_features))
    for purpose, fraction, indices in [
        ("tree", params.colsample_bytree, ()),
        ("level", params.colsample_bylevel, (depth,)),
        ("node", params.colsample_bynode, (depth, path) if params.grow_policy == "lossguide" else (node_id,)),
    ]:
        key = derive_key(params.seed, purpose, round_index, output, *indices)
        random_ranks = draw_sort_keys(key, np.arange(n_features)).tolist()
        if weights:
            variates = [-math.log(1 - ((rank >> 32) + 0.5) / 2**32) for rank in random_ranks]
            random_ranks = [
                (weight == 0, variate / (weight or 1))
                for variate, weight in zip(variates, weights, strict=True)
            ]
        sample_size = max(1, math.floor(fraction * len(features)))
        features = sorted(features, key=random_ranks.__getitem__)[:sample_size]
    return features
