"""After a sync, training keeps the earlier cuts and reuses pages. The cache never changes the trees."""

import shutil
import stat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import ooc_boost
from ooc_boost.pages import builder
from tests.store.support import flip_bit, load_manifest, snapshot_files, train_trees, write_parquet

DAY_ROWS = 300


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr("ooc_boost.pages.row_offsets._MIN_PAGE_ROWS", 128)


@pytest.fixture
def encoded_pages(monkeypatch):
    """A list that gets the row count of each page that is encoded."""
    row_counts = []
    encode_page = builder.encode_page

    def count_and_encode(slices, *arguments):
        row_counts.append(sum(stop - start for _, start, stop in slices))
        return encode_page(slices, *arguments)

    monkeypatch.setattr(builder, "encode_page", count_and_encode)
    return row_counts


def write_day(day, n_levels=None, **overrides):
    """With `n_levels`, every numeric column has at most that many values, the same on all days."""
    rng = np.random.default_rng(day)
    x = rng.normal(size=DAY_ROWS) if n_levels is None else rng.integers(0, n_levels, DAY_ROWS) - 2.0
    city = rng.integers(0, 6, DAY_ROWS)
    is_left = rng.random(DAY_ROWS) < 0.5
    columns = {
        "x": x,
        "left": pa.array(x % 3, mask=~is_left),
        "right": pa.array(x % 2, mask=is_left),
        "city": np.char.add("city ", city.astype(str)),
        "y": x + np.sin(city) + is_left + rng.normal(size=DAY_ROWS),
    }
    return write_parquet(f"data/{day}.parquet", pa.table(columns | overrides))


def sync(store="store", **settings):
    return ooc_boost.ingest("data", store, sync=True, label="y", block_rows=200, **settings)


def make_window(n_levels=None, **settings):
    for day in range(12):
        write_day(day, n_levels)
    return sync(**settings)


def advance_window(first_day, n_levels=None, **overrides):
    Path(f"data/{first_day}.parquet").unlink()
    write_day(first_day + 12, n_levels, **overrides)
    return sync()


def get_thresholds(store, **settings):
    trees = ooc_boost.train(store, rounds=8, max_depth=5, **settings).ensemble.trees
    return {value for tree in trees for value in tree.threshold[(tree.left >= 0) & (tree.feature_id == 0)]}


def test_each_day_bins_about_a_day_and_the_cache_never_changes_the_trees(encoded_pages):
    train_trees(make_window(shard=["a", "b=2"]))
    sync("untrained")
    for day in range(5):
        store = advance_window(day)
        encoded_pages.clear()
        trees = train_trees(store, threads=2)
        is_renewed = day == 3
        assert (load_manifest().reference is None) == is_renewed
        assert sum(encoded_pages) == 12 * DAY_ROWS if is_renewed else sum(encoded_pages) <= 2 * DAY_ROWS
        encoded_pages.clear()
        assert train_trees(store, pin_pages=False) == trees
        assert not encoded_pages
        assert train_trees(sync("untrained"), threads=1) == trees
        ooc_boost.Store("untrained").clean()
    assert store.verify().damaged_pages == []


def test_the_cuts_are_those_from_before_the_sync():
    old_thresholds = get_thresholds(make_window(), max_bin=4)
    store = advance_window(0)
    store.clean()
    assert get_thresholds(store, max_bin=4) == old_thresholds
    assert get_thresholds(sync(rebin=True), max_bin=4) != old_thresholds


@pytest.mark.parametrize(
    "settings",
    [
        {"subsample": 0.5},
        {"subsample": 0.3, "sampling_method": "gradient_based", "resample_interval": 2, "rounds": 5},
        {"tree_method": "approx"},
        {"tree_method": "exact"},
    ],
)
def test_trees_survive_skipped_days_and_a_reshard(cli, settings):
    train_trees(make_window(), **settings)
    advance_window(0)
    write_day(5, x=np.linspace(-9, 9, DAY_ROWS))
    trees = train_trees(sync(), **settings)
    assert load_manifest().reference is not None
    assert cli("reshard", "store", "--shard=a", "--shard=b", "--codec=lz4").status == 0
    assert train_trees("store", **settings) == trees


