"""Deciding whether to reuse, append to or recreate a store."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ooc_boost.errors import InputError, StoreError
from ooc_boost.fileio.locations import is_url
from ooc_boost.fileio.paths import path_exists
from ooc_boost.ingestion import appending, syncing, writing
from ooc_boost.ingestion.fingerprints import (
    compute_digest,
    find_stale_reason,
    get_identity_fields,
    list_plain_sources,
    resolve_requested_paths,
)
from ooc_boost.ingestion.maintenance import DEFAULT_STORES, format_delete_command
from ooc_boost.params import InputOptions
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import format_size
from ooc_boost.sources import SourceFile, is_file_argument, list_files
from ooc_boost.store.cleanup import count_unpublished_bytes
from ooc_boost.store.manifest import MANIFEST, Manifest
from ooc_boost.store.reader import StoreBusyError, StoreReader
from ooc_boost.store.writer import StoreWriter

_POLL_SECONDS = 0.1
# The input options that the name of a default store covers even at their defaults.
_VERSION_1_OPTIONS = (
    "label",
    "weight",
    "group",
    "offset",
    "ignore",
    "categorical",
    "format",
    "absent",
    "drop_unlabelled",
    "delimiter",
    "no_header",
    "skip_lines",
    "decimal",
    "encoding",
)


def get_default_store_path(data: Any, options: InputOptions) -> Path:
    """Return the path under `DEFAULT_STORES` that `data` and `options` determine."""
    requested = resolve_requested_paths(data)
    stem = "".join(
        character for character in Path(requested[0]).stem if character.isalnum() or character in "-_"
    )
    digest = compute_digest(requested, get_identity_fields(options, _VERSION_1_OPTIONS))
    return DEFAULT_STORES / f"{stem[:40] or 'data'}-{digest[:8]}"


def ingest(
    data: Any,
    path: Path,
    context: ExecutionContext,
    *,
    append: bool = False,
    overwrite: bool = False,
    sync: syncing.SyncOptions | None = None,
) -> None:
    """Create the store at `path`. An existing one must be up to date, unless an option changes it."""
    with _open_writer(data, path, context) as writer:
        if overwrite or not path_exists(path / MANIFEST):
            writing.create_store(data, writer, context)
            return
        manifest = writer.published or Manifest.load(path / MANIFEST)  # raises CorruptionError
        if append:
            appending.append(data, manifest, writer, context)
        elif sync is not None:
            syncing.sync_store(data, manifest, writer, context, sync)
        elif (reason := find_stale_reason(manifest, data, path, context)) is None:
            writer.remove_obsolete_files()
            context.reporter.log_info(f"The store {path} is up to date.")
        else:
            raise InputError(
                f"{path} holds a store already, and {reason}. "
                "Add to it with --append, make it mirror the sources with --sync, "
                "or replace it with --overwrite."
            )


def open_fresh_store(
    data: Any,
    path: Path,
    context: ExecutionContext,
    *,
    durable: bool = True,
    is_default: bool = False,
    overwrite: bool = False,
) -> StoreReader:
    """Open the store of `data` at `path`, after ingesting `data` unless the store is up to date.

    Dropping the rows of deleted sources requires `overwrite`, except in a default store without appends.
    """

    def find_reason_to_replace(manifest: Manifest) -> str | None:
        reason = _check_replaceable(manifest, data, path, context)
        if reason is not None and not overwrite and (manifest.n_appends or not is_default):
            _require_sources(manifest, list_files(data, context.settings.inputs), path)
        return reason

    hint = f"Remove the store with `{format_delete_command([path])}`, and run this command again."
    created = None
    is_waiting = False
    while True:
        try:
            if path_exists(path / MANIFEST):
                store = StoreReader(path, hint=hint)
                try:
                    if created is not None and store.manifest.data_id == created.data_id:
                        return store
                    if find_reason_to_replace(store.manifest) is None:
                        context.reporter.log_info(f"Using the store {path} ({format_size(store.n_bytes)}).")
                        return store
                except BaseException:
                    store.close()
                    raise
                store.close()
            with _open_writer(data, path, context, durable=durable) as writer:
                # Another process may have written the store between the two locks.
                if not path_exists(path / MANIFEST):
                    writing.create_store(data, writer, context)
                    created = writer.published
                elif writer.published and (reason := find_reason_to_replace(writer.published)):
                    context.reporter.log_info(f"Ingesting again: {reason}.")
                    writing.create_store(data, writer, context, template=writer.published)
                    created = writer.published
        except StoreBusyError:
            if not is_waiting:
                context.reporter.log_info(f"Waiting for another process to finish with the store {path}.")
            is_waiting = True
            time.sleep(_POLL_SECONDS)


@contextmanager
def _open_writer(
    data: Any, path: Path, context: ExecutionContext, *, durable: bool = True
) -> Iterator[StoreWriter]:
    if str(path.resolve()) in resolve_requested_paths(data):
        raise InputError(f"{path} is a source, so it cannot be the store too. Give --store a new directory.")
    seconds = context.settings.resources.checkpoint_seconds
    with StoreWriter(path, durable=durable, segment_seconds=seconds) as writer:
        try:
            yield writer
        except KeyboardInterrupt, StoreError:
            if size := count_unpublished_bytes(path):
                context.reporter.log_info(
                    f"{format_size(size)} of blocks are kept. The same command resumes from there."
                )
            raise


def _check_replaceable(manifest: Manifest, data: Any, path: Path, context: ExecutionContext) -> str | None:
    """Return why the store is stale, or None. Raise InputError if it was made from other sources."""
    if (reason := find_stale_reason(manifest, data, path, context)) is None:
        return None
    if not is_file_argument(data) or manifest.requested != resolve_requested_paths(data):
        raise InputError(
            f"The store {path} holds other data. Choose another --store, "
            "make it mirror these sources with `ooc-boost ingest --sync`, "
            "or replace it with `ooc-boost ingest --overwrite`."
        )
    return reason


def _require_sources(manifest: Manifest, listed: Iterable[SourceFile], path: Path) -> None:
    """Raise InputError if the store has the only copy of some rows. A table's log accounts for its own."""
    listed_paths = {file.path for file in listed}
    if deleted := [
        entry
        for entry in list_plain_sources(manifest)
        if entry.path not in listed_paths and (is_url(entry.path) or not path_exists(Path(entry.path)))
    ]:
        raise InputError(
            f"The store {path} holds rows of files that are gone, such as {deleted[0].path}. Ingesting again "
            f"would drop {sum(entry.n_rows for entry in deleted):,} rows. Train on the store itself to keep "
            "them. To drop them, run `ooc-boost ingest --sync` first, or pass --overwrite."
        )
