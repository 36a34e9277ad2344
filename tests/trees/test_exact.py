"""`exact` against brute force on the same quantized gradients, and against XGBoost."""

import re

import numpy as np
import pytest
import scipy.sparse
import xgboost

import ooc_boost
from ooc_boost.errors import InputError, MemoryLimitError
from ooc_boost.pages import sorted_columns
from ooc_boost.trees.exact import builder
from tests.datasets import get_comparable_trees, make_mixed_matrix
from tests.reference.candidates import list_exact_candidates
from tests.trees.checking import (
    SETTINGS,
    format_settings_id,
    make_table_with_categories,
    train_checked,
    use_int16_gradients,
)


def use_small_pages(monkeypatch, n_entries):
    """Make some columns span several pages, while the others share pages."""
    monkeypatch.setattr(sorted_columns, "_MIN_PAGE_ENTRIES", n_entries)
    monkeypatch.setattr(sorted_columns, "_MAX_PAGE_ENTRIES", n_entries)


def train_exact_checked(monkeypatch, data, matrix, category_sizes=None, **settings):
    def list_candidates(grower, feature, values, *_):
        return list_exact_candidates(values, matrix[:, feature], grower.split_params.absent_is_zero)

    settings |= {"tree_method": "exact"}
    return train_checked(monkeypatch, data, matrix, list_candidates, category_sizes, **settings).model


@pytest.mark.parametrize("in_segments", [False, True], ids=["complete-int64", "segments-int16"])
@pytest.mark.parametrize("settings", SETTINGS, ids=format_settings_id)
def test_every_threshold_is_tried(monkeypatch, settings, in_segments):
    if in_segments:
        use_small_pages(monkeypatch, 70)
        use_int16_gradients(monkeypatch)
    matrix, signal = make_mixed_matrix(300)
    model = train_exact_checked(
        monkeypatch, (matrix, signal > 0), matrix, block_rows=128, threads=3, **settings
    )
    assert len(model.ensemble.trees[0].left) > 3


@pytest.mark.parametrize("page_entries", [90, 1 << 15])
@pytest.mark.parametrize("settings", [{"label": "y", "weight": "w"}, {"label": "kind", "num_class": 4}])
def test_categories_weights_and_classes(monkeypatch, settings, page_entries):
    use_small_pages(monkeypatch, page_entries)
    objective = "multi:softprob" if "num_class" in settings else None
    table, matrix, category_sizes, settings = make_table_with_categories(250, objective=objective, **settings)
    model = train_exact_checked(
        monkeypatch, table, matrix, category_sizes, max_depth=3, block_rows=100, **settings
    )
    assert any(tree.categories for tree in model.ensemble.trees)


@pytest.mark.parametrize("seed", range(40))
def test_small_inputs_with_edge_values(monkeypatch, seed):
    """Ties, infinities, neighbouring floats and values that float32 cannot tell apart."""
    rng = np.random.default_rng(seed)
    one = np.float32(1)
    pools = [
        [0, 1],
        [-2, -1, 0, 1, 2],
        [-np.inf, -(2.0**127), 0, 2.0**127, 1.5 * 2.0**127, np.inf],
        [one, np.nextafter(one, 2), np.nextafter(np.nextafter(one, 2), 2), -(2.0**-149), 2.0**-149],
        [2**24, 2**24 + 1, 2**24 + 2, 2**24 + 3, -(2**40) - 1, -(2**40), 1e300, -1e300],
        [7],
        [np.inf],
        rng.normal(size=30).astype(np.float32),
    ]
    n_rows = rng.integers(2, 60)
    matrix = np.column_stack(
        [rng.choice(np.array(pools[pool], float), n_rows) for pool in rng.integers(0, len(pools), 4)]
    )
    matrix[1:][rng.random((n_rows - 1, 4)) < rng.choice([0, 0.3, 0.8], 4)] = np.nan
    use_small_pages(monkeypatch, int(rng.choice([3, 11, 1000])))
    label = rng.integers(-2, 3, n_rows) + np.arange(n_rows) % 3 * 0.25 * (seed % 2)
    settings = {"objective": "reg:squarederror", "base_score": 0, "gamma": rng.choice([0, 1.37]), "eta": 0.5}
    absent = "zero" if seed % 4 == 3 else "missing"
    train_exact_checked(
        monkeypatch, (matrix, label), matrix, absent=absent, block_rows=16, threads=3, **settings
    )


