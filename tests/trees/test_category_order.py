"""Categorical splits of many categories."""

import numba
import numpy as np
import pyarrow as pa
import pytest

import ooc_boost
from ooc_boost.trees.category_search import select_lowest_keys


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("max_cat_threshold", [100, 201, 1000])
def test_a_split_sends_right_the_best_prefix_of_categories(max_cat_threshold, sign):
    means = sign * np.random.default_rng(0).permutation(900) ** 2.0
    table = pa.table({"c": np.tile(np.arange(900), 2), "y": np.tile(means, 2)})
    settings = {"rounds": 1, "max_depth": 1, "reg_lambda": 0, "base_score": 0, "categorical": ["c"]}
    ensemble = ooc_boost.train(table, label="y", max_cat_threshold=max_cat_threshold, **settings).ensemble
    values = means[list(map(int, ensemble.vocabularies[0].names.tolist()))]

    def compute_score(codes):
        total = values[codes].sum()
        return total**2 / len(codes) + (values.sum() - total) ** 2 / (900 - len(codes))

    orders = [np.argsort(direction * values, kind="stable") for direction in (1, -1)]
    prefixes = [order[:size] for order in orders for size in range(1, min(max_cat_threshold, 900))]
    assert ensemble.trees[0].categories[0].tolist() == sorted(max(prefixes, key=compute_score))


@pytest.mark.parametrize("distinct_count", [4, 50, 10_000])
def test_the_lowest_keys_are_selected_as_by_a_stable_sort(distinct_count):
    select = numba.njit(lambda *arguments: select_lowest_keys(*arguments))
    rng = np.random.default_rng(0)
    values = np.append(rng.standard_cauchy(distinct_count), [-0.0, 0.0])
    for key_count, size in [(0, 0), (1, 1), (70, 64), (1000, 64), (300, 129), (300, 200), (301, 301)]:
        keys = rng.choice(values, key_count)
        selected = np.empty(size, np.int32)
        select(keys, selected, np.empty(key_count + 1), np.empty(key_count + 1, np.int32))
        np.testing.assert_array_equal(selected, np.argsort(keys, kind="stable")[:size])
