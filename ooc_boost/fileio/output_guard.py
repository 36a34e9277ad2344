"""Checks that an output can be written, and that it would not replace a file of the user."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ooc_boost.errors import AccessDeniedError, InputError
from ooc_boost.fileio.atomic_write import resolve_output
from ooc_boost.fileio.locations import Location
from ooc_boost.fileio.paths import is_directory, is_regular_file, path_exists
lazy from ooc_boost.fileio.remote.paths import RemotePath


@dataclass(frozen=True)
class OutputKind:
    """A kind of output file, and how to recognize one that ooc_boost wrote."""

    name: str  # a noun for messages, such as "model"
    has_signature: Callable[[Any], bool]  # called only for a regular file or an object that is not empty
    hint: str = "Choose another name, or replace it with --overwrite."

    @classmethod
    def from_prefixes(cls, name: str, *prefixes: bytes) -> Self:
        """Return the kind whose files start with one of `prefixes`."""

        def has_prefix(path: Location) -> bool:
            with path.open("rb") as file:
                return file.read(max(map(len, prefixes))).startswith(prefixes)

        return cls(name, has_prefix)

    def matches(self, path: Path) -> bool:
        """Return whether `path` is a regular file that is empty or of this kind."""
        return is_regular_file(path) and (path.stat().st_size == 0 or self.has_signature(path))


def validate_output(path: Location, kind: OutputKind, *, overwrite: bool = False) -> None:
    """Raise InputError unless `path` can be written. Without `overwrite`, it must also be replaceable."""
    if not isinstance(path, Path):
        _validate_object(path, kind, overwrite=overwrite)
        return
    if path_exists(path) and not is_regular_file(path):
        raise InputError(
            f"Cannot write the {kind.name} to {path}: it is a directory or a device. Name a file."
        )
    directory = resolve_output(path).parent
    if not is_directory(directory) or not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write the {kind.name} {path}: {directory} is not a writable directory.")
    if not overwrite:
        validate_replacement(path, kind)


def validate_replacement(path: Path, kind: OutputKind) -> None:
    """Raise InputError if `path` exists, and is neither an empty file nor a file of `kind`."""
    if path_exists(path) and not kind.matches(path):
        raise _build_foreign_file_error(path, kind)


def _validate_object(path: RemotePath, kind: OutputKind, *, overwrite: bool) -> None:
    try:
        existing_type = path.read_info().type.name
    except AccessDeniedError as error:
        if overwrite:  # The credentials may allow only writes.
            return
        raise AccessDeniedError(f"{error} With --overwrite, it is not read first.") from None
    if existing_type == "Directory":
        raise InputError(
            f"Cannot write the {kind.name} to {path}: it is a bucket or a prefix. Name an object."
        )
    if existing_type == "File":
        # A new instance, since `path` would keep the size of the object that is replaced.
        if not overwrite and (existing := RemotePath(path.url)).size and not kind.has_signature(existing):
            raise _build_foreign_file_error(path, kind)
        return
    with suppress(AccessDeniedError):
        if (bucket := path.parents[-1]).read_info().type.name == "NotFound":
            raise InputError(f"Cannot write the {kind.name} {path}: there is no bucket {bucket}.")


def _build_foreign_file_error(path: Location, kind: OutputKind) -> InputError:
    return InputError(f"{path} exists and is not a {kind.name} that ooc-boost wrote. {kind.hint}")


def validate_output_directory(path: Path, flag: str) -> None:
    """Raise InputError unless `path`, the value of the option `flag`, is absent or an empty directory."""
    if path_exists(path) and (not is_directory(path) or any(path.iterdir())):
        raise InputError(f"{path} exists already. Give {flag} a new or empty directory.")
