import numpy as np
import pytest

from ooc_boost.errors import CorruptionError
from ooc_boost.fileio.unary_coding import UnaryPacker, decode_unary


def make_items(count, max_code):
    items = np.random.default_rng(count).integers(0, max_code + 1 << 16, count, np.uint32)
    return np.sort(np.append(items, np.uint32(max_code << 16 | 0xFFFF)))


@pytest.mark.parametrize(("count", "max_code"), [(0, 0), (63, 0), (64, 1), (5, 65_535), (20_000, 900)])
def test_items_are_restored(count, max_code):
    items = make_items(count, max_code)
    packer = UnaryPacker(items)
    record = packer.build_record()
    decode_unary(record, decoded := np.empty_like(items))
    assert np.array_equal(decoded, items)
    assert len(record) == packer.size <= 2 * len(items) + (len(items) + max_code) / 8 + 8


@pytest.mark.parametrize("byte", [0, 255])
def test_a_record_with_another_item_count_is_rejected(byte):
    items = make_items(100, 900)
    record = UnaryPacker(items).build_record()
    record[2 * len(items) :] = byte
    with pytest.raises(CorruptionError, match="malformed"):
        decode_unary(record, np.empty_like(items))
