"""The manifest: a store's schema, sources and files. It is written last, and atomically."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash

from ooc_boost.data.schema import Schema
from ooc_boost.errors import CorruptionError, InputError, StoreError
from ooc_boost.fileio.atomic_write import open_atomic
from ooc_boost.fileio.container import translate_write_errors
from ooc_boost.fileio.paths import is_regular_file, path_exists
from ooc_boost.fileio.permissions import UNRESTRICTED, Permissions
from ooc_boost.params import values
from ooc_boost.params.groups import MAX_BLOCK_ROWS
from ooc_boost.store.labels import LabelSummary

_FORMAT_VERSIONS = (1, 2)
MANIFEST = "ooc-store.json"
JOURNAL = "ooc-journal.json"  # the manifest of an unfinished write
BLOCK_FILE = re.compile(r"blocks-[0-9a-f]{16}\.ooc")
REINGEST_HINT = "Ingest its sources again with --overwrite."
_FORMAT = "ooc_boost store"
_CHECKSUM_PREFIX_BYTES = len('{"checksum":"0123456789abcdef",')

# `load` enforces these. Names become paths, so they must match the patterns of generated names.
Token = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
FileName = Annotated[str, msgspec.Meta(pattern=rf"\A{BLOCK_FILE.pattern}\Z")]
PathText = Annotated[str, msgspec.Meta(max_length=4096)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


@dataclass(frozen=True)
class ShardEntry:
    path: PathText  # absolute, when the store was written
    relative: PathText  # to the store; tried first, so that a store and its shards can move together
    weight: float = 1.0
    reads_in_flight: int | None = None
    ring_depth: int | None = None
    read_limit: int | None = None

    def validate(self) -> None:
        """Raise ValueError if a field is invalid."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if "\0" in given.pop("relative") + self.path:
            raise ValueError("a shard's path contains a null byte")
        values.parse_shard(given)


@dataclass(frozen=True)
class FileEntry:
    shard: Count
    name: FileName
    checksum: int
    open_block: bool = False  # holds only the last block, which is not full
    # The store's index of each of the file's items, or None for a dropped item. By default, the item itself.
    blocks: tuple[Count | None, ...] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class SourceEntry:
    path: str
    size: int
    mtime_ns: int
    digest: str
    n_rows: Count = 0


