from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from ooc_boost.data.batch import Sparse, Strings
from ooc_boost.errors import InputError
from ooc_boost.model import Predictor
from ooc_boost.model.inference.tiles import predict_dense
from tests.model.forests import (
    EXTREME,
    LARGE,
    ORDINARY,
    make_random_tree,
    make_random_values,
    make_vocabulary,
    predict_reference_leaves,
    predict_reference_margins,
    to_dense,
    to_sparse,
)


def assert_matches_reference(trees, rows, n_outputs=1):
    predictor = Predictor(trees, {})
    leaves = predict_reference_leaves(trees, rows)
    margins = predict_reference_margins(trees, rows, [0.5] * n_outputs)
    for features in (rows, to_sparse(rows), to_sparse(rows)):
        np.testing.assert_array_equal(predictor.predict_leaves(features), leaves)
        margin = np.full((n_outputs, rows.n_rows), 0.5, np.float32)
        predictor.add_margins(features, margin)
        assert margin.tobytes() == margins.tobytes()


@pytest.mark.parametrize("n_rows", [0, 1, 7, 8, 9, 65, 600])
def test_margins_have_the_bits_of_adding_in_tree_order(rng, n_rows):
    trees = [
        make_random_tree(rng, range(6), tree_index % 9, output=tree_index % 3) for tree_index in range(18)
    ]
    assert_matches_reference(trees, to_dense(make_random_values(rng, n_rows, 6).astype(np.float32)), 3)


@pytest.mark.parametrize(
    ("thresholds", "values", "dtype"),
    [
        (EXTREME, EXTREME, np.float32),
        (EXTREME, np.r_[EXTREME, LARGE], np.float64),
        (np.r_[EXTREME, LARGE], np.r_[EXTREME, LARGE], np.float64),
        (np.r_[EXTREME, LARGE], np.r_[EXTREME, 20180130, 20180132], np.float32),
        (np.r_[ORDINARY + 1e-12, ORDINARY - 1e-12], ORDINARY, np.float32),
    ],
)
def test_values_at_and_around_thresholds(rng, thresholds, values, dtype):
    trees = [make_random_tree(rng, range(3), 4, thresholds) for _ in range(6)] + [
        make_random_tree(rng, [3], 3, EXTREME)
    ]
    assert_matches_reference(trees, to_dense(make_random_values(rng, 400, 4, values).astype(dtype)))


def test_every_memory_order_runs_the_same_compiled_kernel(rng):
    trees = [make_random_tree(rng, range(4), 5) for _ in range(3)]
    values = make_random_values(rng, 300, 8).astype(np.float32)
    read_only = values.copy()
    read_only.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + values.tobytes(), np.float32, offset=1).reshape(values.shape)
    by_column = np.asfortranarray(values)
    for array in (by_column, by_column[5:290], values[::-2, ::2], read_only, unaligned, values.astype(">f8")):
        np.testing.assert_array_equal(
            Predictor(trees, {}).predict_leaves(to_dense(array)),
            predict_reference_leaves(trees, to_dense(array)),
        )
    assert len(predict_dense.signatures) == 1


def test_a_slice_of_a_margin_is_updated_in_place(rng):
    trees = [make_random_tree(rng, range(3), 3, output=output) for output in range(2)]
    rows = to_dense(make_random_values(rng, 20, 3))
    margin = np.zeros((2, 30), np.float32)
    Predictor(trees, {}).add_margins(rows, margin[:, 5:25])
    np.testing.assert_array_equal(
        margin, np.pad(predict_reference_margins(trees, rows, [0, 0]), [(0, 0), (5, 5)])
    )


@pytest.mark.parametrize("ids", [[], [3], [0, 3, 2**40, 2**64 - 1]])
def test_absent_features_are_missing_and_unknown_ones_ignored(rng, ids):
    trees = [make_random_tree(rng, [1, 3, 2**63 + 1, 2**64 - 1], 5) for _ in range(5)]
    assert Predictor(trees, {}).feature_ids.tolist() == [1, 3, 2**63 + 1, 2**64 - 1]
    assert_matches_reference(trees, to_dense(make_random_values(rng, 50, len(ids)), ids))


