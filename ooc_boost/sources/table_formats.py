"""Recognizing Delta, Hudi and Iceberg tables, whose logs say which rows of their files are live."""

import re
from pathlib import Path
from typing import NoReturn

from ooc_boost.errors import AccessDeniedError, InputError
from ooc_boost.fileio.locations import Location
from ooc_boost.sources.input_files import InputFile
lazy from ooc_boost.fileio.remote.paths import RemotePath

DELTA_LOG = "_delta_log"
_HUDI_LOG = ".hoodie"
_ICEBERG_METADATA = "metadata"
_ICEBERG_SUFFIX = ".metadata.json"
TABLE_MARKERS = DELTA_LOG, _HUDI_LOG, _ICEBERG_METADATA
_MARKER_KEY = re.compile(
    rf"(.*?)(?:^|/)(_delta_log|\.hoodie|metadata(?=/[^/]*{re.escape(_ICEBERG_SUFFIX)}$))/.*"
)
_VERSIONED_PATH = re.compile(r"(.+?)/?@v(\d{1,18})")


def is_table_candidate(file: InputFile) -> bool:
    """Return whether `file` has a format that tables use."""
    return file.suffix not in (".csv", ".tsv")


def find_delta_table(location: Location) -> tuple[Location, int | None] | None:
    """Return the root and version of the Delta table that `location` names, as ROOT or ROOT@vVERSION."""
    root, version = location, None
    if match := _VERSIONED_PATH.fullmatch(str(location)):
        root, version = type(location)(match[1]), int(match[2])
    if isinstance(root, Path):
        root = root.expanduser()
        return (root.resolve(), version) if (root / DELTA_LOG).is_dir() else None
    return (root, version) if is_remote_directory(root / DELTA_LOG) else None


def is_remote_directory(path: RemotePath) -> bool:
    """Return False too if access is denied, which is S3's response to credentials for other prefixes."""
    try:
        return bool(path.read_info().type.name == "Directory")
    except AccessDeniedError:
        return False


def refuse_local_table(directory: Path) -> None:
    """Raise InputError if `directory` is the root of a table."""
    for marker in DELTA_LOG, _HUDI_LOG:
        if (directory / marker).exists():
            _refuse_table(directory, marker)
    if (directory / "data").is_dir() and any((directory / _ICEBERG_METADATA).glob(f"*{_ICEBERG_SUFFIX}")):
        _refuse_table(directory, _ICEBERG_METADATA)


def refuse_remote_table(marker: RemotePath) -> None:
    """Raise InputError if `marker`, whose name is one of `TABLE_MARKERS`, exists and is part of a table."""
    if is_remote_directory(marker) and (
        marker.name != _ICEBERG_METADATA
        or any(name.endswith(_ICEBERG_SUFFIX) for name in marker.list_objects(recursive=False))
    ):
        _refuse_table(marker.parents[0], marker.name)


def refuse_listed_tables(prefix: RemotePath, keys: list[str], data_keys: list[str]) -> None:
    """Raise InputError if `keys`, all those below `prefix`, show that one of `data_keys` is in a table."""
    for root, marker in sorted({match.groups() for match in map(_MARKER_KEY.fullmatch, keys) if match}):
        if any(key.startswith(f"{root}/") or not root for key in data_keys):
            _refuse_table(prefix / root, marker)


def _refuse_table(root: Location, marker: str) -> NoReturn:
    if marker == DELTA_LOG:
        raise InputError(
            f"{root} is a Delta table, whose files may hold deleted rows. Name the table itself, "
            "and select rows with --where."
        )
    raise InputError(
        f"{root} is {'a Hudi' if marker == _HUDI_LOG else 'an Iceberg'} table, whose files may hold deleted "
        "rows. Export it as plain Parquet or as a Delta table to another directory."
    )
