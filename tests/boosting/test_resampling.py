"""One sample serves several rounds, and its trees still depend on the parameters alone."""

import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import ooc_boost
from ooc_boost.boosting import memory_plan
from ooc_boost.boosting.resampling import Resampling
from ooc_boost.errors import InputError
from ooc_boost.gradients.sample_weights import WeightSampler
from ooc_boost.gradients.updater import SAMPLE_WEIGHT
from ooc_boost.pages import row_offsets
from ooc_boost.params import TrainParams
from ooc_boost.runtime.memory import allocate_memory
from ooc_boost.trees.hist.resampler import RefreshSchedule
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_table

ROW_COUNT = 12_000
RESAMPLED = {"subsample": 0.3, "sampling_method": "gradient_based", "resample_interval": 3, "max_depth": 4}
CASES = {
    "logistic": ({"label": "yes"}, {"valid_fraction": 0.2}),
    "weighted": ({"label": "y", "weight": "w"}, {"colsample_bytree": 0.5, "sampling_method": "uniform"}),
    "multiclass": ({"label": "kind"}, {"objective": "multi:softprob"}),
    "ranking": ({"label": "kind", "group": "query"}, {"valid_fraction": 0.2}),
    "median": ({"label": "y"}, {"objective": "reg:absoluteerror"}),
    "offset": ({"label": "kind", "offset": "w"}, {"objective": "count:poisson"}),
}


@pytest.fixture(autouse=True)
def small_pages(monkeypatch, tmp_path):
    monkeypatch.setattr(row_offsets, "_MIN_PAGE_ROWS", 1500)
    monkeypatch.chdir(tmp_path)


def ingest_table(targets, store="store", **options):
    ignore = get_ignored_columns(*targets.values())
    return ooc_boost.ingest(make_mixed_table(ROW_COUNT), store, ignore=ignore, **targets, **options)


def grant_minimum_memory(monkeypatch):
    monkeypatch.setattr(
        memory_plan,
        "allocate_memory",
        lambda requests, _: allocate_memory(requests, sum(request.min_bytes for request in requests)),
    )


def interrupt_after(round_count):
    def callback(report):
        if report.round > round_count:
            raise KeyboardInterrupt

    return [callback]


@pytest.mark.filterwarnings("ignore:XGBoost may predict differently")
@pytest.mark.parametrize(("targets", "settings"), CASES.values(), ids=CASES)
def test_resources_and_interruptions_change_nothing(monkeypatch, targets, settings):
    settings = RESAMPLED | settings | {"rounds": 8}
    store = ingest_table(targets)
    expected = ooc_boost.train(store, threads=1, **settings)
    for round_count in 2, 6:
        with pytest.raises(KeyboardInterrupt):
            ooc_boost.train(
                store, model="m.json", callbacks=interrupt_after(round_count), pin_pages=False, **settings
            )
    assert Path("m.json.checkpoint").exists()
    grant_minimum_memory(monkeypatch)
    reports = []
    resumed = ooc_boost.train(store, model="m.json", callbacks=[reports.append], threads=3, **settings)
    assert [report.round for report in reports] == [7, 8]
    assert all(report.scratch_bytes for report in reports)
    assert get_comparable_trees(resumed) == get_comparable_trees(expected)
    assert resumed.history == expected.history
    sharded = ingest_table(targets, "sharded", shard=["a=2", "b"], codec="lz4")
    assert get_comparable_trees(ooc_boost.train(sharded, **settings)) == get_comparable_trees(expected)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ooc-")]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_margins_of_sampled_rows_are_the_predictions(monkeypatch, is_sparse):
    """Each label is its row's index, so it identifies a row of the sample."""
    if is_sparse:
        features = scipy.sparse.random_array((ROW_COUNT, 300), density=0.004, format="csr", rng=0).tolil()
        features[:, 0] = np.random.default_rng(0).normal(size=(ROW_COUNT, 1))
        features = features.tocsr()
    else:
        features = make_mixed_table(ROW_COUNT).drop_columns(get_ignored_columns())
    samples = []
    finish_round = Resampling.finish_round

    def record_sample(resampling):
        finish_round(resampling)
        if resampling.scored_rows is resampling.sample_rows:
            state = resampling.sample_rows.state
            samples[:] = [
                np.concatenate([state.read_field(page, name).ravel() for page in range(state.n_pages)])
                for name in ("label", "margin", SAMPLE_WEIGHT)
            ]

    monkeypatch.setattr(Resampling, "finish_round", record_sample)
    model = ooc_boost.train((features, np.arange(ROW_COUNT) * 1.0), rounds=9, **RESAMPLED | {"max_depth": 7})
    labels, margins, weights = samples
    np.testing.assert_array_equal(margins, model.predict(features, margin=True)[labels.astype(int)])
    assert len(labels) == pytest.approx(0.3 * ROW_COUNT, rel=0.06)
    assert weights.sum() == pytest.approx(ROW_COUNT, rel=0.06)


