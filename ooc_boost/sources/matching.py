"""The one rule that matches column names and categories with known ones.

An exact match wins. Otherwise a text matches the one known text that has the same `normalize_text`.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import cached_property

import numpy as np

from ooc_boost.data.batch import Batch, Strings
from ooc_boost.data.schema import Schema
from ooc_boost.data.vocabulary import UNKNOWN, Vocabulary, apply_codes
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.sources.report import Event, EventCounts
lazy from ooc_boost.data.strings import concatenate_strings

_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})(?:e[-+][0-9]{1,2})?")
_BOOLEANS = {"true": "1", "false": "0"}
_ZERO_DECIMALS = re.compile(r"(-?[0-9]+)\.0+")
AMBIGUOUS_CODE = -2
_MIN_FILTERED_NAMES = 16  # Fewer are normalized faster than they are filtered.


def normalize_text(text: str) -> str:
    """Remove differences in outer spaces, Unicode form, case, and the spelling of numbers and booleans."""
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).strip()
    if _NUMBER.fullmatch(text):
        digits = format(Decimal(text), "f")
        digits = digits.rstrip("0").removesuffix(".") if "." in digits else digits
        return "0" if digits == "-0" else digits
    return _BOOLEANS.get(text, text)


def _strip_zero_decimals(text: str) -> str:
    """The only normalization of text version 1."""
    return match[1] if (match := _ZERO_DECIMALS.fullmatch(text)) else text


def match_column_names(names: Collection[str], known: Collection[str], origin: str) -> dict[str, str]:
    """Return the known name for each of the data's `names` that is another spelling of one."""
    present = set(names)
    absent = [name for name in known if name not in present]
    if not absent or not (unknown := [name for name in names if name not in known]):
        return {}
    candidates, unknown_groups = _group_names(absent), _group_names(unknown)
    renames = {}
    for key in filter(candidates.__contains__, unknown_groups):
        if len(candidates[key]) > 1 or len(unknown_groups[key]) > 1:
            actual, expected = (" and ".join(map(repr, group[key])) for group in (unknown_groups, candidates))
            raise InputError(
                f"{origin} has {actual}, which is ambiguous as a spelling of {expected}. Rename the column."
            )
        renames[unknown_groups[key][0]] = candidates[key][0]
    return renames


