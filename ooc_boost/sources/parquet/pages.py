"""The page headers of a column chunk, which state sizes that the file's footer does not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ooc_boost.kernels.intrinsics import load32
from ooc_boost.kernels.jit import Array, kernel
from ooc_boost.sources import arrow

# Type ids of Thrift's compact protocol. Page headers contain no collections.
_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12
# Field ids of PageHeader.
_UNCOMPRESSED_SIZE, _COMPRESSED_SIZE, _DATA_HEADER, _DICTIONARY_HEADER, _DATA_HEADER_V2 = 2, 3, 5, 7, 8
_VALUE_COUNT = 1  # in each of the three nested headers
_READ_BYTES = 256
_CODECS = {"SNAPPY": "snappy", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4_raw"}

type PositionalRead = Callable[[int, int], bytes]  # of a size at an offset, like `os.pread`


@dataclass(frozen=True)
class PageHeader:
    is_dictionary: bool
    value_count: int
    size: int
    compressed_size: int
    data_offset: int  # in the file


class _ThriftReader:
    def __init__(self, pread: PositionalRead, offset: int) -> None:
        self._pread = pread
        self._buffer = b""
        self._buffer_offset = self.offset = offset

    def read_struct(self, depth: int = 0) -> dict[int, Any]:
        """Return the integers and nested structs by field id."""
        fields: dict[int, Any] = {}
        field_id = 0
        while byte := self._read_byte():
            field_id = field_id + (byte >> 4) if byte >> 4 else self._read_varint() >> 1
            type_id = byte & 0x0F
            if type_id in (_I16, _I32, _I64):
                fields[field_id] = self._read_varint() >> 1  # Zigzag-encoded; no size is negative.
            elif type_id == _STRUCT and depth < 4:
                fields[field_id] = self.read_struct(depth + 1)
            elif type_id == _BINARY:
                size = self._read_varint()
                self.offset += size
            elif type_id not in (_TRUE, _FALSE):
                raise pa.ArrowInvalid("a page header is invalid")
        return fields

    def _read_byte(self) -> int:
        if self.offset - self._buffer_offset >= len(self._buffer):
            self._buffer = self._pread(_READ_BYTES, self.offset)
            self._buffer_offset = self.offset
            if not self._buffer:
                raise pa.ArrowInvalid("a page header is truncated")
        self.offset += 1
        return self._buffer[self.offset - self._buffer_offset - 1]

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._read_byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value % 2**62  # within the range of a file offset


def get_chunk_range(chunk: Any) -> range:
    """Return the file offsets of the column chunk with the metadata `chunk`."""
    offset = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < offset:
        offset = chunk.dictionary_page_offset
    return range(offset, offset + chunk.total_compressed_size)


def read_page_headers(pread: PositionalRead, chunk: Any) -> Iterator[PageHeader]:
    """Yield the headers of the column chunk with the metadata `chunk`, the dictionary page first."""
    byte_range = get_chunk_range(chunk)
    offset, end = byte_range.start, byte_range.stop
    remaining_values = chunk.num_values
    while offset < end and remaining_values > 0:
        reader = _ThriftReader(pread, offset)
        fields = reader.read_struct()
        nested = fields.get(_DATA_HEADER) or fields.get(_DATA_HEADER_V2) or fields.get(_DICTIONARY_HEADER)
        count = nested.get(_VALUE_COUNT) if isinstance(nested, dict) else 0
        sizes = count, fields.get(_UNCOMPRESSED_SIZE), fields.get(_COMPRESSED_SIZE)
        value_count, size, compressed_size = (value if isinstance(value, int) else -1 for value in sizes)
        if min(value_count, size, compressed_size) < 0:
            raise pa.ArrowInvalid("a page header lacks its sizes")
        header = PageHeader(_DICTIONARY_HEADER in fields, value_count, size, compressed_size, reader.offset)
        yield header
        offset = reader.offset + compressed_size
        remaining_values -= 0 if header.is_dictionary else value_count


def find_longest_entry(pread: PositionalRead, chunk: Any, page: PageHeader) -> int | None:
    """Return the size of the longest string in a dictionary page, or None if Arrow has no codec for it."""
    data = pread(page.compressed_size, page.data_offset)
    if chunk.compression != "UNCOMPRESSED":
        try:
            data = pa.Codec(_CODECS[chunk.compression]).decompress(data, page.size, memory_pool=arrow.POOL)
        except KeyError, OSError, pa.ArrowException:  # Hadoop's framing of LZ4
            return None
    entries = np.frombuffer(data, np.uint8)
    entries.flags.writeable = False  # one compiled signature
    return min(page.size, _find_max_length(entries))


@kernel
def _find_max_length(entries: Array) -> int:
    """`entries` are PLAIN byte arrays: each is a 32-bit length followed by that many bytes."""
    offset = max_length = 0
    while offset + 4 <= len(entries):
        length = int(load32(entries, np.uint64(offset)))
        max_length = max(max_length, length)
        offset += 4 + length
    return max_length
