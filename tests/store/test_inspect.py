"""`inspect` shows what ingest made of the data."""

import datetime
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

import ooc_boost
from tests.store.support import make_small_store, train_trees, write_parquet


def find_line(text, start):
    (line,) = (line for line in text.splitlines() if line.strip().startswith(start))
    return " ".join(line.split())


def test_columns_of_a_table(cli):
    n_rows = 1000
    rng = np.random.default_rng(0)
    columns = {
        "noise": rng.random(n_rows),
        "with_missing": [None, -2.5, 7.0, float("inf")] * 250,
        "nothing": pa.array([None] * n_rows, pa.float64()),
        "day": [datetime.date(2024, 1, 1 + row % 31) for row in range(n_rows)],
        "when": [datetime.datetime(2024, 5, 6, 7, 8, row % 60) for row in range(n_rows)],
        "city\x1b[2J": ["Oslo"] * 500 + [f"village {row % 100}" for row in range(499)] + [None],
        "y": ["no", "no", "no", "yes"] * 250,
    }
    ooc_boost.ingest(write_parquet("table.parquet", pa.table(columns)), "store", label="y", block_rows=300)
    text = cli("inspect", "store").out
    assert find_line(text, "with_missing").startswith("with_missing number -2.5 to inf 25.0% ")
    assert find_line(text, "nothing") == "nothing number none 100% 0 B"
    assert find_line(text, "day").startswith("day date 2024-01-01 to 2024-01-31 0% ")
    assert "timestamp 2024-05-06 07:08:00 to 2024-05-06 07:08:59" in find_line(text, "when")
    assert "category 101: 'Oslo', " in find_line(text, "'city")
    assert "\x1b" not in text
    assert find_line(text, "yes").startswith("yes 250 25.0%")

    fields = cli("inspect", "store", "--json").json
    assert [entry["missing"] for entry in fields["columns"]] == pytest.approx([0, 0.25, 1, 0, 0, 0.001])
    assert fields["label"]["counts"] == [{"label": "no", "rows": 750}, {"label": "yes", "rows": 250}]
    sizes = [entry["bytes"] for entry in fields["columns"]]
    assert np.argmax(sizes) == 0
    assert 0.6 * fields["bytes"] < sum(sizes) < fields["bytes"]


@pytest.mark.parametrize("n_rows", [100, 3000])
def test_the_distribution_of_many_labels(n_rows):
    labels = np.random.default_rng(0).exponential(size=n_rows)
    store = ooc_boost.ingest(ooc_boost.Rows(labels[:, None], labels), "store", block_rows=700)
    description = store.describe()["label"]
    rows, edges = np.histogram(labels, 10)
    assert description["histogram"] == {"edges": pytest.approx(edges), "rows": rows.tolist()}
    assert [description[name] for name in ("min", "mean", "max")] == pytest.approx(
        [labels.min(), labels.mean(), labels.max()]
    )


def test_shards_pages_and_sources(cli):
    train_trees(store := make_small_store(shard=["a=3", "b"]))
    Path("data/1.parquet").unlink()
    fields = store.describe()
    assert fields == json.loads(json.dumps(fields))
    for name, shard in zip("ab", fields["shards"], strict=True):
        assert shard["bytes"] == sum(path.stat().st_size for path in Path(name).glob("*/blocks-*"))
    files = [*Path().glob("[ab]/*/pages-*"), *Path("store").glob("*/layout.ooc")]
    assert [entry["bytes"] for entry in fields["pages"]] == [sum(path.stat().st_size for path in files)]
    assert find_line(cli("inspect", "store").out, "source files") == "source files 1, 1 changed or gone"


def test_a_million_columns(cli):
    n_rows, n_columns = 10_000, 1_000_000
    ids = np.column_stack([np.arange(n_columns).reshape(n_rows, -1), np.full(n_rows, 5_000_000)])
    starts = np.arange(n_rows + 1) * ids.shape[1]
    matrix = scipy.sparse.csr_array((np.ones(ids.size, np.float32), ids.ravel(), starts))
    store = ooc_boost.ingest(ooc_boost.Rows(matrix, np.arange(n_rows) % 2), "store", block_rows=2500)
    text = cli("inspect", "store", "--columns", 5).out
    assert find_line(text, "f5000000").startswith("f5000000 number 1 0% ")
    assert find_line(text, "f0 ").startswith("f0 number 1 >99.9% ")
    assert "999,996 more columns" in text
    tracemalloc.start()
    try:
        assert len(store.describe(memory="128MiB", threads=2)["columns"]) == 200
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()


def test_a_model_or_neither(cli):
    ooc_boost.train(make_small_store(), model="m.json", rounds=2)
    assert cli("inspect", "m.json", "--json").json["rounds"] == 2
    for arguments, cause in [
        (["data"], "no store"),
        (["gone"], "no store or model"),
        (["store", "--tree", 0], "--tree"),
    ]:
        result = cli("inspect", *arguments)
        assert (result.status, cause in result.err) == (2, True)
