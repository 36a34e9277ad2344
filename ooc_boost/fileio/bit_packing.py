"""Bit packing: an encoding of byte planes that is about as small as entropy coding, and decodes with SIMD.

A column is one plane, or the two planes of a 16-bit code. Its 1 to 16 most frequent values are stored as
indices into a dictionary, and the others as literals. A flag for each row selects between the two streams,
unless one of them holds all rows.

A record has a `_PLANE` entry for each plane, and then the flags and streams. A stream is a sequence of
the blocks of `pack_block`. The planes of a column share its flags and indices.
"""

import struct
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ooc_boost.errors import CorruptionError
from ooc_boost.fileio.byte_shuffle import interleave_planes
from ooc_boost.fileio.byte_vectors import (
    BLOCK_VALUES,
    MAX_INDEX_BITS,
    TABLE_BYTES,
    VECTOR_BYTES,
    build_merge_controls,
    merge_vectors,
    pack_block,
    unpack_block,
)
from ooc_boost.kernels.intrinsics import (
    bit_length,
    count_set_bits,
    load32,
    load64,
    prefetch_to_l2,
    with_columns,
)
from ooc_boost.kernels.jit import Array, inline, int64, kernel, subroutine, uint64

_STREAM = struct.Struct(f"<II{TABLE_BYTES}s")  # offset, bits for each value, dictionary
_STREAM_BYTES = _STREAM.size
# The offset of the flags, the stream of the rows with a clear flag, and that of the rows with a set flag.
# Without flags, their offset is 0, and the first stream holds all rows.
_PLANE = struct.Struct(f"<I{_STREAM_BYTES}s{_STREAM_BYTES}s")
_PLANE_BYTES = _PLANE.size
_IDENTITY_DICTIONARY = bytes(range(TABLE_BYTES))
_FLAG_COST = 1.25  # in bits: a flag, and what it must save to justify the time of merging two streams
_TILE_ROWS = 4096  # The planes of a tile stay in the L2 cache until they are interleaved.
# A tile's part of a stream spans one more block. The stride also avoids cache set conflicts between planes.
_TILE_STRIDE = _TILE_ROWS + BLOCK_VALUES + 64
_WORK_ROWS = 5  # of scratch, before the tile: each column's literal count, and four unpacked streams
_MERGE_CONTROLS = build_merge_controls()


class _Column(NamedTuple):
    """The encoding of one column."""

    planes: Array  # uint8[1 or 2, rows]
    dictionary: Array  # int64[TABLE_BYTES]: the values by descending frequency
    index_bits: int
    n_literals: int  # the rows that are not stored as indices
    literal_bits: list[int]  # for each plane

    def count_stream_bytes(self) -> int:
        """Return the size of the column's flags and streams."""
        n_rows = self.planes.shape[1]
        flag_bytes = _get_stream_size(n_rows, 1) if 0 < self.n_literals < n_rows else 0
        index_bytes = _get_stream_size(n_rows - self.n_literals, self.index_bits)
        return flag_bytes + index_bytes + _get_stream_size(self.n_literals, sum(self.literal_bits))


