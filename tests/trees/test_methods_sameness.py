"""`exact` and `approx` give the same trees whatever the threads, limit, layout or interruptions."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost.boosting import memory_plan
from ooc_boost.boosting.folds import Folds
from ooc_boost.errors import InputError
from ooc_boost.pages import row_offsets, sorted_columns
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_matrix, make_mixed_table

METHODS = {
    "exact": {"tree_method": "exact"},
    "global": {"tree_method": "approx", "sketch_eps": 0.05},
    "local": {"tree_method": "approx", "proposal": "local", "sketch_eps": 0.2},
}
TASKS = {
    "sampled": {"label": "yes", "subsample": 0.6, "colsample_bytree": 0.8, "colsample_bynode": 0.7},
    "classes": {"label": "kind", "objective": "multi:softprob", "weight": "w", "max_depth": 3},
    "ranking": {"label": "kind", "group": "query", "objective": "rank:ndcg"},
    "leaf-wise": {
        "label": "yes",
        "grow_policy": "lossguide",
        "max_depth": 0,
        "max_leaves": 6,
        "colsample_bynode": 0.7,
    },
    "refitted": {
        "label": "y",
        "objective": "reg:absoluteerror",
        "gamma": 8,
        "subsample": 0.5,
        "sampling_method": "gradient_based",
    },
}


@pytest.fixture(params=METHODS)
def method(request, monkeypatch):
    """Use several pages of every kind, whose boundaries differ from those of the blocks."""
    monkeypatch.setattr(row_offsets, "_MIN_PAGE_ROWS", 700)
    monkeypatch.setattr(sorted_columns, "_MIN_PAGE_ENTRIES", 1000)
    return METHODS[request.param]


@pytest.fixture
def file(tmp_path):
    pq.write_table(make_mixed_table(2000), tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


def build_settings(task, method, **overrides):
    used = (task.get(role) for role in ("label", "weight", "group"))
    return {
        "rounds": 3,
        "max_depth": 4,
        "block_rows": 600,
        "ignore": get_ignored_columns(*used),
        **task,
        **method,
        **overrides,
    }


def raise_in_third_round(report):
    if report.round == 3:
        raise KeyboardInterrupt


@pytest.mark.parametrize("task", TASKS)
def test_threads_memory_layout_and_resuming(monkeypatch, tmp_path, file, method, task):
    settings = build_settings(TASKS[task], method)
    expected = ooc_boost.train(file, store=tmp_path / "reference", threads=1, **settings)
    assert all(len(tree.splits) for tree in expected.ensemble.trees)

    # Nothing is pinned, all row state spills, and every memory request gets its minimum.
    monkeypatch.setattr(
        memory_plan,
        "allocate_memory",
        lambda requests, _: {request.name: request.min_bytes for request in requests},
    )
    settings |= {"store": tmp_path / "other", "codec": "lz4", "shard": [tmp_path / "a", tmp_path / "b"]}
    settings |= {"model": tmp_path / "model.json"}
    with pytest.raises(KeyboardInterrupt):
        ooc_boost.train(file, threads=5, callbacks=[raise_in_third_round], **settings)
    reports = []
    resumed = ooc_boost.train(file, threads=2, callbacks=[reports.append], **settings)
    assert [report.round for report in reports] == [3]
    assert get_comparable_trees(resumed) == get_comparable_trees(expected)


def test_a_limit_smaller_than_the_store(tmp_path, method):
    rng = np.random.default_rng(0)
    matrix = rng.random((200_000, 100), np.float32)
    store = tmp_path / "store"
    ooc_boost.ingest((matrix, matrix[:, :9].sum(axis=1) > 4.5), store=store, codec="none", block_rows=8192)
    assert sum(path.stat().st_size for path in store.rglob("*") if path.is_file()) > 128 << 20
    settings = {"rounds": 1, "max_depth": 2, **method}
    limited = ooc_boost.train(store, memory="96MiB", **settings)
    assert get_comparable_trees(limited) == get_comparable_trees(ooc_boost.train(store, **settings))


def test_continuing_a_model_and_scoring_it(tmp_path, file, method):
    settings = build_settings({"label": "y"}, method, store=tmp_path / "store", rounds=2)
    first = ooc_boost.train(file, **settings)
    continued = ooc_boost.train(file, init_model=first, valid=file, **settings)
    uninterrupted = ooc_boost.train(file, **settings | {"rounds": 4})
    np.testing.assert_allclose(continued.predict(file), uninterrupted.predict(file), atol=1e-4)
    errors = continued.predict(file) - pq.read_table(file)["y"].to_numpy()
    assert continued.history["valid-rmse"][-1] == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-5)


@pytest.mark.parametrize(
    "limits",
    [{}, {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 8}],
    ids=["depthwise", "leaf-wise"],
)
def test_each_fold_gives_the_same_model_when_trained_separately(monkeypatch, method, limits):
    data = make_mixed_matrix(2000)
    settings = {"rounds": 3, "max_depth": 4, "gamma": 40, **method, **limits}
    result = ooc_boost.cv(data, folds=3, **settings)
    create_folds = Folds.for_cross_validation
    for fold, model in enumerate(result.models):

        def create_single_fold(*arguments, fold=fold):
            folds = create_folds(*arguments)
            return type(folds)(**vars(folds) | {"holdout_folds": folds.holdout_folds[fold : fold + 1]})

        monkeypatch.setattr(Folds, "for_cross_validation", create_single_fold)
        (single_model,) = ooc_boost.cv(data, folds=3, **settings).models
        assert (get_comparable_trees(single_model), single_model.history) == (
            get_comparable_trees(model),
            model.history,
        )


@pytest.mark.parametrize("matrix", [np.ones((1, 1)), np.ones((50, 3))], ids=["one row", "constant columns"])
def test_nothing_to_split(method, matrix):
    label = np.arange(len(matrix)) + 0.5
    model = ooc_boost.train((matrix, label), objective="reg:squarederror", rounds=2, **method)
    np.testing.assert_allclose(model.predict(matrix), label.mean(), 1e-5)


def test_columns_that_are_not_sampled_are_not_read(method):
    matrix = np.random.default_rng(0).random((20_000, 100), np.float32)

    def measure_bytes_read(fraction):
        reports = []
        data = (matrix, matrix.sum(axis=1))
        settings = {"rounds": 1, "max_depth": 1, "pin_pages": False, **method}
        ooc_boost.train(data, colsample_bytree=fraction, callbacks=[reports.append], **settings)
        return reports[0].bytes_read

    assert 0 < measure_bytes_read(0.01) < measure_bytes_read(1) / 4


def test_a_corrupt_sorted_column_page_is_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setattr(sorted_columns, "_MIN_PAGE_ENTRIES", 5000)
    ooc_boost.ingest(make_mixed_matrix(20_000), store=tmp_path / "store", codec="none")
    before = set(tmp_path.rglob("*"))
    settings = {"tree_method": "exact", "rounds": 1, "threads": 4}
    expected = ooc_boost.train(tmp_path / "store", **settings)
    pages = max((path for path in set(tmp_path.rglob("*")) - before), key=lambda path: path.stat().st_size)
    content = pages.read_bytes()
    pages.write_bytes(content[:100_000] + bytes(50_000) + content[150_000:])
    assert get_comparable_trees(ooc_boost.train(tmp_path / "store", **settings)) == get_comparable_trees(
        expected
    )


def test_data_without_a_value_is_rejected(method):
    with pytest.raises(InputError, match="no feature"):
        ooc_boost.train((np.full((9, 2), np.nan), np.arange(9.0)), **method)
