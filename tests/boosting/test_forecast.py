"""The forecast, with fixed compute timings or under a read limit, so that no assertion depends on a clock."""

from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

import ooc_boost
from ooc_boost.boosting.forecast import block_sample, disk_rates, run_start, traffic, trials
from ooc_boost.boosting.forecast.cost_model import RoundCost, choose_resample_interval
from ooc_boost.boosting.forecast.trials import RoundTiming
from ooc_boost.errors import StoreError
from tests.datasets import get_comparable_trees

ROW_COUNT = 400_000
PAGE_BYTES = 8 * ROW_COUNT  # Uniform values do not compress.
RATE = 10_000  # so low that compute time does not matter
COMMON = {"max_depth": 3, "threads": 1, "memory": "1GiB"}
SLOW_DISK = {**COMMON, "pin_pages": False, "read_limit": RATE}
SAMPLE = {"sampling_method": "gradient_based", "subsample": 0.25}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    values = np.random.default_rng(0).random((ROW_COUNT, 8), np.float32)
    store = ooc_boost.ingest(
        (values, values[:, :4].sum(axis=1)), tmp_path_factory.mktemp("forecast") / "store", block_rows=4096
    )
    ooc_boost.train(store, rounds=0, threads=1)
    return store


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(block_sample, "SAMPLE_ROWS", 16_000)
    monkeypatch.setattr(trials, "_MAX_TIMED_ROUNDS", 1)
    monkeypatch.setattr("ooc_boost.pipeline.page_file.RateLimiter.wait_until", lambda *_: None)


@pytest.fixture
def fixed_timings(monkeypatch):
    """An unsampled round computes for 100 s on rows and 10 s on nodes."""
    monkeypatch.setattr(trials.Trial, "get_timing", lambda *_, **__: RoundTiming(100, 10, 0, 3, 0))
    monkeypatch.setattr(trials.Trial, "measure_draw_seconds", lambda *_: 0)
    monkeypatch.setattr(trials.Trial, "routing_seconds", 5)


def test_reads_overlap_passes_and_only_the_prefetched_part_overlaps_the_rest():
    assert RoundCost(0, 3, 1).seconds == 4
    assert RoundCost(100, 1, 5).seconds == pytest.approx(105)
    assert RoundCost(100, 1, 5, prefetch_seconds=2).seconds == pytest.approx(103)
    assert RoundCost(100, 1, 5, prefetch_seconds=50).seconds == pytest.approx(100)


@pytest.mark.parametrize(("pass_seconds", "expected"), [(0.5, 2), (5.2, 6), (23, 16), (60, 40), (1e6, 256)])
def test_the_interval_is_the_smallest_that_hides_the_disk(pass_seconds, expected):
    assert choose_resample_interval(pass_seconds, 1) == expected


@pytest.mark.parametrize(
    "settings",
    [{}, {"valid_fraction": 0.2}, SAMPLE, SAMPLE | {"resample_interval": 2}],
    ids=["unsampled", "holdout", "sampled", "resampled"],
)
def test_the_predicted_time_is_that_of_the_bytes_that_training_reads(store, settings):
    forecast = ooc_boost.plan(store, **SLOW_DISK, **settings).time
    rounds = []
    ooc_boost.train(store, rounds=20, callbacks=[rounds.append], **SLOW_DISK, **settings)
    expected = fmean(report.bytes_read for report in rounds[3:-3]) / RATE
    assert (forecast.bound_by, forecast.bytes_per_second) == ("disk", RATE)
    assert forecast.round_seconds == pytest.approx(expected, rel=0.15)


def test_a_trial_scales_the_time_on_rows_and_not_the_rest(store, monkeypatch):
    clock = iter(range(1000))
    counters = iter((index * 0.75, index * 3) for index in range(1000))
    monkeypatch.setattr(
        trials, "time", type("Clock", (), vars(trials.time) | {"perf_counter": clock.__next__})
    )
    monkeypatch.setattr(trials, "_get_loader_counters", lambda _: next(counters))
    forecast = ooc_boost.plan(store, rounds=7, **COMMON).time
    assert forecast.round_seconds == pytest.approx(0.75 * ROW_COUNT / (4 * 4096) + 0.25)
    assert forecast.total_seconds == pytest.approx(7 * forecast.round_seconds)
    assert (forecast.bound_by, forecast.disk_seconds, forecast.suggestions) == ("computing", 0, [])


