"""The digests that identify sources, stores and jobs, and the checks whether a store is stale.

Every digest here is stored on disk, so changing its input or algorithm orphans existing files.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from ooc_boost.data.schema import Schema
from ooc_boost.fileio.locations import is_url, parse_location
from ooc_boost.params import InputOptions, StoreOptions
from ooc_boost.params.groups import MAX_BLOCK_ROWS
from ooc_boost.params.values import to_json_value
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.sources import SourceFile, is_file_argument, list_files
from ooc_boost.sources.listing import has_fingerprint
from ooc_boost.store.manifest import Manifest, SourceEntry
from ooc_boost.store.reader import StoreReader
from ooc_boost.store.shard_directories import locate_shards, make_shard_entries

_OPTIONS_OMITTED_IF_UNSET = ("exposure", "missing")
_DIGEST_SAMPLES = 64
_DIGEST_SAMPLE_BYTES = 1 << 16


def resolve_requested_paths(data: Any) -> list[str]:
    """Return the resolved files, directories and globs that `data` names, if any."""
    if not is_file_argument(data):
        return []
    items = data if isinstance(data, list | tuple) else [data]
    locations = map(parse_location, items)
    return [str(item.expanduser().resolve() if isinstance(item, Path) else item) for item in locations]


def compute_digest(*key_fields: object) -> str:
    """Return the SHA-256 of `key_fields` as JSON. Values that JSON lacks are converted with `str`."""
    return hashlib.sha256(json.dumps(key_fields, default=str).encode()).hexdigest()


def _hash_content(header: object, chunks: Iterable[bytes]) -> str:
    """Return the 128-bit XXH3 of `repr(header)` followed by `chunks`."""
    digest = xxhash.xxh3_128(repr(header).encode())
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def compute_data_id(store: StoreReader) -> str:
    """Return a digest of the rows. Ingesting them again gives the same id, so checkpoints stay valid."""
    # Bounds are optional, and follow from the other records.
    blocks = map(store.get_block, range(store.n_blocks))
    checksums = (
        block.entries["checksum"][: block.n_records - block.has_bounds].tobytes() for block in blocks
    )
    return _hash_content((store.schema, store.manifest.n_columns), checksums)


def compute_ingest_digest(draft: Manifest, options: InputOptions) -> str:
    """Return the journal's `job` for an ingest. Only a run with the same digest may resume it."""
    return compute_digest(
        draft.data_id, draft.sources, draft.schema, draft.codec, draft.block_rows, draft.shards, options
    )


def compute_reshard_digest(old: Manifest, draft: Manifest) -> str:
    """Return the journal's `job` for resharding `old` to the codec and shards of `draft`."""
    return hashlib.sha256(repr(("reshard", old.files, draft.codec, draft.shards)).encode()).hexdigest()


def get_identity_fields(settings: Any, version_1_names: Collection[str]) -> dict[str, Any]:
    """Return the fields of the dataclass `settings` that a persistent digest covers.

    A field outside `version_1_names` is left out at its default, so adding a setting changes no digest.
    """
    return {
        name: value
        for name, value in asdict(settings).items()
        if name in version_1_names or value != getattr(type(settings), name)
    }


def serialize_options(options: InputOptions) -> dict[str, Any]:
    """Return `options` as the manifest stores them, with lists in place of tuples."""
    return {
        name: to_json_value(value)
        for name, value in asdict(options).items()
        if value is not None or name not in _OPTIONS_OMITTED_IF_UNSET
    }


def make_source_entry(file: SourceFile) -> SourceEntry:
    """Return the manifest entry of `file`.

    Its digest covers the size, the Hive partition keys and evenly spaced samples, so it survives a rename.
    The `identity` of an object or of a table's file replaces the samples.
    """
    path = Path(file.path)
    partition_keys = [part for part in path.parent.parts if "=" in part]
    if file.identity:
        digest = _hash_content((file.size, partition_keys, file.identity), ())
        return SourceEntry(file.path, file.size, file.mtime_ns, digest)
    step = max(file.size // _DIGEST_SAMPLES, _DIGEST_SAMPLE_BYTES)
    offsets = (*range(0, file.size, step), max(file.size - _DIGEST_SAMPLE_BYTES, 0))
    with path.open("rb", buffering=0) as handle:
        samples = (os.pread(handle.fileno(), _DIGEST_SAMPLE_BYTES, offset) for offset in offsets)
        digest = _hash_content((file.size, partition_keys), samples)
    return SourceEntry(file.path, file.size, file.mtime_ns, digest)


def is_fully_sampled(entry: SourceEntry) -> bool:
    """Return whether the digest of `entry` covers every byte of its file."""
    return is_url(entry.path) or entry.size <= _DIGEST_SAMPLES * _DIGEST_SAMPLE_BYTES


def to_source_file(entry: SourceEntry) -> SourceFile:
    return SourceFile(entry.path, entry.size, entry.mtime_ns)


def list_plain_sources(manifest: Manifest) -> list[SourceEntry]:
    """Return the sources that are not files of a Delta table."""
    table_prefixes = tuple(f"{root}/" for root in manifest.table_versions)
    return [entry for entry in manifest.sources if not entry.path.startswith(table_prefixes)]


def find_changed_sources(manifest: Manifest) -> list[str]:
    """Return the paths of the ingested local files that have been modified or deleted."""
    entries = (entry for entry in list_plain_sources(manifest) if not is_url(entry.path))
    return [entry.path for entry in entries if not has_fingerprint(to_source_file(entry))]


def has_layout_conflict(layout: StoreOptions, manifest: Manifest, path: Path) -> bool:
    """Return whether `layout` specifies shards or a codec that differ from the store's."""
    given, stored = (
        [(shard.path, shard.weight) for shard in shards]
        for shards in (make_shard_entries(path, layout.shard), locate_shards(path, manifest))
    )
    return bool(layout.shard and given != stored) or str(layout.codec or manifest.codec) != manifest.codec


def find_stale_reason(manifest: Manifest, data: Any, path: Path, context: ExecutionContext) -> str | None:
    """Return why the store differs from the result of ingesting `data`, or None if it does not."""
    settings = context.settings
    if not is_file_argument(data) or list_files(data, settings.inputs) != list(
        map(to_source_file, manifest.sources)
    ):
        return "the source files have changed"
    # An option that a later release added counts as having its default.
    saved = serialize_options(InputOptions()) | manifest.options
    block_rows = settings.store.block_rows or MAX_BLOCK_ROWS
    if saved != serialize_options(settings.inputs) or manifest.block_rows != block_rows:
        return "the input options have changed"
    if has_layout_conflict(settings.store, manifest, path):
        return "the shards or the codec have changed"
    if context.base_schema is None:
        return "it has the columns of an --init-model" if manifest.has_base_schema else None
    if not _is_extension_of(manifest, context.base_schema, settings.inputs):
        return "it lacks the model's columns"
    return None


def _is_extension_of(manifest: Manifest, base: Schema, options: InputOptions) -> bool:
    """Return whether the store is what reading its sources under `base` gives."""
    schema = manifest.schema
    columns = base.columns or ()
    has_label = schema.columns is None or schema.label == (options.label or base.label)
    has_text_rules = schema.text_version == base.text_version or not base.categorical_ids
    return has_label and has_text_rules and (schema.columns or ())[: len(columns)] == columns