def _group_names(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(normalize_text(name.removeprefix("# ")), []).append(name)  # numpy's header prefix
    return groups


class VocabularyIndex:
    """A vocabulary's codes by normalized name. It is built when a name first fails to match exactly."""

    def __init__(self, vocabulary: Vocabulary, text_version: int) -> None:
        self.vocabulary = vocabulary
        self._normalize = _strip_zero_decimals if text_version == 1 else normalize_text

    def _get_key(self, name: bytes) -> str:
        return self._normalize(name.decode(errors="surrogateescape"))

    @cached_property
    def _codes(self) -> dict[str, int]:
        codes: dict[str, int] = {}
        for code, name in enumerate(self.vocabulary.names.tolist()):
            key = self._get_key(name)
            codes[key] = AMBIGUOUS_CODE if key in codes else code
        return codes

    @cached_property
    def _signatures(self) -> Array:
        keys = [*self._codes, *(word for word, digit in _BOOLEANS.items() if digit in self._codes)]
        return np.unique(
            _compute_signatures(Strings.from_iterable(key.encode(errors="surrogateescape") for key in keys))
        )

    def match_names(self, names: Strings) -> tuple[Array, Array]:
        """Return each name's code, `UNKNOWN` or `AMBIGUOUS_CODE`, and the indices of inexact matches."""
        codes = self.vocabulary.lookup_codes(names)
        indices = np.flatnonzero(codes == UNKNOWN)
        if len(indices) > _MIN_FILTERED_NAMES and len(self.vocabulary):
            signatures = _compute_signatures(names)[indices]
            nearest = self._signatures.take(self._signatures.searchsorted(signatures), mode="clip")
            indices = indices[(nearest == signatures) | (signatures == 0)]
        codes[indices] = [self._codes.get(self._get_key(names[index]), UNKNOWN) for index in indices.tolist()]
        return codes, indices[codes[indices] != UNKNOWN]


class CategoryMatcher:
    """Replaces category names in batches by a model's codes. Thread-safe."""

    def __init__(
        self, schema: Schema, vocabularies: Mapping[int, Vocabulary], classes: Iterable[object] = ()
    ) -> None:
        self._schema = schema
        version = schema.text_version
        self._indexes = {feature: VocabularyIndex(names, version) for feature, names in vocabularies.items()}
        self._classes = VocabularyIndex(
            Vocabulary(Strings.from_iterable(name.encode() for name in classes if isinstance(name, str))),
            version,
        )

    @cached_property
    def vocabularies(self) -> dict[str, Vocabulary]:
        """The known names by column name, the label's among them."""
        by_name = {
            self._schema.get_feature_name(feature): index.vocabulary
            for feature, index in self._indexes.items()
        }
        return by_name | {self._schema.label or "": self._classes.vocabulary}

    def match_batch(self, batch: Batch) -> tuple[Batch, EventCounts]:
        """Text labels keep a dictionary, in the model's spelling, so that an unknown one can be named."""
        counts: EventCounts = Counter()
        features, targets = batch.features, batch.targets
        codes = {}
        for feature, names in features.dictionaries.items():
            if (index := self._indexes.get(feature)) is None:
                continue
            codes[feature], inexact = index.match_names(names)
            if len(inexact):
                values = features.get_column(feature)
                is_ambiguous = codes[feature][inexact] == AMBIGUOUS_CODE
                for event, selected in (
                    (Event.AMBIGUOUS_VALUE, is_ambiguous),
                    (Event.RESPELLED_VALUE, ~is_ambiguous),
                ):
                    counts[event, self._schema.get_feature_name(feature)] = int(
                        np.isin(values, inexact[selected]).sum()
                    )
                np.maximum(codes[feature], UNKNOWN, out=codes[feature])
        if codes:
            features, unknown_counts = apply_codes(features, codes)
            for feature, count in unknown_counts.items():
                counts[Event.UNMATCHED_VALUE, self._schema.get_feature_name(feature)] = count
        if targets.label_names is not None:
            classes = self._classes.vocabulary.names
            pairs = zip(
                self._classes.match_names(targets.label_names)[0].tolist(),
                targets.label_names.tolist(),
                strict=True,
            )
            targets = replace(
                targets,
                label_names=Strings.from_iterable(
                    name if code < 0 else classes[code] for code, name in pairs
                ),
            )
        return Batch(features, targets), +counts


class DeferredMatcher(CategoryMatcher):
    """Tells a reader the names that any of `matchers` knows, and leaves the matching to each of them."""

    def __init__(self, matchers: Iterable[CategoryMatcher]) -> None:
        super().__init__(Schema(), {})
        self._matchers = list(matchers)

    @cached_property
    def vocabularies(self) -> dict[str, Vocabulary]:
        merged: dict[str, Vocabulary] = {}
        for matcher in self._matchers:
            for name, vocabulary in matcher.vocabularies.items():
                if (earlier := merged.get(name)) is not None:
                    vocabulary = Vocabulary(concatenate_strings([earlier.names, vocabulary.names]))
                merged[name] = vocabulary
        return merged

    def match_batch(self, batch: Batch) -> tuple[Batch, EventCounts]:
        return batch, Counter()


def _compute_signatures(names: Strings) -> Array:
    signatures = np.empty(len(names), np.uint64)
    _fill_signatures(
        np.require(names.offsets, np.int64, ["C", "W"]), np.require(names.data, None, ["C", "W"]), signatures
    )
    return signatures


@kernel
def _fill_signatures(offsets: Array, data: Array, signatures: Array) -> None:
    """Hash each name's letters, in lower case, and its digits from 1 to 9.

    Names with one normalized text have one signature, except those that get 0: a name beyond ASCII, or with
    what may be an exponent.
    """
    for index in range(len(signatures)):
        signature, is_irregular, previous = np.uint64(1), False, 0
        for byte in data[offsets[index] : offsets[index + 1]]:
            lower = byte | 0x20
            is_irregular |= (byte >= 0x80) | (
                (previous == ord("e")) & ((byte == ord("+")) | (byte == ord("-")))
            )
            is_counted = ((lower >= ord("a")) & (lower <= ord("z"))) | (
                (byte >= ord("1")) & (byte <= ord("9"))
            )
            signature = (signature ^ np.uint64(lower)) * np.uint64(0x100000001B3) if is_counted else signature
            previous = lower
        signatures[index] = 0 if is_irregular else signature
