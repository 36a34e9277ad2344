"""The trees depend on the rows, the parameters and the seed, and on nothing else."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost.boosting import memory_plan
from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.runtime.memory import allocate_memory
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_table

CASES = {
    "logistic": {"label": "yes"},
    "weighted": {"label": "y", "weight": "w", "subsample": 0.7, "colsample_bynode": 0.5},
    "sampled": {
        "label": "kind",
        "objective": "multi:softprob",
        "subsample": 0.3,
        "sampling_method": "gradient_based",
    },
    "ranking": {"label": "kind", "group": "query"},
    "median": {
        "label": "y",
        "objective": "reg:absoluteerror",
        "subsample": 0.5,
        "sampling_method": "gradient_based",
    },
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    table = make_mixed_table(70_000)
    pq.write_table(table, directory / "one.parquet")
    (directory / "many").mkdir()
    for index, (start, size) in enumerate([(0, 1), (1, 30_000), (30_001, 999), (31_000, 39_000)]):
        pq.write_table(
            table.slice(start, size), directory / "many" / f"{index}.parquet", row_group_size=7_000
        )
    return directory


def train_case(data, store, case, **settings):
    ignore = get_ignored_columns(*(case.get(role) for role in ("label", "weight", "group")))
    return ooc_boost.train(
        data, store=store, rounds=3, max_depth=5, block_rows=9_000, ignore=ignore, **case, **settings
    )


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_resources_and_layout_change_nothing(files, tmp_path, monkeypatch, case):
    expected = get_comparable_trees(train_case(files / "one.parquet", tmp_path / "a", case, threads=1))
    assert (
        get_comparable_trees(
            train_case(files / "one.parquet", tmp_path / "a", case, threads=32, pin_pages=False)
        )
        == expected
    )
    shards = [f"{tmp_path / 'fast'}=3", tmp_path / "slow", tmp_path / "third"]
    assert (
        get_comparable_trees(
            train_case(files / "many", tmp_path / "b", case, threads=3, codec="lz4", shard=shards)
        )
        == expected
    )

    # Each use of memory gets only its minimum.
    monkeypatch.setattr(
        memory_plan,
        "allocate_memory",
        lambda requests, _: allocate_memory(requests, sum(request.min_bytes for request in requests)),
    )
    spilled = []
    write = ScratchFile.write
    monkeypatch.setattr(ScratchFile, "write", lambda *arguments: spilled.append(write(*arguments)))
    at_min_memory = train_case(files / "many", tmp_path / "c", case, codec="none", direct_io=True)
    assert spilled
    assert get_comparable_trees(at_min_memory) == expected


def test_the_seed_changes_the_draws(files, tmp_path):
    first, second = (
        train_case(files / "one.parquet", tmp_path, CASES["weighted"], seed=seed) for seed in (1, 2)
    )
    assert get_comparable_trees(first) != get_comparable_trees(second)


@pytest.mark.parametrize(
    ("settings", "passes"), [({}, 5), ({"subsample": 0.25, "sampling_method": "gradient_based"}, 1)]
)
def test_passes_for_each_round(files, tmp_path, settings, passes):
    rounds = []
    model = train_case(
        files / "one.parquet",
        tmp_path,
        CASES["logistic"],
        pin_pages=False,
        callbacks=[rounds.append],
        **settings,
    )
    assert [report.passes for report in rounds] == [passes] * 3
    # Sampled rows are weighted up, so a root covers about as much as the whole data.
    covers = [tree.cover[0] for tree in model.ensemble.trees]
    positive_fraction = np.mean(pq.read_table(files / "one.parquet")["yes"].to_numpy())
    assert covers[0] == pytest.approx(70_000 * positive_fraction * (1 - positive_fraction), rel=0.03)
