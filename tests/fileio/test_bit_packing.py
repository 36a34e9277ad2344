"""Bit packing, against a plain decoder that follows the description of the format."""

import os
import struct
import subprocess
import sys

import numpy as np
import pytest

from ooc_boost.errors import CorruptionError
from ooc_boost.fileio.bit_packing import BitPacker, get_unpacking_scratch_size, unpack_items

GUARD_BYTES = 64


def draw_zipf_codes(rng, n_rows, n_codes):
    return rng.permutation(n_codes)[((n_codes + 1.0) ** rng.random(n_rows)).astype(int) - 1]


def make_planes(n_rows, n_pairs, width, seed=0):
    """Return columns of all bit widths: constant, uniform, skewed, sorted or nearly constant."""
    rng = np.random.default_rng([seed, n_rows, width])
    planes = []
    for column in range(width - n_pairs):
        max_bits = 16 if column < n_pairs else 8
        n_codes = 1 << rng.integers(max_bits + 1)
        codes = [
            draw_zipf_codes(rng, n_rows, n_codes),
            rng.integers(n_codes, size=n_rows),
            np.where(rng.random(n_rows) < 0.02, rng.integers(n_codes, size=n_rows), (1 << max_bits) - 1),
            np.sort(draw_zipf_codes(rng, n_rows, n_codes)),
            rng.choice(rng.integers(1 << max_bits, size=rng.integers(1, 18)), n_rows),
        ][(column + seed) % 5]
        planes += [codes & 255, codes >> 8][: max_bits // 8]
    return np.array(planes, np.uint8)


def pack_planes(planes, n_pairs):
    packer = BitPacker(planes, n_pairs)
    record = packer.build_record()
    assert len(record) == packer.size
    return record


def unpack_planes(record, width, n_rows):
    """Also check that the bytes around the output and the scratch buffer stay unchanged."""
    sizes = width * n_rows, get_unpacking_scratch_size(width)
    items, scratch = (np.full(size + 2 * GUARD_BYTES, 0xA5, np.uint8) for size in sizes)
    try:
        unpack_items(record, width, items[GUARD_BYTES:-GUARD_BYTES], scratch[GUARD_BYTES:-GUARD_BYTES])
    finally:
        for buffer in (items, scratch):
            assert set(buffer[:GUARD_BYTES]) | set(buffer[-GUARD_BYTES:]) == {0xA5}
    return items[GUARD_BYTES:-GUARD_BYTES].reshape(n_rows, width).T


def decode_reference_stream(record, offset, n_bits, dictionary, n_values):
    n_blocks = -(-n_values // 256)
    lanes = record[offset:][: n_blocks * n_bits * 32].reshape(n_blocks, n_bits, 32).transpose(0, 2, 1)
    bits = np.unpackbits(lanes, axis=2, bitorder="little").reshape(n_blocks, 32, 8, n_bits)
    values = (bits @ (1 << np.arange(n_bits))).transpose(0, 2, 1).ravel()[:n_values]
    return np.frombuffer(dictionary, np.uint8)[values] if n_bits <= 4 else values


def decode_reference(record, width, n_rows):
    planes = np.empty((width, n_rows), np.uint8)
    for plane, entry in zip(planes, struct.iter_unpack("<III16sII16s", record[: 52 * width]), strict=True):
        flags = np.zeros(n_rows, bool)
        if entry[0]:
            flags = np.unpackbits(record[entry[0] :], count=n_rows, bitorder="little").astype(bool)
        for mask, stream in ((~flags, entry[1:4]), (flags, entry[4:])):
            plane[mask] = decode_reference_stream(record, *stream, int(mask.sum()))
    return planes


@pytest.mark.parametrize("n_rows", [1, 31, 256, 1000, 4096, 4097, 13_001, 65_536])
def test_planes_are_decoded_unchanged(n_rows):
    shapes = [(0, 1), (1, 2), (0, 3), (1, 4), (2, 9), (0, 15), (8, 16), (3, 17), (13, 26), (5, 32)]
    for seed, (n_pairs, width) in enumerate(shapes):
        planes = make_planes(n_rows, n_pairs, width, seed)
        record = pack_planes(planes, n_pairs)
        assert np.array_equal(decode_reference(record, width, n_rows), planes)
        assert np.array_equal(unpack_planes(record, width, n_rows), planes)


@pytest.mark.parametrize("n_codes", [40, 256, 1024])
def test_skewed_codes_take_little_more_than_their_entropy(n_codes):
    codes = draw_zipf_codes(np.random.default_rng(0), 65_536, n_codes)
    probabilities = np.unique_counts(codes).counts / len(codes)
    entropy = -np.sum(probabilities * np.log2(probabilities))
    planes = np.array([codes & 255, codes >> 8], np.uint8)
    assert 8 * BitPacker(planes, 1).size / len(codes) < 1.2 * entropy


def test_a_malformed_record_is_an_error_or_stays_within_the_buffers():
    planes = make_planes(9000, 2, 9)
    record = pack_planes(planes, 2)
    for size in (0, 100, len(record) // 2):
        with pytest.raises(CorruptionError, match="malformed"):
            unpack_planes(record[:size], 9, 9000)
    rng = np.random.default_rng(0)
    n_errors = 0
    for _ in range(300):
        corrupt = record.copy()
        corrupt[rng.integers(9 * 52)] = rng.integers(256)
        try:
            unpack_planes(corrupt, 9, 9000)
        except CorruptionError:
            n_errors += 1
    assert n_errors > 30


def test_a_cpu_without_a_byte_shuffle_instruction_decodes_the_same(request):
    script = "import tests.fileio.test_bit_packing as test; test.test_planes_are_decoded_unchanged(4097)"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=request.config.rootpath, check=True)
