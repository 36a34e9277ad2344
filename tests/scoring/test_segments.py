"""`evaluate(by=..., baseline=...)` against pandas' groupby and scikit-learn."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score, root_mean_squared_error

import ooc_boost
from ooc_boost import OocBoostWarning, Rows
from ooc_boost.errors import InputError
from ooc_boost.scoring import segment_keys

FEATURES = ["x", "size", "town", "day"]
METRICS = ["auc", "logloss"]
ignore_unmatched = pytest.mark.filterwarnings("ignore:.*match none of the model's categories")


def make_frame(row_count=3000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=row_count).astype(np.float32),
            "size": np.where(rng.random(row_count) < 0.2, np.nan, rng.integers(1, 5, row_count)),
            "town": rng.choice(np.array(["Oslo", "Rome", "Lima", None]), row_count),
            "day": pd.Timestamp("2025-01-01") + pd.to_timedelta(rng.integers(0, 150, row_count), "D"),
            "channel": rng.choice(np.array(["web", "shop", None]), row_count),
            "amount": rng.exponential(size=row_count).astype(np.float32),
            "tier": rng.choice([2, 10, 33], row_count),
            "w": rng.uniform(0.5, 2, row_count).astype(np.float32),
        }
    )
    frame["signup"] = frame.day - pd.Timedelta(days=400)
    signal = frame.x + (frame.town == "Oslo") + frame["size"].isna() + (frame.channel == "web")
    frame["y"] = (signal + (frame.day.dt.month == 2) + rng.logistic(size=row_count) > 1).astype(int)
    return frame


def train_on(frame, features=FEATURES, **settings):
    roles = {"label": "y", "weight": "w"} | settings
    columns = [*features, *(roles[role] for role in ("label", "weight", "offset") if roles.get(role))]
    return ooc_boost.train(frame[columns], **{"rounds": 5, "max_depth": 4, "threads": 1} | roles)


@pytest.fixture(scope="module")
def frame():
    return make_frame()


@pytest.fixture(scope="module")
def model(frame):
    return train_on(frame)


def save_as(form, frame):
    if form == "frame":
        return frame
    if form == "store":
        return ooc_boost.ingest(frame, "store", label="y", weight="w", block_rows=700)
    path = f"data.{form}"
    frame.to_csv(path, index=False) if form == "csv" else frame.to_parquet(path, row_group_size=700)
    return path


def compute_scores(rows, probability):
    probability = probability[rows.index].astype(float)
    scores = (score(rows.y, probability, sample_weight=rows.w) for score in (roc_auc_score, log_loss))
    return dict(zip(METRICS, scores, strict=True)), np.average(probability, weights=rows.w)


def assert_segments_match(result, frame, keys, probability, baseline_probability=None):
    groups = [rows for _, rows in frame.groupby(keys, dropna=False, observed=True)]
    for segment, rows in zip([*result.segments, result], [*groups, frame], strict=True):
        metrics, predicted = compute_scores(rows, probability)
        assert segment.rows == len(rows)
        assert segment.metrics == pytest.approx(metrics, abs=2e-5)
        assert segment.actual == pytest.approx(np.average(rows.y, weights=rows.w))
        assert segment.predicted == pytest.approx(predicted)
        if baseline_probability is not None:
            metrics, predicted = compute_scores(rows, baseline_probability)
            assert segment.baseline_metrics == pytest.approx(metrics, abs=2e-5)
            assert segment.baseline_predicted == pytest.approx(predicted)


def cut_deciles(values):
    cuts = np.quantile(values, np.arange(1, 10) / 10, method="inverted_cdf")
    return pd.cut(values, [-np.inf, *cuts, np.inf])


@pytest.mark.parametrize("form", ["frame", "parquet", "csv", "store"])
def test_segments_of_every_kind_of_column(frame, model, form):
    data, probability = save_as(form, frame), model.predict(frame)
    cases = {
        "town": (frame.town, ["Lima", "Oslo", "Rome", None]),
        "channel": (frame.channel, ["shop", "web", None]),
        "size": (frame["size"], [1, 2, 3, 4, None]),
        "tier": (frame.tier, [2, 10, 33]),
        "day": (frame.day.dt.to_period("M"), [f"2025-0{month}" for month in range(1, 6)]),
        "signup": (
            frame.signup.dt.to_period("M"),
            ["2023-11", "2023-12", *(f"2024-0{n}" for n in range(1, 5))],
        ),
        **{name: (cut_deciles(frame[name]), None) for name in ("x", "amount", "w")},
    }
    for name, (keys, expected_values) in cases.items():
        result = model.evaluate(data, by=name, eval_metric=METRICS)
        assert_segments_match(result, frame, keys, probability)
        if expected_values is not None:
            assert [segment.value for segment in result.segments] == expected_values
    by_label = model.evaluate(data, by="y", eval_metric="auc").segments
    assert [(segment.value, segment.actual) for segment in by_label] == [(0, 0), (1, 1)]
    assert np.isnan(by_label[0].metrics["auc"])


@pytest.mark.parametrize("form", ["csv", "store"])
def test_segments_of_selected_rows(frame, model, form):
    baseline = train_on(frame, ["amount", "channel"])
    result = model.evaluate(
        save_as(form, frame), by="tier", baseline=baseline, where="tier > 2", eval_metric=METRICS
    )
    rows = frame[frame.tier > 2]
    assert_segments_match(result, rows, rows.tier, model.predict(frame), baseline.predict(frame))


def test_max_segments_keeps_the_frequent_texts_and_chooses_the_period(frame, model):
    frame = frame.assign(code=np.repeat(["d", "c", "b", "a"], [1500, 200, 1000, 300]))
    segments = model.evaluate(frame, by="code", max_segments=2).segments
    assert [(segment.name, segment.rows) for segment in segments] == [
        ("b", 1000),
        ("d", 1500),
        ("(2 others)", 500),
    ]
    days = model.evaluate(frame, by="day", max_segments=150).segments
    assert [segment.name for segment in days] == sorted(set(frame.day.dt.strftime("%Y-%m-%d")))
    assert [segment.name for segment in model.evaluate(frame, by="signup", max_segments=2).segments] == [
        "2023",
        "2024",
    ]


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_codes_and_large_integers_keep_their_spelling(frame, model, form):
    frame = frame.assign(key=2**60 + frame.tier, zip=frame.tier.map("{:05}".format), flag=frame.x > 0)
    data = save_as(form, frame)
    for name in ("key", "zip", "flag"):
        names = [segment.name.lower() for segment in model.evaluate(data, by=name).segments]
        assert names == sorted(set(frame[name].astype(str).str.lower()))


def test_too_many_distinct_cells_must_be_numbers(frame, model, monkeypatch, thresholds):
    frame = frame.assign(user=[f"u{index}" for index in frame.index])
    data = save_as("csv", frame)
    expected = model.evaluate(data, by="amount")
    monkeypatch.setattr(segment_keys, "MAX_TEXT_COUNT", 100)
    monkeypatch.setattr("ooc_boost.scoring.scheduler.TRAVERSALS_PER_TASK", 1)
    assert model.evaluate(data, by="amount") == expected
    with pytest.raises(InputError, match="'user' has over 100 distinct texts"):
        model.evaluate(data, by="user")


def test_spilled_segments_equal_those_in_memory(model, thresholds):
    frame = make_frame(150_000, seed=1)
    result = model.evaluate(frame, by="channel", eval_metric=METRICS, threads=1)
    assert_segments_match(result, frame, frame.channel, model.predict(frame))
    thresholds(spool_bytes=1000, batch_rows=7777)
    assert model.evaluate(frame, by="channel", eval_metric=METRICS, threads=3) == result


@pytest.mark.parametrize("spool_bytes", [1000, 1 << 30])
def test_query_groups_are_divided_among_segments(thresholds, spool_bytes):
    rng = np.random.default_rng(0)
    index = np.arange(72_000)
    frame = pd.DataFrame({"x": rng.normal(size=len(index)), "query": index // 12, "side": index % 2})
    frame["y"] = (frame.x + rng.normal(size=len(index)) > 0) | (index % 12 < 2)
    model = ooc_boost.train(
        frame[:1200].astype({"y": int}), label="y", group="query", ignore="side", rounds=3
    )
    thresholds(spool_bytes=spool_bytes)
    segments = model.evaluate(frame, by="side", eval_metric="ndcg@3").segments
    score = model.predict(frame)
    for side, segment in enumerate(segments):
        ranks = (-score[side::2].reshape(-1, 6)).argsort(kind="stable").argsort()
        expected = ndcg_score(frame.y[side::2].to_numpy().reshape(-1, 6), -ranks, k=3, ignore_ties=True)
        assert segment.metrics["ndcg@3"] == pytest.approx(expected)
    assert len(segments) == 2


def test_means_by_class_and_by_quantile(frame):
    model = train_on(frame, label="tier", weight=None, objective="multi:softprob")
    segment = model.evaluate(frame, by="channel", baseline=model[:1]).segments[0]
    rows = frame[frame.channel == "shop"]
    assert segment.actual == pytest.approx(rows.tier.astype(str).value_counts(normalize=True).to_dict())
    assert list(segment.predicted.values()) == pytest.approx(model.predict(rows).mean(axis=0), rel=1e-5)
    assert segment.baseline_metrics["mlogloss"] == pytest.approx(log_loss(rows.tier, model[:1].predict(rows)))
    model = train_on(
        frame, label="amount", weight=None, objective="reg:quantileerror", quantile_alpha=[0.1, 0.9]
    )
    segment = model.evaluate(frame, by="channel").segments[0]
    expected = dict(zip(["0.1", "0.9"], model.predict(rows).mean(axis=0), strict=True))
    assert segment.predicted == pytest.approx(expected, rel=1e-5)


def test_features_without_names():
    rng = np.random.default_rng(0)
    matrix = rng.integers(0, 3, (600, 4)).astype(float)
    label = matrix @ [1, 2, 0, 3] + rng.normal(size=600)
    dump_svmlight_file(matrix, label, "data.libsvm")
    model = ooc_boost.train("data.libsvm", rounds=3, absent="zero")
    baseline = ooc_boost.train((matrix, label), rounds=1)
    for data in ("data.libsvm", Rows(matrix, label)):
        for value, segment in enumerate(model.evaluate(data, by="f2").segments):
            rows = matrix[:, 2] == value
            assert (segment.value, segment.rows) == (value, rows.sum())
            expected = root_mean_squared_error(label[rows], model.predict(matrix[rows]))
            assert segment.metrics["rmse"] == pytest.approx(expected)
        assert model.evaluate(data, baseline=baseline).baseline_metrics == baseline.evaluate(data).metrics
        with pytest.raises(InputError, match="no named columns"):
            model.evaluate(data, by="town")


@pytest.mark.parametrize("form", ["frame", "parquet", "csv", "store"])
def test_a_baseline_with_other_features_and_vocabularies(frame, model, form):
    baseline = train_on(frame[frame.town != "Lima"], ["channel", "town", "amount", "size", "x"], missing=2)
    data = save_as(form, frame)
    with pytest.warns(OocBoostWarning, match="'town'"):
        baseline_probability = baseline.predict(frame)
    with pytest.warns(OocBoostWarning, match="Baseline: .*'town'"):
        result = model.evaluate(data, by="channel", baseline=baseline, eval_metric=METRICS)
    assert_segments_match(result, frame, frame.channel, model.predict(frame), baseline_probability)
    assert result.features == model.evaluate(data).features


@ignore_unmatched
def test_a_baseline_on_sparse_blocks(frame):
    is_present = np.random.default_rng(0).random((len(frame), 5)) < 0.1
    columns = ["x", "size", "town", "channel", "amount"]
    frame = frame[columns].where(is_present).assign(y=frame.y, w=frame.w)
    model = train_on(frame[frame.town != "Lima"], ["x", "town"])
    baseline = train_on(frame, ["channel", "amount", "town"])
    result = model.evaluate(save_as("store", frame), by="size", baseline=baseline, eval_metric=METRICS)
    assert_segments_match(result, frame, frame["size"], model.predict(frame), baseline.predict(frame))
    assert result.features == model.evaluate(frame).features


def test_an_iterator_is_read_once_and_each_model_keeps_its_offset(frame, model):
    baseline = train_on(frame, ["x"], offset="amount")
    for first, second in (model, baseline), (baseline, model):
        result = first.evaluate(iter([frame[:1000], frame[1000:]]), baseline=second)
        assert result.metrics == first.evaluate(frame).metrics
        assert result.baseline_metrics == second.evaluate(frame).metrics


def test_refusals(frame, model):
    cases = [
        ({"by": "chanel"}, "no column 'chanel', which `by` names.*channel"),
        ({"by": ["town"]}, "name of one column"),
        ({"by": "town", "max_segments": 1}, "from 2 to 1,000"),
        ({"max_segments": 5}, "no segments without"),
        ({"baseline": 3}, "must be a Model"),
        ({"baseline": train_on(frame, categorical="size")}, "'size' is of the kind number"),
        ({"baseline": train_on(frame.assign(y=frame.y + 1))}, "different classes"),
        ({"baseline": train_on(frame, label="tier", objective="multi:softprob")}, "the baseline has 3"),
        ({"baseline": ooc_boost.train((frame[["x"]].to_numpy(), frame.y), rounds=1)}, "named features"),
    ]
    for arguments, message in cases:
        with pytest.raises(InputError, match=message):
            model.evaluate(frame, **arguments)
    with pytest.raises(InputError, match="nested values"):
        model.evaluate(frame.assign(tags=[[1]] * len(frame)), by="tags")
    with pytest.raises(InputError, match="has no feature 'tier'"):
        model.evaluate(save_as("store", frame.drop(columns="tier")), by="tier")


@ignore_unmatched
@pytest.mark.parametrize("form", ["frame", "csv", "store"])
def test_missing_and_unmatched_shares(frame, form):
    model = train_on(frame, max_categories=2)
    rare_town = frame.town.value_counts().index[-1]
    drifted = frame.assign(
        x=frame.x.mask(frame.index % 2 == 0), town=frame.town.mask(frame.index < 300, "Bern")
    )
    features = model.evaluate(save_as(form, drifted)).features
    assert [feature.name for feature in features[:2]] == ["x", "town"]
    for feature in features:
        assert feature.missing == drifted[feature.name].isna().mean()
        assert feature.training_missing == frame[feature.name].isna().mean()
    assert features[1].unmatched == drifted.town.isin([rare_town, "Bern"]).mean()
    assert features[1].training_unmatched == (frame.town == rare_town).mean()


def test_the_command_prints_the_metrics_first_and_then_tables(cli, frame, model):
    model.save("new.json")
    model[:1].save("old.json")
    command = "eval", "new.json", save_as("parquet", frame), "--by", "town", "--baseline", Path("old.json")
    expected = model.evaluate(frame, by="town", baseline=model[:1])
    summary, segments, features = cli(*command).out.split("\n\n")
    assert summary == f"logloss {expected.metrics['logloss']:.6g}\nrows 3000"
    assert [line.split()[0] for line in segments.splitlines()] == [
        "town",
        "Lima",
        "Oslo",
        "Rome",
        "(missing)",
        "(all)",
    ]
    assert {line.split()[0] for line in features.splitlines()} == {"feature", "size", "town"}
    assert cli(*command, "--json").json["segments"] == [vars(segment) for segment in expected.segments]


def test_the_text_for_wide_data_is_short(cli):
    rng = np.random.default_rng(0)
    matrix = (rng.random((500, 40)) < 0.3).astype(float)
    dump_svmlight_file(matrix, matrix.sum(axis=1), "data.libsvm")
    ooc_boost.train("data.libsvm", rounds=5, model="m.json")
    assert len(cli("eval", "m.json", "data.libsvm").out.splitlines()) == 15
    for feature in cli("eval", "m.json", "data.libsvm", "--json").json["features"]:
        expected = (matrix[:, int(feature["name"][1:])] == 0).mean()
        assert feature["missing"] == feature["training_missing"] == expected
