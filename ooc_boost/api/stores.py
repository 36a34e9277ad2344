"""The public `Store`, and opening or ingesting the store for any `data` argument."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ooc_boost import ingestion
from ooc_boost.api.context import PathArgument, get_scratch_directory, open_context
from ooc_boost.errors import InputError
from ooc_boost.fileio.locations import require_local_path
from ooc_boost.fileio.locks import DirectoryLock
from ooc_boost.ingestion import description, maintenance
from ooc_boost.ingestion.fingerprints import has_layout_conflict
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.read_plan import limit_block_reads
from ooc_boost.params.groups import SelectionOptions, iter_declarations
from ooc_boost.params.values import Codec
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.messages import convert_errors, convert_method_errors
from ooc_boost.sources import is_file_argument
from ooc_boost.store.reader import BlockSource, StoreReader, is_store
from ooc_boost.store.verification import Verification, verify_store
from ooc_boost.store.writer import generate_token

_TEMPORARY_NAME = re.compile(r"ooc-temporary-[0-9a-f]{16}")


@convert_method_errors
@dataclass(frozen=True, eq=False)
class Store:
    """An ingested data set, or some of its rows and features. It holds no file open."""

    path: Path
    rows: range | Array | None = None
    features: tuple[str | int, ...] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", require_local_path(self.path, "A store").expanduser())
        if not is_store(self.path):
            raise InputError(f"There is no store at {self.path}. Make one with ooc_boost.ingest.")

    @property
    def n_rows(self) -> int:
        """The row count of the whole store, even for a subset."""
        with StoreReader(self.path) as reader:
            return reader.n_rows

    def subset(
        self, rows: slice | range | Array | None = None, features: Sequence[str | int] | None = None
    ) -> Store:
        """The same store, for training on only these rows (a slice or a mask) and features."""
        if isinstance(rows, slice):
            rows = range(self.n_rows)[rows]
        if isinstance(rows, range):
            rows = rows if rows.step > 0 else rows[::-1]
        elif rows is not None and ((rows := np.asarray(rows)).dtype != bool or rows.ndim != 1):
            raise InputError(
                "rows must be a slice, or a boolean array with an entry for each row of the store."
            )
        if rows is not None and self.rows is not None:
            raise InputError("This is a subset of rows already. Take the new one from the whole store.")
        return Store(
            self.path,
            self.rows if rows is None else rows,
            self.features if features is None else tuple(features),
        )

    def describe(self, columns: int = 200, *, quiet: bool | None = None, **resources: Any) -> dict[str, Any]:
        """The whole store's labels, shards and pages, and at most this many of its columns."""
        if columns < 0:
            raise InputError(f"columns cannot be {columns}: it must be at least 0.")
        with open_context(resources, None, quiet) as context, StoreReader(self.path) as reader:
            return description.describe_store(reader, context, columns)

    def verify(self, *, quiet: bool | None = None, **resources: Any) -> Verification:
        """Check every block and derived page, and drop damaged pages. The result is false after damage."""
        with open_context(resources, None, quiet) as context:
            return verify_store(self.path, context)

    def clean(self) -> int:
        """Remove derived pages and the work of an interrupted ingest. Returns the bytes freed."""
        return maintenance.clean_store(self.path)

    def delete(self) -> int:
        """Remove the store and its files in every shard. Returns the bytes freed."""
        if self.rows is not None or self.features is not None:
            raise InputError("This is a subset of a store, and only a whole store can be deleted.")
        return maintenance.clean_store(self.path, delete=True)


@convert_errors
def ingest(
    data: Any,
    store: PathArgument,
    *,
    append: bool = False,
    overwrite: bool = False,
    sync: bool = False,
    rebin: bool = False,
    allow_shrink: bool = False,
    config: PathArgument | None = None,
    quiet: bool | None = None,
    **settings: Any,
) -> Store:
    """Read `data` once into compressed, presorted blocks at `store`.

    `sync` makes an existing store mirror the files of `data`. With it, `rebin` chooses new bins and frees all
    dropped rows, and `allow_shrink` accepts a listing that looks incomplete.
    """
    modes = [
        flag
        for flag, is_set in (("--append", append), ("--overwrite", overwrite), ("--sync", sync))
        if is_set
    ]
    if len(modes) > 1:
        raise InputError(f"Give {modes[0]} or {modes[1]}, not both.")
    if (rebin or allow_shrink) and not sync:
        raise InputError(f"{'--rebin' if rebin else '--allow-shrink'} has no effect without --sync.")
    if get_store_path(data) is not None:
        raise InputError("That is a store already. To change its shards or codec, use `ooc-boost reshard`.")
    if sync and not is_file_argument(data):
        raise InputError("--sync mirrors files, and this data is in memory. Use --append or --overwrite.")
    if names := sorted(settings.keys() & {name for name, _, _ in iter_declarations(SelectionOptions)}):
        raise InputError(
            f"An ingest keeps all rows and features. Give --{names[0].replace('_', '-')} to train."
        )
    sync_options = ingestion.SyncOptions(rebin, allow_shrink) if sync else None
    with open_context(settings, config, quiet) as context:
        path = require_local_path(store, "--store").expanduser()
        ingestion.ingest(data, path, context, append=append, overwrite=overwrite, sync=sync_options)
    return Store(Path(store))


