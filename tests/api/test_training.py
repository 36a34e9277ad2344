import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numba
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import ooc_boost
from ooc_boost import CustomMetric, Model, Rows, ingest, train
from ooc_boost.errors import InputError
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_matrix, make_mixed_table

MATRIX, SIGNAL = make_mixed_matrix(1500)
TABLE = make_mixed_table(1500).drop_columns(get_ignored_columns("y"))


def as_sparse(matrix):
    rows, columns = np.nonzero(~np.isnan(matrix))
    return scipy.sparse.csr_array((matrix[rows, columns], (rows, columns)), matrix.shape)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (np.asfortranarray(MATRIX), SIGNAL.tolist()),
        lambda: Rows(as_sparse(MATRIX), SIGNAL),
        lambda: Rows(as_sparse(MATRIX).tocsc(), SIGNAL),
        lambda: ((MATRIX[start : start + 400], SIGNAL[start : start + 400]) for start in range(0, 1500, 400)),
        lambda: Rows(pa.table({f"c{index}": column for index, column in enumerate(MATRIX.T)}), SIGNAL),
        lambda: ingest((MATRIX, SIGNAL), "store"),
        lambda: ingest((MATRIX, SIGNAL), "store").path,
    ],
    ids=["fortran", "csr", "csc", "iterator", "table", "store", "path"],
)
def test_every_form_of_a_matrix_gives_the_same_trees(make):
    assert get_comparable_trees(train(make(), rounds=3)) == get_comparable_trees(
        train((MATRIX, SIGNAL), rounds=3)
    )


@pytest.mark.parametrize(
    "make",
    [
        TABLE.to_pandas,
        lambda: TABLE.to_reader(300),
        lambda: iter(TABLE.to_batches(400)),
        lambda: pq.write_table(TABLE, "t.parquet") or "t.parquet",
    ],
    ids=["pandas", "stream", "batches", "file"],
)
def test_every_form_of_a_table_trains_validates_and_predicts_alike(make):
    expected, model = (
        train(factory(), label="y", valid=factory(), rounds=3) for factory in (lambda: TABLE, make)
    )
    assert get_comparable_trees(model) == get_comparable_trees(expected)
    assert model.history == expected.history
    assert (model.predict(make()) == expected.predict(TABLE)).all()
    assert model.evaluate(make()).metrics["rmse"] == pytest.approx(model.scores["valid-rmse"])


def test_a_store_is_scored_like_its_source_whatever_the_order_of_its_columns():
    model = train(TABLE, label="y", rounds=3)
    store = ingest(TABLE.select(TABLE.column_names[::-1]), "store", label="y", block_rows=400)
    assert (model.predict(store) == model.predict(TABLE)).all()
    mask = np.arange(1500) % 7 == 3
    assert (model.predict(store.subset(mask)) == model.predict(TABLE)[mask]).all()
    assert model.evaluate(store.subset(slice(900, None))) == model.evaluate(TABLE[900:])
    with pytest.raises(InputError, match="'city' is missing"):
        model.predict(ingest(TABLE.drop_columns("city"), "other", label="y"))


def test_a_mostly_null_store_keeps_its_categories_when_scored():
    sparse_columns = {f"gap{index}": np.where(np.arange(1500) == index, 1.0, np.nan) for index in range(60)}
    table = pa.table({**sparse_columns, **{name: TABLE[name] for name in ("city", "y")}})
    model = train(table, label="y", rounds=2)
    store = ingest(table[::-1], "store", label="y")
    assert (model.predict(store.subset(slice(700))) == model.predict(table[::-1][:700])).all()
    again = train(table, label="y", rounds=2, valid=store.subset(slice(700)))
    assert again.scores["valid-rmse"] == pytest.approx(model.evaluate(table[800:]).metrics["rmse"])


def test_callbacks_receive_each_round_and_can_stop():
    reports = []
    callbacks = [lambda report: report.round == 3, reports.append]
    model = train((MATRIX, SIGNAL), valid={"test": (MATRIX, SIGNAL)}, callbacks=callbacks)
    assert [report.round for report in reports] == [1, 2, 3]
    assert [report.metrics["test-rmse"] for report in reports] == model.history["test-rmse"]
    assert model.n_rounds == 3