def _get_stream_size(n_values: int, n_bits: int) -> int:
    return -(-n_values // BLOCK_VALUES) * n_bits * VECTOR_BYTES


@inline
def _get_value(planes: Array, row: int) -> int:
    return uint64(planes[0, row] | planes[1, row] << 8 if len(planes) == 2 else planes[0, row])


@kernel
def _choose_encoding(planes: Array, counts: Array, dictionary: Array) -> tuple[int, int, int]:
    """Fill `dictionary`, and return the index bits, the literal count and the bitwise OR of the literals.

    `counts` has a uint32 for each possible value. It must be zero, and is left so.
    """
    n_rows = planes.shape[1]
    for row in range(uint64(n_rows)):
        counts[_get_value(planes, row)] += 1
    high_bits = 0
    for row in range(uint64(n_rows if len(planes) == 2 else 0)):
        high_bits |= planes[1, row]
    n_values = (high_bits + 1) << 8
    n_ranked = 0
    for value in range(n_values):
        if n_ranked < TABLE_BYTES or counts[value] > counts[dictionary[n_ranked - 1]]:
            n_ranked = min(n_ranked + 1, TABLE_BYTES)
            rank = n_ranked - 1
            while rank and counts[dictionary[rank - 1]] < counts[value]:
                dictionary[rank] = dictionary[rank - 1]
                rank -= 1
            dictionary[rank] = value
    best = 0, n_rows, 0
    min_cost = np.inf
    n_literals = n_rows
    for index_bits in range(-1, MAX_INDEX_BITS + 1):  # -1 is for literals only.
        for rank in range((1 << index_bits + 1) >> 1):
            n_literals -= counts[dictionary[rank]]
            counts[dictionary[rank]] = 0
        literal_mask = 0
        for value in range(n_values):
            literal_mask |= value if counts[value] else 0
        cost = n_literals * (bit_length(literal_mask & 255) + bit_length(literal_mask >> 8))
        cost += (n_rows - n_literals) * index_bits + (0 < n_literals < n_rows) * n_rows * _FLAG_COST
        if cost < min_cost:
            min_cost = cost
            best = max(index_bits, 0), n_literals, literal_mask
    for value in range(n_values):
        counts[value] = 0
    return best


@kernel
def _rank_rows(planes: Array, ranks_by_value: Array, ranks: Array) -> None:
    for row in range(uint64(planes.shape[1])):
        ranks[row] = ranks_by_value[_get_value(planes, row)]


@kernel
def _select_bytes(values: Array, is_selected: Array, out: Array) -> None:
    """Copy the selected `values` to the start of `out`. The loop is branchless, and writes one more value."""
    n_selected = uint64(0)
    n_word_rows = uint64(len(values) & -8)
    # A load can wait for the addresses of all earlier stores, so eight rows are loaded at once.
    for row in range(uint64(0), n_word_rows, uint64(8)):
        value_word, flag_word = load64(values, row), load64(is_selected, row)
        for byte in range(8):
            out[n_selected] = value_word >> 8 * byte
            n_selected += uint64(flag_word >> 8 * byte & 1)
    for row in range(n_word_rows, uint64(len(values))):
        out[n_selected] = values[row]
        n_selected += uint64(is_selected[row])


@kernel
def _pack_blocks(values: Array, n_bits: int, out: Array) -> None:
    for block in range(len(values) // BLOCK_VALUES):
        pack_block(values, block * BLOCK_VALUES, n_bits, out, block * n_bits * VECTOR_BYTES)


def _pack_stream(values: Array, is_selected: Array | None, n_selected: int, n_bits: int) -> Array:
    """Return the stream of the `n_selected` selected `values`, or of all if `is_selected` is None."""
    out = np.empty(_get_stream_size(n_selected, n_bits), np.uint8)
    if out.size:
        selected = np.empty(_get_stream_size(n_selected, 8) + 1, np.uint8)
        if is_selected is None:
            selected[:n_selected] = values
        else:
            _select_bytes(values, is_selected, selected)
        selected[n_selected:] = 0
        _pack_blocks(selected, n_bits, out)
    return out


class BitPacker:
    """The packing of `planes`, uint8[width, rows], whose first `n_pairs` pairs each hold a 16-bit code.

    `size` is known before the record is built.
    """

    def __init__(self, planes: Array, n_pairs: int) -> None:
        counts = np.zeros(1 << 16 if n_pairs else 1 << 8, np.uint32)
        bounds = [*range(0, 2 * n_pairs, 2), *range(2 * n_pairs, len(planes) + 1)]
        self._columns = []
        for start, stop in pairwise(bounds):
            column_planes = planes[start:stop]
            dictionary = np.zeros(TABLE_BYTES, np.int64)
            index_bits, n_literals, literal_mask = _choose_encoding(column_planes, counts, dictionary)
            bits = [(literal_mask >> 8 * byte & 255).bit_length() for byte in range(len(column_planes))]
            self._columns.append(_Column(column_planes, dictionary, index_bits, n_literals, bits))
        self._table_bytes = len(planes) * _PLANE_BYTES
        self.size = self._table_bytes + sum(map(_Column.count_stream_bytes, self._columns))

    def build_record(self) -> Array:
        """Return the record as uint8[size]."""
        entries = []
        buffers: list[Array] = []
        size = self._table_bytes

        def append_buffer(buffer: Array) -> int:
            nonlocal size
            buffers.append(buffer)
            size += len(buffer)
            return size - len(buffer)

        for planes, dictionary, index_bits, n_literals, literal_bits in self._columns:
            n_rows = planes.shape[1]
            n_indices = n_rows - n_literals
            flag_offset = index_offset = 0
            is_literal = is_index = None
            if n_indices and (n_literals or index_bits):  # A constant column has no streams.
                ranks_by_value = np.full(1 << 8 * len(planes), TABLE_BYTES, np.uint8)  # for the literals
                ranks_by_value[dictionary[: 1 << index_bits]] = np.arange(1 << index_bits)
                ranks = np.zeros(8 * _get_stream_size(n_rows, 1), np.uint8)
                _rank_rows(planes, ranks_by_value, ranks)
                if n_literals:
                    is_literal = ranks == TABLE_BYTES
                    is_index = ~is_literal
                    flag_offset = append_buffer(np.packbits(is_literal, bitorder="little"))
                index_offset = append_buffer(_pack_stream(ranks[:n_rows], is_index, n_indices, index_bits))
            for byte, n_bits in enumerate(literal_bits):
                literal_offset = append_buffer(_pack_stream(planes[byte], is_literal, n_literals, n_bits))
                second = _STREAM.pack(literal_offset, n_bits, _IDENTITY_DICTIONARY)
                first = _STREAM.pack(
                    index_offset, index_bits, (dictionary >> 8 * byte).astype("u1").tobytes()
                )
                entries.append(_PLANE.pack(flag_offset, first if n_indices else second, second))
        return np.concatenate([np.frombuffer(b"".join(entries), np.uint8), *buffers])


@subroutine
def _unpack_stream(record: Array, entry: int, values: tuple[int, int], out: Array) -> bool:
    """Fill `out` with the blocks that hold the range `values` of the stream whose `_STREAM` is at `entry`.

    Returns False if they are outside `record`.
    """
    start, stop = values
    offset = int64(load32(record, entry))
    n_bits = int64(load32(record, entry + 4))
    block_bytes = n_bits * VECTOR_BYTES
    first_block = start // BLOCK_VALUES
    stop_block = (stop + BLOCK_VALUES - 1) // BLOCK_VALUES
    if n_bits > 8 or offset + stop_block * block_bytes > len(record):
        return False
    packed = record[offset + first_block * block_bytes :]
    dictionary = record[entry + 8 :]
    for block in range(stop_block - first_block):
        unpack_block(packed, block * block_bytes, n_bits, dictionary, out, block * BLOCK_VALUES)
    return True


@inline
def _merge_streams(
    flags: Array,
    streams: Array,
    starts: tuple[int, int],
    out: Array,
    n_rows: int,
    next_bytes: Array,
    is_pair: bool,
) -> None:
    """Merge the unpacked streams of one column. `is_pair` is a constant, to specialize the loop.

    Merging leaves the memory bus idle, so the loop also prefetches as many `next_bytes` as it writes.
    """
    for vector in range((n_rows + VECTOR_BYTES - 1) // VECTOR_BYTES):
        prefetch_to_l2(next_bytes, vector * VECTOR_BYTES << is_pair)
        starts = merge_vectors(
            _MERGE_CONTROLS,
            flags,
            with_columns(streams, _TILE_STRIDE),
            starts,
            with_columns(out, _TILE_STRIDE),
            vector * VECTOR_BYTES,
            is_pair,
        )


@subroutine
def _unpack_column(
    record: Array,
    entry: int,
    rows: tuple[int, int],
    literal_start: int,
    streams: Array,
    out: Array,
    next_bytes: Array,
) -> int:
    """Fill the planes `out` with the range `rows` of the flagged column whose first `_PLANE` is at `entry`.

    `literal_start` counts the literals before these rows. Returns the count after them, or -1 if `record` is
    malformed. `next_bytes` are prefetched.
    """
    start, stop = rows
    n_words = (stop - start + 63) // 64
    flags = record[load32(record, entry) + start // 8 :]
    if len(flags) < 8 * n_words:
        return -1
    literal_stop = literal_start
    for word in range(n_words):
        literal_stop += count_set_bits(load64(flags, 8 * word))
    if literal_stop - literal_start > stop - start:
        return -1
    ranges = (start - literal_start, stop - literal_stop), (literal_start, literal_stop)
    for stream in range(2 * len(out)):
        stream_entry = entry + (stream >> 1) * _PLANE_BYTES + 4 + (stream & 1) * _STREAM_BYTES
        if not _unpack_stream(record, stream_entry, ranges[stream & 1], streams[stream]):
            return -1
    starts = ranges[0][0] % BLOCK_VALUES, literal_start % BLOCK_VALUES
    if len(out) == 2:
        _merge_streams(flags, streams, starts, out, stop - start, next_bytes, True)
    else:
        _merge_streams(flags, streams, starts, out, stop - start, next_bytes, False)
    return literal_stop


@kernel
def _unpack_tiles(record: Array, scratch: Array, items: Array) -> bool:
    """Decode `record` into `items`, and return whether it is well-formed."""
    streams, tile = scratch[1:_WORK_ROWS], scratch[_WORK_ROWS:]
    width = len(tile)
    n_rows = len(items) // width
    literal_counts = scratch[0].view(np.int64)
    for start in range(0, n_rows, _TILE_ROWS):
        rows = start, min(start + _TILE_ROWS, n_rows)
        plane = 0
        while plane < width:
            entry = plane * _PLANE_BYTES
            flag_offset = load32(record, entry)
            n_planes = 1
            if flag_offset:
                n_planes += plane + 1 < width and load32(record, entry + _PLANE_BYTES) == flag_offset
                literal_start = literal_counts[plane] if start else 0
                out = tile[plane : plane + n_planes]
                next_bytes = items[start * width + plane * _TILE_ROWS :]  # a part of the tile's output
                literal_counts[plane] = _unpack_column(
                    record, entry, rows, literal_start, streams, out, next_bytes
                )
                if literal_counts[plane] < 0:
                    return False
            elif not _unpack_stream(record, entry + 4, rows, tile[plane]):
                return False
            plane += n_planes
        interleave_planes(tile, rows[1] - start, items[start * width :])
    return True


def get_unpacking_scratch_size(width: int) -> int:
    """Return the bytes of scratch that `unpack_items` needs for `width` planes."""
    return (width + _WORK_ROWS) * _TILE_STRIDE


def load_unpacking_kernels() -> None:
    """Compile or load the kernels of `unpack_items`, by decoding zero rows."""
    scratch = np.empty(get_unpacking_scratch_size(1), np.uint8)
    unpack_items(np.zeros(_PLANE_BYTES, np.uint8), 1, np.empty(0, np.uint8), scratch)


def unpack_items(record: Array, width: int, items: Array, scratch: Array) -> None:
    """Fill `items`, uint8[rows * width], with the interleaved planes of a `BitPacker` record."""
    scratch_rows = scratch[: get_unpacking_scratch_size(width)].reshape(width + _WORK_ROWS, _TILE_STRIDE)
    if len(record) < width * _PLANE_BYTES or not _unpack_tiles(record, scratch_rows, items):
        raise CorruptionError("a bit-packed record is malformed")
