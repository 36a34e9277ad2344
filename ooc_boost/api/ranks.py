"""The training data of a rank: a store that all ranks share, or a local store of some of the files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ooc_boost import ingestion
from ooc_boost.api.context import PathArgument, get_scratch_directory
from ooc_boost.api.selection import open_selection, report_selected_rows, resolve_ingest
from ooc_boost.api.stores import choose_scratch_directory, get_store_path, open_store
from ooc_boost.errors import InputError, NoRowsError
from ooc_boost.fileio.locations import require_local_path
from ooc_boost.ingestion.fingerprints import compute_digest
from ooc_boost.kernels.jit import Array
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.selection.view import RankLocalSelection, SelectedStore
from ooc_boost.sources import SourceFile, is_file_argument, open_source
from ooc_boost.sources.groups import GroupCheck
from ooc_boost.sources.listing import Selection
from ooc_boost.store.rank_partition import EmptyBlockSource, RankLocalStore
from ooc_boost.store.reader import BlockSource, is_store

_SAME_DATA_HINT = "Put the data where every machine can read it, or copy all of it to each."


@contextmanager
def open_training_store(
    data: Any, store: PathArgument | None, context: ExecutionContext, *, overwrite: bool
) -> Iterator[BlockSource]:
    """Open the store that all ranks share, or ingest this rank's part of the files into a local store.

    The result has the rows, features and label that the settings select.
    """
    communicator = context.communicator
    store, ingest_context = resolve_ingest(data, store, context)
    is_stored = get_store_path(data) is not None
    communicator.validate_equal(str(is_stored), "kinds of data at that path", _SAME_DATA_HINT)
    if communicator.size == 1 or is_stored:
        with open_store(data, store, ingest_context, overwrite=overwrite) as reader:
            communicator.validate_equal(reader.manifest.data_id, "rows in their stores", _SAME_DATA_HINT)
            with open_selection(data, reader, context) as selected:
                report_selected_rows(selected, reader.n_rows, context)
                yield selected
        return
    if not is_file_argument(data):
        raise InputError("Several ranks need files or a store, not data in memory. Ingest it first.")
    with ExitStack() as stack:
        path = _get_local_store_path(data, store, ingest_context)
        local_store = _open_local_store(
            data, path, ingest_context, stack, overwrite=overwrite or store is None
        )
        if not (partition := RankLocalStore(local_store, communicator)).n_rows:
            raise NoRowsError("The data has no rows with a label.")
        selected = stack.enter_context(open_selection(data, local_store, context))
        if isinstance(selected, SelectedStore):
            stored_row_count, partition = partition.n_rows, RankLocalSelection(selected, communicator)
            report_selected_rows(partition, stored_row_count, context)
        row_counts = communicator.allgather_int(selected.n_rows)
        context.reporter.log_info(
            f"The ranks hold {partition.n_rows:,} rows, from {min(row_counts):,} to {max(row_counts):,} each."
        )
        if max(row_counts) * communicator.size > 1.5 * partition.n_rows:
            context.reporter.warn(
                "The files do not divide evenly, so some ranks will wait. The rows of a store do: "
                "make one with `ooc-boost ingest`, and train on that."
            )
        if partition.manifest.labels.grouped:
            _validate_query_groups(local_store, context)
        yield partition


def _select_local_files(files: Sequence[SourceFile], communicator: Communicator) -> list[SourceFile]:
    """Return this rank's files: those whose midpoint is in its byte range, so that rows keep their order."""
    total_bytes = sum(file.size for file in files) + 1
    return [
        file
        for file, end in zip(files, accumulate(file.size for file in files), strict=True)
        if (2 * end - file.size) * communicator.size // (2 * total_bytes) == communicator.rank
    ]


def _get_local_store_path(data: Any, store: PathArgument | None, context: ExecutionContext) -> Path:
    if store is None:
        parent = Path(f"{ingestion.get_default_store_path(data, context.settings.inputs)}-mpi")
    elif is_store(parent := require_local_path(store, "--store").expanduser()):
        raise InputError(
            f"{parent} is a store already. Train on it in place of the files, or choose another --store."
        )
    return parent / f"rank-{context.communicator.rank}-of-{context.communicator.size}"


def _open_local_store(
    data: Any, path: Path, context: ExecutionContext, stack: ExitStack, *, overwrite: bool
) -> BlockSource:
    """Every rank infers the schema from all files, so that all ranks use the same schema."""
    source = open_source(data, context.settings.inputs, base=context.base_schema, budget=context.budget)
    listing = [(Path(file.path).name, file.size) for file in source.files]
    context.communicator.validate_equal(
        compute_digest(listing, source.schema), "source files", _SAME_DATA_HINT
    )
    if files := _select_local_files(source.files, context.communicator):
        selection = Selection(data, files)
        with suppress(NoRowsError):
            with ExitStack() as attempt:
                reader = attempt.enter_context(open_store(selection, path, context, overwrite=overwrite))
                if reader.schema == source.schema:
                    stack.push(attempt.pop_all())
                    return reader
            # This rank's files are unchanged, but those of another rank have changed the schema.
            ingestion.ingest(selection, path, context, overwrite=True)
            return stack.enter_context(open_store(selection, path, context))
    return EmptyBlockSource(get_scratch_directory(context), source.schema)


def _validate_query_groups(store: BlockSource, context: ExecutionContext) -> None:
    """Raise if a query id recurs on another rank. Ids are divided among the ranks by their remainder."""
    communicator = context.communicator

    def get_row_key(row: int) -> Array:
        """Return the query key of `row` as an array, which is empty if there is no such row."""
        return store.read_group_keys(row, row + 1) if 0 <= row < store.n_rows else np.empty(0, np.uint64)

    def find_new_keys(block_index: int) -> Array:
        """Return the keys of the groups that start in a block."""
        start, stop = store.row_starts[block_index : block_index + 2].tolist()
        previous_key = get_row_key(start - 1) if block_index else previous_rank_key
        keys = np.append(previous_key, store.read_group_keys(start, stop))
        return np.asarray(keys[np.append(len(previous_key) == 0, keys[1:] != keys[:-1])])

    last_keys = communicator.allgather(get_row_key(store.n_rows - 1).tobytes())
    previous_rank_key = np.frombuffer(b"".join(last_keys[: communicator.rank]), np.uint64)[-1:]
    if split_count := sum(communicator.allgather_int(int(np.isin(get_row_key(0), previous_rank_key).any()))):
        context.reporter.warn(
            f"Queries that go on in the next rank's files count as two there: {split_count} of them."
        )
    scratch = choose_scratch_directory(store, context)
    with closing(GroupCheck(scratch, lambda rank, _: f"In the files of rank {rank}")) as check:
        for block_index in range(max(communicator.allgather_int(store.n_blocks))):
            local_keys = (
                find_new_keys(block_index) if block_index < store.n_blocks else np.empty(0, np.uint64)
            )
            for rank, data in enumerate(communicator.allgather(local_keys.tobytes())):
                keys = np.frombuffer(data, np.uint64)
                if len(keys := keys[keys % np.uint64(communicator.size) == communicator.rank]):
                    check.add(keys, rank, 0)
        check.finish()
