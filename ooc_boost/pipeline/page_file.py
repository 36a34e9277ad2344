"""Pages on disk. A page is a list of segments, each stored as one record and loaded into one shared buffer.

In a binned page, segment `i` is feature group `i`.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ooc_boost.errors import CorruptionError
from ooc_boost.fileio.bit_packing import (
    BitPacker,
    get_unpacking_scratch_size,
    load_unpacking_kernels,
    unpack_items,
)
from ooc_boost.fileio.byte_shuffle import join_planes, split_planes
from ooc_boost.fileio.container import (
    ALIGNMENT,
    ContainerReader,
    EncodedRecord,
    align_size,
    allocate_aligned_buffer,
)
from ooc_boost.fileio.record import (
    get_packed_size,
    is_compression_worthwhile,
    pack_record,
    unpack_record_into,
)
from ooc_boost.fileio.unary_coding import UnaryPacker, decode_unary
from ooc_boost.kernels.jit import Array
from ooc_boost.params.values import Codec

OVERREAD_BYTES = 32  # Kernels may load this far past the end of a segment.
_MIN_PLANE_BYTES = 1 << 13  # A shorter plane does not amortize an entropy table.
_SAMPLE_BYTES = 1 << 12  # of a plane, compressed to test whether the plane is compressible
# A record's metadata has the segment's size in bits 0-31, its number of byte planes in bits 32-39 (0 for a
# raw segment), and the flags for delta coding, bit packing and unary coding in bits 40-42.
_WIDTH_SHIFT = 32
_DELTA_FLAG = 1 << 40
_PACKED_FLAG = 1 << 41
_UNARY_FLAG = 1 << 42


class CorruptPageError(CorruptionError):
    """A page is corrupt. Unlike a block, it can be rebuilt."""


class _CorruptionTranslator:
    """Converts a `CorruptionError` to a `CorruptPageError`. It runs for each page, so it is no generator."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, CorruptionError):
            raise CorruptPageError(str(error)) from None


class Page(NamedTuple):
    """A loaded page."""

    buffer: Array  # uint8
    spans: Array  # int64[segments, 2]: the offset of each segment in `buffer`, and its size

    def get_segment(self, index: int) -> Array:
        """Return a uint8 view of the segment."""
        start, size = self.spans[index].tolist()
        return self.buffer[start : start + size]


