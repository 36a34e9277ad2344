"""A listed data file, and the naming rules that local directories and object storage share."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ooc_boost.fileio.locations import Location
lazy from ooc_boost.fileio.remote.connections import map_requests

if TYPE_CHECKING:
    from ooc_boost.sources.delta.snapshot import TableFile

# The files that XGBoost and LightGBM keep beside a data file, as DATA.SUFFIX, and what each holds.
_SIDECAR_ROLES = {
    "query": "group",
    "group": "group",
    "weight": "weight",
    "base_margin": "offset",
    "init": "offset",
}
NOT_DATA = re.compile(
    r"\..*|_[^=]*|(README|LICENSE)(\..*)?|.*(\.(crc|md|json|jsonl|ubj|toml|checkpoint|study)|\$folder\$)"
    rf"|.*\.({'|'.join(_SIDECAR_ROLES)}|position)"
    r"|ooc-stores|ooc-([a-z]+-)?[0-9a-f]{16}"  # the directories of a store or shard
)
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|zstd)$", re.IGNORECASE)


@dataclass(frozen=True)
class SourceFile:
    """A file's fingerprint. The size and time of its sidecar files are added to its own."""

    path: str
    size: int
    mtime_ns: int  # for an object, its `RemotePath.version`
    # If set, it stands for the content, so that no sample of the bytes is needed for a digest.
    identity: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class InputFile:
    """A data file, with the path by which the user's argument reaches it."""

    path: Location
    size: int
    fingerprint: SourceFile
    sidecars: tuple[tuple[str, Location], ...]  # each with its role
    depth: int  # the number of its parent directories below the user's argument
    table_file: TableFile | None = None  # what the log of a Delta table says of it

    @property
    def is_local(self) -> bool:
        return isinstance(self.path, Path)

    @property
    def suffix(self) -> str:
        return Path(_COMPRESSION_SUFFIX.sub("", self.path.name)).suffix.lower()

    def get_sidecar(self, role: str) -> Location | None:
        return dict(self.sidecars).get(role)

    def partition(self, below_argument: bool = False) -> dict[str, str]:
        """The Hive partition keys (directories named KEY=VALUE) in the file's path."""
        if self.table_file is not None:
            return {}
        directories = (self.path.absolute() if isinstance(self.path, Path) else self.path).parts[:-1]
        if below_argument:
            directories = directories[len(directories) - self.depth :]
        pairs = (directory.partition("=") for directory in directories)
        return {unquote(key): unquote(value) for key, equals, value in pairs if key and equals}


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    runs = re.split(r"([0-9]+)", name)
    return [int(run) if index % 2 else run for index, run in enumerate(runs)], name


def find_sidecars(path: str, is_file: Callable[[str], bool]) -> dict[str, str]:
    """Return the path of each sidecar file of `path` by role, among the paths for which `is_file` holds."""
    sidecars: dict[str, str] = {}
    for role, candidate in list_sidecar_candidates(path):
        if role not in sidecars and is_file(candidate):
            sidecars[role] = candidate
    return sidecars


def list_sidecar_candidates(path: str) -> list[tuple[str, str]]:
    """Return the role and path of each sidecar file that `path` could have, in order of preference."""
    stems = dict.fromkeys((path, _COMPRESSION_SUFFIX.sub("", path)))
    return [(role, f"{stem}.{suffix}") for suffix, role in _SIDECAR_ROLES.items() for stem in stems]


def map_files[Result](
    function: Callable[[InputFile], Result], files: Sequence[InputFile], max_in_flight: int = 24
) -> Iterator[Result]:
    """Yield `function` of each of `files` in order. Calls overlap if any file is remote."""
    if all(file.is_local for file in files):
        return map(function, files)
    return map_requests(function, files, max_in_flight)
