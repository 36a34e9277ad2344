"""A record is a list of byte strings ("parts"), each compressed on its own, and a table of their sizes."""

import struct
import threading
from collections.abc import Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from typing import NamedTuple

import cramjam
import lz4.block
import numpy as np
import zstandard

from ooc_boost.errors import CorruptionError
from ooc_boost.kernels.jit import Array
from ooc_boost.params.values import Codec

RAW = Codec("none", 0)
Bytes = bytes | Array

_NONE, _LZ4, _ZSTD = range(3)
_PART = struct.Struct("<BII")  # codec, raw size, stored size
_COUNT = struct.Struct("<I")
_MAX_PART_BYTES = 2**31 - 1
# A page's planes compress by entropy coding and long runs. Short or distant matches are random, and cost
# time.
# Blocks must not use these parameters: checkpoints identify a store's rows by the checksums of its blocks.
_PLANAR_ZSTD_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=8)


class _ZstdContexts(threading.local):
    """zstd's contexts cannot be shared between threads."""

    def __init__(self) -> None:
        self.compressors: dict[tuple[int, bool], zstandard.ZstdCompressor] = {}
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _ZstdContexts()


def _compress(data: Array, codec: Codec) -> bytes:
    if codec.name == "lz4":
        mode = "high_compression" if codec.level else "default"
        return bytes(lz4.block.compress(data, mode=mode, compression=codec.level, store_size=False))
    is_planar = data.ndim == 2
    if (key := (codec.level, is_planar)) not in _contexts.compressors:
        # A frame that records its content size is decoded directly into the output buffer.
        _contexts.compressors[key] = (
            zstandard.ZstdCompressor(compression_params=_PLANAR_ZSTD_PARAMETERS)
            if is_planar and codec.level == 1
            else zstandard.ZstdCompressor(codec.level, write_content_size=is_planar)
        )
    if not is_planar:
        return _contexts.compressors[key].compress(data.data)
    frame = _contexts.compressors[key].compressobj(data.size)
    blocks = [frame.compress(row.data) + frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for row in data]
    return b"".join([*blocks, frame.flush()])


def is_compression_worthwhile(stored_size: int, raw_size: int) -> bool:
    """Return whether compression saves at least one eighth, which justifies the decoding time."""
    return stored_size <= raw_size * 7 // 8


def pack_record(parts: Sequence[Array], codec: Codec) -> list[Bytes]:
    """Return the buffers of a record whose parts are the contiguous uint8 arrays `parts`.

    With zstd, each row of a 2-D part is entropy-coded separately.
    """
    payloads: list[Bytes] = []
    table = []
    for part in parts:
        tag = _NONE
        size = part.size
        if (
            codec.name != "none"
            and size
            and is_compression_worthwhile(len(compressed := _compress(part, codec)), size)
        ):
            tag = _LZ4 if codec.name == "lz4" else _ZSTD
            size = len(compressed)
            payloads.append(compressed)
        elif size:
            payloads.append(part.reshape(-1))
        table.append(_PART.pack(tag, part.size, size))
    return [*payloads, b"".join(table) + _COUNT.pack(len(parts))]


def get_packed_size(buffers: Sequence[Bytes]) -> int:
    return sum(map(len, buffers))


class RecordPart(NamedTuple):
    codec: int
    raw_size: int
    start: int  # byte offset in the record
    stop: int


def _parse_parts(record: Array) -> list[RecordPart]:
    """Parse and validate the table at the end of `record`."""
    count_start = len(record) - _COUNT.size
    table_start = (
        count_start - _PART.size * _COUNT.unpack_from(record.data, count_start)[0] if count_start >= 0 else -1
    )
    if table_start < 0:
        raise CorruptionError("a record's table of parts is malformed")
    parts = []
    start = 0
    for tag, raw_size, stored_size in _PART.iter_unpack(record.data[table_start:count_start]):
        if start + stored_size > table_start or raw_size > _MAX_PART_BYTES:
            raise CorruptionError("a record's table of parts is malformed")
        parts.append(RecordPart(tag, raw_size, start, start + stored_size))
        start += stored_size
    return parts


def _decompress(tag: int, stored: Array, out: Array) -> None:
    try:
        if tag == _ZSTD:
            frames = _contexts.decompressor.stream_reader(stored.data, read_across_frames=True)
            size = frames.readinto(out.data)
        elif tag == _LZ4:
            size = cramjam.lz4.decompress_block_into(stored.data, out.data, output_len=len(out))
        else:
            size = len(stored) if tag == _NONE else -1
            if size == len(out):
                out[:] = stored
    except (zstandard.ZstdError, cramjam.DecompressionError) as error:
        raise CorruptionError(f"a part does not decompress ({error})") from None
    if size != len(out):
        raise CorruptionError("a part decompresses to the wrong size")


def _decompress_all(record: Array, parts: Sequence[RecordPart], out: Array) -> None:
    """Fill `out`. Adjacent parts share a call, except with LZ4, since each call reacquires the GIL."""
    filled = 0
    for tag, group in groupby((part for part in parts if part.raw_size), attrgetter("codec")):
        adjacent = list(group)
        runs = [[part] for part in adjacent] if tag == _LZ4 else [adjacent]
        for run in runs:
            size = sum(part.raw_size for part in run)
            _decompress(tag, record[run[0].start : run[-1].stop], out[filled : filled + size])
            filled += size


def unpack_concatenated(record: Array) -> tuple[Array, list[int]]:
    """Return the decompressed parts in one uint8 array, and the size of each part."""
    parts = _parse_parts(record)
    sizes = [part.raw_size for part in parts]
    out = np.empty(sum(sizes), np.uint8)
    _decompress_all(record, parts, out)
    return out, sizes


def unpack_record(record: Array) -> list[Array]:
    """Return the decompressed parts as uint8 arrays."""
    data, sizes = unpack_concatenated(record)
    return [data[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def unpack_record_into(record: Array, out: Array) -> None:
    """Decompress all parts into `out`, whose length must equal their total size."""
    parts = _parse_parts(record)
    if sum(part.raw_size for part in parts) != len(out):
        raise CorruptionError("a record does not have the size that its index specifies")
    _decompress_all(record, parts, out)