def test_the_pages_are_read_once_in_each_interval():
    store = ingest_table({"label": "yes"})
    reports = []
    model = ooc_boost.train(
        store, rounds=11, pin_pages=False, read_limit="1GB", callbacks=[reports.append], **RESAMPLED
    )
    assert sum(report.passes for report in reports) == 4  # the first draw, and rounds 2 to 10
    page_bytes = ooc_boost.train(store, rounds=1).timing["shards"][0]["bytes_read"]
    assert model.timing["shards"][0]["bytes_read"] == 4 * page_bytes
    assert ooc_boost.plan(store, **RESAMPLED).passes_per_round == 1 / 3


def test_holdout_scores_are_those_of_all_held_out_rows():
    store = ingest_table({"label": "yes"})
    folds = ooc_boost.fold_numbers(store, 3)
    result = ooc_boost.cv(store, folds=3, rounds=7, **RESAMPLED)
    for fold, model in enumerate(result.models):
        expected = model.evaluate(store.subset(folds == fold)).metrics["logloss"]
        assert result.scores["logloss"][fold] == pytest.approx(expected, rel=1e-6)
    model = ooc_boost.train(store, rounds=7, valid_fraction=0.25, fold_by="time", **RESAMPLED)
    expected = model.evaluate(store.subset(slice(9000, None))).metrics["logloss"]
    assert model.scores["holdout-logloss"] == pytest.approx(expected, rel=1e-6)


def test_held_out_labels_do_not_reach_the_trees():
    features = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
    settings = RESAMPLED | {"rounds": 6, "valid_fraction": 0.25, "fold_by": "time"}
    labels = features.sum(axis=1)
    expected = get_comparable_trees(ooc_boost.train((features, labels), **settings))
    labels[9000:] = 50
    assert get_comparable_trees(ooc_boost.train((features, labels), **settings)) == expected


def test_a_continued_model_stops_early():
    store = ingest_table({"label": "yes"})
    initial = ooc_boost.train(store, rounds=2)
    settings = RESAMPLED | {"valid_fraction": 0.2, "early_stopping_rounds": 3, "rounds": 200}
    model = ooc_boost.train(store, init_model=initial, **settings)
    curve = model.history["holdout-logloss"]
    assert 2 < model.n_rounds == 2 + np.argmin(curve) + 1 == 2 + len(curve) - 3


