"""The read rates of a run's shards and scratch directory. Each is measured once, and only if it is needed."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.pages.read_plan import apply_read_settings
from ooc_boost.params.values import Shard
from ooc_boost.pipeline.devices import inspect_volume
from ooc_boost.pipeline.disk_probe import combine_rates, measure_shard_rates
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.store.shard_directories import locate_shards


class DiskRates:
    """`files` has, for each of `shards`, an existing file to read, or None to write a probe."""

    def __init__(
        self, shards: Sequence[Shard], files: Sequence[Path | None], scratch: Path, context: ExecutionContext
    ) -> None:
        self.shards = shards
        self._files = files
        self._scratch = scratch
        self._budget = context.budget

    @classmethod
    def from_training_data(cls, data: TrainingData) -> Self:
        """Return the rates of the directories that hold the pages of `data`, or else its blocks."""
        store = data.spec.store
        settings = data.context.settings
        reader = data.builder.page_reader
        if reader is not None and not reader.pages.in_shards:
            shards = [apply_read_settings(Shard(data.spec.scratch), settings)]
        else:
            shards = [
                apply_read_settings(shard, settings) for shard in locate_shards(store.path, store.manifest)
            ]
        files = [file.path for file in reader.pages.files.readers] if reader else [None] * len(shards)
        return cls(shards, files, data.spec.scratch, data.context)

    @property
    def is_limited(self) -> bool:
        return any(shard.read_limit for shard in self.shards)

    @property
    def is_scratch_equivalent(self) -> bool:
        """Whether reading from the scratch directory is like reading from the shards."""
        scratch = inspect_volume(self._scratch.resolve())
        volumes = (inspect_volume(shard.path) for shard in self.shards)
        return not self.is_limited and all(map(scratch.is_on_same_device, volumes))

    @cached_property
    def _measured_rates(self) -> dict[int, float]:
        """By the index of each shard that has no read limit."""
        indices = [index for index, shard in enumerate(self.shards) if not shard.read_limit]
        rates = measure_shard_rates(
            [self.shards[index] for index in indices], self._budget, [self._files[index] for index in indices]
        )
        return dict(zip(indices, rates, strict=True))

    def get_shard_rate(self, *, is_cached: bool) -> float:
        """Return the bytes per second of a pass. A read limit also applies to the OS page cache."""
        rates = [
            shard.read_limit or (math.inf if is_cached else self._measured_rates[index])
            for index, shard in enumerate(self.shards)
        ]
        return combine_rates(self.shards, rates)

    @cached_property
    def scratch_rate(self) -> float:
        return measure_shard_rates([Shard(self._scratch.resolve())], self._budget)[0]
