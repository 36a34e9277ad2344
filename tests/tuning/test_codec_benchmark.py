import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost.boosting.forecast import block_sample
from ooc_boost.params.values import parse_codec
from ooc_boost.store.reader import StoreReader
from ooc_boost.tuning.codec_benchmark import DiskSpeed, TargetRun, predict_cost, recommend_codec
from ooc_boost.tuning.codec_trials import CodecCost
from tests.datasets import get_ignored_columns, make_mixed_table

TWO_CODECS = "--codec", "none", "--codec", "zstd", "--block-rows", 65536, "--disk-speed", "1MB"


def write_table(table):
    pq.write_table(table, "data.parquet", row_group_size=2000)
    return "data.parquet", "--label", "y"


def test_sizes_are_those_of_real_stores(cli):
    data = write_table(make_mixed_table(20_000).drop_columns(get_ignored_columns("y")))
    tried = "--codec", "lz4", "--block-rows", 4096
    report = cli("bench-codecs", *data, *TWO_CODECS, *tried, "--json").json
    assert (report["rows"], report["sampled_rows"], report["codec"]) == (20_000, 20_000, "zstd:1")
    assert list(Path().iterdir()) == [Path("data.parquet")]
    assert len(report["blocks"]) == 6
    pages = {prediction["codec"]: prediction["stored_bytes"] for prediction in report["pages"]}
    for prediction in report["blocks"]:
        layout = {"codec": prediction["codec"], "block_rows": prediction["block_rows"]}
        store = ooc_boost.ingest("data.parquet", "store", label="y", overwrite=True, **layout)
        with StoreReader(store.path) as reader:
            assert prediction["stored_bytes"] == sum(file.index["size"].sum() for file in reader.readers)
        if prediction["block_rows"] == 65536:
            rounds = []
            ooc_boost.train(store, rounds=1, callbacks=[rounds.append])
            assert pages[prediction["codec"]] == rounds[0].bytes_read


def test_a_sample_of_a_store_is_scaled_to_all_of_it(cli, monkeypatch):
    monkeypatch.setattr(block_sample, "SAMPLE_ROWS", 5000)
    values = np.random.default_rng(0).random((20_000, 3), np.float32)
    ooc_boost.ingest((values, values[:, 0]), "store", block_rows=1000)
    report = cli("bench-codecs", "store", *TWO_CODECS, "--json").json
    with StoreReader(Path("store")) as store:
        assert block_sample.select_sample_blocks(store) == [2, 7, 12, 17]
    assert report["sampled_rows"] < report["rows"] == 20_000
    assert report["pages"][0]["stored_bytes"] == values.size
    assert report["pages"][0]["disk_seconds"] == values.size / 1e6


def test_the_disk_is_measured_under_its_limit(cli):
    data = write_table(pa.table({"x": [1.0, 2.0], "y": [0, 1]}))
    disk = cli("bench-codecs", *data, "--codec", "lz4", "--read-limit", "30MB", "--json").json["disk"]
    assert disk["origin"] == "limited"
    assert 0 < disk["bytes_per_second"] <= 30e6


@pytest.mark.parametrize(("speed", "expected"), [(50, "zstd:1"), (400, "lz4"), (5000, "none")])
def test_a_faster_disk_gets_a_faster_codec(speed, expected):
    costs = {"none": (1000, 0), "lz4": (500, 0.3), "zstd": (300, 2), "zstd:9": (298, 2)}
    run = TargetRun(10, 1, DiskSpeed(speed, "given"))
    pages, blocks = (
        [
            predict_cost(
                kind,
                parse_codec(name),
                10,
                CodecCost(10, 1000, size, 40 if name == "zstd:9" else 1, seconds, 1),
                run,
            )
            for name, (size, seconds) in costs.items()
        ]
        for kind in ("pages", "blocks")
    )
    assert recommend_codec(pages, blocks).codec == expected


@pytest.mark.filterwarnings("ignore:Glyph 27")
def test_the_costliest_column_leads_and_names_stay_text(cli):
    rng = np.random.default_rng(0)
    columns = {
        "$\\flag$\x1b": rng.random(9000) < 0.01,
        "=1+1": rng.random(9000),
        "@few": rng.integers(0, 16, 9000),
    }
    data = write_table(pa.table({**columns, "y": rng.random(9000)}))
    for _ in range(2):  # The second run replaces the outputs of the first.
        result = cli("bench-codecs", *data, *TWO_CODECS, "--csv", "codecs.csv", "--plot", "codecs.svg")
        assert "Recommended: --codec zstd:1" in result.out
    assert "\x1b" not in result.out
    assert "costliest columns" in Path("codecs.svg").read_text()
    with Path("codecs.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["what"] == "column in pages"]
    assert [row["column"] for row in rows] == ["'=1+1", "'@few", "$\\flag$\x1b"]
    assert float(rows[0]["bytes_per_row"]) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--codec", "gzip"), "one of none, lz4, zstd"),
        (("--block-rows", 1), "at least 256"),
        (("--disk-speed", "fast"), "size such as"),
        (("--csv", "mine.csv"), "--overwrite"),
        (("--plot", "mine.csv"), ".png"),
    ],
)
def test_refusals_come_before_the_work(arguments, cause, cli):
    Path("mine.csv").write_text("x,y\n1,2\n")
    result = cli("bench-codecs", "not-even-looked-at.csv", *arguments)
    assert (result.status, Path("mine.csv").read_text()) == (2, "x,y\n1,2\n")
    assert cause in result.err


def test_rounds_read_less_with_compressed_pins_and_with_a_reused_sample(monkeypatch):
    monkeypatch.setattr(block_sample, "SAMPLE_ROWS", 5000)
    values = np.random.default_rng(0).geometric(0.9, (20_000, 16)).astype(np.float32)
    ooc_boost.ingest((values, values[:, 0] + values[:, 1]), "store", block_rows=1000)
    # The sample stands for 400 million rows.
    monkeypatch.setattr("ooc_boost.api.tuning.TargetRun", lambda _, *rest: TargetRun(400_000_000, *rest))

    def predict_pages(**settings):
        common = {"codecs": ["none", "zstd"], "block_sizes": [1000], "disk_speed": "1MB", "threads": 1}
        return ooc_boost.bench_codecs("store", max_depth=2, **common, **settings).pages

    raw, compressed = predict_pages(memory="8.5GB")
    assert 0 == compressed.read_bytes_per_round < raw.read_bytes_per_round < 2 * raw.stored_bytes
    assert compressed.round_seconds < raw.round_seconds
    for entry in predict_pages(sampling_method="gradient_based", subsample=0.1, resample_interval=8):
        assert entry.read_bytes_per_round == pytest.approx(entry.stored_bytes / 8, rel=0.01)
