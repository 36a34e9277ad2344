"""Verifying every checksum of a store and decoding every block, to list all corruption."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ooc_boost.errors import CorruptionError, StoreError
from ooc_boost.fileio.container import ContainerReader
from ooc_boost.fileio.paths import path_exists
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.store.derived import PageCacheEntry, list_page_cache_entries
from ooc_boost.store.manifest import MANIFEST, Manifest
from ooc_boost.store.reader import (
    BlockValidator,
    DirectoryCache,
    StoreReader,
    ValidatedBlock,
    is_writable,
    lock_for_reading,
    open_block_file,
)
from ooc_boost.store.shard_directories import get_shard_directories, sum_file_sizes
from ooc_boost.store.sorting import CATEGORY

_BYTES_PER_THREAD = 48 << 20  # a block's directory and one decoded stripe, at their largest


@dataclass
class Verification:
    """True if all blocks are valid. Corrupt pages do not count, since they are rebuilt on demand."""

    n_blocks: int = 0
    n_pages: int = 0
    n_bytes: int = 0
    damage: list[str] = field(default_factory=list)  # a message for each corrupt block, file or shard
    damaged_pages: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.damage


def verify_store(path: Path, context: ExecutionContext) -> Verification:
    """Verify the store at `path`. If it is writable, remove the page cache entries that are corrupt."""
    context.budget.require(_BYTES_PER_THREAD, "verify a store")
    with lock_for_reading(path):
        try:
            manifest = Manifest.load(path / MANIFEST, hint="")
        except CorruptionError as error:
            return Verification(damage=[str(error).strip()])
        directories = get_shard_directories(path, manifest)
        entries = [entry for entry in list_page_cache_entries(path, directories) if path_exists(entry.layout)]
        block_bytes = sum_file_sizes(directories[file.shard] / file.name for file in manifest.files)
        page_bytes = sum(entry.n_bytes for entry in entries)
        with context.reporter.track_progress("Verifying", block_bytes + page_bytes, "byte") as advance:
            verifier = _Verifier(context, advance)
            verifier.check_blocks(path, manifest)
            for entry in entries:
                verifier.check_pages(entry, may_remove=is_writable(path, manifest))
    return verifier.result


class _Verifier:
    def __init__(self, context: ExecutionContext, advance: Callable[[int], None]) -> None:
        self._context = context
        self._advance = advance
        self.result = Verification()

    def check_blocks(self, path: Path, manifest: Manifest) -> None:
        directories = get_shard_directories(path, manifest)
        validator = BlockValidator(manifest)
        errors = self.result.damage
        for file in manifest.files:
            try:
                reader = open_block_file(path, directories[file.shard], file)
            except StoreError as error:
                if str(error) not in errors:  # A missing shard is reported once, not per file.
                    errors.append(str(error))
                continue
            with closing(reader):
                errors += self._find_errors(reader, partial(_decode_block, validator))
            self.result.n_blocks += len(list(reader.iter_items()))
        if not errors:
            try:
                StoreReader(path, manifest, hint="").close()
            except CorruptionError as error:
                errors.append(str(error).strip())

    def check_pages(self, entry: PageCacheEntry, *, may_remove: bool) -> None:
        errors: list[str] = []
        with ExitStack() as stack:
            if may_remove:
                stack.enter_context(entry.lock())
            try:
                for reader in entry.open(stack)[1] if path_exists(entry.layout) else ():
                    errors += self._find_errors(reader, _read_records)
                    self.result.n_pages += len(list(reader.iter_items()))
            except CorruptionError as error:
                errors.append(str(error))
            if errors and may_remove:
                entry.clear()
        self.result.damaged_pages += errors

    def _find_errors(
        self, reader: ContainerReader, check: Callable[[ContainerReader, int, int], None]
    ) -> Iterator[str]:
        reader.drop_from_page_cache()
        items = list(reader.iter_items())
        workers = self._context.workers
        max_in_flight = min(workers.n_threads + 1, self._context.budget.free_bytes // _BYTES_PER_THREAD)
        with closing(workers.map(partial(_try_check, check, reader), items, max_in_flight)) as errors:
            for (_, first, n_records), error in zip(items, errors, strict=True):
                self.result.n_bytes += int(reader.index["size"][first : first + n_records].sum())
                self._advance(self.result.n_bytes)
                if error:
                    yield error


def _try_check(
    check: Callable[[ContainerReader, int, int], None], reader: ContainerReader, item: tuple[int, int, int]
) -> str | None:
    try:
        check(reader, *item[1:])
    except CorruptionError as error:
        return str(error)
    return None


def _read_records(reader: ContainerReader, first: int, n_records: int) -> None:
    for record_index in range(first, first + n_records):
        reader.read(record_index)


def _decode_block(validator: BlockValidator, reader: ContainerReader, first: int, n_records: int) -> None:
    block = ValidatedBlock(reader, first, n_records, validator, DirectoryCache(0))
    block.read_targets()
    directory = block.directory
    for stripe_index in range(len(directory.stripe_bounds) - 1):
        block.read_stripe(stripe_index)
    for feature_id in directory.ids[directory.kinds == CATEGORY].tolist():
        block.read_categories(feature_id)
    if block.has_bounds:
        block.read_bounds()
