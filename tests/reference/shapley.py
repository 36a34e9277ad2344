"""Shapley values of trees by enumeration of all subsets of features."""

from itertools import combinations
from math import comb

import numpy as np


def compute_conditional_mean(tree, row, known_features, node=0):
    """Return the tree's value if only `known_features` are known. Other splits are weighted by cover."""
    left = int(tree.left[node])
    if left < 0:
        return float(tree.value[node])
    feature = int(tree.feature_id[node])
    if feature not in known_features:
        return sum(
            float(tree.cover[child])
            / float(tree.cover[node])
            * compute_conditional_mean(tree, row, known_features, child)
            for child in (left, left + 1)
        )
    if np.isnan(row[feature]):
        goes_left = tree.default_left[node]
    elif node in tree.categories:
        goes_left = row[feature] not in tree.categories[node]
    else:
        goes_left = row[feature] < tree.threshold[node]
    return compute_conditional_mean(tree, row, known_features, left + (not goes_left))


def compute_shapley_values(trees, row):
    """Return a value for each feature of `row`, and last the mean of the trees' sum."""
    feature_count = len(row)
    means = {
        frozenset(subset): sum(compute_conditional_mean(tree, row, subset) for tree in trees)
        for size in range(feature_count + 1)
        for subset in combinations(range(feature_count), size)
    }
    values = [
        sum(
            (means[subset | {feature}] - mean) / (feature_count * comb(feature_count - 1, len(subset)))
            for subset, mean in means.items()
            if feature not in subset
        )
        for feature in range(feature_count)
    ]
    return np.array([*values, means[frozenset()]])
