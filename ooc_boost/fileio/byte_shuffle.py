"""Byte shuffling: plane 0 holds byte 0 of every item, plane 1 byte 1, and so on.

Bytes of equal significance are similar, so planes compress better than interleaved items.
"""

from collections.abc import Sequence

import numpy as np

from ooc_boost.errors import CorruptionError
from ooc_boost.fileio.byte_vectors import TRANSPOSED_PLANES, VECTOR_BYTES, transpose_planes
from ooc_boost.fileio.record import Bytes, pack_record, unpack_concatenated
from ooc_boost.kernels.intrinsics import store32
from ooc_boost.kernels.jit import Array, inline, int64, kernel, subroutine, uint32, uint64
from ooc_boost.params.values import Codec

_TILE_ROWS = 512


@inline
def _split_items(items: Array, planes: Array, width: int) -> None:
    for item in range(uint64(planes.shape[1])):
        for byte in range(uint64(width)):
            planes[byte, item] = items[item * uint64(width) + byte]


@kernel
def split_planes(items: Array, planes: Array) -> None:
    """Fill planes[width, n] from the bytes of n items of 1, 2, 4 or 8 bytes."""
    # With a constant width, the loops vectorise.
    if len(planes) == 1:
        _split_items(items, planes, 1)
    elif len(planes) == 2:
        _split_items(items, planes, 2)
    elif len(planes) == 4:
        _split_items(items, planes, 4)
    else:
        _split_items(items, planes, 8)


@inline
def load_word(planes: Array, byte: int, item: int) -> int:
    """Return the uint32 of `item` in the four planes from `byte`."""
    low = planes[byte, item] | planes[byte + uint64(1), item] << 8
    return uint32(low | planes[byte + uint64(2), item] << 16 | planes[byte + uint64(3), item] << 24)


@subroutine
def interleave_planes(planes: Array, count: int, items: Array) -> None:
    """Interleave the first `count` columns of `planes`, uint8[width, n], into the start of `items`.

    Later bytes of `items` may be overwritten.
    """
    width, n_items = uint64(planes.shape[0]), uint64(count)
    # With a constant width, the loops vectorise.
    if width == uint64(2):
        for item in range(n_items):
            items[item * uint64(2)], items[item * uint64(2) + uint64(1)] = planes[0, item], planes[1, item]
        return
    if width == uint64(4):
        for item in range(n_items):
            store32(items, item * uint64(4), load_word(planes, uint64(0), item))
        return
    # The last 16 planes overlap the previous ones. With fewer in all, `transpose_planes` overruns each item.
    last_first = max(len(planes) - TRANSPOSED_PLANES, 0)
    overrun_bytes = max(TRANSPOSED_PLANES - len(planes), 0)
    n_tiled = max(min(count, (len(items) - overrun_bytes) // int64(width)), 0) & -VECTOR_BYTES
    for start in range(0, n_tiled, _TILE_ROWS):
        for first in range(0, len(planes), TRANSPOSED_PLANES):
            for item in range(start, min(start + _TILE_ROWS, n_tiled), VECTOR_BYTES):
                transpose_planes(planes, min(first, last_first), item, items)
    for item in range(uint64(n_tiled), n_items):
        for byte in range(width):
            items[item * width + byte] = planes[byte, item]


@kernel
def join_planes(planes: Array, items: Array) -> None:
    """Interleave `planes`, uint8[width, n], into `items`, uint8[n * width]."""
    interleave_planes(planes, planes.shape[1], items)


def pack_arrays(arrays: Sequence[Array], codec: Codec) -> list[Bytes]:
    """Return the buffers of a record with one part for each byte plane of each 1-D array."""
    parts: list[Array] = []
    for array in arrays:
        planes = np.empty((array.itemsize, len(array)), np.uint8)
        split_planes(np.require(array, None, ["C", "W"]).view(np.uint8), planes)
        parts.extend(planes)
    return pack_record(parts, codec)


def unpack_planes(record: Array, widths: Sequence[int]) -> list[Array]:
    """Return uint8[width, n] for each array of a `pack_arrays` record. `widths` are the item sizes."""
    remaining, part_sizes = unpack_concatenated(record)
    arrays = []
    for width in widths:
        plane_sizes, part_sizes = part_sizes[:width], part_sizes[width:]
        if len(plane_sizes) != width or len(set(plane_sizes)) != 1:
            raise CorruptionError("a record does not hold the expected arrays")
        n_items = plane_sizes[0]
        arrays.append(remaining[: width * n_items].reshape(width, n_items))
        remaining = remaining[width * n_items :]
    return arrays


def unshuffle_array(planes: Array, dtype: str) -> Array:
    """Return the array of `dtype` whose byte planes are `planes`, uint8[itemsize, n]."""
    array = np.empty(planes.shape[1], dtype)
    if len(array):
        join_planes(planes, array.view(np.uint8))
    return array