def get_store_path(data: Any) -> Path | None:
    """Return the path of `data` if it is a store, and else None."""
    if isinstance(data, Store):
        return data.path
    if not is_file_argument(data):
        return None
    items = [Path(item).expanduser() for item in (data if isinstance(data, list | tuple) else [data])]
    if not any(map(is_store, items)):
        return None
    if len(items) > 1:
        raise InputError(
            "A store cannot be mixed with other data. Add files to it with `ooc-boost ingest --append`."
        )
    return items[0]


@contextmanager
def open_store(
    data: Any, store: PathArgument | None, context: ExecutionContext, *, overwrite: bool = False
) -> Iterator[StoreReader]:
    """Open `data` if it is a store, and else ingest it. `overwrite` may drop rows of deleted sources."""
    if store is None and get_store_path(data) is None and not is_file_argument(data):
        with (
            create_temporary_directory(context) as directory,
            _ingest_temporarily(data, directory, context) as reader,
        ):
            yield reader
        return
    with _open_persistent_store(data, store, context, overwrite=overwrite) as reader:
        _limit_reads(reader, context)
        maintenance.clean_interrupted_write(reader, context.reporter)
        maintenance.report_other_stores(reader.path, context.reporter)
        yield reader
        maintenance.report_unused_pages(reader, context.reporter)


@contextmanager
def create_temporary_store(data: Any, **settings: Any) -> Iterator[Store]:
    """Yield a store of `data` for several runs, and remove it on exit. No thread runs in between."""
    with ExitStack() as stack:
        with open_context(settings, None, quiet=True) as context:
            directory = stack.enter_context(create_temporary_directory(context))
            with _ingest_temporarily(data, directory, context) as reader:
                store = Store(reader.path)
        yield store


def _ingest_temporarily(data: Any, directory: Path, context: ExecutionContext) -> StoreReader:
    # Such a store is usually read from the page cache, so compressing it by default would only cost time.
    options = context.settings.store
    options = replace(options, shard=(), codec=options.codec or Codec("none", 0))
    context = replace(context, settings=replace(context.settings, store=options))
    return ingestion.open_fresh_store(data, directory / "store", context, durable=False)


def _limit_reads(reader: StoreReader, context: ExecutionContext) -> None:
    """Apply the read limits. A block can then take seconds, so each record checks for Ctrl-C."""

    def wait_interruptibly(wait_for_quota: Callable[[int], None], size: int) -> None:
        context.workers.check_stop()
        wait_for_quota(size)

    limit_block_reads(reader, context.settings)
    for file in reader.readers:
        file.before_read = file.before_read and partial(wait_interruptibly, file.before_read)


@contextmanager
def _open_persistent_store(
    data: Any, store: PathArgument | None, context: ExecutionContext, *, overwrite: bool
) -> Iterator[StoreReader]:
    store = None if store is None else require_local_path(store, "--store").expanduser()
    if (path := get_store_path(data)) is None:
        path = ingestion.get_default_store_path(data, context.settings.inputs) if store is None else store
        with ingestion.open_fresh_store(
            data, path, context, is_default=store is None, overwrite=overwrite
        ) as reader:
            yield reader
        return
    if store is not None and store.resolve() != path.resolve():
        raise InputError(f"{path} is a store already, so --store has no use. Leave it out.")
    with StoreReader(path) as reader:
        ingestion.resolve_input_options(reader.manifest, context.settings, path)
        if has_layout_conflict(context.settings.store, reader.manifest, path):
            context.reporter.warn(
                f"The store {path} keeps its own shards and codec; `ooc-boost reshard` changes them."
            )
        if changed := ingestion.find_changed_sources(reader.manifest):
            context.reporter.warn(
                f"{len(changed)} of the store's source files, such as {changed[0]}, changed or went after "
                "ingest. The store holds their rows as they were; `ooc-boost ingest --sync` updates it."
            )
        yield reader


@contextmanager
def create_temporary_directory(context: ExecutionContext) -> Iterator[Path]:
    """Yield a directory that is locked while in use, so that the next run can remove it if this one is
    killed.
    """
    parent = get_scratch_directory(context).absolute()  # The working directory may change meanwhile.
    for stale_directory in filter(lambda path: _TEMPORARY_NAME.fullmatch(path.name), parent.iterdir()):
        with contextlib.suppress(OSError), closing(DirectoryLock(stale_directory)) as lock:
            if lock.acquire(exclusive=True, create=False) and lock.is_enforced:
                _remove_locked_directory(lock)
    while True:
        directory = parent / f"ooc-temporary-{generate_token()}"
        directory.mkdir(mode=0o700)
        lock = DirectoryLock(directory)
        with contextlib.suppress(FileNotFoundError):  # Another run removed it before it was locked.
            lock.acquire(exclusive=True, wait=True)
            break
    with closing(lock):
        try:
            yield directory
        finally:
            with contextlib.suppress(FileNotFoundError):  # The caller may have removed the parent already.
                _remove_locked_directory(lock)


def _remove_locked_directory(lock: DirectoryLock) -> None:
    """The lock file goes last, so that the next run can finish a removal that was interrupted."""
    for entry in lock.path.parent.iterdir():
        if entry != lock.path:
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry)
            else:
                entry.unlink()
    lock.remove()
    lock.path.parent.rmdir()


def choose_scratch_directory(reader: BlockSource, context: ExecutionContext) -> Path:
    """Return --scratch if it is set, or else the store's directory if that is writable."""
    use_store = context.settings.resources.scratch is None and os.access(reader.path, os.W_OK)
    return reader.path if use_store else get_scratch_directory(context)