@dataclass(frozen=True)
class RowOrigin:
    """Rows `start` to `stop` of the version `data_id` of a store. A row keeps its origin in later ones."""

    data_id: str
    start: Count
    stop: Count

    @property
    def n_rows(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class BinReference:
    """The earlier version of a synced store from which `hist` chooses its bins."""

    data_id: str
    n_rows: Count
    blocks: list[Count]  # in its row order; an index from `Manifest.n_blocks` on is a retained block
    labels: LabelSummary
    origins: list[RowOrigin]  # of the store's current rows, in order


@dataclass
class Manifest:
    """The field names, also of the nested classes, are the keys on disk."""

    store_id: Token  # names the store's directory in each shard
    data_id: str  # changes whenever the rows do
    schema: Schema
    options: dict[str, Any]  # the input options
    codec: str
    block_rows: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_ROWS)]
    shards: Annotated[list[ShardEntry], msgspec.Meta(min_length=1)]
    requested: list[str] = field(default_factory=list)  # the input files, directories and globs
    sources: list[SourceEntry] = field(default_factory=list)
    files: list[FileEntry] = field(default_factory=list)
    n_blocks: Count = 0
    dropped_rows: Count = 0
    n_columns: Count = 0  # of arrays, whose last columns may have no entry
    n_appends: Count = 0
    has_base_schema: bool = False  # It was read under the schema of a model to continue.
    labels: LabelSummary = field(default_factory=LabelSummary)
    reference: BinReference | None = None
    table_versions: dict[str, int] = field(default_factory=dict)  # of the Delta tables among the sources
    # Only in a journal: the job's digest, the (file, row) to resume from, and shards that may hold old files.
    job: str | None = None
    position: tuple[Count, Count] = (0, 0)
    former_shards: list[tuple[Token, ShardEntry]] = field(default_factory=list)

    @property
    def shard_locations(self) -> list[tuple[str, ShardEntry]]:
        """The (store id, shard) of every directory that may hold files of this store."""
        return [(self.store_id, shard) for shard in self.shards] + self.former_shards

    @property
    def format_version(self) -> int:
        """The lowest version that can describe this store."""
        return 1 if self.reference is None and all(file.blocks is None for file in self.files) else 2

    @property
    def n_retained_blocks(self) -> int:
        """The number of blocks that only `reference` uses. They follow the `n_blocks` current ones."""
        return sum(block >= self.n_blocks for block in self.reference.blocks) if self.reference else 0

    def save(self, path: Path, *, durable: bool = True, permissions: Permissions = UNRESTRICTED) -> None:
        fields = asdict(self)
        if not self.table_versions:
            del fields["table_versions"]
        if self.format_version == 1:
            del fields["reference"]
            for file in fields["files"]:
                del file["blocks"]
        document = {"format": _FORMAT, "version": self.format_version, "store": fields}
        with (
            translate_write_errors(path),
            open_atomic(path, durable=durable, permissions=permissions) as file,
        ):
            file.write(serialize_with_checksum(document))

    @classmethod
    def load(cls, path: Path, hint: str = REINGEST_HINT) -> Manifest:
        """Read and validate `path`. `hint` ends the message of a CorruptionError."""
        if not is_regular_file(path):
            cause = f"it has no {MANIFEST}"
            if path_exists(path.with_name(JOURNAL)):
                cause = "its ingest has not finished. Run that command again"
            raise InputError(f"{path.parent} is not a store: {cause}.")
        text = path.read_bytes()
        try:
            if text[:_CHECKSUM_PREFIX_BYTES] != _format_checksum_prefix(text[_CHECKSUM_PREFIX_BYTES:]):
                raise ValueError("it fails its checksum")
            document = json.loads(text)
            if document["format"] != _FORMAT or document["version"] not in _FORMAT_VERSIONS:
                raise StoreError(
                    f"The store {path.parent} has format version {document['version']!r}, and this "
                    f"release reads up to version {_FORMAT_VERSIONS[-1]}. Upgrade ooc_boost."
                )
            manifest = msgspec.convert(document["store"], cls)
            manifest._validate()
        except (ValueError, KeyError, RecursionError, msgspec.ValidationError) as error:
            raise CorruptionError(f"The manifest {path} is damaged ({error}). {hint}") from None
        return manifest

    @classmethod
    def try_load(cls, path: Path) -> Manifest | None:
        """Return the manifest, or None if it is absent or corrupt."""
        try:
            return cls.load(path)
        except InputError, CorruptionError:
            return None

    def _validate(self) -> None:
        values.parse_codec(self.codec)
        for _, shard in self.shard_locations:
            shard.validate()
        if any(file.shard >= len(self.shards) for file in self.files):
            raise ValueError("it lists a file in a shard that it does not have")
        if self.n_blocks and not self.labels.is_consistent_with_schema(self.schema):
            raise ValueError("its label summary is inconsistent with its schema")
        if self.reference and any(origin.n_rows <= 0 for origin in self.reference.origins):
            raise ValueError("its reference has an empty range of rows")


def serialize_with_checksum(document: dict[str, Any]) -> bytes:
    """Return `document` as JSON with a first member, "checksum", that covers every byte after it."""
    body = json.dumps(document, separators=(",", ":")).encode()[1:]
    return _format_checksum_prefix(body) + body


def _format_checksum_prefix(body: bytes) -> bytes:
    return f'{{"checksum":"{xxhash.xxh3_64_hexdigest(body)}",'.encode()
