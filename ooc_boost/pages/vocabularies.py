"""Category vocabularies in the metadata and in the cache key of a page set."""

import numpy as np

from ooc_boost.data.batch import Strings
from ooc_boost.data.strings import concatenate_strings, take_strings
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.store.derived import PageMetadata


def serialize_vocabularies(vocabularies: dict[int, Vocabulary]) -> PageMetadata:
    """Return `vocabularies`, which are keyed by feature id, as arrays for the page cache."""
    parts = [vocabulary.names for vocabulary in vocabularies.values()]
    names = concatenate_strings([Strings.from_iterable([]), *parts])
    return {
        "categorical_ids": np.array(list(vocabularies), np.uint64),
        "name_starts": np.cumsum([0, *map(len, parts)]),
        "name_offsets": names.offsets,
        "names": names.data,
    }


def deserialize_vocabularies(metadata: PageMetadata) -> dict[int, Vocabulary]:
    names = Strings(metadata["name_offsets"], metadata["names"])
    starts = metadata["name_starts"]
    return {
        feature_id: Vocabulary(take_strings(names, np.arange(starts[index], starts[index + 1])))
        for index, feature_id in enumerate(metadata["categorical_ids"].tolist())
    }


def to_cache_key(vocabularies: dict[int, Vocabulary]) -> dict[int, list[str]]:
    """Return `vocabularies` as a JSON value."""
    return {
        feature_id: [name.hex() for name in vocabulary.names.tolist()]
        for feature_id, vocabulary in vocabularies.items()
    }
