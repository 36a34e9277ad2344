import re

import numpy as np
import pytest
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

from ooc_boost.data.batch import Strings
from ooc_boost.errors import InputError, MemoryLimitError, StoreError
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.scoring import Scorer, evaluate_batches
from ooc_boost.scoring.spool import KeyedMargins, regroup_into_chunks
from tests.model.forests import make_random_ensemble, make_random_values, to_dense
from tests.scoring.streams import MEMORY, split_into_batches


@pytest.fixture
def evaluate(workers, tmp_path):
    def evaluate(model, source_batches, metrics=(), **options):
        defaults = {"workers": workers, "memory": MEMORY, "scratch": tmp_path / "scratch"}
        return evaluate_batches(model, source_batches, metrics, **defaults | options)

    return evaluate


def min_memory(evaluate, model, metrics):
    with pytest.raises(MemoryLimitError) as refusal:
        evaluate(model, [], metrics, memory=0)
    return int(re.search(r"(\d+)MiB", str(refusal.value))[1]) << 20


def test_metrics_do_not_depend_on_memory_threads_or_batches(rng, evaluate, tmp_path):
    scorer, n_rows = Scorer(make_random_ensemble(rng, "binary:logistic", classes=(-1.0, 1.0))), 200_000
    rows = to_dense(make_random_values(rng, n_rows, 5))
    probability = scorer.predict(rows.values).astype(float)
    label = np.where(rng.random(n_rows) < probability, 1.0, -1.0)
    targets, names = {"label": label, "weight": rng.random(n_rows, np.float32)}, ["auc", "logloss"]
    result = evaluate(scorer, split_into_batches(rows, 50_000, **targets), names)
    assert result.rows == n_rows
    expected = [
        score(label, probability, sample_weight=targets["weight"]) for score in (roc_auc_score, log_loss)
    ]
    assert result.metrics == pytest.approx(dict(zip(names, expected, strict=True)), abs=1e-5)
    assert not (tmp_path / "scratch").exists()

    memory = min_memory(evaluate, scorer, names)
    with ThreadPool(1) as one:
        assert (
            evaluate(scorer, split_into_batches(rows, 7777, **targets), names, workers=one, memory=memory)
            == result
        )
    assert list((tmp_path / "scratch").iterdir()) == []

    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="--scratch"):
        evaluate(
            scorer, split_into_batches(rows, 7777, **targets), names, memory=memory, scratch=tmp_path / "file"
        )


def test_the_default_metric_on_text_labels(rng, evaluate):
    scorer, values = Scorer(make_random_ensemble(rng, "multi:softprob")), make_random_values(rng, 300, 5)
    codes = rng.integers(3, size=300)
    source_batches = split_into_batches(
        to_dense(values), 70, label=codes * 1.0, label_names=Strings.from_iterable([b"c", b"b", b"a"])
    )
    expected = log_loss(2 - codes, scorer.predict(values))
    assert evaluate(scorer, source_batches).metrics == pytest.approx({"mlogloss": expected}, rel=1e-5)


def test_groups_that_span_batches_are_whole(rng, evaluate):
    scorer, values = (
        Scorer(make_random_ensemble(rng, "rank:ndcg", n_rounds=40)),
        make_random_values(rng, 600, 5),
    )
    label = rng.integers(2, size=600) * 1.0
    source_batches = split_into_batches(
        to_dense(values), 7, label=label, group=np.arange(600, dtype=np.uint64) // 30
    )
    expected = ndcg_score(label.reshape(-1, 30), scorer.predict(values).reshape(-1, 30), k=5)
    assert evaluate(scorer, source_batches, ["ndcg@5"]).metrics == pytest.approx(
        {"ndcg@5": expected}, rel=1e-5
    )


@pytest.mark.parametrize("part_rows", [1, 3, 10, 100])
def test_chunks_end_at_the_last_group_that_fits(part_rows):
    keys = np.repeat([5, 1, 7, 2, 3, 9], [4, 6, 10, 1, 5, 5])
    rows = KeyedMargins(np.arange(31.0)[None], np.arange(31.0), None, keys)
    parts = [rows.cut(start, start + part_rows) for start in range(0, 31, part_rows)]
    chunks = list(regroup_into_chunks(parts, 10))
    assert [chunk.group_starts.tolist() for chunk in chunks] == [[0, 4, 10], [0, 10], [0, 1, 6], [0, 5]]
    assert np.concatenate([chunk.margin[0] for chunk in chunks]).tolist() == list(range(31))
    with pytest.raises(InputError, match="query group has more than"):
        list(regroup_into_chunks(parts, 9))


def test_an_unknown_label_is_placed(rng, evaluate):
    ensemble = make_random_ensemble(rng, "binary:logistic", classes=(0.0, 1.0))
    label = np.zeros(100)
    label[[41, 90]] = 2
    source_batches = list(split_into_batches(to_dense(make_random_values(rng, 100, 5)), 30, label=label))
    with pytest.raises(InputError, match="Row 42: the label 2 is not one"):
        evaluate(ensemble, source_batches)
    with pytest.raises(InputError, match="line 43: the label 2"):
        evaluate(
            ensemble,
            source_batches,
            locate=lambda source_batch, row: f"line {source_batch.first_row + row + 2}",
        )


@pytest.mark.parametrize(
    ("n_rows", "targets", "metric", "message"),
    [
        (0, {}, "rmse", "no rows"),
        (2, {}, "rmse", "no labels"),
        (2, {"label": np.ones(2)}, "ndcg", "needs query groups"),
        (2, {"label": np.ones(2)}, "merror", "does not fit a regression model"),
        (2, {"label": np.full(2, 5.0)}, "logloss", "needs labels from 0 to 1"),
    ],
)
def test_refusals(rng, evaluate, n_rows, targets, metric, message):
    with pytest.raises(InputError, match=message):
        evaluate(
            make_random_ensemble(rng),
            split_into_batches(to_dense(np.zeros((n_rows, 5))), 5, **targets),
            [metric],
        )
