"""The time of a round, from its disk time and its compute time. Nothing here measures anything."""

import math
from dataclasses import dataclass

from ooc_boost.params import TrainParams
from ooc_boost.params.groups import MAX_RESAMPLE_INTERVAL

TYPICAL_RESAMPLE_INTERVAL = 16  # Longer intervals cost accuracy.
# An interval above the typical one is chosen only if the disk would take this multiple of the compute time.
_MAX_DISK_RATIO = 1.5


def estimate_overlapped_seconds(disk_seconds: float, cpu_seconds: float) -> float:
    """Return the time of I/O and computation that overlap.

    This is a smooth maximum: about the larger argument, and 1.19 times it if both are equal.
    """
    return float((disk_seconds**4 + cpu_seconds**4) ** 0.25)


@dataclass(frozen=True)
class RoundCost:
    """The elapsed seconds that each resource would need for one round, if it never waited for another."""

    disk_seconds: float
    overlapped_seconds: float  # computation that runs while pages are read
    serial_seconds: float = 0.0  # computation between passes
    prefetch_seconds: float = 0.0  # the part of `disk_seconds` that fills the rings between passes
    min_seconds: float = 0.0  # as measured while reading and computing at once, which slow each other

    @property
    def compute_seconds(self) -> float:
        return self.overlapped_seconds + self.serial_seconds

    @property
    def is_disk_bound(self) -> bool:
        return self.disk_seconds > self.compute_seconds

    @property
    def seconds(self) -> float:
        disk_seconds = self.disk_seconds - min(self.disk_seconds, self.serial_seconds, self.prefetch_seconds)
        seconds = self.serial_seconds + estimate_overlapped_seconds(disk_seconds, self.overlapped_seconds)
        return max(seconds, self.min_seconds)


def choose_resample_interval(pass_seconds: float, compute_seconds: float) -> int:
    """Return the smallest interval at which the disk no longer limits a round of `compute_seconds`.

    `pass_seconds` is the disk time of all streamed pages.
    """
    ratio = pass_seconds / compute_seconds if compute_seconds else MAX_RESAMPLE_INTERVAL
    interval = math.ceil(max(2, min(ratio, TYPICAL_RESAMPLE_INTERVAL), ratio / _MAX_DISK_RATIO))
    return min(interval, MAX_RESAMPLE_INTERVAL)


def get_fixed_resample_interval(params: TrainParams, model_count: int) -> int | None:
    """Return the only interval worth suggesting, or None if it depends on the disk."""
    if params.num_parallel_tree > 1:  # The trees of a forest cannot share a sample.
        return 1
    return 2 if model_count > 1 else None  # Cross-validation reads all pages in each round at any interval.
