"""Shared by the systems experiments: generated stores in a temporary directory, and timed rounds."""

import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ooc_boost
from ooc_boost import Round, Store
from ooc_boost.runtime.memory import count_usable_cores
from tools.bench.datasets import ensure_dataset
from tools.bench.job import LABEL

MB = 10**6
# Every pass reads every page from the disk itself.
STREAMED = {"pin_pages": False, "direct_io": True}


@dataclass(frozen=True)
class Timing:
    """The median of the rounds after the first, which also loads kernels."""

    seconds: float
    bytes_read: float
    depth: int

    @property
    def per_pass(self) -> float:
        """The seconds for one read of all pages, which takes several histogram batches on wide data."""
        return self.seconds / self.depth

    @property
    def bytes_per_second(self) -> float:
        return self.bytes_read / self.seconds


@dataclass(frozen=True)
class Workspace:
    data_directory: Path  # generated files are kept here
    work_directory: Path
    scale: float  # a factor on each experiment's row count

    def ensure_source(self, shape: str, n_rows: int) -> Path:
        return ensure_dataset(
            shape, self.data_directory, int(n_rows * self.scale), 0, None, count_usable_cores()
        ).train

    def create_directories(self, count: int) -> list[Path]:
        return [Path(tempfile.mkdtemp(dir=self.work_directory)) for _ in range(count)]

    def create_store(self, shape: str, n_rows: int, **layout: Any) -> Store:
        return self.ingest_source(self.ensure_source(shape, n_rows), **layout)

    def ingest_source(self, source: Path, **layout: Any) -> Store:
        label = None if source.suffix == ".libsvm" else LABEL
        return ooc_boost.ingest(source, self.create_directories(1)[0], label=label, **layout)


def derive_pages(store: Store) -> None:
    ooc_boost.train(store, rounds=0)


def time_training(store: Store, rounds: int, max_depth: int, **settings: Any) -> Timing:
    if settings.get("tree_method", "hist") == "hist":
        derive_pages(store)  # at the disk's full speed
    reports: list[Round] = []
    ooc_boost.train(store, rounds=rounds, max_depth=max_depth, callbacks=[reports.append], **settings)
    seconds, n_bytes = zip(*((report.seconds, report.bytes_read) for report in reports[1:]), strict=True)
    return Timing(statistics.median(seconds), statistics.median(n_bytes), max_depth)


def format_markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def format_cell(value: object) -> str:
        if not isinstance(value, int | float):
            return str(value)
        return f"{value:.3g}" if value < 1000 else f"{value:,.0f}"

    return "\n".join(
        f"| {' | '.join(map(format_cell, row))} |" for row in (header, ["---"] * len(header), *rows)
    )
