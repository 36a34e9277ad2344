"""The objects that a URL names: one object, a prefix or a glob, in the order of a local directory."""

import glob
from collections.abc import Container
from pathlib import PurePosixPath
from typing import Any

from ooc_boost.errors import AccessDeniedError, InputError
from ooc_boost.fileio.remote.connections import map_requests
from ooc_boost.fileio.remote.paths import RemotePath
from ooc_boost.sources.input_files import (
    NOT_DATA,
    InputFile,
    SourceFile,
    find_sidecars,
    get_natural_sort_key,
    list_sidecar_candidates,
)
from ooc_boost.sources.table_formats import (
    TABLE_MARKERS,
    is_table_candidate,
    refuse_listed_tables,
    refuse_remote_table,
)


def find_objects(argument: RemotePath) -> list[InputFile]:
    """Return the data objects of `argument`, with their metadata."""
    kind = argument.read_info().type.name
    if kind == "File":
        files = [describe_object(argument.url, 0, _probe_sidecars(argument.url))]
        ancestors = argument.parents
    else:
        parts = argument.parts
        is_fixed = [kind == "Directory" or not glob.has_magic(part) for part in parts]
        fixed_count = max(1, [*is_fixed, False].index(False))
        prefix = RemotePath("/".join(parts[:fixed_count]))
        exists = kind == "Directory" or (prefix != argument and prefix.read_info().type.name == "Directory")
        if (
            not (files := _find_matches(prefix, parts[fixed_count:]) if exists else [])
            and kind != "Directory"
        ):
            raise InputError(f"No object or prefix matches '{argument}'.")
        ancestors = prefix.parents
    if any(map(is_table_candidate, files)):
        list(map_requests(refuse_remote_table, (root / name for root in ancestors for name in TABLE_MARKERS)))
    return files


def _find_matches(prefix: RemotePath, pattern: tuple[str, ...]) -> list[InputFile]:
    """Return the data objects below `prefix` whose relative key, or one of its parents, matches `pattern`."""
    keys = prefix.list_objects()
    sort_keys: dict[str, Any] = {}
    for key in keys:
        parts = key.split("/")
        if not any(map(NOT_DATA.fullmatch, parts)) and (count := _count_matched_parts(parts, pattern)):
            sort_keys[key] = list(map(get_natural_sort_key, ["/".join(parts[:count]), *parts[count:]]))
    data_keys = sorted(sort_keys, key=sort_keys.__getitem__)
    urls = {f"{prefix}/{key}" for key in keys}
    files = list(
        map_requests(lambda key: describe_object(f"{prefix}/{key}", key.count("/"), urls), data_keys)
    )
    refuse_listed_tables(
        prefix, keys, [key for key, file in zip(data_keys, files, strict=True) if is_table_candidate(file)]
    )
    return files


def _count_matched_parts(parts: list[str], pattern: tuple[str, ...]) -> int:
    """Return the fewest leading `parts` that match `pattern`, or 0. An empty pattern matches one."""
    text = "/".join(pattern) or "*"
    counts = range(1, len(parts) + 1)
    return next((count for count in counts if PurePosixPath(*parts[:count]).full_match(text)), 0)


def describe_object(url: str, depth: int, existing_urls: Container[str]) -> InputFile:
    """Read the metadata of the object `url`, and of its sidecars among `existing_urls`."""
    path = RemotePath(url)
    sidecars = {
        role: RemotePath(name) for role, name in find_sidecars(url, existing_urls.__contains__).items()
    }
    paths = [path, *sidecars.values()]
    version = sum(one.version for one in paths)
    # Only S3's entity tags depend on the content alone, and so show a copy under another key.
    identity = str(version) if url.startswith("s3") else f"{version} {url}"
    fingerprint = SourceFile(url, sum(one.size for one in paths), version, identity)
    return InputFile(path, path.size, fingerprint, tuple(sidecars.items()), depth)


def _probe_sidecars(url: str) -> set[str]:
    """Return the URLs of the sidecars of `url`, without listing its prefix."""
    candidates = [candidate for _, candidate in list_sidecar_candidates(url)]
    return {
        url for url, exists in zip(candidates, map_requests(_is_object, candidates), strict=True) if exists
    }


def _is_object(url: str) -> bool:
    try:
        return bool(RemotePath(url).read_info().is_file)
    except AccessDeniedError:  # Without the permission to list, that is the response for an absent key.
        return False


def read_fingerprint(url: str, sidecar_urls: Container[str]) -> SourceFile | None:
    """Return None if the object or one of its sidecars is gone."""
    try:
        return describe_object(url, 0, sidecar_urls).fingerprint
    except AccessDeniedError:
        raise
    except InputError:
        return None