def test_a_custom_objective_and_metrics_equal_the_built_in_ones():
    def compute_gradients(margin, label, weight):
        return margin - label, np.ones_like(label)

    def compute_error(prediction, label, weight):
        return abs(prediction - label)

    data = (MATRIX, SIGNAL)
    common = {"rounds": 3, "base_score": 0.5}
    root = CustomMetric(lambda *rows: compute_error(*rows) ** 2, "root", finish=np.sqrt)
    custom = train(
        data, valid=data, custom_objective=compute_gradients, custom_metrics=[compute_error, root], **common
    )
    built_in = train(data, valid=data, eval_metric=["mae", "rmse"], **common)
    assert custom.predict(MATRIX) == pytest.approx(built_in.predict(MATRIX), abs=1e-4)
    assert custom.history["valid-compute_error"] == pytest.approx(built_in.history["valid-mae"], rel=1e-4)
    assert custom.evaluate(data, custom_metrics=[compute_error]).metrics == pytest.approx(
        {"compute_error": custom.scores["valid-compute_error"]}
    )
    assert custom.history["valid-root"] == pytest.approx(built_in.history["valid-rmse"], rel=1e-4)


@pytest.mark.parametrize("argument", ["custom_objective", "custom_metrics", "callbacks"])
def test_an_error_in_the_users_code_reaches_them_and_leaves_nothing(argument):
    def fail(*_):
        raise ZeroDivisionError

    thread_count = threading.active_count()
    given = fail if argument == "custom_objective" else [fail]
    with pytest.raises(ZeroDivisionError):
        train((MATRIX, SIGNAL), valid=(MATRIX, SIGNAL), scratch="scratch", **{argument: given})
    assert threading.active_count() <= thread_count
    assert not list(Path("scratch").iterdir())


def test_early_stopping_is_remembered_by_the_file():
    model = train((MATRIX, SIGNAL), valid_fraction=0.3, eta=1, early_stopping_rounds=3, model="m.json")
    curve = model.history["holdout-rmse"]
    assert len(curve) == model.n_rounds + 3
    for copy in (model, Model.load("m.json"), pickle.loads(pickle.dumps(model))):
        assert copy.scores == {"holdout-rmse": min(curve)}


def test_continuing_equals_one_long_run_and_the_log_has_each_round_once():
    first = train(TABLE, label="y", rounds=2, model="m.json", log="log")
    for _ in range(2):
        continued = train(TABLE, label="y", rounds=3, init_model=first, log="log")
    assert continued.predict(TABLE) == pytest.approx(
        train(TABLE, label="y", rounds=5).predict(TABLE), abs=1e-4
    )
    assert [json.loads(line)["round"] for line in Path("log").read_text().splitlines()] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (TABLE.drop_columns("x1"), {}, "no column 'x1', which training had"),
        (TABLE, {"categorical": "x4"}, "'x4' is a feature of the model to continue"),
        (TABLE, {"absent": "zero"}, "another `absent`"),
        (TABLE, {"objective": "reg:absoluteerror"}, "has the objective reg:squarederror"),
    ],
)
def test_a_model_is_continued_only_on_data_with_a_compatible_schema(data, settings, message):
    with pytest.raises(InputError, match=message):
        train(data, label="y", init_model=train(TABLE, label="y", rounds=1), **settings)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (TABLE.drop_columns("x1"), {}, "Feature 2 of the model to continue is 'x1', but the data has 'x2'"),
        (TABLE, {"categorical": "x4"}, "'x4' holds categories in only one"),
    ],
)
def test_a_model_is_continued_only_on_a_store_with_its_columns(data, settings, message):
    store = ingest(data, "store", label="y", **settings)
    with pytest.raises(InputError, match=message):
        train(store, init_model=train(TABLE, label="y", rounds=1))


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (MATRIX, {}, "no label"),
        ((MATRIX, SIGNAL[1:]), {}, "one value for each of 1500 rows"),
        ((MATRIX, SIGNAL), {"max_dept": 3}, "Did you mean 'max_depth'"),
        ((MATRIX, SIGNAL), {"early_stopping_rounds": 3}, "needs something to score"),
        ((MATRIX, SIGNAL), {"valid": "absent.csv"}, "absent.csv"),
        ((MATRIX, SIGNAL), {"valid": (MATRIX[:, 1:], SIGNAL)}, "has 19 columns"),
        ((MATRIX, SIGNAL), {"valid": {"a-b": (MATRIX, SIGNAL)}}, "cannot name validation data"),
        ((MATRIX, SIGNAL), {"memory": "1MiB"}, "The least that works"),
        (Rows(MATRIX, SIGNAL, np.zeros(1500)), {}, "weight"),
    ],
)
def test_mistakes_are_named(data, settings, message):
    with pytest.raises(InputError, match=message):
        train(data, **settings)