@pytest.mark.parametrize(
    ("overrides", "is_kept"),
    [
        ({}, True),
        ({"city": ["Aarhus", "city 1"] * 150, "y": [9.0, 0.0] * 150}, True),
        ({"left": [1.0] * DAY_ROWS, "right": [0.0] * DAY_ROWS}, True),
        ({"x": [None, 1.0] * 150}, False),
        ({"x": [2.0**30 + 1, 1.0] * 150}, False),
        ({"left": [-np.inf, None] * 150}, False),
        ({"z": [1.0, 2.0] * 150}, False),
    ],
)
def test_trees_equal_a_fresh_ingests_if_every_value_has_a_bin(overrides, is_kept):
    train_trees(make_window(n_levels=6))
    store = advance_window(0, 6, **overrides)
    assert (load_manifest().reference is not None) == is_kept
    assert train_trees(store, max_depth=5) == train_trees(sync("fresh"), max_depth=5)


def test_too_many_new_categories_share_a_bin():
    train_trees(make_window(), max_categories=7)
    store = advance_window(0, city=["Aarhus", "Bergen", "city 1"] * 100)
    model = ooc_boost.train(store, rounds=3, max_categories=7)
    assert len(model.ensemble.vocabularies[3]) == 6
    trees = train_trees(store, max_categories=7)
    store.clean()
    assert train_trees(store, max_categories=7) == trees


def test_no_query_spans_two_pages():
    def write_queries(day):
        rows = np.arange(DAY_ROWS) + day * DAY_ROWS
        write_day(day, 6, q=(rows + 5) // 17, y=np.random.default_rng(day).integers(0, 3, DAY_ROWS))

    for day in [*range(5), *range(6, 13)]:
        write_queries(day)
    train_trees(sync(group="q"), objective="rank:ndcg")
    Path("data/0.parquet").unlink()
    write_queries(5)
    write_queries(13)
    trees = train_trees(sync(), objective="rank:ndcg")
    assert load_manifest().reference is not None
    assert trees == train_trees(sync("fresh", group="q"), objective="rank:ndcg")


def test_sparse_pages_are_reused(encoded_pages):
    def write_rows(day):
        rng = np.random.default_rng(day)
        pairs = zip(rng.integers(0, 300, DAY_ROWS), rng.integers(300, 600, DAY_ROWS), strict=True)
        lines = [f"{(a + b) % 2} {a}:1 {b}:1" for a, b in pairs]
        dense_line = "0 " + " ".join(f"{feature}:1" for feature in range(600))
        Path(f"data/{day}.libsvm").write_text("\n".join([dense_line, *lines]))

    Path("data").mkdir()
    for day in range(12):
        write_rows(day)
    train_trees(ooc_boost.ingest("data", "store", block_rows=200))
    Path("data/0.libsvm").unlink()
    write_rows(12)
    encoded_pages.clear()
    trees = train_trees(ooc_boost.ingest("data", "store", sync=True))
    assert 0 < sum(encoded_pages) < 2 * DAY_ROWS
    assert trees == train_trees(ooc_boost.ingest("data", "fresh"))


def test_a_corrupt_reused_page_is_derived_again():
    train_trees(make_window())
    sync("intact")
    store = advance_window(0)
    flip_bit(next(Path("store").rglob("pages-*.ooc")), 4096 * 10)
    with pytest.warns(UserWarning, match="Deriving the pages again"):
        assert train_trees(store) == train_trees(sync("intact"))


def test_pages_are_no_more_readable_than_a_new_source():
    train_trees(make_window())
    Path(write_day(12)).chmod(0o600)
    train_trees(sync())
    assert stat.S_IMODE(next(Path("store").rglob("pages-*.ooc")).stat().st_mode) == 0o600


def test_a_hard_linked_copy_keeps_its_pages():
    train_trees(make_window())
    shutil.copytree("store", "copy", copy_function=lambda source, target: Path(target).hardlink_to(source))
    snapshot = snapshot_files("copy")
    train_trees(advance_window(0))
    assert snapshot_files("copy") == snapshot


def test_only_pages_that_can_be_updated_survive_a_sync():
    store = make_window()
    train_trees(store)
    train_trees(store, tree_method="exact")
    assert len(advance_window(0).describe()["pages"]) == 1
    assert sync(rebin=True).describe()["pages"] == []


def test_a_selection_has_the_bins_of_its_own_rows(encoded_pages):
    train_trees(make_window(n_levels=6))
    store = advance_window(0, x=np.arange(DAY_ROWS) % 20)
    assert train_trees(store, where="x > 0") == train_trees(sync("fresh"), where="x > 0")
    encoded_pages.clear()
    train_trees(store)
    assert 0 < sum(encoded_pages) <= 2 * DAY_ROWS