def test_the_suggestions_are_the_largest_sample_that_fits_and_enough_memory(store, fixed_timings):
    settings = SLOW_DISK | {"read_limit": RATE // 2}
    settings["memory"] = sum(ooc_boost.plan(store, **settings).memory.values())
    sampling, more_memory = ooc_boost.plan(store, **settings).time.suggestions
    assert (sampling.changes_trees, more_memory.changes_trees) == (True, False)
    assert more_memory.settings.keys() == {"pin_pages", "memory"}
    assert ooc_boost.plan(store, **settings | more_memory.settings).bytes_read_per_round == 0
    assert more_memory.round_seconds == pytest.approx(110, rel=0.01)

    def plan_sampled(**changes):
        return ooc_boost.plan(store, **settings | sampling.settings | changes)

    suggested = plan_sampled()
    assert suggested.time.round_seconds == pytest.approx(sampling.round_seconds, rel=0.01)
    assert suggested.time.bound_by == "computing"
    assert plan_sampled(resample_interval=sampling.settings["resample_interval"] - 1).time.bound_by == "disk"
    for subsample, fits in (
        (sampling.settings["subsample"], True),
        (sampling.settings["subsample"] + 0.05, False),
    ):
        granted, preferred = (
            plan_sampled(subsample=subsample, memory=limit).memory["sample"]
            for limit in (settings["memory"], "1GiB")
        )
        assert (granted == preferred) == fits


def test_only_what_exceeds_the_page_cache_is_read_from_the_disk(store, fixed_timings, monkeypatch):
    monkeypatch.setattr(disk_rates, "measure_shard_rates", lambda shards, *_: [1e6] * len(shards))
    settings = COMMON | {"pin_pages": False}
    assert ooc_boost.plan(store, **settings).time.disk_seconds == 0
    assert ooc_boost.plan(store, direct_io=True, **settings).time.disk_seconds == 3 * PAGE_BYTES / 1e6
    monkeypatch.setattr(traffic, "get_available_memory", lambda: 0)
    assert ooc_boost.plan(store, **settings).time.disk_seconds == 3 * PAGE_BYTES / 1e6


def test_spilled_row_state_counts_as_disk_time(store, monkeypatch, thresholds):
    monkeypatch.setattr(disk_rates, "measure_shard_rates", lambda shards, *_: [1e6] * len(shards))
    monkeypatch.setattr(traffic, "get_available_memory", lambda: 0)
    thresholds(optional_training_bytes=0)
    rounds = []
    ooc_boost.train(store, rounds=3, callbacks=[rounds.append], **COMMON)
    expected = (rounds[1].bytes_read + rounds[1].scratch_bytes) / 1e6
    assert rounds[1].scratch_bytes > rounds[1].bytes_read / 3
    assert ooc_boost.plan(store, **COMMON).time.disk_seconds == pytest.approx(expected, rel=0.1)


def test_a_disk_bound_run_prints_the_forecast_and_grows_the_same_trees(store, cli, capsys):
    flags = "--max-depth", 3, "--threads", 1, "--rounds", 2, "--no-pin-pages", "--read-limit", RATE
    dry_run = cli("train", store.path, *flags, "--dry-run").out
    run = cli("train", store.path, *flags, "--model", "m.json").err
    for text in (dry_run, run):
        assert "Predicted: 16 min a round, and 32 min for 2 rounds." in text
        assert "--resample-interval 256`" in text
        assert "With `--pin-pages`" in text
    expected = ooc_boost.train(store, rounds=2, quiet=False, **SLOW_DISK)
    assert 'sampling_method="gradient_based", subsample=0.9' in capsys.readouterr().err
    assert get_comparable_trees(ooc_boost.Model.load("m.json")) == get_comparable_trees(expected)
    assert get_comparable_trees(ooc_boost.train(store, rounds=2, **COMMON)) == get_comparable_trees(expected)


@pytest.mark.parametrize(
    "settings",
    [SLOW_DISK, COMMON | {"quiet": False}, SLOW_DISK | {"quiet": False, "read_limit": "1GB"}],
    ids=["quiet", "pinned", "short"],
)
def test_other_runs_measure_nothing(store, settings, monkeypatch, capsys):
    monkeypatch.setattr(run_start, "create_forecast", lambda *_: pytest.fail("It made a forecast."))
    monkeypatch.setattr(disk_rates, "measure_shard_rates", lambda *_: pytest.fail("It measured a disk."))
    ooc_boost.train(store, rounds=2, **settings)
    assert "Predicted" not in capsys.readouterr().err


def test_a_trial_scores_validation_rows_and_calls_no_custom_function(store, capsys):
    values = np.random.default_rng(1).random((5000, 8), np.float32)
    row_counts = []

    def compute_gradients(margin, label, weight):
        row_counts.append(len(label))
        return margin - label, np.ones_like(label)

    arguments = {"valid": (values, values[:, :4].sum(axis=1)), "custom_objective": compute_gradients}
    expected = ooc_boost.train(store, rounds=1, **arguments, **SLOW_DISK)
    expected_row_count = sum(row_counts)
    model = ooc_boost.train(store, rounds=1, quiet=False, **arguments, **SLOW_DISK)
    assert "Predicted" in capsys.readouterr().err
    assert (model.history, sum(row_counts)) == (expected.history, 2 * expected_row_count)


def test_a_failed_measurement_fails_neither_the_run_nor_the_plan(store, monkeypatch):
    def raise_disk_full(*_):
        raise StoreError("The disk is full.")

    monkeypatch.setattr(trials, "build_training_data", raise_disk_full)
    assert ooc_boost.train(store, rounds=1, quiet=False, **SLOW_DISK).n_rounds == 1
    with pytest.warns(ooc_boost.OocBoostWarning, match="cannot be predicted. The disk is full"):
        assert ooc_boost.plan(store, **SLOW_DISK).time is None


@pytest.mark.parametrize(
    "method",
    [{"tree_method": "exact"}, {"tree_method": "approx"}, {"tree_method": "approx", "proposal": "local"}],
    ids=["exact", "global", "local"],
)
def test_other_methods_are_told_to_use_hist_and_leave_no_pages(method, monkeypatch):
    monkeypatch.setattr(block_sample, "SAMPLE_ROWS", 2000)
    values = np.random.default_rng(0).random((10_000, 3), np.float32)
    store = ooc_boost.ingest((values, values[:, 0]), "store", block_rows=500)
    before = set(Path().rglob("*"))
    plan = ooc_boost.plan(store, **method, **SLOW_DISK)
    assert (plan.rows, plan.sampled_rows) == (10_000, 2000)
    assert plan.time.suggestions[0].flags.startswith("--tree-method hist --sampling-method gradient_based")
    assert set(Path().rglob("*")) == before


def test_the_total_includes_the_rounds_on_all_rows(store):
    settings = SLOW_DISK | SAMPLE | {"resample_interval": 2, "rounds": 20, "full_rounds": 5}
    forecast = ooc_boost.plan(store, **settings).time
    shards = ooc_boost.train(store, **settings).timing["shards"]
    assert forecast.total_seconds == pytest.approx(shards[0]["bytes_read"] / RATE, rel=0.1)


def test_the_suggestion_for_a_forest_can_be_trained(store):
    settings = SLOW_DISK | {"num_parallel_tree": 2, "rounds": 2}
    sampling, _ = ooc_boost.plan(store, **settings).time.suggestions
    assert "resample_interval" not in sampling.settings
    assert ooc_boost.train(store, **settings | sampling.settings).n_rounds == 2
