import csv
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ooc_boost.errors import InputError, MemoryLimitError
from ooc_boost.model import save_model
from ooc_boost.scoring import Scorer, predict_to_file
from tests.model.forests import make_random_ensemble, make_random_values, to_dense
from tests.scoring.streams import MEMORY, split_into_batches

SUFFIXES = [".csv", ".tsv", ".parquet"]


def read(path):
    return (
        pd.read_parquet(path)
        if path.suffix == ".parquet"
        else pd.read_csv(path, sep="\t" if path.suffix == ".tsv" else ",")
    )


@pytest.fixture
def write(rng, workers, tmp_path):
    """Predicts random rows, and returns the file and the rows."""

    def write(ensemble, name="out.csv", n_rows=50, kept=None, memory=MEMORY, **options):
        values = make_random_values(rng, n_rows, 5)
        source_batches = split_into_batches(to_dense(values), n_rows // 3 + 1, kept and pa.record_batch(kept))
        options |= {"workers": workers, "memory": memory, "keep": list(kept or ())}
        assert predict_to_file(ensemble, source_batches, tmp_path / name, **options) == n_rows
        return tmp_path / name, values

    return write


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("objective", "classes", "names"),
    [
        ("count:poisson", None, []),
        ("reg:logistic", None, []),
        ("binary:logistic", (-1.0, 1.0), ["probability"]),
        ("binary:logistic", (False, True), ["probability"]),
        ("binary:logistic", ('a,"b"', "é\tf"), ["probability"]),
        ("multi:softmax", (1.0, 2.5, 7.0), ["probability_1", "probability_2.5", "probability_7"]),
        ("multi:softprob", ("a", "b,c", "d"), ["probability_a", "probability_b,c", "probability_d"]),
    ],
)
def test_the_columns_of_each_task(rng, write, suffix, objective, classes, names):
    scorer = Scorer(make_random_ensemble(rng, objective, classes=classes, n_rounds=30))
    path, values = write(scorer, f"out{suffix}")
    table = read(path)
    assert list(table) == ["prediction", *names]
    np.testing.assert_array_equal(
        table[names or "prediction"].to_numpy(np.float32).squeeze(), scorer.predict(values)
    )
    if classes:
        assert table.prediction.tolist() == scorer.predict(values, "label").tolist()