def _compute_spans(segment_sizes: Array) -> tuple[Array, int]:
    """Return `Page.spans` for segments of these sizes, and the size of the buffer."""
    padded_sizes = -(-(segment_sizes + OVERREAD_BYTES) // ALIGNMENT) * ALIGNMENT
    offsets = np.cumsum(padded_sizes) - padded_sizes
    return np.stack([offsets, segment_sizes], axis=1), int(padded_sizes.sum())


def _group_planes(planes: Array, codec: Codec) -> list[Array]:
    """Group `planes` into few parts, since each part costs a call whenever it is read.

    Compressible planes are kept apart from incompressible ones.
    """
    if planes.shape[1] < _MIN_PLANE_BYTES:
        step = -(-_MIN_PLANE_BYTES // planes.shape[1])
        return [planes[start : start + step].reshape(-1) for start in range(0, len(planes), step)]
    is_compressible = [
        get_packed_size(pack_record([plane[:_SAMPLE_BYTES]], codec)) < _SAMPLE_BYTES for plane in planes
    ]
    return np.split(planes, np.flatnonzero(np.diff(is_compressible)) + 1)


def _try_compress(planes: Array, codec: Codec, flags: int = 0) -> EncodedRecord | None:
    """Return the compressed record, or None if compression saves too little."""
    if codec.name == "none" or planes.size == 0:
        return None
    buffers = pack_record(_group_planes(planes, codec), codec)
    metadata = planes.size | len(planes) << _WIDTH_SHIFT | flags
    return (
        EncodedRecord(buffers, metadata)
        if is_compression_worthwhile(get_packed_size(buffers), planes.size)
        else None
    )


def _is_preferred_to_packing(compressed_size: int, packed_size: int, codec: Codec) -> bool:
    """Packing decodes much faster, so up to the default level the codec must save another eighth."""
    if codec.level > Codec().level:
        return compressed_size < packed_size
    return is_compression_worthwhile(compressed_size, packed_size)


def _pack_or_compress(
    packer: BitPacker | UnaryPacker,
    metadata: int,
    n_items: int,
    compress_items: Callable[[slice], EncodedRecord | None],
    codec: Codec,
) -> EncodedRecord:
    """Return the record of `packer`, with `metadata`, unless compressing the items is preferred."""
    # If `codec` loses on a sample, compressing all items is skipped.
    for n_trial_items in sorted({min(_MIN_PLANE_BYTES, n_items), n_items}):
        start = (n_items - n_trial_items) // 2
        record = compress_items(slice(start, start + n_trial_items))
        if not record or not _is_preferred_to_packing(
            record.size * n_items // n_trial_items, packer.size, codec
        ):
            return EncodedRecord([packer.build_record()], metadata)
    assert record is not None
    return record


def _try_pack_or_compress(planes: Array, n_pairs: int, codec: Codec) -> EncodedRecord | None:
    """Return the bit-packed or the compressed record, or None if both save too little."""
    if codec.name == "none" or planes.size == 0:
        return None

    def compress_items(items: slice) -> EncodedRecord | None:
        return _try_compress(np.ascontiguousarray(planes[:, items]), codec)

    n_items = planes.shape[1]
    if n_items > _MIN_PLANE_BYTES:  # The bins of continuous features are equally full, and neither gains.
        sample = np.ascontiguousarray(planes[:, :: n_items // _SAMPLE_BYTES][:, :_SAMPLE_BYTES])
        head = planes[:, :_SAMPLE_BYTES]
        if not is_compression_worthwhile(
            BitPacker(sample, n_pairs).size, sample.size
        ) and not is_compression_worthwhile(
            get_packed_size(pack_record([np.ascontiguousarray(head)], codec)), head.size
        ):
            return None
    packer = BitPacker(planes, n_pairs)
    if not is_compression_worthwhile(packer.size, planes.size):
        return _try_compress(planes, codec)
    metadata = planes.size | len(planes) << _WIDTH_SHIFT | _PACKED_FLAG
    return _pack_or_compress(packer, metadata, n_items, compress_items, codec)


def encode_planes(planes: Array, n_pairs: int, codec: Codec) -> EncodedRecord:
    """Encode a segment from its byte planes, uint8[item size, items]: bit-packed, with `codec`, or raw.

    An item starts with `n_pairs` 16-bit codes.
    """
    if (record := _try_pack_or_compress(planes, n_pairs, codec)) is None:
        items = np.empty(planes.size, np.uint8)
        join_planes(planes, items)
        record = EncodedRecord([items], planes.size)
    return record


def _try_compress_items(items: Array, codec: Codec, *, ascending: bool) -> EncodedRecord | None:
    if codec.name == "none":
        return None
    planes = np.empty((items.itemsize, len(items)), np.uint8)
    coded = np.diff(items, prepend=np.uint32(0)) if ascending else np.require(items, None, "W")
    split_planes(coded.view(np.uint8), planes)
    return _try_compress(planes, codec, _DELTA_FLAG if ascending else 0)


def encode_array(array: Array, codec: Codec, *, ascending: bool = False) -> EncodedRecord:
    """Encode a segment from a contiguous array. An `ascending` array must be uint32, and is delta-coded."""
    items = array.reshape(-1)
    record = _try_compress_items(items, codec, ascending=ascending)
    return record or EncodedRecord([items.view(np.uint8)], items.nbytes)


def encode_sparse_pairs(pairs: Array, codec: Codec) -> EncodedRecord:
    """Encode a segment from ascending uint32 code << 16 | row: unary-coded, with `codec`, or raw."""
    packer = UnaryPacker(pairs)
    if codec.name == "none" or not is_compression_worthwhile(packer.size + 1, pairs.nbytes):
        return encode_array(pairs, codec, ascending=True)
    metadata = pairs.nbytes | pairs.itemsize << _WIDTH_SHIFT | _UNARY_FLAG
    return _pack_or_compress(
        packer,
        metadata,
        len(pairs),
        lambda items: _try_compress_items(pairs[items], codec, ascending=True),
        codec,
    )


def _decode_segment(record: Array, metadata: int, out: Array, plane_buffer: Array) -> None:
    """Fill the segment `out` from its verified `record`."""
    n_planes = metadata >> _WIDTH_SHIFT & 0xFF
    if not n_planes:
        out[:] = record
        return
    if metadata & _PACKED_FLAG:
        unpack_items(record, n_planes, out, plane_buffer)
        return
    if metadata & _UNARY_FLAG:
        decode_unary(record, out.view(np.uint32))
        return
    unpack_record_into(record, plane_buffer[: len(out)])
    join_planes(plane_buffer[: len(out)].reshape(n_planes, -1), out)
    if metadata & _DELTA_FLAG:
        items = out.view(np.uint32)
        np.cumsum(items, dtype=np.uint32, out=items)


@dataclass
class ShardStats:
    """The I/O counters and the read configuration of one shard."""

    directory: Path
    bytes_read: int = 0
    # Seconds, summed over the prefetch threads:
    reading: float = 0.0
    decoding: float = 0.0  # including compressed pins, which the training threads decode
    ring_full: float = 0.0  # waiting for a free buffer
    ring_empty: float = 0.0  # seconds waiting for a page, summed over the training threads
    busy: float = 0.0  # seconds with at least one read in flight
    # Configuration:
    streamed_bytes: int = 0  # the decoded size of the pages that are not pinned
    n_readers: int = 1
    read_limit: int | None = None
    direct_io: bool = False
    is_cached: bool = False  # whether the operating system's cache served the last pass

    def add_counters(self, other: ShardStats) -> None:
        for name in "bytes_read", "reading", "decoding", "ring_full", "ring_empty", "busy":
            setattr(self, name, getattr(self, name) + getattr(other, name))


class RateLimiter:
    """Delays reads so that they average at most `rate` bytes per second. Setting `stop` ends all waits.

    A read that holds `read_slot` counts towards the limit of `reads_in_flight`.
    """

    def __init__(
        self, rate: int | None, stop: threading.Event | None = None, reads_in_flight: int | None = None
    ) -> None:
        self.read_slot = threading.Semaphore(reads_in_flight) if reads_in_flight else nullcontext()
        self._rate = rate
        self._stop = stop or threading.Event()
        self._reserved_until = 0.0
        self._lock = threading.Lock()

    def reserve_bytes(self, size: int) -> float:
        """Return the earliest `time.monotonic` at which a read of `size` bytes may end, or 0
        without a rate.
        """
        if self._rate is None:
            return 0.0
        with self._lock:
            self._reserved_until = max(self._reserved_until, time.monotonic()) + size / self._rate
            return self._reserved_until

    def wait_until(self, deadline: float) -> None:
        """Wait for a `deadline` from `reserve_bytes`."""
        if deadline:
            self._stop.wait(deadline - time.monotonic())

    def wait_for_quota(self, size: int) -> None:
        """Wait until a read of `size` bytes may start.

        Its duration delays the next read, not this one, so a thread can compute in the meantime.
        """
        if self._rate is not None:
            self.wait_until(self.reserve_bytes(size) - size / self._rate)


def _get_scratch_size(reader: ContainerReader) -> int:
    """Return the aligned size of a buffer that holds any compressed record of `reader`, or decodes it."""
    metadata = reader.index["metadata"]
    widths = metadata >> _WIDTH_SHIFT & 0xFF
    is_packed = metadata & _PACKED_FLAG > 0
    sizes = np.where(is_packed, reader.index["size"], metadata % (1 << _WIDTH_SHIFT))[widths > 0]
    tile_bytes = get_unpacking_scratch_size(int(widths[is_packed].max())) if is_packed.any() else 0
    return align_size(max(int(sizes.max(initial=0)), tile_bytes))


def _read_record(
    reader: ContainerReader, record_index: int, size: int, out: Array, limiter: RateLimiter
) -> Array:
    """Return the unverified record of `size` bytes, read into `out` within the limits of `limiter`."""
    with limiter.read_slot:
        deadline = limiter.reserve_bytes(size)
        record = reader.read_unverified(record_index, out)
        limiter.wait_until(deadline)
    return record


class PageFiles:
    """The files of a page set, one for each shard, and the index of their pages."""

    def __init__(self, readers: Sequence[ContainerReader], n_pages: int) -> None:
        self.readers = readers
        self.n_pages = n_pages
        self.shard_by_page = [0] * n_pages
        self.spans: list[Array] = [np.empty((0, 2), np.int64)] * n_pages  # `Page.spans` of each page
        self.sizes = [0] * n_pages  # the buffer size of each page
        self.compressed_sizes = [0] * n_pages  # the buffer size of each page for `read_compressed`
        self.scratch_bytes = max(map(_get_scratch_size, readers), default=0)  # of each buffer for decoding
        self._first_records = [0] * n_pages
        for shard, reader in enumerate(readers):
            sizes = (reader.index["metadata"] % (1 << _WIDTH_SHIFT)).astype(np.int64)
            for page, first_record, n_segments in reader.iter_items():
                self.shard_by_page[page] = shard
                self._first_records[page] = first_record
                self.spans[page], self.sizes[page] = _compute_spans(sizes[first_record:][:n_segments])
                self.compressed_sizes[page] = sum(map(align_size, self._get_records(page)["size"].tolist()))

    def _get_records(self, page: int) -> Array:
        """Return the container's index entries for the segments of `page`."""
        index = self.readers[self.shard_by_page[page]].index
        first_record = self._first_records[page]
        return index[first_record : first_record + len(self.spans[page])]

    def count_stored_bytes(self, page: int) -> int:
        """Return the bytes that loading `page` reads."""
        return int(self._get_records(page)["size"].sum())

    def count_decoded_bytes(self, page: int) -> int:
        """Return the decoded size of the compressed segments of `page`."""
        return int(self.spans[page][self._get_records(page)["metadata"] >> _WIDTH_SHIFT > 0, 1].sum())

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    @property
    def n_bytes(self) -> int:
        """The size on disk."""
        return sum(reader.size for reader in self.readers)

    @property
    def memory(self) -> int:
        return sum(2 * reader.index.nbytes for reader in self.readers) + 256 * self.n_pages

    def load_kernels(self) -> None:
        """Compile or load the decoder now, so that its time does not count as decoding."""
        if any(np.any(reader.index["metadata"] & _PACKED_FLAG) for reader in self.readers):
            load_unpacking_kernels()
        if any(np.any(reader.index["metadata"] & _UNARY_FLAG) for reader in self.readers):
            decode_unary(np.empty(0, np.uint8), np.empty(0, np.uint32))

    def allocate_scratch(self) -> tuple[Array, Array]:
        """Return the `scratch` argument of `load`: buffers for a compressed segment and its byte planes."""
        return allocate_aligned_buffer(self.scratch_bytes), allocate_aligned_buffer(self.scratch_bytes)

    def load(
        self,
        page: int,
        segments: Sequence[int] | None,
        out: Array,
        scratch: tuple[Array, Array],
        limiter: RateLimiter,
    ) -> tuple[int, float, float]:
        """Load `segments` of `page` into `out`, or all segments if that is None.

        Returns the bytes read, the seconds reading and the seconds decoding. The caller must call `verify`,
        since the checksums of raw segments are not checked here.
        """
        reader = self.readers[self.shard_by_page[page]]
        spans = self.spans[page]
        record_buffer, plane_buffer = scratch
        n_bytes = 0
        decode_seconds = 0.0
        start_time = time.perf_counter()
        with _CorruptionTranslator():
            for segment in range(len(spans)) if segments is None else segments:
                record_index = self._first_records[page] + segment
                start, size = spans[segment].tolist()
                _, _, stored_size, _, metadata, _ = reader.index[record_index].item()
                is_compressed = metadata >> _WIDTH_SHIFT > 0
                record_out = record_buffer if is_compressed else out[start:]
                record = _read_record(reader, record_index, stored_size, record_out, limiter)
                n_bytes += len(record)
                if is_compressed:
                    reader.verify(record_index, record)
                    decode_start_time = time.perf_counter()
                    _decode_segment(record, metadata, out[start : start + size], plane_buffer)
                    decode_seconds += time.perf_counter() - decode_start_time
        return n_bytes, time.perf_counter() - start_time - decode_seconds, decode_seconds

    def read_compressed(self, page: int, out: Array, limiter: RateLimiter) -> int:
        """Read and verify the records of `page` without decoding them. Return the bytes read."""
        reader = self.readers[self.shard_by_page[page]]
        with _CorruptionTranslator():
            for index, size in enumerate(self._get_records(page)["size"].tolist(), self._first_records[page]):
                reader.verify(index, _read_record(reader, index, size, out, limiter))
                out = out[align_size(size) :]
        return self.count_stored_bytes(page)

    def decode(
        self, page: int, segments: Sequence[int] | None, compressed: Array, out: Array, plane_buffer: Array
    ) -> None:
        """Like `load`, but from the buffer `compressed` that `read_compressed` has filled."""
        records = self._get_records(page).tolist()
        offsets = list(accumulate((align_size(record[2]) for record in records), initial=0))
        with _CorruptionTranslator():
            for segment in range(len(records)) if segments is None else segments:
                start, size = self.spans[page][segment].tolist()
                _, _, stored_size, _, metadata, _ = records[segment]
                record = compressed[offsets[segment] :][:stored_size]
                _decode_segment(record, metadata, out[start : start + size], plane_buffer)

    def verify(self, page: int, segments: Sequence[int] | None, buffer: Array) -> None:
        """Check the raw segments that `load` has read into `buffer`, and raise `CorruptPageError` if one
        fails.
        """
        reader = self.readers[self.shard_by_page[page]]
        first_record = self._first_records[page]
        spans = self.spans[page].tolist()
        metadata = self._get_records(page)["metadata"].tolist()
        with _CorruptionTranslator():
            for segment in range(len(spans)) if segments is None else segments:
                if not metadata[segment] >> _WIDTH_SHIFT:
                    start, size = spans[segment]
                    reader.verify(first_record + segment, buffer[start : start + size])
