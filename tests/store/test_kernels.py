import numpy as np
import pytest

from ooc_boost.data.batch import Dense, Strings
from ooc_boost.fileio.byte_shuffle import join_planes
from ooc_boost.store.columns import find_indices
from ooc_boost.store.names import unify_dictionaries


@pytest.mark.parametrize("n_items", [0, 1, 8, 23, 24, 25, 40, 519, 520, 1100])
def test_joining_planes_transposes_them_and_stays_within_the_items(n_items):
    for width in range(1, 33):
        planes = np.random.default_rng(width).integers(0, 256, (width, n_items), np.uint8)
        padded = np.full(planes.size + 64, 7, np.uint8)
        join_planes(planes, padded[32:-32])
        assert padded.tolist() == [7] * 32 + planes.T.ravel().tolist() + [7] * 32


@pytest.mark.parametrize("n_known", [0, 1, 2, 50, 1000])
@pytest.mark.parametrize("ascending", [False, True])
def test_ids_are_found_as_a_dictionary_finds_them(n_known, ascending):
    rng = np.random.default_rng(n_known)
    lowest = np.uint64(2**64 - 2000)
    known = np.sort(rng.choice(2000, n_known, replace=False)).astype(np.uint64) + lowest
    ids = rng.integers(0, 2000, 500, np.uint64) + lowest
    if ascending:
        ids.sort()
    indices = {feature_id: index for index, feature_id in enumerate(known.tolist())}
    assert find_indices(known, ids).tolist() == [indices.get(feature_id, -1) for feature_id in ids.tolist()]


@pytest.mark.parametrize("n_rows", [0, 1, 30, 2000, 65_536])
@pytest.mark.parametrize("prefix", [b"", b"https://example.org/"])
def test_unified_names_are_sorted_and_rows_keep_their_names(n_rows, prefix):
    rng = np.random.default_rng(n_rows)

    def generate_names():
        # Zero bytes and uneven sizes give names that tie on their keys.
        texts = rng.choice(np.array([0, 1, 97, 255], np.uint8), (n_rows // 2 + 1, 13))
        return list(dict.fromkeys(prefix + text[: rng.integers(14)].tobytes() for text in texts))

    parts = [generate_names(), [], generate_names()]
    codes = [
        np.where(rng.random(size) < 0.9 * bool(names), rng.integers(0, len(names) or 1, size), np.nan)
        for names, size in zip(parts, (n_rows // 2, n_rows // 8, 3 * n_rows // 8), strict=True)
    ]

    def decode_names(dictionaries):
        pairs = zip(dictionaries, codes, strict=True)
        return [
            names[int(code)] if code == code else None for names, column in pairs for code in column.tolist()
        ]

    before = decode_names(parts)
    unified = unify_dictionaries(
        [Strings.from_iterable(names) if names else None for names in parts], codes
    ).tolist()
    assert unified == sorted(set(before) - {None})
    assert decode_names([unified] * 3) == before


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (50, 7)])
@pytest.mark.parametrize("missing", [0, 0.4])
def test_dense_rows_count_their_entries_as_sparse_ones_do(shape, missing):
    values = np.where(np.random.default_rng(0).random(shape) < missing, np.nan, 1).astype(np.float32)
    dense = Dense(np.arange(shape[1], dtype=np.uint64), values)
    assert dense.get_entry_starts().tolist() == dense.to_sparse().get_entry_starts().tolist()


def test_ids_are_found_in_any_order():
    rng = np.random.default_rng(0)
    sorted_ids = np.unique(rng.integers(5, 2**64, 300, np.uint64))
    ids = np.concatenate([sorted_ids[::7], sorted_ids + np.uint64(1), np.array([0, 2**64 - 1], np.uint64)])
    index_by_id = {id_: index for index, id_ in enumerate(sorted_ids.tolist())}
    for keys in np.sort(ids), rng.permutation(ids), sorted_ids:
        assert find_indices(sorted_ids, keys).tolist() == [index_by_id.get(key, -1) for key in keys.tolist()]
