"""Detecting categories that are equal after normalization, and so may be one value written in two ways."""

from collections.abc import Mapping

from ooc_boost.data.batch import Strings
from ooc_boost.data.schema import Schema
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.sources.matching import normalize_text


def _find_duplicate_pair(names: Strings) -> tuple[str, str] | None:
    data = names.data
    is_normalized = (
        (data > ord(" ")) & (data < 128) & ((data < ord("A")) | (data > ord("Z"))) & (data != ord("."))
    )
    if is_normalized.all():
        return None
    by_key: dict[str, str] = {}
    for name in names.tolist():
        text = name.decode(errors="surrogateescape")
        first = by_key.setdefault(" ".join(normalize_text(text).split()), text)
        if first != text:
            return first, text
    return None


def describe_near_duplicate_categories(vocabularies: Mapping[int, Vocabulary], schema: Schema) -> str | None:
    """Return a warning if a feature has such a pair. Only the user can tell whether to merge them."""
    pairs = {
        feature_id: pair
        for feature_id, vocabulary in vocabularies.items()
        if (pair := _find_duplicate_pair(vocabulary.names))
    }
    if not pairs:
        return None
    (feature_id, (first, second)), *others = pairs.items()
    verb = "has" if len(others) == 1 else "have"
    suffix = f" {len(others):,} more of the columns {verb} such a pair." if others else ""
    return (
        f"Column {schema.get_feature_name(feature_id)!r} has both {first[:60]!a} and {second[:60]!a}, "
        "which differ "
        "only in case, spaces, accent encoding or zeros. They count as two categories; if they are "
        f"one, spell them alike.{suffix}"
    )
