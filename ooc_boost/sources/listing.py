"""Expanding paths, URLs, globs and tables to an ordered list of files. No data is read."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ooc_boost.errors import AccessDeniedError, InputError, MemoryLimitError, RemoteError
from ooc_boost.fileio.locations import parse_location
from ooc_boost.params import InputOptions
from ooc_boost.sources import local_listing
from ooc_boost.sources.input_files import InputFile, SourceFile, map_files
from ooc_boost.sources.table_formats import find_delta_table
lazy from ooc_boost.sources import remote_listing
lazy from ooc_boost.sources.delta.snapshot import list_live_files


class Selection(list[Any]):
    """The user's paths. All their files determine the schema, and only the `chosen` ones are read."""

    def __init__(self, data: Any, chosen: Iterable[SourceFile]) -> None:
        super().__init__(data if isinstance(data, list | tuple) else [data])
        self.chosen = {file.path for file in chosen}


def is_file_argument(data: Any) -> bool:
    """Return whether `data` is a path or a list of paths, as opposed to data in memory."""
    if isinstance(data, list | tuple):
        return len(data) > 0 and all(isinstance(item, str | os.PathLike) for item in data)
    return isinstance(data, str | os.PathLike)


def list_files(data: Any, options: InputOptions) -> list[SourceFile]:
    """Return the `files` that a source of `data` would have."""
    files = [file.fingerprint for file in find_files(data)] if is_file_argument(data) else []
    return [file for file in files if file.path in data.chosen] if isinstance(data, Selection) else files


def find_files(data: Any) -> list[InputFile]:
    """Return the files of each argument in natural order, without duplicates."""
    files_by_path: dict[str, InputFile] = {}
    for argument in data if isinstance(data, list | tuple) else [data]:
        if not (files := _expand_argument(os.fspath(argument))):
            raise InputError(f"{argument} holds no data files.")
        for file in files:
            first = files_by_path.setdefault(file.fingerprint.path, file)
            if first.table_file and file.table_file and first.table_file.table != file.table_file.table:
                raise InputError(f"The data names two versions of {file.table_file.table.path}. Give one.")
    # A shell's glob names the sidecars too.
    sidecars = {path for file in files_by_path.values() for _, path in file.sidecars}
    return [file for file in files_by_path.values() if file.path not in sidecars]


def _expand_argument(argument: str) -> list[InputFile]:
    location = parse_location(argument)
    try:
        if table := find_delta_table(location):
            return list_live_files(*table)
        if isinstance(location, Path):
            return local_listing.find_files(str(location) if argument else "")
        return remote_listing.find_objects(location)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def check_unchanged(files: Sequence[InputFile]) -> None:
    """Raise InputError if a file has changed since it was listed. The files of a table are immutable."""
    files = [file for file in files if file.table_file is None]
    for file, is_same in zip(files, map_files(_has_listed_content, files), strict=True):
        if not is_same:
            raise InputError(
                f"{file.path} changed while it was read. Run the command again when it is complete."
            )


@contextmanager
def report_changed_objects(files: Sequence[InputFile]) -> Iterator[None]:
    """Replace an error in the data by its cause, if an object changed: a read then mixes two versions."""
    try:
        yield
    except AccessDeniedError, MemoryLimitError, RemoteError:
        raise
    except Exception:
        check_unchanged([file for file in files if not file.is_local])
        raise


def _has_listed_content(file: InputFile) -> bool:
    if isinstance(file.path, Path):
        return local_listing.read_fingerprint(file.path) == file.fingerprint
    sidecar_names = {str(path) for _, path in file.sidecars}
    return remote_listing.read_fingerprint(file.path.url, sidecar_names) == file.fingerprint


def has_fingerprint(file: SourceFile) -> bool:
    """Return whether the local `file.path` still has the fingerprint `file`."""
    with suppress(InputError, OSError):
        return local_listing.read_fingerprint(Path(file.path)) == file
    return False
