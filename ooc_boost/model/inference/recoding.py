"""Translation from a batch's dictionary indices to the codes of a model's vocabularies."""

from collections.abc import Mapping

import numpy as np

from ooc_boost.data.batch import Dense, Sparse
from ooc_boost.data.vocabulary import UNKNOWN, Vocabulary, apply_codes


def recode_categories(features: Dense | Sparse, vocabularies: Mapping[int, Vocabulary]) -> Dense | Sparse:
    """Return `features` with codes and no dictionaries. Without a vocabulary, every category is UNKNOWN."""
    if not features.dictionaries:
        return features
    codes = {
        feature: vocabularies[feature].lookup_codes(names)
        if feature in vocabularies
        else np.full(len(names), UNKNOWN, np.int32)
        for feature, names in features.dictionaries.items()
    }
    return apply_codes(features, codes)[0]