def test_margins_and_leaves(rng, write):
    scorer = Scorer(make_random_ensemble(rng, "multi:softprob", n_rounds=1))
    path, values = write(scorer, margin=True, leaves=True)
    table = read(path)
    assert list(table) == ["margin_a", "margin_b", "margin_c", "leaf_0", "leaf_1", "leaf_2"]
    np.testing.assert_array_equal(table.iloc[:, :3].to_numpy(np.float32), scorer.predict(values, "margin"))
    np.testing.assert_array_equal(table.iloc[:, 3:], scorer.predict(values, "leaves"))
    path, values = write(scorer, "out.parquet", leaves=True)
    assert pq.read_table(path).to_pydict() == {"leaves": scorer.predict(values, "leaves").tolist()}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rows_stay_in_order_and_beside_their_kept_columns_in_little_memory(rng, write, suffix):
    scorer, n_rows, done = Scorer(make_random_ensemble(rng)), 200_000, []
    kept = {
        "id": pa.array(np.arange(n_rows)),
        "tag": pa.array(["u", "v"] * (n_rows // 2)).dictionary_encode(),
    }
    path, values = write(scorer, f"out{suffix}", n_rows, kept, memory=11 << 20, progress=done.append)
    table = read(path)
    assert list(table) == ["id", "tag", "prediction"]
    assert table.id.tolist() == list(range(n_rows))
    assert table.tag.tolist() == kept["tag"].to_pylist()
    np.testing.assert_array_equal(table.prediction.to_numpy(np.float32), scorer.predict(values))
    assert done == [66_667, 133_334, n_rows]


def test_users_text_stays_text_in_a_spreadsheet(rng, write):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx", "=\n1"]
    harmless = ["-5", "+1.5e3", "a=b", "-", "", "<=50K"]
    ensemble = make_random_ensemble(rng, "binary:logistic", classes=("=no", "=yes"))
    kept = {"=name": pa.array(risky + harmless), "raw": pa.array([b"=x"] * 13), "n": pa.array([-1.5] * 13)}
    with write(ensemble, n_rows=13, kept=kept)[0].open(newline="") as file:
        header, *lines = csv.reader(file)
    assert header[0] == "'=name"
    assert [line[0] for line in lines] == [f"'{text}" for text in risky] + harmless
    assert {tuple(line[1:4]) for line in lines} <= {("'=x", "-1.5", "'=no"), ("'=x", "-1.5", "'=yes")}
    assert read(write(ensemble, "out.parquet", 13, kept)[0])["=name"].tolist() == risky + harmless


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_rows_give_a_header(rng, write, suffix):
    path, _ = write(
        make_random_ensemble(rng, "binary:logistic"), f"out{suffix}", 0, {"id": pa.array([], pa.int8())}
    )
    assert (list(read(path)), len(read(path))) == (["id", "prediction", "probability"], 0)


def test_inputs_are_never_overwritten(rng, write, tmp_path):
    (tmp_path / "store").mkdir()
    data = tmp_path / "store" / "data.csv"
    data.write_text("precious")
    (tmp_path / "link.csv").symlink_to(data)
    for name, given in [("store/data.csv", data), ("link.csv", data), ("store/data.csv", data.parent)]:
        with pytest.raises(InputError, match="would overwrite the input"):
            write(make_random_ensemble(rng), name, inputs=[tmp_path / "gone", given])
    assert data.read_text() == "precious"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": "out.txt"}, InputError, "End it in .csv"),
        ({"name": "absent/out.csv"}, InputError, "not a writable directory"),
        ({"kept": {"prediction": pa.array([1] * 50)}}, InputError, "two columns named 'prediction'"),
        ({"kept": {"v": pa.array([[1]] * 50)}}, InputError, "'v'.*cannot be written as text"),
        ({"memory": 1 << 20}, MemoryLimitError, r"by at least \d+MiB"),
    ],
)
def test_refusals_leave_no_file(rng, write, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        write(make_random_ensemble(rng), **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_late_fault_keeps_the_earlier_output(rng, workers, tmp_path, suffix):
    def source_batches():
        yield from split_into_batches(to_dense(make_random_values(rng, 100, 5)), 10)
        raise InputError("line 101")

    path = tmp_path / f"out{suffix}"
    path.write_text("earlier")
    with pytest.raises(InputError, match="line 101"):
        predict_to_file(
            make_random_ensemble(rng), source_batches(), path, workers=workers, memory=MEMORY, overwrite=True
        )
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_predicting_from_file_to_file_does_not_import_pandas(rng, tmp_path):
    save_model(make_random_ensemble(rng, "binary:logistic", classes=("=a", "b")), tmp_path / "model.json")
    pq.write_table(
        pa.table({f"x{number}": [0.5] for number in range(5)} | {"id": ["=a"]}), tmp_path / "in.parquet"
    )
    script = """
import sys
from pathlib import Path
from ooc_boost.model import load_model
from ooc_boost.params import InputOptions
from ooc_boost.scoring import predict_to_file
from ooc_boost.sources import open_source
from ooc_boost.runtime.thread_pool import ThreadPool

model = load_model("model.json")
assert "pyarrow" not in sys.modules and "matplotlib" not in sys.modules
source = open_source("in.parquet", InputOptions(), schema=model.schema, with_targets=False, keep=["id"])
with ThreadPool(2) as workers:
    for name, leaves in ("out.csv", False), ("out.parquet", False), ("leaves.pq", True):
        source_batches = source.read_batches(workers, 1 << 26, Path())
        options = {"workers": workers, "memory": 1 << 26, "keep": ["id"], "leaves": leaves}
        predict_to_file(model, source_batches, Path(name), **options)
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert read(tmp_path / "out.parquet").id.tolist() == ["=a"]
