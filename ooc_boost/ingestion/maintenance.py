"""Reporting and freeing the disk space of other stores, unused pages and interrupted writes."""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from ooc_boost.errors import InputError, StoreError
from ooc_boost.fileio.paths import path_exists
from ooc_boost.ingestion.fingerprints import find_changed_sources
from ooc_boost.runtime.memory import format_size
from ooc_boost.runtime.progress import Reporter
from ooc_boost.store.cleanup import count_store_bytes, count_unpublished_bytes, remove_obsolete_files
from ooc_boost.store.derived import list_page_cache_entries
from ooc_boost.store.manifest import JOURNAL, MANIFEST, Manifest
from ooc_boost.store.reader import StoreReader, is_store
from ooc_boost.store.writer import StoreWriter

DEFAULT_STORES = Path("ooc-stores")
_STORES_SHOWN = 3


def _format_clean_command(paths: Sequence[Path], *flags: str) -> str:
    # A path that starts with a dash would be read as a flag.
    names = (f"./{path}" if str(path).startswith("-") else str(path) for path in paths)
    return shlex.join(["ooc-boost", "clean", *flags, *names])


def format_delete_command(paths: Sequence[Path]) -> str:
    """Return the shell command that deletes the stores at `paths`."""
    return _format_clean_command(paths, "--delete")


def clean_store(path: Path, *, delete: bool = False) -> int:
    """Remove derived pages and unpublished blocks, or with `delete` the store. Return the bytes freed."""
    if not is_store(path):
        raise InputError(f"There is no store at {path}.")
    with StoreWriter(path) as writer:
        before = count_store_bytes(path)
        if delete:
            writer.delete()
        else:
            writer.drop_pages()
            writer.remove_obsolete_files()
        return before - count_store_bytes(path)


def clean_interrupted_write(store: StoreReader, reporter: Reporter) -> None:
    """Remove the files of an interrupted writer, or warn about them if it can resume from them."""
    if not store.excludes_writers or not path_exists(store.path / JOURNAL):
        return
    if size := count_unpublished_bytes(store.path):
        reporter.warn(
            f"An interrupted command left {format_size(size)} of finished work in the store {store.path}. "
            f"Run it again to complete it, or drop it with `{_format_clean_command([store.path])}`."
        )
    elif store.writable:
        with contextlib.suppress(StoreError):
            remove_obsolete_files(store.path, keep_journal=False)


def report_unused_pages(store: StoreReader, reporter: Reporter) -> None:
    """Log the size of the page cache entries that this run did not use."""
    entries = (
        list_page_cache_entries(store.path, store.shard_directories)
        if store.pages_in_use and store.writable
        else []
    )
    if size := sum(entry.n_bytes for entry in entries if entry.directory not in store.pages_in_use):
        reporter.log_info(
            f"The store {store.path} also keeps {format_size(size)} of pages for other settings. "
            f"`{_format_clean_command([store.path])}` removes all pages; they are derived again when needed."
        )


def report_other_stores(in_use: Path, reporter: Reporter) -> None:
    """Log the largest stores in the default directory, other than `in_use`."""
    others = []
    for path in DEFAULT_STORES.iterdir() if DEFAULT_STORES.is_dir() and not reporter.quiet else ():
        # Another process may be modifying that store, and its errors must not stop this run.
        with contextlib.suppress(OSError, StoreError, InputError):
            if is_store(path) and not path.samefile(in_use):
                others.append((count_store_bytes(path), path, _format_status(path)))
    if not others:
        return
    shown = sorted(others, reverse=True)[:_STORES_SHOWN]
    descriptions = [f"{path.name} ({format_size(size)}{status})" for size, path, status in shown]
    if len(others) > len(shown):
        descriptions.append("...")
    noun = "stores" if len(others) > 1 else "store"
    reporter.log_info(
        f"./{DEFAULT_STORES} holds {format_size(sum(size for size, *_ in others))} in {len(others)} other "
        f"{noun}: {', '.join(descriptions)}. "
        f"Remove what you no longer need, as in `{format_delete_command([shown[0][1]])}`."
    )


def _format_status(path: Path) -> str:
    if not path_exists(path / MANIFEST):
        return ", unfinished"
    manifest = Manifest.try_load(path / MANIFEST)
    if manifest is None:
        return ", damaged"
    return ", stale" if find_changed_sources(manifest) else ""
