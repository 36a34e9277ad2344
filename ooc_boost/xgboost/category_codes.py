"""Models of features that hold category codes, which XGBoost reads as indices into the category names.

Training here treats each code as a name, and numbers the names in its own order.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ooc_boost.data.batch import Strings
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.model import Ensemble, Tree


def find_code_features(ensemble: Ensemble) -> frozenset[int]:
    """Return the ids of the categorical features in which each category's name is its index."""
    return frozenset(
        feature_id
        for feature_id, vocabulary in ensemble.vocabularies.items()
        if all(vocabulary.names[index] == b"%d" % index for index in range(len(vocabulary)))
    )


def index_categories_by_code(ensemble: Ensemble, feature_ids: Collection[int]) -> Ensemble:
    """Return an equivalent model in which, for `feature_ids`, each category's index is its name."""
    codes = {
        feature_id: np.array(list(map(int, vocabulary.names.tolist())), np.int32)
        for feature_id, vocabulary in ensemble.vocabularies.items()
        if feature_id in feature_ids
    }
    if not codes:
        return ensemble

    def recode_tree(tree: Tree) -> Tree:
        recoded = {
            node: np.sort(codes[feature_id][indices])
            for node, indices in tree.categories.items()
            if (feature_id := int(tree.feature_id[node])) in codes
        }
        return replace(tree, categories=tree.categories | recoded)

    vocabularies = {
        feature_id: Vocabulary(
            Strings.from_iterable(b"%d" % code for code in range(values.max(initial=-1) + 1))
        )
        for feature_id, values in codes.items()
    }
    trees = list(map(recode_tree, ensemble.trees))
    return replace(ensemble, trees=trees, vocabularies=ensemble.vocabularies | vocabularies)