def test_the_model_sends_rows_where_training_did(tmp_path):
    column = np.array(
        [-np.inf, 1, np.nextafter(np.float32(1), 2), 2**24, 2**24 + 1, 2**40 + 1, np.inf, np.nan]
    )
    label = np.array([3.0, 1, 4, 15, 9, 2, 6, 5])
    settings = {"rounds": 1, "eta": 1, "reg_lambda": 0, "max_depth": 8}
    ooc_boost.train((column[:, None], label), model=tmp_path / "m.json", tree_method="exact", **settings)
    np.testing.assert_allclose(
        ooc_boost.Model.load(tmp_path / "m.json").predict(column[:, None]), label, 1e-6
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "reg:squarederror"},
        {"objective": "reg:squarederror", "gamma": 30, "min_child_weight": 20, "reg_alpha": 2},
        {"objective": "binary:logistic", "min_child_weight": 5},
    ],
    ids=format_settings_id,
)
def test_xgboost_grows_the_same_trees(settings):
    matrix, signal = make_mixed_matrix(4000)
    matrix = matrix[:, :-1]
    weight = np.random.default_rng(1).uniform(0.5, 2, len(signal)).astype(np.float32)
    label = signal > 0 if "logistic" in settings["objective"] else signal
    settings = {"tree_method": "exact", "max_depth": 4, "base_score": 0.5, **settings}
    model = ooc_boost.train(ooc_boost.Rows(matrix, label, weight=weight), rounds=8, **settings)
    xgboost_model = xgboost.train(
        {**settings, "nthread": 1}, xgboost.DMatrix(matrix, label, weight=weight), 8
    )
    # New rows show that the thresholds and default directions agree too.
    for rows in (matrix, make_mixed_matrix(2000, seed=5)[0][:, :-1]):
        is_close = np.isclose(np.ravel(model.predict(rows)), xgboost_model.inplace_predict(rows), atol=1e-4)
        assert is_close.mean() >= (1 if rows is matrix else 0.99)


def test_a_hundred_thousand_sparse_columns():
    rng = np.random.default_rng(0)
    columns = np.sort(rng.integers(0, 10_000, (20_000, 10)) * 10 + np.arange(10), axis=1)
    columns[::3, -1], columns[1::5, 0] = 100_000, 0
    values = rng.integers(1, 9, columns.shape).astype(np.float32)
    matrix = scipy.sparse.csr_matrix((values.ravel(), columns.ravel(), np.arange(0, 200_001, 10)))
    matrix.sum_duplicates()
    label = matrix[:, [0, 100_000]].toarray() @ [1, -0.7] + rng.normal(size=20_000)
    settings = {"tree_method": "exact", "max_depth": 3, "base_score": 0.5}
    xgboost_model = xgboost.train({**settings, "nthread": 1}, xgboost.DMatrix(matrix, label), 2)
    model = ooc_boost.train((matrix, label), rounds=2, **settings)
    np.testing.assert_allclose(model.predict(matrix), xgboost_model.inplace_predict(matrix), atol=1e-4)


def test_nodes_and_trees_that_do_not_fit_are_scanned_in_batches(monkeypatch):
    use_small_pages(monkeypatch, 500)
    table, _, _, settings = make_table_with_categories(1500, label="kind", objective="multi:softprob")
    settings |= {"tree_method": "exact", "rounds": 2, "max_depth": 5, "min_child_weight": 0.2}
    expected = ooc_boost.train(table, **settings)
    create_finder = builder.ExactBuilder.create_split_finder

    def create_finder_with_min_memory(self, rows, granted):
        min_bytes = {
            request.name: request.min_bytes for request in self.estimate_memory(rows.workers.n_threads)
        }
        return create_finder(self, rows, min_bytes)

    monkeypatch.setattr(builder.ExactBuilder, "create_split_finder", create_finder_with_min_memory)
    assert get_comparable_trees(ooc_boost.train(table, **settings)) == get_comparable_trees(expected)


def test_rows_that_do_not_fit_are_rejected_before_merging(tmp_path):
    column = (np.arange(2_000_000, dtype=np.float32) % 3)[:, None]
    ooc_boost.ingest((column, column[:, 0]), store=tmp_path / "store")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(MemoryLimitError, match=r"12 bytes for each row, 22\.9 MiB in all") as error:
        ooc_boost.train(tmp_path / "store", tree_method="exact", memory="24MiB")
    assert sorted(tmp_path.rglob("*")) == before
    suggested_memory = re.search(r"about \D*(\d+MiB)", str(error.value))[1]
    assert ooc_boost.train(
        tmp_path / "store", tree_method="exact", memory=suggested_memory, rounds=1
    ).ensemble.trees


def test_too_many_rows_are_rejected(monkeypatch):
    monkeypatch.setattr(builder, "MAX_ROWS", 99)
    with pytest.raises(InputError, match="at most 99 rows, and the data has 100"):
        ooc_boost.train(make_mixed_matrix(100), tree_method="exact")
