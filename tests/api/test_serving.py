"""What a new process imports and compiles to give its first prediction."""

import json
import subprocess
import sys
from argparse import ArgumentParser

import numpy as np
import pyarrow as pa
import pytest

import ooc_boost
from ooc_boost.api.workloads import WORKLOADS, Workload
from ooc_boost.cli import serving
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import kernel

SCRIPT = """
import json, sys, threading, ooc_boost
model = ooc_boost.Model.load("model.json")
scores = model.predict(json.loads(sys.argv[1])).tolist()
print(json.dumps({"scores": scores, "modules": list(sys.modules), "threads": threading.active_count()}))
"""


@pytest.mark.filterwarnings("ignore::ooc_boost.OocBoostWarning")
def test_the_first_prediction_imports_neither_numba_nor_arrow():
    index = np.arange(300)
    columns = {
        "x": index % 7,
        "city": [f"c{i % 5}" for i in index],
        "day": (index % 3).astype("datetime64[D]"),
    }
    model = ooc_boost.train(
        pa.table(columns | {"y": index % 7 + index % 5 + index % 3 > 6}), label="y", rounds=5
    )
    model.save("model.json")
    records = [{"x": "3", "city": "c1", "day": "1970-01-02"}, {"x": None, "city": "unseen", "day": None}]
    expected = model.predict(records).tolist()
    result = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, json.dumps(records)]))
    assert (result["scores"], result["threads"]) == (expected, 1)
    assert not {"numba", "pyarrow", "pandas", "scipy", "ooc_boost.boosting"} & set(result["modules"])


def run_command(*words):
    (command,) = serving.COMMANDS
    parser = ArgumentParser()
    command.add_arguments(parser)
    parser.set_defaults(quiet=True)
    return command.run(parser.parse_args(words)).fields


def test_compile_kernels_runs_the_selected_workloads_into_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    workloads = [
        Workload("first", lambda _: kernel(lambda value: value + 1)(0), is_serving=True),
        Workload("second", lambda _: kernel(lambda value: value + 2)(0)),
    ]
    monkeypatch.setattr(serving, "WORKLOADS", workloads)
    results = [run_command("--serving"), run_command(), run_command()]
    assert [(result["added"], result["entries"]) for result in results] == [(1, 1), (1, 2), (0, 2)]


def test_compile_kernels_refuses_a_read_only_cache(monkeypatch):
    monkeypatch.setattr(serving.os, "access", lambda *_: False)
    with pytest.raises(InputError, match="Set NUMBA_CACHE_DIR"):
        run_command()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ooc_boost.OocBoostWarning")
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_a_workload_writes_its_model_or_store(workload, tmp_path):
    workload.run(tmp_path)
    assert any(tmp_path.iterdir())