def test_weights_are_unbiased_and_bounded_and_groups_are_whole():
    sampler = WeightSampler(TrainParams(subsample=0.2, sampling_method="gradient_based"))
    grad = np.random.default_rng(0).lognormal(0, 2, (1, 600)).astype(np.float32)
    grad[:, :60] = 0
    for is_group_start in None, np.arange(600) % 6 == 0:
        weights = np.array(
            [sampler.draw_weights(index, 77, grad, grad, is_group_start) for index in range(2000)]
        )
        assert weights.max() <= 20.001
        np.testing.assert_allclose(weights.mean(axis=0), 1, atol=0.4)
        assert weights.mean() == pytest.approx(1, abs=0.02)
        assert (weights[:, 60:] > 0).mean() == pytest.approx(0.2, abs=0.01)
        assert (weights[:, grad.argmax()] == 1).all()
    assert np.ptp(weights.reshape(2000, 100, 6), axis=2).max() == 0


@pytest.mark.parametrize("pages", [range(2), range(5, 16)])
def test_the_draw_round_is_the_last_refresh(pages):
    schedule = RefreshSchedule(4, range(3, 20), pages)
    last_draws = [3] * len(pages)
    for round_index in schedule.rounds:
        assert [schedule.get_draw_round(page, round_index) for page in range(len(pages))] == last_draws
        for page in schedule.get_pages(round_index):
            last_draws[page] = round_index
    assert min(last_draws) >= 15


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"subsample": 1}, "subsample"),
        ({"tree_method": "approx"}, "hist"),
        ({"tree_method": "exact"}, "hist"),
    ],
)
def test_an_interval_needs_hist_and_a_sample(settings, message):
    with pytest.raises(InputError, match=f"resample_interval.*{message}"):
        ooc_boost.train("absent.parquet", label="y", **RESAMPLED | settings)


@pytest.mark.parametrize("interval", [1, 3])
def test_full_rounds_use_all_rows_and_resume(interval):
    store = ingest_table({"label": "yes"})
    settings = RESAMPLED | {"resample_interval": interval, "rounds": 7, "full_rounds": 2, "pin_pages": False}
    reports = []
    model = ooc_boost.train(store, callbacks=[reports.append], **settings)
    assert [report.passes >= 4 for report in reports] == [False] * 5 + [True] * 2
    assert model.timing["seconds"] == pytest.approx(sum(report.seconds for report in reports))
    sampled = ooc_boost.train(store, **settings | {"rounds": 5, "full_rounds": 0})
    continued = ooc_boost.train(store, init_model=sampled, rounds=2, max_depth=4)
    np.testing.assert_allclose(model.predict(store), continued.predict(store), atol=1e-6)
    for round_count in 3, 5, 6:
        with pytest.raises(KeyboardInterrupt):
            ooc_boost.train(store, model="m.json", callbacks=interrupt_after(round_count), **settings)
    assert get_comparable_trees(ooc_boost.train(store, model="m.json", **settings)) == get_comparable_trees(
        model
    )


def test_full_rounds_start_where_early_stopping_would_end_the_run():
    store = ingest_table({"label": "yes"})
    settings = RESAMPLED | {
        "valid_fraction": 0.2,
        "early_stopping_rounds": 3,
        "rounds": 500,
        "pin_pages": False,
    }
    sampled_curve = ooc_boost.train(store, **settings).history["holdout-logloss"]
    reports = []
    model = ooc_boost.train(store, full_rounds=50, callbacks=[reports.append], **settings)
    curve = model.history["holdout-logloss"]
    assert curve[: len(sampled_curve)] == sampled_curve
    assert min(report.passes for report in reports[len(sampled_curve) :]) >= 4
    assert model.n_rounds == np.argmin(curve) + 1
    assert len(curve) == max(model.n_rounds, len(sampled_curve)) + 3


@pytest.mark.parametrize("shard_count", [2, 3, 4])
@pytest.mark.parametrize("interval", [3, 8, 16])
def test_each_round_reads_from_all_shards(interval, shard_count):
    schedule = RefreshSchedule(interval, range(100), range(interval * 120))
    for round_index in range(1, interval + 1):
        page_counts = np.bincount(
            np.array(schedule.get_pages(round_index)) % shard_count, minlength=shard_count
        )
        np.testing.assert_allclose(page_counts, 120 / shard_count, rtol=0.25)