def test_thousands_of_features_and_long_rows(rng):
    ids = np.unique(rng.integers(2**64, size=40_000, dtype=np.uint64))
    trees = [make_random_tree(rng, ids, 11, split_probability=1) for _ in range(20)]
    assert_matches_reference(trees, to_dense(make_random_values(rng, 11, len(ids)), ids))


def test_deep_and_unbalanced_trees(rng):
    trees = [make_random_tree(rng, range(4), 40, split_probability=0.55) for _ in range(12)]
    assert_matches_reference(trees, to_dense(make_random_values(rng, 100, 4)))


@pytest.mark.parametrize("n_categories", [3, 70, 1025, 1026, 5000])
def test_listed_codes_go_right_and_unknown_ones_left(rng, n_categories):
    trees = [make_random_tree(rng, range(3), 5, n_categories={1: n_categories, 2: 4}) for _ in range(5)]
    values = make_random_values(rng, 500, 3)
    edges = [-1, -7, 0, 1022, 1023, 1024, 1025, 1026, n_categories, 2**31, 1e30, np.inf]
    values[:, 1:2] = make_random_values(rng, 500, 1, np.r_[edges, rng.integers(n_categories, size=20)])
    values[:, 2] = rng.integers(5, size=500)
    assert_matches_reference([*trees, make_random_tree(rng, [0], 2)], to_dense(values))


def test_categories_are_matched_by_name(rng):
    trees = [make_random_tree(rng, range(2), 4, n_categories={1: 4}) for _ in range(5)]
    predictor = Predictor(trees, {1: make_vocabulary("a", "b", "c", "d")})
    dictionary_indices = make_random_values(rng, 200, 2, np.arange(4.0))
    codes = dictionary_indices.copy()
    for dictionary_index, code in enumerate([3, -1, 0, 1]):
        codes[dictionary_indices[:, 1] == dictionary_index, 1] = code
    rows = to_dense(dictionary_indices, dictionaries={1: Strings.from_iterable([b"d", b"new", b"a", b"b"])})
    np.testing.assert_array_equal(
        predictor.predict_leaves(rows), predict_reference_leaves(trees, to_dense(codes))
    )
    with pytest.raises(InputError, match="no category names for feature 1"):
        Predictor(trees, {}).predict_leaves(rows)


def test_threads_share_a_predictor(rng):
    trees = [make_random_tree(rng, range(6), 6) for _ in range(30)]
    predictor = Predictor(trees, {})
    batches = [to_dense(make_random_values(rng, 3000, 6)) for _ in range(8)]
    batches += map(to_sparse, batches.copy())
    with ThreadPoolExecutor(4) as pool:
        for batch, leaves in zip(batches, pool.map(predictor.predict_leaves, batches), strict=True):
            np.testing.assert_array_equal(leaves, predictor.predict_leaves(batch))


def test_no_trees(rng):
    assert_matches_reference([], to_dense(make_random_values(rng, 5, 2)))


@pytest.mark.parametrize("left", [[0, -1, -1], [2, -1, -1], [1, 1, -1], [2**31 - 1, -1, -1]])
def test_a_tree_with_invalid_child_indices_is_rejected(rng, left):
    with pytest.raises(InputError, match="damaged"):
        Predictor([replace(make_random_tree(rng, [0], 1), left=np.array(left, np.int32))], {})


def test_mismatched_arrays_are_rejected(rng):
    predictor = Predictor([make_random_tree(rng, [0], 1, output=1)], {})
    rows = to_dense(np.zeros((4, 1)))
    for margin in (np.zeros((1, 4), np.float32), np.zeros((2, 3), np.float32), np.zeros((2, 4))):
        with pytest.raises(ValueError, match="margin must be"):
            predictor.add_margins(rows, margin)
    with pytest.raises(ValueError, match="a column for each"):
        predictor.predict_leaves(to_dense(np.zeros((4, 1)), [0, 1]))
    with pytest.raises(ValueError, match="more entries"):
        predictor.predict_leaves(Sparse(np.array([0, 9]), np.zeros(1, np.uint64), np.zeros(1)))
