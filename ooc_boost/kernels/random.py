"""Random draws as a hash of (seed, purpose, round, row or column), independent of the execution order."""

import numpy as np
import xxhash

from ooc_boost.kernels.jit import Array, inline, kernel, uint32, uint64


def derive_key(seed: int, purpose: str, *counters: int) -> np.uint64:
    """Return the key of one random stream. `purpose` is hashed, so changing its text changes the trees."""
    return np.uint64(xxhash.xxh3_64_intdigest(repr((seed, purpose, *map(int, counters))).encode()))


@inline
def _mix_bits(word: int) -> int:
    word = uint32(uint32(word ^ word >> uint32(16)) * uint32(0x85EBCA6B))
    word = uint32(uint32(word ^ word >> uint32(13)) * uint32(0xC2B2AE35))
    return uint32(word ^ word >> uint32(16))


@inline
def draw(key: np.uint64, index: int) -> int:
    """Return 32 random bits. Arithmetic stays in 32 bits, where it vectorises."""
    low = _mix_bits(uint32(uint32(index) + uint32(key)))
    return _mix_bits(uint32(low ^ uint32(key >> uint64(32)) ^ uint32(uint64(index) >> uint64(32))))


@kernel
def _fill_sort_keys(key: np.uint64, indices: Array, out: Array) -> None:
    for offset, index in enumerate(indices):
        out[offset] = uint64(draw(key, index)) << uint64(32) | uint64(uint32(index))


def draw_sort_keys(key: np.uint64, indices: Array) -> Array:
    """Return a distinct random uint64 for each int64 index."""
    out = np.empty(len(indices), np.uint64)
    _fill_sort_keys(key, indices, out)
    return out


def draw_uniforms(key: np.uint64, indices: Array) -> Array:
    """Return a random float in [0, 1) for each int64 index."""
    return (draw_sort_keys(key, indices) >> np.uint64(32)) * 2.0**-32
