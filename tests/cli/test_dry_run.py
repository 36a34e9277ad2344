from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from ooc_boost import plan, train
from ooc_boost.errors import InputError

ROW_COUNT = 240_000
SHARDS = "--store", "store", "--shard", "one=2", "--shard", "two", "--block-rows", 8192


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr("ooc_boost.boosting.sampled_source.SAMPLE_ROWS", 20_000)
    monkeypatch.setattr("ooc_boost.boosting.forecast.block_sample.SAMPLE_ROWS", 20_000)
    monkeypatch.setattr("ooc_boost.boosting.forecast.trials._MAX_TIMED_ROUNDS", 1)
    monkeypatch.setattr("ooc_boost.boosting.sampled_source.SAMPLE_ENTRIES", 100_000)


@pytest.fixture(params=["parquet", "csv"])
def data(request):
    Path("data").mkdir()
    rng = np.random.default_rng(0)
    write = pyarrow.csv.write_csv if request.param == "csv" else pyarrow.parquet.write_table
    for index in range(24):
        columns = {name: rng.integers(0, 100, ROW_COUNT // 24) for name in "abc"}
        write(pa.table({**columns, "y": sum(columns.values()) > 150}), f"data/{index}.{request.param}")


def get_total_size(pattern):
    return sum(path.stat().st_size for path in Path().glob(pattern))


def test_a_plan_from_a_sample_predicts_the_run(cli, data):
    command = "train", "data", "--label", "y", "--no-pin-pages", "--max-depth", 3, "--memory", "1GiB", *SHARDS
    estimate = cli(*command, "--dry-run", "--valid", "data", "--scratch", "scratch", "--json").json
    assert sorted(map(str, Path().iterdir())) == ["data", "scratch"]
    assert not list(Path("scratch").iterdir())
    assert estimate["sampled_rows"] < ROW_COUNT / 2
    assert estimate["rows"] == pytest.approx(ROW_COUNT, rel=0.02)
    assert sum(estimate["memory"].values()) <= estimate["memory_limit"] == 1 << 30
    assert estimate["scratch"] == pytest.approx(16 * ROW_COUNT, rel=0.1)
    assert "estimates" in cli(*command, "--dry-run").out

    assert cli(*command, "--model", "m.json", "--rounds", 0).status == 0
    for shard in estimate["shards"]:
        for kind in ("blocks", "pages"):
            assert shard[kind] == pytest.approx(get_total_size(f"{shard['path']}/*/{kind}-*"), rel=0.25)
    exact = cli(*command, "--dry-run", "--json").json
    rounds = []
    assert (exact["rows"], exact["sampled_rows"]) == (ROW_COUNT, None)
    assert [shard["blocks"] + shard["pages"] for shard in exact["shards"]] == [0, 0]
    train("store", rounds=8, max_depth=3, pin_pages=False, callbacks=[rounds.append])
    measured = np.mean([report.bytes_read for report in rounds])
    for fields in (estimate, exact):
        assert fields["bytes_read_per_round"] == pytest.approx(measured, rel=0.25)


def test_a_dry_run_derives_no_pages_in_a_store(cli, data):
    cli("ingest", "data", "--label", "y", *SHARDS)
    before = set(Path().rglob("*"))
    estimate = plan("store")
    assert set(Path().rglob("*")) == before
    assert (estimate.rows, estimate.bytes_read_per_round) == (ROW_COUNT, 0)
    assert [(shard.blocks, shard.pages > 0) for shard in estimate.shards] == [(0, True)] * 2


def test_a_limit_that_is_too_small_is_refused(cli, files):
    result = cli("train", "train.parquet", "--label", "yes", "--dry-run", "--memory", "64MiB")
    assert (result.status, "The least that works" in result.err) == (2, True)


def test_an_iterator_of_unknown_length_has_no_plan():
    batch = np.ones((15_000, 2)), np.arange(15_000)
    with pytest.raises(InputError, match="size of an iterator is unknown"):
        plan(iter([batch] * 5))
