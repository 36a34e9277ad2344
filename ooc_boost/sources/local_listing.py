"""The data files that a local path, directory or glob names."""

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from ooc_boost.errors import InputError
from ooc_boost.fileio.paths import is_regular_file, path_exists
from ooc_boost.sources.input_files import NOT_DATA, InputFile, SourceFile, find_sidecars, get_natural_sort_key
from ooc_boost.sources.table_formats import is_table_candidate, refuse_local_table


def find_files(argument: str) -> list[InputFile]:
    """Return the files of `argument` in natural order. Raises OSError."""
    files = [describe_file(path, depth) for path, depth in _expand(argument)]
    _refuse_tables(files)
    return files


def read_fingerprint(path: Path) -> SourceFile | None:
    """Return None if `path` is not a file."""
    return describe_file(path, 0).fingerprint if is_regular_file(path) else None


def _refuse_tables(files: Iterable[InputFile]) -> None:
    parents = {Path(file.fingerprint.path).parent for file in files if is_table_candidate(file)}
    for directory in sorted({ancestor for parent in parents for ancestor in (parent, *parent.parents)}):
        refuse_local_table(directory)


def _expand(argument: str) -> Iterator[tuple[Path, int]]:
    path = Path(argument).expanduser()
    if argument and path_exists(path):
        yield from _walk(path, 0)
        return
    matches = sorted(glob.glob(str(path), recursive=True), key=get_natural_sort_key) if argument else []  # noqa: PTH207
    n_fixed = next((index for index, part in enumerate(path.parts) if glob.has_magic(part)), len(path.parts))
    _check_searched_directories(path, n_fixed)
    if not matches:
        raise InputError(f"No file or directory matches '{argument}'.")
    for match in map(Path, matches):
        below = match.parts[n_fixed:]
        if not any(map(NOT_DATA.fullmatch, below)):
            yield from _walk(match, len(below))


def _check_searched_directories(pattern: Path, n_fixed: int) -> None:
    """Raise `OSError` for each directory that `glob` skips because it cannot be read."""
    for length in range(n_fixed, len(pattern.parts)):
        for directory in map(Path, glob.iglob(f"{Path(*pattern.parts[:length])}/", recursive=True)):  # noqa: PTH207
            if not any(map(NOT_DATA.fullmatch, directory.parts[n_fixed:])):
                os.scandir(directory).close()


def _walk(path: Path, n_parts_below: int) -> Iterator[tuple[Path, int]]:
    if not stat.S_ISDIR(path.stat().st_mode):
        yield path, max(n_parts_below - 1, 0)
        return
    names = sorted((child.name for child in path.iterdir()), key=get_natural_sort_key)
    for name in names:
        if not NOT_DATA.fullmatch(name):
            yield from _walk(path / name, n_parts_below + 1)


def describe_file(path: Path, depth: int) -> InputFile:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is a pipe or a device. Save the data to a file first.")
    sidecar_names = find_sidecars(str(path), lambda name: is_regular_file(Path(name)))
    sidecars = {role: Path(name) for role, name in sidecar_names.items()}
    statuses = [status, *(sidecar.stat() for sidecar in sidecars.values())]
    fingerprint = SourceFile(
        str(path.resolve()), sum(one.st_size for one in statuses), sum(one.st_mtime_ns for one in statuses)
    )
    return InputFile(path, status.st_size, fingerprint, tuple(sidecars.items()), depth)
