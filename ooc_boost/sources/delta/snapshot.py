"""The live files of one version of a Delta table, from its log."""

import json
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import xxhash
lazy import deltalake

from ooc_boost.errors import InputError
from ooc_boost.fileio.locations import Location, parse_location
from ooc_boost.fileio.remote.connections import describe_error, get_s3_endpoint
from ooc_boost.sources import arrow
from ooc_boost.sources.delta.deletions import LiveRows
from ooc_boost.sources.input_files import InputFile, SourceFile

# The reader features that leave the data files plain Parquet, and the two that are applied here.
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
_PHYSICAL_NAME = "delta.columnMapping.physicalName"
_EXPORT_HINT = "Export it as plain Parquet, or as a new Delta table without that feature."


@dataclass(frozen=True)
class Snapshot:
    """One version of a table."""

    path: str
    version: int
    column_names: dict[str, str] = field(compare=False)  # by name in the files, in the table's order


@dataclass(frozen=True, eq=False)
class TableFile:
    """What the log says of one data file."""

    table: Snapshot
    partition_values: Any  # a record batch of one row, with the table's types
    live_rows: LiveRows | None  # None if no row is deleted


def list_live_files(root: Location, version: int | None) -> list[InputFile]:
    """Return the files of `version`, or of the latest, ordered by partition and then by time of writing."""
    if find_spec("deltalake") is None:
        raise InputError(f"{root} is a Delta table. Reading it needs: pip install 'ooc-boost[delta]'.")
    # deltalake refuses an endpoint without TLS, even though the user has named it.
    options = {"allow_http": "true"} if (get_s3_endpoint() or "").startswith("http://") else None
    try:
        table = deltalake.DeltaTable(str(root), version, None if isinstance(root, Path) else options)
        snapshot = Snapshot(str(root), table.version(), _read_column_names(table, root))
        actions = pa.table(table.get_add_actions())
        live_rows = _read_deletion_vectors(table) if "deletion_vector" in actions.column_names else {}
    except (deltalake.exceptions.DeltaError, OSError) as error:
        subject = f"the Delta table {root}" if version is None else f"version {version} of {root}"
        hint = f" {_EXPORT_HINT}" if "feature" in str(error).lower() else ""
        raise InputError(f"Cannot read {subject}: {describe_error(error)}.{hint}") from None
    if not actions.num_rows:
        return []
    partitions = _get_partition_values(actions)
    descriptors = actions["deletion_vector"] if "deletion_vector" in actions.column_names else None
    files = []
    for index in _sort_actions(actions, partitions):
        uri, size, time = (
            actions[name][index].as_py() for name in ("path", "size_bytes", "modification_time")
        )
        path = parse_location(unquote(uri)) if "://" in uri else root / unquote(uri)
        descriptor = None if descriptors is None else descriptors[index].as_py()
        identity = json.dumps([uri, descriptor])
        # A file is immutable, and a new deletion vector changes its rows.
        mtime_ns = time * 10**6 + xxhash.xxh3_64_intdigest(identity.encode()) % 10**6
        deletions = None if descriptor is None else live_rows[unquote(uri)]
        table_file = TableFile(snapshot, partitions.slice(index, 1), deletions)
        files.append(
            InputFile(path, size, SourceFile(str(path), size, mtime_ns, identity), (), 0, table_file)
        )
    return files


def _read_column_names(table: Any, root: Location) -> dict[str, str]:
    """Raise InputError if the table has a feature that changes the meaning of its files."""
    unsupported = sorted(set(table.protocol().reader_features or ()) - _READER_FEATURES)
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    fields = json.loads(table.schema().to_json())["fields"]
    if mode == "id":
        unsupported.append("column mapping by id")
    elif mode == "name" and any(_PHYSICAL_NAME in json.dumps(item["type"]) for item in fields):
        unsupported.append("column mapping of struct fields")
    if unsupported:
        raise InputError(f"The Delta table {root} uses {unsupported[0]}, which is not read. {_EXPORT_HINT}")
    return {
        item["metadata"][_PHYSICAL_NAME] if mode == "name" else item["name"]: item["name"] for item in fields
    }


def _read_deletion_vectors(table: Any) -> dict[str, LiveRows]:
    """Return the live rows by the decoded path in the log: relative to the table, or else a whole URL."""
    root_prefix = f"{unquote(table.table_uri).rstrip('/')}/"
    live_rows = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, mask in zip(batch["filepath"], batch["selection_vector"], strict=True):
            url = unquote(uri.as_py())
            live_rows[url] = live_rows[url.removeprefix(root_prefix)] = LiveRows(
                arrow.to_floats(mask.values) > 0
            )
    return live_rows


def _get_partition_values(actions: Any) -> Any:
    """Return a record batch with a row for each file, and a column for each partition key."""
    if "partition" not in actions.column_names:
        return pa.RecordBatch.from_arrays([], [])
    return pa.RecordBatch.from_struct_array(actions["partition"].combine_chunks())


def _sort_actions(actions: Any, partitions: Any) -> list[int]:
    keys = [*partitions.columns, actions["modification_time"], actions["path"]]
    names = list(map(str, range(len(keys))))
    table = pa.Table.from_arrays(keys, names)
    indices = arrow.compute("sort_indices", table, sort_keys=[(name, "ascending") for name in names])
    return [int(index) for index in indices.to_pylist()]
