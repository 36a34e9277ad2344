"""Label statistics that the manifest stores, so that training need not read a block for them."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from ooc_boost.data.batch import Targets
from ooc_boost.data.schema import MAX_CLASSES, Schema
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array

Label = float | str


def _decode_label(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        raise InputError(f"The label {name[:40]!r} is not UTF-8 text. Check --label.") from None


@dataclass(frozen=True)
class LabelSummary:
    # (label, row count), sorted by label; None if there are more than MAX_CLASSES labels.
    counts: list[tuple[Label, int]] | None = field(default_factory=list)
    low: float | None = None  # these three are None for text labels
    high: float | None = None
    total: float | None = None
    weighted: bool = False
    offset: bool = False
    grouped: bool = False

    @classmethod
    def from_targets(cls, targets: Targets) -> LabelSummary:
        assert targets.label is not None
        if len(targets.label) == 0:
            return cls()
        values, counts = _count_distinct(targets.label)
        flags = targets.weight is not None, targets.offset is not None, targets.group is not None
        names = targets.label_names
        label_counts = None
        if len(values) <= MAX_CLASSES:
            labels = (
                values.tolist() if names is None else [_decode_label(names[int(code)]) for code in values]
            )
            label_counts = list(zip(labels, counts.tolist(), strict=True))
        if names is not None:
            return cls(label_counts, None, None, None, *flags)
        return cls(label_counts, float(values[0]), float(values[-1]), float(targets.label.sum()), *flags)

    def is_consistent_with_schema(self, schema: Schema) -> bool:
        """Return whether rows with `schema` could have this summary."""
        is_text = schema.label_kind == "text"
        if self.counts == [] or any(isinstance(label, str) != is_text for label, _ in self.counts or ()):
            return False
        if self.low is None or self.high is None:
            return is_text
        in_range = (self.low <= float(label) <= self.high for label, _ in self.counts or ())
        return not is_text and -np.inf < self.low <= self.high < np.inf and all(in_range)

    def is_consistent_with_targets(self, targets: Targets) -> bool:
        """Return whether `targets` could belong to the summarized rows."""
        assert targets.label is not None
        if (targets.offset is not None, targets.group is not None) != (self.offset, self.grouped):
            return False
        if targets.weight is not None and not self.weighted:
            return False
        if self.low is None or self.high is None:
            return targets.label_names is not None
        is_in_range = self.low <= targets.label.min() and targets.label.max() <= self.high
        return targets.label_names is None and bool(is_in_range)

    def subtract(self, dropped: LabelSummary, sample: LabelSummary) -> LabelSummary | None:
        """Return the summary without the rows of `dropped`, or None if all other rows must be read for it.

        `sample` summarizes some of the remaining rows.
        """
        if self.weighted != sample.weighted:
            return None
        if self.counts is not None and dropped.counts is not None:
            counts = sorted((Counter(dict(self.counts)) - Counter(dict(dropped.counts))).items())
            if self.total is None:
                return replace(self, counts=counts)
            total = sum(float(label) * count for label, count in counts)
            return replace(
                self, counts=counts, low=float(counts[0][0]), high=float(counts[-1][0]), total=total
            )
        keeps_low = self.low == sample.low or self.low != dropped.low
        keeps_high = self.high == sample.high or self.high != dropped.high
        if sample.counts is None and keeps_low and keeps_high:
            return replace(self, total=None if self.total is None else self.total - (dropped.total or 0))
        return None

    def __add__(self, other: LabelSummary) -> LabelSummary:
        counts = None
        if self.counts is not None and other.counts is not None:
            merged = Counter(dict(self.counts)) + Counter(dict(other.counts))
            counts = sorted(merged.items()) if len(merged) <= MAX_CLASSES else None
        return LabelSummary(
            counts,
            min((low for low in (self.low, other.low) if low is not None), default=None),
            max((high for high in (self.high, other.high) if high is not None), default=None),
            None if self.total is None and other.total is None else (self.total or 0) + (other.total or 0),
            self.weighted or other.weighted,
            self.offset or other.offset,
            self.grouped or other.grouped,
        )


def _count_distinct(labels: Array) -> tuple[Array, Array]:
    """Return the sorted distinct labels and their counts. Binary labels are counted without a sort."""
    extremes = np.unique([labels.min(), labels.max()])
    counts = np.array([np.count_nonzero(labels == extreme) for extreme in extremes])
    return (extremes, counts) if counts.sum() == len(labels) else np.unique(labels, return_counts=True)
