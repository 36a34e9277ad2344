import json
import time
from pathlib import Path

import numpy as np
import pytest

import ooc_boost
from ooc_boost.boosting import time_report
from ooc_boost.boosting.forecast.suggestions import Suggestion
from ooc_boost.boosting.trainer import TrainingResult
from ooc_boost.params import Settings
from ooc_boost.pipeline.page_file import ShardStats
from ooc_boost.runtime.messages import is_command_line

SAMPLING = "--sampling-method gradient_based --subsample 0.25 --resample-interval"
SAMPLED = {"sampling_method": "gradient_based", "subsample": 0.25}


def make_shard_times(name, busy, **times):
    defaults = {"bytes_read": 10**9, "reading": 2 * busy, "streamed_bytes": 1 << 30}
    return ShardStats(Path(name), busy=busy, **defaults | times)


@pytest.mark.parametrize(
    ("shards", "given", "bound_by", "words"),
    [
        ([make_shard_times("/a", 10, ring_empty=16)], {}, "disk", ["80%", "/a", SAMPLING, "1.0 GiB more"]),
        (
            [make_shard_times("/a", 10, ring_empty=16, is_cached=True)],
            {},
            "computing",
            ["page cache", "1.0 GiB more"],
        ),
        (
            [make_shard_times("/a", 10, ring_empty=16)],
            {"tree_method": "exact"},
            "disk",
            ["--tree-method hist", SAMPLING],
        ),
        ([make_shard_times("/a", 10, ring_empty=16)], SAMPLED, "disk", [f"{SAMPLING} 5`", "another disk"]),
        (
            [make_shard_times("/a", 2.5), make_shard_times("/b", 10, ring_empty=16)],
            {},
            "disk",
            ["for /b", "2.5 times", SAMPLING],
        ),
        (
            [make_shard_times("/a", 0.5), make_shard_times("/b", 10, ring_empty=16)],
            {},
            "disk",
            ["10.5 times as fast"],
        ),
        ([make_shard_times("/a", 1, ring_empty=8, decoding=9)], {}, "decoding", ["lighter codec"]),
        ([make_shard_times("/a", 1, ring_empty=1)], {}, "computing", ["More cores"]),
        # Loading pinned pages once is no reason to change anything about the disk.
        ([make_shard_times("/a", 5, ring_empty=9, streamed_bytes=0)], {}, "computing", ["first"]),
        ([], {}, "computing", ["More cores"]),
    ],
)
def test_the_advice_matches_the_bottleneck(shards, given, bound_by, words, monkeypatch):
    monkeypatch.setattr(time_report, "count_usable_cores", lambda: 2)
    result = TrainingResult(seconds=10, thread_count=2, shards=shards)
    with is_command_line.set(True):
        report = time_report.build_time_report(result, Settings.read(given))
    assert report["bound_by"] == bound_by
    assert [word for word in words if word not in report["advice"]] == []
    assert json.loads(json.dumps(report)) == report


def test_the_advice_repeats_the_forecast_with_the_names_of_the_caller():
    suggestion = Suggestion({"memory": "900MiB"}, "--memory 900MiB", False, True, 1.5, 150)
    shards = [make_shard_times("/a", 10, ring_empty=8)]
    result = time_report.AdvisedResult(seconds=10, shards=shards, suggestions=[suggestion])
    advice = time_report.build_time_report(result, Settings.read({}))["advice"]
    assert 'With `memory="900MiB"`: 1.5 s a round' in advice
    assert "--" not in advice


def test_compiling_does_not_hide_a_slow_disk():
    result = TrainingResult(
        seconds=22, compile_seconds=20, shards=[make_shard_times("/a", 2, ring_empty=1.5)]
    )
    first, _, last = time_report.format_time_report(result, Settings.read({}))
    assert "20 s preparing kernels, 500 ms computing" in first
    assert "waited on the disk for 75%" in last


def test_spilled_row_state_and_idle_cores_are_named(monkeypatch):
    monkeypatch.setattr(time_report, "count_usable_cores", lambda: 8)
    settings = Settings.read({"threads": 2})
    assert (
        "threads=8" in time_report.format_time_report(TrainingResult(seconds=9, thread_count=2), settings)[-1]
    )
    assert (
        "3.0 MiB of row state"
        in time_report.format_time_report(TrainingResult(seconds=9, spilled_bytes=3 << 20), settings)[-1]
    )
    assert time_report.format_time_report(TrainingResult(), settings) == []


@pytest.fixture
def store():
    values = np.random.default_rng(0).random((40_000, 4), np.float32)
    store = ooc_boost.ingest((values, values[:, 0]), "store", shard=["fast", "slow"], block_rows=5000)
    ooc_boost.train(store, rounds=1)
    return store


def test_a_run_that_waits_for_a_limited_shard_says_so(store, cli):
    Path("limit.toml").write_text('[[shard]]\npath = "slow"\nread_limit = "0.4MB"\n')
    result = cli(
        "train", "store", "--model", "m.json", "--rounds", 1, "--config", "limit.toml", "--no-pin-pages"
    )
    *_, fast, slow, change, _score = result.err.splitlines()
    assert "limited" not in fast
    assert "(limited to 0.4 MB/s)" in slow
    assert f"most of all for {Path('slow').resolve()}." in change
    assert SAMPLING in change


def test_the_read_limit_holds_for_blocks_too(store):
    shard_bytes = max(
        sum(path.stat().st_size for path in Path(name).glob("*/blocks-*")) for name in ("fast", "slow")
    )
    started = time.monotonic()
    ooc_boost.train(store, rounds=0, max_bin=16, read_limit=2 * shard_bytes)
    assert time.monotonic() - started > 0.35
