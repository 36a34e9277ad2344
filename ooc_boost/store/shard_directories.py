"""A store's directory in each shard: its location, and which store may modify it."""

import contextlib
import heapq
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path

from ooc_boost.errors import InputError, StoreError
from ooc_boost.fileio.atomic_write import open_atomic, remove_temporary_files, sync_directory
from ooc_boost.fileio.container import translate_write_errors
from ooc_boost.fileio.paths import is_directory, is_regular_file, is_symlink
from ooc_boost.params.values import Shard
from ooc_boost.store.manifest import JOURNAL, MANIFEST, Manifest, ShardEntry

_OWNER_FILE = "owner"
_CONTAINER_FILE = re.compile(r".*\.ooc")
_SHARD_DIRECTORY = re.compile(r"ooc-[0-9a-f]{16}")


def assign_shards(weights: Sequence[float], initial_counts: Iterable[int] = ()) -> Iterator[int]:
    """Yield shard indices in smooth weighted round-robin order, without end. Zero weights are skipped.

    `initial_counts` has the number of items that each shard holds already.
    """
    shards = enumerate(zip_longest(weights, initial_counts, fillvalue=0))
    heap = [((count + 0.5) / weight, shard, count) for shard, (weight, count) in shards if weight]
    heapq.heapify(heap)
    while True:
        _, shard, assigned_count = heap[0]
        heapq.heapreplace(heap, ((assigned_count + 1.5) / weights[shard], shard, assigned_count + 1))
        yield shard


def make_shard_entries(store: Path, shards: Sequence[Shard]) -> list[ShardEntry]:
    """Return the manifest entries for `shards`. Without any, `store` itself is the only shard."""
    entries = [
        ShardEntry(**{**asdict(shard), **_get_path_fields(shard.path, store)})
        for shard in shards or [Shard(store)]
    ]
    if len({entry.path for entry in entries}) < len(entries):
        raise InputError("A directory is given as a shard twice. Name it once, with a weight: --shard DIR=2.")
    return entries


def locate_shards(store: Path, manifest: Manifest) -> list[ShardEntry]:
    """Return the shards with their current paths, which moving or copying the store may have changed."""
    return [
        replace(shard, **_get_path_fields(directory.parent, store))  # type: ignore[arg-type]
        for shard, directory in zip(manifest.shards, get_shard_directories(store, manifest), strict=True)
    ]


def _get_path_fields(path: Path, start: Path) -> dict[str, str]:
    return {"path": str(path.resolve()), "relative": os.path.relpath(path.resolve(), start.resolve())}


def get_shard_directory(store: Path, store_id: str, entry: ShardEntry) -> Path:
    """Return the subdirectory of a shard that holds only this store's files."""
    candidate = Path(os.path.normpath(store.resolve() / entry.relative / f"ooc-{store_id}"))
    with contextlib.suppress(PermissionError):
        if candidate.is_relative_to(store.resolve()) or is_directory(candidate):
            return candidate
    return Path(entry.path, candidate.name)


def get_shard_directories(store: Path, manifest: Manifest) -> list[Path]:
    return [get_shard_directory(store, manifest.store_id, shard) for shard in manifest.shards]


def get_owned_directories(store: Path, manifests: Iterable[Manifest | None]) -> list[Path]:
    """Return the directories that `manifests` reference and that `store` may modify."""
    locations = dict.fromkeys(
        location for manifest in manifests if manifest for location in manifest.shard_locations
    )
    directories = []
    for store_id, shard in locations:
        directory = get_shard_directory(store, store_id, shard)
        if is_directory_owner(store, store_id, directory):
            directories.append(directory)
    return directories


def is_directory_owner(store: Path, store_id: str, directory: Path) -> bool:
    """Return whether `store` may modify `directory`. A copy may not modify the original's shards."""
    if is_symlink(directory):
        return False
    if not is_regular_file(directory / _OWNER_FILE):
        return directory.resolve().is_relative_to(store.resolve()) or not list_matching(
            directory, _CONTAINER_FILE
        )
    try:
        for owner in _read_owner_paths(directory):
            if owner.samefile(store):
                return True
            if any(_can_have_store_id(store_id, owner / name) for name in (MANIFEST, JOURNAL)):
                return False
    except PermissionError:
        return False
    return True  # The store was moved.


def _read_owner_paths(directory: Path) -> Iterator[Path]:
    """Yield the store paths in the owner file of `directory` that are existing directories."""
    absolute, _, relative = map(os.fsdecode, (directory / _OWNER_FILE).read_bytes().partition(b"\0"))
    return filter(is_directory, (directory / relative, Path(absolute)))


def _is_claimed_by(directory: Path, store: Path) -> bool:
    """Return False when in doubt, which protects `directory`: it may be another user's."""
    with contextlib.suppress(OSError):
        owner = None if is_symlink(directory) else next(_read_owner_paths(directory), None)
        return owner is not None and owner.samefile(store)
    return False


def _can_have_store_id(store_id: str, path: Path) -> bool:
    """Return whether the manifest at `path` has `store_id`, or is unreadable and so might."""
    try:
        return Manifest.load(path).store_id == store_id
    except InputError:
        return False
    except StoreError, OSError:
        return True


def find_orphaned_directories(store: Path, parent: Path, known: Iterable[Path]) -> list[Path]:
    """Return the shard directories in `parent`, except `known`, of an earlier store at this path."""
    names = {directory.name for directory in known}
    return [
        directory
        for directory in sorted(parent.iterdir())
        if _SHARD_DIRECTORY.fullmatch(directory.name)
        and directory.name not in names
        and _is_claimed_by(directory, store)
    ]


def claim_directory(store: Path, directory: Path, *, durable: bool = True) -> None:
    """Create a shard directory, and record the path of `store` in its owner file."""
    content = b"\0".join(map(os.fsencode, _get_path_fields(store, directory).values()))
    owner = directory / _OWNER_FILE
    with translate_write_errors(directory.parent):
        if not is_directory(directory):
            directory.mkdir(parents=True, exist_ok=True)
            if durable:
                sync_directory(directory.parent)
        if not (is_regular_file(owner) and owner.read_bytes() == content):
            with open_atomic(owner, durable=durable) as file:
                file.write(content)


def list_matching(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        return [path for path in directory.iterdir() if pattern.fullmatch(path.name)]
    except FileNotFoundError, NotADirectoryError:
        return []


def remove_matching(directory: Path, pattern: re.Pattern[str], keep: Iterable[str] = ()) -> None:
    kept = set(keep)
    for path in list_matching(directory, pattern):
        if path.name not in kept:
            path.unlink(missing_ok=True)


def remove_if_unused(directory: Path) -> None:
    """Remove `directory` if it contains nothing but its owner file."""
    remove_temporary_files(directory / _OWNER_FILE)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if all(path.name == _OWNER_FILE for path in directory.iterdir()):
            (directory / _OWNER_FILE).unlink(missing_ok=True)
            directory.rmdir()


def sum_file_sizes(paths: Iterable[Path]) -> int:
    """Return the total size of the `paths` that exist. Another process may be removing them."""
    total = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total