@pytest.mark.parametrize(
    "wrap", [lambda pair: pair, lambda pair: iter([pair]), lambda pair: (pair[0].tolist(), pair[1])]
)
def test_an_array_of_another_width_is_refused(wrap):
    model = train((MATRIX, SIGNAL), rounds=1)
    for method in (model.predict, model.evaluate):
        with pytest.raises(InputError, match="has 19 columns"):
            method(wrap((MATRIX[:, 1:], SIGNAL)))


def test_empty_last_columns_of_a_sparse_matrix_count_as_features():
    padded = np.column_stack([MATRIX, np.full(1500, np.nan)])
    model = train((as_sparse(padded), SIGNAL), rounds=1)
    assert (model.predict(padded) == model.predict(as_sparse(padded))).all()


def test_a_split_on_presence_reads_as_one():
    text = train((np.array([[1], [np.nan]] * 5), [3, 7] * 5), rounds=1).tree(0)
    assert "f0 is missing" in text
    assert "f0 is present" in text


def test_a_model_describes_itself():
    model = train(TABLE, label="y", valid=TABLE, rounds=2)
    assert (model.objective, model.classes, model.n_features) == ("reg:squarederror", None, 22)
    assert sum(model.importance("count").values()) == model.summary()["leaves"] - 2
    assert model.tree(1, max_depth=1).count("\n") == 2
    assert model.plot_importance(top=3).axes[0].get_yticklabels()[0].get_text() == next(
        iter(model.importance())
    )
    assert (
        model.plot_history("curve.png").axes[0].lines[0].get_ydata().tolist() == model.history["valid-rmse"]
    )
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")


def get_process_settings():
    return (
        dict(os.environ),
        Path.cwd(),
        np.geterr(),
        np.get_printoptions(),
        np.random.get_state()[1].tobytes(),
        list(warnings.filters),
        [signal.getsignal(index) for index in (signal.SIGINT, signal.SIGTERM)],
        (sys.getswitchinterval(), sys.getrecursionlimit(), sys.excepthook, sys.modules.get("scipy")),
        (logging.root.level, list(logging.root.handlers)),
        (numba.config.CACHE_DIR, numba.config.NUMBA_NUM_THREADS),
        (pa.cpu_count(), pa.io_thread_count(), pa.default_memory_pool().backend_name),
    )


def test_training_leaves_the_host_alone(capfd):
    before = get_process_settings()
    train(TABLE, label="y", valid=TABLE, rounds=2).predict(TABLE)
    assert get_process_settings() == before
    assert capfd.readouterr() == ("", "")
    assert not list(Path().iterdir())


def test_importing_leaves_the_host_alone_and_loads_only_what_is_needed():
    script = """
import os, signal, sys, warnings
import ooc_boost.cli.main
assert not {"numpy", "numba", "pyarrow"} & sys.modules.keys()
import numba
state = lambda: (dict(os.environ), list(warnings.filters), signal.getsignal(2), numba.config.CACHE_DIR)
before = state()
ooc_boost.train
assert state() == before
assert not {"pandas", "pyarrow", "sklearn", "matplotlib"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert set(ooc_boost.__all__) == set(ooc_boost.api.__all__)
