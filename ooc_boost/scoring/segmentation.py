"""Choosing the segments of a column: its values, calendar periods or quantile ranges."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.model.value_format import SECONDS_PER_DAY, format_value
from ooc_boost.scoring.segment_keys import SegmentColumn

DEFAULT_MAX_SEGMENTS = 100
SEGMENT_COUNT_LIMIT = 1000
_QUANTILE_COUNT = 10
_SAMPLE_ROWS = 1 << 17
_CALENDAR_UNITS = ("h", "D", "M", "Y")
_MAX_CALENDAR_SECONDS = 1e15

type Scalar = str | int | float | None
type SegmentLabel = tuple[str, Scalar | list[Scalar]]  # the name and the value of a segment


@dataclass(frozen=True)
class Segmentation:
    """Segments of numbers in ascending order, then those of texts, and last that of missing values."""

    labels: list[SegmentLabel]
    upper_bounds: Array  # float64, inclusive, for each segment of numbers
    text_segments: Array  # the segment of each text code, then that of missing values
    text_numbers: Array | None  # the number of each text code, if texts stand for numbers

    def assign_rows(self, keys: Array) -> Array:
        """Return the uint16 segment index of each of `keys`."""
        numbers, codes = _resolve_keys(keys, self.text_numbers)
        indices = np.where(
            np.isnan(numbers), self.text_segments[codes], self.upper_bounds.searchsorted(numbers)
        )
        return indices.astype(np.uint16)


def _resolve_keys(keys: Array, text_numbers: Array | None) -> tuple[Array, Array]:
    """Return the numbers and the text codes of `keys`, with `text_numbers` in place of their codes."""
    numbers, codes = keys["number"], keys["code"]
    if text_numbers is None:
        return numbers, codes
    return np.where(codes < 0, numbers, text_numbers[codes]), np.full_like(codes, -1)


class _NumberSummary:
    """The distinct numbers and calendar periods, each while there are at most `max_count`."""

    def __init__(self, kind: str, max_count: int) -> None:
        self.kind = kind
        self._max_count = max_count
        self._has_whole_days = kind == "timestamp"
        self._values: Array | None = np.empty(0)
        units = _CALENDAR_UNITS if kind == "timestamp" else ()
        self._periods = {unit: np.empty(0, f"datetime64[{unit}]") for unit in units}

    def add(self, numbers: Array) -> None:
        """`numbers` has no NaN."""
        if self._values is not None:
            values = np.union1d(self._values, numbers + 0.0)
            self._values = values if len(values) <= self._max_count else None
        self._has_whole_days = self._has_whole_days and not (numbers % SECONDS_PER_DAY).any()
        if self._periods:
            seconds = np.clip(numbers, -_MAX_CALENDAR_SECONDS, _MAX_CALENDAR_SECONDS)
            hours = np.unique(np.floor(seconds / 3600)).astype(np.int64).view("datetime64[h]")
            merged = {
                unit: np.union1d(seen, hours.astype(seen.dtype)) for unit, seen in self._periods.items()
            }
            self._periods = {unit: seen for unit, seen in merged.items() if len(seen) <= self._max_count}

    def create_segments(self, sample: Array) -> tuple[list[SegmentLabel], Array]:
        """Return the labels and the upper bounds. `sample` gives the quantiles, if those are needed."""
        if self._values is not None:
            return [self._create_label(value) for value in self._values.tolist()], self._values
        if self._periods:
            periods = next(iter(self._periods.values()))
            names = [f"{name.replace('T', ' ')}:00" if "T" in name else name for name in map(str, periods)]
            ends = (periods.view(np.int64) + 1).view(periods.dtype).astype("datetime64[s]").astype(np.float64)
            return [(name, name) for name in names], np.append(np.nextafter(ends[:-1], -np.inf), np.inf)
        count = min(_QUANTILE_COUNT, self._max_count)
        cuts = np.unique(np.quantile(sample, np.arange(1, count) / count, method="inverted_cdf"))
        bounds: list[SegmentLabel] = [("", None), *map(self._create_label, cuts.tolist()), ("", None)]
        labels: list[SegmentLabel] = []
        for (low_name, low), (high_name, high) in pairwise(bounds):
            name = f"({low_name}, {high_name}]" if low_name and high_name else f"> {low_name}"
            labels.append((name if low_name else f"<= {high_name}", [low, high]))  # type: ignore[list-item]
        return labels, np.append(cuts, np.inf)

    def _create_label(self, value: float) -> SegmentLabel:
        if self._has_whole_days:
            name = format_value(value / SECONDS_PER_DAY, "date")
        else:
            name = format_value(value, self.kind)
        if self.kind in ("timestamp", "time"):
            return name, name
        return name, int(value) if value.is_integer() else float(name)


def choose_segments(column: SegmentColumn, key_chunks: Iterable[Array], max_segments: int) -> Segmentation:
    """Return the segments of the keys in `key_chunks`. Some segments may have no rows."""
    texts, text_numbers = column.finish()
    summary = _NumberSummary(column.kind, max_segments)
    text_counts = np.zeros(len(texts) + 1, np.int64)
    generator = np.random.default_rng(0)
    sample, sample_fraction = np.empty((2, 0)), 1.0  # numbers and their random priorities
    for keys in key_chunks:
        numbers, codes = _resolve_keys(keys, text_numbers)
        text_counts += np.bincount(codes + 1, minlength=len(text_counts))
        numbers = numbers[~np.isnan(numbers)]
        summary.add(numbers)
        priorities = generator.random(len(numbers))
        is_sampled = priorities < sample_fraction
        sample = np.hstack([sample, [numbers[is_sampled], priorities[is_sampled]]])
        while sample.shape[1] > _SAMPLE_ROWS:
            sample_fraction *= 0.75
            sample = sample[:, sample[1] < sample_fraction]
    labels, upper_bounds = summary.create_segments(sample[0])

    counts = text_counts[1:].tolist()
    by_frequency = sorted(np.flatnonzero(counts).tolist(), key=lambda code: (-counts[code], texts[code]))
    named_codes = sorted(by_frequency[:max_segments], key=texts.__getitem__)
    other_index = len(labels) + len(named_codes)
    text_segments = np.append(np.full(len(texts), other_index), other_index + 1)
    text_segments[named_codes] = np.arange(len(labels), other_index)
    labels += [(texts[code], texts[code]) for code in named_codes]
    other_name = f"({len(by_frequency) - len(named_codes):,} others)"
    labels += [(other_name, []), ("(missing)", None)]
    return Segmentation(labels, upper_bounds, text_segments, text_numbers)
